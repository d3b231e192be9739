"""Faults injected into converted models, which the check must catch with default settings."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import fftconvert
from benchmarks.graphs import Graph
from benchmarks.signals import make_hann_window, make_mel_bank

from ..support import CPU, TARGETS, convert_unchecked, make_noise
from .fault_injection import copy_model

FRAME_LENGTH, HOP = 48, 12
FRAME_COUNT = 4997
LONG_SAMPLE_COUNT = FRAME_LENGTH + (FRAME_COUNT - 1) * HOP
"""Enough samples for an average over the frames to hide a fault in one frame."""


def build_filter(fault=None):
    """The tensor is square, so that no fault shows merely as a wrong shape."""
    graph = Graph()
    x, is_inverse = graph.input("x", [2, FRAME_LENGTH, FRAME_LENGTH, 2]), fault == "direction"
    spectrum = graph.DFT(
        x, FRAME_LENGTH + (fault == "length"), 1 if fault == "axis" else 2, inverse=is_inverse
    )
    spectrum = graph.Mul(
        graph.Slice(spectrum, [0], [FRAME_LENGTH], [2]), float(FRAME_LENGTH if is_inverse else 1)
    )
    y = graph.irfft(graph.Mul(spectrum, make_noise(FRAME_LENGTH, 2).astype(float)), 2, FRAME_LENGTH)
    return graph.model(graph.Tanh(graph.Mul(y, float(FRAME_LENGTH if fault == "scale" else 1))))


def build_spectrogram(fault=None, *, tail="spectrum", sample_count=3000):
    graph, window = Graph(), np.roll(make_hann_window(FRAME_LENGTH), 1 * (fault == "window"))
    y = graph.STFT(graph.input("x", [2, sample_count]), HOP, window)
    if tail == "log-mel":
        bank = (
            make_mel_bank(8, FRAME_LENGTH).T
            + np.eye(FRAME_LENGTH // 2 + 1, 8, -17, np.float32) * (fault != "nyquist") / 4
        )
        y = graph.Log(
            graph.Clip(graph.MatMul(graph.ReduceSumSquare(y, [-1], keepdims=0), bank), 1e-10)
        )
    elif tail == "log":
        y = graph.Log(graph.ReduceSumSquare(y, [-1], keepdims=0))
    elif tail == "phase":
        real, imaginary = (graph.Gather(y, part, axis=3) for part in (0, 1))
        angle = graph.Atan(graph.Div(imaginary, real))
        shifted = graph.Add(angle, graph.Where(graph.Greater(imaginary, 0.0), np.pi, -np.pi))
        y = graph.Where(graph.Less(real, 0.0), shifted, angle)
    return graph.model(y)


def scale_value(model, value, factors, operator="Mul"):
    """Apply `operator` with `factors` to `value` of `model`, in place."""
    index, node = next((i, node) for i, node in enumerate(model.graph.node) if value in node.output)
    node.output[0] = "untampered"
    model.graph.initializer.append(
        numpy_helper.from_array(np.asarray(factors, np.float32), "fault")
    )
    model.graph.node.insert(index + 1, helper.make_node(operator, ["untampered", "fault"], [value]))
    return model


def convert_with_fault(original, target, value, factors):
    """A fused node hides its inner values, so its fault is injected before the conversion."""
    if target == "fused":
        return convert_unchecked(scale_value(copy_model(original), value, factors), target)
    return scale_value(convert_unchecked(original, target), value, factors)


def assert_caught(original, faulty, node=None):
    result = fftconvert.check(original, faulty, **CPU)
    assert not result.passed and result.stage("graph").status == "failed"
    assert node is None or f"node '{node}" in result.stage("graph").detail
    assert not fftconvert.check(original, faulty, inputs=result.saved_inputs, **CPU).passed


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("fault", ["direction", "scale", "length", "axis"])
def test_wrong_transform_is_caught(target, fault):
    assert fftconvert.check(build_filter(), target=target, **CPU).passed
    assert_caught(build_filter(), convert_unchecked(build_filter(fault), target))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("fault", "tail"),
    [("window", "spectrum"), ("window", "log-mel"), ("window", "phase"), ("nyquist", "log-mel")],
)
def test_wrong_front_end_is_caught(target, fault, tail):
    assert fftconvert.check(build_spectrogram(tail=tail), target=target, **CPU).passed
    assert_caught(
        build_spectrogram(tail=tail), convert_unchecked(build_spectrogram(fault, tail=tail), target)
    )


def make_single_gain(count, index, trailing, factor):
    return np.where(np.arange(count) == index, factor, 1).reshape(-1, *[1] * trailing)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("tail", ["spectrum", "phase"])
@pytest.mark.parametrize(
    ("factors", "sample_count"),
    [
        ([1, -1], 3000),
        (make_single_gain(25, 24, 1, 0), 3000),
        (make_single_gain(FRAME_COUNT, 4000, 2, 1.001), LONG_SAMPLE_COUNT),
        (make_single_gain(247, 7, 2, np.nan), 3000),
        (make_single_gain(247, 7, 2, np.inf), 3000),
    ],
    ids=["conjugation", "nyquist", "one frame", "nan", "infinity"],
)
def test_wrong_spectrum_is_attributed_to_its_node(target, tail, factors, sample_count):
    if (target, tail) == ("fused", "phase") and np.max(factors) == 1.001:
        pytest.skip("inside a node, a gain between the transform and its phase changes nothing")
    original = build_spectrogram(tail=tail, sample_count=sample_count)
    stft = original.graph.node[0]
    assert_caught(
        original, convert_with_fault(original, target, stft.output[0], factors), stft.name
    )


@pytest.mark.parametrize("target", TARGETS)
def test_one_wrong_log_mel_frame_is_caught(target):
    original = build_spectrogram(tail="log-mel", sample_count=LONG_SAMPLE_COUNT)
    assert_caught(
        original,
        scale_value(
            convert_unchecked(original, target),
            original.graph.output[0].name,
            make_single_gain(FRAME_COUNT, 9, 1, 1.01),
        ),
    )


def build_irfft():
    graph = Graph()
    return graph.model(graph.irfft(graph.Neg(graph.input("x", [2, 8, 2])), 1, 15))


def test_undeclared_length_input_is_ignored_as_in_tensorrt():
    faulty = convert_unchecked(build_irfft())
    node = faulty.graph.node[-1]
    node.attribute.remove(next(a for a in node.attribute if a.name.endswith("shape_input_indices")))
    assert_caught(build_irfft(), faulty)


@pytest.mark.parametrize("message", ["not Hermitian", "not its own"])
def test_undefined_cufft_behavior_fails(message):
    faulty = convert_unchecked(build_irfft())
    if message == "not Hermitian":
        mask = next(t for t in faulty.graph.initializer if list(t.dims) == [8, 2])
        mask.CopyFrom(numpy_helper.from_array(np.full((8, 2), 1 / 15, np.float32), mask.name))
    else:
        faulty.graph.node.append(
            helper.make_node("Abs", faulty.graph.node[-1].input[:1], ["spare"])
        )
    assert message in fftconvert.check(build_irfft(), faulty, **CPU).stage("graph").detail
