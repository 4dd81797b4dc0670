"""`eigs` with its default method, against closed forms and LAPACK."""

import functools
import json
import pickle
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import nystep
from matrices import (
    assert_eigenpairs,
    compute_sine_squared,
    load_public_matrix,
    make_grid_laplacian,
    make_matrix_with_spectrum,
    make_random_graph,
    normalize_adjacency,
)
from nystep._library import LIBRARY

DTYPES = [np.float64, np.float32]
# With max_passes, Lanczos cannot fall back to the dense solver for a small matrix.
run_lanczos = functools.partial(nystep.eigs, max_passes=50_000)
SPECTRUM_ENDS = ["largest", "smallest", "magnitude"]


@pytest.fixture(scope="module")
def hub_graph():
    matrix = make_random_graph(700)
    return matrix, np.linalg.eigvalsh(matrix.toarray())


@pytest.mark.parametrize("name", ["karate", "cora", "pubmed", "bcsstk13"])
def test_public_matrices_have_their_published_eigenvalues(name):
    expected = json.loads(load_public_matrix("eigenvalues.json").read_text())[name]
    np.testing.assert_allclose(nystep.eigs(load_public_matrix(f"{name}.mtx"), 10).values, expected, rtol=1e-9)


def test_normalized_cora_has_ten_eigenvalues_of_one():
    values, vectors = nystep.eigs(normalize_adjacency(load_public_matrix("cora.mtx")), 10)
    np.testing.assert_allclose(values, 1, rtol=1e-9)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(10), atol=1e-12)


def test_olm1000_is_rejected():
    with pytest.raises(ValueError, match="not symmetric"):
        nystep.eigs(load_public_matrix("olm1000.mtx"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("which", SPECTRUM_ENDS)
@pytest.mark.parametrize("k", [1, 6, 8, 9, 32, 200])
def test_each_end_of_a_graphs_spectrum(hub_graph, k, which, dtype):
    matrix, spectrum = hub_graph
    result = run_lanczos(matrix.astype(dtype), k, which=which)
    assert result.vectors.dtype == dtype
    assert_eigenpairs(result, matrix, spectrum, which)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("which", SPECTRUM_ENDS)
@pytest.mark.parametrize(("sides", "k"), [((2000,), 6), ((70, 70), 6), ((70, 70), 32), ((17, 17, 17), 20)])
def test_grids_whose_eigenvalues_are_close_and_repeated(sides, k, which, dtype):
    matrix, spectrum = make_grid_laplacian(*sides)
    assert_eigenpairs(run_lanczos(matrix.astype(dtype), k, which=which), matrix, spectrum, which)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [3, 20, 1000])
@pytest.mark.parametrize("kind", ["zero", "identity", "rank one"])
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_matrices_with_low_dimensional_krylov_spaces(convert, kind, n, dtype):
    ones = np.ones(n)
    matrix, spectrum = {
        "zero": (np.zeros((n, n)), 0 * ones),
        "identity": (np.eye(n), ones),
        "rank one": (np.outer(ones, ones), n * np.eye(n)[0]),
    }[kind]
    result = nystep.eigs(convert(matrix.astype(dtype)), 3)
    assert_eigenpairs(result, matrix, spectrum)
    np.testing.assert_allclose(result.values, spectrum[:3], rtol=0, atol=100 * np.finfo(dtype).eps * spectrum[0])


@pytest.mark.parametrize("n", [20, 400])
def test_a_cycle_has_each_inner_eigenvalue_twice(n):
    step = np.roll(np.eye(n), 1, axis=0)
    values = nystep.eigs(sp.csr_array(np.eye(n) - (step + step.T) / 2), 5).values
    np.testing.assert_allclose(values, 1 + np.cos(2 * np.pi / n * np.array([0, 1, 1, 2, 2])), rtol=1e-12)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("perturbation", [0, 1e-10, 3e-7, 1e-4])
@pytest.mark.parametrize(("multiplicity", "k"), [(7, 8), (8, 10), (9, 10), (17, 20), (30, 32), (78, 10), (40, 32)])
def test_repeated_eigenvalues_have_their_full_multiplicity(multiplicity, k, perturbation, dtype):
    rng = np.random.default_rng(multiplicity)
    spectrum = np.r_[1.2, 1 + perturbation * rng.uniform(size=multiplicity), 0.99, 0.98, rng.uniform(-1, 0.9, 1500)]
    matrix = make_matrix_with_spectrum(spectrum)
    assert_eigenpairs(run_lanczos(matrix.astype(dtype), k), matrix, spectrum)


def test_each_component_of_a_graph_gives_an_eigenvalue_of_one():
    matrix = normalize_adjacency(
        sp.block_diag([make_random_graph(40, seed=seed) + sp.eye_array(40) for seed in range(78)])
    )
    np.testing.assert_allclose(nystep.eigs(matrix, 10).values, 1, rtol=1e-9)


@pytest.mark.parametrize("tol", [None, 0.1])
def test_an_isolated_eigenvalue_is_found_above_a_flat_spectrum(tol):
    spectrum = np.r_[1.001, np.ones(200_000)].astype(np.float32)
    np.testing.assert_allclose(nystep.eigs(sp.diags_array(spectrum), 1, tol=tol).values, 1.001, rtol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_magnitude_finds_the_more_slowly_converging_end(seed):
    spectrum = np.r_[10, 9, 8, np.linspace(-8.002, 0, 20_000)]
    matrix = sp.diags_array(spectrum)
    assert_eigenpairs(
        nystep.eigs(matrix, 3, which="magnitude", seed=seed, tol=1e-4), matrix, spectrum, "magnitude", 1e-4
    )


@pytest.mark.parametrize("convert", [sp.csr_array, sp.csr_array.toarray, aslinearoperator])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        *((np.float64, s) for s in (1e-307, 1e-160, 1e-20, 1e20, 1e160, 1e306)),
        *((np.float32, s) for s in (2e-38, 1e-20, 1e20, 3e38)),
    ],
)
def test_results_are_scale_invariant(hub_graph, dtype, scale, convert):
    matrix = (hub_graph[0] * scale).astype(dtype)
    result, scale = nystep.eigs(convert(matrix), 6), float(dtype(scale))
    np.testing.assert_allclose(result.values / scale, hub_graph[1][:-7:-1], rtol=1000 * np.finfo(dtype).eps)
    residuals = hub_graph[0] @ result.vectors - result.vectors * hub_graph[1][:-7:-1]
    assert np.linalg.norm(residuals, axis=0).max() < (1e-5 if dtype == np.float32 else 1e-8) * hub_graph[1][-1]


@pytest.mark.parametrize("large_values", [[1e9], [1e6, 1e4, 1e2], [-1e3]])
def test_small_eigenvalues_are_found_alongside_very_large_ones(large_values):
    spectrum = np.r_[large_values, 1, 0.95, 0.9, 0.85, 0.8, 0.75, np.linspace(0, 0.7, 3000)]
    matrix = make_matrix_with_spectrum(spectrum)
    assert_eigenpairs(run_lanczos(matrix, 6), matrix, spectrum)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("k", [4, 20])
def test_a_tolerance_of_zero_stops_at_the_rounding_error(k, dtype):
    matrix, spectrum = make_grid_laplacian(50, 41)
    assert_eigenpairs(run_lanczos(matrix.astype(dtype), k, tol=0), matrix, spectrum, tol=1e-300)


def test_the_dense_solver_is_used_where_lanczos_converges_slowly():
    spectrum = 0.93 ** np.arange(400)
    matrix = make_matrix_with_spectrum(spectrum)
    assert_eigenpairs(nystep.eigs(matrix, 3, which="smallest"), matrix, spectrum, "smallest")


@pytest.mark.parametrize("seed", range(40))
def test_random_spectra(seed):
    rng = np.random.default_rng(seed)
    n, k, which = rng.integers(2, 1200), rng.integers(1, 40), rng.choice(SPECTRUM_ENDS)
    distinct = rng.standard_normal(rng.choice([2, 5, 30, n])) ** rng.choice([1, 2, 3]) + rng.choice([0, 3, -100])
    spectrum = rng.choice(distinct, n) * 10.0 ** rng.integers(-8, 8)
    matrix = make_matrix_with_spectrum(spectrum, seed)
    assert_eigenpairs(
        run_lanczos(matrix.astype(rng.choice(DTYPES)), min(k, n), which=which, seed=seed), matrix, spectrum, which
    )


def use_int64_indices(matrix):
    matrix = matrix.copy()
    matrix.indptr, matrix.indices = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64)
    return matrix


def use_int32_indices(matrix):
    return sp.csr_array((matrix.data, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)))


def split_into_unsorted_duplicates(matrix):
    doubled = sp.hstack([matrix, matrix], format="csr")
    return sp.csr_array((doubled.data / 2, doubled.indices % matrix.shape[0], doubled.indptr), shape=matrix.shape)


@pytest.mark.parametrize(
    "convert",
    [
        sp.csc_array,
        sp.coo_matrix,
        use_int64_indices,
        use_int32_indices,
        split_into_unsorted_duplicates,
        aslinearoperator,
        lambda matrix: matrix.astype(bool),
        lambda matrix: matrix.toarray(),
        lambda matrix: matrix.toarray(order="F"),
        lambda matrix: matrix.toarray().astype(">f8"),
        lambda matrix: matrix.toarray().repeat(2, axis=0).repeat(3, axis=1)[::2, ::3],
        lambda matrix: matrix.toarray()[::-1].copy()[::-1],
    ],
)
def test_every_matrix_format_is_accepted(hub_graph, convert):
    assert_eigenpairs(nystep.eigs(convert(hub_graph[0]), 11), *hub_graph)


def test_a_broadcast_array():
    assert nystep.eigs(np.broadcast_to(2.0, (300, 300)), 1).values == pytest.approx(600)


@pytest.mark.parametrize(
    "make_matrix",
    [
        lambda: make_random_graph(30_000),
        lambda: make_random_graph(700).toarray(),
        lambda: make_grid_laplacian(30, 31, 32)[0],
    ],
)
def test_results_are_bit_identical_for_any_thread_count(make_matrix):
    matrix = make_matrix()
    single_threaded, *others = (nystep.eigs(matrix, 10, threads=threads) for threads in (1, 2, 5))
    for other in others:
        assert (
            single_threaded.values.tobytes() == other.values.tobytes()
            and single_threaded.vectors.tobytes() == other.vectors.tobytes()
        )


@pytest.mark.parametrize("k", [6, 20])
def test_a_warm_start_saves_passes(k):
    matrix = normalize_adjacency(make_random_graph(3000))
    perturbed = matrix + sp.diags_array(1e-6 * np.random.default_rng(0).standard_normal(3000))
    cold, warm = nystep.eigs(perturbed, k), nystep.eigs(perturbed, k, start=nystep.eigs(matrix, k).vectors)
    np.testing.assert_allclose(warm.values, cold.values, rtol=1e-10)
    assert warm.passes < 0.8 * cold.passes


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("guess", ["non-leading", "zeros", "copies", "one"])
def test_a_misleading_start_misses_no_eigenvalue(guess, dtype):
    spectrum = np.r_[1.001, 1 - 0.01 * np.arange(8), np.linspace(0, 0.5, 5000)]
    matrix, non_leading = sp.diags_array(spectrum.astype(dtype)), np.eye(len(spectrum), 8, -1)
    start = {
        "non-leading": non_leading,
        "zeros": 0 * non_leading,
        "copies": non_leading[:, [0] * 8],
        "one": non_leading[:, 0],
    }[guess]
    assert_eigenpairs(nystep.eigs(matrix, 8, start=start), matrix, spectrum)


def test_reported_counts_match_the_products_on_the_callers_thread():
    matrix, calls = make_random_graph(20_000), []

    def multiply(block):
        calls.append((block.shape[1], threading.get_ident()))
        return matrix @ block

    result = nystep.eigs(LinearOperator(matrix.shape, None, matmat=multiply, dtype=float), threads=2)
    assert (result.passes, result.products) == (len(calls), sum(count for count, _ in calls))
    assert {thread for _, thread in calls} == {threading.get_ident()}


@pytest.mark.parametrize("passes", [1, 10, 60, 150])
def test_too_few_passes_give_the_residuals_reached(passes):
    matrix, _ = make_grid_laplacian(150, 150)
    with pytest.raises(nystep.NotConvergedError, match=r"max_passes.* 0 of 6 .* largest residual") as caught:
        nystep.eigs(matrix, max_passes=passes)
    result = caught.value.result
    assert result.passes <= max(passes, 3)
    expected_residuals = np.linalg.norm(matrix @ result.vectors - result.vectors * result.values, axis=0)
    np.testing.assert_allclose(result.residuals, expected_residuals, rtol=1e-6)


def test_an_inexact_operator_causes_an_error(hub_graph):
    rng = np.random.default_rng(0)

    def multiply(block):
        return hub_graph[0] @ block * (1 + 1e-11 * rng.standard_normal(block.shape))

    with pytest.raises(nystep.NotConvergedError, match="inexact product"):
        nystep.eigs(LinearOperator((700, 700), None, matmat=multiply, dtype=float), tol=1e-14)


def test_progress_is_reported_and_can_cancel():
    (matrix, _), progress_reports = make_grid_laplacian(150, 150), []
    result = nystep.eigs(matrix, progress=progress_reports.append)
    assert (
        progress_reports[0].converged == 0
        and progress_reports[-1].converged == 6
        and progress_reports[0].passes < progress_reports[-1].passes
    )
    np.testing.assert_allclose(progress_reports[-1].values, result.values, rtol=1e-9)
    with pytest.raises(nystep.CancelledError) as caught:
        nystep.eigs(matrix, progress=lambda progress: progress.passes > 30)
    assert 30 < caught.value.result.passes < result.passes


def test_a_signal_interrupts_a_long_solve():
    matrix, _ = make_grid_laplacian(200_000)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            nystep.eigs(matrix, which="smallest", factor_memory=0)
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_the_dense_solver_can_be_cancelled_before_it_has_estimates():
    matrix, _ = make_grid_laplacian(4000)
    with pytest.raises(nystep.CancelledError) as caught:
        nystep.eigs(matrix, 400, progress=lambda _: True)
    assert np.isinf(caught.value.result.residuals).all()


@pytest.mark.parametrize("which", SPECTRUM_ENDS)
@pytest.mark.parametrize("kind", ["random", "repeated", "graded", "zero"])
def test_the_dense_solver_with_few_and_with_many_vectors(kind, which):
    values = np.random.default_rng(0).standard_normal(560)
    spectrum = {"random": values, "repeated": values.round(), "graded": 0.9 ** np.arange(560), "zero": 0 * values}[kind]
    matrix = make_matrix_with_spectrum(spectrum)
    for k in (100, 200):  # The QL iteration, and divide and conquer.
        assert_eigenpairs(nystep.eigs(matrix, k, which=which), matrix, spectrum, which)


def test_a_result_survives_pickling(hub_graph):
    result = nystep.eigs(hub_graph[0])
    copy = pickle.loads(pickle.dumps(result))
    assert copy.passes == result.passes and compute_sine_squared(copy.vectors, result.vectors) < 1e-25


def test_the_example_recovers_its_manifold_coordinates(tmp_path):
    example = Path(__file__).parents[3] / "examples/python/spectral_embedding.py"
    output = subprocess.check_output([sys.executable, example, "--points=20000"], cwd=tmp_path, text=True)
    assert min(map(float, re.search(r"axes: (\S+) and (\S+)", output).groups())) > 0.95
    assert (tmp_path / "spectral_embedding.png").read_bytes().startswith(b"\x89PNG")


def test_the_manuals_python_runs():
    page = (Path(__file__).parents[3] / "docs/eigen.md").read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(blocks) == 5
    exec("\n".join(blocks), {})


def test_the_manuals_c_runs(tmp_path):
    root = Path(__file__).parents[3]
    (body,) = re.findall(r"```c\n(.*?)```", (root / "docs/eigen.md").read_text("utf-8"), re.DOTALL)
    source = f"#include <stdio.h>\n#include <nystep.h>\nint main(void) {{\n{body}}}\n"
    flags = ["-Wall", "-Werror", f"-I{root / 'include'}", LIBRARY, f"-Wl,-rpath,{LIBRARY.parent}"]
    subprocess.run(["cc", "-xc", "-", "-xnone", *flags, "-o", tmp_path / "eigs"], input=source, text=True, check=True)
    assert subprocess.check_output([tmp_path / "eigs"], text=True).startswith("-1.414214 after")
