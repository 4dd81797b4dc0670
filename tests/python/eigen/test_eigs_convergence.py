"""The convergence criteria of `eigs`: small eigenvalues alongside large ones, repeated zeros, and warm starts."""

import functools
from typing import Any

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator, aslinearoperator, splu

import nystep
from matrices import (
    assert_eigenpairs,
    make_grid_laplacian,
    make_laplacian,
    make_matrix_with_spectrum,
    make_random_graph,
    normalize_adjacency,
)

# With max_passes, Lanczos cannot fall back to the dense solver for a small matrix.
run_lanczos = functools.partial(nystep.eigs, max_passes=20_000)


def make_gram_matrix(mean: float, dtype: type) -> NDArray[Any]:
    """Its largest eigenvalue is 400 * mean ** 2, and the others are below 3.4."""
    samples = np.random.default_rng(0).standard_normal((600, 400)) + mean
    return (samples.T @ samples / len(samples)).astype(dtype)


def make_path(size: int) -> Any:
    return sp.diags_array([np.ones(size - 1)] * 2, offsets=[-1, 1])


@pytest.mark.parametrize("form", [np.asarray, aslinearoperator])
@pytest.mark.parametrize(("which", "sign"), [("largest", 1), ("smallest", -1), ("magnitude", -1)])
@pytest.mark.parametrize(
    ("dtype", "mean", "rtol"), [(np.float32, 10, 1e-4), (np.float32, 60, 3e-3), (np.float64, 5e5, 3e-3)]
)
def test_eigenvalues_far_below_the_norm(
    dtype: type, mean: float, rtol: float, which: str, sign: int, form: Any
) -> None:
    matrix = make_gram_matrix(mean, dtype)
    expected = np.linalg.eigvalsh(matrix.astype(np.float64))[:-5:-1]
    np.testing.assert_allclose(run_lanczos(form(sign * matrix), 4, which=which).values, sign * expected, rtol=rtol)


@pytest.mark.parametrize("form", [sp.csr_array, aslinearoperator])
def test_single_vectors_resolve_a_graded_spectrum(form: Any) -> None:
    """The rounding error of the norm is 0.02."""
    spectrum = np.r_[1e14, 3 * np.linspace(1, 0, 400) ** 4]
    result = nystep.eigs(form(sp.diags_array(spectrum)), 4, block_size=1)
    np.testing.assert_allclose(result.values, spectrum[:4], rtol=1e-4)
    assert result.products < result.passes + 8


def test_the_smallest_eigenvalues_alongside_a_large_eigenvalue() -> None:
    matrix = make_gram_matrix(30, np.float32)
    expected = np.linalg.eigvalsh(matrix.astype(np.float64))[:3]
    np.testing.assert_allclose(nystep.eigs(matrix, 3, which="smallest").values, expected, rtol=0.1)


def test_a_long_path_in_f32() -> None:
    """The eigenvalues are 0.3 to 3 rounding errors of the norm."""
    matrix, spectrum = make_grid_laplacian(8000)
    result = nystep.eigs(matrix.astype(np.float32), 3, which="smallest")
    np.testing.assert_allclose(result.values, spectrum[:3], rtol=0.1)


@pytest.mark.parametrize(("side", "max_passes"), [(10, None), (20, None), (20, 2000)], ids=["dense", "both", "Lanczos"])
def test_the_inverse_of_a_singular_matrix_is_correct_or_not_converged(side: int, max_passes: int | None) -> None:
    edges = sp.triu(sp.kronsum(make_path(side), make_path(side)), format="csr")
    edges.data = np.random.default_rng(0).uniform(0.5, 1.5, edges.nnz)
    laplacian = make_laplacian(edges + edges.T)
    factor = splu(sp.csc_array(laplacian))
    inverse = LinearOperator(laplacian.shape, factor.solve, matmat=factor.solve, dtype=float)
    try:
        values = nystep.eigs(inverse, 4, which="magnitude", max_passes=max_passes).values
    except nystep.NotConvergedError:
        assert max_passes is not None
    else:
        np.testing.assert_allclose(1 / values[1:], np.linalg.eigvalsh(laplacian.toarray())[1:4], rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("form", ["dense", "sparse", "diagonal"])
@pytest.mark.parametrize("nonzero", [[5, 4, 3], [1, 1e-3, 1e-6, 1e-9, 1e-12]], ids=["flat", "graded"])
def test_the_zeros_of_a_low_rank_matrix_converge(nonzero: list[float], form: str, dtype: type) -> None:
    spectrum = np.r_[nonzero, np.zeros(400)]
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((len(spectrum), len(nonzero))))[0]
    dense = basis * nonzero @ basis.T
    matrix = {
        "dense": (dense + dense.T) / 2,
        "sparse": make_matrix_with_spectrum(spectrum),
        "diagonal": sp.diags_array(spectrum),
    }
    for seed in range(3):
        assert_eigenpairs(nystep.eigs(matrix[form].astype(dtype), 7, seed=seed, max_passes=200), matrix[form], spectrum)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("component_count", "k"), [(15, 6), (17, 8), (20, 6), (20, 16), (40, 6), (50, 8), (7, 8)])
def test_each_component_of_a_laplacian_gives_a_zero(component_count: int, k: int, dtype: type) -> None:
    sizes = range(30, 150, 120 // component_count)[:component_count]
    laplacian = make_laplacian(sp.block_diag([make_path(size) for size in sizes]))
    spectrum = np.concatenate([2 - 2 * np.cos(np.pi * np.arange(size) / size) for size in sizes])
    for seed in range(3):
        result = nystep.eigs(laplacian.astype(dtype), k, which="smallest", seed=seed, max_passes=8000)
        assert_eigenpairs(result, laplacian, spectrum, "smallest")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_zeros_that_rounded_entries_have_shifted_converge(dtype: type) -> None:
    adjacency = sp.block_diag([make_random_graph(40, seed=seed) + sp.eye_array(40) for seed in range(20)])
    laplacian = sp.eye_array(800) - normalize_adjacency(adjacency)
    result = run_lanczos(laplacian.astype(dtype), 6, which="smallest")
    assert_eigenpairs(result, laplacian, np.linalg.eigvalsh(laplacian.toarray()), "smallest")


@pytest.mark.parametrize("which", ["largest", "magnitude"])
@pytest.mark.parametrize(("dtype", "gap"), [(np.float32, 1e-4), (np.float64, 1e-7)])
@pytest.mark.parametrize("spacing", [0, 0.1], ids=["equal guesses", "separate guesses"])
@pytest.mark.parametrize(("k", "hidden_count"), [(1, 1), (6, 1), (6, 4), (8, 1), (8, 3), (16, 1)])
def test_a_warm_start_misses_no_close_eigenvalue(
    k: int, hidden_count: int, spacing: float, dtype: type, gap: float, which: str
) -> None:
    """The start vectors are exact eigenvectors, but other eigenvalues exceed their smallest one by 10 * tol."""
    for seed in range(3):
        hidden = np.full(hidden_count, 1 + gap)
        spectrum = np.r_[1 + spacing * np.arange(k), hidden, np.random.default_rng(seed).uniform(0, 0.9, 1500)]
        matrix = sp.diags_array(spectrum)
        result = run_lanczos(matrix.astype(dtype), k, which=which, seed=seed, start=np.eye(len(spectrum), k))
        assert_eigenpairs(result, matrix, spectrum, which)
