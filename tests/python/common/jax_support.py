"""Trees and comparisons that the JAX tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import capi

jax.config.update("jax_num_cpu_devices", 8)
# Results are compared bitwise with the CPU backend's. The CUDA tests select their device explicitly.
jax.config.update("jax_default_device", "cpu")

SHAPES = {"bias": (24,), "empty": (0, 3), "gain": (), "hidden": (40, 24), "wide": (12, 56)}


def make_tree(seed, dtype="float32", shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {name: jnp.array(rng.standard_normal(shape).astype(jnp.dtype(dtype))) for name, shape in shapes.items()}


def make_trees(count, dtype="float32", shapes=SHAPES):
    return [make_tree(1 + seed, dtype, shapes) for seed in range(count)]


def stack_trees(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def to_tensor(array):
    return torch.from_numpy(np.array(array, np.float64)).to(getattr(torch, str(array.dtype)))


def make_c_optimizer(params, **options):
    optimizer = capi.Optimizer(**options)
    for name, weights in params.items():
        optimizer.add(to_tensor(weights), name)
    return optimizer


def run_c_step(optimizer, grads, lr, **fields):
    optimizer.step([None if gradient is None else to_tensor(gradient) for gradient in grads.values()], lr, **fields)


def has_equal_weights(optimizer, params):
    return all(
        torch.equal(c_weights, to_tensor(jax_weights))
        for c_weights, jax_weights in zip(optimizer.weights, params.values(), strict=True)
    )


def run_steps(tx, params, gradients, state=None):
    state, step = tx.init(params) if state is None else state, jax.jit(tx.step)
    for grads in gradients:
        params, state = step(grads, state, params)
    return params, state


def run_updates(tx, params, gradients, state=None):
    state, update = tx.init(params) if state is None else state, jax.jit(tx.update)
    for grads in gradients:
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def assert_trees_close(actual, expected, atol=0):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (actual_leaf.shape, actual_leaf.dtype) == (expected_leaf.shape, expected_leaf.dtype)
        actual_leaf, expected_leaf = np.asarray(actual_leaf, np.float64), np.asarray(expected_leaf, np.float64)
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=0, atol=atol, equal_nan=False)


def clear_records(state):
    """Returns `state`, which has no packed codes, without the report and the skip history that follow its counts."""
    return state._replace(i64=jnp.where(np.arange(len(state.i64)) % 16 < 4, state.i64, 0))
