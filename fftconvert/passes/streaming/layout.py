"""Where the time index and the batch index lie in a tensor, also after a Reshape merges axes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ...graph.dims import (
    Dim,
    DimSource,
    Shape,
    divide_dim_exactly,
    get_dim_symbols,
    make_dim_symbol,
    multiply_dims,
)

STEPS = make_dim_symbol(DimSource("steps"), 1 << 20)
"""The number of chunks in a clip. Its lower bound resolves the clamps for short clips."""
ROWS = make_dim_symbol(DimSource("rows"))
"""The batch size, which is the number of independent streams."""


def depends_on_time(dim: Dim) -> bool:
    return STEPS in get_dim_symbols(dim)


def depends_on_rows(dim: Dim) -> bool:
    return ROWS in get_dim_symbols(dim)


def find_time_axes(shape: Shape) -> list[int]:
    return [axis for axis, dim in enumerate(shape) if depends_on_time(dim)]


def replace_item[Item](items: Iterable[Item], index: int, item: Item) -> tuple[Item, ...]:
    return tuple(item if i == index else old for i, old in enumerate(items))


def _merge_factors(factors: Iterable[Dim]) -> tuple[Dim, ...]:
    """Multiply adjacent static factors, and drop those equal to 1."""
    merged: list[Dim] = []
    for factor in factors:
        if merged and isinstance(factor, int) and isinstance(merged[-1], int):
            merged[-1] *= factor
        elif factor != 1:
            merged.append(factor)
    return tuple(merged)


@dataclass(frozen=True)
class Layout:
    """The factors of each axis, outermost first: integers, ROWS, and STEPS for the time index."""

    axes: tuple[tuple[Dim, ...], ...]

    @staticmethod
    def from_shape(shape: Iterable[Dim]) -> Layout:
        """Return the layout in which no axis is merged."""
        return Layout(tuple(_merge_factors([STEPS if depends_on_time(d) else d]) for d in shape))

    def find_axis(self, factor: Dim) -> int | None:
        return next((axis for axis, factors in enumerate(self.axes) if factor in factors), None)

    @property
    def time_axis(self) -> int:
        axis = self.find_axis(STEPS)
        assert axis is not None
        return axis

    @property
    def row_axis(self) -> int | None:
        return self.find_axis(ROWS)

    @property
    def is_time_merged(self) -> bool:
        return self.axes[self.time_axis] != (STEPS,)

    def get_shape(self, length: Dim) -> Shape:
        """Return the shape of `length` elements along time."""
        return tuple(multiply_dims(length if f == STEPS else f for f in axis) for axis in self.axes)

    def split_axes(self) -> Layout:
        """Return the layout that has one axis for each factor."""
        return Layout.from_shape(factor for axis in self.axes for factor in axis or (1,))

    def get_time_extent(self, shape: Shape) -> Dim | None:
        """Return the number of elements along time in the offline `shape`."""
        return divide_dim_exactly(shape[self.time_axis], self.get_shape(1)[self.time_axis])

    def reshape(self, extent: Dim, shape: Shape) -> tuple[Layout, int, int] | None:
        """Return the layout after a Reshape of `extent` time elements to the offline `shape`.

        The two integers are the static factor that follows the time index, before and after the
        Reshape. They differ if frames are merged into samples, or samples are split into frames.
        Returns None if the time index or the batch index would not remain one factor.
        """
        pending = list(_merge_factors(factor for axis in self.axes for factor in axis))
        inner_sizes = 1, 1
        axes = []
        for remaining in shape:
            factors: list[Dim] = []
            while remaining != 1:
                if not pending:
                    return None
                factor = pending.pop(0)
                quotient = divide_dim_exactly(remaining, extent if factor == STEPS else factor)
                if factor == STEPS and not depends_on_rows(remaining):
                    inner = pending.pop(0) if pending and isinstance(pending[0], int) else 1
                    new_inner = divide_dim_exactly(extent * inner, remaining)
                    if not (isinstance(inner, int) and isinstance(new_inner, int)):
                        return None
                    inner_sizes = inner, new_inner
                    pending[:0] = _merge_factors([new_inner])
                    quotient = 1
                elif quotient is None and isinstance(factor, int) and isinstance(remaining, int):
                    if factor % remaining:
                        return None
                    pending.insert(0, factor // remaining)
                    factor = remaining
                    quotient = 1
                if quotient is None:
                    return None
                factors.append(factor)
                remaining = quotient
            axes.append(_merge_factors(factors))
        return None if pending else (Layout(tuple(axes)), *inner_sizes)
