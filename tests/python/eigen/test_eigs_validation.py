"""Invalid input to the eigensolvers, and the parts of their C API that the Python binding does not use."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import nystep
from matrices import make_random_graph
from nystep._library import create_struct, ffi, lib

ORDER = 300


def assert_call_rejected(status, message, function, *arguments, **options):
    with pytest.raises(nystep.Error, match=message) as caught:
        function(*arguments, **options)
    assert caught.value.status == status


def get_address(array):
    return ffi.cast("void *", array.ctypes.data)


def call_c_eigs(fields, k=3, output=(), args=ffi.NULL, options=ffi.NULL):
    """Returns the status, the message, and the values and vectors, which are initialized to -7."""
    values, vectors, err = np.full(3, -7.0), np.full(3 * ORDER, -7.0), ffi.new("nys_error *")
    pairs = create_struct(
        "nys_eigenpairs", **{"values": get_address(values), "vectors": get_address(vectors), **dict(output)}
    )
    status = lib.nys_eigs(
        create_struct("nys_matrix", **{"rows": ORDER, "columns": ORDER, **fields}), k, options, args, pairs, err
    )
    return status, ffi.string(err.message).decode(), values, vectors


def make_sparse_fields(matrix, arrays):
    offsets, indices = (get_address(array) for array in arrays)
    code = lib.NYS_I32 if arrays[0].itemsize == 4 else lib.NYS_I64
    fields = {"format": lib.NYS_CSR, "values": get_address(matrix.data), "entries": matrix.nnz}
    return {**fields, "offsets": offsets, "indices": indices, "index_dtype": code}


@pytest.mark.parametrize("method", ["auto", "dsrg"])
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array, sp.csc_array])
@pytest.mark.parametrize("n", [20, ORDER])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_an_error_names_the_invalid_entry(dtype, n, convert, method):
    for value, status, message in [
        (np.nan, lib.NYS_NONFINITE, "row 17 and column 4.* is NaN"),
        (-np.inf, lib.NYS_NONFINITE, "row 17 and column 4.* is -inf"),
        (1.5, lib.NYS_NOT_SYMMETRIC, r"not symmetric.*\(17, 4\) is 1.5"),
    ]:
        matrix = make_random_graph(n).toarray().astype(dtype)
        matrix[17, 4] = value
        assert_call_rejected(status, message, nystep.eigs, convert(matrix), 3, method=method)


def test_one_triangle_of_a_symmetric_matrix_is_rejected_and_rounding_is_not():
    assert_call_rejected(lib.NYS_NOT_SYMMETRIC, "not symmetric", nystep.eigs, sp.triu(make_random_graph(ORDER)))
    assert_call_rejected(
        lib.NYS_NOT_SYMMETRIC, "not symmetric", nystep.eigs, aslinearoperator(sp.triu(make_random_graph(ORDER)))
    )
    for dtype in (np.float32, np.float64):
        basis = np.linalg.qr(np.random.default_rng(0).standard_normal((ORDER, ORDER)))[0].astype(dtype)
        matrix = basis * np.arange(ORDER, dtype=dtype) @ basis.T
        assert (matrix != matrix.T).any() and nystep.eigs(matrix, 1).values == pytest.approx(ORDER - 1, rel=1e-5)


def test_an_eigenvalue_that_overflows_is_reported():
    assert_call_rejected(lib.NYS_NONFINITE, "too large for f64", nystep.eigs, np.full((ORDER, ORDER), 1e308))


@pytest.mark.parametrize(
    ("arguments", "options", "status", "message"),
    [
        ((np.eye(5), 6), {}, lib.NYS_INVALID_ARGUMENT, "is 6, but the matrix has only 5 rows"),
        ((np.eye(5), 10**15), {}, lib.NYS_INVALID_ARGUMENT, "only 5 rows"),
        ((np.eye(5), 0), {}, lib.NYS_INVALID_ARGUMENT, "k.* is 0"),
        ((np.eye(5), -1), {}, lib.NYS_INVALID_ARGUMENT, "k is negative"),
        ((np.eye(0), 1), {}, lib.NYS_INVALID_ARGUMENT, "only 0 rows"),
        ((np.ones((7, 9)),), {}, lib.NYS_INVALID_ARGUMENT, r"shape \(7, 9\).*square"),
        ((np.ones(9),), {}, lib.NYS_INVALID_ARGUMENT, "2 axes"),
        ((np.eye(9),), {"which": "LR"}, lib.NYS_INVALID_OPTION, "largest, smallest, magnitude, LA"),
        ((np.eye(9),), {"which": "smallest", "sigma": 0}, lib.NYS_INVALID_OPTION, "ambiguous with sigma"),
        ((np.eye(9),), {"sigma": np.inf}, lib.NYS_INVALID_OPTION, "sigma must be a number"),
        ((np.eye(9),), {"block_size": 1, "start": np.ones(9)}, lib.NYS_INVALID_OPTION, "block_size is 1"),
        ((np.eye(9),), {"method": "dsrg", "sigma": 0, "which": "LA"}, lib.NYS_UNSUPPORTED, "sigma"),
        ((aslinearoperator(sp.eye_array(5000)),), {"sigma": 0}, lib.NYS_UNSUPPORTED, "at most 4096 rows, not 5000"),
        ((np.eye(9),), {"tol": np.nan}, lib.NYS_INVALID_OPTION, r"\[0, 1\]"),
        ((np.eye(9),), {"maxiter": 5}, lib.NYS_INVALID_OPTION, 'did you mean "max_passes"'),
        ((np.eye(9),), {"step": 5}, lib.NYS_INVALID_OPTION, "need method=dsrg"),
        ((np.eye(9),), {"start": np.eye(8, 2)}, lib.NYS_INVALID_ARGUMENT, "start.*9 rows and 1 to 6 columns"),
        ((np.eye(9),), {"start": np.full(9, np.nan)}, lib.NYS_NONFINITE, "start.*NaN"),
        ((np.eye(9),), {"method": "dsrg", "which": "magnitude"}, lib.NYS_UNSUPPORTED, "magnitude"),
        ((aslinearoperator(np.eye(9)),), {"method": "dsrg"}, lib.NYS_UNSUPPORTED, "operator"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, options, status, message):
    assert_call_rejected(status, message, nystep.eigs, *arguments, **options)


def test_complex_matrices_are_rejected():
    for convert in (np.asarray, sp.csr_array, aslinearoperator):
        with pytest.raises(TypeError, match="complex"):
            nystep.eigs(convert(np.eye(9, dtype=complex)))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("successful_call_count", [0, 5])
def test_an_operator_that_fails(successful_call_count, threads):
    matrix = make_random_graph(5000)

    def solve(failure):
        calls = iter(range(10**6))
        multiply = lambda block: matrix @ block if next(calls) < successful_call_count else failure(block)  # noqa: E731
        nystep.eigs(LinearOperator(matrix.shape, None, matmat=multiply, dtype=float), threads=threads)

    with pytest.raises(ZeroDivisionError):
        solve(lambda block: 1 / 0)
    with pytest.raises(ValueError, match="shape"):
        solve(lambda block: block[1:])
    assert_call_rejected(lib.NYS_NONFINITE, "product with the matrix holds a NaN", solve, lambda block: block * np.nan)


def test_a_failing_c_callback_returns_a_status():
    failing = ffi.callback("nys_multiply", lambda *_: 42)
    status, message, values, _ = call_c_eigs({"format": lib.NYS_OPERATOR, "multiply": failing})
    assert (status, values[0]) == (lib.NYS_CALLBACK, -7) and "returned 42" in message


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
@pytest.mark.parametrize(
    ("array", "position", "value", "message_fragment"),
    [
        (1, 50, ORDER, f"index at position 50 is {ORDER}, outside the {ORDER} columns"),
        (1, 50, -1, "index at position 50 is -1"),
        (0, 0, 1, "first offset is 1; expected 0"),
        (0, 9, -5, "offsets decrease"),
        (0, 9, 2**31 - 1, "offsets decrease"),
        (0, ORDER, 2**31 - 1, "but there are only"),
    ],
)
def test_invalid_indices_are_rejected(array, position, value, message_fragment, index_type):
    matrix = make_random_graph(ORDER)
    arrays = [matrix.indptr.astype(index_type), matrix.indices.astype(index_type)]
    arrays[array][position] = value
    status, message, values, vectors = call_c_eigs(make_sparse_fields(matrix, arrays))
    assert status == lib.NYS_INVALID_ARGUMENT and message_fragment in message
    assert (values == -7).all() and (vectors == -7).all()


@pytest.mark.parametrize(
    ("fields", "output", "message_fragment"),
    [
        ({"values": ffi.NULL}, {}, "values is a null pointer"),
        ({"values": ffi.cast("void *", 4)}, {}, "values is not aligned"),
        ({"format": 9}, {}, "format is 9"),
        ({"format": lib.NYS_CSR}, {}, "offsets is a null pointer"),
        ({"format": lib.NYS_CSR, "index_base": 2}, {}, "index_base"),
        ({"format": lib.NYS_OPERATOR}, {}, "multiply is a null pointer"),
        ({"format": lib.NYS_OPERATOR, "any_columns": 2}, {}, "any_columns is 2"),
        ({"dtype": lib.NYS_BF16}, {}, "f32 or f64"),
        ({"rows": 2**31, "columns": 2**31}, {}, "over the limit"),
        ({"row_stride": -(2**63)}, {}, "strides"),
        ({"size": 0}, {}, "NYS_MATRIX_INIT"),
        ({}, {"size": 0}, "NYS_EIGENPAIRS_INIT"),
        ({}, {"values": ffi.NULL}, "values is a null pointer"),
    ],
)
def test_invalid_structs_are_rejected(fields, output, message_fragment):
    matrix = np.eye(ORDER)
    status, message, *_ = call_c_eigs({"values": get_address(matrix), **fields}, output=output)
    assert status in (lib.NYS_INVALID_ARGUMENT, lib.NYS_UNSUPPORTED) and message_fragment in message


@pytest.mark.parametrize(
    ("any_columns", "option", "column_count"), [(0, "seed=1", 8), (0, "block_size=auto", 1), (1, "seed=1", 1)]
)
def test_the_default_block_size_of_a_c_operator(any_columns, option, column_count):
    matrix, counts = make_random_graph(ORDER), set()

    @ffi.callback("nys_multiply")
    def multiply(_, x, y, count):
        counts.add(count)
        x, y = (np.frombuffer(ffi.buffer(block, 8 * ORDER * count)).reshape(ORDER, count) for block in (x, y))
        y[:] = matrix @ x
        return 0

    fields = {"format": lib.NYS_OPERATOR, "multiply": multiply, "any_columns": any_columns}
    # The options have the maximum length.
    status, *_ = call_c_eigs(fields, options=option.ljust(4096).encode())
    assert status == lib.NYS_OK and counts == {column_count}


def test_the_layouts_of_a_column_major_caller():
    matrix = make_random_graph(ORDER)
    arrays = [matrix.indptr + 1, matrix.indices + 1]

    @ffi.callback("nys_multiply")
    def multiply(_, x, y, count):
        x, y = (np.frombuffer(ffi.buffer(block, 8 * ORDER * count)).reshape(count, ORDER) for block in (x, y))
        y[:] = x @ matrix
        return 0

    for fields in (
        {**make_sparse_fields(matrix, arrays), "format": lib.NYS_CSC, "index_base": 1},
        {"format": lib.NYS_OPERATOR_COLUMNS, "multiply": multiply},
    ):
        status, _, values, vectors = call_c_eigs(fields, output={"column_major": 1})
        assert status == lib.NYS_OK
        np.testing.assert_allclose(values, np.linalg.eigvalsh(matrix.toarray())[:-4:-1], rtol=1e-12)
        np.testing.assert_allclose(
            vectors.reshape(3, ORDER) @ matrix, vectors.reshape(3, ORDER) * values[:, None], atol=1e-7
        )
