"""The statistics that each step records in the state."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from nystep.jax._plan import Plan
from nystep.jax._state import AnyState


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ParamReport:
    """One leaf: its effective rule and ranks, and its last applied update."""

    rule: str = field(metadata={"static": True})
    left_rank: int = field(metadata={"static": True})
    right_rank: int = field(metadata={"static": True})
    update_rms: jax.Array
    """Before the learning rate, and without the decay."""
    captured: jax.Array | None
    """The fraction of the gradient's squared norm that is in the bases. None unless it has a CLEAN rule."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Report:
    """The statistics of a state's last step. It is a pytree of scalars, so a jitted function may return it."""

    steps_applied: jax.Array
    steps_skipped: jax.Array
    grad_norm: jax.Array
    """After `grad_multiplier`, and before clipping."""
    skipped_index: jax.Array
    """The index in `names` of the first leaf whose gradient made the last step skip, or -1."""
    params: dict[str, ParamReport]
    names: tuple[str, ...] = field(metadata={"static": True})

    @property
    def skipped_leaf(self) -> str | None:
        """The name at `skipped_index`, or None. It needs a concrete value."""
        return self.names[int(self.skipped_index)] if self.skipped_index >= 0 else None


def create_report(plan: Plan, state: AnyState) -> Report:
    words = jnp.asarray(state.i64)

    def read_floats(offsets: object) -> jax.Array:
        return jax.lax.bitcast_convert_type(words[offsets], np.float32)

    offsets = plan.count_offsets + plan.layout["param_record_word"]
    root_sizes = np.array([math.sqrt(max(math.prod(entry["shape"]), 1)) for entry in plan.entries], np.float32)
    update_rms = list(read_floats(offsets) / root_sizes)
    captured = list(read_floats(offsets + 1))
    params = {}
    for index, (rule, ranks, has_captured) in enumerate(plan.layout["rules"]):
        leaf_captured = captured[index] if has_captured else None
        params[plan.names[index]] = ParamReport(rule, ranks[0], ranks[1], update_rms[index], leaf_captured)
    # Both sums are over one element, or over none if there is no leaf.
    step_offset = plan.count_offsets[:1] + plan.layout["step_record_word"]
    grad_norm = read_floats(step_offset).sum()
    skipped_index = words[step_offset + 1].sum().astype(np.int32) - 1
    skipped = jnp.asarray(state.skipped)
    return Report(state.count - skipped, skipped, grad_norm, skipped_index, params, tuple(plan.names))
