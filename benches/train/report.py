"""The benchmark's tables and plots."""

import math
import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .jobs import JOBS
from .runs import CURVE_POINTS, MACHINE
from .study import Row

COLOURS = {
    "adamw": "#444444",
    "clean": "#d55e00",
    "clean-polar": "#882255",
    "muon": "#0072b2",
    "soap": "#009e73",
    "galore": "#cc79a7",
    "apollo": "#e69f00",
    "clean-core": "#56b4e9",
}


def format_loss(row: Row) -> str:
    losses = [result.loss for result in row.results]
    if not math.isfinite(row.loss):
        return "diverged"
    return f"{row.loss:#.4g}" + (f" ± {statistics.stdev(losses):.2g}" if len(losses) > 1 else "")


def format_time_to_loss(row: Row, adamw: Row) -> str:
    if seconds := row.interpolate_seconds(adamw.loss):
        return f"{seconds / adamw.seconds:.2f}"
    return f"under {row.shorter_runs[-1].seconds / adamw.seconds:.2f}" if row.shorter_runs else ""


def format_table(name: str, rows: list[Row]) -> str:
    job, adamw = JOBS[name], rows[0]
    first = adamw.results[-1]
    lines = [
        f"## {job.title}\n",
        f"{first.weights / 1e6:.3g}M weights, {job.steps:,} steps.",
        f"AdamW takes {adamw.seconds:.3g} s, and its state is {first.state_bytes / 1e6:.3g} MB.\n",
        "| Optimizer | Settings | Loss | State | Time | Time to AdamW's loss |",
        "|---|---|---|---|---|---|",
    ]
    for row in rows:
        settings = " ".join(
            f"{key}={value:.3g}" if key == "lr" else f"{key}={value}" for key, value in row.settings.items()
        )
        state = row.results[0].state_bytes / first.state_bytes
        cells = [
            row.title,
            settings,
            format_loss(row),
            f"{state:.0%}",
            f"{row.seconds / adamw.seconds:.2f}",
            format_time_to_loss(row, adamw),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def format_tables(studies: dict[str, list[Row]]) -> str:
    header = (
        "# Training results\n\n"
        "`scripts/bench training` writes this page. A loss is on held-out data, with its standard deviation where\n"
        f"there are three seeds. State and times are fractions of AdamW's, on one core: {MACHINE}."
    )
    return "\n\n".join([header, *(format_table(name, rows) for name, rows in studies.items())]) + "\n"


def save_figure(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nystep"}):
        figure.savefig(path, metadata={"Date": None})


def plot_finished_runs(studies: dict[str, list[Row]], path: Path) -> None:
    """Final loss against time on the pre-training jobs. Each point is a complete run, with its own schedule."""
    studies = {name: rows for name, rows in studies.items() if JOBS[name].is_pretraining}
    figure = Figure((3 * len(studies) + 1, 3.3), layout="constrained")
    handles = {}
    for axes, (name, rows) in zip(figure.subplots(1, len(studies), squeeze=False)[0], studies.items(), strict=True):
        axes.axhline(rows[0].loss, color=COLOURS["adamw"], linestyle=":", linewidth=1)
        for row in (row for row in rows if not row.note and row.optimizer != "clean-core"):
            runs = [row, *row.shorter_runs]
            times, losses = [run.seconds / rows[0].seconds for run in runs], [run.loss for run in runs]
            [handles[row.title.replace("`", "")]] = axes.plot(times, losses, "o-", color=COLOURS[row.optimizer])
        axes.set_title(JOBS[name].title.removeprefix("Llama, "), fontsize=10)
        axes.set(xlabel="time, as a fraction of AdamW's", xlim=(0, None))
    figure.supylabel("final validation loss", fontsize=10)
    figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=len(handles), frameon=False)
    save_figure(figure, path)


def plot_curves(studies: dict[str, list[Row]], path: Path) -> None:
    """Training loss against steps, on seed 0."""
    figure = Figure((11, 3 * math.ceil(len(studies) / 3)), layout="constrained")
    handles = {}
    for index, (name, rows) in enumerate(studies.items()):
        axes = figure.add_subplot(math.ceil(len(studies) / 3), 3, index + 1)
        for row in (row for row in rows if not row.note):
            # The first point, far above the rest, would compress the y axis.
            steps = [(part + 0.5) * row.steps / CURVE_POINTS for part in range(1, CURVE_POINTS)]
            lines = axes.plot(steps, row.results[0].curve[1:], color=COLOURS[row.optimizer])
            [handles[row.title.replace("`", "")]] = lines
        axes.set_title(JOBS[name].title, fontsize=10)
        axes.set_yscale("log" if name in ("pinn", "ratings") else "linear")
    figure.supxlabel("step", fontsize=10)
    figure.supylabel("training loss", fontsize=10)
    figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=len(handles), frameon=False)
    save_figure(figure, path)


def write_report(studies: dict[str, list[Row]], output_directory: Path) -> None:
    (output_directory / "results.md").write_text(format_tables(studies), "utf-8")
    plot_curves(studies, output_directory / "curves.svg")
    if any(JOBS[name].is_pretraining for name in studies):
        plot_finished_runs(studies, output_directory / "pretraining.svg")
