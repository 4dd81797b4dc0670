"""`nys_import_adam`."""

import pytest
import torch

import capi
from capi import ffi, lib
from support import compute_relative_error, compute_rms, compute_update, make_decaying_gradients

SHAPE = (48, 40)


def import_adam(optimizer, adamw, param_id=0, **fields):
    (state,) = adamw.state.values()
    mean, variance = (state[key].contiguous() for key in ("exp_avg", "exp_avg_sq"))
    defaults = {
        "mean": ffi.cast("void *", mean.data_ptr()),
        "variance": ffi.cast("void *", variance.data_ptr()),
        "element_count": mean.numel(),
        "step_count": int(state["step"]),
        "beta1": 0.9,
        "beta2": 0.999,
        "dtype": capi.TORCH_DTYPE_CODES[mean.dtype],
    }
    moments = capi.create_struct("nys_adam_moments", **defaults | fields)
    capi.call(lib.nys_import_adam, optimizer.handle, param_id, moments)


def run_adamw(gradients):
    param = torch.nn.Parameter(torch.zeros_like(gradients[0]))
    adamw = torch.optim.AdamW([param], 0.01, weight_decay=0)
    for param.grad in gradients:
        adamw.step()
    return param, adamw


def test_adamw_continues_exactly_in_another_memory_layout():
    gradients = make_decaying_gradients(SHAPE, 8, torch.float64)
    param, adamw = run_adamw(gradients[:5])
    optimizer = capi.Optimizer([param.detach().T.contiguous().T], rule="adamw")
    optimizer.step([gradients[0].T.contiguous().T], 0)
    import_adam(optimizer, adamw)
    for param.grad in gradients[5:]:
        adamw.step()
        optimizer.step([param.grad.T.contiguous().T], 0.01)
    assert compute_relative_error(optimizer.weights[0], param.detach()) < 1e-12


# clean-polar warms up from larger variances.
@pytest.mark.parametrize(("rule", "variance_factor"), [("clean", 1), ("clean-polar", 28.5)])
def test_a_clean_rule_gets_adams_gradient_scale_and_momentum(rule, variance_factor):
    drift = torch.randn(SHAPE[0], 1) @ torch.randn(1, SHAPE[1])
    row_scale = torch.logspace(-3, 0, SHAPE[0])[:, None]
    _, adamw = run_adamw([(drift + torch.randn(SHAPE)) * row_scale for _ in range(40)])
    (state,) = adamw.state.values()
    optimizer, fresh = (capi.Optimizer([torch.zeros(SHAPE)], rule=rule, rank=4) for _ in range(2))
    import_adam(optimizer, adamw)
    variance = state["exp_avg_sq"].double() / (1 - 0.999**40)
    # The conversion is exact for the mean. The mean square may be lower by this fraction.
    beta1 = float(optimizer.options()["beta1"])
    tolerance = (1 - beta1) / (1 + beta1)
    for name, axis in [("row_variance", 1), ("column_variance", 0)]:
        expected = variance_factor * variance.mean(axis)
        torch.testing.assert_close(optimizer.get_state()[name].flatten(), expected, rtol=tolerance, atol=0)

    # Under a gradient of weak noise, the update follows the imported momentum. A new state follows the noise.
    noise = 0.01 * torch.randn(SHAPE) * row_scale
    direction = state["exp_avg"] / variance.sqrt()
    updates = [compute_update(run, noise) for run in (optimizer, fresh)]
    cosines = [float((update * direction).mean()) / compute_rms(update) / compute_rms(direction) for update in updates]
    assert cosines[0] > 0.4 and abs(cosines[1]) < 0.1


@pytest.mark.parametrize(
    ("options", "fields", "pattern"),
    [
        ({}, {"element_count": 5}, "mean has 5 elements; expected 1920"),
        ({}, {"variance": ffi.NULL}, "variance is a null pointer"),
        ({}, {"beta2": 1.0}, "beta2 is 1"),
        ({}, {"step_count": 0}, "step_count is 0, but element 0 of mean"),
        ({}, {"dtype": lib.NYS_BF16}, "dtype is bf16"),
        ({}, {"param_id": 1}, "no parameter 1"),
        ({}, {"state_count": 1}, "state is not null"),
        ({"rule": "sgd"}, {}, "rule sgd"),
    ],
)
def test_invalid_moments_change_nothing(options, fields, pattern):
    gradients = make_decaying_gradients(SHAPE, 1)
    optimizer = capi.Optimizer([torch.zeros(SHAPE)], rank=4, **options)
    optimizer.step(gradients, 0.01)
    checkpoint = optimizer.dumps()
    with pytest.raises(capi.Error, match=pattern):
        import_adam(optimizer, run_adamw(gradients)[1], **fields)
    assert optimizer.dumps() == checkpoint


def test_a_caller_that_owns_the_state_must_pass_it():
    optimizer = capi.Optimizer([torch.zeros(SHAPE)], state="host", rule="adamw")
    _, adamw = run_adamw(make_decaying_gradients(SHAPE, 1))
    for fields, pattern in [
        ({}, "state=host"),
        ({"state": ffi.new("void *[3]"), "state_count": 2}, "state_count is 2; expected 3"),
        ({"state": ffi.new("void *[3]"), "state_count": 3}, '"momentum" is a null pointer'),
    ]:
        with pytest.raises(capi.Error, match=pattern):
            import_adam(optimizer, adamw, **fields)
