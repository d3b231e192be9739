"""Times a constant-weight DFT as an engine, and after each target replaces it by an FFT.

The minimum lengths at which the targets replace such weights come from these timings.
"""

from __future__ import annotations

import sys
from unittest import mock

import numpy as np
import onnx

from fftconvert.bench.targets import time_engine, time_partitions
from fftconvert.conversion import convert_in_place
from fftconvert.graph.io import load_model
from fftconvert.options import TargetName
from fftconvert.passes.lowering.target import Target

from .graphs import Graph
from .signals import make_hann_window

_SAMPLE_COUNT = 1 << 22


def make_constant_weight_dft(operator: str, n: int) -> tuple[onnx.ModelProto, tuple[int, ...]]:
    graph = Graph()
    bins = n // 2 + 1
    frames = _SAMPLE_COUNT // n // 8
    basis = np.fft.rfft(np.diag(make_hann_window(n).astype(float))).T
    if operator == "ConvTranspose":
        basis *= np.where(2 * np.arange(bins) % n, 2, 1)[:, None]
    weights = np.concatenate([basis.real, basis.imag])
    shape = {
        "Conv": (8, 1, frames * n // 4),
        "ConvTranspose": (8, 2 * bins, frames),
        "MatMul": (8, frames, n),
    }[operator]
    x = graph.input("x", shape)
    y = (
        graph.MatMul(x, weights.T)
        if operator == "MatMul"
        else getattr(graph, operator)(x, weights[:, None], strides=[n // 4])
    )
    return graph.model(y), shape


def main(operator: str, *lengths: str) -> None:
    for n in map(int, lengths):
        proto, shape = make_constant_weight_dft(operator, n)
        feeds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
        times = {"unconverted": time_engine(load_model(proto), {}, feeds)}
        for target in TargetName:
            with mock.patch.object(Target, Target.get_skip_reason.__name__, return_value=None):
                convert_in_place(model := load_model(proto), {"target": target}, {})
            times[target] = time_partitions(model, {}, feeds)
        print(
            operator, n, ", ".join(f"{name} {us:.0f} us" for name, us in times.items()), flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
