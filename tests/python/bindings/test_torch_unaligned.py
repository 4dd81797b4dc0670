"""Tensors at unaligned addresses, as `from_pretrained` maps them from a safetensors file."""

import pytest
import torch

from nystep.torch import Optimizer
from support import are_identical
from torch_support import clone_state, have_equal_weights, make_network, train_model


def copy_unaligned(tensor: torch.Tensor) -> torch.Tensor:
    memory = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1)
    assert memory.data_ptr() % tensor.element_size()
    return memory.as_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())


def set_gradients(model: torch.nn.Module, step: int) -> None:
    generator = torch.Generator().manual_seed(step)
    for param in model.parameters():
        param.grad = torch.randn(param.shape, generator=generator).to(param.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_unaligned_tensors_step_like_aligned_ones_and_keep_their_memory(dtype: torch.dtype) -> None:
    model, reference_model = (make_network(dtype).to(memory_format=torch.channels_last) for _ in range(2))
    for param in list(model.parameters())[:-1]:
        param.data = copy_unaligned(param)
    views = list(model.state_dict().values())
    optimizer, reference = (
        Optimizer(network.parameters(), 0.01, rank=4, clip_norm=1) for network in (model, reference_model)
    )
    for step in range(5):
        set_gradients(model, step)
        set_gradients(reference_model, step)
        if step == 2:
            model[2].weight.grad = copy_unaligned(model[2].weight.grad)
            arrays = optimizer.state[model[5].bias]
            arrays.update({name: copy_unaligned(array) for name, array in arrays.items()})
        optimizer.step()
        reference.step()
    assert are_identical(views, reference_model.parameters()) and are_identical(
        clone_state(optimizer), clone_state(reference)
    )


def test_unaligned_weights_step_in_the_backward_pass() -> None:
    model, reference_model = make_network(), make_network()
    model[3].bias.data = copy_unaligned(model[3].bias)
    train_model(model, Optimizer(model.parameters(), step_in_backward=True), 3)
    assert have_equal_weights(model, train_model(reference_model, Optimizer(reference_model.parameters()), 3))


def test_overlapping_unaligned_weights_are_rejected() -> None:
    memory = copy_unaligned(torch.ones(6))
    params = [torch.nn.Parameter(memory[:4]), torch.nn.Parameter(memory[3:])]
    for param in params:
        param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match="'param0' and parameter 'param1'.*overlap"):
        Optimizer(params).step()
    assert (memory == 1).all()
