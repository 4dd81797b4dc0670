"""Converts between DTensor placements and the mesh axes that divide each axis of a tensor."""

import math
from collections.abc import Mapping, Sequence

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

Splits = Mapping[int, tuple[int, ...]]
"""Maps each divided axis of a tensor to its mesh axes. Each of those divides the part that the previous one left."""


def parse_placements(mesh: DeviceMesh, placements: Sequence[Placement]) -> Splits | None:
    """Returns None unless each process holds one block of the tensor. Mesh axes of size 1 are omitted."""
    splits: dict[int, tuple[int, ...]] = {}
    for mesh_axis, placement in reversed(list(enumerate(placements))):
        if mesh.size(mesh_axis) == 1 or placement == Replicate():
            continue
        if not isinstance(placement, Shard | _StridedShard):
            return None
        # A `_StridedShard` divides what later mesh axes, with `split_factor` processes in total, have left.
        later_axes = splits.get(placement.dim, ())
        factors = [count_processes(mesh, later_axes[:position]) for position in range(len(later_axes) + 1)]
        split_factor = getattr(placement, "split_factor", 1)
        if split_factor not in factors:
            return None
        position = factors.index(split_factor)
        splits[placement.dim] = (*later_axes[:position], mesh_axis, *later_axes[position:])
    return splits


def create_placements(mesh: DeviceMesh, splits: Splits) -> tuple[Placement, ...]:
    """The inverse of `parse_placements`."""
    placements: list[Placement] = [Replicate()] * mesh.ndim
    for axis, mesh_axes in splits.items():
        for position, mesh_axis in enumerate(mesh_axes):
            factor = count_processes(mesh, [other for other in mesh_axes[:position] if other > mesh_axis])
            placements[mesh_axis] = Shard(axis) if factor == 1 else _StridedShard(axis, split_factor=factor)
    return tuple(placements)


def get_coordinate(mesh: DeviceMesh) -> Sequence[int]:
    """`mesh` includes this process."""
    coordinate = mesh.get_coordinate()
    assert coordinate is not None
    return coordinate


def count_processes(mesh: DeviceMesh, mesh_axes: Sequence[int]) -> int:
    return math.prod(mesh.size(mesh_axis) for mesh_axis in mesh_axes)


def compute_local_range(mesh: DeviceMesh, mesh_axes: Sequence[int], length: int) -> range:
    """Returns this process's indices of an axis of `length`, which `mesh_axes` divide as `torch.chunk` does."""
    indices = range(length)
    for mesh_axis in mesh_axes:
        chunk_length = -(-len(indices) // mesh.size(mesh_axis))
        start = chunk_length * get_coordinate(mesh)[mesh_axis]
        indices = indices[start : start + chunk_length]
    return indices
