"""Weights whose address is not a multiple of their element size, as in a memory-mapped safetensors file.

The library takes only aligned addresses, so it steps a copy. Moving the weights permanently would be faster, but would
silently detach every other view of their memory.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from nystep.torch._slot import Slot, compute_extent


@contextmanager
def substitute_aligned_copies(unaligned: Mapping[Slot, Tensor], addresses: Any) -> Iterator[None]:
    """Points `addresses` at aligned copies of the `unaligned` weights, and copies them back unless the body raises."""
    _check_disjoint(unaligned)
    copies = []
    for slot, weights in unaligned.items():
        copy = torch.empty_strided(weights.shape, weights.stride(), dtype=weights.dtype, device=weights.device)
        copies.append(copy.copy_(weights))
        addresses[slot.id] = copy.data_ptr()
    yield
    for weights, copy in zip(unaligned.values(), copies, strict=True):
        weights.copy_(copy)


def _check_disjoint(unaligned: Mapping[Slot, Tensor]) -> None:
    """Rejects overlapping weights, because the library's overlap check receives only the copies."""
    by_address = sorted(unaligned.items(), key=lambda item: item[1].data_ptr())
    for (slot, weights), (next_slot, next_weights) in pairwise(by_address):
        if weights.data_ptr() + compute_extent(weights) * weights.element_size() > next_weights.data_ptr():
            raise ValueError(f"{slot.label} and {next_slot.label} are unaligned, and their address ranges overlap")
