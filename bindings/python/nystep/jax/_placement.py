"""Finds the mesh and the specs of the parameters, and places a sharded state's arrays accordingly."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from nystep.jax._partition import Partition, Spec, create_partition, divide_shape, parse_spec
from nystep.jax._plan import Plan
from nystep.jax._state import AnyState, assemble_state, create_initial_state, list_separate_arrays
from nystep.jax._varying import mark_varying_over


class Placement(NamedTuple):
    mesh: Mesh | AbstractMesh
    specs: tuple[Spec, ...] | None
    """For each leaf. None if only XLA's partitioner will know them."""

    @property
    def may_be_sharded(self) -> bool:
        return self.specs is None or any(map(any, self.specs))

    def get_platform(self) -> str:
        device = self.mesh.abstract_mesh.abstract_device
        return "cpu" if (device.platform if device else jax.default_backend()) == "cpu" else "cuda"

    def create_partition(self, plan: Plan, undivided_state: Collection[int] = ()) -> Partition:
        assert self.specs is not None
        return create_partition(plan, self.mesh.shape, self.specs, self.get_platform(), undivided_state)


def select_axes(spec: Spec, axes: Collection[str]) -> Spec:
    return tuple(tuple(name for name in names if name in axes) for names in spec)


def format_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in spec))


def _get_named_sharding(leaf: Any) -> NamedSharding | None:
    sharding = jax.typeof(leaf).sharding if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def find_placement(plan: Plan, leaves: Sequence[Any]) -> Placement:
    shardings = list(map(_get_named_sharding, leaves))
    mesh: Mesh | AbstractMesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        mesh = next((sharding.mesh for sharding in shardings if sharding), mesh)
    if plan.param_specs is not None and not mesh.empty:
        specs = plan.param_specs
    elif any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) and any(mesh.shape[n] > 1 for n in mesh.auto_axes):
        return Placement(mesh, None)
    else:
        specs = tuple(sharding.spec if sharding else format_spec(()) for sharding in shardings)
    for name, spec, shape in zip(plan.names, specs, plan.shapes, strict=True):
        if len(spec) > len(shape):
            raise ValueError(f"parameter {name!r} has {spec}, but its shape is {shape}")
        if unknown := set(jax.tree.leaves(tuple(spec))) - set(mesh.shape):
            raise ValueError(f"parameter {name!r} has {spec}, but the mesh has no axis {min(unknown)!r}: {mesh}")
    return Placement(
        mesh, tuple(parse_spec(*pair, mesh.shape) for pair in zip(specs, map(len, plan.shapes), strict=True))
    )


def constrain(array: jax.Array, mesh: AbstractMesh, spec: Spec) -> jax.Array:
    """Returns `array` with `spec` along the mesh axes that are not manual."""
    result: jax.Array = array
    if mesh.explicit_axes:
        result = jax.reshard(array, NamedSharding(mesh, format_spec(select_axes(spec, mesh.explicit_axes))))
    elif mesh.auto_axes:
        result = lax.with_sharding_constraint(
            array, NamedSharding(mesh, format_spec(select_axes(spec, mesh.auto_axes)))
        )
    return result


def copy_sharding(source: jax.Array, array: jax.Array, unsigned: jax.Array) -> jax.Array:
    """Returns `array`, to which XLA propagates the sharding of `source` along Auto axes.

    The predicate of the `select` is always false, so XLA removes it, but only after partitioning.
    """
    return lax.select(unsigned < 0, source, array) if jax.typeof(source).sharding.mesh.auto_axes else array


def get_state_specs(plan: Plan, placement: Placement) -> AnyState:
    """A state that holds each array's `PartitionSpec`."""
    specs = placement.create_partition(plan).list_state_specs() if plan.has_sharded_state else [()] * 3
    return assemble_state(plan, [format_spec(())] * 4, list(map(format_spec, specs)))


def place_state(plan: Plan, placement: Placement, state: AnyState) -> AnyState:
    """Moves a state of host arrays to the devices."""
    if plan.has_sharded_state and isinstance(placement.mesh, Mesh):
        shardings = jax.tree.map(lambda spec: NamedSharding(placement.mesh, spec), get_state_specs(plan, placement))
        state = jax.device_put(state, shardings, may_alias=False)
    else:
        state = jax.tree.map(jnp.array, state)
    return state


def create_sharded_state(plan: Plan, placement: Placement, leaves: Sequence[Any]) -> AnyState:
    mesh = placement.mesh
    packed = create_initial_state(plan)
    if isinstance(mesh, Mesh):
        packed = jax.device_put(packed, NamedSharding(mesh, format_spec(())))
    partition = _find_leaf_axes(plan) if placement.specs is None else placement.create_partition(plan)

    def create_zeros(index: int, name: str, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        spec = partition.state_specs[index][name]
        if placement.specs is None:
            return _create_zeros_like_leaf(leaves[index], shape, dtype, spec)
        if isinstance(mesh, Mesh):
            return jnp.zeros(shape, dtype, device=NamedSharding(mesh, format_spec(spec)))
        manual_spec = select_axes(spec, mesh.manual_axes)
        zeros = jnp.zeros(divide_shape(shape, manual_spec, mesh.shape), dtype)
        return mark_varying_over(constrain(zeros, mesh, spec), frozenset().union(*manual_spec))

    return assemble_state(plan, packed[:4], [*packed[4:], *itertools.starmap(create_zeros, list_separate_arrays(plan))])


def list_visible_shapes(plan: Plan, placement: Placement) -> list[tuple[int, ...]] | None:
    """The shapes of the separate state arrays under `shard_map`, if it divides any parameter."""
    mesh = placement.mesh
    if plan.param_specs is None or not mesh.manual_axes:
        return None
    specs = placement.create_partition(plan).state_specs
    return [
        divide_shape(shape, select_axes(specs[index][name], mesh.manual_axes), mesh.shape)
        for index, name, shape, _ in list_separate_arrays(plan)
    ]


def _find_leaf_axes(plan: Plan) -> Partition:
    """The partition on a mesh with an axis of size 1 for each axis of a leaf, which is named by its index."""
    specs = [tuple((str(axis),) for axis in range(len(shape))) for shape in plan.shapes]
    sizes = {name: 1 for spec in specs for (name,) in spec}
    return create_partition(plan, sizes, specs, "cpu", range(len(specs)))


def _create_zeros_like_leaf(leaf: Any, shape: tuple[int, ...], dtype: Any, spec: Spec) -> jax.Array:
    """Returns zeros to which XLA propagates the sharding of `leaf`. `spec` is from `_find_leaf_axes`."""
    leaf_axes = []
    factors = []
    for size, names in zip(shape, spec, strict=True):
        major_size = 1
        if names and size % leaf.shape[int(names[0])] == 0:
            leaf_axes.append(int(names[0]))
            major_size = leaf.shape[leaf_axes[-1]]
        factors.append((major_size, size // major_size))
    sums = jnp.einsum(leaf, list(range(leaf.ndim)), leaf_axes).reshape([n for major, _ in factors for n in (major, 1)])
    source = jnp.broadcast_to(sums, list(itertools.chain(*factors))).reshape(shape)
    return copy_sharding(source.astype(dtype), jnp.zeros(shape, dtype), source.astype(np.uint32))
