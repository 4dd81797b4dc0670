"""Counts the Hessian-vector products that `nystep.eigs` and SciPy's eigsh take, as medians over seeds."""

import argparse
import itertools
import statistics
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import nn

import nystep

MODELS = {
    "MLP": lambda: nn.Sequential(nn.Linear(64, 48), nn.GELU(), nn.Linear(48, 48), nn.GELU(), nn.Linear(48, 10)),
    "CNN": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 6, 3), nn.Tanh(), nn.Flatten(), nn.Linear(216, 10)
    ),
}


class Hessian:
    """The Hessian of a model after 100 steps on a synthetic classification task. It counts its products."""

    def __init__(self, name: str) -> None:
        torch.manual_seed(0)
        model, inputs = MODELS[name](), torch.randn(128, 64)
        labels = (inputs[:, :10] * inputs[:, 10:20] + inputs[:, 20:30]).argmax(1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(100):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        self.params = list(model.parameters())
        grads = torch.autograd.grad(nn.functional.cross_entropy(model(inputs), labels), self.params, create_graph=True)
        self.gradient = torch.cat([grad.flatten() for grad in grads])
        self.operator = LinearOperator((len(self.gradient),) * 2, self.multiply, dtype=np.float32)
        self.product_count = 0

    def multiply(self, vector: Any) -> Any:
        self.product_count += 1
        parts = torch.autograd.grad(self.gradient, self.params, torch.tensor(vector.ravel()), retain_graph=True)
        return torch.cat([part.flatten() for part in parts]).numpy()

    def take_count(self) -> int:
        count, self.product_count = self.product_count, 0
        return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", type=int, nargs="+", default=[1, 6, 32])
    parser.add_argument("--tol", type=float, default=1e-4)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Model | End | k | eigs | eigsh | Ratio |")
    for name in MODELS:
        hessian = Hessian(name)
        for which, k in itertools.product(["LA", "SA"], arguments.k):
            eigs_counts, eigsh_counts = [], []
            for seed in range(arguments.seeds):
                values = nystep.eigs(hessian.operator, k, which=which, tol=arguments.tol, seed=seed, threads=1).values
                eigs_counts.append(hessian.take_count())
                expected = eigsh(hessian.operator, k, which=which, tol=arguments.tol, rng=seed)[0]
                eigsh_counts.append(hessian.take_count())
                np.testing.assert_allclose(np.sort(values), np.sort(expected), rtol=10 * arguments.tol)
            count, baseline = statistics.median(eigs_counts), statistics.median(eigsh_counts)
            print(f"| {name} | {which} | {k} | {count} | {baseline} | {count / baseline:.2f} |", flush=True)


if __name__ == "__main__":
    main()
