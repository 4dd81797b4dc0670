"""`sigma`, SciPy's names for `which`, and the automatic choice of shift-invert."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator, eigsh
from scipy.sparse.linalg._eigen.arpack.tests import test_arpack
from scipy.spatial import KDTree

import nystep
from matrices import assert_eigenpairs, load_public_matrix, make_grid_laplacian, make_laplacian, make_random_graph

SCIPY_NAMES = ["LM", "SM", "LA", "SA", "BE"]


def assert_selected(result, matrix, expected, rtol=1e-8):
    values, vectors = result[0], result[1].astype(float)
    norm, is_f32 = abs(matrix).sum(axis=1).max(), result[1].dtype == np.float32
    floor = (1e-6 if is_f32 else 2e-13) * norm
    np.testing.assert_allclose(np.sort(values), np.sort(expected), rtol=rtol, atol=floor)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(values)), atol=1e-5 if is_f32 else 1e-12)
    residuals = np.linalg.norm(matrix @ vectors - vectors * values, axis=0)
    assert (residuals <= np.maximum(1.05 * rtol * abs(values), floor)).all()
    np.testing.assert_allclose(result.residuals, residuals, rtol=0.01, atol=floor)


def select_nearest(spectrum, k, sigma):
    return spectrum[np.argsort(abs(spectrum - sigma))[:k]]


@pytest.mark.parametrize("sigma", [None, 0.5])
@pytest.mark.parametrize("convert", [sp.csr_array, aslinearoperator, np.asarray])
@pytest.mark.parametrize("which", SCIPY_NAMES)
@pytest.mark.parametrize("type_code", ["f", "d"])
def test_scipys_standard_symmetric_cases(monkeypatch, type_code, which, convert, sigma):
    def adapt_eigsh(matrix, k, which, sigma, tol, **_):
        return nystep.eigs(matrix, k, which=which, sigma=sigma, tol=tol)

    monkeypatch.setattr(test_arpack, "eigsh", adapt_eigsh)
    standard_case = test_arpack.SymmetricParams().real_test_cases[0]
    test_arpack.eval_evec(True, standard_case, type_code, 2, which, sigma=sigma, mattype=convert)


@pytest.mark.parametrize("sigma", [None, 3.1])
@pytest.mark.parametrize("convert", [sp.csr_array, sp.csr_array.toarray, aslinearoperator])
@pytest.mark.parametrize("which", SCIPY_NAMES)
def test_scipys_names_select_what_they_do_in_eigsh(which, convert, sigma):
    matrix, spectrum = make_grid_laplacian(19, 16)
    expected = spectrum[test_arpack.argsort_which(spectrum, "d", 5, which, sigma)]
    assert_selected(nystep.eigs(convert(matrix), 5, which=which, sigma=sigma), matrix, expected)


# With max_passes there is no fallback to the dense solver.
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-8), (np.float32, 1e-5)])
@pytest.mark.parametrize("sigma", [-1e300, 0, 0.37, 4, 7.9, 100])
@pytest.mark.parametrize("k", [1, 12])
def test_the_nearest_eigenvalues_with_their_multiplicity(k, sigma, dtype, rtol):
    """4 is an eigenvalue 40 times, and makes the whole diagonal zero."""
    matrix, spectrum = make_grid_laplacian(40, 40)
    result = nystep.eigs(matrix.astype(dtype), k, sigma=sigma, max_passes=200)
    assert_selected(result, matrix, select_nearest(spectrum, k, max(sigma, 0)), rtol)
    assert (np.diff(abs(result.values - np.clip(sigma, 0, 8))) > -1e-12).all()


@pytest.mark.parametrize("convert", [sp.csc_array, sp.csr_array.toarray])
@pytest.mark.parametrize("sigma", [0.0, 1e-9, 0.7])
def test_an_indefinite_matrix_that_needs_pivoting(sigma, convert):
    graph = make_random_graph(400, degree=12)
    expected = select_nearest(np.linalg.eigvalsh(graph.toarray()), 5, sigma)
    assert_selected(nystep.eigs(convert(graph), 5, sigma=sigma, max_passes=200), graph, expected)


@pytest.mark.parametrize("scale", [1e-290, 1e290])
def test_a_shift_is_scale_invariant(scale):
    matrix, spectrum = make_grid_laplacian(30, 31)
    values = nystep.eigs(matrix * scale, 3, sigma=1.1 * scale, max_passes=200).values
    np.testing.assert_allclose(values / scale, select_nearest(spectrum, 3, 1.1), rtol=1e-12)


@pytest.mark.parametrize("options", [{"sigma": 0, "max_passes": 300}, {"which": "smallest"}], ids=["sigma", "auto"])
@pytest.mark.parametrize(("component_count", "k"), [(1, 6), (3, 1), (12, 20), (40, 32)])
def test_a_singular_laplacian(component_count, k, options):
    sizes = 6000 // component_count + 7 * np.arange(component_count)
    paths = [sp.diags_array([np.ones(size - 1)] * 2, offsets=[-1, 1]) for size in sizes]
    laplacian = make_laplacian(sp.block_diag(paths))
    spectrum = np.concatenate([4 * np.sin(np.pi * np.arange(size) / (2 * size)) ** 2 for size in sizes])
    result = nystep.eigs(laplacian, k, **options)
    assert_eigenpairs(result, laplacian, spectrum, "smallest")
    assert result.passes < 500


def test_a_singular_shift_has_no_sides():
    matrix = sp.diags_array(np.arange(5000.0))
    with pytest.raises(nystep.ArgumentError, match="singular: sigma=7e0 is an eigenvalue"):
        nystep.eigs(matrix, 2, sigma=7, which="LA")
    np.testing.assert_allclose(np.sort(nystep.eigs(matrix, 3, sigma=7).values), [6, 7, 8])
    assert not nystep.eigs(sp.csr_array((5000, 5000)), 3, sigma=0).values.any()


@pytest.mark.parametrize("convert", [sp.csr_array, sp.csr_array.toarray])
def test_a_factor_that_does_not_fit_is_an_error_only_with_sigma(convert):
    matrix, spectrum = make_grid_laplacian(600)
    with pytest.raises(nystep.OutOfMemoryError, match=r"needs about \d+ bytes, but factor_memory is 1000"):
        nystep.eigs(convert(matrix), 3, sigma=0, factor_memory=1000)
    iterative, factorised = (
        nystep.eigs(convert(matrix), 3, which="smallest", factor_memory=limit) for limit in (1000, None)
    )
    for result in (iterative, factorised):
        assert_eigenpairs(result, matrix, spectrum, "smallest")
    assert factorised.passes < iterative.passes / 2


@pytest.mark.parametrize("offset", [5, -5])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("k", [1, 6])
def test_the_automatic_shift_is_below_any_spectrum(k, dtype, offset):
    matrix, spectrum = make_grid_laplacian(1000, 6)
    matrix, spectrum = matrix + offset * sp.eye_array(6000), spectrum + offset
    assert_eigenpairs(nystep.eigs(matrix.astype(dtype), k, which="smallest"), matrix, spectrum, "smallest")


def test_a_graph_with_nearly_isolated_vertices():
    points = np.random.default_rng(1).standard_normal((4200, 2))
    distances, nearest = (array[:, 1:] for array in KDTree(points).query(points, 8))
    weights = np.exp(-((distances / (2 * np.median(distances))) ** 2))
    graph = sp.csr_array((weights.ravel(), (np.arange(4200).repeat(7), nearest.ravel())), shape=(4200, 4200))
    laplacian = make_laplacian(graph.maximum(graph.T))
    result = nystep.eigs(laplacian, 12, which="smallest")
    assert_selected(result, laplacian, eigsh(laplacian.tocsc(), 24, sigma=-1e-9, rng=0)[0][:12])
    assert result.passes < 500


def test_an_ill_conditioned_stiffness_matrix():
    matrix = load_public_matrix("bcsstk13.mtx")
    result = nystep.eigs(matrix, 6, which="smallest")
    np.testing.assert_allclose(result.values, eigsh(matrix.tocsc(), 6, sigma=0, rng=0)[0], rtol=1e-7)
    assert result.passes < 500


def test_a_shifted_solve_reports_progress_and_can_be_cancelled():
    (matrix, spectrum), reports = make_grid_laplacian(80, 71), []
    nystep.eigs(matrix, 4, sigma=2.5, progress=reports.append)
    np.testing.assert_allclose(reports[-1].values, select_nearest(spectrum, 4, 2.5), rtol=1e-9)
    with pytest.raises(nystep.CancelledError) as caught:
        nystep.eigs(matrix, 4, sigma=2.5, progress=lambda report: np.isfinite(report.residuals).all())
    assert abs(caught.value.result.values - 2.5).max() < 0.1


def test_a_factorisation_can_be_cancelled():
    """The factor has a dense block of over 5,000 rows, so the first report is due long before it is complete."""
    with pytest.raises(nystep.CancelledError) as caught:
        nystep.eigs(make_random_graph(14_000, degree=16), 2, sigma=0.1, progress=lambda _: True)
    assert np.isinf(caught.value.result.residuals).all()


@pytest.mark.parametrize("sigma", [-1.0, 0.0], ids=["ldlt", "lu"])
def test_a_factor_of_unsorted_repeated_and_unmatched_entries(sigma):
    graph = make_random_graph(400, degree=12)
    matrix = sp.coo_array(make_laplacian(graph) if sigma else graph)
    rng = np.random.default_rng(0)
    # Each entry is stored as two halves, among zeros whose transposes are not stored.
    rows, columns = (np.r_[indices, indices, rng.integers(400, size=300)] for indices in matrix.coords)
    values = np.r_[matrix.data / 2, matrix.data / 2, np.zeros(300)]
    order = np.lexsort((rng.random(len(rows)), rows))
    stored = sp.csr_array((values[order], columns[order], np.searchsorted(rows[order], np.arange(401))), matrix.shape)
    expected = select_nearest(np.linalg.eigvalsh(matrix.toarray()), 5, sigma)
    result = nystep.eigs(stored, 5, sigma=sigma)
    assert_selected(result, matrix, expected)
    assert result.products < 400, "the dense solver ran"


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_laplacian_is_factorised_before_any_lanczos_step(dtype):
    matrix, spectrum = make_grid_laplacian(200, 23)
    result = nystep.eigs(matrix.astype(dtype), 6, which="smallest")
    assert_eigenpairs(result, matrix, spectrum, "smallest")
    assert result.products < 100


def test_a_negative_eigenvalue_that_the_entries_do_not_reveal():
    """The diagonal and the row sums are positive, so a shift of zero is tried first."""
    laplacian, spectrum = make_grid_laplacian(200, 23)
    matrix = sp.block_diag([laplacian, [[1.0, 1.5], [1.5, 1.0]]], format="csr")
    assert_eigenpairs(nystep.eigs(matrix, 4, which="smallest"), matrix, np.r_[spectrum, 2.5, -0.5], "smallest")


def test_both_ends_of_one_eigenspace_are_orthogonal():
    result = nystep.eigs(sp.eye_array(500), 4, which="BE")
    assert_selected(result, sp.eye_array(500), np.ones(4))
