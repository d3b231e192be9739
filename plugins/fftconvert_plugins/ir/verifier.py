"""Checks that a pipeline is well formed: operand types, axes, and the scope of every leaf."""

from __future__ import annotations

from collections.abc import Iterable

from ..errors import VerificationError
from ..symbolic.evaluation import REDUCTION_IDENTITIES
from ..symbolic.indexing import make_coordinates
from ..symbolic.integers import Int
from ..symbolic.node import Expr, Op, walk_nodes
from .dtypes import DType
from .expr import RESULT, Table, make_buffer
from .fft_spec import FftKind
from .operations import OPERATIONS
from .stages import (
    Convolution,
    Domain,
    FilterBank,
    MinMaxReduction,
    OverlapAdd,
    Pipeline,
    Stage,
    Transform,
    collect_expressions,
    count_result_parts,
)

_OPERAND_TYPES = {
    Op.SELECT: ["condition", "integer", "integer"],
    Op.WHERE: ["condition", "real", "real"],
    Op.LOAD: ["memory", "integer"],
    Op.REDUCE: ["integer", "real"],
    Op.TO_REAL: ["integer"],
    Op.LESS_THAN_ZERO: ["integer"],
    Op.INDICATOR: ["condition"],
    **{Op(name): ["real"] * operation.arity for name, operation in OPERATIONS.items()},
}
"""The operands of any other op have the type of its result."""
_CONDITION_OPS = {Op.BOOLEAN, Op.LESS_THAN_ZERO, Op.AND, Op.NOT}
_CONDITION_OPS |= {Op(name) for name, operation in OPERATIONS.items() if operation.is_condition}


def _require(condition: object, message: str) -> None:
    if not condition:
        raise VerificationError(message)


def _get_type(node: Expr) -> str:
    if isinstance(node, Int):
        return "integer"
    if node.op in (Op.BUFFER, Op.TABLE):
        return "memory"
    return "condition" if node.op in _CONDITION_OPS else "real"


def _verify_node(node: Expr) -> None:
    expected = _OPERAND_TYPES.get(node.op) or [_get_type(node)] * len(node.args)
    actual = list(map(_get_type, node.args))
    _require(actual == expected, f"{node.op} takes operands of types {expected}, not {actual}")
    if node.op == Op.REDUCE:
        is_valid = node.attribute in REDUCTION_IDENTITIES and node.args[0].op == Op.COORDINATE
        _require(is_valid, f"{node!r} is not a sum, minimum or maximum over a coordinate")


def _verify_roots(roots: Iterable[Expr], expected_type: str, scope: set[Expr], role: str) -> None:
    for root in roots:
        _require(
            _get_type(root) == expected_type, f"{role} {root!r} is not of type {expected_type}"
        )
        for leaf in root.leaves - scope:
            _require(
                leaf.op in (Op.EXTENT, Op.TABLE), f"{role} reads {leaf!r}, which is out of scope"
            )


def _verify_parameters(stage: Stage, domain: Domain) -> None:
    axes: tuple[int, ...] = ()
    value_count = 1
    match stage:
        case Transform(axes=axes):
            is_valid = stage.kind in FftKind and len(stage.lengths) == len(axes) > 0
            value_count = 1 if stage.kind == FftKind.R2C else 2
        case Convolution(axis=axis):
            axes = (axis,)
            is_valid = True
            value_count = 2 if len(stage.values) < 4 else 4
        case FilterBank(axis=axis):
            axes = (axis,)
            is_valid = isinstance(stage.weights, Table) and stage.filter_count > 0
            is_valid = is_valid and not stage.weights.values.size % stage.filter_count
        case MinMaxReduction(axes=axes):
            is_valid = stage.operation in (Op.MAX, Op.MIN)
        case OverlapAdd():
            axes = stage.frame_axis, stage.axis
            is_valid = stage.hop > 0
        case _:
            is_valid = True
            value_count = 0
    name = type(stage).__name__
    _require(is_valid, f"{name} has invalid parameters")
    _require(
        len(stage.values) == value_count,
        f"{name} takes {value_count} value(s), not {len(stage.values)}",
    )
    are_axes_valid = len(set(axes)) == len(axes) and set(axes) <= set(range(len(domain)))
    _require(are_axes_valid, f"{name} has the axes {axes} in a domain of rank {len(domain)}")


def verify_pipeline[Verified: Pipeline](pipeline: Verified) -> Verified:
    """Returns `pipeline`, or raises VerificationError."""
    for node in walk_nodes(collect_expressions(pipeline)):
        _verify_node(node)
    tensors = *pipeline.inputs, *pipeline.outputs
    for tensor in tensors:
        _require(
            tensor.dtype in [dtype.numpy_name for dtype in DType],
            f"the type {tensor.dtype!r} is unknown",
        )
        _verify_roots(tensor.shape, "integer", set(), "the extent")
    _verify_roots(pipeline.domain, "integer", set(), "the extent")
    _verify_roots(
        (r.condition for r in pipeline.requirements), "condition", set(), "the requirement"
    )
    buffer_count = len(tensors) + pipeline.temporary_count
    readable = *range(len(pipeline.inputs)), *range(len(tensors), buffer_count)
    buffers: set[Expr] = set(map(make_buffer, readable))
    domain = pipeline.domain
    scope = {*buffers, *make_coordinates(domain)}
    for stage in pipeline.stages:
        _verify_parameters(stage, domain)
        _verify_roots(stage.values, "real", scope, "the value")
        domain = stage.get_result_domain(domain)
        scope = {*buffers, *make_coordinates(domain), *RESULT[: count_result_parts(stage)]}
        for store in stage.stores:
            is_output = store.buffer in range(len(pipeline.inputs), buffer_count)
            _require(is_output, f"a store writes buffer {store.buffer!r}, which is no output")
            _verify_roots([store.offset], "integer", scope, "the offset")
            _verify_roots([store.value], "real", scope, "the stored value")
            _verify_roots([store.condition], "condition", scope, "the store's condition")
    return pipeline
