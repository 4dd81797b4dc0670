"""Trains a small Llama at several ranks, and plots the report's captured fraction beside the loss."""

import argparse
import statistics
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import torch
from matplotlib.figure import Figure

import nystep.torch
from train.jobs import create_pretraining_task

RANKS = (2, 8, 32, 64)
STEP_COUNT = 300
WARM_UP_STEP_COUNT = 30
PLOTTED_PARAMS = ("blocks.1.q.weight", "blocks.1.up.weight", "blocks.1.down.weight", "embedding.weight", "head.weight")


@dataclass
class Result:
    loss: float
    state_fraction: float
    captured: dict[str, float]
    """By matrix, the mean over the second half of the run."""


def train_at_rank(rank: int) -> Result:
    torch.manual_seed(0)
    task = create_pretraining_task(128, 1024, torch.Generator().manual_seed(0))
    optimizer = nystep.torch.Optimizer(task.model, weight_decay=0.1, clip_norm=1, rank=rank)
    reports = []
    for step in range(STEP_COUNT):
        optimizer.param_groups[0]["lr"] = 3e-3 * min((step + 1) / WARM_UP_STEP_COUNT, 1, 2 * (1 - step / STEP_COUNT))
        optimizer.zero_grad()
        task.compute_loss().backward()
        optimizer.step()
        if step >= STEP_COUNT // 2:
            reports.append(optimizer.report().params)
    names = [name for name, param in reports[0].items() if param.rule == "clean"]
    captured = {name: statistics.fmean(report[name].captured for report in reports) for name in names}
    adamw_bytes = 2 * sum(param.nbytes for param in task.model.parameters())
    return Result(float(task.validate()), optimizer.state_bytes / adamw_bytes, captured)


def plot_results(results: list[Result], path: Path) -> None:
    figure = Figure((9, 3.4), layout="constrained")
    captured_axes, loss_axes = figure.subplots(1, 2, sharex=True)
    for name in PLOTTED_PARAMS:
        captured_axes.plot(RANKS, [100 * result.captured[name] for result in results], "o-", label=name)
    # Random bases of rank r capture 1 − (1 − r/m)(1 − r/n).
    captured_axes.plot(RANKS, [100 * (1 - (1 - rank / 128) ** 2) for rank in RANKS], "k:", label="noise, 128×128")
    captured_axes.set(xlabel="rank", ylabel="captured (%)", ylim=(0, 100))
    captured_axes.legend(fontsize="small", frameon=False)
    loss_axes.plot(RANKS, [result.loss for result in results], "o-", color="black")
    loss_axes.set(xlabel="rank", ylabel="validation loss")
    loss_axes.set_xscale("log", base=2)
    loss_axes.set_xticks(RANKS, list(map(str, RANKS)))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nystep"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, nargs="+", default=[Path("docs/report-rank.svg")])
    paths = parser.parse_args().output
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")
    results = []
    print("| `rank` | Median captured | State, as a fraction of AdamW's | Validation loss |")
    for rank in RANKS:
        results.append(result := train_at_rank(rank))
        median = statistics.median(result.captured.values())
        print(f"| {rank} | {median:.0%} | {result.state_fraction:.0%} | {result.loss:.3f} |", flush=True)
    for path in paths:
        plot_results(results, path)


if __name__ == "__main__":
    main()
