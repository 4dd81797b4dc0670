"""The warning at the first skipped step that no loss scaler explains."""

import math

import numpy as np
import pytest
import torch

import nystep
import nystep.torch

pytestmark = pytest.mark.filterwarnings("error::nystep.SkippedStepWarning")


def test_numpy_warns_once() -> None:
    optimizer = nystep.Optimizer({"bias": np.zeros(1)})
    assert optimizer.step([np.ones(1)], 0.1)
    with pytest.warns(nystep.SkippedStepWarning, match='"bias" is not finite'):
        assert not optimizer.step([np.full(1, np.nan)], 0.1)
    assert not optimizer.step([np.full(1, np.nan)], 0.1)


def test_numpy_warns_only_if_the_loss_scale_does_not_decrease() -> None:
    optimizer = nystep.Optimizer([np.zeros(1)])
    for gradient, scale in [(math.inf, 16), (math.inf, 8), (1, 4), (math.inf, 8), (1, 8)]:
        optimizer.step([np.full(1, float(gradient))], 0.1, grad_multiplier=1 / scale)
    with pytest.warns(nystep.SkippedStepWarning):
        optimizer.step([np.full(1, np.inf)], 0.1, grad_multiplier=1 / 8)


@pytest.mark.parametrize("in_backward", [False, True])
def test_torch_warns_once_but_not_for_a_scalers_overflow(in_backward: bool) -> None:
    param = torch.nn.Parameter(torch.ones(3))
    optimizer = nystep.torch.Optimizer([("bias", param)])
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(param.sum() * 1e36).backward()
    scaler.step(optimizer)
    assert optimizer.report().steps_skipped == 1
    optimizer.step_in_backward = in_backward

    def step_with_nan() -> None:
        optimizer.zero_grad()
        (param.sum() * math.nan).backward()
        optimizer.step()

    with pytest.warns(nystep.SkippedStepWarning, match='"bias" is not finite'):
        step_with_nan()
    optimizer.load_state_dict(optimizer.state_dict())
    step_with_nan()
