"""Loads and imports reject state that is not finite."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

import capi
import nystep.torch
from jax_support import make_tree
from nystep.jax import optimizer as create_transformation
from support import are_identical, assert_rejected, each_rule
from torch_support import clone_state, make_network, train_model


@each_rule
@pytest.mark.parametrize(("dtype", "value"), [(torch.float32, math.nan), (torch.float64, -math.inf)])
def test_a_checkpoint_is_rejected_for_each_array(rule: str, dtype: torch.dtype, value: float) -> None:
    source, target = (capi.Optimizer([torch.ones(12, 9, dtype=dtype)], rule=rule, rank=4) for _ in range(2))
    source.step([torch.randn(12, 9, dtype=dtype)], 0.1)
    before = target.dumps()
    for index, (name, state_array) in enumerate(source.get_state().items()):
        if not state_array.is_floating_point():
            continue
        info = capi.create_struct("nys_state_info")
        capi.call(capi.lib.nys_state_array, source.handle, 0, index, info)
        array = capi.view_as_tensor(info.data, info.bytes // capi.DTYPES[info.dtype].itemsize, info.dtype)
        array[-1] = value
        with assert_rejected(capi.lib.NYS_BAD_CHECKPOINT, f'"param0/{name}" is not finite'):
            target.loads(source.dumps())
        array[-1] = 0
    assert target.dumps() == before


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e300])
def test_a_state_dict_is_rejected_and_changes_nothing(value: float) -> None:
    model = make_network()
    optimizer = nystep.torch.Optimizer(model.named_parameters(), rank=4)
    train_model(model, optimizer, 2)
    before = clone_state(optimizer)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 0.5
    saved["state"][2]["core_variance"] = saved["state"][2]["core_variance"].double()
    saved["state"][2]["core_variance"][1, 1] = value
    with pytest.raises(ValueError, match="'core_variance' of parameter '2.weight' is not finite"):
        optimizer.load_state_dict(saved)
    assert are_identical(clone_state(optimizer), before) and optimizer.param_groups[0]["lr"] == 1e-3


def test_a_pickled_torch_optimizer_is_rejected() -> None:
    model = make_network()
    optimizer = nystep.torch.Optimizer(model.named_parameters(), rule="sgd")
    train_model(model, optimizer, 1)
    optimizer.state[model[2].bias]["momentum"][0] = math.nan
    with pytest.raises(ValueError, match="'momentum' of parameter '2.bias' is not finite"):
        pickle.loads(pickle.dumps(optimizer))


@pytest.mark.parametrize(("name", "value"), [("variance", math.nan), ("momentum", 1e300), ("counts", math.inf)])
def test_jax_pack_rejects_nonfinite_state(name: str, value: float) -> None:
    transformation = create_transformation(0.1)
    params = make_tree(0)
    arrays = transformation.unpack(transformation.init(params), params)
    arrays["bias"][name] = np.full(arrays["bias"][name].shape, value)
    with pytest.raises(ValueError, match=f"'{name}' of parameter 'bias' is not finite"):
        transformation.pack(arrays, params)
