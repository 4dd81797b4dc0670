"""nystep for JAX: an optax transformation whose step is a call to the library, made by XLA."""

from nystep.jax._custom_call import TARGET
from nystep.jax._report import ParamReport, Report
from nystep.jax._rounding import RoundingState, UnroundedUpdate, round_stochastically
from nystep.jax._state import ShardedState, State
from nystep.jax._transform import Transformation, optimizer

__all__ = [
    "TARGET",
    "ParamReport",
    "Report",
    "RoundingState",
    "ShardedState",
    "State",
    "Transformation",
    "UnroundedUpdate",
    "optimizer",
    "round_stochastically",
]
