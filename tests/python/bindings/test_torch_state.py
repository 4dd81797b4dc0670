"""The PyTorch binding's state dicts and copies."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch

from nystep.torch import Optimizer
from support import are_identical, each_rule
from torch_support import clone_state, compute_loss, have_equal_weights, make_network, needs_gpu, train_model


def create_trained_run(dtype=torch.float32, steps=4, **options):
    model = make_network(dtype)
    optimizer = Optimizer(
        model.named_parameters(), 0.01, **{"rank": 4, "refresh_every": 3, "refresh_first": 2, **options}
    )
    return train_model(model, optimizer, steps), optimizer


def round_trip_state_dict(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@each_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
def test_a_loaded_run_continues_bit_identically_with_the_saved_options(rule, dtype):
    model, optimizer = create_trained_run(dtype, rule=rule, weight_decay=0.1, clip_norm=0.5, seed=7)
    other_model = copy.deepcopy(model)
    resumed = Optimizer(other_model.parameters())
    resumed.load_state_dict(round_trip_state_dict(optimizer.state_dict()))
    assert are_identical(clone_state(resumed), clone_state(optimizer))
    assert torch.bfloat16 not in {array.dtype for array in clone_state(resumed)}
    assert have_equal_weights(
        train_model(other_model, resumed, range(4, 9)), train_model(model, optimizer, range(4, 9))
    )


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))], ids=["copy", "pickle"]
)
def test_a_copy_is_independent_and_continues_identically(duplicate, in_backward):
    model, optimizer = create_trained_run(step_in_backward=in_backward, threads=1)
    other_model, copied = duplicate((model, optimizer))
    assert copied.step_in_backward == in_backward
    assert not have_equal_weights(train_model(model, optimizer, range(4, 9)), other_model)
    assert have_equal_weights(train_model(other_model, copied, range(4, 9)), model)
    copied.add_param_group({"params": [("new", torch.zeros(3, requires_grad=True))]})
    assert copied.param_groups[1]["rank"] == 4


def test_loading_shares_no_memory_with_the_source_and_keeps_none_of_the_old_state():
    (_, source), (model, optimizer) = create_trained_run(), create_trained_run(steps=1)
    saved, before, old = source.state_dict(), clone_state(source), []
    for _ in range(100):
        old += [weakref.ref(array) for state in optimizer.state.values() for array in state.values()]
        old.append(weakref.ref(optimizer._binding.handle))
        optimizer.load_state_dict(saved)
        train_model(model, optimizer, 1)
    gc.collect()
    assert are_identical(clone_state(source), before) and not any(reference() is not None for reference in old)


def test_loading_its_own_state_dict_copies_nothing():
    _, optimizer = create_trained_run()
    before = [array.data_ptr() for state in optimizer.state.values() for array in state.values()]
    optimizer.load_state_dict(optimizer.state_dict())
    assert before == [array.data_ptr() for state in optimizer.state.values() for array in state.values()]


@pytest.mark.parametrize("edit", ["replaced", "moved", "widened", "transposed"])
def test_state_that_the_trainer_replaces_is_used(edit):
    (model, optimizer), (other_model, reference_optimizer) = create_trained_run(), create_trained_run()
    for state in optimizer.state.values():
        for name, array in state.items():
            if edit == "moved":
                old, array.data = array.data, array.data.clone()
            elif edit == "widened" and array.is_floating_point():
                old, state[name] = array, array.to(torch.float64, copy=True)
            else:
                old, state[name] = (
                    array,
                    array.t().clone(memory_format=torch.contiguous_format).t()
                    if edit == "transposed"
                    else array.clone(),
                )
            old.zero_()
    assert have_equal_weights(
        train_model(model, optimizer, range(4, 8)), train_model(other_model, reference_optimizer, range(4, 8))
    )
    assert are_identical(clone_state(optimizer), clone_state(reference_optimizer))


REFERENCE_ACCESSORS = {
    "the whole state": (lambda state, param: state, lambda held_state, param: held_state[param]["left_basis"]),
    "a parameter's arrays": (lambda state, param: state[param], lambda held_state, param: held_state["left_basis"]),
    "one array": (lambda state, param: state[param]["left_basis"], lambda held_state, param: held_state),
}


@pytest.mark.parametrize("reference_kind", REFERENCE_ACCESSORS)
def test_state_that_is_moved_through_an_old_reference_is_used(reference_kind):
    (model, optimizer), (other_model, reference_optimizer), (get_reference, get_array) = (
        create_trained_run(),
        create_trained_run(),
        REFERENCE_ACCESSORS[reference_kind],
    )
    assert optimizer._binding.is_state_exclusive
    held_state = get_reference(optimizer.state, model[2].weight)
    train_model(model, optimizer, range(4, 8))
    array = get_array(held_state, model[2].weight)
    old, array.data = array.data, array.data.clone()
    old.zero_()
    assert have_equal_weights(
        train_model(model, optimizer, range(8, 12)), train_model(other_model, reference_optimizer, range(4, 12))
    )


def test_clearing_the_state_resets_it():
    model, optimizer = create_trained_run()
    other_model = copy.deepcopy(model)
    optimizer.state.clear()
    new_optimizer = Optimizer(other_model.named_parameters(), 0.01, rank=4, refresh_every=3, refresh_first=2)
    assert have_equal_weights(train_model(model, optimizer, 3), train_model(other_model, new_optimizer, 3))


def test_the_users_hooks_receive_the_full_state():
    (_, optimizer), state_sizes = create_trained_run(), []
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: state_sizes.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda loaded: state_sizes.append(len(loaded.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert state_sizes == [8, 8]


def make_adamax_state_dict():
    model = make_network()
    optimizer = torch.optim.Adamax(model.parameters())
    compute_loss(model, 0).backward()
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(
    ("corrupt", "error_type", "pattern"),
    [
        (lambda saved: saved["state"][2].pop("left_basis"), ValueError, "'2.weight' lacks left_basis"),
        (lambda saved: saved["state"][6].update(counts=torch.zeros(3)), ValueError, "'counts' of parameter '5.weight'"),
        (lambda saved: saved["state"][6].update(counts=torch.zeros(2)), TypeError, "float32, not int64"),
        (lambda saved: saved["param_groups"][0].update(rank=5), ValueError, "'0.weight' has shape"),
        (lambda saved: saved["param_groups"][0].update(eps=-1), ValueError, "eps"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), ValueError, r"\[7\] parameters"),
        (lambda saved: saved.update(make_adamax_state_dict()), ValueError, "another optimizer's"),
    ],
)
def test_a_mismatched_state_dict_changes_nothing(corrupt, error_type, pattern):
    (model, optimizer), (other_model, reference_optimizer) = create_trained_run(), create_trained_run()
    saved = round_trip_state_dict(create_trained_run(steps=1, weight_decay=0.5)[1].state_dict())
    corrupt(saved)
    with pytest.raises(error_type, match=pattern):
        optimizer.load_state_dict(saved)
    assert have_equal_weights(train_model(model, optimizer, 2), train_model(other_model, reference_optimizer, 2))


@needs_gpu
def test_the_state_follows_a_model_to_the_gpu_and_back():
    model, optimizer = create_trained_run()
    for device in ("cuda", "cpu"):
        train_model(model.to(device), optimizer, 1)
        assert {array.device.type for array in clone_state(optimizer)} == {device}
    assert optimizer.state[model[0].weight]["counts"].tolist() == [6, 6]


def test_capturable_changes_neither_a_cpu_step_nor_a_state_dict():
    model, other_model = make_network(), make_network()
    default_optimizer, capturable = Optimizer(model.parameters()), Optimizer(other_model.parameters(), capturable=True)
    assert have_equal_weights(train_model(model, default_optimizer, 2), train_model(other_model, capturable, 2))
    assert capturable.state_dict()["param_groups"] == default_optimizer.state_dict()["param_groups"]
    capturable.load_state_dict(default_optimizer.state_dict())
    assert capturable.capturable and copy.deepcopy(capturable).capturable and not default_optimizer.capturable
