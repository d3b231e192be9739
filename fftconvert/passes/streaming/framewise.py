"""Operators that treat each time index independently. Their inputs are aligned to one delay."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import cast

import numpy as np

from ...graph.dims import Dim, Shape, get_dim_symbols, to_static_shape
from ...graph.ir import Node, Value, get_known_shape, get_op_type, get_rank
from .axis_maps import BROADCASTING_OP_TYPES, has_axis_map, map_axis
from .builder import StepBuilder
from .layout import ROWS, STEPS, Layout, find_time_axes, replace_item
from .positional import get_only_time_axis, prepend_unit_axes, read_positional
from .values import NotStreamableError, Positional, Rewritten, Static, Stream

type EmitNode = Callable[[list[Value], list[Shape | None]], list[Value]]
"""Emits an operator on its inputs. It is given the shapes of the outputs."""

STATIC_LENGTH_HINT = "export the model with a dynamic time axis"
_BATCH_HINT = "fix the batch size with --shapes, so that the whole batch is one stream"


def place_factors(node: Node, value: Value, factors: dict[int, tuple[Dim, ...]]) -> Layout:
    """Return the layout of the output `value`, given the `factors` of its dynamic axes."""
    extents = get_known_shape(value)
    if find_time_axes(extents) != [axis for axis in factors if STEPS in factors[axis]]:
        if any(get_dim_symbols(dim) - {ROWS, STEPS} for dim in extents):
            raise NotStreamableError(node, "has a result whose shape cannot be inferred")
        if not find_time_axes(extents):
            reason = "has an operand whose length along time is fixed"
            raise NotStreamableError(node, reason, STATIC_LENGTH_HINT)
        raise NotStreamableError(node, "relates each frame to the whole clip")
    if to_static_shape(dim for axis, dim in enumerate(extents) if axis not in factors) is None:
        raise NotStreamableError(node, "has a dynamic axis other than time and batch", _BATCH_HINT)
    axes = Layout.from_shape(extents).axes
    layout = Layout(tuple(factors.get(axis, axes[axis]) for axis in range(len(axes))))
    axis = layout.row_axis
    if axis not in (None, layout.time_axis) and layout.get_shape(1)[axis] != extents[axis]:
        raise NotStreamableError(node, "has an operand with a fixed batch size", _BATCH_HINT)
    return layout


def map_row_factors(
    node: Node, index: int, layout: Layout, output_index: int = 0
) -> dict[int, tuple[Dim, ...]]:
    """Return the factors of the batch axis of the input `index`, by their axis in an output."""
    if (axis := layout.row_axis) is None:
        return {}
    if (mapped := map_axis(node, index, axis, output_index)) is None:
        raise NotStreamableError(node, "combines or selects rows of the batch", _BATCH_HINT)
    return {mapped: layout.axes[axis]}


def _map_time_axis(node: Node, index: int, axis: int, output_index: int) -> int:
    if (mapped := map_axis(node, index, axis, output_index)) is None:
        raise NotStreamableError(
            node, "operates along the whole time axis, so it needs the whole clip"
        )
    return mapped


def _map_layout(node: Node, streams: dict[int, Stream], output_index: int) -> Layout:
    layouts = set()
    for index, stream in streams.items():
        axis = stream.layout.time_axis
        factors = {_map_time_axis(node, index, axis, output_index): stream.layout.axes[axis]}
        factors |= map_row_factors(node, index, stream.layout, output_index)
        layouts.add(place_factors(node, node.outputs[output_index], factors))
    if len(layouts) > 1 or len({stream.count for stream in streams.values()}) > 1:
        raise NotStreamableError(node, "combines signals whose time axes or rates differ")
    return layouts.pop()


def _get_operand_shape(value: Value, axis: int, extent: Dim) -> Shape:
    return replace_item(get_known_shape(value), axis, extent)


def _rewrite_positional(
    builder: StepBuilder, node: Node, operands: Sequence[Rewritten], emit_node: EmitNode
) -> list[Rewritten]:
    positionals = [operand for operand in operands if isinstance(operand, Positional)]
    axes = [get_only_time_axis(node, output) for output in node.outputs]
    is_broadcasting = get_op_type(node) in (*BROADCASTING_OP_TYPES, "Expand")
    for index, operand in enumerate(operands):
        if isinstance(operand, Positional):
            _map_time_axis(node, index, operand.axis, 0)
        else:
            builder.get_parameters(node, [node.inputs[index]])

    def evaluate(output_index: int, indices: Value) -> Value:
        inputs = []
        for value, operand in zip(node.inputs, operands, strict=False):
            assert not isinstance(operand, Stream)
            result = operand.value if isinstance(operand, Static) else operand.evaluate(indices)
            if isinstance(operand, Positional) and not is_broadcasting:
                extents = _get_operand_shape(value, operand.axis, get_known_shape(indices)[0])
                result = builder.expand_value(result, extents)
            inputs.append(result)
        return emit_node(inputs, [])[output_index]

    def combine(emit_operand: Callable[[Positional], Value]) -> Value:
        inputs = [
            x.value if isinstance(x, Static) else emit_operand(cast(Positional, x))
            for x in operands
        ]
        return emit_node(inputs, [])[0]

    periods = [positional.period or 0 for positional in positionals]
    period = math.lcm(*periods) or None
    transient = max((positional.transient for positional in positionals), default=0)
    return [
        Positional(
            axis,
            cache(partial(evaluate, index)),
            period,
            transient,
            combine if get_op_type(node) in BROADCASTING_OP_TYPES else None,
        )
        for index, axis in enumerate(axes)
    ]


def rewrite_framewise(
    builder: StepBuilder,
    node: Node,
    operands: Sequence[Rewritten] | None = None,
    emit_node: EmitNode | None = None,
) -> list[Rewritten]:
    """Rewrite `node`. By default, the `operands` are all its inputs, and the node is copied."""
    operands = operands or list(map(builder.get_rewritten, node.inputs))
    if not has_axis_map(node):
        raise NotStreamableError(node, "has no streaming rule", "express it with other operators")
    emit_node = emit_node or partial(builder.copy_node, node)
    streams = {index: x for index, x in enumerate(operands) if isinstance(x, Stream)}
    if not streams:
        return _rewrite_positional(builder, node, operands, emit_node)
    output_indices = [index for index, output in enumerate(node.outputs) if output.name]
    layouts = {index: _map_layout(node, streams, index) for index in output_indices}
    layout = layouts[output_indices[0]]
    count = next(iter(streams.values())).count

    def read_operand(index: int, start: int, length: int) -> Value:
        match operands[index]:
            case Static(value):
                return value
            case Stream() as stream:
                return stream.read(start, length)
            case Positional() as positional:
                indices = np.arange(start, start + length)
                value = read_positional(builder, node, positional, layout, count, indices)
        if get_op_type(node) in BROADCASTING_OP_TYPES:
            return value
        extent = layout.get_shape(length)[layout.time_axis]
        extents = _get_operand_shape(node.inputs[index], positional.axis, extent)
        return builder.expand_value(value, extents)

    for index, operand in enumerate(operands):
        if isinstance(operand, Positional):
            _map_time_axis(node, index, operand.axis, output_indices[0])
            if not (operand.is_constant or get_op_type(node) in (*BROADCASTING_OP_TYPES, "Concat")):
                raise NotStreamableError(node, "has a parameter that varies with the time index")

    @cache
    def read_outputs(start: int, length: int) -> list[Value]:
        inputs = [read_operand(index, start, length) for index in range(len(operands))]
        shapes = [
            layouts[i].get_shape(length) if i in layouts else None for i in range(len(node.outputs))
        ]
        if get_op_type(node) in BROADCASTING_OP_TYPES:  # A positional operand may be unexpanded.
            return [builder.expand_value(emit_node(inputs, [])[0], layout.get_shape(length))]
        return emit_node(inputs, shapes)

    ready_step = max((x.ready_step for x in operands if isinstance(x, Static)), default=0)

    @cache
    def get_ready_step(index: int) -> int:
        return max(ready_step, *(stream.get_ready_step(index) for stream in streams.values()))

    def make_output(index: int) -> Rewritten:
        if index not in layouts:
            return Static(node.outputs[index])
        stream = Stream(
            layouts[index],
            count,
            max(stream.delay for stream in streams.values()),
            lambda start, length: read_outputs(start, length)[index],
            get_ready_step,
            depth=1 + max(stream.depth for stream in streams.values()),
        )
        return builder.evaluate_stream(stream)

    return list(map(make_output, range(len(node.outputs))))


def rewrite_expand(builder: StepBuilder, node: Node) -> list[Rewritten]:
    """The target shape holds the clip's length, so it is not an operand."""

    def emit_expand(inputs: list[Value], shapes: list[Shape | None]) -> list[Value]:
        if shapes and shapes[0]:
            return [builder.expand_value(inputs[0], shapes[0])]
        return [prepend_unit_axes(builder, inputs[0], get_rank(node.outputs[0]))]

    return rewrite_framewise(builder, node, [builder.get_rewritten(node.inputs[0])], emit_expand)
