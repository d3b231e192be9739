"""Replaces nodes in an expression, and simplifies the nodes that use them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .node import CONSTRUCTORS, TRUE, Expr, Op


class Substitution:
    """Makes all `replacements` at once. Calls share a cache, and no depth overflows the stack."""

    def __init__(self, replacements: Mapping[Any, Expr]) -> None:
        self._replacements = replacements
        self._results = dict(replacements)
        self._affected_leaves = frozenset[Expr]().union(*(node.leaves for node in replacements))
        self._inside_reductions: dict[Expr, Substitution] = {}

    def __call__(self, root: Expr) -> Any:
        results = self._results
        pending = [root]
        while pending:
            node = pending[-1]
            if node in results:
                pending.pop()
            elif not node.args or node.leaves.isdisjoint(self._affected_leaves):
                results[node] = node
            elif node.op == Op.REDUCE and node.args[0] in self._replacements:
                results[node] = _rebuild_node(
                    node, list(map(self._exclude(node.args[0]), node.args))
                )
            else:
                operands = self._get_live_operands(node)
                if missing := [operand for operand in operands if operand not in results]:
                    pending += missing
                elif len(operands) < len(node.args):
                    results[node] = results[operands[0]]
                else:
                    results[node] = _rebuild_node(node, [results[operand] for operand in operands])
        return results[root]

    def _get_live_operands(self, node: Expr) -> tuple[Expr, ...]:
        """A WHERE needs its condition first, and then only one side if that became constant."""
        if node.op == Op.WHERE:
            if (condition := self._results.get(node.args[0])) is None:
                return node.args[:1]
            if condition.op == Op.BOOLEAN:
                return (node.args[1 if condition == TRUE else 2],)
        return node.args

    def _exclude(self, coordinate: Expr) -> Substitution:
        """Returns the substitution for a reduction that binds `coordinate` itself."""
        if coordinate not in self._inside_reductions:
            others = {old: new for old, new in self._replacements.items() if old != coordinate}
            self._inside_reductions[coordinate] = Substitution(others)
        return self._inside_reductions[coordinate]


def _rebuild_node(node: Expr, args: list[Any]) -> Expr:
    return node if tuple(args) == node.args else CONSTRUCTORS[node.op](node.attribute, args)
