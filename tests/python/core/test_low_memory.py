"""Under any address-space limit, a call succeeds or returns NYS_OUT_OF_MEMORY. It never aborts."""

import pytest

from native import ROOT, WARNING_FLAGS, run_command
from nystep._library import LIBRARY

OPTIMIZER_SCENARIOS = ["create", "add", "partition", "set", "describe", "step", "threaded-step", "save", "load"]
EIGENSOLVER_SCENARIOS = ["eigs", "threaded-eigs", "nystrom", "second-eigs", "stream"]
EIGENSOLVER_SCENARIOS += ["shift-invert", "svds"]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    output = tmp_path_factory.mktemp("low_memory") / "program"
    run_command(
        "cc", "-std=c99", *WARNING_FLAGS, f"-I{ROOT}/include", ROOT / "tests/c/low_memory.c", LIBRARY, "-o", output
    )
    return output


@pytest.mark.parametrize("scenario", OPTIMIZER_SCENARIOS + EIGENSOLVER_SCENARIOS)
def test_low_memory_returns_a_status_and_the_call_can_be_retried(program, scenario, tmp_path):
    run_command(program, scenario, tmp_path / "checkpoint")
