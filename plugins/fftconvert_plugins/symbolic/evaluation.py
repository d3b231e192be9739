"""Evaluates expressions on NumPy arrays, or on Python integers of any size."""

from __future__ import annotations

import math
import operator
from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from .node import Expr, Op, walk_nodes

type Functions = Mapping[str, Callable[..., Any]]

FUNCTIONS: dict[str, Callable[..., Any]] = {
    Op.QUOTIENT: np.floor_divide,
    Op.INT_MIN: np.minimum,
    Op.INT_MAX: np.maximum,
    Op.SELECT: np.where,
    Op.INDICATOR: lambda condition: np.asarray(condition, np.int64),
    Op.LESS_THAN_ZERO: lambda value: np.less(value, 0),
    Op.AND: lambda *conditions: reduce(np.logical_and, conditions),
    Op.NOT: np.logical_not,
}
"""The NumPy function of each op. `ir.expr` adds those on real numbers."""
_SCALAR_FUNCTIONS: dict[str, Callable[..., Any]] = {
    Op.QUOTIENT: lambda dividend, divisor: divisor and dividend // divisor,
    Op.INT_MIN: min,
    Op.INT_MAX: max,
    Op.SELECT: lambda condition, if_true, if_false: if_true if condition else if_false,
    Op.INDICATOR: int,
    Op.LESS_THAN_ZERO: lambda value: value < 0,
}
REDUCTION_IDENTITIES: dict[str, float] = {Op.ADD: 0.0, Op.MAX: -math.inf, Op.MIN: math.inf}
"""The operations that a reduction may use, each with its initial value."""
_MAX_LOOP_LENGTH = 128
"""A longer reduction is vectorized along a new axis."""


class _Evaluator:
    def __init__(
        self,
        roots: Sequence[Expr],
        leaf_values: Mapping[Any, Any],
        functions: Functions,
        enclosing: tuple[Expr, _Evaluator] | None = None,
    ) -> None:
        """For the body of a reduction, `enclosing` is its coordinate and the evaluator outside."""
        self._leaf_values = leaf_values
        self._functions = functions
        self._enclosing = enclosing
        use_counts = Counter(arg for node in walk_nodes(roots) for arg in node.args) + Counter(
            roots
        )
        # The arrays may be large, so only those with several uses are cached.
        self._cache: dict[Expr, Any] = {node: None for node, n in use_counts.items() if n > 1}

    def get_value(self, node: Expr) -> Any:
        if self._enclosing and self._enclosing[0] not in node.leaves:
            return self._enclosing[1].get_value(node)
        if (value := self._cache.get(node)) is None:
            value = self._compute_value(node)
            if node in self._cache or node.op == Op.REDUCE:
                self._cache[node] = value
        return value

    def _compute_value(self, node: Expr) -> Any:
        if node in self._leaf_values:
            return self._leaf_values[node]
        match node.op:
            case Op.CONSTANT | Op.BOOLEAN:
                return node.attribute
            case Op.TABLE:
                return node.attribute.values
            case Op.REDUCE:
                return self._compute_reduction(node)
        operands = [self.get_value(arg) for arg in node.args]
        if node.op != Op.POLYNOMIAL:
            return self._functions[node.op](*operands)
        terms = [math.prod((operands[i] for i in atoms), start=n) for n, atoms in node.attribute]
        # Adding the smallest arrays first keeps most partial sums small.
        return reduce(operator.add, sorted(terms, key=lambda term: getattr(term, "size", 0)), 0)

    def _compute_reduction(self, node: Expr) -> Any:
        coordinate, body = node.args
        function: Any = self._functions[node.attribute]
        length = int(self.get_value(coordinate.extent))

        def evaluate_body(index: Any) -> Any:
            leaf_values = {**self._leaf_values, coordinate: index}
            return _Evaluator([body], leaf_values, self._functions, (coordinate, self)).get_value(
                body
            )

        if length <= _MAX_LOOP_LENGTH:
            terms = map(evaluate_body, range(length))
            return reduce(function, terms, REDUCTION_IDENTITIES[node.attribute])
        rank = max(map(np.ndim, self._leaf_values.values()), default=0)
        indices = np.arange(length).reshape(-1, *[1] * rank)
        return function.reduce(np.broadcast_arrays(evaluate_body(indices), indices)[0])


def evaluate(
    roots: Sequence[Expr], leaf_values: Mapping[Any, Any], functions: Functions = FUNCTIONS
) -> list[Any]:
    """A buffer's value is a flat array. Those of coordinates and results broadcast together."""
    evaluator = _Evaluator(roots, leaf_values, functions)
    with np.errstate(all="ignore"):
        return [evaluator.get_value(root) for root in roots]


def evaluate_integer(value: Expr, leaf_values: Mapping[Any, int]) -> int:
    """Evaluates an integer or a condition without overflow."""
    return int(evaluate([value], leaf_values, ChainMap(_SCALAR_FUNCTIONS, FUNCTIONS))[0])
