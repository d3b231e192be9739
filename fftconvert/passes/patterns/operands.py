"""Recognizes broadcast, uniform and zero-padded operands, constant or computed from shapes."""

import numpy as np

from ...graph.dims import to_static_shape
from ...graph.index_map import GatherMap, PadMap, get_index_map, is_view
from ...graph.ir import (
    Array,
    Node,
    Value,
    get_constant,
    get_known_shape,
    get_op_type,
    get_producer,
    get_shape,
)
from ...graph.labeled_value import LabeledValue
from ...graph.node_parameters import get_fill_value
from ...graph.scale import get_scalar_constant

type VectorElement = tuple[Value, int]
"""A non-constant vector, and the index of one of its elements."""


def label_operand(value: Value, result: LabeledValue) -> LabeledValue | None:
    """Label the axes of `value` as it is broadcast to the element-wise `result`."""
    extents = get_shape(value)
    if extents is None or len(extents) > len(result.shape) or not result.has_value_shape:
        return None
    return LabeledValue.from_labels(value, result.labels[len(result.labels) - len(extents) :])


def get_broadcast_source(tensor: LabeledValue) -> LabeledValue:
    """Return the tensor from which `tensor` is computed by views and Expand nodes alone."""
    while (node := get_producer(tensor.value)) is not None and node.inputs:
        if get_op_type(node) == "Expand":
            source = label_operand(node.inputs[0], tensor)
        else:
            source = tensor.follow_view(node, forward=False)
        if source is None:
            break
        tensor = source
    return tensor


def get_axis_values(tensor: LabeledValue | None, label: int, extent: int) -> Array | None:
    """Return the `extent` values of a constant `tensor` that varies only along the axis `label`."""
    if tensor is None:
        return None
    tensor = get_broadcast_source(tensor)
    array = get_constant(tensor.value)
    if array is None or not array.size or (extents := to_static_shape(tensor.shape)) is None:
        return None
    # An appended axis of extent 1 substitutes for a missing label.
    axis = tensor.labels.index(label) if label in tensor.labels else -1
    rows = np.moveaxis(array.reshape(*extents, 1), axis, 0).reshape((*extents, 1)[axis], -1)
    if len(rows) not in (1, extent) or (rows != rows[:, :1]).any():
        return None
    return np.broadcast_to(rows[:, 0].astype(np.float64), extent)


def _get_gathered_element(gather: GatherMap) -> float | VectorElement | None:
    """Return the single element that `gather` reads from a vector, which may be broadcast."""
    index = get_scalar_constant(gather.indices)
    vector = get_broadcast_source(LabeledValue.from_axis_indices(gather.source))
    other_axes = set(range(len(get_known_shape(gather.source)))) - {gather.axis}
    if index is None or any(vector.get_extent(axis) != 1 for axis in other_axes):
        return None
    if (array := get_constant(vector.value)) is None:
        return vector.value, int(index)
    return float(array.flat[int(index) % array.size])


def get_uniform_value(value: Value) -> float | VectorElement | None:
    """Return the value of every element of `value`, or None if they may differ."""
    while (node := get_producer(value)) is not None and (
        is_view(node) or get_op_type(node) == "Expand"
    ):
        value = node.inputs[0]
    if node and get_op_type(node) == "ConstantOfShape":
        return float(get_fill_value(node)[1])
    gather = get_index_map(node)
    if isinstance(gather, GatherMap) and (element := _get_gathered_element(gather)) is not None:
        return element
    array = get_constant(value)
    if array is None or not array.size or (array != array.flat[0]).any():
        return None
    return float(array.flat[0])


def get_zero_padding(node: Node, result: LabeledValue) -> dict[int, tuple[int, int]] | None:
    """Return by label the zeros that `node` adds, if it is a Pad by static non-negative amounts."""
    pad = get_index_map(node)
    if not isinstance(pad, PadMap) or pad.mode != "constant" or not result.has_value_shape:
        return None
    if node.attrs.get("value") or (pad.fill is not None and get_scalar_constant(pad.fill) != 0):
        return None
    padding = {}
    for label, amounts in zip(result.labels, pad.amounts, strict=True):
        if amounts != (0, 0):
            if label is None or (sizes := to_static_shape(amounts)) is None or min(sizes) < 0:
                return None
            padding[label] = sizes[0], sizes[1]
    return padding
