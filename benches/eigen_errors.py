"""Plots each method's error against its passes over a graph, for the three leading eigenvectors."""

import argparse
import warnings
from typing import Any

import matplotlib
import numpy as np
import scipy.io
import scipy.sparse as sp
from matplotlib.figure import Figure
from scipy.sparse.linalg import lobpcg

import nystep
from eigen_problems import create_network

K, SEEDS = 3, range(3)


def run_eigs(matrix: Any, max_passes: int, **options: Any) -> tuple[int, Any]:
    try:
        result = nystep.eigs(matrix, K, tol=0, max_passes=max_passes, **options)
    except nystep.NotConvergedError as error:
        result = error.result
    return result.passes, result.vectors


def run_lobpcg(matrix: Any, max_passes: int, seed: int) -> tuple[int, Any]:
    calls: list[None] = []

    def multiply(block: Any) -> Any:
        calls.append(None)
        return matrix @ block

    initial_vectors = np.random.default_rng(seed).standard_normal((matrix.shape[0], K))
    with warnings.catch_warnings(action="ignore"):
        vectors = lobpcg(multiply, initial_vectors, tol=1e-14, maxiter=max_passes - 3)[1]
    return len(calls), vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matrix", help="a Matrix Market file; the default is a random graph of 2,000 vertices")
    parser.add_argument("--steps", type=float, nargs="+", default=[1, 3], help="the c of DSRG's c/t")
    parser.add_argument("--output", default="docs/eigen-errors.svg")
    arguments = parser.parse_args()
    matrix = sp.csr_array(scipy.io.mmread(arguments.matrix), dtype=float) if arguments.matrix else create_network(2000)
    expected = np.linalg.eigh(matrix.toarray())[1][:, -K:]

    short_budgets, long_budgets = [4, 6, 8, 11, 14, 18, 23, 29, 36], [4, 12, 40, 130, 400, 1300]
    methods: dict[str, tuple[list[int], Any, dict[str, Any]]] = {
        "auto": (short_budgets, run_eigs, {}),
        "SciPy lobpcg": (short_budgets, run_lobpcg, {}),
        "dsrg": (long_budgets, run_eigs, {"method": "dsrg"}),
        **{f"dsrg, step={c:g}": (long_budgets, run_eigs, {"method": "dsrg", "step": c}) for c in arguments.steps},
    }
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="passes over the matrix", ylabel="sin² of the largest principal angle")
    for name, (budgets, solve, options) in methods.items():
        points = []
        for budget in budgets:
            runs = [solve(matrix, budget, seed=seed, **options) for seed in SEEDS]
            errors = [np.linalg.norm(vectors - expected @ (expected.T @ vectors), 2) ** 2 for _, vectors in runs]
            points.append((np.median([passes for passes, _ in runs]), np.median(errors)))
        print(name, *(f"{passes:.0f}: {error:.1e}" for passes, error in points), sep="  ", flush=True)
        axes.loglog(*zip(*points, strict=True), marker=".", label=name)
    axes.set_ylim(1e-10, 2)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nystep"}):
        figure.savefig(arguments.output, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
