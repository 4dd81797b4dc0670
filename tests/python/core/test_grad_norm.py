"""`nys_compute_grad_norm`."""

import math

import pytest
import torch

import capi
from capi import ffi, lib
from support import are_identical

SHAPES = [(40, 24), (24,), (3, 12, 10)]


def create_run(**options):
    torch.manual_seed(0)
    optimizer = capi.Optimizer([torch.randn(shape) for shape in SHAPES], rank=4, weight_decay=0.1, **options)
    return optimizer, [torch.randn(shape) for shape in SHAPES]


def compute_expected_norm(grads):
    return math.sqrt(sum(float(grad.double().square().sum()) for grad in grads))


@pytest.mark.parametrize("rule", ["clean", "clean-core", "adamw"])
def test_the_norm_is_that_of_the_listed_gradients_and_nothing_changes(rule):
    (optimizer, grads), (reference, _) = create_run(rule=rule, clip_norm=1), create_run(rule=rule, clip_norm=1)
    for _ in range(3):
        assert optimizer.compute_grad_norm(grads) == pytest.approx(compute_expected_norm(grads), rel=1e-6)
        norm = optimizer.compute_grad_norm([grads[2], None], ids=[2, 0], grad_multiplier=0.5)
        assert norm == pytest.approx(0.5 * compute_expected_norm(grads[2:]), rel=1e-6)
        optimizer.step(grads, 0.01)
        reference.step(grads, 0.01)
        assert math.isnan(optimizer.compute_grad_norm([grads[1] * math.nan], ids=[1]))
        assert optimizer.get_outcome()[0] == lib.NYS_OK and optimizer.describe() == reference.describe()
    assert are_identical(optimizer.weights, reference.weights) and optimizer.dumps() == reference.dumps()


def test_a_trainer_that_steps_one_tensor_at_a_time_can_clip():
    (optimizer, grads), (reference, _) = create_run(rule="sgd", nonfinite="error"), create_run(rule="sgd", clip_norm=1)
    assert math.isinf(optimizer.compute_grad_norm([grads[1] / 0], ids=[1]))
    multiplier = 1 / (optimizer.compute_grad_norm(grads) + 1e-6)
    for index, grad in enumerate(grads):
        optimizer.step([grad], 0.1, ids=[index], grad_multiplier=multiplier)
    reference.step(grads, 0.1)
    torch.testing.assert_close(optimizer.weights, reference.weights, rtol=0, atol=1e-6)


def test_the_norm_covers_every_process():
    optimizer = capi.Optimizer()
    optimizer.add(torch.zeros(4), is_exclusive=1)

    @ffi.callback("nys_all_reduce")
    def add_identical_process(_context, data, count, dtype, _stream):
        capi.view_as_tensor(data, count, dtype).mul_(2)
        return 0

    assert optimizer.compute_grad_norm([torch.ones(4)], all_reduce=add_identical_process) == math.sqrt(8)


def test_invalid_arguments_are_rejected():
    optimizer, grads = create_run()
    for arguments, pattern in [((grads[:2],), "count is 2"), ((grads[:1], [3]), "no parameter 3")]:
        with pytest.raises(capi.Error, match=pattern):
            optimizer.compute_grad_norm(*arguments)
    with pytest.raises(capi.Error, match="norm is a null pointer"):
        capi.call(lib.nys_compute_grad_norm, optimizer.handle, ffi.NULL, ffi.NULL, 0, ffi.NULL, ffi.NULL)
