"""Matches a state dict's parameters to an optimizer's, and checks its values."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from nystep.torch import _groups
from nystep.torch._groups import Group

_PER_PARAMETER_KEYS = ("params", "param_names", _groups.RANDOM_KEYS, _groups.KINDS)


def match_groups(saved: Sequence[Group], current: Sequence[Group]) -> list[Group]:
    """Returns the `saved` groups, with their parameters in the order of `current` if both have the same names."""
    saved_names = _list_names(saved)
    current_names = _list_names(current)
    if saved_names and len(saved) == len(current) and sorted(saved_names) == sorted(current_names):
        # torch.distributed.checkpoint orders `params` by name itself, and leaves `param_names` in the saved order.
        if any(isinstance(key, str) for group in saved for key in group["params"]):
            matched = [_reorder_metadata(new, old["param_names"]) for new, old in zip(saved, current, strict=True)]
        else:
            matched = _reorder_by_name(saved, saved_names, current, current_names)
    else:
        matched = list(saved)
    sizes = [len(group["params"]) for group in matched]
    current_sizes = [len(group["params"]) for group in current]
    if sizes != current_sizes:
        raise ValueError(f"the state dict has groups of {sizes} parameters, but the optimizer has {current_sizes}")
    if saved_names and current_names:
        _check_positions(_list_names(matched), current_names)
    elif current_names:
        # The saved run keyed its random numbers by position.
        keys = iter(_groups.list_names(saved, _groups.RANDOM_KEYS))
        matched = [group | {_groups.RANDOM_KEYS: [next(keys) for _ in group["params"]]} for group in matched]
    return matched


def _list_names(groups: Sequence[Group]) -> list[str]:
    """Empty unless every parameter has a name."""
    has_names = all(len(group.get("param_names", ())) == len(group["params"]) for group in groups)
    return _groups.list_names(groups) if has_names else []


def _reorder_metadata(saved: Group, names: list[str]) -> Group:
    """Returns the `saved` group with its per-parameter lists, except for `params`, in the order of `names`."""
    reordered = saved | {"param_names": names}
    for key in (_groups.RANDOM_KEYS, _groups.KINDS):
        values_by_name = dict(zip(saved["param_names"], saved.get(key, ()), strict=False))
        if key in saved and values_by_name.keys() >= set(names):
            reordered[key] = [values_by_name[name] for name in names]
    return reordered


def _reorder_by_name(
    saved: Sequence[Group], saved_names: list[str], current: Sequence[Group], current_names: list[str]
) -> list[Group]:
    locations = ((index, position) for index, group in enumerate(saved) for position in range(len(group["params"])))
    locations_by_name = dict(zip(saved_names, locations, strict=True))
    remaining_names = iter(current_names)
    reordered = []
    for index, group in enumerate(current):
        names = [next(remaining_names) for _ in group["params"]]
        source_index = locations_by_name[names[0]][0] if names else index
        for name in names:
            if locations_by_name[name][0] != source_index:
                raise ValueError(
                    f"parameters {names[0]!r} and {name!r} share group {index} here, but were saved in groups "
                    f"{source_index} and {locations_by_name[name][0]}"
                )
        source = saved[source_index]
        keys = [key for key in _PER_PARAMETER_KEYS if len(source.get(key, ())) == len(source["params"])]
        reordered.append(source | {key: [source[key][locations_by_name[name][1]] for name in names] for key in keys})
    return reordered


def _check_positions(saved_names: list[str], current_names: list[str]) -> None:
    """Renamed parameters, as under a wrapper's prefix, match by position. That must not contradict a common name."""
    known_names = set(current_names)
    for saved_name, current_name in zip(saved_names, current_names, strict=True):
        if saved_name != current_name and saved_name in known_names:
            raise ValueError(
                f"the state dict's parameter names differ from the optimizer's, and matching by position would give "
                f"the state of {saved_name!r} to {current_name!r}"
            )


def check_finite(arrays: Mapping[str, Any], name: str) -> None:
    """`arrays` is the state of the parameter `name`. Of a DTensor, only this process's shard is read."""
    for key, array in arrays.items():
        local = array.to_local() if isinstance(array, DTensor) else array
        if isinstance(local, Tensor) and not local.is_meta and not local.isfinite().all():
            raise ValueError(f"state array {key!r} of parameter {name!r} is not finite: it holds a NaN or an infinity")
