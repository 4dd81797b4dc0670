"""One registered parameter, and the checks that its tensors still have the registered layout."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from nystep._handle import StateArray, get_dtype_code
from nystep._library import lib
from nystep.torch._arena import Arena
from nystep.torch._groups import SPARSE

State = dict[str, Any]
_get_address = Tensor.data_ptr
_ROLE_CODES = {"embedding": lib.NYS_ROLE_EMBEDDING, SPARSE: lib.NYS_ROLE_EMBEDDING, "head": lib.NYS_ROLE_HEAD}


class StaleLayoutError(Exception):
    """A parameter's dtype, layout or device is no longer the one that was registered."""


def get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_supported(tensor: Tensor, label: str) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else f"sparse ({tensor.layout})"
        raise TypeError(f"{label} is {kind}, which is not supported")
    get_dtype_code(get_dtype_name(tensor.dtype), label)


def compute_extent(tensor: Tensor) -> int:
    """Returns the number of elements that the address range of the non-empty `tensor` spans."""
    return 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % tensor.element_size() == 0


def check_memory(tensor: Tensor, label: str) -> None:
    """Offloading frees a tensor's memory and leaves its shape, and a wrapper subclass never has any."""
    required_bytes = (tensor.storage_offset() + compute_extent(tensor)) * tensor.element_size()
    if tensor.numel() and (not tensor.data_ptr() or tensor.untyped_storage().nbytes() < required_bytes):
        raise ValueError(f"{label} has no memory of its own")


def has_strides(tensor: Tensor, strides: Iterable[int]) -> bool:
    pairs = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return not tensor.numel() or all(length == 1 or actual == expected for length, actual, expected in pairs)


def reshape_array(array: StateArray, shape: tuple[int, ...]) -> StateArray:
    """`array` is row-major."""
    return replace(array, shape=shape, strides=torch.empty(shape, device="meta").stride())


class Slot:
    """A parameter that is not sharded."""

    def __init__(self, param: Tensor, name: str, group: int, batch_dims: int, row_dims: int) -> None:
        self.param = param
        self.name = name
        self.group = group
        self.label = f"parameter {name!r}"
        if getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False):
            raise ValueError(f"{self.label} was flattened by FullyShardedDataParallel: use fully_shard instead")
        check_supported(param, self.label)
        weights = self.get_local(param)
        if weights.device.type not in ("cpu", "cuda"):
            raise ValueError(f"{self.label} is on device {weights.device}; only cpu and cuda are supported")
        self.device, self.dtype, self.shape, self.strides = self._get_layout(weights)
        declared = getattr(param, "grad_dtype", None) or self.dtype
        self.grad_dtype = declared if param.grad is None else param.grad.dtype
        # Autograd gives a dense parameter's gradient the same strides, and any other a row-major one.
        dense = torch.empty_like(weights, device="meta").stride()
        self.grad_strides = dense if has_strides(weights, dense) else torch.empty(self.shape, device="meta").stride()
        # Use the unsharded shape, because an axis of length 1 in a shard may be longer in the parameter.
        matrix = param.shape[batch_dims:]
        first_long_axis = next((axis for axis, length in enumerate(matrix) if length != 1), 0)
        self.batch_dims = batch_dims
        self.row_dims = row_dims or first_long_axis + 1
        self._explicit_row_dims = row_dims
        self.id = self.first_array_index = 0
        self.rule = ""
        """The rule in force, once it is registered."""
        self.arrays: list[StateArray] = []
        self.layout_key: object = None
        """The result of `get_layout_key` at the last validation, if the tensors were usable in place."""

    def get_param_fields(self, kind: str) -> dict[str, Any]:
        """Returns the keywords of `Handle.add_param`, except for `name`. `kind` is from the group's `param_kinds`."""
        return {
            "shape": self.shape,
            "dtype": get_dtype_name(self.dtype),
            "strides": self.strides,
            "grad_strides": self.grad_strides,
            "grad_dtype": get_dtype_name(self.grad_dtype),
            "group": self.group,
            "batch_dims": self.batch_dims,
            # 0 lets the library infer a stack of matrices.
            "row_dims": self.row_dims if kind == "convolution" else self._explicit_row_dims,
            "role": _ROLE_CODES.get(kind, lib.NYS_ROLE_AUTO),
        }

    def assign_state(self, index: int, first_array_index: int, arrays: list[StateArray], arena: Arena) -> None:
        """Stores the id and the state arrays that the handle assigned to this parameter."""
        self.id = index
        self.first_array_index = first_array_index
        self.arrays = [self._adapt_array(array) for array in arrays]
        self.arena = arena
        self.get_state_tensors = itemgetter(*(array.name for array in arrays))

    def _keeps_row_axes(self) -> bool:
        """Whether unsharded state has the row axes of the parameter. `muon`'s saved state has one axis for them."""
        return self.rule != "muon"

    def _adapt_array(self, array: StateArray) -> StateArray:
        """Gives a row-indexed `array` the row axes of the parameter, so that both can be sharded identically."""
        axis = array.split_axis
        if axis is None or self.row_dims == 1 or len(array.shape) == len(self.shape) or not self._keeps_row_axes():
            return array
        return reshape_array(array, (*self.shape[: axis + self.row_dims], *array.shape[axis + 1 :]))

    @staticmethod
    def _get_layout(weights: Tensor) -> tuple[torch.device, torch.dtype, torch.Size, tuple[int, ...]]:
        return weights.device, weights.dtype, weights.shape, weights.stride()

    def get_local(self, tensor: Tensor) -> Tensor:
        """Returns this process's shard of `tensor`."""
        return tensor

    def list_versioned_tensors(self, state: State) -> tuple[Tensor, ...]:
        """The tensors whose version counters show a write to `state`."""
        tensors = self.get_state_tensors(state)
        return tuple(tensors) if len(self.arrays) > 1 else (tensors,)

    def get_layout_key(self, weights: Tensor, grad: Tensor, state: Iterable[Tensor]) -> object:
        """Returns the properties on which the last validation depends, without references to the tensors."""
        return (
            weights.data_ptr(),
            weights.shape,
            weights.stride(),
            weights.dtype,
            grad.shape,
            grad.stride(),
            grad.dtype,
            grad.device,
            *map(_get_address, state),
        )

    def validate_weights(self) -> Tensor:
        weights = self.get_local(self.param)
        if self._get_layout(weights) != (self.device, self.dtype, self.shape, self.strides):
            raise StaleLayoutError
        check_memory(weights, self.label)
        return weights

    def is_row_sparse(self, grad: Tensor) -> bool:
        """Whether `grad` is a list of complete rows, as the gradient of `nn.Embedding(sparse=True)` is."""
        return grad.is_sparse and grad.sparse_dim() == 1 and type(self) is Slot

    def validate_gradient(self, grad: Tensor) -> Tensor:
        """Returns `grad` itself if it is sparse or has the registered layout, and otherwise a copy with that layout."""
        label = f"the gradient of {self.label}"
        if not self.is_row_sparse(grad):
            check_supported(grad, label)
        if grad.device != self.device:
            raise ValueError(f"{label} is on device {grad.device}, not {self.device}")
        if grad.shape != self.shape:
            raise ValueError(f"{label} has shape {tuple(grad.shape)}, not {tuple(self.shape)}")
        if grad.dtype != self.grad_dtype:
            raise StaleLayoutError
        if grad.is_sparse:
            return grad
        check_memory(grad, label)
        if has_strides(grad, self.grad_strides) and is_aligned(grad) and not grad.is_neg():
            return grad
        return torch.empty_strided(self.shape, self.grad_strides, dtype=grad.dtype, device=self.device).copy_(grad)

    def validate_state(self, state: Mapping[str, Any], reusable: Mapping[str, Any]) -> State:
        """Returns the arrays of `state`, or zeros if it is empty, in the layout that the handle requires.

        An array that is also in `reusable`, and needs no conversion, is used in place. The others are copied.
        """
        if not state:
            return {array.name: self.wrap(array, self.arena.allocate_zeros(array)) for array in self.arrays}
        missing = [array.name for array in self.arrays if not isinstance(state.get(array.name), Tensor)]
        if missing:
            raise ValueError(
                f"the state of {self.label} lacks {', '.join(missing)}: it is another rule's or another optimizer's"
            )
        return {
            array.name: self._validate_array(array, state[array.name], state[array.name] is reusable.get(array.name))
            for array in self.arrays
        }

    def _validate_array(self, array: StateArray, tensor: Tensor, in_place: bool) -> Tensor:
        label = f"state array {array.name!r} of {self.label}"
        dtype = getattr(torch, array.dtype)
        if tensor.shape != self.get_global_shape(array):
            raise ValueError(f"{label} has shape {tuple(tensor.shape)}, not {self.get_global_shape(array)}")
        if tensor.dtype != dtype and not (tensor.is_floating_point() and dtype.is_floating_point):
            raise TypeError(f"{label} has dtype {get_dtype_name(tensor.dtype)}, not {array.dtype}")
        local, is_wrapped = self.unwrap(array, tensor, label)
        check_memory(local, label)
        if (
            in_place
            and is_wrapped
            # An inference tensor has no version counter, by which a write to it would be detected.
            and not tensor.is_inference()
            and (local.device, local.dtype) == (self.device, dtype)
            and has_strides(local, array.strides)
            and is_aligned(local)
        ):
            return tensor
        return self.wrap(array, self.arena.allocate_zeros(array).copy_(local))

    def get_global_shape(self, array: StateArray) -> tuple[int, ...]:
        return array.shape

    def wrap(self, array: StateArray, local: Tensor) -> Tensor:
        """Returns the entry of `Optimizer.state` for `local`, this process's shard of `array`."""
        return local

    def unwrap(self, array: StateArray, tensor: Tensor, label: str) -> tuple[Tensor, bool]:
        """Returns this process's shard of `tensor`, and whether `tensor` has the type that `wrap` returns."""
        if hasattr(tensor, "placements"):
            raise TypeError(f"{label} is a DTensor, but the parameter is not")
        return tensor, True
