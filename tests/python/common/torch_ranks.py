"""Runs a function in several processes, which communicate over gloo on the loopback interface."""

import multiprocessing
import os
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor


def run_rank(rank, world_size, store, backend, body, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{store}", timedelta(minutes=3), world_size, rank)
    body(*arguments)
    dist.barrier()
    dist.destroy_process_group()


def run_on_ranks(world_size, body, *arguments, backend="gloo"):
    # The ranks fork from a server that has preloaded the modules, because importing them takes seconds.
    modules = ["nystep.torch", *(f"torch.distributed.{name}" for name in ("fsdp", "checkpoint", "optim"))]
    multiprocessing.set_forkserver_preload([*modules, "pytest"])
    with tempfile.TemporaryDirectory() as directory:
        rank_arguments = (world_size, f"{directory}/store", backend, body, arguments)
        torch.multiprocessing.start_processes(run_rank, rank_arguments, world_size, start_method="forkserver")


def gather_tensor(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()
