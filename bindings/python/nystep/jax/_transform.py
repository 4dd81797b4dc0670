"""The optax transformation."""

import inspect
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike, NDArray

from nystep._handle import Handle
from nystep.jax import _adam_import, _placement, _plan, _state, _xla
from nystep.jax._placement import Placement
from nystep.jax._plan import HYPERPARAMETERS, PerLeaf, Plan, Planner, Purpose
from nystep.jax._report import Report, create_report
from nystep.jax._rounding import defer_rounding, is_16_bit
from nystep.jax._state import AnyState, ShardedState, State
from nystep.jax._varying import get_varying_axes, mark_varying

Hyperparameter = jax.typing.ArrayLike | Callable[[jax.Array], jax.typing.ArrayLike]
"""A constant, a scalar array, which may be traced, or a schedule."""
_StateType = TypeVar("_StateType", bound=AnyState)


@dataclass(frozen=True, eq=False)
class _Optimizer:
    planner: Planner
    learning_rate: float
    grad_multiplier: float
    seed: int
    dynamic_values: Mapping[str, Hyperparameter]
    """The hyperparameters that are not constants. They override the fields above and the options."""
    shard_state: bool | None
    initial_16_bit_flags: dict[int, list[bool]] = field(default_factory=dict)
    """By fingerprint, which leaves were 16-bit in the last call of `init`. The state does not record that."""

    def plan_new_state(self, params: Any, planner: Planner | None = None) -> tuple[Plan, Placement, list[Any]]:
        """Returns the plan of a new state for `params`, their placement and their trained leaves."""
        planner = planner or self.planner
        plan, _, leaves, _ = planner.get_plan(params, params, "step")
        leaves = plan.select_trained(leaves)
        placement = _placement.find_placement(plan, leaves)
        if placement.may_be_sharded if self.shard_state is None else self.shard_state:
            plan = planner.get_plan(params, params, "step", True)[0]
        return plan, placement, leaves

    def plan_saved_state(
        self, state: AnyState, tree: Any, grads: Any, purpose: Purpose
    ) -> tuple[Plan, Placement | None, Any, list[Any], list[Any]]:
        """Like `Planner.get_plan`, with the placement of a sharded state. It validates `state` without reading it.

        The plan is release 0.1.0's if only that one has the shapes of `state`.
        """
        if not isinstance(state, AnyState):
            raise TypeError(f"the state must be the nystep.jax.State that init returned, not {type(state).__name__}")
        is_sharded = isinstance(state, ShardedState)
        mismatch = None
        for planner in (self.planner, self.planner.legacy_planner):
            plan, structure, weights, gradients = planner.get_plan(tree, grads, purpose, is_sharded)
            placement = _placement.find_placement(plan, plan.select_trained(weights)) if is_sharded else None
            shapes = placement and _placement.list_visible_shapes(plan, placement)
            if not (cause := _state.find_mismatch(plan, state, shapes)):
                return plan, placement, structure, weights, gradients
            mismatch = mismatch or cause
        if is_sharded and jax.sharding.get_abstract_mesh().manual_axes:
            mismatch = (
                f"{mismatch}. Under shard_map, shards need param_specs, and the state the specs of get_state_specs"
            )
        raise _state.create_mismatch_error(mismatch)

    def init(self, params: Any) -> AnyState:
        plan, placement, leaves = self.plan_new_state(params)
        self.initial_16_bit_flags[plan.layout["fingerprint"]] = list(map(is_16_bit, leaves))
        if plan.has_sharded_state:
            state = _placement.create_sharded_state(plan, placement, leaves)
        else:
            state = _state.create_initial_state(plan)
        return mark_varying(state, params) if plan.param_specs is None else state

    def update(self, updates: Any, state: AnyState, params: Any = None, **_extra_args: Any) -> tuple[Any, AnyState]:
        if params is None:
            return self.run_step(updates, state, updates, "update without params")
        return self.run_step(updates, state, params, "update")

    def run_step(self, grads: Any, state: AnyState, tree: Any, purpose: Purpose) -> tuple[Any, AnyState]:
        plan, placement, structure, all_weights, all_gradients = self.plan_saved_state(state, tree, grads, purpose)
        weights, gradients = plan.select_trained(all_weights), plan.select_trained(all_gradients)
        table = np.array(plan.layout["numbers"]) * [self.learning_rate, 1, 1, 1, 1, self.grad_multiplier]
        if purpose == "update without params":
            if "weight_decay" in self.dynamic_values or table[:, HYPERPARAMETERS.index("weight_decay")].any():
                raise ValueError("weight_decay needs the parameters: call update(grads, state, params)")
            init_fingerprint = self.planner.get_plan(tree, grads, purpose)[0].layout["fingerprint"]
            self.reject_16_bit_params(plan.names, init_fingerprint, gradients)
            weights = [None] * len(weights)
        traced = {name: _evaluate_scalar(name, value, state.count) for name, value in self.dynamic_values.items()}
        if plan.param_specs is None:
            state, weights, gradients = mark_varying((state, weights, gradients), (state, weights, gradients, traced))
        else:
            _check_shards(plan, placement, weights, gradients)
        if placement:
            placement = placement._replace(mesh=placement.mesh.abstract_mesh)
        words = _xla.split_words(table)
        leaves, state = _xla.run_step(plan, placement, purpose != "step", words, traced, state, weights, gradients)
        if purpose == "update":
            leaves = defer_rounding(leaves, weights, self.seed, state.count)
        if len(leaves) < len(all_weights):
            results = dict(zip(plan.trained_indices, leaves, strict=True))
            leaves = [
                results[index] if index in results else leaf if purpose == "step" else _create_zero_update(leaf)
                for index, leaf in enumerate(all_weights)
            ]
        return structure.unflatten(leaves), state

    def reject_16_bit_params(self, names: list[str], fingerprint: int, gradients: list[Any]) -> None:
        """Without the weights there is no stochastic rounding. Their types are those of `init`, or the gradients'."""
        flags = self.initial_16_bit_flags.get(fingerprint, map(is_16_bit, gradients))
        for name, has_16_bit_dtype in zip(names, flags, strict=True):
            if has_16_bit_dtype:
                raise ValueError(
                    f"parameter {name!r} has a 16-bit dtype, so apply_updates would round small changes to zero: "
                    "call update(grads, state, params), which rounds stochastically"
                )


def _check_shards(plan: Plan, placement: Placement | None, weights: list[Any], gradients: list[Any]) -> None:
    """Under `shard_map`, checks that the step gets the shards that `param_specs` describes."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        return
    if placement is None:
        raise TypeError("under shard_map, param_specs needs a ShardedState, not a State; convert it with pack")
    for name, spec, *arrays in zip(plan.names, plan.param_specs or (), weights, gradients, strict=True):
        varying_axes = {axis for array in arrays for axis in get_varying_axes(array) if mesh.shape[axis] > 1}
        if unexpected := varying_axes - set(jax.tree.leaves(tuple(spec))):
            raise ValueError(
                f"parameter {name!r} or its gradient varies over mesh axis {min(unexpected)!r}, which its {spec} in "
                "param_specs does not name; average the gradient with pmean"
            )


def _create_zero_update(leaf: Any) -> jax.Array:
    """The update of a leaf that is not floating-point. Adding a Boolean zero preserves any dtype."""
    dtype = jax.typeof(leaf).dtype
    return jnp.zeros(np.shape(leaf), dtype if jnp.issubdtype(dtype, np.integer) else np.bool_)


def _evaluate_scalar(name: str, hyperparameter: Hyperparameter, count: jax.Array) -> jax.Array:
    supplied = hyperparameter(count) if callable(hyperparameter) else hyperparameter
    if not isinstance(supplied, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(f"{name} must be a number or a schedule of numbers, not {supplied!r}")
    value = jnp.asarray(supplied)
    if value.shape or jnp.iscomplexobj(value):
        raise ValueError(f"{name} must be a real scalar, not {value.dtype}{list(value.shape)}")
    return value


class Transformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """An optax transformation with additional methods. optax's wrappers expose only `init` and `update`."""

    __slots__ = ()

    @property
    def _optimizer(self) -> _Optimizer:
        optimizer: _Optimizer = self.init.__self__
        return optimizer

    def step(self, grads: Any, state: _StateType, params: Any) -> tuple[Any, _StateType]:
        """Returns the new parameters and state: `update` and `apply_updates` in one pass.

        Under `jit`, with the state and the parameters donated, both change in place.
        """
        return cast("tuple[Any, _StateType]", self._optimizer.run_step(grads, state, params, "step"))

    def describe(self, params: Any) -> str:
        """Returns a table of each parameter's rule and matrices. The leaves of `params` may be `ShapeDtypeStruct`s."""
        return str(self._optimizer.planner.get_plan(params, params, "step")[0].layout["table"])

    def get_state_specs(self, params: Any) -> AnyState:
        """Returns a tree like `init(params)` with each array's `PartitionSpec`.

        The parameters' specs are `param_specs`, or those of `params`, whose leaves may be `ShapeDtypeStruct`s.
        """
        plan, placement, _ = self._optimizer.plan_new_state(params)
        if placement.specs is None or (placement.mesh.empty and plan.param_specs is not None):
            raise ValueError(
                "get_state_specs needs a mesh and the parameters' specs: give it params with a NamedSharding outside "
                "jit, or give the optimizer param_specs and call it under jax.set_mesh"
            )
        return _placement.get_state_specs(plan, placement)

    def report(self, state: Any, params: Any) -> Report:
        """The statistics of the last step. `state` may be that of a wrapper, and both arguments may be traced."""
        own_state = _state.find_state(state, State, ShardedState)
        return create_report(self._optimizer.plan_saved_state(own_state, params, params, "step")[0], own_state)

    def import_adam(self, adam_state: Any, params: Any, *, b1: float = 0.9, b2: float = 0.999) -> AnyState:
        """Returns a state that continues from that of `optax.adam` or `optax.adamw`, which ran with `b1` and `b2`."""
        adam = _state.find_state(adam_state, optax.ScaleByAdamState)
        plan, placement, _ = self._optimizer.plan_new_state(params)
        structure: Any = jax.tree.structure(params)
        try:
            moments = list(zip(structure.flatten_up_to(adam.mu), structure.flatten_up_to(adam.nu), strict=True))
        except ValueError as cause:
            raise ValueError(f"Adam's moments do not have the structure of the parameters: {cause}") from None
        count = jnp.array(adam.count, np.int32)
        dynamic_betas = {
            name: float(_evaluate_scalar(name, value, count))
            for name, value in self._optimizer.dynamic_values.items()
            if name in ("beta1", "beta2")
        }
        arrays = _adam_import.convert_moments(plan, plan.select_trained(moments), int(count), (b1, b2), dynamic_betas)
        return _placement.place_state(plan, placement, _state.pack(plan, arrays)._replace(count=count))

    def unpack(self, state: AnyState, params: Any) -> dict[str, dict[str, NDArray[Any]]]:
        """A copy of each parameter's state, by its name, as the C API names and types the arrays."""
        return _state.unpack(self._optimizer.plan_saved_state(state, params, params, "step")[0], state)

    def pack(self, arrays: Mapping[str, Mapping[str, ArrayLike]], params: Any) -> AnyState:
        """The inverse of `unpack`, sharded as by `init`. A parameter that `arrays` lacks gets the initial state."""
        plan, placement, _ = self._optimizer.plan_new_state(params)
        if not _state.has_array_shapes(plan, arrays):
            legacy_plan = self._optimizer.plan_new_state(params, self._optimizer.planner.legacy_planner)[0]
            plan = legacy_plan if _state.has_array_shapes(legacy_plan, arrays) else plan
        return _placement.place_state(plan, placement, _state.pack(plan, arrays))


def optimizer(
    learning_rate: Hyperparameter,
    *,
    b1: Hyperparameter | None = None,
    b2: Hyperparameter | None = None,
    beta1: Hyperparameter | None = None,
    beta2: Hyperparameter | None = None,
    momentum: Hyperparameter | None = None,
    eps: Hyperparameter | None = None,
    weight_decay: Hyperparameter | None = None,
    grad_multiplier: Hyperparameter | None = None,
    mask: Any = None,
    per_leaf: PerLeaf | None = None,
    param_specs: Any = None,
    shard_state: bool | None = None,
    **options: Any,
) -> Transformation:
    """An optax transformation that includes the learning rate and the sign, as `optax.adamw` does.

    Args:
        learning_rate: A constant, a scalar array or a schedule, like each argument up to `grad_multiplier`. None
            selects the rule's default. `b1` and `momentum` are aliases of `beta1`, and `b2` of `beta2`.
        grad_multiplier: A factor on every gradient, applied before clipping. It undoes loss scaling.
        mask: As in `optax.adamw`: a tree of flags for the leaves that decay, or a function that returns one.
        per_leaf: Options for some leaves, as `{"*/bias": {"weight_decay": 0}}`, where the last match applies, or
            as a function of a leaf's name and its `ShapeDtypeStruct`. Besides a group's options it takes `axes`, or
            `batch_dims` and `row_dims`, which define the leaf's matrices.
        param_specs: The parameters' `PartitionSpec`s, as a tree or a prefix of one. `shard_map` needs them to treat
            its arrays as shards. Elsewhere they replace the parameters' own.
        shard_state: Whether `init` returns a `ShardedState`. By default it does if any parameter may be sharded.
        **options: Any other option of the library, such as `rule` or `rank`. They are static, except that
            `clip_norm` may be a scalar array or a schedule too.
    """
    # `inject_hyperparams` passes `**options` back as one keyword. It does not convert them, so they stay static.
    options = options.pop("options", {}) | options
    if unsupported := options.keys() & {"device", "state"}:
        raise ValueError(f"option {min(unsupported)} is not supported: JAX owns the state and chooses the device")
    if param_specs is not None:
        _check_param_specs(param_specs, shard_state)
        shard_state = True
    aliases = {"b1": b1, "beta1": beta1, "momentum": momentum}, {"b2": b2, "beta2": beta2}
    for names in aliases:
        supplied = [name for name, value in (names | {"betas": options.get("betas")}).items() if value is not None]
        if len(supplied) > 1:
            raise ValueError(f"{supplied[0]} and {supplied[1]} set the same hyperparameter; expected only one of them")
    numbers = {"eps": eps, "weight_decay": weight_decay, "grad_multiplier": grad_multiplier}
    options = _plan.canonicalize_options(options | aliases[0] | aliases[1] | numbers) | {"learning_rate": learning_rate}

    dynamic_values = {
        name: options.pop(name)
        for name in (*HYPERPARAMETERS, "clip_norm")
        if not isinstance(options.get(name, 0), Real)
    }
    rate = float(options.pop("learning_rate", 1))
    multiplier = float(options.pop("grad_multiplier", 1))
    if not (0 <= rate < math.inf and 0 < multiplier < math.inf):
        raise ValueError(
            f"learning_rate must be finite and at least 0, and grad_multiplier above 0, not {rate} and {multiplier}"
        )
    seed = zlib.crc32(_plan.format_static_options({"seed": options.get("seed", 0)}).encode())
    planner = Planner(_plan.format_static_options(options), mask, per_leaf, "clip_norm" in dynamic_values, param_specs)
    inner = _Optimizer(planner, rate, multiplier, seed, dynamic_values, shard_state)
    return Transformation(inner.init, inner.update)


def _check_param_specs(param_specs: Any, shard_state: bool | None) -> None:
    if shard_state is False:
        raise ValueError("param_specs needs a sharded state, but shard_state is False")
    for spec in jax.tree.leaves(param_specs):
        if not isinstance(spec, jax.sharding.PartitionSpec):
            raise TypeError(f"param_specs must hold PartitionSpecs, not {spec!r}")


_DECLARED_SIGNATURE = inspect.signature(optimizer)


class _Signature(inspect.Signature):
    """Lists the library's options, so that `static_args` may name them, but binds them to `**options`, so that
    it need not. `inject_hyperparams` is its caller."""

    def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        bound = _DECLARED_SIGNATURE.bind(*args, **kwargs)
        for name in bound.arguments.keys() - {"mask", "per_leaf", "param_specs", "options"}:
            bound.arguments[name] = _fix_precision(bound.arguments[name])
        return bound


def _fix_precision(hyperparameter: Any) -> Any:
    """Gives a float or a schedule's result a strong type.

    `inject_hyperparams` casts a weakly typed value to the parameters' dtype, and 0.999 is 1 in bf16.
    """
    if callable(hyperparameter) and not isinstance(hyperparameter, optax.schedules.StatefulSchedule):
        return lambda count: _convert_to_strong_float(hyperparameter(count))
    is_inexact = isinstance(hyperparameter, float) and hyperparameter != 0
    return (
        _convert_to_strong_float(hyperparameter)
        if is_inexact or isinstance(hyperparameter, jax.Array | np.ndarray)
        else hyperparameter
    )


def _convert_to_strong_float(value: Any) -> jax.Array:
    array = jnp.asarray(value)
    return array.astype(jnp.promote_types(array.dtype, np.float32))


def _create_signature(declared: Mapping[str, inspect.Parameter]) -> _Signature:
    *named, rest = declared.values()
    names = [name for name in ["threads", *Handle({}).get_options()] if name not in declared]
    options = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in names]
    return _Signature([*named, *options, rest], return_annotation=Transformation)


optimizer.__signature__ = _create_signature(_DECLARED_SIGNATURE.parameters)  # type: ignore[attr-defined]
