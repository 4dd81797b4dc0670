"""The runs behind tests/fixtures/release-0.1.0/roles: a model with an embedding, a head and stacked experts.

`python tests/python/common/role_runs.py DIRECTORY`, with a release's package and library, writes them. The inputs are
closed forms. Changing them invalidates the fixtures.
"""

import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import save_file

import jax_support  # noqa: F401 (It configures JAX's devices, which must precede their first use.)
import nystep
import nystep.jax
import nystep.torch

Arrays = dict[str, NDArray[np.float32]]

SHAPES = {"embed.weight": (12, 6), "mlp.weight": (8, 6), "mlp.experts.up": (3, 8, 6), "lm_head.weight": (12, 6)}
JAX_AXIS_SHAPES = {
    "attn/wq": (12, 3, 4),
    "attn/wo": (12, 12),
    "conv/weight": (8, 4, 3, 3),
    "DenseGeneral_0/kernel": (12, 3, 4),
}
LEARNING_RATE = 0.02
SAVED_STEPS = range(4)
CONTINUED_STEPS = range(4, 8)


def create_arrays(shapes: dict[str, tuple[int, ...]], phase: int) -> Arrays:
    indices = {name: np.arange(1, np.prod(shape) + 1).reshape(shape) for name, shape in shapes.items()}
    return {name: np.sin(0.37 * index**2 + phase * index).astype(np.float32) for name, index in indices.items()}


class CheckpointRun:
    def __init__(self, **options: Any) -> None:
        self.optimizer = nystep.Optimizer(create_arrays(SHAPES, -1), threads=1, **options)

    def run_steps(self, steps: range) -> Arrays:
        """Returns the change of each parameter. No run has weight decay, so it depends only on the state."""
        initial = {name: weights.copy() for name, weights in self.optimizer.params.items()}
        for step in steps:
            self.optimizer.step(create_arrays(SHAPES, step), LEARNING_RATE)
        return {name: weights - initial[name] for name, weights in self.optimizer.params.items()}

    def save_state(self, path: Path) -> None:
        self.optimizer.save(path)

    def load_state(self, path: Path) -> None:
        self.optimizer.load(path)


class NumpyPickleRun(CheckpointRun):
    def save_state(self, path: Path) -> None:
        path.write_bytes(pickle.dumps(self.optimizer))

    def load_state(self, path: Path) -> None:
        self.optimizer = pickle.loads(path.read_bytes())


class StateDictRun:
    def __init__(self, has_names: bool = True, **options: Any) -> None:
        self.params = {name: torch.nn.Parameter(torch.zeros(shape)) for name, shape in SHAPES.items()}
        params = list(self.params.items() if has_names else self.params.values())
        self.optimizer = nystep.torch.Optimizer(params, LEARNING_RATE, threads=1, **options)

    def run_steps(self, steps: range) -> Arrays:
        initial = {name: param.detach().clone() for name, param in self.params.items()}
        for step in steps:
            for name, gradient in create_arrays(SHAPES, step).items():
                self.params[name].grad = torch.tensor(gradient)
            self.optimizer.step()
        return {name: (param.detach() - initial[name]).numpy() for name, param in self.params.items()}

    def save_state(self, path: Path) -> None:
        torch.save(self.optimizer.state_dict(), path)

    def load_state(self, path: Path) -> None:
        self.optimizer.load_state_dict(torch.load(path, weights_only=True))


class TorchPickleRun(StateDictRun):
    def save_state(self, path: Path) -> None:
        self.optimizer.zero_grad()
        torch.save((self.params, self.optimizer), path)

    def load_state(self, path: Path) -> None:
        self.params, self.optimizer = torch.load(path, weights_only=False)


def nest_arrays(arrays: Arrays) -> dict[str, Arrays]:
    """Each name has the form `module/leaf`."""
    tree: dict[str, Arrays] = {}
    for name, array in arrays.items():
        module, leaf = name.split("/")
        tree.setdefault(module, {})[leaf] = array
    return tree


class JaxRun:
    def __init__(self, shapes: dict[str, tuple[int, ...]], **options: Any) -> None:
        self.shapes = shapes
        self.transformation = nystep.jax.optimizer(LEARNING_RATE, threads=1, boost=True, **options)
        self.params = nest_arrays(create_arrays(shapes, -1))
        self.state = self.transformation.init(self.params)

    def run_steps(self, steps: range) -> Arrays:
        params = self.params
        run_step = jax.jit(self.transformation.step)
        for step in steps:
            params, self.state = run_step(nest_arrays(create_arrays(self.shapes, step)), self.state, params)
        changes = jax.tree.map(np.subtract, params, self.params)
        return {f"{module}/{leaf}": change for module in changes for leaf, change in changes[module].items()}

    def save_state(self, path: Path) -> None:
        path.write_bytes(pickle.dumps(jax.device_get(self.state)))

    def load_state(self, path: Path) -> None:
        self.state = pickle.loads(path.read_bytes())


def iterate_runs() -> Iterator[tuple[str, type, dict[str, Any]]]:
    """Each fixture's file name, the type of its run, and that type's keywords."""
    # At a rank above that of the gradients, rounding errors would determine some directions of the bases.
    for rule, options in [("muon", {"rule": "muon"}), ("clean", {"rule": "clean", "rank": 2})]:
        yield f"checkpoint-{rule}.safetensors", CheckpointRun, options
        yield f"numpy-{rule}.pickle", NumpyPickleRun, options
        yield f"torch-{rule}.pt", StateDictRun, options
    yield "torch-muon-unnamed.pt", StateDictRun, {"rule": "muon", "has_names": False}
    yield "torch-optimizer-muon.pt", TorchPickleRun, {"rule": "muon"}
    role_shapes = {"embed/embedding": (12, 6), "mlp/kernel": (6, 8), "lm_head/kernel": (6, 12)}
    yield "jax-muon.pickle", JaxRun, {"rule": "muon", "shapes": role_shapes}
    # Muon's state has the same size under any axes.
    yield "jax-axes-muon.pickle", JaxRun, {"rule": "muon", "shapes": JAX_AXIS_SHAPES}
    yield "jax-axes-clean.pickle", JaxRun, {"rule": "clean", "shapes": JAX_AXIS_SHAPES, "rank": 2}


def write_fixtures(output_directory: Path) -> None:
    """Fails if `output_directory` exists, because a release's fixtures are never written again."""
    output_directory.mkdir()
    expected: Arrays = {}
    for file_name, run_type, keywords in iterate_runs():
        run = run_type(**keywords)
        run.run_steps(SAVED_STEPS)
        run.save_state(output_directory / file_name)
        expected |= {f"{file_name}/{name}": change for name, change in run.run_steps(CONTINUED_STEPS).items()}
    save_file(expected, output_directory / "expected.safetensors")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
