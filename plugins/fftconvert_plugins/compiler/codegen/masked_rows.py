"""Ends a block early if a mask makes the transform of all its rows unnecessary.

A mask either replaces a row's outputs, or makes its inputs zero. In both cases the stores give the
right values from a result of zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...ir.dtypes import DType
from ...ir.expr import RESULT, ZERO, Buffer, condition_to_real
from ...ir.fft_spec import ElementFormat
from ...ir.stages import FilterBank, Stage, Store
from ...ir.support import infer_support
from ...symbolic.indexing import filter_coordinates
from ...symbolic.integers import Coordinate, Int, get_conjuncts, make_and, make_not, make_or, to_int
from ...symbolic.node import TRUE, Expr, Op, find_nodes
from ...symbolic.substitution import Substitution
from ..scheduling.axis_passes import AxisPass, FftOperand
from ..scheduling.builder import ScheduleBuilder
from .fft.accessors import Loader, Storer
from .fft.sweep import copy_rows, iterate_items
from .rows import BlockRows

_SCAN_THREADS_PER_ROW = 32


@dataclass(frozen=True)
class RowMask:
    is_needed: Expr
    """A row can be skipped if this is false at each of its inputs."""
    operand: FftOperand


def _reads_only_masks(builder: ScheduleBuilder, condition: Expr) -> bool:
    buffers = [leaf for leaf in condition.leaves if isinstance(leaf, Buffer)]
    return (
        bool(buffers)
        and all(builder.dtypes[buffer.index] is DType.BOOL for buffer in buffers)
        and condition.leaves.isdisjoint(RESULT)
        and not find_nodes(Op.REDUCE, [condition])
    )


def _find_use_condition(store: Store, row: Sequence[Coordinate]) -> Expr:
    """Returns a condition on `row` alone, without which `store` ignores the result."""
    if store.value.op != Op.WHERE:
        return TRUE
    test, if_true, if_false = store.value.args
    if not if_false.leaves.isdisjoint(RESULT):
        test = make_not(test) if if_true.leaves.isdisjoint(RESULT) else TRUE
    conjuncts = []
    for conjunct in get_conjuncts(make_and(test, store.condition)):
        in_row = [coordinate in row for coordinate in filter_coordinates(conjunct.leaves)]
        if all(in_row):
            conjuncts.append(conjunct)
        elif any(in_row):  # It may be what keeps the mask's load in bounds.
            return TRUE
    return make_and(*conjuncts)


def find_row_mask(
    builder: ScheduleBuilder, axis_pass: AxisPass, epilogue: Sequence[Stage]
) -> RowMask | None:
    """For a kernel of one pass, followed by the stages of `epilogue`."""
    *inner_stores, stores = (axis_pass.stores, *(stage.stores for stage in epilogue))
    if any(inner_stores) or not all(isinstance(stage, FilterBank) for stage in epilogue):
        return None
    is_used = make_or(*(_find_use_condition(s, axis_pass.other_coordinates) for s in stores))
    if _reads_only_masks(builder, is_used):
        return RowMask(is_used, axis_pass.input)
    is_nonzero = make_or(*map(infer_support, axis_pass.values))
    at_zero = Substitution(dict.fromkeys(RESULT, ZERO))
    later_values = (*axis_pass.filter, *(value for stage in epilogue for value in stage.values))
    if _reads_only_masks(builder, is_nonzero) and all(at_zero(v) == ZERO for v in later_values):
        return RowMask(is_nonzero, axis_pass.input)
    return None


def _emit_vote(rows: BlockRows, mask: RowMask, threads_per_row: int, starts: Sequence[int]) -> str:
    """Returns whether any row needs the input at one of `starts` plus a thread's column."""
    code = rows.code
    count = code.define_variable("0.0f", "float")
    for is_active, index, column in iterate_items(code, rows.unit_count, threads_per_row, False):
        with code.open_if(is_active):
            row = rows.open_row(index)
            positions: list[Int] = [code.to_symbolic(column) + to_int(start) for start in starts]
            tests = [
                make_and(
                    position < mask.operand.length,
                    row.make_substitution(mask.operand.bind_coordinate(position))(mask.is_needed),
                )
                for position in positions
            ]
            terms = row.renderer.render_values(list(map(condition_to_real, tests)))
            code.add_line(f"{count} += {' + '.join(map(str, terms))};")
    return f"__syncthreads_or({count} != 0.0f)"


def emit_early_exit(rows: BlockRows, mask: RowMask, output: FftOperand, storer: Storer) -> None:
    """A block that has work usually finds that out from one input of each row."""
    code = rows.code
    length = mask.operand.length
    with code.open_scope(f"if (!{_emit_vote(rows, mask, 1, [length // 2])})"):
        is_skipped: bool | str = True
        if mask.operand.coordinate in mask.is_needed.leaves:
            starts = range(0, length, _SCAN_THREADS_PER_ROW)
            is_skipped = f"!{_emit_vote(rows, mask, _SCAN_THREADS_PER_ROW, starts)}"
        with code.open_if(is_skipped):
            count = (
                (output.length + 1) // 2 if output.format is ElementFormat.PACKED else output.length
            )
            zeros = Loader(lambda row: lambda indices: [code.zero] * len(indices))
            copy_rows(code, rows.unit_count, count, zeros, storer)
            code.add_line("return;")
