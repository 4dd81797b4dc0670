"""The runs behind the files in tests/fixtures/release-*, each with one way to save it and to restore it.

A run is saved after the steps `SAVED_STEPS`, and its expected results are recorded after `CONTINUED_STEPS`. The inputs
are closed forms, so they do not depend on any library's random numbers. Changing them invalidates the fixtures.

`python tests/python/common/release_runs.py DIRECTORY` writes the fixtures of a new release. With `--default-rank` it
writes those of the runs that do not give `rank`, which belong in the subdirectory `default-rank`.
"""

import functools
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import flax.serialization
import jax
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import save_file

import jax_support  # noqa: F401 (It configures JAX's devices, which must precede their first use.)
import nystep
import nystep.jax
import nystep.torch

Arrays = dict[str, NDArray[Any]]

RULES = ["clean", "clean-core", "adamw", "sgd", "muon", "soap", "stiefel"]
SHAPES = {"bias": (5,), "tall": (9, 5), "wide": (4, 6)}
OPTIONS: dict[str, Any] = {
    "rank": 3,
    "refresh_every": 4,
    "refresh_first": 2,
    "weight_decay": 0.1,
    "clip_norm": 5.0,
    "seed": 7,
    "threads": 1,
}
DEFAULT_RANK_OPTIONS = {name: value for name, value in OPTIONS.items() if name != "rank"}
LEARNING_RATE = 0.02
SAVED_STEPS = range(7)
CONTINUED_STEPS = range(7, 13)
SKIPPED_STEP = 3
STREAM_ORDER = 24


def make_values(shape: tuple[int, ...], phase: int) -> NDArray[np.float64]:
    """An array of full rank with no zero entry."""
    index = np.arange(1, np.prod(shape) + 1).reshape(shape)
    return np.sin(0.37 * index**2 + phase * index)


def make_weights(dtype: str) -> Arrays:
    return {name: make_values(shape, -1).astype(dtype) for name, shape in SHAPES.items()}


def make_gradients(step: int, dtype: str) -> Arrays:
    """A constant part, which gives the momentum a direction, plus a part that varies."""
    gradients = {name: make_values(shape, 0) + 0.5 * make_values(shape, step + 1) for name, shape in SHAPES.items()}
    if step == SKIPPED_STEP:
        gradients["bias"][0] = np.nan
    return {name: gradient.astype(dtype) for name, gradient in gradients.items()}


class Run(Protocol):
    def advance(self, steps: range) -> None: ...
    def get_results(self) -> Arrays: ...
    def save(self, path: Path) -> None: ...
    def restore(self, path: Path, results: Arrays) -> None:
        """`results` is what `get_results` returned when the file was saved."""


class CheckpointRun:
    def __init__(self, rule: str, dtype: str = "float32", options: dict[str, Any] = OPTIONS) -> None:
        self.dtype = dtype
        self.optimizer = nystep.Optimizer(make_weights(dtype), rule=rule, **options)

    def advance(self, steps: range) -> None:
        for step in steps:
            self.optimizer.step(make_gradients(step, self.dtype), LEARNING_RATE)

    def get_results(self) -> Arrays:
        report = self.optimizer.report()
        counts = np.array([report.steps_applied, report.steps_skipped])
        return {name: weights.copy() for name, weights in self.optimizer.params.items()} | {"counts": counts}

    def save(self, path: Path) -> None:
        self.optimizer.save(path)

    def restore(self, path: Path, results: Arrays) -> None:
        self.optimizer.load(path)
        for name, weights in self.optimizer.params.items():
            weights[...] = results[name]


class NumpyPickleRun(CheckpointRun):
    def save(self, path: Path) -> None:
        path.write_bytes(pickle.dumps(self.optimizer))

    def restore(self, path: Path, results: Arrays) -> None:
        self.optimizer = pickle.loads(path.read_bytes())


class StateDictRun:
    def __init__(self, rule: str, has_names: bool = True, options: dict[str, Any] = OPTIONS) -> None:
        self.params = {name: torch.nn.Parameter(torch.tensor(array)) for name, array in make_weights("float32").items()}
        params = list(self.params.items() if has_names else self.params.values())
        self.optimizer = nystep.torch.Optimizer(params, LEARNING_RATE, rule=rule, **options)

    def advance(self, steps: range) -> None:
        for step in steps:
            for name, gradient in make_gradients(step, "float32").items():
                self.params[name].grad = torch.tensor(gradient)
            self.optimizer.step()

    def get_results(self) -> Arrays:
        counts = self.optimizer.state[self.params["tall"]]["counts"].numpy().copy()
        return {name: param.detach().numpy().copy() for name, param in self.params.items()} | {"counts": counts}

    def save(self, path: Path) -> None:
        torch.save(self.optimizer.state_dict(), path)

    def restore(self, path: Path, results: Arrays) -> None:
        self.optimizer.load_state_dict(torch.load(path, weights_only=True))
        for name, param in self.params.items():
            param.detach().copy_(torch.tensor(results[name]))


class TorchPickleRun(StateDictRun):
    def save(self, path: Path) -> None:
        torch.save((self.params, self.optimizer), path)

    def restore(self, path: Path, results: Arrays) -> None:
        self.params, self.optimizer = torch.load(path, weights_only=False)


class FlaxSerializationRun:
    def __init__(self, rule: str, options: dict[str, Any] = OPTIONS) -> None:
        # A JAX state holds no options, so the program gives the one whose default has changed.
        self.transformation = nystep.jax.optimizer(LEARNING_RATE, rule=rule, boost=True, **options)
        self.params = make_weights("float32")
        self.state = self.transformation.init(self.params)

    def advance(self, steps: range) -> None:
        for step in steps:
            self.params, self.state = self.transformation.step(make_gradients(step, "float32"), self.state, self.params)

    def get_results(self) -> Arrays:
        counts = np.array([self.state.count, self.state.skipped])
        return {name: np.array(weights) for name, weights in self.params.items()} | {"counts": counts}

    def save(self, path: Path) -> None:
        path.write_bytes(flax.serialization.to_bytes(self.state))

    def restore(self, path: Path, results: Arrays) -> None:
        self.state = flax.serialization.from_bytes(self.state, path.read_bytes())
        self.params = {name: results[name] for name in SHAPES}


class JaxPickleRun(FlaxSerializationRun):
    def save(self, path: Path) -> None:
        path.write_bytes(pickle.dumps(jax.device_get(self.state)))

    def restore(self, path: Path, results: Arrays) -> None:
        self.state = pickle.loads(path.read_bytes())
        self.params = {name: results[name] for name in SHAPES}


class SampleStreamRun:
    def __init__(self, **options: Any) -> None:
        self.stream = nystep.Stream(STREAM_ORDER, 2, seed=7, **options)

    @staticmethod
    def make_samples(step: int) -> NDArray[np.float64]:
        """13 samples, so that the stream is saved with some that it has not merged yet."""
        return (make_values((13, STREAM_ORDER), step) + 0.2) * 0.7 ** np.arange(STREAM_ORDER)

    def advance(self, steps: range) -> None:
        for step in steps:
            self.stream.push_samples(self.make_samples(step))

    def get_results(self) -> Arrays:
        values, vectors = self.stream.read()
        # The projector does not depend on the signs of the vectors.
        return {"values": values, "projector": vectors @ vectors.T, "counts": np.array([self.stream.count])}

    def save(self, path: Path) -> None:
        self.stream.save(path)

    def restore(self, path: Path, results: Arrays) -> None:
        self.stream = nystep.Stream(STREAM_ORDER, 2)
        self.stream.load(path)


class StreamPickleRun(SampleStreamRun):
    def save(self, path: Path) -> None:
        path.write_bytes(pickle.dumps(self.stream))

    def restore(self, path: Path, results: Arrays) -> None:
        self.stream = pickle.loads(path.read_bytes())


class TileStreamRun(SampleStreamRun):
    @staticmethod
    def make_matrix() -> NDArray[np.float64]:
        basis = np.linalg.qr(make_values((STREAM_ORDER, STREAM_ORDER), 0))[0]
        return basis * np.r_[10, 5, np.linspace(-1, 1, STREAM_ORDER - 4), -4, -8] @ basis.T

    def advance(self, steps: range) -> None:
        """Each step is 40 passes over four tiles, in an order that varies."""
        matrix = self.make_matrix()
        side = STREAM_ORDER // 2
        for pass_index in range(40 * steps.start, 40 * steps.stop):
            for tile_index in np.argsort(make_values((4,), pass_index)).tolist():
                row = tile_index // 2 * side
                column = tile_index % 2 * side
                self.stream.push_tile(matrix[row : row + side, column : column + side], row, column)


def list_runs() -> Iterator[tuple[str, Callable[[], Run]]]:
    """Each fixture's file name, and the constructor of its run."""
    for rule in RULES:
        yield f"checkpoint-{rule}.safetensors", functools.partial(CheckpointRun, rule)
        yield f"torch-{rule}.pt", functools.partial(StateDictRun, rule)
        yield f"jax-{rule}.msgpack", functools.partial(FlaxSerializationRun, rule)
    yield "checkpoint-clean-f64.safetensors", functools.partial(CheckpointRun, "clean", "float64")
    yield "numpy-optimizer.pickle", functools.partial(NumpyPickleRun, "clean")
    yield "torch-clean-unnamed.pt", functools.partial(StateDictRun, "clean", has_names=False)
    yield "torch-optimizer.pt", functools.partial(TorchPickleRun, "clean")
    yield "jax-clean.pickle", functools.partial(JaxPickleRun, "clean")
    yield "stream-samples.safetensors", SampleStreamRun
    yield "stream-samples-centered.pickle", functools.partial(StreamPickleRun, center=True)
    yield "stream-tiles.safetensors", TileStreamRun
    yield "stream-tiles-smallest.safetensors", functools.partial(TileStreamRun, which="smallest")


def list_default_rank_runs() -> Iterator[tuple[str, Callable[[], Run]]]:
    """Like `list_runs`, for the runs that do not give `rank`."""
    for file_name, run_type, rule in [
        ("checkpoint-clean.safetensors", CheckpointRun, "clean"),
        ("checkpoint-clean-core.safetensors", CheckpointRun, "clean-core"),
        ("numpy-optimizer.pickle", NumpyPickleRun, "clean"),
        ("torch-clean.pt", StateDictRun, "clean"),
        ("torch-optimizer.pt", TorchPickleRun, "clean"),
        ("jax-clean.msgpack", FlaxSerializationRun, "clean"),
        ("jax-clean.pickle", JaxPickleRun, "clean"),
    ]:
        yield file_name, functools.partial(run_type, rule, options=DEFAULT_RANK_OPTIONS)


def write_fixtures(directory: Path, runs: Iterator[tuple[str, Callable[[], Run]]]) -> None:
    """Fails if `directory` exists, because a release's fixtures are never written again."""
    directory.mkdir()
    expected: Arrays = {}
    for file_name, make_run in runs:
        run = make_run()
        run.advance(SAVED_STEPS)
        run.save(directory / file_name)
        expected |= {f"{file_name}/saved/{name}": array for name, array in run.get_results().items()}
        run.advance(CONTINUED_STEPS)
        expected |= {f"{file_name}/continued/{name}": array for name, array in run.get_results().items()}
    save_file(expected, directory / "expected.safetensors")


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    if "--default-rank" in sys.argv:
        write_fixtures(output_directory, list_default_rank_runs())
    else:
        write_fixtures(output_directory, list_runs())
        nystep.Stream(STREAM_ORDER, 2, center=True).save(output_directory / "stream-empty.safetensors")
