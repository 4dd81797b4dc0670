"""Detects whether the optimizer holds the only references to its state.

A trainer may replace or move any state array between steps. Checking each costs about 0.3 µs, and a matrix has up
to 16, which would be most of a small tensor's step. The checks are omitted while no other reference exists.
"""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def _are_unshared(objects: Iterable[object]) -> bool:
    """Whether each of `objects` is referenced only by its container and by the argument of `getrefcount`."""
    return all(count == 2 for count in map(sys.getrefcount, objects))


def is_state_exclusively_owned(attributes: dict[str, Any]) -> bool:
    """Whether the state's tensors and their memory are reachable only through `attributes["state"]`."""
    if not _are_unshared(map(attributes.get, ["state"])) or not _are_unshared(attributes["state"].values()):
        return False
    states = attributes["state"].values()
    return all(_are_unshared(state.values()) and all(map(_has_exclusive_storage, state.values())) for state in states)


def _has_exclusive_storage(array: object) -> bool:
    """Whether no view shares the storage of `array`, and it is not resizable, which would let any view free it."""
    if type(array) is not Tensor:
        return False
    # The two expected references are `array` and `storage`.
    storage = array.untyped_storage()
    return not storage.resizable() and torch._C._storage_Use_Count(storage._cdata) == 2
