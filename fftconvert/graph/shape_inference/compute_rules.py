"""Shapes, and the elements of small integer tensors, through operators that compute."""

import contextlib
import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from fftconvert_plugins.ops import OP_DEFINITIONS, FusedSpectral
from fftconvert_plugins.symbolic.integers import to_int

from ..convolution import get_sliding_axes
from ..dims import (
    Dim,
    assume_at_least,
    broadcast_shapes,
    divide_toward_zero,
    get_dim_lower_bound,
    get_range_length,
    make_max_dim,
    make_min_dim,
    multiply_dims,
    to_dim,
    to_expression,
    to_static_shape,
)
from ..einsum import get_product_subscripts
from ..ir import (
    MAX_TRACKED_ELEMENTS,
    TRACKED_DTYPES,
    Node,
    ValueInfo,
    get_elements,
    get_static_argument,
    make_info,
    to_elements,
)
from ..node_parameters import (
    get_dft_axis,
    get_dft_length,
    get_fill_value,
    get_frame_length,
    get_resize_scales,
    get_scalar_input,
)
from ..op_traits import Trait, get_op_types
from ..plugin_nodes import DTYPES_BY_NAME, PLUGIN_DOMAIN, parse_definition


def _compare_dims(a: Dim, b: Dim) -> Dim:
    if a != b and get_dim_lower_bound(a - b) <= 0 and get_dim_lower_bound(b - a) <= 0:
        raise ArithmeticError("the equality is known only at run time")
    return int(a == b)


def _select_dim(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    if not isinstance(condition, int):
        raise ArithmeticError("the condition is known only at run time")
    return if_true if condition else if_false


def _compute_remainder(a: Dim, b: Dim) -> Dim:
    if get_dim_lower_bound(a) < 0 or get_dim_lower_bound(b) <= 0:
        raise ArithmeticError("the sign of an operand is unknown")
    return a - a // b * b


_DIM_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "Neg": operator.neg,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": divide_toward_zero,
    "Mod": _compute_remainder,
    "Min": lambda *dims: reduce(make_min_dim, dims),
    "Max": lambda *dims: reduce(make_max_dim, dims),
    "Equal": _compare_dims,
    "Where": _select_dim,
}
_PREDICATE_OP_TYPES = get_op_types(Trait.PREDICATE)


def _infer_elementwise(node: Node, *inputs: ValueInfo) -> ValueInfo:
    data = inputs[1] if node.op == "Where" else inputs[0]
    dtype = TensorProto.BOOL if node.op in _PREDICATE_OP_TYPES else data.dtype
    shapes = [info.shape for info in inputs if info.shape is not None]
    if len(shapes) < len(inputs):
        return ValueInfo(dtype)
    result = ValueInfo(dtype, shapes[0] if len(set(shapes)) == 1 else broadcast_shapes(*shapes))
    arrays = [info.elements for info in inputs if info.elements is not None]
    if len(arrays) == len(inputs) and node.op in _DIM_FUNCTIONS:
        arrays = list(np.broadcast_arrays(*arrays))
        with contextlib.suppress(ArithmeticError):  # The elements then get new symbols.
            dims = list(map(_DIM_FUNCTIONS[node.op], *(array.flat for array in arrays)))
            result.elements = to_elements(dims, arrays[0].shape)
    return result


def _infer_like_input(node: Node, data: ValueInfo, *_: ValueInfo) -> ValueInfo:
    """Infer an operator whose other inputs do not affect the shape, such as the bounds of Clip."""
    return ValueInfo(data.dtype, data.shape)


def _infer_cast(node: Node, data: ValueInfo, *target: ValueInfo) -> ValueInfo:
    dtype = target[0].dtype if target else int(node.attrs["to"])
    is_index = dtype in TRACKED_DTYPES and dtype != TensorProto.BOOL
    return ValueInfo(dtype, data.shape, data.elements if is_index else None)


def _infer_integer_reduction(node: Node, data: ValueInfo, *_: ValueInfo) -> ValueInfo | None:
    """Exporters count the elements of a tensor by a ReduceProd of its shape."""
    axes = get_static_argument(node, 1, "axes")
    if data.elements is None or axes is None:
        return None
    if not axes and not node.attrs.get("noop_with_empty_axes"):
        axes = tuple(range(data.elements.ndim))
    function: Callable[..., Any] = np.prod if node.op == "ReduceProd" else np.sum
    try:
        total = function(data.elements, axes, keepdims=bool(node.attrs.get("keepdims", 1)))
    except OverflowError:
        return None
    content = np.asarray(total, object)
    return ValueInfo(data.dtype, content.shape, content)


def _infer_shape(node: Node, data: ValueInfo) -> ValueInfo | None:
    if data.shape is None:
        return None
    dims = data.shape[node.attrs.get("start", 0) : node.attrs.get("end")]
    return ValueInfo(TensorProto.INT64, (len(dims),), to_elements(dims, (len(dims),)))


def _infer_size(node: Node, data: ValueInfo) -> ValueInfo | None:
    if data.shape is None:
        return None
    return ValueInfo(TensorProto.INT64, (), to_elements([multiply_dims(data.shape)], ()))


def _infer_constant_of_shape(node: Node, _: ValueInfo) -> ValueInfo | None:
    if (shape := get_elements(node.inputs[0])) is None:
        return None
    dtype, fill = get_fill_value(node)
    result = ValueInfo(dtype, tuple(shape))
    extents = to_static_shape(shape)
    if (
        dtype in TRACKED_DTYPES
        and extents is not None
        and math.prod(extents) <= MAX_TRACKED_ELEMENTS
    ):
        result.elements = np.full(extents, int(fill), object)
    return result


def _infer_range(node: Node, *inputs: ValueInfo) -> ValueInfo | None:
    bounds = [info.elements.item() for info in inputs if info.elements is not None]
    if len(bounds) < 3 or not isinstance(bounds[2], int) or bounds[2] <= 0:
        return None
    return ValueInfo(inputs[0].dtype, (get_range_length(*bounds),))


def _infer_convolution(
    node: Node, data: ValueInfo, weights: ValueInfo, *_: ValueInfo
) -> ValueInfo | None:
    padding = node.attrs.get("auto_pad", "NOTSET")
    if not (data.shape and weights.shape) or "output_shape" in node.attrs:
        return None
    if "SAME" in padding and (node.op != "Conv" or to_static_shape(data.shape[2:]) is not None):
        return None
    is_forward = node.op == "Conv"
    channels = weights.shape[0] if is_forward else weights.shape[1] * node.attrs.get("group", 1)
    shape = [data.shape[0], channels]
    axes = get_sliding_axes(node, len(data.shape) - 2)
    for extent, kernel_size, axis in zip(data.shape[2:], weights.shape[2:], axes, strict=True):
        min_extent = axis.get_min_extent(kernel_size)
        if "SAME" in padding:
            shape.append((extent + axis.stride - 1) // axis.stride)
        elif is_forward:
            shape.append(assume_at_least((extent - min_extent) // axis.stride + 1, 1))
        else:
            shape.append(extent * axis.stride + (min_extent + axis.output_padding - axis.stride))
    return ValueInfo(data.dtype, tuple(shape))


def _infer_pooling(node: Node, data: ValueInfo) -> ValueInfo | None:
    """ONNX's inference computes static extents only."""
    if not data.shape or to_static_shape(data.shape[2:]) is not None or len(node.outputs) > 1:
        return None
    shape = list(data.shape[:2])
    axes = get_sliding_axes(node, len(data.shape) - 2)
    for extent, size, axis in zip(data.shape[2:], node.attrs["kernel_shape"], axes, strict=True):
        rounding = axis.stride - 1
        excess = extent - axis.get_min_extent(size)
        if "SAME" in node.attrs.get("auto_pad", "NOTSET"):
            shape.append((extent + rounding) // axis.stride)
        elif node.attrs.get("ceil_mode"):  # No window may start in the padding at the end.
            limit = (extent + axis.pads[0] + rounding) // axis.stride
            shape.append(make_min_dim((excess + rounding) // axis.stride + 1, limit))
        else:
            shape.append(assume_at_least(excess // axis.stride + 1, 1))
    return ValueInfo(data.dtype, tuple(shape))


def _infer_matmul(node: Node, left: ValueInfo, right: ValueInfo) -> ValueInfo | None:
    if not (left.shape and right.shape) or min(len(left.shape), len(right.shape)) < 2:
        return None
    batch_shape = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return ValueInfo(left.dtype, (*batch_shape, left.shape[-2], right.shape[-1]))


def _infer_einsum(node: Node, *inputs: ValueInfo) -> ValueInfo | None:
    if (subscripts := get_product_subscripts(node)) is None:
        return None
    operands = [
        dict(zip(labels, info.shape or (), strict=True))
        for labels, info in zip(subscripts[:2], inputs, strict=False)
    ]
    shapes = (tuple(dims.get(label, 1) for label in subscripts[2]) for dims in operands)
    return ValueInfo(inputs[0].dtype, broadcast_shapes(*shapes))


def _infer_resize(node: Node, data: ValueInfo, *_: ValueInfo) -> ValueInfo | None:
    if (
        not data.shape
        or to_static_shape(data.shape) is not None
        or (scales := get_resize_scales(node)) is None
    ):
        return None
    pairs = zip(data.shape, scales, strict=True)
    return make_info(data.dtype, [d * int(s) if s.is_integer() else None for d, s in pairs])


def _infer_col2im(node: Node, data: ValueInfo, *_: ValueInfo) -> ValueInfo | None:
    image_shape = get_elements(node.inputs[1])
    block_shape = get_elements(node.inputs[2])
    if data.shape is None or image_shape is None or block_shape is None:
        return None
    return ValueInfo(
        data.dtype, (data.shape[0], data.shape[1] // multiply_dims(block_shape), *image_shape)
    )


def _infer_dft(node: Node, data: ValueInfo, *_: ValueInfo) -> ValueInfo:
    axis = get_dft_axis(node)
    if data.shape is None or not isinstance(axis, int):
        return ValueInfo(data.dtype)
    if (length := get_dft_length(node, data.shape[axis])) is None:
        raise ValueError("dft_length is not one integer")
    is_onesided = node.attrs.get("onesided")
    is_inverse = node.attrs.get("inverse")
    shape = list(data.shape)
    shape[axis] = length // 2 + 1 if is_onesided and not is_inverse else length
    shape[-1] = 1 if is_onesided and is_inverse else 2
    return ValueInfo(data.dtype, tuple(shape))


def _infer_stft(node: Node, data: ValueInfo, *_: ValueInfo) -> ValueInfo:
    hop = get_scalar_input(node, 1)
    length = get_frame_length(node)
    if data.shape is None or hop is None or length is None:
        return ValueInfo(data.dtype)
    frame_count = assume_at_least((data.shape[1] - length) // hop + 1, 1)
    bin_count = length // 2 + 1 if node.attrs.get("onesided", 1) else length
    return ValueInfo(data.dtype, (data.shape[0], frame_count, bin_count, 2))


def _infer_window(node: Node, _: ValueInfo) -> ValueInfo | None:
    dtype = node.attrs.get("output_datatype", TensorProto.FLOAT)
    return None if (length := get_scalar_input(node, 0)) is None else ValueInfo(dtype, (length,))


def _infer_contrib_transform(node: Node, data: ValueInfo) -> ValueInfo:
    """Infer com.microsoft's Rfft or Irfft."""
    if data.shape is None:
        return ValueInfo(data.dtype)
    if node.op == "Rfft":
        return ValueInfo(data.dtype, (*data.shape[:-1], data.shape[-1] // 2 + 1, 2))
    return ValueInfo(data.dtype, (*data.shape[:-2], (data.shape[-2] - 1) * 2))


def _infer_plugin(node: Node, *inputs: ValueInfo) -> list[ValueInfo]:
    definition = parse_definition(node.op, node.attrs)
    outputs = [ValueInfo(inputs[0].dtype)]
    if isinstance(definition, FusedSpectral):
        outputs = [
            make_info(DTYPES_BY_NAME[t.dtype], [None] * len(t.shape)) for t in definition.outputs
        ]
    shapes = [info.shape for info in inputs[: definition.input_count] if info.shape is not None]
    if len(shapes) == definition.input_count:
        length = get_scalar_input(node, definition.input_count)
        output_shapes = definition.infer_output_shapes(
            [list(map(to_expression, shape)) for shape in shapes],
            None if length is None else to_expression(length),
        )
        for info, shape in zip(outputs, output_shapes, strict=True):
            info.shape = tuple(to_dim(to_int(extent)) for extent in shape)
    return outputs


RULES: dict[str, Callable[..., ValueInfo | list[ValueInfo] | None]] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _infer_pooling),
    **dict.fromkeys(get_op_types(Trait.ELEMENTWISE | Trait.COMPLEX_PRODUCT), _infer_elementwise),
    **dict.fromkeys(get_op_types(Trait.CAST), _infer_cast),
    **dict.fromkeys(get_op_types(Trait.CONVOLUTION), _infer_convolution),
    **dict.fromkeys(get_op_types(Trait.WINDOW), _infer_window),
    **dict.fromkeys(("Clip", "PRelu", "Softmax"), _infer_like_input),
    **dict.fromkeys(("ReduceProd", "ReduceSum"), _infer_integer_reduction),
    **dict.fromkeys(("com.microsoft.Rfft", "com.microsoft.Irfft"), _infer_contrib_transform),
    **{f"{PLUGIN_DOMAIN}.{op_type}": _infer_plugin for op_type in OP_DEFINITIONS},
    "Col2Im": _infer_col2im,
    "ConstantOfShape": _infer_constant_of_shape,
    "DFT": _infer_dft,
    "Einsum": _infer_einsum,
    "MatMul": _infer_matmul,
    "Range": _infer_range,
    "Resize": _infer_resize,
    "Shape": _infer_shape,
    "Size": _infer_size,
    "STFT": _infer_stft,
}
