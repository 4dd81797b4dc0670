"""The PyTorch binding's steps."""

import gc

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import capi
from nystep.torch import Optimizer
from support import are_identical, compute_max_error, compute_relative_error, each_dtype, each_rule, releases_gil
from torch_support import (
    clone_state,
    clone_weights,
    compute_loss,
    each_device,
    have_equal_weights,
    make_network,
    needs_gpu,
    train_model,
)


@each_rule
@each_dtype
def test_steps_are_bit_identical_to_the_c_api(rule, dtype):
    options = {"rule": rule, "rank": 8, "refresh_every": 2, "refresh_first": 2, "weight_decay": 0.1, "clip_norm": 1}
    shapes = [(40, 24), (12, 4, 3, 3), (1, 20, 16), (40,), (1, 9), (9, 1), (1, 1), (), (0, 5)]
    params = [nn.Parameter(torch.randn(shape).to(dtype)) for shape in shapes]
    c_optimizer, optimizer = (
        capi.Optimizer([param.detach().clone() for param in params], **options),
        Optimizer(params, 0.01, **options),
    )
    addresses = [param.data_ptr() for param in params]
    for step in range(6):
        for index, param in enumerate(params):
            param.grad = None if index == step else torch.randn_like(param)
        c_optimizer.step([param.grad for param in params], 0.01)
        optimizer.step()
    assert are_identical(params, c_optimizer.weights) and addresses == [param.data_ptr() for param in params]
    for index, param in enumerate(params):
        actual, expected = optimizer.state[param], c_optimizer.get_state(index)
        assert all(torch.equal(actual[name].flatten(), array.flatten()) for name, array in expected.items())
    assert optimizer.describe().splitlines()[:-2] == c_optimizer.describe().splitlines()[:-2]


SCHEDULES = {
    "one cycle, with momentum": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.02, 0.005], total_steps=30),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 30),
    "warm-up from zero": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 30),
}


@each_device
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("is_lr_tensor", [False, True], ids=["float lr", "tensor lr"])
def test_adamw_matches_pytorchs_under_a_schedule(schedule, is_lr_tensor, device):
    def run_training(optimizer_type, **options):
        model = make_network(torch.float64, device)
        groups = [
            {"params": [param for param in model.parameters() if param.dim() > 1]},
            {
                "params": [param for param in model.parameters() if param.dim() == 1],
                "weight_decay": 0,
                "betas": (0.8, 0.9),
            },
        ]
        for group, lr in zip(groups, (0.01, 0.003), strict=True):
            group["lr"] = torch.tensor(lr, dtype=torch.float64, device=device) if is_lr_tensor else lr
        optimizer = optimizer_type(groups, eps=1e-6, weight_decay=0.1, **options)
        return [
            param.cpu() for param in clone_weights(train_model(model, optimizer, 29, SCHEDULES[schedule](optimizer)))
        ]

    assert (
        compute_max_error(run_training(Optimizer, rule="adamw"), run_training(torch.optim.AdamW, foreach=False)) < 1e-10
    )


def test_a_group_takes_the_defaults_of_its_own_rule():
    first, second, third = (nn.Parameter(torch.zeros(2, 8, 8)) for _ in range(3))
    optimizer = Optimizer([{"params": first}, {"params": second, "rule": "muon", "note": "kept"}], eps=1e-6)
    optimizer.add_param_group({"params": third, "momentum": 0.5, "batch_dims": 1, "rank": 4})
    assert [group["betas"] for group in optimizer.param_groups] == [(0.9, 0.99), (0.95, 0.95), (0.5, 0.99)]
    assert optimizer.param_groups[1].items() >= {"eps": 1e-6, "nesterov": True, "note": "kept"}.items()
    layouts = [(param.rule, param.matrices, param.rows, param.columns) for param in optimizer.report().params.values()]
    assert layouts == [("adamw", 1, 2, 64), ("muon", 1, 2, 64), ("clean", 2, 8, 8)]


def test_groups_are_read_again_on_every_step():
    param = nn.Parameter(torch.randn(20, 16))
    optimizer = Optimizer([param], 0.1, rank=4, refresh_first=2)
    c_optimizer = capi.Optimizer([param.detach().clone()], rank=4)
    for option_update in [
        {},
        {"weight_decay": 0.5},
        {"refresh_every": 1, "mu": 0.2},
        {"clip_norm": 1},
        {"momentum": 0.1},
    ]:
        optimizer.param_groups[0].update(option_update)
        c_optimizer.set(**option_update)
        param.grad = torch.randn_like(param)
        optimizer.step()
        c_optimizer.step([param.grad], 0.1)
        assert torch.equal(param, c_optimizer.weights[0]), option_update


def test_a_closure_runs_with_gradients_and_its_loss_is_returned():
    model, losses = make_network(), []
    optimizer = Optimizer(model.parameters(), 0.01)

    def closure():
        losses.append(compute_loss(model, 0))
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        assert optimizer.step(closure) is losses[0]
    reference_model = make_network()
    assert have_equal_weights(model, train_model(reference_model, Optimizer(reference_model.parameters(), 0.01), 1))


def test_a_graph_that_saved_the_old_weights_raises():
    model = make_network()
    optimizer, loss = Optimizer(model.parameters()), compute_loss(model, 0)
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_device
def test_a_nan_skips_the_step_and_names_the_parameter(device):
    model = make_network(device=device)
    optimizer = Optimizer(model.named_parameters(), weight_decay=0.1)
    before = clone_weights(train_model(model, optimizer, 2))
    assert optimizer.skip_reason is None
    model[2].bias.grad[3] = float("nan")
    optimizer.step()
    assert are_identical(model.parameters(), before) and '"2.bias"' in optimizer.skip_reason
    optimizer.param_groups[0]["nonfinite"] = "error"
    with pytest.raises(FloatingPointError, match='"2.bias"'):
        optimizer.step()


@each_device
@pytest.mark.parametrize("is_clamped", [False, True], ids=["scaled", "unscaled and clamped"])
def test_a_grad_scaler_divides_and_skips_as_for_adamw(is_clamped, device):
    def run_training(optimizer_type, **options):
        model = make_network(device=device)
        optimizer, scaler = (
            optimizer_type(model.parameters(), 0.01, eps=1e-3, **options),
            torch.amp.GradScaler(device, 1024),
        )
        for step in range(8):
            optimizer.zero_grad()
            scaler.scale(compute_loss(model, step)).backward()
            if step == 3:
                model[0].bias.grad[0] = float("inf")
            if is_clamped:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_value_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
        return [param.cpu() for param in clone_weights(model)]

    assert (
        compute_max_error(run_training(Optimizer, rule="adamw", weight_decay=0.01), run_training(torch.optim.AdamW))
        < 1e-5
    )


def test_the_clipping_norm_is_that_of_the_unscaled_gradients():
    model = make_network()
    optimizer, scaler = Optimizer(model.parameters(), clip_norm=0.1), torch.amp.GradScaler("cpu", 1024)
    scaler.scale(compute_loss(model, 0)).backward()
    norm = nn.utils.get_total_norm([param.grad for param in model.parameters()])
    scaler.step(optimizer)
    assert optimizer.report().grad_norm == pytest.approx(float(norm) / 1024, rel=1e-5)


@each_rule
@each_device
def test_steps_in_backward_equal_full_steps_and_free_the_gradients(rule, device):
    def run_training(in_backward):
        model = make_network(device=device)
        groups = [{"params": model[:3].parameters()}, {"params": model[3:].parameters(), "lr": 0.003}]
        optimizer = Optimizer(groups, 0.01, rule=rule, rank=4, weight_decay=0.1, step_in_backward=in_backward)
        train_model(model, optimizer, 12, lr_scheduler.LambdaLR(optimizer, lambda step: step / 10))
        assert all((param.grad is None) == in_backward for param in model.parameters())
        return model

    assert have_equal_weights(run_training(True), run_training(False))


def test_steps_in_backward_can_accumulate_and_stop_when_their_optimizer_is_freed():
    model, reference_model = make_network(), make_network()
    optimizer, reference_optimizer = (
        Optimizer(model.parameters(), step_in_backward=True),
        Optimizer(reference_model.parameters()),
    )
    for batch in range(3):
        optimizer.step_in_backward = batch == 2
        compute_loss(model, batch).backward()
        compute_loss(reference_model, batch).backward()
    reference_optimizer.step()
    assert have_equal_weights(model, reference_model)
    del optimizer
    gc.collect()
    compute_loss(model, 0).backward()
    assert have_equal_weights(model, reference_model) and model[0].weight.grad is not None


LAYOUTS = {
    "transposed": lambda grad: grad.mT.contiguous().mT,
    "sliced": lambda grad: grad.repeat_interleave(2, -1)[..., ::2],
    "channels last": lambda grad: grad.contiguous(memory_format=torch.channels_last),
    "plain": lambda grad: grad,
}


@pytest.mark.parametrize("rule", ["clean", "adamw"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_and_gradients_may_have_any_memory_layout(rule, layout):
    start = torch.randn(24, 5, 3, 2, dtype=torch.float64)
    contiguous, strided = nn.Parameter(start.clone()), nn.Parameter(LAYOUTS[layout](start.clone()))
    optimizers = [Optimizer([param], 0.1, rule=rule, rank=4) for param in (contiguous, strided)]
    for apply_layout in [*LAYOUTS.values(), lambda grad: grad[:1].expand_as(grad)] * 2:
        strided.grad = apply_layout(torch.randn_like(start))
        contiguous.grad = strided.grad.contiguous()
        for optimizer in optimizers:
            optimizer.step()
    assert (
        compute_relative_error(strided.detach(), contiguous.detach())
        < 1e-9
        < compute_relative_error(contiguous.detach(), start)
    )


def test_a_model_may_change_type_and_layout_between_steps():
    def run_training(optimizer_type, **options):
        model = make_network()
        optimizer = optimizer_type(model.parameters(), 0.01, weight_decay=0.1, **options)
        train_model(model, optimizer, 3).to(torch.float64).to(memory_format=torch.channels_last)
        if optimizer_type is torch.optim.AdamW:
            optimizer.load_state_dict(optimizer.state_dict())
        train_model(model, optimizer, 3)
        for param in model.parameters():
            param.data = param.data.clone()
        return clone_weights(train_model(model, optimizer, 3))

    with torch.optim.preserve_state_dtype_on_load(False):
        assert compute_max_error(run_training(Optimizer, rule="adamw"), run_training(torch.optim.AdamW)) < 1e-5


def test_parameters_may_be_frozen_unfrozen_lazy_and_added():
    def run_training(optimizer_type, **options):
        model = make_network()
        model[5] = nn.LazyLinear(12)
        model[0].requires_grad_(False)
        int8_param = nn.Parameter(torch.zeros(3, dtype=torch.int8), requires_grad=False)
        optimizer = optimizer_type(
            [*model[:2].parameters(), *model[3:].parameters(), int8_param], 0.01, weight_decay=0.1, **options
        )
        train_model(model, optimizer, 2)[0].requires_grad_(True)
        train_model(model, optimizer, 2)
        optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.001})
        return clone_weights(train_model(model, optimizer, 2))

    assert compute_max_error(run_training(Optimizer, rule="adamw"), run_training(torch.optim.AdamW)) < 1e-5


def test_gradients_may_be_wider_than_the_weights():
    param = nn.Parameter(torch.randn(20, 16).bfloat16())
    param.grad_dtype, c_optimizer = torch.float32, capi.Optimizer()
    optimizer, param.grad = Optimizer([param], 0.1), torch.randn(20, 16)
    c_optimizer.add(param.detach().clone(), like=param.grad)
    c_optimizer.step([param.grad], 0.1)
    optimizer.step()
    assert torch.equal(param, c_optimizer.weights[0])


def test_a_step_runs_under_torch_compile_and_inference_mode():
    model, reference_model = make_network(), make_network()
    optimizer = Optimizer(model.parameters())
    for step, take_step in enumerate(
        [torch.inference_mode()(optimizer.step), torch.compile(optimizer.step, backend="eager")]
    ):
        optimizer.zero_grad()
        compute_loss(model, step).backward()
        take_step()
    assert have_equal_weights(model, train_model(reference_model, Optimizer(reference_model.parameters()), 2))


def test_the_gil_is_released_during_a_step():
    param = nn.Parameter(torch.randn(512, 512))
    optimizer, param.grad = Optimizer([param], rule="muon", threads=1), torch.randn(512, 512)
    optimizer.step()
    assert releases_gil(optimizer.step, optimizer.report)


@needs_gpu
@each_rule
def test_a_gpu_agrees_with_the_cpu_on_a_side_stream(rule):
    def run_training(device, stream):
        model = make_network(device=device)
        optimizer = Optimizer(model.parameters(), 0.001, rule=rule, rank=4, clip_norm=1, tf32=False)
        with torch.cuda.stream(stream), torch.backends.cudnn.flags(allow_tf32=False):
            train_model(model, optimizer, 4)
            assert all(array.device.type == device for array in clone_state(optimizer))
            return [param.cpu() for param in clone_weights(model)]

    # The first covariances are singular, so under `soap` each eigensolver chooses other bases.
    expected = run_training("cuda" if rule == "soap" else "cpu", None)
    assert compute_max_error(run_training("cuda", torch.cuda.Stream()), expected) < 1e-3


@needs_gpu
def test_an_ordinary_step_under_a_grad_scaler_does_not_synchronize():
    model = make_network(device="cuda")
    optimizer, scaler = Optimizer(model.parameters(), clip_norm=1), torch.amp.GradScaler()
    train_model(model, optimizer, 2)
    scaler.scale(compute_loss(model, 0)).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        scaler.step(optimizer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.report().steps_applied == 3
