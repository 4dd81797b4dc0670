"""A wrapper that replaces a group's parameters by one flat buffer, as DeepSpeed's ZeRO does."""

import pytest
import torch
from torch import nn

import nystep.torch


def flatten_group(group):
    flat = nn.utils.parameters_to_vector(group["params"]).detach().requires_grad_()
    flat.grad = torch.ones_like(flat)
    group["params"] = [flat]
    return flat


@pytest.mark.parametrize("rule", ["clean", "clean-polar", "muon"])
def test_a_matrix_rule_rejects_flattened_matrices(rule):
    optimizer = nystep.torch.Optimizer(nn.Linear(64, 64).parameters(), rule=rule)
    flat = flatten_group(optimizer.param_groups[0])
    expected = flat.detach().clone()
    with pytest.raises(ValueError, match="group 0 were replaced by a flat buffer.*fully_shard"):
        optimizer.step()
    assert torch.equal(flat, expected)


def test_adamw_and_vectors_may_be_flattened():
    layer = nn.Linear(64, 64)
    optimizer = nystep.torch.Optimizer([{"params": [layer.weight], "rule": "adamw"}, {"params": [layer.bias]}], 0.1)
    buffers = list(map(flatten_group, optimizer.param_groups))
    optimizer.step()
    for flat, param in zip(buffers, layer.parameters(), strict=True):
        torch.testing.assert_close(flat, param.flatten() - 0.1)
