"""Times `nystep.svds` against SciPy's svds with ARPACK and with PROPACK, on one thread."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse.linalg
from threadpoolctl import threadpool_limits

import nystep
from eigen_problems import create_ratings, load_matrix
from timing import Benchmark, measure_medians

TOL = 1e-8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="further matrices (.mtx, .graph, .obj)")
    parser.add_argument("-k", type=int, nargs="+", default=[1, 6, 32])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    matrices = {
        "ratings": create_ratings(25_000)[5000:, :5000],
        "dense": np.random.default_rng(0).standard_normal((4000, 1000)) / np.arange(1, 1001) ** 0.5,
    } | {path.stem: load_matrix(path) for path in arguments.files}
    print("| Matrix | Shape | k | svds, ms | ARPACK | PROPACK | Ratio |")
    for name, matrix in matrices.items():
        for k in arguments.k:
            # SciPy squares its tolerance.
            run_scipy = partial(scipy.sparse.linalg.svds, matrix, k, tol=TOL**0.5, rng=0)
            solvers = {
                "svds": partial(nystep.svds, matrix, k, tol=TOL, threads=1),
                "ARPACK": partial(run_scipy, solver="arpack"),
                "PROPACK": partial(run_scipy, solver="propack", maxiter=max(300, 20 * k)),
            }
            with threadpool_limits(1):
                expected, *others = (np.sort(solve()[1]) for solve in solvers.values())
                np.testing.assert_allclose(others, [expected] * 2, rtol=1e-6)
                benchmarks = {key: Benchmark(solve) for key, solve in solvers.items()}
                seconds = measure_medians(benchmarks, arguments.rounds, delay=0)
            times = " | ".join(f"{1e3 * median:.1f}" for median in seconds.values())
            ratio = min(seconds["ARPACK"], seconds["PROPACK"]) / seconds["svds"]
            print(f"| {name} | {matrix.shape} | {k} | {times} | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
