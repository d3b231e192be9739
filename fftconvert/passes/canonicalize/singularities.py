"""Finds the divisions and logarithms at which an exactly zero bin would produce a NaN."""

import heapq
import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from fftconvert_plugins.ir.operations import OPERATIONS

from ...graph.dims import Dim
from ...graph.dtypes import FLOAT_DTYPES
from ...graph.ir import (
    Node,
    Value,
    get_constant,
    get_dtype,
    get_known_shape,
    get_op_type,
    get_optional_input,
)
from ...graph.op_traits import Trait, get_op_types, has_trait
from ...graph.protos import GENERATED_PREFIX
from ...graph.scale import get_scalar_constant
from ..dataflow import find_reachable, get_nested_op_types, get_reduced_axes, get_subgraph_outputs
from ..heuristics import MAX_SINGULARITY_CONSUMERS

_LAYOUT_OPS = get_op_types(Trait.LAYOUT)
_ZERO_IF_FIRST_IS_ZERO = {
    *get_op_types(Trait.LAYOUT | Trait.GATHER | Trait.CAST | Trait.ZERO_PRESERVING),
    *"AveragePool CumSum Div MaxPool PRelu Resize".split(),
}
_PRODUCT_TRAITS = Trait.MATRIX_PRODUCT | Trait.CONVOLUTION | Trait.COMPLEX_PRODUCT
_ZERO_IF_ANY_IS_ZERO = {"Concat", "Min", "Mul", *get_op_types(_PRODUCT_TRAITS)}
_SINGULAR_OPS = {"Div", "Log", "Pow", "Reciprocal", "ReduceLogSum"}
_SCALAR_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: operation.numpy for name, operation in OPERATIONS.items()},
    **dict.fromkeys(("Cast", "CastLike"), lambda x, *_: x),
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Not": np.logical_not,
    "Where": np.where,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Clip": lambda x, low=-np.inf, high=np.inf: np.clip(x, low, high),
    "ReduceLogSum": lambda x, *_: np.log(x),
    # A row that is not silent has a finite element, which exceeds minus infinity.
    "ReduceMax": lambda x, *_: np.maximum(x, 0),
}

type Samples = Sequence[float]
"""The values that one element of a tensor may take. Booleans are 0 and 1."""
_ZERO: Samples = (0.0,)


def _get_samples(value: Value, known: Mapping[Value, Samples]) -> Samples:
    """Return `known[value]`, a constant's extremes, or one finite number of each sign."""
    if value in known:
        return known[value]
    array = get_constant(value)
    if array is not None and array.size and array.dtype.kind in "biuf":
        return [float(array.min()), float(array.max()), *([] if array.all() else [0.0])]
    return [0.0, 1.0] if get_dtype(value) == TensorProto.BOOL else [-1.0, 0.0, 1.0]


def _evaluate_node(node: Node, known: Mapping[Value, Samples]) -> Samples:
    """Return the samples of `node`'s output. An unknown operator turns an infinity into NaN."""
    op_type = get_op_type(node)
    tracked = [sample for value in node.inputs for sample in known.get(value, ())]
    if op_type in ("Shape", "Size") or (op_type == "CastLike" and node.inputs[0] not in known):
        return []
    if op_type in _LAYOUT_OPS:
        is_mask = get_dtype(node.outputs[0]) == TensorProto.BOOL
        return [] if is_mask and op_type in ("Concat", "Pad") else tracked
    if op_type == "IsInf":
        signs = {math.inf: "detect_positive", -math.inf: "detect_negative"}
        return [float(x in signs and node.attrs.get(signs[x], 1)) for x in tracked]
    is_variadic = op_type in ("Max", "Min") and len(node.inputs) != 2
    if op_type not in _SCALAR_FUNCTIONS or is_variadic:
        return [] if np.isfinite(tracked).all() else [math.nan]
    # Only Clip omits an input that it reads: a missing bound is infinite.
    operands = (
        _get_samples(value, known) if value.name else [-math.inf if index == 1 else math.inf]
        for index, value in enumerate(node.inputs)
    )
    with np.errstate(all="ignore"):
        results = _SCALAR_FUNCTIONS[op_type](*np.array(list(itertools.product(*operands))).T)
    return list(np.unique(np.asarray(results, float)))


def _propagates_nan(
    singularity: Node, seeds: Mapping[Value, Samples], node_order: Mapping[Node, int]
) -> bool:
    """Whether an element with the values in `seeds` can make a model output non-finite.

    It interprets the consumers on that element, so any test that replaces it (IsNaN, IsInf,
    nan_to_num, a clamp) is recognized. A logarithm's own infinity is a legitimate output.
    """
    known = dict(seeds)
    queued = {node for value in seeds for node in value.outputs} | {singularity}
    pending = sorted((node_order[node], node) for node in node_order.keys() & queued)
    while pending:
        if len(queued) > MAX_SINGULARITY_CONSUMERS:
            return True
        _, node = heapq.heappop(pending)
        samples = seeds.get(node.outputs[0]) or _evaluate_node(node, known)
        is_finite = np.isfinite(samples).all()
        for output in node.outputs:
            if not samples or (is_finite and get_dtype(output) != TensorProto.BOOL):
                continue
            may_leave = singularity.op == "Log" and not node.scope.parent
            is_output = output.info.is_graph_output and not is_finite
            if is_output and (np.isnan(samples).any() or not may_leave):
                return True
            known[output] = samples
            for consumer in (node_order.keys() & output.outputs) - queued:
                queued.add(consumer)
                heapq.heappush(pending, (node_order[consumer], consumer))
    return False


def _get_singular_operands(node: Node) -> list[Value]:
    """Return the inputs for which a zero makes the output of `node` non-finite."""
    match get_op_type(node):
        case "Div":
            return node.inputs[1:]
        case "Log" | "Reciprocal" | "ReduceLogSum":
            return node.inputs[:1]
        case "Pow":
            exponent = get_constant(node.inputs[1])
            return node.inputs[:1] if exponent is None or (exponent < 0).any() else []
    return list(node.inputs) if get_nested_op_types(node) & _SINGULAR_OPS else []


def _is_unhandled(node: Node, zero: Value, node_order: Mapping[Node, int]) -> bool:
    """Whether the model lacks its own handling of a zero in the input `zero` of `node`."""
    if get_op_type(node) not in _SINGULAR_OPS:
        return True
    cases: list[dict[Value, Samples]] = [{zero: _ZERO}]
    if node.op == "Div":
        cases = [{zero: _ZERO, node.outputs[0]: [limit]} for limit in (math.inf, -math.inf)]
        if 0 in _get_samples(node.inputs[0], {}):
            cases.append({zero: _ZERO, node.inputs[0]: _ZERO})
    return any(_propagates_nan(node, seeds, node_order) for seeds in cases)


def _reduces_every_bin(node: Node, bin_counts: set[Dim] | None) -> bool:
    """Whether a Reduce node spans whole rows, so that it is zero only for a silent row."""
    if bin_counts is None:
        return True
    if (axes := get_reduced_axes(node)) is None:
        return False
    bin_axes = {
        axis for axis, extent in enumerate(get_known_shape(node.inputs[0])) if extent in bin_counts
    }
    return bool(bin_axes) and bin_axes.issubset(axes)


def _preserves_zero(
    node: Node, known: Mapping[Value, Samples], bin_counts: set[Dim] | None
) -> bool:
    """Whether an output of `node` can be zero because a floating-point input in `known` is."""
    op_type = get_op_type(node)
    is_zero = [known.get(value) is _ZERO for value in node.inputs]
    if has_trait(op_type, Trait.CONTROL_FLOW):
        return True
    if not any(is_zero):
        return False
    if has_trait(op_type, Trait.REDUCTION):
        return "Log" not in op_type and not _reduces_every_bin(node, bin_counts)
    match op_type:
        case "Add" | "Sub" | "Sum" | "Mean":
            return all(value in known or get_scalar_constant(value) == 0 for value in node.inputs)
        case "Max" | "Clip":
            floors = node.inputs[1:2] if op_type == "Clip" else node.inputs
            return all(v in known or not v.name or min(_get_samples(v, {})) <= 0 for v in floors)
        case "Where":
            is_selected = (is_zero[1 if x else 2] for x in _get_samples(node.inputs[0], known))
            return not node.name.startswith(GENERATED_PREFIX) and any(is_selected)
        case "Pow":
            return is_zero[0] and not _get_singular_operands(node)
        case "DFT" | "STFT":
            return is_zero[0] and not node.attrs.get("inverse")
        case "Conv" | "ConvTranspose" | "Gemm" if (
            bias := get_constant(get_optional_input(node, 2))
        ) is not None:
            return not bias.all()
    preserves_first = is_zero[0] and op_type in _ZERO_IF_FIRST_IS_ZERO
    return preserves_first or op_type in _ZERO_IF_ANY_IS_ZERO or bool(get_nested_op_types(node))


def find_singular_paths(
    nodes: Sequence[Node],
    results: Iterable[Value],
    bin_counts: set[Dim] | None = None,
    excluded: Container[Value] = (),
) -> set[Node]:
    """Return the nodes through which a zero in one of `results` reaches an unhandled singularity.

    `nodes` is the model in topological order. `bin_counts` holds the extents of the transformed
    axes; for signals it is None, and every reduction is assumed nonzero, as `excluded` values are.
    """
    known: dict[Value, Samples] = dict.fromkeys(results, _ZERO)
    node_order = {node: index for index, node in enumerate(nodes)}
    singularities: dict[Node, list[Value]] = {}
    for node in nodes:
        if known.keys().isdisjoint((*node.inputs, *get_subgraph_outputs(node))):
            continue
        operands = (value for value in _get_singular_operands(node) if known.get(value) is _ZERO)
        if unhandled := [value for value in operands if _is_unhandled(node, value, node_order)]:
            singularities[node] = unhandled
        if (
            get_dtype(node.outputs[0]) == TensorProto.BOOL
            and get_op_type(node) in _SCALAR_FUNCTIONS
        ):
            known[node.outputs[0]] = _evaluate_node(node, known)
        elif _preserves_zero(node, known, bin_counts):
            outputs = (
                v for v in node.outputs if get_dtype(v) in (*FLOAT_DTYPES, TensorProto.UNDEFINED)
            )
            known |= {value: _ZERO for value in outputs if value not in excluded}

    def get_zero_operands(value: Value) -> Iterable[Value]:
        node = value.inputs[0]
        return (v for v in (*node.inputs, *get_subgraph_outputs(node)) if known.get(v) is _ZERO)

    path_values = find_reachable(itertools.chain(*singularities.values()), get_zero_operands)
    return {*singularities, *(value.inputs[0] for value in path_values)}
