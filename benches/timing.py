"""The timing loop and the output format that the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

REFRESH_PERIOD = 10
"""Steps from one basis refresh to the next."""
SPIN_TIMEOUT = 0.15
"""Seconds after which idle BLAS and OpenMP threads have stopped spinning, and no longer slow the next sample."""


@dataclass
class Benchmark:
    step: Callable[[], object]
    step_count: int = 1
    """Steps in one sample: a full refresh period, if the optimizer refreshes."""
    state_bytes: int | None = None
    synchronize: Callable[[], object] = lambda: None
    """Waits for asynchronous steps, at the end of a sample."""

    def measure_step_seconds(self) -> float:
        start = time.perf_counter()
        for _ in range(self.step_count):
            self.step()
        self.synchronize()
        return (time.perf_counter() - start) / self.step_count


def collect_samples(
    benchmarks: Mapping[str, Benchmark], round_count: int, delay: float = SPIN_TIMEOUT
) -> dict[str, list[float]]:
    """Returns each benchmark's seconds per step in each round. Each sample starts after `delay` seconds.

    The benchmarks are interleaved, so that noise affects them equally. An additional warm-up round is discarded: it
    allocates, and includes the extra refreshes of the first steps.
    """
    samples: dict[str, list[float]] = {name: [] for name in benchmarks}
    for _ in range(1 + round_count):
        for name, benchmark in benchmarks.items():
            time.sleep(delay)
            samples[name].append(benchmark.measure_step_seconds())
    return {name: seconds[1:] for name, seconds in samples.items()}


def measure_medians(
    benchmarks: Mapping[str, Benchmark], round_count: int, delay: float = SPIN_TIMEOUT
) -> dict[str, float]:
    samples = collect_samples(benchmarks, round_count, delay)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def print_metric(label: str, value: float, minimum: float | None = None, maximum: float | None = None) -> None:
    """Prints `value`, and whether it meets its target: `minimum` or `maximum`."""
    target = ""
    if minimum is not None:
        target = f"  (target ≥ {minimum:g}: {'met' if value >= minimum else 'MISSED'})"
    elif maximum is not None:
        target = f"  (target ≤ {maximum:g}: {'met' if value <= maximum else 'MISSED'})"
    print(f"  {label:<66}{value:7.3f}{target}", flush=True)
