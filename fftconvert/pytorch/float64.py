"""Keeps Python floats at full precision in float64 modules.

PyTorch's exporter stores a Python float as an fp32 constant and then casts it, so 1e-50 becomes 0.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir
import torch
from numpy.typing import ArrayLike, NDArray
from onnx_ir import DataType
from torch.onnx._internal.exporter import _building

_aten = torch.ops.aten
FP32_ATTRIBUTE_OPERATORS = (
    *(_aten.addmm, _aten.celu, _aten.elu, _aten.leaky_relu, _aten.linalg_vector_norm),
    *(_aten.batch_norm, _aten._native_batch_norm_legit_no_training, _aten.native_batch_norm),
    *(_aten.group_norm, _aten.native_group_norm, _aten.instance_norm, _aten.rms_norm),
    *(_aten.layer_norm, _aten.native_layer_norm, _aten._native_batch_norm_legit),
)
"""Operators whose float arguments become ONNX attributes, which are always fp32."""
_SCALAR_OPERATORS = {
    *("Abs", "Add", "Ceil", "Div", "Floor", "Identity", "Log", "Max", "Min", "Mul", "Neg"),
    *("Pow", "Range", "Reciprocal", "Round", "Sqrt", "Sub"),
}
_WIDE_TYPES = DataType.DOUBLE, DataType.INT64
_EXACT_VALUE = "fftconvert.exact_value"


@contextmanager
def record_python_floats() -> Iterator[None]:
    """Make the exporter store the Python value in the metadata of each constant that it creates."""
    create_constant = _building._get_or_create_constant

    def create_recorded_constant(cache: Any, argument: Any, dtype: DataType, opset: Any) -> Any:
        value = create_constant(cache, argument, dtype, opset)
        if isinstance(argument, float) and dtype == DataType.FLOAT:
            value.meta[_EXACT_VALUE] = argument
        return value

    with mock.patch.object(_building, "_get_or_create_constant", create_recorded_constant):
        yield


def _is_tensor_result(node: onnx_ir.Node) -> bool:
    """Whether `node` computes a tensor of the module, whose dtype the module chose.

    Other nodes compute a Python number or a temporary, for which the exporter chose fp32.
    """
    fx_node = node.metadata_props.get("pkg.torch.onnx.fx_node", "target=torch.ops")
    return node.outputs[0].dtype is not None and "target=torch.ops" in fx_node


def _make_float64_node(
    node: onnx_ir.Node, float64_values: dict[onnx_ir.Value, onnx_ir.Value]
) -> onnx_ir.Node | None:
    """Return a float64 copy of `node`, if it computes in fp32 from Python numbers alone."""
    if node.op_type == "Constant":
        scalar = node.outputs[0].meta.get(_EXACT_VALUE, node.attributes.get_float("value_float"))
        if scalar is None:
            return None
        return onnx_ir.node("Constant", [], {"value": onnx_ir.tensor(scalar, DataType.DOUBLE)})
    if _is_tensor_result(node):
        return None
    inputs = [float64_values.get(value, value) for value in filter(None, node.inputs)]
    if node.op_type == "Cast" and node.attributes.get_int("to") == DataType.FLOAT:
        is_constant = getattr(inputs[0].producer(), "op_type", "") == "Constant"
        is_number = (
            is_constant or inputs[0].dtype == DataType.INT64 or node.inputs[0] in float64_values
        )
        return onnx_ir.node("Cast", inputs, {"to": DataType.DOUBLE}) if is_number else None
    if node.op_type in _SCALAR_OPERATORS and all(x in float64_values for x in node.inputs):
        return onnx_ir.node(node.op_type, inputs)
    return None


def restore_float64_scalars(model: onnx_ir.Model) -> None:
    """Compute in float64 every Python scalar that `model` casts to float64 or rounds to a size."""
    float64_values: dict[onnx_ir.Value, onnx_ir.Value] = {}
    for node in list(model.graph.all_nodes()):
        is_widening = node.op_type == "Cast" and node.attributes.get_int("to") in _WIDE_TYPES
        if (is_widening or node.op_type == "CastLike") and node.inputs[0] in float64_values:
            node.replace_input_with(0, float64_values[node.inputs[0]])
        elif copy := _make_float64_node(node, float64_values):
            node.append(copy)  # Unused copies are removed with the other dead nodes.
            float64_values[node.outputs[0]] = copy.outputs[0]


def _read_near_identity(node: onnx_ir.Node, index: int) -> NDArray[np.float64] | None:
    """Return input `index` if it is a float64 scalar that only fp32 rounding makes an identity."""
    value = node.inputs[index]
    tensor = None if value is None else onnx_ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.dtype != DataType.DOUBLE or tensor.size != 1:
        return None
    identity = 0 if node.op_type in ("Add", "Sub") else 1
    array = np.asarray(tensor.numpy())
    return array if array != identity and array.astype(np.float32) == identity else None


def _insert_constant(node: onnx_ir.Node, value: ArrayLike) -> onnx_ir.Value:
    """Insert a Constant before `node`, and return its output."""
    constant = onnx_ir.node("Constant", [], {"value": onnx_ir.tensor(np.asarray(value))})
    node.prepend(constant)
    return constant.outputs[0]


def protect_near_identities(model: onnx_ir.Model) -> None:
    """Rewrite `x + 1e-50` and `x * (1 + 1e-10)` into equal forms that onnxruntime keeps.

    Its optimizer rounds the scalar operand to fp32, and then removes the node as an identity.
    """
    for node in list(model.graph.all_nodes()):
        for index in {"Add": (1, 0), "Mul": (1, 0), "Sub": (1,), "Div": (1,)}.get(node.op_type, ()):
            if (scalar := _read_near_identity(node, index)) is None:
                continue
            data = node.inputs[1 - index]
            if node.op_type in ("Add", "Sub"):
                scalar = scalar if node.op_type == "Add" else -scalar
                node.op_type = "Sum"
            else:  # The factors 0.5 and 2 are exact.
                node.prepend(
                    scaled := onnx_ir.node(node.op_type, [data, _insert_constant(node, 0.5)])
                )
                data = scaled.outputs[0]
                scalar = 2 * scalar
            node.replace_input_with(0, data)
            node.replace_input_with(1, _insert_constant(node, scalar))
            break
