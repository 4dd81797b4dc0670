"""The generated loops, and the f16 matrices of `clean-polar` and `muon`."""

import pytest
import torch

import polar_reference
from capi import Optimizer
from device import HostOptimizer
from support import (
    compute_max_error,
    compute_relative_error,
    compute_rms,
    compute_shard_error,
    compute_update,
    compute_updates,
    each_irregular_kind,
    make_decaying_gradients,
    make_irregular_gradients,
)

POLAR = {"rule": "clean-polar", "tf32": "on"}
MUON = {"rule": "muon", "tf32": "on", "ns_steps": 2}
# Neither side is a multiple of a warp's 16 × 32 elements.
SHAPE = (147, 136)


def misalign(tensor):
    return torch.empty(tensor.numel() + 1, dtype=tensor.dtype)[1:].view(tensor.shape).copy_(tensor)


def make_column_major(tensor):
    return tensor.T.contiguous().T


@pytest.mark.parametrize(
    ("options", "shape", "convert", "tolerance"),
    [
        # An error of 1e-3 changes a few of the 4-bit codes, each by a whole grid spacing.
        (POLAR, (275, 296), torch.clone, 2e-2),
        (POLAR | {"momentum_bits": 8, "block_size": 64}, (131, 328), torch.Tensor.bfloat16, 1e-2),
        (POLAR | {"momentum_bits": 32, "rank": 5}, SHAPE, make_column_major, 5e-3),
        (POLAR | {"momentum_bits": 8, "rank": 40}, SHAPE, misalign, 1e-2),
        (POLAR | {"momentum_bits": 32, "ns_steps": 3}, (133, 139), torch.clone, 1e-2),
        # Its products are divided along their inner index.
        (POLAR | {"momentum_bits": 8, "block_size": 72}, (8300, 144), torch.clone, 1e-2),
        (POLAR | {"momentum_bits": 8, "tf32": "off"}, SHAPE, torch.clone, 5e-4),
        (MUON, SHAPE, misalign, 5e-3),
        (MUON | {"nesterov": "off"}, SHAPE, torch.Tensor.half, 5e-3),
        (MUON | {"momentum_bits": 8}, SHAPE, torch.clone, 5e-3),
        (MUON | {"tf32": "off"}, SHAPE, torch.clone, 1e-5),
        # The thin loops need a side of over 256.
        ({"rank": 32}, (300, 280), torch.clone, 2e-4),
        ({"rank": 12, "boost": "on"}, (1030, 260), torch.clone, 2e-4),
        ({"rank": 20, "tf32": "on"}, (270, 270), torch.Tensor.half, 1e-2),
        ({"rule": "soap", "max_side": 20}, (20, 136), torch.clone, 1e-3),
    ],
)
def test_every_kernel_of_the_loops_agrees_with_the_cpu(options, shape, convert, tolerance):
    gradients = list(map(convert, make_decaying_gradients(shape, 2, decay=0.97)))
    results = []
    for optimizer_type in (HostOptimizer, Optimizer):
        optimizer = optimizer_type(**options)
        optimizer.add(convert(torch.zeros(shape)).float(), like=gradients[0])
        results.append([compute_update(optimizer, gradient) for gradient in gradients])
    assert compute_max_error(*results) < tolerance


@pytest.mark.parametrize("options", [{"rank": 8}, MUON], ids=["thin loops", "wide loops"])
def test_the_callers_state_needs_no_alignment(options):
    gradients, results = make_decaying_gradients((260, 136), 2), []
    for convert in (torch.clone, misalign):
        optimizer = Optimizer([torch.zeros(260, 136)], **options, state="host")
        state = list(map(convert, optimizer.get_state().values()))
        results.append([compute_update(optimizer, gradient, state=state) for gradient in gradients])
    assert compute_max_error(*results) < 1e-4


@pytest.mark.parametrize("shape", [(200, 144), (136, 400)])
def test_polar_in_f16_matches_the_reference(shape):
    gradients = make_decaying_gradients(shape, 4, decay=0.97)
    optimizer = Optimizer([torch.zeros(shape)], **POLAR, rank=8, momentum_bits=32)
    compute_update(optimizer, gradients[0])
    state = {name: array.double().numpy() for name, array in optimizer.get_state().items()}
    for gradient in gradients[1:]:
        expected = polar_reference.compute_update(state, gradient.double().numpy())
        assert 1e-4 < compute_relative_error(compute_update(optimizer, gradient), expected) < 5e-3


@pytest.mark.parametrize("scale", [1e-30, 1e-15, 1e-12, 1e30])
def test_polar_in_f16_is_within_a_fraction_of_the_learning_rate_at_any_scale(scale):
    """Far below eps the equalized gradient underflows f16, and the update is negligible too."""
    gradients = [scale * torch.randn(SHAPE) for _ in range(2)]
    expected, actual = (compute_updates(gradients, **POLAR | {"tf32": tf32}, rank=8)[-1] for tf32 in ("off", "on"))
    assert compute_rms(actual - expected) < 3e-2 * compute_rms(expected) + 1e-5


@each_irregular_kind
def test_polar_in_f16_stays_bounded(kind):
    gradients = [torch.kron(torch.randn(3, 3), gradient) for gradient in make_irregular_gradients(kind)]
    updates = compute_updates(gradients, **POLAR, rank=8)
    assert max(map(compute_rms, updates)) <= 1.7 and max(update.abs().max() for update in updates) <= 10
    assert compute_rms(updates[-1]) > 1e-6


def test_polar_in_f16_adds_little_beside_a_low_rank_gradient():
    gradient = torch.randn(SHAPE[0], 2) @ torch.randn(2, SHAPE[1])
    values = torch.linalg.svdvals(compute_updates([gradient] * 3, **POLAR, rank=8)[-1])
    assert values[2:].norm() < 0.2 * values[:2].norm()


@pytest.mark.parametrize("options", [POLAR | {"rank": 8, "momentum_bits": 8}, MUON], ids=["clean-polar", "muon"])
@pytest.mark.parametrize("shape", [(300, 136), (300, 312)])
def test_shards_in_f16_match_the_unsharded_matrix(options, shape):
    """The last shard is too small for f16."""
    gradients = make_decaying_gradients(shape, 2, decay=0.97)
    assert compute_shard_error(gradients, [0, 140, 280, 300], **options) < 1e-2
