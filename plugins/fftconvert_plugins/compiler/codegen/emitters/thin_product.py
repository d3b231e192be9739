"""Emits a pass of dynamic length that keeps few modes, as a product with cosines and sines.

Elements i and -i of the input are folded into their sum and their difference. The sums times the
cosines give C, the differences times the sines give S, and outputs o and -o are C + iS and C - iS.
So the work is two real matrix products, one on each plane of the tile. A block goes through the
long axis in chunks, and computes the twiddles of each chunk itself.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ....ir.expr import ZERO, apply_op, make_placeholder
from ....ir.fft_spec import FftKind
from ....ir.signals import make_root_of_unity
from ....ir.stages import map_expressions
from ....symbolic.indexing import count_points
from ....symbolic.integers import Int, ceil_divide, make_and, make_coordinate, make_in_range
from ....symbolic.node import Expr, Op
from ...planning.layout import split_item
from ...scheduling import access
from ...scheduling.builder import ScheduleBuilder
from ...scheduling.dynamic_passes import DynamicPass, KeptRange
from ...scheduling.schedule import KernelCall
from ..index import Condition, Index
from ..renderer import Renderer
from ..rows import BlockRows
from ..writer import KernelWriter

MAX_MODE_COUNT = 33
"""With more modes, Bluestein's algorithm takes fewer instructions."""
_CHUNK_SIZE = 32
_COLUMN_GROUPS = 4
_VECTOR_GROUPS = 16
_THREADS = 2 * _VECTOR_GROUPS * _COLUMN_GROUPS
_ITEMS_IN_FLIGHT = 8
_MAX_ACCUMULATORS = 36
_MIN_BLOCK_COUNT = 512
"""A smaller grid gets smaller blocks, which keeps all multiprocessors busy."""


def _count_modes(kept: KeptRange) -> int | None:
    return None if kept.head is None else max(kept.head, kept.tail + 1)


def is_thin(axis_pass: DynamicPass) -> bool:
    """Whether one side of the pass keeps few modes, and the other is a whole signal."""
    for spectrum, signal, excluded_kind in (
        (axis_pass.output, axis_pass.input, FftKind.C2R),
        (axis_pass.input, axis_pass.output, FftKind.R2C),
    ):
        has_few_modes = 0 < (_count_modes(spectrum) or 0) <= MAX_MODE_COUNT
        if has_few_modes and signal.head is None and axis_pass.kind is not excluded_kind:
            return True
    return False


def _locate_signed(kept: KeptRange, index: Int, sign: int) -> tuple[Expr, Int]:
    """Returns whether the element `sign * index` exists apart from its mirror, and its position."""
    if kept.head is not None:
        start, stop = (0, kept.head) if sign > 0 else (1, kept.tail + 1)
        return make_in_range(index, start, stop), kept.tail + sign * index
    if sign > 0:
        return 2 * index < kept.extent + 1, index
    return make_and(index >= 1, 2 * index < kept.extent), kept.extent - index


@dataclass(frozen=True)
class _Planes:
    """Two matrices in the tile, the first for the cosines and the second for the sines."""

    start: int
    row_count: int
    column_count: int

    @property
    def pitch(self) -> int:
        """An odd multiple of four floats, so 16-byte loads of adjacent rows never conflict."""
        return 4 * (math.ceil(self.column_count / 4) | 1)

    @property
    def end(self) -> int:
        return self.start + 2 * self.row_count * self.pitch

    def get_offset(self, plane: Index | int, row: Index, column: Index | int) -> Index:
        return (row + plane * self.row_count) * self.pitch + column + self.start


class ThinProductEmitter:
    """A vector is one part, real or imaginary, of one row."""

    def __init__(self, builder: ScheduleBuilder, axis_pass: DynamicPass) -> None:
        self._pass = axis_pass
        self._is_analysis = axis_pass.input.head is None
        self._part_count = 2 if axis_pass.kind is FftKind.C2C else 1
        mode_count = _count_modes(axis_pass.output if self._is_analysis else axis_pass.input) or 0
        counts = _CHUNK_SIZE, 4 * math.ceil(mode_count / 4)
        term_count, column_count = counts if self._is_analysis else counts[::-1]
        self._code = KernelWriter(builder, _THREADS)
        loads = access.group_loads(axis_pass.values)
        stores = access.group_stores(axis_pass.stores)
        along_row = [
            make_coordinate(axis_pass.axis, kept.count)
            for kept in (axis_pass.input, axis_pass.output)
        ]
        batch = access.order_batch(builder, axis_pass.batch, along_row, loads, stores, ())
        self._is_input_interleaved, self._is_output_interleaved = (
            access.find_innermost(builder, accesses, [coordinate, *batch[-1:]]) in set(batch)
            for accesses, coordinate in zip((loads, stores), along_row, strict=True)
        )
        self._thread_columns = column_count // _COLUMN_GROUPS
        total_vectors = builder.estimate_value(count_points(batch)) * self._part_count
        self._thread_vectors = next(
            (
                count
                for count in (8, 4)
                if count * self._thread_columns <= _MAX_ACCUMULATORS
                and total_vectors >= count * _VECTOR_GROUPS * _MIN_BLOCK_COUNT
            ),
            2,
        )
        vector_count = self._thread_vectors * _VECTOR_GROUPS
        self._rows = BlockRows(self._code, batch, vector_count // self._part_count)
        self._twiddles = _Planes(0, column_count, term_count)
        self._operands = _Planes(self._twiddles.end, vector_count, term_count)
        # An analysis has finished with its operands by the time it has results.
        results_start = self._operands.start if self._is_analysis else self._operands.end
        self._results = _Planes(results_start, vector_count, column_count)
        self._code.reserve_shared(max(self._operands.end, self._results.end))

    @contextmanager
    def _open_sweep(
        self, row_count: int, column_count: int, interleaved: bool
    ) -> Iterator[list[tuple[Condition, Index, Index]]]:
        """Loops over a matrix in batches. Each item is whether it exists, its row and column."""
        code = self._code
        item_count = row_count * column_count
        iteration_count = math.ceil(item_count / _THREADS)
        batch_count = math.ceil(iteration_count / _ITEMS_IN_FLIGHT)
        batch_size = math.ceil(iteration_count / batch_count)
        with code.open_loop(0, batch_count, unroll=1) as batch:
            items = []
            for iteration in range(batch_size):
                item = code.thread + (batch * batch_size + iteration) * _THREADS
                row, column = split_item(
                    item.clamp_to(item_count - 1), row_count, column_count, interleaved
                )
                items.append((item < item_count, code.define_index(row), code.define_index(column)))
            yield items

    def _get_vector(self, row: Index, part: int) -> Index:
        return row + part * self._rows.unit_count

    def _emit_twiddles(self, first_term: Index | int, first_column: Index | int) -> None:
        code, planes = self._code, self._twiddles
        with self._open_sweep(planes.row_count, planes.column_count, False) as items:
            for exists, column, term in items:
                exponent = code.to_symbolic((term + first_term) * (column + first_column))
                root = make_root_of_unity(exponent, self._pass.length, self._pass.sign)
                with code.open_if(exists):
                    for plane, value in enumerate(Renderer(code).render_values(root)):
                        code.add_line(f"tile[{planes.get_offset(plane, column, term)}] = {value};")

    def _fold_input(self, term: Int) -> list[Sequence[Expr]]:
        """Returns the vectors' operands on each plane."""
        positive, negative = (
            self._pass.read_summands(*_locate_signed(self._pass.input, term, sign)[::-1])
            for sign in (1, -1)
        )
        sums, differences = (
            [apply_op(op, a, b) for a, b in zip(positive, negative, strict=True)]
            for op in (Op.ADD, Op.SUB)
        )
        if self._pass.kind is FftKind.C2R:
            return [sums[:1], differences[1:]]
        return [sums, differences]

    def _emit_operands(self, first_term: Index | int) -> None:
        """All loads of a batch precede its stores, so that their latencies overlap."""
        code, planes = self._code, self._operands
        with self._open_sweep(
            self._rows.unit_count, planes.column_count, self._is_input_interleaved
        ) as items:
            stores = []
            for exists, row_index, term in items:
                row = self._rows.open_row(row_index)
                folded = self._fold_input(code.to_symbolic(term + first_term))
                offsets = [
                    planes.get_offset(plane, self._get_vector(row_index, part), term)
                    for plane, part in itertools.product(range(2), range(self._part_count))
                ]
                roots = list(map(row.make_substitution(), itertools.chain(*folded)))
                stores.append((exists, offsets, row.renderer.render_values(roots)))
            for exists, offsets, values in stores:
                with code.open_if(exists):
                    for offset, value in zip(offsets, values, strict=True):
                        code.add_line(f"tile[{offset}] = {value};")

    def _locate_thread_tile(self) -> tuple[Index, list[Index], list[Index]]:
        """Returns the plane, the vectors and the columns whose products this thread sums."""
        code = self._code
        plane = code.define_index(code.thread // (_VECTOR_GROUPS * _COLUMN_GROUPS))
        vector = code.define_index(code.thread // _COLUMN_GROUPS % _VECTOR_GROUPS)
        column = code.define_index(code.thread % _COLUMN_GROUPS)
        return (
            plane,
            [vector + i * _VECTOR_GROUPS for i in range(self._thread_vectors)],
            [column + i * _COLUMN_GROUPS for i in range(self._thread_columns)],
        )

    def _define_accumulators(self) -> list[str]:
        count = self._thread_vectors * self._thread_columns
        return [self._code.define_variable("0.0f", "float") for _ in range(count)]

    def _emit_products(self, accumulators: list[str], term_count: Index | int) -> None:
        code = self._code
        plane, vectors, columns = self._locate_thread_tile()
        with code.open_loop(0, term_count, 4, unroll=1) as term:
            operands, twiddles = (
                [
                    code.define_variable(f"*(float4*)(tile + {planes.get_offset(plane, i, term)})")
                    for i in indices
                ]
                for planes, indices in ((self._operands, vectors), (self._twiddles, columns))
            )
            for lane in "xyzw":
                pairs = itertools.product(operands, twiddles)
                for total, (operand, twiddle) in zip(accumulators, pairs, strict=True):
                    code.add_line(f"{total} = fmaf({operand}.{lane}, {twiddle}.{lane}, {total});")

    def _unfold_output(
        self, cosine_sums: Sequence[Expr], sine_sums: Sequence[Expr]
    ) -> Iterator[tuple[Expr, Expr]]:
        """Yields C + iS and then C - iS. A real input has no imaginary part to multiply by i."""
        if self._pass.kind is FftKind.R2C:
            cosine_sums, sine_sums = (*cosine_sums, ZERO), (*sine_sums, ZERO)
        for add, subtract in ((Op.ADD, Op.SUB), (Op.SUB, Op.ADD)):
            yield (
                apply_op(subtract, cosine_sums[0], sine_sums[-1]),
                apply_op(add, cosine_sums[-1], sine_sums[0]),
            )

    def _emit_results(self, accumulators: list[str], first_column: Index | int) -> None:
        """The sums go through the tile, so that a thread has both planes and stores coalesce."""
        code, planes = self._code, self._results
        plane, vectors, columns = self._locate_thread_tile()
        for total, point in zip(accumulators, itertools.product(vectors, columns), strict=True):
            code.add_line(f"tile[{planes.get_offset(plane, *point)}] = {total};")
        code.add_barrier()
        sums = [[make_placeholder((p, part)) for part in range(self._part_count)] for p in range(2)]
        with self._open_sweep(
            self._rows.unit_count, planes.column_count, self._is_output_interleaved
        ) as items:
            for exists, row_index, column in items:
                with code.open_if(exists), code.open_if(self._rows.has_row(row_index)):
                    row = self._rows.open_row(row_index)
                    placeholders = {}
                    for p, part in itertools.product(range(2), range(self._part_count)):
                        offset = planes.get_offset(p, self._get_vector(row_index, part), column)
                        placeholders[sums[p][part]] = code.define_real(f"tile[{offset}]")
                    index = code.to_symbolic(column + first_column)
                    stores = tuple(
                        store
                        for sign, result in zip((1, -1), self._unfold_output(*sums), strict=True)
                        for store in self._pass.write_result(
                            *_locate_signed(self._pass.output, index, sign)[::-1], result
                        )
                    )
                    renderer = row.renderer.make_child(placeholders)
                    renderer.render_stores(map_expressions(stores, row.make_substitution()))

    def build_call(self) -> KernelCall:
        code = self._code
        folded_count = code.get_uniform(self._pass.length // 2 + 1)
        self._rows.emit_row_reductions(self._pass.values)
        if self._is_analysis:
            accumulators = self._define_accumulators()
            with code.open_loop(0, folded_count, _CHUNK_SIZE, unroll=1) as first:
                self._emit_operands(first)
                self._emit_twiddles(first, 0)
                code.add_barrier()
                self._emit_products(accumulators, (folded_count - first).clamp_to(_CHUNK_SIZE))
                code.add_barrier()
            self._emit_results(accumulators, 0)
        else:
            self._emit_operands(0)
            with code.open_loop(0, folded_count, _CHUNK_SIZE, unroll=1) as first:
                self._emit_twiddles(0, first)
                code.add_barrier()
                accumulators = self._define_accumulators()
                self._emit_products(accumulators, self._operands.column_count)
                self._emit_results(accumulators, first)
        return code.build_call(ceil_divide(count_points(self._rows.batch), self._rows.unit_count))
