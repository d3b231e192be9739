"""Evaluates transforms of constants at conversion time.

Otherwise TensorRT would pass its own weights to cuFFT, which may overwrite them.
"""

from dataclasses import replace

import numpy as np
from onnx import helper

from fftconvert_plugins.ir.fft_spec import FftKind

from ...graph.dims import to_static_shape
from ...graph.ir import Array, get_constant
from ...graph.labeled_value import BIN, FRAME, PART, SAMPLE, LabeledValue
from ..matches import ComplexProductSpec, DftSpec, StftSpec, TableSpec, TransformMatch

type _LabeledArray = tuple[Array, list[int]]
"""A complex array, and the labels of its axes."""


def _read_complex(tensor: LabeledValue, order: list[int]) -> Array:
    """Return the constant `tensor` as a complex array, with its axes in the label order `order`."""
    array = get_constant(tensor.value)
    assert array is not None
    axes = [tensor.labels.index(label) for label in (*order, PART) if label in tensor.labels]
    array = np.moveaxis(array.reshape(to_static_shape(tensor.shape)), axes, range(len(axes)))
    parts = array.reshape(to_static_shape(map(tensor.get_extent, (*order, PART)))).astype(
        np.float64
    )
    return np.asarray(parts @ np.array([1, 1j])[: parts.shape[-1]])


def _evaluate_dft(spec: DftSpec, source: LabeledValue) -> _LabeledArray:
    order = [*(label for label in source.order if label not in (*spec.axes, PART)), *spec.axes]
    arguments = (
        _read_complex(source, order),
        to_static_shape(spec.lengths),
        range(-len(spec.axes), 0),
    )
    if spec.kind is FftKind.C2R:
        return np.fft.irfftn(*arguments, "forward") * spec.scale.factor, order
    spectrum = np.fft.ifftn(*arguments, "forward") if spec.inverse else np.fft.fftn(*arguments)
    return spectrum[..., : spec.get_extents(output=True)[-1]] * spec.scale.factor, order


def _evaluate_stft(spec: StftSpec, source: LabeledValue) -> _LabeledArray:
    length, hop = to_static_shape((spec.length, spec.hop)) or ()
    batch = [label for label in source.order if label not in (SAMPLE, PART)]
    signal = np.pad(_read_complex(source, [*batch, SAMPLE]), [(0, 0)] * len(batch) + [spec.padding])
    frames = np.lib.stride_tricks.sliding_window_view(signal, length, -1)[..., ::hop, :]
    spectrum = np.fft.fft(frames * (1 if spec.window is None else spec.window))
    bin_count = length // 2 + 1 if spec.onesided else length
    return spectrum[..., :bin_count] * spec.scale.factor, [*batch, FRAME, BIN]


def _evaluate_match(match: TransformMatch) -> _LabeledArray | None:
    match spec := match.transform:
        case DftSpec() if to_static_shape(spec.lengths) and not spec.scale.powers:
            return _evaluate_dft(spec, match.sources[0])
        case StftSpec() if to_static_shape((spec.length, spec.hop)) and not spec.scale.powers:
            return _evaluate_stft(spec, match.sources[0])
        case ComplexProductSpec():
            order = match.results[0].order[:-1]
            left, right = (_read_complex(source, order) for source in match.sources)
            return left * (right.conj() if spec.conjugate else right), order
    return None


def _arrange_like(result: LabeledValue, values: Array, order: list[int]) -> Array:
    """Convert the complex `values`, labeled by `order`, to the layout and type of `result`."""
    order = [*order, PART]
    crop = {label: (0, result.get_extent(label)) for label in order} | dict(result.crop)
    parts = np.stack([values.real, values.imag], -1)[tuple(slice(*crop[label]) for label in order)]
    axes = [order.index(label) for label in result.order if label in order]
    array = np.moveaxis(parts, axes, range(len(axes))).reshape(to_static_shape(result.shape))
    return array.astype(helper.tensor_dtype_to_np_dtype(result.value.info.dtype))


def fold_constant_match(match: TransformMatch) -> TransformMatch | None:
    """Return `match`, as a table if its sources are constant; None if TensorRT can fold it."""
    if not match.sources or any(get_constant(source.value) is None for source in match.sources):
        return match
    if match.is_optional:
        return None
    result = match.results[0]
    # A match with a correction is folded after canonicalization.
    if match.correction or any(to_static_shape(t.shape) is None for t in (result, *match.sources)):
        return match
    if (evaluated := _evaluate_match(match)) is None:
        return match
    result.value.info.is_constant = True
    result.value.info.array = values = _arrange_like(result, *evaluated)
    results = (LabeledValue.from_labels(result.value, range(len(result.shape))),)
    return replace(match, transform=TableSpec(values, match.transform), sources=(), results=results)
