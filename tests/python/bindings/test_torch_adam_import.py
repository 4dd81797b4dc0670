"""Continuing from the state dict of `torch.optim.AdamW`."""

import copy

import pytest
import torch

from nystep.torch import Optimizer
from support import compute_max_error
from torch_support import clone_weights, have_equal_weights, make_network, train_model


def run_adamw(optimizer_type=torch.optim.AdamW, dtype=torch.float64, **options):
    model = make_network(dtype).to(memory_format=torch.channels_last)
    optimizer = optimizer_type(model.parameters(), 0.003, (0.8, 0.95), 1e-6, 0.1, **options)
    return train_model(model, optimizer, 12), optimizer


@pytest.mark.parametrize("maximize", [False, True])
def test_adamw_continues_exactly(maximize):
    reference_model, reference_optimizer = run_adamw(maximize=maximize)
    model = copy.deepcopy(reference_model)
    optimizer = Optimizer(model.named_parameters(), rule="adamw")
    optimizer.load_state_dict(reference_optimizer.state_dict())
    for state, expected in zip(optimizer.state.values(), reference_optimizer.state.values(), strict=True):
        assert torch.equal(state["momentum"], expected["exp_avg"]) and state["step"].tolist() == [12, 12]
        assert torch.equal(state["variance"], expected["exp_avg_sq"])
    train_model(model, optimizer, range(12, 20))
    train_model(reference_model, reference_optimizer, range(12, 20))
    assert compute_max_error(clone_weights(model), clone_weights(reference_model)) < 1e-12


@pytest.mark.parametrize("rule", ["clean", "clean-core", "clean-polar"])
def test_a_clean_rule_takes_the_saved_settings_except_for_the_betas(rule):
    model, adamw = run_adamw(dtype=torch.float32)
    optimizer = Optimizer(model, rule=rule, rank=4)
    betas = optimizer.param_groups[0]["betas"]
    optimizer.load_state_dict(adamw.state_dict())
    settings = [optimizer.param_groups[0][key] for key in ("lr", "eps", "weight_decay", "betas", "rule")]
    assert settings == [0.003, 1e-6, 0.1, betas, rule]
    # A vector keeps its bias-corrected variance under the other beta2.
    variance, expected = optimizer.state[model[2].bias]["variance"], adamw.state[model[2].bias]["exp_avg_sq"]
    torch.testing.assert_close(variance / (1 - betas[1] ** 12), expected / (1 - 0.95**12), rtol=1e-6, atol=0)
    resumed_model = copy.deepcopy(model)
    resumed = Optimizer(resumed_model, rule=rule, rank=4)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert have_equal_weights(train_model(model, optimizer, 2), train_model(resumed_model, resumed, 2))


@pytest.mark.parametrize(
    ("corrupt", "pattern"),
    [
        (lambda saved: saved["param_groups"][0].update(amsgrad=True), "amsgrad"),
        (lambda saved: saved["param_groups"][0].update(decoupled_weight_decay=False), "weight_decay=0.1"),
        (lambda saved: saved["state"][2]["exp_avg"].fill_(torch.nan), '"2.weight".*mean is NaN'),
        (lambda saved: saved["state"][2]["exp_avg_sq"].fill_(-1), '"2.weight".*variance is -1'),
        (lambda saved: saved["state"][2].update(exp_avg=torch.zeros(24, 20)), r"'2.weight' has shape \(24, 20\)"),
        (lambda saved: saved["state"][2].update(step=-1), "step count is -1"),
        (lambda saved: saved["state"][2].update(mu_product=1), "another optimizer's"),
    ],
)
def test_an_invalid_state_of_adamw_changes_nothing(corrupt, pattern):
    saved = run_adamw()[1].state_dict()
    corrupt(saved)
    model, other_model = make_network(), make_network()
    optimizer, other = Optimizer(model.named_parameters()), Optimizer(other_model.named_parameters())
    train_model(model, optimizer, 1)
    with pytest.raises(ValueError, match=pattern):
        optimizer.load_state_dict(saved)
    assert have_equal_weights(train_model(model, optimizer, [1]), train_model(other_model, other, 2))
