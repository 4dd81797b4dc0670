"""Times the stream, `nystrom` and the `stiefel` rule, each interleaved with its baselines."""

from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import numpy as np
import scipy.linalg
import torch

import nystep
from timing import Benchmark, measure_medians

# geoopt decorates its helpers with TorchScript, which PyTorch has dropped. They run as plain Python.
with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
    import geoopt

RNG = np.random.default_rng(0)


def print_times(title: str, steps: Mapping[str, Callable[[], object]], round_count: int, step_count: int = 1) -> None:
    medians = measure_medians({name: Benchmark(step, step_count) for name, step in steps.items()}, round_count)
    print(title, *(f"{name} {1e3 * step_count * seconds:.2f} ms" for name, seconds in medians.items()), sep=" | ")


def time_stream(sample_count: int, n: int, k: int) -> None:
    samples = RNG.standard_normal((sample_count, n)) / np.arange(1, n + 1) ** 0.5

    def run_stream() -> object:
        stream = nystep.Stream(n, k)
        stream.push_samples(samples)
        return stream.read()

    def run_incremental_svd() -> object:
        """The update of scikit-learn's IncrementalPCA, which keeps only k directions."""
        factor = np.zeros((k, n))
        for batch in np.array_split(samples, sample_count // 100):
            _, values, vectors = scipy.linalg.svd(np.vstack([factor, batch]), full_matrices=False, check_finite=False)
            factor = values[:k, None] * vectors[:k]
        return factor

    print_times(
        f"stream, {sample_count} samples of {n}, k={k}",
        {"nystep": run_stream, "incremental SVD": run_incremental_svd},
        3,
    )


def time_nystrom(rows: int, columns: int, rank: int) -> None:
    matrix = torch.randn(rows, columns)

    def run_algorithm_2() -> object:
        test_matrix = torch.linalg.qr(torch.randn(rows, rank)).Q
        sketch = matrix @ (matrix.T @ test_matrix)
        sketch += 1e-7 * sketch.norm() * test_matrix
        factor = torch.linalg.solve_triangular(
            torch.linalg.cholesky(test_matrix.T @ sketch).T, sketch, upper=True, left=False
        )
        return torch.linalg.svd(factor, full_matrices=False)

    steps = {"nystep": lambda: nystep.nystrom(matrix.numpy(), rank), "Algorithm 2 in PyTorch": run_algorithm_2}
    print_times(f"nystrom, {rows}×{columns} f32, rank {rank}", steps, 5)


def time_stiefel(rows: int, columns: int, step_count: int) -> None:
    initial_weights, gradient = torch.nn.init.orthogonal_(torch.empty(rows, columns)), torch.randn(rows, columns)
    optimizer = nystep.Optimizer({"x": initial_weights.numpy().copy()}, rule="stiefel")

    def bind_geoopt(manifold: Any) -> Callable[[], object]:
        weights = geoopt.ManifoldParameter(initial_weights.clone(), manifold=manifold)
        weights.grad = gradient
        return geoopt.optim.RiemannianAdam([weights], lr=0.01).step  # type: ignore[no-any-return]

    steps = {
        "nystep": lambda: optimizer.step({"x": gradient.numpy()}, lr=0.01),
        "geoopt, QR": bind_geoopt(geoopt.EuclideanStiefel()),
        "geoopt, Cayley": bind_geoopt(geoopt.CanonicalStiefel()),
    }
    print_times(f"stiefel, {step_count} steps on {rows}×{columns}", steps, 3, step_count)


if __name__ == "__main__":
    time_stream(5000, 200, 6)
    time_stream(1000, 10_000, 6)
    time_nystrom(768, 3072, 32)
    time_nystrom(8192, 8192, 32)
    time_stiefel(64, 16, 100)
    time_stiefel(2048, 128, 2)
    time_stiefel(768, 768, 2)
