"""Values that depend on the time index but not on the signal."""

import numpy as np
from onnx import TensorProto

from ...graph.ir import Array, Node, Value, get_constant, get_dtype, get_known_shape, get_rank
from ...graph.node_parameters import get_fill_value
from .builder import StepBuilder
from .layout import Layout, find_time_axes, replace_item
from .values import NotStreamableError, Positional, Rewritten

_MAX_TRANSIENT_STEPS = 8
"""Up to this many initial steps each select their own constant."""


def get_only_time_axis(node: Node, value: Value) -> int:
    axes = find_time_axes(get_known_shape(value))
    if not axes:
        raise NotStreamableError(node, "has a result whose shape cannot be inferred")
    if len(axes) > 1:
        raise NotStreamableError(node, "relates each frame to the whole clip")
    return axes[0]


def prepend_unit_axes(builder: StepBuilder, value: Value, axis_count: int) -> Value:
    missing = axis_count - get_rank(value)
    return builder.emit_op("Unsqueeze", value, list(range(missing))) if missing else value


def make_periodic(builder: StepBuilder, table: Value, axis: int, period: int) -> Positional:
    """Return `table` along `axis`, extended by repeating its last `period` elements."""
    size = get_known_shape(table)[axis]
    assert isinstance(size, int)
    transient = size - period

    def evaluate(indices: Value) -> Value:
        phase = builder.emit_op("Mod", builder.emit_op("Add", indices, -transient % period), period)
        wrapped = builder.emit_op("Min", indices, builder.emit_op("Add", phase, transient))
        return builder.emit_op("Gather", table, wrapped, axis=axis)

    return Positional(axis, evaluate, period, transient)


def rewrite_constant_of_shape(builder: StepBuilder, node: Node) -> list[Rewritten]:
    elem_type, fill = get_fill_value(node)
    value = builder.emit_constant(np.full((1,) * get_rank(node.outputs[0]), fill), elem_type)
    return [Positional(get_only_time_axis(node, node.outputs[0]), lambda indices: value)]


def rewrite_range(builder: StepBuilder, node: Node) -> list[Rewritten]:
    start, step = builder.get_parameters(node, node.inputs[::2])

    def evaluate(indices: Value) -> Value:
        offsets = builder.emit_op("Mul", builder.cast_value(indices, get_dtype(start)), step)
        return builder.emit_op("Add", offsets, start)

    return [Positional(0, evaluate, period=None)]


def _evaluate_at(builder: StepBuilder, positional: Positional, indices: Array) -> Value:
    value = positional.evaluate(builder.emit_constant(indices))
    array = get_constant(value)
    return value if array is None else builder.emit_constant(array, get_dtype(value))


def read_positional(
    builder: StepBuilder,
    node: Node,
    positional: Positional,
    layout: Layout,
    count: int,
    indices: Array,
) -> Value:
    """Emit the operand `positional` of a broadcasting `node`, whose result has `layout`.

    Step k reads the time indices `indices + k * count`.
    """
    if positional.is_constant:
        return _evaluate_at(builder, positional, np.zeros(1))
    if layout.is_time_merged:
        raise NotStreamableError(node, "uses the index of an axis that merges time with others")
    period = positional.period
    step_count = max(0, -((indices[0] - positional.transient) // count))
    if period and count % period == 0 and step_count <= _MAX_TRANSIENT_STEPS:
        steady = indices + step_count * count
        cases = {}
        for step in range(step_count):
            current = indices + step * count
            if ((current >= 0) & (current < positional.transient)).any():
                current = np.where(current < 0, steady, current)
                cases[step] = _evaluate_at(builder, positional, current)
        return builder.select_by_step(layout, cases, _evaluate_at(builder, positional, steady))
    if positional.combine:  # An operand may differ between rows, as in a mask by length.
        return positional.combine(
            lambda x: read_positional(builder, node, x, layout, count, indices)
        )
    return _read_at_positions(builder, node, positional, layout, count, indices)


def _read_at_positions(
    builder: StepBuilder,
    node: Node,
    positional: Positional,
    layout: Layout,
    count: int,
    indices: Array,
) -> Value:
    """Evaluate the time indices of all rows as one vector, and move the rows to their own axis."""
    offsets = builder.emit_op("Mul", builder.get_position(), count)
    grid = builder.emit_op("Max", builder.emit_op("Add", offsets, indices), 0)
    row_count, length = get_known_shape(grid)
    flat = builder.reshape_value(builder.cast_value(grid, TensorProto.INT64), (row_count * length,))
    value = prepend_unit_axes(builder, positional.evaluate(flat), len(layout.axes))
    if (row_axis := layout.row_axis) is None:
        return value
    extents = get_known_shape(value)
    axis = layout.time_axis
    if extents[row_axis] != 1:
        raise NotStreamableError(node, "combines the time index with a value for each batch row")
    value = builder.reshape_value(value, (*extents[:axis], row_count, length, *extents[axis + 1 :]))
    value = builder.move_axis(value, axis, row_axis)
    extents = replace_item(replace_item(extents, axis, length), row_axis, row_count)
    return builder.repeat_rows(builder.reshape_value(value, extents), layout)
