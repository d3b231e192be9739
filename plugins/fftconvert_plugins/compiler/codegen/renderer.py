"""Renders expressions as CUDA source."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...ir.expr import Buffer, Constant, Load, Reduction, get_constant, make_buffer, reads_memory
from ...ir.operations import OPERATIONS
from ...ir.stages import Store
from ...symbolic.evaluation import REDUCTION_IDENTITIES
from ...symbolic.integers import (
    Int,
    Symbol,
    is_even,
    is_uniform,
    make_polynomial,
    multiply_all,
    to_int,
)
from ...symbolic.node import FALSE, TRUE, Expr, Op, walk_nodes
from ...symbolic.substitution import Substitution
from .guards import Guard, is_prefix, list_guarded_operands, merge_guards
from .index import Condition, Index
from .values import Real, format_literal, select_real
from .writer import KernelWriter

_MAX_BRANCH_DEPTH = 4
"""A WHERE over deeper loops and branches is predicated, since a branch repeats shared values."""
_MAX_DEFERRED_FACTOR = 2.0**20
_INTEGER_TEMPLATES = {
    Op.QUOTIENT: "quotient({0}, {1})",
    Op.INT_MIN: "{0} < {1} ? {0} : {1}",
    Op.INT_MAX: "{0} < {1} ? {1} : {0}",
    Op.SELECT: "{0} ? {1} : {2}",
    Op.INDICATOR: "(int){0}",
}


def _measure_depths(values: Iterable[Expr]) -> dict[Expr, int]:
    """Returns how deeply loops and branches nest in each node, operands before their users."""
    depths: dict[Expr, int] = {}
    for node in walk_nodes(values, reads_memory):
        inner = max((depths.get(arg, 0) for arg in node.args), default=0)
        depths[node] = inner + (node.op == Op.REDUCE or (node.op == Op.WHERE and inner > 0))
    return depths


def _apply_with_deferred_factors(value: Expr, operands: list[Real]) -> Real | None:
    """Computes `value` by the arithmetic of `Real`, which defers constant factors, if it can."""
    constants = [get_constant(arg) for arg in value.args]
    factor = constants[-1]
    match value.op:
        case Op.NEG:
            return -operands[0]
        case Op.MUL | Op.DIV if factor and 1e-30 < abs(factor) < 1e30:
            return operands[0] * (factor if value.op == Op.MUL else 1 / factor)
        case Op.MUL if constants == [None, None]:
            return operands[0] * operands[1]
        case Op.ADD | Op.SUB if constants == [None, None]:
            return operands[0] + (operands[1] if value.op == Op.ADD else -operands[1])
    return None


class Renderer:
    """Renders each value once. It must not outlive the C scope in which it first adds a line."""

    def __init__(self, code: KernelWriter, placeholders: Mapping[Any, Real] | None = None) -> None:
        self.code = code
        self.even_integers: list[Int] = []
        """Integers that the enclosing branch guarantees to be even."""
        self._rendered: dict[Expr, tuple[tuple[Guard, Any], ...]] = {
            leaf: (((), value),) for leaf, value in (placeholders or {}).items()
        }
        """The source of each value, with the guard under which it is valid."""
        self._merged_guards: dict[tuple[Expr, Guard], Guard] = {}
        """For each use of a value, the guard that covers all its uses."""
        self._loads: set[tuple[Expr, Guard]] = set()

    def make_child(
        self, placeholders: Mapping[Any, Real] | None = None, guard: Guard = ()
    ) -> Renderer:
        """Returns the renderer for a nested scope, which runs only where `guard` holds."""
        child = Renderer(self.code, placeholders)
        child.even_integers = self.even_integers
        child._rendered = self._rendered | child._rendered
        for value in self._rendered if guard else ():
            if (source := self._find_rendered(value, guard)) is not None:
                child._rendered[value] = (((), source),)
        return child

    def _find_rendered(self, value: Expr, guard: Guard) -> Any:
        merged = self._merged_guards.get((value, guard), guard)
        versions = self._rendered.get(value, ())
        return next((source for valid, source in versions if is_prefix(valid, merged)), None)

    def _record_source(self, value: Expr, guard: Guard, source: Any) -> None:
        self._rendered[value] = (*self._rendered.get(value, ()), (guard, source))

    def _render_once(self, value: Expr, guard: Guard) -> Any:
        guard = guard if reads_memory(value) else ()
        if (source := self._find_rendered(value, guard)) is None:
            guard = self._merged_guards.get((value, guard), guard)
            source = (
                self._define_integer(value)
                if isinstance(value, Int)
                else self._define_value(value, guard)
            )
            self._record_source(value, guard, source)
        return source

    def render_integer(self, value: Int) -> str:
        varying = make_polynomial(
            term for term in value.terms.items() if not all(map(is_uniform, term[0]))
        )
        parts = [self._render_once(varying, ())] if varying.terms else []
        parts += [self._render_term(*term) for term in (value - varying).terms.items()]
        return f"({' + '.join(parts)})" if len(parts) > 1 else next(iter(parts), "0")

    def _render_term(self, atoms: Sequence[Int], coefficient: int) -> str:
        factors = [self._render_once(atom, ()) for atom in atoms if not is_uniform(atom)]
        if (uniform := multiply_all(filter(is_uniform, atoms))).leaves:
            factors.append(str(self.code.get_uniform(uniform)))
        if coefficient != 1 or not factors:
            factors.append(str(coefficient))
        return "(long long)" * self.code.builder.options.wide_indices + " * ".join(factors)

    def _define_integer(self, value: Int) -> str:
        if isinstance(value, Symbol):
            return str(value.name)
        if value.op == Op.POLYNOMIAL:
            return self.code.define_variable(
                " + ".join(self._render_term(*t) for t in value.terms.items())
            )
        args = [
            self.render_integer(a) if isinstance(a, Int) else self.render_condition(a)
            for a in value.args
        ]
        return self.code.define_variable(_INTEGER_TEMPLATES[value.op].format(*args))

    def _render_offset(self, offset: Int) -> str:
        """The constant term comes last, where it becomes the instruction's immediate operand."""
        return f"{self.render_integer(offset - offset.constant_term)} + {offset.constant_term}"

    def render_condition(self, value: Expr, guard: Guard = ()) -> Condition:
        return value == TRUE if value.op == Op.BOOLEAN else str(self._render_once(value, guard))

    def _render_guard(self, guard: Guard) -> Condition:
        tests = (
            self.render_condition(condition, guard[:count]) for count, condition in enumerate(guard)
        )
        return " && ".join(map(str, tests)) or True

    def _is_even(self, value: Int) -> bool:
        return any(is_even(value - even) for even in (to_int(0), *self.even_integers))

    def _define_load(self, load: Load, guard: Guard) -> Real:
        """Two loads of an aligned pair, under the same guard, become one instruction."""
        source = load.source
        is_streaming = isinstance(source, Buffer) and source.index in self.code.streamed_buffers
        first = next(filter(self._is_even, (load.offset, load.offset - 1)), None)
        pair = [] if first is None else [load.replace_args((source, first + i)) for i in range(2)]
        is_paired = pair and all((element, guard) in self._loads for element in pair)
        offset = self._render_offset((pair[0] if is_paired else load).offset)
        address = f"{self.code.get_pointer(source)} + {offset}"
        if not is_paired:
            return self.code.load_real(
                address, self._render_guard(guard), is_streaming=is_streaming
            )
        values = self.code.load_pair(address, self._render_guard(guard), is_streaming=is_streaming)
        self._record_source(pair[0], guard, values.re)
        self._record_source(pair[1], guard, values.im)
        return values.re if load == pair[0] else values.im

    def _define_value(self, value: Expr, guard: Guard) -> Any:
        code = self.code
        if isinstance(value, Constant):
            is_zero = value.value == 0 and math.copysign(1, value.value) > 0
            return code.zero.re if is_zero else code.wrap_real(format_literal(value.value))
        if isinstance(value, Load):
            return self._define_load(value, guard)
        first = value.args[0]
        match value.op:
            case Op.TO_REAL:
                return code.define_real(f"(float){self.render_integer(first)}")
            case Op.LESS_THAN_ZERO:
                constant = first.constant_term
                return code.define_variable(
                    f"{self.render_integer(first - constant)} < {-constant}"
                )
            case Op.NOT:
                return f"!{self.render_condition(first, guard)}"
        operands = [self._render_once(*use) for use in list_guarded_operands(value, guard)]
        if value.op == Op.AND:
            return code.define_variable(" && ".join(operands))
        if value.op == Op.WHERE:
            return select_real(operands[2], operands[0], operands[1])
        if (result := _apply_with_deferred_factors(value, operands)) is not None:
            is_moderate = 1 / _MAX_DEFERRED_FACTOR < abs(result.factor or 1) < _MAX_DEFERRED_FACTOR
            return result if is_moderate else code.define_real(str(result))
        operation = OPERATIONS[value.op]
        source = operation.cuda.format(*(f"({operand})" for operand in operands))
        return code.define_variable(source) if operation.is_condition else code.define_real(source)

    def _assign_guards(
        self, roots: Sequence[tuple[Expr, Guard]], depths: dict[Expr, int]
    ) -> Iterator[tuple[Expr, Guard]]:
        """Gives each value one guard, records the loads, and yields the loops and branches."""
        uses: dict[Expr, dict[Guard, None]] = defaultdict(dict)
        for value, guard in roots:
            uses[value][guard] = None
        for value in filter(reads_memory, reversed(depths)):
            guards = [guard for guard in uses[value] if self._find_rendered(value, guard) is None]
            if not guards or isinstance(value, Int):
                continue
            merged = merge_guards(guards)
            self._merged_guards |= {(value, guard): merged for guard in guards}
            if merged not in guards and merged and not reads_memory(merged[-1]):
                self.render_condition(merged[-1])  # In this order, they need no deep recursion.
            if value.op == Op.LOAD:
                self._loads.add((value, merged))
            elif value.op == Op.REDUCE or (
                value.op == Op.WHERE and 0 < depths[value] <= _MAX_BRANCH_DEPTH
            ):
                yield value, merged
            else:
                for operand, guard in list_guarded_operands(value, merged):
                    uses[operand][guard] = None

    def _define_accumulators(self, guard: Guard, initial_values: Mapping[Any, float]) -> list[str]:
        names = [
            self.code.define_variable(format_literal(v), "float") for v in initial_values.values()
        ]
        for value, name in zip(initial_values, names, strict=True):
            self._record_source(value, guard, self.code.wrap_real(name))
        return names

    def _render_branch(self, values: list[Any], guard: Guard) -> None:
        """Renders WHERE nodes with one condition as an `if`, since a side contains a loop."""
        (test,) = self.render_values([values[0].args[0]], guard)
        names = self._define_accumulators(guard, dict.fromkeys(values, 0.0))
        with self.code.open_if(self._render_guard(guard)):
            for side, heading in ((1, f"if ({test})"), (2, "else")):
                with self.code.open_scope(heading):
                    results = self.make_child(guard=guard).render_values(
                        [v.args[side] for v in values]
                    )
                    for name, result in zip(names, results, strict=True):
                        self.code.add_line(f"{name} = {result};")

    def render_reductions(
        self, reductions: list[Reduction], guard: Guard = (), start: Index | int = 0, step: int = 1
    ) -> list[str]:
        """Renders reductions over the same coordinate as one loop, in which they share loads."""
        code = self.code
        coordinate = reductions[0].coordinate
        is_needed = self._render_guard(guard)
        names = self._define_accumulators(
            guard, {r: REDUCTION_IDENTITIES[r.operation] for r in reductions}
        )
        # Threads that share a reduction take two terms at a time, which can load as a pair.
        width = 2 if step > 1 and self._is_even(coordinate.extent) else 1
        stop = code.get_uniform(coordinate.extent // width)
        with code.open_if(is_needed), code.open_loop(start, stop, step, unroll=8) as iteration:
            first = code.to_symbolic(iteration) * width
            substitutions = [Substitution({coordinate: first + i}) for i in range(width)]
            bodies = [substitute(r.body) for substitute in substitutions for r in reductions]
            terms = self.make_child(guard=guard).render_values(bodies)
            for name, reduction, term in zip(names * width, reductions * width, terms, strict=True):
                combined = OPERATIONS[reduction.operation].cuda.format(
                    name, code.define_variable(str(term))
                )
                code.add_line(f"{name} = {combined};")
        return names

    def _render_scopes(self, roots: Iterable[tuple[Expr, Guard]]) -> None:
        """Renders the loops and branches in `roots`. Those of equal depth may share a scope."""
        roots = list(roots)
        depths = _measure_depths(value for value, _ in roots)
        groups: dict[tuple[int, Op, Expr, Guard], list[Any]] = defaultdict(list)
        for value, guard in self._assign_guards(roots, depths):
            groups[depths[value], value.op, value.args[0], guard].append(value)
        for (_, op, _, guard), values in sorted(groups.items(), key=lambda group: group[0][0]):
            self._render_scopes((condition, guard[:count]) for count, condition in enumerate(guard))
            if pending := [value for value in values if self._find_rendered(value, guard) is None]:
                (self.render_reductions if op == Op.REDUCE else self._render_branch)(pending, guard)

    def render_values(self, roots: Sequence[Expr], guard: Guard = ()) -> list[Real]:
        self._render_scopes((root, guard) for root in roots)
        return [self._render_once(root, guard) for root in roots]

    def render_stores(self, stores: Sequence[Store], pointer: str | None = None) -> None:
        """All loads come first, so that their latencies overlap. `pointer` replaces the buffer."""
        guarded = [
            (s, () if s.condition == TRUE else (s.condition,))
            for s in stores
            if s.condition != FALSE
        ]
        self._render_scopes((store.value, guard) for store, guard in guarded)
        values = {
            (s.condition, s.buffer, s.offset): self._render_once(s.value, guard)
            for s, guard in guarded
        }
        statements: list[tuple[Condition, str]] = []
        for (condition, buffer, offset), value in values.items():
            if self._is_even(offset - 1) and (condition, buffer, offset - 1) in values:
                continue
            second = values.get((condition, buffer, offset + 1)) if self._is_even(offset) else None
            target = pointer or self.code.get_pointer(make_buffer(buffer), is_written=True)
            arguments = f"{target} + {self._render_offset(offset)}, {value}"
            call = f"store2({arguments}, {second});" if second else f"store1({arguments});"
            statements.append((self.render_condition(condition), call))
        for test, group in itertools.groupby(statements, lambda statement: statement[0]):
            with self.code.open_if(test):
                for _, call in group:
                    self.code.add_line(call)
