"""Emits the operations that rely on the conjugate symmetry of a real signal's spectrum."""

from collections.abc import Sequence

import numpy as np

from ...graph.dims import Dim
from ...graph.ir import Value, get_dtype
from ...graph.labeled_value import LabeledValue
from ...graph.scale import ONE, Scale
from .emitter import Emitter


def emit_mirror_image(
    emitter: Emitter, spectrum: LabeledValue, labels: Sequence[int]
) -> LabeledValue:
    """Emit the conjugate of `spectrum` at the negated index along each of `labels`."""
    for label in labels:
        if (extent := spectrum.get_extent(label)) not in (1, 2):
            reversed_bins = emitter.slice_axis(spectrum, label, extent - 1, 0, -1)
            dc_bin = emitter.slice_axis(spectrum, label, 0, 1)
            spectrum = emitter.concat_tensors([dc_bin, reversed_bins], label)
    return emitter.scale_tensor(spectrum, conjugate=True)


def emit_twosided(
    emitter: Emitter, spectrum: LabeledValue, axes: Sequence[int], length: Dim
) -> LabeledValue:
    """Emit the two-sided spectrum from `spectrum`, which is one-sided along the last of `axes`."""
    if length in (1, 2):
        return spectrum
    inner_bins = emitter.slice_axis(spectrum, axes[-1], length - length // 2 - 1, 0, -1)
    upper_bins = emit_mirror_image(emitter, inner_bins, axes[:-1])
    return emitter.concat_tensors([spectrum, upper_bins], axes[-1])


def emit_bin_weights(
    emitter: Emitter, length: Dim, scale: Scale, elem_type: int, inner_weight: float = 1.0
) -> Value:
    """Emit [bins, 2] weights that apply `scale` and zero the imaginary parts of DC and Nyquist."""
    edge_weight = np.array([1.0, 0.0])
    if isinstance(length, int):
        is_inner = 2 * np.arange(length // 2 + 1)[:, None] % length
        return emitter.emit_scale(scale, elem_type, np.where(is_inner, inner_weight, edge_weight))
    bins = emitter.reshape_value(emitter.emit_range(length // 2 + 1), (length // 2 + 1, 1))
    is_dc = emitter.emit_op("Equal", bins, [0])
    is_nyquist = emitter.emit_op("Equal", emitter.emit_op("Add", bins, bins), [length])
    choices = (emitter.emit_constant(weight, elem_type) for weight in (edge_weight, inner_weight))
    weights = emitter.emit_op("Where", emitter.emit_op("Or", is_dc, is_nyquist), *choices)
    if scale == ONE:
        return weights
    return emitter.emit_op("Mul", weights, emitter.emit_scale(scale, elem_type))


def emit_hermitian(
    emitter: Emitter, spectrum: LabeledValue, axes: Sequence[int], length: Dim, scale: Scale
) -> LabeledValue:
    """Emit a scaled Hermitian copy of `spectrum`, for which cuFFT's C2R result equals NumPy's.

    The real axis and PART must be the last axes of `spectrum`.
    """
    if len(axes) == 1:
        weights = emit_bin_weights(emitter, length, scale, get_dtype(spectrum.value))
        product = emitter.emit_op("Mul", spectrum.value, weights, shape=spectrum.shape)
        return spectrum.replace_value(product)

    def symmetrize_bins(start: Dim, stop: Dim) -> LabeledValue:
        bins = emitter.slice_axis(spectrum, axes[-1], start, stop)
        mirrored = emit_mirror_image(emitter, bins, axes[:-1])
        total = emitter.emit_op("Add", bins.value, mirrored.value, shape=bins.shape)
        return emitter.scale_tensor(bins.replace_value(total), Scale(0.5))

    inner_stop = length - length // 2
    slices = [
        symmetrize_bins(0, 1),
        emitter.slice_axis(spectrum, axes[-1], 1, inner_stop),
        symmetrize_bins(inner_stop, length // 2 + 1),
    ]
    return emitter.scale_tensor(emitter.concat_tensors(slices, axes[-1]), scale)
