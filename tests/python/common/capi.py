"""A thin wrapper of the C API over PyTorch tensors, without a binding's validation, for tests and benchmarks."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from nystep._errors import Error, call, read_buffer, read_output
from nystep._library import DTYPE_CODES, create_struct, ffi, lib

__all__ = ["Error", "call", "ffi", "lib", "create_struct"]

ROOT = Path(__file__).resolve().parents[3]
TORCH_DTYPE_CODES = {getattr(torch, name): code for name, code in DTYPE_CODES.items()}
DTYPES = {code: dtype for dtype, code in TORCH_DTYPE_CODES.items()}

Tensors = Sequence[torch.Tensor | None]


def make_pointer_array(tensors: Tensors) -> Any:
    # An empty tensor has a null address, but a null pointer would mean that there is no gradient.
    addresses = [0 if tensor is None else tensor.data_ptr() or 64 for tensor in tensors]
    return ffi.new("void *[]", [ffi.cast("void *", address) for address in addresses])


def view_as_tensor(address: Any, count: int, code: int) -> torch.Tensor:
    """Returns a flat tensor that aliases the `count` elements at `address`."""
    dtype = DTYPES[code]
    if count == 0:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer(ffi.buffer(address, count * dtype.itemsize), dtype=dtype)


def format_options(options: dict[str, object]) -> bytes:
    return " ".join(f"{name}={value}" for name, value in options.items()).encode()


class Optimizer:
    """A handle, with the weights that were registered in it.

    `refresh_first` is 2 unless it is given, so that short tests and timings reach ordinary steps.
    """

    def __init__(self, weights: Sequence[torch.Tensor] = (), **options: object) -> None:
        handle = ffi.new("nys_optimizer **")
        call(lib.nys_create, format_options({"refresh_first": 2} | options), handle)
        self.handle = ffi.gc(handle[0], lib.nys_destroy)
        self.weights: list[torch.Tensor] = []
        for tensor in weights:
            self.add(tensor)

    def add_group(self, **options: object) -> int:
        group = ffi.new("uint32_t *")
        call(lib.nys_add_group, self.handle, format_options(options), group)
        return int(group[0])

    def set(self, group: int = 0, **options: object) -> None:
        call(lib.nys_set, self.handle, group, format_options(options))

    def add(self, weights: torch.Tensor, name: str = "", like: torch.Tensor | None = None, **fields: object) -> int:
        """Registers weights whose gradients will have the type and strides of `like`. Tuples become arrays."""
        like = weights if like is None else like
        arrays = {"shape": weights.shape, "strides": weights.stride(), "grad_strides": like.stride()}
        arrays |= {key: value for key, value in fields.items() if isinstance(value, tuple)}
        buffers = {key: ffi.new("int64_t[]", list(values)) for key, values in arrays.items()}
        buffers["name"] = ffi.new("char[]", name.encode())
        types = {"dtype": TORCH_DTYPE_CODES[weights.dtype], "grad_dtype": TORCH_DTYPE_CODES[like.dtype]}
        param = create_struct("nys_param", **{"ndim": weights.dim(), **types, **fields, **buffers})
        new_id = ffi.new("uint32_t *")
        call(lib.nys_add_param, self.handle, param, new_id)
        self.weights.append(weights)
        return int(new_id[0])

    def bind(self, grads: Tensors, lr: float, ids: Sequence[int] | None = None, **fields: Any) -> Callable[[], None]:
        """Converts the arguments once and returns the step function. Lists in `fields` become pointer arrays."""
        selected = self.weights if ids is None else (self.weights[index] for index in ids)
        weights = make_pointer_array(list(fields.pop("weights", selected)))
        if "state" in fields:
            fields.setdefault("state_count", len(fields["state"]))
        buffers = {
            key: make_pointer_array(value) if isinstance(value, list) else value for key, value in fields.items()
        }
        arguments = (weights, make_pointer_array(grads), len(grads), create_struct("nys_step_args", lr=lr, **buffers))

        def step(_keep_alive: object = (buffers, grads, fields)) -> None:
            if ids is None:
                call(lib.nys_step, self.handle, *arguments)
            else:
                call(lib.nys_step_some, self.handle, list(ids), *arguments)

        return step

    def step(self, grads: Tensors, lr: float, ids: Sequence[int] | None = None, **fields: Any) -> None:
        self.bind(grads, lr, ids, **fields)()

    def compute_grad_norm(self, grads: Tensors, ids: Sequence[int] | None = None, **fields: Any) -> float:
        arguments = (make_pointer_array(grads), len(grads), create_struct("nys_step_args", **fields))
        return float(read_output("double", lib.nys_compute_grad_norm, self.handle, ids or ffi.NULL, *arguments))

    def write_copies(self, copies: Tensors, weights: Tensors | None = None, stream: Any = ffi.NULL) -> None:
        pointers = map(make_pointer_array, (weights or self.weights, copies))
        call(lib.nys_write_copies, self.handle, *pointers, len(copies), stream)

    def get_outcome(self) -> tuple[int, str]:
        err = ffi.new("nys_error *")
        return lib.nys_outcome(self.handle, err), ffi.string(err.message).decode()

    def get_summary(self) -> Any:
        summary = create_struct("nys_summary")
        call(lib.nys_report, self.handle, summary, ffi.NULL, 0)
        return summary

    def get_reports(self) -> list[Any]:
        reports = ffi.new("nys_param_report[]", len(self.weights))
        reports[0].size = ffi.sizeof("nys_param_report")
        call(lib.nys_report, self.handle, ffi.NULL, reports, len(reports))
        # The reports are copied, because an element of a cffi array does not keep the array alive.
        return [ffi.new("nys_param_report *", report) for report in reports]

    def read(self, address: Any, count: int, code: int) -> torch.Tensor:
        """Returns a copy of library-owned memory."""
        return view_as_tensor(address, count, code).clone()

    def get_state(self, index: int = 0) -> dict[str, torch.Tensor]:
        """Returns a copy of a parameter's state, with zeros for arrays that the handle does not own."""
        arrays = {}
        for array in range(self.get_reports()[index].state_count):
            info = create_struct("nys_state_info")
            call(lib.nys_state_array, self.handle, index, array, info)
            count = info.bytes // DTYPES[info.dtype].itemsize
            flat = self.read(info.data, count, info.dtype) if info.data else torch.zeros(count).to(DTYPES[info.dtype])
            shape, strides = list(info.shape[0 : info.ndim]), list(info.strides[0 : info.ndim])
            arrays[ffi.string(info.name).decode()] = flat.as_strided(shape, strides)
        return arrays

    def describe(self) -> str:
        return read_buffer(lib.nys_describe, self.handle)[:-1].decode()

    def options(self, group: int = 0) -> dict[str, str]:
        return dict(pair.split("=") for pair in read_buffer(lib.nys_options, self.handle, group)[:-1].decode().split())

    def dumps(self) -> bytes:
        return read_buffer(lib.nys_save_buffer, self.handle)

    def loads(self, checkpoint: bytes) -> None:
        call(lib.nys_load_buffer, self.handle, ffi.from_buffer(checkpoint), len(checkpoint))

    def save(self, path: Path) -> None:
        call(lib.nys_save, self.handle, bytes(path))

    def load(self, path: Path) -> None:
        call(lib.nys_load, self.handle, bytes(path))
