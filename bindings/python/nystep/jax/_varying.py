"""The types of arrays that differ between devices under `shard_map`."""

from typing import Any, TypeVar

import jax

Tree = TypeVar("Tree")


def get_varying_axes(leaf: object) -> frozenset[Any]:
    return frozenset(jax.typeof(leaf).manual_axis_type.varying) if isinstance(leaf, jax.core.Tracer) else frozenset()


def mark_varying(tree: Tree, inputs: object) -> Tree:
    """Returns `tree`, typed as varying over every mesh axis that an array in `inputs` varies over.

    A custom call's results have the types that its caller declares, so JAX cannot infer this. Every result depends on
    every input, through clipping and skipping.
    """
    return mark_varying_over(tree, frozenset().union(*map(get_varying_axes, jax.tree.leaves(inputs))))


def mark_varying_over(tree: Tree, axes: frozenset[Any]) -> Tree:
    def mark_leaf(leaf: Any) -> Any:
        missing = axes - get_varying_axes(leaf)
        return jax.lax.pcast(leaf, tuple(sorted(missing, key=str)), to="varying") if missing else leaf

    marked: Tree = jax.tree.map(mark_leaf, tree) if axes else tree
    return marked
