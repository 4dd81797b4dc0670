"""Descriptions of arrays, sparse matrices and operators as the eigensolvers' `nys_matrix`."""

from collections.abc import Callable
from types import TracebackType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nystep._errors import create_error
from nystep._frameworks import CompressedRows, convert_to_host
from nystep._library import DTYPE_CODES, create_struct, ffi, lib

Array = NDArray[np.floating[Any]]


def _convert_to_real(array: Any, label: str) -> Array:
    """Returns `array` itself if the library can read it, and otherwise an aligned floating-point copy."""
    array = np.asarray(array)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{label} has dtype {array.dtype}, which is not supported: it must be real")
    dtype = np.float32 if array.dtype.kind == "f" and array.itemsize <= 4 else np.float64
    return np.require(array, dtype, ["ALIGNED"])


def get_address(array: NDArray[Any]) -> Any:
    return ffi.cast("void *", array.ctypes.data)


class StoredMatrix:
    """A `nys_matrix`, and the arrays that it points to."""

    def __init__(self, matrix: Any, label: str) -> None:
        matrix = convert_to_host(matrix)
        is_sparse = hasattr(matrix, "tocsr") or isinstance(matrix, CompressedRows)
        matrix = matrix if is_sparse else _convert_to_real(matrix, label)
        if matrix.ndim != 2:
            raise create_error(lib.NYS_INVALID_ARGUMENT, f"{label} must have 2 axes, not the shape {matrix.shape}")
        self.rows, self.columns = matrix.shape
        self.pointer = create_struct("nys_matrix", rows=self.rows, columns=self.columns)
        if is_sparse:
            self._describe_sparse(matrix if matrix.format in ("csr", "csc") else matrix.tocsr(), label)
        else:
            # In C, two strides of 0 mean row-major.
            self.values = matrix if any(matrix.strides) else matrix.copy()
            strides = (stride // matrix.itemsize for stride in self.values.strides)
            self.pointer.row_stride, self.pointer.column_stride = strides
        self.dtype = self.values.dtype
        self.pointer.values = get_address(self.values)
        self.pointer.dtype = DTYPE_CODES[self.dtype.name]

    def _describe_sparse(self, matrix: Any, label: str) -> None:
        self.values = np.ascontiguousarray(_convert_to_real(matrix.data, label))
        has_32_bit_indices = matrix.indptr.dtype == matrix.indices.dtype == np.int32
        index_dtype = np.int32 if has_32_bit_indices else np.int64
        self.offsets = np.ascontiguousarray(matrix.indptr, index_dtype)
        self.indices = np.ascontiguousarray(matrix.indices, index_dtype)
        expected = matrix.shape[matrix.format == "csc"] + 1
        if self.offsets.size != expected:
            raise create_error(lib.NYS_INVALID_ARGUMENT, f"{label} has {self.offsets.size} offsets, not {expected}")
        pointer = self.pointer
        pointer.format = lib.NYS_CSR if matrix.format == "csr" else lib.NYS_CSC
        pointer.offsets = get_address(self.offsets)
        pointer.indices = get_address(self.indices)
        pointer.entries = min(self.values.size, self.indices.size)
        pointer.index_dtype = lib.NYS_I32 if has_32_bit_indices else lib.NYS_I64


def create_callback(c_type: str, function: Callable[..., int], exceptions: list[BaseException]) -> Any:
    """Any exception in `function`, including KeyboardInterrupt, stops the solver and is appended to `exceptions`."""

    def store_exception(_: type, error: BaseException, traceback: TracebackType | None) -> None:
        exceptions.append(error.with_traceback(traceback))

    return ffi.callback(c_type, function, error=1, onerror=store_exception)


class CallbackMatrix:
    """A `nys_matrix` that multiplies through an object's `matmat`, and by its transpose through `rmatmat`."""

    def __init__(self, source: Any, exceptions: list[BaseException]) -> None:
        self.rows, self.columns = source.shape
        self.dtype = dtype = _convert_to_real(np.empty(0, getattr(source, "dtype", None)), "the operator").dtype

        def wrap_method(name: str, input_rows: int, output_rows: int) -> Any:
            def view_block(pointer: Any, shape: tuple[int, int]) -> Array:
                return np.frombuffer(ffi.buffer(pointer, shape[0] * shape[1] * dtype.itemsize), dtype).reshape(shape)

            def multiply(_: Any, x: Any, y: Any, count: int) -> int:
                # Copy `x`, because the operator may retain its argument or write to it.
                product = np.asarray(convert_to_host(getattr(source, name)(view_block(x, (input_rows, count)).copy())))
                if product.shape != (expected := (output_rows, count)):
                    raise ValueError(f"the operator's {name} returned the shape {product.shape}, not {expected}")
                np.copyto(view_block(y, expected), product)
                return 0

            return create_callback("nys_multiply", multiply, exceptions) if hasattr(source, name) else ffi.NULL

        self._callbacks = {
            "multiply": wrap_method("matmat", self.columns, self.rows),
            "multiply_transposed": wrap_method("rmatmat", self.rows, self.columns),
        }
        fields = {"dtype": DTYPE_CODES[dtype.name], "rows": self.rows, "columns": self.columns}
        self.pointer = create_struct("nys_matrix", format=lib.NYS_OPERATOR, any_columns=1, **fields, **self._callbacks)
