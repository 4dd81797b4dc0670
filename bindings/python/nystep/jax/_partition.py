"""Divides the leaves of a plan, and their state, among the devices of a mesh."""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nystep.jax import _axes
from nystep.jax._plan import Plan, query_layout

Spec = tuple[tuple[str, ...], ...]
"""For each axis of an array, the mesh axes that divide it, from major to minor."""


class Move(NamedTuple):
    """A mesh axis that cannot divide its axis of a leaf during the step."""

    name: str
    source_axis: int
    target_axis: int | None
    """The axis that it divides instead. With None it holds replicas."""


@dataclass(frozen=True)
class Partition:
    plan: Plan
    """The plan of one device's shards."""
    axis_sizes: dict[str, int]
    """The mesh axes that divide any leaf. The library numbers them, and the devices, in this order."""
    moves: list[list[Move]]
    """For each leaf, in the order that applies them to its spec."""
    state_specs: list[dict[str, Spec]]
    """For each leaf, those of its separate state arrays."""

    def list_state_specs(self) -> list[Spec]:
        """In the order of `list_buffers`."""
        return [(), (), (), *(spec for leaf in self.state_specs for spec in leaf.values())]


def parse_spec(spec: Any, ndim: int, axis_sizes: Mapping[str, int]) -> Spec:
    """Converts a `PartitionSpec`, and omits the mesh axes of size 1."""
    entries = [() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in spec]
    entries += [()] * (ndim - len(entries))
    return tuple(tuple(name for name in entry if axis_sizes[name] > 1) for entry in entries)


def count_parts(names: Sequence[str], axis_sizes: Mapping[str, int]) -> int:
    return math.prod(axis_sizes[name] for name in names)


def _select_spec(
    requested: Spec, shape: Sequence[int], multiples: Sequence[int], sizes: Mapping[str, int]
) -> tuple[Spec, list[Move]]:
    """Returns the spec at which the library steps a leaf, and the moves from `requested` to it."""

    def is_valid(axis: int, names: tuple[str, ...]) -> bool:
        return multiples[axis] > 0 and shape[axis] % (multiples[axis] * count_parts(names, sizes)) == 0

    selected = [names if is_valid(axis, names) else () for axis, names in enumerate(requested)]
    moves = []
    for source in [axis for axis, names in enumerate(selected) if not names]:
        # A move removes the minor mesh axis of its source, and makes it that of its target.
        for name in reversed(requested[source]):
            targets = (axis for axis, names in enumerate(selected) if names or not requested[axis])
            target = next((axis for axis in targets if is_valid(axis, (*selected[axis], name))), None)
            moves.append(Move(name, source, target))
            if target is not None:
                selected[target] += (name,)
    return tuple(selected), moves


def _group_by_side(spec: Spec, order: Sequence[int], side_ends: Sequence[int]) -> list[tuple[str, ...]]:
    """Returns the mesh axes that divide the stack, the rows and the columns."""
    bounds = zip((0, *side_ends), (*side_ends, len(order)), strict=True)
    return [tuple(name for axis in order[start:end] for name in spec[axis]) for start, end in bounds]


def _iterate_state_specs(plan: Plan, leaf_specs: Sequence[Spec]) -> Iterator[dict[str, Spec]]:
    for spec, order, sides, arrays in zip(leaf_specs, plan.orders, plan.layout["sides"], plan.arrays, strict=True):
        _, rows, columns = _group_by_side(spec, order, sides["ends"])
        stack = [spec[axis] for axis in order[: sides["ends"][0]]]
        specs = {}
        for array in arrays:
            word_axis = ((),) * (array.buffer > 0)
            if array.offset is None and sides["is_elementwise"]:
                specs[array.name] = spec + word_axis
            elif array.offset is None:
                divided = {
                    array.row_axis: rows + columns * array.has_state_range,
                    array.column_axis: columns + rows * array.has_state_range,
                }
                specs[array.name] = (*stack, *(divided.get(len(stack) + axis, ()) for axis in range(2)), *word_axis)
        yield specs


def create_partition(
    plan: Plan,
    mesh_sizes: Mapping[str, int],
    requested_specs: Sequence[Spec],
    platform: str,
    undivided_state: Collection[int] = (),
) -> Partition:
    """`undivided_state` has the leaves whose row-side and column-side state is divided only with that side."""
    leaves = list(zip(plan.shapes, plan.orders, plan.layout["sides"], strict=True))
    selections = [
        _select_spec(spec, shape, [sides["multiples"][order.index(axis)] for axis in range(len(shape))], mesh_sizes)
        for spec, (shape, order, sides) in zip(requested_specs, leaves, strict=True)
    ]
    leaf_specs = [spec for spec, _ in selections]
    used_names = {name for spec in leaf_specs for names in spec for name in names}
    axis_sizes = {name: size for name, size in mesh_sizes.items() if name in used_names}
    if axis_sizes:
        entries = []
        for index, (entry, spec, (shape, order, sides)) in enumerate(
            zip(plan.entries, leaf_specs, leaves, strict=True)
        ):
            side_axes = _group_by_side(spec, order, sides["ends"])
            batch_dims, row_end = sides["ends"]
            shard = {
                "mesh_axes": [list(map(list(axis_sizes).index, names)) for names in side_axes],
                "divides_state": index not in undivided_state,
            }
            local_fields = _axes.permute_shape(divide_shape(shape, spec, axis_sizes), order)
            entries.append(entry | local_fields | {"row_dims": row_end - batch_dims, "shard": shard})
        mesh = {"sizes": list(axis_sizes.values()), "platform": platform}
        text = json.dumps(json.loads(plan.spec) | {"leaves": entries, "mesh": mesh}, separators=(",", ":"))
        plan = replace(plan, spec=text, layout=query_layout(text), entries=entries)
    return Partition(plan, axis_sizes, [moves for _, moves in selections], list(_iterate_state_specs(plan, leaf_specs)))


def divide_shape(shape: Sequence[int], spec: Spec, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """The shape of one shard."""
    return tuple(size // count_parts(names, sizes) for size, names in zip(shape, spec, strict=True))
