"""The rank to which `nys_deal` assigns each parameter. test_mpi.py tests steps on partitioned parameters."""

import itertools
import random

import pytest
import torch

from capi import Optimizer, call, ffi, lib
from support import assert_rejected


def partition_params(optimizer, shapes, rank, rank_count, names=None, **fields):
    """`fields` are lists, with an entry for each parameter."""
    names = [ffi.new("char[]", name.encode()) for name in names or (f"w{index}" for index in range(len(shapes)))]
    arrays = [ffi.new("int64_t[]", list(shape)) for shape in shapes]
    entries = [
        {"size": ffi.sizeof("nys_param"), "name": name, "shape": array, "ndim": len(array)}
        | {key: values[index] for key, values in fields.items()}
        for index, (name, array) in enumerate(zip(names, arrays, strict=True))
    ]
    owners = ffi.new("int32_t[]", len(shapes))
    call(lib.nys_deal, optimizer.handle, ffi.new("nys_param[]", entries), len(shapes), rank, rank_count, owners)
    return list(owners)


def compute_max_load(sizes, owners):
    return max(sum(size for size, owner in zip(sizes, owners, strict=True) if owner == rank) for rank in set(owners))


@pytest.mark.parametrize("rank_count", [2, 3])
def test_adamws_partition_is_within_four_thirds_of_the_optimum(rank_count):
    rng = random.Random(rank_count)
    for _ in range(10):
        sizes = [rng.randint(100, 5000) for _ in range(7)]
        optimal_load = min(
            compute_max_load(sizes, owners) for owners in itertools.product(range(rank_count), repeat=len(sizes))
        )
        owners = partition_params(Optimizer(rule="adamw"), [(size,) for size in sizes], 0, rank_count)
        assert compute_max_load(sizes, owners) <= 4 / 3 * optimal_load


def test_the_partition_balances_rule_cost_and_not_size():
    optimizer = Optimizer(rule="muon")
    group = optimizer.add_group(rule="adamw")
    # Muon takes about 30,000 flop per weight of the first matrix, so it costs more than the three larger ones.
    assert partition_params(optimizer, [(1024, 1024), *[(2048, 2048)] * 3], 0, 2, group=[0, *[group] * 3]) == [
        0,
        1,
        1,
        1,
    ]
    # A stack of eight matrices costs eight times as much as one matrix.
    shapes = [(8, 256, 256), *[(256, 256)] * 8]
    assert partition_params(Optimizer(), shapes, 0, 2, batch_dims=[1] + [0] * 8) == [0] + [1] * 8


@pytest.mark.parametrize("rank_count", [1, 3, 2**31 - 1])
def test_ranks_agree_and_register_their_own_parameters_in_order(rank_count):
    shapes = [(40, 30), (7, 1), (64, 64), (0, 3), (40, 30), (9, 50)]
    expected = partition_params(Optimizer(), shapes, 0, rank_count)
    for rank in {*expected, rank_count - 1}:
        optimizer = Optimizer(threads=1 + rank % 2)
        assert partition_params(optimizer, shapes, rank, rank_count) == expected
        local_names = [f"w{index}" for index, owner in enumerate(expected) if owner == rank]
        assert [line.split()[0] for line in optimizer.describe().splitlines()[1:-2]] == local_names
    assert len(set(expected)) == min(rank_count, len(shapes)) and partition_params(Optimizer(), [], 0, rank_count) == []


def test_rejections_are_the_same_on_every_rank_and_register_nothing():
    optimizer, shapes = Optimizer(), [(8, 8), (4, 4)]
    for rank in (0, 1):
        for status, fragments, fields in [
            (lib.NYS_INVALID_ARGUMENT, ['"w"', "already registered"], {"names": ["w", "w"]}),
            (lib.NYS_INVALID_ARGUMENT, ["parameter 1", "needs a name"], {"names": ["w", ""]}),
            (lib.NYS_UNSUPPORTED, ['"w1"', "shard"], {"global_rows": [0, 8]}),
            (lib.NYS_INVALID_ARGUMENT, ['"w1"', "no group 5"], {"group": [0, 5]}),
            (lib.NYS_INVALID_ARGUMENT, ["params[1]", "ndim is 9"], {"ndim": [2, 9]}),
            (lib.NYS_INVALID_ARGUMENT, ["params[1]", "NYS_PARAM_INIT"], {"size": [ffi.sizeof("nys_param"), 0]}),
        ]:
            with assert_rejected(status, *fragments):
                partition_params(optimizer, shapes, rank, 2, **fields)
    for rank, rank_count, fragments in [(2, 2, "rank is 2"), (0, 0, "0 ranks"), (-1, 2, "rank is negative")]:
        with assert_rejected(lib.NYS_INVALID_ARGUMENT, fragments):
            partition_params(optimizer, shapes, rank, rank_count)
    with assert_rejected(lib.NYS_INVALID_ARGUMENT, "owners is a null"):
        call(lib.nys_deal, optimizer.handle, ffi.NULL, 1, 0, 1, ffi.NULL)
    assert optimizer.get_summary().param_count == 0

    partition_params(optimizer, shapes, 0, 2)
    with assert_rejected(lib.NYS_INVALID_ARGUMENT, '"w0"', "all_reduce"):
        optimizer.step([torch.ones(8, 8)], 0.1, weights=[torch.zeros(8, 8)])
