"""Gives a package's scalar inputs and outputs the shape [1], since Triton has no rank 0."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..graph.inputs import get_input_specs
from ..graph.io import Model
from ..graph.ir import get_shape
from ..graph.protos import GENERATED_PREFIX, iterate_graphs
from ..graph.shape_inference.propagation import infer_shapes

_PREFIX = f"{GENERATED_PREFIX}scalar/"
"""The name prefix of the scalar that stands behind an input or output, and of its Reshape."""


def list_scalar_tensors(model: Model) -> list[str]:
    inputs = [spec.name for spec in get_input_specs(model.proto) if spec.shape == ()]
    outputs = [value.name for value in infer_shapes(model).graph.outputs if get_shape(value) == ()]
    return list(dict.fromkeys(inputs + outputs))


def _rename_value(graph: onnx.GraphProto, old: str, new: str) -> None:
    """Rename a value everywhere but among the inputs and outputs of the main `graph`."""
    for inner in iterate_graphs(graph):
        for names in (field for node in inner.node for field in (node.input, node.output)):
            names[:] = [new if name == old else name for name in names]
        for value in (*inner.value_info, *(inner.output if inner is not graph else ())):
            value.name = new if value.name == old else value.name


def _declare_shape(graph: onnx.GraphProto, name: str, shape: list[int]) -> None:
    for value in (value for value in (*graph.input, *graph.output) if value.name == name):
        value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))


def expand_scalar_tensors(graph: onnx.GraphProto, names: list[str]) -> None:
    """Reshape each of the inputs and outputs `names` between a scalar and the shape [1]."""
    input_names = {value.name for value in graph.input}
    for name in names:
        is_input = name in input_names
        scalar = _PREFIX + name
        shape_name = f"{scalar}/shape"
        shape = numpy_helper.from_array(np.array([] if is_input else [1], np.int64))
        source, result = (name, scalar) if is_input else (scalar, name)
        nodes = [
            helper.make_node("Constant", [], [shape_name], shape_name, value=shape),
            helper.make_node("Reshape", [source, shape_name], [result], scalar),
        ]
        _rename_value(graph, name, scalar)
        _declare_shape(graph, name, [1])
        for index, node in enumerate(nodes, 0 if is_input else len(graph.node)):
            graph.node.insert(index, node)


def restore_scalar_tensors(graph: onnx.GraphProto) -> None:
    """Undo `expand_scalar_tensors`."""
    for index in reversed(range(len(graph.node))):
        if (node := graph.node[index]).name.startswith(_PREFIX):
            scalar = node.name
            is_reshape = node.op_type == "Reshape"
            del graph.node[index]
            if is_reshape:
                _rename_value(graph, scalar, scalar.removeprefix(_PREFIX))
                _declare_shape(graph, scalar.removeprefix(_PREFIX), [])
