"""PyTorch's parameter groups as the library's options.

A group holds every option with its effective value, so that schedulers can read it and a state dict keeps it.
Keys that are not options, such as a scheduler's `initial_lr`, are preserved.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nystep._handle import Handle, resolve_variants
from nystep._options import VARIANTS, normalize_options

Group = dict[str, Any]


def _list_group_options() -> set[str]:
    handle = Handle({})
    return set(handle.get_options(handle.add_group({})))


_GROUP_OPTIONS = _list_group_options()
GLOBAL_OPTIONS = sorted(Handle({}).get_options().keys() - _GROUP_OPTIONS)
"""Options of the whole optimizer, such as `clip_norm`. Every group carries the same value."""
# Layer-wise schedulers, timm's among them, multiply `lr` by a group's `lr_scale` themselves.
PER_GROUP_OPTIONS = sorted(_GROUP_OPTIONS - {"lr_scale", "beta1", "beta2", "eps", "weight_decay"})
HANDLE_OPTIONS = [*GLOBAL_OPTIONS, *PER_GROUP_OPTIONS]
"""The options that are set on the handle when they change. The hyperparameters are passed with every step."""
AXES = ("batch_dims", "row_dims")
BETAS = ("betas", "momentum", "beta1", "beta2")
KEYS = {"lr", "eps", "weight_decay", *BETAS, *HANDLE_OPTIONS, *AXES}
RANDOM_KEYS = "param_random_keys"
"""A group's list of the names that key its parameters' random numbers, where those are not its `param_names`."""
KINDS = "param_kinds"
"""A group's list of each parameter's layer type: "embedding", "head", "convolution", `SPARSE` or ""."""
SPARSE = "sparse_embedding"
"""The kind of an embedding whose gradients are sparse."""
_IMPLIED_OPTIONS = {"role": "hidden", "infer_stacks": False}
"""The options that a saved group has if it does not list them, where those are not the defaults."""


def resolve_options(explicit: Mapping[str, Any]) -> Group:
    """Validates `explicit`, a result of `normalize_options`, and adds the defaults of its rule."""
    options = {key: value for key, value in explicit.items() if key not in ("lr", *AXES)}
    tensors = {key: value for key, value in explicit.items() if isinstance(value, torch.Tensor)}
    resolved = Handle(options).get_options() | tensors
    if not 0 <= explicit["lr"] < float("inf"):
        raise ValueError(f"lr must be finite and at least 0, not {explicit['lr']}")
    axes = {key: explicit.get(key, 0) for key in AXES}
    for key, count in axes.items():
        if not isinstance(count, int) or not 0 <= count <= 8:
            raise ValueError(f"{key} must be an integer in [0, 8], not {count!r}")
    betas = (resolved["beta1"], resolved["beta2"])
    effective = {key: resolved[key] for key in ("eps", "weight_decay", *HANDLE_OPTIONS)}
    return {"lr": explicit["lr"], "betas": betas, **effective, **axes}


def _extract_options(group: Mapping[str, Any]) -> dict[str, Any]:
    return normalize_options({key: value for key, value in group.items() if key in KEYS})


def check_adamw_variants(settings: Mapping[str, Any]) -> None:
    for key in ("amsgrad", "differentiable"):
        if settings.get(key):
            raise ValueError(f"{key}={settings[key]!r} is not supported; expected False")


def complete_group(group: Mapping[str, Any], fallback: Mapping[str, Any]) -> Group:
    """Returns `group` with every option, taken from itself, from `fallback` or from its rule's defaults."""
    check_adamw_variants(group)
    retained = {key: value for key, value in group.items() if key not in BETAS}
    return retained | resolve_options(_extract_options(fallback) | _extract_options(group))


def add_implied_options(saved: Group) -> Group:
    """Returns the `saved` group with the options that release 0.1.0 did not have, at the values that reproduce it."""
    if "rule" not in saved or "role" in saved:
        return saved
    defaults = Handle({"rule": saved["rule"], **_IMPLIED_OPTIONS}).get_options()
    return {key: defaults[key] for key in PER_GROUP_OPTIONS} | saved


def map_kinds(groups: Sequence[Group]) -> dict[torch.Tensor, str]:
    """Returns the entries of each group's `KINDS`, keyed by parameter."""
    return {param: kind for group in groups for param, kind in zip(group["params"], group.get(KINDS, ()), strict=False)}


def set_kind(group: Group, param: torch.Tensor, kind: str) -> None:
    kinds = map_kinds([group]) | {param: kind}
    group[KINDS] = [kinds.get(member, "") for member in group["params"]]


def select_handle_options(group: Group) -> dict[str, Any]:
    """Returns the options of a handle that has only `group`, including the hyperparameters other than `lr`."""
    _, beta1, beta2, eps, *_ = get_hyperparameters(group)
    return {key: group[key] for key in HANDLE_OPTIONS} | {"beta1": beta1, "beta2": beta2, "eps": eps}


def check_variants(explicit: Mapping[str, Any], groups: Sequence[Group]) -> None:
    """Rejects each of the `VARIANTS` in `explicit` that none of the rules of `groups` implements."""
    rules = [group["rule"] for group in groups]
    for name in VARIANTS:
        variant = {name: explicit.get(name)}
        if variant[name] is not None and not any(resolve_variants(variant | {"rule": rule})[name] for rule in rules):
            # The library accepts the default, and raises for any other value.
            Handle({"rule": rules[0]}).set_options(0, variant)


def check_shared_options(groups: Sequence[Group]) -> None:
    for index, group in enumerate(groups):
        for key in GLOBAL_OPTIONS:
            if group[key] != groups[0][key]:
                raise ValueError(
                    f"{key} belongs to the whole optimizer, but is {groups[0][key]} in group 0 "
                    f"and {group[key]} in group {index}"
                )


def get_hyperparameters(group: Group) -> list[Any]:
    """Returns a row of the step's `numbers`. A momentum warm-up may have written a beta under another key."""
    beta1, beta2 = group["betas"]
    beta1 = group.get("momentum", group.get("beta1", beta1))
    return [group["lr"], beta1, group.get("beta2", beta2), group["eps"], group["weight_decay"], 1.0]


def list_names(groups: Sequence[Group], key: str = "param_names", first_index: int = 0) -> list[str]:
    """Returns a unique name for each parameter, from a group's `key` if present. Indices start at `first_index`."""
    unique: dict[str, None] = {}
    for group in groups:
        explicit = group[key] if key in group else group.get("param_names", ())
        for position in range(len(group["params"])):
            index = first_index + len(unique)
            name = explicit[position] if position < len(explicit) and explicit[position] else f"param{index}"
            while name in unique:
                name = f"{name}#{index}"
            unique[name] = None
    return list(unique)


def map_names(groups: Sequence[Group], first_index: int = 0, key: str = "param_names") -> dict[torch.Tensor, str]:
    """Returns the result of `list_names`, keyed by parameter."""
    named: dict[torch.Tensor, str] = {}
    params = (param for group in groups for param in group["params"])
    for param, name in zip(params, list_names(groups, key, first_index), strict=True):
        if param in named:
            raise ValueError(f"parameters {named[param]!r} and {name!r} are the same tensor")
        named[param] = name
    return named
