"""One training run, and the journal of finished runs that makes the benchmark resumable."""

import json
import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from . import optimizers
from .jobs import HAS_BF16, JOBS
from .optimizers import Settings

CURVE_POINTS = 20
DEFAULT_JOURNAL = Path("target/training/runs.jsonl")
MACHINE = ", ".join(
    [torch.cpu.get_capabilities()["cpu_name"], torch.backends.cpu.get_cpu_capability(), "bf16" if HAS_BF16 else "f32"]
)
COST_NEUTRAL_SETTINGS = ("lr", "beta1", "beta2", "weight_decay", "ends_lr_scale", *optimizers.ROLE_RATES)
"""Settings that do not change what a step costs."""


@dataclass(frozen=True)
class Run:
    job: str
    optimizer: str
    settings: Settings
    steps: int
    seed: int = 0

    @property
    def key(self) -> dict[str, Any]:
        return {**asdict(self), "rule": optimizers.compute_fingerprint(self.optimizer)}


@dataclass
class Result:
    loss: float
    """On held-out data, after the last step. Infinite if the run diverged."""
    curve: list[float]
    """The mean training loss in equal parts of the run."""
    state_bytes: int
    weights: int
    pass_seconds: float
    """The median time of a forward and a backward pass. The first one may compile."""
    optimizer_seconds: float
    """All the time in the optimizer, clipping included."""
    machine: str = MACHINE


def train(run: Run) -> Result:
    """The rate rises linearly over the first tenth of the steps, and falls linearly to zero.

    It runs on one thread and reads that process's clock, so other runs can share the machine.
    """
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    job = JOBS[run.job]
    task = job.create_seeded_task(run.seed)
    stepper = optimizers.create_stepper(run.optimizer, task, run.settings, job.clip_norm)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        stepper.optimizer, lambda step: min((step + 1) / (0.1 * run.steps), (run.steps - step) / (0.9 * run.steps), 1)
    )
    losses, pass_seconds, optimizer_seconds = torch.full((run.steps,), math.inf), [], 0.0
    for step in range(run.steps):
        start = time.process_time()
        task.model.zero_grad()
        loss = task.compute_loss()
        loss.backward()
        optimizer_start = time.process_time()
        pass_seconds.append(optimizer_start - start)
        if not loss.isfinite():
            break
        stepper.step()
        optimizer_seconds += time.process_time() - optimizer_start
        schedule.step()
        losses[step] = loss.item()
    with torch.no_grad():
        final_loss = task.validate().item() if losses.isfinite().all() else math.inf
    return Result(
        round_significant(final_loss if math.isfinite(final_loss) else math.inf),
        [round_significant(part.mean().item(), 4) for part in losses.tensor_split(CURVE_POINTS)],
        stepper.count_state_bytes(),
        sum(weights.numel() for weights in task.model.parameters()),
        round_significant(statistics.median(pass_seconds)),
        round_significant(optimizer_seconds),
    )


def round_significant(value: float, digits: int = 5) -> float:
    return float(f"{value:.{digits}g}")


class Journal:
    """A file with a line of JSON for each finished run. Several processes may add to it at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def get_result(self, run: Run) -> Result:
        """Trains, unless the journal has this run, from any machine."""
        return next(self.find_results(run), None) or self.train_and_append(run)

    def estimate_seconds(self, run: Run) -> float:
        """The run's seconds, at the speed that the machine had in the job's first run on it.

        A machine's speed drifts, so each run is measured in its own passes, and the figure is the median over those
        that do the same work. Times do not carry over from another kind of machine, so the run is repeated if there
        is none from this one.
        """
        comparable = [
            result
            for result in self.find_results(run, same_cost=True)
            if result.machine == MACHINE and result.loss < math.inf
        ]
        timed = comparable or [self.train_and_append(run)]
        pass_count = run.steps + statistics.median(result.optimizer_seconds / result.pass_seconds for result in timed)
        first = next(
            result for key, result in self.read_entries() if key["job"] == run.job and result.machine == MACHINE
        )
        return pass_count * first.pass_seconds

    def read_entries(self) -> Iterator[tuple[dict[str, Any], Result]]:
        return (
            (entry["run"], Result(**entry["result"])) for entry in map(json.loads, self.path.read_text().splitlines())
        )

    def find_results(self, run: Run, same_cost: bool = False) -> Iterator[Result]:
        """With `same_cost`, the seed and the settings in `COST_NEUTRAL_SETTINGS` may differ."""

        def normalize_key(key: dict[str, Any]) -> dict[str, Any]:
            settings = {name: value for name, value in key["settings"].items() if name not in COST_NEUTRAL_SETTINGS}
            return key | {"settings": settings, "seed": 0} if same_cost else key

        expected_key = normalize_key(run.key)
        return (result for key, result in self.read_entries() if normalize_key(key) == expected_key)

    def train_and_append(self, run: Run) -> Result:
        start = time.perf_counter()
        result = train(run)
        with self.path.open("a") as file:
            file.write(json.dumps({"run": run.key, "result": asdict(result)}, separators=(",", ":")) + "\n")
        print(*asdict(run).values(), f"-> {result.loss:.4g} in {time.perf_counter() - start:.0f} s", flush=True)
        return result
