"""Distributes the work items of one pass over a block's threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ...planning.layout import count_copy_threads, split_item
from ..index import Condition, Index
from ..values import Complex
from ..writer import KernelWriter
from .accessors import Loader, Storer

type LoadItem = Callable[[Index, Index], Sequence[Complex]]
type FinishItem = Callable[[Index, Index, Sequence[Complex]], None]


def iterate_items(
    code: KernelWriter, row_count: int, threads_per_row: int, interleaved: bool
) -> Iterator[tuple[Condition, Index, Index]]:
    """For each iteration of a thread, yields whether it has an item, its row, and its column."""
    item_count = row_count * threads_per_row
    for first in range(0, item_count, code.threads):
        item = code.thread + first
        row, column = split_item(
            item.narrow_bounds(0, item_count - 1), row_count, threads_per_row, interleaved
        )
        yield item < item_count, code.define_index(row), code.define_index(column)


def emit_sweep(
    code: KernelWriter,
    row_count: int,
    threads_per_row: int,
    interleaved: bool,
    load: LoadItem,
    finish: FinishItem,
    *,
    overwrites_input: bool,
) -> None:
    """Calls `load` and `finish` on every item. With `overwrites_input`, all loads come first."""
    items = list(iterate_items(code, row_count, threads_per_row, interleaved))
    if overwrites_input:
        loaded = [
            code.add_branches((is_active, partial(load, row, column)))
            for is_active, row, column in items
        ]
        code.add_barrier()
    for iteration, (is_active, row, column) in enumerate(items):
        with code.open_if(is_active):
            finish(row, column, loaded[iteration] if overwrites_input else load(row, column))


def copy_rows(
    code: KernelWriter, row_count: int, length: int, loader: Loader, storer: Storer
) -> None:
    """Copies rows between shared and global memory, in the order that coalesces in the latter."""
    threads_per_row = count_copy_threads(row_count, length, code.threads)
    starts = range(0, length, threads_per_row)

    def load_item(row: Index, column: Index) -> list[Complex]:
        return loader.open_row(row)([(column + start).clamp_to(length - 1) for start in starts])

    def store_item(row: Index, column: Index, values: Sequence[Complex]) -> None:
        with code.open_if(storer.has_row(row)):
            write = storer.open_row(row)
            for start, value in zip(starts, values, strict=True):
                with code.open_if(column + start < length):
                    write(column + start, value)

    interleaved = loader.interleaved or storer.interleaved
    overwrites = loader.is_shared and storer.is_shared
    emit_sweep(
        code,
        row_count,
        threads_per_row,
        interleaved,
        load_item,
        store_item,
        overwrites_input=overwrites,
    )
    if storer.is_shared:
        code.add_barrier()
