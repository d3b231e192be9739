"""Emits a filter bank, which reads the previous stage's rows from shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import override

import numpy as np

from ....ir.fft_spec import ElementFormat
from ....ir.interpreter import Array
from ....ir.stages import FilterBank
from ...planning.plan import AccessPattern, Plan, Workload, should_unroll_bank
from ...scheduling.access import group_stores, is_interleaved
from ...scheduling.axis_passes import FftOperand
from ..fft.accessors import Storer, Write, select_shared_pitch
from ..fft.sweep import iterate_items
from ..index import Index, to_index
from ..operands import make_storer, map_results
from ..rows import BlockRows
from ..values import Complex, Real, format_literal
from ..writer import WARP_SIZE, KernelWriter
from .base import StageEmitter

type _GetOutput = Callable[[Index, Index, int], Real]
"""Takes a row, a thread's column and the filter of column 0, and returns that thread's output."""


def find_bands(matrix: Array) -> tuple[Array, Array]:
    """Returns each filter's first pair of bins, and the number of pairs that it spans."""
    is_nonzero = matrix != 0
    first = is_nonzero.argmax(axis=1) // 2
    last = (matrix.shape[1] - 1 - is_nonzero[:, ::-1].argmax(axis=1)) // 2
    return first, np.where(is_nonzero.any(axis=1), last - first + 1, 1)


@dataclass(frozen=True)
class SharedBank:
    """A filter bank whose input rows begin `start` floats into the tile."""

    code: KernelWriter
    plan: Plan
    matrix: Array
    start: int

    @property
    def _input_pitch(self) -> int:
        return select_shared_pitch(self.plan, self.matrix.shape[1], ElementFormat.REAL)

    @property
    def _output_start(self) -> int:
        return self.start + self.plan.rows * self._input_pitch

    @property
    def _output_pitch(self) -> int:
        """Odd, to avoid bank conflicts between rows."""
        return len(self.matrix) | 1

    @property
    def _is_unrolled(self) -> bool:
        return should_unroll_bank(self.plan.rows, int(np.count_nonzero(self.matrix)))

    @property
    def end(self) -> int:
        """The first float after its input, and after any outputs that it keeps in the tile."""
        return (
            self._output_start
            + 2 * math.ceil(self.plan.rows * self._output_pitch / 2) * self._is_unrolled
        )

    @property
    def threads_per_row(self) -> int:
        return min(len(self.matrix), max(1, self.code.threads // self.plan.rows))

    def _get_input_pointer(self, row: Index) -> str:
        return f"tile + {row * self._input_pitch + self.start}"

    def make_input_storer(self) -> Storer:
        """The bank loads pairs, so an odd last bin is followed by a zero."""
        code = self.code
        bin_count = self.matrix.shape[1]
        code.reserve_shared(self.end)

        def open_row(row: Index) -> Write:
            pointer = code.define_variable(self._get_input_pointer(row))

            def write_bin(index: Index, value: Complex) -> None:
                with code.open_if(index < bin_count):
                    code.add_line(f"{pointer}[{index}] = {value.re};")
                with code.open_if(bin_count % 2 == 1 and index.is_equal_to(bin_count - 1)):
                    code.add_line(f"{pointer}[{bin_count}] = 0.0f;")

            return write_bin

        return Storer(open_row, is_shared=True)

    def _compute_banded_output(self, row: Index, column: Index, first_filter: int) -> Real:
        """Adjacent threads take adjacent filters, and all loop over the widest of their bands."""
        code = self.code
        filter_count, bin_count = self.matrix.shape
        first_pairs, widths = find_bands(self.matrix)
        weights = np.pad(self.matrix, ((0, 0), (0, bin_count % 2))).reshape(filter_count, -1, 2)
        filters = np.minimum(np.arange(self.threads_per_row) + first_filter, filter_count - 1)
        width = int(widths[filters].max())
        starts = np.minimum(first_pairs[filters], weights.shape[1] - width)
        weight_table = code.add_table(weights[filters, starts + np.arange(width)[:, None]])
        offset_table = code.add_table((2 * starts).astype(np.int32).view(np.float32))
        band = code.define_variable(
            f"{self._get_input_pointer(row)} + __float_as_int({offset_table}[{column}])"
        )
        total = code.define_variable("0.0f", "float")
        with code.open_loop(0, width, unroll=8) as pair:
            weight = code.load_complex(weight_table, pair * self.threads_per_row + column)
            bins = code.load_complex(band, pair)
            code.add_line(f"{total} = {total} + {bins.re * weight.re} + {bins.im * weight.im};")
        return code.wrap_real(total)

    def _emit_unrolled_filters(self, row: Index, filters: Array) -> None:
        code = self.code
        pointer = code.define_variable(self._get_input_pointer(row))
        bins: dict[int, Real] = {}
        for pair in np.unique(np.nonzero(self.matrix[filters])[1] // 2).tolist():
            values = code.load_complex(pointer, to_index(pair))
            bins |= {2 * pair: values.re, 2 * pair + 1: values.im}
        totals = dict.fromkeys(filters.tolist(), "0.0f")
        for index in totals:
            for k in np.flatnonzero(weights := self.matrix[index]).tolist():
                totals[index] = code.define_variable(
                    f"fmaf({bins[k]}, {format_literal(weights[k])}, {totals[index]})"
                )
        for index, total in totals.items():
            code.add_line(
                f"tile[{row * self._output_pitch + self._output_start + index}] = {total};"
            )

    def _emit_unrolled_bank(self) -> None:
        """Each warp applies some filters to 32 rows, with literal weights and one load per bin."""
        code = self.code
        warp_count = code.threads // WARP_SIZE
        cumulative_cost = np.cumsum(np.count_nonzero(self.matrix, axis=1) + 1)
        warp_of_filter = (cumulative_cost - 1) * warp_count // cumulative_cost[-1]
        with (
            code.open_loop(code.thread % WARP_SIZE, self.plan.rows, WARP_SIZE, unroll=1) as row,
            code.open_scope(f"switch ({code.thread // WARP_SIZE})"),
        ):
            for warp in range(warp_count):
                with code.open_scope(f"case {warp}:"):
                    self._emit_unrolled_filters(row, np.flatnonzero(warp_of_filter == warp))
                    code.add_line("break;")
        code.add_barrier()

    def _load_unrolled_output(self, row: Index, column: Index, first_filter: int) -> Real:
        index = (column + first_filter).clamp_to(len(self.matrix) - 1)
        return self.code.load_real(
            f"tile + {row * self._output_pitch + self._output_start + index}"
        )

    def iterate_outputs(
        self, storer: Storer
    ) -> Iterator[tuple[Index, Index, Iterator[tuple[Index, Complex]]]]:
        """Yields each thread's row, column and outputs. Indices past the end repeat the last."""
        get_output: _GetOutput = self._compute_banded_output
        if self._is_unrolled:
            self._emit_unrolled_bank()
            get_output = self._load_unrolled_output
        starts = range(0, len(self.matrix), self.threads_per_row)
        for is_active, row, column in iterate_items(
            self.code, self.plan.rows, self.threads_per_row, storer.interleaved
        ):
            with self.code.open_if(is_active), self.code.open_if(storer.has_row(row)):
                yield (
                    row,
                    column,
                    ((column + i, Complex.from_real(get_output(row, column, i))) for i in starts),
                )


def _tee_storers(code: KernelWriter, to_global: Storer, to_shared: Storer) -> Storer:
    def open_row(row: Index) -> Write:
        write_global = to_global.open_row(row)
        write_shared = to_shared.open_row(row)

        def write_both(index: Index, value: Complex) -> None:
            with code.open_if(to_global.has_row(row)):
                write_global(index, value)
            write_shared(index, value)

        return write_both

    return replace(to_shared, open_row=open_row, interleaved=to_global.interleaved)


class FilterBankEmitter(StageEmitter):
    def __init__(self, stage: FilterBank, producer: StageEmitter) -> None:
        super().__init__(
            FftOperand(stage.axis, stage.filter_count, ElementFormat.REAL), stage.stores
        )
        self._stage = stage
        self._producer = producer

    @override
    def adjust_workload(self, workload: Workload) -> Workload:
        weight_count = workload.bank_weight_count + int(np.count_nonzero(self._stage.matrix))
        return replace(
            workload,
            target=AccessPattern(0, workload.target.interleaved),
            bank_weight_count=weight_count,
        )

    def _allocate_bank(self, code: KernelWriter, plan: Plan) -> SharedBank:
        producer = self._producer
        start = (
            producer._allocate_bank(code, plan).end
            if isinstance(producer, FilterBankEmitter)
            else 0
        )
        return SharedBank(code, plan, self._stage.matrix, start)

    def emit_input(self, rows: BlockRows, plan: Plan) -> SharedBank:
        """Emits the previous stage, with its own stores, into this bank's shared memory."""
        producer = self._producer
        bank = self._allocate_bank(rows.code, plan)
        storer = map_results(rows, bank.make_input_storer(), self._stage.values, producer.output)
        if producer.stores:
            interleaved = is_interleaved(
                rows.code.builder, group_stores(producer.stores), producer.output, rows.batch[-1:]
            )
            storer = _tee_storers(
                rows.code, make_storer(rows, producer.stores, producer.output, interleaved), storer
            )
        producer.emit_rows(rows, plan, storer)
        return bank

    @override
    def emit_rows(self, rows: BlockRows, plan: Plan, storer: Storer) -> None:
        for row, _, outputs in self.emit_input(rows, plan).iterate_outputs(storer):
            write = storer.open_row(row)
            for index, value in outputs:
                write(index, value)
        if storer.is_shared:
            rows.code.add_barrier()
