"""Converts the state of `optax.adam` or `optax.adamw`. The library converts each leaf's moments."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nystep._handle import Handle
from nystep.jax._plan import Plan


def _parse_options(text: str) -> dict[str, Any]:
    return dict(pair.split("=") for pair in text.split())


def convert_moments(
    plan: Plan,
    moments: Sequence[tuple[Any, Any]],
    step_count: int,
    saved_betas: tuple[float, float],
    dynamic_betas: Mapping[str, float],
) -> dict[str, dict[str, NDArray[Any]]]:
    """Returns the argument of `pack`. `moments` has an entry for each leaf of `plan`."""
    spec = json.loads(plan.spec)
    shared = {"infer_stacks": False} | _parse_options(spec["options"]) | dict(dynamic_betas) | {"state": "host"}
    groups = [{}, *map(_parse_options, spec["groups"])]
    arrays = {}
    for entry, pair, shape in zip(plan.entries, moments, plan.shapes, strict=True):
        name = entry["name"]
        handle = Handle(shared)
        fields = {key: entry[key] for key in ("strides", "batch_dims", "row_dims")}
        handle.add_param(name, entry["shape"], entry["dtype"], group=handle.add_group(groups[entry["group"]]), **fields)
        views = []
        for key, moment in zip(("mu", "nu"), pair, strict=True):
            if np.shape(moment) != shape:
                raise ValueError(f"Adam's {key} for parameter {name!r} has shape {np.shape(moment)}, not {shape}")
            dense = np.require(np.asarray(moment), "float64" if entry["dtype"] == "float64" else "float32", ["C"])
            strides = [stride * dense.itemsize for stride in entry["strides"]]
            views.append(np.lib.stride_tricks.as_strided(dense, entry["shape"], strides))
        arrays[name] = handle.convert_adam_moments(0, views[0], views[1], step_count, saved_betas)
    return arrays
