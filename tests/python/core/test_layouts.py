"""Shapes, strides and the choice of matrices."""

import pytest
import torch

from capi import Optimizer, lib
from support import (
    assert_rejected,
    compute_max_error,
    compute_relative_error,
    compute_updates,
    each_dtype,
    each_rule,
    make_decaying_gradients,
    make_rule_inputs,
)


def with_axis_order(tensor, order):
    """Returns a copy of `tensor` whose axes are stored in `order`."""
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


@each_rule
@each_dtype
@pytest.mark.parametrize(
    ("shape", "row_dims"), [((24, 6, 2, 2), 1), ((2, 2, 6, 24), 3)], ids=["out-in-h-w", "h-w-in-out"]
)
def test_convolution_kernels_are_matrices_in_any_memory_order(rule, dtype, shape, row_dims):
    matrices, options = make_rule_inputs("soap", 12, dtype)
    options |= {"rule": rule, "rank": 8, "momentum_bits": 32}
    expected = torch.stack(compute_updates(matrices, **options)).sum(0)
    for weight_order, grad_order in [
        ([0, 1, 2, 3],) * 2,
        ([0, 2, 3, 1],) * 2,
        ([3, 2, 1, 0],) * 2,
        ([2, 3, 1, 0], [0, 2, 3, 1]),
    ]:
        grads = [with_axis_order(matrix.reshape(shape), grad_order) for matrix in matrices]
        weights, optimizer, total = (
            with_axis_order(torch.zeros(shape, dtype=dtype), weight_order),
            Optimizer(**options),
            0,
        )
        optimizer.add(weights, like=grads[0], row_dims=row_dims)
        for grad in grads:
            weights.zero_()
            optimizer.step([grad], 1.0)
            total = total - weights.double()
        assert (optimizer.get_reports()[0].rows, optimizer.get_reports()[0].columns) == (24, 24)
        assert compute_relative_error(total.reshape(24, 24), expected) < max(1e-4, torch.finfo(dtype).eps)


VIEWS = {
    "transposed": lambda x: x.T.contiguous().T,
    "sliced": lambda x: torch.nn.functional.pad(x, (3, 4, 1, 2))[1:-2, 3:-4],
    "every other": lambda x: x.repeat_interleave(2, 1)[:, ::2],
}


@each_rule
@each_dtype
@pytest.mark.parametrize("view", VIEWS)
def test_strided_gradients_and_weights_give_the_contiguous_result(rule, dtype, view):
    gradients, options = make_rule_inputs(rule, 12, dtype)
    expected, strided = compute_updates(gradients, **options), [VIEWS[view](gradient) for gradient in gradients]
    tolerance = max(1e-4, torch.finfo(dtype).eps)
    assert compute_max_error(compute_updates(strided, **options), expected) < tolerance
    assert (
        compute_max_error(compute_updates(strided, VIEWS[view](torch.zeros_like(gradients[0])), **options), expected)
        < tolerance
    )
    assert (
        compute_max_error(compute_updates(gradients, VIEWS[view](torch.zeros_like(gradients[0])), **options), expected)
        < tolerance
    )


@pytest.mark.parametrize("view", VIEWS)
def test_large_strided_matrices(view):
    gradients = make_decaying_gradients((1100, 900), 3)
    strided = [VIEWS[view](gradient) for gradient in gradients]
    assert (
        compute_max_error(compute_updates(strided, VIEWS[view](torch.zeros(1100, 900))), compute_updates(gradients))
        < 1e-4
    )


@each_rule
def test_strides_of_unit_axes_are_ignored_and_gradients_may_be_broadcast(rule):
    gradients, options = make_rule_inputs(rule, 4)
    m, n = gradients[0].shape
    unusually_strided = [gradient.as_strided((1, m, 1, n, 1), (7, n, 0, 1, 999)) for gradient in gradients]
    assert (
        compute_max_error(
            [u.view(m, n) for u in compute_updates(unusually_strided, **options)], compute_updates(gradients, **options)
        )
        == 0
    )
    rows = [gradient[:1].expand(m, n) for gradient in gradients]
    assert (
        compute_max_error(
            compute_updates(rows, **options), compute_updates([row.contiguous() for row in rows], **options)
        )
        == 0
    )


@each_rule
@each_dtype
def test_scalars_vectors_and_empty_tensors_get_adamw(rule, dtype):
    shapes = [(), (1,), (9,), (1, 9), (9, 1), (1, 9, 1, 1), (0,), (0, 5), (5, 0, 3)]
    expected = "sgd" if rule == "sgd" else "adamw"
    optimizer, reference_optimizer = (
        Optimizer(
            [torch.ones(shape, dtype=dtype) for shape in shapes], rule=name, beta1=0.9, beta2=0.99, vector_lr_scale=1
        )
        for name in (rule, expected)
    )
    for _ in range(3):
        grads = [torch.randn(shape).to(dtype) for shape in shapes]
        optimizer.step(grads, 0.1)
        reference_optimizer.step(grads, 0.1)
    assert (
        all(torch.equal(a, b) for a, b in zip(optimizer.weights, reference_optimizer.weights, strict=True))
        and optimizer.weights[2].ne(1).any()
    )
    assert [line.split()[3] for line in optimizer.describe().splitlines()[1:-2]] == [expected] * len(shapes)


@pytest.mark.parametrize("rule", ["clean", "clean-core"])
def test_a_rank_above_a_sides_length_gives_that_side_a_full_rank_basis(rule):
    optimizer = Optimizer([torch.zeros(5, 100), torch.zeros(100, 7), torch.zeros(2, 3)], rule=rule, rank=32)
    optimizer.step([torch.randn_like(weights) for weights in optimizer.weights], 0.1)
    assert [(report.left_rank, report.right_rank) for report in optimizer.get_reports()] == [(5, 32), (32, 7), (2, 3)]
    basis = optimizer.get_state(0)["left_basis"]
    assert compute_relative_error(basis @ basis.T, torch.eye(5)) < 1e-5


@each_rule
def test_stacked_matrices_are_independent(rule):
    """Changing one matrix's gradients changes only that matrix's updates, and each has its own state."""
    layers = [make_rule_inputs(rule, 12)[0] for _ in range(4)]
    options, results = make_rule_inputs(rule, 1)[1], []
    for selected in ([0, 1, 2], [0, 3, 2]):
        weights, optimizer = torch.zeros(3, *layers[0][0].shape), Optimizer(**options)
        optimizer.add(weights, batch_dims=1)
        for step in range(12):
            optimizer.step([torch.stack([layers[layer][step] for layer in selected])], 1.0)
        results.append(weights)
    assert torch.equal(results[0][::2], results[1][::2]) and not torch.equal(results[0][1], results[1][1])
    assert compute_relative_error(-results[0][0], sum(compute_updates(layers[0], **options))) < 1e-5


def test_slices_of_one_buffer_may_interleave_but_not_overlap():
    buffer, grad = torch.zeros(40, 60), torch.randn(40, 20)
    optimizer = Optimizer()
    for name, first_column in [("q", 0), ("k", 20), ("v", 40)]:
        optimizer.add(buffer[:, first_column : first_column + 20], name, like=grad)
    optimizer.step([grad] * 3, 0.1)
    assert buffer.all()
    with assert_rejected(lib.NYS_OVERLAP, '"k"', '"v"'):
        optimizer.step([grad] * 3, 0.1, weights=[buffer[:, :20], buffer[:, 20:40], buffer[:, 39:59]])


@pytest.mark.parametrize("rule", ["clean", "clean-polar", "adamw"])
@pytest.mark.parametrize(
    "select_copy",
    [
        lambda buffer: buffer[:, :20, :36],
        lambda buffer: buffer[:, 1:37, 2:22].mT,
        lambda buffer: buffer.view(2, 80, 36)[:, 20:40],
    ],
    ids=["longer rows", "transposed", "ZeRO-1 shard"],
)
def test_a_copy_with_its_own_strides_is_written_by_a_step_and_after_a_resume(rule, select_copy):
    masters, gradient = torch.randn(2, 2, 20, 36).unbind()
    buffer, expected = torch.zeros(2, 2, 72, 40, dtype=torch.bfloat16).unbind()
    copy = select_copy(buffer)
    optimizer = Optimizer(rule=rule, rank=4)
    optimizer.add(masters, batch_dims=1, copy_dtype=lib.NYS_BF16, copy_strides=copy.stride())
    optimizer.write_copies([copy])
    select_copy(expected).copy_(masters)
    assert torch.equal(buffer, expected)
    before = masters.clone()
    optimizer.step([gradient], 0.1, copies=[copy])
    select_copy(expected).copy_(masters)
    assert torch.equal(buffer, expected) and not torch.equal(masters, before)


def test_invalid_copies_are_rejected():
    weights, copy = torch.ones(4, 6), torch.zeros(4, 6, dtype=torch.bfloat16)
    with assert_rejected(lib.NYS_INVALID_ARGUMENT, "copy_strides, but no copy_dtype"):
        Optimizer().add(weights, copy_strides=(6, 1))
    with assert_rejected(lib.NYS_OVERLAP, "copy_strides [5, 1]"):
        Optimizer().add(weights, copy_dtype=lib.NYS_BF16, copy_strides=(5, 1))
    optimizer = Optimizer()
    optimizer.add(weights, "first", copy_dtype=lib.NYS_BF16)
    optimizer.add(torch.ones(4, 6), "second")
    with assert_rejected(lib.NYS_INVALID_ARGUMENT, '"second"', "without a copy_dtype"):
        optimizer.write_copies([copy, copy.clone()])
    with assert_rejected(lib.NYS_OVERLAP, 'the copy of parameter "first"'):
        optimizer.write_copies([weights.view(torch.bfloat16), None])
    assert not copy.any() and weights.eq(1).all()
