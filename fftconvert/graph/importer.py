"""Imports a protobuf graph. graphsurgeon's own importer cannot create our subclasses."""

from collections import ChainMap, OrderedDict

import onnx
from onnx_graphsurgeon.importers.onnx_importer import OnnxImporter

from .ir import Graph, Node, Value
from .protos import index_initializers


def _import_node(proto: onnx.NodeProto, values: ChainMap[str, Value]) -> Node:
    def get_value(name: str) -> Value:
        if not name:  # An omitted optional input or output.
            return Value("")
        if name not in values:
            values[name] = Value(name)
        return values[name]

    plain = [attribute for attribute in proto.attribute if attribute.type != attribute.GRAPH]
    attrs = OnnxImporter.import_attributes(plain, OrderedDict(), OrderedDict(), 0, None)  # type: ignore[arg-type]
    for attribute in proto.attribute:
        if attribute.type == attribute.GRAPH:
            attrs[attribute.name] = import_graph(attribute.g, values)
    inputs = map(get_value, proto.input)
    outputs = map(get_value, proto.output)
    return Node(proto.op_type, proto.name, attrs, inputs, outputs, proto.domain, proto)


def import_graph(proto: onnx.GraphProto, outer_values: ChainMap[str, Value] | None = None) -> Graph:
    """Return `proto` as a Graph, whose inputs exclude the initializers."""
    initializers = index_initializers(proto)
    inputs = [value.name for value in proto.input if value.name not in initializers]
    outputs = [value.name for value in proto.output]
    node_outputs = [name for node in proto.node for name in node.output]
    local_values = {name: Value(name) for name in {*initializers, *inputs, *outputs, *node_outputs}}
    values = (
        ChainMap(local_values) if outer_values is None else outer_values.new_child(local_values)
    )
    nodes = [_import_node(node, values) for node in proto.node]
    return Graph(nodes, [values[name] for name in inputs], [values[name] for name in outputs])
