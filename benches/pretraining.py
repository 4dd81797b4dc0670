"""Compares `clean-polar` with fully tuned AdamW and Muon on the Llama jobs, and prints a table for each job.

The baselines have their own rates for the embedding, the head and the norms. `clean-polar` has its defaults, and the
rate and the decay of one-rate AdamW. The journal of finished runs is shared with training.py.
"""

import argparse
import os
import statistics
from pathlib import Path

from train.interpolation import interpolate_cost
from train.jobs import JOBS, Job
from train.optimizers import TITLES, Settings
from train.runs import DEFAULT_JOURNAL, Journal, Run
from train.study import SEED_COUNT
from train.tuning import tune_role_rates, tune_settings


def interpolate_step_fraction(journal: Journal, job: Job, settings: Settings, loss: float) -> float | None:
    """The fraction of the steps with which `clean-polar` ends at `loss` on seed 0. Each run has its own schedule."""
    losses: list[float] = []
    while not losses or losses[-1] < loss:
        losses.append(journal.get_result(Run(job.name, "clean-polar", settings, job.steps >> len(losses))).loss)
    if len(losses) == 1:
        return None
    long_fraction = 0.5 ** (len(losses) - 2)
    return interpolate_cost(loss, (losses[-2], long_fraction), (losses[-1], long_fraction / 2))


def compute_time_ratio(journal: Journal, job: Job, settings: Settings, baseline: Run) -> float:
    """The time of a training step under `clean-polar`, as a multiple of that in `baseline`."""
    run = Run(job.name, "clean-polar", settings, job.steps)
    return journal.estimate_seconds(run) / journal.estimate_seconds(baseline)


def print_comparison(journal: Journal, job: Job) -> None:
    one_rate = tune_settings(journal, job, "adamw")
    defaults = {name: one_rate[name] for name in ("lr", "weight_decay")}
    entries = [("clean-polar", defaults), ("adamw", one_rate)]
    entries += [(name, tune_role_rates(journal, job, name)) for name in ("adamw", "muon")]
    lines = [
        f"\n| {job.title} | Settings | Loss | State bytes per weight | Steps of `clean-polar` to it | Time |",
        "|---" * 6 + "|",
    ]
    for name, settings in entries:
        seeds = range(1 if job.parent else SEED_COUNT)
        results = [journal.get_result(Run(job.name, name, settings, job.steps, seed)) for seed in seeds]
        losses = [result.loss for result in results]
        fraction = interpolate_step_fraction(journal, job, defaults, losses[0]) if name != "clean-polar" else None
        baseline = Run(job.name, name, settings, job.steps)
        cells = [
            TITLES[name],
            " ".join(f"{key}={value:g}" for key, value in settings.items()),
            f"{statistics.mean(losses):.3f}" + (f" ± {statistics.stdev(losses):.3f}" if len(losses) > 1 else ""),
            f"{results[0].state_bytes / results[0].weights:.2f}",
            f"{fraction:.2f}" if fraction else "",
            f"{fraction * compute_time_ratio(journal, job, defaults, baseline):.2f}" if fraction else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    print("\n".join(lines), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [name for name, job in JOBS.items() if job.is_pretraining]
    parser.add_argument("--jobs", nargs="+", choices=names, default=[name for name in names if name.endswith("4096")])
    parser.add_argument("--journal", type=Path, default=DEFAULT_JOURNAL, help="default: %(default)s")
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for name in arguments.jobs:
        print_comparison(Journal(arguments.journal), JOBS[name])


if __name__ == "__main__":
    main()
