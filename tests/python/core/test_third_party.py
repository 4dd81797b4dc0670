"""The rules against public implementations, and `clean` against its PyTorch prototype."""

import importlib.util
import math
from unittest import mock

import pytest
import pytorch_optimizer
import torch

from capi import ROOT, Optimizer
from support import compute_relative_error, get_initial_bases, make_decaying_gradients, make_separated_gradients

PROTOTYPE = ROOT.parent / "shared/prototype/clean.py"


def compute_trajectory_error(create_baseline, gradients, options, clip=None, before_step=None):
    """Returns the largest relative error in the cumulative weight delta, under a cosine schedule."""
    start = [0.1 * torch.randn_like(gradient) for gradient in gradients[0]]
    parameters = [torch.nn.Parameter(weights.clone()) for weights in start]
    baseline, optimizer = (
        create_baseline(parameters),
        Optimizer([weights.clone() for weights in start], clip_norm=clip or 0, **options),
    )
    errors = []
    for step, grads in enumerate(gradients):
        lr = 0.01 * (1 + math.cos(math.pi * step / len(gradients)))
        baseline.param_groups[0]["lr"] = lr
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad.clone()
        if clip:
            norm = torch.nn.utils.clip_grad_norm_(parameters, clip)
        if before_step:
            before_step(step, baseline, optimizer)
        baseline.step()
        optimizer.step(grads, lr)
        if clip:
            assert optimizer.get_summary().grad_norm == pytest.approx(float(norm), rel=1e-5)
        errors += [
            compute_relative_error(a - w, b.data - w)
            for a, b, w in zip(optimizer.weights, parameters, start, strict=True)
        ]
    return max(errors)


def make_mixed_shape_gradients(dtype):
    shapes = [(), (7,), (33, 21), (4, 3, 5), (300_001,)]
    return [[torch.randn(shape, dtype=dtype) * 10.0 ** (-3 * (step % 2)) for shape in shapes] for step in range(20)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
@pytest.mark.parametrize("clip", [None, 1.0])
def test_adamw_matches_pytorch(dtype, tolerance, clip):
    def cycle_momentum(step, baseline, optimizer):
        baseline.param_groups[0]["betas"] = (0.85 + 0.005 * step, 0.999)
        optimizer.set(beta1=0.85 + 0.005 * step)

    def create_baseline(parameters):
        return torch.optim.AdamW(parameters, weight_decay=0.1)

    assert (
        compute_trajectory_error(
            create_baseline,
            make_mixed_shape_gradients(dtype),
            {"rule": "adamw", "weight_decay": 0.1},
            clip,
            cycle_momentum,
        )
        < tolerance
    )


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": 0.9},
        {"momentum": 0.8, "nesterov": True},
        {"momentum": 0.7, "dampening": 0.4},
        {"momentum": 0, "dampening": 0.4},
    ],
)
def test_sgd_matches_pytorch(options):
    options = {"weight_decay": 0.1, **options}
    assert (
        compute_trajectory_error(
            lambda parameters: torch.optim.SGD(parameters, **options),
            make_mixed_shape_gradients(torch.float64),
            {"rule": "sgd", **options},
        )
        < 1e-12
    )


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "momentum": 0.8, "ns_steps": 3}])
@pytest.mark.parametrize(("product_dtype", "tolerance"), [(torch.bfloat16, 5e-2), (torch.float32, 1e-4)])
def test_muon_matches_pytorch(options, product_dtype, tolerance):
    def create_baseline(parameters):
        return torch.optim.Muon(parameters, weight_decay=0.1, adjust_lr_fn="match_rms_adamw", **options)

    gradients = [[torch.randn(40, 70), torch.randn(70, 40)] for _ in range(10)]
    # PyTorch multiplies in bf16. When patched to use f32, as nystep does, it agrees up to rounding.
    # Its versions convert in either of these ways.
    with (
        mock.patch("torch.bfloat16", product_dtype),
        mock.patch("torch.Tensor.bfloat16", lambda tensor: tensor.to(product_dtype, copy=True)),
    ):
        assert (
            compute_trajectory_error(create_baseline, gradients, {"rule": "muon", "weight_decay": 0.1, **options})
            < tolerance
        )


@pytest.mark.parametrize(("shape", "max_side"), [((24, 24), 10000), ((24, 60), 30), ((60, 24), 30)])
def test_soap_matches_pytorch_optimizer(shape, max_side):
    def create_baseline(parameters):
        return pytorch_optimizer.SOAP(
            parameters, weight_decay=0.1, precondition_frequency=4, max_precondition_dim=max_side
        )

    square_gradients = make_separated_gradients(24, 14, torch.float64)
    bases = [torch.linalg.qr(torch.randn(side, 24, dtype=torch.float64)).Q for side in shape]
    gradients = [[bases[0] @ square @ bases[1].T] for square in square_gradients]
    # The baseline computes its QR in f32.
    assert (
        compute_trajectory_error(
            create_baseline, gradients, {"rule": "soap", "weight_decay": 0.1, "refresh_every": 4, "max_side": max_side}
        )
        < 1e-4
    )


@pytest.mark.skipif(not PROTOTYPE.exists(), reason="the prototype is not beside this checkout")
@pytest.mark.parametrize("shape", [(128, 96), (96, 128), (16, 96)])
def test_clean_matches_the_prototype(shape):
    specification = importlib.util.spec_from_file_location("prototype", PROTOTYPE)
    prototype = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(prototype)

    def create_baseline(parameters):
        baseline = prototype.Clean(parameters, rank=16, weight_decay=0.1)
        for key, basis in zip("LR", get_initial_bases(shape, rank=16).values(), strict=True):
            baseline.state[parameters[0]] |= {
                key: torch.as_tensor(basis).float(),
                "lam" + key: torch.zeros(basis.shape[1]),
            }
        return baseline

    def floor_early_mu(step, baseline, optimizer):
        """The prototype's early refreshes are the first two, and it has no lower bound on their `mu`."""
        baseline.param_groups[0]["mu"] = 0.9 if step < 2 else 0.7

    gradients = [[matrix, torch.randn(50)] for matrix in make_decaying_gradients(shape, 30)]
    options = {"rank": 16, "weight_decay": 0.1, "refresh_first": 2, "boost": "off"}
    assert compute_trajectory_error(create_baseline, gradients, options, 1.0, floor_early_mu) < 2e-4
