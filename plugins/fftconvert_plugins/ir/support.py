"""Finds where an expression can be nonzero, so that work on known zeros is skipped."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from ..symbolic.integers import (
    Coordinate,
    Int,
    is_uniform,
    make_and,
    make_max,
    make_not,
    make_or,
    tabulate_condition,
    to_int,
)
from ..symbolic.node import FALSE, TRUE, Expr, Op, walk_nodes
from .expr import get_constant, is_finite_constant, is_scale_factor

_ZERO_PRESERVING_OPS = Op.WHERE, Op.ADD, Op.SUB, Op.NEG, Op.MUL, Op.DIV


def infer_support(value: Expr) -> Expr:
    """Returns a condition that holds wherever `value` may be nonzero."""
    supports: dict[Expr, Expr] = {}
    for node in walk_nodes([value], lambda node: node.op in _ZERO_PRESERVING_OPS):
        operands = [supports.get(arg, TRUE) for arg in node.args]
        match node.op:
            case Op.WHERE:
                if_true = make_and(node.args[0], operands[1])
                supports[node] = make_or(if_true, make_and(make_not(node.args[0]), operands[2]))
            case Op.ADD | Op.SUB | Op.NEG:
                supports[node] = make_or(*operands)
            case Op.MUL | Op.DIV if is_finite_constant(node.args[1]):
                if node.op == Op.MUL or get_constant(node.args[1]):
                    supports[node] = operands[0]
            case Op.MUL | Op.DIV if is_scale_factor(node.args[1]):
                supports[node] = operands[0]
            case Op.MUL if is_scale_factor(node.args[0]):
                supports[node] = operands[1]
            case Op.CONSTANT if node.value == 0:
                supports[node] = FALSE
    return supports.get(value, TRUE)


def find_head_and_tail(
    condition: Expr, coordinate: Int, estimate_value: Callable[[Int], int]
) -> tuple[Int, Int]:
    """Returns bounds such that `condition` holds only in the first `head` and last `tail` indices.

    They depend only on extents. Of several valid pairs, `estimate_value` selects the shortest.
    """
    zero = to_int(0)
    extent = coordinate.extent if isinstance(coordinate, Coordinate) else to_int(1)
    if condition.op == Op.LESS_THAN_ZERO:
        if is_uniform(head := coordinate - condition.args[0]):
            return head, zero
        if is_uniform(last_excluded := condition.args[0] + coordinate):
            return zero, extent - last_excluded - 1
    elif condition.op == Op.AND:
        ranges = (find_head_and_tail(part, coordinate, estimate_value) for part in condition.args)
        return min(ranges, key=lambda bounds: (extent in bounds, sum(map(estimate_value, bounds))))
    elif condition.op == Op.NOT and condition.args[0].op == Op.AND:
        alternatives = map(make_not, condition.args[0].args)
        heads, tails = zip(
            *(find_head_and_tail(part, coordinate, estimate_value) for part in alternatives),
            strict=True,
        )
        return reduce(make_max, heads), reduce(make_max, tails)
    return (zero if condition == FALSE else extent), zero


@lru_cache(maxsize=1024)
def tabulate_satisfiable(condition: Expr, coordinate: Coordinate, outcome: bool = True) -> Any:
    """For each index of `coordinate`, whose extent is static: can `condition` be `outcome`?"""
    if (tabulated := tabulate_condition(condition)) and tabulated[0] == coordinate:
        return tabulated[1] == outcome
    if condition.op == Op.NOT:
        return tabulate_satisfiable(condition.args[0], coordinate, not outcome)
    if condition.op == Op.AND:
        tables = [tabulate_satisfiable(part, coordinate, outcome) for part in condition.args]
        return (np.all if outcome else np.any)(tables, axis=0)
    return np.full(coordinate.extent.constant_term, condition != (FALSE if outcome else TRUE))
