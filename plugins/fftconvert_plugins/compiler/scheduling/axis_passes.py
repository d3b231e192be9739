"""Splits a transform into passes along one axis each, which skip known zeros and unused bins."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...ir.expr import RESULT
from ...ir.fft_spec import ElementFormat, Fft1dSpec, FftKind, StoredRange
from ...ir.stages import Domain, Store, Transform, map_expressions
from ...ir.support import infer_support, tabulate_satisfiable
from ...symbolic.indexing import bind_axis, filter_coordinates, make_coordinates
from ...symbolic.integers import Coordinate, Int, make_coordinate, make_or, make_select, to_int
from ...symbolic.node import TRUE, Expr
from ...symbolic.substitution import Substitution


@dataclass(frozen=True)
class FftOperand:
    """The input or the output of a pass: the coordinate along a row, and the element format."""

    axis: int
    length: int
    format: ElementFormat

    @property
    def coordinate(self) -> Int:
        return make_coordinate(self.axis, self.length)

    def list_indices(self, element: Int) -> list[Int]:
        """Returns the indices in the row that one element of the FFT core holds."""
        return [2 * element, 2 * element + 1] if self.format is ElementFormat.PACKED else [element]

    def bind_coordinate(self, index: Int) -> dict[Expr, Expr]:
        return bind_axis(self.axis, self.length, index)


@dataclass(frozen=True)
class AxisPass:
    """Along the other axes, `domain` and the expressions count only the stored elements."""

    axis: int
    spec: Fft1dSpec
    domain: Domain
    values: tuple[Expr, ...]
    input_range: StoredRange
    output_range: StoredRange
    stores: tuple[Store, ...] = ()
    filter: tuple[Expr, ...] = ()
    """For a round trip, the input of the inverse in terms of the forward transform's result."""

    def _make_operand(self, length: int, is_real: bool) -> FftOperand:
        return FftOperand(
            self.axis, length, self.spec.signal_format if is_real else ElementFormat.COMPLEX
        )

    @property
    def input(self) -> FftOperand:
        return self._make_operand(self.input_range.length, self.spec.kind is FftKind.R2C)

    @property
    def spectrum(self) -> FftOperand:
        return self._make_operand(self.spec.bin_count, is_real=False)

    @property
    def output(self) -> FftOperand:
        return self._make_operand(
            self.output_range.length, self.spec.kind is FftKind.C2R or self.spec.is_round_trip
        )

    @property
    def other_coordinates(self) -> list[Coordinate]:
        return [c for c in filter_coordinates(make_coordinates(self.domain)) if c.name != self.axis]


def _find_stored_range(condition: Expr, axis: int, length: int) -> StoredRange:
    """Returns the shortest head and tail that cover every index at which `condition` can hold."""
    if length == 1 or condition == TRUE:
        return StoredRange(length, length)
    indices = np.flatnonzero(tabulate_satisfiable(condition, make_coordinate(axis, length)))
    edges = np.r_[-1, indices, length]
    widest_gap = int(np.diff(edges).argmax())
    head = int(edges[widest_gap]) + 1
    tail = length - int(edges[widest_gap + 1])
    return (
        StoredRange(length, head, tail) if 0 < head + tail < length else StoredRange(length, length)
    )


def expand_stored_coordinates(ranges: Mapping[int, StoredRange]) -> Substitution:
    """Rewrites the coordinates of whole axes in terms of those that count the stored elements."""
    replacements: dict[Expr, Int] = {}
    for axis, stored in ranges.items():
        if gap := stored.length - stored.count:
            index = make_coordinate(axis, stored.count)
            replacements[make_coordinate(axis, stored.length)] = make_select(
                index < stored.head, index, index + gap
            )
    return Substitution(replacements)


def order_axes(stage: Transform, *, is_first: bool) -> list[int]:
    """The real axis is first in an R2C and last in a C2R. An inverse reverses the forward order."""
    real_axes = [] if stage.kind == FftKind.C2C else [stage.axes[-1]]
    is_forward_order = stage.kind == FftKind.R2C or (is_first and not real_axes)
    complex_axes = sorted(set(stage.axes) - set(real_axes), reverse=is_forward_order)
    return real_axes + complex_axes if stage.kind == FftKind.R2C else complex_axes + real_axes


def split_into_passes(
    stage: Transform, domain: Domain, *, is_first: bool, is_last: bool
) -> list[AxisPass]:
    kind = FftKind(stage.kind)
    result_domain = stage.get_result_domain(domain)
    is_nonzero = make_or(*map(infer_support, stage.values)) if is_first else TRUE
    is_stored = make_or(*(store.condition for store in stage.stores)) if is_last else TRUE
    inputs = {a: _find_stored_range(is_nonzero, a, domain[a].constant_term) for a in stage.axes}
    outputs = {
        a: _find_stored_range(is_stored, a, result_domain[a].constant_term) for a in stage.axes
    }
    order = order_axes(stage, is_first=is_first)
    passes = []
    for index, axis in enumerate(order):
        ranges = {
            a: (outputs if i < index else inputs)[a] for i, a in enumerate(order) if a != axis
        }
        shape = tuple(to_int(ranges[a].count) if a in ranges else n for a, n in enumerate(domain))
        length = stage.lengths[stage.axes.index(axis)].constant_term
        spec = Fft1dSpec(
            kind if axis == stage.axes[-1] else FftKind.C2C, length, bool(stage.inverse)
        )
        expand = expand_stored_coordinates(ranges)
        values = RESULT if index else map_expressions(stage.values, expand)
        stores = map_expressions(stage.stores, expand) if axis == order[-1] else ()
        passes.append(AxisPass(axis, spec, shape, values, inputs[axis], outputs[axis], stores))
    return passes


def merge_round_trip(forward: AxisPass, inverse: AxisPass) -> AxisPass | None:
    """Returns both passes as one, in which the spectrum stays in registers."""
    kinds = forward.spec.kind, inverse.spec.kind
    is_inverse = (
        kinds in ((FftKind.R2C, FftKind.C2R), (FftKind.C2C, FftKind.C2C)) and inverse.spec.inverse
    )
    is_same_axis = (forward.axis, forward.spec.length) == (inverse.axis, inverse.spec.length)
    if (
        not (is_inverse and is_same_axis)
        or forward.spec.inverse
        or forward.spec.is_round_trip
        or forward.stores
    ):
        return None
    spec = replace(forward.spec, is_round_trip=True)
    return replace(
        forward,
        spec=spec,
        output_range=inverse.output_range,
        stores=inverse.stores,
        filter=inverse.values,
    )
