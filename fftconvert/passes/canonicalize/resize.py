"""Rewrites a Resize of dynamic shape after a recurrent layer as Gathers.

TensorRT-RTX fails to compile a Resize whose extent is produced by a loop, as in Kokoro.
"""

from collections.abc import Callable, Iterator
from functools import partial

from onnx import TensorProto

from ...graph.dims import to_static_shape
from ...graph.dtypes import FLOAT_DTYPES
from ...graph.ir import Node, Value, get_dtype, get_known_shape, get_op_type
from ...graph.node_parameters import get_resize_scales
from ...graph.op_traits import Trait, get_op_types
from ...graph.protos import get_display_name
from ..analysis import ModelAnalysis
from ..lowering.edits import Edit, make_replacement
from ..lowering.emitter import Emitter

_LOOP_OPS = {"Loop", "Scan", *get_op_types(Trait.RECURRENT)}
_REPEATING_MODES = {
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
}
"""The coordinate and rounding modes in which an integer scale repeats each sample."""
_COORDINATE_SHIFTS = {"half_pixel": 0.5, "asymmetric": 0.0}

type _ResizeAxis = Callable[[Emitter, Value, int, float], Value]


def _repeat_samples(emitter: Emitter, data: Value, axis: int, scale: float) -> Value:
    indices = emitter.emit_op(
        "Div", emitter.emit_range(get_known_shape(data)[axis] * int(scale)), int(scale)
    )
    return emitter.emit_op("Gather", data, indices, axis=axis)


def _interpolate_samples(
    emitter: Emitter, data: Value, axis: int, scale: float, *, shift: float
) -> Value:
    """The output extent and the coordinates are computed in fp32, as in onnxruntime."""
    emit_op = emitter.emit_op
    cast_to_float = partial(emitter.cast_value, elem_type=TensorProto.FLOAT)
    extent = get_known_shape(data)[axis]
    if scale.is_integer():
        count = emitter.emit_scalar(extent * int(scale))
    else:
        count = emit_op("Floor", emit_op("Mul", cast_to_float(emitter.emit_scalar(extent)), scale))
        count = emitter.cast_value(count, TensorProto.INT64)
    indices = cast_to_float(emit_op("Range", emitter.emit_scalar(0), count, emitter.emit_scalar(1)))
    last = cast_to_float(emitter.emit_vector([extent - 1]))
    coordinates = emit_op("Sub", emit_op("Div", emit_op("Add", indices, shift), scale), shift)
    coordinates = emit_op("Min", emit_op("Max", coordinates, 0.0), last)
    lower = emit_op("Floor", coordinates)
    upper = emit_op("Min", emit_op("Add", lower, 1.0), last)
    fraction = emit_op("Sub", coordinates, lower)
    weight_shape = (*get_known_shape(coordinates), *[1] * (len(get_known_shape(data)) - axis - 1))
    terms = []
    for index, weight in ((lower, emit_op("Sub", 1.0, fraction)), (upper, fraction)):
        samples = emit_op("Gather", data, emitter.cast_value(index, TensorProto.INT32), axis=axis)
        weights = emitter.reshape_value(emitter.cast_value(weight, get_dtype(data)), weight_shape)
        terms.append(emit_op("Mul", samples, weights))
    return emit_op("Add", *terms)


def _select_method(node: Node, scales: list[float]) -> _ResizeAxis | None:
    are_integers = all(scale.is_integer() for scale in scales)
    coordinate_mode = node.attrs.get("coordinate_transformation_mode", "half_pixel")
    if coordinate_mode == "pytorch_half_pixel" and are_integers:
        coordinate_mode = "half_pixel"  # The two differ only for an output of one sample.
    mode = node.attrs.get("mode", "nearest")
    rounding_mode = node.attrs.get("nearest_mode", "round_prefer_floor")
    if mode == "nearest" and are_integers and (coordinate_mode, rounding_mode) in _REPEATING_MODES:
        return _repeat_samples
    if (
        mode == "linear"
        and coordinate_mode in _COORDINATE_SHIFTS
        and not node.attrs.get("antialias")
    ):
        return partial(_interpolate_samples, shift=_COORDINATE_SHIFTS[coordinate_mode])
    return None


def _emit_resize(data: Value, scales: list[float], method: _ResizeAxis, emitter: Emitter) -> Value:
    emitter.register_shape_sources([data])
    for axis, scale in enumerate(scales):
        data = data if scale == 1 else method(emitter, data, axis, scale)
    return data


def rewrite_dynamic_resizes(analysis: ModelAnalysis) -> Iterator[Edit]:
    loop_dependents: set[Value] = set()
    for node in analysis.iterate_nodes():
        if get_op_type(node) not in _LOOP_OPS and loop_dependents.isdisjoint(node.inputs):
            continue
        loop_dependents.update(node.outputs)
        scales = get_resize_scales(node) if get_op_type(node) == "Resize" else None
        if not scales or to_static_shape(get_known_shape(data := node.inputs[0])) is not None:
            continue
        if (
            get_dtype(data) in FLOAT_DTYPES
            and min(scales) > 0
            and (method := _select_method(node, scales))
        ):
            repair = f"rewrote Resize '{get_display_name(node.proto)}' as Gathers"
            yield make_replacement(node, partial(_emit_resize, data, scales, method), repair)
