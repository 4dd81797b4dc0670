"""Leading eigenpairs of symmetric matrices, in memory or streamed, truncated SVDs and Nyström sketches."""

import operator
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from nystep._errors import Error, call, read_buffer, read_output
from nystep._frameworks import FunctionOperator, convert_like, convert_to_host
from nystep._library import DTYPE_CODES, create_struct, ffi, lib
from nystep._matrices import Array, CallbackMatrix, StoredMatrix, create_callback, get_address
from nystep._options import encode_c_string, format_options

Result = TypeVar("Result")


class _Statistics:
    residuals: Array
    """‖Ax − λx‖ for each eigenpair, or the larger of ‖Av − σu‖ and ‖Aᵀu − σv‖ for each singular triplet."""
    passes: int
    """The number of passes over the matrix."""
    products: int
    """The number of matrix-vector products."""
    converged: int
    """The number of pairs that meet the tolerance."""

    def _set_statistics(self, residuals: Array, fields: Any) -> None:
        self.residuals = residuals
        self.passes, self.products, self.converged = fields.passes, fields.products, fields.converged


class SingularTriplets(tuple[Any, Any, Any], _Statistics):
    """`U, values, Vt`, largest first, so that `U * values @ Vt` approximates the matrix. Statistics are attributes."""

    @property
    def values(self) -> Any:
        return self[1]


class Eigenpairs(tuple[Any, Any], _Statistics):
    """`values, vectors`, in the order that `which` selects, with the vectors as columns. Statistics are attributes."""

    @property
    def values(self) -> Any:
        return self[0]

    @property
    def vectors(self) -> Any:
        return self[1]


@dataclass(frozen=True)
class Progress:
    """The current estimates of the fields of `Eigenpairs`."""

    values: Array
    residuals: Array
    passes: int
    products: int
    converged: int


ProgressCallback = Callable[[Progress], bool | None]


class UnfinishedError(Error):
    """`eigs` or `svds` stopped early, or a stream of tiles has not converged."""

    result: Any
    """The `Eigenpairs` or `SingularTriplets` at the time that the solver stopped."""


class NotConvergedError(UnfinishedError):
    """`max_passes` or rounding error prevented convergence, or a stream's tiles are too few or uneven."""


class CancelledError(UnfinishedError):
    """The progress callback returned True."""


class _Output:
    """A `nys_eigenpairs`, and the arrays that it points to."""

    def __init__(self, rows: int, k: int, dtype: Any) -> None:
        # The library rejects a k that is out of range, before it writes anything.
        k = k if 0 < operator.index(k) <= rows else 1
        self.values = np.empty(k)
        self.residuals = np.empty(k)
        self.vectors = np.empty((rows, k), dtype)
        arrays = {name: get_address(getattr(self, name)) for name in ("values", "residuals", "vectors")}
        self.pointer = create_struct("nys_eigenpairs", dtype=DTYPE_CODES[self.vectors.dtype.name], **arrays)

    def create_eigenpairs(self, example: Any = None) -> Eigenpairs:
        """The values and vectors are in the framework of `example`."""
        pairs = Eigenpairs(convert_like(array, example) for array in (self.values, self.vectors))
        pairs._set_statistics(self.residuals, self.pointer)
        return pairs


def _make_unfinished_error(error: Error, result: Any) -> UnfinishedError:
    unfinished = (CancelledError if error.status == lib.NYS_CANCELLED else NotConvergedError)(str(error))
    unfinished.status = error.status
    unfinished.result = result
    return unfinished


def _convert_columns(columns: Any, label: str) -> StoredMatrix | None:
    """Converts `columns` to a `StoredMatrix`. A vector is treated as one column."""
    if columns is None:
        return None
    columns = convert_to_host(columns)
    return StoredMatrix(np.reshape(columns, (-1, 1)) if np.ndim(columns) == 1 else columns, label)


def _get_pointer(matrix: StoredMatrix | None) -> Any:
    return matrix.pointer if matrix else ffi.NULL


def _describe_operand(matrix: Any, exceptions: list[BaseException]) -> CallbackMatrix | StoredMatrix:
    return CallbackMatrix(matrix, exceptions) if hasattr(matrix, "matmat") else StoredMatrix(matrix, "the matrix")


def _run_solver(
    solve: Callable[[Any], None],
    create_result: Callable[[], Result],
    progress: ProgressCallback | None,
    exceptions: list[BaseException],
) -> Result:
    """Calls `solve` with a `nys_eigs_args`. `exceptions` receives what any callback raises."""

    # This callback is passed even without `progress`, because Python handles Ctrl-C only while Python code runs.
    def report_progress(_: Any, status: Any) -> int:
        if progress is None:
            return 0
        values = np.array(ffi.unpack(status.values, status.k))
        residuals = np.array(ffi.unpack(status.residuals, status.k))
        return bool(progress(Progress(values, residuals, status.passes, status.products, status.converged)))

    progress_callback = create_callback("nys_progress", report_progress, exceptions)
    arguments = create_struct("nys_eigs_args", progress=progress_callback)
    arguments.progress_interval = 0.1 if progress is None else 0.0
    try:
        solve(arguments)
    except Error as error:
        if exceptions:
            raise exceptions.pop() from None
        if error.status not in (lib.NYS_NOT_CONVERGED, lib.NYS_CANCELLED):
            raise
        raise _make_unfinished_error(error, create_result()) from None
    return create_result()


def eigs(
    matrix: Any,
    k: int = 6,
    *,
    like: Any = None,
    start: Any = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Eigenpairs:
    """k eigenpairs of a symmetric matrix, repeated according to their multiplicity.

    `matrix` is a dense or sparse array of NumPy, SciPy, PyTorch or JAX, or an operator with `shape`, `dtype` and
    `matmat`, or a linear function of one vector. A function needs `like`: an array, or a list, dict or pytree of
    arrays, with the shapes, types and devices of its argument. The values are float64, and the vectors have the
    matrix's precision; both are in the framework of `matrix` or `like`.

    `start` holds 1 to k initial vectors, as columns. `progress` cancels by returning True. The options are `which`
    ("largest", "smallest", "magnitude", or SciPy's "LA", "SA", "LM", "SM" and "BE"), `sigma`, `tol`, `max_passes`,
    `block_size`, `factor_memory`, `method` ("auto" or "dsrg"), `threads` and `seed`, and for dsrg `tiles` and
    `step`.
    """
    example = matrix
    if (callable(matrix) and not hasattr(matrix, "matmat")) != (like is not None):
        raise TypeError("like must be given if and only if the matrix is a function: it is an example of its argument")
    if like is not None:
        matrix = FunctionOperator(matrix, like)
        example = matrix.example
        if options.get("tol") is None and matrix.epsilon > np.finfo(np.float32).eps:
            options["tol"] = min(4 * matrix.epsilon, 1.0)
    exceptions: list[BaseException] = []
    operand = _describe_operand(matrix, exceptions)
    output = _Output(operand.rows, k, operand.dtype)
    initial_vectors = _convert_columns(start, "start")

    def solve(arguments: Any) -> None:
        arguments.start = _get_pointer(initial_vectors)
        call(lib.nys_eigs, operand.pointer, k, format_options(options), arguments, output.pointer)

    return _run_solver(solve, lambda: output.create_eigenpairs(example), progress, exceptions)


def svds(matrix: Any, k: int = 6, *, progress: ProgressCallback | None = None, **options: Any) -> SingularTriplets:
    """The k largest singular values of a matrix of any shape, largest first, and their vectors, as `U, values, Vt`.

    `matrix` is a dense or sparse array of NumPy, SciPy, PyTorch or JAX, or an operator with `shape`, `dtype`, `matmat`
    and `rmatmat`. The results and `progress` are as for `eigs`. The options are `tol`, `max_passes`, `block_size`,
    `threads` and `seed`.
    """
    exceptions: list[BaseException] = []
    operand = _describe_operand(matrix, exceptions)
    # The library rejects a k that is out of range, before it writes anything.
    count = k if 0 < operator.index(k) <= min(operand.rows, operand.columns) else 1
    arrays = {
        "values": np.empty(count),
        "residuals": np.empty(count),
        "left_vectors": np.empty((count, operand.rows), operand.dtype),
        "right_vectors": np.empty((count, operand.columns), operand.dtype),
    }
    addresses = {name: get_address(array) for name, array in arrays.items()}
    fields = create_struct("nys_singular_triplets", column_major=1, **addresses)

    def solve(arguments: Any) -> None:
        call(lib.nys_svds, operand.pointer, k, format_options(options), arguments, fields)

    def create_triplets() -> SingularTriplets:
        factors = arrays["left_vectors"].T, arrays["values"], arrays["right_vectors"]
        triplets = SingularTriplets(convert_like(factor, matrix) for factor in factors)
        triplets._set_statistics(arrays["residuals"], fields)
        return triplets

    return _run_solver(solve, create_triplets, progress, exceptions)


def nystrom(matrix: Any, rank: int = 32, *, test: Any = None, **options: Any) -> tuple[Array, Array]:
    """`U, values` such that U diag(values) Uᵀ approximates GGᵀ, for a dense or sparse G, in two passes over it.

    `test` replaces the Gaussian test matrix, and has U's shape. The options are `threads` and `seed`.
    """
    source = StoredMatrix(matrix, "the matrix")
    test_matrix = _convert_columns(test, "test")
    output = _Output(source.rows, rank, source.dtype)
    call(lib.nys_nystrom, source.pointer, rank, format_options(options), _get_pointer(test_matrix), output.pointer)
    return output.vectors, output.values


class Stream:
    """The k leading eigenpairs of an n × n matrix that arrives as samples or as tiles, in O(nk) memory.

    The options are `threads` and `seed`, for samples `center`, and for tiles `which`.
    """

    def __init__(self, n: int, k: int, **options: Any) -> None:
        pointer = read_output("nys_stream *", lib.nys_stream_create, n, k, format_options(options))
        self._pointer = ffi.gc(pointer, lib.nys_stream_destroy)
        self.n = n
        self.k = k

    def push_samples(self, samples: Any) -> None:
        """Adds one sample, or the rows of a dense or sparse matrix."""
        samples = convert_to_host(samples)
        batch = StoredMatrix(np.reshape(samples, (1, -1)) if np.ndim(samples) == 1 else samples, "the batch")
        call(lib.nys_stream_push_samples, self._pointer, batch.pointer)

    def push_tile(self, tile: Any, row: int, column: int, *, share: float | None = None) -> None:
        """Takes a step on the tile whose first entry is at `row` and `column`.

        `share` is the fraction of one pass over the matrix that the tile represents. By default it is its area over n².
        """
        matrix = StoredMatrix(tile, "the tile")
        call(lib.nys_stream_push_tile, self._pointer, matrix.pointer, row, column, share or 0.0)

    def read(self) -> tuple[Array, Array]:
        """Returns the current `values, vectors`.

        If tiles have covered the matrix unevenly, or too few times, it raises `NotConvergedError`, whose `result`
        holds them.
        """
        output = _Output(self.n, self.k, np.float64)
        try:
            call(lib.nys_stream_read, self._pointer, output.pointer)
        except Error as error:
            if error.status != lib.NYS_NOT_CONVERGED:
                raise
            output.residuals.fill(np.nan)
            raise _make_unfinished_error(error, output.create_eigenpairs()) from None
        return output.values, output.vectors

    @property
    def count(self) -> int:
        """The number of samples or tiles that have been pushed."""
        return int(read_output("uint64_t", lib.nys_stream_count, self._pointer))

    def save(self, path: str | os.PathLike[str]) -> None:
        call(lib.nys_stream_save, self._pointer, encode_c_string(path, "the path"))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Restores a stream of the same n and k, with its options except for `threads`."""
        call(lib.nys_stream_load, self._pointer, encode_c_string(path, "the path"))

    def __reduce__(self) -> tuple[type[Self], tuple[int, int], bytes]:
        return type(self), (self.n, self.k), read_buffer(lib.nys_stream_save_buffer, self._pointer)

    def __setstate__(self, checkpoint: bytes) -> None:
        call(lib.nys_stream_load_buffer, self._pointer, ffi.from_buffer(checkpoint), len(checkpoint))
