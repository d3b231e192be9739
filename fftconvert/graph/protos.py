"""Traversals and accessors for ONNX's protobuf messages."""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx

STANDARD_DOMAINS = ("", "ai.onnx")
GENERATED_PREFIX = "fftconvert/"
"""The name prefix of generated nodes and values, which must not be matched as transforms again."""

type DeclaredShape = tuple[int | str | None, ...]
"""A shape as a model stores it. A dynamic extent is its name, or None."""


def iterate_subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.g


def iterate_nodes(body: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of `body`, each followed by the nodes of its subgraphs."""
    for node in body.node:
        yield node
        for subgraph in iterate_subgraphs(node):
            yield from iterate_nodes(subgraph)


def iterate_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for subgraph in iterate_subgraphs(node):
            yield from iterate_graphs(subgraph)


def iterate_model_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of the main graph, of the local functions and of their subgraphs."""
    return (node for body in (model.graph, *model.functions) for node in iterate_nodes(body))


def _iterate_initializers(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)


def iterate_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from _iterate_initializers(model.graph)
    for node in iterate_model_nodes(model):
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.TENSOR:
                yield attribute.t
            elif attribute.type == onnx.AttributeProto.GRAPH:
                yield from _iterate_initializers(attribute.g)


def index_initializers(
    graph: onnx.GraphProto,
) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    """Return the dense and sparse initializers of `graph` by name."""
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {**{tensor.name: tensor for tensor in graph.initializer}, **sparse}


def get_predefined_names(graph: onnx.GraphProto) -> set[str]:
    """Return the names of the inputs and initializers of `graph`."""
    return {value.name for value in graph.input}.union(index_initializers(graph))


def list_used_names(node: onnx.NodeProto) -> list[str]:
    """Return the inputs of `node`, and the outer values that its subgraphs use."""
    names = [name for name in node.input if name]
    for graph in iterate_subgraphs(node):
        local_names = get_predefined_names(graph).union(*(child.output for child in graph.node))
        used_names = [name for child in graph.node for name in list_used_names(child)]
        used_names += [value.name for value in graph.output]
        names += [name for name in used_names if name not in local_names]
    return names


def get_opset(model: onnx.ModelProto) -> int:
    """Return the version of the standard domain, or 0 if `model` does not import it."""
    return next((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), 0)


def import_domain(model: onnx.ModelProto, domain: str) -> None:
    if all(imported.domain != domain for imported in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid(domain, 1))


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}


def read_type(proto: onnx.TypeProto) -> tuple[int, DeclaredShape | None]:
    """Return the element type and the shape, which is None if the rank is not declared."""
    tensor_type = proto.tensor_type
    extents = (
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor_type.shape.dim
    )
    return tensor_type.elem_type, tuple(extents) if tensor_type.HasField("shape") else None


def format_shape(dims: Iterable[object]) -> str:
    """Format `dims` for a message, with `?` for a dynamic extent that has no name."""
    return f"[{', '.join(str(dim) if isinstance(dim, int | str) else '?' for dim in dims)}]"


def qualify_op_type(domain: str | None, op_type: str) -> str:
    """Return `op_type`, prefixed by `domain` unless that is the standard one."""
    return f"{domain}.{op_type}" if domain and domain not in STANDARD_DOMAINS else op_type


def get_display_name(node: onnx.NodeProto) -> str:
    """Return the name of `node` for messages, or that of its first output if it has none."""
    return node.name or next(iter(node.output), node.op_type)
