"""The conditions on sizes that tracing assumed, and a search for sizes that violate them."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import sympy
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from .axes import (
    UNBOUNDED_SIZE,
    DynamicAxis,
    Sizes,
    SizeVariable,
    get_guard_location,
    get_input_nodes,
)

type SymbolTable = Mapping[sympy.Symbol, DynamicAxis]
"""The axis whose extent each symbol of a trace stands for."""

_GEOMETRIC_GRID = {round(2 ** (k / 2)) for k in range(2 * UNBOUNDED_SIZE.bit_length())}
_MAX_STEP_COUNT = 32
"""How many multiples of each constant are searched on either side of a boundary."""
_MAX_CORNER_COUNT = 27


@dataclass(frozen=True, eq=False)
class Condition:
    """A guard of a trace. `is_branch` marks Python control flow, as opposed to an operator's."""

    expression: sympy.Expr
    location: str
    is_branch: bool
    axes: SymbolTable

    def __str__(self) -> str:
        names = {symbol: sympy.Symbol(axis.name) for symbol, axis in self.axes.items()}
        return f"{self.expression.xreplace(names)} at {self.location}"

    @cached_property
    def variables(self) -> list[SizeVariable]:
        return list(dict.fromkeys(axis.variable for axis in self.axes.values()))

    @cached_property
    def constants(self) -> set[int]:
        return {abs(int(constant)) for constant in self.expression.atoms(sympy.Integer)} - {0}

    def _compile(self, expression: sympy.Expr) -> Callable[[Sizes], Any]:
        function = sympy.lambdify(list(self.axes), expression, [SYMPY_INTERP], PythonPrinter())

        def evaluate(sizes: Sizes) -> Any:
            try:
                return function(*(axis.get_extent(sizes) for axis in self.axes.values()))
            except (ArithmeticError, ValueError):  # An earlier condition excludes `sizes`.
                return None

        return evaluate

    @cached_property
    def _predicate(self) -> Callable[[Sizes], Any]:
        return self._compile(self.expression)

    @cached_property
    def comparisons(self) -> list[Callable[[Sizes], Any]]:
        """Predicates whose values change where a relation starts or stops to hold."""
        relations = self.expression.atoms(sympy.Rel)
        orders = sympy.StrictLessThan, sympy.LessThan
        return [
            self._compile(order(*relation.args, evaluate=False))
            for relation in relations
            for order in orders
        ]

    def is_violated(self, sizes: Sizes) -> bool:
        return self._predicate(sizes) is False


def make_symbol_table(program: ExportedProgram, axes: Sequence[DynamicAxis]) -> SymbolTable:
    """Map the symbols of `program` to `axes`."""
    nodes = get_input_nodes(program)
    table = {}
    for axis in axes:
        # `_expr` precedes the replacements that later guards imply.
        extent = nodes[axis.input_index].meta["val"].shape[axis.index].node._expr
        table[extent] = axis
        # A saved program declares a derived extent, such as 2 * s0, by its root symbol.
        table[axis.variable.symbol] = replace(axis, name=axis.variable.name, scale=1, offset=0)
    return table


def make_conditions(
    guards: Iterable[Any], symbols: SymbolTable, *, has_branches: bool = False
) -> list[Condition]:
    """Return the `guards` that depend only on input extents.

    With `has_branches`, a guard that `capture` did not attribute to an operator is a branch.
    """
    return [
        Condition(
            guard.expr,
            get_guard_location(guard),
            is_branch=has_branches and not isinstance(guard.sloc, str),
            axes={symbol: symbols[symbol] for symbol in sorted(guard.expr.free_symbols, key=str)},
        )
        for guard in guards
        if guard.expr.free_symbols <= symbols.keys()
    ]


def read_conditions(program: ExportedProgram, axes: Sequence[DynamicAxis]) -> list[Condition]:
    """Return the conditions that tracing and decomposing `program` have assumed so far."""
    if not axes:
        return []
    shape_env = get_input_nodes(program)[0].meta["val"].fake_mode.shape_env
    return make_conditions(shape_env.guards, make_symbol_table(program, axes))


def _find_boundaries(
    predicate: Callable[[Sizes], Any], sizes: Sizes, variable: SizeVariable, grid: Sequence[int]
) -> Iterator[int]:
    """Bisect each interval of `grid` at whose ends `predicate` differs."""
    results = [predicate(sizes | {variable: value}) for value in grid]
    for (low, low_result), (high, high_result) in itertools.pairwise(
        zip(grid, results, strict=True)
    ):
        if low_result != high_result:
            while high - low > 1:
                middle = (low + high) // 2
                if predicate(sizes | {variable: middle}) == low_result:
                    low = middle
                else:
                    high = middle
            yield high


def list_candidate_values(
    variable: SizeVariable, sizes: Sizes, conditions: Sequence[Condition], steps: Iterable[int] = ()
) -> list[int]:
    """Return the values of `variable` at which `conditions` may change, nearest to `sizes` first.

    They are a geometric grid over the whole range, the boundaries of every relation, and around
    those the multiples of `steps` and of the constants, which cover conditions on a remainder.
    """
    origin = sizes[variable]
    limits = {variable.minimum, origin, variable.maximum}
    grid = sorted(limits.union(filter(variable.is_in_range, _GEOMETRIC_GRID)))
    relevant = [condition for condition in conditions if variable in condition.variables]
    constants = {1}.union(*(condition.constants for condition in relevant))
    anchors = {origin}
    for predicate in (predicate for condition in relevant for predicate in condition.comparisons):
        # A condition on a remainder has a boundary in most intervals; the multiples cover it.
        anchors.update(itertools.islice(_find_boundaries(predicate, sizes, variable, grid), 2))
    values = set(grid)
    for anchor, step in itertools.product(anchors, constants.union(steps)):
        start = anchor - anchor % step
        values.update(range(start - _MAX_STEP_COUNT * step, start + _MAX_STEP_COUNT * step, step))
        values.update(start + remainder for remainder in constants if remainder < step)
    return sorted(filter(variable.is_in_range, values), key=lambda value: abs(value - origin))


def _iterate_violations(condition: Condition, sizes: Sizes, steps: set[int]) -> Iterator[Sizes]:
    """Yield sizes that violate `condition` and differ from `sizes` in one variable."""
    for variable in condition.variables:
        values = list_candidate_values(variable, sizes, [condition], steps)
        yield from filter(condition.is_violated, (sizes | {variable: value} for value in values))


def _measure_distance(a: Sizes, b: Sizes) -> float:
    return sum(abs(math.log(a[variable] / b[variable])) for variable in a)


def find_violation(path: Sequence[Condition], index: int, sizes: Sizes) -> Sizes | None:
    """Return sizes in the declared ranges that reach `path[index]` and violate it.

    `sizes` satisfy `path`. The result keeps the earlier branches, violates as few other conditions
    as possible, and is otherwise nearest to `sizes`.
    """
    condition = path[index]
    earlier_branches = [earlier for earlier in path[:index] if earlier.is_branch]
    steps = set[int]().union(*(other.constants for other in path))
    # With bounded ranges, a product may exceed its limit only if several variables change.
    corners = itertools.product(*((sizes[v], v.maximum, v.minimum) for v in condition.variables))
    corner_count = _MAX_CORNER_COUNT if len(condition.variables) > 1 else 1
    for corner in itertools.islice(corners, corner_count):
        origin = sizes | dict(zip(condition.variables, corner, strict=True))
        violations = [
            violation
            for violation in _iterate_violations(condition, origin, steps)
            if not any(branch.is_violated(violation) for branch in earlier_branches)
        ]
        if violations:
            violations.sort(key=lambda violation: _measure_distance(violation, sizes))
            return min(violations, key=lambda v: sum(other.is_violated(v) for other in path))
    return None


def _suggest_dim(condition: Condition, variable: SizeVariable, sizes: Sizes) -> tuple[str, int]:
    """Return a declaration of `variable` that implies `condition`, and its most extreme value."""

    def is_violated(value: int) -> bool:
        return variable.is_in_range(value) and condition.is_violated(sizes | {variable: value})

    origin = sizes[variable]
    values = list_candidate_values(variable, sizes, [condition])
    violations = list(filter(is_violated, values))
    low = max((value + 1 for value in violations if value < origin), default=variable.minimum)
    high = min((value - 1 for value in violations if value > origin), default=variable.maximum)
    is_narrow = origin // 2 < low and high < 2 * origin
    if is_narrow and any(not (low <= value <= high or is_violated(value)) for value in values):
        periods = {a * b for a in condition.constants for b in (1, *condition.constants)}
        for period in sorted(periods):
            aligned = (value - (value - origin) % period for value in values)
            if not any(map(is_violated, aligned)):
                offset = f" + {origin % period}" if origin % period else ""
                return f'{period} * Dim("{variable.name}_steps"){offset}', origin
    if low == high:
        return f"a static axis for {variable.name}", origin
    arguments = [f'"{variable.name}"']
    arguments += [f"min={low}"] if low > 1 else []
    arguments += [f"max={high}"] if high < UNBOUNDED_SIZE else []
    extreme = low if violations and violations[0] < origin else high
    return f"Dim({', '.join(arguments)})", extreme


def explain_violation(conditions: Iterable[Condition], example: Sizes, sizes: Sizes) -> str:
    """Name a condition that `sizes` violate and the Dims that exclude them, or return ""."""
    violated = [condition for condition in conditions if condition.is_violated(sizes)]
    if not violated:
        return ""
    condition = max(violated, key=lambda condition: condition.is_branch)
    expression = condition.expression
    if isinstance(expression, sympy.Eq) and all(side.is_Symbol for side in expression.args):
        suggestions = [f'Dim("{condition.variables[0].name}") for both axes']
    else:
        suggestions = []
        extremes = dict(example)
        for variable in sorted(condition.variables, key=lambda v: sizes[v] == example[v]):
            suggestion, extremes[variable] = _suggest_dim(condition, variable, extremes)
            suggestions.append(suggestion)
    return f" Tracing assumed {condition}; declare {' and '.join(suggestions)} in dynamic_shapes."
