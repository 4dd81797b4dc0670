"""Times `nystep.eigs` against SciPy's eigsh, with and without shift-invert, its lobpcg, and PRIMME.

Every baseline runs once in each of its settings, and times out at the best time so far. The fastest then
alternates with `eigs`, and the medians are compared. PRIMME is skipped unless it is installed. With one thread the
times are the process's CPU time, and with more they are wall-clock times.
"""

import argparse
import contextlib
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg
from threadpoolctl import ThreadpoolController

import nystep
from eigen_problems import PROBLEMS, convert_for_smallest, load_matrix
from timing import SPIN_TIMEOUT

try:
    import primme
except ImportError:
    primme = None

TOL = 1e-8
MAX_FACTORISED_ORDER = 50_000
BLAS = ThreadpoolController()


@dataclass(frozen=True)
class Case:
    matrix: Any
    k: int
    which: str
    max_threads: int

    @cached_property
    def norm(self) -> float:
        """An upper bound on the magnitude of the eigenvalues."""
        return float(abs(self.matrix).sum(axis=1).max())

    def read_clock(self) -> float:
        return time.process_time() if self.max_threads == 1 else time.perf_counter()


@dataclass(frozen=True)
class Baseline:
    name: str
    thread_count: int
    solve: Callable[[Any], tuple[Any, Any]]
    """Its argument turns a function of a block into a `LinearOperator` that can time out."""

    @property
    def label(self) -> str:
        return f"{self.name}/{self.thread_count}"


def create_baselines(case: Case, values: Any) -> Iterator[Baseline]:
    """Each is asked for residuals of TOL times the eigenvalue, or more: PRIMME's are relative to the norm."""
    matrix, k, which = case.matrix, case.k, case.which
    initial_vectors = np.random.default_rng(0).standard_normal((matrix.shape[0], k))
    common = {"tol": TOL, "v0": initial_vectors[:, 0]}
    # A caller knows that a matrix is semidefinite, or else can compute the bound.
    sigma = case.norm * (1 + 1e-10 if which == "LA" else -1e-10 if values[0] > -1e-10 * case.norm else -1 - 1e-10)

    def bind_eigsh(basis_size: int | None) -> Callable[[Any], Any]:
        return lambda wrap: scipy.sparse.linalg.eigsh(wrap(matrix.__matmul__), k, which=which, ncv=basis_size, **common)

    def bind_shift_invert(**splu_options: Any) -> Callable[[Any], Any]:
        def solve(wrap: Any) -> Any:
            shifted = sp.csc_array(matrix - sigma * sp.eye_array(matrix.shape[0]))
            factor = scipy.sparse.linalg.splu(shifted, **splu_options)
            return scipy.sparse.linalg.eigsh(matrix, k, sigma=sigma, OPinv=wrap(factor.solve), **common)

        return solve

    def bind_primme(**options: Any) -> Callable[[Any], Any]:
        return lambda wrap: primme.eigsh(wrap(matrix.__matmul__), k, which=which, tol=TOL, **options)

    def run_lobpcg(wrap: Any) -> Any:
        tol = max(TOL * abs(values[-1]), 1e-14 * case.norm)
        return scipy.sparse.linalg.lobpcg(
            wrap(matrix.__matmul__), initial_vectors.copy(), tol=tol, maxiter=10_000, largest=which == "LA"
        )

    solvers = {"eigsh": bind_eigsh(None), f"eigsh ncv={2 * k + 28}": bind_eigsh(2 * k + 28)}
    # The factor of a large graph can take minutes, and cannot time out.
    if sp.issparse(matrix) and matrix.shape[0] <= MAX_FACTORISED_ORDER:
        symmetric = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
        solvers["eigsh sigma symmetric"] = bind_shift_invert(**symmetric)
        solvers["eigsh sigma"] = bind_shift_invert()
    if primme:
        solvers["PRIMME"] = bind_primme()
        solvers["PRIMME JDQMR"] = bind_primme(method="PRIMME_DEFAULT_MIN_TIME")
        solvers["PRIMME block 4"] = bind_primme(maxBlockSize=4)
    solvers["lobpcg"] = run_lobpcg
    for count in sorted({case.max_threads, 1}, reverse=True):
        yield from (Baseline(name, count, solve) for name, solve in solvers.items())


def time_baseline(baseline: Baseline, case: Case, timeout: float) -> tuple[float, Any]:
    """The seconds and the eigenpairs, or infinity and None if it takes longer than `timeout`."""
    start_time = case.read_clock()

    def create_operator(function: Callable[[Any], Any]) -> Any:
        def multiply(block: Any) -> Any:
            if case.read_clock() > start_time + timeout:
                raise TimeoutError
            return function(block)

        product = multiply if np.isfinite(timeout) else function
        return scipy.sparse.linalg.LinearOperator(case.matrix.shape, product, matmat=product, dtype=float)

    timeout_errors = (TimeoutError, primme.PrimmeError) if primme else (TimeoutError,)
    with (
        BLAS.limit(limits=baseline.thread_count),
        contextlib.suppress(*timeout_errors),
        warnings.catch_warnings(action="ignore"),
    ):
        start_time = case.read_clock()
        pairs = baseline.solve(create_operator)
        return case.read_clock() - start_time, pairs
    return float("inf"), None


def format_comparison(case: Case, arguments: argparse.Namespace) -> str:
    def time_eigs() -> tuple[float, nystep.Eigenpairs]:
        time.sleep(SPIN_TIMEOUT if case.max_threads > 1 else 0)
        start_time = case.read_clock()
        pairs = nystep.eigs(case.matrix, case.k, which=case.which, tol=TOL, threads=case.max_threads)
        return case.read_clock() - start_time, pairs

    first_seconds, pairs = time_eigs()
    timeout = arguments.timeout_factor * first_seconds
    fastest = None
    for baseline in create_baselines(case, pairs.values):
        if any(fnmatch(baseline.label, pattern) for pattern in arguments.baselines):
            seconds, baseline_pairs = time_baseline(baseline, case, timeout)
            # A baseline that misses an eigenvalue is excluded.
            if seconds < timeout and np.allclose(
                np.sort(baseline_pairs[0]), np.sort(pairs.values), 1e-6, 1e-13 * case.norm
            ):
                timeout, fastest = seconds, baseline
    eigs_times, baseline_times = [], []
    for _ in range(arguments.rounds):
        eigs_times.append(time_eigs()[0])
        baseline_times.append(time_baseline(fastest, case, float("inf"))[0] if fastest else timeout)
    eigs_median, baseline_median = statistics.median(eigs_times), statistics.median(baseline_times)
    label, bound = (fastest.label, "") if fastest else ("none finished", "> ")
    comparison = f"{label} | {bound}{1e3 * baseline_median:.1f} | {bound}{baseline_median / eigs_median:.1f}"
    return f"{1e3 * eigs_median:.1f} | {pairs.passes} | {comparison}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "problems",
        nargs="*",
        default=list(PROBLEMS),
        help=f"files (.mtx, .graph, .obj), or any of {', '.join(PROBLEMS)}",
    )
    parser.add_argument("-n", type=float, default=1e4, help="the order; `kernel` takes 8n² bytes")
    parser.add_argument("-k", type=int, nargs="+", default=[1, 6, 32])
    parser.add_argument("--which", nargs="+", choices=["LA", "SA"], default=["LA", "SA"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--timeout-factor",
        type=float,
        default=20,
        help="a baseline's timeout, as a multiple of eigs's time",
    )
    parser.add_argument("--peers", dest="baselines", nargs="+", default=["*"], help="patterns of NAME/THREADS")
    arguments = parser.parse_args()
    print("| Matrix | n | End | k | ms | Passes | Fastest baseline/threads | ms | Ratio |")
    for name in arguments.problems:
        matrix = PROBLEMS[name](int(arguments.n)) if name in PROBLEMS else load_matrix(Path(name))
        for which, k in itertools.product(arguments.which, arguments.k):
            case = Case(convert_for_smallest(matrix) if which == "SA" else matrix, k, which, arguments.threads)
            row = f"{Path(name).stem} | {matrix.shape[0]} | {which} | {k} | {format_comparison(case, arguments)}"
            print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
