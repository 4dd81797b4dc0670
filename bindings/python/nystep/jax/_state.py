"""The JAX states, and their conversion to and from each parameter's named arrays."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from nystep.jax._plan import ArrayLayout, Plan


class State(NamedTuple):
    """The optimizer state. The arrays of all parameters are packed by dtype; `Transformation.unpack` names them."""

    count: jax.Array  # type: ignore[assignment]
    """The number of steps, including skipped ones. Schedules are evaluated at it."""
    skipped: jax.Array
    """The number of steps that were skipped because a gradient was not finite."""
    streak: jax.Array
    """The number of consecutive skipped steps."""
    fingerprint: jax.Array
    """A hash of the names, shapes and rules that determine the layout of the arrays."""
    f32: jax.Array
    f64: jax.Array
    """Stored as pairs of uint32, like `i64`, so that nothing depends on `jax_enable_x64`."""
    i64: jax.Array
    """Each parameter's counts. Their padding holds the report, and which of the last 200 steps were skipped."""


class ShardedState(NamedTuple):
    """The state of sharded parameters. Its first seven fields are those of `State`, and are replicated.

    Its structure and shapes do not depend on the mesh.
    """

    count: jax.Array  # type: ignore[assignment]
    skipped: jax.Array
    streak: jax.Array
    fingerprint: jax.Array
    f32: jax.Array
    f64: jax.Array
    i64: jax.Array
    arrays: dict[str, dict[str, jax.Array]]
    """By the names of the leaf and the array, those that can be sharded. 64-bit ones have a last axis of two uint32."""


AnyState = State | ShardedState

jax.export.register_namedtuple_serialization(State, serialized_name="nystep.jax.State")
jax.export.register_namedtuple_serialization(ShardedState, serialized_name="nystep.jax.ShardedState")

_Found = TypeVar("_Found")
_STORAGE_DTYPES = np.float32, np.uint32, np.uint32
_LOGICAL_DTYPES = np.float32, np.float64, np.int64


def list_separate_arrays(plan: Plan) -> list[tuple[int, str, tuple[int, ...], Any]]:
    """The leaf index, name, shape and dtype of each array of `ShardedState.arrays`, in the order of the call."""
    if not plan.has_sharded_state:
        return []
    separate = []
    for index, arrays in enumerate(plan.arrays):
        for array in arrays:
            if array.offset is None:
                # An elementwise rule stores its arrays in the order of the weights.
                shape = plan.shapes[index] if plan.layout["sides"][index]["is_elementwise"] else tuple(array.shape)
                separate.append((index, array.name, shape + (2,) * (array.buffer > 0), _STORAGE_DTYPES[array.buffer]))
    return separate


def list_buffers(plan: Plan, state: Any) -> list[Any]:
    """The three packed buffers, and then the separate arrays."""
    separate = (state.arrays[plan.names[index]][name] for index, name, _, _ in list_separate_arrays(plan))
    return [state.f32, state.f64, state.i64, *separate]


def assemble_state(plan: Plan, counters: Sequence[Any], buffers: Sequence[Any]) -> AnyState:
    """`counters` are the first four fields, and `buffers` are ordered as by `list_buffers`."""
    packed = State(*counters, *buffers[:3])
    if not plan.has_sharded_state:
        return packed
    arrays: dict[str, dict[str, Any]] = {}
    for (index, name, _, _), array in zip(list_separate_arrays(plan), buffers[3:], strict=True):
        arrays.setdefault(plan.names[index], {})[name] = array
    return ShardedState(*packed, arrays)


def count_skipped_steps(plan: Plan, i64: Any) -> jax.Array:
    """Each parameter counts its calls, and then its applied steps."""
    return jnp.max(i64[plan.count_offsets] - i64[plan.count_offsets + 2], initial=0).astype(np.int32)


def create_initial_state(plan: Plan) -> State:
    # The counters are separate arrays, because one array cannot be donated twice.
    count, skipped, streak = (jnp.zeros((), np.int32) for _ in range(3))
    buffers = map(jnp.zeros, plan.layout["words"], _STORAGE_DTYPES)
    return State(count, skipped, streak, jnp.asarray(np.uint32(plan.layout["fingerprint"])), *buffers)


def find_mismatch(plan: Plan, state: AnyState, expected_shapes: Sequence[tuple[int, ...]] | None = None) -> str | None:
    """Describes the first array of `state` whose shape or dtype `plan` does not specify. It reads none of them.

    `expected_shapes` replace those of the separate arrays.
    """
    expected: dict[str, tuple[Any, Any]] = {
        name: ((word_count,), dtype)
        for name, word_count, dtype in zip(State._fields[-3:], plan.layout["words"], _STORAGE_DTYPES, strict=True)
    }
    actual = {name: getattr(state, name) for name in expected}
    if isinstance(state, ShardedState):
        for position, (index, name, shape, dtype) in enumerate(list_separate_arrays(plan)):
            expected[f"{name} of {plan.names[index]!r}"] = (
                expected_shapes[position] if expected_shapes else shape,
                dtype,
            )
        actual |= {f"{name} of {leaf!r}": array for leaf in state.arrays for name, array in state.arrays[leaf].items()}
    for name, (shape, dtype) in expected.items():
        array = actual.pop(name, None)
        if array is None:
            return f"it has no {name}"
        if (array.shape, array.dtype) != (shape, dtype):
            return f"its {name} is {array.dtype}{list(array.shape)}, not {np.dtype(dtype)}{list(shape)}"
    return f"it has an extra {min(actual)}" if actual else None


def create_mismatch_error(mismatch: str | None) -> ValueError:
    return ValueError(f"the state was made for other parameters, or under another rule or rank: {mismatch}")


def find_state(tree: Any, state_type: type[_Found], *other_types: type) -> _Found:
    """Returns the only node of `state_type` in `tree`, which may be the state of optax's wrappers."""
    types = state_type, *other_types
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, types))
    found: list[_Found] = [node for node in nodes if isinstance(node, types)]  # type: ignore[misc]
    if len(found) != 1:
        raise ValueError(f"the state holds {len(found)} nodes of type {state_type.__name__}; expected 1")
    return found[0]


def _get_shapes(arrays: Mapping[str, ArrayLike]) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(array) for name, array in arrays.items()}


def has_array_shapes(plan: Plan, arrays: Mapping[str, Mapping[str, ArrayLike]]) -> bool:
    """Whether each parameter in `arrays` has the names and shapes that `plan` specifies."""
    return all(
        {array.name: tuple(array.shape) for array in layouts} == _get_shapes(arrays[name])
        for name, layouts in zip(plan.names, plan.arrays, strict=True)
        if name in arrays
    )


def _iterate_views(plan: Plan, buffers: list[NDArray[Any]]) -> Iterator[tuple[str, dict[str, NDArray[Any]]]]:
    separate = iter(buffers[3:])

    def create_view(array: ArrayLayout) -> NDArray[Any]:
        dtype = np.dtype(_LOGICAL_DTYPES[array.buffer])
        buffer = next(separate) if array.offset is None else buffers[array.buffer]
        return np.ndarray(array.shape, dtype, buffer, array.offset or 0, [n * dtype.itemsize for n in array.strides])

    for name, arrays in zip(plan.names, plan.arrays, strict=True):
        yield name, {array.name: create_view(array) for array in arrays}


def unpack(plan: Plan, state: AnyState) -> dict[str, dict[str, NDArray[Any]]]:
    if int(state.fingerprint) != plan.layout["fingerprint"]:
        raise create_mismatch_error(f"its fingerprint is {int(state.fingerprint)}, not {plan.layout['fingerprint']}")
    return dict(_iterate_views(plan, [np.array(buffer, order="C") for buffer in list_buffers(plan, state)]))


def pack(plan: Plan, arrays: Mapping[str, Mapping[str, ArrayLike]]) -> AnyState:
    """Returns a state whose buffers are on the host."""
    if unknown := arrays.keys() - set(plan.names):
        raise ValueError(f"there is state for {min(unknown)!r}, but no such parameter")
    buffers: list[NDArray[Any]] = list(map(np.zeros, plan.layout["words"], _STORAGE_DTYPES))
    buffers += [np.zeros(shape, dtype) for _, _, shape, dtype in list_separate_arrays(plan)]
    for name, views in _iterate_views(plan, buffers):
        if name in arrays:
            expected = _get_shapes(views)
            actual = _get_shapes(arrays[name])
            if expected != actual:
                raise ValueError(f"the state of parameter {name!r} must have the shapes {expected}, not {actual}")
            for key, view in views.items():
                # A value that overflows the array's dtype is reported below.
                with np.errstate(over="ignore", invalid="ignore"):
                    view[...] = arrays[name][key]
                if not np.isfinite(view if view.dtype.kind == "f" else np.asarray(arrays[name][key])).all():
                    raise ValueError(
                        f"state array {key!r} of parameter {name!r} is not finite: it holds a NaN or an infinity"
                    )
    count = np.int32(buffers[2][plan.count_offsets].max(initial=0))
    skip_count = count_skipped_steps(plan, buffers[2])
    return assemble_state(plan, [count, skip_count, np.int32(0), np.uint32(plan.layout["fingerprint"])], buffers)
