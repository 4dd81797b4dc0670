"""Parameters sharded over a process mesh. Each thread simulates one process and has its own handle."""

import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

from capi import Optimizer, call, create_struct, ffi, lib, view_as_tensor
from support import assert_rejected, compute_relative_error, make_decaying_gradients

STACK, ROWS, COLUMNS = range(3)
SPLIT_FIELDS = [
    ("global_matrices", "matrix_offset"),
    ("global_rows", "row_offset"),
    ("global_columns", "column_offset"),
]
SHAPE = (2, 40, 28)


def run_mesh(mesh_shape, body):
    """Returns `body(coordinate, mesh_all_reduce)` for each process. A sum involves only the processes of its group."""
    coordinates = list(itertools.product(*map(range, mesh_shape)))
    barriers, parts = {}, {}

    def run_process(coordinate):
        @ffi.callback("nys_mesh_all_reduce", error=1)
        def all_reduce(_context, data, length, dtype, mesh_axes, _stream):
            fixed_axes = [axis for axis in range(len(mesh_shape)) if mesh_axes and not mesh_axes >> axis & 1]
            group = [other for other in coordinates if all(other[axis] == coordinate[axis] for axis in fixed_axes)]
            barrier = barriers.setdefault((mesh_axes, group[0]), threading.Barrier(len(group), timeout=60))
            parts[coordinate] = view_as_tensor(data, length, dtype).clone()
            barrier.wait()
            view_as_tensor(data, length, dtype).copy_(torch.stack([parts[other] for other in group]).sum(0))
            barrier.wait()
            return 0

        return body(coordinate, all_reduce)

    with ThreadPoolExecutor(len(coordinates)) as pool:
        return list(pool.map(run_process, coordinates))


def get_uneven_range(length, index, count):
    """Part `index` of `count` parts of growing length. Of three parts, the first is empty."""
    boundaries = [0, 0, 1, length] if count == 3 else [length * part**2 // count**2 for part in range(count + 1)]
    return min(boundaries[index], length), min(boundaries[index + 1], length)


def get_chunk_range(length, index, count):
    return tuple(min(part * -(-length // count), length) for part in (index, index + 1))


@dataclass
class Layout:
    """For each mesh axis, its size and the tensor axis that it divides, or None for replicas."""

    mesh_shape: tuple
    tensor_axes: tuple
    is_regular: bool = False
    """Whether it divides as `torch.chunk` does, and says so."""

    def get_slices(self, shape, coordinate):
        slices = [slice(0, length) for length in shape]
        for index, count, axis in zip(coordinate, self.mesh_shape, self.tensor_axes, strict=True):
            if axis is not None:
                get_range = get_chunk_range if self.is_regular else get_uneven_range
                slices[axis] = slice(*get_range(shape[axis], index, count))
        return tuple(slices)

    def get_fields(self, shape, coordinate, has_state_ranges=True):
        slices = self.get_slices(shape, coordinate)
        fields = {"batch_dims": 1, "replica_count": 1}
        for mesh_axis, (count, axis) in enumerate(zip(self.mesh_shape, self.tensor_axes, strict=True)):
            if axis is None:
                fields["replica_count"] *= count
                continue
            fields |= dict(zip(SPLIT_FIELDS[axis], (shape[axis], slices[axis].start), strict=True))
            if axis != STACK:
                side, opposite = ("row", "column") if axis == ROWS else ("column", "row")
                fields[f"{side}_mesh_axes"] = 1 << mesh_axis
                fields[f"{side}_shard_len"] = -(-shape[axis] // count) if self.is_regular else 0
                other = slices[ROWS + COLUMNS - axis]
                if has_state_ranges:
                    state_range = get_uneven_range(other.stop - other.start, coordinate[mesh_axis], count)
                    fields[f"{opposite}_state_range"] = state_range
        return fields


LAYOUTS = {
    "rows": Layout((3,), (ROWS,)),
    "columns": Layout((3,), (COLUMNS,)),
    "stack": Layout((2,), (STACK,)),
    "rows and columns": Layout((2, 2), (ROWS, COLUMNS)),
    "stack and rows": Layout((3, 2), (STACK, ROWS)),
    "replicas, columns and rows": Layout((2, 2, 2), (None, COLUMNS, ROWS)),
}


def make_gradients(shape, step_count, dtype=torch.float32):
    stack = [make_decaying_gradients(shape[1:], step_count, dtype) for _ in range(shape[0])]
    return [torch.stack(matrices) for matrices in zip(*stack, strict=True)]


def train(options, gradients, placements, lr=1.0, **step_fields):
    """Steps a parameter for each (slices, fields) of `placements`. Returns the handle and each step's weights."""
    optimizer = Optimizer(**{"rank": 8, "clip_norm": 1, "refresh_every": 4, "shard_batches": 3, "threads": 1} | options)
    for slices, fields in placements:
        optimizer.add(torch.ones_like(gradients[0][slices]) / 64, **fields)
    history = []
    for gradient in gradients:
        optimizer.step([gradient[slices].contiguous() for slices, _ in placements], lr, **step_fields)
        history.append([weights.clone() for weights in optimizer.weights])
    return optimizer, history


def assert_match(options, gradients, layouts, tolerance=1e-4, has_state_ranges=True, lr=1.0):
    """Checks the weights after each step, and the norm, against one process. The layouts share a mesh."""
    shape = gradients[0].shape
    unsharded, expected = train(options, gradients, [(..., {"batch_dims": 1})] * len(layouts), lr)

    def run_process(coordinate, all_reduce):
        placements = [
            (layout.get_slices(shape, coordinate), layout.get_fields(shape, coordinate, has_state_ranges))
            for layout in layouts
        ]
        return placements, *train(options, gradients, placements, lr, mesh_all_reduce=all_reduce)

    results = run_mesh(layouts[0].mesh_shape, run_process)
    for step, index in itertools.product(range(len(gradients)), range(len(layouts))):
        actual = torch.full_like(gradients[0], math.nan)
        for placements, _, history in results:
            actual[placements[index][0]] = history[step][index]
        assert compute_relative_error(actual, expected[step][index]) <= tolerance, (step, index)
    for _, optimizer, _ in results:
        assert optimizer.get_summary().grad_norm == pytest.approx(unsharded.get_summary().grad_norm)


RULES = {
    "clean": {},
    "clean-core": {"rule": "clean-core"},
    "clean-polar": {"rule": "clean-polar", "momentum_bits": 32, "block_size": 16},
    "muon": {"rule": "muon"},
    "adamw": {"rule": "adamw"},
    "sgd": {"rule": "sgd"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rule", RULES)
def test_mesh_shards_match_the_unsharded_stack(rule, layout):
    assert_match(RULES[rule], make_gradients(SHAPE, 4), [LAYOUTS[layout]])


@pytest.mark.parametrize("rule", ["clean", "clean-polar", "muon"])
@pytest.mark.parametrize("shape", [(1, 12, 50), (1, 24, 50), (1, 5, 30), (1, 30, 5)], ids=str)
def test_wide_and_narrow_matrices_match_on_a_mesh(rule, shape):
    assert_match(RULES[rule], make_gradients(shape, 3), [LAYOUTS["rows and columns"]])


@pytest.mark.parametrize(
    ("column_count", "layout"),
    [
        pytest.param(64, Layout((2,), (COLUMNS,), True), id="shards of whole blocks"),
        pytest.param(60, Layout((2,), (COLUMNS,), True), id="one shared block"),
        pytest.param(96, Layout((4,), (COLUMNS,), True), id="separate shared blocks"),
        pytest.param(25, Layout((6,), (COLUMNS,), True), id="narrow and empty shards"),
        pytest.param(70, Layout((2, 3), (ROWS, COLUMNS), True), id="rows and columns"),
        pytest.param(70, Layout((6,), (ROWS,), True), id="one block at a time"),
    ],
)
def test_polar_blocks_match_under_a_regular_division(column_count, layout):
    assert_match(RULES["clean-polar"] | {"ns_steps": 3}, make_gradients((1, 25, column_count), 3), [layout])


@pytest.mark.parametrize("has_state_ranges", [False, True])
def test_parameters_with_different_layouts_share_a_step(has_state_ranges):
    axes = [(ROWS, COLUMNS), (COLUMNS, ROWS), (None, ROWS), (STACK, COLUMNS), (STACK, None)]
    # Rows that become active and inactive make each matrix an embedding table.
    gradients = [gradient * (torch.rand(SHAPE[1], 1) < 0.7) for gradient in make_gradients(SHAPE, 4)]
    assert_match({}, gradients, [Layout((2, 2), pair) for pair in axes], has_state_ranges=has_state_ranges)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("shape", "gradient_rank"), [((1, 2, 90), 2), ((1, 64, 48), 3)], ids=["narrow", "low rank"])
def test_shards_match_if_the_gradient_has_a_lower_rank_than_the_basis(shape, gradient_rank, dtype):
    left = torch.randn(6, 1, shape[1], gradient_rank, dtype=dtype)
    gradients = list(left @ torch.randn(6, 1, gradient_rank, shape[2], dtype=dtype))
    assert_match({"rank": 32, "refresh_first": 64}, gradients, [Layout((4,), (ROWS,))])


def test_shards_draw_the_dither_of_the_unsharded_stack():
    options = RULES["clean-polar"] | {"momentum_bits": 4}
    assert_match(options, make_gradients(SHAPE, 2), [Layout((3, 2), (STACK, COLUMNS)), Layout((3, 2), (ROWS, COLUMNS))])


def test_shards_round_like_the_unsharded_stack():
    """Other noise would change about a third of the weights, and give an error of 3e-3."""
    gradients = make_gradients(SHAPE, 1, torch.bfloat16)
    assert_match({}, gradients, [Layout((3, 2), (STACK, COLUMNS)), Layout((3, 2), (ROWS, COLUMNS))], 5e-4, lr=1e-3)


@pytest.mark.parametrize("rule", ["clean", "clean-polar"])
def test_state_arrays_are_slices_of_the_unsharded_state(rule):
    gradients = make_gradients(SHAPE, 3, torch.float64)
    layout = LAYOUTS["rows and columns"]
    expected = train(RULES[rule], gradients, [(..., {"batch_dims": 1})])[0].get_state()

    def run_process(coordinate, all_reduce):
        slices, fields = layout.get_slices(SHAPE, coordinate), layout.get_fields(SHAPE, coordinate)
        optimizer, _ = train(RULES[rule], gradients, [(slices, fields)], mesh_all_reduce=all_reduce)
        for index, (name, actual) in enumerate(optimizer.get_state().items()):
            info = create_struct("nys_state_info")
            call(lib.nys_state_array, optimizer.handle, 0, index, info)
            part = expected[name]
            for axis, side, offset in [
                (info.split_axis, "row", slices[1]),
                (info.column_split_axis, "column", slices[2]),
            ]:
                if axis >= 0:
                    assert info.has_state_range == (rule == "clean" or name in ("basis", "momentum_factor"))
                    start, end = fields[f"{side}_state_range"] if info.has_state_range else (0, actual.shape[axis])
                    part = part.narrow(axis, offset.start + start, end - start)
            torch.testing.assert_close(actual, part, atol=1e-6, rtol=1e-6, msg=name)

    run_mesh(layout.mesh_shape, run_process)


def test_a_checkpoint_loads_only_into_the_same_shard():
    def create_optimizer(**fields):
        optimizer = Optimizer(rank=2)
        shard = {"global_rows": 16, "global_columns": 24, "row_mesh_axes": 1, "column_mesh_axes": 2}
        optimizer.add(torch.zeros(8, 12), "w", **shard | {"column_state_range": (0, 6)} | fields)
        return optimizer

    checkpoint = create_optimizer().dumps()
    create_optimizer().loads(checkpoint)
    for fields, label in [({"column_offset": 12}, "column split"), ({"column_state_range": (6, 12)}, "column state")]:
        with assert_rejected(lib.NYS_MISMATCH, label):
            create_optimizer(**fields).loads(checkpoint)


def count_sent_elements(column_count, **fields):
    """What the first of four shards of columns passes to the all-reduces of one step of `clean-polar`."""
    layout = Layout((4,), (COLUMNS,), True)
    gradients, lengths = make_gradients((1, 512, column_count), 1), []

    def run_process(coordinate, all_reduce):
        @ffi.callback("nys_mesh_all_reduce", error=1)
        def count_all_reduce(context, data, length, *arguments):
            lengths.extend([length] * (coordinate == (0,)))
            return all_reduce(context, data, length, *arguments)

        shape = gradients[0].shape
        placement = layout.get_slices(shape, coordinate), layout.get_fields(shape, coordinate) | fields
        train(
            {"rule": "clean-polar", "rank": 1, "block_size": 16},
            gradients,
            [placement],
            1.0,
            mesh_all_reduce=count_all_reduce,
        )

    run_mesh(layout.mesh_shape, run_process)
    return sum(lengths)


@pytest.mark.parametrize(("column_count", "shared_block_count"), [(256, 0), (224, 2), (208, 3)])
def test_shards_of_columns_exchange_only_the_blocks_that_span_them(column_count, shared_block_count):
    saved_count = count_sent_elements(column_count, column_shard_len=0) - count_sent_elements(column_count)
    assert saved_count == 512 * (column_count - 16 * shared_block_count)


@pytest.mark.parametrize(
    ("side", "process_count"), [("row", 8), ("row", 64), ("row", 512), ("column", 8), ("column", 128)]
)
@pytest.mark.parametrize("rule", ["clean", "clean-polar"])
def test_memory_per_process_is_below_sharded_adamws(rule, side, process_count):
    """The hidden matrices of Llama 2 7B. Nothing is allocated."""
    shapes = ([(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008)]) * 32
    optimizer = Optimizer(rule=rule, threads=1)
    axis, opposite = (0, "column") if side == "row" else (1, "row")
    for shape in shapes:
        shard = torch.empty(shape, device="meta").chunk(process_count, axis)[0]
        fields = {f"global_{side}s": shape[axis], f"{side}_shard_len": shard.shape[axis]}
        optimizer.add(shard, **fields, **{f"{opposite}_state_range": (0, -(-shape[1 - axis] // process_count))})
    summary = optimizer.get_summary()
    assert summary.state_bytes + summary.scratch_bytes < 8 * sum(map(math.prod, shapes)) / process_count
    assert summary.shard_batch_count == 12 or process_count > 8


@pytest.mark.parametrize(
    ("fields", "fragment"),
    [
        ({"column_offset": 0}, "overlap or omit"),
        ({"replica_count": 2}, "disagree"),
        ({"row_state_range": (0, 4)}, "partition"),
        ({"column_mesh_axes": 4}, "disagree"),
    ],
)
def test_one_inconsistent_process_fails_the_step_on_all(fields, fragment):
    layout = LAYOUTS["rows and columns"]

    def run_process(coordinate, all_reduce):
        weights = torch.zeros(SHAPE)[layout.get_slices(SHAPE, coordinate)].contiguous()
        optimizer = Optimizer()
        optimizer.add(weights, **layout.get_fields(SHAPE, coordinate) | (fields if coordinate == (1, 1) else {}))
        with assert_rejected(lib.NYS_INVALID_ARGUMENT, fragment):
            optimizer.step([torch.ones_like(weights)], 0.1, mesh_all_reduce=all_reduce)
        assert not weights.any()

    run_mesh(layout.mesh_shape, run_process)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"column_offset": 1}, "column_offset is 1; expected 0 without global_columns"),
        ({"global_columns": 7, "column_offset": 2}, "6 columns from column_offset 2 do not fit in global_columns 7"),
        ({"global_matrices": 1, "matrix_offset": 1}, "do not fit in global_matrices 1"),
        ({"global_columns": 1 << 41}, "global_columns 2199023255552 overflows"),
        ({"row_mesh_axes": 1}, "row_mesh_axes is 1; expected 0 without global_rows"),
        ({"global_rows": 8, "global_columns": 12, "row_mesh_axes": 1}, "column_mesh_axes is 0"),
        ({"global_rows": 8, "replica_count": 2}, "row_mesh_axes is 0"),
        ({"global_rows": 8, "global_columns": 12, "row_mesh_axes": 3, "column_mesh_axes": 2}, "common bit"),
        ({"replica_count": 2}, "not a shard"),
        ({"row_shard_len": 4}, "row_shard_len is 4; expected 0 without global_rows"),
        ({"global_rows": 8, "row_shard_len": 3}, "row_shard_len is 3; expected at least its 4 local rows"),
        ({"global_rows": 8, "row_shard_len": 9}, "at most global_rows 8"),
        (
            {"global_columns": 14, "column_offset": 6, "column_shard_len": 7},
            "6 is not a multiple of column_shard_len 7",
        ),
        ({"column_state_range": (0, 3)}, "column_state_range needs global_rows"),
        ({"global_rows": 8, "column_state_range": (3, 7)}, "ends at 7, but it has 6 local columns"),
        ({"global_rows": 8, "column_state_range": (3, 2)}, "column_state_range is [3, 2]"),
    ],
)
def test_invalid_mesh_fields_are_rejected(fields, message):
    with assert_rejected(lib.NYS_INVALID_ARGUMENT, message):
        Optimizer(rank=2).add(torch.zeros(4, 6), **fields)


def test_polar_limits_the_blocks_of_divided_columns():
    optimizer = Optimizer(rule="clean-polar", rank=2, block_size=8, role="hidden")
    optimizer.add(torch.zeros(16, 12), global_columns=8 << 16, column_shard_len=12)
    for column_count in ((8 << 16) + 1, 1 << 37):
        with assert_rejected(lib.NYS_UNSUPPORTED, f"global_columns is {column_count}", "65536 times block_size 8"):
            optimizer.add(torch.zeros(16, 12), global_columns=column_count)


def test_processes_must_agree_on_the_shard_length():
    def run_process(coordinate, all_reduce):
        optimizer = Optimizer(rule="clean-polar", rank=2)
        optimizer.add(
            torch.zeros(8, 6), global_columns=12, column_offset=6 * coordinate[0], column_shard_len=6 * coordinate[0]
        )
        with assert_rejected(lib.NYS_INVALID_ARGUMENT, "disagree", "shard lengths"):
            optimizer.step([torch.ones(8, 6)], 0.1, mesh_all_reduce=all_reduce)

    run_mesh((2,), run_process)


def test_mesh_axes_need_the_mesh_callback():
    optimizer = Optimizer()
    optimizer.add(torch.zeros(4, 6), "w", global_rows=4, row_mesh_axes=1)
    all_reduce = ffi.callback("nys_all_reduce", lambda *_: 0)
    mesh_all_reduce = ffi.callback("nys_mesh_all_reduce", lambda *_: 0)
    with assert_rejected(lib.NYS_INVALID_ARGUMENT, '"w"', "needs a mesh_all_reduce"):
        optimizer.step([torch.ones(4, 6)], 0.1, all_reduce=all_reduce)
    with assert_rejected(lib.NYS_INVALID_ARGUMENT, "both set"):
        optimizer.step([torch.ones(4, 6)], 0.1, all_reduce=all_reduce, mesh_all_reduce=mesh_all_reduce)
