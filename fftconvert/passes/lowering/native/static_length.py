"""Emits a DFT of a static length as matrix products, on [rows, samples, parts]."""

import math

import numpy as np
from onnx import TensorProto

from fftconvert_plugins.compiler.factor import compute_roots, make_bluestein_tables
from fftconvert_plugins.ir.fft_spec import Fft1dSpec, FftKind
from fftconvert_plugins.ops.base import to_pairs

from ....graph.ir import Array, Value, get_known_shape
from ....graph.labeled_value import BIN, PART, LabeledValue
from ..emitter import Emitter
from .matmul import MatmulEmitter
from .radices import select_radices

_ROW = 0


def make_real_matrix(basis: Array, input_parts: int, output_parts: int) -> Array:
    """Convert the complex [samples, bins] `basis` to a real [samples, parts, bins, parts] array."""
    return np.stack([to_pairs(basis), to_pairs(1j * basis)], 1)[:, :input_parts, :, :output_parts]


def _get_bin_weights(fft: Fft1dSpec) -> Array:
    """A C2R transform is the real part of a complex transform whose inner bins are doubled."""
    return np.where(2 * np.arange(fft.bin_count) % fft.length, 2.0, 1.0)


def _get_sizes(fft: Fft1dSpec) -> tuple[int, int, int]:
    """Return the input element count, the output element count, and the output part count."""
    return (
        (fft.bin_count, fft.length, 1)
        if fft.kind is FftKind.C2R
        else (fft.length, fft.bin_count, 2)
    )


def _get_sign(fft: Fft1dSpec) -> int:
    return 1 if fft.inverse else -1


def _apply_twiddles(emitter: Emitter, tensor: LabeledValue, twiddles: Array) -> LabeledValue:
    """Multiply by the complex `twiddles`, whose axes are the last ones of `tensor` except PART."""
    axis = tensor.labels.index(PART) - len(tensor.labels)
    factor, rotated = (np.stack([z.real, z.imag], axis) for z in (twiddles, 1j * twiddles))
    if tensor.get_extent(PART) == 1:
        return tensor.replace_value(emitter.emit_op("Mul", tensor.value, factor))
    return emitter.multiply_complex(tensor, factor, rotated)


def _emit_dense(matmul: MatmulEmitter, rows: LabeledValue, fft: Fft1dSpec, scale: float) -> Value:
    row_count, input_count, input_parts = rows.shape
    assert isinstance(input_count, int) and isinstance(input_parts, int)
    _, output_count, output_parts = _get_sizes(fft)
    exponents = np.outer(np.arange(input_count), np.arange(output_count))
    basis = compute_roots(exponents, fft.length, _get_sign(fft)) * scale
    if fft.kind is FftKind.C2R:
        basis = basis * _get_bin_weights(fft)[:input_count, None]
    data = matmul.emitter.reshape_value(rows.value, (row_count, input_count * input_parts))
    matrix = make_real_matrix(basis, input_parts, output_parts)
    return matmul.multiply_right(data, matrix.reshape(input_count * input_parts, -1))


def _emit_radix_passes(
    matmul: MatmulEmitter,
    rows: LabeledValue,
    fft: Fft1dSpec,
    radices: tuple[int, ...],
    scale: float,
) -> Value:
    """Emit decimation in frequency. Each pass multiplies from the left, so needs no Transpose.

    For a real input, the first pass keeps half of its outputs; symmetry supplies the other bins.
    """
    emitter = matmul.emitter
    group_count = row_count = rows.get_extent(_ROW)
    input_count, _, output_parts = _get_sizes(fft)
    if fft.kind is FftKind.C2R:
        rows = emitter.multiply_axis(rows, BIN, _get_bin_weights(fft)[: rows.get_extent(BIN)])
    # The first pass omits the terms that are all zero.
    first_term_count = math.ceil(input_count / (fft.length // radices[0]))
    rows = emitter.resize_axis(rows, BIN, first_term_count * fft.length // radices[0])
    value = emitter.arrange_value(rows, [_ROW, PART, BIN])
    stride = fft.length
    digit_counts = []
    for index, radix in enumerate(radices):
        stride //= radix
        part_count = 1 if fft.kind is FftKind.R2C and not index else 2
        digit_counts.append(digit_count := radix // 2 + 1 if part_count == 1 else radix)
        digits = np.arange(digit_count)
        exponents = np.outer(np.arange(radix if index else first_term_count), digits)
        basis = compute_roots(exponents, radix, _get_sign(fft)) * (1 if index else scale)
        matrix = make_real_matrix(basis, part_count, 2 if stride > 1 else output_parts)
        matrix = matrix.swapaxes(0, 1).reshape(part_count * len(basis), -1)
        if stride == 1:
            value = emitter.reshape_value(value, (group_count, len(matrix)))
            value = matmul.multiply_right(value, matrix)
            break
        value = emitter.reshape_value(value, (group_count, len(matrix), stride))
        value = matmul.multiply_left(matrix.T, value)
        value = emitter.reshape_value(value, (group_count, digit_count, 2, stride))
        twiddles = compute_roots(
            np.outer(digits, np.arange(stride)), radix * stride, _get_sign(fft)
        )
        value = _apply_twiddles(
            emitter, LabeledValue.from_labels(value, (_ROW, 1, PART, BIN)), twiddles
        ).value
        group_count *= digit_count
    if fft.kind is FftKind.R2C:
        flat = emitter.reshape_value(value, (row_count, 2 * math.prod(digit_counts)))
        return _gather_onesided_bins(emitter, flat, fft, radices, digit_counts)
    labels = range(1, len(radices) + 1)  # The bins are in digit-reversed order.
    result = LabeledValue(value, (_ROW, *labels, PART), (row_count, *digit_counts, output_parts))
    return emitter.arrange_value(result, [_ROW, *labels[::-1], PART])


def _gather_onesided_bins(
    emitter: Emitter, flat: Value, fft: Fft1dSpec, radices: tuple[int, ...], digit_counts: list[int]
) -> Value:
    """Emit the bins in order. A bin that the first pass omitted is its mirror's conjugate."""
    bins = np.arange(fft.bin_count)
    is_mirrored = bins % radices[0] >= digit_counts[0]
    digits = np.unravel_index(np.where(is_mirrored, fft.length - bins, bins), radices[::-1])[::-1]
    offsets = 2 * np.ravel_multi_index(digits, digit_counts)[:, None] + np.arange(2)
    indices = emitter.emit_constant(offsets.ravel(), TensorProto.INT32)
    signs = np.where(is_mirrored[:, None], [1.0, -1.0], 1.0).ravel()
    return emitter.emit_op("Mul", emitter.emit_op("Gather", flat, indices, axis=1), signs)


def _emit_bluestein(
    matmul: MatmulEmitter, rows: LabeledValue, fft: Fft1dSpec, padded_length: int, scale: float
) -> Value:
    """Emit a transform of any length as a circular convolution of `padded_length` points."""
    emitter = matmul.emitter
    input_count, output_count, output_parts = _get_sizes(fft)
    chirp, kernel = make_bluestein_tables(
        fft.length, input_count, output_count, padded_length, _get_sign(fft)
    )
    weights = _get_bin_weights(fft) if fft.kind is FftKind.C2R else 1
    rows = emitter.resize_axis(rows, BIN, input_count)
    rows = _apply_twiddles(emitter, rows, chirp[:input_count] * weights * scale)
    rows = emit_static_dft(matmul, rows, Fft1dSpec(FftKind.C2C, padded_length), 1)
    rows = _apply_twiddles(emitter, rows, kernel)
    rows = emit_static_dft(matmul, rows, Fft1dSpec(FftKind.C2C, padded_length, inverse=True), 1)
    rows = emitter.slice_axis(rows, BIN, 0, output_count)
    rows = _apply_twiddles(emitter, rows, chirp[:output_count])
    return emitter.slice_axis(rows, PART, 0, output_parts).value


def emit_static_dft(
    matmul: MatmulEmitter, rows: LabeledValue, fft: Fft1dSpec, scale: float
) -> LabeledValue:
    """`rows` has the labels (0, BIN, PART), and may have fewer samples than `fft` reads."""
    radices = select_radices(fft.length, 2 if fft.kind is FftKind.C2C else 1)
    if math.prod(radices) > fft.length:
        value = _emit_bluestein(matmul, rows, fft, math.prod(radices), scale)
    elif len(radices) > 1:
        value = _emit_radix_passes(matmul, rows, fft, radices, scale)
    else:
        value = _emit_dense(matmul, rows, fft, scale)
    shape = get_known_shape(rows.value)[0], *_get_sizes(fft)[1:]
    return rows.replace_value(matmul.emitter.reshape_value(value, shape))
