"""A step's traced computation: the hyperparameters, the custom call and the counters."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from nystep.jax._custom_call import Operands, Results, call_library
from nystep.jax._placement import Placement, copy_sharding
from nystep.jax._plan import HYPERPARAMETERS, Plan
from nystep.jax._rounding import is_16_bit
from nystep.jax._sharded_step import call_sharded
from nystep.jax._state import AnyState, assemble_state, count_skipped_steps, list_buffers


def split_words(hyperparameters: NDArray[np.float64]) -> NDArray[np.uint32]:
    return hyperparameters.view(np.uint32).reshape(*hyperparameters.shape, 2)


def _split_traced_words(hyperparameters: jax.Array) -> jax.Array:
    """`split_words` for floats of any width. It uses bit operations, since JAX may have no f64 to convert to."""
    if hyperparameters.dtype == np.float64:
        return lax.bitcast_convert_type(hyperparameters, np.uint32)
    bits = lax.bitcast_convert_type(hyperparameters, np.uint32)
    sign = bits >> 31
    exponent = (bits >> 23) & 0xFF
    fraction = bits & 0x7FFFFF
    f64_exponent = jnp.where(exponent == 0xFF, 0x7FF, exponent + (1023 - 127))
    words = jnp.stack([fraction << 29, (sign << 31) | (f64_exponent << 20) | (fraction >> 3)], -1)
    return jnp.where((exponent == 0)[..., None], 0, words)


def _normalize_scalar(hyperparameter: jax.Array) -> jax.Array:
    value = hyperparameter.astype(np.float64 if hyperparameter.dtype == np.float64 else np.float32)
    # Once compiled, a schedule that falls to 0 can end a rounding error below it, which would be rejected.
    return jnp.where((value > -1e-6) & (value < 0), 0, value)


def _build_hyperparameter_table(plan: Plan, table: jax.Array, traced: Mapping[str, jax.Array]) -> jax.Array:
    """Returns `table` with the `traced` hyperparameters inserted. It is f64, so that constants keep full precision."""
    columns = [table[:, column] for column in range(len(HYPERPARAMETERS))]
    for name, hyperparameter in traced.items():
        column = HYPERPARAMETERS.index(name)
        values = _normalize_scalar(hyperparameter)[None]
        if name == "learning_rate":
            values *= np.array(plan.layout["numbers"], values.dtype)[:, column]
        inherited = np.array(plan.inherited)[:, column, None]
        columns[column] = jnp.where(inherited, _split_traced_words(values), columns[column])
    return jnp.stack(columns, 1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def run_step(
    plan: Plan,
    placement: Placement | None,
    returns_deltas: bool,
    table: jax.Array,
    traced: Mapping[str, jax.Array],
    state: AnyState,
    weights: Sequence[Any],
    gradients: list[Any],
) -> tuple[list[Any], AnyState]:
    """Returns each leaf's new weights or delta, and the new state. Outside `jit` it is one cached executable.

    `placement` is None for a packed state.
    """
    # On the CPU the handler rejects an invalid call. On a GPU, NaN hyperparameters make it skip the step.
    is_valid = state.fingerprint == np.uint32(plan.layout["fingerprint"])
    clip_words = None
    if "clip_norm" in traced:
        clip_norm = _normalize_scalar(traced["clip_norm"])
        is_valid &= (clip_norm >= 0) & (clip_norm <= 1e30)
        clip_words = _split_traced_words(clip_norm)
    table = _build_hyperparameter_table(plan, table, {name: traced[name] for name in HYPERPARAMETERS if name in traced})
    hyperparameters = jnp.where(is_valid, table, np.uint32(0xFFFFFFFF))
    checks = jnp.stack([state.fingerprint, state.streak.astype(np.uint32)])
    weights = [
        old.astype(np.float32) if mode == "change" and is_16_bit(old) else old
        for old, mode in zip(weights, plan.modes, strict=True)
    ]

    def call(operands: Operands) -> Results:
        return call_library(plan, operands)[0] if placement is None else call_sharded(plan, placement, operands)

    operands = Operands(hyperparameters, checks, clip_words, list_buffers(plan, state), weights, gradients)
    buffers, leaves = jax.custom_batching.sequential_vmap(call)(operands)
    for index, (old, mode) in enumerate(zip(weights, plan.modes, strict=True)):
        if mode == "idle":
            leaves[index] = jnp.zeros_like(old) if returns_deltas else old
        elif placement is None and not returns_deltas:
            leaves[index] = copy_sharding(old, leaves[index], state.fingerprint)
    skipped = count_skipped_steps(plan, buffers[2])
    consecutive_skip_count = jnp.where(skipped > state.skipped, state.streak + 1, 0)
    count = jnp.minimum(state.count, np.iinfo(np.int32).max - 1) + 1
    return leaves, assemble_state(plan, [count, skipped, consecutive_skip_count, state.fingerprint], buffers)
