"""Bluestein's algorithm: a pass of dynamic length n as a convolution of one static length.

With the chirp c(t) = exp(sign pi i t^2 / n), the factor exp(sign 2 pi i a b / n) of the DFT is
c(a) c(b) conj(c(b - a)). So the DFT is c times the convolution of c x with conj(c). A circular one
equals it if its length is at least the number of inputs plus the number of outputs, less one.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...ir.expr import RESULT, ZERO, apply_op, make_load, make_table, make_where, multiply_complex
from ...ir.fft_spec import FftKind
from ...ir.signals import make_root_of_unity
from ...ir.stages import Transform, make_dense_stores
from ...symbolic.evaluation import evaluate
from ...symbolic.integers import (
    Int,
    make_coordinate,
    make_select,
    to_int,
)
from ...symbolic.node import Expr, Op
from ..scheduling.dynamic_passes import DynamicPass, KeptRange
from .ladder import list_ladder_lengths, make_bounded_less


def _count_kept(axis_pass: DynamicPass, length: int) -> tuple[int, int]:
    """Returns the numbers of input and output positions at one `length`."""

    def count_positions(kept: KeptRange, is_one_sided: bool) -> int:
        if kept.head is not None:
            return kept.head + kept.tail
        return length // 2 + 1 if is_one_sided else length

    return (
        count_positions(axis_pass.input, axis_pass.kind is FftKind.C2R),
        count_positions(axis_pass.output, axis_pass.kind is FftKind.R2C),
    )


@dataclass(frozen=True)
class BluesteinRung:
    """Computes `axis_pass` at every one of `lengths` by a convolution of `point_count` points.

    For each length it needs a row of constants: the spectrum of conj(c), and then c itself.
    """

    axis_pass: DynamicPass
    lengths: range
    point_count: int

    @property
    def _counts(self) -> tuple[int, int]:
        return _count_kept(self.axis_pass, self.lengths[-1])

    @property
    def _chirp_origin(self) -> int:
        """The index of c(0) in a row."""
        return self.point_count + max(self.axis_pass.input.tail, self.axis_pass.output.tail)

    @property
    def row_size(self) -> int:
        """In floats."""
        return 2 * (self._chirp_origin + self._chirp_count)

    @property
    def _chirp_count(self) -> int:
        """The number of indices from 0 up at which the chirp is needed."""
        input_count, output_count = self._counts
        return max(
            input_count - self.axis_pass.input.tail, output_count - self.axis_pass.output.tail
        )

    def _make_chirp(self, index: Int, length: Int, sign: int = 1) -> tuple[Expr, Expr]:
        return make_root_of_unity(index * index, 2 * length, sign * self.axis_pass.sign)

    def _make_filter(self, index: Int, length: Int) -> tuple[Expr, ...]:
        """Returns conj(c) with its negative lags at the end, and the inverse transform's scale."""
        lag = make_select(index < self._counts[1], index, index - self.point_count)
        shift = self.axis_pass.input.tail - self.axis_pass.output.tail
        chirp = self._make_chirp(lag + shift, length, -1)
        return tuple(apply_op(Op.DIV, part, self.point_count) for part in chirp)

    def tabulate_rows(self) -> tuple[Expr, Int]:
        """Returns a table with the row of each length, and the offset of the current one."""
        length = make_coordinate("length", len(self.lengths)) + self.lengths[0]
        index = make_coordinate("index", self.row_size)

        def tabulate_values(parts: Sequence[Expr], count: int) -> Any:
            grid = np.ogrid[: len(self.lengths), :count]
            re, im = evaluate(parts, {length - self.lengths[0]: grid[0], index: grid[1]})
            return np.broadcast_to(re + 1j * im, (len(self.lengths), count))

        spectra = np.fft.fft(tabulate_values(self._make_filter(index, length), self.point_count))
        chirp = self._make_chirp(index + self.point_count - self._chirp_origin, length)
        chirps = tabulate_values(chirp, self.row_size // 2 - self.point_count)
        rows = np.ascontiguousarray(np.hstack([spectra, chirps]), np.complex64)
        offset = (self.axis_pass.length - self.lengths[0]) * self.row_size
        return make_table(rows.view(np.float32)), offset

    def make_row_stage(self, buffer: int) -> Transform:
        """Returns a stage over `point_count` points that stores the current row in `buffer`."""
        length = self.axis_pass.length
        index = make_coordinate(0, self.point_count)
        chirp = self._make_chirp(index + self.point_count - self._chirp_origin, length)
        shape = (to_int(self.row_size // 2),)
        chirp_index = index + self.point_count
        stores = (
            *make_dense_stores(buffer, [index], shape, RESULT),
            *make_dense_stores(buffer, [chirp_index], shape, chirp, chirp_index < shape[0]),
        )
        values = self._make_filter(index, length)
        return Transform(values, FftKind.C2C, 0, (0,), (to_int(self.point_count),), stores)

    def make_stages(self, source: Expr, row_offset: Int) -> tuple[Transform, Transform]:
        """Returns the convolution, which loads the current row from `source` at `row_offset`."""
        axis_pass = self.axis_pass
        position = make_coordinate(axis_pass.axis, self.point_count)

        def load_constant(index: Int) -> tuple[Expr, ...]:
            return tuple(make_load(source, row_offset + 2 * index + part) for part in range(2))

        is_input, is_output = (
            make_bounded_less(position, kept.count, fewest, most)
            for kept, fewest, most in zip(
                (axis_pass.input, axis_pass.output),
                _count_kept(axis_pass, self.lengths[0]),
                self._counts,
                strict=True,
            )
        )
        samples = axis_pass.read_summands(position, is_input)
        input_chirp = load_constant(self._chirp_origin + position - axis_pass.input.tail)
        products = (
            multiply_complex(samples, input_chirp)
            if len(samples) == 2
            else [apply_op(Op.MUL, samples[0], part) for part in input_chirp]
        )
        values = tuple(make_where(is_input, product, ZERO) for product in products)
        output_chirp = load_constant(self._chirp_origin + position - axis_pass.output.tail)
        stores = axis_pass.write_result(position, is_output, multiply_complex(RESULT, output_chirp))
        filtered = multiply_complex(RESULT, load_constant(position))
        axes, lengths = (axis_pass.axis,), (to_int(self.point_count),)
        return (
            Transform(values, FftKind.C2C, 0, axes, lengths),
            Transform(filtered, FftKind.C2C, 1, axes, lengths, stores),
        )


def list_bluestein_rungs(axis_pass: DynamicPass, lengths: range) -> list[BluesteinRung]:
    """Divides `lengths` among the ladder's convolutions, each taking those that it just covers."""

    def count_points(length: int) -> int:
        input_count, output_count = _count_kept(axis_pass, length)
        tails = axis_pass.input.tail + axis_pass.output.tail
        return max(input_count + output_count - 1, max(input_count, output_count) + tails)

    rungs = []
    for point_count in list_ladder_lengths(count_points(lengths[0]), count_points(lengths[-1])):
        if count := bisect.bisect_right(lengths, point_count, key=count_points):
            rungs.append(BluesteinRung(axis_pass, lengths[:count], point_count))
            lengths = lengths[count:]
    return rungs
