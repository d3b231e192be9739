"""Real-valued expressions: their typed nodes, and constructors that fold constants."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..symbolic.evaluation import FUNCTIONS
from ..symbolic.indexing import count_points, delinearize_offset
from ..symbolic.integers import (
    Coordinate,
    Int,
    is_uniform,
    make_and,
    make_coordinate,
    make_not,
    make_select,
)
from ..symbolic.node import CONSTRUCTORS, FALSE, TRUE, Expr, Op, register_constructor
from ..symbolic.substitution import Substitution
from .operations import OPERATIONS


class Constant(Expr):
    @property
    def value(self) -> float:
        return float(self.attribute)


class Buffer(Expr):
    @property
    def index(self) -> int:
        """Counts the node's inputs, then its outputs, then the compiler's temporaries."""
        return int(self.attribute)


class Table(Expr):
    """Constants that a node stores, flat and in fp32."""

    @property
    def values(self) -> NDArray[np.float32]:
        return self.attribute.values  # type: ignore[no-any-return]


class _TableData:
    def __init__(self, values: ArrayLike) -> None:
        self.values = np.array(values, np.float32).ravel()

    def __repr__(self) -> str:
        return hashlib.blake2b(self.values.tobytes(), digest_size=16).hexdigest()


class Load(Expr):
    @property
    def source(self) -> Buffer | Table:
        return self.args[0]  # type: ignore[no-any-return]

    @property
    def offset(self) -> Int:
        return self.args[1]  # type: ignore[no-any-return]


class Reduction(Expr):
    """Combines `body` over all values of `coordinate`, by Op.ADD, Op.MAX or Op.MIN."""

    @property
    def operation(self) -> Op:
        return Op(self.attribute)

    @property
    def coordinate(self) -> Coordinate:
        return self.args[0]  # type: ignore[no-any-return]

    @property
    def body(self) -> Expr:
        return self.args[1]  # type: ignore[no-any-return]


def make_constant(value: float) -> Constant:
    return Constant(Op.CONSTANT, attribute=float(value))


def make_buffer(index: int) -> Buffer:
    return Buffer(Op.BUFFER, attribute=index)


def make_table(values: ArrayLike) -> Table:
    return Table(Op.TABLE, attribute=_TableData(values))


def make_placeholder(name: Hashable) -> Expr:
    """Returns a leaf for a real value that is computed outside the expression."""
    return Expr(Op.RESULT, attribute=name)


ZERO: Expr = make_constant(0)
ONE: Expr = make_constant(1)
RESULT = make_placeholder(0), make_placeholder(1)
"""The real and the imaginary part of the latest stage's result, at the same coordinates."""


def get_constant(value: Expr) -> float | None:
    return value.value if isinstance(value, Constant) else None


def reads_memory(value: Expr) -> bool:
    return any(leaf.op in (Op.BUFFER, Op.TABLE) for leaf in value.leaves)


def is_scale_factor(value: Expr) -> bool:
    """Whether `value` is a product of powers of extents, and so is finite and not zero."""
    match value.op:
        case Op.TO_REAL:
            return is_uniform(value.args[0]) and value.args[0].bounds[0] >= 1
        case Op.MUL | Op.DIV:
            return all(map(is_scale_factor, value.args))
        case Op.SQRT | Op.FRACTIONAL_POW:
            return is_scale_factor(value.args[0])
    return isinstance(value, Constant) and 0 < value.value < math.inf


def is_finite_constant(value: Expr) -> bool:
    """Whether `value` is a finite constant or table entry, whose product with zero is zero."""
    if isinstance(value, Load) and isinstance(value.source, Table):
        return bool(np.isfinite(value.source.values).all())
    return isinstance(value, Constant) and math.isfinite(value.value)


def _is_never_negative(value: Expr) -> bool:
    pending = [value]
    visited: set[Expr] = set()
    while pending:
        if (node := pending.pop()) in visited:
            continue
        visited.add(node)
        if node.op in (Op.ADD, Op.SQRT, Op.WHERE):
            pending += node.args[node.op == Op.WHERE :]
        elif isinstance(node, Constant):
            if not node.value >= 0:
                return False
        elif node.op == Op.TO_REAL:
            if node.args[0].bounds[0] < 0:
                return False
        elif node.op not in (Op.ABS, Op.EXP) and not (node.op == Op.MUL and len({*node.args}) == 1):
            return False
    return True


def _simplify_power(base: Expr, exponent: float) -> Expr | None:
    match exponent:
        case 1:
            return base
        case 2 | 3 | 4:
            return apply_op(Op.MUL, base, apply_op(Op.POW, base, exponent - 1))
        case 0.5:
            return apply_op(Op.SQRT, base)
        case -1 | -2:
            return apply_op(Op.DIV, 1.0, apply_op(Op.POW, base, -exponent))
    if not (math.isfinite(exponent) and exponent % 1):
        return None
    if not _is_never_negative(base):  # -inf is the only negative base with a fractional power.
        base = make_where(apply_op(Op.EQUAL, base, -math.inf), make_constant(math.inf), base)
    return Expr(Op.FRACTIONAL_POW, (base, make_constant(exponent)))


def _simplify_binary(op: Op, a: Expr, b: Expr) -> Expr | None:
    match op, get_constant(b):
        case (Op.ADD | Op.SUB, 0) | (Op.MUL | Op.DIV, 1):
            return a
        case Op.MUL, 0 if is_finite_constant(a):
            return ZERO
        case Op.MUL, None if a == b and a.op == Op.SQRT and _is_never_negative(a.args[0]):
            return a.args[0]  # type: ignore[no-any-return]
        case Op.POW, float(exponent):
            return _simplify_power(a, exponent)
    return None


def apply_op(op: Op | str, *operands: Expr | float) -> Expr:
    """Applies an element-wise operation, which may be given by its ONNX name."""
    args = [arg if isinstance(arg, Expr) else make_constant(arg) for arg in operands]
    operation = OPERATIONS[op]
    if len(args) != operation.arity:
        raise ValueError(f"{op} takes {operation.arity} operand(s), not {len(args)}")
    if all(isinstance(arg, Constant) for arg in args):
        with np.errstate(all="ignore"):
            result = operation.numpy(*(np.float64(arg.attribute) for arg in args))
        return (TRUE if result else FALSE) if operation.is_condition else make_constant(result)
    if op in (Op.ADD, Op.MUL, Op.MAX, Op.MIN) and isinstance(args[0], Constant):
        args.reverse()
    return (_simplify_binary(Op(op), *args) if len(args) == 2 else None) or Expr(
        Op(op), tuple(args)
    )


@register_constructor(Op.LOAD)
def make_load(source: Expr, offset: Int) -> Expr:
    if isinstance(source, Table) and offset.static_value is not None:
        return make_constant(float(source.values.take(offset.static_value, mode="clip")))
    return Load(Op.LOAD, (source, offset))


@register_constructor(Op.TO_REAL)
def to_real(value: Int) -> Expr:
    return Expr(Op.TO_REAL, (value,)) if value.leaves else make_constant(value.constant_term)


def make_reduction(operation: Op | str, coordinate: Int, body: Expr) -> Expr:
    if coordinate.static_value == 0:
        return body
    return Reduction(Op.REDUCE, (coordinate, body), Op(operation))


def reduce_coordinates(
    operation: Op | str, coordinates: Sequence[Coordinate], body: Expr, name: int | str
) -> Expr:
    """Reduces over several coordinates in one loop, whose coordinate gets the unused `name`."""
    offset = make_coordinate(name, count_points(coordinates))
    return make_reduction(
        operation, offset, Substitution(delinearize_offset(offset, coordinates))(body)
    )


def _merge_branches(
    condition: Expr, if_true: Expr, if_false: Expr, cache: dict[Any, Expr | None]
) -> Expr | None:
    """Merges two computations that differ only in their indices, so that a roll is one load."""
    if if_true == if_false:
        return if_true
    if isinstance(if_true, Int) and isinstance(if_false, Int):
        return make_select(condition, if_true, if_false)
    op = if_true.op
    if op != if_false.op or not (op in OPERATIONS or op in (Op.LOAD, Op.WHERE, Op.TO_REAL)):
        return None
    if (if_true, if_false) not in cache:
        pairs = zip(if_true.args, if_false.args, strict=True)
        args = [_merge_branches(condition, a, b, cache) for a, b in pairs]
        cache[if_true, if_false] = None if None in args else CONSTRUCTORS[op](None, args)
    return cache[if_true, if_false]


@register_constructor(Op.WHERE)
def make_where(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    if condition.op == Op.BOOLEAN or if_true == if_false:
        return if_true if condition == TRUE else if_false
    if if_true == ZERO:
        return make_where(make_not(condition), if_false, if_true)
    if if_true.op == Op.WHERE and if_true.args[2] == if_false:
        return make_where(make_and(condition, if_true.args[0]), if_true.args[1], if_false)
    # Merging moves the condition into an index, which must not depend on data.
    is_on_indices = all(isinstance(leaf, Int) for leaf in condition.leaves)
    merged = _merge_branches(condition, if_true, if_false, {}) if is_on_indices else None
    return merged or Expr(Op.WHERE, (condition, if_true, if_false))


def condition_to_real(condition: Expr) -> Expr:
    return make_where(condition, ONE, ZERO)


def multiply_complex(a: tuple[Expr, ...], b: tuple[Expr, ...]) -> tuple[Expr, Expr]:
    re_re, re_im, im_re, im_im = (apply_op(Op.MUL, x, y) for x in a for y in b)
    return apply_op(Op.SUB, re_re, im_im), apply_op(Op.ADD, re_im, im_re)


CONSTRUCTORS[Op.REDUCE] = lambda operation, args: make_reduction(operation, *args)
for _name, _operation in OPERATIONS.items():
    register_constructor(Op(_name))(partial(apply_op, _name))
    FUNCTIONS[_name] = _operation.numpy
FUNCTIONS[Op.WHERE] = np.where
FUNCTIONS[Op.TO_REAL] = lambda value: np.asarray(value, np.float64)
# Both sides of a WHERE are evaluated, so the side that is not selected may be out of bounds.
FUNCTIONS[Op.LOAD] = lambda data, offset: np.asarray(data.take(offset, mode="clip"), np.float64)
