"""Emits kernels without a transform: copies around cuFFT, contractions and normalizations."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ....ir.expr import make_buffer, make_constant, make_load, make_reduction, make_where
from ....ir.stages import Domain, Store, bind_stores, collect_expressions, map_expressions
from ....symbolic.evaluation import REDUCTION_IDENTITIES
from ....symbolic.indexing import (
    count_points,
    delinearize_offset,
    filter_coordinates,
    linearize_coordinates,
    make_coordinates,
)
from ....symbolic.integers import (
    Coordinate,
    ceil_divide,
    is_even,
    make_coordinate,
    make_min,
)
from ....symbolic.node import Op, find_nodes
from ....symbolic.substitution import Substitution
from ...scheduling import access
from ...scheduling.builder import ScheduleBuilder
from ..renderer import Renderer
from ..rows import BlockRows
from ..writer import KernelWriter

_THREADS = 256
_ITEMS_PER_THREAD = 4
_MAX_THREAD_REDUCTION = 256
"""A longer reduction is shared by the threads of a block."""
_TARGET_BLOCK_COUNT = 1024
_MIN_CHUNK_SIZE = 4096
_MIN_CHUNK_COUNT = 17
"""Fewer partial results are no row reduction, and so would be summed again for every element."""
type _Stores = tuple[Store, ...]


def _select_thread_tile(
    stores: _Stores, coordinates: Sequence[Coordinate]
) -> dict[Coordinate, int]:
    """Returns how many adjacent points a thread takes along each coordinate.

    A contraction reuses an operand along the coordinates that it lacks. Other kernels move pairs.
    """
    if not (reductions := find_nodes(Op.REDUCE, collect_expressions(stores))):
        return {c: 2 for c in coordinates[-1:] if is_even(c.extent) and len(stores) == 1}
    operands = access.group_loads(reductions)
    reusing = [c for c in coordinates if any(c not in operand.coordinates for operand in operands)]
    max_sizes = (8,) if len(reusing) == 1 else (4, 2)
    return {
        c: math.gcd(c.extent.static_value or 1, n) for c, n in zip(reusing, max_sizes, strict=False)
    }


def _add_thread_per_point_kernel(
    builder: ScheduleBuilder, coordinates: list[Coordinate], stores: _Stores
) -> None:
    code = KernelWriter(builder, _THREADS)
    tile = dict.fromkeys(coordinates, 1) | _select_thread_tile(stores, coordinates)
    has_reductions = bool(find_nodes(Op.REDUCE, collect_expressions(stores)))
    loads = access.group_loads([store.value for store in stores])
    strides = [access.estimate_stride(builder, load, c) for load in loads for c in coordinates[-1:]]
    if strides == [1] and not has_reductions:
        code.streamed_buffers = {loads[0].buffer}
    tile_index = [make_coordinate(c.name, c.extent // size) for c, size in tile.items()]
    tile_count = count_points(filter_coordinates(tile_index))
    iterations = 1 if has_reductions else _ITEMS_PER_THREAD
    bound: list[Store] = []
    for iteration in range(iterations):
        item = code.to_symbolic(
            code.block * (_THREADS * iterations) + code.thread + iteration * _THREADS
        )
        locate = Substitution(
            delinearize_offset(make_min(item, tile_count - 1), filter_coordinates(tile_index))
        )
        for steps in itertools.product(*map(range, tile.values())):
            point = {
                c: locate(index) * tile[c] + step
                for c, index, step in zip(tile, tile_index, steps, strict=True)
            }
            bound += bind_stores(stores, Substitution(point), item < tile_count)
    Renderer(code).render_stores(bound)
    builder.steps.append(code.build_call(ceil_divide(tile_count, _THREADS * iterations)))


def _add_block_per_row_kernel(
    builder: ScheduleBuilder, batch: list[Coordinate], columns: list[Coordinate], stores: _Stores
) -> None:
    """Each block computes the reductions of one point of `batch`, and then stores its `columns`."""
    code = KernelWriter(builder, _THREADS)
    rows = BlockRows(code, batch, 1)
    length = count_points(columns)
    rows.emit_row_reductions(collect_expressions(stores))
    row = rows.open_row(code.thread * 0)
    with code.open_loop(
        code.thread, code.get_uniform(length), _THREADS * _ITEMS_PER_THREAD, unroll=1
    ) as first:
        bound: list[Store] = []
        for iteration in range(_ITEMS_PER_THREAD):
            offset = code.to_symbolic(first + iteration * _THREADS)
            bound += bind_stores(
                stores, row.make_substitution(delinearize_offset(offset, columns)), offset < length
            )
        row.renderer.make_child().render_stores(bound)
    builder.steps.append(code.build_call(count_points(batch)))


def _add_chunked_kernels(
    builder: ScheduleBuilder,
    batch: list[Coordinate],
    columns: list[Coordinate],
    stores: _Stores,
    chunk_count: int,
) -> None:
    """Splits rows that are too few to fill the GPU: one kernel per reduction, and one to store."""
    chunk: Any = make_coordinate("chunk", chunk_count)
    reductions = access.find_row_reductions(collect_expressions(stores), batch)
    row_size = chunk_count * len(reductions)
    partials = builder.allocate_temporary(
        count_points(batch) * row_size, collect_expressions(stores)
    )
    for index in range(len(reductions)):
        reduction = reductions[index]
        operation = reduction.operation
        length = reduction.coordinate.extent
        inner = make_coordinate("inner", chunk_size := ceil_divide(length, chunk_count))
        position = chunk * chunk_size + inner
        body = Substitution({reduction.coordinate: position})(reduction.body)
        term = make_where(position < length, body, make_constant(REDUCTION_IDENTITIES[operation]))
        start = linearize_coordinates(batch) * row_size + index * chunk_count
        store = Store(partials, start + chunk, make_reduction(operation, inner, term))
        _add_block_per_row_kernel(builder, [*batch, chunk], [], (store,))
        part = make_coordinate("part", chunk_count)
        total = make_reduction(operation, part, make_load(make_buffer(partials), start + part))
        stores, reductions = map_expressions(
            (stores, tuple(reductions)), Substitution({reduction: total})
        )
    if not columns:
        return _add_block_per_row_kernel(builder, batch, columns, stores)
    length = count_points(columns)
    inner = make_coordinate("within", chunk_size := ceil_divide(length, chunk_count))
    position = chunk * chunk_size + inner
    stores = bind_stores(
        stores, Substitution(delinearize_offset(position, columns)), position < length
    )
    return _add_block_per_row_kernel(builder, [*batch, chunk], filter_coordinates([inner]), stores)


def add_pointwise_kernels(builder: ScheduleBuilder, domain: Domain, stores: _Stores) -> None:
    target = access.group_stores(stores)[0]
    coordinates = filter_coordinates(make_coordinates(domain))
    coordinates.sort(key=lambda coordinate: -access.estimate_stride(builder, target, coordinate))
    reductions = access.find_row_reductions(collect_expressions(stores), coordinates)
    batch = [c for c in coordinates if any(c in reduction.leaves for reduction in reductions)]
    columns = [coordinate for coordinate in coordinates if coordinate not in batch]
    term_count = max((builder.estimate_value(r.coordinate.extent) for r in reductions), default=0)
    if not (reductions and columns) and term_count <= _MAX_THREAD_REDUCTION:
        return _add_thread_per_point_kernel(builder, coordinates, stores)
    row_count, column_count = (
        builder.estimate_value(count_points(axes)) for axes in (batch, columns)
    )
    chunk_count = min(
        _TARGET_BLOCK_COUNT // row_count, max(column_count, term_count) // _MIN_CHUNK_SIZE
    )
    if chunk_count >= _MIN_CHUNK_COUNT:
        return _add_chunked_kernels(builder, batch, columns, stores, chunk_count)
    return _add_block_per_row_kernel(builder, batch, columns, stores)
