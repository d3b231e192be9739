"""Finds the nodes that compute with lengths, counts or indices, which fp16 cannot represent.

fp16 holds integers exactly only up to 2048, and overflows above 65504.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from ...graph.dims import multiply_dims
from ...graph.dtypes import FLOAT_DTYPES
from ...graph.ir import Node, Scope, Value, get_dtype, get_known_shape, get_op_type, peek_constant
from ...graph.op_traits import Trait, get_op_types
from ...graph.scale import get_scalar_constant
from ..dataflow import (
    get_nested_op_types,
    get_reduced_axes,
    get_subgraph_outputs,
    iterate_topologically,
)

_LAYER_TRAITS = Trait.CONVOLUTION | Trait.MATRIX_PRODUCT | Trait.RECURRENT
LAYER_OPS = {"Attention", "DeformConv", *get_op_types(_LAYER_TRAITS)}
BOUNDED_OPS = set(
    """Atan Cos GroupNormalization HardSigmoid InstanceNormalization LayerNormalization Log
    LogSoftmax LpNormalization RMSNormalization Sigmoid Sin Softmax Tanh""".split()
)
"""Operators whose output fits fp16 for any range of their input."""
_MAX_EXACT_FP16_INTEGER = 2048
_MAX_EXACT_FP32_INTEGER = 1 << 24
_COUNT_TYPES = TensorProto.INT32, TensorProto.INT64, TensorProto.UINT32, TensorProto.UINT64
_SUM_DEGREES = {"ReduceSum": 1, "ReduceL1": 1, "ReduceSumSquare": 1, "ReduceL2": 0.5}


class _Growth(NamedTuple):
    """How a floating-point value depends on counts."""

    degree: float
    """The value is proportional to a count raised to this power."""
    is_exact: bool
    """Whether it is computed from counts and constants alone, and may be compared or rounded."""


_COUNT = _Growth(1, is_exact=True)


def _holds_large_integers(value: Value) -> bool:
    """Whether `value` is a constant of integers that fp16 would round, such as a folded length."""
    if (array := peek_constant(value)) is None or not array.size:
        return False
    is_large = _MAX_EXACT_FP16_INTEGER < np.abs(array).max() <= _MAX_EXACT_FP32_INTEGER
    with np.errstate(over="ignore"):
        return bool(
            is_large and (array % 1 == 0).all() and (array.astype(np.float16) != array).any()
        )


def _creates_count(node: Node) -> bool:
    """Whether `node` produces a floating-point count from integers."""
    op_type = get_op_type(node)
    if op_type in ("Cast", "CastLike"):
        array = peek_constant(node.inputs[0]) if get_dtype(node.inputs[0]) in _COUNT_TYPES else 0
        return array is None or bool(np.abs(array).max(initial=0) > _MAX_EXACT_FP16_INTEGER)
    if op_type == "Range":
        return not node.outputs[0].info.is_constant
    # A local function or a loop may cast a count internally.
    nested = get_nested_op_types(node) if node.domain or op_type in ("Loop", "Scan") else set()
    reads_count = any(get_dtype(value) in _COUNT_TYPES for value in node.inputs)
    return bool(nested & {"Cast", "CastLike"}) and (reads_count or bool(nested & {"Shape", "Size"}))


def _get_sum_degree(node: Node) -> float:
    """Return the degree that `node` adds by summing over a long or dynamic axis."""
    op_type = get_op_type(node)
    if op_type not in _SUM_DEGREES:
        return float(op_type == "CumSum")
    axes = get_reduced_axes(node)
    term_count = (
        None
        if axes is None
        else multiply_dims(get_known_shape(node.inputs[0])[axis] for axis in axes)
    )
    is_short = isinstance(term_count, int) and term_count <= _MAX_EXACT_FP16_INTEGER
    return 0 if is_short else _SUM_DEGREES[op_type]


def _propagate_growth(node: Node, operands: list[Value], known: Mapping[Value, _Growth]) -> _Growth:
    """Return the growth of `node`'s outputs, given its floating-point `operands`."""
    op_type = get_op_type(node)
    growths = [known.get(value, _Growth(0, value.info.is_constant)) for value in operands]
    degrees = [growth.degree for growth in growths]
    is_exact = all(growth.is_exact for growth in growths)
    if op_type in BOUNDED_OPS:
        return _Growth(0, is_exact and op_type == "Log")
    if op_type in LAYER_OPS:
        return _Growth(max(0, *degrees), is_exact=False)
    if op_type == "Mul":
        return _Growth(sum(degrees), is_exact)
    if op_type == "Div":
        return _Growth(degrees[0] - degrees[1], is_exact)
    exponent = {"Sqrt": 0.5, "Reciprocal": -1, "ReduceSumSquare": 2}.get(op_type, 1)
    if op_type == "Pow":
        return _Growth(degrees[0] * (get_scalar_constant(node.inputs[1]) or 1), is_exact)
    return _Growth(max(degrees) * exponent + _get_sum_degree(node), is_exact)


def find_count_nodes(main: Scope, transforms: set[Node]) -> set[Node]:
    """Return the nodes that read or produce a value whose range or exactness depends on a count.

    The dependence ends where counts cancel, as in a mean, or at a bounded operator. The nodes in
    `transforms` are skipped, because their length factors only normalize a transform.
    """
    known: dict[Value, _Growth] = {}
    count_nodes = set()
    for node in iterate_topologically(main):
        if node in transforms:
            continue
        inputs = node.inputs[:1] if node.op == "CastLike" else node.inputs
        operands = [
            v for v in (*inputs, *get_subgraph_outputs(node)) if get_dtype(v) in FLOAT_DTYPES
        ]
        if get_op_type(node) not in LAYER_OPS:
            known |= {v: _COUNT for v in operands if v not in known and _holds_large_integers(v)}
        if _creates_count(node):
            growth = _COUNT
        elif operands and (_get_sum_degree(node) or not known.keys().isdisjoint(operands)):
            growth = _propagate_growth(node, operands, known)
        else:
            continue
        count_nodes.add(node)
        if growth.degree or growth.is_exact:
            known |= dict.fromkeys(node.outputs, growth)
    return count_nodes
