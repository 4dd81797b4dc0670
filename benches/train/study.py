"""Which runs the benchmark makes on a job, and the metrics that it computes from them."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass, field

from .interpolation import interpolate_cost
from .jobs import Job
from .optimizers import TITLES, Settings
from .runs import Journal, Result, Run
from .tuning import tune_settings

SEED_COUNT = 3

CLEAN_ABLATIONS: list[Settings] = [{"boost": "off"}, {"tables": "off"}, {"refresh_first": 2}]
CORE_ABLATIONS: list[Settings] = [{"mu": 0}, {"transport": "off"}, {"rank": 32}]
ABLATION_JOB = "llama-128-4096"


@dataclass
class Row:
    """One optimizer with fixed settings, and its result for each seed."""

    optimizer: str
    note: str
    settings: Settings
    steps: int
    results: list[Result]
    seconds: float
    """The seconds that a run takes."""
    shorter_runs: list["Row"] = field(default_factory=list)
    """The same with half the steps and so on, each under a complete schedule, until one ends above AdamW's loss."""

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [TITLES[self.optimizer], self.note]))

    @property
    def loss(self) -> float:
        return statistics.mean(result.loss for result in self.results)

    def interpolate_seconds(self, loss: float) -> float | None:
        """The duration of a run that ends at `loss`, interpolated between the two finished runs that bracket it."""
        if not self.shorter_runs or self.shorter_runs[-1].loss <= loss:
            return None
        long, short = [self, *self.shorter_runs][-2:]
        return interpolate_cost(loss, (long.loss, long.seconds), (short.loss, short.seconds))


def run_study(journal: Journal, job: Job, optimizers: Collection[str]) -> list[Row]:
    """AdamW's row comes first. Jobs that start from another's settings are costly, and get fewer runs."""

    def create_row(optimizer: str, note: str, settings: Settings, seed_count: int, steps: int = job.steps) -> Row:
        results = [journal.get_result(Run(job.name, optimizer, settings, steps, seed)) for seed in range(seed_count)]
        return Row(
            optimizer,
            note,
            settings,
            steps,
            results,
            journal.estimate_seconds(Run(job.name, optimizer, settings, steps)),
        )

    def add_shorter_runs(row: Row) -> Row:
        last = row
        while job.is_pretraining and last.loss < adamw.loss and len(row.shorter_runs) < 2:
            last = create_row(row.optimizer, row.note, row.settings, len(row.results), last.steps // 2)
            row.shorter_runs.append(last)
        return row

    main_seed_count = 1 if job.parent else SEED_COUNT
    extra_seed_count = 1 if job.is_pretraining else SEED_COUNT
    adamw = create_row("adamw", "", tune_settings(journal, job, "adamw"), SEED_COUNT)
    rows = [adamw]
    if "clean" in optimizers:
        untuned = {name: adamw.settings[name] for name in ("lr", "weight_decay")}
        third_lr = {"lr": untuned["lr"] / 3}
        rows.append(add_shorter_runs(create_row("clean", "", untuned, SEED_COUNT)))
        rows.append(create_row("adamw", "⅓ rate", adamw.settings | third_lr, extra_seed_count))
        rows.append(create_row("clean", "⅓ rate", untuned | third_lr, extra_seed_count))
        if job.is_pretraining and not job.parent:
            rows.append(
                add_shorter_runs(create_row("clean", "2× rate", untuned | {"lr": 2 * untuned["lr"]}, extra_seed_count))
            )
        if job.name.endswith("4096"):
            rank = int(job.name.split("-")[1]) // 16
            rows.append(
                add_shorter_runs(create_row("clean", f"`rank={rank}`", untuned | {"rank": rank}, extra_seed_count))
            )
    for baseline in ("muon", "soap", "galore", "apollo", "clean-core"):
        if baseline in optimizers and baseline not in job.excluded_optimizers:
            rows.append(
                add_shorter_runs(
                    create_row(
                        baseline,
                        "",
                        tune_settings(journal, job, baseline),
                        main_seed_count if baseline in ("muon", "soap") else 1,
                    )
                )
            )
    for rule, ablations in [("clean", CLEAN_ABLATIONS), ("clean-core", CORE_ABLATIONS)]:
        if job.name == ABLATION_JOB and rule in optimizers:
            unablated = next(row for row in rows if row.optimizer == rule)
            for overrides in ablations:
                note = " ".join(f"{name}={value}" for name, value in overrides.items())
                rows.append(
                    create_row(rule, f"`{note}`", unablated.settings | overrides, SEED_COUNT if rule == "clean" else 1)
                )
    if job.name == ABLATION_JOB:
        # A control, since `clean` too moves the embedding faster than AdamW does.
        rows.append(create_row("adamw", "ends at 4× rate", adamw.settings | {"ends_lr_scale": 4}, 1))
    return rows
