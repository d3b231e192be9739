"""The nodes whose timings the planner's weights are fitted to."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial

import fftconvert
from fftconvert.graph.io import load_model
from fftconvert.graph.ir import get_known_shape
from fftconvert.graph.plugin_nodes import is_plugin, read_definition
from fftconvert.graph.shape_inference.propagation import infer_shapes
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ops import OpDefinition
from fftconvert_plugins.ops.base import Shape
from fftconvert_plugins.ops.legacy_v1 import (
    LegacyConvolution,
    LegacyFft,
    LegacyInverseStft,
    LegacyStft,
)

from .blocks import BLOCKS
from .signals import make_hann_window, make_mel_bank

type Case = tuple[OpDefinition, list[Shape]]
_SCALAR_COUNT = 1 << 25
_LENGTHS = {
    FftKind.C2C: [8, 30, 100, 256, 400, 667, 997, 1024, 1323, 2310, 3001, 4096, 6007, 8192, 16384],
    FftKind.R2C: [20, 96, 255, 400, 512, 1024, 1994, 2400, 4096, 5003, 8192],
    FftKind.C2R: [64, 400, 646, 1024, 3000, 4094],
}


def _make_transform(kind: FftKind, lengths: Shape, inner: Shape = ()) -> Case:
    *leading, n = lengths
    sample = {
        FftKind.C2C: (n, *inner, 2),
        FftKind.R2C: (n, *inner),
        FftKind.C2R: (n // 2 + 1, *inner, 2),
    }[kind]
    axes = tuple(range(1, len(lengths) + 1))
    shape = (_SCALAR_COUNT // math.prod((*leading, *sample)), *leading, *sample)
    return LegacyFft(kind, axes, lengths, int(kind is FftKind.C2R)), [shape]


def _make_stft(n: int, hop: int, mels: int = 0, frames_last: int = 0) -> Case:
    mel_attributes = {}
    if mels:
        bank = tuple(make_mel_bank(mels, n).ravel().tolist())
        mel_attributes = dict(measure=2, bank=bank, floor=1e-10, log_scale=1.0)
    window = tuple(make_hann_window(n).tolist())
    op = LegacyStft(window, hop, n // 2, n // 2, 1, frames_last=frames_last, **mel_attributes)
    return op, [(32, 1_200_000 * hop // n // 4 * 4)]


def _make_istft(n: int, frames_last: int) -> Case:
    window = tuple(make_hann_window(n).tolist())
    plane = (900_000 // n, n // 2 + 1)
    op = LegacyInverseStft(window, n // 4, window, n // 2, n // 2, frames_last)
    return op, [(32, *(plane[::-1] if frames_last else plane), 2)]


def _make_convolution(samples: int) -> Case:
    channels = _SCALAR_COUNT // 16 // samples
    op = LegacyConvolution(2, 2 * samples, samples, 0, samples)
    return op, [(8, channels, samples), (channels, samples + 1, 2)]


@cache
def _make_block(name: str) -> Case:
    """Return the first plugin node of the converted block `name`."""
    converted = fftconvert.convert(BLOCKS[f"block-{name}"]().model(), target="fused", check=False)
    nodes = infer_shapes(load_model(converted.model)).graph.nodes
    node = next(candidate for candidate in nodes if is_plugin(candidate.proto))
    return read_definition(node.proto)[0], [get_known_shape(value) for value in node.inputs]


def _make_single_row(case: Callable[[], Case]) -> Case:
    op, (shape, *rest) = case()
    return op, [(1, 8000) if isinstance(op, LegacyStft) else (1, *shape[1:]), *rest]


def _make_small_batch() -> Case:
    return LegacyFft(FftKind.R2C, (1, 2), (64, 64)), [(1500, 64, 64)]


_HOPS = {256: 128, 400: 160, 512: 160, 640: 320, 1024: 256, 4096: 1024}
_BLOCK_KERNELS = "whisper kaldi compressed-stft demucs hyena fnet#1"
_CASES = {
    **{
        f"{kind.name.lower()}-{n}": partial(_make_transform, kind, (n,))
        for kind, lengths in _LENGTHS.items()
        for n in lengths
    },
    "inner-r2c-180": partial(_make_transform, FftKind.R2C, (180,), (768,)),
    "inner-c2c-90": partial(_make_transform, FftKind.C2C, (90,), (768,)),
    "inner-c2c-256": partial(_make_transform, FftKind.C2C, (256,), (129,)),
    "inner-c2r-1024": partial(_make_transform, FftKind.C2R, (1024,), (431,)),
    "r2c-64x64": partial(_make_transform, FftKind.R2C, (64, 64)),
    "r2c-48x96": partial(_make_transform, FftKind.R2C, (48, 96)),
    "r2c-64x64-short": _make_small_batch,
    "c2r-32x48": partial(_make_transform, FftKind.C2R, (32, 48)),
    "c2c-80x46": partial(_make_transform, FftKind.C2C, (80, 46)),
    **{f"stft-{n}": partial(_make_stft, n, hop) for n, hop in _HOPS.items()},
    "stft-1024-transposed": partial(_make_stft, 1024, 256, frames_last=1),
    **{f"logmel-{n}": partial(_make_stft, n, _HOPS[n], 80, 1) for n in (400, 512, 1024)},
    **{f"istft-{n}-{last}": partial(_make_istft, n, last) for n in (16, 1024) for last in (0, 1)},
    **{f"istft-{n}-0": partial(_make_istft, n, 0) for n in (640, 896)},
    **{f"fftconv-{samples}": partial(_make_convolution, samples) for samples in (1024, 1200, 8192)},
    **{f"block-{n}": partial(_make_block, n.partition("#")[0]) for n in _BLOCK_KERNELS.split()},
}


def get_tuning_cases(*, few_rows: bool) -> dict[str, Callable[[], Case]]:
    if not few_rows:
        return _CASES
    excluded_prefixes = "inner", "istft", "fftconv", "block"
    return {
        name: partial(_make_single_row, case)
        for name, case in _CASES.items()
        if not name.startswith(excluded_prefixes)
    }
