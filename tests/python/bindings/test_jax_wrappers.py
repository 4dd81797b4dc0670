"""The JAX binding inside wrappers that could discard its results: 16-bit chains, `MultiSteps` and `shard_map`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, PartitionSpec

from jax_support import assert_trees_close, make_tree, make_trees, run_steps, run_updates
from nystep.jax import optimizer, round_stochastically


@pytest.mark.parametrize("gradient_dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_update_of_16_bit_weights_needs_the_parameters(dtype: str, gradient_dtype: str) -> None:
    tx = optimizer(1e-3)
    with pytest.raises(ValueError, match=r"'bias' has a 16-bit dtype.*update\(grads, state, params\)"):
        jax.jit(tx.update)(make_tree(1, gradient_dtype), tx.init(make_tree(0, dtype)))


def test_without_init_the_weight_dtype_is_inferred_from_the_gradients() -> None:
    tx = optax.inject_hyperparams(optimizer)(1e-3)
    with pytest.raises(ValueError, match="16-bit dtype"):
        tx.update(make_tree(1, "bfloat16"), tx.init(make_tree(0, "bfloat16")))


def test_16_bit_gradients_of_f32_weights_need_no_parameters() -> None:
    tx = optimizer(2**-10, rule="sgd")
    gradients = make_tree(1, "bfloat16")
    deltas, _ = tx.update(gradients, tx.init(make_tree(0)))
    np.testing.assert_array_equal(deltas["wide"].astype("float32"), gradients["wide"].astype("float32") / -(2**10))


@pytest.mark.parametrize(
    ("dtype", "start"), [("bfloat16", 1.0), ("bfloat16", -3.0), ("float16", 1.0), ("float16", 0.0)]
)
def test_a_scaled_update_reaches_16_bit_weights(dtype: str, start: float) -> None:
    """Each of the 100 steps is 2% of the weights' ULP, which round-to-nearest would discard."""
    step_size = 0.02 * max(abs(start) * float(jnp.finfo(dtype).eps), float(jnp.finfo(dtype).smallest_subnormal))
    tx = round_stochastically(optax.chain(optimizer(10 * step_size, rule="adamw"), optax.scale(0.1)))
    params = {"narrow": jnp.full((128, 128), start, dtype), "wide": jnp.zeros(3)}
    params, _ = run_updates(tx, params, [jax.tree.map(jnp.ones_like, params)] * 100)
    assert params["narrow"].dtype == dtype
    assert np.asarray(params["narrow"], np.float64).mean() - start == pytest.approx(-100 * step_size, rel=0.03)
    np.testing.assert_allclose(params["wide"], -100 * step_size, rtol=1e-4)


def test_stochastic_rounding_keeps_exact_deltas_and_saturates() -> None:
    tx = round_stochastically(optax.identity())
    params = jnp.array([1.0, 0.0, -0.5, 65504.0, 6e-8], "float16")
    deltas = jnp.array([0.0, 0.0, 0.25, 1000.0, 0.0])
    expected = jnp.array([1.0, 0.0, -0.25, 65504.0, 6e-8], "float16")
    assert_trees_close(run_updates(tx, params, [deltas])[0], expected)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(deltas, tx.init(params))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_the_multisteps_recipe_drops_a_micro_batch_that_is_not_finite(value: float) -> None:
    tx = optimizer(0.01, rank=8)
    accumulating = optax.MultiSteps(tx, every_k_schedule=2, should_skip_update_fn=optax.skip_not_finite)
    gradients = make_trees(3)
    micro_batches = [tree for tree in gradients for _ in range(2)]
    micro_batches.insert(1, gradients[0] | {"bias": jnp.full(24, value)})
    assert_trees_close(
        run_updates(accumulating, make_tree(0), micro_batches)[0], run_updates(tx, make_tree(0), gradients)[0]
    )


SHARDED = PartitionSpec("x")
REPLICATED = PartitionSpec()
SHAPES = {"weight": (32, 12)}


def map_shards(function: Any, in_specs: Any, out_specs: Any) -> Any:
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs))


@pytest.mark.parametrize("method", ["step", "update"])
@pytest.mark.parametrize("output_index", [0, 1], ids=["leaves", "state"])
def test_results_of_gradients_that_differ_are_not_typed_as_replicated(method: str, output_index: int) -> None:
    tx = optimizer(0.01, rank=4)
    params = make_tree(0, shapes={"weight": (16, 12)})

    def compute_output(gradients: Any, state: Any, params: Any) -> Any:
        results = getattr(tx, method)(gradients, state, params)
        return results[0] if output_index == 0 else results[1].f32

    mapped = map_shards(compute_output, (SHARDED, REPLICATED, REPLICATED), REPLICATED)
    with pytest.raises(ValueError, match="require replication"):
        mapped(make_tree(1, shapes=SHAPES), tx.init(params), params)


def test_a_state_for_each_device_resumes_from_the_host() -> None:
    tx = optimizer(0.01, rank=4)
    params = make_tree(0, shapes=SHAPES)
    gradients = make_trees(3, shapes=SHAPES)

    def add_device_axis(state: Any) -> Any:
        return jax.tree.map(lambda array: array[None], state)

    def step_shard(gradients: Any, states: Any, params: Any) -> Any:
        params, state = tx.step(gradients, jax.tree.map(lambda array: array[0], states), params)
        return params, add_device_axis(state)

    states = map_shards(lambda params: add_device_axis(tx.init(params)), SHARDED, SHARDED)(params)
    step = map_shards(step_shard, SHARDED, SHARDED)
    actual = params
    for tree in gradients:
        actual, states = jax.device_get(step(tree, states, actual))
    for rows in (slice(0, 16), slice(16, 32)):
        shard, *shard_gradients = ({"weight": tree["weight"][rows]} for tree in [params, *gradients])
        assert_trees_close({"weight": actual["weight"][rows]}, run_steps(tx, shard, shard_gradients)[0])


def test_a_loop_inside_shard_map_carries_the_state_of_init() -> None:
    tx = optimizer(0.01, rule="adamw")

    def run_training_loop(params: Any) -> Any:
        return jax.lax.fori_loop(0, 3, lambda _, carry: tx.step(carry[0], *carry[::-1]), (params, tx.init(params)))[0]

    params = make_tree(0, shapes=SHAPES)
    assert_trees_close(map_shards(run_training_loop, SHARDED, SHARDED)(params), run_training_loop(params), 1e-6)
