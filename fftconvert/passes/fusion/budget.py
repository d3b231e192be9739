"""Enforces the limits that bound the time and the recursion depth of fusion."""

from collections.abc import Iterable

from fftconvert_plugins.symbolic.integers import Int
from fftconvert_plugins.symbolic.node import Expr, walk_nodes

from ..heuristics import MAX_EXPRESSION_DEPTH, MAX_INDEX_FACTORS


class UnfusableError(Exception):
    """An operator cannot be fused. The message completes "stopped at NODE: "."""


class BudgetExceededError(UnfusableError):
    """Fusion exceeded one of the limits in `heuristics`."""


def describe_limit(limit: int, unit: str) -> str:
    return f"it exceeds the fusion budget of {limit} {unit}"


def require_within_budget(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise BudgetExceededError(describe_limit(limit, unit))


def require_node_count(expressions: Iterable[Expr], limit: int) -> None:
    require_within_budget(sum(1 for _ in walk_nodes(expressions)), limit, "expression nodes")


class ExpressionMeter:
    """Checks the depth and the polynomial size of expressions, visiting each node once."""

    def __init__(self) -> None:
        self._depths: dict[Expr, int] = {}

    def measure(self, expressions: Iterable[Expr]) -> int:
        """Return the count of nodes in `expressions` that no earlier call has seen."""
        known_count = len(self._depths)
        for node in walk_nodes(expressions, lambda node: node not in self._depths):
            if node not in self._depths:
                depth = 1 + max((self._depths[argument] for argument in node.args), default=0)
                require_within_budget(depth, MAX_EXPRESSION_DEPTH, "nested operations")
                if isinstance(node, Int):
                    factor_count = sum(map(len, node.terms))
                    require_within_budget(factor_count, MAX_INDEX_FACTORS, "factors in an index")
                self._depths[node] = depth
        return len(self._depths) - known_count
