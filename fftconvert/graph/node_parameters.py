"""Reads the parameters of compute nodes from their attributes and inputs, with ONNX's defaults."""

from typing import Any

from onnx import TensorProto

from .dims import Dim
from .ir import Node, get_constant, get_elements, get_optional_input, get_rank


def get_scalar_input(node: Node, index: int) -> Dim | None:
    """Return input `index`, if it is present and holds one integer."""
    value = get_optional_input(node, index)
    values = None if value is None else get_elements(value)
    return values[0] if values and len(values) == 1 else None


def get_fill_value(node: Node) -> tuple[int, Any]:
    """Return the dtype and the value of a ConstantOfShape."""
    if "value" not in node.attrs:
        return TensorProto.FLOAT, 0.0
    tensor = node.proto.attribute[0].t
    return tensor.data_type, node.scope.model.read_array(tensor).item()


def get_resize_scales(node: Node) -> list[float] | None:
    """Return the scale of a Resize for every axis, if its scales are constant."""
    scales = (
        get_constant(get_optional_input(node, 2)) if get_optional_input(node, 3) is None else None
    )
    axis_count = get_rank(node.inputs[0])
    is_cropping = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if scales is None or not axis_count or not scales.size or is_cropping:
        return None
    axes = [axis % axis_count for axis in node.attrs.get("axes", range(axis_count))]
    by_axis = dict(zip(axes, scales.ravel().tolist(), strict=False))
    return (
        [by_axis.get(axis, 1.0) for axis in range(axis_count)] if len(axes) == scales.size else None
    )


def get_dft_axis(node: Node) -> Dim | None:
    """Return `axis`: an attribute before opset 20, and then an input with another default."""
    if node.scope.opset < 20:
        return int(node.attrs.get("axis", 1))
    return -2 if get_optional_input(node, 2) is None else get_scalar_input(node, 2)


def get_dft_length(node: Node, extent: Dim) -> Dim | None:
    """Return the dft_length input, or else the default for an axis of `extent`."""
    if get_optional_input(node, 1) is not None:
        return get_scalar_input(node, 1)
    return (extent - 1) * 2 if node.attrs.get("inverse") and node.attrs.get("onesided") else extent


def get_frame_length(node: Node) -> Dim | None:
    """Return the frame_length input of an STFT, or else the length of its window or signal."""
    if get_optional_input(node, 3) is not None:
        return get_scalar_input(node, 3)
    if (window := get_optional_input(node, 2)) is not None:
        return window.info.shape[0] if window.info.shape else None
    signal_shape = node.inputs[0].info.shape
    return signal_shape[1] if signal_shape else None
