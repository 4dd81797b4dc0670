"""The custom call: its registration, its operands and its results."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from nystep._library import LIBRARY
from nystep.jax._plan import Plan

TARGET = "nystep_step"
"""The custom call's name, which `jax.export` must be told to allow."""

_MAX_FUSIBLE_ALIASES = 256
"""XLA's fusion pass takes time cubic in the operand count of a call with aliased results."""


class Operands(NamedTuple):
    """`weights` and `gradients` have an entry for each leaf, which may be None."""

    hyperparameters: jax.Array
    checks: jax.Array
    clip_norm: jax.Array | None
    state: list[jax.Array]
    """The three packed buffers, and then any separate arrays."""
    weights: list[Any]
    gradients: list[Any]


class Results(NamedTuple):
    state: list[jax.Array]
    leaves: list[Any]
    """Each leaf's new weights or delta, or None if it has no gradient."""


class Pause(NamedTuple):
    """The additional operands of a step that takes several calls."""

    leaves: list[Any]
    """`Results.leaves` of the previous call, since any call may write a delta."""
    device_index: jax.Array
    buffers: list[jax.Array]
    """The progress, the lengths of the pending sums, the workspace, and a buffer for each kind of sum."""


def _register_handlers() -> None:
    # XLA calls back when it frees an executable, even as Python exits. Unlike cffi, ctypes never unloads.
    library = ctypes.CDLL(str(LIBRARY))
    for platform, function in [("cpu", library.nys_xla_cpu), ("CUDA", library.nys_xla_cuda)]:
        handler = jax.ffi.pycapsule(function)
        jax.ffi.register_ffi_target(TARGET, {"instantiate": handler, "execute": handler}, platform)


def _lower_call(context: Any, *operands: Any, spec: str, aliases: Sequence[tuple[int, int]], **_: Any) -> Any:
    # The fusion pass skips a call that has a side effect, but the partitioner rejects one. `jax.ffi.ffi_call` would
    # also give it an effect in JAX, which disables `jit`'s fast dispatch.
    axes = context.module_context.axis_context
    is_partitioned = axes.num_devices > 1 if hasattr(axes, "num_devices") else set(axes.mesh.shape) != axes.manual_axes
    has_side_effect = len(aliases) > _MAX_FUSIBLE_ALIASES and not is_partitioned
    lower = jax.ffi.ffi_lowering(TARGET, has_side_effect=has_side_effect, operand_output_aliases=dict(aliases))
    return lower(context, *operands, spec=spec)


def _call_eagerly(*operands: jax.Array, **fields: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_PRIMITIVE.bind, **fields))(*operands)


def _reject_differentiation(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("a step of nystep.jax cannot be differentiated")


_register_handlers()
_PRIMITIVE = Primitive(TARGET)
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_abstract_eval(lambda *_, result_types, **__: result_types)
_PRIMITIVE.def_impl(_call_eagerly)
mlir.register_lowering(_PRIMITIVE, _lower_call)
ad.primitive_jvps[_PRIMITIVE] = _reject_differentiation


def list_result_templates(plan: Plan, operands: Operands) -> list[Any]:
    """For each leaf, the operand that has the type of its result, or None."""
    leaves = zip(plan.modes, operands.weights, operands.gradients, strict=True)
    return [weights if mode in ("in_place", "change") else gradient for mode, weights, gradient in leaves]


def call_library(plan: Plan, operands: Operands, pause: Pause | None = None) -> tuple[Results, list[jax.Array]]:
    """Emits one call, and returns its results and the new buffers of `pause`."""
    inputs: list[jax.Array] = [operands.hyperparameters, operands.checks]
    result_types: list[Any] = []
    aliases = []

    def add_in_place(array: jax.Array) -> None:
        aliases.append((len(inputs), len(result_types)))
        inputs.append(array)
        result_types.append(jax.typeof(array))

    for array in operands.state:
        add_in_place(array)
    for index, (mode, template) in enumerate(zip(plan.modes, list_result_templates(plan, operands), strict=True)):
        if mode == "idle":
            continue
        inputs.append(operands.gradients[index])
        if mode == "change":
            inputs.append(template)
        if mode == "in_place":
            add_in_place(template)
        elif pause:
            add_in_place(pause.leaves[index])
        else:
            result_types.append(jax.typeof(template))
    if operands.clip_norm is not None:
        inputs.append(operands.clip_norm)
    if pause:
        inputs.append(pause.device_index)
        for array in pause.buffers:
            add_in_place(array)

    results = iter(_PRIMITIVE.bind(*inputs, spec=plan.spec, aliases=tuple(aliases), result_types=tuple(result_types)))
    state = [next(results) for _ in operands.state]
    leaves = [None if mode == "idle" else next(results) for mode in plan.modes]
    return Results(state, leaves), list(results)
