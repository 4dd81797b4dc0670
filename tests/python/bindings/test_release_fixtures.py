"""Files that a release saved load, and continue with that release's results."""

from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import nystep
from capi import ROOT
from jax_meshes import create_mesh, shard_tree
from jax_support import assert_trees_close, run_updates
from release_runs import (
    CONTINUED_STEPS,
    DEFAULT_RANK_OPTIONS,
    STREAM_ORDER,
    Arrays,
    JaxPickleRun,
    Run,
    SampleStreamRun,
    TileStreamRun,
    list_default_rank_runs,
    list_runs,
    make_gradients,
)

DIRECTORY = ROOT / "tests/fixtures/release-0.1.0"
RUNS = dict(list_runs()) | {f"default-rank/{name}": make_run for name, make_run in list_default_rank_runs()}
# Relative to the delta over the continued steps. It allows for the rounding errors of other instruction sets.
TOLERANCE = 1e-3


def read_results(path: Path, stage: str) -> Arrays:
    prefix = f"{path.name}/{stage}/"
    arrays = load_file(path.with_name("expected.safetensors"))
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def check_continuation(run: Run, path: Path) -> None:
    saved = read_results(path, "saved")
    run.restore(path, saved)
    for name, actual in run.get_results().items():
        np.testing.assert_allclose(actual, saved[name], rtol=0, atol=1e-10, err_msg=name)
    run.advance(CONTINUED_STEPS)
    check_results(run, path)


def check_results(run: Run, path: Path) -> None:
    saved = read_results(path, "saved")
    expected = read_results(path, "continued")
    results = run.get_results()
    np.testing.assert_array_equal(results.pop("counts"), expected["counts"])
    for name, actual in results.items():
        assert np.linalg.norm(actual - expected[name]) < TOLERANCE * np.linalg.norm(expected[name] - saved[name]), name


@pytest.mark.parametrize("file_name", RUNS)
def test_a_released_file_loads_and_continues(file_name: str) -> None:
    check_continuation(RUNS[file_name](), DIRECTORY / file_name)


def test_a_checkpoint_of_format_2_loads_and_continues() -> None:
    path = ROOT / "tests/fixtures/format-2/stream-tiles.safetensors"
    with safe_open(path, "np") as file:
        assert file.metadata()["nystep_format"] == "2"
    check_continuation(TileStreamRun(), path)


def test_a_jax_state_with_the_released_default_rank_works_in_every_method() -> None:
    path = DIRECTORY / "default-rank/jax-clean.pickle"
    run = JaxPickleRun("clean", DEFAULT_RANK_OPTIONS)
    run.restore(path, read_results(path, "saved"))
    arrays = run.transformation.unpack(run.state, run.params)
    assert arrays["tall"]["left_basis"].shape == (9, 9)
    assert_trees_close(run.transformation.pack(arrays, run.params), run.state)
    gradients = [make_gradients(step, "float32") for step in CONTINUED_STEPS]
    params, _ = run_updates(run.transformation, run.params, gradients, run.state)
    run.advance(CONTINUED_STEPS)
    assert_trees_close(params, run.params, 1e-5)


def test_a_released_jax_state_continues_as_a_sharded_one() -> None:
    path = DIRECTORY / "default-rank/jax-clean.pickle"
    run = JaxPickleRun("clean", DEFAULT_RANK_OPTIONS)
    run.restore(path, read_results(path, "saved"))
    model = {"bias": ((5,), jax.P()), "tall": ((9, 5), jax.P("x")), "wide": ((4, 6), jax.P(None, "x"))}
    run.params = shard_tree(run.params, create_mesh((3, 1)), model)
    run.state = run.transformation.pack(run.transformation.unpack(run.state, run.params), run.params)
    assert not run.state.arrays["tall"]["left_basis"].is_fully_replicated
    run.advance(CONTINUED_STEPS)
    check_results(run, path)


def test_a_released_empty_stream_restores_its_options() -> None:
    stream = nystep.Stream(STREAM_ORDER, 2)
    stream.load(DIRECTORY / "stream-empty.safetensors")
    samples = SampleStreamRun.make_samples(0)
    stream.push_samples(samples)
    np.testing.assert_allclose(stream.read()[0], np.linalg.eigvalsh(np.cov(samples.T, bias=True))[:-3:-1], rtol=1e-10)
