"""Identifies the libraries that need a different answer from an attribute of the optimizer than other code does."""

import sys
from types import FrameType

_SCALING_TRAINERS = frozenset({"accelerate", "lightning", "lightning_fabric", "pytorch_lightning"})


def is_called_by_scaling_trainer() -> bool:
    """Whether Lightning or Accelerate is on the call stack.

    Lightning refuses to clip for an optimizer that unscales gradients itself, and Accelerate detects an overflow only
    if the scaler omits the call of `step`. Neither has a hook by which an optimizer could support both.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] not in _SCALING_TRAINERS:
        frame = frame.f_back
    return frame is not None


def is_read_by_distributed_checkpoint() -> bool:
    """Whether `torch.distributed.checkpoint` called this function's caller. It looks up live keys in a state dict."""
    return sys._getframe(2).f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict"
