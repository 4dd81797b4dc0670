"""Input that the PyTorch binding rejects. Each error names its cause, and no weight changes."""

import pytest
import torch
from torch import nn

from nystep.torch import Optimizer
from support import are_identical
from torch_support import clone_state, clone_weights, compute_loss, make_network, needs_gpu, train_model


@pytest.mark.parametrize(
    ("tensor", "error_type", "pattern"),
    [
        (torch.zeros(3, dtype=torch.complex64), TypeError, "complex64, which is not supported"),
        (torch.zeros(3, dtype=torch.float8_e4m3fn), TypeError, "float8_e4m3fn"),
        (torch.eye(3).to_sparse(), TypeError, "sparse.*not supported"),
        (torch.zeros(3, device="meta"), ValueError, "device meta"),
        (torch.zeros(3).expand(3, 3), ValueError, "overlap"),
        (torch.zeros((1,) * 9), ValueError, "limit is 8"),
    ],
)
def test_invalid_weights_are_rejected(tensor, error_type, pattern):
    with pytest.raises(error_type, match=f"offending.*{pattern}"):
        Optimizer([("valid", nn.Parameter(torch.zeros(2))), ("offending", nn.Parameter(tensor))]).step()


def make_gradient_sparse(param):
    param.grad = param.grad.to_sparse()


def reshape_gradient(param):
    param.grad.data = param.grad.data[:3]


def widen_gradient(param):
    param.grad.data = param.grad.data.double()


def free_gradient(param):
    param.grad.untyped_storage().resize_(0)


def free_weights(param):
    param.data = param.data.clone()
    param.untyped_storage().resize_(0)


def prune_weights(param):
    param.data = param.data[:10]
    param.grad = torch.ones_like(param)


def alias_gradient_to_weights(param):
    param.grad = param.detach()


@pytest.mark.parametrize(
    ("corrupt", "error_type", "pattern"),
    [
        (make_gradient_sparse, TypeError, "sparse.*not supported"),
        (reshape_gradient, ValueError, r"shape \(3, 20\), not \(12, 20\)"),
        (widen_gradient, ValueError, "f64 gradient"),
        (free_gradient, ValueError, "no memory"),
        (free_weights, ValueError, "no memory"),
        (prune_weights, ValueError, "has shape"),
        (alias_gradient_to_weights, ValueError, "overlap"),
    ],
)
def test_a_tensor_that_becomes_invalid_between_steps_is_rejected(corrupt, error_type, pattern):
    model = make_network()
    optimizer = Optimizer(model.named_parameters(), rank=4)
    # The expected values come from a second optimizer, because reading the state makes the next step validate more.
    reference_model = make_network()
    reference_optimizer = Optimizer(reference_model.named_parameters(), rank=4)
    weights, state = (
        clone_weights(train_model(reference_model, reference_optimizer, 4)[:5]),
        clone_state(reference_optimizer),
    )
    train_model(model, optimizer, 4)
    corrupt(model[5].weight)
    with pytest.raises(error_type, match=f"5.weight.*{pattern}"):
        optimizer.step()
    assert are_identical(model[:5].parameters(), weights) and are_identical(clone_state(optimizer), state)


def test_a_gradient_that_overlaps_the_state_is_rejected():
    param = nn.Parameter(torch.zeros(8))
    optimizer, param.grad = Optimizer([param], rule="adamw"), torch.ones(8)
    optimizer.step()
    name, param.grad = list(optimizer.state[param].items())[1]
    with pytest.raises(ValueError, match=f'state array "{name}".*overlap'):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_duplicate_weights_are_rejected():
    param = nn.Parameter(torch.zeros(4))
    with pytest.raises(ValueError, match="'a' and 'b' are the same"):
        Optimizer([("a", param), ("b", param)])
    alias = nn.Parameter(param.data)
    param.grad, alias.grad = torch.ones(4), torch.ones(4)
    with pytest.raises(ValueError, match='"a".*"b" overlap|"b".*"a" overlap'):
        Optimizer([("a", param), ("b", alias)]).step()


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"rnak": 4}, 'did you mean "rank"'),
        ({"lr": -1}, "lr"),
        ({"lr": float("nan")}, "lr"),
        ({"betas": (0.9, 1.0)}, r"beta2 must be a number in \[0, 1\)"),
        ({"amsgrad": True}, "amsgrad"),
        ({"threads": -1}, "threads"),
        ({"device": "cuda"}, "device"),
        ({"lr_scale": 2}, "lr_scale"),
        ({"batch_dims": -1}, "batch_dims"),
        ({"step_in_backward": True, "clip_norm": 1}, "clip_norm"),
    ],
)
def test_invalid_options_are_rejected(options, pattern):
    with pytest.raises(ValueError, match=pattern):
        Optimizer(make_network().parameters(), **options)


@pytest.mark.parametrize("options", [{"amsgrad": True}, {"rank": 0}, {"clip_norm": 2}])
def test_an_invalid_group_is_not_added(options):
    optimizer = Optimizer(make_network().parameters())
    with pytest.raises(ValueError, match=next(iter(options))):
        optimizer.add_param_group({"params": nn.Parameter(torch.zeros(3)), **options})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("option_update", "pattern"), [({"rank": 2}, "layout"), ({"lr": -1.0}, "lr"), ({"clip_norm": 1}, "whole optimizer")]
)
def test_an_invalid_change_to_a_group_can_be_undone(option_update, pattern):
    model = make_network()
    optimizer = Optimizer([{"params": model[:3].parameters()}, {"params": model[3:].parameters()}])
    weights, group = clone_weights(train_model(model, optimizer, 1)), dict(optimizer.param_groups[1])
    optimizer.param_groups[1].update(option_update)
    with pytest.raises(ValueError, match=pattern):
        optimizer.step()
    assert are_identical(model.parameters(), weights)
    optimizer.param_groups[1].update(group)
    assert not are_identical(train_model(model, optimizer, 1).parameters(), weights)


def test_steps_in_backward_with_a_grad_scaler_or_a_second_optimizer_are_rejected():
    model, scaler = make_network(), torch.amp.GradScaler("cpu")
    optimizer = Optimizer(model.parameters(), step_in_backward=True)
    scaler.scale(compute_loss(model, 0)).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)
    second = Optimizer(model.parameters(), step_in_backward=True)
    with pytest.raises(RuntimeError, match="another optimizer"):
        train_model(model, second, 1)


@needs_gpu
def test_parameters_on_two_devices_are_rejected():
    params = [("here", nn.Parameter(torch.zeros(2))), ("there", nn.Parameter(torch.zeros(2, device="cuda")))]
    with pytest.raises(ValueError, match="'there' is on device cuda:0, but parameter 'here' is on cpu"):
        Optimizer(params).step()
