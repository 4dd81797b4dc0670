"""Runs `step_shards` on each device: in a `shard_map` if the specs are known, and otherwise from XLA's partitioner."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import Mesh, NamedSharding

from nystep.jax._collectives import step_shards
from nystep.jax._custom_call import Operands, Results, call_library, list_result_templates
from nystep.jax._partition import Spec, count_parts, parse_spec
from nystep.jax._placement import Placement, constrain, format_spec, select_axes
from nystep.jax._plan import Plan
from nystep.jax._state import list_separate_arrays


def call_sharded(plan: Plan, placement: Placement, operands: Operands) -> Results:
    """`call_library` for a sharded state."""
    mesh = placement.mesh.abstract_mesh
    if placement.specs is None:
        return _call_from_partitioner(plan, operands)
    partition = placement.create_partition(plan)
    step = functools.partial(step_shards, partition, fingerprint=plan.layout["fingerprint"])
    free_axes = set(mesh.axis_names) - set(mesh.manual_axes)
    if not free_axes:
        return step(operands)

    operand_specs, result_specs = _create_trees(plan, operands, (), partition.list_state_specs(), placement.specs)
    in_specs, out_specs = (
        jax.tree.map(lambda spec: format_spec(select_axes(spec, free_axes)), specs, is_leaf=_is_spec)
        for specs in (operand_specs, result_specs)
    )
    templates = list_result_templates(plan, operands)
    mapped = jax.shard_map(
        step,
        mesh=mesh,
        in_specs=(in_specs,),
        out_specs=out_specs,
        axis_names=free_axes,
        check_vma=bool(mesh.manual_axes),
    )
    if mesh.explicit_axes:
        operands = jax.tree.map(lambda array, spec: constrain(array, mesh, spec), operands, operand_specs)
    state, leaves = mapped(operands)
    if mesh.explicit_axes:
        # `param_specs` may differ from the types, which also name any mesh axes of size 1.
        leaves = jax.tree.map(
            lambda leaf, template: jax.reshard(leaf, jax.typeof(template).sharding), leaves, templates
        )
    return Results(state, leaves)


def _is_spec(node: object) -> bool:
    return type(node) is tuple


def _create_trees(plan: Plan, operands: Operands, scalar: Any, state: list[Any], leaves: Sequence[Any]) -> Any:
    """Returns trees like the operands and the results, with a value for each array of `state` and for each leaf."""

    def select(arrays: Sequence[Any]) -> list[Any]:
        return [None if array is None else value for array, value in zip(arrays, leaves, strict=True)]

    clip_norm = None if operands.clip_norm is None else scalar
    return (
        Operands(scalar, scalar, clip_norm, state, select(operands.weights), select(operands.gradients)),
        Results(state, select(list_result_templates(plan, operands))),
    )


def _call_from_partitioner(plan: Plan, operands: Operands) -> Results:
    def partition_call(mesh: Mesh, arguments: tuple[Operands], _: Results) -> Any:
        (shapes,) = arguments

        def get_spec(array: Any) -> Spec:
            # The partitioner may divide an intermediate array unevenly.
            spec = parse_spec(array.sharding.spec, array.ndim, mesh.shape)
            return tuple(
                () if size % count_parts(names, mesh.shape) else names
                for size, names in zip(array.shape, spec, strict=True)
            )

        leaves = [gradient if weights is None else weights for weights, gradient in zip(*shapes[-2:], strict=True)]
        specs = tuple(map(get_spec, leaves))
        placement = Placement(mesh, specs)
        # State that arrives without the finer division would be gathered again after each step.
        arrays = iter(shapes.state[3:])
        is_divided = [
            [get_spec(next(arrays)) == spec for spec in leaf.values()]
            for leaf in placement.create_partition(plan).state_specs
        ]
        partition = placement.create_partition(
            plan, {index for index, flags in enumerate(is_divided) if not all(flags)}
        )
        operand_shardings, result_shardings = (
            jax.tree.map(lambda spec: NamedSharding(mesh, format_spec(spec)), tree, is_leaf=_is_spec)
            for tree in _create_trees(plan, shapes, (), partition.list_state_specs(), specs)
        )
        step = functools.partial(step_shards, partition, fingerprint=plan.layout["fingerprint"])
        return mesh, step, result_shardings, (operand_shardings,)

    call = custom_partitioning(lambda operands: call_library(plan, operands)[0])
    call.def_partition(partition_call, sharding_rule=_create_sharding_rule(plan, operands))
    results: Results = call(operands)
    return results


def _create_sharding_rule(plan: Plan, operands: Operands) -> SdyShardingRule:
    """Each result has the sharding of its operand. A leaf shares its own with its gradient and any elementwise state.

    Propagation runs in both directions, so the finer division of a matrix's state would change the leaf's.
    """
    state = ["f32", "f64", "i64"]
    for position, (index, _, _, dtype) in enumerate(list_separate_arrays(plan)):
        has_leaf_shape = plan.layout["sides"][index]["is_elementwise"] and dtype == np.float32
        state.append(f"leaf{index}" if has_leaf_shape else f"state{position}")
    names, result_names = _create_trees(plan, operands, "", state, [f"leaf{index}" for index in range(len(plan.names))])
    mappings = {}
    operand_mappings = []
    for index, (name, array) in enumerate(zip(jax.tree.leaves(names), jax.tree.leaves(operands), strict=True)):
        mappings[name] = ArrayMapping(*(f"{name or f'scalar{index}'}_{axis}" for axis in range(array.ndim)))
        operand_mappings.append(mappings[name])
    return SdyShardingRule(tuple(operand_mappings), tuple(mappings[name] for name in jax.tree.leaves(result_names)))
