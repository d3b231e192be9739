"""Keeps a bin that cancels to exactly zero from becoming NaN.

Where a true spectrum is zero, one FFT leaves rounding noise and another none. A model that divides
by a bin, as every exported atan2 does, may never have seen an exact zero. The guard replaces such a
zero by a value of rounding size, proportional to the peak of the transform's input row. Zeros that
every FFT computes exactly are unchanged: those of a silent row, the imaginary parts of the DC and
Nyquist bins, and any that later operators introduce.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import TensorProto

from fftconvert_plugins.ir.fft_spec import FftKind

from ...graph.dims import get_dim_lower_bound, multiply_dims
from ...graph.index_map import AxisRange, GatherMap, SliceMap, get_index_map
from ...graph.ir import (
    Node,
    Value,
    get_dtype,
    get_elements,
    get_known_shape,
    get_op_type,
    get_shape,
)
from ...graph.labeled_value import BIN, FRAME, PART, SAMPLE, LabeledValue
from ...graph.op_traits import Trait, has_trait
from ...graph.scale import Scale
from ..analysis import ModelAnalysis
from ..dataflow import find_reachable, get_reduced_axes, iterate_topologically
from ..lowering.edits import Edit
from ..lowering.emitter import Emitter, get_batch_labels
from ..lowering.frames import emit_frames, gather_frames
from ..matches import DftSpec, StftSpec, TransformMatch
from .singularities import find_singular_paths

_RELATIVE_FLOOR = 2.0**-24
"""fp32's unit roundoff."""
_RELATIVE_FLOOR_FP16 = 2.0**-14
"""fp16's smallest normal number."""


def _find_real_part_values(spectrum: LabeledValue) -> Iterator[Value]:
    """Yield the values that select the real part of `spectrum`, or reduce over both parts."""
    if spectrum.crop.get(PART) == (0, 1):
        yield spectrum.value
    if not spectrum.has_value_shape or spectrum.get_extent(PART) != 2:
        return
    axis = spectrum.labels.index(PART)

    def get_squares(value: Value) -> Iterator[Value]:
        outputs = (node.outputs[0] for node in value.outputs if node.op in ("Abs", "Mul", "Pow"))
        return (output for output in outputs if get_shape(output) == spectrum.shape)

    values = find_reachable([spectrum.value], get_squares)
    for node in (node for value in values for node in value.outputs):
        match get_index_map(node):
            case GatherMap(axis=gather_axis, indices=indices):
                has_real_part = gather_axis == axis and get_elements(indices) == [0]
            case SliceMap(ranges=ranges):
                has_real_part = ranges.get(axis) == AxisRange(0, 1)
            case _:
                is_reduction = has_trait(get_op_type(node), Trait.REDUCTION)
                has_real_part = is_reduction and axis in (get_reduced_axes(node) or ())
        if has_real_part:
            yield node.outputs[0]


def _emit_row_peaks(emitter: Emitter, match: TransformMatch, *, fuses: bool) -> LabeledValue:
    """Emit the largest absolute value in each row that `match` transforms."""
    rows = match.sources[0]
    spec = match.transform
    lengths = match.lengths
    if isinstance(spec, DftSpec):
        lengths = dict(zip(spec.axes, spec.get_extents(output=False), strict=True))
    if isinstance(spec, StftSpec):
        signal = emitter.pad_axis(rows, SAMPLE, *spec.padding)
        if fuses:  # A fused kernel turns a Gather into index arithmetic; TensorRT stores a table.
            frame_count = match.results[0].get_extent(FRAME)
            rows = gather_frames(emitter, signal, spec.length, spec.hop, frame_count)
        else:
            rows = emit_frames(emitter, signal, spec.length, spec.hop)
        window = match.sources[1].value if match.sources[1:] else spec.window
        rows = rows if window is None else emitter.multiply_axis(rows, BIN, window)
    for label, length in lengths.items():
        if get_dim_lower_bound(length - rows.get_extent(label)) < 0:
            rows = emitter.resize_axis(rows, label, length)
    batch = get_batch_labels(rows, *lengths)
    extents = *map(rows.get_extent, batch), multiply_dims(map(rows.get_extent, (*lengths, PART)))
    values = emitter.arrange_value(rows, [*batch, *lengths, PART], extents)
    return LabeledValue.from_labels(
        emitter.emit_reduction("ReduceMax", emitter.emit_op("Abs", values), -1), batch
    )


def _emit_broadcastable(emitter: Emitter, tensor: LabeledValue, like: LabeledValue) -> Value:
    extents = tuple(1 if label is None else tensor.get_extent(label) for label in like.labels)
    return emitter.arrange_value(tensor, like.order, extents)


def _emit_guard_mask(
    emitter: Emitter, match: TransformMatch, spectrum: LabeledValue, *, guards_imaginary: bool
) -> Value | None:
    """Emit a mask of the elements of `spectrum` to guard. None stands for all of them."""
    if _has_real_result(match):
        return None
    parts = np.arange(2)[slice(*spectrum.crop.get(PART, (0, 2)))]
    is_real_part = LabeledValue.from_labels(
        emitter.emit_constant(parts == 0, TensorProto.BOOL), [PART]
    )
    mask = _emit_broadcastable(emitter, is_real_part, spectrum)
    if not guards_imaginary:
        return mask
    spec = match.transform
    has_real_input = match.sources[0].get_extent(PART) == 1
    if not (spec.kind is FftKind.R2C if isinstance(spec, DftSpec) else has_real_input):
        return None
    # A bin of a real signal has an imaginary part unless it is DC or Nyquist on every axis.
    for label, length in match.lengths.items():
        doubled = emitter.emit_op("Mul", emitter.emit_range(spectrum.get_extent(label)), 2)
        is_edge = (emitter.emit_op("Equal", doubled, [edge]) for edge in (0, length))
        is_inner = LabeledValue.from_labels(
            emitter.emit_op("Not", emitter.emit_op("Or", *is_edge)), [label]
        )
        mask = emitter.emit_op("Or", mask, _emit_broadcastable(emitter, is_inner, spectrum))
    return mask


def _guard_result(
    match: TransformMatch,
    result: LabeledValue,
    path: set[Node],
    emitter: Emitter,
    *,
    fuses: bool,
    imaginary: bool,
) -> None:
    """Emit a guarded copy of `result`, and redirect its consumers in `path` to the copy."""
    assert isinstance(match.transform, DftSpec | StftSpec)
    emitter.register_shape_sources(source.value for source in match.sources)
    emitter.add_shape_source(result.value)
    is_fp16 = get_dtype(result.value) == TensorProto.FLOAT16
    scale = match.transform.scale * Scale(_RELATIVE_FLOOR_FP16 if is_fp16 else _RELATIVE_FLOOR)
    peaks = _emit_row_peaks(emitter, match, fuses=fuses)
    floor = emitter.scale_tensor(peaks, replace(scale, factor=abs(scale.factor)))
    value = emitter.reshape_value(result.value, result.shape)
    condition = emitter.emit_op("Equal", value, 0.0)
    if mask := _emit_guard_mask(emitter, match, result, guards_imaginary=imaginary):
        condition = emitter.emit_op("And", condition, mask)
    # The Reshape gives the copy the result's own symbolic extents, which later passes compare.
    extents = [result.get_extent(label) if label in floor.order else 1 for label in result.labels]
    floors = emitter.arrange_value(floor, result.order)
    floors = emitter.emit_op("Reshape", floors, extents, allowzero=1)
    guarded = emitter.emit_op("Where", condition, floors, value)
    new_names = {
        result.value.name: emitter.reshape_value(guarded, get_known_shape(result.value)).name
    }
    for node in path.intersection(result.value.outputs):
        node.proto.input[:] = [new_names.get(name, name) for name in node.proto.input]
    for output in emitter.scope.proto.output if emitter.scope.parent else ():
        output.name = new_names.get(output.name, output.name)


def _has_real_result(match: TransformMatch) -> bool:
    return isinstance(match.transform, DftSpec) and match.transform.kind is FftKind.C2R


def guard_zero_bins(analysis: ModelAnalysis) -> Iterator[Edit]:
    matches = {result: m for m in analysis.convertible if m.lengths for result in m.results}
    nodes = list(iterate_topologically(analysis.main)) if matches else []
    signals = {result.value for result, match in matches.items() if _has_real_result(match)}
    spectra = [result for result in matches if result.value not in signals]
    bin_counts = {s.get_extent(label) for s in spectra for label in matches[s].lengths} - {1}
    values = {spectrum.value for spectrum in spectra}
    path = find_singular_paths(nodes, values, bin_counts) | find_singular_paths(nodes, signals)
    if not path:
        return
    # The sign of a zero imaginary part selects the branch of atan2, so it stays where it can.
    real_parts = {value for spectrum in spectra for value in _find_real_part_values(spectrum)}
    imaginary_path = find_singular_paths(nodes, values - real_parts, bin_counts, real_parts)
    for result, match in matches.items():
        node = result.value.inputs[0]
        imaginary = node in imaginary_path
        # The row peaks must be computed from a source that has already been guarded.
        is_ready = node in path and path.isdisjoint(match.sources[0].value.inputs)
        if is_ready and (imaginary or result.crop.get(PART) != (1, 2)):
            repair = f"guarded the elements of '{match.name}' that cancel to exactly zero"
            fuses = analysis.options.target.fuses
            guard = partial(_guard_result, match, result, path, fuses=fuses, imaginary=imaginary)
            yield Edit(node, guard, repair)
