"""The rule `clean-polar`, quantized momentum, and roles."""

import pytest
import torch

import polar_reference
from capi import Optimizer
from support import (
    are_identical,
    compute_max_error,
    compute_relative_error,
    compute_rms,
    compute_shard_error,
    compute_update,
    compute_updates,
    each_dtype,
    each_irregular_kind,
    make_decaying_gradients,
    make_irregular_gradients,
)

POLAR = {"rule": "clean-polar", "rank": 8}
CASES = {
    "tall": ((64, 48), {}),
    "wide": ((48, 65), {}),
    "blocks and a remainder": ((200, 150), {"block_size": 32}),
    "wide blocks": ((90, 1101), {"block_size": 64}),
    "large products": ((141, 300), {"ns_steps": 4}),
    "one iteration": ((40, 40), {"ns_steps": 1, "beta1": 0.9}),
    "few rows": ((6, 40), {}),
    "few columns": ((40, 6), {}),
}
each_case = pytest.mark.parametrize(("shape", "options"), CASES.values(), ids=CASES)


def assert_matches_reference(gradients, options):
    weights = torch.zeros(gradients[0].shape, dtype=torch.promote_types(gradients[0].dtype, torch.float32))
    optimizer = Optimizer(**POLAR, momentum_bits=32, **options)
    optimizer.add(weights, like=gradients[0])
    compute_update(optimizer, gradients[0])
    state = {name: array.double().numpy().copy() for name, array in optimizer.get_state().items()}
    for gradient in gradients[1:]:
        expected = polar_reference.compute_update(state, gradient.double().numpy(), **options)
        assert compute_relative_error(compute_update(optimizer, gradient), expected) < 2e-4


@each_case
def test_updates_match_the_reference(shape, options):
    assert_matches_reference(make_decaying_gradients(shape, 6), options)


@each_dtype
def test_updates_match_the_reference_in_each_dtype(dtype):
    assert_matches_reference(make_decaying_gradients((64, 48), 6, dtype), {})


def decode_codes(state, name, bit_count, column_count):
    """The matrix with each dither replaced by its mean, and the grid spacing of each element."""
    shifts = torch.arange(0, 64, bit_count)
    codes = (state[f"{name}_codes"][..., None] >> shifts).flatten(1) & (2**bit_count - 1)
    assert not codes[:, column_count:].any()
    spacing = state[f"{name}_row_scale"] * state[f"{name}_column_scale"].T
    return (codes[:, :column_count] + 0.5 - 2 ** (bit_count - 1)) * spacing, spacing


@pytest.mark.parametrize("bit_count", [4, 8])
@pytest.mark.parametrize("shape", [(33, 47), (20, 1101)])
def test_codes_are_packed_from_the_low_bits_and_are_within_one_spacing(bit_count, shape):
    gradient = (2 * torch.rand(shape) - 1) * torch.logspace(-6, 6, shape[0])[:, None]
    optimizer = Optimizer([torch.zeros(shape)], rule="muon", role="hidden", beta1=0, momentum_bits=bit_count)
    optimizer.step([gradient], 0.0)
    decoded, spacing = decode_codes(optimizer.get_state(), "momentum", bit_count, shape[1])
    errors = (decoded - gradient) / spacing
    assert errors.abs().max() <= 1.001 and abs(errors.mean()) < 0.05


@pytest.mark.parametrize("rule", ["clean-polar", "muon"])
@pytest.mark.parametrize(("bit_count", "spacing"), [(4, 0.38), (8, 0.04)])
@pytest.mark.parametrize("shape", [(64, 49), (20, 1101)])
def test_the_quantization_error_is_that_of_subtractive_dither(rule, bit_count, spacing, shape):
    """Each step adds an error of spacing / √12, which decays with β₁. Without the subtraction it is √2 times that."""
    gradients = list(torch.randn(12, *shape))
    options = {"rule": rule, "rank": 1, "beta1": 0.7, "ns_steps": 1}
    exact = compute_updates(gradients, momentum_bits=32, **options)[-1]
    quantized = compute_updates(gradients, momentum_bits=bit_count, **options)[-1]
    # D takes β₁² of the stored momentum, whose error has accumulated by 1/√(1 − β₁²).
    momentum_variance = 0.3 / 1.7
    direction_variance = 0.51**2 + 0.49**2 * momentum_variance
    expected = 0.49 * spacing * (momentum_variance / 12 / 0.51 / direction_variance) ** 0.5
    assert 0.8 * expected < compute_relative_error(quantized, exact) < 1.3 * expected


@each_case
@pytest.mark.parametrize("bit_count", [32, 8])
def test_polar_shards_match_the_unsharded_matrix(shape, options, bit_count):
    # A rounding error can change a code, and each further step would then change more.
    gradients = make_decaying_gradients(shape, 4 if bit_count == 32 else 2)
    error = compute_shard_error(gradients, [0, 1, 1, 4, shape[0]], **POLAR, momentum_bits=bit_count, **options)
    assert error < (1e-4 if bit_count == 32 else 1e-3)


def test_each_matrix_of_a_stack_has_its_own_state():
    gradients = torch.randn(10, 2, 40, 27)
    optimizer = Optimizer(rule="muon", momentum_bits=8)
    optimizer.add(torch.zeros(2, 40, 27), batch_dims=1)
    actual = [compute_update(optimizer, gradient)[1] for gradient in gradients]
    assert compute_max_error(actual, compute_updates([gradient[1] for gradient in gradients], rule="muon")) < 0.05


@pytest.mark.parametrize("shape", [(200, 150), (150, 200)])
def test_rounding_errors_beside_a_low_rank_gradient_are_not_whitened(shape):
    gradient = torch.randn(shape[0], 2) @ torch.randn(2, shape[1])
    update = compute_updates([gradient] * 6, **POLAR)[-1]
    values = torch.linalg.svdvals(update)
    assert values[2:].norm() < 1e-3 * values[:2].norm()


@each_irregular_kind
def test_the_update_stays_bounded(kind):
    actual = compute_updates(make_irregular_gradients(kind), **POLAR)
    assert max(map(compute_rms, actual)) <= 1.7 and max(update.abs().max() for update in actual) <= 10
    assert compute_rms(actual[-1]) > 1e-6


def test_the_momentum_of_dead_rows_decays_to_zero():
    """Their squares underflow long before they do."""
    optimizer = Optimizer([torch.zeros(24, 40)], rule="clean-polar", rank=2, beta1=0.3)
    for step in range(80):
        optimizer.step([torch.randn(24, 40) * (torch.arange(24)[:, None] < (24 if step < 2 else 12))], 0.1)
        assert optimizer.get_state()["residual_column_scale"].max() < 2
    assert not optimizer.get_state()["residual_row_scale"][12:].any()


def test_masked_entries_get_no_update():
    is_trained = torch.rand(64, 48) < 0.7
    for update in compute_updates(
        [gradient * is_trained for gradient in make_decaying_gradients((64, 48), 4)], **POLAR
    ):
        assert torch.equal(update != 0, is_trained)


def test_the_update_takes_the_size_of_adams_under_a_steady_gradient_and_under_noise():
    assert compute_rms(compute_updates([torch.randn(64, 48)] * 20, **POLAR)[-1]) == pytest.approx(1.2, rel=0.03)
    for beta1 in (0.7, 0.9):
        assert compute_rms(compute_updates(list(torch.randn(60, 64, 48)), **POLAR, beta1=beta1)[-1]) == pytest.approx(
            1.1, rel=0.05
        )


@pytest.mark.parametrize(
    ("shape", "role", "active_fraction", "rule", "lr_scale"),
    [
        ((200, 24), "head", 1, "clean", 2),
        ((200, 24), "embedding", 1, "clean", 2),
        ((200, 24), "embedding", 0.3, "clean", 8),
        ((24,), "auto", 1, "adamw", 5),
    ],
    ids=["head", "tied embedding", "embedding", "vector"],
)
def test_other_roles_get_another_rule_at_their_own_rate(shape, role, active_fraction, rule, lr_scale):
    options = {"rank": 8, "beta1": 0.7, "beta2": 0.99, "weight_decay": 0.1, "boost": "on"}
    actual = Optimizer([torch.ones(shape)], rule="clean-polar", role=role, **options)
    expected = Optimizer([torch.ones(shape)], rule=rule, **options)
    for lr in [0, 0, 0.01, 0.01]:
        gradient = (torch.randn(shape).t() * (torch.rand(shape[0]) < active_fraction)).t().contiguous()
        actual.step([gradient], lr)
        expected.step([gradient], lr * lr_scale)
    assert are_identical(actual.weights, expected.weights) and (actual.weights[0] != 1).all()


def test_the_state_on_the_shapes_of_gpt2_is_below_a_tenth_of_adamws():
    optimizer = Optimizer(rule="clean-polar")
    block = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (2304,), (3072,), *[(768,)] * 6]
    shapes = [(50257, 768), (1024, 768), *block * 12]
    for shape in shapes:
        optimizer.add(torch.empty(shape))
    assert optimizer.get_summary().state_bytes < 0.1 * 8 * sum(torch.Size(shape).numel() for shape in shapes)
