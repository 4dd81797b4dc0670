"""The branches of the CUDA kernels, against the CPU backend and f64 references."""

import pytest
import torch

import reference
from capi import Optimizer, lib
from device import HostOptimizer
from support import (
    compute_max_error,
    compute_relative_error,
    compute_update,
    compute_updates,
    make_decaying_gradients,
)


def apply_layout(matrix, layout):
    if layout == "column-major":
        return matrix.T.contiguous().T
    if layout == "channels-last":
        return matrix.unflatten(1, (-1, 2, 2)).contiguous(memory_format=torch.channels_last)
    return matrix


@pytest.mark.parametrize(
    ("options", "shape", "dtype", "layout"),
    [
        ({"rank": 32, "tf32": "on"}, (300, 600), torch.float32, "row-major"),
        ({"rank": 8, "tf32": "on"}, (1100, 72), torch.bfloat16, "column-major"),
        ({"rank": 37}, (131, 277), torch.float32, "row-major"),
        ({"rank": 8}, (40, 288), torch.float64, "row-major"),
        ({"rank": 8}, (40, 48), torch.float16, "channels-last"),
        ({"rule": "adamw"}, (130, 260), torch.bfloat16, "row-major"),
        ({"rule": "adamw"}, (33, 35), torch.float64, "row-major"),
        ({"rule": "sgd"}, (131, 259), torch.float32, "row-major"),
        ({"rule": "muon", "tf32": "on", "ns_steps": 2}, (512, 520), torch.float32, "row-major"),
        ({"rule": "muon"}, (24, 75), torch.float64, "column-major"),
    ],
)
def test_every_kernel_agrees_with_the_cpu(options, shape, dtype, layout):
    """scripts/gpu-check also runs this under compute-sanitizer, so it takes only two steps."""
    gradients = [apply_layout(gradient, layout) for gradient in make_decaying_gradients(shape, 2, dtype, decay=0.97)]
    results = []
    for optimizer_type in (HostOptimizer, Optimizer):
        optimizer = optimizer_type(**options)
        optimizer.add(
            torch.zeros_like(gradients[0], dtype=torch.promote_types(dtype, torch.float32)), like=gradients[0]
        )
        results.append([compute_update(optimizer, gradient) for gradient in gradients])
    assert compute_max_error(*results) < (1e-2 if "tf32" in options else 2e-4)


@pytest.mark.parametrize("decay", [1.0, 0.98, 0.5])
@pytest.mark.parametrize("shape", [(136, 400), (301, 133), (160, 144)])
def test_muon_in_f16_is_closer_to_the_reference_than_pytorchs_muon_in_bf16(shape, decay):
    gradient = make_decaying_gradients(shape, 1, decay=decay, noise=1e-4)[0]
    expected = reference.muon({}, gradient.double().numpy())
    weights = torch.nn.Parameter(torch.zeros(shape))
    weights.grad = gradient
    torch.optim.Muon([weights], lr=1.0, weight_decay=0.0, adjust_lr_fn="match_rms_adamw").step()
    error = compute_relative_error(compute_updates([gradient], rule="muon", tf32="on")[0], expected)
    assert 1e-4 < error < compute_relative_error(-weights.detach(), expected)


@pytest.mark.parametrize("rule", ["clean", "adamw"])
@pytest.mark.parametrize("scales", [(1.0, 1.0), (1e-30, 1e-30), (1e30, 1e30), (1.0, 1e-25), (1e25, 1.0)])
def test_sums_of_squares_are_accurate_beyond_the_range_of_f32(rule, scales):
    gradient = torch.randn(70, 520) * scales[0]
    gradient[:, 3] *= scales[1] / scales[0]
    optimizer = Optimizer([torch.zeros_like(gradient)], rule=rule, rank=4)
    optimizer.step([gradient], 0.0, refresh=lib.NYS_REFRESH_NEVER)
    squares = gradient.double().square()
    assert optimizer.get_summary().grad_norm / squares.sum().sqrt() == pytest.approx(1, rel=1e-6)
    if rule == "clean":
        for name, axis in [("row_variance", 1), ("column_variance", 0)]:
            assert (optimizer.get_state()[name].flatten() / squares.mean(axis) - 1).abs().max() < 1e-6


@pytest.mark.parametrize("order", [2, 3, 32, 64, 65, 230, 300, 513])
@pytest.mark.parametrize("spectrum", ["graded", "tied", "rank one", "zero"])
def test_the_eigensolver_diagonalizes_to_f64_precision(order, spectrum):
    """`soap`'s first step stores the eigenvectors of GGᵀ. The largest order uses cuSOLVER."""
    values = {
        "graded": torch.logspace(0, -8, order),
        "tied": 1.0 + (torch.arange(order) < order // 2),
        "rank one": torch.arange(order) == 0,
        "zero": torch.zeros(order),
    }[spectrum].double()
    gradient = torch.zeros(order, order + 1, dtype=torch.float64)
    gradient[:, :order] = torch.linalg.qr(torch.randn(order, order, dtype=torch.float64)).Q * values.sqrt()
    optimizer = Optimizer([torch.zeros_like(gradient)], rule="soap", max_side=order)
    optimizer.step([gradient], 0.0)
    basis = optimizer.get_state()["left_basis"]
    assert (basis.T @ basis - torch.eye(order)).abs().max() < 1e-13
    assert (basis.T @ gradient @ gradient.T @ basis - values.diag()).abs().max() < 1e-13
