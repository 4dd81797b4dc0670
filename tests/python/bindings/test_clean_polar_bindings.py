"""`clean-polar` gives the bits of the C API in each binding, and resumes exactly. Its codes are i64 state arrays."""

import io
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import capi
import jax_support  # noqa: F401 (It configures JAX's devices, which must precede their first use.)
import nystep
import nystep.jax
import nystep.torch
from native import ROOT, WARNING_FLAGS, run_command
from role_runs import Arrays, create_arrays

# The first parameter has codes, and JAX stores its skip history beside that parameter's counts.
SHAPES = {"a_hidden": (24, 40), "bias": (24,), "embed": (40, 24), "head": (40, 24), "tall": (56, 20)}
OPTIONS = {"rule": "clean-polar", "rank": 4, "refresh_first": 2, "weight_decay": 0.1, "threads": 1}
LEARNING_RATE = 0.02
STEP_COUNT = 8
RESUME_STEP = 4
SKIPPED_STEP = 2

pytestmark = pytest.mark.filterwarnings("ignore::nystep.SkippedStepWarning")


def create_gradients(step: int) -> Arrays:
    gradients = create_arrays(SHAPES, step)
    if step == SKIPPED_STEP:
        gradients["bias"][0] = np.nan
    return gradients


@pytest.fixture(scope="module")
def expected() -> Arrays:
    """The weights after an uninterrupted run of the C API."""
    weights = create_arrays(SHAPES, -1)
    optimizer = capi.Optimizer(**OPTIONS)
    for name, array in weights.items():
        optimizer.add(torch.from_numpy(array), name)
    for step in range(STEP_COUNT):
        optimizer.step(list(map(torch.from_numpy, create_gradients(step).values())), LEARNING_RATE)
    # Codes are large enough that a float, or an i32, would corrupt them.
    assert max(array.abs().max() for array in optimizer.get_state().values() if array.dtype == torch.int64) > 2**53
    return weights


def test_numpy(expected: Arrays) -> None:
    optimizer = nystep.Optimizer(create_arrays(SHAPES, -1), **OPTIONS)
    for step in range(STEP_COUNT):
        if step == RESUME_STEP:
            optimizer = pickle.loads(pickle.dumps(optimizer))
        optimizer.step(create_gradients(step), LEARNING_RATE)
    np.testing.assert_equal(optimizer.params, expected)


def test_pytorch(expected: Arrays) -> None:
    params = {name: torch.nn.Parameter(torch.tensor(array)) for name, array in create_arrays(SHAPES, -1).items()}
    optimizer = nystep.torch.Optimizer(params.items(), LEARNING_RATE, **OPTIONS)
    for step in range(STEP_COUNT):
        if step == RESUME_STEP:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer = nystep.torch.Optimizer(params.items())
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        for name, gradient in create_gradients(step).items():
            params[name].grad = torch.tensor(gradient)
        optimizer.step()
    np.testing.assert_equal({name: param.detach().numpy() for name, param in params.items()}, expected)


def test_jax(expected: Arrays) -> None:
    params = create_arrays(SHAPES, -1)
    transformation = nystep.jax.optimizer(LEARNING_RATE, **OPTIONS)
    state = transformation.init(params)
    run_step = jax.jit(transformation.step)
    for step in range(STEP_COUNT):
        if step == RESUME_STEP:
            state = transformation.pack(transformation.unpack(state, params), params)
        params, state = run_step(create_gradients(step), state, params)
    np.testing.assert_equal(jax.device_get(params), expected)
    assert (state.count, state.skipped) == (STEP_COUNT, 1)


def test_cpp(tmp_path: Path) -> None:
    library = Path(nystep._library.LIBRARY).resolve()
    (tmp_path / "libnystep.so.0").symlink_to(library)
    flags = ["-std=c++17", *WARNING_FLAGS, f"-I{ROOT / 'include'}", f"-Wl,-rpath,{tmp_path}"]
    run_command("g++", *flags, ROOT / "tests/cpp/clean_polar.cpp", library, "-o", tmp_path / "clean_polar")
    assert run_command(tmp_path / "clean_polar") == ""
