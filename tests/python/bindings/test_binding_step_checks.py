"""The skip limit and the scan of the caller's state, through PyTorch and JAX."""

import math

import jax
import numpy as np
import pytest
import torch

import capi
import nystep.torch
from jax_support import make_tree, run_steps, stack_trees
from nystep.jax import optimizer as create_transformation
from nystep.torch import _binding
from support import assert_rejected

pytestmark = pytest.mark.filterwarnings("ignore::nystep.SkippedStepWarning")
JAX_ERRORS = (ValueError, jax.errors.JaxRuntimeError)


def create_torch_optimizer() -> tuple[torch.nn.Parameter, nystep.torch.Optimizer]:
    param = torch.nn.Parameter(torch.ones(12, 9))
    param.grad = torch.randn(12, 9)
    return param, nystep.torch.Optimizer([("w", param)], rank=4)


def test_torch_fails_at_the_100th_skip_although_some_steps_are_applied() -> None:
    param, optimizer = create_torch_optimizer()
    with pytest.raises(nystep.NonFiniteError, match='100 of the last 200 steps.*"w"'):
        for step in range(1000):
            param.grad.fill_(math.nan if step % 100 else 1)
            optimizer.step()
    assert optimizer.report().steps_skipped == 100


def test_a_loss_scaler_may_start_at_a_very_high_scale() -> None:
    param, optimizer = create_torch_optimizer()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**60, growth_interval=5)
    for _ in range(300):
        optimizer.zero_grad()
        scaler.scale(param.half().sum().float()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert 45 <= optimizer.report().steps_skipped < 100


@pytest.mark.parametrize("edit", ["data", "held tensor", "held alias", "replaced"])
def test_torch_detects_a_nan_written_to_its_state(edit: str) -> None:
    param, optimizer = create_torch_optimizer()
    optimizer.step()
    arrays = optimizer.state[param] if edit == "replaced" else None
    tensor = optimizer.state[param]["core_variance"] if edit.startswith("held") else None
    tensor = tensor.detach() if edit == "held alias" else tensor
    for _ in range(3):
        optimizer.step()
    before = param.detach().clone()
    if edit == "data":
        optimizer.state[param]["core_variance"].data[1, 1] = math.nan
    elif edit == "replaced":
        arrays["core_variance"] = arrays["core_variance"] * math.nan
    else:
        tensor[1, 1] = math.nan
    for _ in range(2):
        with pytest.raises(nystep.NonFiniteError, match='"core_variance" of parameter "w"'):
            optimizer.step()
    assert torch.equal(param, before)


@pytest.mark.parametrize("holds_state", [False, True])
def test_an_ordinary_torch_step_sets_state_unchanged(holds_state: bool, monkeypatch: pytest.MonkeyPatch) -> None:
    state_unchanged_flags = []

    def record_call(*arguments) -> None:
        state_unchanged_flags.append(arguments[-1].state_unchanged)
        capi.call(*arguments)

    monkeypatch.setattr(_binding, "call", record_call)
    _, optimizer = create_torch_optimizer()
    optimizer.step()
    _state_dict = holds_state and optimizer.state_dict()
    for _ in range(3):
        optimizer.step()
    assert state_unchanged_flags == [0, not holds_state, 1, 1]


def test_state_unchanged_omits_the_scan() -> None:
    optimizer = capi.Optimizer([torch.ones(5)], rule="sgd", state="host")
    state = list(optimizer.get_state().values())
    optimizer.step([torch.ones(5)], 0.1, state=state)
    state[0][0] = math.inf
    optimizer.step([torch.ones(5)], 0.1, state=state, state_unchanged=1)
    state[0][0] = math.inf
    with assert_rejected(capi.lib.NYS_NONFINITE, '"momentum"'):
        optimizer.step([torch.ones(5)], 0.1, state=state)


def test_each_member_of_a_vmap_has_its_own_skip_history() -> None:
    transformation, params = create_transformation(0.01), make_tree(0, shapes={"bias": (4,)})
    nonfinite = {"bias": params["bias"] * np.nan}
    step = jax.jit(jax.vmap(transformation.step, in_axes=(0, 0, None)))
    states = stack_trees([transformation.init(params)] * 2)
    for gradients in [stack_trees([nonfinite, params]), stack_trees([params, nonfinite])] * 99:
        _, states = step(gradients, states, params)
    assert states.skipped.tolist() == [99, 99] and states.streak.tolist() == [0, 1]
    with pytest.raises(JAX_ERRORS, match='100 of the last 200 steps.*"bias"'):
        jax.block_until_ready(step(stack_trees([nonfinite, params]), states, params))


def test_a_released_jax_state_counts_its_consecutive_skips() -> None:
    transformation, params = create_transformation(0.01), make_tree(0, shapes={"bias": (4,)})
    nonfinite = {"bias": params["bias"] * np.nan}
    released_state = transformation.init(params)._replace(streak=np.int32(98))
    _, state = jax.block_until_ready(run_steps(transformation, params, [params, nonfinite], released_state))
    with pytest.raises(JAX_ERRORS, match="100 of the last 200 steps"):
        jax.block_until_ready(run_steps(transformation, params, [nonfinite], state))


def test_a_jax_step_on_nonfinite_state_fails() -> None:
    transformation, params = create_transformation(0.01), make_tree(0)
    state = transformation.init(params)
    with pytest.raises(JAX_ERRORS, match='"momentum" of parameter "bias" is not finite'):
        jax.block_until_ready(
            run_steps(transformation, params, [params], state._replace(f32=state.f32.at[0].set(np.nan)))
        )
