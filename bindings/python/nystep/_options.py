"""Conversion of keywords to the library's option string. The library validates the names and ranges."""

import fnmatch
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nystep._errors import create_error
from nystep._library import lib

VARIANTS = ("nesterov", "dampening", "embedding_lr_scale", "head_lr_scale", "vector_lr_scale")
"""The options that only some rules implement, and that the others reject."""
PerParam = Mapping[str, Mapping[str, Any]]
"""Maps glob patterns to the options of the parameters whose names match them."""


def format_options(options: Mapping[str, Any]) -> bytes:
    """None leaves an option at its default, and `betas=(a, b)` stands for `beta1=a, beta2=b`."""
    pairs = []
    for name, value in split_betas(options).items():
        if value is None:
            continue
        # Scalars of NumPy, JAX and PyTorch have `item`.
        value = value.item() if hasattr(value, "item") else value
        pair = f"{name}={('on' if value else 'off') if isinstance(value, bool) else value}"
        if re.search(r"[\s,\0]", pair):
            raise create_error(lib.NYS_INVALID_OPTION, f"option {name} must be one number or word, not {value!r}")
        pairs.append(pair)
    return " ".join(pairs).encode()


def split_betas(options: Mapping[str, Any]) -> dict[str, Any]:
    """A beta that is also given under its own name keeps that value."""
    split = dict(options)
    betas = split.pop("betas", None)
    if betas is not None:
        try:
            beta1, beta2 = betas
        except (TypeError, ValueError):
            raise create_error(lib.NYS_INVALID_OPTION, f"betas must be a pair of numbers, not {betas!r}") from None
        split |= {name: beta for name, beta in (("beta1", beta1), ("beta2", beta2)) if split.get(name) is None}
    return split


def normalize_options(source: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `source` without None values, and with the canonical name for each beta."""
    normalized = split_betas({key: value for key, value in source.items() if value is not None})
    if "momentum" in normalized:
        normalized["beta1"] = normalized.pop("momentum")
    return normalized


def match_patterns(
    patterns: PerParam, names: Sequence[str], normalize: Callable[[Mapping[str, Any]], dict[str, Any]], label: str
) -> list[dict[str, Any]]:
    """Returns each name's options as `nys_add_pattern` merges them, for a binding that has options of its own."""
    options_by_name: dict[str, dict[str, Any]] = {name: {} for name in names}
    for pattern, options in patterns.items():
        matches = [name for name in names if fnmatch.fnmatchcase(name, pattern)]
        if names and not matches:
            raise ValueError(f"{label}'s pattern {pattern!r} matches no parameter, such as {names[0]!r}")
        for name in matches:
            options_by_name[name] |= normalize(options)
    return [dict(options_by_name[name]) for name in names]


def encode_c_string(text: str | os.PathLike[str], label: str) -> bytes:
    """Encodes a name or a path for C. Rejects a NUL character, at which C would truncate it."""
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise create_error(lib.NYS_INVALID_ARGUMENT, f"{label} {text!r} has a NUL character")
    return encoded
