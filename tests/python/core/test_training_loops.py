"""The calling patterns of training loops."""

import pytest
import torch

from capi import Optimizer, ffi, lib
from support import (
    RULES,
    are_identical,
    assert_rejected,
    compute_max_error,
    compute_relative_error,
    compute_rms,
    compute_update,
    compute_updates,
    each_dtype,
    each_rule,
    make_decaying_gradients,
    make_rule_inputs,
    snapshot_optimizer,
)

SHAPES = [(40, 24), (24,), (24, 56)]


def create_optimizer(dtype=torch.float32, **options):
    weights = [torch.linspace(-1, 1, torch.Size(shape).numel()).view(shape).to(dtype) for shape in SHAPES]
    return Optimizer(weights, **{"rank": 8, "refresh_every": 3, "weight_decay": 0.1} | options)


def make_gradients(dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in SHAPES]


@each_rule
@each_dtype
def test_a_parameter_without_a_gradient_is_unchanged_and_counts_its_own_steps(rule, dtype):
    sparse, dense = create_optimizer(dtype, rule=rule), create_optimizer(dtype, rule=rule)
    for step in range(14):
        grads, before = make_gradients(dtype), [sparse.weights[0].clone(), *sparse.get_state(0).values()]
        sparse.step([grads[0] if step % 2 else None, *grads[1:]], 0.01)
        if step % 2:
            dense.step(grads, 0.01)
        else:
            assert are_identical(before, [sparse.weights[0], *sparse.get_state(0).values()])
    assert torch.equal(sparse.weights[0], dense.weights[0])


@each_rule
@each_dtype
def test_steps_layer_by_layer_under_a_warm_up_from_zero_equal_full_steps(rule, dtype):
    full_step, per_layer = create_optimizer(dtype, rule=rule), create_optimizer(dtype, rule=rule)
    for step in range(8):
        grads, start = make_gradients(dtype), snapshot_optimizer(full_step)[:3]
        full_step.step(grads, 0.002 * step)
        per_layer.step([grads[2], grads[1]], 0.002 * step, ids=[2, 1])
        per_layer.step([grads[0]], 0.002 * step, ids=[0])
        assert are_identical(full_step.weights, start) == (step == 0)
    assert are_identical(snapshot_optimizer(full_step), snapshot_optimizer(per_layer))


@each_rule
@each_dtype
@pytest.mark.parametrize("clip_norm", [0, 0.1])
def test_accumulated_micro_batches_with_a_multiplier_equal_their_mean(rule, dtype, clip_norm):
    gradients, options = make_rule_inputs(rule, 12 * 8)
    sums = [sum(gradients[first : first + 8]).to(dtype) for first in range(0, len(gradients), 8)]
    weights = torch.zeros(sums[0].shape, dtype=torch.promote_types(dtype, torch.float32))
    optimizer = Optimizer(clip_norm=clip_norm, **options)
    optimizer.add(weights, like=sums[0])
    actual = [compute_update(optimizer, total, grad_multiplier=1 / 8) for total in sums]
    assert (
        compute_max_error(
            actual, compute_updates([total.to(weights.dtype) / 8 for total in sums], clip_norm=clip_norm, **options)
        )
        < 1e-4
    )


def test_groups_mix_rules_and_inherit_group_0():
    mixed, separate = Optimizer(rank=4, weight_decay=0.2), []
    for rule in RULES:
        mixed.add(torch.ones(20, 30), rule, group=mixed.add_group(rule=rule, lr_scale=0.5))
        separate.append(Optimizer(rule=rule, rank=4, weight_decay=0.2))
        separate[-1].add(torch.ones(20, 30), rule)
    for gradient in make_decaying_gradients((20, 30), 12):
        mixed.step([gradient] * len(RULES), 0.02)
        for optimizer in separate:
            optimizer.step([gradient], 0.01)
    assert are_identical(mixed.weights, [optimizer.weights[0] for optimizer in separate])
    assert [ffi.string(report.rule).decode() for report in mixed.get_reports()] == RULES


@each_rule
def test_a_parameter_added_later_starts_from_initial_state_and_affects_no_other(rule):
    growing, old, new = (
        create_optimizer(rule=rule),
        create_optimizer(rule=rule),
        Optimizer(rule=rule, rank=8, refresh_every=3, weight_decay=0.1),
    )
    new.add(torch.ones(90, 70), "late")
    for step in range(10):
        if step == 4:
            growing.add(torch.ones(90, 70), "late")
        grads, late_grads = make_gradients(), [torch.randn(90, 70)] * (step >= 4)
        growing.step(grads + late_grads, 0.01)
        old.step(grads, 0.01)
        new.step(late_grads or [None], 0.01)
    assert are_identical(growing.weights, old.weights + new.weights)


def test_set_changes_options_between_steps_but_never_the_layout():
    changed, direct = (
        create_optimizer(rule="muon"),
        create_optimizer(rule="muon", ns_steps=2, nesterov="off", weight_decay=0.3, clip_norm=2),
    )
    changed.step([None] * 3, 0.1)
    changed.set(ns_steps=2, nesterov="off", weight_decay=0.3, clip_norm=2)
    options = changed.options()
    for layout_change in ({"rule": "sgd"}, {"rule": "clean", "eps": 1}):
        with assert_rejected(lib.NYS_INVALID_OPTION, "layout", '"param0"'):
            changed.set(**layout_change)
    with assert_rejected(lib.NYS_INVALID_OPTION, "layout", "[8, 8]", "[9, 9]"):
        create_optimizer().set(rank=9)
    with assert_rejected(lib.NYS_INVALID_OPTION, "threads", "created"):
        changed.set(threads=1)
    assert changed.options() == options == direct.options()
    grads = make_gradients()
    changed.step(grads, 0.1)
    direct.step(grads, 0.1)
    assert are_identical(snapshot_optimizer(changed), snapshot_optimizer(direct))


@each_rule
@each_dtype
def test_a_caller_that_owns_the_state_gets_the_same_bits_from_a_new_handle_each_step(rule, dtype):
    handle_owned, caller_owned = create_optimizer(dtype, rule=rule), create_optimizer(dtype, rule=rule, state="host")
    state, weights = (
        [array for index in range(3) for array in caller_owned.get_state(index).values()],
        caller_owned.weights,
    )
    for _ in range(8):
        grads, state = make_gradients(dtype), [array.clone() for array in state]
        handle_owned.step(grads, 0.01)
        create_optimizer(dtype, rule=rule, state="host").step(grads, 0.01, weights=weights, state=state)
    assert are_identical(weights, handle_owned.weights)
    assert are_identical(state, [array for index in range(3) for array in handle_owned.get_state(index).values()])


@each_rule
@pytest.mark.parametrize("decay", [0, 0.1])
def test_the_delta_is_written_to_a_buffer_and_is_zero_on_a_skip(rule, decay):
    in_place, buffered = (create_optimizer(torch.float64, rule=rule, weight_decay=decay) for _ in range(2))
    for step in range(8):
        grads, deltas = (
            make_gradients(torch.float64),
            [torch.full(shape, float("nan"), dtype=torch.float64) for shape in SHAPES],
        )
        grads[1][0] = float("nan") if step == 5 else 1.0
        before = snapshot_optimizer(buffered)[:3]
        in_place.step(grads, 0.01)
        buffered.step(grads, 0.01, changes=deltas, weights=buffered.weights if decay else [None] * 3)
        assert are_identical(before, buffered.weights)
        assert step != 5 or not any(delta.any() for delta in deltas)
        for weights, delta, expected in zip(buffered.weights, deltas, in_place.weights, strict=True):
            assert compute_relative_error(weights.add_(delta), expected) < 1e-14


@each_rule
@pytest.mark.parametrize(("dtype", "code"), [(torch.float64, 0), (torch.float32, lib.NYS_F32)])
def test_hyperparameters_can_be_read_from_the_callers_memory(rule, dtype, code):
    row = {"beta1": 0.75, "beta2": 0.875, "eps": 2.0**-10, "weight_decay": 0.25}
    table = torch.tensor([2.0**-6, *row.values(), 0.5], dtype=dtype)
    from_options, from_table = create_optimizer(rule=rule, **row), create_optimizer(rule=rule, lr_scale=7)
    for _ in range(4):
        grads = make_gradients()
        from_options.step(grads, 2.0**-6, grad_multiplier=0.5)
        from_table.step(grads, 0.0, numbers=ffi.cast("void *", table.data_ptr()), numbers_count=1, numbers_dtype=code)
    assert are_identical(snapshot_optimizer(from_options), snapshot_optimizer(from_table))


@pytest.mark.parametrize(
    ("rule", "refresh_first", "refresh_steps"),
    [("clean", 0, [1, 4, 8]), ("clean", 5, [1, 2, 3, 4, 5, 8]), ("clean-core", 5, [1, 5, 9]), ("soap", 5, [1, 5, 9])],
)
def test_refreshes_follow_the_schedule_or_the_caller(rule, refresh_first, refresh_steps):
    # At this `mu`, the first refreshes give the old basis the same weight as later refreshes do.
    automatic = create_optimizer(rule=rule, mu=0.95, refresh_every=4, refresh_first=refresh_first)
    manual, refreshed = create_optimizer(rule=rule, mu=0.95, refresh_every=1000), []
    for call_index in range(1, 11):
        grads, basis = make_gradients(), automatic.get_state()["left_basis"]
        automatic.step(grads, 0.01)
        manual.step(grads, 0.01, refresh=lib.NYS_REFRESH_NOW if call_index in refresh_steps else lib.NYS_REFRESH_NEVER)
        refreshed += [call_index] * (not torch.equal(basis, automatic.get_state()["left_basis"]))
    assert refreshed == refresh_steps and are_identical(snapshot_optimizer(automatic), snapshot_optimizer(manual))


@each_rule
def test_the_report_gives_sizes_before_the_first_step_and_statistics_after(rule):
    gradients, options = make_rule_inputs(rule, 3)
    optimizer = Optimizer([torch.zeros_like(gradients[0])], **options)
    predicted_bytes = optimizer.get_summary().state_bytes
    update = [compute_update(optimizer, gradient) for gradient in gradients][-1]
    summary, report = optimizer.get_summary(), optimizer.get_reports()[0]
    assert (
        predicted_bytes
        == summary.state_bytes
        == report.state_bytes
        == sum(array.nbytes for array in optimizer.get_state().values())
    )
    assert summary.grad_norm == pytest.approx(float(gradients[-1].norm())) and report.update_rms == pytest.approx(
        compute_rms(update), rel=1e-5
    )
    assert 0 < report.captured < 1 if rule.startswith("clean") else report.captured == -1


def test_the_captured_fraction_is_the_relative_squared_norm_inside_the_bases():
    gradients = make_decaying_gradients((64, 48), 3)
    optimizer = Optimizer([torch.zeros(64, 48)], rule="clean-core", rank=8)
    for gradient in gradients:
        compute_update(optimizer, gradient)
    core = optimizer.get_state()["left_basis"].T @ gradients[-1] @ optimizer.get_state()["right_basis"]
    assert optimizer.get_reports()[0].captured == pytest.approx(
        float(core.square().sum() / gradients[-1].square().sum()), rel=1e-5
    )


def test_the_seed_and_the_name_determine_the_random_numbers():
    gradients = make_decaying_gradients((64, 48), 1)
    assert are_identical(compute_updates(gradients, rank=8, seed=1), compute_updates(gradients, rank=8, seed=1))
    assert not are_identical(compute_updates(gradients, rank=8, seed=1), compute_updates(gradients, rank=8, seed=2))
    optimizer = Optimizer([torch.zeros(64, 48), torch.zeros(64, 48)], rank=8)
    optimizer.step(gradients * 2, 1.0)
    assert not torch.equal(*optimizer.weights)


@pytest.mark.parametrize("shape", [(200_000, 3), (3, 200_000)])
def test_the_scratch_of_a_narrow_matrix_holds_one_copy_of_its_basis(shape):
    optimizer = Optimizer([torch.zeros(shape)], rank=32, threads=1)
    basis_bytes = max(shape) * 32 * 4
    assert optimizer.get_summary().scratch_bytes < 2 * basis_bytes
