"""Single-vector Lanczos, inexact operators, and the inputs of PyTorch and JAX."""

import re
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from jax.experimental import sparse as jax_sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator, eigsh

import nystep
from matrices import (
    assert_eigenpairs,
    make_grid_laplacian,
    make_matrix_with_spectrum,
    make_random_graph,
    select_eigenvalues,
)

SPECTRUM_ENDS = ["largest", "smallest", "magnitude"]


@pytest.mark.parametrize("seed", range(16))
def test_random_spectra_with_single_vectors(seed):
    rng = np.random.default_rng(seed)
    n, which, dtype = rng.integers(200, 700), rng.choice(SPECTRUM_ENDS), rng.choice([np.float32, np.float64])
    distinct = rng.standard_normal(rng.choice([2, 5, 100, 10 * n])) ** rng.choice([1, 2, 3]) + rng.choice([0, 3, -100])
    spectrum = rng.choice(distinct, n) * 10.0 ** rng.integers(-8, 8)
    matrix = make_matrix_with_spectrum(spectrum, seed)
    for operand, k in ((matrix.astype(dtype), 1), (aslinearoperator(matrix.astype(dtype)), rng.integers(1, 12))):
        assert_eigenpairs(nystep.eigs(operand, k, which=which, seed=seed), matrix, spectrum, which)


@pytest.mark.parametrize(("convert", "which"), [(sp.csr_array, "magnitude"), (aslinearoperator, "smallest")])
def test_a_long_single_vector_run(convert, which):
    """It has more steps than the solver stores vectors."""
    matrix, spectrum = make_grid_laplacian(*((210, 200) if convert is sp.csr_array else (70, 61)))
    result = nystep.eigs(convert(matrix), 1, which=which, factor_memory=0)
    assert_eigenpairs(result, matrix, spectrum, which)
    assert 200 < result.passes <= result.products < result.passes + 8


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("tol", [1e-4, 1e-8])
@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize("leading", [[100, 30, 10, 3, 2], [1.2, 1.15, 1.1, 1.05, 1.02]], ids=["outliers", "close"])
def test_single_vectors_lose_no_copy_of_an_eigenvalue(leading, position, tol, sign):
    values = np.multiply(leading, sign ** np.arange(5))
    spectrum = np.r_[values, values[position], np.linspace(-0.5, 0.9, 1000)]
    matrix, which = sp.diags_array(spectrum), "largest" if sign == 1 else "magnitude"
    for seed in range(2):
        for operand in (aslinearoperator(matrix), matrix):
            result = nystep.eigs(operand, 5, which=which, tol=tol, seed=seed, block_size=1)
            assert_eigenpairs(result, matrix, spectrum, which, tol)
        shifted = sp.diags_array(1 / spectrum + 1)
        nearest = nystep.eigs(shifted, 5, sigma=1, tol=tol, seed=seed).values
        np.testing.assert_allclose(nearest, 1 / select_eigenvalues(spectrum, 5, "magnitude") + 1, rtol=tol)


@pytest.mark.parametrize("which", ["largest", "magnitude"])
@pytest.mark.parametrize("k", [2, 8, 40])
def test_delayed_reorthogonalisation_needs_no_fallback(k, which):
    matrix = make_random_graph(1500)
    result = nystep.eigs(matrix, k, which=which, block_size=1)
    expected = eigsh(matrix, k + 4, which="LA" if which == "largest" else "LM", rng=0)[0]
    assert_eigenpairs(result, matrix, expected, which)
    assert result.products < result.passes + 8


@pytest.mark.parametrize(("options", "column_count"), [({}, 1), ({"block_size": 8}, 8), ({"max_passes": 99}, 8)])
def test_the_block_size_follows_the_options(options, column_count):
    matrix, counts = make_random_graph(1000), set()

    def multiply(block):
        counts.add(block.shape[1])
        return matrix @ block

    nystep.eigs(LinearOperator(matrix.shape, None, matmat=multiply, dtype=float), 3, **options)
    assert counts == {column_count}


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("convert", [sp.csr_array, sp.csr_array.toarray, aslinearoperator])
def test_single_vectors_obey_max_passes_and_can_be_cancelled(convert, k):
    matrix, spectrum = make_grid_laplacian(25, 22)
    assert_eigenpairs(nystep.eigs(convert(matrix), k, block_size=1, max_passes=999), matrix, spectrum)
    for error, options in ((nystep.NotConvergedError, {"max_passes": 20}), (nystep.CancelledError, {"progress": bool})):
        with pytest.raises(error) as caught:
            nystep.eigs(convert(matrix), k, block_size=1, **options)
        result = caught.value.result
        assert result.passes <= 20
        expected = np.linalg.norm(matrix @ result.vectors - result.vectors * result.values, axis=0)
        np.testing.assert_allclose(result.residuals, expected, rtol=1e-6)


def create_hessian(autocast=False):
    """Returns the parameters of a small network, its Hessian-vector product, and its Hessian without autocast."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(12, 24), torch.nn.Tanh(), torch.nn.Linear(24, 5))
    params, inputs = list(model.parameters()), torch.rand(64, 12)

    def create_product(autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = torch.nn.functional.cross_entropy(model(inputs), inputs[:, :5].argmax(1))
        grads = torch.autograd.grad(loss, params, create_graph=True)
        return lambda vectors, **options: torch.autograd.grad(grads, params, vectors, retain_graph=True, **options)

    sizes = [param.numel() for param in params]
    identity = torch.eye(sum(sizes)).split(sizes, dim=1)
    unit_vectors = [part.reshape(-1, *param.shape) for part, param in zip(identity, params, strict=True)]
    hessian = torch.cat([part.flatten(1) for part in create_product(False)(unit_vectors, is_grads_batched=True)], 1)
    return params, create_product(autocast), hessian.double().numpy()


@pytest.mark.parametrize("which", ["LA", "SA"])
def test_a_hessian_takes_no_more_products_than_eigsh(which):
    params, multiply, hessian = create_hessian()
    vectors = []
    operator = LinearOperator(hessian.shape, lambda x: vectors.append(x) or hessian @ x, dtype=float)
    expected = eigsh(operator, 1, which=which, tol=1e-4, rng=0)[0]
    result = nystep.eigs(multiply, 1, like=params, which=which, tol=1e-4)
    np.testing.assert_allclose(result.values, expected, rtol=1e-4)
    assert result.products <= len(vectors) and isinstance(result.vectors, torch.Tensor)


@pytest.mark.parametrize("block_size", [1, 8])
@pytest.mark.parametrize("k", [1, 4])
def test_a_bf16_hessian_converges_at_a_matching_tolerance(k, block_size):
    params, multiply, hessian = create_hessian(autocast=True)
    result = nystep.eigs(multiply, k, like=params, tol=1e-2, block_size=block_size)
    np.testing.assert_allclose(result.values, np.linalg.eigvalsh(hessian)[: -k - 1 : -1], rtol=1e-2)
    assert result.products < 40 * block_size
    with pytest.raises(nystep.ArgumentError, match="not symmetric.* set tol above"):
        nystep.eigs(multiply, k, like=params, block_size=block_size)


def test_a_loose_tolerance_does_not_admit_an_asymmetric_operator():
    with pytest.raises(nystep.ArgumentError, match="not symmetric"):
        nystep.eigs(aslinearoperator(sp.triu(make_random_graph(500))), 1, tol=1e-2)


def create_padded_bcoo(matrix):
    indices = np.r_[np.transpose(matrix.coords), [matrix.shape]].astype(np.int32)
    return jax_sparse.BCOO((np.r_[matrix.data, np.float32(0)], indices), shape=matrix.shape)


@pytest.fixture(scope="module")
def graph():
    matrix = make_random_graph(300).toarray().astype(np.float32)
    return matrix, np.linalg.eigvalsh(matrix.astype(float))[:-4:-1]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "convert",
    [
        lambda matrix: torch.tensor(matrix, requires_grad=True),
        lambda matrix: torch.tensor(matrix).bfloat16(),
        lambda matrix: torch.tensor(matrix).double().to_sparse(),
        lambda matrix: torch.tensor(matrix).to_sparse_csc(),
        lambda matrix: jnp.asarray(matrix.astype(jnp.bfloat16)),
        lambda matrix: create_padded_bcoo(sp.coo_array(matrix)),
        lambda matrix: jax_sparse.BCSR.from_scipy_sparse(sp.csr_array(matrix)),
    ],
)
def test_a_frameworks_array_gives_results_in_that_framework(graph, convert):
    matrix = convert(graph[0])
    values, vectors = nystep.eigs(matrix, 3)
    assert isinstance(vectors, torch.Tensor if isinstance(matrix, torch.Tensor) else jax.Array)
    np.testing.assert_allclose(values, graph[1], rtol=1e-5)
    np.testing.assert_allclose(nystep.eigs(matrix, 3, start=vectors).values, graph[1], rtol=1e-5)
    assert type(nystep.svds(matrix, 1)[0]) is type(vectors)


def test_a_jax_function_of_a_bf16_pytree(graph):
    dtype = jnp.bfloat16
    matrix = jnp.asarray(graph[0], dtype)

    def compute_loss(params):
        vector = jnp.concatenate([params["bias"], params["weights"].ravel()])
        return vector @ matrix @ vector / 2

    params = {"weights": jnp.ones((20, 10), dtype), "bias": jnp.ones(100, dtype)}
    multiply = jax.jit(lambda tangent: jax.jvp(jax.grad(compute_loss), (params,), (tangent,))[1])
    np.testing.assert_allclose(nystep.eigs(multiply, 3, like=params).values, graph[1], rtol=1e-2)


def test_a_function_needs_a_matching_example():
    with pytest.raises(TypeError, match="like must be given"):
        nystep.eigs(lambda vector: vector)
    with pytest.raises(ValueError, match=r"returned the shapes \[\(299,\)\], but like has the shapes \[\(300,\)\]"):
        nystep.eigs(lambda vector: vector[1:], like=np.zeros(300))


def test_the_examples_sharpness_reaches_the_stability_limit(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["sharpness.py", "--steps=500"])
    runpy.run_path(str(Path(__file__).parents[3] / "examples/python/sharpness.py"))
    first, last, limit = map(
        float, re.search(r"from (\S+) to (\S+); 2 / lr is (\S+)", capsys.readouterr().out).groups()
    )
    assert first < limit / 2 and abs(last / limit - 1) < 0.2
    assert (tmp_path / "sharpness.png").read_bytes().startswith(b"\x89PNG")
