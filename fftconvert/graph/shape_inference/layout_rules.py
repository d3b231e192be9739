"""Shapes, and the elements of small integer tensors, through layout operators."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..dims import (
    Dim,
    Shape,
    broadcast_shapes,
    divide_dim_exactly,
    get_dim_lower_bound,
    is_data_dependent,
    multiply_dims,
    to_static_shape,
)
from ..index_map import (
    ConcatMap,
    GatherMap,
    PadMap,
    ReshapeMap,
    SliceMap,
    TransposeMap,
    get_index_map,
)
from ..ir import Node, ValueInfo, get_elements, get_static_argument, make_info


def _reshape_info(data: ValueInfo, shape: Shape) -> ValueInfo:
    if data.elements is None or (extents := to_static_shape(shape)) is None:
        return ValueInfo(data.dtype, shape)
    return ValueInfo(data.dtype, shape, data.elements.reshape(extents))


def get_reshape_target(node: Node) -> list[Dim] | None:
    """Return the target shape of a Reshape, with each 0 resolved and any -1 kept."""
    target = get_elements(node.inputs[1])
    # An element of a tensor may turn out to be the 0 or -1 that Reshape treats specially.
    if target is None or any(map(is_data_dependent, target)):
        return None
    if node.attrs.get("allowzero") or 0 not in target:
        return target
    if (shape := node.inputs[0].info.shape) is None:
        return None
    return [shape[axis] if dim == 0 else dim for axis, dim in enumerate(target)]


def _infer_reshape(node: Node, data: ValueInfo, _: ValueInfo) -> ValueInfo | None:
    if (target := get_reshape_target(node)) is None:
        return None
    if -1 in target:
        if data.shape is None:
            return None
        element_count = multiply_dims(data.shape)
        divisor = multiply_dims(dim for dim in target if dim != -1)
        quotient = divide_dim_exactly(element_count, divisor)
        target[target.index(-1)] = element_count // divisor if quotient is None else quotient
    return _reshape_info(data, tuple(target))


def _infer_unit_axes(node: Node, data: ValueInfo, *_: ValueInfo) -> ValueInfo | None:
    """Infer a Squeeze or an Unsqueeze."""
    index_map = get_index_map(node)
    assert isinstance(index_map, ReshapeMap)
    if data.shape is None or get_static_argument(node, 1, "axes") is None:
        return None
    shape = list(data.shape)
    if node.op == "Unsqueeze":
        for axis in index_map.unit_axes:
            shape.insert(axis, 1)
    elif index_map.unit_axes:
        shape = [dim for axis, dim in enumerate(shape) if axis not in index_map.unit_axes]
    elif all(isinstance(dim, int) or get_dim_lower_bound(dim) > 1 for dim in shape):
        shape = [dim for dim in shape if dim != 1]
    else:
        return None  # A dynamic extent may be 1 in one run and not in the next.
    return _reshape_info(data, tuple(shape))


def _infer_flatten(node: Node, data: ValueInfo) -> ValueInfo | None:
    if data.shape is None:
        return None
    axis = node.attrs.get("axis", 1)
    return _reshape_info(data, (multiply_dims(data.shape[:axis]), multiply_dims(data.shape[axis:])))


def _infer_transpose(node: Node, data: ValueInfo) -> ValueInfo | None:
    if data.shape is None or not isinstance(index_map := get_index_map(node), TransposeMap):
        return None
    content = None if data.elements is None else data.elements.transpose(index_map.permutation)
    return ValueInfo(data.dtype, index_map.permute(data.shape), content)


def _infer_concat(node: Node, *inputs: ValueInfo) -> ValueInfo | None:
    if not isinstance(index_map := get_index_map(node), ConcatMap):
        return None
    # The other extents are equal in any valid run, so a static one is preferred to a symbol.
    shape = [
        next((dim for dim in column if isinstance(dim, int)), column[0])
        for column in zip(*(info.shape or () for info in inputs), strict=True)
    ]
    shape[index_map.axis] = index_map.offsets[-1]
    arrays = [info.elements for info in inputs if info.elements is not None]
    content = np.concatenate(arrays, index_map.axis) if len(arrays) == len(inputs) else None
    return ValueInfo(inputs[0].dtype, tuple(shape), content)


def _infer_slice(node: Node, data: ValueInfo, *_: ValueInfo) -> ValueInfo | None:
    if data.shape is None or not isinstance(index_map := get_index_map(node), SliceMap):
        return None
    shape: list[Dim | None] = list(data.shape)
    content = data.elements
    for axis, axis_range in index_map.ranges.items():
        shape[axis] = axis_range.length if axis_range else None
        bounds = axis_range and to_static_shape(
            (axis_range.start, axis_range.stop, axis_range.step)
        )
        if content is not None:
            content = content.take(np.array(range(*bounds), int), axis) if bounds else None
    return replace(make_info(data.dtype, shape), elements=content)


def _infer_gather(node: Node, data: ValueInfo, indices: ValueInfo) -> ValueInfo | None:
    index_map = get_index_map(node)
    if data.shape is None or indices.shape is None or not isinstance(index_map, GatherMap):
        return None
    axis = index_map.axis
    result = ValueInfo(data.dtype, (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))
    if data.elements is not None and indices.elements is not None and indices.is_constant:
        result.elements = np.asarray(data.elements.take(indices.elements.astype(int), axis), object)
    return result


def _infer_pad(node: Node, data: ValueInfo, *_: ValueInfo) -> ValueInfo | None:
    if data.shape is None or not isinstance(index_map := get_index_map(node), PadMap):
        return None
    axes = zip(data.shape, index_map.amounts, strict=True)
    return ValueInfo(data.dtype, tuple(dim + (before + after) for dim, (before, after) in axes))


def _infer_expand(node: Node, data: ValueInfo, _: ValueInfo) -> ValueInfo | None:
    if data.shape is None or (target := get_elements(node.inputs[1])) is None:
        return None
    return ValueInfo(data.dtype, broadcast_shapes(data.shape, tuple(target)))


def _infer_tile(node: Node, data: ValueInfo, _: ValueInfo) -> ValueInfo | None:
    if data.shape is None or (repeats := get_elements(node.inputs[1])) is None:
        return None
    return ValueInfo(data.dtype, tuple(a * b for a, b in zip(data.shape, repeats, strict=True)))


def _infer_split(node: Node, data: ValueInfo, *_: ValueInfo) -> list[ValueInfo] | None:
    """This rule exists to track the elements. ONNX's inference computes the shapes."""
    sizes = get_static_argument(node, 1, "split")
    if data.elements is None or not sizes:
        return None
    parts = np.split(data.elements, np.cumsum(sizes[:-1], dtype=int), node.attrs.get("axis", 0))
    return [ValueInfo(data.dtype, part.shape, part) for part in parts]


RULES: dict[str, Callable[..., ValueInfo | list[ValueInfo] | None]] = {
    "Concat": _infer_concat,
    "Expand": _infer_expand,
    "Flatten": _infer_flatten,
    "Gather": _infer_gather,
    "Identity": lambda node, data: ValueInfo(data.dtype, data.shape, data.elements),
    "Pad": _infer_pad,
    "Reshape": _infer_reshape,
    "ScatterND": lambda node, data, *_: ValueInfo(data.dtype, data.shape),
    "Slice": _infer_slice,
    "Split": _infer_split,
    "Squeeze": _infer_unit_axes,
    "Tile": _infer_tile,
    "Transpose": _infer_transpose,
    "Unsqueeze": _infer_unit_axes,
}
