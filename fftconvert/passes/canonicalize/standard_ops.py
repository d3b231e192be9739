"""Rewrites a match that has a TransformCorrection as ONNX's DFT, STFT and Col2Im nodes.

These nodes are an intermediate form, emitted at any opset, so that targets lower plain transforms
only. They never appear in a converted model.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...graph.dims import Dim, Shape, broadcast_shapes, multiply_dims
from ...graph.ir import Array, Node, Value, get_known_shape
from ...graph.labeled_value import BIN, FRAME, PART, SAMPLE, LabeledValue
from ...graph.protos import get_display_name
from ..analysis import ModelAnalysis
from ..lowering.edits import Edit, make_match_edits
from ..lowering.emitter import Emitter, get_batch_labels
from ..lowering.symmetry import emit_mirror_image
from ..matches import IstftSpec, OverlapAddSpec, StftSpec, TransformCorrection, TransformMatch


def copy_node_name(value: Value, original: Node) -> Value:
    """Give the producer of `value` the name of `original`, for reports, and return `value`."""
    value.inputs[0].name = get_display_name(original.proto)
    return value


def emit_dft_node(
    emitter: Emitter, signal: Value, axis: int, length: Dim, *, inverse: bool, onesided: bool
) -> Value:
    attrs: dict[str, Any] = {"inverse": int(inverse), "onesided": int(onesided)}
    dft_length = emitter.emit_scalar(length)
    if emitter.scope.opset < 20:
        return emitter.emit_op("DFT", signal, dft_length, axis=axis, **attrs)
    return emitter.emit_op("DFT", signal, dft_length, emitter.emit_scalar(axis), **attrs)


def _flatten_batch(
    emitter: Emitter, tensor: LabeledValue, *labels: int
) -> tuple[Value, list[int], Shape]:
    """Return `tensor` as [batch, *labels], and the labels and extents of the merged batch axes."""
    batch = get_batch_labels(tensor, *labels)
    batch_shape = tuple(map(tensor.get_extent, batch))
    shape = multiply_dims(batch_shape), *map(tensor.get_extent, labels)
    return emitter.arrange_value(tensor, [*batch, *labels], shape), batch, batch_shape


def _apply_weights(emitter: Emitter, tensor: LabeledValue, weights: Array | None) -> LabeledValue:
    if weights is None or (weights == 1).all():
        return tensor
    return emitter.multiply_axis(tensor, BIN, weights)


def _swap_parts(emitter: Emitter, spectrum: LabeledValue) -> LabeledValue:
    return emitter.join_parts([emitter.slice_axis(spectrum, PART, i, i + 1) for i in (1, 0)])


def _emit_stft(
    emitter: Emitter, match: TransformMatch, spec: StftSpec, correction: TransformCorrection
) -> LabeledValue:
    signal = match.sources[0]
    if correction.sample_range:
        signal = emitter.slice_axis(signal, SAMPLE, *correction.sample_range)
    signal = emitter.pad_axis(signal, SAMPLE, *spec.padding)
    if signal.get_extent(SAMPLE) == spec.length:
        frame = _apply_weights(emitter, signal.relabel_axes({SAMPLE: BIN}), spec.window)
        frame = emitter.arrange_axes(frame, [*get_batch_labels(frame, BIN), BIN, PART])
        axis = len(frame.labels) - 2
        value = emit_dft_node(
            emitter, frame.value, axis, spec.length, inverse=False, onesided=spec.onesided
        )
        spectrum = frame.replace_value(copy_node_name(value, match.root))
    else:
        rows, batch, batch_shape = _flatten_batch(emitter, signal, SAMPLE, PART)
        hop = emitter.emit_scalar(spec.hop)
        value = emitter.emit_op("STFT", rows, hop, spec.window, onesided=int(spec.onesided))
        shape = *batch_shape, *get_known_shape(value)[1:]
        value = emitter.reshape_value(copy_node_name(value, match.root), shape)
        spectrum = LabeledValue.from_labels(value, [*batch, FRAME, BIN, PART])
    if correction.gains is not None:
        stop = correction.first_bin + len(correction.gains)
        spectrum = emitter.slice_axis(spectrum, BIN, correction.first_bin, stop)
    spectrum = _apply_weights(emitter, spectrum, correction.gains)
    spectrum = emitter.scale_tensor(spectrum, spec.scale, conjugate=spec.conjugate)
    return _swap_parts(emitter, spectrum) if correction.is_swapped else spectrum


def broadcast_parts(emitter: Emitter, parts: Sequence[LabeledValue]) -> Sequence[LabeledValue]:
    """Broadcast `parts` to one shape, as the operator that combined them did."""
    if len({part.shape for part in parts}) == 1:
        return parts
    shape = broadcast_shapes(*(part.shape for part in parts))
    labels = max((part.labels for part in parts), key=len)
    values = (emitter.reshape_value(part.value, part.shape) for part in parts)
    expanded = (emitter.emit_op("Expand", value, list(shape), shape=shape) for value in values)
    return [LabeledValue.from_labels(value, labels) for value in expanded]


def emit_col2im(emitter: Emitter, frames: LabeledValue, hop: int) -> LabeledValue:
    length = frames.get_extent(BIN)
    sample_count = (frames.get_extent(FRAME) - 1) * hop + length
    rows, batch, batch_shape = _flatten_batch(emitter, frames, BIN, FRAME)
    signal = emitter.emit_op("Col2Im", rows, [1, sample_count], [1, length], strides=[1, hop])
    return LabeledValue.from_labels(
        emitter.reshape_value(signal, (*batch_shape, sample_count)), [*batch, SAMPLE]
    )


def _add_dc_nyquist_terms(emitter: Emitter, spectrum: LabeledValue, terms: Array) -> LabeledValue:
    """Add weighted sums of all bins to DC and Nyquist. A MatMul would be rounded to TF32."""
    total = value = emitter.reshape_value(spectrum.value, spectrum.shape)
    axes = [spectrum.labels.index(BIN), spectrum.labels.index(PART)]
    batch_axes = [axis for axis in range(len(spectrum.labels)) if axis not in axes]

    def multiply_by_table(operand: Value, table: Array) -> Value:
        table = np.expand_dims(table if axes[0] < axes[1] else table.T, batch_axes)
        return emitter.emit_op("Mul", operand, table)

    for real_bin, weights in zip((0, -1), terms.T, strict=False):
        one_hot = np.zeros((len(weights), 2))
        one_hot[real_bin, 0] = 1
        weighted = multiply_by_table(value, np.stack([weights.real, weights.imag], 1))
        term = emitter.emit_op("ReduceSum", weighted, axes)
        total = emitter.emit_op("Add", total, multiply_by_table(term, one_hot))
    return LabeledValue.from_labels(total, spectrum.labels)


def _emit_istft(
    emitter: Emitter, match: TransformMatch, spec: IstftSpec, correction: TransformCorrection
) -> LabeledValue:
    length = len(spec.window)
    window = spec.window * length  # An inverse DFT node divides by the length.
    spectrum = emitter.join_parts(broadcast_parts(emitter, match.sources))
    spectrum = _swap_parts(emitter, spectrum) if correction.is_swapped else spectrum
    if correction.dc_nyquist_terms is not None:
        spectrum = _add_dc_nyquist_terms(emitter, spectrum, correction.dc_nyquist_terms)
    spectrum = _apply_weights(emitter, spectrum, correction.gains)
    spectrum = emitter.scale_tensor(spectrum, conjugate=spec.conjugate)
    spectrum = emitter.pad_axis(spectrum, BIN, correction.first_bin, 0)
    spectrum = emitter.arrange_axes(spectrum, [*get_batch_labels(spectrum), PART])
    if isinstance(bin_count := spectrum.get_extent(BIN), int) and bin_count > length // 2 + 1:
        # The real part of an inverse transform is the inverse of the spectrum's Hermitian part.
        twosided = emitter.resize_axis(spectrum, BIN, length)
        terms = twosided, emit_mirror_image(emitter, twosided, [BIN])
        halves = (emitter.slice_axis(term, BIN, 0, length // 2 + 1).value for term in terms)
        spectrum = spectrum.replace_value(emitter.emit_op("Add", *halves))
        window = window / 2
    axis = spectrum.labels.index(BIN)
    value = emit_dft_node(emitter, spectrum.value, axis, length, inverse=True, onesided=True)
    frames = spectrum.replace_value(copy_node_name(value, match.root)).relabel_axes({PART: None})
    frames = _apply_weights(emitter, frames, window)
    if frames.get_extent(FRAME) == 1:
        signal = frames.relabel_axes({BIN: SAMPLE})
    else:
        signal = emit_col2im(emitter, frames, spec.hop)
    return emitter.slice_axis(
        signal, SAMPLE, spec.crop[0], signal.get_extent(SAMPLE) - spec.crop[1]
    )


def _emit_corrected_transform(emitter: Emitter, match: TransformMatch) -> None:
    assert match.correction is not None
    emitter.register_shape_sources(source.value for source in match.sources)
    if isinstance(spec := match.transform, StftSpec):
        result = _emit_stft(emitter, match, spec, match.correction)
    elif isinstance(spec, IstftSpec):
        result = _emit_istft(emitter, match, spec, match.correction)
    else:
        assert isinstance(spec, OverlapAddSpec)
        frames = _apply_weights(emitter, match.sources[0], match.correction.gains)
        signal = emit_col2im(emitter, frames, spec.hop)
        result = emitter.slice_axis(signal, SAMPLE, spec.begin, spec.begin + spec.sample_count)
    for original in match.results:
        emitter.replace_result(original, result)


def expand_corrections(analysis: ModelAnalysis) -> Iterator[Edit]:
    for match in analysis.convertible:
        if match.correction:
            yield from make_match_edits(match, _emit_corrected_transform)
