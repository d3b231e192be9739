"""Rewrites a 1x1 Conv on a spectrum as a MatMul.

TensorRT convolves with channels last, so next to a plugin it transposes the whole tensor twice.
"""

from collections.abc import Callable, Iterator
from functools import partial

from fftconvert_plugins.compiler.planning.plan import MAX_MULTI_AXIS_POINTS

from ...graph.dims import multiply_dims
from ...graph.ir import (
    Array,
    Node,
    Value,
    get_constant,
    get_dtype,
    get_known_shape,
    get_optional_input,
    get_producer,
    get_shape,
)
from ...graph.protos import get_display_name
from ..analysis import ModelAnalysis
from ..fusion.operators import FUSABLE_OP_TYPES
from ..heuristics import MAX_POINTWISE_CONV_DISTANCE, POINTWISE_CONV_ALIGNMENT
from ..lowering.edits import Edit, make_replacement
from ..lowering.emitter import Emitter
from ..matches import DftSpec

type _EmitProduct = Callable[[Emitter, Value, Array], Value]
"""Emits the product of [batch, channels, *grid] data with an [outputs, channels] matrix."""


def _is_pointwise(node: Node) -> bool:
    if (weights := get_constant(node.inputs[1])) is None or get_shape(node.inputs[0]) is None:
        return False
    sizes = {*weights.shape[2:], *node.attrs.get("strides", ()), node.attrs.get("group", 1)}
    return sizes == {1} and not any(node.attrs.get("pads", ()))


def _is_near_spectrum(value: Value, spectra: set[Value]) -> bool:
    """Whether a short path of fusable operators leads from one of `spectra` to `value`."""
    values = {value}
    for _ in range(MAX_POINTWISE_CONV_DISTANCE):
        if values & spectra:
            return True
        producers = filter(None, (get_producer(output, *FUSABLE_OP_TYPES) for output in values))
        values = {source for node in producers for source in node.inputs}
    return False


def _emit_batched_product(emitter: Emitter, data: Value, matrix: Array) -> Value:
    batch_size, channel_count, *grid = get_known_shape(data)
    weights = emitter.emit_constant(matrix[None], get_dtype(data))
    images = emitter.reshape_value(data, (batch_size, channel_count, multiply_dims(grid)))
    result = emitter.emit_op("MatMul", weights, images)
    return emitter.reshape_value(result, (batch_size, len(matrix), *grid))


def _emit_channels_first_product(emitter: Emitter, data: Value, matrix: Array) -> Value:
    batch_size, channel_count, *grid = get_known_shape(data)
    perm = [1, 0, *range(2, len(grid) + 2)]
    rows = emitter.emit_op("Transpose", data, perm=perm)
    rows = emitter.reshape_value(rows, (channel_count, multiply_dims((batch_size, *grid))))
    result = emitter.emit_op("MatMul", emitter.emit_constant(matrix, get_dtype(data)), rows)
    result = emitter.reshape_value(result, (len(matrix), batch_size, *grid))
    return emitter.emit_op("Transpose", result, perm=perm)


def _emit_channels_last_product(emitter: Emitter, data: Value, matrix: Array) -> Value:
    batch_size, channel_count, *grid = get_known_shape(data)
    rows = emitter.emit_op("Transpose", data, perm=[0, *range(2, len(grid) + 2), 1])
    rows = emitter.reshape_value(rows, (multiply_dims((batch_size, *grid)), channel_count))
    result = emitter.emit_op("MatMul", rows, matrix.T)
    result = emitter.reshape_value(result, (batch_size, *grid, len(matrix)))
    return emitter.emit_op("Transpose", result, perm=[0, len(grid) + 1, *range(1, len(grid) + 1)])


def _select_product(node: Node, *, fuses: bool) -> _EmitProduct | None:
    """One product for the whole batch is fastest, but only a fused node absorbs its transposes."""
    point_count = multiply_dims(get_known_shape(node.inputs[0])[2:])
    if not isinstance(point_count, int) or point_count % POINTWISE_CONV_ALIGNMENT:
        return _emit_channels_last_product if fuses else None
    if not fuses:
        return _emit_batched_product
    # A larger transform passes through global memory, where changing the layout is free.
    is_small = point_count <= MAX_MULTI_AXIS_POINTS
    return _emit_channels_first_product if is_small else _emit_channels_last_product


def _emit_conv_as_matmul(node: Node, emit_product: _EmitProduct, emitter: Emitter) -> Value:
    weights = get_constant(node.inputs[1])
    assert weights is not None
    result = emit_product(emitter, node.inputs[0], weights.reshape(len(weights), -1))
    if bias := get_optional_input(node, 2):
        column = emitter.reshape_value(bias, (len(weights), *[1] * (weights.ndim - 2)))
        return emitter.emit_op("Add", result, column)
    return result


def rewrite_pointwise_convs(analysis: ModelAnalysis) -> Iterator[Edit]:
    spectra = {
        result.value
        for match in analysis.convertible
        if isinstance(match.transform, DftSpec) and not match.transform.inverse
        for result in match.results
    }
    target = analysis.options.target
    for node in analysis.iterate_unmatched_nodes("Conv") if target.has_plugins else ():
        is_candidate = _is_near_spectrum(node.inputs[0], spectra) and _is_pointwise(node)
        if is_candidate and (emit_product := _select_product(node, fuses=target.fuses)):
            repair = (
                f"rewrote the 1x1 Conv '{get_display_name(node.proto)}' on a spectrum as a MatMul"
            )
            yield make_replacement(node, partial(_emit_conv_as_matmul, node, emit_product), repair)
