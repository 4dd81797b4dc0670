"""Matrices with known spectra, and the checks that every eigensolver's result must pass."""

import os
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp


def load_public_matrix(name):
    """Loads a Matrix Market file from the directory $NYSTEP_MATRICES. For other files, returns the path."""
    directory = Path(os.environ.get("NYSTEP_MATRICES", Path(__file__).parents[4] / "shared/data"))
    if not (directory / name).exists():
        pytest.skip(f"{name} was not found: set NYSTEP_MATRICES to its directory")
    return sp.csr_array(scipy.io.mmread(directory / name), dtype=float) if name.endswith(".mtx") else directory / name


def make_matrix_with_spectrum(values, seed=0):
    """Returns a sparse matrix with eigenvalues `values`: a diagonal matrix after three rounds of Givens rotations."""
    rng, n = np.random.default_rng(seed), len(values)
    matrix = sp.diags_array(np.asarray(values, float)).tocsr()
    for _ in range(3):
        first, second = rng.permutation(n)[: n // 2 * 2].reshape(2, -1)
        angles, diagonal = rng.uniform(0, 2 * np.pi, n // 2), np.ones(n)
        diagonal[first] = diagonal[second] = np.cos(angles)
        skew = sp.csr_array((np.sin(angles), (first, second)), shape=(n, n))
        rotation = sp.diags_array(diagonal) + skew - skew.T
        matrix = rotation @ matrix @ rotation.T
    return sp.csr_array((matrix + matrix.T) / 2)


def make_grid_laplacian(*sides):
    """Returns the Laplacian of a grid with Dirichlet boundaries, and its eigenvalues."""
    matrix, values = sp.csr_array((1, 1)), np.zeros(1)
    for side in sides:
        matrix = sp.kronsum(matrix, sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side)))
        values = np.add.outer(values, 4 * np.sin(np.pi * np.arange(1, side + 1) / (2 * side + 2)) ** 2).ravel()
    return sp.csr_array(matrix), values


def make_random_graph(n, degree=6, seed=0):
    """Returns the adjacency matrix of a random graph with a few high-degree vertices."""
    rng, weights = np.random.default_rng(seed), np.arange(1, n + 1) ** -0.5
    endpoints = rng.choice(n, (2, n * degree // 2), p=weights / weights.sum())
    directed = sp.csr_array((np.ones(endpoints.shape[1]), endpoints), shape=(n, n))
    return sp.csr_array((directed + directed.T) > 0, dtype=float)


def make_laplacian(adjacency):
    adjacency = sp.csr_array(adjacency)
    return sp.csr_array(sp.diags_array(adjacency.sum(axis=1)) - adjacency)


def normalize_adjacency(adjacency):
    scale = sp.diags_array(np.maximum(adjacency.sum(axis=1), 1) ** -0.5)
    return sp.csr_array(scale @ adjacency @ scale)


def select_eigenvalues(values, k, which="largest"):
    keys = {"largest": -values, "smallest": values, "magnitude": -abs(values)}[which]
    return values[np.argsort(keys, kind="stable")[:k]]


def compute_sine_squared(vectors, exact):
    """Returns the squared sine of the largest principal angle between two orthonormal bases."""
    return np.linalg.norm(vectors - exact @ (exact.T @ vectors), 2) ** 2


def assert_eigenpairs(result, matrix, spectrum, which="largest", tol=None):
    """Checks the eigenvalues against `spectrum`, the orthonormality of the vectors, and the reported residuals."""
    values, vectors = result
    is_f32, norm = vectors.dtype == np.float32, abs(spectrum).max()
    tol, rounding_error = tol or (1e-5 if is_f32 else 1e-8), 1.2e-5 if is_f32 else 2.3e-13
    expected, vectors = select_eigenvalues(spectrum, len(values), which), vectors.astype(float)
    bounds = np.maximum(tol * abs(expected), rounding_error * norm)
    get_sort_key = abs if which == "magnitude" else np.asarray
    assert (abs(get_sort_key(values) - get_sort_key(expected)) <= bounds).all(), (values, expected)
    assert abs(vectors.T @ vectors - np.eye(len(values))).max() < (2e-5 if is_f32 else 1e-12)
    scale = norm or 1.0
    residuals = np.linalg.norm((matrix @ vectors - vectors * values) / scale, axis=0) * scale
    assert (residuals <= 1.05 * bounds).all()
    np.testing.assert_allclose(result.residuals, residuals, rtol=0.01, atol=0.25 * rounding_error * norm)
    assert result.converged == len(values)
