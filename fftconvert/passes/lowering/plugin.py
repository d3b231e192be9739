"""Lowers to FFTPlugin nodes as NVIDIA defines them, with standard operators around them."""

from collections.abc import Sequence
from typing import override

from onnx import TensorProto

from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ops import FftOp
from fftconvert_plugins.ops.fft import MAX_RANK

from ...graph.dims import multiply_dims
from ...graph.ir import get_dtype, get_known_shape
from ...graph.labeled_value import PART, LabeledValue
from ...graph.scale import ONE
from ..heuristics import MIN_PLUGIN_FFT_LENGTHS
from ..matches import DftSpec, TransformMatch
from .emitter import Emitter, get_batch_labels
from .symmetry import emit_hermitian, emit_twosided
from .target import Target


def _requires_fp32(elem_type: int, spec: DftSpec) -> bool:
    """cuFFT's 16-bit types need power-of-two lengths, and an unscaled result may overflow fp16."""
    are_powers_of_two = all(isinstance(n, int) and n & (n - 1) == 0 for n in spec.lengths)
    return not are_powers_of_two or (elem_type == TensorProto.FLOAT16 and spec.scale != ONE)


def _align_batch_axes(
    emitter: Emitter, source: LabeledValue, result: LabeledValue, axes: Sequence[int]
) -> LabeledValue:
    """Transpose the batch axes of `source` to the order of `result`, if that saves a Transpose."""
    source_batch = get_batch_labels(source, *axes)
    result_batch = get_batch_labels(result, *axes)
    is_permuted = source_batch != result_batch and sorted(source_batch) == sorted(result_batch)
    if is_permuted and result.order == [*result_batch, *axes]:
        return emitter.arrange_axes(source, [*result_batch, *axes, PART])
    return source


class PluginTarget(Target):
    has_plugins = True
    min_fft_lengths = MIN_PLUGIN_FFT_LENGTHS

    @override
    def emit_transform(
        self, emitter: Emitter, match: TransformMatch, sources: Sequence[LabeledValue]
    ) -> LabeledValue:
        # A C2R input is copied to make it Hermitian, so transposing it costs nothing more.
        if isinstance(spec := match.transform, DftSpec) and spec.kind is FftKind.C2R:
            sources = [_align_batch_axes(emitter, sources[0], match.results[0], spec.axes)]
        return super().emit_transform(emitter, match, sources)

    @override
    def emit_dft(self, emitter: Emitter, source: LabeledValue, spec: DftSpec) -> LabeledValue:
        batch = get_batch_labels(source, *spec.axes)
        for label, extent in zip(spec.axes, spec.get_extents(output=False), strict=True):
            source = emitter.resize_axis(source, label, extent)
        if has_real_input := spec.kind is FftKind.R2C:
            source = emitter.arrange_axes(source, [*batch, *spec.axes])
        else:
            source = emitter.arrange_axes(emitter.join_parts([source]), [*batch, *spec.axes, PART])
        if _requires_fp32(get_dtype(source.value), spec):
            source = emitter.cast_tensor(source)
        if has_real_output := spec.kind is FftKind.C2R:
            source = emit_hermitian(emitter, source, spec.axes, spec.lengths[-1], spec.scale)
        batch_shape = source.shape[: len(batch)]
        value = source.value
        if len(source.shape) >= MAX_RANK:
            flat_shape = multiply_dims(batch_shape), *source.shape[len(batch) :]
            value = emitter.reshape_value(value, flat_shape)
        # The plugin has no inverse of a real input, which is the conjugate of the forward DFT.
        is_inverse = spec.inverse and not has_real_input
        definition = FftOp(int(is_inverse), int(spec.kind is not FftKind.C2C), len(spec.axes))
        length_inputs = [[spec.lengths[-1]]] if has_real_output else []
        value = emitter.emit_plugin(definition, value, *length_inputs)
        labels = [*spec.axes] if has_real_output else [*spec.axes, PART]
        value = emitter.reshape_value(
            value, (*batch_shape, *get_known_shape(value)[-len(labels) :])
        )
        result = LabeledValue.from_labels(value, [*batch, *labels])
        if has_real_output:
            return result
        result = emitter.scale_tensor(result, spec.scale, conjugate=spec.inverse and has_real_input)
        return (
            emit_twosided(emitter, result, spec.axes, spec.lengths[-1])
            if spec.is_twosided
            else result
        )
