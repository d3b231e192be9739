"""Constant-weight DFTs are replaced in every layout, and other weights are kept."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fftconvert
from benchmarks.graphs import Graph

from ..support import (
    CPU,
    convert_unchecked,
    inspect_without_parser,
    list_operators,
    list_stage_types,
    make_noise,
    run_cli,
)
from .support import assert_outputs_match, make_basis, merge_parts

DENSE_OPS = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum"}


# Each function maps a [channels, taps] matrix to an input shape and a node builder.
ANALYSIS_NODES = {
    "Conv": lambda w, n: (
        ["b", 1, 4 * n + 3],
        lambda g, x: g.Conv(x, w[:, None], strides=[n // 3], pads=[5, 2]),
    ),
    "Conv2d": lambda w, n: (
        ["b", 1, 3, 3 * n],
        lambda g, x: g.Conv(x, w[:, None, None], strides=[1, 7]),
    ),
    "column": lambda w, n: (
        ["b", 1, 3 * n, 1],
        lambda g, x: g.Conv(x, w[:, None, :, None], strides=[9, 9]),
    ),
    "pointwise": lambda w, n: (["b", n, 5], lambda g, x: g.Conv(x, w[..., None])),
    "right": lambda w, n: (["b", 3, n], lambda g, x: g.MatMul(x, w.T)),
    "left": lambda w, n: (["b", n, 3], lambda g, x: g.MatMul(w, x)),
    "Gemm": lambda w, n: (
        ["b", n],
        lambda g, x: g.Gemm(x, w, np.zeros(len(w)), transB=1, alpha=0.5),
    ),
    "Gemm left": lambda w, n: (["b", n], lambda g, x: g.Gemm(w.T, x, transA=1, transB=1)),
    "Einsum": lambda w, n: (["b", n, 3], lambda g, x: g.Einsum(w, x, equation="kt,...tf->...fk")),
}
SYNTHESIS_NODES = {
    "ConvTranspose": lambda w, k: (
        ["b", k, 5],
        lambda g, x: g.ConvTranspose(x, w[:, None], strides=[11], pads=[3, 4]),
    ),
    "ConvTranspose2d": lambda w, k: (
        ["b", k, 5, 2],
        lambda g, x: g.ConvTranspose(x, w[:, None, :, None], strides=[11, 1]),
    ),
    "Conv2d": lambda w, k: (["b", 1, k, 4], lambda g, x: g.Conv(x, w.T[:, None, :, None])),
    **{
        name: lambda w, k, name=name: ANALYSIS_NODES[name](w.T, k)
        for name in ("pointwise", "right", "left", "Gemm", "Einsum")
    },
}
VARIANTS = {
    "half": lambda n: make_basis(n),
    "full": lambda n: make_basis(n, n),
    "conjugate": lambda n: make_basis(n) * np.array([1, -1])[:, None, None],
    "swapped": lambda n: make_basis(n)[::-1],
    "gains": lambda n: make_basis(n) * np.linspace(-0.7, 3, n // 2 + 1)[:, None],
    "inverse": lambda n: make_basis(n) * np.where(2 * np.arange(n // 2 + 1) % n, 2, 1)[:, None] / n,
    "short window": lambda n: make_basis(n, tap_count=n * 3 // 4),
    "no DC": lambda n: make_basis(n, n // 2, first_bin=1),
    "low bins": lambda n: make_basis(n, n // 3),
}


def build_dft_model(weights, pattern, layout, is_synthesis):
    graph = Graph()
    feeds = {}
    outputs = []
    for i, matrix in enumerate(
        weights if layout == "two nodes" else [merge_parts(weights, layout)]
    ):
        builders = SYNTHESIS_NODES if is_synthesis else ANALYSIS_NODES
        shape, emit_node = builders[pattern](matrix, matrix.shape[not is_synthesis])
        name = f"x{i * is_synthesis}"
        if name not in feeds:
            feeds[graph.input(name, shape)] = make_noise(2, *shape[1:], seed=i)
        outputs.append(emit_node(graph, name))
    return graph.model(
        *([graph.Sub(*outputs)] if is_synthesis and len(outputs) == 2 else outputs)
    ), feeds


@st.composite
def draw_pattern(draw):
    is_synthesis = draw(st.booleans())
    pattern = draw(st.sampled_from(list(SYNTHESIS_NODES if is_synthesis else ANALYSIS_NODES)))
    return pattern, draw(st.sampled_from(["stacked", "interleaved", "two nodes"])), is_synthesis


@given(
    draw_pattern(),
    st.sampled_from(list(VARIANTS)),
    st.sampled_from([128, 135, 200]),
    st.sampled_from(["plugin", "fused"]),
)
def test_every_weight_layout_is_replaced(pattern, variant, n, target):
    model, feeds = build_dft_model(VARIANTS[variant](n), *pattern)
    result = fftconvert.convert(model, target=target, check=False).model
    assert DENSE_OPS.isdisjoint(list_operators(result))
    assert_outputs_match(model, result, feeds)


def make_pseudoinverse(n, tap_count):
    """Return DCCRN's synthesis weights, for a window of `tap_count` < `n` samples."""
    spectra = np.fft.rfft(np.eye(n))[:tap_count].T
    inverse = np.linalg.pinv(np.concatenate([spectra.real, spectra.imag])).T
    return (inverse * np.hanning(tap_count + 1)[:-1]).reshape(2, -1, tap_count)


@given(
    draw_pattern().filter(lambda pattern: pattern[2]),
    st.sampled_from([(128, 100), (256, 160), (256, 255), (135, 101), (512, 256)]),
    st.sampled_from([1, -1]),
    st.sampled_from(["plugin", "fused"]),
)
def test_pseudoinverse_of_a_short_window_is_replaced(pattern, sizes, sign, target):
    weights = make_pseudoinverse(*sizes) * np.array([1, sign])[:, None, None]
    model, feeds = build_dft_model(weights, *pattern)
    result = convert_unchecked(model, target)
    assert DENSE_OPS.isdisjoint(list_operators(result))
    assert_outputs_match(model, result, feeds)


def test_pseudoinverse_with_one_modified_weight_is_kept():
    weights = make_pseudoinverse(128, 100)
    weights[1, 40, 50] += 1e-3 * abs(weights).max()
    assert "ConvTranspose" in list_operators(
        convert_unchecked(build_dft_model(weights, "ConvTranspose", "stacked", True)[0])
    )


@pytest.mark.parametrize(
    ("shape", "emit_node"),
    [
        (["b", 1, 128, 3], lambda g, x, w: g.MatMul(w, x)),
        (
            ["b", 3, 128],
            lambda g, x, w: g.Einsum(x, w.transpose(2, 1, 0), equation="bft,tkc->bkfc"),
        ),
        (["b", 65, 3, 2], lambda g, x, w: g.Einsum(x, w, equation="bkfc,ckt->bft")),
        (["b", 2, 65, 3], lambda g, x, w: g.Conv(x, w.transpose(2, 0, 1)[..., None])),
    ],
)
def test_parts_on_a_separate_axis_are_matched(shape, emit_node):
    graph = Graph()
    model = graph.model(emit_node(graph, graph.input("x", shape), make_basis(128)))
    result = fftconvert.convert(model, check=False).model
    assert DENSE_OPS.isdisjoint(list_operators(result))
    assert_outputs_match(model, result, {"x": make_noise(2, *shape[1:])})


def test_basis_computed_in_the_graph_is_replaced():
    graph = Graph()
    k, t = (graph.Range(0.0, float(count), 1.0) for count in (65, 128))
    angles = graph.Mul(graph.Mul(graph.Unsqueeze(t, [1]), k), -2 * np.pi / 128)
    x = graph.input("x", [3, 128])
    model = graph.model(
        *(
            graph.MatMul(graph.Identity(x), sinusoid)
            for sinusoid in (graph.Cos(angles), graph.Sin(angles))
        )
    )
    conversion = fftconvert.convert(model, check=False)
    assert {"MatMul", "Cos"}.isdisjoint(list_operators(conversion.model))
    assert "float32 weights missed" in conversion.inspection.decisions[0].notes[0]
    assert_outputs_match(model, conversion.model, {"x": make_noise(3, 128)}, 2e-5)


FAULTS = {
    "trained": lambda w, rng, size: w + size * rng.standard_normal(w.shape),
    "one weight": lambda w, rng, size: (
        w + 10 * size * (np.arange(w.size) == rng.integers(w.size)).reshape(w.shape)
    ),
    "one bin's window": lambda w, rng, size: (
        w * (1 + 10 * size * np.outer(np.arange(65) == rng.integers(65), np.linspace(-1, 1, 128)))
    ),
    "unequal parts": lambda w, rng, size: w * np.array([1, 1 + 10 * size])[:, None, None],
    "detuned": lambda w, rng, size: make_basis(128 + 30 * size, 65, 128),
    "shuffled": lambda w, rng, size: w[:, [*range(40), 41, 40, *range(42, 65)]],
    "shifted": lambda w, rng, size: np.roll(w, 1, -1),
}


@given(
    draw_pattern(),
    st.sampled_from(list(FAULTS)),
    st.sampled_from([3e-5, 1e-3, 1e-2]),
    st.integers(0, 999),
)
@settings(max_examples=2 * settings().max_examples)
def test_perturbed_weights_are_never_replaced(pattern, fault, size, seed):
    model, _ = build_dft_model(
        FAULTS[fault](make_basis(128), np.random.default_rng(seed), size), *pattern
    )
    conversion = fftconvert.convert(model, check=False)
    assert conversion.model == model and not any(
        decision.converted for decision in conversion.inspection.decisions
    )


def test_inspect_reports_a_near_match(tmp_path):
    model, _ = build_dft_model(
        make_basis(128) + 1e-3 * make_noise(2, 65, 128), "Conv", "stacked", False
    )
    onnx.save(model, tmp_path / "m.onnx")
    assert "near a DFT of length 128" in run_cli("inspect", tmp_path / "m.onnx").stdout


def test_learned_and_constant_q_weights_are_not_reported():
    angles = 2 * np.pi * np.outer(0.01 * 2 ** (np.arange(65) / 12), np.arange(128))
    for weights in (
        make_noise(2, 65, 128),
        np.stack([np.cos(angles), np.sin(angles)]) * np.hanning(128),
    ):
        inspection = inspect_without_parser(build_dft_model(weights, "Conv", "two nodes", False)[0])
        assert not inspection.decisions and not inspection.notes


@pytest.mark.parametrize("n", [16, 512, 4096])
def test_float32_angles_are_accepted_up_to_a_limit(n):
    weights = make_basis(n, angle_type=np.float32)
    for window, is_replaced in ((1, True), (1 / np.hanning(n + 2)[1:-1], n < 4096)):
        model, _ = build_dft_model(weights * window, "ConvTranspose", "stacked", True)
        assert (
            any(decision.converted for decision in inspect_without_parser(model).decisions)
            == is_replaced
        )


def test_a_float32_pseudo_inverse_is_accepted():
    plain = make_basis(256) / np.hanning(258)[1:-1]
    weights = np.linalg.pinv(4 * merge_parts(plain, "stacked").astype(np.float32)).T * np.hanning(
        256
    )
    model, feeds = build_dft_model(weights.reshape(plain.shape), "ConvTranspose", "stacked", True)
    result = fftconvert.convert(model, target="fused", check=False).model
    assert list_stage_types(result) == ["Transform OverlapAdd"]
    assert_outputs_match(model, result, feeds, 1e-5)


@pytest.mark.parametrize("layout", ["stacked", "interleaved", "two nodes"])
@pytest.mark.parametrize(
    ("pattern", "is_synthesis"), [("Conv", False), ("right", False), ("ConvTranspose", True)]
)
def test_check_tolerates_only_the_measured_weight_error(pattern, is_synthesis, layout):
    gains = np.linspace(1, 2, 513)[:, None]
    inexact, exact = (
        build_dft_model(
            make_basis(1024, angle_type=angle_type) * gains, pattern, layout, is_synthesis
        )[0]
        for angle_type in (np.float32, np.float64)
    )
    conversion = fftconvert.convert(inexact, **CPU)
    assert any("float32 weights" in note for note in conversion.check.notes)
    for original, fault in ((exact, 1e-4), (inexact, 3e-3)):
        faulty = convert_unchecked(
            build_dft_model(make_basis(1024) * gains * (1 + fault), pattern, layout, is_synthesis)[
                0
            ]
        )
        assert not fftconvert.check(original, faulty, **CPU).passed


def build_quantized_layer(op_type, weights):
    graph = Graph(opset=17)
    integers = np.round(weights / np.abs(weights).max() * 127).astype(np.int8)
    x = graph.input("x", [1, 1, weights.shape[1]])
    if op_type == "DequantizeLinear":
        return graph.model(graph.Conv(x, graph.DequantizeLinear(integers[:, None], 1 / 127)))
    quantized, _, zero_point = graph.DynamicQuantizeLinear(x, outputs=3)
    shifted = (integers.astype(int) + 128).astype(np.uint8)
    shifted = shifted.T if op_type == "MatMulInteger" else shifted[:, None]
    product = getattr(graph, op_type)(quantized, shifted, zero_point, np.uint8(128))
    return graph.model(graph.Cast(product, to=1))


@pytest.mark.parametrize("op_type", ["DequantizeLinear", "ConvInteger", "MatMulInteger"])
@pytest.mark.parametrize("layout", ["stacked", "interleaved", "imaginary"])
def test_quantized_basis_is_reported_and_kept(op_type, layout):
    basis = make_basis(128, tap_count=100)
    model = build_quantized_layer(
        op_type, basis[1] if layout == "imaginary" else merge_parts(basis, layout)
    )
    conversion = fftconvert.convert(model, check=False)
    (note,) = conversion.inspection.notes
    assert "quantized DFT of about length 128" in note and conversion.model == model


@pytest.mark.parametrize(
    "weights",
    [make_noise(130, 128), np.cos(np.outer(np.arange(80), np.arange(80) + 0.5) * np.pi / 80)],
)
def test_other_quantized_weights_are_not_reported(weights):
    model = build_quantized_layer("DequantizeLinear", weights)
    assert not fftconvert.convert(model, check=False).inspection.notes
