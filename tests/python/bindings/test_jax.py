"""The JAX binding against the C API and optax, and under their transformations."""

import pickle
import re
import runpy

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
import torch
from jax.experimental import sparse

import nystep
from capi import ROOT
from jax_support import (
    assert_trees_close,
    clear_records,
    has_equal_weights,
    make_c_optimizer,
    make_tree,
    make_trees,
    run_c_step,
    run_steps,
    run_updates,
    stack_trees,
    to_tensor,
)
from nystep.jax import optimizer
from support import each_rule

OPTIONS = {"rank": 8, "refresh_every": 3, "refresh_first": 2, "weight_decay": 0.1, "clip_norm": 20}
ROUNDING_TOLERANCE = 2e-6
"""The maximum difference between `update` with `apply_updates` and fused steps, for weights of order 1."""


@each_rule
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
def test_steps_are_bit_identical_to_the_c_api(rule, dtype):
    with jax.enable_x64(dtype == "float64"):
        params, gradients = make_tree(0, dtype), make_trees(7, dtype)
        c_optimizer, tx = make_c_optimizer(params, rule=rule, **OPTIONS), optimizer(0.01, rule=rule, **OPTIONS)
        params, state = run_steps(tx, params, gradients)
        for grads in gradients:
            run_c_step(c_optimizer, grads, 0.01)
        assert has_equal_weights(c_optimizer, params) and state.count == 7
        for index, arrays in enumerate(tx.unpack(state, params).values()):
            expected = c_optimizer.get_state(index)
            assert list(arrays) == list(expected)
            assert all(torch.equal(torch.from_numpy(arrays[name]), expected[name]) for name in expected)


@pytest.mark.parametrize("with_params", [True, False])
def test_updates_equal_the_deltas_of_the_c_api(with_params):
    options = OPTIONS | {"weight_decay": 0.1 * with_params}
    params, tx = make_tree(0), optimizer(0.01, **options)
    c_optimizer, state = make_c_optimizer(params, **options), tx.init(params)
    for grads in make_trees(4):
        updates, state = tx.update(grads, state, params if with_params else None)
        deltas = [torch.empty_like(weights) for weights in c_optimizer.weights]
        run_c_step(c_optimizer, grads, 0.01, changes=deltas)
        assert all(map(torch.equal, deltas, map(to_tensor, updates.values())))


def test_a_list_has_the_c_apis_default_names_and_gradients_may_be_narrower():
    params, grads = list(make_tree(0).values()), make_tree(1, "bfloat16")
    c_optimizer = make_c_optimizer({}, rank=8)
    for weights, gradient in zip(params, grads.values(), strict=True):
        c_optimizer.add(to_tensor(weights), like=to_tensor(gradient))
    run_c_step(c_optimizer, grads, 0.01)
    assert has_equal_weights(
        c_optimizer, dict(enumerate(run_steps(optimizer(0.01, rank=8), params, [list(grads.values())])[0]))
    )


@pytest.mark.parametrize("is_x64", [False, True])
def test_traced_hyperparameters_reach_the_library_exactly(is_x64):
    hyperparameters = {"beta1": 0.8, "beta2": 0.97, "eps": 1e-20, "weight_decay": 0.0, "grad_multiplier": 0.3}
    hyperparameters = {
        name: (np.float64 if is_x64 else np.float32)(value) for name, value in (hyperparameters | {"lr": 0.01}).items()
    }

    @jax.jit
    def run_two_steps(lr, **hyperparameters):
        return run_steps(optimizer(lr, rank=8, **hyperparameters), make_tree(0), make_trees(2))[0]

    with jax.enable_x64(is_x64), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        params = run_two_steps(**hyperparameters)
    lr, multiplier = (float(hyperparameters.pop(name)) for name in ("lr", "grad_multiplier"))
    c_optimizer = make_c_optimizer(
        make_tree(0), rank=8, **{name: float(value) for name, value in hyperparameters.items()}
    )
    for grads in make_trees(2):
        run_c_step(c_optimizer, grads, lr, grad_multiplier=multiplier)
    assert has_equal_weights(c_optimizer, params)


@pytest.mark.parametrize("run", [run_steps, run_updates])
@pytest.mark.parametrize(
    "schedule",
    # When compiled, the second schedule ends slightly below zero.
    [optax.warmup_cosine_decay_schedule(0, 0.02, 5, 30), optax.linear_schedule(0.01, 0, 10)],
    ids=["cosine", "linear"],
)
def test_adamw_matches_optax(run, schedule):
    options = {"b1": 0.85, "b2": 0.98, "weight_decay": 0.2}
    options["mask"] = lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params)
    baseline = optax.chain(optax.clip_by_global_norm(40), optax.adamw(schedule, **options))
    nystep_tx = optimizer(schedule, rule="adamw", clip_norm=40, **options)
    assert_trees_close(
        run(nystep_tx, make_tree(0), make_trees(30))[0], run_updates(baseline, make_tree(0), make_trees(30))[0], 5e-6
    )


def test_inject_hyperparams_schedules_and_overrides_hyperparameters():
    hyperparameters = {"learning_rate": 0.01, "b1": optax.linear_schedule(0.5, 0.9, 4), "b2": 0.99, "weight_decay": 0.1}
    results = []
    nystep_options = {"rule": "adamw", "refresh_every": 3, "refresh_first": 2, "rank": 8}
    for factory, static, options in [(optax.adamw, (), {}), (optimizer, ("rule", "rank"), nystep_options)]:
        tx = optax.inject_hyperparams(factory, static)(**hyperparameters, **options)
        params, state = run_updates(tx, make_tree(0), make_trees(3))
        state.hyperparams["learning_rate"] = jnp.float32(0.05)
        results.append(run_updates(tx, params, make_trees(3), state)[0])
    assert_trees_close(*results, 5e-6)


def test_a_leafs_own_options_override_traced_hyperparameters():
    per_leaf = {"*": {"lr_scale": 2}, "wide": {"rule": "muon", "momentum": 0.75, "lr_scale": 0.5}}
    tx = optimizer(
        lambda _: 2**-7,
        b1=jnp.float32(0.5),
        rank=8,
        mask={**dict.fromkeys(make_tree(0), True), "bias": False},
        weight_decay=lambda _: 0.25,
        per_leaf=per_leaf,
    )
    c_optimizer = make_c_optimizer({}, beta1=0.5, rank=8, weight_decay=0.25, lr_scale=2)
    groups = {"wide": c_optimizer.add_group(**per_leaf["wide"]), "bias": c_optimizer.add_group(weight_decay=0)}
    for name, weights in make_tree(0).items():
        c_optimizer.add(to_tensor(weights), name, group=groups.get(name, 0))
    for grads in make_trees(3):
        run_c_step(c_optimizer, grads, 2**-7)
    assert has_equal_weights(c_optimizer, run_steps(tx, make_tree(0), make_trees(3))[0])


def test_eager_calls_and_scan_agree_with_jit():
    tx, gradients = optimizer(optax.linear_schedule(2**-6, 0, 8), **OPTIONS), make_trees(7)
    expected, eager = run_steps(tx, make_tree(0), gradients), (make_tree(0), tx.init(make_tree(0)))
    scanned, _ = jax.lax.scan(lambda carry, grads: (tx.step(grads, *carry[::-1]), None), eager, stack_trees(gradients))
    for grads in gradients:
        eager = tx.step(grads, *eager[::-1])
    assert_trees_close(scanned, expected)
    assert_trees_close(eager, expected)


def test_vmap_runs_separate_optimizers_that_are_at_different_steps():
    learning_rates, grads = np.float32([0.01, 0.03, 0.002]), make_tree(9)
    runs = [run_steps(optimizer(0.01, **OPTIONS), make_tree(seed), make_trees(seed)) for seed in range(3)]

    def step(learning_rate, run):
        return optimizer(learning_rate, **OPTIONS).step(grads, *run[::-1])

    expected = [jax.jit(step)(learning_rate, run) for learning_rate, run in zip(learning_rates, runs, strict=True)]
    assert_trees_close(jax.jit(jax.vmap(step))(learning_rates, stack_trees(runs)), stack_trees(expected))


def test_a_chain_scales_the_gradients_and_the_updates():
    chained = optax.chain(optax.scale(4.0), optimizer(0.01, **OPTIONS), optax.scale(0.5))
    expected, _ = run_steps(optimizer(0.005, grad_multiplier=4, **OPTIONS), make_tree(0), make_trees(5))
    assert_trees_close(run_updates(chained, make_tree(0), make_trees(5))[0], expected, ROUNDING_TOLERANCE)


@pytest.mark.parametrize("wrapper", ["masked", "partition"])
def test_only_the_leaves_that_a_wrapper_selects_are_updated(wrapper):
    nystep_tx, zero_tx, selected = optimizer(0.01, **OPTIONS), optax.set_to_zero(), ("bias", "hidden")
    flags = {name: name in selected for name in make_tree(0)}
    if wrapper == "masked":
        tx = optax.chain(optax.masked(nystep_tx, flags), optax.masked(zero_tx, jax.tree.map(np.logical_not, flags)))
    else:
        labels = {name: "ours" if flag else "rest" for name, flag in flags.items()}
        tx = optax.partition({"ours": nystep_tx, "rest": zero_tx, "unused": nystep_tx}, labels)
    params, *gradients = ({name: tree[name] for name in selected} for tree in [make_tree(0), *make_trees(5)])
    assert_trees_close(
        run_updates(tx, make_tree(0), make_trees(5))[0],
        make_tree(0) | run_steps(nystep_tx, params, gradients)[0],
        ROUNDING_TOLERANCE,
    )


def test_multisteps_discards_the_state_of_intermediate_updates():
    tx, gradients = optimizer(optax.linear_schedule(2**-6, 0, 8), **OPTIONS), make_trees(7)
    repeated = [grads for grads in gradients for _ in range(3)]
    params, state = run_updates(optax.MultiSteps(tx, 3), make_tree(0), repeated)
    assert_trees_close((params, state.inner_opt_state), run_updates(tx, make_tree(0), gradients))


@pytest.mark.parametrize("run", [run_steps, run_updates])
def test_16_bit_weights_accumulate_deltas_below_one_ulp(run):
    params, grads = ({"w": jnp.ones((64, 64), "bfloat16")} for _ in range(2))
    params, _ = run(optimizer(1e-4, rule="adamw"), params, [grads] * 100)
    assert np.asarray(params["w"], np.float64).mean() == pytest.approx(0.99, abs=5e-4)


def test_a_leaf_without_a_gradient_is_unchanged():
    tx, c_optimizer = optimizer(0.01, **OPTIONS), make_c_optimizer(make_tree(0), **OPTIONS)
    gradients = [grads | ({"hidden": None} if step % 2 else {}) for step, grads in enumerate(make_trees(4))]
    for grads in gradients:
        run_c_step(c_optimizer, grads, 0.01)
    params, _ = run_steps(tx, make_tree(0), gradients)
    assert has_equal_weights(c_optimizer, params)
    assert_trees_close(run_updates(tx, make_tree(0), gradients)[0], params, ROUNDING_TOLERANCE)


def inject_nan(grads):
    return grads | {"wide": grads["wide"].at[3, 4].set(np.nan)}


@pytest.mark.parametrize("run", [run_steps, run_updates])
def test_a_step_with_a_nan_is_skipped_and_counted(run):
    tx = optimizer(0.01, **OPTIONS)
    params, state = run(tx, make_tree(0), make_trees(2))
    after, skipped = run(tx, params, [inject_nan(make_tree(5))] * 2, state)
    assert_trees_close((after, skipped.f32, skipped.f64), (params, state.f32, state.f64))
    assert skipped[:3] == (4, 2, 2)
    assert run(tx, after, make_trees(1), skipped)[1][:3] == (5, 2, 0)


def expect_failure(*fragments):
    """XLA raises ValueError or JaxRuntimeError, depending on the status code and on whether the error is immediate."""
    return pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=".*".join(map(re.escape, fragments)))


def test_the_100th_consecutive_skip_fails_only_that_run():
    tx, nonfinite_grads = optimizer(0.01, **OPTIONS), inject_nan(make_tree(1))
    runs = [run_steps(tx, make_tree(0), [nonfinite_grads] * 99) for _ in range(2)]
    with expect_failure("100 of the last 200 steps", '"wide"'):
        jax.block_until_ready(run_steps(tx, runs[0][0], [nonfinite_grads], runs[0][1]))
    assert run_steps(tx, runs[1][0], [make_tree(1)], runs[1][1])[1].streak == 0


@pytest.mark.parametrize(
    ("options", "fragments"),
    [
        ({"nonfinite": "error"}, ['"wide" is not finite']),
        ({"learning_rate": lambda _: -0.01}, ["lr must be", "-0.00999"]),
        ({"b2": lambda _: np.nan}, ["beta2 must be", "NaN"]),
        ({"eps": lambda _: np.inf}, ["eps must be", "inf"]),
    ],
)
def test_errors_detected_during_a_step_raise(options, fragments):
    with expect_failure(*fragments):
        jax.block_until_ready(
            run_steps(optimizer(**{"learning_rate": 0.01} | options), make_tree(0), [inject_nan(make_tree(1))])
        )


def round_trip_orbax(state, template, directory):
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory / "state", template)


def round_trip_numpy(state, template, directory):
    np.savez(directory / "state.npz", *jax.tree.leaves(state))
    return jax.tree.structure(template).unflatten(map(jnp.asarray, np.load(directory / "state.npz").values()))


@pytest.mark.parametrize(
    "round_trip",
    [
        round_trip_orbax,
        round_trip_numpy,
        lambda state, template, _: flax.serialization.from_bytes(template, flax.serialization.to_bytes(state)),
        lambda state, *_: pickle.loads(pickle.dumps(state)),
    ],
    ids=["orbax", "numpy", "flax", "pickle"],
)
@pytest.mark.parametrize("rule", ["clean", "adamw"])
def test_a_restored_state_continues_bit_identically(round_trip, rule, tmp_path):
    first, second = (optimizer(optax.linear_schedule(0.02, 0, 9), rule=rule, **OPTIONS) for _ in range(2))
    params, state = run_steps(first, make_tree(0), make_trees(7)[:4])
    restored = round_trip(state, second.init(params), tmp_path)
    assert_trees_close(
        run_steps(second, params, make_trees(7)[4:], restored), run_steps(first, make_tree(0), make_trees(7))
    )


def test_the_saved_state_layout_is_stable():
    state = optimizer(0.01, rank=8).init(make_tree(0))
    assert (int(state.fingerprint), [buffer.size for buffer in state[-3:]]) == (2331316805, [2752, 336, 80])


def test_pack_transfers_a_state_to_a_model_with_another_leaf():
    tx, extra = optimizer(0.01, rank=8), {"added": (9, 30)}
    params, state = run_steps(tx, make_tree(0), [inject_nan(make_tree(1)), *make_trees(3)])
    # The report and the skip history are not among the named arrays.
    assert_trees_close(tx.pack(tx.unpack(state, params), params), clear_records(state))
    extended_params, grads = params | make_tree(0, shapes=extra), make_tree(5) | make_tree(6, shapes=extra)
    expected = run_steps(tx, params, [make_tree(5)], state)[0]
    expected |= run_steps(tx, make_tree(0, shapes=extra), [make_tree(6, shapes=extra)])[0]
    assert_trees_close(
        run_steps(tx, extended_params, [grads], tx.pack(tx.unpack(state, params), extended_params))[0], expected
    )
    with pytest.raises(ValueError, match="'hidden' must have the shapes"):
        optimizer(0.01, rank=4).pack(tx.unpack(state, params), params)
    with pytest.raises(ValueError, match="'added', but no such parameter"):
        tx.pack({"added": {}}, params)


def test_a_mismatched_state_is_rejected_even_if_its_size_matches():
    tx, params = optimizer(0.01, rank=8), make_tree(0)
    renamed = {name.upper(): leaf for name, leaf in params.items()}
    for state in (tx.init(renamed), optimizer(0.01, rank=4).init(params)):
        with expect_failure("made for other parameters"):
            jax.block_until_ready(tx.step(params, state, params))
        with expect_failure("made for other parameters"):
            tx.unpack(state, params)
    with pytest.raises(TypeError, match="nystep.jax.State"):
        tx.step(params, optax.adam(0.01).init(params), params)


def test_tree_map_params_finds_no_copy_of_the_parameters():
    tx = optax.chain(optimizer(0.01, per_leaf={"bias": {"eps": 1}}, mask=lambda _: True), optax.trace(0.9))
    nystep_state, trace = optax.tree_map_params(
        tx, lambda _: "param", tx.init(make_tree(0)), transform_non_params=lambda _: "other"
    )
    assert set(nystep_state) == {"other"} and set(trace.trace.values()) == {"param"}


@pytest.mark.parametrize(
    ("weights", "gradient", "error", "pattern"),
    [
        (np.ones(3), np.ones(3, np.int32), TypeError, "gradient.*dtype int32"),
        (np.ones(3, "complex64"), np.ones(3, "complex64"), TypeError, "dtype complex64"),
        ("text", np.ones(3), TypeError, "must be an array, not str"),
        (np.ones(3), np.ones(3, "bool"), TypeError, "gradient.*dtype bool"),
        (np.ones((3, 4)), np.ones((4, 3)), ValueError, r"\(3, 4\).*\(4, 3\)"),
        (np.ones((3, 3)), lambda: sparse.BCOO.fromdense(jnp.eye(3)), TypeError, "sparse"),
        (np.ones((1,) * 9), np.ones((1,) * 9), ValueError, "limit is 8"),
    ],
)
def test_an_error_names_the_invalid_leaf(weights, gradient, error, pattern):
    tx, gradient = optimizer(0.01), gradient() if callable(gradient) else gradient
    with pytest.raises(error, match=pattern) as caught:
        tx.step({"layer": {"w": gradient}}, tx.init({"layer": {"w": weights}}), {"layer": {"w": weights}})
    assert "layer/w" in str(caught.value)


@pytest.mark.parametrize(
    ("options", "error", "pattern"),
    [
        ({"rnak": 4}, nystep.ArgumentError, 'did you mean "rank"'),
        ({"b2": 1.0}, nystep.ArgumentError, "beta2 must be"),
        ({"learning_rate": -1}, ValueError, "learning_rate must be"),
        ({"learning_rate": "1e-3"}, TypeError, "learning_rate must be a number"),
        ({"per_leaf": {"wide": 3}}, TypeError, "mapping of options"),
        ({"learning_rate": np.ones(2)}, ValueError, "learning_rate must be a real scalar"),
        ({"b1": 0.9, "betas": (0.8, 0.9)}, ValueError, "b1 and betas"),
        ({"device": "cuda"}, ValueError, "option device"),
        ({"rank": lambda _: 4}, TypeError, "rank must be a constant"),
        ({"weight_decay": 0.1}, ValueError, "weight_decay needs the parameters"),
        ({"per_leaf": {"hiden": {"rank": 2}}}, ValueError, "'hiden' matches no parameter"),
        ({"per_leaf": {"wide": {"clip_norm": 2}}}, nystep.ArgumentError, "belongs to the whole optimizer"),
        ({"per_leaf": {"wide": {"axes": "brc"}}}, ValueError, "'wide' has shape"),
        ({"per_leaf": {"wide": {"batch_dims": 3}}}, nystep.ArgumentError, '"wide": batch_dims is 3'),
    ],
)
def test_an_error_names_the_invalid_option(options, error, pattern):
    with pytest.raises(error, match=pattern):
        tx = optimizer(**{"learning_rate": 0.01} | options)
        tx.update(make_tree(1), tx.init(make_tree(0)))


def test_the_flax_example_learns_and_resumes(capsys, monkeypatch, tmp_path):
    for steps in (40, 60):
        monkeypatch.setattr("sys.argv", ["", f"--checkpoint={tmp_path / 'run'}", "--steps=60", f"--stop={steps}"])
        runpy.run_path(str(ROOT / "examples/python/flax_transformer.py"), run_name="__main__")
    steps, losses = zip(*re.findall(r"step +(\d+) +loss (\S+)", capsys.readouterr().out), strict=True)
    assert steps == ("10", "20", "30", "40", "50", "60") and float(losses[-1]) < 0.7 * float(losses[0])


def test_the_manuals_code_runs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/jax.md").read_text("utf-8"), re.DOTALL):
        exec(block, namespace)
    assert namespace["loss"](namespace["params"]) < 0.1 * namespace["loss"](
        namespace["model"].init(jax.random.key(0), namespace["x"])
    )
