"""An optimizer handle of the C API, in plain Python types. Each framework's binding adds its own step."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nystep._errors import call, create_error, read_buffer, read_output
from nystep._library import DTYPE_CODES, DTYPE_NAMES, create_struct, ffi, lib
from nystep._options import VARIANTS, encode_c_string, format_options


@dataclass(frozen=True)
class ParamReport:
    """One parameter: its effective rule, the matrices that it is viewed as, and its last update."""

    rule: str
    matrices: int
    rows: int
    columns: int
    left_rank: int
    right_rank: int
    state_bytes: int
    update_rms: float
    captured: float
    group: int
    state_count: int


@dataclass(frozen=True)
class Report:
    """The statistics of an optimizer. `grad_norm` is that of the last step, before clipping."""

    steps_applied: int
    steps_skipped: int
    grad_norm: float
    state_bytes: int
    scratch_bytes: int
    params: dict[str, ParamReport]


@dataclass(frozen=True)
class StateArray:
    """One array of a parameter's state. It is dense, and all zero before the first step."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    split_axis: int | None
    """The axis that is split when the parameter's rows are."""
    column_split_axis: int | None
    """The axis that runs along the parameter's columns, if other processes hold other parts of it."""
    has_state_range: bool
    """Whether its split axis covers only the parameter's `row_state_range` or `column_state_range`."""

    def allocate_zeros(self) -> NDArray[Any]:
        memory = np.zeros(math.prod(self.shape), self.dtype)
        return np.ndarray(self.shape, self.dtype, memory, strides=[stride * memory.itemsize for stride in self.strides])


def get_dtype_code(dtype: str, label: str) -> int:
    """`dtype` is a name such as "float32", and `label` identifies the array in the error message."""
    if dtype not in DTYPE_CODES or dtype == "int64":
        raise TypeError(f"{label} has dtype {dtype}, which is not supported: use float32, float64, bfloat16 or float16")
    return DTYPE_CODES[dtype]


def _read_fields(record_type: type, source: Any) -> dict[str, Any]:
    """Returns the fields of the C struct `source` that the dataclass `record_type` also has."""
    values = {field.name: getattr(source, field.name) for field in fields(record_type) if hasattr(source, field.name)}
    return values | {name: ffi.string(value).decode() for name, value in values.items() if isinstance(value, ffi.CData)}


def _get_option_value(option: Any) -> object:
    """Converts an `nys_option`. A float that the library formats as an integer is returned as an `int`."""
    text = ffi.string(option.text).decode()
    if option.kind == lib.NYS_OPTION_FLOAT:
        return int(option.number) if text.isdigit() else option.number
    return {lib.NYS_OPTION_INTEGER: option.integer, lib.NYS_OPTION_BOOL: bool(option.integer)}.get(option.kind, text)


class Handle:
    """Owns an `nys_optimizer`, which is destroyed with the last reference to `pointer`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        pointer = read_output("nys_optimizer *", lib.nys_create, format_options(options))
        self.pointer: Any = ffi.gc(pointer, lib.nys_destroy)
        self.names: list[str] = []
        """The parameter names, indexed by id."""

    def add_group(self, options: Mapping[str, Any]) -> int:
        return int(read_output("uint32_t", lib.nys_add_group, self.pointer, format_options(options)))

    def add_pattern(self, pattern: str, options: Mapping[str, Any]) -> None:
        call(lib.nys_add_pattern, self.pointer, encode_c_string(pattern, "the pattern"), format_options(options))

    def set_options(self, group: int, options: Mapping[str, Any]) -> None:
        call(lib.nys_set, self.pointer, group, format_options(options))

    def get_options(self, group: int = 0) -> dict[str, Any]:
        """Returns the effective options of `group`, which `set_options` accepts for that group."""
        options = [self._query_option(group, 0)]
        options += [self._query_option(group, index) for index in range(1, options[0].count)]
        return {ffi.string(option.name).decode(): _get_option_value(option) for option in options}

    def _query_option(self, group: int, index: int) -> Any:
        option = create_struct("nys_option")
        call(lib.nys_get_option, self.pointer, group, ffi.NULL, index, option)
        return option

    def add_param(
        self,
        name: str,
        shape: Sequence[int],
        dtype: str,
        *,
        strides: Sequence[int] | None = None,
        grad_strides: Sequence[int] | None = None,
        grad_dtype: str | None = None,
        **other_fields: int | tuple[int, ...],
    ) -> int:
        """Returns the new parameter's id. The arguments are `nys_param` fields, with strides in elements."""
        arrays = {"shape": shape, "strides": strides, "grad_strides": grad_strides}
        arrays |= {key: value for key, value in other_fields.items() if isinstance(value, tuple)}
        pointers = {key: ffi.new("int64_t[]", list(values)) for key, values in arrays.items() if values is not None}
        pointers["name"] = ffi.new("char[]", encode_c_string(name, "the parameter name"))
        param = create_struct("nys_param", ndim=len(shape), **other_fields | pointers)
        param.dtype = get_dtype_code(dtype, f"parameter {name!r}")
        param.grad_dtype = get_dtype_code(grad_dtype or dtype, f"the gradient of parameter {name!r}")
        call(lib.nys_add_param, self.pointer, param, ffi.NULL)
        self.names.append(name or f"param{len(self.names)}")
        return len(self.names) - 1

    def list_state_arrays(self) -> list[list[StateArray]]:
        """Returns each parameter's state arrays, in the order in which a step under `state=host` takes them."""
        return [
            [self._query_state_array(index, array) for array in range(report.state_count)]
            for index, report in enumerate(self.get_report().params.values())
        ]

    def _query_state_array(self, index: int, array: int) -> StateArray:
        info = create_struct("nys_state_info")
        call(lib.nys_state_array, self.pointer, index, array, info)
        return StateArray(
            ffi.string(info.name).decode(),
            DTYPE_NAMES[info.dtype],
            tuple(info.shape[0 : info.ndim]),
            tuple(info.strides[0 : info.ndim]),
            None if info.split_axis < 0 else info.split_axis,
            None if info.column_split_axis < 0 else info.column_split_axis,
            bool(info.has_state_range),
        )

    def convert_adam_moments(
        self, param_id: int, mean: NDArray[Any], variance: NDArray[Any], step_count: Any, betas: Sequence[Any]
    ) -> dict[str, NDArray[Any]]:
        """Returns the state arrays that continue from Adam's moments. The handle has `state=host`."""
        if not 0 <= step_count < 2**63 or step_count != int(step_count):
            raise ValueError(f"Adam's step count is {step_count}; expected an integer that is at least 0")
        dtype = "float64" if mean.dtype == np.float64 else "float32"
        sources = [np.require(moment, dtype, ["C", "A"]) for moment in (mean, variance)]
        arrays = {array.name: array.allocate_zeros() for array in self._list_param_arrays(param_id)}
        addresses = ffi.new("uintptr_t[]", [array.ctypes.data for array in arrays.values()])
        moments = create_struct(
            "nys_adam_moments",
            mean=ffi.cast("void *", sources[0].ctypes.data),
            variance=ffi.cast("void *", sources[1].ctypes.data),
            element_count=min(source.size for source in sources),
            step_count=int(step_count),
            beta1=float(betas[0]),
            beta2=float(betas[1]),
            state=ffi.cast("void **", addresses),
            state_count=len(arrays),
            dtype=DTYPE_CODES[dtype],
        )
        call(lib.nys_import_adam, self.pointer, param_id, moments)
        return arrays

    def _list_param_arrays(self, param_id: int) -> list[StateArray]:
        count = self.get_report().params[self.names[param_id]].state_count
        return [self._query_state_array(param_id, array) for array in range(count)]

    def poll_skip_count(self) -> int:
        """Returns the skip count among the steps that the device has completed, without blocking."""
        return int(read_output("uint64_t", lib.nys_poll_skip_count, self.pointer))

    def query_workspace_bytes(self) -> int:
        """Returns the workspace size of a GPU step, without blocking."""
        return int(read_output("uint64_t", lib.nys_workspace_size, self.pointer))

    def get_skip_reason(self) -> str | None:
        """Waits for the last step, and returns the reason that it was skipped, or None."""
        c_error = ffi.new("nys_error *")
        status = lib.nys_outcome(self.pointer, c_error)
        if status == lib.NYS_OK:
            return None
        message: str = ffi.string(c_error.message).decode()
        if status != lib.NYS_SKIPPED:
            raise create_error(status, message)
        return message

    def get_report(self) -> Report:
        summary = create_struct("nys_summary")
        params = ffi.new("nys_param_report[]", len(self.names) + 1)
        params[0].size = ffi.sizeof("nys_param_report")
        call(lib.nys_report, self.pointer, summary, params, len(self.names))
        reports = (ParamReport(**_read_fields(ParamReport, param)) for param in params)
        return Report(**_read_fields(Report, summary), params=dict(zip(self.names, reports, strict=False)))

    def describe(self) -> str:
        return read_buffer(lib.nys_describe, self.pointer)[:-1].decode()

    def save(self, path: str | os.PathLike[str]) -> None:
        call(lib.nys_save, self.pointer, encode_c_string(path, "the path"))

    def load(self, path: str | os.PathLike[str]) -> None:
        call(lib.nys_load, self.pointer, encode_c_string(path, "the path"))

    def dumps(self) -> bytes:
        return read_buffer(lib.nys_save_buffer, self.pointer)

    def loads(self, checkpoint: bytes) -> None:
        call(lib.nys_load_buffer, self.pointer, ffi.from_buffer(checkpoint), len(checkpoint))


def resolve_variants(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the effective `VARIANTS` of `options`, which are the defaults if its rule does not implement them."""
    variants = {name: options[name] for name in VARIANTS if name in options}
    resolved = Handle({"rule": options.get("rule"), **variants}).get_options()
    return {name: resolved[name] for name in variants}
