"""Memory for the state."""

import math

import numpy as np
import torch
from torch import Tensor

from nystep._handle import StateArray

_CACHE_LINE = 64
_BLOCK_BYTES = 32 << 20


class Arena:
    """Allocates CPU arrays consecutively in large blocks, which NumPy backs with huge pages.

    A step streams through them in that order, and is 10% slower over scattered arrays. Each tensor still has a
    storage of its own, as `torch.save` needs. A block is freed with the last of its tensors.
    """

    def __init__(self, device: torch.device, expected_bytes: int) -> None:
        self._device = device
        self._block_bytes = min(2 * expected_bytes, _BLOCK_BYTES)
        self._free = np.zeros(0, np.uint8)

    def allocate_zeros(self, array: StateArray) -> Tensor:
        dtype = np.dtype(array.dtype)
        size = math.prod(array.shape) * dtype.itemsize
        # An inference tensor could not be loaded into later.
        with torch.inference_mode(False):
            # In a block, an empty array would share its address with the next one, which `torch.save` rejects.
            if self._device.type != "cpu" or size == 0:
                torch_dtype = getattr(torch, array.dtype)
                return torch.empty_strided(array.shape, array.strides, dtype=torch_dtype, device=self._device).zero_()
            if size > len(self._free):
                block = np.zeros(max(size, self._block_bytes) + _CACHE_LINE, np.uint8)
                self._free = block[-block.ctypes.data % _CACHE_LINE :]
            memory = self._free[:size]
            self._free = self._free[size + -size % _CACHE_LINE :]
            strides = [stride * dtype.itemsize for stride in array.strides]
            return torch.from_numpy(np.ndarray(array.shape, dtype, memory, strides=strides))
