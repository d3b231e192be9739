"""Rejects structurally invalid models, before any pass reads them."""

import graphlib
from collections import ChainMap
from dataclasses import dataclass
from functools import cache
from typing import cast

import onnx

from ..errors import UsageError
from .builder import reorder_field
from .protos import (
    STANDARD_DOMAINS,
    get_display_name,
    get_opset,
    get_predefined_names,
    iterate_subgraphs,
    list_used_names,
)

_DTYPES = frozenset(onnx.helper.get_all_tensor_dtypes())
_CONTRIB_INPUT_COUNTS = {"Rfft": 1, "Irfft": 1, "ComplexMul": 2, "ComplexMulConj": 2}


class _InvalidModelError(Exception):
    pass


def validate_model(model: onnx.ModelProto, name: str) -> None:
    """Raise UsageError if `model` is invalid. Sorts its nodes topologically if they are not."""
    if not (model.ir_version and model.graph.output and model.opset_import):
        raise UsageError(f"{name} is truncated or is not an ONNX model.")
    version = get_opset(model)
    max_version = onnx.defs.onnx_opset_version()
    if not 0 <= version <= max_version:
        raise UsageError(
            f"{name} uses opset {version}, but the installed onnx supports 1 to {max_version}; "
            "upgrade onnx or export with an older opset."
        )
    try:
        _validate_graph(model.graph, ChainMap(), version)
    except _InvalidModelError as error:
        raise UsageError(f"{name} is not a valid model: {error}.") from None


@dataclass(frozen=True)
class _Schema:
    input_counts: range
    required_input_count: int
    attribute_types: dict[str, int]
    required_attributes: set[str]


@cache
def _get_schema(op_type: str, version: int) -> _Schema | None:
    if not onnx.defs.has(op_type, version):
        return None
    schema = onnx.defs.get_schema(op_type, version)
    single = onnx.defs.OpSchema.FormalParameterOption.Single
    return _Schema(
        range(schema.min_input, schema.max_input + 1),
        sum(formal.option == single for formal in schema.inputs),
        {name: int(cast(int, attribute.type)) for name, attribute in schema.attributes.items()},
        {name for name, attribute in schema.attributes.items() if attribute.required},
    )


def _has_valid_operands(node: onnx.NodeProto, schema: _Schema | None) -> bool:
    if node.domain == "com.microsoft" and (count := _CONTRIB_INPUT_COUNTS.get(node.op_type)):
        return len(node.input) == count and len(node.output) == 1 and "" not in node.input
    if schema is None:
        return True
    has_required = "" not in node.input[: schema.required_input_count]
    return len(node.input) in schema.input_counts and has_required and bool(node.output)


def _validate_node(node: onnx.NodeProto, version: int) -> None:
    if bytes in map(type, (node.op_type, node.name, node.domain, *node.input, *node.output)):
        raise _InvalidModelError("a node has a name that is not UTF-8")
    # Operators without a schema may be TensorRT plugins, which often use the standard domain.
    schema = _get_schema(node.op_type, version) if node.domain in STANDARD_DOMAINS else None
    types = schema.attribute_types if schema else {}
    name = get_display_name(node)
    for attribute in node.attribute:
        is_text = attribute.type == attribute.STRING
        if node.op_type == "Constant" and attribute.name == "value" and is_text:
            attribute.name = "value_string"  # PyTorch writes aten string arguments this way.
        if not attribute.type or types.get(attribute.name, attribute.type) != attribute.type:
            raise _InvalidModelError(
                f"the attribute '{attribute.name}' of node '{name}' has the wrong type"
            )
    if not _has_valid_operands(node, schema):
        raise _InvalidModelError(f"{node.op_type} node '{name}' has the wrong inputs or outputs")
    required = schema.required_attributes if schema else None
    if required and (missing := required - {attribute.name for attribute in node.attribute}):
        raise _InvalidModelError(
            f"{node.op_type} node '{name}' lacks the attribute '{min(missing)}'"
        )


def _validate_graph(graph: onnx.GraphProto, outer: ChainMap[str, int], version: int) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info):
        if isinstance(value.name, bytes) or value.type.tensor_type.elem_type not in {0, *_DTYPES}:
            raise _InvalidModelError(
                f"{value.name!r} has an unknown type or a name that is not UTF-8"
            )
    for tensor in graph.initializer:
        if tensor.data_type not in _DTYPES or min(tensor.dims, default=0) < 0:
            raise _InvalidModelError(
                f"the initializer {tensor.name!r} has an unknown type or a negative extent"
            )
    nodes = list(graph.node)
    producers = dict.fromkeys(get_predefined_names(graph), -1)
    for position, node in enumerate(nodes):
        _validate_node(node, version)
        for name in filter(None, node.output):
            if producers.setdefault(name, position) != position:
                raise _InvalidModelError(f"'{name}' is written twice")
    visible = outer.new_child(producers)
    is_sorted = True
    for position, node in enumerate(nodes):
        for subgraph in iterate_subgraphs(node):
            _validate_graph(subgraph, visible, version)
        for name in list_used_names(node):
            if name not in producers and name not in outer:
                raise _InvalidModelError(
                    f"node '{get_display_name(node)}' reads '{name}', which nothing produces"
                )
            is_sorted &= producers.get(name, -1) < position
    if missing := [value.name for value in graph.output if value.name not in visible]:
        raise _InvalidModelError(f"nothing produces the output '{missing[0]}'")
    if not is_sorted:
        _sort_nodes(graph, producers)


def _sort_nodes(graph: onnx.GraphProto, producers: dict[str, int]) -> None:
    """`producers` maps each value name to the position of its node, or to -1 if it has none."""
    nodes = list(graph.node)
    parents = {
        i: [producers.get(name, -1) for name in list_used_names(n)] for i, n in enumerate(nodes)
    }
    try:
        order = [i for i in graphlib.TopologicalSorter(parents).static_order() if i >= 0]
    except graphlib.CycleError as error:
        node = nodes[error.args[1][0]]
        raise _InvalidModelError(f"node '{get_display_name(node)}' is part of a cycle") from None
    reorder_field(graph.node, [nodes[position] for position in order])
