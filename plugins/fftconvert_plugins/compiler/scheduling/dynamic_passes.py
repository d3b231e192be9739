"""Splits a transform of dynamic lengths into passes along one axis each, through temporaries."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...ir.expr import RESULT, ZERO, apply_op, make_where
from ...ir.fft_spec import FftKind
from ...ir.stages import (
    Domain,
    Store,
    Transform,
    bind_stores,
    replace_extent,
)
from ...ir.support import find_head_and_tail, infer_support
from ...symbolic.indexing import bind_axis, filter_coordinates, make_coordinates
from ...symbolic.integers import (
    Coordinate,
    Int,
    make_and,
    make_coordinate,
    make_equal,
    make_or,
    make_select,
    to_int,
)
from ...symbolic.node import TRUE, Expr, Op
from ...symbolic.substitution import Substitution
from ..codegen.emitters.pointwise import add_pointwise_kernels
from . import access
from .axis_passes import order_axes
from .builder import ScheduleBuilder


@dataclass(frozen=True)
class KeptRange:
    """The elements of an axis that a pass loads or stores: all, or a static head and tail.

    A position counts the tail and then the head, so position - tail is the signed index. Where
    the extent is so short that both overlap, an element belongs to the head.
    """

    extent: Int
    head: int | None = None
    tail: int = 0

    @property
    def count(self) -> Int:
        return self.extent if self.head is None else to_int(self.head + self.tail)

    def locate_index(self, position: Int) -> tuple[Expr, Int]:
        """Returns whether `position` holds an element, and that element's index."""
        if self.head is None:
            return TRUE, position
        signed = position - self.tail
        index = make_select(signed < 0, signed + self.extent, signed)
        return make_and(signed < self.extent, make_or(signed >= 0, index >= self.head)), index

    def locate_position(self, index: Int) -> tuple[Expr, Int]:
        """Returns whether the element at `index` is kept, and its position."""
        if self.head is None:
            return TRUE, index
        if not self.tail:
            return index < self.head, index
        is_kept = make_or(index < self.head, index >= self.extent - self.tail)
        return is_kept, self.tail + make_select(index < self.head, index, index - self.extent)


@dataclass(frozen=True)
class DynamicPass:
    """Along every axis, `domain` and the expressions count the positions of the kept elements."""

    axis: int
    kind: FftKind
    inverse: int
    length: Int
    domain: Domain
    input: KeptRange
    output: KeptRange
    values: tuple[Expr, ...]
    stores: tuple[Store, ...]

    @property
    def sign(self) -> int:
        return 1 if self.inverse or self.kind is FftKind.C2R else -1

    @property
    def batch(self) -> list[Coordinate]:
        return [c for c in filter_coordinates(make_coordinates(self.domain)) if c.name != self.axis]

    def read_values(self, position: Int, condition: Expr) -> tuple[Expr, ...]:
        """Returns the input at `position`, or zero unless `condition` holds."""
        substitute = Substitution(bind_axis(self.axis, self.input.count, position))
        return tuple(make_where(condition, substitute(value), ZERO) for value in self.values)

    def read_summands(self, position: Int, condition: Expr) -> tuple[Expr, ...]:
        """Like `read_values`, but a one-sided bin also stands for its conjugate.

        The output of a C2R is then the real part of a complex transform of these values.
        """
        values = self.read_values(position, condition)
        if self.kind is not FftKind.C2R:
            return values
        is_real = self._is_real_bin(position)
        re, im = (apply_op(Op.MUL, value, 2.0) for value in values)
        return make_where(is_real, values[0], re), make_where(is_real, ZERO, im)

    def _is_real_bin(self, index: Int) -> Expr:
        return make_or(index < 1, make_equal(2 * index, self.length))

    def write_result(
        self, position: Int, condition: Expr, result: Sequence[Expr] = RESULT
    ) -> tuple[Store, ...]:
        """Returns the stores of `result` at `position`. DC and Nyquist bins are exactly real."""
        parts = dict(zip(RESULT, result, strict=False))
        if self.kind is FftKind.R2C:
            parts[RESULT[1]] = make_where(self._is_real_bin(position), ZERO, result[1])
        substitute = Substitution(bind_axis(self.axis, self.output.count, position) | parts)
        return bind_stores(self.stores, substitute, condition)


def _find_kept_range(
    builder: ScheduleBuilder, condition: Expr, axis: int, extent: Int, *, allows_tail: bool
) -> KeptRange:
    """Returns a static head and tail that cover `condition`, if they omit half of the axis."""
    bounds = find_head_and_tail(condition, make_coordinate(axis, extent), builder.estimate_value)
    head, tail = (max(builder.signature.get_bounds(bound)[1], 0) for bound in bounds)
    is_pruned = 0 < 2 * (head + tail) <= builder.signature.get_bounds(extent)[1] < math.inf
    if not is_pruned or (tail and not allows_tail):
        return KeptRange(extent)
    return KeptRange(extent, int(head), int(tail))


def _bind_positions(ranges: dict[int, KeptRange]) -> tuple[Substitution, Expr]:
    """Returns the substitution of positions for indices, and the condition that all are valid."""
    replacements: dict[Expr, Expr] = {}
    conditions = []
    for axis, kept in ranges.items():
        is_valid, index = kept.locate_index(make_coordinate(axis, kept.count))
        replacements |= bind_axis(axis, kept.extent, index)
        conditions.append(is_valid)
    return Substitution(replacements), make_and(*conditions)


def iterate_dynamic_passes(
    builder: ScheduleBuilder, stage: Transform, domain: Domain
) -> Iterator[DynamicPass]:
    """The caller adds the kernels of each pass before it takes the next."""
    kind = FftKind(stage.kind)
    result_domain = stage.get_result_domain(domain)
    real_axis = None if kind is FftKind.C2C else stage.axes[-1]
    is_nonzero = make_or(*map(infer_support, stage.values))
    is_stored = make_or(*(store.condition for store in stage.stores))
    inputs, outputs = (
        {
            axis: _find_kept_range(
                builder, condition, axis, shape[axis], allows_tail=axis != real_axis
            )
            for axis in stage.axes
        }
        for condition, shape in ((is_nonzero, domain), (is_stored, result_domain))
    )
    substitute, is_valid = _bind_positions(inputs)
    values = tuple(make_where(is_valid, substitute(value), ZERO) for value in stage.values)
    final_stores = bind_stores(stage.stores, *_bind_positions(outputs))
    order = order_axes(stage, is_first=True)
    for axis in order:
        domain = replace_extent(domain, axis, inputs[axis].count)
    batch = [c for c in filter_coordinates(make_coordinates(domain)) if c.name != order[0]]
    if access.has_contractions(values, batch):
        stores, values = builder.allocate_operand(domain, values, values)
        add_pointwise_kernels(builder, domain, stores)
    output_domain = tuple(outputs[a].count if a in outputs else n for a, n in enumerate(domain))
    channel_axis = access.find_channel_axis(
        builder,
        order,
        (access.group_loads(values), make_coordinates(domain)),
        (access.group_stores(final_stores), make_coordinates(output_domain)),
    )
    for axis in order:
        next_domain = replace_extent(domain, axis, outputs[axis].count)
        stores = final_stores
        next_values: tuple[Expr, ...] = ()
        if axis != order[-1]:
            stores, next_values = builder.allocate_operand(
                next_domain, RESULT, values, channel_axis
            )
        with builder.retain_buffers([*values, *next_values]):
            yield DynamicPass(
                axis,
                kind if axis == real_axis else FftKind.C2C,
                1 if kind is FftKind.C2R else stage.inverse,
                stage.lengths[stage.axes.index(axis)],
                domain,
                inputs[axis],
                outputs[axis],
                values,
                stores,
            )
        domain, values = next_domain, next_values
