"""Tunes a baseline on a job, one setting at a time, on seed 0."""

from .jobs import JOBS, Job
from .optimizers import ROLE_RATES, Settings
from .runs import Journal, Run

GRIDS = {
    "lr": [1e-3 * 2.0**power for power in range(-8, 14)],
    "beta1": [0.0, 0.3, 0.6, 0.8, 0.9, 0.95, 0.98],
    "beta2": [0.7, 0.9, 0.95, 0.99, 0.999],
    "weight_decay": [0.0, 0.03, 0.1, 0.3, 1.0, 3.0],
}


def search_setting(journal: Journal, job: Job, optimizer: str, settings: Settings, name: str) -> Settings:
    """Moves one setting along its grid while the loss decreases: downward first, and otherwise upward."""

    def get_loss(index: int) -> float:
        return journal.get_result(Run(job.name, optimizer, {**settings, name: grid[index]}, job.steps)).loss

    grid = GRIDS["lr" if name in ROLE_RATES else name]
    start = best = grid.index(settings[name])
    for direction in (-1, 1):
        while best + direction in range(len(grid)) and get_loss(best + direction) < get_loss(best):
            best += direction
        if best != start:
            break
    return {**settings, name: grid[best]}


def compute_lr_ratio(journal: Journal, job: Job, parent: Job) -> float:
    return float(tune_settings(journal, job, "adamw")["lr"] / tune_settings(journal, parent, "adamw")["lr"])


def tune_settings(journal: Journal, job: Job, optimizer: str) -> Settings:
    """AdamW's rate, betas and decay are tuned, and then its rate again. The others start from the result.

    On a job with a `parent`, they keep the parent's settings, and their rates scale as AdamW's does.
    """
    if job.parent:
        parent = JOBS[job.parent]
        settings = tune_settings(journal, parent, optimizer)
        if optimizer != "adamw":
            return settings | {"lr": settings["lr"] * compute_lr_ratio(journal, job, parent)}
        settings["lr"] *= job.lr / parent.lr
        order = [] if job.is_held_out else ["lr", "beta1", "lr"]
    elif optimizer == "adamw":
        settings = {"lr": job.lr, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1 if job.is_pretraining else 0.0}
        order = ["lr", "beta1", "beta2", "weight_decay", "lr"]
    else:
        settings, order = tune_settings(journal, job, "adamw"), ["lr"]
        if optimizer in ("muon", "soap"):
            settings = {**settings, "beta1": 0.9}
            order = ["lr", "beta1"] if job.is_pretraining else order
            if optimizer == "soap" and not job.is_pretraining:
                settings["max_side"] = 1600  # no basis along a large vocabulary, as in its paper
        elif optimizer == "clean-core":
            settings = {"lr": settings["lr"], "weight_decay": settings["weight_decay"]}
            settings |= {"rank": 256, "refresh_every": 10} if job.is_pretraining else {"rank": 32, "refresh_every": 32}
        else:
            settings = {**settings, "rank": 32}
    for name in order:
        settings = search_setting(journal, job, optimizer, settings, name)
    return settings


def tune_role_rates(journal: Journal, job: Job, optimizer: str) -> Settings:
    """Gives a Llama's embedding, head and norms their own rates. AdamW tunes them, and Muon takes them from AdamW.

    On a job with a `parent`, the rates of the hidden matrices and of the head scale as one-rate AdamW's does.
    """
    if job.parent:
        parent = JOBS[job.parent]
        settings = tune_role_rates(journal, parent, optimizer)
        lr_ratio = compute_lr_ratio(journal, job, parent)
        return settings | {name: settings[name] * lr_ratio for name in ("lr", "head_lr")}
    settings = tune_settings(journal, job, optimizer)
    if optimizer == "adamw":
        settings |= {name: factor * settings["lr"] for name, factor in zip(ROLE_RATES, (8, 2, 4), strict=True)}
        order = [*ROLE_RATES, "lr"]
    else:
        adamw = tune_role_rates(journal, job, "adamw")
        settings |= {name: adamw[name] for name in ROLE_RATES}
        order = ["lr"]
    for name in order:
        settings = search_setting(journal, job, optimizer, settings, name)
    return settings
