"""Emits framing and overlap-add as standard operators, without a constant index table."""

import math

from ...graph.dims import Dim, get_dim_lower_bound, make_max_dim
from ...graph.labeled_value import BIN, FRAME, PART, SAMPLE, LabeledValue
from ..heuristics import MAX_FRAMING_SLICES
from .emitter import Emitter, get_batch_labels

_BLOCK = -5
"""Labels the axis that counts the hop-sized blocks of a frame."""


def _arrange_signal(emitter: Emitter, signal: LabeledValue) -> LabeledValue:
    parts = [PART] if PART in signal.labels else []
    return emitter.arrange_axes(signal, [*get_batch_labels(signal, SAMPLE), SAMPLE, *parts])


def emit_blocks(
    emitter: Emitter, signal: LabeledValue, length: int, hop: int, min_count: int = 0
) -> LabeledValue:
    """Split `signal` into the FRAMEs of `hop` samples that frames of `length` samples overlap.

    The signal is zero-padded to at least `min_count` such blocks.
    """
    count = (signal.get_extent(SAMPLE) - length) // hop + math.ceil(length / hop)
    padding = -length % hop
    if min_count and get_dim_lower_bound(count) < min_count:
        count = make_max_dim(count, min_count)
        padding = min_count * hop
    if not isinstance(count, int):
        padded = emitter.pad_axis(signal, SAMPLE, 0, padding)
        signal = emitter.slice_axis(padded, SAMPLE, 0, count * hop)
    signal = _arrange_signal(emitter, emitter.resize_axis(signal, SAMPLE, count * hop))
    blocks = signal.split_axis(SAMPLE, {FRAME: count, BIN: hop})
    return blocks.replace_value(emitter.reshape_value(signal.value, blocks.shape))


def emit_frames(emitter: Emitter, signal: LabeledValue, length: Dim, hop: Dim) -> LabeledValue:
    """Map SAMPLE to FRAME and BIN.

    Frames start one hop long. Each round concatenates every frame with the frames that follow it.
    """
    if not (isinstance(length, int) and isinstance(hop, int)):
        count = (signal.get_extent(SAMPLE) - length) // hop + 1
        return gather_frames(emitter, signal, length, hop, count)
    if signal.get_extent(SAMPLE) == length:
        return signal.relabel_axes({SAMPLE: BIN})
    frames = emit_blocks(emitter, signal, length, hop)
    width = 1  # In hops.
    while width * hop < length:
        new_width = min(math.ceil(length / hop), width * MAX_FRAMING_SLICES)
        count = frames.get_extent(FRAME) - (new_width - width)
        slices = []
        for offset in range(0, new_width, width):
            first = min(offset, new_width - width)  # The last slice may overlap the previous one.
            shifted = emitter.slice_axis(frames, FRAME, first, count + first)
            stop = min(width * hop, length - first * hop)
            slices.append(emitter.slice_axis(shifted, BIN, (offset - first) * hop, stop))
        frames = emitter.concat_tensors(slices, BIN)
        width = new_width
    return emitter.slice_axis(frames, BIN, 0, length)


def gather_frames(
    emitter: Emitter, signal: LabeledValue, length: Dim, hop: Dim, count: Dim
) -> LabeledValue:
    """Map SAMPLE to `count` FRAMEs and BIN by a Gather, which accepts any dynamic size."""
    signal = _arrange_signal(emitter, signal)
    frame_indices = emitter.reshape_value(emitter.emit_range(count), (count, 1))
    starts = emitter.emit_op("Mul", frame_indices, [hop])
    indices = emitter.emit_op("Add", starts, emitter.emit_range(length))
    frames = signal.split_axis(SAMPLE, {FRAME: count, BIN: length})
    axis = signal.labels.index(SAMPLE)
    value = emitter.emit_op("Gather", signal.value, indices, axis=axis, shape=frames.shape)
    return frames.replace_value(value)


def emit_overlap_add(
    emitter: Emitter, frames: LabeledValue, hop: int, begin: int, count: Dim
) -> LabeledValue:
    """Map FRAME and BIN to SAMPLE, and keep `count` samples from index `begin`.

    Row k holds block k of every frame. Padding the rows and reshaping them to be one hop shorter
    shifts row k by k hops, so the sum of the rows is the signal.
    """
    batch = get_batch_labels(frames, FRAME, BIN)
    batch_shape = tuple(map(frames.get_extent, batch))
    frame_count = frames.get_extent(FRAME)
    length = frames.get_extent(BIN)
    assert isinstance(length, int)
    block_count = math.ceil(length / hop)
    frames = emitter.resize_axis(frames, BIN, block_count * hop)
    if block_count == 1 or frame_count == 1:
        shape = *batch_shape, frame_count * block_count * hop
        total = emitter.arrange_value(frames, [*batch, FRAME, BIN], shape)
    else:
        blocks = frames.split_axis(BIN, {_BLOCK: block_count, BIN: hop})
        rows = emitter.arrange_axes(blocks, [*batch, _BLOCK, FRAME, BIN])
        rows = emitter.pad_axis(rows, FRAME, 0, block_count)
        shape = *batch_shape, block_count * (frame_count + block_count) * hop
        flat = LabeledValue.from_labels(emitter.reshape_value(rows.value, shape), (*batch, SAMPLE))
        width = (frame_count + block_count - 1) * hop
        flat = emitter.slice_axis(flat, SAMPLE, 0, block_count * width)
        skewed = emitter.reshape_value(flat.value, (*batch_shape, block_count, width))
        shape = *batch_shape, width
        total = emitter.emit_op("ReduceSum", skewed, [len(batch)], keepdims=0, shape=shape)
    signal = emitter.resize_axis(
        LabeledValue.from_labels(total, (*batch, SAMPLE)), SAMPLE, begin + count
    )
    return emitter.slice_axis(signal, SAMPLE, begin, begin + count)
