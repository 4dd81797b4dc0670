"""Which options a load replaces, and the options that only some rules implement."""

import copy
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

import nystep
import nystep.torch
from jax_support import make_tree
from nystep.jax import optimizer as create_transformation


def create_optimizer(**options: Any) -> nystep.Optimizer:
    """The parameter "matrix" is in group 0, and "bias" in group 1."""
    optimizer = nystep.Optimizer({"matrix": np.ones((6, 5))}, **options)
    optimizer.add("bias", np.ones(5), group=optimizer.add_group())
    return optimizer


def save_checkpoint(path: Path, **options: Any) -> Path:
    create_optimizer(**options).save(path)
    return path


def test_explicit_options_take_precedence_and_the_checkpoint_supplies_the_others(tmp_path: Path) -> None:
    path = save_checkpoint(tmp_path / "saved", beta1=0.5, beta2=0.6, eps=1e-3, seed=7)
    optimizer = create_optimizer(clip_norm=1, nonfinite="error", weight_decay=0.25, momentum=0.9)
    optimizer.set(1, eps=1e-8)
    optimizer.load(path)
    expected = {"weight_decay": 0.25, "beta1": 0.9, "beta2": 0.6}
    assert optimizer.options().items() >= (expected | {"clip_norm": 1, "nonfinite": "error", "seed": 7}).items()
    assert optimizer.options(1).items() >= expected.items()
    assert [optimizer.options(group)["eps"] for group in (0, 1)] == [1e-3, 1e-8]
    optimizer.step({"bias": np.zeros(5)}, lr=1)
    assert (optimizer.params["bias"] == 0.75).all()


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_second_load_replaces_the_options_of_the_first(tmp_path: Path, is_copied: bool) -> None:
    optimizer = create_optimizer(weight_decay=0.25)
    optimizer.load(save_checkpoint(tmp_path / "first", beta1=0.5))
    optimizer.set(1, eps=1e-4)
    if is_copied:
        original, optimizer = optimizer, copy.deepcopy(optimizer)
        assert all(optimizer.options(group) == original.options(group) for group in (0, 1))
    optimizer.load(save_checkpoint(tmp_path / "second", beta2=0.6))
    for group, eps in enumerate([1e-8, 1e-4]):
        assert (
            optimizer.options(group).items() >= {"weight_decay": 0.25, "beta1": 0.9, "beta2": 0.6, "eps": eps}.items()
        )


def test_load_options_all_replaces_explicit_options(tmp_path: Path) -> None:
    optimizer = create_optimizer(load_options="all", clip_norm=1, weight_decay=0.25)
    optimizer.load(save_checkpoint(tmp_path / "saved", weight_decay=0.5))
    assert optimizer.options().items() >= {"clip_norm": 0, "weight_decay": 0.5}.items()


def test_an_explicit_option_that_the_saved_rule_rejects_fails_the_load(tmp_path: Path) -> None:
    nystep.Optimizer([np.ones(3)], rule="clean-core", rho=0).save(tmp_path / "saved")
    optimizer = nystep.Optimizer([np.ones(3)], rule="clean")
    with pytest.raises(nystep.ArgumentError, match="options do not match.*rho"):
        optimizer.load(tmp_path / "saved")
    assert optimizer.options()["rho"] == 0.01


@pytest.mark.parametrize(
    ("rule", "variant"),
    [("adamw", {"nesterov": True}), ("clean", {"nesterov": True}), ("muon", {"dampening": 0.5})],
)
def test_a_variant_that_the_rule_does_not_implement_is_rejected(rule: str, variant: dict[str, Any]) -> None:
    message = f"rule {rule} does not implement option {next(iter(variant))}="
    optimizer = create_optimizer(rule=rule)
    unused = create_optimizer(rule=rule, **variant)
    param = torch.nn.Parameter(torch.ones(3))
    param.grad = torch.ones(3)
    edited = nystep.torch.Optimizer([param], rule=rule)
    edited.param_groups[0].update(variant)
    for action in [
        lambda: optimizer.add_group(**variant),
        lambda: optimizer.set(0, **variant),
        lambda: unused.step({"bias": np.ones(5)}, lr=1),
        lambda: nystep.torch.Optimizer([param], rule=rule, **variant),
        lambda: nystep.torch.Optimizer([{"params": [param], "rule": rule, **variant}], rule="sgd"),
        edited.step,
        lambda: create_transformation(0.1, rule=rule, **variant).init(make_tree(0)),
        lambda: create_transformation(0.1, rule="sgd", per_leaf={"bias": {"rule": rule, **variant}}).init(make_tree(0)),
    ]:
        with pytest.raises(nystep.ArgumentError, match=message):
            action()
    assert (unused.params["bias"] == 1).all() and (param == 1).all()


@pytest.mark.parametrize("rules", [("sgd", "adamw"), ("adamw", "sgd")])
def test_an_inherited_variant_applies_to_the_groups_that_implement_it(rules: tuple[str, str]) -> None:
    # The first step of Nesterov's momentum is 1 + beta1 gradients long, and AdamW's has length 1.
    expected = [-1.9 if rule == "sgd" else -1 for rule in rules]
    optimizer = nystep.Optimizer({"first": np.zeros(1)}, rule=rules[0], nesterov=True)
    optimizer.add("second", np.zeros(1), group=optimizer.add_group(rule=rules[1]))
    for instance in (pickle.loads(pickle.dumps(optimizer)), optimizer):
        instance.step([np.ones(1), np.ones(1)], lr=1)
        assert [weights.item() for weights in instance.params.values()] == pytest.approx(expected)
        assert [instance.options(group)["nesterov"] for group in (0, 1)] == [rule == "sgd" for rule in rules]
    params = [torch.nn.Parameter(torch.zeros(1)) for _ in rules]
    for param in params:
        param.grad = torch.ones(1)
    groups = [{"params": [param], "rule": rule} for param, rule in zip(params, rules, strict=True)]
    nystep.torch.Optimizer(groups, 1, nesterov=True).step()
    assert [param.item() for param in params] == pytest.approx(expected)


def test_saved_groups_with_an_unimplemented_variant_load() -> None:
    """Release 0.1.0 saved the value that a group was given or inherited, regardless of its rule."""
    param = torch.nn.Parameter(torch.zeros(1))
    param.grad = torch.ones(1)
    source = nystep.torch.Optimizer([param], 1, rule="adamw")
    source.param_groups[0].update(nesterov=True, dampening=0.5)
    resumed = nystep.torch.Optimizer([param])
    resumed.load_state_dict(source.state_dict())
    for optimizer in (pickle.loads(pickle.dumps(source)), resumed):
        [weights] = optimizer.param_groups[0]["params"]
        weights.grad = torch.ones(1)
        optimizer.step()
        assert weights.item() == pytest.approx(-1)

    saved = create_optimizer(rule="adamw").__getstate__()
    saved["groups"] = [options | {"nesterov": True} for options in saved["groups"]]
    unpickled = nystep.Optimizer.__new__(nystep.Optimizer)
    unpickled.__setstate__(saved)
    assert unpickled.step({"bias": np.ones(5)}, lr=1)
