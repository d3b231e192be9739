"""Rewrites `y[..., mask] /= envelope[mask]` as one Div.

Exporters emit a NonZero, gathers and a ScatterND for it, and TensorRT-RTX has no NonZero.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from onnx import TensorProto

from ...graph.index_map import SliceMap, get_index_map
from ...graph.ir import (
    Node,
    Value,
    get_dtype,
    get_known_shape,
    get_op_type,
    get_producer,
    get_shape,
)
from ...graph.labeled_value import SAMPLE, Label, LabeledValue
from ...graph.protos import get_display_name
from ..analysis import ModelAnalysis
from ..lowering.edits import Edit, make_replacement
from ..lowering.emitter import Emitter
from ..patterns.cursor import Cursor
from ..patterns.operands import label_operand
from ..patterns.registry import MatchRegistry
from ..patterns.scatters import decode_scatter
from ..patterns.strided_views import Progression, StridedView, get_gather_indices


class _MaskedUpdate(NamedTuple):
    """`data[mask] = op_type(data[mask], operand[mask])`, where `op_type` is Div or Mul."""

    op_type: str
    data: LabeledValue
    mask: LabeledValue
    operand: LabeledValue


def _skip_views(tensor: LabeledValue) -> LabeledValue:
    return Cursor(MatchRegistry(), tensor).extend_backward(over_scales=False).tensor


def _get_vector_mask(indices: StridedView) -> Value | None:
    """Return the vector `mask` if `indices` is all of NonZero(mask), in order."""
    if indices.base is None or indices.starts != (0, 0) or get_known_shape(indices.base)[0] != 1:
        return None
    is_complete = indices.levels == (Progression(get_known_shape(indices.base)[1], 1, 1),)
    return indices.base.inputs[0].inputs[0] if is_complete else None


def _get_index_labels(indices: StridedView) -> list[Label]:
    return [SAMPLE if levels else None for levels in indices.axes]


def _find_gather_source(tensor: LabeledValue | None, mask: Value) -> LabeledValue | None:
    """Return `source` if `tensor` is `source[mask]` along SAMPLE."""
    if tensor is None:
        return None
    tensor = _skip_views(tensor)
    node = get_producer(tensor.value)
    if not (node and tensor.has_value_shape and (gathered := get_gather_indices(node))):
        return None
    axis, indices = gathered
    stop = axis + len(indices.axes)
    labels = [tensor.labels[i] if tensor.shape[i] != 1 else None for i in range(axis, stop)]
    if _get_vector_mask(indices) is not mask or labels != _get_index_labels(indices):
        return None
    source_labels = *tensor.labels[:axis], SAMPLE, *tensor.labels[stop:]
    return _skip_views(LabeledValue.from_labels(node.inputs[0], source_labels))


def _get_non_unit_axes(tensor: LabeledValue) -> list[tuple[Label, object]]:
    return [axis for axis in zip(tensor.labels, tensor.shape, strict=True) if axis[1] != 1]


def _match_vector_mask(node: Node) -> _MaskedUpdate | None:
    """Match a ScatterND whose mask is a vector along one axis of the data."""
    scatter = decode_scatter(node)
    if scatter is None or (mask := _get_vector_mask(scatter.indices)) is None:
        return None
    index_labels = iter(_get_index_labels(scatter.indices))
    labels = [next(index_labels) if axis is None else axis for axis in scatter.update_axes]
    updates = _skip_views(LabeledValue.from_labels(node.inputs[2], labels))
    if (update := get_producer(updates.value, "Div", "Mul")) is None:
        return None
    left, right = (_find_gather_source(label_operand(v, updates), mask) for v in update.inputs)
    data = LabeledValue.from_axis_indices(node.inputs[0]).relabel_axes({scatter.axis: SAMPLE})
    source = _skip_views(data)
    if left is None or right is None or left.value is not source.value:
        return None
    if _get_non_unit_axes(left) != _get_non_unit_axes(source):
        return None
    return _MaskedUpdate(update.op, data, LabeledValue.from_labels(mask, [SAMPLE]), right)


def _get_tensor_mask(coordinates: Value) -> Value | None:
    """Return `mask` if `coordinates` is Transpose(NonZero(mask))."""
    transpose = get_producer(coordinates, "Transpose")
    if transpose is None or transpose.attrs.get("perm", [1, 0]) != [1, 0]:
        return None
    node = get_producer(transpose.inputs[0], "NonZero")
    return node.inputs[0] if node else None


def _preserves_updates(node: Node) -> bool:
    """Whether `node` leaves a vector unchanged, given that it cannot change its length."""
    if get_op_type(node) == "Slice" and isinstance(mapping := get_index_map(node), SliceMap):
        return all(r and (r.start, r.step) == (0, 1) for r in mapping.ranges.values())
    return get_op_type(node) in ("Reshape", "Expand", "Identity")


def _match_tensor_mask(node: Node) -> _MaskedUpdate | None:
    """Match a ScatterND whose mask has the shape of the data."""
    data, coordinates, updates = node.inputs
    while (update := get_producer(updates)) and _preserves_updates(update):
        updates = update.inputs[0]
    mask = _get_tensor_mask(coordinates)
    if update is None or get_op_type(update) not in ("Div", "Mul"):
        return None
    if mask is None or not get_shape(data) or get_shape(mask) != get_shape(data):
        return None
    sources = [
        gather.inputs[0]
        for gather in (get_producer(value, "GatherND") for value in update.inputs)
        if gather
        and not gather.attrs.get("batch_dims")
        and _get_tensor_mask(gather.inputs[1]) is mask
        and get_shape(gather.inputs[0]) == get_shape(data)
    ]
    if len(sources) < 2 or sources[0] is not data:
        return None
    return _MaskedUpdate(update.op, *map(LabeledValue.from_axis_indices, (data, mask, sources[1])))


def _emit_dense_update(update: _MaskedUpdate, emitter: Emitter) -> Value:
    """Replace the operand by 1 outside the mask, which leaves those elements bit-identical."""
    op_type, data, mask, operand = update

    def arrange_like_data(tensor: LabeledValue) -> Value:
        resized = emitter.resize_axis(tensor, SAMPLE, data.get_extent(SAMPLE))
        return emitter.arrange_value(resized, data.order)

    # The mask is resized as floats, because TensorRT cannot pad booleans.
    float_mask = emitter.cast_tensor(emitter.cast_tensor(mask, TensorProto.BOOL))
    condition = emitter.cast_value(arrange_like_data(float_mask), TensorProto.BOOL)
    choices = arrange_like_data(operand), emitter.emit_constant(1, get_dtype(data.value))
    return emitter.emit_op(op_type, data.value, emitter.emit_op("Where", condition, *choices))


def rewrite_masked_divisions(analysis: ModelAnalysis) -> Iterator[Edit]:
    if not any(analysis.iterate_nodes("NonZero")):
        return
    for node in analysis.iterate_nodes("ScatterND"):
        is_assignment = node.attrs.get("reduction", "none") == "none"
        if is_assignment and (update := _match_vector_mask(node) or _match_tensor_mask(node)):
            name = get_display_name(node.proto)
            repair = f"replaced the NonZero and scatter at '{name}' by one {update.op_type}"
            yield make_replacement(node, partial(_emit_dense_update, update), repair)
