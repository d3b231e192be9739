"""Lowers ONNX's element-wise operators and reductions to real, Boolean and integer expressions."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from onnx import TensorProto

from fftconvert_plugins.ir.expr import (
    ONE,
    ZERO,
    apply_op,
    condition_to_real,
    make_reduction,
    make_where,
    multiply_complex,
    to_real,
)
from fftconvert_plugins.ir.operations import OPERATIONS
from fftconvert_plugins.symbolic.integers import (
    Int,
    make_and,
    make_equal,
    make_max,
    make_min,
    make_not,
    make_or,
    make_select,
)
from fftconvert_plugins.symbolic.node import Expr, Op

from ...graph.dtypes import has_index_dtype
from ...graph.ir import Node, Value, get_dtype, get_op_type
from ...graph.plugin_nodes import DTYPES_BY_NAME
from .budget import UnfusableError

VALUE_TYPES = {type_code for name, type_code in DTYPES_BY_NAME.items() if "int" not in name}
"""The element types that a fused node can load and store."""
_ROUNDING_OPS: dict[int, Op] = {TensorProto.FLOAT16: Op.TO_HALF, TensorProto.BFLOAT16: Op.TO_BFLOAT}


def make_nonzero_test(value: Expr) -> Expr:
    return make_not(apply_op(Op.EQUAL, value, 0.0))


def _lower_clip(node: Node, x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    x = apply_op(Op.MAX, x, low) if low else x
    return apply_op(Op.MIN, x, high) if high else x


def _lower_leaky_relu(x: Expr, slope: Expr | float) -> Expr:
    return make_where(apply_op(Op.LESS, x, 0.0), apply_op(Op.MUL, x, slope), x)


def _lower_elu(x: Expr, alpha: float) -> Expr:
    negative_branch = apply_op(Op.MUL, apply_op(Op.SUB, apply_op(Op.EXP, x), 1.0), alpha)
    return make_where(apply_op(Op.LESS, x, 0.0), negative_branch, x)


def _lower_hard_sigmoid(node: Node, x: Expr, alpha: float = 0.2) -> Expr:
    scaled = apply_op(Op.MUL, x, node.attrs.get("alpha", alpha))
    return _lower_clip(node, apply_op(Op.ADD, scaled, node.attrs.get("beta", 0.5)), ZERO, ONE)


def _lower_gelu(node: Node, x: Expr) -> Expr:
    step = apply_op(Op.ERF, apply_op(Op.MUL, x, math.sqrt(0.5)))
    if node.attrs.get("approximate") == "tanh":
        cubic = apply_op(Op.ADD, x, apply_op(Op.MUL, apply_op(Op.POW, x, 3.0), 0.044715))
        step = apply_op(Op.TANH, apply_op(Op.MUL, cubic, math.sqrt(2 / math.pi)))
    return apply_op(Op.MUL, apply_op(Op.MUL, x, 0.5), apply_op(Op.ADD, step, 1.0))


def _lower_is_inf(node: Node, x: Expr) -> Expr:
    infinities = {"detect_positive": math.inf, "detect_negative": -math.inf}
    detected = (infinity for name, infinity in infinities.items() if node.attrs.get(name, 1))
    return make_or(*(apply_op(Op.EQUAL, x, infinity) for infinity in detected))


def _make_variadic(op: Op) -> Callable[..., Expr]:
    return lambda node, *operands: reduce(lambda a, b: apply_op(op, a, b), operands)


_REAL_LOWERINGS: dict[str, Callable[..., Expr]] = {
    **{op: _make_variadic(op) for op in (Op.MAX, Op.MIN)},
    "Sum": _make_variadic(Op.ADD),
    "Mean": lambda node, *xs: apply_op(Op.DIV, _make_variadic(Op.ADD)(node, *xs), len(xs)),
    "Clip": _lower_clip,
    "Reciprocal": lambda node, x: apply_op(Op.DIV, 1.0, x),
    "Relu": lambda node, x: apply_op(Op.MAX, x, 0.0),
    "LeakyRelu": lambda node, x: _lower_leaky_relu(x, node.attrs.get("alpha", 0.01)),
    "PRelu": lambda node, x, slope: _lower_leaky_relu(x, slope),
    "Elu": lambda node, x: _lower_elu(x, node.attrs.get("alpha", 1.0)),
    "Gelu": _lower_gelu,
    "HardSigmoid": _lower_hard_sigmoid,
    "HardSwish": lambda node, x: apply_op(Op.MUL, x, _lower_hard_sigmoid(node, x, 1 / 6)),
    "IsInf": _lower_is_inf,
    "Mish": lambda node, x: apply_op(Op.MUL, x, apply_op(Op.TANH, apply_op(Op.SOFTPLUS, x))),
    "Softsign": lambda node, x: apply_op(Op.DIV, x, apply_op(Op.ADD, apply_op(Op.ABS, x), 1.0)),
}
_BOOLEAN_LOWERINGS: dict[str, Callable[..., Expr]] = {
    "Not": make_not,
    "And": make_and,
    "Or": make_or,
    "Xor": lambda a, b: make_or(make_and(a, make_not(b)), make_and(make_not(a), b)),
}
_INTEGER_LOWERINGS: dict[str, Callable[..., Expr]] = {
    "Add": Int.__add__,
    "Sub": Int.__sub__,
    "Mul": Int.__mul__,
    "Neg": lambda a: a * -1,
    "Min": lambda *operands: reduce(make_min, operands),
    "Max": lambda *operands: reduce(make_max, operands),
    "Less": Int.__lt__,
    "GreaterOrEqual": Int.__ge__,
    "Greater": lambda a, b: b < a,
    "LessOrEqual": lambda a, b: b >= a,
    "Equal": make_equal,
}
ELEMENTWISE = frozenset(
    (*OPERATIONS, *_REAL_LOWERINGS, *_BOOLEAN_LOWERINGS, "Where", "Cast", "CastLike", "Mod")
)


def get_data_operands(node: Node) -> list[Value]:
    """Return the inputs whose values `node` reads. CastLike reads only the type of its second."""
    return list(node.inputs[:1] if node.op == "CastLike" else node.inputs)


def _lower_cast(node: Node, x: Any) -> Expr:
    source_type = get_dtype(node.inputs[0])
    target_type = get_dtype(node.outputs[0])
    if source_type == target_type or (isinstance(x, Int) and has_index_dtype(node.outputs[0])):
        return x  # type: ignore[no-any-return]
    if target_type not in VALUE_TYPES:
        raise UnfusableError("it casts to a type that kernels do not support")
    if isinstance(x, Int):
        x = to_real(x)
    elif source_type == TensorProto.BOOL:
        x = condition_to_real(x)
    if target_type == TensorProto.BOOL:
        return make_nonzero_test(x)
    return apply_op(_ROUNDING_OPS[target_type], x) if target_type in _ROUNDING_OPS else x


def _lower_integer_op(name: str, operands: Sequence[Any]) -> Expr:
    if name in ("Div", "Mod") and operands[0].bounds[0] >= 0 and operands[1].bounds[0] > 0:
        return operands[0] // operands[1] if name == "Div" else operands[0] % operands[1]  # type: ignore[no-any-return]
    if name not in _INTEGER_LOWERINGS:
        raise UnfusableError(f"kernels do not support {name} on integers")
    return _INTEGER_LOWERINGS[name](*operands)


def lower_elementwise(node: Node, operands: Sequence[Any]) -> Expr:
    """Return the expression of `node` on `operands`, in which an omitted input is None."""
    name = get_op_type(node)
    if name.startswith("Cast"):
        return _lower_cast(node, operands[0])
    if name in _BOOLEAN_LOWERINGS:
        return _BOOLEAN_LOWERINGS[name](*operands)
    if name == "Where":
        condition, if_true, if_false = operands
        return lower_select(condition, if_true, if_false, get_dtype(node.outputs[0]))
    if isinstance(operands[0], Int):
        return _lower_integer_op(name, operands)
    if get_dtype(node.inputs[0]) == TensorProto.BOOL or name == "Mod":
        raise UnfusableError(f"kernels do not support {name} on this type")
    operands = [to_real(operand) if isinstance(operand, Int) else operand for operand in operands]
    if name in _REAL_LOWERINGS:
        return _REAL_LOWERINGS[name](node, *operands)
    return apply_op(name, *operands)


def lower_complex_product(node: Node, a: Sequence[Expr], b: Sequence[Expr]) -> tuple[Expr, Expr]:
    imaginary = apply_op(Op.NEG, b[1]) if node.op.endswith("Conj") else b[1]
    return multiply_complex(tuple(a), (b[0], imaginary))


def lower_select(condition: Expr, if_true: Any, if_false: Any, element_type: int) -> Expr:
    if element_type == TensorProto.BOOL:
        return make_or(make_and(condition, if_true), make_and(make_not(condition), if_false))
    if not isinstance(if_true, Int):
        return make_where(condition, if_true, if_false)
    if any(leaf.op not in (Op.EXTENT, Op.COORDINATE) for leaf in condition.leaves):
        raise UnfusableError("an index depends on the data")
    return make_select(condition, if_true, if_false)


_REDUCTIONS = {
    "ReduceSum": (Op.ADD, None, None),
    "ReduceMean": (Op.ADD, None, Op.DIV),
    "ReduceMax": (Op.MAX, None, None),
    "ReduceMin": (Op.MIN, None, None),
    "ReduceSumSquare": (Op.ADD, Op.POW, None),
    "ReduceL1": (Op.ADD, Op.ABS, None),
    "ReduceL2": (Op.ADD, Op.POW, Op.SQRT),
}
"""For each reduction: its combining operation, and those applied to each term and to the total."""
REDUCTION_OPERATORS = frozenset(_REDUCTIONS)


def lower_reduction(node: Node, terms: Sequence[Expr], count: Int, loop: Int | None = None) -> Expr:
    """Return the reduction of `node` over `count` elements: `terms` at each position of `loop`."""
    op, term_op, final_op = _REDUCTIONS[node.op]
    if term_op:
        terms = [
            apply_op(Op.POW, x, 2.0) if term_op == Op.POW else apply_op(term_op, x) for x in terms
        ]
    total = _make_variadic(op)(node, *terms)
    total = make_reduction(op, loop, total) if loop else total
    if final_op == Op.DIV:
        return apply_op(Op.DIV, total, to_real(count))
    return apply_op(final_op, total) if final_op else total
