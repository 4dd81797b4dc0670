"""Each kernel's launches, blocks, registers, time and memory traffic in one step, from Nsight Compute's counters."""

import argparse
import csv
import math
import subprocess
import sys
from collections import defaultdict

import torch

from capi import lib
from gpu import bind_c_api, create_weights
from workloads import GPU_WORKLOADS

BLOCKS, REGISTERS, TIME = "launch__grid_size", "launch__registers_per_thread", "gpu__time_duration.sum"
READ, WRITTEN = "dram__bytes_read.sum", "dram__bytes_write.sum"
Launch = dict[str, float]


def run_steps(workloads: list[str], rule: str, refresh: bool) -> None:
    """Profiles one step on each workload."""
    for name in workloads:
        weights = create_weights(GPU_WORKLOADS[name](), torch.float32)
        step = bind_c_api(weights, lib.NYS_REFRESH_NOW if refresh else lib.NYS_REFRESH_NEVER, rule=rule)
        for _ in range(3):
            step()
            # The host predicts the step's passes from the counts that it has seen.
            torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            step()
            torch.cuda.synchronize()


def profile_steps() -> list[dict[str, list[Launch]]]:
    """For each step of this command line, the launches of each kernel."""
    options = ["--csv", "--page=raw", "--print-units=base", "--profile-from-start=off"]
    options += ["--clock-control=none", "--cache-control=none"]
    metrics = [BLOCKS, REGISTERS, TIME, READ, WRITTEN]
    command = ["ncu", *options, f"--metrics={','.join(metrics)}", sys.executable, *sys.argv, "--profiled"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    _units, *rows = csv.DictReader(line for line in output.splitlines() if line.startswith('"'))
    steps: list[dict[str, list[Launch]]] = [defaultdict(list)]
    for row in rows:
        steps[-1][row["Kernel Name"]].append({metric: float(row[metric].replace(",", "")) for metric in metrics})
        if row["Kernel Name"] == "commit_counters":
            steps.append(defaultdict(list))
    return steps[:-1]


def format_row(name: str, launches: list[Launch], weight_count: int) -> str:
    nanoseconds = sum(launch[TIME] for launch in launches)
    byte_count = sum(launch[READ] + launch[WRITTEN] for launch in launches)
    blocks, registers = (int(max(launch[metric] for launch in launches)) for metric in (BLOCKS, REGISTERS))
    counts = f"{len(launches)} | {blocks} | {registers} | {byte_count / weight_count:.2f}"
    return f"| {name[:40]} | {counts} | {nanoseconds / 1e3:.0f} | {byte_count / nanoseconds / 1e3:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=GPU_WORKLOADS, default=["llama-1b", "gpt2"])
    parser.add_argument("--rule", default="clean")
    parser.add_argument("--refresh", action="store_true", help="profile a refresh step, not an ordinary one")
    parser.add_argument("--profiled", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.profiled:
        run_steps(arguments.workload, arguments.rule, arguments.refresh)
        return
    for name, kernels in zip(arguments.workload, profile_steps(), strict=True):
        weight_count = sum(map(math.prod, GPU_WORKLOADS[name]()))
        print(f"\n| {name} | Launches | Max blocks | Registers | Bytes per weight | µs | TB/s |\n{'|---' * 7}|")
        all_launches = [launch for launches in kernels.values() for launch in launches]
        for kernel, launches in [*kernels.items(), ("All", all_launches)]:
            print(format_row(kernel, launches, weight_count))


if __name__ == "__main__":
    main()
