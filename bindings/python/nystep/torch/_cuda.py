"""The resources of a GPU step other than its tensors: the stream and the workspace."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nystep._handle import Handle
from nystep._library import ffi, lib

_DRIVER_RESERVE_BYTES = 1 << 30
"""An upper bound on the driver memory for a handle's tables, its kernels and the CUDA libraries' handles."""


class CudaDevice:
    """The GPU of one binding."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.name = str(device)

    def is_capturing(self) -> bool:
        with torch.cuda.device(self.device):
            return torch.cuda.is_current_stream_capturing()

    def get_stream(self) -> int:
        return int(torch.cuda.current_stream(self.device).cuda_stream)

    def reserve_driver_memory(self) -> None:
        """The driver cannot allocate from the blocks that PyTorch has cached."""
        if torch.cuda.mem_get_info(self.device)[0] < _DRIVER_RESERVE_BYTES:
            torch.cuda.empty_cache()

    def reject_capture(self, action: str) -> None:
        if self.is_capturing():
            raise RuntimeError(
                f"a CUDA graph cannot capture a step that {action}: "
                "take one step with the same parameters before the capture"
            )

    def fill_args(self, args: Any, handle: Handle) -> object:
        """Completes an `nys_step_args`. Returns the workspace, which must be held until the step is enqueued.

        The caching allocator then reuses it only for later work on the same stream.
        """
        size = handle.query_workspace_bytes()
        alignment = lib.NYS_WORKSPACE_ALIGNMENT
        # Unlike `torch.empty`, a storage is not filled when deterministic algorithms are on.
        workspace = torch.UntypedStorage(size + alignment, device=self.device)
        address = workspace.data_ptr()
        args.workspace = ffi.cast("void *", address + -address % alignment)
        args.workspace_bytes = size
        args.stream = ffi.cast("void *", self.get_stream())
        return workspace


def select_cuda_device(device: torch.device) -> CudaDevice | None:
    return CudaDevice(device) if device.type == "cuda" else None


def create_device_table(rows: Sequence[Sequence[float]], device: torch.device) -> Tensor:
    """Writes `rows` to `device` with kernels, because a graph would replay a copy from freed host memory."""
    table = torch.empty(len(rows), len(rows[0]), dtype=torch.float64, device=device)
    for column, first in enumerate(rows[0]):
        table[:, column].fill_(first)
        for index, row in enumerate(rows):
            if row[column] != first:
                table[index, column].fill_(row[column])
    return table
