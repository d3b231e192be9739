"""Integers and conditions on them, in a normal form in which a layout and its inverse cancel.

An integer is a polynomial of atoms: leaves, quotients, minima, maxima and selects. A remainder is
`a - a // b * b`, so the coordinates that a reshape splits an offset into add up to it again.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property, lru_cache, reduce
from typing import Any

import numpy as np

from .bounds import Bounds, clamp_to_nonnegative, divide_bounds, multiply_bounds
from .evaluation import evaluate
from .node import CONSTRUCTORS, FALSE, TRUE, Expr, Op, register_constructor

type Monomial = tuple[Int, ...]
type Term = tuple[Monomial, int]
_MAX_TABULATED_EXTENT = 1 << 16


class Int(Expr):
    """`==` compares structure. `<` and `>=` return conditions, which are not Python booleans."""

    def __init__(self, op: Op, args: tuple[Any, ...] = (), attribute: Any = None) -> None:
        super().__init__(op, args, attribute)
        self.has_assumption: bool = any(getattr(arg, "has_assumption", False) for arg in args)
        """Whether a bound comes from `assume_lower_bound`, and so does not follow from `key`."""
        if op != Op.POLYNOMIAL:
            self.bounds = self._compute_atom_bounds()

    def _compute_atom_bounds(self) -> Bounds:
        operands = [arg.bounds for arg in self.args if isinstance(arg, Int)]
        lows = [low for low, _ in operands]
        highs = [high for _, high in operands]
        match self.op:
            case Op.SYMBOL | Op.VARIABLE:
                return self.attribute[1], self.attribute[2]
            case Op.EXTENT:
                return 1, math.inf
            case Op.COORDINATE:
                return 0, highs[0] - 1
            case Op.TRUNCATED_QUOTIENT:
                return -math.inf, math.inf
            case Op.INDICATOR:
                return 0, 1
            case Op.SELECT:
                return min(lows), max(highs)
            case Op.INT_MIN:
                return min(lows), min(highs)
            case Op.INT_MAX:
                return max(lows), max(highs)
        return divide_bounds(
            *(operands if is_uniform(self) else map(clamp_to_nonnegative, operands))
        )

    @cached_property
    def bounds(self) -> Bounds:
        term_bounds = [
            reduce(multiply_bounds, [(n, n), *(atom.bounds for atom in atoms)])
            for atoms, n in self.terms.items()
        ]
        return sum(low for low, _ in term_bounds), sum(high for _, high in term_bounds)

    @cached_property
    def terms(self) -> dict[Monomial, int]:
        """The coefficient of each monomial. None is zero."""
        if self.op != Op.POLYNOMIAL:
            return {(self,): 1}
        return {tuple(self.args[i] for i in atoms): n for n, atoms in self.attribute}

    @property
    def constant_term(self) -> int:
        return self.terms.get((), 0)

    @property
    def static_value(self) -> int | None:
        """The value, if it depends on no leaf."""
        return None if self.leaves else self.constant_term

    def __add__(self, other: Int | int) -> Int:
        return make_polynomial([*self.terms.items(), *to_int(other).terms.items()])

    def __mul__(self, other: Int | int) -> Int:
        pairs = ((a, b) for a in self.terms.items() for b in to_int(other).terms.items())
        return make_polynomial((_sort_nodes(a + b), m * n) for (a, m), (b, n) in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Int:
        return make_polynomial((atoms, -n) for atoms, n in self.terms.items())

    def __sub__(self, other: Int | int) -> Int:
        return self + -other

    def __rsub__(self, other: int) -> Int:
        return -self + other

    def __floordiv__(self, other: Int | int) -> Int:
        return make_quotient(self, to_int(other))

    def __rfloordiv__(self, other: int) -> Int:
        return to_int(other) // self

    def __mod__(self, other: Int | int) -> Int:
        return self - self // other * other

    def __lt__(self, other: Int | int) -> Expr:
        return make_less_than_zero(self - other)

    def __ge__(self, other: Int | int) -> Expr:
        return make_less_than_zero(other - self - 1)


class Symbol(Int):
    """A named unknown with a range: a SYMBOL, or a VARIABLE that differs within a kernel."""

    @property
    def name(self) -> Any:
        return self.attribute[0]


class Coordinate(Int):
    """A loop index from 0 up to `extent`. A stage's own coordinates are named by their axes."""

    @property
    def name(self) -> Any:
        return self.attribute

    @property
    def extent(self) -> Int:
        return self.args[0]  # type: ignore[no-any-return]


def _sort_nodes(nodes: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(sorted(nodes, key=lambda node: node.key))


def _get_term_order(term: Term) -> tuple[int, list[bytes]]:
    return len(term[0]), [atom.key for atom in term[0]]


def make_polynomial(terms: Iterable[Term]) -> Int:
    coefficients: dict[Monomial, int] = defaultdict(int)
    for monomial, coefficient in terms:
        coefficients[monomial] += coefficient
    nonzero = sorted((term for term in coefficients.items() if term[1]), key=_get_term_order)
    if len(nonzero) == 1 and len(nonzero[0][0]) == nonzero[0][1] == 1:
        return nonzero[0][0][0]
    atoms = _sort_nodes({atom for monomial, _ in nonzero for atom in monomial})
    encoded = tuple((n, tuple(map(atoms.index, monomial))) for monomial, n in nonzero)
    return Int(Op.POLYNOMIAL, atoms, encoded)


def _rebuild_polynomial(encoded: Any, atoms: list[Int]) -> Int:
    products = (multiply_all(atoms[i] for i in indices) * int(n) for n, indices in encoded)
    return make_polynomial(term for product in products for term in product.terms.items())


@lru_cache(maxsize=4096)
def _make_literal(value: int) -> Int:
    return make_polynomial([((), value)])


def to_int(value: Int | int) -> Int:
    return value if isinstance(value, Int) else _make_literal(int(value))


def unwrap_int(value: Int) -> Int | int:
    """Returns a Python integer if `value` depends on no leaf."""
    return value if value.leaves else value.constant_term


def make_symbol(name: Hashable, lower: float, upper: float = math.inf) -> Symbol:
    return Symbol(Op.SYMBOL, attribute=(name, lower, upper))


def make_variable(name: str, lower: float, upper: float) -> Symbol:
    return Symbol(Op.VARIABLE, attribute=(name, lower, upper))


def make_extent(tensor: int | str, axis: int) -> Int:
    """Returns an extent of a node's input. It is at least 1 wherever a kernel runs."""
    return Int(Op.EXTENT, attribute=(tensor, axis))


def make_coordinate(name: int | str, extent: Int | int) -> Int:
    """Returns a `Coordinate`, or the integer 0 if `extent` is 1."""
    extent = to_int(extent)
    return to_int(0) if extent.static_value == 1 else Coordinate(Op.COORDINATE, (extent,), name)


CONSTRUCTORS[Op.POLYNOMIAL] = _rebuild_polynomial
CONSTRUCTORS[Op.COORDINATE] = lambda name, args: make_coordinate(name, *args)


def assume_lower_bound(value: Int, lower: int) -> Int:
    """Returns an equal integer with the bound `lower`, if `value` is an atom plus a constant."""
    atom = value - value.constant_term
    if atom.op == Op.POLYNOMIAL or value.bounds[0] >= lower:
        return value
    bounded = atom.replace_args(atom.args)
    bounded.bounds = lower - value.constant_term, atom.bounds[1]
    bounded.has_assumption = True
    return bounded + value.constant_term


def is_uniform(value: Expr) -> bool:
    """Whether `value` depends only on extents and symbols, and so is constant within a launch."""
    return all(leaf.op in (Op.EXTENT, Op.SYMBOL) for leaf in value.leaves)


def is_even(value: Int) -> bool:
    """Whether `value` is even for all values of its atoms."""
    return not any(n % 2 for n in value.terms.values())


def multiply_all(values: Iterable[Int]) -> Int:
    return reduce(Int.__mul__, values, to_int(1))


def _maximize_coordinates(value: Int) -> Int:
    """Returns an upper bound of `value` in which each coordinate is at the end of its range."""
    terms: list[Term] = []
    for atoms, n in value.terms.items():
        if any(isinstance(a, Coordinate) for a in atoms) and min(a.bounds[0] for a in atoms) >= 0:
            ends = (atom.extent - 1 if isinstance(atom, Coordinate) else atom for atom in atoms)
            terms += (multiply_all(ends) * max(n, 0)).terms.items()
        else:
            terms.append((atoms, n))
    return make_polynomial(terms)


def _relax_term(atom: Int, n: int) -> list[Int]:
    """Returns upper bounds of `n * atom` in terms of the atom's operands."""
    if atom.op == (Op.INT_MIN if n > 0 else Op.INT_MAX):
        return [operand * n for operand in atom.args]
    divisor = atom.args[1].static_value if atom.op == Op.QUOTIENT else None
    if divisor and n % divisor == 0:
        return [(atom.args[0] - (divisor - 1) * (n < 0)) * (n // divisor)]
    return []


def _iterate_upper_bounds(value: Int) -> Iterator[float]:
    """Yields upper bounds of `value`, the cheapest first. Later ones let equal terms cancel."""
    yield value.bounds[1]
    if is_uniform(value):
        for atoms, n in value.terms.items():
            for relaxed in _relax_term(atoms[0], n) if len(atoms) == 1 else ():
                yield make_polynomial(
                    [*value.terms.items(), (atoms, -n), *relaxed.terms.items()]
                ).bounds[1]
    else:
        value = _maximize_coordinates(value)
        yield value.bounds[1]
    if any(len(atoms) > 1 for atoms in value.terms) and all(
        atom.bounds[0] > -math.inf for atoms in value.terms for atom in atoms
    ):
        # With each atom written as its lower bound plus a nonnegative symbol, a - a * b is -b' * a.
        shifted = (
            multiply_all(make_symbol(atom.key, 0) + int(atom.bounds[0]) for atom in atoms) * n
            for atoms, n in value.terms.items()
        )
        yield sum(shifted, to_int(0)).bounds[1]


def is_never_positive(value: Int) -> bool:
    return any(bound <= 0 for bound in _iterate_upper_bounds(value))


def get_lower_bound(value: Int) -> float:
    return -min(_iterate_upper_bounds(-value))


def divide_exactly(dividend: Int, divisor: Int) -> Int | None:
    """Returns the polynomial quotient, or None if there is a remainder."""
    if not divisor.terms:
        return None
    leading_atoms, leading_coefficient = max(divisor.terms.items(), key=_get_term_order)
    quotient = to_int(0)
    while dividend.terms:
        atoms, n = max(dividend.terms.items(), key=_get_term_order)
        if n % leading_coefficient or any(
            atoms.count(a) < leading_atoms.count(a) for a in leading_atoms
        ):
            return None
        remaining_atoms = list(atoms)
        for atom in leading_atoms:
            remaining_atoms.remove(atom)
        step = make_polynomial([(tuple(remaining_atoms), n // leading_coefficient)])
        quotient += step
        dividend -= step * divisor
    return quotient


@register_constructor(Op.QUOTIENT)
def make_quotient(dividend: Int, divisor: Int) -> Int:
    """Floor division, in which division by zero gives zero.

    Kernels divide unsigned, so operands that are not uniform must be nonnegative where used.
    """
    if (constant := divisor.static_value) is not None:
        if constant <= 0:
            return -dividend // -constant if constant else divisor
        whole = make_polynomial((atoms, n // constant) for atoms, n in dividend.terms.items())
        if constant == 1 or not dividend.leaves:
            return whole
    else:
        groups: dict[Monomial, list[Term]] = defaultdict(list)
        for term in dividend.terms.items():
            groups[tuple(atom for atom in term[0] if not is_uniform(atom))].append(term)
        parts = (divide_exactly(make_polynomial(terms), divisor) for terms in groups.values())
        whole = sum((part for part in parts if part is not None), to_int(0))
    remainder = dividend - whole * divisor
    if not is_never_positive(-remainder):
        return Int(Op.QUOTIENT, (dividend, divisor))
    if not remainder.terms or (remainder < divisor) == TRUE:
        return whole
    return whole + Int(Op.QUOTIENT, (remainder, divisor))


def ceil_divide(dividend: Int, divisor: Int | int) -> Int:
    return (dividend + divisor - 1) // divisor


def _order_operands(a: Int, b: Int) -> tuple[Int, Int] | None:
    """Returns the smaller and the larger operand, if their order is the same for all values."""
    difference = a - b
    if is_never_positive(difference):
        return a, b
    return (b, a) if is_never_positive(-difference) else None


@register_constructor(Op.INT_MIN)
def make_min(a: Int, b: Int) -> Int:
    return (
        ordered[0] if (ordered := _order_operands(a, b)) else Int(Op.INT_MIN, _sort_nodes((a, b)))
    )


@register_constructor(Op.INT_MAX)
def make_max(a: Int, b: Int) -> Int:
    return (
        ordered[1] if (ordered := _order_operands(a, b)) else Int(Op.INT_MAX, _sort_nodes((a, b)))
    )


@register_constructor(Op.INDICATOR)
def make_indicator(condition: Expr) -> Int:
    """Returns 1 where `condition` holds, and 0 elsewhere."""
    if condition.op == Op.BOOLEAN:
        return to_int(condition == TRUE)
    opposite = make_not(condition)
    if opposite.key < condition.key:
        return 1 - Int(Op.INDICATOR, (opposite,))
    return Int(Op.INDICATOR, (condition,))


@register_constructor(Op.SELECT)
def make_select(condition: Expr, if_true: Int, if_false: Int) -> Int:
    if condition.op == Op.BOOLEAN or is_uniform(if_true - if_false):
        return if_false + (if_true - if_false) * make_indicator(condition)
    common = make_polynomial(if_true.terms.items() & if_false.terms.items())
    if_true -= common
    if_false -= common
    factor = math.gcd(*if_true.terms.values(), *if_false.terms.values())
    return common + Int(Op.SELECT, (condition, if_true // factor, if_false // factor)) * factor


def tabulate_condition(condition: Expr) -> tuple[Int, Any] | None:
    """If `condition` depends on one coordinate of static extent, returns it and the truth table."""
    coordinate = next(iter(condition.leaves)) if len(condition.leaves) == 1 else None
    if not isinstance(coordinate, Coordinate):
        return None
    if (extent := coordinate.extent.constant_term) > _MAX_TABULATED_EXTENT:
        return None
    return coordinate, evaluate([condition], {coordinate: np.arange(extent)})[0]


def _canonicalize_range(condition: Expr) -> Expr:
    """Rewrites a condition that holds on one interval of a coordinate as that interval's bounds."""
    if (tabulated := tabulate_condition(condition)) is None:
        return condition
    coordinate, truth_table = tabulated
    indices = np.flatnonzero(truth_table)
    if not indices.size or indices[-1] - indices[0] >= indices.size:
        return condition if indices.size else FALSE
    return _join_conjuncts(
        {coordinate >= int(indices[0]), coordinate < int(indices[-1]) + 1} - {TRUE}
    )


@register_constructor(Op.LESS_THAN_ZERO)
def make_less_than_zero(value: Int) -> Expr:
    # The cache serves kernel indices. It must not retain assumptions, or a graph's symbols.
    is_cacheable = not (value.has_assumption or is_uniform(value))
    return (_compare_with_zero if is_cacheable else _compare_with_zero.__wrapped__)(value)


@lru_cache(maxsize=1 << 14)
def _compare_with_zero(value: Int) -> Expr:
    if is_never_positive(-value):
        return FALSE
    if is_never_positive(value + 1):
        return TRUE
    factor = math.gcd(*(n for atoms, n in value.terms.items() if atoms))
    value = make_polynomial((atoms, n // factor) for atoms, n in value.terms.items())
    condition = Expr(Op.LESS_THAN_ZERO, (value,))
    is_linear = all(len(atoms) <= 1 and value.leaves.issuperset(atoms) for atoms in value.terms)
    return condition if is_linear else _canonicalize_range(condition)


@register_constructor(Op.NOT)
def make_not(condition: Expr) -> Expr:
    match condition.op:
        case Op.BOOLEAN:
            return FALSE if condition == TRUE else TRUE
        case Op.LESS_THAN_ZERO:
            return make_less_than_zero(-1 - condition.args[0])
        case Op.NOT:
            return condition.args[0]  # type: ignore[no-any-return]
    return _canonicalize_range(Expr(Op.NOT, (condition,)))


def get_conjuncts(condition: Expr) -> set[Expr]:
    return set(condition.args) if condition.op == Op.AND else {condition} - {TRUE}


def _join_conjuncts(conjuncts: set[Expr]) -> Expr:
    if FALSE in conjuncts:
        return FALSE
    return (
        Expr(Op.AND, _sort_nodes(conjuncts)) if len(conjuncts) > 1 else next(iter(conjuncts), TRUE)
    )


@register_constructor(Op.AND)
def make_and(*conditions: Expr) -> Expr:
    parts = set[Expr]().union(*map(get_conjuncts, conditions))
    if len(parts) > 1 and any(make_not(part) in parts for part in parts if part.op != Op.NOT):
        return FALSE
    by_leaves: dict[frozenset[Expr], set[Expr]] = defaultdict(set)
    for part in parts:
        by_leaves[part.leaves].add(part)
    merged = (
        get_conjuncts(_canonicalize_range(_join_conjuncts(group))) if len(group) > 1 else group
        for group in by_leaves.values()
    )
    return _join_conjuncts(set[Expr]().union(*merged))


def make_or(*conditions: Expr) -> Expr:
    if not (terms := [get_conjuncts(condition) for condition in conditions if condition != FALSE]):
        return FALSE
    common = set.intersection(*terms)
    none_holds = make_and(*(make_not(make_and(*term - common)) for term in terms))
    return make_and(*common, make_not(none_holds))


def make_in_range(value: Int, start: Int | int, stop: Int | int) -> Expr:
    return make_and(value >= start, value < stop)


def make_equal(a: Int, b: Int | int) -> Expr:
    return make_in_range(a - b, 0, 1)
