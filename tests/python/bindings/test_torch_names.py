"""How `load_state_dict` matches parameters."""

import copy
from collections.abc import Iterable

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from nystep.torch import Optimizer
from support import are_identical
from torch_support import have_equal_weights, make_network, train_model

GRADIENT_SCALES = {"query": 1e-3, "key": 1.0, "value": 30.0}


def create_params(names: Iterable[str] = GRADIENT_SCALES) -> torch.nn.ParameterDict:
    return torch.nn.ParameterDict([(name, torch.nn.Parameter(torch.ones(20, 12))) for name in names])


def create_optimizer(params: torch.nn.ParameterDict, groups: list[list[str]]) -> Optimizer:
    return Optimizer([{"params": [(name, params[name]) for name in names]} for names in groups], rank=4)


def run_steps(params: torch.nn.ParameterDict, optimizer: Optimizer, steps: range) -> list[torch.Tensor]:
    """Sets the weights to ones, runs `steps`, and returns the resulting weights."""
    for param in params.values():
        param.data.fill_(1)
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for name, scale in GRADIENT_SCALES.items():
            params[name].grad = scale * torch.randn(20, 12, generator=generator)
        optimizer.step()
    optimizer.zero_grad()
    return [params[name].detach().clone() for name in GRADIENT_SCALES]


@pytest.mark.parametrize("groups", [[["key", "query"], ["value"]], [["value"], ["key", "query"]]])
def test_state_and_options_follow_the_names(groups: list[list[str]]) -> None:
    params, resumed_params = create_params(), create_params()
    optimizer = create_optimizer(params, [["query", "key"], ["value"]])
    optimizer.param_groups[1]["weight_decay"] = 0.5
    run_steps(params, optimizer, range(4))
    resumed = create_optimizer(resumed_params, groups)
    resumed.load_state_dict(optimizer.state_dict())
    assert [group["param_names"] for group in resumed.param_groups] == groups
    assert are_identical(run_steps(resumed_params, resumed, range(4, 8)), run_steps(params, optimizer, range(4, 8)))


def test_a_distributed_checkpoint_is_not_reordered_twice() -> None:
    params, resumed_params = create_params(), create_params(reversed(GRADIENT_SCALES))
    optimizer, resumed = (Optimizer(param_dict.named_parameters(), rank=4) for param_dict in (params, resumed_params))
    run_steps(params, optimizer, range(4))
    set_optimizer_state_dict(resumed_params, resumed, copy.deepcopy(get_optimizer_state_dict(params, optimizer)))
    assert are_identical(run_steps(resumed_params, resumed, range(4, 8)), run_steps(params, optimizer, range(4, 8)))


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([["query", "value"], ["key"]], "'query' and 'value' share group 0 here, but were saved in groups 0 and 1"),
        ([["key", "other"], ["value"]], "state of 'key' to 'other'"),
    ],
)
def test_names_that_contradict_the_groups_or_the_positions_are_rejected(groups: list[list[str]], message: str) -> None:
    params = create_params([*GRADIENT_SCALES, "other"])
    saved = create_optimizer(params, [["query", "key"], ["value"]]).state_dict()
    with pytest.raises(ValueError, match=message):
        create_optimizer(params, groups).load_state_dict(saved)


@pytest.mark.parametrize("saved_prefix", [None, "module"])
def test_a_run_without_the_same_names_resumes_exactly(saved_prefix: str | None) -> None:
    # bf16 weights are rounded with random numbers too.
    model = make_network(torch.bfloat16)
    optimizer = Optimizer(model.named_parameters(saved_prefix) if saved_prefix else model.parameters(), 0.01, rank=4)
    resumed_model = copy.deepcopy(train_model(model, optimizer, 3))
    saved = optimizer.state_dict()
    for steps in (range(3, 6), range(6, 9)):
        resumed = Optimizer(resumed_model.named_parameters())
        resumed.load_state_dict(saved)
        train_model(resumed_model, resumed, steps)
        saved = resumed.state_dict()
    assert have_equal_weights(resumed_model, train_model(model, optimizer, range(3, 9)))


def test_reports_and_errors_keep_the_names_after_an_unnamed_load() -> None:
    model = make_network()
    optimizer = Optimizer(model.named_parameters())
    table = optimizer.describe()
    optimizer.load_state_dict(Optimizer(model.parameters(), nonfinite="error").state_dict())
    assert optimizer.describe() == table and "2.bias" in optimizer.report().params
    model[2].bias.grad = torch.full((20,), torch.nan)
    with pytest.raises(FloatingPointError, match='"2.bias"'):
        optimizer.step()
    assert '"2.bias"' in optimizer.skip_reason
