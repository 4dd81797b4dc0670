"""Tensor and expert parallelism, alone and with FSDP2, against one process. All checks share one launch."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from nystep.torch import Optimizer
from support import compute_max_error
from torch_ranks import gather_tensor, run_on_ranks

OPTIONS = {"lr": 0.01, "rank": 4, "refresh_every": 3, "refresh_first": 1, "clip_norm": 0.05, "shard_batches": 1}
RULES = [
    {"rule": "clean"},
    {"rule": "clean-polar", "momentum_bits": 32, "block_size": 16},
    {"rule": "muon"},
    {"rule": "adamw"},
    {"rule": "sgd", "lr": 1.0},
]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.first, self.up, self.down = nn.Linear(22, 25), nn.Linear(25, 48), nn.Linear(48, 22)

    def forward(self, inputs):
        return self.down(self.up(self.first(inputs).tanh()).tanh())


def create_mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))


def parallelize(model, mesh):
    """`first` is sharded only by FSDP2, `up` by rows twice, and `down` by rows and by columns."""
    parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"]) if mesh["dp"].size() > 1 else model


def train_model(model, optimizer, steps):
    """Every process has the same batch. Returns the change of each parameter."""
    for step in steps:
        inputs = torch.randn(64, 22, generator=torch.Generator().manual_seed(step))
        model.zero_grad()
        (model(inputs) - inputs.sin()).square().mean().backward()
        optimizer.step()
    pairs = zip(model.parameters(), Network().parameters(), strict=True)
    return [gather_tensor(param) - initial.detach() for param, initial in pairs]


def create_run(options, mesh=None):
    model = parallelize(Network(), mesh) if mesh else Network()
    return model, Optimizer(model.named_parameters(), **OPTIONS | options)


def check_tensor_parallelism(meshes):
    for options in RULES:
        model, optimizer = create_run(options)
        expected = train_model(model, optimizer, range(4))
        for mesh in meshes:
            sharded_model, sharded_optimizer = create_run(options, mesh)
            error = compute_max_error(train_model(sharded_model, sharded_optimizer, range(4)), expected)
            assert error < 1e-4, (options, mesh, error)
            assert sharded_optimizer.report().grad_norm == pytest.approx(optimizer.report().grad_norm, rel=1e-4)
            for sharded, unsharded in zip(sharded_optimizer.state.values(), optimizer.state.values(), strict=True):
                for name, array in unsharded.items():
                    torch.testing.assert_close(gather_tensor(sharded[name]), array, atol=1e-3, rtol=1e-3, msg=name)


def check_experts(mesh):
    """A step has stacks with every pair of placements, and one on a mesh that orders the same processes differently."""
    other_mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    pairs = [(Shard(1), Shard(0)), (Shard(0), Shard(2)), (Replicate(), Shard(0)), (Shard(0), Shard(0))]
    layouts = [*((mesh, pair) for pair in pairs), (other_mesh, [Shard(0)])]
    for options in [RULES[0] | {"shard_batches": 2}, *RULES[1:]]:
        start, *grads = torch.randn(4, 3, 20, 24, generator=torch.Generator().manual_seed(0))
        params = [nn.Parameter(distribute_tensor(start.clone(), *layout, src_data_rank=None)) for layout in layouts]
        unsharded = [nn.Parameter(start.clone()) for _ in layouts]
        names = [f"layers.{index}.experts.weight" for index in range(len(layouts))]
        optimizers = [Optimizer(zip(names, group, strict=True), **OPTIONS | options) for group in (params, unsharded)]
        for grad in grads:
            for param, reference, layout in zip(params, unsharded, layouts, strict=True):
                param.grad, reference.grad = distribute_tensor(grad, *layout, src_data_rank=None), grad
            for optimizer in optimizers:
                optimizer.step()
        actual, expected = ([gather_tensor(param) - start for param in group] for group in (params, unsharded))
        assert compute_max_error(actual, expected) < 1e-4, options


def check_resharding(directory, saved_mesh, loaded_mesh):
    expected = train_model(*create_run({}), range(5))
    model, optimizer = create_run({}, saved_mesh)
    train_model(model, optimizer, range(3))
    dcp.save(
        {"model": model.state_dict(), "state": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=directory
    )
    model, optimizer = create_run({}, loaded_mesh)
    loaded = {"model": model.state_dict(), "state": get_optimizer_state_dict(model, optimizer)}
    dcp.load(loaded, checkpoint_id=directory)
    set_optimizer_state_dict(model, optimizer, loaded["state"])
    assert compute_max_error(train_model(model, optimizer, range(3, 5)), expected) < 1e-4


def check_padded_codes(meshes):
    """The shards of `down` have 12 or 24 columns, so their rows of 4-bit codes end within a word."""
    options = {"rule": "clean-polar"}
    model, optimizer = create_run(options, meshes[0])
    assert (
        compute_max_error(train_model(model, optimizer, range(2)), train_model(*create_run(options), range(2))) < 1e-3
    )
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"] = {
        key: {name: gather_tensor(array) for name, array in state.items()} for key, state in saved["state"].items()
    }
    create_run(options, meshes[0])[1].load_state_dict(saved)
    with pytest.raises(ValueError, match="'residual_codes' of parameter 'down.weight' has shape"):
        create_run(options, meshes[1])[1].load_state_dict(saved)


def check_replicated_column_state():
    """Release 0.1.0 replicated the arrays that are indexed by column."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = fully_shard(Network(), mesh=mesh)
    optimizer = Optimizer(model.named_parameters(), **OPTIONS)
    train_model(model, optimizer, range(2))
    assert optimizer.state[model.down.weight]["right_basis"].to_local().shape == (48 // mesh.size(), 4)
    saved = copy.deepcopy(optimizer.state_dict())
    for state in saved["state"].values():
        for name in [name for name in state if name.startswith(("right_", "column_"))]:
            state[name] = state[name].redistribute(placements=[Replicate()])
    optimizer = Optimizer(model.named_parameters(), **OPTIONS)
    optimizer.load_state_dict(saved)
    assert compute_max_error(train_model(model, optimizer, range(2, 4)), train_model(*create_run({}), range(4))) < 1e-4


def check_meshes(directory):
    world_size = dist.get_world_size()
    meshes = [create_mesh(1, world_size), create_mesh(world_size // 2, 2)]
    check_tensor_parallelism(meshes)
    check_experts(meshes[1])
    check_resharding(directory / "from_2d", meshes[1], meshes[0])
    check_resharding(directory / "to_2d", meshes[0], meshes[1])
    check_padded_codes(meshes)
    check_replicated_column_state()


def test_meshes_match_one_process(tmp_path):
    run_on_ranks(4, check_meshes, tmp_path)
