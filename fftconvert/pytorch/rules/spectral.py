"""torch.fft, stft and istft as ONNX's DFT, STFT and Col2Im, in patterns that fuse."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from ..complex_tensor import ComplexTensor, cast_operand, is_same_shape, map_components
from .linear import roll_tensor
from .nodes import annotate_shape, emit_onnx_node
from .table import Call, UnsupportedCallError, register_rule

_NORM_EXPONENTS = 0.0, 0.5, 1.0
"""The exponent of the length that a transform divides by, for each ATen normalization code."""


def _make_vector(*extents: Any) -> Tensor:
    return torch.cat([torch.scalar_tensor(n, dtype=torch.int64).reshape(1) for n in extents])


def _replace_extent(x: Tensor, axis: int, extent: Any) -> list[Any]:
    return [*x.shape[:axis], extent, *x.shape[axis + 1 :]]


def _resize_axis(x: Tensor, axis: int, extent: Any) -> Tensor:
    """Crop or zero-pad the end of `axis` to `extent`, whichever is needed at run time."""
    current = x.shape[axis]
    if not statically_known_true(current >= extent):
        missing = extent - current
        if not statically_known_true(missing >= 0):
            missing = torch.sym_max(missing, 0)
        x = functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [0, missing])
    if statically_known_true(current <= extent):
        return annotate_shape(x, _replace_extent(x, axis, extent))
    return emit_onnx_node(
        "Slice", [x, *map(_make_vector, (0, extent, axis))], _replace_extent(x, axis, extent)
    )


def _emit_dft(x: Tensor, axis: int, n: Any, *, inverse: bool, onesided: bool) -> Tensor:
    """Transform one `axis` of `[..., 1]` or `[..., 2]`. As in ONNX, an inverse divides by `n`."""
    if axis == 0:  # Opset 17 reserves the first axis for the batch.
        return _emit_dft(x.unsqueeze(0), 1, n, inverse=inverse, onesided=onesided).squeeze(0)
    to_real = inverse and onesided
    shape = _replace_extent(x, axis, n // 2 + 1 if onesided and not inverse else n)
    shape[-1] = 1 if to_real else 2
    inputs = [x] if not to_real and is_same_shape([x.shape[axis]], [n]) else [x, n]
    return emit_onnx_node(
        "DFT", inputs, shape, axis=axis, inverse=int(inverse), onesided=int(onesided)
    )


def _scale_by_length(x: Tensor, lengths: Sequence[Any], power: float) -> Tensor:
    """Multiply `x` by `prod(lengths) ** power`, where `power` is 0, ±1/2 or ±1."""
    count = math.prod(lengths)
    if not power:
        return x
    if isinstance(count, int):
        return x * count**power
    factor = torch.scalar_tensor(count, dtype=torch.promote_types(x.dtype, torch.float32))
    factor = cast_operand(factor if abs(power) == 1 else factor.sqrt(), x.dtype)
    return x * factor if power > 0 else x / factor


def _emit_transform(
    x: ComplexTensor | Tensor,
    axes: Sequence[int],
    lengths: Sequence[Any],
    power: float,
    *,
    inverse: bool,
    onesided: bool,
) -> ComplexTensor | Tensor:
    """Divide the result by `prod(lengths) ** power`. `onesided` applies to the last of `axes`."""
    data = x.pairs if isinstance(x, ComplexTensor) else x.unsqueeze(-1)
    to_real = inverse and onesided
    if to_real and isinstance(x, Tensor):
        data = functional.pad(data, [0, 1])
    if to_real:
        # onnxruntime is silently wrong for any other number of bins.
        data = _resize_axis(data, axes[-1] % x.ndim, lengths[-1] // 2 + 1)
    steps = list(enumerate(zip(axes, lengths, strict=True), 1))
    for step_number, (axis, n) in steps if to_real else reversed(steps):
        is_onesided = onesided and step_number == len(steps)
        data = _emit_dft(data, axis % x.ndim, n, inverse=inverse, onesided=is_onesided)
    data = _scale_by_length(data, lengths, inverse - power)
    if to_real:
        return data.squeeze(-1)
    return ComplexTensor(
        data, real_bins=steps[0][1] if isinstance(x, Tensor) and len(steps) == 1 else None
    )


@register_rule("dft", applies_to_real=True)
def _lower_dft(call: Call) -> ComplexTensor | Tensor:
    x, axes, lengths, power, inverse, onesided = call.positional
    return _emit_transform(x, axes, lengths, power, inverse=inverse, onesided=onesided)


@register_rule("_fft_c2c _fft_c2r _fft_r2c")
def _lower_aten_fft(call: Call) -> ComplexTensor | Tensor:
    """Lower the ATen operators that torch.fft becomes in an already decomposed program."""
    # The last argument is the real length for c2r, `forward` for c2c and `onesided` for r2c.
    x, axes, normalization, last = call.positional
    lengths = [x.shape[axis] for axis in axes]
    if call.name == "_fft_c2r":
        lengths[-1] = last
        inverse, onesided = True, True
    elif call.name == "_fft_c2c":
        inverse, onesided = not last, False
    else:
        inverse, onesided = False, last
    return _emit_transform(
        x, axes, lengths, _NORM_EXPONENTS[normalization], inverse=inverse, onesided=onesided
    )


@register_rule("fft_fftshift fft_ifftshift", applies_to_real=True)
def _lower_fftshift(call: Call) -> ComplexTensor | Tensor:
    x = call.first
    sign = 1 if call.name == "fft_fftshift" else -1
    axes = [axis % x.ndim for axis in (range(x.ndim) if call["dim"] is None else call["dim"])]
    shifts = [sign * (x.shape[axis] // 2) for axis in axes]
    return map_components(x, lambda tensor: roll_tensor(tensor, shifts, axes))


def _get_framing(call: Call) -> tuple[int, int, Any]:
    """Return the frame length, the hop, and the window centered in a frame."""
    n = call["n_fft"]
    window = call["window"]
    if window is None:
        window = torch.ones(call["win_length"] or n, dtype=call.dtype)
    window = cast_operand(window, call.dtype)
    missing = n - window.shape[0]
    if not is_same_shape([missing], [0]):
        amounts = [missing // 2, missing - missing // 2]
        window = _pad_signal(window, amounts, "constant")
    return n, call["hop_length"] or n // 4, window


def _pad_signal(x: ComplexTensor | Tensor, amounts: list[int], mode: str) -> ComplexTensor | Tensor:
    if isinstance(x, Tensor):
        return functional.pad(x, amounts, mode)
    return ComplexTensor(_pad_signal(x.real, amounts, mode), _pad_signal(x.imag, amounts, mode))


def _add_batch_axis(x: ComplexTensor | Tensor, rank: int) -> ComplexTensor | Tensor:
    """Insert a leading axis, unless `x` already has `rank`."""
    return x if x.ndim == rank else map_components(x, lambda tensor: tensor.unsqueeze(0))


@register_rule("stft", applies_to_real=True)
def _lower_stft(call: Call) -> ComplexTensor | Tensor:
    n, hop, window = _get_framing(call)
    signal = _add_batch_axis(call.first, 2)
    if call.arguments.get("align_to_window"):
        raise UnsupportedCallError("align_to_window is not supported")
    if call.arguments.get("center"):
        signal = _pad_signal(signal, [n // 2] * 2, call["pad_mode"])
    is_real = isinstance(signal, Tensor) and isinstance(window, Tensor)
    onesided = is_real if call["onesided"] is None else call["onesided"]
    data = signal.pairs if isinstance(signal, ComplexTensor) else signal.unsqueeze(-1)
    shape = [data.shape[0], (data.shape[1] - n) // hop + 1, n // 2 + 1 if onesided else n, 2]

    def emit_stft(weights: Tensor) -> ComplexTensor:
        return ComplexTensor(
            emit_onnx_node("STFT", [data, hop, weights, n], shape, onesided=int(onesided))
        )

    if isinstance(window, Tensor):
        spectrum = emit_stft(window)
    else:
        spectrum = emit_stft(window.real) + emit_stft(window.imag) * 1j
    pairs = _scale_by_length(spectrum.pairs.transpose(1, 2), [n], -0.5 * call["normalized"])
    pairs = pairs if call.first.ndim == 2 else pairs.squeeze(0)
    result = ComplexTensor(pairs, real_bins=(-2, n) if is_real else None)
    return result if call.result.is_complex() else pairs


def _emit_overlap_add(frames: Tensor, hop: int) -> Tensor:
    """Overlap-add `frames` of shape `[batch, n, frames]` to `[batch, samples]`."""
    batch, n, count = frames.shape
    length = (count - 1) * hop + n
    inputs = frames, _make_vector(1, length), _make_vector(1, n)
    added = emit_onnx_node("Col2Im", inputs, [batch, 1, 1, length], strides=[1, hop])
    return added.squeeze(1).squeeze(1)


@register_rule("istft")
def _lower_istft(call: Call) -> ComplexTensor | Tensor:
    """PyTorch's own decomposition has a node for every sample of the window."""
    n, hop, window = _get_framing(call)
    spectrum = _add_batch_axis(call.first, 3)
    length = call["length"]
    if isinstance(window, ComplexTensor):
        raise UnsupportedCallError("its window is complex")
    to_real = not call["return_complex"]
    power = 0.5 if call["normalized"] else 1.0
    frames = _emit_transform(spectrum, [1], [n], power, inverse=True, onesided=to_real)
    start = n // 2 if call["center"] else 0
    count = spectrum.shape[2]
    if length is None:
        end = -start or None
    else:
        # A static crop fuses. A dynamic `length` needs a separate node, in `_resize_axis`.
        excess = (count - 1) * hop + n - start - length
        end = -excess if isinstance(excess, int) and excess > 0 else None

    def add_frames(columns: Tensor) -> Tensor:
        return torch.ops.aten.slice(_emit_overlap_add(columns, hop), 1, start, end)

    envelope = add_frames((window * window).reshape(1, n, 1).expand(1, n, count))

    def synthesize_part(part: Tensor) -> Tensor:
        result = add_frames(part * window.reshape(n, 1)) / envelope
        result = result if length is None else _resize_axis(result, 1, length)
        return result if call.first.ndim == 3 else result.squeeze(0)

    if isinstance(frames, Tensor):
        return synthesize_part(frames)
    return ComplexTensor(synthesize_part(frames.real), synthesize_part(frames.imag))
