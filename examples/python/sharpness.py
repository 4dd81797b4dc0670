"""Plots a network's sharpness, the largest eigenvalue of its Hessian, during full-batch gradient descent.

The sharpness rises until it reaches 2 / lr, above which a step is unstable, and then stays there.
"""

import argparse

import torch
from matplotlib.figure import Figure

import nystep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=3000)
parser.add_argument("--lr", type=float, default=0.2)
parser.add_argument("--output", default="sharpness.png")
arguments = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(200, 8)
targets = torch.sin(2 * inputs[:, :1]) * inputs[:, 1:2]
model = torch.nn.Sequential(
    torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
)
params = list(model.parameters())


def compute_loss() -> torch.Tensor:
    return torch.nn.functional.mse_loss(model(inputs), targets) / 2


def compute_sharpness() -> nystep.Eigenpairs:
    grads = torch.autograd.grad(compute_loss(), params, create_graph=True)
    return nystep.eigs(lambda v: torch.autograd.grad(grads, params, v, retain_graph=True), k=1, like=params, tol=1e-4)


steps, losses, sharpnesses, product_count = [], [], [], 0
for step in range(arguments.steps + 1):
    loss = compute_loss()
    if step % 50 == 0:
        result = compute_sharpness()
        steps.append(step)
        losses.append(loss.item())
        sharpnesses.append(result.values.item())
        product_count += result.products
    for param, grad in zip(params, torch.autograd.grad(loss, params), strict=True):
        param.data -= arguments.lr * grad

limit = 2 / arguments.lr
print(f"sharpness from {sharpnesses[0]:.2f} to {sharpnesses[-1]:.2f}; 2 / lr is {limit:.2f}")
print(f"{product_count / len(steps):.1f} Hessian-vector products for each measurement")

figure = Figure(figsize=(10, 4), layout="constrained")
figure.add_subplot(121, title="Loss", xlabel="step", yscale="log").plot(steps, losses)
axes = figure.add_subplot(122, title="Sharpness", xlabel="step")
axes.plot(steps, sharpnesses)
axes.axhline(limit, color="gray", linestyle="--", label="2 / lr")
axes.legend()
figure.savefig(arguments.output, dpi=110)
print(f"wrote {arguments.output}")
