"""Builds the XLA handlers' spec from the options and a tree's shapes, and queries the state layout for it."""

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from numpy.typing import NDArray

from nystep._errors import read_buffer
from nystep._handle import get_dtype_code
from nystep._library import lib
from nystep._options import PerParam, format_options, match_patterns, split_betas
from nystep.jax import _axes

HYPERPARAMETERS = ("learning_rate", "beta1", "beta2", "eps", "weight_decay", "grad_multiplier")
"""The columns of the C API's hyperparameter table."""

_REPLICATED = PartitionSpec()

PerLeaf = PerParam | Callable[[str, jax.ShapeDtypeStruct], Mapping[str, Any] | None]
Purpose = Literal["step", "update", "update without params"]
ArrayType = tuple[tuple[int, ...], Any]
"""An array's shape and dtype."""


class ArrayLayout(NamedTuple):
    """One array of a leaf's state."""

    name: str
    buffer: int
    """The index of its dtype among f32, f64 and i64."""
    offset: int | None
    """In bytes, in the packed buffer of that dtype. None if it is a separate array."""
    shape: list[int]
    strides: list[int]
    row_axis: int | None
    """The axis that is divided with the matrix's rows."""
    column_axis: int | None
    has_state_range: bool
    """Whether that axis is divided with the opposite side too."""


@dataclass(frozen=True)
class Plan:
    """The configuration of one call. It is a static argument of `jit`, where equal plans share a compilation."""

    spec: str
    inherited: tuple[tuple[bool, ...], ...]
    """For each group and each of `HYPERPARAMETERS`, whether the group inherits the optimizer's value."""
    names: list[str] = field(compare=False)
    modes: list[str] = field(compare=False)
    """Which buffers each leaf has in the call, by the handlers' names."""
    layout: dict[str, Any] = field(compare=False)
    entries: list[dict[str, Any]] = field(compare=False)
    """The leaves of `spec`."""
    trained_indices: list[int] = field(compare=False)
    """Their indices among the tree's leaves. The others are not floating-point, and pass through."""
    shapes: list[tuple[int, ...]] = field(compare=False)
    """Those of the whole leaves, even under `shard_map`."""
    orders: list[list[int]] = field(compare=False)
    """The order in which each entry lists the axes of its leaf."""
    param_specs: tuple[PartitionSpec, ...] | None = field(compare=False)
    has_sharded_state: bool

    def select_trained(self, leaves: Sequence[Any]) -> list[Any]:
        return [leaves[index] for index in self.trained_indices]

    @functools.cached_property
    def arrays(self) -> list[list[ArrayLayout]]:
        return [[ArrayLayout(*fields) for fields in arrays] for arrays in self.layout["arrays"]]

    @functools.cached_property
    def count_offsets(self) -> NDArray[np.int32]:
        """For each leaf, the word offset of its two step counts in `State.i64`."""
        return np.array([arrays[-1][2] // 4 for arrays in self.layout["arrays"]], np.int32)


def canonicalize_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `options` under their canonical names, without None values."""
    if not isinstance(options, Mapping):
        raise TypeError(f"per_leaf must provide a mapping of options, not {options!r}")
    aliases = {"b1": "beta1", "b2": "beta2", "momentum": "beta1"}
    present = split_betas({name: value for name, value in options.items() if value is not None})
    return {aliases.get(name, name): value for name, value in present.items()}


def format_static_options(options: Mapping[str, Any]) -> str:
    for name, value in options.items():
        if isinstance(value, jax.core.Tracer) or callable(value):
            raise TypeError(f"option {name} must be a constant here, not a traced value or a schedule")
    return format_options(options).decode()


@dataclass(frozen=True, eq=False)
class Planner:
    """The options that are fixed when a call is compiled."""

    options: str
    mask: Any
    per_leaf: PerLeaf | None
    has_dynamic_clip_norm: bool
    param_specs: Any
    is_legacy: bool = False
    """Whether it infers axes from Flax's layer names alone, as release 0.1.0 does."""
    _plans: dict[object, Plan] = field(default_factory=dict)

    @functools.cached_property
    def legacy_planner(self) -> "Planner":
        """The planner for states of release 0.1.0. An option that was given explicitly takes precedence."""
        return replace(self, options=f"rank=32 role=hidden {self.options}", is_legacy=True, _plans={})

    def get_plan(
        self, tree: Any, grads: Any, purpose: Purpose, has_sharded_state: bool = False
    ) -> tuple[Plan, Any, list[Any], list[Any]]:
        """Returns the plan, the tree's structure, its leaves and their gradients."""
        structure: Any
        weights, structure = jax.tree.flatten(tree, is_leaf=_is_sparse)
        try:
            gradients = structure.flatten_up_to(grads)
        except ValueError as cause:
            raise ValueError(f"the gradients do not have the structure of the parameters: {cause}") from None
        types = tuple(map(_get_array_type, weights)), tuple(map(_get_array_type, gradients))
        specs = self._flatten_param_specs(structure)
        if specs is not None:
            types = tuple(map(_get_global_type, types[0], specs)), tuple(map(_get_global_type, types[1], specs))
        key = structure, types, purpose, has_sharded_state
        if key not in self._plans:
            self._plans[key] = self._create_plan(structure, *types, purpose, has_sharded_state)
        return self._plans[key], structure, weights, gradients

    def _flatten_param_specs(self, structure: Any) -> list[PartitionSpec] | None:
        if self.param_specs is None:
            return None
        tree = structure.unflatten([jax.ShapeDtypeStruct((), np.float32)] * structure.num_leaves)
        prefix = jax.tree.map(lambda spec: spec or _REPLICATED, self.param_specs, is_leaf=lambda spec: spec is None)
        try:
            specs: list[PartitionSpec] = jax.tree.leaves(jax.tree.broadcast(prefix, tree))
        except ValueError as cause:
            raise ValueError(f"param_specs does not have the structure of the parameters: {cause}") from None
        return specs

    def _create_plan(
        self,
        structure: Any,
        weights: Sequence[ArrayType | str],
        gradients: Sequence[ArrayType | str],
        purpose: Purpose,
        has_sharded_state: bool,
    ) -> Plan:
        placeholders = structure.unflatten([jax.ShapeDtypeStruct((), np.float32)] * len(weights))
        paths = [_axes.get_path(keys) for keys, _ in jax.tree.leaves_with_path(placeholders)]
        role = "the gradient of parameter" if purpose == "update without params" else "parameter"
        names = ["/".join(path) for path in paths]
        arrays = [_validate_array(value, f"{role} {name!r}") for name, value in zip(names, weights, strict=True)]
        trained = [index for index, array in enumerate(arrays) if not _is_discrete(array.dtype)]
        legacy_leaves = _axes.create_leaves([paths[i] for i in trained], [arrays[i].shape for i in trained])
        leaves = legacy_leaves if self.is_legacy else _axes.refine_leaves(legacy_leaves)

        groups: dict[str, tuple[int, tuple[bool, ...]]] = {"": (0, (True,) * len(HYPERPARAMETERS))}
        entries = []
        orders = []
        leaf_options = self._resolve_leaf_options(names, structure, arrays)
        for leaf, stacked_axis_count, index in zip(leaves, _axes.count_stacked_axes(leaves), trained, strict=True):
            options = leaf_options[index]
            axes = {name: options.pop(name) for name in _axes.AXIS_OPTIONS if name in options}
            inherited = tuple(name not in options for name in HYPERPARAMETERS)
            group, _ = groups.setdefault(format_static_options(dict(sorted(options.items()))), (len(groups), inherited))
            buffers = _select_buffers(leaf.name, arrays[index], gradients[index], purpose)
            matrix_fields, order = _axes.get_matrix_fields(leaf, stacked_axis_count, axes)
            orders.append(order)
            entries.append({"name": leaf.name, "group": group, **buffers, **matrix_fields})
        fields: dict[str, Any] = {"options": self.options, "groups": list(groups)[1:], "leaves": entries}
        if self.has_dynamic_clip_norm:
            fields["has_clip_norm_operand"] = True
        if has_sharded_state:
            fields["has_sharded_state"] = True
        spec = json.dumps(fields, separators=(",", ":"))
        if leaves != legacy_leaves:
            layout = query_layout(spec)
            legacy = self.legacy_planner._create_plan(structure, weights, gradients, purpose, has_sharded_state).layout
            # Under `jit` the fingerprint is traced, so only the buffer sizes can select a state's plan.
            if layout["words"] == legacy["words"] and layout["fingerprint"] != legacy["fingerprint"]:
                spec = json.dumps(fields | {"padding_words": 2}, separators=(",", ":"))
        modes = [entry["mode"] for entry in entries]
        inheritance = tuple(inherited for _, inherited in groups.values())
        specs = self._flatten_param_specs(structure)
        return Plan(
            spec=spec,
            inherited=inheritance,
            names=[leaf.name for leaf in leaves],
            modes=modes,
            layout=query_layout(spec),
            entries=entries,
            trained_indices=trained,
            shapes=[leaf.shape for leaf in leaves],
            orders=orders,
            param_specs=None if specs is None else tuple(specs[index] for index in trained),
            has_sharded_state=has_sharded_state,
        )

    def _resolve_leaf_options(
        self, names: list[str], structure: Any, arrays: list[jax.ShapeDtypeStruct]
    ) -> list[dict[str, Any]]:
        if callable(self.per_leaf):
            leaf_options = [canonicalize_options(options or {}) for options in map(self.per_leaf, names, arrays)]
        else:
            leaf_options = match_patterns(self.per_leaf or {}, names, canonicalize_options, "per_leaf")
        if self.mask is not None and names:
            tree = structure.unflatten(arrays)
            # A module can be callable, and be a tree of flags as well.
            is_function = callable(self.mask) and all(map(callable, jax.tree.leaves(self.mask)))
            flags = jax.tree.broadcast(self.mask(tree) if is_function else self.mask, tree)
            for overrides, has_decay in zip(leaf_options, jax.tree.leaves(flags), strict=True):
                overrides.update({} if has_decay else {"weight_decay": 0})
        return leaf_options


def _is_sparse(leaf: object) -> bool:
    return hasattr(leaf, "nse")


def _is_discrete(dtype: Any) -> bool:
    """Whether `dtype` is that of integers, Booleans or random keys, or of their gradients."""
    kinds = np.integer, np.bool_, jax.dtypes.prng_key
    return dtype == jax.dtypes.float0 or any(jnp.issubdtype(dtype, kind) for kind in kinds)


def _get_array_type(leaf: object) -> ArrayType | str:
    """Returns the shape and dtype of `leaf` under `jit`, or the name of its kind if it is not a dense array."""
    if isinstance(leaf, jax.Array):
        return leaf.shape, leaf.dtype
    if isinstance(leaf, np.ndarray | np.generic | jax.ShapeDtypeStruct):
        return leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    if isinstance(leaf, int | float | complex):
        return (), jax.dtypes.result_type(leaf)
    return "sparse" if _is_sparse(leaf) else type(leaf).__name__


def _get_global_type(local: ArrayType | str, spec: PartitionSpec) -> ArrayType | str:
    """The type of the whole array, if `local` is that of its shard under `shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    if isinstance(local, str) or not mesh.manual_axes:
        return local
    shape = list(local[0])
    for axis, names in enumerate(spec[: len(shape)]):
        shape[axis] *= math.prod(mesh.shape[name] for name in jax.tree.leaves(names) if name in mesh.manual_axes)
    return tuple(shape), local[1]


def _validate_array(value: ArrayType | str, label: str) -> jax.ShapeDtypeStruct:
    if value == "sparse":
        raise TypeError(f"{label} is sparse; sparse tensors are not supported")
    if isinstance(value, str):
        raise TypeError(f"{label} must be an array, not {value}")
    if not _is_discrete(value[1]):
        get_dtype_code(str(value[1]), label)
    return jax.ShapeDtypeStruct(*value)


def _select_buffers(
    name: str, weights: jax.ShapeDtypeStruct, grad: ArrayType | str, purpose: Purpose
) -> dict[str, str]:
    dtype = str(weights.dtype)
    if grad == "NoneType":
        return {"dtype": dtype, "grad_dtype": dtype, "mode": "idle"}
    gradient = _validate_array(grad, f"the gradient of parameter {name!r}")
    get_dtype_code(str(gradient.dtype), f"the gradient of parameter {name!r}")
    if gradient.shape != weights.shape:
        raise ValueError(f"parameter {name!r} has shape {weights.shape}, but its gradient has {gradient.shape}")
    mode = "in_place" if purpose == "step" else "change" if purpose == "update" else "blind_change"
    # The delta of 16-bit weights is f32, because it is rounded only when it is added to them.
    if mode == "change" and weights.dtype.itemsize == 2:
        dtype = "float32"
    return {"dtype": dtype, "grad_dtype": str(gradient.dtype), "mode": mode}


@functools.lru_cache(16)
def query_layout(spec: str) -> dict[str, Any]:
    """Cached, because `inject_hyperparams` creates an optimizer for every update."""
    layout: dict[str, Any] = json.loads(read_buffer(lib.nys_xla_layout, spec.encode())[:-1])
    return layout
