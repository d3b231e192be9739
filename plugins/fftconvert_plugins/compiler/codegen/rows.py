"""The rows that one block processes, and reductions along each of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...ir.expr import Reduction, make_placeholder
from ...ir.operations import OPERATIONS
from ...symbolic.indexing import count_points, delinearize_offset
from ...symbolic.integers import Coordinate, Int
from ...symbolic.node import Expr, Op, find_nodes
from ...symbolic.substitution import Substitution
from ..scheduling.access import find_row_reductions
from .index import Condition, Index
from .renderer import Renderer
from .writer import WARP_SIZE, KernelWriter


@dataclass(frozen=True)
class Row:
    """One row, whose coordinates and row reductions are bound to variables."""

    renderer: Renderer
    bindings: Mapping[Any, Expr]

    def make_substitution(self, extra_bindings: Mapping[Any, Expr] | None = None) -> Substitution:
        return Substitution({**self.bindings, **(extra_bindings or {})})


@dataclass
class BlockRows:
    """A block takes `unit_count` points of `batch`. A unit has a row for each point of `inner`.

    Rows past the end of the batch load its last unit, and store nothing.
    """

    code: KernelWriter
    batch: Sequence[Coordinate]
    unit_count: int
    inner: Sequence[Coordinate] = ()
    is_unit_innermost: bool = False
    reductions: dict[Reduction, tuple[Expr, list[str]]] = field(default_factory=dict)
    """For each row reduction, its placeholder and its arrays of partial results."""

    @property
    def batch_size(self) -> Index:
        return self.code.get_uniform(count_points(self.batch))

    @property
    def rows_per_unit(self) -> int:
        return count_points(self.inner).constant_term

    def split_row(self, row: Index) -> tuple[Index, Index]:
        """Returns the unit within the block, and the row within the unit."""
        if self.is_unit_innermost:
            return row % self.unit_count, row // self.unit_count
        return row // self.rows_per_unit, row % self.rows_per_unit

    def _get_batch_offset(self, row: Index) -> Index:
        return self.code.block * self.unit_count + self.split_row(row)[0]

    def has_row(self, row: Index) -> Condition:
        are_blocks_full = not self.batch_size.base and self.batch_size.offset % self.unit_count == 0
        return (
            self.unit_count == 1 or are_blocks_full or self._get_batch_offset(row) < self.batch_size
        )

    def locate_row(self, row: Index) -> dict[Expr, Int]:
        offset = self._get_batch_offset(row)
        if self.has_row(row) is not True:
            offset = offset.clamp_to(self.batch_size - 1)
        coordinates = delinearize_offset(self.code.to_symbolic(offset), self.batch)
        return coordinates | delinearize_offset(
            self.code.to_symbolic(self.split_row(row)[1]), self.inner
        )

    def open_row(self, row: Index) -> Row:
        code = self.code
        bindings: dict[Any, Expr] = {**self.locate_row(row)}
        results = {}
        for reduction, (placeholder, arrays) in self.reductions.items():
            total = f"{arrays[0]}[{row}]"
            for array in arrays[1:]:
                total = OPERATIONS[reduction.operation].cuda.format(
                    code.define_variable(total), f"{array}[{row}]"
                )
            bindings[reduction] = placeholder
            results[placeholder] = code.wrap_real(code.define_variable(total))
        renderer = Renderer(code, results)
        for quotient in find_nodes(Op.QUOTIENT, bindings.values()):
            renderer.render_integer(quotient)
        return Row(renderer, bindings)

    def emit_row_reductions(self, values: Sequence[Expr]) -> None:
        """Computes the row reductions in `values`, for all rows that are opened afterward."""
        code = self.code
        row_count = self.unit_count * self.rows_per_unit
        threads_per_row = 1 << (max(1, code.threads // row_count).bit_length() - 1)
        if code.threads % threads_per_row:
            threads_per_row = WARP_SIZE
        warps_per_row = max(1, threads_per_row // WARP_SIZE)
        for reduction in find_row_reductions(values, [*self.batch, *self.inner]):
            partials = code.declare_shared_array(warps_per_row * row_count)
            for first_row in range(0, row_count, code.threads // threads_per_row):
                index = code.define_index(code.thread // threads_per_row + first_row)
                thread = code.define_index(code.thread % threads_per_row)
                row = self.open_row(code.define_index(index.clamp_to(row_count - 1)))
                bound = reduction.replace_args(map(row.make_substitution(), reduction.args))
                (total,) = row.renderer.render_reductions(
                    [bound], start=thread, step=threads_per_row
                )
                for bit in range(min(threads_per_row, WARP_SIZE).bit_length() - 1):
                    other = code.define_variable(f"__shfl_xor_sync(~0u, {total}, {1 << bit})")
                    code.add_line(
                        f"{total} = {OPERATIONS[reduction.operation].cuda.format(total, other)};"
                    )
                with (
                    code.open_if(index < row_count),
                    code.open_if((thread % WARP_SIZE).is_equal_to(0)),
                ):
                    code.add_line(
                        f"{partials}[{thread // WARP_SIZE * row_count + index}] = {total};"
                    )
            code.add_barrier()
            arrays = [f"({partials} + {warp * row_count})" for warp in range(warps_per_row)]
            self.reductions[reduction] = make_placeholder(partials), arrays
