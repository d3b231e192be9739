"""For each operator, the input axes along which it treats every index independently."""

from collections.abc import Callable

from ...graph.einsum import parse_subscripts
from ...graph.index_map import PadMap, SliceMap, TransposeMap, get_index_map
from ...graph.ir import (
    Node,
    get_elements,
    get_known_shape,
    get_op_type,
    get_rank,
    get_static_argument,
)
from ...graph.node_parameters import get_dft_axis, get_resize_scales, get_scalar_input
from ...graph.op_traits import Trait, get_op_types

type AxisMap = Callable[[Node, int, int], int | None]
"""Maps a node, the index of an input and an axis of it to that axis in the outputs. The result is
None if the node combines, reorders or drops elements along the axis."""

BROADCASTING_OP_TYPES = get_op_types(Trait.ELEMENTWISE) | {
    *"BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Shrink Swish ThresholdedRelu".split()
}
POOLING_OP_TYPES = "AveragePool", "LpPool", "MaxPool"


def _map_broadcast(node: Node, index: int, axis: int) -> int:
    return axis + get_rank(node.outputs[0]) - get_rank(node.inputs[index])


def _keep_axes(is_independent: Callable[[Node, int], bool]) -> AxisMap:
    """Return the map of an operator that keeps the axes of its first input in their order."""
    return lambda node, index, axis: axis if index == 0 and is_independent(node, axis) else None


def _get_axis(node: Node, default: int) -> int:
    return int(node.attrs.get("axis", default)) % get_rank(node.inputs[0])


def _map_reduction(node: Node, index: int, axis: int) -> int | None:
    is_arg = node.op.startswith("Arg")
    axes = (_get_axis(node, 0),) if is_arg else get_static_argument(node, 1, "axes")
    if index or axes is None or not (axes or node.attrs.get("noop_with_empty_axes")):
        return None
    reduced = [reduced_axis % get_rank(node.inputs[0]) for reduced_axis in axes]
    if axis in reduced:
        return None
    return axis if node.attrs.get("keepdims", 1) else axis - sum(a < axis for a in reduced)


def _map_product(node: Node, index: int, axis: int) -> int | None:
    operands = node.inputs[:2] if node.op == "Gemm" else node.inputs
    if index >= len(operands):
        return _map_broadcast(node, index, axis)
    subscripts = parse_subscripts(node, list(map(get_rank, operands)))
    if subscripts is None or subscripts[index].count(label := subscripts[index][axis]) > 1:
        return None
    return subscripts[-1].index(label) if label in subscripts[-1] else None


def _map_transpose(node: Node, index: int, axis: int) -> int | None:
    transpose = get_index_map(node)
    return transpose.permutation.index(axis) if isinstance(transpose, TransposeMap) else None


def _map_gather(node: Node, index: int, axis: int) -> int | None:
    gathered = _get_axis(node, 0)
    if index:
        return gathered + axis
    if axis == gathered:
        return None
    return axis if axis < gathered else axis + get_rank(node.inputs[1]) - 1


def _map_indexed_slices(node: Node, index: int, axis: int) -> int | None:
    """Map the axes that the index tuples of a GatherND or a ScatterND do not address."""
    *batch_shape, depth = get_known_shape(node.inputs[1])
    if index == 1 or not isinstance(depth, int) or node.attrs.get("batch_dims"):
        return None
    source_start = len(batch_shape) if index else depth
    result_start = len(batch_shape) if node.op == "GatherND" else depth
    return axis - source_start + result_start if axis >= source_start else None


def _map_along_other_axes(node: Node, index: int, axis: int) -> int | None:
    return None if axis == _get_axis(node, 0) else axis


def _is_unchanged_by_index_map(node: Node, axis: int) -> bool:
    match get_index_map(node):
        case PadMap(amounts=amounts):
            return amounts[axis] == (0, 0)
        case SliceMap(source, result, ranges):
            bounds = ranges.get(axis)
            is_whole = (
                bounds
                and bounds.step == 1
                and get_known_shape(source)[axis] == get_known_shape(result)[axis]
            )
            return axis not in ranges or bool(is_whole)
    return False


def _is_unchanged_by_resize(node: Node, axis: int) -> bool:
    scales = get_resize_scales(node)
    is_cropped = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    return scales is not None and scales[axis] == 1 and not is_cropped


def _is_outside_dft(node: Node, axis: int) -> bool:
    axis_count = get_rank(node.inputs[0])
    transformed = get_dft_axis(node)
    return isinstance(transformed, int) and axis not in (transformed % axis_count, axis_count - 1)


def _is_outside_contrib_dft(node: Node, axis: int) -> bool:
    transformed_count = int(node.attrs.get("signal_ndim", 1)) + (node.op == "Irfft")
    return axis < get_rank(node.inputs[0]) - transformed_count


def _is_outside_sum(node: Node, axis: int) -> bool:
    summed = get_scalar_input(node, 1)
    return isinstance(summed, int) and axis != summed % get_rank(node.inputs[0])


def _map_recurrence(node: Node, index: int, axis: int) -> int | None:
    """Maps the batch axis to that of the output Y."""
    is_batch_first = bool(node.attrs.get("layout"))
    if index not in (0, 5, 6) or axis != (0 if is_batch_first else 1):
        return None
    return 0 if is_batch_first else 2


def _map_attention(node: Node, index: int, axis: int) -> int | None:
    return 0 if axis == 0 and (index < 3 or get_rank(node.inputs[index]) == 4) else None


_BATCH_ONLY = _keep_axes(lambda node, axis: axis == 0)
_AXIS_MAPS: dict[str, AxisMap] = {
    **dict.fromkeys((*BROADCASTING_OP_TYPES, "Expand"), _map_broadcast),
    **dict.fromkeys((*get_op_types(Trait.REDUCTION), "ArgMax", "ArgMin"), _map_reduction),
    **dict.fromkeys(get_op_types(Trait.MATRIX_PRODUCT), _map_product),
    **dict.fromkeys(get_op_types(Trait.RECURRENT), _map_recurrence),
    **dict.fromkeys(
        "Col2Im Conv ConvTranspose DepthToSpace GroupNormalization InstanceNormalization STFT "
        "SpaceToDepth".split(),
        _BATCH_ONLY,
    ),
    **dict.fromkeys(
        (*POOLING_OP_TYPES, "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"),
        _keep_axes(lambda node, axis: axis < 2 and len(node.outputs) == 1),
    ),
    **dict.fromkeys(
        ("Hardmax", "LogSoftmax", "LpNormalization", "Softmax", "TopK"),
        _keep_axes(lambda node, axis: axis != _get_axis(node, -1)),
    ),
    **dict.fromkeys(
        ("LayerNormalization", "RMSNormalization"),
        _keep_axes(lambda node, axis: axis < _get_axis(node, -1)),
    ),
    **dict.fromkeys(
        ("DequantizeLinear", "QuantizeLinear"),
        _keep_axes(lambda node, axis: not get_rank(node.inputs[1]) or axis != _get_axis(node, 1)),
    ),
    **dict.fromkeys(("Pad", "Slice"), _keep_axes(_is_unchanged_by_index_map)),
    **dict.fromkeys(("Concat", "GatherElements", "ScatterElements"), _map_along_other_axes),
    **dict.fromkeys(("GatherND", "ScatterND"), _map_indexed_slices),
    **dict.fromkeys(
        ("com.microsoft.Irfft", "com.microsoft.Rfft"), _keep_axes(_is_outside_contrib_dft)
    ),
    **dict.fromkeys(get_op_types(Trait.COMPLEX_PRODUCT), _map_broadcast),
    "Attention": _map_attention,
    "BatchNormalization": _keep_axes(lambda node, axis: axis != 1 and len(node.outputs) == 1),
    "CumSum": _keep_axes(_is_outside_sum),
    "DFT": _keep_axes(_is_outside_dft),
    "Dropout": _keep_axes(
        lambda node, axis: len(node.inputs) < 3 or get_elements(node.inputs[2]) == [0]
    ),
    "Gather": _map_gather,
    "LRN": _keep_axes(lambda node, axis: axis != 1),
    "Resize": _keep_axes(_is_unchanged_by_resize),
    "Split": _keep_axes(lambda node, axis: axis != _get_axis(node, 0)),
    "Tile": _keep_axes(
        lambda node, axis: (
            get_known_shape(node.inputs[0])[axis] == get_known_shape(node.outputs[0])[axis]
        )
    ),
    "Transpose": _map_transpose,
    "Trilu": _keep_axes(lambda node, axis: axis < get_rank(node.inputs[0]) - 2),
}


def has_axis_map(node: Node) -> bool:
    return get_op_type(node) in _AXIS_MAPS


def map_axis(node: Node, index: int, axis: int, output_index: int = 0) -> int | None:
    """Return the axis of an output that corresponds to `axis` of the input `index`."""
    result = _AXIS_MAPS[get_op_type(node)](node, index, axis)
    is_final_state = output_index > 0 and get_op_type(node) in get_op_types(Trait.RECURRENT)
    return axis if is_final_state and result is not None else result
