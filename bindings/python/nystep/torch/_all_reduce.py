"""The process groups of a step, and the callback through which the library sums over them."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from nystep._library import DTYPE_NAMES, ffi
from nystep.torch._placements import count_processes, get_coordinate

Submesh = tuple[DeviceMesh, tuple[int, ...]]
"""A mesh and some of its axes. It has the processes that differ from this one only along those axes."""


def _list_ranks(mesh: DeviceMesh, mesh_axes: tuple[int, ...]) -> set[int]:
    indices = tuple(slice(None) if axis in mesh_axes else index for axis, index in enumerate(get_coordinate(mesh)))
    return set(mesh.mesh[indices].flatten().tolist())


class ProcessGroups:
    """Numbers the process groups that divide the parameters. The library's sets of mesh axes have a bit for each."""

    def __init__(self, submeshes: dict[Submesh, str], zero_group: dist.ProcessGroup | None) -> None:
        """`submeshes` has the processes that divide each shard, with the label of one such parameter."""
        self._groups: dict[tuple[int, ...], dist.ProcessGroup] = {}
        """Keyed by ranks, in the order of the bits."""
        if zero_group is None:
            mesh, mesh_axes = self._find_enclosing_submesh(submeshes)
            self._global_groups = [mesh.get_group(axis) for axis in mesh_axes]
            self.process_count = count_processes(mesh, mesh_axes)
        else:
            self._global_groups = [zero_group]
            self.process_count = zero_group.size()

    @staticmethod
    def _find_enclosing_submesh(submeshes: dict[Submesh, str]) -> Submesh:
        """Returns the processes of the step, which the norm and the skip decision cover."""
        ranks = {submesh: _list_ranks(*submesh) for submesh in submeshes}
        all_ranks = set().union(*ranks.values())
        for submesh in [*submeshes, *((mesh, tuple(range(mesh.ndim))) for mesh, _ in submeshes)]:
            if _list_ranks(*submesh) >= all_ranks:
                return submesh
        largest = max(ranks, key=lambda submesh: len(ranks[submesh]))
        other = next(submesh for submesh in ranks if not ranks[submesh] <= ranks[largest])
        raise ValueError(
            f"{submeshes[other]} and {submeshes[largest]} are sharded over different processes, and no parameter's "
            "mesh includes both: use a separate optimizer for each mesh"
        )

    def register_axes(self, mesh: DeviceMesh, mesh_axes: Sequence[int]) -> int:
        """Returns the library's set for `mesh_axes`."""
        bits = 0
        for group in map(mesh.get_group, mesh_axes):
            ranks = tuple(dist.get_process_group_ranks(group))
            self._groups.setdefault(ranks, group)
            bits |= 1 << list(self._groups).index(ranks)
        return bits

    def list_groups(self, bits: int) -> list[dist.ProcessGroup]:
        """Returns the groups whose consecutive sums give the sum over the library's set `bits`."""
        groups = [group for bit, group in enumerate(self._groups.values()) if bits >> bit & 1]
        return groups or self._global_groups


class AllReduce:
    """The C callback. An exception cannot propagate through the library, so it is stored in `exceptions`."""

    def __init__(self, process_groups: ProcessGroups, device: torch.device) -> None:
        self.exceptions: list[BaseException] = []
        exceptions = self.exceptions

        def all_reduce(_context: Any, data: Any, count: int, code: int, mesh_axes: int, _stream: Any) -> int:
            # The stream is the current one, which the step passed, and with which NCCL synchronizes.
            try:
                sums = _view_as_tensor(data, count, np.dtype(DTYPE_NAMES[code]), device)
                for group in process_groups.list_groups(mesh_axes):
                    dist.all_reduce(sums, group=group)
            except BaseException as cause:
                exceptions.append(cause)
                return 1
            return 0

        self.callback = ffi.callback("nys_mesh_all_reduce", all_reduce, error=1)


def _view_as_tensor(data: Any, count: int, dtype: np.dtype[Any], device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.frombuffer(ffi.buffer(data, count * dtype.itemsize), dtype=getattr(torch, dtype.name))
    address = int(ffi.cast("uintptr_t", data))
    interface = {"shape": (count,), "typestr": dtype.str, "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
