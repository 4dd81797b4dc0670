"""AdamW's keywords, and the optimizer under Lightning, Accelerate, Trainer and `torch.compile`."""

import copy

import pytest
import torch
from torch import nn

from nystep.torch import Optimizer, unwrap
from support import are_identical, compute_max_error
from torch_support import clone_weights, compute_loss, have_equal_weights, make_network, train_model


def train_network(optimizer_type, step_count=5, **options):
    model = make_network()
    return train_model(model, optimizer_type(model.parameters(), 0.01, **options), step_count)


def test_the_keywords_of_adamw_do_not_change_the_result():
    keywords = {"fused": True, "foreach": False, "capturable": True, "amsgrad": False, "differentiable": False}
    assert have_equal_weights(train_network(Optimizer, maximize=False, **keywords), train_network(Optimizer))
    with pytest.raises(ValueError, match="differentiable=True"):
        train_network(Optimizer, differentiable=True)


@pytest.mark.parametrize(("rule", "reference_type"), [("adamw", torch.optim.AdamW), ("sgd", torch.optim.SGD)])
def test_maximize_matches_pytorch_in_each_group(rule, reference_type):
    def train(optimizer_type, **options):
        model = make_network(torch.float64)
        groups = [{"params": model[:3].parameters()}, {"params": model[3:].parameters(), "maximize": False}]
        optimizer = optimizer_type(groups, 0.01, weight_decay=0.1, maximize=True, **options)
        train_model(model, optimizer, 3)
        optimizer.load_state_dict(optimizer.state_dict())
        return [*clone_weights(train_model(model, optimizer, range(3, 6))), model[0].weight.grad]

    expected = train(reference_type, **({"momentum": 0.9} if rule == "sgd" else {}))
    assert compute_max_error(train(Optimizer, rule=rule), expected) < 1e-10


def test_maximize_under_clean_equals_minimizing_the_negated_loss():
    model = make_network()
    optimizer = Optimizer(model.parameters(), 0.01, maximize=True)
    for step in range(5):
        optimizer.zero_grad()
        (-compute_loss(model, step)).backward()
        optimizer.step()
    assert have_equal_weights(model, train_network(Optimizer))


def test_module_gives_names_and_roles_to_a_trainers_groups():
    model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32))
    groups = [{"params": [model[1].weight, model[0].weight]}, {"params": model[1].bias, "weight_decay": 0}]
    optimizer = Optimizer(groups, rule="muon", module=model)
    rules = {name: param.rule for name, param in copy.deepcopy(optimizer).report().params.items()}
    assert rules == {"1.weight": "muon", "0.weight": "adamw", "1.bias": "adamw"}
    with pytest.raises(ValueError, match=r"shape \(3,\), is not in module"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(3))]})


@pytest.mark.parametrize("optimizer_type", [torch.optim.AdamW, Optimizer])
def test_accelerate_detects_an_overflow(optimizer_type):
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer

    Accelerator(cpu=True)
    param, scaler = nn.Parameter(torch.ones(8)), torch.amp.GradScaler("cpu")
    inner = optimizer_type([param], lr=0.5, weight_decay=0)
    optimizer = AcceleratedOptimizer(inner, scaler=scaler)
    for factor, is_skipped, expected in [(torch.inf, True, 1.0), (2.0, False, 0.5)]:
        optimizer.zero_grad()
        scaler.scale(param.sum() * factor).backward()
        optimizer.step()
        assert optimizer.step_was_skipped is is_skipped and param.tolist() == pytest.approx([expected] * 8)
    if optimizer_type is Optimizer:
        assert unwrap(optimizer) is inner and inner.report().grad_norm == pytest.approx(2 * 8**0.5)
    else:
        with pytest.raises(TypeError, match="wraps a AdamW"):
            unwrap(optimizer)


def fit_with_lightning(create_optimizer, precision, on_step=lambda optimizer: None):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = make_network()

        def training_step(self, _, step):
            on_step(self.optimizers())
            return compute_loss(self.network, step)

        def configure_optimizers(self):
            return create_optimizer(self.parameters())

    scaler = torch.amp.GradScaler("cpu", 1024) if precision == "16-mixed" else None
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    plugins = [MixedPrecision(precision, "cpu", scaler)]
    module = Regression()
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", plugins=plugins, gradient_clip_val=0.01, **quiet)
    trainer.fit(module, range(4))
    return clone_weights(module)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_lightning_clips_under_mixed_precision_as_for_adamw(precision):
    # With this eps the update is proportional to the clipped gradient.
    options = {"lr": 0.1, "eps": 0.1, "weight_decay": 0}
    expected = fit_with_lightning(lambda params: torch.optim.AdamW(params, **options), precision)
    actual = fit_with_lightning(lambda params: Optimizer(params, rule="adamw", fused=True, **options), precision)
    assert compute_max_error(actual, expected) < 1e-5 < compute_max_error(clone_weights(make_network()), expected)


@pytest.mark.filterwarnings("ignore")
def test_methods_of_lightnings_wrapper_act_on_the_optimizer():
    counts = []

    def reload_state(wrapper):
        assert wrapper.report().state_bytes > 0 and len(wrapper.state) == len(wrapper.state_dict()["state"])
        saved = copy.deepcopy(wrapper.state_dict())
        counts.extend(int(arrays["counts"][1]) for arrays in list(saved["state"].values())[:1])
        saved["param_groups"][0]["lr"] = 0.01
        wrapper.load_state_dict(saved)

    actual = fit_with_lightning(lambda params: Optimizer(params, 1.0), "bf16-mixed", reload_state)
    assert counts == [1, 2, 3]
    assert are_identical(actual, fit_with_lightning(lambda params: Optimizer(params, 0.01), "bf16-mixed"))


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_step_follows_a_schedule_without_recompiling():
    model, reference_model = make_network(), make_network()
    optimizer, reference_optimizer = Optimizer(model.parameters()), Optimizer(reference_model.parameters())
    compiled_step = torch.compile(optimizer.step, backend="eager")
    for step in range(6):
        optimizer.param_groups[0]["lr"] = reference_optimizer.param_groups[0]["lr"] = 0.01 / (1 + step)
        optimizer.zero_grad()
        compute_loss(model, step).backward()
        with torch.compiler.set_stance("fail_on_recompile" if step > 0 else "default"):
            compiled_step()
        train_model(reference_model, reference_optimizer, [step])
    assert have_equal_weights(model, reference_model)
    assert optimizer.state_dict()["param_groups"] == reference_optimizer.state_dict()["param_groups"]
