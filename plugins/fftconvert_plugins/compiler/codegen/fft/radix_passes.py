"""Mixed-radix passes, in place on a tile of shared memory.

The tile has one axis for each radix. Analysis transforms them from first to last and leaves the
spectrum in digit-reversed order; synthesis goes back. The innermost pass's addresses undo the
reversal.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...factor import compute_roots
from ...planning.layout import TileLayout, select_tile_layout
from ...planning.plan import Plan
from ..index import Index
from ..values import Complex
from ..writer import KernelWriter
from .accessors import Filter, Loader, Storer
from .butterfly import apply_butterfly
from .spectrum import ComplexBins, RealBins
from .sweep import FinishItem, LoadItem, emit_sweep


class RadixPasses:
    _layout: TileLayout

    def __init__(
        self, code: KernelWriter, plan: Plan, loader: Loader, storer: Storer, *, is_packed: bool
    ) -> None:
        self._code = code
        self._plan = plan
        self._loader = loader
        self._storer = storer
        self._is_packed = is_packed
        self._innermost = len(plan.radices) - 1
        self._get_row_start: Callable[[Index], Index] | None = None

    def emit_analysis(self, sign: int) -> None:
        """Reads samples from the loader, and writes bins to the storer."""
        if self._loader.in_place:
            self._get_row_start, stride = self._loader.in_place
            radices = self._plan.radices
            strides = tuple(stride * math.prod(radices[axis + 1 :]) for axis in range(len(radices)))
            self._layout = TileLayout(radices, strides, pitch=0, size=0)
        else:
            self._allocate_tile(self._loader.interleaved, self._storer.interleaved)
        self._emit_outer_passes(sign, is_analysis=True)
        self._emit_innermost_pass(self._storer.interleaved, analysis_sign=sign)

    def emit_synthesis(self, sign: int) -> None:
        """Reads bins from the loader, and writes samples to the storer."""
        self._allocate_tile(self._storer.interleaved, self._loader.interleaved)
        self._emit_innermost_pass(self._loader.interleaved, synthesis_sign=sign)
        self._emit_outer_passes(sign, is_analysis=False)

    def emit_convolution(self, bin_filter: Filter) -> None:
        """Emits an analysis, `bin_filter` and a synthesis, all unscaled."""
        interleaved = bin_filter.interleaved if self._innermost else self._loader.interleaved
        self._allocate_tile(self._loader.interleaved, interleaved)
        self._emit_outer_passes(-1, is_analysis=True)
        self._emit_innermost_pass(
            interleaved, analysis_sign=-1, bin_filter=bin_filter, synthesis_sign=1
        )
        self._code.invalidate_tables()
        self._emit_outer_passes(1, is_analysis=False)

    def _allocate_tile(self, outer_interleaved: bool, innermost_interleaved: bool) -> None:
        interleaved = (outer_interleaved,) * self._innermost + (innermost_interleaved,)
        self._layout = select_tile_layout(self._plan, interleaved, self._is_packed)
        self._code.reserve_shared(2 * self._layout.size)

    def _list_tile_slots(self, radix_pass: int, row: Index, butterfly: Index) -> list[Index]:
        start = self._layout.get_offset(radix_pass, row, butterfly)
        start = self._code.define_index(
            start + self._get_row_start(row) if self._get_row_start else start
        )
        return [
            start + r * self._layout.strides[radix_pass]
            for r in range(self._plan.radices[radix_pass])
        ]

    def _read_tile(self, radix_pass: int, row: Index, butterfly: Index) -> list[Complex]:
        return [
            self._code.load_complex("tile", slot)
            for slot in self._list_tile_slots(radix_pass, row, butterfly)
        ]

    def _write_tile(
        self, radix_pass: int, row: Index, butterfly: Index, values: Sequence[Complex]
    ) -> None:
        for slot, value in zip(
            self._list_tile_slots(radix_pass, row, butterfly), values, strict=True
        ):
            self._code.add_line(f"store2(tile + {slot * 2}, {value.re}, {value.im});")

    def _list_sample_indices(self, column: Index) -> list[Index]:
        radix = self._plan.radices[0]
        return [column + r * (self._plan.point_count // radix) for r in range(radix)]

    def _store_samples(self, row: Index, column: Index, values: Sequence[Complex]) -> None:
        with self._code.open_if(self._storer.has_row(row)):
            write = self._storer.open_row(row)
            for index, value in zip(self._list_sample_indices(column), values, strict=False):
                write(index, value)

    def _apply_twiddles(
        self, radix_pass: int, column: Index, values: Sequence[Complex], sign: int
    ) -> list[Complex]:
        """Loads about 2 sqrt(radix) twiddles, and computes the others, since products cost less."""
        code = self._code
        radix = self._plan.radices[radix_pass]
        period = math.prod(self._plan.radices[radix_pass + 1 :])
        step = math.isqrt(radix - 1) + 1
        powers = [k for k in range(1, radix) if k < step or k % step == 0]
        table = code.add_table(compute_roots(np.outer(powers, np.arange(period)), radix * period))
        phase = code.define_index(column % period)
        twiddles = {k: code.load_complex(table, phase + i * period) for i, k in enumerate(powers)}
        results = [values[0]]
        for k in range(1, radix):
            twiddle = twiddles.get(k) or twiddles[k % step] * twiddles[k - k % step]
            results.append(values[k] * (twiddle if sign < 0 else twiddle.conjugate()))
        return results

    def _emit_outer_passes(self, sign: int, *, is_analysis: bool) -> None:
        for radix_pass in range(self._innermost)[:: 1 if is_analysis else -1]:
            self._emit_outer_pass(radix_pass, sign, is_analysis)

    def _emit_outer_pass(self, radix_pass: int, sign: int, is_analysis: bool) -> None:
        uses_loader = is_analysis and radix_pass == 0
        uses_storer = not is_analysis and radix_pass == 0

        def load_item(row: Index, column: Index) -> list[Complex]:
            if uses_loader:
                return self._loader.open_row(row)(self._list_sample_indices(column))
            return self._read_tile(radix_pass, row, column)

        def finish_item(row: Index, column: Index, values: Sequence[Complex]) -> None:
            if is_analysis:
                values = self._apply_twiddles(
                    radix_pass, column, apply_butterfly(values, sign), sign
                )
            else:
                values = apply_butterfly(
                    self._apply_twiddles(radix_pass, column, values, sign), sign
                )
            if uses_storer:
                self._store_samples(row, column, values)
            else:
                self._write_tile(radix_pass, row, column, values)

        threads_per_row = self._plan.point_count // self._plan.radices[radix_pass]
        interleaved = (self._loader if is_analysis else self._storer).interleaved
        self._emit_sweep(
            threads_per_row, interleaved, load_item, finish_item, uses_loader, uses_storer
        )

    def _emit_innermost_pass(
        self,
        interleaved: bool,
        *,
        analysis_sign: int = 0,
        bin_filter: Filter | None = None,
        synthesis_sign: int = 0,
    ) -> None:
        """A sign of 0 omits that direction."""
        code = self._code
        radix_pass = self._innermost
        radix = self._plan.radices[radix_pass]
        stride = self._plan.point_count // radix
        item_type = RealBins if self._is_packed else ComplexBins

        def load_item(row: Index, column: Index) -> list[Complex]:
            item = item_type(code, column, stride, radix)
            if not analysis_sign:
                return self._loader.open_row(row)([index for index, _ in item.bins])
            if radix_pass == 0:
                return self._loader.open_row(row)(self._list_sample_indices(column)) * len(
                    item.butterflies
                )
            return [
                v
                for butterfly, _ in item.butterflies
                for v in self._read_tile(radix_pass, row, butterfly)
            ]

        def finish_item(row: Index, column: Index, values: Sequence[Complex]) -> None:
            item = item_type(code, column, stride, radix)
            if analysis_sign:
                values = item.compute_bins(values, analysis_sign)
            if bin_filter:
                values = list(
                    map(bin_filter.open_row(row), (index for index, _ in item.bins), values)
                )
            if not synthesis_sign:
                with code.open_if(self._storer.has_row(row)):
                    write = self._storer.open_row(row)
                    for (index, exists), value in zip(item.bins, values, strict=True):
                        with code.open_if(exists):
                            write(index, value)
                return
            values = item.compute_samples(values, synthesis_sign)
            if radix_pass == 0:
                return self._store_samples(row, column, values)
            for i, (butterfly, exists) in enumerate(item.butterflies):
                with code.open_if(exists):
                    self._write_tile(radix_pass, row, butterfly, values[i * radix :][:radix])

        threads_per_row = (stride + 1) // 2 if self._is_packed else stride
        uses_loader = not analysis_sign or radix_pass == 0
        uses_storer = not synthesis_sign or radix_pass == 0
        self._emit_sweep(
            threads_per_row, interleaved, load_item, finish_item, uses_loader, uses_storer
        )

    def _emit_sweep(
        self,
        threads_per_row: int,
        interleaved: bool,
        load: LoadItem,
        finish: FinishItem,
        uses_loader: bool,
        uses_storer: bool,
    ) -> None:
        reads_shared = self._loader.is_shared or not uses_loader
        writes_shared = self._storer.is_shared or not uses_storer
        # Within the tile, a thread writes the slots that it read. A shared loader or storer has
        # another layout, so a write may hit a slot that another thread has not read yet.
        changes_layout = uses_storer or (uses_loader and self._get_row_start is None)
        overwrites = reads_shared and writes_shared and changes_layout
        emit_sweep(
            self._code,
            self._plan.rows,
            threads_per_row,
            interleaved,
            load,
            finish,
            overwrites_input=overwrites,
        )
        if writes_shared:
            self._code.add_barrier()
