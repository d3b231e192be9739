"""Conversions between multidimensional indices and row-major offsets."""

from __future__ import annotations

from collections.abc import Sequence

from .integers import Coordinate, Int, make_coordinate, multiply_all, to_int
from .node import Expr


def make_coordinates(shape: Sequence[Int]) -> list[Int]:
    return [make_coordinate(axis, extent) for axis, extent in enumerate(shape)]


def bind_axis(axis: int, extent: Int | int, index: Int) -> dict[Expr, Expr]:
    """Returns the replacement of an axis's coordinate by `index`. An extent of 1 has none."""
    coordinate = make_coordinate(axis, extent)
    return {coordinate: index} if coordinate.leaves else {}


def filter_coordinates(values: Sequence[Expr] | frozenset[Expr]) -> list[Coordinate]:
    """Drops the integer 0 that stands for an axis of extent 1, and any other expression."""
    return [value for value in values if isinstance(value, Coordinate)]


def count_points(coordinates: Sequence[Coordinate]) -> Int:
    return multiply_all(coordinate.extent for coordinate in coordinates)


def flatten_index(index: Sequence[Int], shape: Sequence[Int]) -> Int:
    offset = to_int(0)
    for position, extent in zip(index, shape, strict=True):
        offset = offset * extent + position
    return offset


def unflatten_offset(offset: Int, shape: Sequence[Int]) -> list[Int]:
    index: list[Int] = []
    for extent in reversed(shape[1:]):
        index.insert(0, to_int(0) if extent.static_value == 1 else offset % extent)
        offset //= extent
    return [to_int(0) if extent.static_value == 1 else offset for extent in shape[:1]] + index


def linearize_coordinates(coordinates: Sequence[Coordinate]) -> Int:
    return flatten_index(coordinates, [coordinate.extent for coordinate in coordinates])


def delinearize_offset(offset: Int, coordinates: Sequence[Coordinate]) -> dict[Expr, Int]:
    """Returns the value of each of `coordinates` at the row-major `offset`."""
    index = unflatten_offset(offset, [coordinate.extent for coordinate in coordinates])
    return dict(zip(coordinates, index, strict=True))
