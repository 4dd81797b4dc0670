"""Times a step through the C API, against the baselines and this machine's limits. Run it with scripts/bench.

The benchmarks of a suite are interleaved, and each time is a median.
"""

import argparse
import os
from collections.abc import Callable
from dataclasses import dataclass

import threadpoolctl
import torch

import baselines
from baselines import Model
from timing import REFRESH_PERIOD, Benchmark, measure_medians, print_metric
from workloads import ACTIVE_ROW_FRACTIONS, WORKLOADS

RULES = ["clean", "clean-core", "adamw", "sgd", "clean-polar", "muon", "soap"]
TORCH_ADAMW = "clip + fused AdamW"


@dataclass
class Results:
    seconds: dict[str, float]

    @property
    def flop_rate(self) -> float:
        return baselines.MATMUL_FLOPS / min(self.seconds["numpy matmul"], self.seconds["torch matmul"])

    def print_speedup(self, name: str, *baseline_names: str, target: float | None = None) -> None:
        """Prints the speedup of `name` over the fastest of `baseline_names`."""
        fastest = min(baseline_names, key=self.seconds.__getitem__)
        print_metric(f"{name}: speedup over {fastest}", self.seconds[fastest] / self.seconds[name], target)

    def print_efficiency(self, name: str, flop_count: float, target: float | None = None) -> None:
        print_metric(f"{name}: fraction of peak FLOP/s", flop_count / self.flop_rate / self.seconds[name], target)


def run_benchmarks(
    model: Model, round_count: int, benchmarks: dict[str, Benchmark], measure_peak: bool = False
) -> Results:
    """With `measure_peak`, it also measures the machine's peak FLOP/s and memory bandwidth."""
    peak_benchmarks = {}
    if measure_peak:
        peak_benchmarks = {f"{library} matmul": baselines.create_matmul(library) for library in ("numpy", "torch")}
        peak_benchmarks["stream"] = baselines.create_stream()
    results = Results(measure_medians(benchmarks | peak_benchmarks, round_count))
    for name, benchmark in benchmarks.items():
        state = "" if benchmark.state_bytes is None else f"{benchmark.state_bytes / 1e6:10.1f} MB of state"
        seconds = results.seconds[name]
        print(f"  {name:<28}{seconds * 1e3:10.2f} ms{seconds * 1e9 / model.weight_count:9.3f} ns/weight{state}")
    if measure_peak:
        bandwidth = baselines.STREAM_BYTES / results.seconds["stream"]
        print(f"  machine: {results.flop_rate / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s")
    return results


def run_main_suite(model: Model, thread_count: int, round_count: int) -> None:
    candidate_options: dict[str, dict[str, object]] = {
        "clean rank 32": {"rank": 32},
        "clean rank 8": {"rank": 8},
        "clean": {},
        # By default, each of the first 64 steps refreshes the bases.
        "clean, first steps": {"refresh_every": 1},
        "adamw": {"rule": "adamw"},
    }
    candidates = {
        name: baselines.create_nystep(model, "f32", **{"rule": "clean", "threads": thread_count, **options})
        for name, options in candidate_options.items()
    }
    references = {name: baselines.create_low_rank(model, name, 32) for name in ("GaLore", "APOLLO")}
    references[TORCH_ADAMW] = baselines.create_clipped_torch(model, "adamw")
    results = run_benchmarks(model, round_count, candidates | references, measure_peak=True)
    has_small_tensors = model.weight_count < 10**5 * len(model.shapes)
    results.print_efficiency("clean rank 32", baselines.count_flops(model, "clean"), None if has_small_tensors else 0.8)
    results.print_speedup("clean rank 32", "GaLore", "APOLLO", target=1 if has_small_tensors else 2)
    results.print_speedup("clean rank 8", TORCH_ADAMW, target=1)
    results.print_speedup("adamw", TORCH_ADAMW, target=1.25)
    print_metric(
        "adamw: fraction of peak bandwidth",
        32 * model.weight_count / baselines.STREAM_BYTES * results.seconds["stream"] / results.seconds["adamw"],
    )
    print_metric("clean: state relative to AdamW's", (candidates["clean"].state_bytes or 0) / (8 * model.weight_count))


def run_rules_suite(model: Model, thread_count: int, round_count: int) -> None:
    candidates = {
        rule: baselines.create_nystep(model, rule=rule, role="hidden", threads=thread_count)
        for rule in ("clean-core", "clean-polar", "sgd", "muon", "soap")
    }
    references = {f"torch Muon {dtype}": baselines.create_torch_muon(model, dtype) for dtype in ("bf16", "f32")}
    references |= {
        "pytorch-optimizer SOAP": baselines.create_soap(model),
        "clip + fused SGD": baselines.create_clipped_torch(model, "sgd"),
    }
    results = run_benchmarks(model, round_count, candidates | references, measure_peak=True)
    results.print_efficiency("clean-core", baselines.count_flops(model, "clean-core"))
    results.print_speedup("sgd", "clip + fused SGD")
    results.print_speedup("clean-polar", "torch Muon bf16", "torch Muon f32", target=3)
    results.print_speedup("muon", "torch Muon bf16", "torch Muon f32", target=1.5)
    results.print_efficiency("muon", baselines.count_flops(model, "muon"))
    results.print_speedup("soap", "pytorch-optimizer SOAP")
    results.print_efficiency("soap", baselines.count_flops(model, "soap"))


def run_dtypes_suite(model: Model, thread_count: int, round_count: int) -> None:
    # The dense rules take seconds per step on a full model.
    for rule in RULES if model.weight_count < 10**7 else RULES[:4]:
        benchmarks = {
            f"{rule} {dtype}": baselines.create_nystep(model, dtype, rule=rule, threads=thread_count)
            for dtype in [*baselines.DTYPES, "master"]
        }
        results = run_benchmarks(model, round_count, benchmarks)
        for dtype in ("bf16", "f16", "master", "f64"):
            results.print_speedup(f"{rule} {dtype}", f"{rule} f32", target=1 if dtype in ("bf16", "f16") else None)


def run_scaling_suite(model: Model, thread_count: int, round_count: int) -> None:
    scaled_model = Model(model.shapes * 10)
    for rule in ("clean", "adamw"):
        benchmarks = {
            rule: baselines.create_nystep(model, rule=rule, threads=thread_count),
            "tenfold": baselines.create_nystep(scaled_model, rule=rule, threads=thread_count),
        }
        seconds = run_benchmarks(model, round_count, benchmarks).seconds
        print_metric(f"{rule}: time for ten times the tensors", seconds["tenfold"] / seconds[rule], maximum=11)


def run_memory_suite(model: Model, thread_count: int, _round_count: int) -> None:
    def get_resident_bytes() -> int:
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    model.get_tensors("weights"), model.get_tensors("grads")
    initial_bytes = get_resident_bytes()
    benchmark = baselines.create_nystep(model, rule="clean", threads=thread_count)
    for _ in range(2 * REFRESH_PERIOD):
        benchmark.step()
    print_metric(
        "clean: state relative to AdamW's", (benchmark.state_bytes or 0) / (8 * model.weight_count), maximum=0.07
    )
    print_metric(
        "clean: growth in resident memory relative to AdamW's state",
        (get_resident_bytes() - initial_bytes) / (8 * model.weight_count),
        maximum=0.15,
    )


SUITES: dict[str, tuple[Callable[[Model, int, int], None], list[str]]] = {
    "memory": (run_memory_suite, ["gpt2"]),
    "main": (
        run_main_suite,
        ["gpt2", "llama", "resnet50", "8192", "odd", "irregular", "experts", "embedding", "lora", "small"],
    ),
    "rules": (run_rules_suite, ["block"]),
    "dtypes": (run_dtypes_suite, ["gpt2", "block"]),
    "scaling": (run_scaling_suite, ["resnet50", "small"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, help="overrides each suite's workloads")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    threadpoolctl.threadpool_limits(arguments.threads)
    # In the order of SUITES: `memory` must run before anything has been freed.
    for name in filter(arguments.suite.__contains__, SUITES):
        suite, workloads = SUITES[name]
        for workload in arguments.workload or workloads:
            model = Model(WORKLOADS[workload](), ACTIVE_ROW_FRACTIONS.get(workload, 1.0))
            size = f"{len(model.shapes)} tensors, {model.weight_count / 1e6:.1f}M weights"
            print(f"{name}, {workload}: {size}, {arguments.threads} threads", flush=True)
            suite(model, arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
