"""The default `rank=auto`: its memory limits, the ranks that it selects, and loading state of another rank."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

import nystep
from nystep._handle import Handle, ParamReport, Report

Arrays = dict[str, NDArray[np.float32]]
FIXED_SCRATCH_BYTES = 512 << 10
SIDES = [2, 3, 4, 8, 16, 31, 33, 40, 64, 128, 4096, 10**6]


def create_report(shape: tuple[int, ...], dtype: str = "float32", **options: Any) -> Report:
    handle = Handle({"threads": 1, **options})
    handle.add_param("weight", shape, dtype)
    return handle.get_report()


def get_layout(report: ParamReport) -> tuple[str, int, int]:
    return report.rule, report.left_rank, report.right_rank


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rule", ["clean", "clean-core"])
def test_memory_stays_within_the_limits_that_adamw_sets(rule: str, dtype: str) -> None:
    thread_scratch_bytes = create_report((1,), rule="adamw").scratch_bytes + FIXED_SCRATCH_BYTES
    for shape in [(rows, columns) for rows in SIDES for columns in SIDES]:
        limit = create_report(shape, dtype, rule="adamw").state_bytes
        report = create_report(shape, dtype, rule=rule)
        assert report.state_bytes <= limit, shape
        assert report.state_bytes + report.scratch_bytes <= 3 * limit + thread_scratch_bytes, shape


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((768, 768), ("clean", 32, 32)),
        ((128, 128), ("clean", 32, 32)),
        ((4096, 64), ("clean", 32, 32)),
        ((64, 64), ("clean", 27, 27)),
        ((4096, 8), ("clean", 5, 5)),
        ((8, 4096), ("clean", 6, 6)),
        ((10**6, 16), ("clean", 12, 12)),
        ((3, 10**6), ("clean", 1, 1)),
        ((10**6, 3), ("adamw", 0, 0)),
        ((4, 4), ("adamw", 0, 0)),
    ],
)
def test_the_selected_ranks_do_not_change(shape: tuple[int, int], expected: tuple[str, int, int]) -> None:
    """State that was saved under `rank=auto` loads only while these hold."""
    assert get_layout(create_report(shape).params["weight"]) == expected
    assert get_layout(create_report(shape, transport=False).params["weight"]) == expected


def test_an_explicit_rank_and_a_rule_without_a_rank_have_no_limit() -> None:
    assert get_layout(create_report((10**6, 3), rank=32).params["weight"]) == ("clean", 32, 3)
    for rule in ("soap", "muon", "stiefel", "sgd"):
        assert create_report((10**6, 3), rule=rule).params["weight"].rule == rule


@pytest.mark.parametrize("shape", [(4096, 8), (64, 64), (4096, 3)])
def test_every_shard_and_stack_gets_the_rank_of_one_unsharded_matrix(shape: tuple[int, int]) -> None:
    rows, columns = shape
    handle = Handle({})
    handle.add_param("whole", shape, "float32")
    handle.add_param("stack", (5, *shape), "float32", batch_dims=1)
    for row_count in (0, 1, rows - 1):
        handle.add_param(f"shard{row_count}", (row_count, columns), "float32", global_rows=rows)
    assert len({get_layout(report) for report in handle.get_report().params.values()}) == 1


def make_arrays(seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    shapes = {"narrow": (50, 2), "factor": (50, 8), "bias": (8,)}
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def test_a_step_equals_one_with_the_selected_rule_and_rank() -> None:
    actual = nystep.Optimizer(make_arrays(0))
    expected = nystep.Optimizer(rank=actual.report().params["factor"].left_rank)
    adamw_group = expected.add_group(rule="adamw", beta2=0.99)
    for name, weights in make_arrays(0).items():
        expected.add(name, weights, group=0 if name == "factor" else adamw_group)
    for seed in range(1, 4):
        actual.step(make_arrays(seed), 0.1)
        expected.step(make_arrays(seed), 0.1)
    np.testing.assert_equal(actual.params, expected.params)
    assert actual.options()["rank"] == "auto"
    assert actual.describe().splitlines()[1].split()[:4] == ["narrow", "50x2", "0", "adamw"]


def test_a_checkpoint_supplies_a_rank_that_is_not_explicit(tmp_path: Path) -> None:
    resumed = copy.deepcopy(nystep.Optimizer(make_arrays(0)))
    resumed.step(make_arrays(1), 0.1)
    for rank in (32, 2, "auto"):
        source = nystep.Optimizer(make_arrays(0), rank=rank)
        source.step(make_arrays(1), 0.1)
        source.save(tmp_path / "saved")
        resumed.load(tmp_path / "saved")
        assert resumed.options()["rank"] == rank
        for name, weights in resumed.params.items():
            weights[...] = source.params[name]
        duplicate = copy.deepcopy(resumed)
        for optimizer in (source, resumed, duplicate):
            optimizer.step(make_arrays(2), 0.1)
            np.testing.assert_equal(optimizer.params, source.params)


@pytest.mark.parametrize(("options", "is_corrupted"), [({"rank": "auto"}, False), ({}, True)])
def test_a_rejected_checkpoint_preserves_the_layout(
    tmp_path: Path, options: dict[str, Any], is_corrupted: bool
) -> None:
    path = tmp_path / "saved"
    nystep.Optimizer(make_arrays(0), rank=32).save(path)
    if is_corrupted:
        path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    optimizer = nystep.Optimizer(make_arrays(0), **options)
    expected = optimizer.describe()
    with pytest.raises(nystep.Error, match="corrupted" if is_corrupted else '"narrow" was saved with rule "clean"'):
        optimizer.load(path)
    assert optimizer.describe() == expected


@pytest.mark.parametrize("lr", [3e-3, 1e-2])
def test_lora_factors_reach_a_lower_loss_than_under_adamw(lr: float) -> None:
    side, lora_rank, step_count = 128, 8, 300

    def compute_final_loss(**options: Any) -> float:
        rng = np.random.default_rng(0)
        mixing = np.arange(1, side + 1)[:, None] ** -0.5 * np.linalg.qr(rng.standard_normal((side, side)))[0]
        target = rng.standard_normal((side, lora_rank)) @ rng.standard_normal((lora_rank, side)) / side**0.5
        down = rng.standard_normal((lora_rank, side)) / side**0.5
        up = np.zeros((side, lora_rank))
        optimizer = nystep.Optimizer([down, up], threads=1, **options)
        for step in range(step_count):
            inputs = rng.standard_normal((32, side)) @ mixing
            errors = inputs @ (up @ down - target).T / 32
            optimizer.step([(errors @ up).T @ inputs, errors.T @ (inputs @ down.T)], lr * (1 - step / step_count))
        return float(np.square(mixing @ (up @ down - target).T).sum())

    assert compute_final_loss() < 0.5 * compute_final_loss(rule="adamw")
