"""Models with a chain of steps whose count of paths doubles with each step."""

from __future__ import annotations

import onnx

from .graphs import Graph
from .signals import make_hann_window

SAMPLE_COUNT = 1000
_LEVEL_COUNT = 14


def _add_power_spectrogram(graph: Graph, signal: str) -> str:
    spectrum = graph.STFT(graph.Unsqueeze(signal, [-1]), 16, make_hann_window(64), 64)
    return graph.ReduceSumSquare(spectrum, [-1], keepdims=0)  # type: ignore[no-any-return]


def make_slice_updates(step_count: int) -> onnx.ModelProto:
    """Return a model with `step_count` steps of `x[:, start:stop] *= 0.5` before an STFT."""
    graph = Graph()
    signal = graph.input("x", [2, SAMPLE_COUNT])
    spacing = SAMPLE_COUNT // (step_count + 1)
    for step in range(step_count):
        start = step * spacing + 1
        stop = start + spacing * 2 // 3
        head, middle, tail = (
            graph.Slice(signal, [begin], [end], [1])
            for begin, end in [(0, start), (start, stop), (stop, SAMPLE_COUNT)]
        )
        signal = graph.Concat(head, graph.Mul(middle, 0.5), tail, axis=1)
    return graph.model(_add_power_spectrogram(graph, signal))


def make_two_tap_averages(step_count: int) -> onnx.ModelProto:
    """Return a model with `step_count` two-tap averages before an STFT.

    The distance between the taps doubles with each step, as in an undecimated Haar transform.
    """
    graph = Graph()
    signal = graph.input("x", [2, 2**_LEVEL_COUNT])
    for step in range(step_count):
        distance = 2 ** (step % _LEVEL_COUNT)
        delayed = graph.Pad(signal, [distance, -distance], "", [1])
        signal = graph.Mul(graph.Add(signal, delayed), 0.5)
    return graph.model(_add_power_spectrogram(graph, signal))


def make_dynamic_averages(step_count: int) -> onnx.ModelProto:
    """Return a model with `step_count` steps of `(x[:, 1:] + x[:, :-1]) / 2` before an STFT.

    The length of its input is dynamic.
    """
    graph = Graph()
    signal = graph.input("x", [2, "samples"])
    for _ in range(step_count):
        current = graph.Slice(signal, [1], [2**62], [1])
        previous = graph.Slice(signal, [0], [-1], [1])
        signal = graph.Mul(graph.Add(current, previous), 0.5)
    return graph.model(_add_power_spectrogram(graph, signal))


def make_root_sums(step_count: int) -> onnx.ModelProto:
    """Return a model with `step_count` steps of `p += sqrt(p)` between an STFT and `p ** 0.3`."""
    graph = Graph()
    power = graph.Abs(_add_power_spectrogram(graph, graph.input("x", [1, SAMPLE_COUNT])))
    for _ in range(step_count):
        power = graph.Add(power, graph.Sqrt(power))
    return graph.model(graph.Pow(power, 0.3))
