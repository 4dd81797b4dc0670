"""Sparse gradients of embedding tables.

The active rows of the weights and of the state are gathered, stepped as a dense parameter in the same call as all the
others, and scattered back. A handle's shapes are fixed, so a table has such a parameter for each power of two.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nystep._handle import Handle
from nystep.torch._slot import Slot, State, get_dtype_name

_MIN_CAPACITY = 16


@dataclass
class GatheredRows:
    """The active rows of one table in one step, padded with zeros."""

    id: int
    first_array_index: int
    grad: Tensor
    weights: Tensor
    state: list[Tensor]
    """In the handle's order. The last is the table's own step counts."""
    indices: Tensor
    sources: list[Tensor]
    """The tensors that `weights` and the moments in `state` were gathered from."""

    def scatter(self) -> None:
        for source, rows in zip(self.sources, [self.weights, *self.state[:-1]], strict=True):
            # Through `data`, because a new version would count as the caller's write to the state.
            source.data.index_copy_(0, self.indices, rows[: len(self.indices)])


class SparseTable:
    """A parameter under `adamw` or `sgd` whose gradients are sparse along its first axis."""

    def __init__(self, slot: Slot, handle: Handle, group: int, first_array_index: int, is_exclusive: bool) -> None:
        self.slot = slot
        self.first_array_index = first_array_index
        self.first_id = len(handle.names)
        self.record_dense_step()
        self.capacities = [_MIN_CAPACITY]
        while self.capacities[-1] < slot.shape[0]:
            self.capacities.append(min(2 * self.capacities[-1], slot.shape[0]))
        self.handle_names = [f"{handle.names[slot.id]}[:{capacity}]" for capacity in self.capacities]
        for name, capacity in zip(self.handle_names, self.capacities, strict=True):
            handle.add_param(
                name,
                (capacity, *slot.shape[1:]),
                get_dtype_name(slot.dtype),
                grad_dtype=get_dtype_name(slot.grad_dtype),
                group=group,
                is_exclusive=is_exclusive,
            )

    def record_dense_step(self) -> None:
        self.last_id = self.slot.id
        """The parameter of the handle that took the table's last step."""
        self.last_capacity = self.slot.shape[0]

    @property
    def array_count(self) -> int:
        return len(self.capacities) * len(self.slot.arrays)

    def gather_rows(self, grad: Tensor, state: State) -> GatheredRows:
        """`grad` is a validated sparse gradient, whose duplicate indices this sums."""
        grad = grad.coalesce()
        indices = grad.indices()[0]
        level = next(level for level, capacity in enumerate(self.capacities) if capacity >= len(indices))
        self.last_id = self.first_id + level
        self.last_capacity = self.capacities[level]

        def allocate_padded(like: Tensor) -> tuple[Tensor, Tensor]:
            padded = like.new_empty(self.last_capacity, *like.shape[1:])
            padded[len(indices) :].zero_()
            return padded, padded[: len(indices)]

        def gather(source: Tensor) -> Tensor:
            padded, rows = allocate_padded(source)
            torch.index_select(source, 0, indices, out=rows)
            return padded

        padded_grad, rows = allocate_padded(grad.values())
        rows.copy_(grad.values())
        *moments, counts = self.slot.get_state_tensors(state)
        sources = [self.slot.param.detach(), *moments]
        weights, *gathered = map(gather, sources)
        first_array_index = self.first_array_index + level * len(self.slot.arrays)
        return GatheredRows(
            self.last_id, first_array_index, padded_grad, weights, [*gathered, counts], indices, sources
        )

    def rescale_update_rms(self, update_rms: float) -> float:
        """Converts the root mean square over the last step's padded rows to that over the table."""
        return update_rms * math.sqrt(self.last_capacity / max(self.slot.shape[0], 1))
