"""The fused operators of 0.1.0 in plain NumPy, as references that share no code with the IR."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fftconvert_plugins.ir.fft_spec import FftKind


def to_complex(pairs):
    return pairs[..., 0].astype(np.float64) + 1j * pairs[..., 1]


def to_pairs(values):
    return np.stack([values.real, values.imag], -1)


def list_axis_lengths(op, one_sided_kind):
    *lengths, last = op.lengths
    return [*lengths, last // 2 + 1 if op.kind == one_sided_kind and not op.full else last]


def list_stored_indices(spans, position, length):
    head, tail, shift = spans[3 * position :][:3] or (length, 0, 0)
    return (np.r_[:head, length - tail : length] - shift) % length


def compute_fft(op, x):
    values = x.astype(np.float64) if op.kind == FftKind.R2C else to_complex(x)
    for position, length in enumerate(list_axis_lengths(op, FftKind.C2R)):
        stored = np.moveaxis(values, op.axes[position], 0)
        padded = np.zeros((length, *stored.shape[1:]), stored.dtype)
        padded[list_stored_indices(op.input_spans, position, length)] = stored
        values = np.moveaxis(padded, 0, op.axes[position])
    if op.kind == FftKind.C2R:
        values = np.fft.irfftn(values, op.lengths, op.axes, norm="forward")
    elif op.inverse:
        values = np.fft.ifftn(values, axes=op.axes, norm="forward")
    else:
        values = np.fft.fftn(values, axes=op.axes)
    for position, length in enumerate(list_axis_lengths(op, FftKind.R2C)):
        values = values.take(
            list_stored_indices(op.output_spans, position, length), op.axes[position]
        )
    return (values if op.kind == FftKind.C2R else to_pairs(values)) * op.scale


def compute_stft(op, x):
    pads = [(0, 0)] * (x.ndim - 1) + [(op.pad_begin, op.pad_end)]
    padded = np.pad(x.astype(np.float64), pads, ("constant", "reflect", "edge")[op.pad_mode])
    frames = sliding_window_view(padded, len(op.window), axis=-1)[..., :: op.hop, :]
    values = np.fft.rfft(frames[..., : frames.shape[-2] - op.drop_frames, :] * op.window) * op.scale
    if op.measure:
        values = np.abs(values) ** 2
        if op.measure == 1:
            values = np.sqrt(values + op.power_offset)
        if op.bank:
            values = values @ np.reshape(op.bank, (-1, values.shape[-1])).T
        values = np.clip(values + op.offset, op.floor, op.ceiling)
    if op.log_scale:
        values = np.log(values) * op.log_scale
    values = values.swapaxes(-1, -2) if op.frames_last else values
    return values if op.measure else to_pairs(values)


def overlap_add(frames, hop):
    frame_count, length = frames.shape[-2:]
    signal = np.zeros((*frames.shape[:-2], (frame_count - 1) * hop + length))
    for frame in range(frame_count):
        signal[..., frame * hop : frame * hop + length] += frames[..., frame, :]
    return signal


def compute_inverse_stft(op, x):
    spectrum = to_complex(x).swapaxes(-1, -2) if op.frames_last else to_complex(x)
    frames = np.fft.irfft(spectrum, len(op.window), norm="forward") * op.window
    signal = overlap_add(frames, op.hop)
    if op.envelope:
        signal /= overlap_add(np.broadcast_to(op.envelope, frames.shape[-2:]), op.hop)
    return signal[..., op.crop_begin : signal.shape[-1] - op.crop_end]


def compute_convolution(op, x, spectrum):
    product = np.fft.rfft(x.astype(np.float64), op.length, op.axis) * to_complex(spectrum)
    signal = np.fft.irfft(product, op.length, op.axis, norm="forward") * op.scale
    return signal.take(np.arange(op.crop_count) + op.crop_begin, op.axis)
