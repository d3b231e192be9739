"""Converts a model's layers to fp16. Its inputs, outputs and transforms stay in fp32."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase

import onnx
from onnx import TensorProto, helper
from onnxruntime.transformers.float16 import convert_float_to_float16

from ...errors import UsageError
from ...graph.dims import to_static_shape
from ...graph.functions import inline_spectral_functions
from ...graph.io import Model
from ...graph.ir import Node, get_shape
from ...graph.metadata import FP16_SUFFIX, is_fp16, mark_as_fp16
from ...graph.protos import get_display_name, list_used_names
from ...graph.shape_inference.propagation import infer_shapes
from ..heuristics import WEIGHT_COST_SHARE
from .search import search_fp32_nodes
from .selection import is_fp32, select_fp16_nodes

__all__ = ["convert_to_fp16", "estimate_fp32_costs", "match_node_names", "search_fp32_nodes"]


def _make_cast(name: str, to: int) -> onnx.NodeProto:
    source, result = (
        (name + FP16_SUFFIX, name) if to == TensorProto.FLOAT else (name, name + FP16_SUFFIX)
    )
    return helper.make_node("Cast", [source], [result], f"{name}/cast", to=to)


def _convert_nodes(
    model: Model, nodes: list[Node], weights: Iterable[TensorProto]
) -> onnx.GraphProto:
    """Return `nodes` and `weights` in fp16, as a separate graph.

    Given the whole model, onnxruntime would also round the values between two fp32 nodes.
    """
    protos = [node.proto for node in nodes]
    graph = helper.make_graph(protos, "fp16", [], [], [*map(model.inline_tensor, weights)])
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.t.data_location == TensorProto.EXTERNAL:
            attribute.t.CopyFrom(model.inline_tensor(attribute.t))
    submodel = helper.make_model(graph, opset_imports=model.proto.opset_import)
    converted: onnx.ModelProto = convert_float_to_float16(
        submodel, disable_shape_infer=True, op_block_list=[], force_fp16_initializers=True
    )
    return converted.graph


def _replace_nodes(
    graph: onnx.GraphProto, fp16_nodes: dict[int, onnx.NodeProto], boundary: set[str]
) -> None:
    """Substitute `fp16_nodes` by position, with a Cast for each value named in `boundary`."""
    has_fp16_copy = {name for node in fp16_nodes.values() for name in node.output}
    new_nodes = []
    for position, original in enumerate(graph.node):
        if (node := fp16_nodes.get(position)) is None:
            new_nodes.append(original)
            continue
        uncast = [n for n in dict.fromkeys(node.input) if n in boundary and n not in has_fp16_copy]
        has_fp16_copy.update(uncast)
        new_nodes += [_make_cast(name, TensorProto.FLOAT16) for name in uncast]
        new_nodes.append(node)
        new_nodes += [_make_cast(n, TensorProto.FLOAT) for n in node.output if n in boundary]
        for names in (node.input, node.output):
            names[:] = [name + FP16_SUFFIX if name in boundary else name for name in names]
    old_count = len(graph.node)
    graph.node.extend(new_nodes)
    del graph.node[:old_count]


def match_node_names(model: Model, patterns: Iterable[str]) -> set[str]:
    """Return the node names that equal or match a glob in `patterns`. Each must select a node."""
    inline_spectral_functions(model)
    names = [get_display_name(node) for node in model.proto.graph.node]
    matched: set[str] = set()
    for pattern in patterns:
        if not (matches := [x for x in names if x == pattern or fnmatchcase(x, pattern)]):
            hint = "".join(f"; did you mean '{x}'?" for x in get_close_matches(pattern, names, 1))
            raise UsageError(
                f"No node of the main graph matches --keep-fp32 '{pattern}'{hint or '.'}"
            )
        matched.update(matches)
    return matched


def estimate_fp32_costs(model: Model) -> dict[str, float]:
    """Return by name the cost of keeping each fp16 operation in fp32. The costs sum to 1."""
    weight_counts: dict[str, int] = defaultdict(int)
    for node in select_fp16_nodes(infer_shapes(model)):
        if not node.outputs[0].info.is_constant:  # A weight takes the type of its consumers.
            shapes = (get_shape(x) or () for x in node.inputs if is_fp32(x) and x.info.is_constant)
            count = sum(math.prod(to_static_shape(shape) or ()) for shape in shapes)
            weight_counts[get_display_name(node.proto)] += count
    total = sum(weight_counts.values())
    share = WEIGHT_COST_SHARE if total else 0
    return {
        name: share * count / (total or 1) + (1 - share) / len(weight_counts)
        for name, count in weight_counts.items()
    }


def _get_fp16_weight_fraction(graph: onnx.GraphProto) -> float:
    constants = (x.t for node in graph.node if node.op_type == "Constant" for x in node.attribute)
    counts: dict[int, int] = defaultdict(int)
    for tensor in (*graph.initializer, *constants):
        counts[tensor.data_type] += math.prod(tensor.dims)
    return counts[TensorProto.FLOAT16] / (
        counts[TensorProto.FLOAT16] + counts[TensorProto.FLOAT] or 1
    )


def convert_to_fp16(model: Model, fp32_names: Collection[str] = ()) -> str:
    """Convert `model` in place, except the nodes `fp32_names`, and return a note for the report.

    A value that is used in both types keeps its name in fp32.
    """
    if is_fp16(model.proto):
        return "left the model's half precision as it was"
    inline_spectral_functions(model)
    graph = model.proto.graph
    if not (nodes := select_fp16_nodes(infer_shapes(model), fp32_names)):
        excluded = "the spectral parts and --keep-fp32" if fp32_names else "the spectral parts"
        return f"found no fp32 layer outside {excluded} to put in half precision"
    kept = [name for name in map(get_display_name, graph.node) if name in fp32_names]
    note = f"put {len(nodes)} of {len(graph.node)} nodes in half precision"
    positions = dict.fromkeys(node.position for node in nodes)
    floats = {v.name for node in nodes for v in (*node.inputs, *node.outputs) if is_fp32(v)}
    fp32_nodes = (node for position, node in enumerate(graph.node) if position not in positions)
    external = {name for node in fp32_nodes for name in list_used_names(node)}
    external |= {value.name for value in (*graph.input, *graph.output)}
    weights = {t.name: t for t in graph.initializer if t.name in floats and t.name not in external}
    internal = ({v.name for node in nodes for v in node.outputs} | weights.keys()) - external
    converted = _convert_nodes(model, nodes, weights.values())
    for tensor in converted.initializer:
        weights[tensor.name].CopyFrom(tensor)
    _replace_nodes(graph, dict(zip(positions, converted.node, strict=True)), floats - internal)
    for value in graph.value_info:
        if value.name in floats and value.name in internal:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    mark_as_fp16(model.proto, kept)
    return f"{note}, with {_get_fp16_weight_fraction(graph):.1%} of the weights"
