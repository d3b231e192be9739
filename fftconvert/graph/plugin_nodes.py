"""Converts between operator definitions and the attributes of plugin nodes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from fftconvert_plugins.errors import InvalidNodeError
from fftconvert_plugins.ops import OP_DEFINITIONS, OpDefinition

from .protos import get_attributes, iterate_nodes

PLUGIN_DOMAIN = "trt.plugins"
SHAPE_INPUTS_ATTRIBUTE = "tensorrt_plugin_shape_input_indices"
DTYPES_BY_NAME: dict[str, int] = {
    "float32": TensorProto.FLOAT,
    "float16": TensorProto.FLOAT16,
    "bfloat16": TensorProto.BFLOAT16,
    "bool": TensorProto.BOOL,
    "int32": TensorProto.INT32,
    "int64": TensorProto.INT64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES_BY_NAME.items()}
"""The dtype names that operator definitions use."""


def is_plugin(node: onnx.NodeProto) -> bool:
    return node.domain == PLUGIN_DOMAIN and node.op_type in OP_DEFINITIONS


def list_plugin_types(model: onnx.ModelProto) -> list[str]:
    return sorted({node.op_type for node in iterate_nodes(model.graph) if is_plugin(node)})


def make_plugin_attributes(
    definition: OpDefinition, input_count: int, *, nested: bool
) -> dict[str, Any]:
    """Return the attributes of a node with `input_count` inputs. `nested` means in a subgraph."""
    fields = {
        name: numpy_helper.from_array(array) if array.dtype == np.int8 else array.tolist()
        for name, array in definition.to_fields().items()
    }
    fields |= {"plugin_version": definition.VERSION, "plugin_namespace": definition.NAMESPACE}
    if nested:  # NVIDIA's FFTPlugin lists no such field, so the parser does not pass it on.
        fields["own_workspace"] = 1
    if input_count > definition.input_count:  # The last input is a length.
        fields[SHAPE_INPUTS_ATTRIBUTE] = [definition.input_count]
    return fields


def _to_array(value: Any) -> Any:
    """Convert a tensor attribute of protobuf or graphsurgeon to an array, and keep any other."""
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return getattr(value, "values", value)


def parse_definition(op_type: str, fields: Mapping[str, Any]) -> OpDefinition:
    definition_class = OP_DEFINITIONS[op_type]
    version = fields.get("plugin_version", "1")
    supported = definition_class.VERSION
    if version not in (supported, supported.encode()):
        raise InvalidNodeError(
            f"{op_type} has plugin_version {version!r}, but only {supported} is supported"
        )
    return definition_class.from_fields({name: _to_array(value) for name, value in fields.items()})


def read_definition(node: onnx.NodeProto) -> tuple[OpDefinition, int]:
    """Return the definition and the input count. TensorRT ignores a length that is not declared."""
    fields = get_attributes(node)
    definition = parse_definition(node.op_type, fields)
    return definition, definition.input_count + (
        fields.get(SHAPE_INPUTS_ATTRIBUTE) == [definition.input_count]
    )
