"""One device's part of a sharded step: the library pauses at each all-reduce, and XLA's `psum` runs it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nystep.jax._custom_call import Operands, Pause, Results, call_library, list_result_templates
from nystep.jax._partition import Move, Partition
from nystep.jax._varying import mark_varying

_MIN_SUM_LEN = 4096
"""Below this length the time of an all-reduce is its latency."""


def step_shards(partition: Partition, operands: Operands, fingerprint: int) -> Results:
    """`operands` are local, and `fingerprint` is that of the unsharded layout."""
    weights, gradients = (list(map(_apply_moves, leaves, partition.moves)) for leaves in operands[-2:])
    operands = operands._replace(weights=weights, gradients=gradients)
    if partition.axis_sizes:
        state, leaves = _call_with_pauses(partition, operands, fingerprint)
    else:
        state, leaves = call_library(partition.plan, operands)[0]
    return Results(state, list(map(_undo_moves, leaves, partition.moves)))


def _apply_moves(shard: jax.Array | None, moves: Sequence[Move]) -> jax.Array | None:
    if shard is None:
        return None
    for name, source, target in moves:
        if target is None:
            shard = lax.all_gather(shard, name, axis=source, tiled=True)
        else:
            shard = lax.all_to_all(shard, name, target, source, tiled=True)
    return shard


def _undo_moves(shard: jax.Array | None, moves: Sequence[Move]) -> jax.Array | None:
    if shard is None:
        return None
    for name, source, target in reversed(moves):
        if target is None:
            size = shard.shape[source] // lax.axis_size(name)
            shard = lax.dynamic_slice_in_dim(shard, size * lax.axis_index(name), size, source)
        else:
            shard = lax.all_to_all(shard, name, source, target, tiled=True)
    return shard


def _call_with_pauses(partition: Partition, operands: Operands, fingerprint: int) -> Results:
    plan = partition.plan
    pause = plan.layout["pause"]
    # The handler expects the fingerprint of its own layout.
    operands = operands._replace(checks=operands.checks ^ np.uint32([fingerprint ^ plan.layout["fingerprint"], 0]))
    device_index = lax.axis_index(tuple(partition.axis_sizes)).astype(np.uint32)
    is_in_place = "in_place" in plan.modes
    sum_axes = [
        tuple(name for bit, name in enumerate(partition.axis_sizes) if mesh_axes == 0 or mesh_axes >> bit & 1)
        for mesh_axes, _, _ in pause["sums"]
    ]

    def run_to_next_pause(carry: tuple[Results, list[jax.Array]]) -> tuple[Results, list[jax.Array]]:
        (state, leaves), buffers = carry
        current = operands._replace(state=state, weights=leaves if is_in_place else operands.weights)
        results, (progress, lens, workspace, *sums) = call_library(plan, current, Pause(leaves, device_index, buffers))
        sums = [_sum_prefix(buffer, lens[index], sum_axes[index]) for index, buffer in enumerate(sums)]
        return results, [progress, lens, workspace, *sums]

    leaves = list_result_templates(plan, operands)
    if not is_in_place:
        leaves = jax.tree.map(lambda leaf: mark_varying(lax.empty(leaf.shape, leaf.dtype), leaf), leaves)
    buffers = [
        jnp.zeros(pause["progress_words"], np.uint32),
        jnp.zeros(len(sum_axes), np.uint32),
        jnp.zeros(pause["workspace_words"], np.uint32),
        *(
            jnp.zeros((capacity, 2), np.uint32) if is_f64 else jnp.zeros(capacity, np.float32)
            for _, is_f64, capacity in pause["sums"]
        ),
    ]
    (state, leaves), _ = lax.while_loop(
        lambda carry: carry[1][0][0] != pause["finished"], run_to_next_pause, (Results(operands.state, leaves), buffers)
    )
    state[2] = _combine_records(partition, operands.state[2], state[2])
    return Results(state, leaves)


def _sum_prefix(buffer: jax.Array, length: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """Sums the first `length` elements over `axes`. A collective's size is static, so it takes up to twice as many."""
    sizes = [len(buffer)]
    while sizes[0] > _MIN_SUM_LEN:
        sizes.insert(0, (sizes[0] + 1) // 2)

    def sum_elements(size: int, buffer: jax.Array) -> jax.Array:
        if buffer.ndim == 1:
            return lax.dynamic_update_slice(buffer, lax.psum(buffer[:size], axes), (0,))
        words = buffer[:size]
        with jax.enable_x64(True):
            words = lax.bitcast_convert_type(lax.psum(lax.bitcast_convert_type(words, np.float64), axes), np.uint32)
        return lax.dynamic_update_slice(buffer, words, (0, 0))

    branches: list[Any] = [lambda buffer: buffer, *(functools.partial(sum_elements, size) for size in sizes)]
    result: jax.Array = lax.switch((length > np.uint32([0, *sizes[:-1]])).sum(), branches, buffer)
    return result


def _combine_records(partition: Partition, old_words: jax.Array, words: jax.Array) -> jax.Array:
    """Replaces each device's statistics in the `i64` buffer by those of the whole leaves."""
    plan = partition.plan
    axes = tuple(partition.axis_sizes)
    sizes = list(partition.axis_sizes.values())
    device_count = math.prod(sizes)
    shard_counts = [
        math.prod(sizes[axis] for side in entry["shard"]["mesh_axes"] for axis in side) for entry in plan.entries
    ]
    offsets = plan.count_offsets + plan.layout["param_record_word"] + np.arange(2)[:, None]
    update_norm, captured = lax.bitcast_convert_type(words[offsets], np.float32)
    local = jnp.stack([update_norm**2 * np.float32(shard_counts), captured])
    squared_norm, captured = lax.psum(local, axes) / np.float32(device_count)
    records: Any = lax.bitcast_convert_type(jnp.stack([jnp.sqrt(squared_norm), captured]), np.uint32)
    # Only an applied step writes a leaf's record.
    is_applied = words[plan.count_offsets + 2] != old_words[plan.count_offsets + 2]
    words = words.at[offsets].set(jnp.where(is_applied, records, words[offsets]))
    # This word is 0, or one more than the index of the first leaf that made this device skip.
    offset = plan.count_offsets[0] + plan.layout["step_record_word"] + 1
    return words.at[offset].set(lax.pmin(words[offset] - 1, axes) + 1)
