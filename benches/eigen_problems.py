"""The matrices that `eigs` is timed on: files, and synthetic ones of any order `n`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse as sp
from scipy.spatial import KDTree


def _create_undirected_graph(endpoints: Any, n: int) -> Any:
    directed = sp.csr_array((np.ones(len(endpoints[0])), tuple(np.asarray(endpoints, np.int32))), shape=(n, n))
    return sp.csr_array((directed + directed.T) > 0, dtype=float)


def create_network(n: int) -> Any:
    """A random graph with power-law degrees of mean 10, in random order."""
    rng = np.random.default_rng(0)
    weights = rng.permutation(np.arange(10, n + 10) ** -0.6)
    return _create_undirected_graph(rng.choice(n, (2, 5 * n), p=weights / weights.sum()), n)


def create_neighbours(n: int) -> Any:
    """Spectral embedding: the normalised graph of the 8 nearest neighbours of random points in a 4-D box."""
    points = np.random.default_rng(0).uniform(size=(n, 4)) * [1, 1.1, 1.25, 1.45]
    nearest = KDTree(points).query(points, 9, workers=-1)[1][:, 1:]
    graph = _create_undirected_graph((np.arange(n).repeat(8), nearest.ravel()), n)
    scale = sp.diags_array(graph.sum(axis=1) ** -0.5)
    return sp.csr_array(scale @ graph @ scale)


def _create_lattice(dimensions: list[int]) -> Any:
    matrix = sp.csr_array((1, 1))
    for size in dimensions:
        matrix = sp.kronsum(matrix, sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size)))
    return sp.csr_array(matrix)


def create_mesh(n: int) -> Any:
    """The 7-point Laplacian of a box with unequal dimensions, so that no eigenvalue is repeated."""
    size = round(n ** (1 / 3))
    return _create_lattice([size - 3, size, size + 4])


def create_disorder(n: int) -> Any:
    """Anderson's model: a square lattice with a Gaussian potential."""
    size = round(n**0.5)
    return sp.csr_array(
        _create_lattice([size, size]) + sp.diags_array(3 * np.random.default_rng(0).standard_normal(size**2))
    )


def create_communities(n: int) -> Any:
    """A graph of 40 communities of unequal size, in random order, with mean degree 30."""
    rng = np.random.default_rng(0)
    boundaries = np.r_[0, np.cumsum(rng.uniform(1, 2, 40))]
    boundaries = (boundaries * n / boundaries[-1]).round().astype(int)
    source = rng.integers(40, size=15 * n)
    target = np.where(rng.uniform(size=15 * n) < 0.8, source, rng.integers(40, size=15 * n))
    return _create_undirected_graph(
        rng.permutation(n)[[rng.integers(boundaries[index], boundaries[index + 1]) for index in (source, target)]], n
    )


def create_ratings(n: int) -> Any:
    """Bipartite: Zipf-distributed items with 20 ratings from each user. Its eigenvalues are ± singular values."""
    rng, items = np.random.default_rng(0), n // 5
    popularity, users = 1 / np.arange(5, items + 5), np.arange(items, n).repeat(20)
    endpoints = np.array([users, rng.choice(items, users.size, p=popularity / popularity.sum())], np.int32)
    directed = sp.csr_array((rng.integers(1, 6, users.size).astype(float), tuple(endpoints)), shape=(n, n))
    return directed + directed.T


def create_band(n: int) -> Any:
    """Gaussian entries with a directed-bandwidth of 12."""
    rng = np.random.default_rng(0)
    upper = sp.diags_array([rng.standard_normal(n - offset) for offset in range(13)], offsets=range(13))
    return sp.csr_array(upper + upper.T)


def create_kernel(n: int) -> Any:
    """Dense: the Gaussian kernel of random points in 10 dimensions."""
    points = np.random.default_rng(0).standard_normal((n, 10)) / np.linspace(2, 4, 10)
    matrix, half_squared_norms = points @ points.T, (points**2).sum(axis=1) / 2
    matrix -= half_squared_norms
    matrix -= half_squared_norms[:, None]
    return np.exp(matrix, out=matrix)


def load_matrix(path: Path) -> Any:
    """A Matrix Market file, or the adjacency matrix of a METIS graph or of the triangle mesh in an OBJ file."""
    if path.suffix == ".mtx":
        return sp.csr_array(scipy.io.mmread(path), dtype=float)
    lines = [line.split() for line in path.read_text().splitlines() if not line.startswith("%")]
    if path.suffix == ".obj":
        corners = np.array([[int(word.split("/")[0]) for word in line[1:4]] for line in lines if line[:1] == ["f"]])
        vertices, faces = np.unique(corners, return_inverse=True)
        return _create_undirected_graph((faces.ravel(), np.roll(faces, 1, axis=1).ravel()), len(vertices))
    edges = [(vertex, int(word) - 1) for vertex, line in enumerate(lines[1:]) for word in line]
    return _create_undirected_graph(np.transpose(edges), int(lines[0][0]))


def convert_for_smallest(matrix: Any) -> Any:
    """The Laplacian of an unweighted graph, whose small end is the one of interest. Other matrices are unchanged."""
    if sp.issparse(matrix) and (matrix.data == 1).all():
        return sp.csr_array(sp.diags_array(matrix.sum(axis=1)) - matrix)
    return matrix


PROBLEMS: dict[str, Callable[[int], Any]] = {
    "network": create_network,
    "neighbours": create_neighbours,
    "mesh": create_mesh,
    "disorder": create_disorder,
    "communities": create_communities,
    "ratings": create_ratings,
    "band": create_band,
    "kernel": create_kernel,
}
