"""Streams that shift, subsample or pad another stream along time, with no state of their own."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from ...graph.ir import Array, Node, Value, get_dtype, get_known_shape
from .builder import StepBuilder
from .layout import Layout, replace_item
from .values import ChunkSizeError, Static, Stream

_MAX_SLICED_STEPS = 4
"""Up to this many initial steps are padded by slices, which fuse. More use an index table."""


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def divide_count(node: Node, count: int, stride: int) -> int:
    if count % stride:
        raise ChunkSizeError(node, stride // math.gcd(count, stride))
    return count // stride


def slide_window(
    node: Node,
    source: Stream,
    layout: Layout,
    emit_window: Callable[[Value, int], Value],
    *,
    span: int = 1,
    stride: int = 1,
    offset: int = 0,
    ignored_count: int = 0,
) -> Stream:
    """Return the stream whose element j depends on `span` elements from `offset + j * stride`.

    `emit_window` maps elements of `source` to a given number of result elements. The first
    `ignored_count` elements of each span have zero weight.
    """

    @cache
    def read(start: int, length: int) -> Value:
        window = source.read(offset + start * stride, (length - 1) * stride + span)
        return emit_window(window, length)

    return Stream(
        layout,
        divide_count(node, source.count, stride),
        divide_rounding_up(source.delay + offset + span - stride, stride),
        read,
        lambda index: source.get_ready_step(offset + index * stride + ignored_count),
        depth=source.depth + 1,
    )


def _shift_stream(source: Stream, amount: int, read: Callable[[int, int], Value]) -> Stream:
    """Return `source` after `amount` new elements, which `read` provides."""
    return replace(
        source,
        delay=source.delay - amount,
        read=cache(read),
        get_ready_step=lambda index: source.get_ready_step(max(0, index - amount)),
        is_zero_padded=False,
        depth=source.depth + 1,
    )


def pad_with_constant(
    builder: StepBuilder, source: Stream, amount: int, fill: Value | float = 0
) -> Stream:
    if not amount:
        return source

    def read(start: int, length: int) -> Value:
        return builder.read_padded(source, start - amount, length, fill)

    is_zero = not isinstance(fill, Value) and fill == 0
    return replace(_shift_stream(source, amount, read), is_zero_padded=is_zero)


def _gather_by_slices(builder: StepBuilder, value: Value, axis: int, indices: Array) -> Value:
    """Emit a Gather as one Slice for each run of ascending, descending or equal `indices`."""
    pieces = []
    position = 0
    while position < len(indices):
        first = int(indices[position])
        steps = np.diff(indices[position:])
        step = int(steps[0]) if len(steps) and abs(steps[0]) <= 1 else 1
        size = 1 + sum(1 for _ in itertools.takewhile(step.__eq__, steps.tolist()))
        extents = replace_item(get_known_shape(value), axis, size)
        if step == 0:
            piece = builder.expand_value(builder.slice_value(value, axis, first, 1), extents)
        else:
            stop = first + size * step
            bounds = [first], [stop if stop >= 0 else -(2**62)], [axis], [step]
            piece = builder.emit_op("Slice", value, *bounds, shape=extents)
        pieces.append(piece)
        position += size
    return builder.concat_values(pieces, axis)


def _gather_by_step(
    builder: StepBuilder, layout: Layout, value: Value, table: Array, steady: Value
) -> Value:
    """Gather `value` along time at `table[k]` in step k. Its last entry gathers `steady`."""
    axis = layout.time_axis
    steps = [step for step, indices in enumerate(table) if (indices != table[-1]).any()]
    if len(steps) <= _MAX_SLICED_STEPS:
        cases = {step: _gather_by_slices(builder, value, axis, table[step]) for step in steps}
        return builder.select_by_step(layout, cases, steady)
    indices = builder.expand_value(builder.look_up_step(layout, table), get_known_shape(steady))
    return builder.emit_op(
        "GatherElements", value, indices, axis=axis, shape=get_known_shape(steady)
    )


def _get_source_indices(source: Stream, start: int, length: int) -> tuple[Array, Array]:
    """Return each step's offset and time indices, up to the first step with no negative index."""
    step_count = max(0, divide_rounding_up(-start, source.count)) + 1
    offsets = np.arange(step_count)[:, None] * source.count + start
    return offsets, offsets + np.arange(length)


def pad_with_samples(builder: StepBuilder, source: Stream, amount: int, mode: str) -> Stream:
    """Pad the start of `source` in the `mode` "reflect" or "edge"."""
    is_reflected = mode == "reflect"

    def read(start: int, length: int) -> Value:
        start -= amount
        size = source.count - source.delay - start  # Up to the newest element.
        offsets, indices = _get_source_indices(source, start, length)
        padded = np.abs(indices) if is_reflected else np.maximum(indices, 0)
        table = np.where(indices < -amount, indices, padded) - offsets
        window = source.read(start, size)
        steady = builder.slice_value(window, source.layout.time_axis, 0, length)
        return _gather_by_step(builder, source.layout, window, table.clip(0, size - 1), steady)

    def get_ready_step(index: int) -> int:
        if index >= amount:
            return source.get_ready_step(index - amount)
        newest = amount - index if is_reflected else 0
        return max(source.get_ready_step(0), (newest + source.delay) // source.count)

    return replace(_shift_stream(source, amount, read), get_ready_step=get_ready_step)


def pad_with_tensor(builder: StepBuilder, source: Stream, head: Static) -> Stream:
    """Return the concatenation of `head` and `source` along time."""
    axis = source.layout.time_axis
    amount = get_known_shape(head.value)[axis]
    assert isinstance(amount, int)

    def read(start: int, length: int) -> Value:
        if amount == 1:
            return builder.read_padded(source, start - 1, length, head.value)
        offsets, indices = _get_source_indices(source, start - amount, length)
        is_head = (indices < 0) & (indices >= -amount)
        table = amount + np.where(is_head, indices, indices - offsets)
        window = source.read(start - amount, length)
        joined = builder.concat_values([head.value, window], axis)
        return _gather_by_step(builder, source.layout, joined, table, window)

    def get_ready_step(index: int) -> int:
        head_step = head.ready_step if index < amount else 0
        return max(head_step, source.get_ready_step(max(0, index - amount)))

    return replace(_shift_stream(source, amount, read), get_ready_step=get_ready_step)


def latch_start(builder: StepBuilder, source: Stream, length: int) -> Static:
    """Return the first `length` elements of `source`, which a state keeps for later steps."""
    step = max(source.get_ready_step(0), (length - 1 + source.delay) // source.count)
    window = source.read(-step * source.count, length)
    kept, set_kept = builder.add_state("start", get_dtype(window), source.layout, length)
    value = builder.select_by_step(source.layout, {step: window}, kept)
    set_kept(value)
    return Static(value, step)
