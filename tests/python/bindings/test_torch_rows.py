"""Sparse gradients, and trainers that prune or append rows."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import nystep
from nystep.torch import Optimizer
from support import are_identical, compute_max_error
from torch_support import clone_weights, have_equal_weights, make_network, train_model

# The active rows cross several capacities, in both directions.
BATCH_SIZES = [5, 40, 0, 300, 12, 70]


def create_embedding_model(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(100, 24, sparse=True), nn.Linear(24, 40)).to(dtype)


def backward_batch(model, step):
    model.zero_grad()
    tokens = torch.randint(100, (BATCH_SIZES[step],), generator=torch.Generator().manual_seed(step))
    model(tokens).sin().sum().backward()


def train_embedding(model, optimizers, steps=range(6)):
    for step in steps:
        backward_batch(model, step)
        for optimizer in optimizers:
            optimizer.step()
    return model


@pytest.mark.parametrize("rule", ["adamw", "clean", "clean-polar"])
def test_a_sparse_table_matches_sparse_adam(rule):
    options = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-20}
    model, reference_model = create_embedding_model(), create_embedding_model()
    for network in (model, reference_model):
        network[1].requires_grad_(False)
    optimizer = Optimizer(model.named_parameters(), rule=rule, **options)
    # SparseAdam counts a step without active rows too.
    train_embedding(reference_model, [torch.optim.SparseAdam(reference_model[0].parameters(), **options)])
    assert compute_max_error(clone_weights(train_embedding(model, [optimizer])), clone_weights(reference_model)) < 1e-12


def test_sparse_sgd_without_momentum_matches_pytorch_under_clipping_and_maximize():
    model, reference_model = create_embedding_model(), create_embedding_model()
    optimizer = Optimizer(model.parameters(), 0.1, rule="sgd", momentum=0, clip_norm=1, maximize=True)
    reference_optimizer = torch.optim.SGD(reference_model.parameters(), 0.1, maximize=True)
    reference_model[0].sparse = False
    for step in range(6):
        backward_batch(reference_model, step)
        norm = nn.utils.clip_grad_norm_(reference_model.parameters(), 1)
        reference_optimizer.step()
        train_embedding(model, [optimizer], [step])
        assert optimizer.report().grad_norm == pytest.approx(float(norm), rel=1e-12)
    assert compute_max_error(clone_weights(model), clone_weights(reference_model)) < 1e-12


def test_a_sparse_step_accesses_only_the_active_rows_and_reports_the_table():
    model = create_embedding_model()
    optimizer = Optimizer(model, 0.01, weight_decay=0.0)
    assert optimizer.report().params["0.weight"].rule == "adamw"
    before = clone_weights(model)[0]
    train_embedding(model, [optimizer], [0])
    report = optimizer.report()
    expected_rms = float(((model[0].weight.detach() - before) / 0.01).square().mean().sqrt())
    assert list(report.params) == ["0.weight", "1.weight", "1.bias"]
    assert report.params["0.weight"].update_rms == pytest.approx(expected_rms, rel=1e-9)
    assert report.state_bytes == sum(array.nbytes for state in optimizer.state.values() for array in state.values())
    lines = optimizer.describe().splitlines()
    assert lines[1].split() == f"0.weight 100x24 0 adamw - - 38416 {expected_rms:.3f} - embedding".split()
    assert lines[4].startswith(f"state: {report.state_bytes} bytes")

    optimizer.param_groups[0]["weight_decay"] = 0.5
    before = clone_weights(model)[0]
    train_embedding(model, [optimizer], [4])
    changed_rows = (model[0].weight != before).any(1).nonzero().flatten()
    assert torch.equal(changed_rows, model[0].weight.grad.coalesce().indices()[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sparse_run_resumes_and_steps_in_backward_bit_identically(dtype):
    def start_run(**options):
        model = create_embedding_model(dtype)
        return model, Optimizer(model.named_parameters(), 0.01, **options)

    model, optimizer = start_run()
    train_embedding(model, [optimizer], range(3))
    resumed_model, resumed = start_run()
    resumed_model.load_state_dict(model.state_dict())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train_embedding(model, [optimizer], range(3, 6))
    assert have_equal_weights(train_embedding(resumed_model, [resumed], range(3, 6)), model)
    backward_model, in_backward = start_run(step_in_backward=True)
    assert have_equal_weights(train_embedding(backward_model, [in_backward]), model)


def test_a_nan_in_a_sparse_gradient_or_its_state_changes_no_weight():
    model = create_embedding_model()
    optimizer = Optimizer(model.named_parameters(), 0.01)
    before = clone_weights(train_embedding(model, [optimizer], range(2)))
    model[0].weight.grad._values()[0, 0] = torch.nan
    with pytest.warns(nystep.SkippedStepWarning, match='"0.weight" is not finite'):
        optimizer.step()
    optimizer.state[model[0].weight]["variance"][:] = torch.nan
    with pytest.raises(nystep.NonFiniteError, match="'variance' of parameter '0.weight'"):
        train_embedding(model, [optimizer], [1])
    assert are_identical(model.parameters(), before)


def test_a_matrix_with_state_takes_a_sparse_gradient_as_a_dense_one():
    def train(is_sparse):
        model = create_embedding_model()
        optimizer = Optimizer(model.parameters(), 0.01, rank=4)
        for step in range(2):
            model[0].sparse = is_sparse and step > 0
            train_embedding(model, [optimizer], [step])
        return clone_weights(model)

    assert compute_max_error(train(True), train(False)) < 1e-12


def resize_rows(optimizer, resize, resize_state, keys):
    """Replaces the parameter and its state, as gsplat does for all keys and the original trainer for Adam's two."""
    group = optimizer.param_groups[0]
    state = optimizer.state.pop(group["params"][0])
    for key in keys or state.keys() - {"step"}:
        state[key] = resize_state(state[key])
    group["params"] = [nn.Parameter(resize(group["params"][0].detach()))]
    optimizer.state[group["params"][0]] = state


@pytest.mark.parametrize(("rule", "keys"), [("adamw", None), ("adamw", ["exp_avg", "exp_avg_sq"]), ("sgd", None)])
def test_pruning_and_appending_rows_matches_pytorch(rule, keys):
    def train(optimizer_type, **options):
        torch.manual_seed(0)
        points = nn.Parameter(torch.randn(30, 4, 3, dtype=torch.float64))
        optimizer = optimizer_type([{"params": [points], "name": "means"}], lr=0.01, weight_decay=0.1, **options)
        for step in range(9):
            (points,) = optimizer.param_groups[0]["params"]
            points.grad = torch.randn_like(points)
            optimizer.step()
            mask = torch.rand(len(points)) < 0.7
            if step in (2, 6):
                resize_rows(optimizer, lambda rows, mask=mask: rows[mask], lambda rows, mask=mask: rows[mask], keys)
            elif step == 4:
                append_zeros = lambda rows: torch.cat([rows, torch.zeros_like(rows[:5])])  # noqa: E731
                resize_rows(optimizer, lambda rows: torch.cat([rows, rows[:5]]), append_zeros, keys)
        return [points.detach()]

    expected = train(torch.optim.AdamW) if rule == "adamw" else train(torch.optim.SGD, momentum=0.9)
    assert compute_max_error(train(Optimizer, rule=rule), expected) < 1e-12


@pytest.mark.parametrize("is_flattened", [False, True])
def test_a_distributed_checkpoint_keeps_the_librarys_names_under_adamw(is_flattened):
    model, other_model = make_network(), make_network()
    optimizer, other = Optimizer(model.parameters(), rule="adamw"), Optimizer(other_model.parameters(), rule="adamw")
    options = StateDictOptions(flatten_optimizer_state_dict=is_flattened)
    other_model.load_state_dict(train_model(model, optimizer, 2).state_dict())
    optimizer.zero_grad()
    assert list(optimizer.state_dict()["state"][0]) == ["momentum", "variance", "counts"]
    saved = copy.deepcopy(get_optimizer_state_dict(model, optimizer, options=options))
    set_optimizer_state_dict(other_model, other, saved, options=options)
    assert have_equal_weights(train_model(other_model, other, 2), train_model(model, optimizer, 2))
