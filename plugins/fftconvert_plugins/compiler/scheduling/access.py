"""Analyzes how expressions access memory, which decides a kernel's row order and its plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from ...ir.expr import Buffer, Reduction
from ...ir.fft_spec import ElementFormat
from ...ir.stages import Store
from ...symbolic.indexing import count_points, filter_coordinates, linearize_coordinates
from ...symbolic.integers import Coordinate, Int, make_and, make_not, to_int
from ...symbolic.node import FALSE, TRUE, Expr, Op, find_nodes
from ...symbolic.substitution import Substitution
from ..planning.plan import AccessPattern
from .axis_passes import FftOperand
from .builder import ScheduleBuilder

_MAX_INLINE_REDUCTION = 16


@dataclass(frozen=True)
class Access:
    """Loads or stores of one buffer, at `offset` plus each of `constants`."""

    buffer: int
    offset: Int
    constants: tuple[int, ...]

    @property
    def coordinates(self) -> list[Coordinate]:
        return filter_coordinates(self.offset.leaves)


def _group_offsets(offsets: Iterable[tuple[int, Int]]) -> list[Access]:
    """Omits accesses that are broadcast along some coordinate, since the cache serves those."""
    groups: dict[tuple[int, Int], set[int]] = defaultdict(set)
    for buffer, offset in offsets:
        groups[buffer, offset - offset.constant_term].add(offset.constant_term)
    accesses = [Access(*key, tuple(sorted(constants))) for key, constants in groups.items()]
    max_rank = max((len(access.coordinates) for access in accesses), default=0)
    return [access for access in accesses if len(access.coordinates) == max_rank]


def group_loads(values: Sequence[Expr]) -> list[Access]:
    loads = (load for load in find_nodes(Op.LOAD, values) if isinstance(load.source, Buffer))
    return _group_offsets((load.source.index, load.offset) for load in loads)


def group_stores(stores: Sequence[Store]) -> list[Access]:
    return _group_offsets((store.buffer, store.offset) for store in stores)


def estimate_stride(builder: ScheduleBuilder, access: Access, coordinate: Int) -> int:
    if coordinate not in access.offset.leaves:
        return 0
    index = builder.estimate_value(coordinate)
    first, second = (
        builder.estimate_value(access.offset, {coordinate: index + i}) for i in range(2)
    )
    return abs(second - first)


def find_innermost(
    builder: ScheduleBuilder, accesses: Sequence[Access], coordinates: Sequence[Int]
) -> Int | None:
    """Returns the first of `coordinates` that has the smallest nonzero stride."""
    strides = {c: estimate_stride(builder, accesses[0], c) for c in coordinates} if accesses else {}
    return min((c for c in strides if strides[c]), key=strides.__getitem__, default=None)


def find_channel_axis(
    builder: ScheduleBuilder,
    transformed_axes: Container[int],
    *sides: tuple[Sequence[Access], Sequence[Int]],
) -> int | None:
    """Returns an axis that is not transformed, and is innermost in the input or in the output."""
    for accesses, coordinates in sides:
        innermost = find_innermost(builder, accesses, coordinates)
        if isinstance(innermost, Coordinate) and innermost.name not in transformed_axes:
            return int(innermost.name)
    return None


def is_interleaved(
    builder: ScheduleBuilder, accesses: Sequence[Access], operand: FftOperand, rows: Sequence[Int]
) -> bool:
    """Whether adjacent addresses hold the same element of rows that differ in one of `rows`."""
    return find_innermost(builder, accesses, [operand.coordinate, *rows]) in set(rows)


def describe_accesses(
    builder: ScheduleBuilder,
    accesses: Sequence[Access],
    operand: FftOperand,
    stored_count: int,
    rows: Sequence[Int],
) -> AccessPattern:
    """Memory stores `stored_count` elements of each row."""
    interleaved = is_interleaved(builder, accesses, operand, rows)
    row_bytes = 0
    width = 4
    for access in accesses:
        if estimate_stride(builder, access, operand.coordinate) == 1:
            # Offsets more than a row apart are two planes, such as real and imaginary parts.
            part_count = 2 if access.constants[-1] - access.constants[0] > stored_count else 1
            moves_pairs = operand.format is ElementFormat.PACKED
        else:
            part_count = min(len(access.constants), 2)
            moves_pairs = any(n + 1 in access.constants for n in access.constants)
        size = builder.dtypes[access.buffer].size
        row_bytes += stored_count * size * part_count
        width = 2 * size if moves_pairs else size
    row_strides = [estimate_stride(builder, accesses[0], row) for row in rows] if accesses else []
    rows_overlap = not interleaved and any(0 < stride < stored_count for stride in row_strides)
    return AccessPattern(max(row_bytes, 1), interleaved, width, cached=rows_overlap)


def order_batch(
    builder: ScheduleBuilder,
    batch: Sequence[Coordinate],
    block_coordinates: Sequence[Int],
    loads: Sequence[Access],
    stores: Sequence[Access],
    filter_loads: Sequence[Access],
) -> list[Coordinate]:
    """Sorts `batch` from outermost to innermost. A block covers all of `block_coordinates`."""
    order = sorted(batch, key=lambda c: -estimate_stride(builder, stores[0], c) if stores else 0)
    for accesses in (stores, loads, filter_loads):
        if (innermost := find_innermost(builder, accesses, [*block_coordinates, *batch])) in set(
            batch
        ):
            return sorted(order, key=lambda coordinate: coordinate == innermost)
    # Rows that share a filter run consecutively, so that it stays in the cache.
    return sorted(order, key=lambda c: bool(filter_loads) and c not in filter_loads[0].coordinates)


def get_contiguous_store_size(
    builder: ScheduleBuilder, stores: Sequence[Store], batch: Sequence[Coordinate]
) -> int | None:
    """If the points of `batch` store consecutive ranges of one buffer, returns their size."""
    if len({store.buffer for store in stores}) != 1 or not batch:
        return None
    total = builder.get_element_count(stores[0].buffer)
    size = (total // count_points(batch)).static_value
    if not size or count_points(batch) * size != total:
        return None
    start = linearize_coordinates(batch) * size
    relative = (part for store in stores for part in (store.offset - start, store.condition))
    is_same_for_all = all(
        leaf.op == Op.COORDINATE and leaf not in batch for part in relative for leaf in part.leaves
    )
    return size if is_same_for_all else None


def find_row_reductions(values: Sequence[Expr], row: Sequence[Int]) -> list[Reduction]:
    """Returns the long reductions that depend only on coordinates in `row`, inner ones first."""
    return [
        reduction
        for reduction in find_nodes(Op.REDUCE, values)
        if all(coordinate in row for coordinate in filter_coordinates(reduction.leaves))
        and not 0 < (reduction.coordinate.extent.static_value or 0) <= _MAX_INLINE_REDUCTION
    ]


def has_contractions(values: Sequence[Expr], row: Sequence[Int]) -> bool:
    """Whether some reduction in `values` is not computed once for each row."""
    return not set(find_nodes(Op.REDUCE, values)) <= set(find_row_reductions(values, row))


def _is_boundary_condition(condition: Expr, coordinate: Int) -> bool:
    """Whether `condition` is linear in `coordinate`, and depends on the row but on no reduction."""
    rest = condition.args[0] - coordinate * condition.args[0].terms.get((coordinate,), 0)
    is_outside_reductions = all(c.name >= 0 for c in filter_coordinates(rest.leaves))
    return (
        coordinate in condition.leaves - rest.leaves and bool(rest.leaves) and is_outside_reductions
    )


def specialize_interior_rows(
    builder: ScheduleBuilder, values: Sequence[Expr], operand: FftOperand
) -> tuple[Expr, list[Expr]]:
    """Returns the condition that a row touches no boundary, and `values` simplified for such rows.

    A linear condition that has one outcome at both ends of a row has it for the whole row.
    """
    guard = TRUE
    values = list(values)
    row_ends = [
        Substitution({operand.coordinate: to_int(index)}) for index in (0, operand.length - 1)
    ]
    while True:
        assumed = {}
        for condition in find_nodes(Op.LESS_THAN_ZERO, values):
            if _is_boundary_condition(condition, operand.coordinate):
                at_ends = [substitute(condition) for substitute in row_ends]
                outcomes = set(map(builder.estimate_value, at_ends))
                if len(outcomes) == 1:
                    assumed[condition] = TRUE if 1 in outcomes else FALSE
                    guard = make_and(guard, *(at_ends if 1 in outcomes else map(make_not, at_ends)))
        if not assumed:
            return guard, values
        values = list(map(Substitution(assumed), values))
