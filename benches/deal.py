"""Times each rank's step when parameters are partitioned by cost and by size. Run it with `scripts/bench deal`.

One thread simulates all ranks. The metric is the slowest rank's time divided by the mean, so 1 is perfect balance.
"""

import argparse
import statistics
from collections.abc import Callable

import torch

from capi import Optimizer, call, ffi, lib
from timing import REFRESH_PERIOD, Benchmark, measure_medians
from workloads import WORKLOADS, Shapes

STEP_COUNTS = {"clean": REFRESH_PERIOD, "muon": 1}


def partition_params(shapes: Shapes, rank_count: int, rule: str) -> list[int]:
    names = [ffi.new("char[]", f"w{index}".encode()) for index in range(len(shapes))]
    arrays = [ffi.new("int64_t[]", list(shape)) for shape in shapes]
    entries = [
        {"size": ffi.sizeof("nys_param"), "name": name, "shape": array, "ndim": len(array)}
        for name, array in zip(names, arrays, strict=True)
    ]
    optimizer, owners = Optimizer(rule=rule), ffi.new("int32_t[]", len(shapes))
    call(lib.nys_deal, optimizer.handle, ffi.new("nys_param[]", entries), len(shapes), 0, rank_count, owners)
    return list(owners)


def bind_step(shapes: Shapes, owners: list[int], rank: int, rule: str) -> Callable[[], None]:
    weights = [torch.zeros(shape) for shape, owner in zip(shapes, owners, strict=True) if owner == rank]
    return Optimizer(weights, rule=rule, threads=1).bind([torch.randn_like(tensor) for tensor in weights], 1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench deal", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="resnet50")
    parser.add_argument("--rule", nargs="+", choices=STEP_COUNTS, default=list(STEP_COUNTS))
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    shapes = WORKLOADS[arguments.workload]()
    for rule in arguments.rule:
        # AdamW's cost is proportional to the size.
        cost_rules = {"nys_deal": rule, "by size": "adamw"}
        benchmarks = {}
        for name, cost_rule in cost_rules.items():
            owners = partition_params(shapes, arguments.ranks, cost_rule)
            for rank in range(arguments.ranks):
                benchmarks[f"{name} {rank}"] = Benchmark(bind_step(shapes, owners, rank, rule), STEP_COUNTS[rule])
        medians = measure_medians(benchmarks, arguments.rounds, delay=0)
        for name in cost_rules:
            times = [medians[f"{name} {rank}"] for rank in range(arguments.ranks)]
            print(f"{rule:<6}{name:<9}{max(times) / statistics.mean(times):5.2f}; slowest {max(times) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
