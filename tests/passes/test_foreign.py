"""Transforms from other operator domains, compared with the check's NumPy reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

import fftconvert
from benchmarks.graphs import Graph

from ..support import (
    TARGETS,
    assert_check_passes,
    compute_relative_error,
    convert_unchecked,
    make_noise,
    run_model,
)
from .support import assert_outputs_match

ATEN = "org.pytorch.aten"
EXPERIMENTAL = "com.microsoft.experimental"


def emit_aten(graph, name, *inputs, is_wrapped=False):
    if is_wrapped:
        return graph.ATen(*inputs, operator=name, domain=ATEN)
    return getattr(graph, name)(*inputs, domain=ATEN)


def emit_string(graph, value):
    """Emit a string as PyTorch does, in a Constant node that is invalid ONNX."""
    graph.nodes.append(helper.make_node("Constant", [], [value], value=value))
    return value


@given(
    st.sampled_from(
        [f"{kind}fft{rank}" for kind in ("", "i", "r", "ir") for rank in ("", "2", "n")]
        + ["hfft", "ihfft"]
    ),
    st.sampled_from([None, (7, 4), (-1, 10)]),
    st.sampled_from([None, (2, 0), (-3, -1)]),
    st.sampled_from([None, "backward", "ortho", "forward"]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([13, 17, 20]),
)
def test_torch_fft_nodes_match_the_reference(
    name, sizes, axes, norm, is_complex, is_wrapped, opset
):
    graph = Graph(opset=opset)
    data = make_noise(3, 5, 6)
    x = z = graph.input("x", ["b", 5, 6])
    if is_complex := is_complex and not name.startswith(("rfft", "ihfft")):
        z = emit_aten(graph, "complex", x, graph.Sin(x))
    arguments = (
        "" if argument is None else argument[1] if name[-1] == "t" else argument
        for argument in (sizes, axes)
    )
    y = emit_aten(
        graph,
        f"fft_{name}",
        z,
        *arguments,
        emit_string(graph, norm) if norm else "",
        is_wrapped=is_wrapped,
    )
    model = graph.model(
        y if name.startswith(("irfft", "hfft")) else emit_aten(graph, "view_as_real", y)
    )
    assert_outputs_match(model, convert_unchecked(model), {"x": data})


@pytest.mark.parametrize("target", TARGETS)
def test_network_between_complex_nodes_matches_numpy(target):
    graph = Graph(opset=17)
    z = emit_aten(graph, "fft_rfft", graph.input("x", ["b", 16]), "", -1, "")
    mask = graph.Sigmoid(graph.MatMul(emit_aten(graph, "abs", z), make_noise(9, 9)))
    z = emit_aten(
        graph,
        "add",
        emit_aten(graph, "mul", z, mask),
        graph.Mul(emit_aten(graph, "_conj", z), z),
        1.0,
    )
    y = emit_aten(graph, "fft_fftshift", emit_aten(graph, "fft_irfft", z, 15, -1, ""), [1])
    model = graph.model(y, emit_aten(graph, "imag", emit_aten(graph, "fft_ifftshift", z, "")))
    result = assert_check_passes(model, target)
    spectrum = np.fft.rfft(make_noise(3, 16))
    mixed = spectrum / (1 + np.exp(-np.abs(spectrum) @ make_noise(9, 9))) + np.abs(spectrum) ** 2
    assert (
        compute_relative_error(
            run_model(result, x=make_noise(3, 16))[0], np.fft.fftshift(np.fft.irfft(mixed, 15), 1)
        )
        < 1e-5
    )


PATTERNS = {
    "DFT": ([2, 12], lambda g, x: g.DFT(x, onesided=1, domain=EXPERIMENTAL)),
    "IDFT": (
        [2, 12],
        lambda g, x: g.IDFT(g.Neg(g.DFT(x, domain=EXPERIMENTAL)), domain=EXPERIMENTAL),
    ),
    "STFT": ([2, 40], lambda g, x: g.STFT(x, np.hanning(8), 8, 3, domain=EXPERIMENTAL)),
    "later STFT": ([2, 40, 2], lambda g, x: g.STFT(x, 3, "", 8, onesided=0, domain=EXPERIMENTAL)),
    "StftNorm": (
        [1, 90],
        lambda g, x: g.StftNorm(x, 16, 5, np.hanning(16), 16, domain="ai.onnx.contrib"),
    ),
    "RFFT": ([2, 12], lambda g, x: g.ComplexAbs(g.RFFT(x, np.int32([16])))),
    "RFFT2D": (
        [2, 6, 8],
        lambda g, x: g.IRFFT2D(g.Conj(g.RFFT2D(x, np.int32([6, 8]))), np.int32([4, 7])),
    ),
    "IRFFT": ([2, 5], lambda g, x: g.IRFFT(g.Complex(x, g.Cos(x)), np.int32([8]))),
    "ComplexAbs": ([2, 3, 5], lambda g, x: g.ComplexAbs(x)),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_other_exporter_patterns_pass_the_check(pattern):
    graph = Graph(opset=13)
    shape, emit_node = PATTERNS[pattern]
    conversion = fftconvert.convert(
        graph.model(emit_node(graph, graph.input("x", shape))), skip=["build"]
    )
    assert conversion.check.passed and not conversion.inspection.refusals


@pytest.mark.parametrize(
    ("emit_nodes", "message"),
    [
        (lambda g, x: g.FFT(x, inverse=0), "looks like a transform"),
        (lambda g, x: g.Neg(g.FFT(x)), "looks like a transform"),
        (lambda g, x: g.RFFT(x, domain="custom"), "looks like a transform"),
        (lambda g, x: emit_aten(g, "stft", x, 4, is_wrapped=True), "looks like a transform"),
        (lambda g, x: emit_aten(g, "fft_rfft", x, "", -1, ""), "return its real view"),
        (lambda g, x: g.Tanh(g.RFFT(x, [8])), "take its real view first"),
        (lambda g, x: g.Cast(g.RFFT(x, [8]), to=1), "take its real view first"),
        (lambda g, x: emit_aten(g, "fft_irfft", x, "", 5, ""), "constant axes"),
    ],
)
def test_unsupported_foreign_nodes_are_reported(emit_nodes, message):
    graph = Graph(opset=17)
    with pytest.raises(fftconvert.ConversionError, match=message):
        fftconvert.convert(graph.model(emit_nodes(graph, graph.input("x", [2, 8]))))


def test_user_plugin_node_is_unchanged():
    graph = Graph()
    model = graph.model(graph.MyFFT(graph.input("x", [2, 8]), plugin_version="1"))
    assert convert_unchecked(model) == model


def emit_tf2onnx_abs(graph, z):
    """tf2onnx assumes that the first axis of `z` holds its parts."""
    squares = (graph.Pow(graph.Gather(z, [i], axis=0), np.complex64([2])) for i in (0, 1))
    return graph.Sqrt(graph.Squeeze(graph.Add(*squares), [0]))


def emit_tf2onnx_pad(graph, z, pads):
    """tf2onnx wraps Casts around a Pad, which would drop the imaginary part."""
    padded = graph.Cast(graph.Pad(graph.Cast(z, to=1), pads), to=14)
    graph.nodes[-1].name = "Pad__7_castback"
    return padded


COMPLEX_OPERATORS = {
    "IFFT2D": (lambda g, z: g.IFFT2D(z), np.fft.ifft2),
    "FFT3D": (lambda g, z: g.FFT3D(z), np.fft.fftn),
    "Transpose": (lambda g, z: g.Transpose(z), np.transpose),
    "Reshape": (lambda g, z: g.Reshape(z, [0, -1]), lambda z: z.reshape(3, -1)),
    "Shape": (lambda g, z: g.Reshape(g.Flatten(z), g.Shape(z)), lambda z: z),
    "Slice": (lambda g, z: g.Slice(z, [6], [0], [-1], [-2]), lambda z: z[..., 6:0:-2]),
    "Gather": (lambda g, z: g.Gather(z, [3, 1], axis=-1), lambda z: z[..., [3, 1]]),
    "Split": (
        lambda g, z: g.Concat(*g.Split(z, axis=-1, outputs=2)[::-1], axis=-1),
        lambda z: np.fft.fftshift(z, -1),
    ),
    "Pad": (
        lambda g, z: emit_tf2onnx_pad(g, z, [0, 0, 1, 0, 0, 2]),
        lambda z: np.pad(z, [(0, 0), (0, 0), (1, 2)]),
    ),
    "ReduceSum": (lambda g, z: g.ReduceSum(z, [1], keepdims=0), lambda z: z.sum(1)),
    "Div": (
        lambda g, z: g.Div(z, g.Cast(g.Add(emit_tf2onnx_abs(g, z), 1.0), to=14)),
        lambda z: z / (np.abs(z) + 1),
    ),
    "Exp": (
        lambda g, z: g.Exp(g.Complex(0.0, g.Angle(z))),
        lambda z: z / np.abs(z),
    ),
}


@pytest.mark.parametrize("operator", COMPLEX_OPERATORS)
def test_tf2onnx_complex_operators_match_numpy(operator):
    emit_operator, function = COMPLEX_OPERATORS[operator]
    graph = Graph(opset=17)
    z = emit_operator(graph, graph.FFT(graph.Cast(graph.input("x", ["b", 4, 8]), to=14)))
    model = graph.model(graph.Real(z), graph.Imag(z))
    x = make_noise(3, 4, 8)
    target = TARGETS[list(COMPLEX_OPERATORS).index(operator) % len(TARGETS)]
    real, imaginary = run_model(assert_check_passes(model, target), x=x)
    expected = function(np.fft.fft(x))
    assert np.abs(real + 1j * imaginary - expected).max() < 1e-5 * np.abs(expected).max()
