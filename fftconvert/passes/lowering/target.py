"""The base class of targets, which lowers everything except the DFT to standard operators."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
from onnx import TensorProto

from fftconvert_plugins.ir.fft_spec import FftKind

from ...graph.ir import get_dtype
from ...graph.labeled_value import BIN, FRAME, PART, SAMPLE, LabeledValue
from ...graph.scale import ONE
from ..errors import UnsupportedNodeError
from ..matches import (
    ComplexProductSpec,
    CosineWindowSpec,
    DftSpec,
    IstftSpec,
    OverlapAddSpec,
    StftSpec,
    TableSpec,
    TransformMatch,
)
from .emitter import CONJUGATE_SIGNS, Emitter
from .frames import emit_frames, emit_overlap_add


class Target(abc.ABC):
    """Lowers matches to nodes. A subclass must implement only `emit_dft`."""

    has_plugins: ClassVar[bool] = False
    fuses: ClassVar[bool] = False
    """Whether transforms are fused with adjacent operators before lowering."""
    min_fft_lengths: ClassVar[Mapping[str, int]]
    """By operator, the length from which a constant-weight DFT is replaced. The default is 0."""

    @abc.abstractmethod
    def emit_dft(self, emitter: Emitter, source: LabeledValue, spec: DftSpec) -> LabeledValue: ...

    def get_skip_reason(self, match: TransformMatch) -> str | None:
        """Return the reason to leave `match` unchanged, or None to lower it."""
        if match.skip_reason:
            return match.skip_reason
        op_type = "MatMul" if match.root.op in ("Gemm", "Einsum") else match.root.op
        min_length = self.min_fft_lengths.get(op_type, 0)
        spec = match.transform
        window = spec.window if isinstance(spec, StftSpec | IstftSpec) else None
        if match.is_optional and window is not None and len(window) < min_length:
            return f"a dense DFT shorter than {min_length} is no slower as it is"
        return None

    def find_limit_violation(self, match: TransformMatch) -> UnsupportedNodeError | None:
        """Return an error if `match` exceeds a limit of this target."""
        return None

    def get_notes(self, match: TransformMatch) -> list[str]:
        """Return the notes for the Decision on `match`."""
        is_fp64 = match.dtype == TensorProto.DOUBLE and not isinstance(match.transform, TableSpec)
        return ["fp64 is narrowed to fp32"] if is_fp64 else []

    def lower_match(self, emitter: Emitter, match: TransformMatch) -> None:
        emitter.register_shape_sources(source.value for source in match.sources)
        is_fp64 = match.dtype == TensorProto.DOUBLE
        sources = [emitter.cast_tensor(source) if is_fp64 else source for source in match.sources]
        result = self.emit_transform(emitter, match, sources)
        for original in match.results:
            emitter.replace_result(original, result)

    def emit_transform(
        self, emitter: Emitter, match: TransformMatch, sources: Sequence[LabeledValue]
    ) -> LabeledValue:
        match spec := match.transform:
            case DftSpec():
                return self.emit_dft(emitter, sources[0], spec)
            case StftSpec():
                return self.emit_stft(emitter, sources, spec)
            case IstftSpec():
                return self.emit_istft(emitter, sources, spec)
            case OverlapAddSpec():
                return _emit_sum_of_frames(emitter, sources, spec, match.dtype)
            case ComplexProductSpec():
                return _emit_complex_product(emitter, sources, spec)
            case TableSpec():
                return match.results[0].replace_value(
                    emitter.emit_constant(spec.values, match.dtype)
                )
            case CosineWindowSpec():
                return _emit_cosine_window(emitter, spec)

    def emit_stft(
        self, emitter: Emitter, sources: Sequence[LabeledValue], spec: StftSpec
    ) -> LabeledValue:
        signal = emitter.pad_axis(sources[0], SAMPLE, *spec.padding)
        frames = emit_frames(emitter, signal, spec.length, spec.hop)
        scale = spec.scale
        if len(sources) > 1:
            frames = emitter.multiply_axis(frames, BIN, emitter.arrange_value(sources[1], [BIN]))
        elif spec.window is not None and (spec.window != 1).any():
            # A constant scale is folded into the window, except in fp16, where it could underflow.
            is_folded = not scale.powers and get_dtype(frames.value) != TensorProto.FLOAT16
            window = spec.window * (scale.factor if is_folded else 1)
            frames = emitter.multiply_axis(frames, BIN, window)
            scale = ONE if is_folded else scale
        kind = FftKind.R2C if signal.get_extent(PART) == 1 else FftKind.C2C
        is_twosided = kind is FftKind.R2C and not spec.onesided
        dft_spec = DftSpec(kind, (BIN,), (spec.length,), is_twosided=is_twosided, scale=scale)
        bin_count = spec.length // 2 + 1 if spec.onesided else spec.length
        spectrum = emitter.slice_axis(self.emit_dft(emitter, frames, dft_spec), BIN, 0, bin_count)
        return emitter.scale_tensor(spectrum, conjugate=spec.conjugate)

    def emit_istft(
        self, emitter: Emitter, sources: Sequence[LabeledValue], spec: IstftSpec
    ) -> LabeledValue:
        spectrum = emitter.scale_tensor(emitter.join_parts(sources), conjugate=spec.conjugate)
        dft_spec = DftSpec(FftKind.C2R, (BIN,), (len(spec.window),), inverse=True)
        frames = self.emit_dft(emitter, emitter.cast_tensor(spectrum), dft_spec)
        frames = emitter.multiply_axis(frames, BIN, spec.window)
        sample_count = (
            (spectrum.get_extent(FRAME) - 1) * spec.hop + len(spec.window) - sum(spec.crop)
        )
        return emit_overlap_add(emitter, frames, spec.hop, spec.crop[0], sample_count)


def _emit_sum_of_frames(
    emitter: Emitter, sources: Sequence[LabeledValue], spec: OverlapAddSpec, elem_type: int
) -> LabeledValue:
    frames = (
        sources[0]
        if sources
        else LabeledValue.from_labels(emitter.emit_constant(spec.frame, elem_type), [BIN])
    )
    if spec.repeat_count is not None:
        frame = emitter.arrange_value(frames, [BIN])
        shape = spec.repeat_count, frames.get_extent(BIN)
        repeated = emitter.emit_op("Expand", frame, [spec.repeat_count, 1], shape=shape)
        frames = LabeledValue.from_labels(repeated, (FRAME, BIN))
    return emit_overlap_add(emitter, frames, spec.hop, spec.begin, spec.sample_count)


def _emit_complex_product(
    emitter: Emitter, sources: Sequence[LabeledValue], spec: ComplexProductSpec
) -> LabeledValue:
    order = max((source.order for source in sources), key=len)
    left, right = (emitter.arrange_axes(source, order) for source in sources)
    factor = emitter.scale_tensor(right, conjugate=spec.conjugate).value
    swapped = emitter.emit_op("Gather", factor, [1, 0], axis=-1)
    return emitter.multiply_complex(left, factor, emitter.emit_op("Mul", swapped, -CONJUGATE_SIGNS))


def _emit_cosine_window(emitter: Emitter, spec: CosineWindowSpec) -> LabeledValue:
    indices = emitter.cast_value(emitter.emit_range(spec.size), TensorProto.FLOAT)
    period = emitter.cast_value(emitter.emit_vector([spec.period]), TensorProto.FLOAT)
    cycles = emitter.emit_op("Div", indices, period)
    total = emitter.emit_constant(np.array(spec.coefficients[0]), TensorProto.FLOAT)
    for harmonic, coefficient in enumerate(spec.coefficients[1:], 1):
        cosine = emitter.emit_op("Cos", emitter.emit_op("Mul", cycles, 2 * math.pi * harmonic))
        total = emitter.emit_op("Add", total, emitter.emit_op("Mul", cosine, coefficient))
    return LabeledValue.from_labels(total, [BIN])
