"""Each workload as an ONNX model, and as a PyTorch baseline of cuFFT and compiled operators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch

from fftconvert.graph.inputs import StaticShape, get_input_specs

from . import peers
from .graphs import Graph
from .signals import make_hann_window, make_mel_bank

type Stage = Callable[..., torch.Tensor]
type Compile = Callable[[Stage], Stage]
type BaselineFactory = Callable[[Compile, torch.dtype], Stage]
"""Makes a baseline: compiled in the model's type for timing, or eager in fp64 as a reference."""

as_real = torch.view_as_real
as_complex = torch.view_as_complex


@dataclass(frozen=True)
class Workload:
    """Cheap to create: the export, compilation and GPU allocation are deferred to callables."""

    targets: tuple[str, ...]
    """The result of the first target is reported under the workload's own name."""
    model: Callable[[], onnx.ModelProto]
    shapes: tuple[StaticShape, ...]
    baselines: dict[str, Callable[[], Stage]]
    """The PyTorch implementations, of which the fastest is the baseline."""
    reference: Stage
    """The same computation in float64."""
    peers: dict[str, Callable[[torch.Tensor], Stage]] = field(default_factory=dict)
    dtype: str = "float32"
    ranges: dict[str, StaticShape] | None = None
    """The profile of the first input, if that is dynamic."""
    allows_tf32: bool = False
    """Whether PyTorch's matrix products may use TF32, as its convolutions always do."""


def _make_workload(
    target: str,
    model: onnx.ModelProto,
    make_baseline: BaselineFactory,
    peer_factories: dict[str, Any] | None = None,
) -> Workload:
    inputs = get_input_specs(model)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(inputs[0].dtype).name
    return Workload(
        (target,),
        lambda: model,
        tuple(model_input.extents for model_input in inputs),
        {
            "compiled": partial(
                make_baseline, partial(torch.compile, dynamic=False), getattr(torch, dtype)
            )
        },
        lambda *arrays: make_baseline(lambda stage: stage, torch.float64)(*arrays),
        peer_factories or {},
        dtype,
    )


def _upload_constant(values: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(values).to("cuda", dtype)


def make_fft(n: int, *, real: bool) -> Workload:
    graph = Graph()
    x = graph.input("x", [2**25 // n, n] if real else [2**24 // n, n, 2])
    model = graph.model(graph.rfft(x, 1) if real else graph.DFT(x))

    def run_fft(x: torch.Tensor) -> torch.Tensor:
        return as_real(torch.fft.rfft(x) if real else torch.fft.fft(as_complex(x)))

    return _make_workload(
        "plugin",
        model,
        lambda compile_stage, dtype: run_fft,
        {"VkFFT": partial(peers.make_vkfft, real=real)},
    )


def make_stft(
    n: int,
    hop: int,
    shape: tuple[int, int],
    *,
    mels: int = 0,
    frames_last: bool = False,
    target: str = "fused",
    dtype: type = np.float32,
) -> Workload:
    """With `mels`, the signal is reflect-padded and the output is [batch, mels, frames]."""
    graph = Graph(dtype)
    window = make_hann_window(n).astype(dtype)
    bank = make_mel_bank(mels, n).astype(dtype) if mels else None
    x = graph.input("x", shape)
    x = graph.Pad(x, [0, n // 2, 0, n // 2], mode="reflect") if mels else x
    y = graph.STFT(graph.Unsqueeze(x, [-1]), hop, window, n)
    y = graph.Transpose(y, perm=[0, 2, 1, 3]) if mels or frames_last else y
    if mels:
        y = graph.Log(
            graph.Clip(graph.MatMul(bank, graph.ReduceSumSquare(y, [-1], keepdims=0)), 1e-7)
        )

    def make_baseline(compile_stage: Compile, torch_dtype: torch.dtype) -> Stage:
        compute_dtype = torch.promote_types(torch_dtype, torch.float32)
        window_tensor = _upload_constant(window, compute_dtype)
        filters = bank is not None and _upload_constant(bank, compute_dtype)

        @compile_stage
        def extract_frames(x: torch.Tensor) -> torch.Tensor:
            x = torch.nn.functional.pad(x, (n // 2, n // 2), "reflect") if mels else x
            return (x.unfold(1, n, hop) * window_tensor).contiguous()

        @compile_stage
        def run_epilogue(z: torch.Tensor) -> torch.Tensor:
            if mels:
                return (
                    (filters @ z.square().sum(-1).mT)
                    .clamp(min=float(dtype(1e-7)))
                    .log()
                    .to(torch_dtype)
                )
            return (z.transpose(1, 2).contiguous() if frames_last else z).to(torch_dtype)

        return lambda x: run_epilogue(as_real(torch.fft.rfft(extract_frames(x))))

    peer_factories: dict[str, Callable[..., Any]] = {}
    if target == "native":
        peer_factories = {"cuDNN convolution": partial(peers.make_convolution, window, hop)}
    elif mels and dtype is np.float32 and (n == 400 or n & (n - 1) == 0):
        peer_factories = {"flashmel": partial(peers.make_flashmel, n, hop, mels)}
    return _make_workload(target, graph.model(y), make_baseline, peer_factories)


def make_istft(n: int, hop: int, batch: int, frames: int, *, frames_last: bool = False) -> Workload:
    graph = Graph()
    window = make_hann_window(n)
    bins = n // 2 + 1
    x = graph.input("x", [batch, *((bins, frames) if frames_last else (frames, bins)), 2])
    x = x if frames_last else graph.Transpose(x, perm=[0, 2, 1, 3])
    image = [1, (frames - 1) * hop + n]
    y = graph.Col2Im(
        graph.Mul(graph.irfft(x, 1, n), window[:, None]), image, [1, n], strides=[1, hop]
    )

    def make_baseline(compile_stage: Compile, torch_dtype: torch.dtype) -> Stage:
        window_tensor = _upload_constant(window / np.float32(n), torch_dtype)
        overlap = n // hop

        @compile_stage
        def overlap_add(x: torch.Tensor) -> torch.Tensor:
            hops = (x * window_tensor).unflatten(2, (overlap, hop))
            shifted = (
                torch.nn.functional.pad(hops[:, :, i], (0, 0, i, overlap - 1 - i))
                for i in range(overlap)
            )
            return sum(shifted).flatten(1)

        def run_pipeline(x: torch.Tensor) -> torch.Tensor:
            spectrum = as_complex(x).mT if frames_last else as_complex(x)
            return overlap_add(torch.fft.irfft(spectrum, n, norm="forward"))

        return run_pipeline

    return _make_workload("fused", graph.model(graph.Squeeze(y, [1, 2])), make_baseline)


def make_rfftn(shape: tuple[int, ...], axes: tuple[int, ...], modes: int = 0) -> Workload:
    graph = Graph()
    axis_count = len(axes)
    y = graph.rfft(graph.input("x", shape), axes[-1])
    for axis in reversed(axes[:-1]):
        y = graph.DFT(y, "", axis)
    y = graph.Slice(y, [0] * axis_count, [modes] * axis_count, list(axes)) if modes else y

    def make_baseline(compile_stage: Compile, torch_dtype: torch.dtype) -> Stage:
        trailing = tuple(range(len(shape) - axis_count, len(shape)))
        run_prologue = compile_stage(lambda x: x.movedim(axes, trailing).contiguous())
        run_epilogue = compile_stage(
            lambda z: (
                z[(..., *[slice(modes or None)] * axis_count, slice(None))]
                .movedim(trailing, axes)
                .contiguous()
            )
        )
        return lambda x: run_epilogue(as_real(torch.fft.rfftn(run_prologue(x), dim=trailing)))

    return _make_workload("fused", graph.model(y), make_baseline)


def make_fftconv(batch: int, channels: int, samples: int) -> Workload:
    graph = Graph()
    n = 2 * samples
    x = graph.input("x", [batch, channels, samples])
    h = graph.input("h", [channels, samples + 1, 2])
    y = graph.irfft(graph.product(graph.rfft(x, 2, n), h), 2, n)

    def make_baseline(compile_stage: Compile, torch_dtype: torch.dtype) -> Stage:
        pad_signal = compile_stage(lambda x: torch.nn.functional.pad(x, (0, samples)))
        crop_signal = compile_stage(lambda y: y[..., :samples] / n)

        @compile_stage
        def multiply_spectra(z: torch.Tensor, h: torch.Tensor) -> torch.Tensor:
            (a, b) = z.unbind(-1)
            (c, d) = h.unbind(-1)
            # cuFFT's inverse needs a Hermitian spectrum.
            inner = torch.arange(samples + 1, device=z.device) % samples != 0
            return torch.stack([a * c - b * d, (a * d + b * c) * inner], -1)

        def run_pipeline(x: torch.Tensor, h: torch.Tensor) -> torch.Tensor:
            spectrum = multiply_spectra(as_real(torch.fft.rfft(pad_signal(x))), h)
            return crop_signal(torch.fft.irfft(as_complex(spectrum), n, norm="forward"))

        return run_pipeline

    return _make_workload("fused", graph.model(graph.Slice(y, [0], [samples], [2])), make_baseline)


_SPEECH = 32, 480000
_MUSIC = 32, 220500
_LONG_MUSIC = 16, 441000

GOALS: dict[str, Callable[[], Workload]] = {
    **{
        f"c2c-{n}": partial(make_fft, n, real=False)
        for n in (256, 400, 997, 1024, 4096, 16384, 65536)
    },
    **{f"r2c-{n}": partial(make_fft, n, real=True) for n in (400, 512, 1024)},
    "stft-400": partial(make_stft, 400, 160, _SPEECH),
    "stft-512": partial(make_stft, 512, 160, _SPEECH),
    "stft-1024": partial(make_stft, 1024, 256, _MUSIC),
    "stft-4096": partial(make_stft, 4096, 1024, _LONG_MUSIC),
    "logmel-400": partial(make_stft, 400, 160, _SPEECH, mels=80),
    "logmel-512": partial(make_stft, 512, 160, _SPEECH, mels=80),
    "logmel-400-one": partial(make_stft, 400, 160, (1, 480000), mels=80),
    "istft-1024": partial(make_istft, 1024, 256, 32, 862),
    "istft-16": partial(make_istft, 16, 4, 32, 60000),
    "rfft2-nhwc": partial(make_rfftn, (1, 90, 180, 768), (1, 2)),
    "rfft2-64": partial(make_rfftn, (8, 192, 64, 64), (2, 3)),
    "fno-modes": partial(make_rfftn, (16, 32, 256, 256), (2, 3), 16),
    "fftconv-1024": partial(make_fftconv, 8, 768, 1024),
    "fftconv-8192": partial(make_fftconv, 8, 768, 8192),
    "native-stft-400": partial(make_stft, 400, 160, _SPEECH, target="native"),
    "native-stft-1024": partial(make_stft, 1024, 256, _MUSIC, target="native"),
    "native-stft-4096": partial(make_stft, 4096, 1024, _LONG_MUSIC, target="native"),
}

UNTUNED: dict[str, Callable[[], Workload]] = {
    "stft-320": partial(make_stft, 320, 160, _SPEECH),
    "stft-800-hop-201": partial(make_stft, 800, 201, (16, 400001)),
    "stft-1200-frames-last": partial(make_stft, 1200, 300, (16, 480000), frames_last=True),
    "stft-960-fp16": partial(make_stft, 960, 480, _SPEECH, dtype=np.float16),
    "logmel-2048-128": partial(make_stft, 2048, 512, _LONG_MUSIC, mels=128),
    "logmel-400-128": partial(make_stft, 400, 160, (8, 480000), mels=128),
    "logmel-400-1s": partial(make_stft, 400, 160, (1, 16000), mels=80),
    "istft-960": partial(make_istft, 960, 480, 16, 1000),
    "istft-2048-frames-last": partial(make_istft, 2048, 512, 8, 862, frames_last=True),
    "rfft3-32x32x40": partial(make_rfftn, (8, 32, 32, 32, 40), (2, 3, 4)),
    "rfft3-64-modes": partial(make_rfftn, (2, 20, 64, 64, 64), (2, 3, 4), 8),
    "fftconv-1500": partial(make_fftconv, 4, 512, 1500),
}
"""Settings that are not among the planner's tuning cases."""
