"""Times a step through the NumPy and PyTorch bindings against a direct C call. Run it with scripts/bench python_step.

The benchmarks are interleaved and share their weights and gradients. A binding's overhead is far below the timing
noise of a step, so the time outside `nys_step` is also measured.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch

import baselines
import capi
import nystep
import nystep.torch
from baselines import LR, WEIGHT_DECAY, Model
from timing import REFRESH_PERIOD, Benchmark, collect_samples, print_metric
from workloads import WORKLOADS


class TimedLibrary:
    """A proxy for the library that records the duration of each `nys_step` call."""

    def __init__(self) -> None:
        self.step_seconds: list[float] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(capi.lib, name)

    def nys_step(self, *arguments: object) -> int:
        start = time.perf_counter()
        status: int = capi.lib.nys_step(*arguments)
        self.step_seconds.append(time.perf_counter() - start)
        return status


def create_benchmarks(model: Model, rule: str, thread_count: int) -> dict[str, Benchmark]:
    options: dict[str, Any] = {
        "rule": rule,
        "threads": thread_count,
        "refresh_first": 2,
        "clip_norm": 1,
        "weight_decay": WEIGHT_DECAY,
    }
    weights, grads = model.get_tensors("weights"), model.get_tensors("grads")
    numpy_optimizer = nystep.Optimizer(
        {f"param{index}": tensor.numpy() for index, tensor in enumerate(weights)}, **options
    )
    arrays = {f"param{index}": grad.numpy() for index, grad in enumerate(grads)}
    parameters = [torch.nn.Parameter(tensor) for tensor in weights]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    steps: dict[str, Callable[[], object]] = {
        "C": capi.Optimizer(weights, **options).bind(grads, LR),
        "NumPy": lambda: numpy_optimizer.step(arrays, LR),
        "PyTorch": nystep.torch.Optimizer(parameters, LR, **options).step,
    }
    benchmarks = {name: Benchmark(step, REFRESH_PERIOD if rule == "clean" else 3) for name, step in steps.items()}
    return benchmarks | {"clip + fused AdamW": baselines.create_clipped_torch(model, "adamw")}


def compare_bindings(model: Model, rule: str, thread_count: int, round_count: int) -> None:
    benchmarks = create_benchmarks(model, rule, thread_count)
    libraries = {"NumPy": TimedLibrary(), "PyTorch": TimedLibrary()}
    with (
        mock.patch("nystep._numpy.lib", libraries["NumPy"]),
        mock.patch("nystep.torch._binding.lib", libraries["PyTorch"]),
    ):
        samples = collect_samples(benchmarks, round_count)
    for name, times in samples.items():
        print(f"  {name:<28}{statistics.median(times) * 1e3:10.2f} ms")
    is_small = model.weight_count < 10**7
    for name, library in libraries.items():
        seconds, c_seconds = np.array(samples[name]), np.array(samples["C"])
        print_metric(f"{name}: time relative to C", np.median(seconds / c_seconds), maximum=None if is_small else 1.05)
        scale = 1e6 / len(model.shapes)
        if is_small:
            print_metric(f"{name}: µs of overhead per tensor", np.median(seconds - c_seconds) * scale, maximum=2)
        # Each row is one round, and the first is the warm-up.
        native_seconds = np.reshape(library.step_seconds, (1 + round_count, -1))[1:].mean(axis=1)
        print_metric(f"{name}: µs per tensor outside nys_step", np.median(seconds - native_seconds) * scale)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench python_step", description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=["gpt2", "small"])
    parser.add_argument("--rule", nargs="+", choices=["clean", "adamw"], default=["clean", "adamw"])
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    for workload in arguments.workload:
        model = Model(WORKLOADS[workload]())
        for rule in arguments.rule:
            print(f"{workload}, {rule}: {len(model.shapes)} tensors, {torch.get_num_threads()} threads", flush=True)
            compare_bindings(model, rule, torch.get_num_threads(), arguments.rounds)


if __name__ == "__main__":
    main()
