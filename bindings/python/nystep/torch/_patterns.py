"""Splits parameter groups by the patterns that the parameters' names match."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from nystep._options import PerParam, match_patterns, normalize_options
from nystep.torch._groups import BETAS, KEYS, KINDS, Group
from nystep.torch._module import describe_group


def split_groups(
    params: ParamsT, per_param: PerParam, defaults: Mapping[str, Any], module: nn.Module | None
) -> list[Group]:
    """Returns a group for each distinct set of options within each group of `params`, in order of appearance."""
    entries: list[Any] = list(params)
    groups = entries if entries and isinstance(entries[0], dict) else [{"params": entries}]
    if module is not None:
        groups = [describe_group(group, module) for group in groups]
    members = [(index, *member) for index, group in enumerate(groups) for member in _list_members(group)]
    matched = match_patterns(per_param, [named[0] for _, named, _ in members], _normalize_overrides, "per_param")
    split: dict[tuple[int, str], Group] = {}
    for (index, named, kind), overrides in zip(members, matched, strict=True):
        key = index, repr(sorted(overrides.items()))
        if key not in split:
            split[key] = _override_group(groups[index], overrides, defaults) | {"params": [], KINDS: []}
        split[key]["params"].append(named)
        split[key][KINDS].append(kind)
    return list(split.values())


def _list_members(group: Group) -> list[tuple[tuple[str, Tensor], str]]:
    """Each named parameter, with its entry in `KINDS`."""
    params: list[Any] = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
    if "param_names" in group:
        params = list(zip(group["param_names"], params, strict=True))
    if not all(isinstance(param, tuple) for param in params):
        raise ValueError("per_param needs the parameters' names: pass the module, or its named_parameters()")
    return list(zip(params, group.get(KINDS, [""] * len(params)), strict=True))


def _normalize_overrides(options: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := options.keys() - KEYS - {"lr_scale", "maximize"}:
        raise ValueError(f"per_param has the unknown option {min(unknown)!r}")
    return normalize_options(options)


def _override_group(group: Group, overrides: dict[str, Any], defaults: Mapping[str, Any]) -> Group:
    betas = normalize_options({key: value for key, value in group.items() if key in BETAS})
    result = {key: value for key, value in group.items() if key not in (*BETAS, "param_names")} | betas | overrides
    if "lr_scale" in overrides:
        result["lr"] = result.get("lr", defaults["lr"]) * result.pop("lr_scale")
    return result
