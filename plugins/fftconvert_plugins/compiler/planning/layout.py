"""Assigns work items to threads, and pads the tile to avoid shared memory bank conflicts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.fft_spec import Fft1dSpec, FftKind
from .plan import Plan

_BANK_COUNT = 16
"""Shared memory serves 8-byte accesses half a warp at a time, from 16 banks of that width."""


def split_item[T: Any](
    item: T, row_count: int, threads_per_row: int, interleaved: bool
) -> tuple[T, T]:
    """Returns the row and the thread in that row. `item` is an `Index` or an array."""
    return (
        (item % row_count, item // row_count)
        if interleaved
        else (item // threads_per_row, item % threads_per_row)
    )


def count_copy_threads(row_count: int, length: int, block_threads: int) -> int:
    """Returns the threads per row of a copy between global and shared memory."""
    return min(length, max(32, block_threads // row_count))


def count_io_threads(spec: Fft1dSpec, radices: tuple[int, ...]) -> tuple[int, int]:
    """Returns the threads per row of the radix pass that loads, and of the one that stores."""
    point_count = math.prod(radices)
    outer = point_count // radices[0]
    inner = point_count // radices[-1]
    if spec.is_round_trip or point_count != spec.point_count:
        return outer, outer
    inner = (inner + 1) // 2 if spec.is_packed else inner
    return (inner, outer) if spec.kind is FftKind.C2R else (outer, inner)


@lru_cache(maxsize=4096)
def count_bank_conflicts(pitch: int, threads_per_row: int) -> float:
    """Returns the mean transactions per half-warp, for rows in natural order `pitch` apart."""
    items = np.arange(_BANK_COUNT * min(threads_per_row, _BANK_COUNT))
    row, column = split_item(items, 0, threads_per_row, interleaved=False)
    banks = ((row * pitch + column) % _BANK_COUNT).reshape(-1, _BANK_COUNT)
    return float(np.mean([np.bincount(half_warp).max() for half_warp in banks]))


def select_row_pitch(pair_count: int, threads_per_row: int = 1, max_pairs: float = math.inf) -> int:
    """Returns the distance in floats between rows of `pair_count` pairs in natural order."""
    pitches = [n for n in range(pair_count, pair_count + 8) if n <= max(max_pairs, pair_count | 1)]
    return 2 * min(pitches, key=lambda n: count_bank_conflicts(n, threads_per_row) + n / pair_count)


def _split_digits[T: Any](radices: tuple[int, ...], radix_pass: int, butterfly: T) -> dict[int, T]:
    """Returns a butterfly's index on each other axis. The innermost pass reverses their order."""
    other_axes = [axis for axis in range(len(radices)) if axis != radix_pass]
    digits = {}
    stride = 1
    for axis in other_axes if radix_pass == len(radices) - 1 else reversed(other_axes):
        digits[axis] = butterfly // stride % radices[axis]
        stride *= radices[axis]
    return digits


@dataclass(frozen=True)
class TileLayout:
    """`strides`, `pitch` and `size` count complex values."""

    radices: tuple[int, ...]
    strides: tuple[int, ...]
    pitch: int
    size: int

    def get_offset[T: Any](self, radix_pass: int, row: T, butterfly: T) -> T:
        offset: T = row * self.pitch
        for axis, digit in _split_digits(self.radices, radix_pass, butterfly).items():
            offset = offset + digit * self.strides[axis]
        return offset


def _list_padded_strides(plan: Plan) -> NDArray[Any]:
    """Returns the candidate layouts, each as its pitch followed by the stride of each axis."""
    strides = np.ones((1, 1), np.int64)
    for axis_count, radix in enumerate(reversed(plan.radices), 1):
        dense_size = math.prod(plan.radices[-axis_count:])
        is_single_row = axis_count == len(plan.radices) and plan.rows == 1
        padded = strides[:, :1] * radix + np.arange(1 if is_single_row else _BANK_COUNT)
        strides = np.column_stack([padded.ravel(), np.repeat(strides, padded.shape[1], axis=0)])
        max_size = dense_size * 1.07 + dense_size / plan.radices[-1] + 8
        fits = (
            strides[:, 0] * (plan.point_count // dense_size) * plan.rows * 8 <= plan.shared_budget
        )
        strides = strides[fits & (strides[:, 0] <= max_size)]
    return strides


@lru_cache(maxsize=256)
def select_tile_layout(plan: Plan, interleaved: tuple[bool, ...], is_packed: bool) -> TileLayout:
    """Simulates the first warps of each radix pass under every padding, and returns the best."""
    if len(plan.radices) == 1:
        return TileLayout(plan.radices, (1,), 0, 0)
    strides = _list_padded_strides(plan)
    sizes = strides[:, 0] * plan.rows
    costs = sizes / sizes.min()
    for radix_pass, radix in enumerate(plan.radices):
        threads_per_row = plan.point_count // radix
        if is_packed and radix_pass == len(plan.radices) - 1:
            threads_per_row = (threads_per_row + 1) // 2
        items = np.arange(min(plan.rows * threads_per_row, 160))
        indices = np.zeros((strides.shape[1], len(items)), np.int64)
        indices[0], butterfly = split_item(
            items, plan.rows, threads_per_row, interleaved[radix_pass]
        )
        for axis, digit in _split_digits(plan.radices, radix_pass, butterfly).items():
            indices[axis + 1] = digit
        half_warp_count = items[-1] // _BANK_COUNT + 1
        half_warps = np.arange(len(strides))[:, None] * half_warp_count + items // _BANK_COUNT
        hits = np.bincount(
            (half_warps * _BANK_COUNT + strides @ indices % _BANK_COUNT).ravel(),
            minlength=len(strides) * half_warp_count * _BANK_COUNT,
        )
        costs = costs + hits.reshape(len(strides), -1, _BANK_COUNT).max(axis=2).mean(axis=1)
    best = int(costs.argmin())
    pitch, *axis_strides = map(int, strides[best])
    return TileLayout(plan.radices, tuple(axis_strides), pitch, int(sizes[best]))
