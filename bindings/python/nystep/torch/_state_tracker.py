"""Detects writes to the state from outside the handle, from the tensors' identities and version counters."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter

from torch import Tensor

from nystep.torch._slot import State

_get_version = attrgetter("_version")


@dataclass
class _Signature:
    values: list[int]
    references: list[weakref.ref[Tensor]] = field(compare=False)
    """A new tensor can reuse the id and the address of a freed one, but not its weak reference."""


def _create_signature(arrays: Sequence[Tensor], *values: int) -> _Signature:
    references = list(map(weakref.ref, arrays))
    return _Signature([*values, *map(id, references), *map(_get_version, arrays)], references)


class StateTracker:
    """Tracks the state tensors of one binding."""

    def __init__(self) -> None:
        self.is_unchanged = False
        """The next step's `state_unchanged`."""
        self._param_signatures: dict[int, _Signature] = {}
        self._state_signature: _Signature | None = None

    def track_arrays(self, param_id: int, arrays: Sequence[Tensor], addresses: Sequence[int]) -> None:
        """Records whether a parameter's arrays were replaced, moved or written since the last call for it."""
        signature = _create_signature(arrays, *addresses)
        if signature != self._param_signatures.get(param_id):
            self.is_unchanged = False
            self._param_signatures[param_id] = signature

    def detect_change(self, state: Mapping[Tensor, State]) -> bool:
        """Whether any array may have been replaced, moved or written since the last call.

        A GPU's memory can be freed through any view, so its state is never exclusively owned. This runs on every
        step, over 16 arrays for each matrix, and so executes no bytecode for each.
        """
        previous = self._state_signature
        try:
            arrays = list(chain.from_iterable(map(dict.values, state.values())))
            self._state_signature = _create_signature(
                arrays, *map(id, state), *map(len, state.values()), *map(Tensor.data_ptr, arrays)
            )
        except (AttributeError, RuntimeError, TypeError):
            # An entry has a type that the validation of its parameter will report, or belongs to the caller.
            self._state_signature = None
        return self._state_signature is None or self._state_signature != previous

    def invalidate(self) -> None:
        """Makes the next `detect_change` return True."""
        self._state_signature = None
