"""The matrix shapes that the JAX binding infers for real Flax layers."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jax_support import (
    assert_trees_close,
    has_equal_weights,
    make_c_optimizer,
    make_tree,
    make_trees,
    run_c_step,
    run_steps,
    to_tensor,
)
from nystep.jax import optimizer


def get_matrix_shapes(params, **options):
    """Returns the matrix shape of each parameter that is treated as one or more matrices."""
    table = optimizer(0.01, rank=32, **options).describe(params)
    rows = [re.split(r" {2,}", line) for line in table.splitlines()[1:-2]]
    assert len(rows) == len(jax.tree.leaves(params))
    return {row[0]: row[4] for row in rows if row[4] != "-"}


def get_param_shapes(module, *shape):
    return jax.eval_shape(module.init, jax.random.key(0), jnp.ones(shape))["params"]


class Block(nn.Module):
    use_bias: bool
    norm: bool = True

    @nn.compact
    def __call__(self, x, _=None):
        x = nn.RMSNorm()(x) if self.norm else x
        x = nn.MultiHeadAttention(4, qkv_features=24, use_bias=self.use_bias, name="attention")(x)
        x = nn.Conv(20, (3,), use_bias=self.use_bias)(x)
        return nn.Dense(16, use_bias=self.use_bias)(x), None


class Scanned(nn.Module):
    use_bias: bool
    norm: bool
    layers: int
    axis: int = 0

    @nn.compact
    def __call__(self, x):
        layers = nn.scan(Block, {"params": self.axis}, split_rngs={"params": True}, length=self.layers)
        return nn.Dense(7, name="head")(layers(self.use_bias, self.norm, name="layers")(x, None)[0])


BLOCK_MATRICES = {
    **{f"attention/{name}/kernel": "16x24" for name in ("query", "key", "value")},
    "attention/out/kernel": "24x16",
    "Conv_0/kernel": "48x20",
    "Dense_0/kernel": "20x16",
}


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("norm", [True, False])
@pytest.mark.parametrize("layers", [3, 4, 16], ids=["as the kernel's width", "as the heads", "as the features"])
def test_attention_convolutions_and_dense_layers_with_and_without_scan(use_bias, norm, layers):
    assert get_matrix_shapes(get_param_shapes(Block(use_bias, norm), 2, 5, 16)) == BLOCK_MATRICES
    stacks = {f"layers/{name}": f"{layers} of {matrix}" for name, matrix in BLOCK_MATRICES.items()}
    assert get_matrix_shapes(get_param_shapes(Scanned(use_bias, norm, layers), 2, 5, 16)) == stacks | {
        "head/kernel": "16x7"
    }


EXPERT_VMAP_OPTIONS = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (nn.Conv(8, (3, 3)), ["54x8"]),
        (nn.Conv(8, (3,)), ["18x8"]),
        (nn.Sequential([nn.Conv(6, (3, 3), use_bias=False) for _ in range(2)]), ["54x6"] * 2),
        (nn.ConvTranspose(8, (2, 2, 2)), ["48x8"]),
        (nn.DenseGeneral((3, 4)), ["6x12"]),
        (nn.DenseGeneral((3, 4), axis=(-2, -1)), ["42x12"]),
        (nn.vmap(nn.Dense, **EXPERT_VMAP_OPTIONS)(8), ["2 of 6x8"]),
        (nn.vmap(nn.Dense, **EXPERT_VMAP_OPTIONS)(8, use_bias=False), ["2 of 6x8"]),
        (nn.vmap(nn.vmap(nn.Dense, **EXPERT_VMAP_OPTIONS), **EXPERT_VMAP_OPTIONS)(8), ["10 of 6x8"]),
        (nn.LayerNorm(feature_axes=(-2, -1)), []),
        (nn.Dense(8, kernel_init=nn.with_partitioning(nn.initializers.normal(), ("in", "out"))), ["6x8"]),
    ],
)
def test_matrix_shapes_of_other_layers(module, expected):
    assert list(get_matrix_shapes(get_param_shapes(module, 2, 5, 7, 6)).values()) == expected


def test_matrix_shapes_of_plain_trees():
    shapes = {"a": (8, 6), "b": (6, 4), "experts": (3, 8, 6), "position": (1, 9, 6), "conv1": (3, 4, 5)}
    params = make_tree(0, shapes=shapes) | {"stack": make_tree(0, shapes={"w": (3, 8, 6), "b": (3, 6), "gain": (3, 8)})}
    expected = {"a": "8x6", "b": "6x4", "experts": "3 of 8x6", "position": "9x6", "conv1": "12x5"}
    assert get_matrix_shapes(params) == expected | {"stack/w": "3 of 8x6"}


def test_explicit_axes_override_the_inferred_axes():
    params = make_tree(0, shapes={"one": (2, 3, 4, 5), "two": (2, 3, 4, 5), "three": (2, 3, 4, 5), "four": (4, 5)})
    per_leaf = {"one": {"axes": "rbcc"}, "two": {"row_dims": 1}, "three": {"batch_dims": 2}, "four": {"axes": "cc"}}
    expected = {"one": "3 of 2x20", "two": "2x60", "three": "6 of 4x5"}
    assert get_matrix_shapes(params, per_leaf=per_leaf) == expected
    assert get_matrix_shapes(
        params, per_leaf=lambda name, leaf: per_leaf[name] if leaf.ndim > 2 else None
    ) == expected | {"four": "4x5"}


@pytest.mark.parametrize("rule", ["clean", "adamw"])
def test_a_stack_along_an_inner_axis_steps_as_the_c_apis_strided_view(rule):
    params, *gradients = make_trees(4, shapes={"kernel": (20, 3, 4, 6)})
    c_optimizer = make_c_optimizer({}, rule=rule, rank=4)
    c_optimizer.add(to_tensor(params["kernel"]).transpose(0, 1), "kernel", batch_dims=1)
    for grads in gradients:
        run_c_step(c_optimizer, grads, 0.01)
    tx = optimizer(0.01, rule=rule, rank=4, refresh_first=2, per_leaf={"kernel": {"axes": "rbcc"}})
    params, state = run_steps(tx, params, gradients)
    assert has_equal_weights(c_optimizer, {"kernel": params["kernel"].swapaxes(0, 1)})
    np.testing.assert_equal(tx.unpack(state, params)["kernel"], jax.tree.map(np.asarray, c_optimizer.get_state()))


def test_nnx_optimizer_steps_a_module_with_stacked_layers():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.vmap(lambda key: nnx.Linear(12, 12, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 3))
            self.embed = nnx.Embed(30, 12, rngs=rngs)

    model, tx = Model(nnx.Rngs(0)), optimizer(0.01, rank=4)
    params = nnx.clone(nnx.state(model))
    assert get_matrix_shapes(params) == {"embed/embedding": "30x12", "layers/kernel": "3 of 12x12"}
    grads, nnx_optimizer = jax.tree.map(jnp.cos, params), nnx.Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(2):
        nnx.jit(nnx.Optimizer.update)(nnx_optimizer, model, grads)
    assert_trees_close(nnx.state(model), run_steps(tx, params, [grads] * 2)[0], 1e-6)
    assert optax.tree.get(nnx.as_pure(nnx_optimizer.opt_state), "count") == 2
