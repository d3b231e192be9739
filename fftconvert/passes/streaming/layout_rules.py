"""The rules for reshapes, and for slices, pads, concatenations and gathers along time."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ...graph.dims import (
    Dim,
    Shape,
    divide_dim_exactly,
    evaluate_dim,
    multiply_dims,
    to_static_shape,
)
from ...graph.index_map import AxisRange, ConcatMap, PadMap, SliceMap, get_index_map
from ...graph.ir import Array, Node, Value, get_constant, get_dtype, get_known_shape
from ...graph.scale import get_scalar_constant
from ..patterns.operands import get_uniform_value
from ..patterns.strided_views import StridedView, get_gather_indices
from .axis_maps import map_axis
from .builder import StepBuilder
from .framewise import STATIC_LENGTH_HINT, place_factors, rewrite_framewise
from .layout import STEPS, Layout, depends_on_time, find_time_axes, replace_item
from .positional import get_only_time_axis
from .time_views import (
    divide_count,
    divide_rounding_up,
    latch_start,
    pad_with_constant,
    pad_with_samples,
    pad_with_tensor,
    slide_window,
)
from .values import NotStreamableError, Positional, Rewritten, Static, Stream


def _reshape_positional(builder: StepBuilder, node: Node, source: Positional) -> Positional:
    old_shape = get_known_shape(node.inputs[0])
    new_shape = get_known_shape(node.outputs[0])
    axis = get_only_time_axis(node, node.outputs[0])
    is_same_axis = old_shape[source.axis] == new_shape[axis]
    if not is_same_axis or multiply_dims(old_shape[: source.axis]) != multiply_dims(
        new_shape[:axis]
    ):
        raise NotStreamableError(node, "merges or splits the axis of a function of the time index")

    @cache
    def evaluate_at(indices: Value) -> Value:
        (length,) = get_known_shape(indices)
        extents = replace_item(old_shape, source.axis, length)
        value = builder.expand_value(source.evaluate(indices), extents)
        return builder.emit_op("Reshape", value, list(replace_item(new_shape, axis, length)))

    return replace(source, axis=axis, evaluate=evaluate_at, combine=None)


def reshape_stream(builder: StepBuilder, node: Node, value: Value, shape: Shape) -> Stream:
    """Return the stream of the offline `value` after `node` reshapes it to `shape`."""
    source = builder.get_rewritten(value)
    assert isinstance(source, Stream)
    if not find_time_axes(shape):
        raise NotStreamableError(node, "fixes the length of the clip", STATIC_LENGTH_HINT)
    extent = source.layout.get_time_extent(get_known_shape(value))
    reshaped = None if extent is None else source.layout.reshape(extent, shape)
    if reshaped is None:
        # A chunk that is no multiple of the frame size also gives extents that do not divide.
        frame_size = multiply_dims(shape[find_time_axes(shape)[0] + 1 :])
        inner_size = multiply_dims(get_known_shape(value)[source.layout.time_axis + 1 :])
        if isinstance(frame_size, int) and isinstance(inner_size, int):
            divide_count(node, source.count * inner_size, frame_size)
        raise NotStreamableError(node, "interleaves distant times, or rows of the batch")
    layout, old_size, new_size = reshaped
    outer_shape = source.layout.split_axes().get_shape(1)[: source.layout.split_axes().time_axis]

    @cache
    def read(start: int, length: int) -> Value:
        first, offset = divmod(start * new_size, old_size)
        size = divide_rounding_up(offset + length * new_size, old_size)
        window = source.read(first, size)
        if size * old_size != length * new_size:
            tail = divide_dim_exactly(
                multiply_dims(get_known_shape(window)), multiply_dims(outer_shape) * size * old_size
            )
            assert tail is not None
            flat = builder.reshape_value(
                window, (multiply_dims(outer_shape), size * old_size, tail)
            )
            window = builder.slice_value(flat, 1, offset, length * new_size)
        return builder.reshape_value(window, layout.get_shape(length))

    return Stream(
        layout,
        divide_count(node, source.count * old_size, new_size),
        divide_rounding_up(source.delay * old_size, new_size),
        read,
        lambda index: source.get_ready_step(index * new_size // old_size),
        source.is_zero_padded,
        source.depth + 1,
    )


def rewrite_reshape(builder: StepBuilder, node: Node) -> list[Rewritten]:
    if isinstance(source := builder.get_rewritten(node.inputs[0]), Positional):
        return [_reshape_positional(builder, node, source)]
    stream = reshape_stream(builder, node, node.inputs[0], get_known_shape(node.outputs[0]))
    return [builder.evaluate_stream(stream, is_view=True)]


def _get_time_axis(source: Rewritten) -> int | None:
    if isinstance(source, Static):
        return None
    return source.axis if isinstance(source, Positional) else source.layout.time_axis


def _apply_to_other_axes(
    builder: StepBuilder,
    node: Node,
    source: Stream,
    result: Value,
    emit_node: Callable[[Value], Value],
) -> Stream:
    """Return the stream of `result`, which `emit_node` computes from `source` in each frame."""
    factors = {axis: f for axis, f in enumerate(source.layout.axes) if to_static_shape(f) is None}
    layout = place_factors(node, result, factors)
    return slide_window(node, source, layout, lambda window, _: emit_node(window))


def _emit_slice(builder: StepBuilder, ranges: dict[int, AxisRange], value: Value) -> Value:
    if not ranges:
        return value
    starts = [bounds.start for bounds in ranges.values()]
    stops = [-(2**62) if bounds.stop == -1 else bounds.stop for bounds in ranges.values()]
    steps: list[Dim] = [bounds.step for bounds in ranges.values()]
    return builder.emit_op("Slice", value, starts, stops, list(ranges), steps)


def _slice_along_time(
    builder: StepBuilder, node: Node, index_map: SliceMap, axis: int
) -> Rewritten:
    ranges = {key: bounds for key, bounds in index_map.ranges.items() if bounds}
    if len(ranges) < len(index_map.ranges):
        raise NotStreamableError(node, "reverses time, or has a bound that depends on the data")
    time_range = ranges.pop(axis)
    extents = get_known_shape(index_map.source)
    ranges = {key: r for key, r in ranges.items() if r != AxisRange(0, extents[key])}
    if not isinstance(first := time_range.start, int):
        raise NotStreamableError(node, "selects the end of the clip")
    stride = time_range.step
    source = builder.get_rewritten(index_map.source)
    if isinstance(source, Positional) and depends_on_time(time_range.stop):
        positional = source

        def evaluate_at(indices: Value) -> Value:
            indices = builder.emit_op("Add", builder.emit_op("Mul", indices, stride), first)
            value = positional.evaluate(indices)
            if ranges:
                value = builder.expand_value(
                    value, replace_item(extents, axis, get_known_shape(indices)[0])
                )
            return _emit_slice(builder, ranges, value)

        transient = max(0, divide_rounding_up(source.transient - first, stride))
        return replace(source, evaluate=evaluate_at, transient=transient, combine=None)
    if stride == 1 and not ranges and time_range == AxisRange(0, extents[axis]):
        return source
    source = builder.get_stream(node, index_map.source)
    if source.layout.row_axis in ranges:
        raise NotStreamableError(node, "selects rows of the batch")
    if isinstance(time_range.stop, int):
        head = latch_start(builder, source, max(time_range.stop, 1))
        return replace(head, value=_emit_slice(builder, ranges | {axis: time_range}, head.value))
    if not depends_on_time(time_range.stop) or not _keeps_rate(time_range.stop, extents[axis]):
        raise NotStreamableError(node, "selects a part of the clip that depends on its length")

    def emit_subsampling(window: Value, length: int) -> Value:
        subsampled = (
            {axis: AxisRange(0, get_known_shape(window)[axis], stride)} if stride > 1 else {}
        )
        return _emit_slice(builder, subsampled, window)

    stream = slide_window(
        node, source, source.layout, emit_subsampling, stride=stride, offset=first
    )
    stream = replace(stream, is_zero_padded=source.is_zero_padded and first == 0)
    if ranges:
        emit_node = partial(_emit_slice, builder, ranges)
        stream = _apply_to_other_axes(builder, node, stream, index_map.result, emit_node)
    return builder.evaluate_stream(stream, is_view=True)


def _keeps_rate(stop: Dim, extent: Dim) -> bool:
    """Whether `stop` stays within a bounded distance of `extent` as the clip grows."""
    near, far = (evaluate_dim(extent - stop, steps) for steps in (1 << 30, 1 << 31))
    return bool(abs(far - near) < 1 << 20)


def rewrite_slice(builder: StepBuilder, node: Node) -> list[Rewritten | NotStreamableError]:
    """Rewrite a Slice or a Split. One output of a Split may be streamable without the others."""
    axis = _get_time_axis(builder.get_rewritten(node.inputs[0]))
    results: list[Rewritten | NotStreamableError] = []
    for output in node.outputs:
        index_map = get_index_map(node, output)
        if not isinstance(index_map, SliceMap) or axis is None or axis not in index_map.ranges:
            return [*rewrite_framewise(builder, node)]
        try:
            results.append(_slice_along_time(builder, node, index_map, axis))
        except NotStreamableError as error:
            results.append(error)
    return results


def rewrite_pad(builder: StepBuilder, node: Node) -> list[Rewritten]:
    """Padding at the end of the clip changes no earlier element, so it is dropped."""
    pad = get_index_map(node)
    axis = _get_time_axis(builder.get_rewritten(node.inputs[0]))
    if not isinstance(pad, PadMap) or axis is None or map_axis(node, 0, axis) is not None:
        return rewrite_framewise(builder, node)
    stream = builder.get_stream(node, pad.source)
    amount = pad.amounts[axis][0]
    others = [
        size
        for sizes in zip(*replace_item(pad.amounts, axis, (0, 0)), strict=True)
        for size in sizes
    ]
    if not isinstance(amount, int) or to_static_shape(others) is None:
        raise NotStreamableError(node, "pads the start by an amount that is not constant")
    fill = builder.get_parameters(node, [pad.fill] if pad.fill else [])
    if amount <= 0:
        stream = slide_window(node, stream, stream.layout, lambda x, _: x, offset=-amount)
    elif pad.mode == "constant":
        is_zero = pad.fill is None or get_scalar_constant(pad.fill) == 0
        stream = pad_with_constant(builder, stream, amount, 0 if is_zero else fill[0])
    elif pad.mode in ("reflect", "edge"):
        stream = pad_with_samples(builder, stream, amount, pad.mode)
    else:
        raise NotStreamableError(node, f"pads in the mode '{pad.mode}', from the end of the clip")
    if any(others):

        def emit_pad(value: Value) -> Value:
            return builder.emit_op("Pad", value, others, *fill, mode=pad.mode)

        stream = _apply_to_other_axes(builder, node, stream, pad.result, emit_pad)
    return [builder.evaluate_stream(stream, is_view=not any(others))]


def rewrite_concat(builder: StepBuilder, node: Node) -> list[Rewritten]:
    """Along time, the inputs before the signal pad its start. Those after it are dropped."""
    concat = get_index_map(node)
    assert isinstance(concat, ConcatMap)
    indices = [
        i for i, x in enumerate(concat.sources) if depends_on_time(get_known_shape(x)[concat.axis])
    ]
    if not indices:
        return rewrite_framewise(builder, node)
    stream = builder.get_stream(node, concat.sources[indices[0]])
    if len(indices) > 1:
        raise NotStreamableError(node, "appends one whole clip to another")
    for source in reversed(concat.sources[: indices[0]]):
        head = builder.get_rewritten(source)
        amount = get_known_shape(source)[concat.axis]
        if not isinstance(head, Static) or not isinstance(amount, int):
            raise NotStreamableError(node, "prepends a tensor whose length is not constant")
        if isinstance(fill := get_uniform_value(source), float) or not amount:
            stream = pad_with_constant(
                builder, stream, amount, fill if isinstance(fill, float) else 0
            )
        else:
            value = builder.emit_op("Identity", head.value, shape=get_known_shape(source))
            stream = pad_with_tensor(builder, stream, replace(head, value=value))
    return [builder.evaluate_stream(stream, is_view=True)]


def _gather_frames(builder: StepBuilder, node: Node, axis: int, view: StridedView) -> Stream:
    """Rewrite a gather whose indices are `first + frame * hop + offsets`."""
    source = builder.get_stream(node, node.inputs[0])
    dynamic_levels = [level for level in view.levels if not isinstance(level.extent, int)]
    is_forward = view.starts[0] >= 0 and all(level.step >= 0 for level in view.levels)
    if view.base is not None or not is_forward or len(dynamic_levels) != 1:
        raise NotStreamableError(node, "gathers along time at irregular indices")
    (frames,) = dynamic_levels
    if not frames.step or not _keeps_rate(
        frames.extent * frames.step, get_known_shape(node.inputs[0])[axis]
    ):
        raise NotStreamableError(node, "gathers a part of the clip that depends on its length")
    index_axes = tuple(
        tuple(STEPS if level is frames else level.extent for level in levels)
        for levels in view.axes
    )
    layout = Layout((*source.layout.axes[:axis], *index_axes, *source.layout.axes[axis + 1 :]))

    def make_indices(length: int) -> Array:
        extents = (
            to_static_shape(length if level is frames else level.extent for level in view.levels)
            or ()
        )
        terms = (np.arange(n) * level.step for n, level in zip(extents, view.levels, strict=True))
        return np.reshape(
            sum(np.ix_(*terms)), to_static_shape(Layout(index_axes).get_shape(length)) or ()
        )

    def emit_frames(window: Value, length: int) -> Value:
        indices = make_indices(length)
        if np.array_equal(indices.ravel(), np.arange(indices.size)):
            return builder.reshape_value(window, layout.get_shape(length))
        return builder.emit_op("Gather", window, builder.emit_constant(indices), axis=axis)

    span = int(make_indices(1).max()) + 1
    return slide_window(
        node, source, layout, emit_frames, span=span, stride=frames.step, offset=view.starts[0]
    )


def rewrite_gather(builder: StepBuilder, node: Node) -> list[Rewritten]:
    source = builder.get_rewritten(node.inputs[0])
    axis = (
        0
        if node.op == "GatherND"
        else node.attrs.get("axis", 0) % len(get_known_shape(node.inputs[0]))
    )
    if not isinstance(source, Stream) or axis != source.layout.time_axis:
        return rewrite_framewise(builder, node)
    if node.op == "Gather" and (indices := get_constant(node.inputs[1])) is not None:
        if indices.min(initial=0) < 0:
            raise NotStreamableError(node, "selects the end of the clip")
        stream = builder.get_stream(node, node.inputs[0])
        head = latch_start(builder, stream, int(indices.max(initial=0)) + 1)
        operands = head.value, builder.emit_constant(indices, get_dtype(node.inputs[1]))
        return [replace(head, value=builder.copy_node(node, operands)[0])]
    if (gathered := get_gather_indices(node)) is None:
        raise NotStreamableError(node, "gathers along time at irregular indices")
    return [builder.evaluate_stream(_gather_frames(builder, node, *gathered))]
