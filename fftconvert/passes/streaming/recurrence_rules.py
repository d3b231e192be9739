"""The rules for operators that carry a value along time: RNN, GRU, LSTM, CumSum, overlap-add."""

from itertools import pairwise

import numpy as np

from ...graph.ir import Node, Value, get_constant, get_dtype, get_known_shape, get_optional_input
from ...graph.labeled_value import BIN, FRAME, SAMPLE, LabeledValue
from ..canonicalize.standard_ops import emit_col2im
from ..lowering.frames import emit_overlap_add
from ..matches import OverlapAddSpec, TransformMatch
from ..patterns.operands import get_uniform_value
from .axis_maps import map_axis
from .builder import StepBuilder, get_buffered_delay
from .framewise import map_row_factors, place_factors, rewrite_framewise
from .layout import STEPS, Layout, find_time_axes, replace_item
from .layout_rules import reshape_stream
from .positional import make_periodic
from .time_views import slide_window
from .values import NotStreamableError, Positional, Rewritten, Stream

_COL2IM_OPSET = 18
_INITIAL_STATE_INPUTS = {"hidden": 5, "cell": 6}


def rewrite_recurrence(builder: StepBuilder, node: Node) -> list[Rewritten | NotStreamableError]:
    axis = 1 if node.attrs.get("layout") else 0
    if axis not in find_time_axes(get_known_shape(node.inputs[0])):
        return [*rewrite_framewise(builder, node)]
    source = builder.get_stream(node, node.inputs[0])
    if (direction := node.attrs.get("direction", "forward")) != "forward":
        raise NotStreamableError(node, f"is {direction} along time, so it needs the whole clip")
    if get_optional_input(node, 4):
        raise NotStreamableError(node, "has the input sequence_lens", "export it without lengths")
    final_state_error = NotStreamableError(node, "outputs its state at the end of the clip")
    if not node.outputs[0].name:
        raise final_state_error
    layout = place_factors(
        node, node.outputs[0], {axis: (STEPS,), **map_row_factors(node, 0, source.layout)}
    )
    state_axes = replace_item(source.layout.axes, axis, ())
    state_layout = Layout(replace_item(state_axes, 2, layout.axes[-1]))
    inputs = builder.get_parameters(node, node.inputs[1:])
    inputs = [node.inputs[0], *inputs, *[Value("")] * (7 - len(node.inputs))]
    indices = {kind: i for kind, i in _INITIAL_STATE_INPUTS.items() if node.op == "LSTM" or i == 5}
    elem_type = get_dtype(node.inputs[0])
    states = {i: builder.add_state(kind, elem_type, state_layout, 1) for kind, i in indices.items()}
    current = {index: value for index, (value, _) in states.items()}

    # The chunk is split where the first element arrives, to load the initial state there.
    delay = get_buffered_delay(source)
    first_step, first_offset = divmod(delay, source.count)
    template = Node(node.op, "", node.attrs, [], [], "", node.proto)
    template.outputs.extend(Value(f"output{i}") for i in range(1 + len(states)))
    pieces = []
    for start, stop in pairwise(sorted({0, first_offset, source.count})):
        for index in states if start == first_offset else ():
            is_zero = not inputs[index].name or get_uniform_value(node.inputs[index]) == 0
            if delay or not is_zero:
                initial = builder.emit_constant(0, elem_type) if is_zero else inputs[index]
                cases = {first_step: initial}
                current[index] = builder.select_by_step(state_layout, cases, current[index])
        operands = [current.get(index, value) for index, value in enumerate(inputs)]
        operands[0] = source.read(start - delay, stop - start)
        operands = operands[: 8 if node.op == "LSTM" else 6]
        shapes = layout.get_shape(stop - start), *[state_layout.get_shape(1)] * len(states)
        result, *final_states = builder.copy_node(template, operands, shapes)
        current = dict(zip(states, final_states, strict=True))
        pieces.append(result)
    for index, (_, set_next) in states.items():
        set_next(current[index])
    stream = builder.buffer_stream(layout, source.count, delay, builder.concat_values(pieces, axis))
    return [stream, final_state_error, final_state_error]


def rewrite_cumulative_sum(builder: StepBuilder, node: Node) -> list[Rewritten]:
    time_axes = find_time_axes(get_known_shape(node.inputs[0]))
    if not time_axes or map_axis(node, 0, time_axes[0]) is not None:
        return rewrite_framewise(builder, node)
    source = builder.get_stream(node, node.inputs[0])
    axis = source.layout.time_axis
    if node.attrs.get("reverse") or get_constant(node.inputs[1]) is None:
        raise NotStreamableError(node, "sums from the end of the clip, or along a variable axis")
    delay = get_buffered_delay(source)
    chunk = builder.read_padded(source, -delay, source.count)
    total, set_total = builder.add_state("sum", get_dtype(chunk), source.layout, 1)
    (sums,) = builder.copy_node(
        node, [chunk, builder.emit_constant(axis)], [get_known_shape(chunk)]
    )
    set_total(builder.emit_op("Add", total, builder.emit_op("ReduceSum", chunk, [axis])))
    result = builder.emit_op("Add", total, sums)
    return [builder.buffer_stream(source.layout, source.count, delay, result)]


def _rewrite_envelope(
    builder: StepBuilder, match: TransformMatch, spec: OverlapAddSpec
) -> Positional:
    """The overlap-add of one repeated frame is periodic once all overlapping frames are present."""
    frame = spec.frame
    if frame is None:
        port = match.sources[0]
        source = builder.get_rewritten(port.value)
        value = port.value
        if isinstance(source, Positional):
            value = (
                source.evaluate(builder.emit_constant([0])) if source.is_constant else port.value
            )
        frame = get_constant(value)
        if (
            frame is None
            or frame.size not in (1, size := port.get_extent(BIN))
            or not isinstance(size, int)
        ):
            raise NotStreamableError(match.root, "adds a window that is not one constant vector")
        frame = np.broadcast_to(frame.ravel(), size)
    blocks = np.pad(frame.astype(np.float64), (0, -len(frame) % spec.hop)).reshape(-1, spec.hop)
    sums = np.cumsum(blocks, 0).ravel()
    indices = spec.begin + np.arange(max(0, len(frame) - spec.hop - spec.begin) + spec.hop)
    table = sums[np.minimum(indices, len(sums) - spec.hop + indices % spec.hop)]
    result = match.results[0]
    axis = result.labels.index(SAMPLE)
    table = table.reshape(replace_item([1] * len(result.labels), axis, -1))
    return make_periodic(builder, builder.emit_constant(table, match.dtype), axis, spec.hop)


def _emit_sum_of_frames(builder: StepBuilder, frames: LabeledValue, hop: int) -> LabeledValue:
    frame_count = frames.get_extent(FRAME)
    if frame_count == 1:
        return frames.relabel_axes({FRAME: None, BIN: SAMPLE})
    if builder.scope.opset >= _COL2IM_OPSET:
        return emit_col2im(builder, frames, hop)
    return emit_overlap_add(
        builder, frames, hop, 0, (frame_count - 1) * hop + frames.get_extent(BIN)
    )


def rewrite_overlap_add(builder: StepBuilder, match: TransformMatch) -> Rewritten:
    """The state holds the sums that later frames still add to."""
    spec = match.transform
    node = match.root
    assert isinstance(spec, OverlapAddSpec)
    if spec.repeat_count is not None or not isinstance(
        builder.get_rewritten(match.sources[0].value), Stream
    ):
        return _rewrite_envelope(builder, match, spec)
    port = match.sources[0]
    result = match.results[0]
    source = reshape_stream(builder, node, port.value, port.shape)
    frame_size = port.get_extent(BIN)
    row_axis = source.layout.row_axis
    is_framed = port.labels[source.layout.time_axis] == FRAME and not source.layout.is_time_merged
    if not is_framed or not isinstance(frame_size, int):
        raise NotStreamableError(node, "overlaps frames along an axis that merges time with others")
    factors = dict(zip(port.labels, source.layout.axes, strict=True)) | {None: (), SAMPLE: (STEPS,)}
    layout = Layout(tuple(factors.get(label, ()) for label in result.labels))
    if row_axis is not None and layout.row_axis is None:
        raise NotStreamableError(node, "combines rows of the batch")
    axis = layout.time_axis
    delay = get_buffered_delay(source)
    count = source.count * spec.hop
    frames = LabeledValue.from_labels(
        builder.read_padded(source, -delay, source.count), port.labels
    )
    summed = _emit_sum_of_frames(builder, frames, spec.hop)
    overlap = max(0, frame_size - spec.hop)
    total = builder.arrange_value(summed, result.order, layout.get_shape(summed.get_extent(SAMPLE)))
    total = builder.resize_axis(LabeledValue.from_axis_indices(total), axis, count + overlap).value
    if overlap:
        carried, set_carried = builder.add_state("overlap", match.dtype, layout, overlap)
        padded = builder.pad_axis(LabeledValue.from_axis_indices(carried), axis, 0, count).value
        total = builder.emit_op("Add", total, padded)
        set_carried(builder.slice_value(total, axis, count, overlap))
    chunk = builder.slice_value(total, axis, 0, count)
    stream = builder.buffer_stream(layout, count, delay * spec.hop, chunk)
    return slide_window(node, stream, layout, lambda window, _: window, offset=spec.begin)
