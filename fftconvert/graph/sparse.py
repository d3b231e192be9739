"""Preserves sparse tensors across calls to libraries that would drop them."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx
from onnx.helper import make_attribute

from .io import Model
from .protos import GENERATED_PREFIX, iterate_model_nodes, iterate_subgraphs


def _list_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [
        model.graph,
        *(g for node in iterate_model_nodes(model) for g in iterate_subgraphs(node)),
    ]


def _list_attributes(model: onnx.ModelProto) -> list[onnx.AttributeProto]:
    return [attribute for node in iterate_model_nodes(model) for attribute in node.attribute]


@contextmanager
def hide_sparse_tensors(model: Model) -> Iterator[None]:
    """Replace sparse tensors by empty dense placeholders, which the block may rename or copy."""
    originals: dict[str, bytes] = {}

    def make_placeholder(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        key = f"{GENERATED_PREFIX}sparse/{len(originals)}"
        originals[key] = sparse.SerializeToString()
        values = sparse.values
        return onnx.TensorProto(
            name=values.name,
            data_type=values.data_type,
            dims=sparse.dims,
            raw_data=b"",
            doc_string=key,
        )

    def restore_tensor(placeholder: onnx.TensorProto) -> onnx.SparseTensorProto:
        sparse = onnx.SparseTensorProto()
        sparse.ParseFromString(originals[placeholder.doc_string])
        sparse.values.name = placeholder.name
        return sparse

    for graph in _list_graphs(model.proto):
        graph.initializer.extend(map(make_placeholder, graph.sparse_initializer))
        del graph.sparse_initializer[:]
    for attribute in _list_attributes(model.proto):
        if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
            attribute.CopyFrom(make_attribute("value", make_placeholder(attribute.sparse_tensor)))
    yield
    for graph in _list_graphs(model.proto):
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].doc_string in originals:
                graph.sparse_initializer.insert(0, restore_tensor(graph.initializer.pop(index)))
    for attribute in _list_attributes(model.proto):
        if attribute.t.doc_string in originals:
            attribute.CopyFrom(make_attribute("sparse_value", restore_tensor(attribute.t)))
