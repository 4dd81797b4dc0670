"""Shards and partitioned parameters in real MPI processes, which communicate over the loopback interface."""

import os
import re

import pytest

from native import compile_program, run_command

CHECKS = ["shards", "mesh", "collectives", "nan", "callback", "validation", "partition"]
each_rank_count = pytest.mark.parametrize("rank_count", [2, 3])


def run_mpi(rank_count, *command):
    flags = ["--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo", "--mca", "oob_tcp_if_include", "lo"]
    if os.geteuid() == 0:
        flags.append("--allow-run-as-root")
    # Open MPI counts physical cores, each of which may have two logical processors.
    if 2 * rank_count > len(os.sched_getaffinity(0)):
        flags += ["--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
    return run_command("mpirun", *flags, "--timeout", 240, "-n", rank_count, *command)


@pytest.fixture(scope="module")
def check_program(tmp_path_factory):
    return compile_program("mpicxx", "tests/cpp/distributed.cpp", tmp_path_factory.mktemp("mpi") / "ranks", "-O1")


@each_rank_count
@pytest.mark.parametrize("check", CHECKS)
def test_across_processes(check_program, check, rank_count):
    assert run_mpi(rank_count, check_program, check) == ""


@pytest.mark.parametrize("example", ["shards", "deal"])
def test_an_example_learns_the_same_on_any_number_of_processes(example, tmp_path):
    program = compile_program("mpicc", f"examples/mpi/{example}.c", tmp_path / example, "-O2")
    single_process, *others = (
        [float(loss) for loss in re.findall(r"loss (\S+)", run_mpi(n, program))] for n in (1, 2, 3)
    )
    assert single_process[-1] < 0.1 * single_process[0]
    assert others == [pytest.approx(single_process, rel=1e-4)] * 2
