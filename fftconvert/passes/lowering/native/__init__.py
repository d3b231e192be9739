"""Lowers transforms to matrix products, for runtimes that load no plugin."""

import math
from collections.abc import Sequence
from typing import override

import numpy as np

from fftconvert_plugins.compiler.factor import compute_roots
from fftconvert_plugins.ir.fft_spec import Fft1dSpec, FftKind

from ....graph.dims import Dim, make_max_dim, multiply_dims, to_static_shape
from ....graph.labeled_value import BIN, FRAME, PART, SAMPLE, LabeledValue
from ....graph.scale import Scale
from ...errors import UnsupportedNodeError
from ...heuristics import DYNAMIC_DFT_CHUNK_SIZE, MIN_NATIVE_FFT_LENGTHS
from ...matches import DftSpec, StftSpec, TransformMatch
from ..emitter import Emitter, get_batch_labels
from ..frames import emit_blocks
from ..symmetry import emit_twosided
from ..target import Target
from .dynamic_length import emit_dynamic_dft
from .matmul import MatmulEmitter
from .radices import select_radices
from .static_length import emit_static_dft, make_real_matrix

MAX_BLUESTEIN_LENGTH = 1 << 22
"""Bluestein's tables are stored in the model, and take 100 to 200 bytes per point."""


class NativeTarget(Target):
    min_fft_lengths = MIN_NATIVE_FFT_LENGTHS

    def __init__(self, *, splits_operands: bool) -> None:
        self.splits_operands = splits_operands

    @override
    def find_limit_violation(self, match: TransformMatch) -> UnsupportedNodeError | None:
        for length in (dim for dim in match.lengths.values() if isinstance(dim, int)):
            if length > MAX_BLUESTEIN_LENGTH and math.prod(select_radices(length, 1)) > length:
                reason = f"has a length of {length}, with a large prime factor"
                limit = f"the native target takes such lengths to {MAX_BLUESTEIN_LENGTH}"
                return UnsupportedNodeError(match.root, reason, f"{limit}, so use another target")
        return None

    @override
    def get_notes(self, match: TransformMatch) -> list[str]:
        notes = super().get_notes(match)
        if to_static_shape(match.lengths.values()) is None:
            cost = f"n^2 products and n^2/{DYNAMIC_DFT_CHUNK_SIZE} values a row"
            notes.append(f"a length n known only at run time costs {cost}")
        return notes

    def _emit_axis_dft(self, emitter: Emitter, source: LabeledValue, spec: DftSpec) -> LabeledValue:
        """Emit the one-dimensional, one-sided transform `spec`, whose scale must be constant."""
        (label,) = spec.axes
        (length,) = spec.lengths
        (input_count,) = spec.get_extents(output=False)
        extent = source.get_extent(label)
        # A static, shorter input needs no padding: its matrix has fewer rows.
        if not (isinstance(extent, int) and isinstance(input_count, int) and extent <= input_count):
            source = emitter.resize_axis(source, label, input_count)
        source = emitter.resize_axis(source, PART, 1 if spec.kind is FftKind.R2C else 2)
        batch = get_batch_labels(source, label)
        # The frame count of a signal shorter than a frame is negative, which Reshape rejects.
        batch_shape = tuple(make_max_dim(source.get_extent(axis), 0) for axis in batch)
        shape = multiply_dims(batch_shape), source.get_extent(label), source.get_extent(PART)
        rows = LabeledValue.from_labels(
            emitter.arrange_value(source, [*batch, label, PART], shape), (0, BIN, PART)
        )
        matmul = MatmulEmitter(emitter, self.splits_operands)
        if isinstance(length, int):
            fft = Fft1dSpec(spec.kind, length, spec.inverse)
            result = emit_static_dft(matmul, rows, fft, spec.scale.factor)
        else:
            result = emit_dynamic_dft(matmul, rows, spec.kind, length, inverse=spec.inverse)
            result = emitter.scale_tensor(result, spec.scale)
        return LabeledValue(result.value, (*batch, label, PART), (*batch_shape, *result.shape[1:]))

    @override
    def emit_dft(self, emitter: Emitter, source: LabeledValue, spec: DftSpec) -> LabeledValue:
        """Compute in fp32 for every input type, since partial sums would overflow fp16."""
        steps: list[tuple[FftKind, int, Dim]]
        steps = [(FftKind.C2C, *axis) for axis in zip(spec.axes[:-1], spec.lengths, strict=False)]
        # The real axis is transformed first for a real input, and last for a real output.
        real_step = spec.kind, spec.axes[-1], spec.lengths[-1]
        steps.insert(len(steps) if spec.kind is FftKind.C2R else 0, real_step)
        result = emitter.cast_tensor(source)
        for index, (kind, label, length) in enumerate(steps):
            scale = Scale(1.0 if index else spec.scale.factor)
            axis_spec = DftSpec(kind, (label,), (length,), spec.inverse, scale=scale)
            result = self._emit_axis_dft(emitter, result, axis_spec)
        result = emitter.scale_tensor(result, Scale(1.0, spec.scale.powers))
        return (
            emit_twosided(emitter, result, spec.axes, spec.lengths[-1])
            if spec.is_twosided
            else result
        )

    @override
    def emit_stft(
        self, emitter: Emitter, sources: Sequence[LabeledValue], spec: StftSpec
    ) -> LabeledValue:
        signal, *windows = map(emitter.cast_tensor, sources)
        is_plain = not windows and signal.get_extent(PART) == 1 and spec.onesided
        if is_plain and (sizes := to_static_shape((spec.length, spec.hop))):
            length, hop = sizes
            if hop < length and select_radices(length, 1) == (length,):
                return self._emit_stft_conv(emitter, signal, spec, length, hop)
        return super().emit_stft(emitter, [signal, *windows], spec)

    def _emit_stft_conv(
        self, emitter: Emitter, signal: LabeledValue, spec: StftSpec, length: int, hop: int
    ) -> LabeledValue:
        """Emit a dense STFT as a Conv over hop-sized blocks, which never stores the frames."""
        signal = emitter.pad_axis(signal, SAMPLE, *spec.padding)
        frame_count = make_max_dim((signal.get_extent(SAMPLE) - length) // hop + 1, 0)
        # Conv rejects an input shorter than its kernel, so it always computes at least one frame.
        blocks = emit_blocks(emitter, signal, length, hop, min_count=math.ceil(length / hop))
        batch = get_batch_labels(blocks, FRAME, BIN)
        batch_shape = tuple(map(blocks.get_extent, batch))
        shape = multiply_dims(batch_shape), hop, blocks.get_extent(FRAME)
        data = emitter.arrange_value(blocks, [*batch, BIN, FRAME], shape)
        bin_count = length // 2 + 1
        exponents = np.outer(np.arange(length), np.arange(bin_count))
        basis = compute_roots(exponents, length, 1 if spec.conjugate else -1)
        window = np.ones(length) if spec.window is None else spec.window
        matrix = make_real_matrix(basis * window[:, None] * spec.scale.factor, 1, 2)
        matrix = np.pad(matrix.reshape(length, -1), ((0, -length % hop), (0, 0)))
        kernel = matrix.reshape(-1, hop, 2 * bin_count).T
        value = MatmulEmitter(emitter, self.splits_operands).emit_conv(data, kernel)
        value = emitter.slice_axis(LabeledValue.from_axis_indices(value), 1, 0, frame_count).value
        result = LabeledValue(
            value, (*batch, FRAME, BIN, PART), (*batch_shape, frame_count, bin_count, 2)
        )
        return emitter.scale_tensor(result, Scale(1.0, spec.scale.powers))
