"""The truncated SVD, against LAPACK."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import nystep

FORMS = [np.asarray, np.asfortranarray, sp.csr_array, sp.csc_array, aslinearoperator]


def make_matrix_with_singular_values(values, shape):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.standard_normal((size, len(values))))[0] for size in shape)
    return left * values @ right.T


def assert_triplets(result, matrix):
    is_f32, matrix = matrix.dtype == np.float32, matrix.astype(float)
    assert result[0].dtype == result[2].dtype == (np.float32 if is_f32 else float)
    left, values, right = result[0].astype(float), result.values, result[2].T.astype(float)
    expected = np.linalg.svd(matrix, compute_uv=False)[: len(values)]
    tol, floor = (1e-5, 1.2e-5 * expected[0]) if is_f32 else (1e-8, 2.3e-13 * expected[0])
    np.testing.assert_allclose(values, expected, rtol=tol, atol=floor / 10)
    for vectors in (left, right):
        np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(values)), atol=1e-6 if is_f32 else 1e-13)
    sides = matrix @ right - left * values, matrix.T @ left - right * values
    residuals = np.maximum(*(np.linalg.norm(side, axis=0) for side in sides))
    assert (residuals <= np.maximum(1.05 * tol * values, floor)).all() and result.converged == len(values)
    np.testing.assert_allclose(result.residuals, residuals, rtol=0.01, atol=floor / 4)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("convert", FORMS)
@pytest.mark.parametrize(("shape", "k"), [((400, 250), 1), ((250, 400), 10), ((7, 30), 7), ((30, 1), 1)])
def test_each_form_and_shape(shape, k, convert, dtype):
    rng = np.random.default_rng(0)
    matrix = (rng.standard_normal(shape) * (rng.random(shape) < 0.3)).astype(dtype)
    assert_triplets(nystep.svds(convert(matrix), k), matrix)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("convert", [np.asarray, aslinearoperator])
@pytest.mark.parametrize(
    "values",
    [
        np.logspace(0, -14, 15),
        np.r_[1e4, np.linspace(1, 0.1, 200)],
        np.r_[3, 2, 1],
        np.r_[np.ones(11), np.linspace(0.9, 0, 100)],
        np.zeros(1),
    ],
    ids=["graded", "outlier", "low rank", "repeated", "zero"],
)
def test_hard_spectra(values, convert, dtype):
    """The squares of the graded values span more than the type's precision."""
    matrix = make_matrix_with_singular_values(values, (330, 260)).astype(dtype)
    assert_triplets(nystep.svds(convert(matrix), 12), matrix)


@pytest.mark.parametrize(("dtype", "scale"), [(float, 1e-280), (float, 1e280), (np.float32, 1e-28), (np.float32, 1e30)])
def test_the_square_of_the_scale_may_be_out_of_range(dtype, scale):
    matrix = make_matrix_with_singular_values([3, 2, 1], (300, 200)) * scale
    np.testing.assert_allclose(nystep.svds(matrix.astype(dtype), 2).values / scale, [3, 2], rtol=1e-5)


def test_results_are_bit_identical_for_any_thread_count():
    matrix = sp.random_array((9000, 3000), density=0.006, rng=0, format="csr")
    for k in (1, 3):
        single_threaded, threaded = (nystep.svds(matrix, k, tol=1e-4, threads=threads) for threads in (1, 2))
        assert [array.tobytes() for array in single_threaded] == [array.tobytes() for array in threaded]


def test_an_unfinished_solve_has_its_estimates():
    matrix, reports = make_matrix_with_singular_values(np.linspace(5, 4, 200), (300, 200)), []
    result = nystep.svds(matrix, 2, progress=reports.append)
    np.testing.assert_allclose(reports[-1].values, result.values, rtol=1e-9)
    for error, options in ((nystep.NotConvergedError, {"max_passes": 4}), (nystep.CancelledError, {"progress": bool})):
        with pytest.raises(error) as caught:
            nystep.svds(matrix, 2, **options)
        assert 4 < caught.value.result.values[0] < 5 and caught.value.result.residuals.min() > 1e-6


def test_invalid_input_is_rejected():
    matrix = np.random.default_rng(0).standard_normal((300, 200))
    with pytest.raises(nystep.ArgumentError, match=r"is 201; expected 1 to 200 for the shape \(300, 200\)"):
        nystep.svds(matrix, 201)
    with pytest.raises(nystep.ArgumentError, match='unknown option "sigma"'):
        nystep.svds(matrix, sigma=1)
    with pytest.raises(nystep.ArgumentError, match="transposed product does not match"):
        nystep.svds(LinearOperator(matrix.shape, matrix.dot, rmatvec=matrix[::-1].T.dot))
    matrix[5, 7] = np.nan
    with pytest.raises(nystep.NonFiniteError, match="row 5 and column 7"):
        nystep.svds(matrix)
