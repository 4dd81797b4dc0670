"""A small model and its training loop, which the tests of the PyTorch binding share."""

import pytest
import torch
from torch import nn

from support import are_identical

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def make_network(dtype=torch.float32, device="cpu"):
    torch.manual_seed(1)
    layers = nn.Conv2d(3, 6, 3), nn.Flatten(), nn.Linear(24, 20), nn.LayerNorm(20), nn.Tanh(), nn.Linear(20, 12)
    return nn.Sequential(*layers).to(device, dtype)


def compute_loss(model, step):
    first_param, generator = next(model.parameters()), torch.Generator().manual_seed(step)
    inputs, targets = (torch.randn(32, *shape, generator=generator).to(first_param) for shape in [(3, 4, 4), (12,)])
    return (model(inputs) - targets).square().mean()


def train_model(model, optimizer, steps, scheduler=None):
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        compute_loss(model, step).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model


def clone_weights(model):
    return [param.detach().clone() for param in model.parameters()]


def have_equal_weights(model, other):
    return are_identical(model.parameters(), other.parameters())


def get_params(optimizer):
    return optimizer.param_groups[0]["params"]


def clone_state(optimizer):
    return [array.clone() for state in optimizer.state.values() for array in state.values()]
