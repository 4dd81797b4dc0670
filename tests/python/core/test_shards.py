"""Matrices sharded by rows. Each thread simulates one process and has its own handle."""

import pytest
import torch

from capi import Optimizer, ffi, lib
from support import assert_rejected, compute_relative_error, make_decaying_gradients, run_ranks

ROWS, COLUMNS = 96, 40


def run_training(rule, gradients, rows=slice(0, ROWS), all_reduce=None, matrix_count=1, **options):
    """Trains sharded matrices, a sharded vector, and a matrix that is replicated on every rank."""
    optimizer, shard = (
        Optimizer(rule=rule, rank=8, clip_norm=1, **options),
        {"global_rows": ROWS, "row_offset": rows.start} if all_reduce else {},
    )
    for _ in range(matrix_count):
        optimizer.add(torch.zeros(ROWS, COLUMNS)[rows], **shard)
    optimizer.add(torch.zeros(ROWS)[rows], **shard)
    optimizer.add(torch.zeros(ROWS, COLUMNS))
    for gradient in gradients:
        grads = [*[gradient[rows]] * matrix_count, gradient[rows, 0].contiguous(), gradient]
        optimizer.step(grads, 0.1, all_reduce=all_reduce or ffi.NULL)
    return optimizer


@pytest.mark.parametrize("shape", [(ROWS, 3), (4, COLUMNS)])
def test_shards_of_a_narrow_matrix_match_the_unsharded_matrix(shape):
    gradients = torch.randn(12, *shape, dtype=torch.float64)

    def compute_last_update(rows, all_reduce=ffi.NULL, **shard):
        optimizer = Optimizer(rank=min(shape) + 1, refresh_first=12)
        optimizer.add(torch.zeros(shape, dtype=torch.float64)[rows], **shard)
        for step, gradient in enumerate(gradients):
            optimizer.step([gradient[rows]], float(step == 11), all_reduce=all_reduce)
        return optimizer.weights[0]

    row_boundaries = [0, 1, shape[0]]
    shards, _ = run_ranks(
        2,
        lambda rank, all_reduce: compute_last_update(
            slice(*row_boundaries[rank : rank + 2]), all_reduce, global_rows=shape[0], row_offset=row_boundaries[rank]
        ),
    )
    assert compute_relative_error(torch.cat(shards), compute_last_update(slice(None))) < 1e-4


@pytest.mark.parametrize("rule", ["clean", "clean-core", "adamw", "sgd"])
@pytest.mark.parametrize("row_boundaries", [[0, 48, 96], [0, 1, 1, 96]], ids=["even", "uneven and empty"])
@pytest.mark.parametrize("active_fraction", [1, 0.7], ids=["dense", "table"])
def test_shards_match_the_unsharded_matrix(rule, row_boundaries, active_fraction):
    gradients = [
        gradient * (torch.rand(ROWS, 1) < active_fraction) for gradient in make_decaying_gradients((ROWS, COLUMNS), 12)
    ]
    unsharded = run_training(rule, gradients)
    ranks, _ = run_ranks(
        len(row_boundaries) - 1,
        lambda rank, all_reduce: run_training(rule, gradients, slice(*row_boundaries[rank : rank + 2]), all_reduce),
    )
    for index in (0, 1):
        assert (
            compute_relative_error(torch.cat([rank.weights[index] for rank in ranks]), unsharded.weights[index]) < 1e-4
        )
    assert compute_relative_error(ranks[0].weights[2], unsharded.weights[2]) < 1e-4
    assert all(torch.equal(rank.weights[2], ranks[0].weights[2]) for rank in ranks)
    assert ranks[0].get_summary().grad_norm == pytest.approx(unsharded.get_summary().grad_norm)


def test_the_number_of_reductions_grows_with_shard_batches_and_not_with_the_parameters():
    gradients = make_decaying_gradients((ROWS, COLUMNS), 3)

    def count_reductions(matrix_count, shard_batches):
        def run_rank(rank, all_reduce):
            rows = slice(48 * rank, 48 * rank + 48)
            run_training("clean", gradients, rows, all_reduce, matrix_count, shard_batches=shard_batches)

        # Each step has one more, for the norm.
        return run_ranks(2, run_rank)[1] - len(gradients)

    assert count_reductions(1, 1) == count_reductions(5, 1) == count_reductions(5, 2) / 2


def test_a_nan_on_one_rank_makes_all_skip():
    def run_rank(rank, all_reduce):
        optimizer = Optimizer()
        optimizer.add(torch.zeros(4, 6), "w", global_rows=8, row_offset=4 * rank)
        optimizer.step([torch.full((4, 6), float("nan") if rank else 1.0)], 0.1, all_reduce=all_reduce)
        assert not optimizer.weights[0].any()
        return optimizer.get_outcome()

    (first, second), _ = run_ranks(2, run_rank)
    assert first[0] == second[0] == lib.NYS_SKIPPED and "another process" in first[1] and '"w"' in second[1]


def test_ranks_that_disagree_get_a_status_and_do_not_block():
    def run_rank(rank, all_reduce):
        optimizer = Optimizer()
        optimizer.add(torch.zeros(4, 6), global_rows=8, row_offset=4 * rank)
        with assert_rejected(lib.NYS_INVALID_ARGUMENT, "disagree"):
            optimizer.step([torch.ones(4, 6) if rank else None], 0.1, all_reduce=all_reduce)

    run_ranks(2, run_rank)


def test_invalid_shards_are_rejected():
    for rule in ("soap", "stiefel"):
        with assert_rejected(lib.NYS_UNSUPPORTED, rule, "shard"):
            Optimizer(rule=rule).add(torch.zeros(1, 6), global_rows=8)
    optimizer = Optimizer()
    optimizer.add(torch.zeros(1, 6), "w", global_rows=8)
    assert ffi.string(optimizer.get_reports()[0].rule) == b"clean"
    with assert_rejected(lib.NYS_INVALID_ARGUMENT, '"w"', "all_reduce"):
        optimizer.step([torch.ones(1, 6)], 0.1)
    with assert_rejected(lib.NYS_CALLBACK, "returned 7"):
        optimizer.step([torch.ones(1, 6)], 0.1, all_reduce=ffi.callback("nys_all_reduce", lambda *_: 7))
    assert not optimizer.weights[0].any()
