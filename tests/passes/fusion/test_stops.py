"""An operator that cannot be fused costs only itself, and the report says why."""

import numpy as np
import pytest

import fftconvert
from benchmarks.graphs import Graph

from ...support import assert_check_passes, list_operators, make_noise


def emit_spectrum(graph, audio):
    return graph.STFT(graph.Unsqueeze(audio, [-1]), 8, np.hanning(32))


def get_notes(model):
    decisions = fftconvert.convert(model, target="fused", check=False).inspection.decisions
    return " ".join(note for decision in decisions for note in decision.notes)


def emit_cropped_resize(graph, pooled, skip):
    upsampled = graph.Resize(pooled, "", np.float32([1, 1, 2, 1]))
    return graph.Slice(upsampled, [0], graph.Shape(skip, start=2, end=3), [2])


UPSAMPLERS = {
    "ConvTranspose": lambda g, x, _: g.ConvTranspose(x, make_noise(1, 1, 2, 1), strides=[2, 1]),
    "Resize to scale": lambda g, x, _: g.Resize(x, "", np.float32([1, 1, 2, 1])),
    "Resize to size": lambda g, x, skip: g.Resize(x, "", "", g.Shape(skip)),
    "cropped Resize": emit_cropped_resize,
}


@pytest.mark.parametrize("join", ["Add", "Mul", "Concat"])
@pytest.mark.parametrize("upsampler", UPSAMPLERS)
def test_skip_connection_keeps_the_front_end_fused(upsampler, join):
    graph = Graph()
    audio = graph.Pad(graph.input("audio", [1, "samples"]), [0, 16, 0, 16], mode="reflect")
    power = graph.ReduceSumSquare(emit_spectrum(graph, audio), [-1], keepdims=0)
    skip = graph.Unsqueeze(graph.Log(graph.Add(power, 1.0)), [1])
    pooled = graph.AveragePool(skip, kernel_shape=[2, 1], strides=[2, 1])
    attributes = {"axis": 1} if join == "Concat" else {}
    upsampled = UPSAMPLERS[upsampler](graph, pooled, skip)
    model = graph.model(getattr(graph, join)(upsampled, skip, **attributes))
    result = assert_check_passes(model, "fused", inputs={"audio": make_noise(1, 120)})
    assert {"Pad", "ReduceSumSquare", "Log"}.isdisjoint(list_operators(result))
    assert f"stopped at {join}" in get_notes(model)


def test_pad_with_other_consumers_is_reported():
    graph = Graph()
    audio = graph.Mul(graph.input("audio", [1, "samples"]), graph.input("gain", [1, "samples"]))
    padded = graph.Pad(audio, [0, 16, 0, 16], mode="reflect")
    notes = get_notes(graph.model(emit_spectrum(graph, padded), padded))
    assert "stopped at Pad" in notes and "other nodes read its output" in notes


def test_pad_by_unknown_amounts_is_reported():
    graph = Graph()
    pads = graph.Concat([0], graph.input("amount", [1], np.int64), [0, 0], axis=0)
    padded = graph.Pad(graph.input("audio", [1, "samples"]), pads, mode="reflect")
    assert "depends on the data" in get_notes(graph.model(emit_spectrum(graph, padded)))


def test_reflected_pad_of_a_spectrum_is_reported():
    graph = Graph()
    spectrum = emit_spectrum(graph, graph.input("audio", [1, "samples"]))
    padded = graph.Pad(spectrum, [0, 0, 1, 0, 0, 0, 1, 0], mode="reflect")
    assert "its mode 'reflect'" in get_notes(graph.model(padded))
