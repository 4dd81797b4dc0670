"""State that release 0.1.0 saved keeps its rules and matrices, whatever a new optimizer infers."""

import copy
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import nystep
from jax_support import clear_records
from native import ROOT, run_command
from role_runs import CONTINUED_STEPS, JAX_AXIS_SHAPES, CheckpointRun, JaxRun, StateDictRun, iterate_runs

DIRECTORY = ROOT / "tests/fixtures/release-0.1.0/roles"
RUNS = {file_name: (run_type, keywords) for file_name, run_type, keywords in iterate_runs()}
# Relative. It allows for the rounding errors of other instruction sets.
TOLERANCE = 1e-3


def check_continuation(resumed: Any, file_name: str) -> None:
    expected = load_file(DIRECTORY / "expected.safetensors")
    for name, actual in resumed.run_steps(CONTINUED_STEPS).items():
        expected_change = expected[f"{file_name}/{name}"]
        assert np.linalg.norm(actual - expected_change) < TOLERANCE * np.linalg.norm(expected_change), name


@pytest.mark.parametrize("file_name", RUNS)
def test_a_released_state_continues_and_can_be_saved_again(file_name: str, tmp_path: Path) -> None:
    run_type, keywords = RUNS[file_name]
    loaded = run_type(**keywords)
    loaded.load_state(DIRECTORY / file_name)
    loaded.save_state(tmp_path / file_name)
    check_continuation(loaded, file_name)
    reloaded = run_type(**keywords)
    reloaded.load_state(tmp_path / file_name)
    check_continuation(reloaded, file_name)


@pytest.mark.parametrize(("file_name", "has_names"), [("torch-muon.pt", False), ("torch-muon-unnamed.pt", True)])
def test_a_released_state_dict_replaces_the_options_that_it_lacks(file_name: str, has_names: bool) -> None:
    resumed = StateDictRun(has_names, rule="clean-polar")
    resumed.load_state(DIRECTORY / file_name)
    check_continuation(resumed, file_name)


@pytest.mark.parametrize("rule", ["muon", "clean"])
def test_the_upgrade_options_give_the_released_layout(rule: str) -> None:
    """A target with fixed shapes, as in torch.distributed.checkpoint, needs them."""
    upgraded = StateDictRun(rule=rule, rank=2, role="hidden", infer_stacks=False, boost=True)
    upgraded.run_steps(range(4))
    check_continuation(upgraded, f"torch-{rule}.pt")


def test_an_explicit_role_that_contradicts_the_checkpoint_is_rejected() -> None:
    with pytest.raises(nystep.Error, match='"embed.weight" was saved with rule "muon", but has "adamw"'):
        CheckpointRun(rule="muon", role="auto").load_state(DIRECTORY / "checkpoint-muon.safetensors")


def test_a_checkpoint_supplies_momentum_bits_unless_it_is_explicit(tmp_path: Path) -> None:
    original = CheckpointRun(rule="muon", momentum_bits=4)
    original.run_steps(range(4))
    original.save_state(tmp_path / "checkpoint")
    resumed = CheckpointRun(rule="muon")
    resumed.load_state(tmp_path / "checkpoint")
    for name, weights in resumed.optimizer.params.items():
        weights[...] = original.optimizer.params[name]
    resumed.optimizer = copy.deepcopy(resumed.optimizer)
    np.testing.assert_equal(resumed.run_steps(CONTINUED_STEPS), original.run_steps(CONTINUED_STEPS))
    with pytest.raises(nystep.Error, match="no tensor"):
        CheckpointRun(rule="muon", momentum_bits=32).load_state(tmp_path / "checkpoint")


def test_pack_and_unpack_keep_the_layout_of_a_released_or_a_new_state() -> None:
    released = JaxRun(JAX_AXIS_SHAPES, rule="muon")
    released.load_state(DIRECTORY / "jax-axes-muon.pickle")
    new = JaxRun(JAX_AXIS_SHAPES, rule="muon")
    new.run_steps(range(2))
    for each, expected_shape in [(released, (12, 3, 4)), (new, (12, 12))]:
        arrays = each.transformation.unpack(each.state, each.params)
        assert arrays["attn/wq"]["momentum"].shape == expected_shape
        jax.tree.map(
            np.testing.assert_array_equal, each.transformation.pack(arrays, each.params), clear_records(each.state)
        )


def test_a_released_libtorch_archive_continues(tmp_path: Path) -> None:
    torch_directory = Path(torch.__file__).parent
    library = Path(nystep._library.LIBRARY).resolve()
    (tmp_path / "libnystep.so.0").symlink_to(library)
    includes = [ROOT / "include", torch_directory / "include", torch_directory / "include/torch/csrc/api/include"]
    flags = [f"-isystem{directory}" for directory in includes]
    flags += [f"-L{torch_directory / 'lib'}", f"-Wl,-rpath,{torch_directory / 'lib'}:{tmp_path}"]
    source = ROOT / "tests/cpp/libtorch_release.cpp"
    run_command(
        "g++", "-std=c++20", source, library, *flags, "-ltorch", "-ltorch_cpu", "-lc10", "-o", "resume", cwd=tmp_path
    )
    output = run_command(
        tmp_path / "resume", "load", DIRECTORY / "libtorch-muon.pt", env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    expected = np.loadtxt(DIRECTORY / "libtorch-expected.txt")
    assert np.linalg.norm(np.array(output.split(), float) - expected) < TOLERANCE * np.linalg.norm(expected)
