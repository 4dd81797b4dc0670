"""Fits a linear map to correlated inputs with NumPy, and resumes halfway from a checkpoint."""

import tempfile
from pathlib import Path

import numpy as np

import nystep

STEPS = 400

rng = np.random.default_rng(0)
inputs = rng.normal(size=(512, 64)) @ rng.normal(size=(64, 64)) / 8
targets = inputs @ rng.normal(size=(64, 48)) / 8 + 1
params = {"w": np.zeros((64, 48)), "b": np.zeros(48)}


def train(optimizer: nystep.Optimizer, steps: range) -> None:
    for step in steps:
        errors = inputs @ params["w"] + params["b"] - targets
        grads = {"w": inputs.T @ errors / len(inputs), "b": errors.mean(axis=0)}
        optimizer.step(grads, lr=0.03 * (1 - step / STEPS))
        if step % 100 == 0 or step == STEPS - 1:
            print(f"step {step:3}: mean squared error {np.mean(errors**2):.6f}")


with tempfile.TemporaryDirectory() as directory:
    optimizer = nystep.Optimizer(params, rank=16)
    train(optimizer, range(STEPS // 2))
    optimizer.save(Path(directory, "optimizer.safetensors"))

    resumed = nystep.Optimizer(params, rank=16)
    resumed.load(Path(directory, "optimizer.safetensors"))
    train(resumed, range(STEPS // 2, STEPS))
    print(resumed.describe())
