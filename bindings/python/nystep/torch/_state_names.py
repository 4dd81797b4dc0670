"""The keys of `Optimizer.state` under `adamw` and `sgd`, which follow PyTorch's conventions.

Code that prunes or appends rows treats every entry except "step" as having a row for each of the parameter's. A state
dict has the library's names, as every checkpoint does.
"""

from collections.abc import Mapping
from typing import Any

ELEMENTWISE_RULES = ("adamw", "sgd")
_KEYS_BY_ALIAS = {"counts": "step", "exp_avg": "momentum", "momentum_buffer": "momentum", "exp_avg_sq": "variance"}


class ElementwiseState(dict[str, Any]):
    """A parameter's state with the keys "momentum", "variance" and "step". PyTorch's names address them too."""

    def __init__(self, entries: Mapping[str, Any] | None = None) -> None:
        for key, value in (entries or {}).items():
            self[key] = value

    def __missing__(self, key: str) -> Any:
        if key not in _KEYS_BY_ALIAS:
            raise KeyError(key)
        return self[_KEYS_BY_ALIAS[key]]

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(_KEYS_BY_ALIAS.get(key, key), value)

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(_KEYS_BY_ALIAS.get(key, key))

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(_KEYS_BY_ALIAS.get(key, key), default)

    def update(self, *mappings: Any, **entries: Any) -> None:
        super().update(ElementwiseState(dict(*mappings, **entries)))


def export_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns one parameter's `state` as a plain dict with the library's names."""
    if not isinstance(state, ElementwiseState) and ("step" not in state or "counts" in state):
        return state
    return {"counts" if key == "step" else key: value for key, value in state.items()}
