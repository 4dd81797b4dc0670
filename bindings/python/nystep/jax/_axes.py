"""Names for the leaves of a tree, and the matrices that each leaf represents under Flax's and Equinox's conventions."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

Path = tuple[str, ...]
Shape = tuple[int, ...]

AXIS_OPTIONS = ("axes", "batch_dims", "row_dims")

_VECTOR_NAMES = {"bias", "scale", "offset", "gamma", "beta"}
_BIAS_NAMES = {"kernel": "bias", "w": "b"}
_HEAD_INPUT_LAYERS = {"query", "key", "value", "q", "k", "v", "q_proj", "k_proj", "v_proj", "wq", "wk", "wv"}
_HEAD_OUTPUT_LAYERS = {"out", "o", "o_proj", "out_proj", "wo"}


def get_path(keys: Sequence[Any]) -> Path:
    """Flax's boxes add a `value` to the path, which unboxing removes, so it is omitted."""
    if len(keys) > 1 and keys[-1] == jax.tree_util.GetAttrKey("value"):
        keys = keys[:-1]
    if all(isinstance(key, jax.tree_util.SequenceKey) for key in keys) and len(keys) < 2:
        # This is the C API's name for an unnamed parameter.
        return (f"param{keys[0].idx if keys else 0}",)
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


@dataclass(frozen=True)
class Leaf:
    path: Path
    shape: Shape
    is_vector: bool
    """Whether it scales or shifts features, which may have any number of axes."""
    bias: Shape | None
    is_head_projection: bool = False
    """Whether it is an attention layer's kernel with an axis of heads, although its layer's name does not say so."""
    is_unstacked: bool = False
    """Whether its first axis is known to be its input features."""
    spatial_axis_count: int = 0
    """If it is a convolution kernel of shape (out, in, ...), the number of axes after those two."""

    @property
    def name(self) -> str:
        return "/".join(self.path)

    @property
    def layer(self) -> str:
        """The name of the layer whose kernel this leaf is, or an empty string."""
        if len(self.path) > 1 and self.path[-1] in _BIAS_NAMES:
            return self.path[-2].lower()
        return self.path[-1].lower() if self.is_head_projection else ""

    @property
    def is_convolution(self) -> bool:
        return "conv" in (self.layer or self.path[-1].lower())

    @property
    def max_stacked_axes(self) -> int:
        """The maximum number of leading axes that could index layers."""
        ndim = len(self.shape)
        if self.is_unstacked:
            return 0
        if self.spatial_axis_count:
            return ndim - 2 - self.spatial_axis_count
        may_be_vector = self.is_vector or (ndim == 2 and self.path[-1] not in (*_BIAS_NAMES, "embedding"))
        return ndim - (1 if may_be_vector else 3 if self.is_convolution else 2)

    @property
    def suggests_stack(self) -> bool:
        """An unstacked convolution also shares leading axes with adjacent ones, so it does not indicate a stack."""
        return self.is_vector or self.layer in _HEAD_INPUT_LAYERS or (len(self.shape) == 3 and not self.is_convolution)


def create_leaves(paths: Sequence[Path], shapes: Sequence[Shape]) -> list[Leaf]:
    shapes_by_path = dict(zip(paths, shapes, strict=True))

    def create_leaf(path: Path, shape: Shape) -> Leaf:
        *module, name = path
        # A `b` is a bias only if a sibling `w` has the same output size.
        is_bias = name == "b" and shapes_by_path.get((*module, "w"), ())[-1:] == shape[-1:]
        bias = shapes_by_path.get((*module, _BIAS_NAMES[name])) if name in _BIAS_NAMES else None
        return Leaf(path, shape, is_bias or name in _VECTOR_NAMES, bias)

    return [create_leaf(path, shape) for path, shape in zip(paths, shapes, strict=True)]


def refine_leaves(leaves: Sequence[Leaf]) -> list[Leaf]:
    """Returns `leaves` with the layouts that Flax's layer names do not identify."""
    shapes_by_module: dict[Path, dict[str, Shape]] = defaultdict(dict)
    for leaf in leaves:
        shapes_by_module[leaf.path[:-1]][leaf.path[-1].lower()] = leaf.shape

    def refine_leaf(leaf: Leaf) -> Leaf:
        siblings = shapes_by_module[leaf.path[:-1]]
        if leaf.path[-1] == "weight":
            return replace(leaf, spatial_axis_count=_count_spatial_axes(leaf, siblings.get("bias")))
        leaf = replace(leaf, is_head_projection=_is_head_projection(leaf, siblings))
        may_have_heads = leaf.layer in _HEAD_INPUT_LAYERS or leaf.layer.startswith("densegeneral")
        is_unstacked = may_have_heads and len(leaf.shape) == 3 and leaf.shape[0] >= math.prod(leaf.shape[1:])
        return replace(leaf, is_unstacked=is_unstacked and leaf.bias is None)

    return [refine_leaf(leaf) if len(leaf.shape) > 2 else leaf for leaf in leaves]


def _is_head_projection(leaf: Leaf, siblings: Mapping[str, Shape]) -> bool:
    """Whether `leaf` is a `wq` of shape (..., in, heads, size), or its `wo` of shape (..., heads, size, in)."""
    # A stack of matrices has fewer layers than features.
    input_shapes = {
        name: shape
        for name in _HEAD_INPUT_LAYERS & siblings.keys()
        if len(shape := siblings[name]) > 2 and shape[-3] > max(shape[-2:])
    }
    name = leaf.path[-1].lower()
    if name in _HEAD_OUTPUT_LAYERS:
        return any(leaf.shape == (*shape[:-3], *shape[-2:], shape[-3]) for shape in input_shapes.values())
    return name in input_shapes


def _count_spatial_axes(leaf: Leaf, bias: Shape | None) -> int:
    """Equinox's convolutions have a `weight` of shape (out, in, h, w) and a `bias` of (out, 1, 1). Otherwise 0."""
    shape = leaf.shape
    has_convolution_name = any("conv" in name.lower() for name in leaf.path[-3:])
    if bias is None:
        has_square_window = len(shape) == 4 and shape[2] == shape[3] < shape[1]
        is_convolution = (has_convolution_name or has_square_window) and len(shape) <= 4 and shape[0] > shape[-1]
        return len(shape) - 2 if is_convolution else 0
    for count in range(1, len(shape) - 1):
        # A stack of linear layers with one output has the shapes (layers, 1, in) and (layers, 1).
        is_ambiguous = count == 1 and shape[-2] == 1 and not has_convolution_name
        if bias == (*shape[: -1 - count], *(1,) * count) and not is_ambiguous:
            return count
    return 0


def count_stacked_axes(leaves: Sequence[Leaf]) -> list[int]:
    """Returns each leaf's number of leading axes from `scan` or `vmap`, which all leaves of its module share."""
    modules = defaultdict(list)
    for leaf in leaves:
        for depth in range(len(leaf.path)):
            modules[leaf.path[:depth]].append(leaf)

    def count_shared_axes(module_leaves: list[Leaf]) -> int:
        if len(module_leaves) < 2 or not any(leaf.suggests_stack for leaf in module_leaves):
            return 0
        counts = range(min(leaf.max_stacked_axes for leaf in module_leaves), 0, -1)
        return next((count for count in counts if len({leaf.shape[:count] for leaf in module_leaves}) == 1), 0)

    shared = {module: count_shared_axes(module_leaves) for module, module_leaves in modules.items()}
    return [max(shared[leaf.path[:depth]] for depth in range(len(leaf.path))) for leaf in leaves]


def _count_row_axes(leaf: Leaf, stacked_axis_count: int) -> int | None:
    """A kernel's inputs come first and are its rows. Returns None if three axes may be a stack of matrices."""
    axes = leaf.shape[stacked_axis_count:]
    if leaf.is_vector:
        return len(axes)
    if len(axes) <= 2 or leaf.is_unstacked or leaf.spatial_axis_count:
        return 0
    outputs = leaf.bias[stacked_axis_count:] if leaf.bias else ()
    if 0 < len(outputs) < len(axes) and axes[-len(outputs) :] == outputs:
        return len(axes) - len(outputs)
    if len(axes) > 3 or leaf.is_convolution or leaf.layer in _HEAD_OUTPUT_LAYERS:
        return len(axes) - 1
    return 0 if leaf.layer in _HEAD_INPUT_LAYERS else None


def permute_shape(shape: Shape, order: Sequence[int]) -> dict[str, list[int]]:
    """The `nys_param` fields of a row-major array whose axes are listed in `order`."""
    return {"shape": [shape[axis] for axis in order], "strides": [math.prod(shape[axis + 1 :]) for axis in order]}


def get_matrix_fields(
    leaf: Leaf, stacked_axis_count: int, axis_options: Mapping[str, Any]
) -> tuple[dict[str, Any], list[int]]:
    """Returns the `nys_param` fields that define the matrices of `leaf`, given the user's `AXIS_OPTIONS`, and the order
    in which they list its axes."""
    ndim = len(leaf.shape)
    order = list(range(ndim))
    if "axes" in axis_options:
        axes = axis_options["axes"]
        if len(axis_options) > 1 or not isinstance(axes, str) or len(axes) != ndim or set(axes) - set("brc"):
            raise ValueError(
                f"parameter {leaf.name!r} has shape {leaf.shape}, so axes must be {ndim} of the letters b (batch), "
                f"r (row) and c (column), without batch_dims or row_dims, not {dict(axis_options)}"
            )
        order.sort(key=lambda axis: "brc".index(axes[axis]))
        # Without rows there is no matrix, but a row_dims of 0 would mean the default.
        batch_dims = axes.count("b") if "r" in axes else ndim
        row_dims = axes.count("r")
    elif axis_options:
        if not all(isinstance(count, int) and count >= 0 for count in axis_options.values()):
            raise ValueError(f"parameter {leaf.name!r} has {dict(axis_options)}; expected non-negative integers")
        batch_dims = axis_options.get("batch_dims", 0)
        rows = axis_options.get("row_dims", _count_row_axes(leaf, batch_dims))
        row_dims = 2 if rows is None else rows
    else:
        rows = _count_row_axes(leaf, stacked_axis_count)
        batch_dims = stacked_axis_count + (rows is None)
        row_dims = rows or 0
    return {**permute_shape(leaf.shape, order), "batch_dims": batch_dims, "row_dims": row_dims}, order
