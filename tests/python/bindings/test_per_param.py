"""`per_param` in NumPy and PyTorch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import nystep
import nystep.torch

PER_PARAM = {"*.bias": {"weight_decay": 0, "lr_scale": 3}, "0.*": {"lr_scale": 0.5, "beta1": 0.5}}


@pytest.mark.parametrize("get_params", [lambda model: model, lambda model: [{"params": model.named_parameters()}]])
def test_numpy_and_pytorch_match_adamw_with_explicit_groups(get_params):
    model = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3))
    reference = copy.deepcopy(model)
    arrays = {name: param.detach().numpy().copy() for name, param in model.named_parameters()}
    options = {"weight_decay": 0.1, "betas": (0.8, 0.9)}
    slow = {"lr": 0.05, "betas": (0.5, 0.9)}
    groups = [slow, slow | {"weight_decay": 0}, {}, {"lr": 0.3, "weight_decay": 0}]
    groups = [group | {"params": [param]} for group, param in zip(groups, reference.parameters(), strict=True)]
    adamw = torch.optim.AdamW(groups, 0.1, **options)
    torch_optimizer = nystep.torch.Optimizer(get_params(model), 0.1, rule="adamw", per_param=PER_PARAM, **options)
    numpy_optimizer = nystep.Optimizer(arrays, rule="adamw", per_param=PER_PARAM, **options)
    for _ in range(3):
        for param, expected in zip(model.parameters(), reference.parameters(), strict=True):
            param.grad = expected.grad = torch.randn_like(param)
        adamw.step()
        torch_optimizer.step()
        numpy_optimizer.step([param.grad.numpy() for param in model.parameters()], 0.1)
    for name, expected in reference.named_parameters():
        torch.testing.assert_close(model.get_parameter(name), expected)
        torch.testing.assert_close(torch.from_numpy(arrays[name]), expected)


def test_split_groups_keep_the_roles_from_layer_types():
    model = nn.Sequential(nn.Linear(48, 48), nn.Embedding(64, 48), nn.Linear(48, 48))
    optimizer = nystep.torch.Optimizer(model, rule="muon", per_param={"[01].weight": {"lr": 0.1}})
    rules = {name: report.rule for name, report in optimizer.report().params.items() if "weight" in name}
    assert rules == {"0.weight": "muon", "1.weight": "adamw", "2.weight": "muon"}


def test_module_supplies_the_names_of_unnamed_groups():
    model = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3))
    optimizer = nystep.torch.Optimizer(model.parameters(), 0.1, module=model, per_param={"*.bias": {"lr": 0.5}})
    groups = [(group["lr"], group["param_names"]) for group in optimizer.param_groups]
    assert groups == [(0.1, ["0.weight", "1.weight"]), (0.5, ["0.bias", "1.bias"])]


@pytest.mark.parametrize(
    ("get_params", "per_param", "message"),
    [
        (nn.Module.parameters, {"*": {"rank": 4}}, "needs the parameters' names"),
        (nn.Module.named_parameters, {"kernel": {"rank": 4}}, "'kernel' matches no parameter"),
        (nn.Module.named_parameters, {"*": {"rnak": 4}}, "unknown option 'rnak'"),
    ],
)
def test_pytorch_rejects_patterns_that_would_have_no_effect(get_params, per_param, message):
    with pytest.raises(ValueError, match=message):
        nystep.torch.Optimizer(get_params(nn.Linear(2, 2)), per_param=per_param)


def test_numpy_copy_keeps_its_patterns_and_group_indices():
    original = nystep.Optimizer({"1.bias": np.ones(3)}, per_param=PER_PARAM, weight_decay=0.1)
    original.add("0.weight", np.ones((40, 24)), group=original.add_group(rank=4))
    original.set(1, eps=1e-3)
    original.step([np.ones(3), np.eye(40, 24)], 0.1)
    duplicate = copy.deepcopy(original)
    for optimizer in original, duplicate:
        optimizer.add("0.bias", np.ones(3))
        optimizer.set(beta2=0.5)
        optimizer.step([np.arange(3.0), np.ones((40, 24)), np.ones(3)], 0.1)
    assert [duplicate.options(group) for group in range(5)] == [original.options(group) for group in range(5)]
    assert all(np.array_equal(duplicate.params[name], weights) for name, weights in original.params.items())
