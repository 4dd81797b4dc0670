"""DTensor parameters as shards, and the partitions of a `ZeroRedundancyOptimizer`."""

import inspect
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from nystep._handle import Handle, StateArray
from nystep.torch import _groups
from nystep.torch._all_reduce import ProcessGroups
from nystep.torch._placements import Splits, compute_local_range, count_processes, create_placements, parse_placements
from nystep.torch._slot import Slot, State, reshape_array
from nystep.torch._state_names import ELEMENTWISE_RULES

_CODES_PER_WORD = 16
"""The most codes that a word of packed state holds."""


@dataclass(frozen=True)
class _Split:
    """The division of a parameter's stack, rows or columns."""

    axis: int
    """The parameter's axis that is divided. The earlier axes of the same side have length 1."""
    mesh_axes: tuple[int, ...]
    """Empty if the side is not divided."""
    length: int
    """The unsharded length of `axis`."""
    inner_count: int
    """The product of the lengths of the side's later axes."""


def infer_batch_dims(param: DTensor, name: str, group: _groups.Group, kind: str) -> int:
    """Returns the `batch_dims` that the library would use for the unsharded `param`."""
    if group["batch_dims"] or group["row_dims"] or kind == "convolution" or param.dim() != 3:
        return int(group["batch_dims"])
    handle = Handle({"rule": group["rule"], "infer_stacks": group["infer_stacks"], "rank": 1})
    handle.add_param(name, param.shape, "float32")
    return int(handle.get_report().params[name].matrices > 1)


class DistributedSlot(Slot):
    """A DTensor. Its stack, its rows and its columns may each be divided along their first axis."""

    param: DTensor

    def __init__(self, param: DTensor, name: str, group: int, batch_dims: int, row_dims: int, rule: str) -> None:
        self.mesh = param.device_mesh
        self.placements = param.placements
        super().__init__(param, name, group, batch_dims, row_dims)
        if self.mesh.get_coordinate() is None:
            raise ValueError(f"{self.label} is on a mesh that does not include this process")
        splits = parse_placements(self.mesh, self.placements)
        if splits is None:
            raise ValueError(
                f"{self.label} has placements {self.placements}; expected Replicate, and shards that are contiguous"
            )
        self._splits = splits
        self._array_layouts: dict[str, tuple[tuple[int, ...], Splits]] = {}
        """The unsharded shape and the splits of each state array."""
        self.mesh_axes = tuple(sorted(axis for mesh_axes in splits.values() for axis in mesh_axes))
        """The mesh axes that divide it."""
        expected = tuple(self._slice_shard(torch.empty(param.shape, device="meta"), splits).shape)
        if self.shape != expected:
            raise ValueError(
                f"{self.label} has a local shape of {tuple(self.shape)}, but its placements give {expected}"
            )
        if rule in ELEMENTWISE_RULES and splits:
            # Such a rule has no matrices, so the rows and the columns can start at the divided axes.
            *earlier_axes, last_axis = sorted(splits)
            self.batch_dims = earlier_axes[-1] if earlier_axes else last_axis
            self.row_dims = last_axis - self.batch_dims or 1
        column_axis = self.batch_dims + self.row_dims
        self._stack = self._find_split(range(self.batch_dims))
        self._rows = self._find_split(range(self.batch_dims, min(column_axis, param.dim())))
        self._columns = self._find_split(range(column_axis, param.dim()))

    def _find_split(self, axes: range) -> _Split:
        """`axes` are those of the stack, the rows or the columns."""
        shape = self.param.shape
        axis = next((axis for axis in axes if axis in self._splits), axes.start)
        if math.prod(shape[axes.start : axis]) > 1 or any(later in self._splits for later in axes if later > axis):
            raise ValueError(
                f"{self.label} has placements {self.placements}, but with batch_dims={self.batch_dims} and "
                f"row_dims={self.row_dims} only the first of its axes {list(axes)} can be sharded"
            )
        if not axes:
            return _Split(axis, (), 1, 1)
        return _Split(axis, self._splits.get(axis, ()), shape[axis], math.prod(shape[axis + 1 : axes.stop]))

    def _slice_shard(self, unsharded: Tensor, splits: Splits) -> Tensor:
        for axis, mesh_axes in splits.items():
            indices = compute_local_range(self.mesh, mesh_axes, unsharded.shape[axis])
            unsharded = unsharded.narrow(axis, indices.start, len(indices))
        return unsharded

    def _is_even(self, split: _Split) -> bool:
        return split.length % count_processes(self.mesh, split.mesh_axes) == 0

    def get_param_fields(self, kind: str) -> dict[str, Any]:
        # An explicit `row_dims` keeps the matrices independent of the world size.
        return super().get_param_fields(kind) | {"row_dims": self.row_dims}

    def get_shard_fields(self, process_groups: ProcessGroups) -> dict[str, Any]:
        """Returns the keywords of `Handle.add_param` that describe this process's shard."""
        replica_count = process_groups.process_count // count_processes(self.mesh, self.mesh_axes)
        fields: dict[str, Any] = {"replica_count": replica_count}
        for split, global_key, offset_key in [
            (self._stack, "global_matrices", "matrix_offset"),
            (self._rows, "global_rows", "row_offset"),
            (self._columns, "global_columns", "column_offset"),
        ]:
            if split.mesh_axes:
                fields[global_key] = split.length * split.inner_count
                fields[offset_key] = (
                    compute_local_range(self.mesh, split.mesh_axes, split.length).start * split.inner_count
                )
        for side, split, opposite in [("row", self._rows, self._columns), ("column", self._columns, self._rows)]:
            fields[f"{side}_mesh_axes"] = process_groups.register_axes(self.mesh, split.mesh_axes)
            # Nested uneven shards start at irregular indices.
            if len(split.mesh_axes) == 1 or split.mesh_axes and self._is_even(split):
                chunk_length = -(-split.length // count_processes(self.mesh, split.mesh_axes))
                fields[f"{side}_shard_len"] = chunk_length * split.inner_count
            # A `_StridedShard` cannot describe a further division of uneven shards.
            if opposite.mesh_axes and self._is_even(split):
                # State keeps the row axes, and has one axis for the columns.
                unit = split.inner_count if side == "row" else 1
                length = split.length * split.inner_count // unit // count_processes(self.mesh, split.mesh_axes)
                indices = compute_local_range(self.mesh, sorted(opposite.mesh_axes), length)
                fields[f"{side}_state_range"] = (indices.start * unit, indices.stop * unit)
        return fields

    def get_local(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor) or tensor.device_mesh != self.mesh:
            raise TypeError(f"the gradient of {self.label} is not a DTensor on the parameter's mesh")
        if tensor.placements != self.placements:
            tensor = tensor.redistribute(placements=self.placements)
        return tensor.to_local()

    def list_versioned_tensors(self, state: State) -> tuple[Tensor, ...]:
        arrays = super().list_versioned_tensors(state)
        return (*arrays, *map(DTensor.to_local, arrays))  # type: ignore[arg-type]

    def get_layout_key(self, weights: Tensor, grad: Tensor, state: Iterable[Tensor]) -> object:
        return super().get_layout_key(self.get_local(weights), grad, map(DTensor.to_local, state))  # type: ignore[arg-type]

    def _adapt_array(self, array: StateArray) -> StateArray:
        """Also records the unsharded shape and the splits of `array`."""
        if array.name == "counts":
            layout: tuple[tuple[int, ...], Splits] = array.shape, {}
        elif self.rule in ELEMENTWISE_RULES:
            layout = tuple(self.param.shape), self._splits
        else:
            array, layout = self._distribute_matrix_array(array)
        self._array_layouts[array.name] = layout
        return array

    def _distribute_matrix_array(self, array: StateArray) -> tuple[StateArray, tuple[tuple[int, ...], Splits]]:
        """Returns `array` with the local shape of its DTensor, then that DTensor's unsharded shape and splits."""
        rows, columns = self._rows, self._columns
        local_shape = list(array.shape)
        shape = [*self.param.shape[: self.batch_dims], *array.shape[self.batch_dims :]]
        splits = {self._stack.axis: self._stack.mesh_axes} if self._stack.mesh_axes else {}
        column_axis = array.column_split_axis
        if array.split_axis is not None and (rows.mesh_axes or self._keeps_row_axes()):
            row_axes = slice(self.batch_dims, self.batch_dims + self.row_dims)
            shape[self.batch_dims : self.batch_dims + 1] = self.param.shape[row_axes]
            local_shape[self.batch_dims : self.batch_dims + 1] = self.shape[row_axes]
            splits[rows.axis] = (*rows.mesh_axes, *(sorted(columns.mesh_axes) if array.has_state_range else ()))
            local_shape[rows.axis] = len(compute_local_range(self.mesh, splits[rows.axis], rows.length))
            column_axis = column_axis and column_axis + self.row_dims - 1
        if column_axis is not None:
            column_count = columns.length * columns.inner_count
            process_count = count_processes(self.mesh, columns.mesh_axes)
            is_packed = array.dtype == "int64"
            if (is_packed or columns.inner_count > 1) and not self._is_even(columns):
                raise ValueError(
                    f"{self.label} has {columns.length} entries along axis {columns.axis}; expected a multiple of its "
                    f"{process_count} processes, because a DTensor cannot describe its state array {array.name!r} "
                    "otherwise"
                )
            splits[column_axis] = (*columns.mesh_axes, *(sorted(rows.mesh_axes) if array.has_state_range else ()))
            if is_packed and column_count % (_CODES_PER_WORD * process_count):
                # Each shard pads its rows. The extra axis makes a load under another division of the columns fail.
                shape.insert(column_axis, process_count)
                local_shape.insert(column_axis, 1)
            else:
                shape[column_axis] = local_shape[column_axis] * process_count if is_packed else column_count
        return reshape_array(array, tuple(local_shape)), (tuple(shape), splits)

    def get_global_shape(self, array: StateArray) -> tuple[int, ...]:
        return self._array_layouts[array.name][0]

    def wrap(self, array: StateArray, local: Tensor) -> Tensor:
        shape, splits = self._array_layouts[array.name]
        unsharded = torch.empty(shape, device="meta")
        placements = create_placements(self.mesh, splits)
        wrapped = DTensor.from_local(local, self.mesh, placements, shape=unsharded.shape, stride=unsharded.stride())
        # `from_local` moves to the mesh's device, which offloaded parameters are not on.
        return wrapped if wrapped.device == local.device else wrapped.to(local.device)

    def unwrap(self, array: StateArray, tensor: Tensor, label: str) -> tuple[Tensor, bool]:
        _, splits = self._array_layouts[array.name]
        if not isinstance(tensor, DTensor):
            return self._slice_shard(tensor, splits), False
        if tensor.device_mesh != self.mesh or tensor.placements != create_placements(self.mesh, splits):
            if all(placement.is_replicate() for placement in tensor.placements):
                return self._slice_shard(tensor.to_local(), splits), False
            raise ValueError(f"{label} has placements {tensor.placements} on {tensor.device_mesh}, not the parameter's")
        if tensor.to_local().shape != array.shape:
            raise ValueError(f"{label} has a local shape of {tuple(tensor.to_local().shape)}, not {array.shape}")
        return tensor.to_local(), True


@contextmanager
def propagate_load_failure(params: Iterable[Tensor]) -> Iterator[None]:
    """If loading the state of `params` raises on one process of their meshes, it raises on all."""
    meshes = dict.fromkeys(param.device_mesh for param in params if isinstance(param, DTensor))

    def reduce_failure(has_failed: bool) -> bool:
        for mesh in meshes:
            flag = torch.tensor(int(has_failed), device=mesh.device_type)
            for process_group in mesh.get_all_groups():
                dist.all_reduce(flag, dist.ReduceOp.MAX, process_group)
            has_failed = bool(flag)
        return has_failed

    try:
        yield
    except (TypeError, ValueError):
        reduce_failure(True)
        raise
    if reduce_failure(False):
        raise ValueError("another process rejected its part of the state dict as non-finite or mismatched")


@dataclass
class ZeroContext:
    """The `ZeroRedundancyOptimizer` that assigned a partition of its parameters to this process."""

    process_group: dist.ProcessGroup
    names: dict[Tensor, str]
    """The names of all its parameters, so that no name depends on the partition."""

    @staticmethod
    def find_in_call_stack() -> "ZeroContext | None":
        """Finds it on the call stack. It passes no process group, so clipping and skipping would otherwise be local."""
        module = sys.modules.get("torch.distributed.optim")
        frame = inspect.currentframe()
        while module and frame:
            if frame.f_code.co_filename.endswith("zero_redundancy_optimizer.py"):
                outer = frame.f_locals["self"]
                return ZeroContext(outer.process_group, _groups.map_names(outer.param_groups))
            frame = frame.f_back
        return None
