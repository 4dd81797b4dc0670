"""The report, integer leaves, a scheduled `clip_norm`, injected hyperparameters and Adam's state, under JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jax_support import assert_trees_close, make_c_optimizer, make_tree, make_trees, run_c_step, run_steps, run_updates
from nystep.jax import optimizer

SHAPES = {"bias": (24,), "hidden": (40, 24)}


def test_the_report_has_the_statistics_of_the_c_api():
    params, gradients = make_tree(0), make_trees(2)
    tx = optimizer(0.01, rank=4, refresh_first=2, clip_norm=1)
    c_optimizer = make_c_optimizer(params, rank=4, clip_norm=1)
    for grads in gradients:
        run_c_step(c_optimizer, grads, 0.01)
    params, state = run_steps(tx, params, gradients)
    report = jax.jit(tx.report)((optax.EmptyState(), state), params)
    assert float(report.grad_norm) == pytest.approx(float(optax.tree.norm(gradients[1])), rel=1e-6)
    assert (report.steps_applied, report.steps_skipped, report.skipped_leaf) == (2, 0, None)
    for name, expected in zip(params, c_optimizer.get_reports(), strict=True):
        param = report.params[name]
        assert float(param.update_rms) == pytest.approx(expected.update_rms, rel=1e-6)
        assert (-1 if param.captured is None else float(param.captured)) == pytest.approx(expected.captured, rel=1e-6)
    assert (report.params["wide"].rule, report.params["wide"].left_rank) == ("clean", 4)

    _, state = run_steps(tx, params, [gradients[0] | {"hidden": gradients[0]["hidden"] / 0}], state)
    skipped = tx.report(state, params)
    assert (skipped.steps_applied, skipped.steps_skipped, skipped.skipped_leaf) == (2, 1, "hidden")
    assert skipped.params["wide"].update_rms == report.params["wide"].update_rms
    assert tx.report(run_steps(tx, params, gradients[:1], state)[1], params).skipped_leaf is None
    with pytest.raises(ValueError, match="2 nodes of type State"):
        tx.report([state, state], params)


def test_integer_leaves_pass_through():
    floats = make_tree(0, shapes=SHAPES)
    discrete = {"ids": jnp.arange(3, dtype=jnp.int8), "is_used": jnp.array([True, False])}
    params = floats | discrete
    grads = jax.grad(lambda tree: jnp.sum(jnp.sin(tree["hidden"]) + tree["bias"]), allow_int=True)(params)
    tx = optimizer(0.01, rank=4)
    expected, expected_state = tx.step({name: grads[name] for name in floats}, tx.init(floats), floats)
    assert_trees_close(run_steps(tx, params, [grads]), (expected | discrete, expected_state))
    for arguments in [(params,), ()]:
        updates, _ = tx.update(grads, tx.init(params), *arguments)
        assert_trees_close(optax.apply_updates(params, updates), expected | discrete, 1e-6)
    keyed = floats | {"key": jax.random.key(1)}
    assert tx.step(floats | {"key": None}, tx.init(keyed), keyed)[0]["key"] == jax.random.key(1)


def test_a_clip_norm_schedule_matches_optax():
    params, gradients = make_tree(0, shapes=SHAPES), make_trees(4, shapes=SHAPES)
    schedule = optax.linear_schedule(1, 60, 3)
    reference = optax.chain(optax.inject_hyperparams(optax.clip_by_global_norm)(schedule), optax.sgd(0.1))
    tx = optimizer(0.1, rule="sgd", momentum=0, clip_norm=schedule)
    assert_trees_close(run_steps(tx, params, gradients)[0], run_updates(reference, params, gradients)[0], 1e-6)
    with pytest.raises(Exception, match="clip_norm is -1"):
        jax.block_until_ready(run_steps(optimizer(0.1, clip_norm=jnp.float32(-1)), params, gradients[:1]))


@pytest.mark.parametrize("b2", [0.999, optax.constant_schedule(0.999)], ids=["constant", "schedule"])
def test_injected_hyperparameters_keep_their_precision_with_bf16_weights(b2):
    params, gradients = make_tree(0, "bfloat16", SHAPES), make_trees(2, "bfloat16", SHAPES)
    injected = optax.inject_hyperparams(optimizer)(learning_rate=0.01, b2=b2, rule="adamw")
    actual, state = run_updates(injected, params, gradients)
    expected = run_updates(optimizer(jnp.float32(0.01), b2=jnp.float32(0.999), rule="adamw"), params, gradients)
    assert state.hyperparams["b2"] == np.float32(0.999)
    assert_trees_close((actual, state.inner_state), expected)


def test_the_state_of_optax_adamw_continues_exactly():
    shapes = {"gain": (), "query": (6, 3, 5)}
    params, gradients = make_tree(0, shapes=shapes), make_trees(6, shapes=shapes)
    schedule = optax.linear_schedule(0.1, 0.01, 6)
    adamw = optax.adamw(schedule, 0.8, 0.9, weight_decay=0.1)
    params, adam_state = run_updates(adamw, params, gradients[:3])
    per_leaf = {"query": {"axes": "cbr"}}
    tx = optimizer(schedule, b1=jnp.float32(0.8), b2=0.9, weight_decay=0.1, rule="adamw", per_leaf=per_leaf)
    state = tx.import_adam(adam_state, params, b1=0.8, b2=0.9)
    expected, _ = run_updates(adamw, params, gradients[3:], adam_state)
    assert_trees_close(run_steps(tx, params, gradients[3:], state)[0], expected, 1e-6)

    clean = optimizer(schedule, rank=2, per_leaf=per_leaf)
    state = clean.import_adam(adam_state, params, b1=0.8, b2=0.9)
    expected_variance = (adam_state[0].nu["query"] / (1 - 0.9**3)).mean(0)
    variance = clean.unpack(state, params)["query"]["row_variance"][..., 0]
    assert state.count == 3 and state.skipped == 0
    # The conversion is exact for the mean. The mean square may be lower by (1 − β₁)/(1 + β₁).
    np.testing.assert_allclose(variance, expected_variance, rtol=0.1 / 1.9)
    with pytest.raises(ValueError, match=r"mu for parameter 'query' has shape \(6, 3, 5\), not \(5, 3, 6\)"):
        clean.import_adam(adam_state, params | {"query": params["query"].T})
