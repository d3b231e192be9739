"""Random nodes with inputs and expected outputs, for the CPU and the GPU alike."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ops import FftOp, OpDefinition
from fftconvert_plugins.ops.legacy_v1 import (
    LegacyConvolution,
    LegacyFft,
    LegacyInverseStft,
    LegacyStft,
)

from . import oracles

LENGTHS = [1, 2, 3, 4, 6, 7, 8, 12, 15, 16, 20, 22, 34, 45, 64, 67, 90, 134, 128]


class Case(NamedTuple):
    op: OpDefinition
    inputs: list[np.ndarray]
    length: int | None = None
    """The value of the shape input."""
    oracle: Callable | None = None

    @property
    def shapes(self):
        return [array.shape for array in self.inputs]

    def compute_expected(self):
        if self.oracle:
            return [self.oracle(*self.inputs)]
        return self.op.evaluate(
            [*self.inputs, *([] if self.length is None else [np.array([self.length])])]
        )


def make_noise(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def choose_item(rng, items):
    return items[rng.integers(len(items))]


def make_fft_case(rng, kind, lengths, batch, inverse=False):
    """Returns an FFTPlugin node."""
    is_inverse = kind is FftKind.C2R or (inverse and kind is FftKind.C2C)
    op = FftOp(int(is_inverse), int(kind is not FftKind.C2C), len(lengths))
    *leading, n = lengths
    last = {FftKind.C2C: (n, 2), FftKind.R2C: (n,), FftKind.C2R: (n // 2 + 1, 2)}[kind]
    return Case(op, [make_noise(rng, batch, *leading, *last)], n if kind is FftKind.C2R else None)


def make_fused_case(parameters, oracle, *inputs, dtype="float32"):
    """Returns a FusedSpectral node. An operator of 0.1.0 serves as its list of `parameters`."""
    op = parameters.lower([array.ndim for array in inputs], dtype)
    return Case(
        op,
        [x.astype(getattr(ml_dtypes, dtype, dtype)) for x in inputs],
        None,
        lambda *arrays: oracle(parameters, *arrays),
    )


def draw_spans(rng, lengths):
    spans = []
    for n in lengths:
        head = choose_item(rng, [n, n, int(rng.integers(1, n + 1))])
        tail = choose_item(rng, [0, int(rng.integers(0, n - head + 1))])
        spans += [head, tail, choose_item(rng, [0, 0, n // 2, int(rng.integers(n))])]
    return tuple(spans)


def draw_fft(rng, dtype="float32"):
    rank = int(rng.integers(1, 5))
    count = int(rng.integers(1, min(rank, 3) + 1))
    axes = choose_item(rng, [range(rank - count, rank), rng.permutation(rank)[:count].tolist()])
    lengths = tuple(choose_item(rng, LENGTHS[: 12 if count == 3 else None]) for _ in axes)
    kind = choose_item(rng, list(FftKind))
    is_full = kind is FftKind.R2C and rng.random() < 0.4
    fields = dict(kind=kind, axes=tuple(axes), lengths=lengths, full=int(is_full), scale=0.37)
    fields["inverse"] = int(kind is FftKind.C2R or rng.random() < 0.5)
    input_lengths, output_lengths = (
        oracles.list_axis_lengths(LegacyFft(**fields), k) for k in (FftKind.C2R, FftKind.R2C)
    )
    if rng.random() < 0.5:
        fields["input_spans"] = draw_spans(rng, input_lengths)
    if rng.random() < 0.5 and not is_full:
        fields["output_spans"] = draw_spans(rng, output_lengths)
    parameters = LegacyFft(**fields)
    shape = rng.integers(1, 6, rank).tolist()
    for position, length in enumerate(input_lengths):
        shape[axes[position]] = len(
            oracles.list_stored_indices(parameters.input_spans, position, length)
        )
    x = make_noise(rng, *shape, *([] if kind is FftKind.R2C else [2]))
    return make_fused_case(parameters, oracles.compute_fft, x, dtype=dtype)


def draw_filter_bank(rng, filter_count, bin_count):
    centers = np.linspace(0, bin_count - 1, filter_count)[:, None]
    widths = rng.uniform(1, 1 + 2 * bin_count / filter_count, (filter_count, 1))
    return np.maximum(0, 1 - np.abs(np.arange(bin_count) - centers) / widths).astype(np.float32)


def draw_stft(rng, dtype="float32"):
    n = choose_item(rng, [4, 15, 16, 20, 64, 134, 255, 320, 400, 512])
    window = rng.uniform(0.1, 1, n).astype(np.float32)
    if rng.random() < 0.3:
        window[: n // 4] = window[-(n // 4) :] = 0
    fields = dict(
        window=tuple(window.tolist()), hop=choose_item(rng, [n // 4, n // 2 + 1, n + 3]), scale=0.5
    )
    fields |= dict(pad_mode=int(rng.integers(3)), frames_last=int(rng.integers(2)))
    fields |= dict(
        pad_begin=choose_item(rng, [0, n // 2, 1]), pad_end=choose_item(rng, [0, n // 2])
    )
    fields |= dict(measure=int(rng.integers(3)), drop_frames=int(rng.integers(2)))
    if fields["measure"] and rng.random() < 0.7:
        bank = draw_filter_bank(rng, int(rng.integers(1, 90)), n // 2 + 1)
        fields["bank"] = tuple(bank.ravel().tolist())
    if fields["measure"] and rng.random() < 0.6:
        fields |= dict(power_offset=0.25, offset=0.5, floor=0.75, ceiling=90.0, log_scale=0.43)
    sample_count = n + fields["hop"] * int(rng.integers(2, 40)) + int(rng.integers(4))
    x = make_noise(rng, *choose_item(rng, [(), (3,), (2, 2)]), sample_count)
    return make_fused_case(LegacyStft(**fields), oracles.compute_stft, x, dtype=dtype)


def draw_inverse_stft(rng, dtype="float32"):
    n = choose_item(rng, [4, 15, 16, 20, 64, 134, 320, 1024])
    window = tuple(rng.uniform(0.5, 1, n).astype(np.float32).tolist())
    hop = choose_item(rng, [n // 4, n // 2 + 1, n, max(1, n // 16)])
    frame_count = int(rng.integers(1, 3 + 6000 // n))
    crops = choose_item(rng, [0, n // 2 - 1]), choose_item(rng, [0, n // 4])
    parameters = LegacyInverseStft(
        window, hop, choose_item(rng, [(), window]), *crops, int(rng.integers(2))
    )
    plane = (n // 2 + 1, frame_count) if parameters.frames_last else (frame_count, n // 2 + 1)
    x = make_noise(rng, *choose_item(rng, [(), (3,)]), *plane, 2)
    return make_fused_case(parameters, oracles.compute_inverse_stft, x, dtype=dtype)


def draw_convolution(rng, dtype="float32"):
    n = choose_item(rng, [2, 6, 16, 30, 64, 90, 200, 512, 2048])
    shape = rng.integers(1, 5, rng.integers(1, 4)).tolist()
    axis = int(rng.integers(len(shape)))
    shape[axis] = choose_item(rng, [n, n // 2, int(rng.integers(1, n + 1))])
    begin = choose_item(rng, [0, int(rng.integers(shape[axis]))])
    parameters = LegacyConvolution(
        axis, n, shape[axis], begin, int(rng.integers(1, n - begin + 1)), 1 / n
    )
    spectrum_shape = [*shape[:axis], n // 2 + 1, *shape[axis + 1 :]]
    filter_shape = [choose_item(rng, [extent, extent, 1]) for extent in spectrum_shape]
    inputs = make_noise(rng, *shape), make_noise(rng, *filter_shape[rng.integers(2) :], 2)
    return make_fused_case(parameters, oracles.compute_convolution, *inputs, dtype=dtype)


FUSED_GENERATORS = [draw_fft, draw_stft, draw_inverse_stft, draw_convolution]
