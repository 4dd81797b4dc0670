"""Each kernel's launches, blocks and bytes in an ordinary CUDA step, counted on the emulator. It needs no GPU.

Registers and spills are from ptxas, for sm_90. tests/cuda/traffic.cpp has the model of the cache.
"""

import argparse
import ctypes
import math
import os
import subprocess
import sys
from collections import defaultdict

import torch

import ptx
from capi import ROOT, Optimizer, lib
from workloads import GPU_WORKLOADS

EMULATOR = ROOT / "target/traffic-emulator"


def run_step(workload: str, rule: str) -> None:
    """The emulator prints a line for each launch of the last step. It touches only one matrix of each shape."""
    emulator = ctypes.CDLL(str(EMULATOR / "libcuda.so"))
    ctypes.c_int.in_dll(emulator, "emulator_host_is_managed").value = 1
    weights, grads = ([torch.empty(shape) for shape in GPU_WORKLOADS[workload]()] for _ in range(2))
    for gradient in {gradient.shape: gradient for gradient in reversed(grads)}.values():
        gradient.normal_()
    optimizer = Optimizer(weights, device="cuda", rule=rule, clip_norm=1)
    for step in range(4):
        ctypes.c_int.in_dll(emulator, "emulator_counts_traffic").value = step == 3
        optimizer.step(grads, 1e-4 * (step + 1))
        assert optimizer.get_outcome() == (lib.NYS_OK, "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=GPU_WORKLOADS, default=["llama-1b", "gpt2"])
    parser.add_argument("--rule", choices=["clean", "adamw"], default="clean")
    parser.add_argument("--emulated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.emulated:
        run_step(arguments.workload[0], arguments.rule)
        return
    variables = [f"OUT={EMULATOR}", f"NVIDIA={ptx.NVIDIA}", "COUNT_TRAFFIC=1"]
    subprocess.run(["make", "--silent", "--directory", ROOT / "tests/cuda", *variables], check=True)
    _, report = ptx.assemble(ptx.read_ptx(), "sm_90")
    resources = {name: f"{used} | {spilled}" for name, (used, spilled) in ptx.parse_resources(report).items()}
    environment = os.environ | {"NYSTEP_CUDA_LIBRARY_PATH": str(EMULATOR)}
    for name in arguments.workload:
        command = [sys.executable, __file__, "--emulated", "--workload", name, "--rule", arguments.rule]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=environment).stdout
        launches: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for kernel, blocks, byte_count in map(str.split, output.splitlines()):
            launches[kernel].append((int(blocks), int(byte_count)))
        launches["All"] = [launch for kernel_launches in launches.values() for launch in kernel_launches]
        weight_count = sum(map(math.prod, GPU_WORKLOADS[name]()))
        print(f"\n| {name} | Launches | Blocks | Bytes per weight | Registers | Spilled bytes |\n{'|---' * 6}|")
        for kernel, kernel_launches in launches.items():
            block_counts, byte_counts = zip(*kernel_launches, strict=True)
            counts = f"{len(kernel_launches)} | {min(block_counts)} to {max(block_counts)}"
            print(f"| {kernel} | {counts} | {sum(byte_counts) / weight_count:.2f} | {resources.get(kernel, '|')} |")


if __name__ == "__main__":
    main()
