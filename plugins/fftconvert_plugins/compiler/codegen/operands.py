"""Turns a stage's expressions into the loaders, filters and storers of the FFT core."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ...ir.expr import RESULT, ZERO, Buffer, apply_op, make_buffer, make_placeholder, make_where
from ...ir.fft_spec import ElementFormat
from ...ir.signals import match_window
from ...ir.stages import Store, map_expressions
from ...symbolic.indexing import linearize_coordinates
from ...symbolic.integers import Int, make_and, make_polynomial, make_variable
from ...symbolic.node import TRUE, Expr, Op, find_nodes
from ...symbolic.substitution import Substitution
from ..scheduling.access import specialize_interior_rows
from ..scheduling.axis_passes import FftOperand
from .fft.accessors import Filter, Loader, MapValue, Read, Storer, Write
from .index import Index, select_index
from .renderer import Renderer
from .rows import BlockRows, Row
from .values import Complex, Real, select_complex


def _to_complex(parts: Sequence[Real]) -> Complex:
    return Complex(*parts) if len(parts) == 2 else Complex.from_real(parts[0])


def _bind_element(
    row: Row, operand: FftOperand, element: Int, value: Complex
) -> tuple[Renderer, list[tuple[Int, Substitution]]]:
    """For each index that `element` holds, binds RESULT to its part of `value`.

    Two packed samples are rendered together, so each has its own placeholder.
    """
    is_packed = operand.format is ElementFormat.PACKED
    samples = [[value.re], [value.im]] if is_packed else [[value.re, value.im]]
    placeholders: dict[Expr, Real] = {}
    points = []
    for sample, (index, parts) in enumerate(
        zip(operand.list_indices(element), samples, strict=True)
    ):
        results = {RESULT[part]: make_placeholder((sample, part)) for part in range(len(parts))}
        placeholders.update(zip(results.values(), parts, strict=True))
        points.append((index, row.make_substitution(operand.bind_coordinate(index) | results)))
    return row.renderer.make_child(placeholders), points


def _find_row_parity(
    values: Sequence[Expr], operand: FftOperand, innermost: Sequence[Int]
) -> Int | None:
    """Returns what must be even for two samples to load as a pair, unless it varies in a warp."""
    offsets = [
        load.offset for load in find_nodes(Op.LOAD, values) if isinstance(load.source, Buffer)
    ]
    for offset in offsets if operand.format is ElementFormat.PACKED else ():
        start = offset - operand.coordinate
        odd_terms = make_polynomial(
            (atoms, 1) for atoms, n in start.terms.items() if atoms and n % 2
        )
        alternates = any((coordinate,) in odd_terms.terms for coordinate in innermost)
        if operand.coordinate not in start.leaves and odd_terms.terms and not alternates:
            return odd_terms
    return None


class _LoadPath(NamedTuple):
    """One way to load a row. The kernel takes the first path whose guard holds."""

    guard: Expr
    values: list[Expr]
    even_integers: list[Int]


def make_loader(
    rows: BlockRows, values: Sequence[Expr], operand: FftOperand, interleaved: bool
) -> Loader:
    code = rows.code
    values = list(map(Substitution({r: leaf for r, (leaf, _) in rows.reductions.items()}), values))
    window = None
    # The window is applied after the paths join, so that no path waits for its own loads.
    if len(values) == 1 and (match := match_window(values[0])):
        in_window, sample, weight = match
        values = [make_where(in_window, sample, ZERO)]
        window = make_where(in_window, apply_op(Op.MUL, RESULT[0], weight), ZERO)
    is_interior, interior_values = specialize_interior_rows(code.builder, values, operand)
    paths = [_LoadPath(is_interior, interior_values, []), _LoadPath(TRUE, values, [])]
    if parity := _find_row_parity(
        interior_values, operand, rows.batch[-1:] if is_interior != TRUE else ()
    ):
        paths.insert(0, _LoadPath(make_and(is_interior, parity % 2 < 1), interior_values, [parity]))

    def load_path(row: Row, path: _LoadPath, indices: list[Int]) -> list[Complex]:
        renderer = row.renderer.make_child()
        renderer.even_integers = list(map(row.make_substitution(), path.even_integers))
        roots = []
        for index in indices:
            substitute = row.make_substitution(operand.bind_coordinate(index))
            roots += [make_where(index < operand.length, substitute(v), ZERO) for v in path.values]
        part_count = 1 if operand.format is ElementFormat.REAL else 2
        return list(map(_to_complex, itertools.batched(renderer.render_values(roots), part_count)))

    def apply_window(row: Row, element: Int, value: Complex) -> Complex:
        if window is None:
            return value
        renderer, points = _bind_element(row, operand, element, value)
        roots = [
            make_where(index < operand.length, substitute(window), ZERO)
            for index, substitute in points
        ]
        return _to_complex(renderer.render_values(roots))

    def open_row(row_index: Index) -> Read:
        row = rows.open_row(row_index)
        guards = [
            row.renderer.render_condition(row.make_substitution()(path.guard)) for path in paths
        ]
        reachable = guards[: guards.index(True) + 1]

        def read_elements(requested: Sequence[Index]) -> list[Complex]:
            elements = list(map(code.to_symbolic, requested))
            indices = [index for element in elements for index in operand.list_indices(element)]
            branches = (partial(load_path, row, path, indices) for path in paths)
            loaded = code.add_branches(*zip(reachable, branches, strict=False))
            return list(map(partial(apply_window, row), elements, loaded))

        return read_elements

    return Loader(open_row, interleaved)


def map_element(
    row: Row, values: Sequence[Expr], operand: FftOperand, element: Index, result: Complex
) -> Complex:
    """Evaluates the next stage's `values` on one element of a result. Past its end, undefined."""
    last = (operand.length - 1) // (2 if operand.format is ElementFormat.PACKED else 1)
    renderer, points = _bind_element(
        row, operand, row.renderer.code.to_symbolic(element.clamp_to(last)), result
    )
    return _to_complex(
        renderer.render_values([substitute(v) for _, substitute in points for v in values])
    )


def map_results(
    rows: BlockRows, storer: Storer, values: Sequence[Expr], operand: FftOperand
) -> Storer:
    """Returns a storer that evaluates `values` on each result, and passes that to `storer`."""
    if tuple(values) == RESULT[: len(values)]:
        return storer

    def open_row(row_index: Index) -> Write:
        row = rows.open_row(row_index)
        write = storer.open_row(row_index)
        return lambda element, result: write(
            element, map_element(row, values, operand, element, result)
        )

    return replace(storer, open_row=open_row)


def make_filter(
    rows: BlockRows, values: Sequence[Expr], spectrum: FftOperand, length: int, interleaved: bool
) -> Filter:
    """For a real transform of odd `length`, the core also holds the conjugate half of the bins."""

    def open_row(row_index: Index) -> MapValue:
        row = rows.open_row(row_index)

        def filter_bin(index: Index, value: Complex) -> Complex:
            is_mirrored = length % 2 == 1 and spectrum.length < length and index >= spectrum.length
            index = select_index(is_mirrored, length - index, index).narrow_bounds(
                0, spectrum.length - 1
            )
            index = rows.code.define_index(index)
            value = map_element(
                row, values, spectrum, index, select_complex(is_mirrored, value.conjugate(), value)
            )
            return select_complex(is_mirrored, value.conjugate(), value)

        return filter_bin

    return Filter(open_row, interleaved)


def _emit_stores(
    row: Row,
    stores: Sequence[Store],
    operand: FftOperand,
    pointer: str | None,
    element: Index,
    result: Complex,
) -> None:
    renderer, points = _bind_element(row, operand, row.renderer.code.to_symbolic(element), result)
    bound = [
        replace(store, condition=make_and(store.condition, index < operand.length))
        for index, substitute in points
        for store in map_expressions(tuple(stores), substitute)
    ]
    renderer.render_stores(bound, pointer)


def make_storer(
    rows: BlockRows, stores: Sequence[Store], operand: FftOperand, interleaved: bool
) -> Storer:
    def open_row(row_index: Index) -> Write:
        return partial(_emit_stores, rows.open_row(row_index), stores, operand, None)

    return Storer(open_row, interleaved, has_row=rows.has_row)


@contextmanager
def open_staged_storer(
    rows: BlockRows, stores: Sequence[Store], operand: FftOperand, interleaved: bool, unit_size: int
) -> Iterator[Storer]:
    """Assembles the block's output in shared memory, and copies it out when the context exits."""
    code = rows.code
    buffer = stores[0].buffer
    block_size = rows.unit_count * unit_size
    code.reserve_shared(math.ceil(block_size * code.builder.dtypes[buffer].size / 4) + 4)
    output = code.get_pointer(make_buffer(buffer), is_written=True)
    target = code.define_variable(f"{output} + {code.block.to_64_bits() * block_size}")
    unit = make_variable("unit", 0, 0)
    shift = (unit - linearize_coordinates(rows.batch)) * unit_size
    staged_stores = [replace(store, offset=store.offset + shift) for store in stores]

    def open_row(row_index: Index) -> Write:
        row = rows.open_row(row_index)
        pointer = code.define_variable(f"get_staging_address({target})")
        row = replace(
            row, bindings={**row.bindings, unit: code.to_symbolic(rows.split_row(row_index)[0])}
        )
        return partial(_emit_stores, row, staged_stores, operand, pointer)

    yield Storer(open_row, interleaved, is_shared=True)
    unit_count = (rows.batch_size - code.block * rows.unit_count).clamp_to(rows.unit_count)
    code.add_line(f"flush_output<{code.threads}>({target}, {unit_count * unit_size});")
