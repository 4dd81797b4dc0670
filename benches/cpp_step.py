"""Times the C++ and libtorch interfaces against libtorch's AdamW. Run it with `scripts/bench cpp_step`."""

import argparse
import os
import subprocess
from pathlib import Path

import torch

from workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[1]
BUILD_DIRECTORY = ROOT / "target/cpp-bench"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench cpp_step", description=__doc__)
    parser.add_argument("--workload", nargs="*", choices=WORKLOADS, default=["gpt2", "resnet50", "odd", "small"])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    options = [
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}",
        f"-DNYSTEP_CARGO_TARGET_DIR={ROOT / 'target'}",
    ]
    subprocess.run(
        ["cmake", "--log-level=ERROR", "-S", ROOT / "benches/cpp", "-B", BUILD_DIRECTORY, *options], check=True
    )
    subprocess.run(["cmake", "--build", BUILD_DIRECTORY], check=True)
    for workload in arguments.workload:
        print(f"{workload}, {arguments.threads} threads", flush=True)
        shapes = "".join(" ".join(map(str, shape)) + "\n" for shape in WORKLOADS[workload]())
        command = [str(BUILD_DIRECTORY / "step"), str(arguments.threads), str(arguments.rounds)]
        subprocess.run(command, input=shapes, text=True, check=True)


if __name__ == "__main__":
    main()
