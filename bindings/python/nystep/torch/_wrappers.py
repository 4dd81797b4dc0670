"""Support for the objects in which trainers wrap an optimizer."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Self = TypeVar("_Self")


def run_on_wrapped(
    method: Callable[Concatenate[_Self, _Arguments], _Result],
) -> Callable[Concatenate[_Self, _Arguments], _Result]:
    """Makes `method` run on the optimizer itself when it is called on Lightning's or Fabric's wrapper.

    Those inherit from the optimizer's class and forward the attributes that they lack, so an inherited method would
    read the optimizer's attributes, but assign to the wrapper's.
    """

    @functools.wraps(method)
    def call_on_wrapped(self: Any, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return method(self._get_self(), *args, **kwargs)

    return call_on_wrapped
