"""Streams whose samples arrive in an unfavorable order, or whose tiles do not cover the matrix."""

import pickle
from typing import Any

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.typing import NDArray

import nystep

Array = NDArray[np.float64]
ORDER = 80
TILE_SIDE = 20
CORNERS = [(row, column) for row in range(0, ORDER, TILE_SIDE) for column in range(0, ORDER, TILE_SIDE)]


def make_ordered_samples(kind: str) -> Array:
    rng = np.random.default_rng(0)
    if kind == "late feature":
        samples = np.zeros((6000, 100))
        samples[:3000, :16] = rng.standard_normal((3000, 16))
        samples[3000:, 30] = 5 * rng.standard_normal(3000)
        return samples
    if kind == "late burst":
        samples = np.zeros((20_000, 40))
        samples[:-1000, :20] = rng.standard_normal((19_000, 20))
        samples[-1000:, 30] = 20
        return samples
    frequencies = np.arange(1, 201) ** -0.7
    return np.eye(200)[np.sort(rng.choice(200, 8000, p=frequencies / frequencies.sum()))[::-1]]


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("kind", ["late feature", "late burst", "tokens by rising frequency"])
def test_a_leading_direction_that_arrives_late_is_found(kind: str, center: bool) -> None:
    samples = make_ordered_samples(kind)
    stream = nystep.Stream(samples.shape[1], 2, center=center)
    stream.push_samples(samples)
    values, vectors = stream.read()
    moments = np.cov(samples.T, bias=True) if center else samples.T @ samples / len(samples)
    expected_values, expected_vectors = np.linalg.eigh(moments)
    assert values[0] == pytest.approx(expected_values[-1], rel=0.1)
    assert (vectors[:, 0] @ expected_vectors[:, -1]) ** 2 > 0.9

    # The manual's bound, for the rank of 16 that k = 2 gives.
    descending = expected_values[::-1]
    bound = min(descending[index:].sum() / (8 - index) for index in range(8))
    assert abs(values - descending[:2]).max() <= bound


def make_matrix(leading: tuple[float, ...] = (10, 5)) -> Array:
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.standard_normal((ORDER, ORDER)))[0]
    return basis * np.r_[leading, rng.uniform(0, 1, ORDER - len(leading))] @ basis.T


def make_tile_stream(matrix: Array, corners: list[tuple[int, int]], pass_count: int, **arguments: Any) -> nystep.Stream:
    rng = np.random.default_rng(0)
    stream = nystep.Stream(ORDER, 2)
    for _ in range(pass_count):
        for row, column in rng.permutation(corners).tolist():
            stream.push_tile(matrix[row : row + TILE_SIDE, column : column + TILE_SIDE], row, column, **arguments)
    return stream


LOWER_CORNERS = [(row, column) for row, column in CORNERS if column <= row]


@pytest.mark.parametrize(
    ("corners", "pass_count", "message"),
    [
        (LOWER_CORNERS, 100, "has 0.00 times the mean coverage"),
        ([corner for corner in CORNERS if corner != (20, 20)], 100, r"entry \([23]\d, [23]\d\)"),
        (LOWER_CORNERS + [corner[::-1] for corner in LOWER_CORNERS], 100, r"has 1\.6\d times"),
        (CORNERS, 1, "after 1.0 passes"),
    ],
    ids=["one triangle", "one tile missing", "diagonal tiles twice", "one pass"],
)
def test_uneven_coverage_is_not_converged(corners: list[tuple[int, int]], pass_count: int, message: str) -> None:
    stream = make_tile_stream(make_matrix(), corners, pass_count)
    for each in (stream, pickle.loads(pickle.dumps(stream))):
        with pytest.raises(nystep.NotConvergedError, match=message):
            each.read()


def test_a_sum_of_tiles_that_is_not_symmetric_is_not_converged() -> None:
    with_shares = make_tile_stream(make_matrix(), LOWER_CORNERS, 100, share=1 / len(LOWER_CORNERS))
    with_zeros = make_tile_stream(np.tril(make_matrix()), CORNERS, 100)
    for stream in (with_shares, with_zeros):
        with pytest.raises(nystep.NotConvergedError, match="symmetric"):
            stream.read()


def test_the_error_holds_the_estimates_until_more_passes_converge() -> None:
    matrix = make_matrix((30, 3))
    with pytest.raises(nystep.NotConvergedError, match="eigenpair 1.* more passes") as caught:
        make_tile_stream(matrix, CORNERS, 20).read()
    early_values = caught.value.result.values
    assert early_values[0] == pytest.approx(30, rel=0.05) and early_values[1] != pytest.approx(3, rel=0.1)
    np.testing.assert_allclose(make_tile_stream(matrix, CORNERS, 600).read()[0], [30, 3], rtol=0.02)


def test_overlapping_sparse_tiles_with_shares_converge() -> None:
    matrix = make_matrix()
    rng = np.random.default_rng(0)
    part_indices = rng.integers(4, size=matrix.shape)
    parts = [sp.csr_array(matrix * (part_indices == index)) for index in range(4)]
    stream = nystep.Stream(ORDER, 2)
    for _ in range(200):
        for index in rng.permutation(4):
            stream.push_tile(parts[index], 0, 0, share=1 / 4)
    np.testing.assert_allclose(stream.read()[0], [10, 5], rtol=0.02)
