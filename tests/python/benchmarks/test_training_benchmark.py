"""The training benchmark's tuning, journal and report, on a job that takes milliseconds."""

import dataclasses
import math
from xml.etree import ElementTree

import pytest
import torch

from train import jobs, report, runs, study, tuning


def make_regression_task(generator):
    model = torch.nn.Linear(40, 48)
    inputs, target_weights = torch.randn(64, 40, generator=generator), torch.randn(40, 48, generator=generator)

    def loss():
        return (model(inputs) - inputs @ target_weights).square().mean()

    return jobs.Task(model, loss, loss)


@pytest.fixture
def job(monkeypatch):
    job = jobs.Job("llama-48-64", "Regression", make_regression_task, 40, 0.064)
    monkeypatch.setitem(jobs.JOBS, job.name, job)
    # A run changes these settings for its whole process.
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(torch, "set_flush_denormal", lambda is_enabled: None)
    return job


@pytest.fixture
def journal(tmp_path):
    return runs.Journal(tmp_path / "runs.jsonl")


def test_an_interrupted_study_resumes_without_repeating_a_run(job, journal, tmp_path):
    uninterrupted = study.run_study(journal, job, ["clean", "muon"])
    lines = journal.path.read_text().splitlines(keepends=True)
    journal.path.write_text("".join(lines[: len(lines) // 2]))
    resumed = study.run_study(journal, job, ["clean", "muon"])
    assert len(journal.path.read_text().splitlines()) == len(lines)
    assert [row.loss for row in resumed] == [row.loss for row in uninterrupted]

    report.write_report({job.name: resumed}, tmp_path)
    adamw = next(
        line for line in (tmp_path / "results.md").read_text("utf-8").splitlines() if line.startswith("| AdamW |")
    )
    assert f"| {uninterrupted[0].loss:#.4g} ± " in adamw and "| 100% | 1.00 |" in adamw
    assert uninterrupted[0].results[0].state_bytes == pytest.approx(8 * 41 * 48, abs=16)
    for plot in "curves.svg", "pretraining.svg":
        assert {"AdamW", "clean", "Muon"} <= set(ElementTree.parse(tmp_path / plot).getroot().itertext())


def test_losses_from_another_machine_are_reused_and_times_are_not(job, journal, monkeypatch):
    run = runs.Run(job.name, "clean", {"lr": 0.1, "weight_decay": 0}, job.steps)
    monkeypatch.setattr(runs, "train", lambda run: runs.Result(1.0, [], 0, 0, 1.0, 5.0, "another"))
    journal.get_result(run)
    monkeypatch.setattr(runs, "train", lambda run: runs.Result(2.0, [], 0, 0, 0.5, 3.0))
    assert (journal.estimate_seconds(run), journal.get_result(run).loss) == (23, 1)
    monkeypatch.setattr(runs, "train", lambda run: runs.Result(2.0, [], 0, 0, 0.5, 1.0))
    assert journal.estimate_seconds(dataclasses.replace(run, settings={"lr": 0.2, "weight_decay": 0}, seed=1)) == 23
    assert journal.estimate_seconds(dataclasses.replace(run, settings=run.settings | {"rank": 8})) == 21


def test_a_change_in_the_machines_speed_favors_no_optimizer(job, journal, monkeypatch):
    costs = []
    for optimizer, slowdown in [("adamw", 1), ("muon", 2)]:
        result = runs.Result(1.0, [], 0, 0, 0.5 * slowdown, 3.0 * slowdown)
        monkeypatch.setattr(runs, "train", lambda run, result=result: result)
        costs.append(journal.estimate_seconds(runs.Run(job.name, optimizer, {"lr": 0.1}, job.steps)))
    assert costs == [23, 23]


@pytest.mark.parametrize("best_lr", [0.004, 0.064, 0.512])
def test_the_search_finds_the_best_learning_rate_from_either_side(job, journal, monkeypatch, best_lr):
    monkeypatch.setattr(
        runs, "train", lambda run: runs.Result(math.log(run.settings["lr"] / best_lr) ** 2, [], 0, 0, 1, 1)
    )
    assert tuning.search_setting(journal, job, "adamw", {"lr": job.lr}, "lr") == {"lr": best_lr}


def test_the_time_to_a_loss_is_exact_where_the_loss_is_linear_in_log_time():
    def make_row(cost, shorter_runs=()):
        return study.Row(
            "clean", "", {}, cost, [runs.Result(10 - math.log(cost), [], 0, 0, 1, 1)], cost, [*shorter_runs]
        )

    timed_row = make_row(1000, [make_row(500), make_row(250)])
    assert timed_row.interpolate_seconds(10 - math.log(300)) == pytest.approx(300)
    assert timed_row.interpolate_seconds(10 - math.log(200)) is None
