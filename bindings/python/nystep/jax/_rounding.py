"""Stochastic rounding at the end of a chain of transformations, for 16-bit weights."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax


class RoundingState(NamedTuple):
    """The state of `round_stochastically`."""

    step_count: jax.Array
    """It keys the random numbers."""
    inner_state: Any


def is_16_bit(leaf: object) -> bool:
    return getattr(leaf, "dtype", None) in (jnp.dtype("bfloat16"), jnp.dtype("float16"))


def _cast_to_f32(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32) if is_16_bit(leaf) else leaf, tree)


def _round_sum(weights: jax.Array, delta: jax.Array, key: jax.Array) -> jax.Array:
    """Returns, as f32, one of the two 16-bit neighbours of `weights + delta`, with that sum as its expectation."""
    limits = jnp.finfo(weights.dtype)  # type: ignore[no-untyped-call]
    old_weights = jnp.asarray(weights, jnp.float32)
    exact_sum = old_weights + delta
    # The spacing of the weights' type at `exact_sum` is a power of two, so scaling by it is exact.
    exponent = jnp.maximum(jnp.frexp(exact_sum)[1] - 1, limits.minexp) - limits.nmant
    exponent = jnp.maximum(exponent, np.finfo(np.float32).minexp)
    spacing = jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
    lower = jnp.floor(exact_sum / spacing)
    rounds_up = jax.random.uniform(key, old_weights.shape, jnp.float32) < exact_sum / spacing - lower
    rounded = jnp.where(rounds_up, lower + 1, lower) * spacing
    return jnp.clip(rounded, -float(limits.max), float(limits.max))


@jax.jit
def _add_stochastically(weights: jax.Array, delta: jax.Array) -> jax.Array:
    delta = delta.astype(jnp.float32)
    # A key cannot be a leaf of the update, because transformations would scale it. So the operands' bits are the key.
    checksums = (
        jax.lax.bitcast_convert_type(operand, jnp.uint32).sum(dtype=jnp.uint32)
        for operand in (delta, weights.astype(jnp.float32))
    )
    key = functools.reduce(jax.random.fold_in, checksums, jax.random.key(0))
    return jnp.where(delta == 0, weights, _round_sum(weights, delta, key).astype(weights.dtype))


@dataclass(frozen=True, eq=False)
class UnroundedUpdate:
    """The update of a 16-bit parameter: `weights + update` rounds stochastically, as in `optax.apply_updates`.

    It is a pytree node, so a transformation that maps over the updates, such as `optax.scale`, acts on `change`.
    """

    change: jax.Array
    """In f32."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.change.shape

    @property
    def ndim(self) -> int:
        return self.change.ndim

    # NumPy's `+` then calls `__radd__`.
    __array_ufunc__ = None

    def __add__(self, weights: jax.Array) -> jax.Array:
        if isinstance(weights, UnroundedUpdate):
            raise TypeError("add two UnroundedUpdate objects with jax.tree.map(jnp.add, first, second)")
        new_weights: jax.Array = (
            _add_stochastically(weights, self.change) if is_16_bit(weights) else weights + self.change
        )
        return new_weights

    __radd__ = __add__

    def __mul__(self, factor: jax.typing.ArrayLike) -> "UnroundedUpdate":
        return UnroundedUpdate(self.change * factor)

    __rmul__ = __mul__


def _unflatten_update(_: object, children: Iterable[Any]) -> Any:
    """Leaves a flag or a label unwrapped, so that a mask computed from updates has the structure of the parameters."""
    (child,) = children
    return child if isinstance(child, bool | np.bool_ | str) else UnroundedUpdate(child)


jax.tree_util.register_pytree_node(UnroundedUpdate, lambda update: ((update.change,), ()), _unflatten_update)
jax.export.register_pytree_node_serialization(
    UnroundedUpdate,
    serialized_name="nystep.jax.UnroundedUpdate",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def defer_rounding(deltas: list[Any], weights: Sequence[Any], seed: int, step_count: jax.Array) -> list[Any]:
    """Returns `deltas`, with those of 16-bit `weights` as `UnroundedUpdate`."""
    if not any(map(is_16_bit, weights)):
        return deltas
    # Equal deltas and weights would repeat the random numbers, so an unchanged weight would never change.
    # This factor has a mean of 1, and changes the low bits from step to step.
    key = jax.random.fold_in(jax.random.key(np.uint32(seed)), step_count)
    noise_factor = jax.random.uniform(key, (), jnp.float32, 1 - 2**-10, 1 + 2**-10)
    return [
        UnroundedUpdate(delta * noise_factor) if is_16_bit(old_weights) else delta
        for old_weights, delta in zip(weights, deltas, strict=True)
    ]


def round_stochastically(
    inner: optax.GradientTransformation, *, seed: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` in f32, and rounds its updates to 16-bit weights so that `optax.apply_updates` loses none.

    Its updates are plain arrays, so wrap it around a chain that cannot take an `UnroundedUpdate`.
    `inner` sees f32 parameters and gradients. Each of its updates is rounded stochastically to a step between two
    16-bit numbers, so the expected change is exact. Other leaves pass through. `update` needs `params`.
    """
    inner = optax.with_extra_args_support(inner)

    def init(params: Any) -> RoundingState:
        return RoundingState(jnp.zeros((), jnp.uint32), inner.init(_cast_to_f32(params)))

    def update(updates: Any, state: RoundingState, params: Any = None, **extra_args: Any) -> tuple[Any, RoundingState]:
        if params is None:
            raise ValueError("round_stochastically needs the parameters: call update(grads, state, params)")
        deltas, inner_state = inner.update(_cast_to_f32(updates), state.inner_state, _cast_to_f32(params), **extra_args)
        key = jax.random.fold_in(jax.random.key(seed), state.step_count)
        structure: Any
        leaves, structure = jax.tree.flatten(params)
        rounded = [
            _round_sum(weights, delta, jax.random.fold_in(key, index)) - _cast_to_f32(weights)
            if is_16_bit(weights) and delta is not None
            else delta
            for index, (weights, delta) in enumerate(zip(leaves, structure.flatten_up_to(deltas), strict=True))
        ]
        return jax.tree.unflatten(structure, rounded), RoundingState(state.step_count + 1, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
