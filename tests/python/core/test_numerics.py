"""Non-finite, degenerate and extreme gradients."""

import os
import statistics

import pytest
import torch

from capi import Optimizer, lib
from support import (
    are_identical,
    assert_rejected,
    compute_max_error,
    compute_relative_error,
    compute_rms,
    compute_update,
    compute_updates,
    each_dtype,
    each_irregular_kind,
    each_rule,
    make_decaying_gradients,
    make_irregular_gradients,
    make_rule_inputs,
    snapshot_optimizer,
)

SHAPE = (64, 48)


@each_rule
@each_dtype
@pytest.mark.parametrize("nonfinite_value", [float("nan"), float("inf"), -float("inf")])
def test_one_nonfinite_entry_skips_the_step_on_ordinary_and_refresh_steps(rule, dtype, nonfinite_value):
    shapes = {"first": SHAPE, "bias": (37,), "last": (21, 35)}
    optimizer = Optimizer(rule=rule, rank=8, refresh_every=2, weight_decay=0.1)
    for name, shape in shapes.items():
        optimizer.add(torch.randn(shape).to(dtype), name)
    for call_index in range(9):
        grads = [torch.randn(shape).to(dtype) for shape in shapes.values()]
        if call_index >= 3:
            grads[call_index % 3].view(-1)[-(call_index % 2)] = nonfinite_value
        before = snapshot_optimizer(optimizer)
        optimizer.step(grads, 0.1)
        status, message = optimizer.get_outcome()
        assert (status == lib.NYS_SKIPPED) == are_identical(before, snapshot_optimizer(optimizer)) == (call_index >= 3)
        assert call_index < 3 or f'"{list(shapes)[call_index % 3]}"' in message
    assert (optimizer.get_summary().steps_applied, optimizer.get_summary().steps_skipped) == (3, 6)


@each_rule
def test_training_starts_correctly_after_skipped_first_steps(rule):
    gradients, options = make_rule_inputs(rule, 2)
    optimizer = Optimizer([torch.zeros_like(gradients[0])], **options)
    for _ in range(4):
        optimizer.step([gradients[0] * float("nan")], 1.0)
    assert are_identical(
        [compute_update(optimizer, gradient) for gradient in gradients], compute_updates(gradients, **options)
    )


def test_nonfinite_error_fails_the_step_and_the_hundredth_skip_fails_in_any_case():
    nonfinite_gradient, strict, lenient = torch.full((5,), float("nan")), Optimizer(nonfinite="error"), Optimizer()
    strict.add(torch.ones(5), "w")
    with assert_rejected(lib.NYS_NONFINITE, '"w"', "not finite"):
        strict.step([nonfinite_gradient], 0.1)
    assert strict.weights[0].eq(1).all() and not strict.get_state()["counts"].any()
    lenient.add(torch.ones(5), "w")
    for grad in [nonfinite_gradient] * 99:
        lenient.step([grad], 0.1)
    with assert_rejected(lib.NYS_NONFINITE, "100 of the last 200 steps", '"w"'):
        lenient.step([nonfinite_gradient], 0.1)


def test_one_nonfinite_backward_pass_over_many_layers_is_one_skip_for_each():
    optimizer = Optimizer([torch.ones(3) for _ in range(150)])
    for index in range(150):
        optimizer.step([torch.full((3,), float("inf"))], 0.1, ids=[index])
    assert optimizer.get_summary().steps_skipped == 150


@each_rule
@each_dtype
@pytest.mark.parametrize("kind", ["zero", "constant", "identity"])
@pytest.mark.parametrize("rank", [8, 48])
def test_degenerate_gradients_keep_weights_finite_and_bases_orthonormal(rule, dtype, kind, rank):
    gradient = {"zero": torch.zeros(SHAPE), "constant": torch.ones(SHAPE), "identity": torch.eye(*SHAPE)}[kind].to(
        dtype
    )
    weights = torch.ones(SHAPE, dtype=dtype)
    optimizer = Optimizer([weights], rule=rule, rank=rank, refresh_every=3)
    for _ in range(20):
        optimizer.step([gradient], 0.01)
        for basis in (array.double() for name, array in optimizer.get_state().items() if name.endswith("_basis")):
            assert (basis.T @ basis - torch.eye(basis.shape[1])).abs().max() < 2e-5
    assert weights.isfinite().all() and optimizer.get_summary().steps_applied == 20
    assert bool(weights.eq(1).all()) == (kind == "zero")


@pytest.mark.parametrize("rule", ["clean", "clean-core", "adamw", "muon", "soap", "clean-polar"])
def test_with_zero_gradients_only_decay_moves_the_weights(rule):
    weights = torch.randn(SHAPE)
    start, optimizer = weights.clone(), Optimizer([weights], rule=rule, rank=8, weight_decay=0.1)
    for _ in range(25):
        optimizer.step([torch.zeros(SHAPE)], 0.1)
    assert compute_relative_error(weights, start * 0.99 ** (24 if rule == "soap" else 25)) < 1e-6


def test_rows_and_columns_that_never_had_a_gradient_are_unchanged():
    active_mask = torch.nn.functional.pad(torch.ones(50, 40), (0, 8, 0, 14))
    for update in compute_updates([gradient * active_mask for gradient in make_decaying_gradients(SHAPE, 12)], rank=8):
        assert not (update * (1 - active_mask)).any() and update[:50, :40].all()


@pytest.mark.parametrize("kind", ["padding", "rows deactivate", "rows activate", "all rows inactive at times"])
def test_only_changing_active_rows_indicate_an_embedding_table(kind):
    rows = torch.arange(64)[:, None]
    masks = {
        "padding": lambda step: rows < 40,
        "rows deactivate": lambda step: rows >= 3 * step,
        "rows activate": lambda step: rows < 30 + 3 * step,
        "all rows inactive at times": lambda step: step % 3 != 1,
    }
    gradients = [gradient * masks[kind](step) for step, gradient in enumerate(make_decaying_gradients(SHAPE, 12))]
    error = compute_max_error(compute_updates(gradients, rank=8), compute_updates(gradients, rank=8, tables="off"))
    # On CUDA only the default has compiled loops, which round differently from the interpreter.
    assert error <= (1e-5 if os.environ.get("NYSTEP_TEST_DEVICE") else 0)


@pytest.mark.parametrize("rule", ["clean", "adamw", "sgd", "muon", "soap", "clean-core", "clean-polar"])
def test_a_zero_first_gradient_costs_at_most_a_tenth_more_steps(rule):
    def count_steps_to_converge(zero_first, seed):
        torch.manual_seed(seed)
        inputs, target, weights = torch.randn(200, 24), torch.randn(32, 24), torch.zeros(32, 24)
        optimizer, covariance = (
            Optimizer([weights], rule=rule, rank=32 if rule == "clean-core" else 8),
            inputs.T @ inputs / 200,
        )
        if zero_first:
            optimizer.step([torch.zeros(32, 24)], 0.01)
        for step in range(3000):
            if compute_relative_error(weights, target) < 0.05:
                return step
            optimizer.step([(weights - target) @ covariance], 0.01)
        pytest.fail("it did not converge")

    assert sum(count_steps_to_converge(True, seed) for seed in range(3)) <= 1.1 * sum(
        count_steps_to_converge(False, seed) for seed in range(3)
    )


@each_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_rank_one_gradient_at_every_scale(rule, dtype):
    unit_gradient = torch.randn(64, 1) * torch.randn(1, 48)
    for exponent in range(-30, 31):
        actual = compute_updates([(unit_gradient * 10.0**exponent).to(dtype)] * 12, rule=rule, rank=8)
        assert all(update.isfinite().all() for update in actual), exponent
        if (rule, dtype) == ("clean", torch.float32) and exponent >= -3:
            adamw = compute_updates([unit_gradient * 10.0**exponent] * 12, rule="adamw")
            assert (
                min(
                    torch.cosine_similarity(a.flatten(), b.flatten(), 0)
                    for a, b in zip(actual[2:], adamw[2:], strict=True)
                )
                >= 0.99
            ), exponent


@each_rule
@each_dtype
def test_the_largest_finite_gradients_leave_the_weights_finite(rule, dtype):
    largest = min(torch.finfo(dtype).max, 1e130)
    for density in (1.0, 0.001):
        optimizer = Optimizer([torch.zeros(SHAPE, dtype=dtype)], rule=rule, rank=8, refresh_every=2)
        for step in range(8):
            is_large = (torch.rand(SHAPE) < density) * (step % 3 != 2)
            gradient = torch.randn(SHAPE).sign().double() * torch.where(
                is_large, torch.tensor(largest, dtype=torch.float64), 1e-4
            )
            assert compute_update(optimizer, gradient.to(dtype)).isfinite().all()


@pytest.mark.parametrize("rule", ["clean", "clean-core", "adamw", "muon", "soap", "clean-polar"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_updates_do_not_depend_on_the_scale_of_the_gradients(rule, dtype):
    """The options eps and clean-core's rho are absolute by definition, so they are made negligible here."""
    gradients, options = make_rule_inputs(rule, 30, dtype)
    options |= {"eps": 1e-20} | ({"rho": 0} if rule == "clean-core" else {})
    expected = compute_updates(gradients, **options)
    for scale in (1e-4, 1e6):
        assert (
            compute_max_error(compute_updates([gradient * scale for gradient in gradients], **options), expected) < 1e-4
        )


@pytest.mark.parametrize("max_side", [100, 30, 1], ids=["two bases", "one basis", "no basis"])
@pytest.mark.parametrize("factor", [1e4, 1e30])
def test_soap_keeps_its_progress_after_a_gradient_spike(max_side, factor):
    target, weights = torch.randn(32, 24), torch.zeros(32, 24)
    optimizer = Optimizer([weights], rule="soap", max_side=max_side)
    errors = []
    for step in range(100):
        inputs = torch.randn(16, 24)
        errors.append(compute_relative_error(weights, target))
        optimizer.step([(weights - target) @ inputs.T @ inputs * (factor if step == 40 else 1)], 0.05)
    assert errors[-1] < 0.5 * errors[40]


def test_soap_adapts_to_a_sustained_increase_in_the_gradients_scale():
    optimizer = Optimizer([torch.zeros(12, 12)], rule="soap")
    for step in range(22):
        gradient = torch.randn(12, 12) * (1 if step < 10 else 1e4)
        before = optimizer.get_state()["left_covariance"]
        optimizer.step([gradient], 0.0)
    assert (
        compute_relative_error(optimizer.get_state()["left_covariance"], 0.95 * before + 0.05 * gradient @ gradient.T)
        < 1e-5
    )


def test_clean_is_scale_invariant_at_its_defaults():
    gradients = [10 * gradient for gradient in make_decaying_gradients((128, 96), 30)]
    for scale in (1e-4, 1e6):
        assert (
            compute_max_error(
                compute_updates([gradient * scale for gradient in gradients], rank=16),
                compute_updates(gradients, rank=16),
            )
            < 1e-4
        )


@pytest.mark.parametrize("rule", ["clean", "clean-core", "soap"])
def test_a_refresh_that_only_reorders_and_negates_the_basis_keeps_the_momentum(rule):
    order, size = torch.tensor([2, 0, 3, 1, 5, 4]), 6

    def compute_full_momentum(refresh):
        torch.manual_seed(1)
        optimizer = Optimizer([torch.zeros(size, size)], rule=rule, rank=32, state="host", mu=0.99, beta2=0.999)
        state = optimizer.get_state()
        for side in ("left", "right"):
            state[f"{side}_basis"].copy_(torch.eye(size)[:, order] * torch.tensor([1, -1, -1, 1, -1, 1]))
            spectrum = 1e3 * torch.arange(size, 0, -1.0)
            state[f"{side}_covariance" if rule == "soap" else f"{side}_eigenvalues"].copy_(
                spectrum.diag() if rule == "soap" else spectrum[order, None]
            )
        state["counts"].fill_(50)
        momentum = state[{"clean": "row_momentum", "clean-core": "core_momentum", "soap": "momentum"}[rule]].normal_()
        optimizer.step([torch.zeros(size, size)], 0.0, state=list(state.values()), refresh=refresh)
        left = torch.eye(size) if rule == "clean" else state["left_basis"]
        return left @ momentum @ state["right_basis"].T, state["right_basis"]

    (momentum_without_refresh, old_basis), (momentum_after_refresh, new_basis) = (
        compute_full_momentum(lib.NYS_REFRESH_NEVER),
        compute_full_momentum(lib.NYS_REFRESH_NOW),
    )
    assert (
        compute_relative_error(new_basis.abs(), torch.eye(size))
        < 1e-5
        < compute_relative_error(old_basis.abs(), torch.eye(size))
    )
    assert compute_relative_error(momentum_after_refresh, momentum_without_refresh) < 1e-5


def compute_regression_losses(learning_rates, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
    inputs, weights = torch.randn(512, 64), list(model.parameters())
    optimizer = Optimizer([w.detach() for w in weights], beta2=0.99, refresh_first=64, **options)
    for lr in learning_rates:
        loss = (model(inputs) - inputs.sin()).square().mean()
        optimizer.step(list(torch.autograd.grad(loss, weights)), lr)
        yield loss.item()


def compute_final_loss(lr, **options):
    return list(compute_regression_losses([lr * (1 - step / 100) for step in range(100)], **options))[-1]


def test_damping_lowers_the_loss_at_a_high_constant_learning_rate():
    damped_loss, undamped_loss = (
        statistics.median(list(compute_regression_losses([0.01] * 400, boost=boost))[200:]) for boost in ("full", "off")
    )
    assert damped_loss < 0.5 * undamped_loss


def test_a_sustained_oscillation_damps_the_whole_step():
    damped_loss, undamped_loss = (
        statistics.median(list(compute_regression_losses([0.01] * 400, boost=boost))[200:]) for boost in ("full", "on")
    )
    # The runs are chaotic: the ratio is 0.4 to 0.6, depending on the seed and on rounding.
    assert damped_loss < 0.7 * undamped_loss


def test_the_full_boost_follows_a_weak_constant_direction_in_a_short_run():
    """As in fine-tuning on small batches, the noise of each gradient has a low rank and exceeds its mean."""
    signs = torch.randn(256, 1).sign() * torch.randn(1, 192).sign()
    gradients = [signs * (1 + 3 * torch.randn(())) + torch.randn(256, 9) @ torch.randn(9, 192) for _ in range(30)]
    full, limited = ((sum(compute_updates(gradients, boost=boost)) * signs).mean() for boost in ("full", "on"))
    assert full > 2 * limited > 0


@pytest.mark.parametrize("beta1", [0.9, 0.95])
def test_the_first_refreshes_do_not_stall_a_full_batch_regression(beta1):
    assert compute_final_loss(3e-3, beta1=beta1) < compute_final_loss(3e-3, beta1=beta1, rule="adamw")


def test_a_constant_gradient_nearly_doubles_the_step_and_an_alternating_one_gets_no_boost():
    signs = torch.randn(64, 1).sign() * torch.randn(1, 48).sign()
    constant_updates = compute_updates([signs] * 12, rank=8)
    # The lower bound on the residual's mean square counts toward the RMS limit of 2.
    assert 1.7 < compute_rms(constant_updates[-1]) <= 2 and torch.equal(constant_updates[-1].sign().float(), signs)
    alternating_gradients = [signs * (-1) ** step for step in range(12)]
    assert compute_rms(compute_updates(alternating_gradients, rank=8)[-1]) < 0.1 * compute_rms(constant_updates[-1])


def test_whitening_does_not_attenuate_one_constant_direction_among_noise():
    signs = torch.randn(256, 1).sign() * torch.randn(1, 192).sign()
    gradients = [signs + 0.3 * torch.randn(256, 192) for _ in range(100)]
    clean, adamw, unboosted = (
        (compute_updates(gradients, **options)[-1] * signs).mean()
        for options in [{}, {"rule": "adamw"}, {"boost": "off"}]
    )
    assert clean > 0.7 * adamw > 2 * unboosted


@pytest.mark.parametrize("lr", [3e-4, 1e-3])
def test_clean_outperforms_adamw_at_a_low_learning_rate(lr):
    assert compute_final_loss(lr) < compute_final_loss(lr, rule="adamw") < compute_final_loss(lr, boost="off")


@each_irregular_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("options", [{"refresh_first": 64}, {"tables": "off"}], ids=["defaults", "all whitened"])
def test_cleans_update_stays_bounded(kind, dtype, options):
    actual = compute_updates([gradient.to(dtype) for gradient in make_irregular_gradients(kind)], rank=8, **options)
    assert max(map(compute_rms, actual)) <= 2.5 and max(update.abs().max() for update in actual) <= 10
    assert compute_rms(actual[-1]) > 1e-6


@each_rule
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("delta_source", ["updates", "decay"])
@pytest.mark.parametrize("transposed", [False, True])
def test_16_bit_weights_accumulate_deltas_far_below_one_ulp(rule, dtype, delta_source, transposed):
    gradient = (1 + torch.randn(96, 80) if delta_source == "updates" else torch.zeros(96, 80)).to(dtype)
    deltas = []
    for weight_dtype in (torch.float32, dtype):
        weights = (
            torch.full((80, 96), 1.5, dtype=weight_dtype).T
            if transposed
            else torch.full((96, 80), 1.5, dtype=weight_dtype)
        )
        optimizer = Optimizer(rule=rule, rank=8, weight_decay=float(delta_source == "decay"))
        optimizer.add(weights, like=gradient)
        for _ in range(200):
            optimizer.step([gradient], torch.finfo(dtype).eps / (200 if rule == "sgd" else 20))
        deltas.append(weights.double() - 1.5)
    # With the sign of the f32 delta, the mean is 1 if rounding loses no update and 0 if it loses all.
    relative_delta = deltas[1] * deltas[0].sign() / deltas[0].abs().mean()
    assert abs(relative_delta.mean() - 1) < 5 * relative_delta.std() / relative_delta.numel() ** 0.5 < 0.2


@each_dtype
@pytest.mark.parametrize(("shape", "rank"), [((64, 64), 8), ((150, 37), 8), ((37, 150), 8), ((70, 6), 8), ((5, 6), 8)])
def test_masked_entries_get_only_their_decay(shape, rank, dtype):
    is_trained = torch.rand(shape) < 0.7
    gradients = [gradient * is_trained for gradient in make_decaying_gradients(shape, 6, dtype)]
    for update in compute_updates(gradients, rank=rank):
        assert torch.equal(update != 0, is_trained)
    weights = torch.ones(shape, dtype=dtype)
    Optimizer([weights], rank=rank, weight_decay=0.5).step(gradients[:1], 1.0)
    assert (weights[~is_trained] == 0.5).all()


def test_momentum_moves_the_inactive_rows_of_an_embedding_table():
    active = [torch.rand(200, 1) < 0.3 for _ in range(8)]
    last = compute_updates([rows * (1 + torch.randn(200, 24)) for rows in active], rank=8)[-1]
    assert torch.equal((last != 0).any(1, keepdim=True), torch.stack(active).any(0))
