"""Meshes and sharded models for the JAX tests."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

from jax_support import make_trees
from nystep.jax import Transformation, optimizer

Model = Mapping[str, tuple[tuple[int, ...], P]]
"""Each leaf's shape and spec."""

MIXED: Model = {
    "both": ((48, 32), P("x", "y")),
    "transposed": ((32, 48), P("y", "x")),
    "rows": ((40, 24), P(("y", "x"))),
    "columns": ((24, 32), P(None, "x")),
    "two_rows": ((2, 90), P("y")),
    "experts": ((4, 24, 32), P("x", None, "y")),
    "replicated": ((20, 28), P()),
    "bias": ((32,), P("y")),
    "gain": ((), P()),
    "empty": ((0, 4), P()),
}


def create_mesh(sizes: tuple[int, int], axis_type: AxisType = AxisType.Auto) -> Mesh:
    return jax.make_mesh(sizes, ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu")[: math.prod(sizes)])


def get_specs(model: Model) -> dict[str, P]:
    return {name: spec for name, (_, spec) in model.items()}


def shard_tree(tree: Any, mesh: Mesh, model: Model) -> Any:
    return jax.device_put(tree, {name: NamedSharding(mesh, spec) for name, spec in get_specs(model).items()})


def make_model_trees(model: Model, count: int, dtype: str = "float32") -> list[Any]:
    return make_trees(count, dtype, {name: shape for name, (shape, _) in model.items()})


def create_transformation(**options: Any) -> Transformation:
    """Five of its steps include a first step, ordinary ones and a refresh."""
    defaults = {"rank": 4, "refresh_first": 1, "refresh_every": 4, "clip_norm": 20, "weight_decay": 0.1, "threads": 1}
    return optimizer(0.01, **defaults | options)


def assert_changes_close(actual: Any, expected: Any, initial: Any) -> None:
    """Each leaf's change from `initial` agrees to a relative error of 1e-4."""
    for name in expected:
        error = np.linalg.norm(np.asarray(actual[name]) - np.asarray(expected[name]))
        assert error <= 1e-4 * np.linalg.norm(np.asarray(expected[name]) - np.asarray(initial[name])), name
