"""Calls of the C API, with its status codes converted to exceptions."""

from collections.abc import Callable
from typing import Any

from nystep._library import ffi, lib


class Error(Exception):
    """A failure that the library reported. Each subclass is also the built-in exception for its cause."""

    status: int = lib.NYS_INVALID_ARGUMENT
    """The C API's status."""


class ArgumentError(Error, ValueError):
    """An argument, an option or a checkpoint was rejected."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class NonFiniteError(Error, FloatingPointError):
    """A matrix or state array was not finite; or a gradient, under `nonfinite="error"` or in 100 of 200 steps."""


class OutOfMemoryError(Error, MemoryError, RuntimeError):
    """State, scratch or threads could not be allocated.

    Batch-size searches, such as Accelerate's, recognize a GPU's out-of-memory error only in a `RuntimeError`.
    """


_ERROR_CLASSES: dict[int, type[Error]] = {
    **dict.fromkeys((lib.NYS_INVALID_ARGUMENT, lib.NYS_INVALID_OPTION, lib.NYS_OVERLAP), ArgumentError),
    **dict.fromkeys((lib.NYS_UNSUPPORTED, lib.NYS_BAD_CHECKPOINT, lib.NYS_MISMATCH), ArgumentError),
    lib.NYS_NOT_SYMMETRIC: ArgumentError,
    lib.NYS_IO: FileError,
    lib.NYS_NONFINITE: NonFiniteError,
    lib.NYS_OUT_OF_MEMORY: OutOfMemoryError,
}


def create_error(status: int, message: str) -> Error:
    error = _ERROR_CLASSES.get(status, Error)(message)
    error.status = status
    return error


def call(function: Callable[..., int], *arguments: object) -> None:
    """Calls `function` with `arguments` and a trailing `nys_error`, and raises that error on failure."""
    c_error = ffi.new("nys_error *")
    if function(*arguments, c_error) != lib.NYS_OK:
        raise create_error(c_error.status, ffi.string(c_error.message).decode())


def read_output(output_type: str, function: Callable[..., int], *arguments: object) -> Any:
    """Returns the output parameter of `function`, which follows `arguments` and has the C type `output_type`."""
    output = ffi.new(f"{output_type} *")
    call(function, *arguments, output)
    return output[0]


def read_buffer(function: Callable[..., int], *arguments: object) -> bytes:
    """Returns the bytes that `function` writes. A buffer, its capacity and the required size follow `arguments`."""
    size = read_output("uint64_t", function, *arguments, ffi.NULL, 0)
    buffer = ffi.new("char[]", size)
    call(function, *arguments, buffer, size, ffi.NULL)
    return bytes(ffi.buffer(buffer))
