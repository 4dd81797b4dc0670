"""Updates of 16-bit weights under optax's transformations: either the expected delta is applied, or tracing fails."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jax_support import run_updates
from nystep.jax import TARGET, optimizer, round_stochastically

STEP_COUNT = 100


def create_adamw(learning_rate: float) -> Any:
    return optimizer(learning_rate, rule="adamw", threads=1)


def create_scaled_adamw(step_size: float) -> Any:
    return optax.chain(create_adamw(10 * step_size), optax.scale(0.1))


# Each chain changes a weight by `size` on every step, for a gradient of 1.
CHAINS: dict[str, Callable[[float], Any]] = {
    "scale": create_scaled_adamw,
    "schedule": lambda step_size: optax.chain(create_adamw(1), optax.scale_by_schedule(lambda _: step_size)),
    "clip": lambda step_size: optax.chain(create_adamw(1), optax.clip(step_size)),
    "masked": lambda step_size: optax.masked(create_scaled_adamw(step_size), {"weight": True}),
    "partition": lambda step_size: optax.partition({"all": create_scaled_adamw(step_size)}, {"weight": "all"}),
    "inject_hyperparams": lambda step_size: optax.inject_hyperparams(create_scaled_adamw, hyperparam_dtype=jnp.float32)(
        step_size
    ),
    "MultiSteps": lambda step_size: optax.MultiSteps(
        create_scaled_adamw(2 * step_size), 2, should_skip_update_fn=optax.skip_not_finite
    ),
}


@pytest.mark.parametrize(("name", "dtype"), [*((name, "bfloat16") for name in CHAINS), ("scale", "float16")])
def test_the_expected_delta_reaches_the_weights(name: str, dtype: str) -> None:
    """Each step is 2% of the weights' ULP, which round-to-nearest would discard."""
    step_size = 0.02 * float(jnp.finfo(dtype).eps)
    params = {"weight": jnp.full((128, 128), 1.5, dtype)}
    params, _ = run_updates(CHAINS[name](step_size), params, [jax.tree.map(jnp.ones_like, params)] * STEP_COUNT)
    assert params["weight"].dtype == dtype
    deltas = np.asarray(params["weight"], np.float64) - 1.5
    assert deltas.mean() == pytest.approx(-STEP_COUNT * step_size, rel=0.03)
    # With independent random numbers, this fraction of the weights is unchanged.
    assert (deltas == 0).mean() == pytest.approx(0.98**STEP_COUNT, abs=0.02)


def test_a_single_weight_moves_under_a_constant_update() -> None:
    tx = optimizer(0.1 * 2**-7, rule="sgd", momentum=0)
    weight, _ = run_updates(tx, jnp.array(1.75, "bfloat16"), [jnp.ones((), "bfloat16")] * 400)
    assert (1.75 - float(weight)) * 2**7 == pytest.approx(40, abs=18)


def test_a_skipped_step_changes_no_weight() -> None:
    params = np.array([1, -0.3, 0, np.inf], jnp.bfloat16)
    np.testing.assert_array_equal(run_updates(create_adamw(1), params, [jnp.full(4, np.nan, "bfloat16")])[0], params)


@pytest.mark.parametrize(
    "chain",
    [optax.chain(create_adamw(1e-4), optax.ema(0.5)), optax.apply_if_finite(create_adamw(1e-4), 1)],
    ids=["ema", "apply_if_finite"],
)
def test_a_chain_that_needs_arrays_fails_unless_it_is_wrapped(chain: Any) -> None:
    params = {"weight": jnp.full((128, 128), 1.5, "bfloat16")}
    gradients = [jax.tree.map(jnp.ones_like, params)] * STEP_COUNT
    with pytest.raises((TypeError, ValueError), match="UnroundedUpdate"):
        run_updates(chain, params, gradients)
    params, _ = run_updates(round_stochastically(chain), params, gradients)
    assert np.asarray(params["weight"], np.float64).mean() == pytest.approx(1.49, abs=3e-4)


def test_nnx_applies_the_update() -> None:
    model = nnx.Linear(128, 128, kernel_init=nnx.initializers.ones, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    nnx_optimizer = nnx.Optimizer(model, create_scaled_adamw(1e-3), wrt=nnx.Param)
    nnx_optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param)))
    assert np.asarray(model.kernel[...], np.float64).mean() == pytest.approx(0.999, abs=1e-4)


@pytest.mark.parametrize("mode", ["auto", "shard_map"])
def test_sharded_weights_get_the_expected_delta(mode: str) -> None:
    tx = create_scaled_adamw(1e-3)
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    spec = PartitionSpec("x")

    def step(weights: jax.Array) -> Any:
        return optax.apply_updates(weights, tx.update(weights, tx.init(weights), weights)[0])

    function = step if mode == "auto" else jax.shard_map(step, mesh=mesh, in_specs=spec, out_specs=spec)
    params = jax.jit(function)(jax.device_put(jnp.ones((128, 128), "bfloat16"), NamedSharding(mesh, spec)))
    assert params.sharding.spec == spec
    assert np.asarray(params, np.float64).mean() == pytest.approx(0.999, abs=1e-4)


def test_an_update_passes_through_vmap_and_export() -> None:
    tx = create_scaled_adamw(1e-3)
    params = jnp.ones((2, 128, 64), "bfloat16")
    update = jax.jit(jax.vmap(lambda weights: tx.update(weights, tx.init(weights), weights)[0]))
    disabled_checks = [jax.export.DisabledSafetyCheck.custom_call(TARGET)]
    updates = jax.export.export(update, disabled_checks=disabled_checks)(params).call(params)
    assert np.asarray(optax.apply_updates(params, updates), np.float64).mean() == pytest.approx(0.999, abs=1e-4)
    assert np.asarray(params + 2 * updates, np.float64).mean() == pytest.approx(0.998, abs=1e-4)


def select_matrices(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, tree)


def select_vectors(tree: Any) -> Any:
    return {name: len(leaf.shape) == 1 for name, leaf in tree.items()}


def label_leaves(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: "matrix" if leaf.ndim > 1 else "vector", tree)


# Each recipe changes every weight by -1e-3 in two steps, for a gradient of 1.
RECIPES: dict[str, Callable[[], Any]] = {
    "masks": lambda: optax.chain(
        optax.masked(create_adamw(5e-4), select_vectors), optax.masked(create_adamw(5e-4), select_matrices)
    ),
    "masks_reversed": lambda: optax.chain(
        optax.masked(create_adamw(5e-4), select_matrices), optax.masked(create_adamw(5e-4), select_vectors)
    ),
    "labels": lambda: optax.chain(
        create_adamw(5e-3), optax.partition({"matrix": optax.scale(0.1), "vector": optax.scale(0.1)}, label_leaves)
    ),
    "partition": lambda: optax.partition({"matrix": create_adamw(5e-4), "vector": create_adamw(5e-4)}, label_leaves),
    "MultiSteps": lambda: optax.MultiSteps(
        optax.chain(
            optax.zero_nans(), optax.inject_hyperparams(optimizer)(learning_rate=1e-3, b1=0.9, rule="adamw", threads=1)
        ),
        every_k_schedule=2,
    ),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_train_state_applies_the_update(name: str) -> None:
    params = {"kernel": jnp.ones((128, 128), "bfloat16"), "bias": jnp.ones(128 * 128, "bfloat16")}
    grads = jax.tree.map(jnp.ones_like, params)
    state = TrainState.create(apply_fn=None, params=params, tx=RECIPES[name]())
    step = jax.jit(lambda state: state.apply_gradients(grads=grads))
    for weights in step(step(state)).params.values():
        assert weights.dtype == "bfloat16"
        assert np.asarray(weights, np.float64).mean() == pytest.approx(0.999, abs=1e-4)
