"""Selects the nodes that compute in fp16: the learned layers and their descendants."""

from collections.abc import Callable, Container, Iterable, Iterator

import numpy as np
import onnx
from onnx import TensorProto

from ...graph.foreign import get_foreign_name, has_transform_name
from ...graph.ir import (
    Node,
    Scope,
    Value,
    get_dtype,
    get_op_type,
    get_producer,
    get_shape,
    peek_constant,
)
from ...graph.plugin_nodes import is_plugin
from ...graph.protos import GENERATED_PREFIX, get_display_name, iterate_nodes, iterate_subgraphs
from ...graph.scale import get_scalar_constant
from ..dataflow import find_reachable
from ..patterns import find_matches
from ..patterns.factored_dft import find_factored_dfts
from .counts import BOUNDED_OPS, LAYER_OPS, find_count_nodes

_FP32_ONLY_OPS = set(
    """BitCast CastLike CumSum DequantizeLinear DynamicQuantizeLinear GridSample NonMaxSuppression
    QuantizeLinear RandomNormalLike RandomUniformLike Bernoulli Multinomial Range
    RoiAlign""".split()
)
"""Operators that read coordinates, accumulate, determine their own type, or sample randomly."""
_WEIGHT_OPS = set(
    "Concat Constant Gather Identity Reshape Slice Squeeze Transpose Unsqueeze".split()
)
_STATISTIC_OPS = set("Add Clip Expand Max Pow Reciprocal ReduceMean ReduceSum Sqrt".split())
_FP16 = np.finfo(np.float16)


def is_fp32(value: Value) -> bool:
    return bool(value.name) and get_dtype(value) == TensorProto.FLOAT


def _iterate_consumers(node: Node) -> Iterator[Node]:
    consumers = (user for value in filter(is_fp32, node.outputs) for user in value.outputs)
    return (
        c for c in consumers if c.scope is node.scope and get_op_type(c) not in ("Shape", "Size")
    )


def _iterate_producers(node: Node) -> Iterator[Node]:
    return filter(None, map(get_producer, filter(is_fp32, node.inputs)))


def _find_descendants(start: Iterable[Node], predicate: Callable[[Node], bool]) -> set[Node]:
    """Return `start` and the nodes reachable from it through consumers that satisfy `predicate`."""
    return find_reachable(start, lambda node: filter(predicate, _iterate_consumers(node)))


def _is_layer(node: Node) -> bool:
    return get_op_type(node) in LAYER_OPS and not all(
        v.info.is_constant for v in node.inputs if v.name
    )


def _is_preprocessing(node: Node) -> bool:
    """Whether `node` is no layer, or a Conv that mixes no channels (pre-emphasis, resampling)."""
    is_filter = get_op_type(node) == "Conv" and (get_shape(node.inputs[1]) or ())[1:2] == (1,)
    return is_filter or not _is_layer(node)


def _preserves_range(node: Node) -> bool:
    return not _is_layer(node) and get_op_type(node) not in BOUNDED_OPS


def _find_transform_nodes(main: Scope) -> set[Node]:
    """Return the nodes of all transforms, and the control-flow nodes that contain one."""
    nodes = {n for match in find_matches(main).matches for n in match.nodes if n.scope is main}
    nodes |= {n for found in find_factored_dfts(main) for n in found.nodes if n.scope is main}
    for node in main.graph.nodes:
        protos = (
            node.proto,
            *(n for graph in iterate_subgraphs(node.proto) for n in iterate_nodes(graph)),
        )
        if any(
            has_transform_name(n)
            or get_foreign_name(n)
            or is_plugin(n)
            or n.name.startswith(GENERATED_PREFIX)
            for n in protos
        ):
            nodes.add(node)
    return nodes


def _requires_fp32_range(layer: Node, spectral: set[Node], transforms: set[Node]) -> bool:
    """Whether `layer`, on a spectrum, is a filter bank or feeds a logarithm or a transform."""
    weights = (peek_constant(v) for v in layer.inputs[:2] if get_producer(v) not in spectral)
    if all(array is not None and (array >= 0).all() for array in weights):
        return True
    descendants = _find_descendants([layer], _preserves_range)
    consumers = (consumer for node in descendants for consumer in _iterate_consumers(node))
    return any(get_op_type(node) == "Log" or node in transforms for node in consumers)


def _find_spectral_region(transforms: set[Node]) -> set[Node]:
    """Return `transforms`, and the nodes between them and the nearest layers."""
    spectral = _find_descendants(transforms, _preserves_range)
    layers = (user for node in spectral for user in _iterate_consumers(node) if _is_layer(user))
    core = transforms | {n for n in layers if _requires_fp32_range(n, spectral, transforms)}
    ancestors = find_reachable(core, lambda n: filter(_is_preprocessing, _iterate_producers(n)))
    return ancestors | _find_descendants(core, lambda node: not _is_layer(node))


def _is_square(node: Node | None) -> bool:
    if node is None or get_op_type(node) not in ("Mul", "Pow"):
        return False
    return (
        node.inputs[0] is node.inputs[1]
        if node.op == "Mul"
        else get_scalar_constant(node.inputs[1]) == 2
    )


def _has_out_of_range_constant(node: Node) -> bool:
    """Whether a constant input of `node` overflows or underflows fp16.

    A value below -1e9 is ignored: it represents minus infinity, and the conversion clamps it.
    """
    for array in map(peek_constant, filter(is_fp32, node.inputs)):
        if array is not None and array.size:
            largest = np.abs(array[np.isfinite(array) & (array > -1e9)]).max(initial=0)
            if largest > _FP16.max or 0 < largest < _FP16.smallest_normal:
                return True
    return False


def _find_normalization_nodes(nodes: list[Node]) -> set[Node]:
    """Find decomposed normalizations: in fp16 a square overflows at 256, and epsilon underflows."""
    start = []
    for node in nodes:
        if get_op_type(node) in ("ReduceMean", "ReduceSum") and _is_square(
            get_producer(node.inputs[0])
        ):
            start += [node, *_iterate_producers(node)]
        elif get_op_type(node) in ("ReduceL2", "ReduceSumSquare") or (
            get_op_type(node) in _STATISTIC_OPS and _has_out_of_range_constant(node)
        ):
            start.append(node)
    statistics = _find_descendants(start, lambda node: get_op_type(node) in _STATISTIC_OPS)
    consumers = (consumer for node in statistics for consumer in _iterate_consumers(node))
    return statistics | {node for node in consumers if get_op_type(node) in ("Div", "Log", "Mul")}


def _supports_fp16(node: Node) -> bool:
    """Whether every fp32 input and output of `node` can be fp16."""
    op_type = get_op_type(node)
    opset = node.scope.opset
    if (
        op_type in _FP32_ONLY_OPS
        or any(iterate_subgraphs(node.proto))
        or not onnx.defs.has(op_type, opset)
    ):
        return False
    if op_type == "Resize" and any(v.name and get_shape(v) != (0,) for v in node.inputs[2:3]):
        return False  # Its `scales` input must be fp32.
    if op_type == "Constant" and "value" not in node.attrs:
        return False  # onnxruntime converts no other attribute.
    if any(get_producer(value, "DequantizeLinear") for value in node.inputs):
        return False  # A Cast would prevent TensorRT from running the node in integers.
    schema = onnx.defs.get_schema(op_type, opset)
    for values, parameters in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
        for index, value in enumerate(values):
            allows_fp16 = "tensor(float16)" in parameters[min(index, len(parameters) - 1)].types
            if value.name and (not get_dtype(value) or (is_fp32(value) and not allows_fp16)):
                return False
    return not _has_out_of_range_constant(node)


def select_fp16_nodes(main: Scope, fp32_names: Container[str] = ()) -> list[Node]:
    """Return the nodes to convert, in graph order, without those named in `fp32_names`.

    A node with no layer among its ancestors stays in fp32: it computes positions or masks.
    """
    nodes = list(main.graph.nodes)
    transforms = _find_transform_nodes(main)
    fp32_nodes = _find_spectral_region(transforms) | _find_normalization_nodes(nodes)
    fp32_nodes |= find_count_nodes(main, transforms)
    layers = (n for n in nodes if _is_layer(n) and n not in fp32_nodes and is_fp32(n.inputs[0]))

    def is_convertible(node: Node) -> bool:
        return get_display_name(node.proto) not in fp32_names and _supports_fp16(node)

    selected = set(filter(is_convertible, find_reachable(layers, _iterate_consumers) - fp32_nodes))
    # Weights that reach only selected nodes, through layout operators, are stored in fp16 too.
    for node in reversed(nodes):
        if get_op_type(node) in _WEIGHT_OPS and is_fp32(output := node.outputs[0]):
            is_constant = all(value.info.is_constant for value in filter(is_fp32, node.inputs))
            is_private = selected.issuperset(output.outputs) and not output.info.is_graph_output
            if is_constant and output.outputs and is_private and is_convertible(node):
                selected.add(node)
    return [node for node in nodes if node in selected]
