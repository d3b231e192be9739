"""Guards: the conditions under which a value is used, and so may be loaded."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from ...ir.expr import reads_memory
from ...symbolic.integers import get_conjuncts
from ...symbolic.node import Expr, Op

type Guard = tuple[Expr, ...]
"""Conditions from the outermost to the innermost. Each is evaluated only if those before hold."""


def negate_verbatim(condition: Expr) -> Expr:
    """Negates without simplifying, so that the code of `condition` is reused."""
    return Expr(Op.NOT, (condition,))


def is_prefix(prefix: Guard, guard: Guard) -> bool:
    return guard[: len(prefix)] == prefix


def _drop_redundant_guards(guards: Iterable[Guard]) -> list[Guard]:
    """Joins the two sides of each condition, and drops the guards that another one covers."""
    remaining = dict.fromkeys(guards)
    for length in range(max(map(len, remaining)), 0, -1):
        for *outer, last in [guard for guard in remaining if len(guard) == length]:
            if (*outer, negate_verbatim(last)) in remaining:
                remaining[tuple(outer)] = None
    return [
        guard
        for guard in remaining
        if not any(is_prefix(other, guard) for other in remaining if len(other) < len(guard))
    ]


def _keep_index_conditions(guard: Guard) -> Guard:
    """Only conditions on indices keep a load in bounds. One on data could depend on the load."""
    return tuple(
        part
        for condition in guard
        for part in (
            sorted(get_conjuncts(condition), key=lambda part: part.key)
            if reads_memory(condition)
            else [condition]
        )
        if not reads_memory(part)
    )


def merge_guards(guards: Iterable[Guard]) -> Guard:
    """Returns one guard that holds wherever any of `guards` does."""
    distinct = _drop_redundant_guards(guards)
    if len(distinct) > 1:
        distinct = _drop_redundant_guards(map(_keep_index_conditions, distinct))
    if len(distinct) == 1:
        return distinct[0]
    shared = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*distinct, strict=False))
    prefix = tuple(column[0] for column in shared)
    misses = (negate_verbatim(Expr(Op.AND, guard[len(prefix) :])) for guard in distinct)
    return (*prefix, negate_verbatim(Expr(Op.AND, tuple(misses))))


def list_guarded_operands(value: Expr, guard: Guard) -> list[tuple[Expr, Guard]]:
    """Returns each operand of `value` with the guard under which `value` needs it."""
    if value.op == Op.WHERE:
        condition, if_true, if_false = value.args
        return [
            (if_true, (*guard, condition)),
            (if_false, (*guard, negate_verbatim(condition))),
            (condition, guard),
        ]
    if value.op == Op.AND:
        # Conditions on indices come first, since those on data may load only where they hold.
        ordered = tuple(sorted(value.args, key=reads_memory))
        return [(part, guard + ordered[:count]) for count, part in enumerate(ordered)]
    return [(operand, guard) for operand in value.args]
