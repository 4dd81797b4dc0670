"""DSRG, the streaming handle and Nyström sketches."""

import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
from safetensors.numpy import load_file

import nystep
from matrices import compute_sine_squared, make_matrix_with_spectrum, make_random_graph, select_eigenvalues

SPECTRUM = np.r_[4, 3.5, 3, np.linspace(-1, 1, 57)]


def run_dsrg(passes, matrix, k, **options):
    with pytest.raises(nystep.NotConvergedError) as caught:
        nystep.eigs(matrix, k, method="dsrg", tol=0, max_passes=passes, **options)
    assert caught.value.result.passes == passes
    return caught.value.result


def compute_top_eigenpairs(matrix, k):
    values, vectors = np.linalg.eigh(matrix.toarray() if sp.issparse(matrix) else matrix)
    return values[: -k - 1 : -1], vectors[:, : -k - 1 : -1]


def test_the_papers_schedule_reduces_the_error_as_one_over_t():
    matrix, passes = make_matrix_with_spectrum(SPECTRUM), [30, 120, 480, 1920]
    exact = compute_top_eigenpairs(matrix, 3)[1]
    errors = [
        np.mean(
            [compute_sine_squared(run_dsrg(count, matrix, 3, step=1, seed=seed).vectors, exact) for seed in range(8)]
        )
        for count in passes
    ]
    slope = np.polyfit(np.log(passes), np.log(errors), 1)[0]
    assert -1.15 < slope < -0.85, errors


@pytest.mark.parametrize("convert", [sp.csr_array, sp.csr_array.toarray, lambda matrix: matrix.astype(np.float32)])
@pytest.mark.parametrize(
    ("which", "scale", "shift"), [("largest", 1, 0), ("largest", 1e-25, 2), ("smallest", -1e25, 0)]
)
def test_dsrg_needs_no_tuning(which, scale, shift, convert):
    spectrum = (SPECTRUM + shift) * scale
    matrix = make_matrix_with_spectrum(spectrum)
    result = nystep.eigs(convert(matrix), 3, method="dsrg", which=which)
    np.testing.assert_allclose(result.values, select_eigenvalues(spectrum, 3, which), rtol=1e-3)
    residuals = np.linalg.norm(matrix @ result.vectors - result.vectors * result.values, axis=0)
    np.testing.assert_allclose(result.residuals, residuals, rtol=1e-3)
    assert (residuals <= 1e-2 * abs(result.values)).all()
    np.testing.assert_allclose(result.vectors.T @ result.vectors, np.eye(3), atol=1e-6)


@pytest.mark.parametrize("step", [None, 1])
@pytest.mark.parametrize("spectrum", [[0] * 9, [1] * 9, [5] + [0] * 8, [2, 2, 2] + [0] * 6, [3, 2, 1]])
def test_dsrg_on_degenerate_matrices(spectrum, step):
    values, vectors = nystep.eigs(np.diag(spectrum), 3, method="dsrg", step=step, tiles=1)
    np.testing.assert_allclose(values, spectrum[:3], atol=1e-2)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(3), atol=1e-12)


def test_dsrg_takes_a_warm_start_and_can_be_canceled():
    matrix = make_random_graph(300)
    exact = compute_top_eigenpairs(matrix, 3)[1]
    cold, warm = (run_dsrg(5, matrix, 3, step=1e-3, start=start).vectors for start in (None, exact))
    assert compute_sine_squared(warm, exact) < 0.01 < 0.5 < compute_sine_squared(cold, exact)
    with pytest.raises(nystep.CancelledError):
        nystep.eigs(matrix, 3, method="dsrg", progress=lambda _: True)


def make_samples(variances, count, seed=0):
    """Returns Gaussian samples as rows, and the eigenvectors of their covariance."""
    rng, n = np.random.default_rng(seed), len(variances)
    basis = np.linalg.qr(rng.standard_normal((n, n)))[0]
    return rng.standard_normal((count, n)) * np.sqrt(variances) @ basis.T, basis


@pytest.mark.parametrize(
    "variances",
    [np.r_[20, 15, 10, np.ones(197)], np.r_[2.4, 2.2, 2, np.ones(197)], 1 / np.arange(1, 201), 0.9 ** np.arange(200)],
    ids=["spikes", "weak spikes", "power law", "slow decay"],
)
@pytest.mark.parametrize("is_sorted", [False, True])
def test_one_pass_is_within_twice_the_error_of_the_exact_eigenvectors(variances, is_sorted):
    data, basis = make_samples(variances, 20_000)
    data = data[np.argsort(-abs(data @ basis[:, 0]))] if is_sorted else data
    stream = nystep.Stream(200, 3)
    for batch in np.array_split(data, 100):
        stream.push_samples(batch)
    (values, vectors), (exact_values, exact) = stream.read(), compute_top_eigenpairs(data.T @ data / len(data), 3)
    ratio = compute_sine_squared(vectors, basis[:, :3]) / compute_sine_squared(exact, basis[:, :3])
    assert ratio < 2
    np.testing.assert_allclose(values, exact_values, rtol=0.03)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(3), atol=1e-13)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize(("n", "rank", "count"), [(5, 5, 100), (100, 4, 333), (100, 1, 1), (100, 0, 50)])
def test_samples_of_low_rank_give_exact_pairs(n, rank, count, center):
    data = make_samples(np.arange(n) < rank, count)[0] + (1e3 if center else 0)
    stream = nystep.Stream(n, 3, center=center)
    stream.push_samples(data)
    moments = np.cov(data.T.reshape(n, -1), bias=True) if center else data.T @ data / count
    values, vectors = stream.read()
    np.testing.assert_allclose(values, compute_top_eigenpairs(moments, 3)[0], atol=1e-10)
    np.testing.assert_allclose(moments @ vectors, vectors * values, atol=1e-10)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(3), atol=1e-13)
    assert stream.count == count


def test_results_are_bit_identical_for_any_batches_formats_reads_and_threads():
    data = sp.random_array((150, 9000), density=0.01, rng=0, dtype=np.float32).toarray()
    results = []
    for batches, convert, threads in [
        (1, np.asarray, 1),
        (1, sp.csc_array, 3),
        (7, sp.csr_array, 2),
        (150, np.ravel, 1),
    ]:
        stream = nystep.Stream(9000, 4, center=True, threads=threads)
        for batch in np.array_split(data, batches):
            stream.push_samples(convert(batch))
            if batches == 7:
                stream.read()
        results.append(b"".join(array.tobytes() for array in stream.read()))
    assert len(set(results)) == 1


def push_sweeps(stream, matrix, sweeps, seed=0, skip_zeros=False):
    rng, edges = np.random.default_rng(seed), [0, 10, 30, 45, 60]
    spans = list(zip(edges, edges[1:], strict=False))
    tiles = [(matrix[a:b, c:d], a, c) for a, b in spans for c, d in spans]
    tiles = [tile for tile in tiles if abs(tile[0]).sum() or not skip_zeros]
    for _ in range(sweeps):
        for index in rng.permutation(len(tiles)):
            stream.push_tile(*tiles[index], share=1 / len(tiles) if skip_zeros else None)


@pytest.mark.parametrize(("which", "sign", "skip_zeros"), [("largest", 1, False), ("smallest", -1e-9, True)])
def test_a_stream_of_tiles_converges(which, sign, skip_zeros):
    matrix = sign * sp.block_diag(
        [make_matrix_with_spectrum(SPECTRUM[::2]), make_matrix_with_spectrum(SPECTRUM[1::2])], format="csr"
    )
    stream = nystep.Stream(60, 3, which=which)
    push_sweeps(stream, matrix if skip_zeros else matrix.toarray(), 300, skip_zeros=skip_zeros)
    values, vectors = stream.read()
    np.testing.assert_allclose(values, sign * SPECTRUM[:3], rtol=0.01)
    assert compute_sine_squared(vectors, compute_top_eigenpairs(matrix / sign, 3)[1]) < 1e-3


@pytest.mark.parametrize("takes_tiles", [False, True])
def test_a_saved_stream_continues_bit_identically(tmp_path, takes_tiles):
    matrix, path = make_matrix_with_spectrum(SPECTRUM).toarray(), tmp_path / "stream.safetensors"

    def push_and_read(stream):
        push_sweeps(stream, matrix, 11) if takes_tiles else stream.push_samples(matrix[:53])
        return b"".join(array.tobytes() for array in stream.read())

    stream = pickle.loads(pickle.dumps(nystep.Stream(60, 3, center=not takes_tiles, seed=5)))
    push_and_read(stream)
    stream.save(path)
    loaded, copy, size = nystep.Stream(60, 3), pickle.loads(pickle.dumps(stream)), len(pickle.dumps(stream))
    loaded.load(path)
    assert push_and_read(stream) == push_and_read(loaded) == push_and_read(copy)
    # The coverage counts have a maximum size that is independent of n.
    sizes = {name: array.size for name, array in load_file(path).items()}
    assert len(pickle.dumps(stream)) <= size + 8 and sizes.pop("coverage", 0) <= 64**2
    assert sum(sizes.values()) < 12 * 60 * 3

    before, saved = pickle.dumps(loaded), path.read_bytes()
    for corrupted in (
        saved[:-8],
        saved[:-9] + bytes([saved[-9] ^ 1]) + saved[-8:],
        saved.replace(b'seed\\":5', b'seed\\":6'),
    ):
        path.write_bytes(corrupted)
        with pytest.raises(ValueError, match="truncated|checksum"):
            loaded.load(path)
    path.write_bytes(saved)
    with pytest.raises(ValueError, match="saved with n=60 and k=3"):
        nystep.Stream(60, 4).load(path)
    assert pickle.dumps(loaded) == before


def test_a_rejected_push_changes_nothing():
    with_samples, with_tiles, nonfinite = nystep.Stream(9, 2), nystep.Stream(9, 2), np.ones((99, 9))
    with pytest.raises(ValueError, match="nothing has been pushed"):
        with_samples.read()
    with_samples.push_samples(np.eye(9))
    with_tiles.push_tile(np.eye(4), 0, 0)
    before, nonfinite[98, 3] = pickle.dumps((with_samples, with_tiles)), np.nan
    for message, push in {
        "row 98 and column 3": lambda: with_samples.push_samples(nonfinite),
        "limit is 1e100": lambda: with_samples.push_samples(np.full(9, 1e200)),
        "8 columns": lambda: with_samples.push_samples(np.ones(8)),
        "takes samples": lambda: with_samples.push_tile(np.eye(4), 0, 0),
        "takes tiles": lambda: with_tiles.push_samples(np.eye(9)),
        "does not fit": lambda: with_tiles.push_tile(np.eye(4), 0, 6),
        "is NaN": lambda: with_tiles.push_tile(nonfinite[-4:], 0, 0),
        "share": lambda: with_tiles.push_tile(np.eye(4), 0, 0, share=-1),
    }.items():
        with pytest.raises(nystep.Error, match=message):
            push()
    assert pickle.dumps((with_samples, with_tiles)) == before


def run_algorithm_2(matrix, test_matrix):
    """Algorithm 2 from the appendix of the CLEAN paper."""
    test_matrix = np.linalg.qr(test_matrix)[0]
    sketch = matrix @ (matrix.T @ test_matrix)
    shift = np.spacing(np.linalg.norm(sketch, 2))
    sketch = sketch + shift * test_matrix
    core = test_matrix.T @ sketch
    factor = scipy.linalg.solve_triangular(np.linalg.cholesky((core + core.T) / 2), sketch.T, lower=True).T
    vectors, singular_values, _ = np.linalg.svd(factor, full_matrices=False)
    return vectors, np.maximum(0, singular_values**2 - shift)


@pytest.mark.parametrize(
    "convert", [np.asarray, np.asfortranarray, lambda matrix: matrix[::-1].copy()[::-1], sp.csr_array, sp.csc_array]
)
@pytest.mark.parametrize(
    ("dtype", "scale"), [(np.float64, 1), (np.float64, 1e-120), (np.float32, 1), (np.float32, 1e30)]
)
@pytest.mark.parametrize("shape", [(1300, 70), (50, 900)])
def test_nystrom_matches_algorithm_2(shape, dtype, scale, convert):
    rng = np.random.default_rng(0)
    matrix, test_matrix = rng.standard_normal(shape) / np.arange(1, shape[1] + 1), rng.standard_normal((shape[0], 12))
    vectors, values = nystep.nystrom(convert((scale * matrix).astype(dtype)), 12, test=test_matrix)
    expected_vectors, expected = run_algorithm_2(matrix, test_matrix)
    tolerance = 1e-4 if dtype == np.float32 else 1e-10
    assert vectors.dtype == dtype
    np.testing.assert_allclose(values / scale**2, expected, rtol=tolerance)
    np.testing.assert_allclose(abs(vectors.T @ expected_vectors), np.eye(12), atol=10 * tolerance)


@pytest.mark.parametrize(("columns", "rank"), [(40, 0), (40, 1), (40, 8), (3, 3), (0, 0)])
def test_nystrom_is_exact_up_to_its_rank(columns, rank):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((30, rank)) @ rng.standard_normal((rank, columns))
    vectors, values = nystep.nystrom(matrix, 8)
    np.testing.assert_allclose(vectors * values @ vectors.T, matrix @ matrix.T, atol=1e-9)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(8), atol=1e-13)


def test_nystrom_depends_on_its_seed_and_rejects_invalid_input():
    matrix = np.random.default_rng(0).standard_normal((1500, 1100))
    single_threaded, multithreaded, reseeded = (
        nystep.nystrom(matrix, **options)[0] for options in ({"threads": 1}, {"threads": 3}, {"seed": 1})
    )
    assert single_threaded.tobytes() == multithreaded.tobytes() != reseeded.tobytes()
    matrix[7, 900] = np.inf
    with pytest.raises(nystep.NonFiniteError, match="row 7 and column 900"):
        nystep.nystrom(matrix)
    with pytest.raises(ValueError, match="is 32, but the matrix has only 5 rows"):
        nystep.nystrom(np.eye(5))
