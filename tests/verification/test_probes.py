"""Wrong constants and comparisons that noise of unit variance does not reach."""

import re

import numpy as np
import pytest

import fftconvert
from benchmarks.graphs import Graph
from benchmarks.signals import make_hann_window

from ..support import CPU, convert_unchecked, make_noise

FRAME_LENGTH = 40
HOP = 16


def compute_power(graph, signal):
    spectrum = graph.STFT(signal, HOP, make_hann_window(FRAME_LENGTH))
    return graph.ReduceSumSquare(spectrum, [-1], keepdims=0)


def divide_by_offset_power(graph, signal, epsilon):
    power = compute_power(graph, signal)
    return graph.Div(power, graph.Add(power, epsilon))


def clamp_power(graph, signal, ceiling):
    return graph.Min(compute_power(graph, signal), ceiling)


def gate_power(graph, signal, threshold):
    power = compute_power(graph, signal)
    return graph.Where(graph.Greater(power, threshold), power, 0.0)


def floor_log_power(graph, signal, floor):
    return graph.Max(graph.Log(graph.Add(compute_power(graph, signal), 1e-20)), floor)


def limit_dynamic_range(graph, signal, decades):
    level = graph.Log(graph.Add(compute_power(graph, signal), 1e-30))
    return graph.Max(level, graph.Sub(graph.ReduceMax(level), decades))


def clamp_normalized_power(graph, signal, ceiling):
    power = compute_power(graph, signal)
    return graph.Min(graph.Div(power, graph.ReduceMean(power)), ceiling)


def clip_signal(graph, signal, limit):
    return compute_power(graph, graph.Clip(signal, -limit, limit))


def gate_signal(graph, signal, op_type):
    is_open = getattr(graph, op_type)(signal, 0.3)
    return compute_power(graph, graph.Where(is_open, signal, 0.0))


def offset_reciprocal(graph, signal, offset):
    """The imaginary part of the DC bin is rounding error, and its reciprocal is huge."""
    return graph.Add(graph.Reciprocal(graph.rfft(signal, 1, 12)), offset)


def compute_phase(graph, signal, half_turn):
    """The Nyquist bin lies on the branch cut, where rounding errors change the result by 2 pi."""
    spectrum = graph.STFT(signal, 5, make_hann_window(20))
    real, imaginary = (graph.Gather(spectrum, part, axis=3) for part in (0, 1))
    angle = graph.Atan(graph.Div(imaginary, real))
    shifted = graph.Add(angle, graph.Where(graph.Greater(imaginary, 0.0), half_turn, -np.pi))
    return graph.Where(graph.Less(real, 0.0), shifted, angle)


def add_clamp(graph, signal, limits):
    power = compute_power(graph, signal)
    return graph.Clip(power, *limits) if limits else graph.Identity(power)


def finish_model(graph, output):
    """Give the output a fixed name, so that two models differ only in their values."""
    model = graph.model(output)
    model.graph.node[-1].output[0] = model.graph.output[0].name = "y"
    return model


def build_model(build_block, parameter):
    graph = Graph()
    return finish_model(graph, build_block(graph, graph.input("x", [2, 600]), parameter))


def check_graph(original, model, **options):
    return fftconvert.check(original, model, **CPU, **options).stage("graph")


@pytest.mark.parametrize("target", ["plugin", "fused"])
@pytest.mark.parametrize(
    ("build_block", "correct", "wrong"),
    [
        (divide_by_offset_power, 1e-12, 2e-12),
        (clamp_power, 1e9, 1.01e9),
        (gate_power, 1e-9, 1.05e-9),
        (gate_power, 1e7, 1.05e7),
        (floor_log_power, -30.0, -30.1),
        (limit_dynamic_range, 18.0, 18.1),
        (clamp_normalized_power, 12.0, 13.0),
        (clip_signal, 32767.0, 30000.0),
        (gate_signal, "Greater", "GreaterOrEqual"),
        (compute_phase, np.pi, 3.0),
        (offset_reciprocal, 1.0, 1.01),
        (add_clamp, (), (1e-15,)),
        (add_clamp, (), ("", 1e15)),
    ],
)
def test_wrong_constant_is_caught(build_block, correct, wrong, target):
    original = build_model(build_block, correct)
    assert check_graph(original, convert_unchecked(original, target)).status == "passed"
    faulty = convert_unchecked(build_model(build_block, wrong), target)
    assert re.search("errs by|differs in", check_graph(original, faulty).detail)


def build_masked_model(offset, shape, *, has_lengths):
    """Keep the first `(length + offset) // HOP` frames."""
    graph = Graph()
    signal = graph.input("x", shape)
    power = compute_power(graph, signal)
    lengths = graph.input("lengths", shape[:1], np.int64) if has_lengths else None
    lengths = lengths or graph.Shape(signal, start=1)
    frame_counts = graph.Div(graph.Add(lengths, offset), HOP)
    frame_indices = graph.Range(0, graph.Gather(graph.Shape(power), 1), 1)
    is_valid = graph.Less(frame_indices, graph.Unsqueeze(frame_counts, [-1]))
    return finish_model(graph, graph.Where(graph.Unsqueeze(is_valid, [-1]), power, 0.0))


@pytest.mark.parametrize("offset", [-64, -69])
@pytest.mark.parametrize(
    ("shape", "has_lengths", "target"),
    [
        (["batch", "samples"], True, "native"),
        ([2, 1001], True, "fused"),
        ([1, "n"], False, "fused"),
    ],
)
def test_length_mask_off_by_one_is_caught(offset, shape, has_lengths, target):
    original = build_masked_model(offset, shape, has_lengths=has_lengths)
    assert check_graph(original, convert_unchecked(original, target)).status == "passed"
    faulty = convert_unchecked(
        build_masked_model(offset - 1, shape, has_lengths=has_lengths), target
    )
    assert re.search("errs by|differs in", check_graph(original, faulty).detail)


def test_lengths_include_hop_multiples_frame_boundaries_and_their_neighbors():
    graph = Graph()
    model = graph.model(compute_power(graph, graph.input("x", [1, "samples"])))
    check = fftconvert.check(model, min_shapes="x:1x100", max_shapes="x:1x999", **CPU)
    lengths = [103, 104, 105, 111, 112, 113]
    assert {f"noise at x:1x{length}" for length in lengths} <= set(check.inputs)


def build_guarded_log(guard, *, reads_infinity):
    graph = Graph()
    power = compute_power(graph, graph.input("x", [2, 600]))
    if guard == "absolute":
        power = graph.Max(power, 2.0**-126)
    elif guard == "relative":
        power = graph.Max(power, graph.Mul(graph.ReduceMax(power), 1e-20))
    level = graph.Log(power)
    return finish_model(
        graph, graph.Where(graph.IsInf(level), 0.0, level) if reads_infinity else level
    )


@pytest.mark.parametrize("reads_infinity", [False, True])
@pytest.mark.parametrize("guard", ["absolute", "relative"])
def test_zero_guard_that_changes_silent_frames_is_caught(guard, reads_infinity):
    original = build_guarded_log(None, reads_infinity=reads_infinity)
    assert check_graph(original, convert_unchecked(original, "fused")).status == "passed"
    faulty = convert_unchecked(build_guarded_log(guard, reads_infinity=reads_infinity), "fused")
    assert re.search("errs by|differs in", check_graph(original, faulty).detail)


def build_dense_dft_model(angle_type, consumer):
    length = 1024
    taps = np.arange(length, dtype=angle_type)
    angles = angle_type(2 * np.pi) * taps[: length // 2 + 1, None] * taps / length
    basis = np.concatenate([np.cos(angles), -np.sin(angles)]) * make_hann_window(length)
    graph = Graph()
    spectrum = graph.Conv(graph.input("x", [1, 1, 4096]), basis[:, None], strides=[256])
    parts = graph.Split(spectrum, axis=1, num_outputs=2, outputs=2)
    result = graph.Sqrt(graph.Add(*(graph.Mul(part, part) for part in parts)))
    if consumer == "InstanceNormalization":
        ones = np.ones(length // 2 + 1)
        result = graph.InstanceNormalization(result, ones, 0 * ones)
    elif consumer == "Asinh":
        result = graph.Asinh(graph.Mul(result, 1e4))
    return graph.model(result)


@pytest.mark.parametrize("target", ["plugin", "fused"])
@pytest.mark.parametrize("consumer", [None, "InstanceNormalization", "Asinh"])
def test_inexact_basis_is_caught_if_its_error_is_amplified(consumer, target):
    original = build_dense_dft_model(np.float32, consumer)
    replaced = convert_unchecked(build_dense_dft_model(np.float64, consumer), target)
    assert check_graph(original, replaced).status == ("failed" if consumer else "passed")
    assert check_graph(original, replaced, lift_float32_bases=True).status == "passed"


def test_inconclusive_check_has_its_own_exception():
    graph = Graph()
    output = graph.rfft(graph.input("x", [2, 8]), 1)
    model = graph.model(output)
    with pytest.raises(fftconvert.CheckInconclusive):
        fftconvert.convert(model, inputs={"x": np.zeros((2, 8))}, **CPU)
    wrong_outputs = {"x": make_noise(2, 8), output: make_noise(2, 5, 2)}
    with pytest.raises(fftconvert.ResultsDiffer) as raised:
        fftconvert.convert(model, expected=wrong_outputs, **CPU)
    assert not isinstance(raised.value, fftconvert.CheckInconclusive)


@pytest.mark.parametrize("sample_count", [60, 100, 140])
def test_mostly_silent_spectrum_raises_no_false_alarm(sample_count):
    graph = Graph()
    padded = graph.Pad(graph.input("x", [1, sample_count, 1]), [0, 0, 0, 0, 20000, 0])
    model = graph.model(graph.Log(graph.Max(compute_power(graph, padded), 1e-10)))
    assert fftconvert.convert(model, target="fused", **CPU).check.passed
