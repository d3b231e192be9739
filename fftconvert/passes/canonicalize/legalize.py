"""Exact rewrites of the nodes, other than transforms, that TensorRT rejects."""

from collections.abc import Iterator
from functools import cache, partial

from onnx import TensorProto

from ...graph.convolution import get_col2im_axes, get_sliding_axes
from ...graph.dims import Dim, get_dim_lower_bound, to_static_shape
from ...graph.ir import (
    Node,
    Value,
    get_constant,
    get_dtype,
    get_elements,
    get_int_argument,
    get_known_shape,
    get_op_type,
    get_rank,
    get_shape,
    get_static_argument,
)
from ...graph.labeled_value import BIN, FRAME, SAMPLE, LabeledValue
from ...graph.node_parameters import get_dft_axis
from ...graph.protos import get_display_name
from ...graph.shape_inference.propagation import infer_shapes
from ...graph.shape_inference.stored_shapes import has_int32_indices
from ...graph.tensorrt_support import get_unsupported_reason
from ..analysis import ModelAnalysis
from ..lowering.edits import Edit, make_replacement
from ..lowering.emitter import Emitter
from ..lowering.frames import emit_overlap_add
from ..patterns.dft import MAX_LENGTH


def fold_unsupported_constants(analysis: ModelAnalysis) -> Iterator[Edit]:
    for node in analysis.iterate_unmatched_nodes():
        if len(node.outputs) != 1 or not (value := node.outputs[0]).info.is_constant:
            continue
        if get_unsupported_reason(node.proto) and (array := get_constant(value)) is not None:
            emit_value = partial(Emitter.emit_constant, values=array, elem_type=get_dtype(value))
            yield make_replacement(node, emit_value, f"folded {node.op} of constants")


def _emit_squeeze(value: Value, axes: list[Dim], emitter: Emitter) -> Value:
    return emitter.emit_op("Squeeze", value, axes) if axes else value


def remove_scalar_reductions(analysis: ModelAnalysis) -> Iterator[Edit]:
    """TensorRT cannot reduce a scalar, which exporters emit for `loss.mean()`."""
    op_types = "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"
    for node in analysis.iterate_nodes(*op_types):
        if get_shape(node.inputs[0]) == () and get_int_argument(node, 1, "axes") == []:
            repair = f"removed {node.op} '{get_display_name(node.proto)}' of a scalar"
            yield make_replacement(node, partial(_emit_squeeze, node.inputs[0], []), repair)


def _requires_input_rank(node: Node, min_rank: int) -> bool:
    """Whether `node` would fail if the rank of its first input were below `min_rank`."""
    match get_op_type(node):
        case "Unsqueeze" if axes := get_static_argument(node, 1, "axes"):
            output_rank = min_rank + len(axes)
            return max(axes) == output_rank - 1 or _is_rank_required(node.outputs[0], output_rank)
        case "Transpose":
            return len(node.attrs.get("perm", ())) == min_rank
        case "STFT":
            return min_rank == 2
        case "DFT":
            return get_dft_axis(node) in (min_rank - 2, -min_rank)
        case "Conv" | "ConvTranspose":
            return get_rank(node.inputs[1]) == min_rank
    return False


def _is_rank_required(value: Value, min_rank: int) -> bool:
    scope = value.inputs[0].scope
    consumers = (node for node in value.outputs if node.inputs[0] is value and node.scope is scope)
    return any(_requires_input_rank(node, min_rank) for node in consumers)


def add_squeeze_axes(analysis: ModelAnalysis) -> Iterator[Edit]:
    """A Squeeze without axes also removes a dynamic axis of extent 1, which an engine cannot do."""
    min_shapes = analysis.options.min_shapes

    @cache
    def infer_min_values() -> dict[str, Value]:
        nodes = infer_shapes(analysis.model, min_shapes).iterate_nodes()
        return {value.name: value for node in nodes for value in node.inputs}

    for node in analysis.iterate_nodes("Squeeze"):
        extents = get_shape(data := node.inputs[0])
        if (
            get_int_argument(node, 1, "axes") != []
            or not extents
            or to_static_shape(extents) is not None
        ):
            continue
        kept = [axis for axis, extent in enumerate(extents) if extent != 1]
        min_shape = (min_shapes and get_shape(infer_min_values()[data.name])) or extents
        is_never_one = len(min_shape) == len(extents) and all(
            get_dim_lower_bound(min_shape[i]) > 1 for i in kept
        )
        if is_never_one or _is_rank_required(node.outputs[0], len(kept)):
            axes: list[Dim] = [axis for axis in range(len(extents)) if axis not in kept]
            repair = f"named the axes of Squeeze '{get_display_name(node.proto)}'"
            yield make_replacement(node, partial(_emit_squeeze, data, axes), repair)


def _dilate_frames(emitter: Emitter, frames: LabeledValue, dilation: int) -> LabeledValue:
    """Insert `dilation - 1` zeros between the taps of each frame."""
    tap_count = frames.get_extent(BIN)
    gap_label = max(frames.order) + 1
    padded = emitter.pad_axis(frames, gap_label, 0, dilation - 1)
    batch = [label for label in frames.order if label != BIN]
    extents = *map(frames.get_extent, batch), tap_count * dilation
    value = emitter.arrange_value(padded, [*batch, BIN, gap_label], extents)
    return emitter.slice_axis(
        LabeledValue.from_labels(value, [*batch, BIN]), BIN, 0, (tap_count - 1) * dilation + 1
    )


def _emit_image(node: Node, image: list[Dim], block: tuple[int, ...], emitter: Emitter) -> Value:
    axes = get_sliding_axes(node, len(image))
    block_counts = [
        (extent - axis.get_min_extent(tap_count)) // axis.stride + 1
        for extent, tap_count, axis in zip(image, block, axes, strict=True)
    ]
    emitter.register_shape_sources(node.inputs[:1])
    extents = *get_known_shape(node.outputs[0])[:2], *block, *block_counts
    tensor = LabeledValue.from_axis_indices(emitter.reshape_value(node.inputs[0], extents))
    for index, axis in enumerate(axes):
        frames = tensor.relabel_axes({2 + index: BIN, 2 + len(image) + index: FRAME})
        frames = _dilate_frames(emitter, frames, axis.dilation) if axis.dilation > 1 else frames
        tensor = emit_overlap_add(emitter, frames, axis.stride, axis.pads[0], image[index])
        tensor = tensor.relabel_axes({SAMPLE: 2 + index})
    return emitter.arrange_value(tensor, range(2 + len(image)))


def expand_col2im(analysis: ModelAnalysis) -> Iterator[Edit]:
    """Rewrite the Col2Im of an image as an overlap-add along each of its axes."""
    for node in analysis.iterate_unmatched_nodes("Col2Im"):
        image = get_elements(node.inputs[1])
        block = to_static_shape(get_elements(node.inputs[2]) or ())
        if not image or not block or len(block) != len(image) or get_rank(node.inputs[0]) != 3:
            continue
        axes = zip(block, get_col2im_axes(node, len(block)) or (), strict=False)
        spans = [tap_count * axis.stride * axis.dilation for tap_count, axis in axes]
        if spans and all(0 < span <= MAX_LENGTH for span in spans):
            repair = f"rewrote Col2Im '{get_display_name(node.proto)}' as sums"
            yield make_replacement(node, partial(_emit_image, node, image, block), repair)


def cast_scatter_indices(analysis: ModelAnalysis) -> Iterator[Edit]:
    """ScatterND requires int64 indices, but some exporters emit int32."""

    def cast_indices(node: Node, emitter: Emitter) -> None:
        node.proto.input[1] = emitter.cast_value(node.inputs[1], TensorProto.INT64).name

    nodes = filter(has_int32_indices, analysis.iterate_nodes())
    return (Edit(node, partial(cast_indices, node)) for node in nodes)
