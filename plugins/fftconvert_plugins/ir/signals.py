"""Expressions for the layouts of signal processing: padding, windows, symmetry and overlap-add."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..symbolic.integers import (
    Int,
    make_and,
    make_coordinate,
    make_in_range,
    make_max,
    make_min,
    make_or,
    make_select,
    to_int,
)
from ..symbolic.node import TRUE, Expr, Op
from .expr import (
    ZERO,
    Load,
    Table,
    apply_op,
    make_load,
    make_reduction,
    make_table,
    make_where,
    to_real,
)
from .fft_spec import StoredRange


def read_padded(
    read: Callable[[Int], Expr], index: Int, length: Int, mode: str, fill: Expr = ZERO
) -> Expr:
    """`index` may lie outside the axis: for "reflect" and "wrap", by less than `length`."""
    match mode:
        case "reflect":
            below, above = -index, 2 * length - 2 - index
        case "edge":
            below, above = to_int(0), length - 1
        case "wrap":
            below, above = index + length, index - length
        case _:
            return make_where(make_in_range(index, 0, length), read(index), fill)
    return read(make_select(index < 0, below, make_select(index < length, index, above)))


def apply_window(value: Expr, index: Int, window: ArrayLike) -> Expr:
    """Multiplies by `window[index]`. Samples under its leading and trailing zeros are not read."""
    weights = np.asarray(window, np.float64)
    if (weights == weights[0]).all():
        return apply_op(Op.MUL, value, float(weights[0]))
    first, last = np.flatnonzero(weights)[[0, -1]].tolist()
    # Samples load in pairs, so the range is rounded outward. A Hann window then needs no condition.
    in_window = make_in_range(index, first // 2 * 2, last // 2 * 2 + 2)
    return make_where(
        in_window, apply_op(Op.MUL, value, make_load(make_table(weights), index)), ZERO
    )


def match_window(value: Expr) -> tuple[Expr, Expr, Load] | None:
    """Splits a result of `apply_window` into its range condition, its sample and its weight."""
    is_padded = value.op == Op.WHERE and value.args[2] == ZERO
    in_window, value = value.args[:2] if is_padded else (TRUE, value)
    weight = value.args[1] if value.op == Op.MUL else None
    if isinstance(weight, Load) and isinstance(weight.source, Table):
        return in_window, value.args[0], weight
    return None


def make_root_of_unity(exponent: Int, period: Int, sign: int) -> tuple[Expr, Expr]:
    """Returns exp(sign 2 pi i exponent / period), for an `exponent` that is not negative.

    The exponent is reduced as an integer, so the angle is accurate and at most pi in magnitude.
    """
    reduced = (exponent + period // 2) % period - period // 2
    step = apply_op(Op.DIV, sign * 2 * math.pi, to_real(period))
    angle = apply_op(Op.MUL, to_real(reduced), step)
    return apply_op(Op.COS, angle), apply_op(Op.SIN, angle)


def mirror_index(index: Sequence[Int], lengths: Mapping[int, Int]) -> list[Int]:
    """Negates `index` modulo the length, on each axis in `lengths`."""
    return [
        make_select(position < 1, to_int(0), lengths[axis] - position)
        if axis in lengths
        else position
        for axis, position in enumerate(index)
    ]


def locate_conjugate_bin(
    index: Sequence[Int], lengths: Mapping[int, Int]
) -> tuple[Expr, list[Int]]:
    """Returns whether a bin of a one-sided spectrum has a conjugate in the other half, and where.

    The last axis in `lengths` is the one-sided one.
    """
    *_, (axis, length) = lengths.items()
    conjugate = mirror_index(index, lengths)
    conjugate[axis] = length - index[axis]
    return make_in_range(index[axis], 1, (length + 1) // 2), conjugate


def locate_stored_index(index: Int, stored: StoredRange) -> tuple[Expr, Int]:
    """Returns whether memory stores the element at `index`, and at which index."""
    if stored.count == stored.length:
        return TRUE, index
    in_head = index < stored.head
    if not stored.tail:
        return in_head, index
    is_stored = make_or(in_head, index >= stored.length - stored.tail)
    return is_stored, make_select(in_head, index, index - (stored.length - stored.count))


def sum_overlapping_frames(
    read: Callable[[Int, Int], Expr],
    sample: Int,
    frame_count: Int,
    frame_length: int,
    hop: int,
    name: int,
) -> Expr:
    """Overlap-add at `sample`. `read` takes a frame and an index in it; `name` must be unused."""
    lag = make_coordinate(name, (frame_length - 1) // hop + 1)
    frame = sample // hop - lag
    index = sample % hop + lag * hop
    exists = make_and(make_in_range(frame, 0, frame_count), index < frame_length)
    return make_reduction(Op.ADD, lag, make_where(exists, read(frame, index), ZERO))


def make_envelope(
    frame: Sequence[float], hop: int, sample: Int, frame_count: Int, name: int
) -> Expr:
    """The overlap-add of `frame_count` copies of `frame`. Its interior has the period `hop`."""
    weights = make_table(frame)
    period = np.pad(frame, (0, -len(frame) % hop)).reshape(-1, hop).sum(axis=0)
    edge_value = sum_overlapping_frames(
        lambda _, index: make_load(weights, index), sample, frame_count, len(frame), hop, name
    )
    is_interior = make_in_range(sample // hop, (len(frame) - 1) // hop, frame_count)
    return make_where(is_interior, make_load(make_table(period), sample % hop), edge_value)


def broadcast_index(index: Int, extent: Int) -> Int:
    """Returns 0 where `extent` is 1 at run time, and `index` elsewhere."""
    return index * make_max(make_min(extent - 1, to_int(1)), to_int(0))
