"""Proves that two real expressions are the parts of a scaled product of two complex numbers."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from fftconvert_plugins.ir.expr import ZERO, Constant, apply_op, make_constant
from fftconvert_plugins.symbolic.node import Expr, Op, walk_nodes

type _Monomial = frozenset[tuple[Expr, int]]
"""Atoms with their exponents, which may be negative."""
type _Polynomial = dict[_Monomial, float]

_ARITHMETIC_OPS = {Op.ADD, Op.SUB, Op.NEG, Op.MUL, Op.DIV}
_MAX_TERM_COUNT = 16


class ComplexProduct(NamedTuple):
    scale: Expr
    """A real factor that depends on neither operand."""
    are_conjugated: tuple[bool, ...]


def _make_atom(value: Expr, exponent: int = 1) -> _Polynomial:
    return {frozenset({(value, exponent)}): 1.0}


def _add_polynomials(*terms: tuple[float, _Polynomial]) -> _Polynomial:
    total: _Polynomial = defaultdict(float)
    for factor, polynomial in terms:
        for monomial, coefficient in polynomial.items():
            total[monomial] += factor * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def _multiply_polynomials(first: _Polynomial, second: _Polynomial) -> _Polynomial:
    terms = []
    for (a, x), (b, y) in itertools.product(first.items(), second.items()):
        exponents = Counter(dict(a))
        exponents.update(dict(b))
        terms.append((x, {frozenset(item for item in exponents.items() if item[1]): y}))
    return _add_polynomials(*terms)


def _expand_node(node: Expr, operands: list[_Polynomial]) -> _Polynomial:
    match node.op:
        case Op.ADD | Op.SUB:
            return _add_polynomials((1, operands[0]), (1 if node.op == Op.ADD else -1, operands[1]))
        case Op.NEG:
            return _add_polynomials((-1, operands[0]))
        case Op.MUL:
            return _multiply_polynomials(*operands)
        case Op.DIV if len(operands[1]) == 1:
            ((monomial, coefficient),) = operands[1].items()
            reciprocal = {frozenset((atom, -n) for atom, n in monomial): 1 / coefficient}
            return _multiply_polynomials(operands[0], reciprocal)
        case Op.DIV:
            return _multiply_polynomials(operands[0], _make_atom(node.args[1], -1))
    if isinstance(node, Constant):
        return _add_polynomials((node.value, {frozenset(): 1.0}))
    return _make_atom(node)


def _expand_expressions(roots: Sequence[Expr]) -> list[_Polynomial]:
    expanded: dict[Expr, _Polynomial] = {}
    for node in walk_nodes(roots, lambda node: node.op in _ARITHMETIC_OPS):
        polynomial = _expand_node(node, [expanded.get(arg, {}) for arg in node.args])
        expanded[node] = polynomial if len(polynomial) <= _MAX_TERM_COUNT else _make_atom(node)
    return [expanded[root] for root in roots]


def _to_expression(polynomial: _Polynomial) -> Expr:
    products = []
    for monomial, coefficient in polynomial.items():
        product: Expr = make_constant(coefficient)
        for atom, exponent in sorted(monomial, key=lambda item: item[0].key):
            for _ in range(abs(exponent)):
                product = apply_op(Op.MUL if exponent > 0 else Op.DIV, product, atom)
        products.append(product)
    return reduce(partial(apply_op, Op.ADD), products, ZERO)


def match_complex_product(
    parts: Sequence[Expr], first: Sequence[Expr], second: Sequence[Expr], gain: Expr
) -> ComplexProduct | None:
    """Return how `parts` times `gain` are the product of the placeholders `first` and `second`."""
    re, im = _expand_expressions([apply_op(Op.MUL, part, gain) for part in parts])
    leading = {(first[0], 1), (second[0], 1)}
    scale = {monomial - leading: n for monomial, n in re.items() if leading <= monomial}
    scale_value = _to_expression(scale)
    if not scale or not scale_value.leaves.isdisjoint({*first, *second}):
        return None

    def make_term(i: int, j: int) -> _Polynomial:
        return reduce(_multiply_polynomials, map(_make_atom, (first[i], second[j])), scale)

    for a, b in itertools.product((1, -1), repeat=2):
        expected_re = _add_polynomials((1, make_term(0, 0)), (-a * b, make_term(1, 1)))
        expected_im = _add_polynomials((b, make_term(0, 1)), (a, make_term(1, 0)))
        if (re, im) == (expected_re, expected_im):
            return ComplexProduct(scale_value, (a < 0, b < 0))
    return None
