"""Conversion of the eigensolvers' arguments from PyTorch and JAX, and of their results back. Imports neither."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class CompressedRows:
    """The attributes of a SciPy CSR matrix that the eigensolvers read."""

    data: NDArray[Any]
    indices: NDArray[Any]
    indptr: NDArray[Any]
    shape: tuple[int, ...]
    format = "csr"
    ndim = 2


def _is_instance(value: Any, module_name: str, class_name: str) -> bool:
    """A module that has not been imported has no instances."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _is_torch_tensor(value: Any) -> bool:
    return _is_instance(value, "torch", "Tensor")


def _is_jax_sparse(value: Any) -> bool:
    return _is_instance(value, "jax.experimental.sparse", "JAXSparse")


def _is_jax_array(value: Any) -> bool:
    return _is_instance(value, "jax", "Array") or _is_jax_sparse(value)


def _compress_rows(rows: Any, columns: Any, values: Any, shape: tuple[int, ...]) -> CompressedRows:
    """Omits entries outside `shape`, with which JAX pads its sparse arrays."""
    (positions,) = np.nonzero((rows < shape[0]) & (columns < shape[1]))
    positions = positions[np.argsort(rows[positions], kind="stable")]
    offsets = np.searchsorted(rows[positions], np.arange(shape[0] + 1))
    return CompressedRows(values[positions], columns[positions], offsets, shape)


def convert_to_host(array: Any) -> Any:
    """A NumPy array or `CompressedRows` for a PyTorch or JAX array on any device. Other values are unchanged."""
    if _is_torch_tensor(array):
        torch = sys.modules["torch"]
        tensor = array.detach().cpu()
        if tensor.is_floating_point() and tensor.dtype != torch.float64:
            tensor = tensor.float()
        if tensor.layout == torch.strided:
            return tensor.numpy(force=True)
        if tensor.ndim != 2 or tensor.dense_dim():
            raise TypeError(
                f"a sparse tensor must have 2 sparse axes and no other, not the shape {tuple(tensor.shape)}"
            )
        entries = tensor.to_sparse_coo().coalesce()
        rows, columns = entries.indices().numpy()
        return _compress_rows(rows, columns, entries.values().numpy(), tuple(tensor.shape))
    if _is_jax_sparse(array):
        entries = array.to_bcoo() if hasattr(array, "to_bcoo") else array
        if getattr(entries, "n_sparse", None) != 2 or entries.ndim != 2:
            raise TypeError(f"a sparse JAX array must be a BCOO or BCSR with 2 sparse axes and no other, not {array}")
        rows, columns = np.asarray(entries.indices).T
        return _compress_rows(rows, columns, convert_to_host(entries.data), entries.shape)
    if _is_jax_array(array):
        host_array = np.asarray(array)
        # NumPy reports bfloat16 and the 8-bit floats as raw bytes.
        return host_array.astype(np.float32) if host_array.dtype.kind == "V" else host_array
    return array


def convert_like(array: NDArray[Any], example: Any) -> Any:
    """`array` in the framework of `example`. A tensor is on the device of `example`."""
    if _is_torch_tensor(example):
        return sys.modules["torch"].from_numpy(array).to(example.device)
    return sys.modules["jax"].device_put(array) if _is_jax_array(example) else array


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to the arrays in nested lists, tuples and mappings, or in any JAX pytree."""
    if (jax := sys.modules.get("jax")) and any(map(_is_jax_array, jax.tree.leaves(tree))):
        return jax.tree.map(function, tree)
    if isinstance(tree, Mapping):
        return {key: _map_leaves(function, tree[key]) for key in sorted(tree)}
    if isinstance(tree, list | tuple):
        children = [_map_leaves(function, child) for child in tree]
        return children if isinstance(tree, list) else tuple(children)
    return function(tree)


def _list_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    _map_leaves(leaves.append, tree)
    return leaves


def _get_epsilon(leaf: Any) -> float:
    if _is_torch_tensor(leaf):
        return float(sys.modules["torch"].finfo(leaf.dtype).eps)
    return float((sys.modules["jax"].numpy if _is_jax_array(leaf) else np).finfo(leaf.dtype).eps)


class FunctionOperator:
    """The operator of a linear function whose argument and result have the structure of `like`."""

    def __init__(self, function: Callable[[Any], Any], like: Any) -> None:
        self._function = function
        self._like = list(like) if isinstance(like, Iterator) else like
        leaves = _list_leaves(self._like)
        if not leaves or not all(hasattr(leaf, "dtype") for leaf in leaves):
            raise TypeError("like must be a floating-point array, or a list, tuple, dict or pytree of them")
        self._shapes = [tuple(leaf.shape) for leaf in leaves]
        self._offsets = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in self._shapes)])
        self.example = leaves[0]
        self.epsilon = max(map(_get_epsilon, leaves))
        self.dtype = np.dtype(np.float64 if self.epsilon < np.finfo(np.float32).eps else np.float32)
        self.shape = (int(self._offsets[-1]),) * 2

    def _unflatten(self, vector: NDArray[Any]) -> Any:
        parts = iter(np.split(vector, self._offsets[1:-1]))

        def convert_leaf(leaf: Any) -> Any:
            array = convert_like(next(parts).reshape(leaf.shape), leaf)
            return array.to(leaf.dtype) if _is_torch_tensor(leaf) else array.astype(leaf.dtype)

        return _map_leaves(convert_leaf, self._like)

    def _multiply_vector(self, vector: NDArray[Any]) -> NDArray[Any]:
        parts = [np.asarray(convert_to_host(leaf)) for leaf in _list_leaves(self._function(self._unflatten(vector)))]
        if (shapes := [part.shape for part in parts]) != self._shapes:
            raise ValueError(f"the function returned the shapes {shapes}, but like has the shapes {self._shapes}")
        return np.concatenate([part.ravel() for part in parts])

    def matmat(self, block: NDArray[Any]) -> NDArray[Any]:
        return np.stack([self._multiply_vector(vector) for vector in np.ascontiguousarray(block.T)], axis=1)
