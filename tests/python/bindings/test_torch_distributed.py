"""The PyTorch binding across real processes, which communicate over gloo on the loopback interface.

Each function passed to `run_on_ranks` runs on every rank, and compares its results with a single-process run.
"""

import copy
import io
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import nystep
from nystep.torch import Optimizer
from support import are_identical, compute_max_error
from torch_ranks import gather_tensor, run_on_ranks

each_world_size = pytest.mark.parametrize("world_size", [2, 3])
OPTIONS = {"lr": 0.01, "rank": 2, "refresh_every": 3, "refresh_first": 2, "weight_decay": 0.1, "clip_norm": 0.05}
# Each batch has its own collectives, which take most of the time here.
OPTIONS["shard_batches"] = 1
SHARDABLE_RULES = ["clean", "clean-core", "muon", "adamw", "sgd"]
BATCH_SIZE = 48


class Network(nn.Module):
    """On three ranks, 25 and 22 rows split unevenly, and 2 rows or a leading axis of 1 leave a shard empty."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(1)
        self.positions = nn.Parameter(torch.randn(1, 7, 9))
        self.mix, self.up, self.down = nn.Conv1d(7, 25, 3, stride=6), nn.Linear(50, 22), nn.Linear(22, 2)
        self.to(dtype)

    def forward(self, inputs):
        return self.down(self.up(self.mix(inputs + self.positions).flatten(1).tanh()).tanh())


def create_cpu_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def shard_model(model, mesh=None):
    mesh = mesh or create_cpu_mesh()
    fully_shard(model.up, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def run_backward(model, step, is_single_process=False):
    """Runs the backward pass on this rank's slice of a batch, or on the full batch if `is_single_process`."""
    first_param, generator = next(model.parameters()), torch.Generator().manual_seed(step)
    batch = (
        torch.randn(BATCH_SIZE, *shape, generator=generator).to(first_param.device, first_param.dtype)
        for shape in [(7, 9), (2,)]
    )
    inputs, targets = (
        tensor if is_single_process else tensor.chunk(dist.get_world_size())[dist.get_rank()] for tensor in batch
    )
    model.zero_grad()
    (model(inputs) - targets).square().mean().backward()


def train_model(model, optimizer, steps, is_single_process=False):
    for step in steps:
        run_backward(model, step, is_single_process)
        optimizer.step()
    return model


def compute_deltas(model):
    """Returns each parameter's difference from its initial value."""
    start = Network(next(model.parameters()).dtype).parameters()
    return [gather_tensor(param) - initial.detach() for param, initial in zip(model.parameters(), start, strict=True)]


def compute_single_process_deltas(steps, dtype=torch.float32, has_names=False, **options):
    model = Network(dtype)
    optimizer = Optimizer(model.named_parameters() if has_names else model.parameters(), **OPTIONS | options)
    return compute_deltas(train_model(model, optimizer, range(steps), is_single_process=True))


def are_equal_on_all_ranks(tensors):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, [tensor.detach() for tensor in tensors])
    return all(are_identical(other, gathered[0]) for other in gathered)


def check_replicas():
    for rule in [*SHARDABLE_RULES, "soap"]:
        for dtype in (torch.float64, torch.float32, torch.bfloat16):
            model = DistributedDataParallel(Network(dtype))
            optimizer = Optimizer(model.parameters(), rule=rule, threads=1 + dist.get_rank(), **OPTIONS)
            assert are_equal_on_all_ranks(train_model(model, optimizer, range(7)).parameters())
            # SOAP's bases are not determined in the null spaces of a rectangular gradient.
            if dtype == torch.float64 and rule != "soap":
                assert (
                    compute_max_error(compute_deltas(model), compute_single_process_deltas(7, dtype, rule=rule)) < 1e-4
                ), rule


@each_world_size
def test_ddp_replicas_stay_bit_identical_on_different_thread_counts(world_size):
    run_on_ranks(world_size, check_replicas)


def check_shards():
    for rule in SHARDABLE_RULES:
        model = shard_model(Network())
        optimizer = Optimizer(model.parameters(), rule=rule, **OPTIONS)
        error = compute_max_error(
            compute_deltas(train_model(model, optimizer, range(7))), compute_single_process_deltas(7, rule=rule)
        )
        assert error < 1e-4, (rule, error)
        arrays = [array for state in optimizer.state.values() for array in state.values()]
        assert all(isinstance(array, DTensor) for array in arrays)
        torch.save(optimizer.state_dict(), io.BytesIO())
        assert are_equal_on_all_ranks([array.to_local() for array in arrays if array.placements == (Replicate(),)])
    if dist.get_rank() == 2:
        assert model.down.weight.to_local().shape == (0, 22) and model.up.weight.to_local().shape == (6, 50)


@each_world_size
def test_fsdp2_with_uneven_and_empty_shards_matches_one_process(world_size):
    run_on_ranks(world_size, check_shards)


def check_hybrid_sharding():
    model = shard_model(Network(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards")))
    assert (
        compute_max_error(
            compute_deltas(train_model(model, Optimizer(model.parameters(), **OPTIONS), range(5))),
            compute_single_process_deltas(5),
        )
        < 1e-4
    )


def test_shards_that_are_also_replicated():
    run_on_ranks(4, check_hybrid_sharding)


def check_step_in_backward():
    model = shard_model(Network())
    optimizer = Optimizer(model.parameters(), **OPTIONS | {"clip_norm": 0}, step_in_backward=True)
    assert (
        compute_max_error(
            compute_deltas(train_model(model, optimizer, range(5))), compute_single_process_deltas(5, clip_norm=0)
        )
        < 1e-4
    )
    assert all(param.grad is None for param in model.parameters())


def test_fsdp2_steps_in_backward():
    run_on_ranks(3, check_step_in_backward)


def check_stacks():
    torch.manual_seed(0)
    mesh, (start, *grads) = create_cpu_mesh(), torch.randn(5, 3, 20, 12, dtype=torch.float64)
    params = [
        nn.Parameter(distribute_tensor(start.clone(), mesh, [placement])) for placement in (Shard(1), Replicate())
    ]
    unsharded = [nn.Parameter(start.clone()) for _ in params]
    optimizers = [Optimizer(param_list, batch_dims=1, **OPTIONS) for param_list in (params, unsharded)]
    for grad in grads:
        # As under tensor parallelism, a gradient may be a partial sum.
        params[0].grad = distribute_tensor(grad, mesh, [Shard(1)])
        params[1].grad = DTensor.from_local(grad / mesh.size(), mesh, [Partial()])
        unsharded[0].grad, unsharded[1].grad = grad, grad
        for optimizer in optimizers:
            optimizer.step()
    assert (
        compute_max_error(
            [gather_tensor(param) - start for param in params], [param.detach() - start for param in unsharded]
        )
        < 1e-8
    )


def test_a_stack_of_matrices_sharded_by_rows_with_a_replicated_one():
    run_on_ranks(3, check_stacks)


def save_or_resume(directory, steps, should_resume):
    model = shard_model(Network()) if dist.get_world_size() > 1 else Network()
    optimizer = Optimizer(model.named_parameters(), **OPTIONS)
    if should_resume:
        saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(saved, checkpoint_id=directory / str(steps.start))
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    assert (
        compute_max_error(
            compute_deltas(train_model(model, optimizer, steps)),
            compute_single_process_deltas(steps.stop, has_names=True),
        )
        < 1e-4
    )
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(saved, checkpoint_id=directory / str(steps.stop))


def test_a_distributed_checkpoint_moves_between_world_sizes(tmp_path):
    for stage_index, world_size in enumerate([2, 3, 1, 2]):
        run_on_ranks(world_size, save_or_resume, tmp_path, range(2 * stage_index, 2 * stage_index + 2), stage_index > 0)


def check_full_state_dict():
    model, resumed_model = shard_model(Network()), shard_model(Network())
    optimizer, resumed = (Optimizer(network.parameters(), **OPTIONS) for network in (model, resumed_model))
    options = StateDictOptions(full_state_dict=True)
    weights, state = copy.deepcopy(get_state_dict(train_model(model, optimizer, range(4)), optimizer, options=options))
    assert state["state"]["up.weight"]["left_basis"].shape == (22, 2)
    set_state_dict(resumed_model, resumed, model_state_dict=weights, optim_state_dict=state, options=options)
    assert are_identical(
        compute_deltas(train_model(resumed_model, resumed, range(4, 7))),
        compute_deltas(train_model(model, optimizer, range(4, 7))),
    )

    # A single-process state dict is sharded when it is loaded.
    unsharded = Network()
    unsharded_optimizer = Optimizer(unsharded.parameters(), **OPTIONS)
    model = shard_model(copy.deepcopy(train_model(unsharded, unsharded_optimizer, range(4), is_single_process=True)))
    optimizer = Optimizer(model.parameters())
    optimizer.load_state_dict(unsharded_optimizer.state_dict())
    assert (
        compute_max_error(compute_deltas(train_model(model, optimizer, range(4, 7))), compute_single_process_deltas(7))
        < 1e-4
    )


def test_a_full_state_dict_loads_into_shards():
    run_on_ranks(3, check_full_state_dict)


def create_zero_optimizer(model, **options):
    return ZeroRedundancyOptimizer(model.parameters(), Optimizer, **OPTIONS | options)


def check_partitioned_params():
    model = DistributedDataParallel(Network())
    optimizer = create_zero_optimizer(model)
    assert (
        compute_max_error(compute_deltas(train_model(model, optimizer, range(7))), compute_single_process_deltas(7))
        < 1e-4
    )

    # ZeroRedundancyOptimizer's `load_state_dict` writes tensors directly into the inner optimizer's state.
    model, resumed_model = (DistributedDataParallel(Network(torch.bfloat16)) for _ in range(2))
    optimizer, resumed = create_zero_optimizer(model), create_zero_optimizer(resumed_model)
    train_model(resumed_model, resumed, range(1))
    resumed_model.load_state_dict(train_model(model, optimizer, range(4)).state_dict())
    for rank in range(dist.get_world_size()):
        optimizer.consolidate_state_dict(rank)
        if rank == dist.get_rank():
            resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert are_identical(
        train_model(resumed_model, resumed, range(4, 7)).parameters(),
        train_model(model, optimizer, range(4, 7)).parameters(),
    )

    # Fewer parameters than ranks.
    param, reference_param = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(4))
    param.grad, reference_param.grad = torch.ones(4), torch.ones(4)
    ZeroRedundancyOptimizer([param], Optimizer, rule="sgd", **OPTIONS).step()
    Optimizer([reference_param], rule="sgd", **OPTIONS).step()
    assert torch.equal(param, reference_param) and param.any()


@each_world_size
def test_zero_redundancy_optimizer_clips_by_the_global_norm_and_resumes(world_size):
    run_on_ranks(world_size, check_partitioned_params)


def check_nan_on_one_rank():
    model = shard_model(Network())
    optimizer = Optimizer(model.named_parameters(), **OPTIONS)
    before = compute_deltas(train_model(model, optimizer, range(2)))
    run_backward(model, 2)
    if dist.get_rank() == 1:
        model.up.weight.grad.to_local()[0, 0] = float("nan")
    optimizer.step()
    assert are_identical(compute_deltas(model), before)
    assert ('"up.weight"' if dist.get_rank() == 1 else "another process") in optimizer.skip_reason
    assert not are_identical(compute_deltas(train_model(model, optimizer, range(3, 4))), before)

    model = DistributedDataParallel(Network())
    run_backward(model, 0)
    model.module.up.weight.grad[0, 0] = float("nan")
    create_zero_optimizer(model).step()
    assert not any(update.any() for update in compute_deltas(model))


@each_world_size
def test_a_nan_on_one_rank_makes_every_rank_skip(world_size):
    run_on_ranks(world_size, check_nan_on_one_rank)


def check_step_failures():
    model = shard_model(Network())
    optimizer = Optimizer(model.parameters(), **OPTIONS)
    before = compute_deltas(train_model(model, optimizer, range(2)))
    run_backward(model, 2)
    with (
        mock.patch.object(dist, "all_reduce", side_effect=ConnectionError("lost")),
        pytest.raises(nystep.Error) as caught,
    ):
        optimizer.step()
    assert "all-reduce failed" in str(caught.value) and isinstance(caught.value.__cause__, ConnectionError)
    with mock.patch.object(dist, "all_reduce", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        optimizer.step()
    if dist.get_rank() == 0:
        model.up.weight.grad = None
    with pytest.raises(ValueError, match="disagree"):
        optimizer.step()
    assert are_identical(compute_deltas(model), before)
    assert (
        compute_max_error(compute_deltas(train_model(model, optimizer, range(2, 5))), compute_single_process_deltas(5))
        < 1e-4
    )


def test_a_failing_all_reduce_or_a_missing_gradient_raises_and_changes_nothing():
    run_on_ranks(2, check_step_failures)


def check_corrupt_shard():
    model = shard_model(Network())
    optimizer = Optimizer(model.named_parameters(), **OPTIONS | {"rule": "adamw"})
    train_model(model, optimizer, range(2))
    is_corrupt = dist.get_rank() == 1
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 0.5
    saved["state"][3]["variance"].to_local()[0, 0] = torch.nan if is_corrupt else 1
    with pytest.raises(ValueError, match="'variance' of parameter 'up.weight'" if is_corrupt else "another process"):
        optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] == OPTIONS["lr"]
    shard = optimizer.state[model.up.weight]["variance"].to_local()
    before = compute_deltas(train_model(model, optimizer, range(2, 4)))
    run_backward(model, 4)
    if is_corrupt:
        shard[0, 0] = torch.nan
    with pytest.raises(nystep.NonFiniteError, match='"up.weight"' if is_corrupt else "another process"):
        optimizer.step()
    assert are_identical(compute_deltas(model), before)
    shard[0, 0] = 1
    optimizer.step()
    assert optimizer.skip_reason is None


def test_a_nan_in_one_ranks_state_raises_on_every_rank():
    run_on_ranks(2, check_corrupt_shard)


def check_rank_exit():
    model = shard_model(Network())
    optimizer = Optimizer(model.parameters(), **OPTIONS)
    train_model(model, optimizer, range(1))
    if dist.get_rank() == 0:
        with pytest.raises(nystep.Error, match="all-reduce failed"):
            optimizer.step()
    os._exit(0)


def test_an_exited_rank_causes_an_error_and_no_hang():
    run_on_ranks(2, check_rank_exit)


def check_rejections():
    torch.manual_seed(0)
    mesh_1d, mesh_2d = create_cpu_mesh(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "down"))

    def make_distributed_param(mesh, *placements, shape=(8, 8)):
        return nn.Parameter(distribute_tensor(torch.zeros(shape), mesh, placements))

    polar = {"rule": "clean-polar", "rank": 4}
    uneven = DTensor.from_local(torch.zeros(1 + dist.get_rank(), 8), mesh_1d, [Shard(0)], shape=(40, 8), stride=(8, 1))
    for param, options, pattern in [
        (make_distributed_param(mesh_1d, Shard(2), shape=(4, 8, 8)), {}, r"only the first of its axes \[1, 2\]"),
        (make_distributed_param(mesh_1d, Shard(1), shape=(64, 50)), polar, "multiple of its 4 processes"),
        (nn.Parameter(DTensor.from_local(torch.zeros(8, 8), mesh_1d, [Partial()])), {}, "Partial"),
        (nn.Parameter(uneven), {}, "local shape"),
        (make_distributed_param(mesh_1d, Shard(0)), {"rule": "soap"}, "soap does not support a shard"),
    ]:
        with pytest.raises(ValueError, match=f"offending.*{pattern}"):
            Optimizer([("offending", param)], **options).step()
    with pytest.raises(ValueError, match="'b' and parameter 'a' are sharded over different processes"):
        Optimizer(
            [
                ("a", make_distributed_param(mesh_2d["across"], Shard(0))),
                ("b", make_distributed_param(mesh_2d["down"], Shard(0))),
            ]
        ).step()
    with pytest.raises(ValueError, match="'module.positions' before its gradient is averaged"):
        Optimizer(DistributedDataParallel(Network()).named_parameters(), step_in_backward=True)
    with pytest.raises(ValueError, match="use fully_shard"):
        Optimizer(FullyShardedDataParallel(Network(), device_id=torch.device("cpu")).parameters()).step()


def test_invalid_shards_are_rejected():
    run_on_ranks(4, check_rejections)


def check_gpu_shards():
    torch.cuda.set_device(dist.get_rank())
    torch.backends.cudnn.allow_tf32 = False
    model = shard_model(Network().cuda(), init_device_mesh("cuda", (2,)))
    optimizer = Optimizer(model.parameters(), tf32=False, **OPTIONS)
    assert (
        compute_max_error(compute_deltas(train_model(model, optimizer, range(7))), compute_single_process_deltas(7))
        < 1e-3
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two CUDA devices")
def test_fsdp2_over_nccl():
    run_on_ranks(2, check_gpu_shards, backend="nccl")
