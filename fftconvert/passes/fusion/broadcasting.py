"""Broadcasting of a transform's result along a dynamic axis whose extent may be 1 at run time.

A fused node broadcasts a row by computing it once for each output row. While the node grows, a
broadcast value has a coordinate with the same axis as its source's and a larger extent.
`unify_row_extents` then gives all stages one iteration domain.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce

from fftconvert_plugins.ir.stages import (
    Domain,
    Stage,
    Store,
    collect_expressions,
    map_expressions,
    replace_extent,
)
from fftconvert_plugins.symbolic.indexing import filter_coordinates
from fftconvert_plugins.symbolic.integers import (
    Coordinate,
    Int,
    make_and,
    make_coordinate,
    make_max,
    make_min,
)
from fftconvert_plugins.symbolic.node import Expr
from fftconvert_plugins.symbolic.substitution import Substitution

from ..dataflow import find_reachable
from .shape_map import SymbolicShapeMap


def _get_coordinates(expressions: Iterable[Expr]) -> dict[int, Coordinate]:
    """Return the free coordinates of `expressions`, by axis."""
    leaves = (leaf for expression in expressions for leaf in expression.leaves)
    return {int(leaf.name): leaf for leaf in leaves if isinstance(leaf, Coordinate)}


def get_domain(expressions: Iterable[Expr], domain: Domain) -> Domain:
    """Return `domain` with the extents of the coordinates that `expressions` use."""
    for axis, position in _get_coordinates(expressions).items():
        domain = replace_extent(domain, axis, position.extent)
    return domain


def clamp_coordinate(position: Coordinate, extent: Int) -> Int:
    """Return `position` as a function of a coordinate on the same axis with a larger `extent`."""
    return make_min(make_coordinate(position.name, extent), position.extent - 1)


def _get_largest_extent(shapes: SymbolicShapeMap, row_counts: set[Int]) -> Int:
    """Return the maximum of `row_counts`, without those that are broadcast to another of them."""
    get_sources = shapes.broadcast_sources.__getitem__
    smaller = find_reachable(set().union(*map(get_sources, row_counts)), get_sources)
    return reduce(make_max, sorted(row_counts - smaller or row_counts, key=lambda count: count.key))


def _unify_axis(
    shapes: SymbolicShapeMap, axis: int, domain: Domain, stages: Sequence[Stage]
) -> tuple[Domain, list[Stage]]:
    rows = (_get_coordinates([root]).get(axis) for root in collect_expressions(tuple(stages)))
    row_counts = {domain[axis], *(row.extent for row in rows if row)}
    row_count = _get_largest_extent(shapes, row_counts)
    narrow_rows = filter_coordinates([make_coordinate(axis, n) for n in row_counts - {row_count}])
    clamp = Substitution({row: clamp_coordinate(row, row_count) for row in narrow_rows})

    def unify_store(store: Store) -> Store:
        row = _get_coordinates([store.offset, store.condition]).get(axis)
        clamped: Store = map_expressions(store, clamp)
        if row is None:
            return clamped
        is_stored = make_coordinate(axis, row_count) < row.extent
        offset = Substitution({row: make_coordinate(axis, row_count)})(store.offset)
        return replace(clamped, offset=offset, condition=make_and(clamped.condition, is_stored))

    def unify_stage(stage: Stage) -> Stage:
        stores = tuple(map(unify_store, stage.stores))
        return replace(stage, values=map_expressions(stage.values, clamp), stores=stores)

    return replace_extent(domain, axis, row_count), list(map(unify_stage, stages))


def unify_row_extents(
    shapes: SymbolicShapeMap, axes: Iterable[int], domain: Domain, stages: Sequence[Stage]
) -> tuple[Domain, Sequence[Stage]]:
    """Return the `domain` and `stages` with each of `axes` at its largest extent.

    A value with fewer rows is read at its last row beyond them, and is not stored there.
    """
    for axis in sorted(axes):
        domain, stages = _unify_axis(shapes, axis, domain, stages)
    return domain, stages
