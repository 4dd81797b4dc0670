"""The C API's checks during a step: the skip limit, the caller's state, and the agreement of ranks."""

import math

import pytest
import torch

from capi import Optimizer, ffi, lib
from support import are_identical, assert_rejected, each_rule, run_ranks

FINITE, NONFINITE = torch.ones(5), torch.full((5,), math.nan)


def take_steps(optimizer, gradients, **fields):
    for gradient in gradients:
        optimizer.step([gradient], 0.1, **fields)


def test_a_skip_fails_if_it_is_the_100th_in_200_steps():
    optimizer = Optimizer([torch.ones(5)])
    # The first skip leaves the window one step before the 100th skip.
    take_steps(optimizer, [NONFINITE, FINITE] * 99 + [FINITE] * 2 + [NONFINITE, FINITE])
    take_steps(optimizer, [NONFINITE])
    with assert_rejected(lib.NYS_NONFINITE, "of the last 200 steps", '"param0"'):
        # A GPU reports it one step later.
        take_steps(optimizer, [NONFINITE] * 3)
    take_steps(optimizer, [FINITE] * 2)
    assert optimizer.get_outcome() == (lib.NYS_OK, "")


@each_rule
@pytest.mark.parametrize(("dtype", "value"), [(torch.float32, math.nan), (torch.float64, -math.inf)])
def test_a_step_on_nonfinite_state_names_the_array_and_changes_no_weight(rule, dtype, value):
    optimizer = Optimizer(rule=rule, rank=4, state="host")
    optimizer.add(torch.ones(5), "bias")
    optimizer.add(torch.ones(2, 12, 9, dtype=dtype), "stack", batch_dims=1)
    gradients = [torch.randn_like(weights) for weights in optimizer.weights]
    arrays = optimizer.get_state(1)
    state = [*optimizer.get_state(0).values(), *arrays.values()]
    optimizer.step(gradients, 0.1, state=state)
    before = [weights.clone() for weights in optimizer.weights]
    for name, array in [item for item in arrays.items() if item[1].is_floating_point()]:
        last = array.view(-1)[-1]
        saved = last.clone()
        last.fill_(value)
        with assert_rejected(lib.NYS_NONFINITE, f'state array "{name}" of parameter "stack" is not finite'):
            for _ in range(2):
                optimizer.step(gradients, 0.1, state=state)
        last.copy_(saved)
    assert are_identical(before, optimizer.weights)
    optimizer.step(gradients, 0.1, state=state)
    assert optimizer.get_outcome() == (lib.NYS_OK, "")


@pytest.mark.parametrize("index", [0, 65535, 65536, 140_000])
def test_the_scan_covers_a_large_array(index):
    optimizer = Optimizer([torch.ones(140_001)], rule="sgd", state="host")
    state = list(optimizer.get_state().values())
    state[0][index] = math.inf
    with assert_rejected(lib.NYS_NONFINITE, '"momentum"'):
        take_steps(optimizer, [torch.ones(140_001)] * 2, state=state)
    assert optimizer.weights[0].eq(1).all()


def test_state_unchanged_does_not_cover_a_parameter_that_the_scan_omitted():
    optimizer = Optimizer([torch.ones(5), torch.ones(5)], rule="sgd", state="host")
    state = [array for index in (0, 1) for array in optimizer.get_state(index).values()]
    optimizer.step([FINITE, FINITE], 0.1, state=state)
    state[2][0] = math.nan
    optimizer.step([FINITE, None], 0.1, state=state)
    with assert_rejected(lib.NYS_NONFINITE, '"param1"'):
        for _ in range(2):
            optimizer.step([FINITE, FINITE], 0.1, state=state, state_unchanged=1)


def reject_on_all_ranks(fragments, row_ranges=((0, 4), (4, 8)), options=None, lr=0.1, **fields):
    """`options`, `lr` and `fields` apply only to rank 1."""

    def run_rank(rank, all_reduce):
        start, end = row_ranges[rank]
        optimizer = Optimizer(**(options or {}) if rank == 1 else {})
        optimizer.add(torch.zeros(end - start, 6), "w", global_rows=8, row_offset=start)
        step_fields = {"lr": lr, **fields} if rank == 1 else {"lr": 0.1}
        with assert_rejected(lib.NYS_INVALID_ARGUMENT, fragments):
            optimizer.step([torch.ones(end - start, 6)], all_reduce=all_reduce, **step_fields)
        summary = optimizer.get_summary()
        assert not any(array.any() for array in [*optimizer.weights, *optimizer.get_state().values()])
        assert summary.steps_applied == summary.steps_skipped == 0

    run_ranks(len(row_ranges), run_rank)


@pytest.mark.parametrize(
    "row_ranges",
    [[(0, 4), (0, 4)], [(0, 5), (4, 8)], [(0, 3), (4, 8)], [(0, 8), (0, 8)], [(0, 3), (2, 4), (5, 8)], [(0, 7)]],
    ids=str,
)
def test_shards_must_hold_each_row_once(row_ranges):
    reject_on_all_ranks("overlap or omit rows", row_ranges)


@pytest.mark.parametrize(
    "option",
    [
        "seed=1",
        "beta1=0.8",
        "beta2=0.5",
        "eps=0.1",
        "weight_decay=0.1",
        "lr_scale=2",
        "mu=0.95",
        "rho=0.5",
        "refresh_every=5",
        "rank=2",
        "rule=sgd",
        "clip_norm=1",
        "nonfinite=error",
    ],
)
def test_ranks_with_shards_must_share_their_options(option):
    reject_on_all_ranks("disagree on options", options=dict([option.split("=")]))


@pytest.mark.parametrize("fields", [{"lr": 0.2}, {"grad_multiplier": 0.5}, {"refresh": lib.NYS_REFRESH_NEVER}], ids=str)
def test_ranks_with_shards_must_share_their_arguments(fields):
    reject_on_all_ranks("disagree on options", **fields)


def test_ranks_without_shards_share_only_clip_norm_and_nonfinite():
    def run_rank(rank, all_reduce):
        optimizer = Optimizer([torch.ones(5)], seed=rank, beta1=0.1 * rank)
        optimizer.step([FINITE], 0.1 * rank, all_reduce=all_reduce)
        assert optimizer.get_outcome() == (lib.NYS_OK, "")
        optimizer.set(clip_norm=rank)
        with assert_rejected(lib.NYS_INVALID_ARGUMENT, "disagree on options"):
            optimizer.step([FINITE], 0.1, all_reduce=all_reduce)

    run_ranks(2, run_rank)


@pytest.mark.parametrize("has_shards", [False, True])
def test_nonfinite_state_on_one_rank_fails_the_step_on_all(has_shards):
    def run_rank(rank, all_reduce):
        optimizer = Optimizer(rule="sgd", state="host")
        optimizer.add(torch.ones(5), "w", **{"global_rows": 10, "row_offset": 5 * rank} if has_shards else {})
        state = list(optimizer.get_state().values())
        state[0][0] = math.nan if rank else 0
        with assert_rejected(
            lib.NYS_NONFINITE, '"momentum" of parameter "w"' if rank else "state array in another process"
        ):
            optimizer.step([FINITE], 0.1, state=state, all_reduce=all_reduce)
        assert optimizer.weights[0].eq(1).all()
        state[0][0] = 0
        optimizer.step([FINITE], 0.1, state=state, all_reduce=all_reduce)
        assert optimizer.get_outcome() == (lib.NYS_OK, "")

    run_ranks(2, run_rank)


def test_a_skip_history_must_be_aligned():
    with assert_rejected(lib.NYS_INVALID_ARGUMENT, "skip_history is not aligned"):
        Optimizer([torch.ones(5)]).step([FINITE], 0.1, skip_history=ffi.cast("uint64_t *", 68))
