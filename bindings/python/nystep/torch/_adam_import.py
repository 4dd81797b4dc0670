"""Loads the state dict of `torch.optim.AdamW`, `Adam` or `SparseAdam`. The library converts the moments."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from nystep._handle import Handle
from nystep.torch import _groups
from nystep.torch._groups import Group
from nystep.torch._slot import Slot, State

_MOMENT_KEYS = ("exp_avg", "exp_avg_sq")


def is_adam_group(saved: Group) -> bool:
    return "betas" in saved and "rule" not in saved


def convert_group(saved: Group, current: Group) -> Group:
    """Returns Adam's `saved` group without the settings that do not apply to the rule of the `current` one."""
    if saved.get("weight_decay") and not saved.get("decoupled_weight_decay", True):
        raise ValueError(
            f"the state dict adds weight_decay={saved['weight_decay']} to the gradient, as torch.optim.Adam does; "
            "expected AdamW's decoupled decay"
        )
    kinds = {_groups.KINDS: current[_groups.KINDS]} if _groups.KINDS in current else {}
    omitted_keys = {_groups.RANDOM_KEYS} if current["rule"] == "adamw" else {_groups.RANDOM_KEYS, "betas"}
    return {key: value for key, value in saved.items() if key not in omitted_keys} | kinds


def convert_state(saved: Mapping[str, Any], betas: Any, slot: Slot, options: dict[str, Any], kind: str) -> State:
    """Returns the unsharded state of `slot` on the CPU. `options` are those of its group in the library."""
    if saved.keys() != {"step", *_MOMENT_KEYS}:
        raise ValueError(
            f"the state of {slot.label} has the keys {sorted(saved)}, so it is another optimizer's; "
            "expected Adam's exp_avg, exp_avg_sq and step"
        )
    dtype = torch.float64 if slot.dtype == torch.float64 else torch.float32
    moments = []
    for key in _MOMENT_KEYS:
        moment = saved[key].full_tensor() if isinstance(saved[key], DTensor) else saved[key]
        if not isinstance(moment, Tensor) or not moment.is_floating_point():
            raise TypeError(f"{key} of {slot.label} must be a floating-point tensor, not {moment!r:.60}")
        if moment.shape != slot.param.shape:
            raise ValueError(f"{key} of {slot.label} has shape {tuple(moment.shape)}, not {tuple(slot.param.shape)}")
        moments.append(moment.detach().to("cpu", dtype).numpy())
    fields = slot.get_param_fields(kind)
    handle = Handle(
        options | {"state": "host"} | ({"rule": "adamw"} if kind == _groups.SPARSE and slot.rule == "adamw" else {})
    )
    matrix_fields = {key: fields[key] for key in ("batch_dims", "row_dims", "role")}
    handle.add_param(slot.name, slot.param.shape, fields["dtype"], **matrix_fields)
    arrays = handle.convert_adam_moments(0, moments[0], moments[1], saved["step"], betas)
    state = {}
    for array in slot.arrays:
        converted, shape = torch.from_numpy(arrays[array.name]), slot.get_global_shape(array)
        # Only the row axes may be divided further. Any other difference fails the validation of the shape.
        has_same_rows = converted.shape[-1:] == shape[-1:] and converted.numel() == math.prod(shape)
        state[array.name] = converted.reshape(shape) if has_same_rows else converted
    return state
