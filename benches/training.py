"""Trains each job with `clean` and with tuned baselines, and writes tables and plots.

Each finished run is added to the journal, so an interrupted command resumes.
"""

import argparse
import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from train import data, report
from train.jobs import JOBS
from train.optimizers import TITLES
from train.runs import DEFAULT_JOURNAL, Journal
from train.study import Row, run_study


def run_jobs(journal: Journal, optimizers: list[str], names: list[str]) -> dict[str, list[Row]]:
    return {name: run_study(journal, JOBS[name], optimizers) for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--optimizers", nargs="+", choices=TITLES, default=list(TITLES), help="adamw always runs")
    parser.add_argument("--out", type=Path, default=Path("target/training"), help="default: %(default)s")
    parser.add_argument("--journal", type=Path, default=DEFAULT_JOURNAL, help="default: %(default)s")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="jobs that run at once, on a thread each")
    arguments = parser.parse_args()
    if arguments.workers < 1:
        parser.error("--workers must be at least 1")
    names = [name for name in JOBS if name in arguments.jobs]
    if missing := {JOBS[name].package for name in names} & data.find_missing_packages():
        parser.error(f"install the data first: apt-get install {' '.join(sorted(missing))}")
    arguments.out.mkdir(parents=True, exist_ok=True)

    # A job follows the one whose settings it starts from, in the same process.
    chains: dict[str, list[str]] = {}
    for name in names:
        root = name
        while parent := JOBS[root].parent:
            root = parent
        chains.setdefault(root, []).append(name)
    # glibc would return each step's activations to the kernel, and fault them in again on the next.
    os.environ |= {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**30)}
    os.environ |= {"TOKENIZERS_PARALLELISM": "false"}
    run = functools.partial(run_jobs, Journal(arguments.journal), arguments.optimizers)
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
        rows_by_job = {name: rows for chain in pool.map(run, chains.values()) for name, rows in chain.items()}
    report.write_report({name: rows_by_job[name] for name in names}, arguments.out)
    print(f"Wrote results.md and the plots in {arguments.out}")


if __name__ == "__main__":
    main()
