"""An optimizer over NumPy arrays, which it updates in place."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nystep._errors import call
from nystep._handle import Handle, Report, resolve_variants
from nystep._library import create_struct, ffi, lib
from nystep._options import VARIANTS, PerParam, normalize_options
from nystep._skips import SkipMonitor

Array = NDArray[Any]
_LAYOUT_OPTIONS = ("rule", "max_side", "tables", "boost")
"""The options that determine a parameter's state arrays, except for `rank`, which a checkpoint can supply."""
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass(slots=True)
class _Param:
    name: str
    weights: Array
    shape: tuple[int, ...]
    grad_dtype: np.dtype[Any]
    order: tuple[int, ...] | None
    """The weights' axes by decreasing stride, in which order gradients are read. None for row-major."""
    fields: dict[str, int]
    """The `group`, `batch_dims` and `row_dims` fields of `nys_param`."""

    def get_gradient_buffer(self, grad: object) -> Any:
        """Validates the gradient `grad` and returns its buffer. A gradient that is not dense in `order` is copied."""
        label = f"the gradient of parameter {self.name!r}"
        if hasattr(grad, "nnz"):
            raise TypeError(f"{label} is sparse, which is not supported")
        if not isinstance(grad, np.ndarray | np.generic):
            raise TypeError(f"{label} must be a NumPy array, not {type(grad).__name__}")
        if grad.dtype != self.grad_dtype:
            raise TypeError(f"{label} has dtype {grad.dtype}, not {self.grad_dtype}")
        if grad.shape != self.shape:
            raise ValueError(f"{label} has shape {grad.shape}, not {self.shape}")
        if not self.weights.flags.writeable:
            raise ValueError(f"parameter {self.name!r} is read-only")
        ordered = grad if self.order is None else np.transpose(grad, self.order)
        return ffi.from_buffer(np.require(ordered, requirements=["C", "A"]))


def _synchronized(
    method: Callable[Concatenate["Optimizer", _Arguments], _Result],
) -> Callable[Concatenate["Optimizer", _Arguments], _Result]:
    """Holds the optimizer's lock, so that no other thread's C call is interleaved with those of `method`."""

    @functools.wraps(method)
    def call_with_lock(self: "Optimizer", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with self._lock:
            return method(self, *args, **kwargs)

    return call_with_lock


class Optimizer:
    """Updates NumPy arrays in place.

    `params` maps names to arrays, or lists arrays. `options` are those of the whole optimizer and of group 0,
    such as `rule="clean"`, `rank=32`, `weight_decay=0.1` or `clip_norm=1.0`. `per_param` maps glob patterns to the
    options of the parameters whose names match them.
    """

    def __init__(
        self, params: Mapping[str, Array] | Iterable[Array] = (), *, per_param: PerParam | None = None, **options: Any
    ) -> None:
        if isinstance(params, np.ndarray):
            raise TypeError("params must be a dict or a list of arrays, not one array")
        for name, expected in (("device", "cpu"), ("state", "handle")):
            if options.get(name, expected) != expected:
                raise ValueError(f"{name} must be {expected!r} for NumPy arrays, not {options[name]!r}")
        self._handle = Handle(options)
        self._lock = threading.RLock()
        self._skip_monitor = SkipMonitor()
        self._params: list[_Param] = []
        self._addresses: list[Any] = []
        self._ids: dict[str, int] = {}
        self._explicit_options = {0: normalize_options(options)}
        """The explicit options, including inherited ones, of each group that no pattern has added."""
        self._pattern_group_options: dict[int, dict[str, Any]] = {}
        """The options that `set` has given directly to the other groups."""
        self._param_counts: list[int] = []
        """The number of parameters at each `add_group`. A pattern may add a group, so the indices depend on it."""
        self._per_param = {pattern: dict(overrides) for pattern, overrides in (per_param or {}).items()}
        for pattern, overrides in self._per_param.items():
            self._handle.add_pattern(pattern, overrides)
        for name, weights in params.items() if isinstance(params, Mapping) else (("", array) for array in params):
            self.add(name, weights)

    @_synchronized
    def add_group(self, /, **options: Any) -> int:
        """Adds a group whose options are group 0's overridden by these, and returns its index."""
        group = self._handle.add_group(options)
        self._explicit_options[group] = self._explicit_options[0] | normalize_options(options)
        self._param_counts.append(len(self._params))
        return group

    @_synchronized
    def add(
        self,
        name: str,
        weights: Array,
        *,
        group: int = 0,
        batch_dims: int = 0,
        row_dims: int = 0,
        grad_dtype: DTypeLike | None = None,
    ) -> None:
        """Registers an array, before the first step or between any two.

        Its leading `batch_dims` axes index separate matrices, the next `row_dims` are their rows (by default
        one axis), and the rest are their columns.
        """
        if not isinstance(name, str):
            raise TypeError(f"a parameter's name must be a str, not {name!r}")
        name = name or f"param{len(self._params)}"
        if not isinstance(weights, np.ndarray):
            raise TypeError(f"parameter {name!r} must be a NumPy array, not {type(weights).__name__}")
        if not weights.flags.writeable:
            raise ValueError(f"parameter {name!r} is read-only")
        if not weights.flags.aligned:
            raise ValueError(f"parameter {name!r} is not aligned in memory")
        axes = range(weights.ndim)
        order = None if weights.flags.c_contiguous else tuple(sorted(axes, key=lambda i: -abs(weights.strides[i])))
        grad_strides = [0] * weights.ndim
        element_count = 1
        for axis in reversed(order or axes):
            grad_strides[axis] = element_count
            element_count *= weights.shape[axis]
        fields = {"group": group, "batch_dims": batch_dims, "row_dims": row_dims}
        grad_dtype = weights.dtype if grad_dtype is None else np.dtype(grad_dtype)
        param = _Param(name, weights, weights.shape, grad_dtype, order, fields)
        self._ids[name] = self._handle.add_param(
            name,
            weights.shape,
            str(weights.dtype),
            strides=[stride // max(weights.itemsize, 1) for stride in weights.strides],
            grad_strides=grad_strides,
            grad_dtype=str(param.grad_dtype),
            **fields,
        )
        self._params.append(param)
        self._addresses.append(ffi.cast("void *", weights.ctypes.data))

    @_synchronized
    def step(
        self, grads: Mapping[str, Array | None] | Iterable[Array | None], lr: float, *, grad_multiplier: float = 1.0
    ) -> bool:
        """Updates every parameter that has a gradient. Returns False, having changed nothing, if one is not finite.

        `grads` maps names to arrays, or lists one for each parameter. A parameter whose gradient is None or
        missing is not updated. `grad_multiplier` undoes loss scaling or accumulation, before clipping.
        """
        if grad_multiplier == 0:
            raise ValueError("grad_multiplier must not be 0")
        buffers = []
        from_buffer = ffi.from_buffer
        for param, grad in zip(self._params, self._order_gradients(grads), strict=True):
            if grad is None:
                buffers.append(ffi.NULL)
            elif (
                type(grad) is np.ndarray
                and param.order is None
                and grad.dtype == param.grad_dtype
                and grad.shape == param.shape
                and grad.flags.c_contiguous
                and param.weights.flags.writeable
            ):
                buffers.append(from_buffer(grad))
            else:
                buffers.append(param.get_gradient_buffer(grad))
        args = create_struct("nys_step_args", lr=lr, grad_multiplier=grad_multiplier)
        call(lib.nys_step, self._handle.pointer, self._addresses, buffers, len(buffers), args)
        skip_reason = self._handle.get_skip_reason()
        self._skip_monitor.record_step(skip_reason, grad_multiplier)
        return skip_reason is None

    def _order_gradients(self, grads: Mapping[str, Array | None] | Iterable[Array | None]) -> list[Array | None]:
        if isinstance(grads, Mapping):
            if not grads.keys() <= self._ids.keys():
                unknown = next(name for name in grads if name not in self._ids)
                raise ValueError(f"a gradient was given for {unknown!r}, which is not a parameter")
            return list(map(grads.get, self._ids))
        if isinstance(grads, np.ndarray):
            raise TypeError("grads must be a dict or a list of arrays, not one array")
        grad_list = list(grads)
        if len(grad_list) != len(self._params):
            raise ValueError(f"grads has {len(grad_list)} gradients; expected {len(self._params)}")
        return grad_list

    @property
    def params(self) -> dict[str, Array]:
        """The arrays that a step updates, by name."""
        return {param.name: param.weights for param in self._params}

    @property
    @_synchronized
    def skip_reason(self) -> str | None:
        """The reason that the last step was skipped, or None."""
        return self._handle.get_skip_reason()

    @property
    def state_bytes(self) -> int:
        """The size of the state, which is known before the first step allocates it."""
        return self.report().state_bytes

    @_synchronized
    def set(self, /, group: int = 0, **options: Any) -> None:
        """Changes a group's options between steps, and through group 0 the whole optimizer's."""
        self._handle.set_options(group, options)
        assigned = self._explicit_options if group in self._explicit_options else self._pattern_group_options
        assigned[group] = assigned.get(group, {}) | normalize_options(options)

    @_synchronized
    def options(self, group: int = 0) -> dict[str, Any]:
        """Returns the effective options of `group`."""
        return self._handle.get_options(group)

    @_synchronized
    def report(self) -> Report:
        """The last gradient norm, the steps applied and skipped, and each parameter's rule, ranks and update."""
        return self._handle.get_report()

    @_synchronized
    def describe(self) -> str:
        """The report as a table."""
        return self._handle.describe()

    @_synchronized
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the state and the options, but not the weights, to a safetensors file."""
        self._handle.save(path)

    @_synchronized
    def load(self, path: str | os.PathLike[str]) -> None:
        """Restores a checkpoint that `save` or any other interface wrote, for parameters of the same names.

        Options that were given explicitly keep their values, and the checkpoint supplies the others.
        """
        self._handle.load(path)

    @_synchronized
    def __getstate__(self) -> dict[str, Any]:
        groups = [self._get_pickled_options(group) for group in self._explicit_options]
        params = [(param.name, param.weights, param.grad_dtype, param.fields) for param in self._params]
        pickled_state = {"groups": groups, "params": params, "checkpoint": self._handle.dumps()}
        pickled_state |= {"param_counts": self._param_counts, "per_param": self._per_param}
        current = {
            group: {name: value for name, value in self.options(group).items() if name in names}
            for group, names in self._pattern_group_options.items()
        }
        return pickled_state | {"pattern_group_options": current}

    def _get_pickled_options(self, group: int) -> dict[str, Any]:
        """Returns the options that are explicit in a copy. Its checkpoint supplies the others."""
        effective = self.options(group)
        # A copy's groups inherit all of group 0's, and its parameters are registered before the checkpoint is loaded.
        names = {*_LAYOUT_OPTIONS, *self._explicit_options[0], *self._explicit_options[group]}
        options = {name: value for name, value in effective.items() if name in names}
        if group > 0:
            return options
        # Later groups inherit a variant as it was given, even if group 0's rule does not implement it.
        explicit = self._explicit_options[0]
        return options | {name: explicit[name] for name in explicit if name not in options or name in VARIANTS}

    def __setstate__(self, pickled_state: dict[str, Any]) -> None:
        first, *others = pickled_state["groups"]
        # A pickle of release 0.1.0 may select a variant that none of its rules implements.
        resolved = [resolve_variants(first | {"rule": options.get("rule")}) for options in pickled_state["groups"]]
        per_param = pickled_state.get("per_param")
        if not per_param:
            first = first | {name: max(variants[name] for variants in resolved) for name in resolved[0]}
        Optimizer.__init__(self, per_param=per_param, **first)
        params = pickled_state["params"]

        def add_params(end: int) -> None:
            for name, weights, grad_dtype, fields in params[len(self._params) : end]:
                self.add(name, weights, grad_dtype=grad_dtype, **fields)

        for options, param_count in zip(others, pickled_state.get("param_counts", [0] * len(others)), strict=True):
            add_params(param_count)
            self.add_group(**options | resolve_variants(options))
        add_params(len(params))
        for group, options in pickled_state.get("pattern_group_options", {}).items():
            self.set(group, **options)
        self._handle.loads(pickled_state["checkpoint"])
