"""The rules for operators that slide a window along time: STFT, convolution, pooling, resizing."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from ...graph.convolution import SlidingAxis, get_sliding_axes
from ...graph.dims import to_static_shape
from ...graph.ir import (
    Node,
    Value,
    get_constant,
    get_dtype,
    get_known_shape,
    get_optional_input,
    get_rank,
)
from ...graph.node_parameters import get_frame_length, get_resize_scales, get_scalar_input
from .axis_maps import map_axis
from .builder import StepBuilder
from .framewise import map_row_factors, place_factors, rewrite_framewise
from .layout import STEPS, Layout, find_time_axes, replace_item
from .positional import make_periodic, read_positional
from .time_views import divide_count, divide_rounding_up, pad_with_constant, slide_window
from .values import NotStreamableError, Rewritten, Stream


def _slides_along_time(node: Node) -> bool:
    return any(
        map_axis(node, 0, axis) is None for axis in find_time_axes(get_known_shape(node.inputs[0]))
    )


def _get_result_layout(node: Node, source: Stream) -> Layout:
    factors = {source.layout.time_axis: (STEPS,), **map_row_factors(node, 0, source.layout)}
    return place_factors(node, node.outputs[0], factors)


def rewrite_stft(builder: StepBuilder, node: Node) -> list[Rewritten]:
    if not _slides_along_time(node):
        return rewrite_framewise(builder, node)
    source = builder.get_stream(node, node.inputs[0])
    hop = get_scalar_input(node, 1)
    span = get_frame_length(node)
    if not (isinstance(hop, int) and isinstance(span, int)):
        raise NotStreamableError(node, "has a hop or a frame length that is not constant")
    parameters = builder.get_parameters(node, node.inputs[1:])
    layout = _get_result_layout(node, source)
    window = get_constant(get_optional_input(node, 2))

    def emit_stft(signal: Value, length: int) -> Value:
        return builder.copy_node(node, [signal, *parameters], [layout.get_shape(length)])[0]

    # A Hann window starts with 0, so a centered frame does not wait for one more reflected sample.
    zero_count = 0 if window is None else int(np.argmax(window.ravel() != 0))
    stream = slide_window(
        node, source, layout, emit_stft, span=span, stride=hop, ignored_count=zero_count
    )
    return [builder.evaluate_stream(stream)]


def _decode_window(node: Node, axis: int) -> tuple[list[SlidingAxis], int]:
    """Return the spatial axes with explicit padding, and the window's span along `axis`."""
    kernel_shape = node.attrs.get("kernel_shape") or to_static_shape(
        get_known_shape(node.inputs[1])[2:]
    )
    padding = node.attrs.get("auto_pad", "NOTSET")
    if axis < 2 or len(node.outputs) > 1:
        raise NotStreamableError(node, "needs the whole clip, as its channels or for its indices")
    if kernel_shape is None or "output_shape" in node.attrs:
        raise NotStreamableError(node, "has a dynamic kernel size or a fixed output_shape")
    axes = get_sliding_axes(node, get_rank(node.inputs[0]) - 2)
    spans = [(size - 1) * x.dilation + 1 for size, x in zip(kernel_shape, axes, strict=True)]
    for index, sliding in enumerate(axes if "SAME" in padding else ()):
        extent = get_known_shape(node.inputs[0])[index + 2]
        if node.op == "ConvTranspose":
            total = spans[index] + sliding.output_padding - sliding.stride
        elif isinstance(extent, int) or sliding.stride == 1:
            total = (
                spans[index] - 1 - ((extent - 1) % sliding.stride if isinstance(extent, int) else 0)
            )
        else:
            reason = (
                f"has auto_pad {padding} and a stride, so its padding depends on the clip's length"
            )
            raise NotStreamableError(node, reason, "pad explicitly")
        total = max(total, 0)
        begin = total // 2 if padding == "SAME_UPPER" else total - total // 2
        axes[index] = replace(sliding, pads=(begin, total - begin))
    return axes, spans[axis - 2]


def _make_pad_attributes(
    axes: list[SlidingAxis], axis: int, time_pads: tuple[int, int]
) -> dict[str, Any]:
    pads = replace_item((sliding.pads for sliding in axes), axis - 2, time_pads)
    return {"pads": [pair[side] for side in (0, 1) for pair in pads], "auto_pad": None}


def _exclude_padding_from_mean(
    builder: StepBuilder, node: Node, stream: Stream, sliding: SlidingAxis, span: int
) -> Stream:
    """Rescale the first means of `stream`, which counted the padding."""
    starts = np.arange(divide_rounding_up(sliding.pads[0], sliding.stride) + 1) * sliding.stride
    is_signal = starts[:, None] + np.arange(0, span, sliding.dilation) >= sliding.pads[0]
    axis = stream.layout.time_axis
    gains = (1 / is_signal.mean(1)).reshape(replace_item([1] * len(stream.layout.axes), axis, -1))
    positional = make_periodic(
        builder, builder.emit_constant(gains, get_dtype(node.inputs[0])), axis, 1
    )

    def read(start: int, length: int) -> Value:
        indices = np.arange(start, start + length)
        gain = read_positional(builder, node, positional, stream.layout, stream.count, indices)
        return builder.emit_op("Mul", stream.read(start, length), gain)

    return replace(stream, read=cache(read))


def rewrite_convolution(builder: StepBuilder, node: Node) -> list[Rewritten]:
    """Rewrite a Conv or a pooling operator."""
    if not _slides_along_time(node):
        return rewrite_framewise(builder, node)
    source = builder.get_stream(node, node.inputs[0])
    axis = source.layout.time_axis
    axes, span = _decode_window(node, axis)
    sliding = axes[axis - 2]
    divide_count(node, source.count, sliding.stride)
    parameters = builder.get_parameters(node, node.inputs[1:])
    attributes = _make_pad_attributes(axes, axis, (0, 0))
    layout = _get_result_layout(node, source)

    def emit_node(window: Value, length: int) -> Value:
        shapes = [layout.get_shape(length)]
        return builder.copy_node(node, [window, *parameters], shapes, **attributes)[0]

    padded = pad_with_constant(
        builder, source, sliding.pads[0], -np.inf if node.op == "MaxPool" else 0
    )
    stream = slide_window(node, padded, layout, emit_node, span=span, stride=sliding.stride)
    if node.op == "AveragePool" and sliding.pads[0] and not node.attrs.get("count_include_pad"):
        stream = _exclude_padding_from_mean(builder, node, stream, sliding, span)
    return [builder.evaluate_stream(stream)]


def rewrite_transposed_convolution(builder: StepBuilder, node: Node) -> list[Rewritten]:
    """The node is run on every input that overlaps the requested outputs, and crops the rest."""
    if not _slides_along_time(node):
        return rewrite_framewise(builder, node)
    source = builder.get_stream(node, node.inputs[0])
    axis = source.layout.time_axis
    axes, span = _decode_window(node, axis)
    stride = axes[axis - 2].stride
    crop = axes[axis - 2].pads[0]
    parameters = builder.get_parameters(node, node.inputs[1:])
    layout = _get_result_layout(node, source)

    def get_first_input(index: int) -> int:
        return min(divide_rounding_up(index + crop - span + 1, stride), (index + crop) // stride)

    @cache
    def read(start: int, length: int) -> Value:
        first = get_first_input(start)
        size = (start + length - 1 + crop) // stride + 1 - first
        begin = start + crop - first * stride
        end = (size - 1) * stride + span - begin - length
        attributes = _make_pad_attributes(axes, axis, (begin, max(end, 0)))
        extra = replace_item((x.output_padding for x in axes), axis - 2, max(-end, 0))
        inputs = builder.read_padded(source, first, size), *parameters
        shapes = [layout.get_shape(length)]
        return builder.copy_node(node, inputs, shapes, output_padding=extra, **attributes)[0]

    stream = Stream(
        layout,
        source.count * stride,
        source.delay * stride + crop,
        read,
        lambda index: source.get_ready_step(max(0, get_first_input(index))),
        depth=source.depth + 1,
    )
    return [builder.evaluate_stream(stream)]


def rewrite_resize(builder: StepBuilder, node: Node) -> list[Rewritten]:
    """Along time, a Resize must repeat each element a whole number of times."""
    if not _slides_along_time(node):
        return rewrite_framewise(builder, node)
    source = builder.get_stream(node, node.inputs[0])
    axis = source.layout.time_axis
    scales = get_resize_scales(node)
    rounding = (
        node.attrs.get("coordinate_transformation_mode", "half_pixel").removeprefix("pytorch_"),
        node.attrs.get("nearest_mode", "round_prefer_floor").partition("_")[0],
    )
    is_repetition = rounding in (("asymmetric", "floor"), ("half_pixel", "round"))
    if (
        not (scales and scales[axis].is_integer() and is_repetition)
        or node.attrs.get("mode", "nearest") != "nearest"
    ):
        reason = "resizes time by other means than repeating each element"
        raise NotStreamableError(
            node, reason, "use the mode 'nearest' and a constant integer scale"
        )
    factor = int(scales[axis])
    parameters = builder.get_parameters(node, node.inputs[1:])
    layout = _get_result_layout(node, source)

    @cache
    def read(start: int, length: int) -> Value:
        first, offset = divmod(start, factor)
        size = divide_rounding_up(offset + length, factor)
        inputs = source.read(first, size), *parameters
        (repeated,) = builder.copy_node(node, inputs, [layout.get_shape(size * factor)])
        return builder.slice_value(repeated, axis, offset, length)

    stream = Stream(
        layout,
        source.count * factor,
        source.delay * factor,
        read,
        lambda index: source.get_ready_step(index // factor),
        depth=source.depth + 1,
    )
    return [builder.evaluate_stream(stream)]
