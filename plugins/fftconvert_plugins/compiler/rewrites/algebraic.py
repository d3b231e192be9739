"""Moves constant factors and sums between stages, to where they cost no extra instruction."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace

from ...ir.expr import (
    ONE,
    RESULT,
    ZERO,
    apply_op,
    get_constant,
    make_load,
    make_table,
    make_where,
    to_real,
)
from ...ir.fft_spec import FftKind
from ...ir.signals import match_window
from ...ir.stages import OverlapAdd, Pipeline, Transform, map_expressions
from ...ir.verifier import verify_pipeline
from ...symbolic.integers import Int, make_coordinate
from ...symbolic.node import Expr, Op, find_nodes
from ...symbolic.substitution import Substitution


def specialize_extents(pipeline: Pipeline, extents: Mapping[Expr, Int]) -> Pipeline:
    specialized: Pipeline = map_expressions(pipeline, Substitution(extents))
    return verify_pipeline(specialized)


def _scale_window(value: Expr, factor: float) -> Expr | None:
    """Returns `factor * value` with the factor in its window, or None if it has no window."""
    if (match := match_window(value)) is None:
        return None
    in_window, sample, weight = match
    table = make_table(weight.source.attribute.values.astype(float) * factor)
    return make_where(in_window, apply_op(Op.MUL, sample, make_load(table, weight.offset)), ZERO)


def fold_scale_into_window(pipeline: Pipeline) -> Pipeline:
    """Moves a constant factor on an inverse transform's bins into the window that follows it."""
    match pipeline.stages:
        case (
            *earlier,
            Transform(stores=()) as inverse,
            OverlapAdd(values=(value,)) as overlap_add,
        ):
            factors = [get_constant(v.args[1]) if v.op == Op.MUL else None for v in inverse.values]
            is_linear = (match := match_window(value)) and match[1] == RESULT[0]
            if (
                is_linear
                and factors[0]
                and len(set(factors)) == 1
                and (scaled := _scale_window(value, factors[0]))
            ):
                inverse = replace(inverse, values=tuple(v.args[0] for v in inverse.values))
                stages = *earlier, inverse, replace(overlap_add, values=(scaled,))
                return verify_pipeline(replace(pipeline, stages=stages))
    return pipeline


def fold_unpacking_gain(pipeline: Pipeline) -> Pipeline:
    """Unpacking a real transform halves each bin. With half the window, the two factors cancel."""
    first, *later = pipeline.stages
    assert isinstance(first, Transform)
    is_packed = first.kind == FftKind.R2C and first.lengths[-1].constant_term % 2 == 0
    if (
        not is_packed
        or len(first.axes) > 1
        or (halved := _scale_window(first.values[0], 0.5)) is None
    ):
        return pipeline
    double_result = Substitution({part: apply_op(Op.MUL, part, 2.0) for part in RESULT})
    later[:1] = [
        replace(stage, values=map_expressions(stage.values, double_result)) for stage in later[:1]
    ]
    first = replace(first, values=(halved,), stores=map_expressions(first.stores, double_result))
    return verify_pipeline(replace(pipeline, stages=(first, *later)))


def fold_skip_connection(pipeline: Pipeline) -> Pipeline:
    """Rewrites `convolve(x, h) + c * x` as one convolution, which reads `x` only once."""
    match pipeline.stages:
        case (
            Transform(kind=FftKind.R2C, inverse=0, axes=(axis,), lengths=(length,)) as forward,
            Transform(kind=FftKind.C2R, stores=(store,)) as inverse,
        ) if (inverse.axes, inverse.lengths) == (forward.axes, forward.lengths):
            sums = [node for node in find_nodes(Op.ADD, [store.value]) if RESULT[0] in node.args]
        case _:
            return pipeline
    for total in sums:
        skip = total.args[total.args[0] == RESULT[0]]
        operand_orders = itertools.permutations(skip.args) if skip.op == Op.MUL else ()
        for signal, factor in (*operand_orders, (skip, ONE)):
            is_constant_along_axis = factor.leaves.isdisjoint(
                {make_coordinate(axis, length), *RESULT}
            )
            is_input = forward.values[0] in (signal, make_where(store.condition, signal, ZERO))
            is_only_use = RESULT[0] not in Substitution({total: ZERO})(store.value).leaves
            if is_constant_along_axis and is_input and is_only_use:
                gain = apply_op(Op.DIV, factor, to_real(length))
                pairs = zip(inverse.values, RESULT, strict=True)
                values = tuple(
                    apply_op(Op.ADD, v, apply_op(Op.MUL, part, gain)) for v, part in pairs
                )
                store = replace(store, value=Substitution({total: RESULT[0]})(store.value))
                stages = forward, replace(inverse, values=values, stores=(store,))
                return verify_pipeline(replace(pipeline, stages=stages))
    return pipeline
