"""A bin that cancels to zero adds no NaN, and a zero that every FFT computes stays zero."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from onnx import TensorProto

from benchmarks.graphs import Graph
from fftconvert.graph.plugin_nodes import read_definition

from ..plugins import host
from ..support import (
    TARGETS,
    assert_check_passes,
    convert_unchecked,
    inspect_without_parser,
    list_operators,
    make_noise,
    run_model,
)
from .support import assert_equivalent, make_basis

WINDOW = np.hanning(21)[:-1]
FILTER_BANK = np.abs(make_noise(9, 4)) * [1, 1, 1, 0]


def replace_non_finite(graph, x):
    """As the legacy exporter writes nan_to_num."""
    x = graph.Where(graph.IsNaN(x), 1.0, x)
    x = graph.Where(graph.And(graph.IsInf(x), graph.Greater(x, 0.0)), 2.0, x)
    return graph.Where(graph.And(graph.IsInf(x), graph.Less(x, 0.0)), 3.0, x)


def compute_phasor(graph, re, im, power):
    return graph.Div(re, graph.Sqrt(power))


def compute_entropy(graph, re, im, power):
    return graph.Mul(power, graph.Log(power))


UNHANDLED = {
    "atan2": lambda g, re, im, power: g.Atan(g.Div(im, re)),
    "phasor": compute_phasor,
    "reciprocal": lambda g, re, im, power: g.Mul(re, g.Reciprocal(g.Sqrt(power))),
    "compression": lambda g, re, im, power: g.Mul(re, g.Pow(power, -0.35)),
    "entropy": compute_entropy,
    "ceiling": lambda g, re, im, power: g.Div(re, g.Where(g.Greater(power, 9.0), 9.0, power)),
    "tanh": lambda g, re, im, power: g.Div(re, g.Tanh(g.Sqrt(power))),
    "only IsInf": lambda g, re, im, power: g.Where(g.IsInf(q := g.Div(re, power)), 0.0, q),
}
HANDLED = {
    "epsilon": lambda g, re, im, power: g.Div(re, g.Add(power, 1e-9)),
    "floor": lambda g, re, im, power: g.Max(g.Mul(g.Log(power), 4.3), -80.0),
    "IsInf": lambda g, re, im, power: g.Where(g.Not(g.IsInf(y := g.Log(power))), y, 7.0),
    "IsNaN": lambda g, re, im, power: g.Where(g.IsNaN(y := g.Atan(g.Div(im, re))), 7.0, y),
    "Equal": lambda g, re, im, power: g.Where(g.Equal(y := g.Log(power), -np.inf), 7.0, y),
    "nan_to_num": lambda g, re, im, power: replace_non_finite(g, g.Div(re, power)),
    "select": lambda g, re, im, power: g.Where(g.Greater(power, 0.0), g.Div(re, power), 7.0),
    "safe divisor": lambda g, re, im, power: g.Div(re, g.Where(g.Equal(power, 0.0), 1.0, power)),
    "frame energy": lambda g, re, im, power: g.Div(power, g.ReduceSum(power, [-1])),
}
STRUCTURAL_ZEROS = {
    "imaginary DC": lambda g, re, im, power: g.Slice(g.Div(im, g.Abs(im)), [0], [8], [-1]),
    "empty filter": lambda g, re, im, power: g.Reciprocal(g.MatMul(power, FILTER_BANK)),
    "mask": lambda g, re, im, power: g.Div(re, g.Mul(power, np.arange(9.0) % 2)),
    "flag": lambda g, re, im, power: g.Add(
        g.Cast(g.IsNaN(y := g.Div(re, power)), to=TensorProto.FLOAT), g.Atan(y)
    ),
}


def split_spectrum(graph, spectrum, axis=-1):
    re, im = (graph.Gather(spectrum, part, axis=axis) for part in (0, 1))
    return re, im, graph.Add(graph.Mul(re, re), graph.Mul(im, im))


def build_stft_model(consumer, window=WINDOW):
    graph = Graph()
    spectrum = graph.STFT(graph.input("x", [1, "samples", 1]), 5, window)
    model = graph.model(consumer(graph, *split_spectrum(graph, spectrum)))
    return gs.export_onnx(gs.import_onnx(model).cleanup(), do_type_check=False, ir_version=10)


def make_clip_with_silence():
    """The first sample after the silence meets the window's zero tap."""
    clip = make_noise(1, 100, 1)
    clip[:, 36:75] = 0
    return clip


def assert_same_non_finite(model, result, **feeds):
    (expected,) = run_model(model, **feeds)
    (actual,) = run_model(result, **feeds)
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=2e-4)
    return expected


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("consumer", UNHANDLED)
def test_cancellation_adds_no_nan_and_silence_keeps_its_nan(consumer, target):
    model = build_stft_model(UNHANDLED[consumer])
    result = convert_unchecked(model, target)
    for level in (0.25, 1e-5, 3e4):
        assert np.isfinite(run_model(result, x=np.full((1, 100, 1), level, np.float32))[0]).all()
    assert np.isnan(assert_same_non_finite(model, result, x=make_clip_with_silence())).any()
    assert_equivalent(model, result, 1e-4, x=make_noise(1, 100, 1))
    assert (
        target != "fused" or consumer == "only IsInf" or list_operators(result) == ["FusedSpectral"]
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("consumer", STRUCTURAL_ZEROS)
def test_structural_zeros_stay_zero(consumer, target):
    model = build_stft_model(STRUCTURAL_ZEROS[consumer], np.hanning(17)[:-1])
    expected = assert_same_non_finite(
        model, convert_unchecked(model, target), x=make_clip_with_silence()
    )
    assert not np.isfinite(expected).all()


@pytest.mark.parametrize("consumer", HANDLED)
def test_a_model_that_handles_zeros_gets_no_guard(consumer):
    model = build_stft_model(HANDLED[consumer])
    assert not inspect_without_parser(model).repairs
    for target in TARGETS:
        assert_same_non_finite(model, convert_unchecked(model, target), x=make_clip_with_silence())


def test_atan2_keeps_the_sign_of_a_zero_imaginary_part():
    def compute_atan2(graph, re, im, power):
        offset = graph.Where(graph.Greater(im, 0.0), np.pi, -np.pi)
        return graph.Add(
            graph.Atan(graph.Div(im, re)), graph.Where(graph.Less(re, 0.0), offset, 0.0)
        )

    impulse = -np.eye(1, 16, dtype=np.float32)[..., None]
    result = convert_unchecked(build_stft_model(compute_atan2, np.ones(16)))
    np.testing.assert_allclose(run_model(result, x=impulse)[0], -np.pi, rtol=1e-6)


def emit_convolutions(graph, x):
    signal = graph.Unsqueeze(x, [1])
    re, im = (
        graph.Conv(signal, part[:, None], strides=[8])
        for part in make_basis(16) / np.hanning(18)[1:-1]
    )
    return re, im, graph.Add(graph.Mul(re, re), graph.Mul(im, im))


def emit_stacked_convolution(graph, x):
    weights = (make_basis(16) / np.hanning(18)[1:-1]).reshape(18, 1, 16)
    spectrum = graph.Conv(graph.Unsqueeze(x, [1]), weights, strides=[8], pads=[8, 0])
    re, im = graph.Split(spectrum, axis=1, num_outputs=2, outputs=2)
    return re, im, graph.Add(graph.Mul(re, re), graph.Mul(im, im))


def emit_images(graph, x):
    images = graph.Reshape(x, [0, 4, -1])
    return split_spectrum(graph, graph.DFT(graph.rfft(images, 2), "", 1))


SPECTRA = {
    "rfft": lambda g, x: split_spectrum(g, g.rfft(x, 1)),
    "truncated": lambda g, x: split_spectrum(g, g.rfft(x, 1, 16)),
    "two-sided": lambda g, x: split_spectrum(g, g.Mul(g.DFT(g.Unsqueeze(x, [-1]), "", 1), 0.1)),
    "complex": lambda g, x: split_spectrum(g, g.DFT(g.Reshape(x, [0, -1, 2]), "", 1, inverse=1)),
    "2-D": emit_images,
    "two Convs": emit_convolutions,
    "one Conv": emit_stacked_convolution,
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("length", [32, "samples"])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_every_transform_is_guarded_by_row(spectrum, length, target):
    graph = Graph()
    re, im, power = SPECTRA[spectrum](graph, graph.input("x", ["batch", length]))
    model = graph.model(graph.Div(graph.Add(re, im), graph.Sqrt(power)))
    result = convert_unchecked(model, target)
    rows = np.concatenate([make_noise(1, 32), np.zeros((1, 32), np.float32)])
    assert np.isnan(assert_same_non_finite(model, result, x=rows)[1]).all()
    is_replaced = "Conv" not in spectrum or target != "native"
    assert (
        not is_replaced
        or np.isfinite(run_model(result, x=np.ones((2, 32), np.float32))[0][..., 1:]).all()
    )


@pytest.mark.parametrize("location", ["spectrum in If", "division in If", "division in function"])
def test_the_guard_crosses_graph_boundaries(location):
    graph = Graph()
    x = graph.input("x", [1, 16])
    if location == "division in function":
        body = (
            '<domain: "local", opset_import: ["": 20]> sign (a) => (b) { m = Abs(a) b = Div(a, m) }'
        )
        model = graph.model(graph.sign(graph.Gather(graph.rfft(x, 1), 0, axis=-1), domain="local"))
        model.functions.append(onnx.parser.parse_function(body))
    else:
        parts = None if location == "spectrum in If" else split_spectrum(graph, graph.rfft(x, 1))
        branches = {}
        for name in ("then_branch", "else_branch"):
            branch = Graph(prefix=name)
            branches[name] = branch.body(
                compute_phasor(branch, *parts) if parts else branch.rfft(x, 1)
            )
        y = graph.If(graph.Greater(graph.ReduceSum(x, keepdims=0), 0.0), **branches)
        model = graph.model(y if parts else compute_phasor(graph, *split_spectrum(graph, y)))
    result = convert_unchecked(model)
    assert np.isfinite(run_model(result, x=np.ones((1, 16), np.float32))[0]).all()
    assert np.isnan(run_model(result, x=np.zeros((1, 16), np.float32))[0]).all()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("consumer", ["atan2", "entropy"])
def test_a_guarded_model_passes_the_check(consumer, target):
    result = assert_check_passes(build_stft_model(UNHANDLED[consumer]), target)
    assert convert_unchecked(result, target) == result


def test_a_long_chain_of_divisions_gets_one_guard():
    def emit_chain(graph, re, im, power):
        for _ in range(400):
            re = graph.Div(re, graph.Sqrt(graph.Abs(re)))
        return re

    assert len(inspect_without_parser(build_stft_model(emit_chain)).repairs) == 1


def test_the_generated_kernel_guards_each_frame():
    model = build_stft_model(compute_phasor)
    (node,) = convert_unchecked(model, "fused").graph.node
    clip = make_clip_with_silence()
    clip[:, 75:] = 0.25
    (actual,) = host.run_on_cpu(read_definition(node)[0], [clip])
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(run_model(model, x=clip)[0]))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("has_second_transform", [False, True])
def test_samples_of_an_inverse_transform_are_guarded(has_second_transform, target):
    graph = Graph()
    y = graph.Add(graph.irfft(graph.input("x", ["batch", 7, 2]), 1), 0.0)
    y = (
        graph.Gather(graph.rfft(graph.Slice(y, [1], [9], [1]), 1), 0, axis=-1)
        if has_second_transform
        else y
    )
    result = convert_unchecked(graph.model(graph.Div(y, graph.Abs(y))), target)
    spectra = np.zeros((2, 7, 2), np.float32)
    spectra[0, :, 0] = 1  # The spectrum of an impulse.
    (signs,) = run_model(result, x=spectra)
    assert np.isfinite(signs[0]).all() and np.isnan(signs[1]).all()


def test_peak_normalization_of_a_signal_gets_no_guard():
    graph = Graph()
    y = graph.Slice(graph.irfft(graph.input("x", [2, 7, 2]), 1), [1], [9], [1])
    assert not inspect_without_parser(
        graph.model(graph.Div(y, graph.ReduceMax(graph.Abs(y), [1])))
    ).repairs
