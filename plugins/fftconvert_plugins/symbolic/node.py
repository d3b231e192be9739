"""The node type of every expression. Nodes are immutable, and equal if their structure is."""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self


class Op(enum.StrEnum):
    """The values are the tags that `FusedSpectral` nodes store, and so never change."""

    # Integers
    SYMBOL = "symbol"
    EXTENT = "extent"
    COORDINATE = "coordinate"
    VARIABLE = "variable"
    POLYNOMIAL = "polynomial"
    QUOTIENT = "quotient"
    TRUNCATED_QUOTIENT = "truncated_quotient"  # ONNX's Div, in graph dimensions only.
    INT_MIN = "least"
    INT_MAX = "most"
    INDICATOR = "indicator"
    SELECT = "select"
    # Conditions
    BOOLEAN = "truth"
    LESS_THAN_ZERO = "negative"
    AND = "all"
    NOT = "not"
    # Memory
    BUFFER = "buffer"
    TABLE = "table"
    # Real numbers
    CONSTANT = "real"
    RESULT = "result"
    LOAD = "load"
    TO_REAL = "to_real"
    WHERE = "where"
    REDUCE = "reduce"
    # Element-wise operations, under their ONNX names. `ir.operations` defines them.
    ADD = "Add"
    SUB = "Sub"
    MUL = "Mul"
    DIV = "Div"
    POW = "Pow"
    FRACTIONAL_POW = "FractionalPow"
    MAX = "Max"
    MIN = "Min"
    NEG = "Neg"
    ABS = "Abs"
    SIGN = "Sign"
    FLOOR = "Floor"
    CEIL = "Ceil"
    ROUND = "Round"
    SQRT = "Sqrt"
    EXP = "Exp"
    LOG = "Log"
    SIN = "Sin"
    COS = "Cos"
    TAN = "Tan"
    ATAN = "Atan"
    ASIN = "Asin"
    ACOS = "Acos"
    ASINH = "Asinh"
    SINH = "Sinh"
    COSH = "Cosh"
    TANH = "Tanh"
    ERF = "Erf"
    SIGMOID = "Sigmoid"
    SOFTPLUS = "Softplus"
    TO_HALF = "ToHalf"
    TO_BFLOAT = "ToBfloat"
    LESS = "Less"
    LESS_OR_EQUAL = "LessOrEqual"
    GREATER = "Greater"
    GREATER_OR_EQUAL = "GreaterOrEqual"
    EQUAL = "Equal"
    IS_NAN = "IsNaN"

    __repr__ = str.__repr__


_LEAF_OPS = {Op.SYMBOL, Op.EXTENT, Op.COORDINATE, Op.VARIABLE, Op.RESULT, Op.BUFFER, Op.TABLE}


class Expr:
    """An integer, a condition, a real number, or the memory that a load reads."""

    __slots__ = ("args", "attribute", "key", "leaves", "op")

    def __init__(self, op: Op, args: tuple[Any, ...] = (), attribute: Any = None) -> None:
        self.op = op
        self.args = args
        self.attribute = attribute
        """What identifies the node besides `op` and `args`. Subclasses give it a typed name."""
        text = b"".join([f"{op} {attribute!r}".encode(), *(arg.key for arg in args)])
        self.key: bytes = hashlib.blake2b(text, digest_size=16).digest()
        """A digest of the structure, which also orders commutative operands."""
        leaves: frozenset[Any] = frozenset().union(*(arg.leaves for arg in args))
        if op == Op.REDUCE:
            leaves -= {args[0]}
        self.leaves: frozenset[Any] = leaves | {self} if op in _LEAF_OPS else leaves
        """The free leaves that the value depends on."""

    def replace_args(self, args: Iterable[Expr]) -> Self:
        """Returns the same operation on `args`, without simplifying it."""
        return type(self)(self.op, tuple(args), self.attribute)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> Any:
        return type(self), (self.op, self.args, self.attribute)

    def __repr__(self) -> str:
        """Abbreviates the operands, since a DAG expands exponentially. See `ir.printer`."""
        attribute = [] if self.attribute is None else [repr(self.attribute)]
        operands = [f"{arg.op}(...)" if arg.args else repr(arg) for arg in self.args]
        return f"{self.op}({', '.join(attribute + operands)})"


TRUE = Expr(Op.BOOLEAN, attribute=True)
FALSE = Expr(Op.BOOLEAN, attribute=False)

CONSTRUCTORS: dict[Op, Callable[[Any, list[Any]], Expr]] = {}
"""For each op that has operands, the function from an attribute and operands to a simplified node.

The module that defines an op adds its entry, as it does to `evaluation.FUNCTIONS`.
"""


def register_constructor[Function: Callable[..., Expr]](op: Op) -> Callable[[Function], Function]:
    """Registers a function whose parameters are the operands of `op`."""

    def register(function: Function) -> Function:
        CONSTRUCTORS[op] = lambda attribute, args: function(*args)
        return function

    return register


def walk_nodes(
    roots: Iterable[Expr], should_enter: Callable[[Expr], object] = lambda node: True
) -> Iterator[Any]:
    """Yields each node once, after its operands. It skips those of a node that is not entered."""
    visited: set[Expr] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, is_expanded = pending.pop()
        if is_expanded:
            yield node
        elif node not in visited:
            visited.add(node)
            pending.append((node, True))
            if should_enter(node):
                pending += [(arg, False) for arg in reversed(node.args)]


def find_nodes(op: Op, roots: Iterable[Expr]) -> list[Any]:
    return [node for node in walk_nodes(roots) if node.op == op]
