"""Detects a wrapper that replaces a group's matrices by flat buffers, which a matrix rule would give to AdamW."""

from collections.abc import Container, Sequence

from torch import nn

from nystep.torch._groups import Group
from nystep.torch._state_names import ELEMENTWISE_RULES


def has_matrix(group: Group) -> bool:
    """A parameter that ZeRO-3 has already partitioned is empty, and keeps its shape in `ds_shape`."""
    initialized = (param for param in group["params"] if not nn.parameter.is_lazy(param))
    return any(len(getattr(param, "ds_shape", param.shape)) > 1 for param in initialized)


def check_not_flattened(groups: Sequence[Group], matrix_group_indices: Container[int]) -> None:
    for index, group in enumerate(groups):
        is_flat = [not isinstance(param, nn.Parameter) and param.dim() == 1 for param in group["params"]]
        if index in matrix_group_indices and group["rule"] not in ELEMENTWISE_RULES and is_flat and all(is_flat):
            raise ValueError(
                f"the matrices of group {index} were replaced by a flat buffer, as DeepSpeed's ZeRO and its 16-bit "
                f"modes do, so rule {group['rule']} cannot see them: shard with fully_shard or "
                'ZeroRedundancyOptimizer instead, or pass rule="adamw"'
            )
