"""Tensor extents: Python integers where they are static, and symbolic integers elsewhere."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from fftconvert_plugins.symbolic import integers
from fftconvert_plugins.symbolic.integers import Int, Symbol, make_polynomial, to_int
from fftconvert_plugins.symbolic.node import Op, register_constructor
from fftconvert_plugins.symbolic.substitution import Substitution

MAX_EXTENT = 1 << 40
"""The limit on an extent, and on every coefficient in the arithmetic that computes one."""
TYPICAL_EXTENT = 1000
"""The value that heuristics assume for a dynamic extent."""
_MAX_TERM_COUNT = 64
_MAX_DEGREE = 16
_ONNX_OP_TYPES = {
    Op.QUOTIENT: "Div",
    Op.TRUNCATED_QUOTIENT: "Div",
    Op.INT_MIN: "Min",
    Op.INT_MAX: "Max",
}


@dataclass(frozen=True)
class DimSource:
    """The identifying `name` of a symbol, and where a graph can read its value at run time."""

    name: str
    value: Any = field(default=None, compare=False, repr=False)
    """The `Value` to read, or None for a symbol that exists only during an analysis."""
    index: int = field(default=0, compare=False, repr=False)
    """An axis of `value`, or if `is_element` an offset into its flattened content."""
    is_element: bool = field(default=False, compare=False, repr=False)


def _memoize[Operand, Result](
    function: Callable[[Operand, Dim], Result],
) -> Callable[[Operand, Dim], Result]:
    """Cache a binary `function` in its first operand, since layers repeat their shape arithmetic.

    The key is the identity of the second operand: equal Dims may differ in their assumed bounds.
    """

    @wraps(function)
    def get_result(a: Operand, b: Dim) -> Any:
        if not isinstance(a, SymbolicDim):
            return function(a, b)
        key = function, (id(b),) if isinstance(b, SymbolicDim) else b
        if key not in a.cache:
            a.cache[key] = function(a, b), b  # Keeping `b` alive keeps its `id` unique.
        return a.cache[key][0]

    return get_result


@dataclass(frozen=True, slots=True, eq=False)
class SymbolicDim:
    """A dynamic extent. Unlike that of `Int`, its arithmetic returns an `int` where it can."""

    expression: Int
    cache: dict[Any, Any] = field(default_factory=dict, repr=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SymbolicDim) and self.expression.key == other.expression.key

    def __hash__(self) -> int:
        return hash(self.expression.key)

    @property
    def source(self) -> DimSource | None:
        """The source, if this is a single symbol."""
        return self.expression.name if isinstance(self.expression, Symbol) else None

    @_memoize
    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else to_dim(self.expression + to_expression(other))

    @_memoize
    def __mul__(self, other: Dim) -> Dim:
        return self if other == 1 else to_dim(self.expression * to_expression(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    @_memoize
    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    @_memoize
    def __floordiv__(self, other: Dim) -> Dim:
        """The caller guarantees that the quotient is nonnegative in any valid run."""
        if other == 1:
            return self
        quotient = self.expression // to_expression(other)
        return (
            assume_at_least(to_dim(quotient), 0) if quotient.op == Op.QUOTIENT else to_dim(quotient)
        )

    def __rfloordiv__(self, other: int) -> Dim:
        return SymbolicDim(to_int(other)) // self


type Dim = int | SymbolicDim
type Shape = tuple[Dim, ...]


def to_expression(dim: Dim) -> Int:
    return dim.expression if isinstance(dim, SymbolicDim) else to_int(dim)


def to_dim(expression: Int) -> Dim:
    """Raises OverflowError for an `expression` so large that it computes data and not a shape."""
    if not expression.leaves:
        return expression.constant_term
    terms = expression.terms
    if len(terms) > _MAX_TERM_COUNT or any(
        abs(coefficient) > MAX_EXTENT or len(atoms) > _MAX_DEGREE
        for atoms, coefficient in terms.items()
    ):
        raise OverflowError("the polynomial exceeds the limits for an extent")
    return SymbolicDim(expression)


def make_dim_symbol(source: DimSource, lower_bound: float = 1) -> SymbolicDim:
    """Return an unknown. Inference assumes that no dynamic axis is empty."""
    leaf = integers.make_symbol(source, lower_bound)
    # Equal symbols of two analyses have different sources, so no global cache may hold one.
    leaf.has_assumption = True
    return SymbolicDim(leaf)


def get_dim_symbols(dim: Dim) -> set[SymbolicDim]:
    return set(map(SymbolicDim, to_expression(dim).leaves))


def is_data_dependent(dim: Dim) -> bool:
    """Whether a term of `dim` has an element of a tensor as a factor."""
    atoms = (atom for atoms in to_expression(dim).terms for atom in atoms)
    return any(isinstance(atom, Symbol) and atom.name.is_element for atom in atoms)


def decompose_dim(dim: SymbolicDim) -> tuple[str, list[Dim]]:
    """Return the ONNX operator type and the operands that compute `dim`, which is not a symbol.

    A Mul may have more than two operands.
    """
    if op_type := _ONNX_OP_TYPES.get(dim.expression.op):
        return op_type, list(map(to_dim, dim.expression.args))
    if dim.expression.op == Op.INDICATOR:
        (condition,) = dim.expression.args
        if condition.op == Op.LESS_THAN_ZERO:
            return "Min", [make_max_dim(-to_dim(condition.args[0]), 0), 1]
        factors: list[Dim] = [SymbolicDim(Int(Op.INDICATOR, (arg,))) for arg in condition.args]
        return ("Mul", factors) if condition.op == Op.AND else ("Sub", [1, *factors])
    first, *rest = dim.expression.terms.items()
    if rest:
        return "Add", [to_dim(make_polynomial(rest)), to_dim(make_polynomial([first]))]
    atoms, coefficient = first
    return "Mul", [*map(to_dim, atoms), *([] if coefficient == 1 else [coefficient])]


def evaluate_dim(dim: Dim, symbol_value: int | Callable[[SymbolicDim], Dim]) -> Any:
    """Replace each symbol of `dim` by the integer `symbol_value`, or by `symbol_value(symbol)`."""
    if isinstance(dim, int):
        return dim
    get_value = symbol_value if callable(symbol_value) else lambda _: symbol_value
    replacements = {s.expression: to_expression(get_value(s)) for s in get_dim_symbols(dim)}
    return to_dim(Substitution(replacements)(dim.expression))


def get_dim_lower_bound(dim: Dim) -> float:
    return integers.get_lower_bound(dim.expression) if isinstance(dim, SymbolicDim) else dim


def is_always_unequal(a: Dim, b: Dim) -> bool:
    """Whether `a != b` for all input shapes. False if that cannot be proved."""
    if a == b or not isinstance(difference := a - b, SymbolicDim):
        return a != b
    step = math.gcd(*(n for atoms, n in difference.expression.terms.items() if atoms))
    skips_zero = difference.expression.constant_term % step != 0
    return skips_zero or get_dim_lower_bound(difference) > 0 or get_dim_lower_bound(-difference) > 0


@_memoize
def assume_at_least(dim: Dim, lower_bound: Any) -> Dim:
    """Return an equal extent with a `lower_bound` that holds in any valid run."""
    if not isinstance(dim, SymbolicDim):
        return dim
    expression = integers.assume_lower_bound(dim.expression, lower_bound)
    return dim if expression is dim.expression else SymbolicDim(expression)


def multiply_dims(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


@_memoize
def divide_dim_exactly(dividend: Dim, divisor: Dim) -> Dim | None:
    """Return the polynomial quotient, or None if there is a remainder."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor and dividend % divisor == 0 else None
    quotient = integers.divide_exactly(to_expression(dividend), to_expression(divisor))
    return None if quotient is None else to_dim(quotient)


@_memoize
def divide_toward_zero(dividend: Dim, divisor: Dim) -> Dim:
    """Compute ONNX's integer Div."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return abs(dividend) // abs(divisor) * (1 if (dividend < 0) == (divisor < 0) else -1)
    if get_dim_lower_bound(dividend) >= 0 and get_dim_lower_bound(divisor) > 0:
        return dividend // divisor
    return SymbolicDim(
        Int(Op.TRUNCATED_QUOTIENT, (to_expression(dividend), to_expression(divisor)))
    )


@register_constructor(Op.TRUNCATED_QUOTIENT)
def _make_truncated_quotient(dividend: Int, divisor: Int) -> Int:
    return to_expression(divide_toward_zero(to_dim(dividend), to_dim(divisor)))


@_memoize
def make_min_dim(a: Dim, b: Dim) -> Dim:
    return a if a == b else to_dim(integers.make_min(to_expression(a), to_expression(b)))


@_memoize
def make_max_dim(a: Dim, b: Dim) -> Dim:
    return a if a == b else to_dim(integers.make_max(to_expression(a), to_expression(b)))


def get_range_length(start: Dim, stop: Dim, step: int) -> Dim:
    """Return `len(range(start, stop, step))`, for a positive `step`."""
    return (make_max_dim(stop - start, 0) + (step - 1)) // step


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape of an element-wise result, assuming that `shapes` are compatible."""
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            current = result[axis]
            if current == 1 or (isinstance(dim, int) and dim != 1):
                result[axis] = dim
            elif dim != 1 and dim != current and not isinstance(current, int):
                result[axis] = make_max_dim(current, dim)
    return tuple(result)


def to_static_shape(dims: Iterable[Dim]) -> tuple[int, ...] | None:
    """Return `dims` as a tuple if all are static, and otherwise None."""
    dims = tuple(dims)
    extents = tuple(dim for dim in dims if isinstance(dim, int))
    return extents if len(extents) == len(dims) else None
