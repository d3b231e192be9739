"""Emits the nodes of one step, and the state that they carry to the next."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from ...graph.builder import remove_messages
from ...graph.dims import Dim, Shape, multiply_dims
from ...graph.ir import Array, Node, Scope, Value, ValueInfo, get_dtype, get_known_shape, get_shape
from ...graph.labeled_value import LabeledValue
from ...graph.protos import get_display_name
from ...graph.shape_inference.propagation import infer_node
from ..lowering.emitter import Emitter
from .layout import ROWS, Layout
from .values import NotStreamableError, Rewritten, Static, Stream

_MAX_READ_DEPTH = 64
"""Bounds the recursion of `Stream.read`. A deeper stream is buffered, which may add delay."""


@dataclass
class State:
    """Both tensors have one row for each stream along axis 0."""

    kind: str
    input: Value
    output: Value | None = None


class StepBuilder(Emitter):
    def __init__(self, scope: Scope, prefix: str, row_count: Dim, history: dict[int, int]) -> None:
        """`history` has the longest history read from each buffer. A first run fills it in."""
        super().__init__(scope, (f"{prefix}{index}" for index in itertools.count()))
        self.values: dict[Value, Rewritten | NotStreamableError] = {}
        self.states: list[State] = []
        self.history_steps = 0
        self._row_count = row_count
        self._history = history
        self._buffer_ids = itertools.count()
        self._node_names: set[str] = set()
        self._counter = self._add_row_state("step", TensorProto.FLOAT, (1,))
        self._position = self._add_row_state("position", TensorProto.INT64, (1,))
        self._last_step = 0

    def get_rewritten(self, value: Value) -> Rewritten:
        """Return the counterpart of the offline `value`, or raise the reason that it has none."""
        result = self.values.get(value, Static(value))  # Initializers keep their names.
        if isinstance(result, NotStreamableError):
            raise result
        return result

    def get_stream(self, node: Node, value: Value) -> Stream:
        """Return the input `value` of a `node` that operates along its time axis."""
        stream = self.get_rewritten(value)
        if not isinstance(stream, Stream):
            raise NotStreamableError(node, f"reads '{value.name}', which is no signal, along time")
        if stream.layout.is_time_merged:
            raise NotStreamableError(node, "operates along an axis that merges time with others")
        return stream

    def get_parameters(self, node: Node, values: Iterable[Value]) -> list[Value]:
        """Return the inputs `values` of `node`, which must not vary with time."""
        parameters = []
        for value in values:
            result = self.get_rewritten(value)
            if not isinstance(result, Static) or result.ready_step:
                raise NotStreamableError(node, f"has the time-dependent parameter '{value.name}'")
            parameters.append(result.value)
        return parameters

    def copy_node(
        self,
        node: Node,
        inputs: Sequence[Value],
        shapes: Sequence[Shape | None] = (),
        **attributes: Any,
    ) -> list[Value]:
        """Emit `node` on other `inputs`, with `attributes` replaced, or removed if None.

        `shapes` replace the inferred shapes of the outputs.
        """
        outputs = [self._create_value(node.op) if v.name else Value("") for v in node.outputs]
        proto = onnx.NodeProto(op_type=node.op, domain=node.domain, attribute=node.proto.attribute)
        proto.input.extend(value.name for value in inputs)
        proto.output.extend(value.name for value in outputs)
        name = get_display_name(node.proto)
        proto.name = f"{name}/{len(self._node_names)}" if name in self._node_names else name
        self._node_names.add(proto.name)
        remove_messages(proto.attribute, lambda attribute: attribute.name in attributes)
        proto.attribute.extend(
            helper.make_attribute(key, x) for key, x in attributes.items() if x is not None
        )
        attrs = {key: x for key, x in (node.attrs | attributes).items() if x is not None}
        copy = Node(node.op, proto.name, attrs, inputs, outputs, proto.domain, proto)
        infer_node(self._add_node(copy))
        for output, original, extents in itertools.zip_longest(outputs, node.outputs, shapes):
            output.info.dtype = get_dtype(original) or get_dtype(output)
            output.info.shape = get_shape(output) if extents is None else extents
        return outputs

    def slice_value(self, value: Value, axis: int, start: int, length: int) -> Value:
        return self.slice_axis(
            LabeledValue.from_axis_indices(value), axis, start, start + length
        ).value

    def concat_values(self, values: Iterable[Value], axis: int) -> Value:
        return self.concat_tensors(list(map(LabeledValue.from_axis_indices, values)), axis).value

    def expand_value(self, value: Value, extents: Shape) -> Value:
        return (
            value
            if get_known_shape(value) == extents
            else self.emit_op("Expand", value, list(extents))
        )

    def move_axis(self, value: Value, source: int, destination: int) -> Value:
        order = [axis for axis in range(len(get_known_shape(value))) if axis != source]
        order.insert(destination, source)
        return self.arrange_value(LabeledValue.from_axis_indices(value), order)

    def _add_row_state(self, kind: str, elem_type: int, row_shape: Shape) -> State:
        state = State(kind, self._create_value(kind))
        self.scope.set_value_info(state.input, ValueInfo(elem_type, (self._row_count, *row_shape)))
        self.states.append(state)
        return state

    def add_state(
        self, kind: str, elem_type: int, layout: Layout, length: int
    ) -> tuple[Value, Callable[[Value], None]]:
        """Return a state of `length` elements in `layout`, and a function to set its next value."""
        split_shape = layout.split_axes().get_shape(length)
        row_axis = layout.split_axes().row_axis
        row_shape = tuple(dim for axis, dim in enumerate(split_shape) if axis != row_axis)
        state = self._add_row_state(kind, elem_type, row_shape)

        def set_next(value: Value) -> None:
            value = self.move_axis(self.reshape_value(value, split_shape), row_axis or 0, 0)
            state.output = self.reshape_value(value, get_known_shape(state.input))

        current = self.move_axis(state.input, 0, row_axis or 0)
        return self.reshape_value(current, layout.get_shape(length)), set_next

    def finish_counters(self) -> None:
        """The step counter saturates after the last step that any node distinguishes."""
        successor = self.emit_op("Add", self._counter.input, 1)
        self._counter.output = self.emit_op("Min", successor, self._last_step)
        self._position.output = self.emit_op("Add", self._position.input, 1)

    def get_position(self) -> Value:
        """Return the unbounded step index of each row, as int64 of shape [rows, 1]."""
        return self._position.input

    def repeat_rows(self, value: Value, layout: Layout) -> Value:
        """Repeat each row of `value` for the other factors of the batch axis of `layout`."""
        axis = layout.row_axis
        if axis is None or (factors := layout.axes[axis]) == (ROWS,):
            return value
        before = get_known_shape(value)[:axis]
        after = get_known_shape(value)[axis + 1 :]
        split = self.reshape_value(
            value, (*before, *(f if f == ROWS else 1 for f in factors), *after)
        )
        expanded = self.expand_value(split, (*before, *factors, *after))
        return self.reshape_value(expanded, (*before, multiply_dims(factors), *after))

    def _broadcast_rows(self, value: Value, layout: Layout) -> Value:
        """Reshape `value`, of shape [rows, 1 or length], to broadcast with a tensor in `layout`."""
        row_count, length = get_known_shape(value)
        labels: list[int | None] = [None] * len(layout.axes)
        if layout.row_axis is not None:
            labels[layout.row_axis] = 0
        if length != 1:
            labels[layout.time_axis] = 1
        extents = tuple(1 if label is None else (row_count, length)[label] for label in labels)
        order = [label for label in labels if label is not None]
        return self.repeat_rows(
            self.arrange_value(LabeledValue.from_axis_indices(value), order, extents), layout
        )

    def select_from_step(self, layout: Layout, steps: Array, value: Value, other: Value) -> Value:
        """Select each element along time of `value` from its entry of `steps` on, else `other`."""
        if steps.max() <= 0:
            return value
        self._last_step = max(self._last_step, int(steps.max()))
        thresholds = steps[:1] if np.ptp(steps) == 0 else steps
        is_early = self.emit_op("Less", self._counter.input, thresholds.reshape(1, -1))
        return self.emit_op("Where", self._broadcast_rows(is_early, layout), other, value)

    def select_by_step(self, layout: Layout, cases: Mapping[int, Value], default: Value) -> Value:
        """Select the value in `cases` for each row's step, or else `default`."""
        for step, value in cases.items():
            self._last_step = max(self._last_step, step + 1)
            is_step = self.emit_op("Equal", self._counter.input, step)
            default = self.emit_op("Where", self._broadcast_rows(is_step, layout), value, default)
        return default

    def look_up_step(self, layout: Layout, table: Array) -> Value:
        """Select each row's vector along time from `table`, whose last entry is for later steps."""
        self._last_step = max(self._last_step, len(table) - 1)
        step = self.emit_op("Clip", self._counter.input, 0, len(table) - 1)
        index = self.reshape_value(self.cast_value(step, TensorProto.INT64), (self._row_count,))
        return self._broadcast_rows(
            self.emit_op("Gather", self.emit_constant(table), index), layout
        )

    def read_padded(
        self, stream: Stream, start: int, length: int, fill: Value | float = 0
    ) -> Value:
        """As `stream.read`, but the elements at negative indices are `fill`."""
        value = stream.read(start, length)
        if stream.is_zero_padded and not isinstance(fill, Value) and fill == 0:
            return value
        fill = fill if isinstance(fill, Value) else self.emit_constant(fill, get_dtype(value))
        steps = -(np.arange(start, start + length) // stream.count)
        return self.select_from_step(stream.layout, steps, value, fill)

    def buffer_stream(self, layout: Layout, count: int, delay: int, chunk: Value) -> Stream:
        """Return the stream of `chunk`, whose earlier elements are read from a state."""
        buffer_id = next(self._buffer_ids)
        split = layout.split_axes()
        axis = split.time_axis

        @cache
        def prepend_history(size: int) -> Value:
            current = self.reshape_value(chunk, split.get_shape(count))
            self.history_steps = max(self.history_steps, -(-size // count))
            history, set_history = self.add_state("history", get_dtype(chunk), split, size)
            extended = self.concat_values([history, current], axis)
            set_history(current if size == count else self.slice_value(extended, axis, count, size))
            return extended

        @cache
        def read(start: int, length: int) -> Value:
            offset = start + delay
            assert offset + length <= count, "a rule reads beyond its delay"
            if offset >= 0:
                size = 0
                source = self.reshape_value(chunk, split.get_shape(count))
            else:
                size = self._history[buffer_id] = max(self._history.get(buffer_id, 0), -offset)
                source = prepend_history(size)
            window = self.slice_value(source, axis, size + offset, length)
            return self.reshape_value(window, layout.get_shape(length))

        return Stream(layout, count, delay, read, is_zero_padded=delay == 0)

    def evaluate_stream(self, stream: Stream, *, is_view: bool = False) -> Stream:
        """Compute `stream` once in each step, unless that would delay it or it only copies data.

        Otherwise its consumers compute the elements that they read.
        """
        delay = get_buffered_delay(stream)
        if (is_view or delay > stream.delay) and stream.depth < _MAX_READ_DEPTH:
            return stream
        chunk = stream.read(-delay, stream.count)
        return self.buffer_stream(stream.layout, stream.count, delay, chunk)


def get_buffered_delay(stream: Stream) -> int:
    """Return the lowest delay at which `count` elements per step include all of `stream`."""
    return max(stream.delay, stream.get_ready_step(0) * stream.count)
