"""The `stiefel` rule, against the Cayley transform formed in full and against geoopt."""

from unittest import mock

import numpy as np
import pytest
import scipy.linalg
import torch

import capi
import nystep
from capi import Optimizer, lib
from support import assert_rejected, compute_relative_error

# geoopt decorates its helpers with TorchScript, which PyTorch has dropped. They run as plain Python.
with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
    import geoopt

SHAPES = [(40, 7), (7, 40), (12, 12), (400, 130), (65, 500)]


def make_orthonormal(shape, dtype=torch.float32):
    return torch.nn.init.orthogonal_(torch.empty(shape, dtype=torch.float64)).to(dtype).contiguous()


def to_tall(matrix):
    return matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T


def compute_orthonormality_error(weights):
    x = to_tall(torch.as_tensor(weights)).double()
    return float((x.T @ x - torch.eye(x.shape[1])).abs().max())


def compute_expected_weights(x, gradients, lr, beta1=0.9, beta2=0.999, eps=1e-8):
    momentum, variance, identity = 0, 0, torch.eye(len(x), dtype=torch.float64)
    for t, gradient in enumerate(gradients, 1):
        riemannian = gradient - x @ gradient.T @ x
        momentum = beta1 * momentum + (1 - beta1) * riemannian
        variance = beta2 * variance + (1 - beta2) * riemannian.square().sum()
        step = -lr * momentum / (1 - beta1**t) / ((variance / (1 - beta2**t)).sqrt() + eps)
        half = (identity - x @ x.T / 2) @ step @ x.T / step.norm().clamp_min(1)
        rotation = torch.linalg.solve(identity - (half - half.T) / 2, identity + (half - half.T) / 2)
        x, momentum = rotation @ x, rotation @ momentum
    return x


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
@pytest.mark.parametrize("lr", [0.05, 50])
def test_steps_are_cayley_rotations(shape, dtype, tolerance, lr):
    start, gradients = make_orthonormal(shape, dtype), torch.randn(5, *shape, dtype=dtype) + torch.randn(shape)
    optimizer = Optimizer([start.clone()], rule="stiefel", weight_decay=0.5)
    for gradient in gradients:
        optimizer.step([gradient], lr)
    expected = compute_expected_weights(
        to_tall(start).double(), [to_tall(gradient).double() for gradient in gradients], lr
    )
    assert compute_relative_error(to_tall(optimizer.weights[0]), expected) < tolerance


def test_the_retraction_of_a_unit_step():
    weights = np.eye(3, 2)
    nystep.Optimizer({"x": weights}, rule="stiefel", eps=1e-30).step({"x": -np.eye(3, 2, -2)}, lr=1)
    np.testing.assert_allclose(weights, [[0.6, 0], [0, 1], [0.8, 0]], atol=1e-15)


@pytest.mark.parametrize(("shape", "lr"), [((64, 16), 0.01), ((24, 24), 1.0), ((8, 200), 0.3)])
def test_ten_thousand_f32_steps_stay_orthonormal(shape, lr):
    weights, gradients = make_orthonormal(shape).numpy(), torch.randn(97, *shape).numpy()
    optimizer, start, max_error = nystep.Optimizer({"x": weights}, rule="stiefel"), weights.copy(), 0
    for step in range(10_000):
        optimizer.step({"x": gradients[step % 97]}, lr=lr)
        max_error = max(max_error, compute_orthonormality_error(weights)) if step % 50 == 49 else max_error
    assert max_error < 1e-5 and compute_relative_error(weights, start) > 0.3


class UndoubledStiefel(geoopt.CanonicalStiefel):
    """geoopt's Cayley step rotates twice as far within the span of X, and its norm weights that part by half."""

    def retr_transp(self, x, u, v):
        return super().retr_transp(x, u - x @ (x.T @ u) / 2, v)

    def inner(self, x, u, v=None, *, keepdim=False):
        return u.square().sum([-1, -2], keepdim=keepdim)


@pytest.mark.parametrize("task", ["subspace", "procrustes"])
def test_steps_match_geoopts_riemannian_adam(task):
    data, target = torch.randn(60, 30, dtype=torch.float64), torch.randn(60, 5, dtype=torch.float64)
    # A loss that depends only on the span never rotates X within it, so the two conventions agree.
    manifold = geoopt.CanonicalStiefel() if task == "subspace" else UndoubledStiefel()

    def compute_loss(x):
        return -(data @ x).square().sum() if task == "subspace" else (data @ x - target).square().sum()

    def compute_gradient(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(compute_loss(x), x)[0]

    actual = make_orthonormal((30, 5), torch.float64)
    expected, initial_loss = geoopt.ManifoldParameter(actual.clone(), manifold=manifold), compute_loss(actual)
    optimizer, baseline = Optimizer([actual], rule="stiefel"), geoopt.optim.RiemannianAdam([expected], lr=0.05)
    for _ in range(100):
        optimizer.step([compute_gradient(actual)], 0.05)
        expected.grad = compute_gradient(expected.data)
        baseline.step()
    assert compute_relative_error(actual, expected.data) < 1e-9 and compute_loss(actual) < initial_loss - 100


@pytest.mark.parametrize("shape", SHAPES[:4])
@pytest.mark.parametrize("kind", ["gaussian", "tiny", "zero", "rank one"])
def test_any_initial_matrix_moves_to_the_nearest_orthonormal_matrix_after_a_warm_up(shape, kind):
    start = {"gaussian": 3, "tiny": 1e-20, "zero": 0, "rank one": 0}[kind] * torch.randn(shape) + (kind == "rank one")
    optimizer = Optimizer([start.clone()], rule="stiefel")
    optimizer.step([torch.zeros(shape)], 0.0)
    assert torch.equal(optimizer.weights[0], start)
    optimizer.step([torch.zeros(shape)], 1e-6)
    assert compute_orthonormality_error(optimizer.weights[0]) < 1e-5
    if kind in ("gaussian", "tiny"):
        assert compute_relative_error(optimizer.weights[0], scipy.linalg.polar(start.double().numpy())[0]) < 1e-5


def test_weights_that_are_replaced_return_to_the_manifold():
    optimizer = Optimizer([make_orthonormal((40, 7))], rule="stiefel")
    for step in range(6):
        if step == 3:
            optimizer.weights[0].normal_(std=100)
        optimizer.step([torch.randn(40, 7)], 0.1)
    assert compute_orthonormality_error(optimizer.weights[0]) < 1e-5


@pytest.mark.parametrize("eps", [1e-8, 1e-30])
def test_gradients_of_any_scale_preserve_orthonormality(eps):
    optimizer = Optimizer([make_orthonormal((40, 7))], rule="stiefel", eps=eps)
    for scale in [0, *np.logspace(-36, 37, 74), 1, 0, 1e-30]:
        optimizer.step([scale * torch.randn(40, 7)], 0.1)
        assert optimizer.get_outcome()[0] == lib.NYS_OK and compute_orthonormality_error(optimizer.weights[0]) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_stay_within_their_rounding(dtype):
    optimizer = Optimizer([make_orthonormal((64, 16), dtype)], rule="stiefel")
    for gradient in torch.randn(500, 64, 16, dtype=dtype):
        optimizer.step([gradient], 0.05)
    assert compute_orthonormality_error(optimizer.weights[0]) < torch.finfo(dtype).eps


def test_stacks_strides_deltas_and_checkpoints_give_the_same_steps(tmp_path):
    start, gradients = np.stack([make_orthonormal((9, 30)).numpy() for _ in range(3)]), torch.randn(4, 3, 9, 30)
    separate_matrices = {str(index): matrix.copy() for index, matrix in enumerate(start)}
    stack, delta = (torch.tensor(start).mT.contiguous().mT for _ in range(2))
    stacked = Optimizer(rule="stiefel")
    stacked.add(stack, like=gradients[0], batch_dims=1)
    for step, gradient in enumerate(gradients):
        optimizer = nystep.Optimizer(separate_matrices, rule="stiefel")
        if step:
            optimizer.load(tmp_path / "state")
        optimizer.step(dict(zip(separate_matrices, gradient.numpy(), strict=True)), lr=0.1)
        optimizer.save(tmp_path / "state")
        stacked.step([gradient], 0.1, changes=[delta])
        stack += delta
    assert compute_relative_error(stack, np.stack(list(separate_matrices.values()))) < 1e-6


def test_shards_and_a_step_without_the_weights_are_rejected():
    weights = make_orthonormal((9, 4))
    optimizer = Optimizer([weights], rule="stiefel")
    with assert_rejected(lib.NYS_UNSUPPORTED, "stiefel", "shard"):
        optimizer.add(make_orthonormal((9, 4)), global_rows=20)
    optimizer.weights[0] = None
    with pytest.raises(capi.Error, match="its rule needs them"):
        optimizer.step([torch.ones(9, 4)], 0.1, changes=[torch.zeros(9, 4)])
