"""Lowering emits the minimum of nodes, casts and constants."""

import numpy as np
import onnx
import pytest

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.graph.protos import get_attributes

from ..support import CPU, TARGETS, assert_check_passes, convert_unchecked, list_operators


def get_plugin_nodes(model):
    return [node for node in model.graph.node if node.op_type == "FFTPlugin"]


def test_plugin_node_has_nvidia_attributes():
    graph = Graph()
    model = convert_unchecked(graph.model(graph.irfft(graph.input("x", ["batch", 128, 2]), 1, 255)))
    (node,) = get_plugin_nodes(model)
    assert node.domain == "trt.plugins" and list_operators(model) == ["Mul", "FFTPlugin"]
    assert get_attributes(node) == {
        "inverse": 1,
        "onesided": 1,
        "ndims": 1,
        "plugin_version": b"1",
        "plugin_namespace": b"",
        "tensorrt_plugin_shape_input_indices": [1],
    }
    length = next(
        onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.name == node.input[1]
    )
    assert length.dtype == np.int64 and length.tolist() == [255]


def test_axes_merge_and_scales_cancel():
    graph = Graph()
    y = graph.input("x", ["batch", 6, "h", 10, 2])
    for axis in (3, 1, 2):
        extent = graph.Cast(graph.Shape(y, start=axis, end=axis + 1), to=1)
        y = graph.Mul(
            graph.DFT(graph.Mul(y, graph.Sqrt(extent)), "", axis, inverse=1), graph.Sqrt(extent)
        )
    model = assert_check_passes(graph.model(y), "plugin")
    assert (
        list_operators(model) == ["FFTPlugin"]
        and get_attributes(get_plugin_nodes(model)[0])["ndims"] == 3
    )


def test_transposes_cancel_within_and_between_matches():
    graph = Graph()
    y = graph.rfft(graph.Transpose(graph.input("x", ["batch", 3, 16]), perm=[0, 2, 1]), 1)
    y = graph.Transpose(graph.irfft(y, 1), perm=[0, 2, 1])
    assert list_operators(assert_check_passes(graph.model(y), "plugin")) == [
        "FFTPlugin",
        "Mul",
        "FFTPlugin",
    ]


@pytest.mark.parametrize("zeros", ["Concat", "Pad"])
def test_zero_imaginary_part_selects_a_real_transform(zeros):
    graph = Graph()
    x = graph.Unsqueeze(graph.input("x", ["batch", 5, 8]), [-1])
    z = (
        graph.Concat(x, graph.Expand(0.0, graph.Shape(x)), axis=-1)
        if zeros == "Concat"
        else graph.Pad(x, [0] * 7 + [1])
    )
    (node,) = get_plugin_nodes(
        assert_check_passes(graph.model(graph.DFT(graph.DFT(z, "", 2), "", 1)), "plugin")
    )
    assert (get_attributes(node)["onesided"], get_attributes(node)["ndims"]) == (1, 2)


@pytest.mark.parametrize(
    ("dtype", "n", "cast_count"), [(np.float16, 64, 0), (np.float16, 60, 2), (np.float64, 64, 2)]
)
def test_casts_are_inserted_only_for_unsupported_types(dtype, n, cast_count):
    graph = Graph(dtype)
    conversion = fftconvert.convert(
        graph.model(graph.rfft(graph.input("x", [2, n]), 1)), require=["build"]
    )
    assert list_operators(conversion.model).count("Cast") == cast_count
    assert conversion.inspection.decisions[0].notes == ["fp64 is narrowed to fp32"] * (
        dtype is np.float64
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("pattern", ["STFT", "Gather"])
def test_model_size_is_independent_of_signal_length(target, pattern):
    def build_model(samples):
        graph = Graph()
        x = graph.input("x", [1, samples])
        window = np.hanning(64)
        if pattern == "STFT":
            return graph.model(graph.STFT(x, 3, window))
        indices = np.arange(0, samples - 63, 3)[:, None] + np.arange(64)
        return graph.model(graph.rfft(graph.Mul(graph.Gather(x, indices, axis=1), window), 2))

    short = assert_check_passes(build_model(1000), target)
    long = convert_unchecked(build_model(100000), target)
    assert long.ByteSize() < short.ByteSize() + 200 and {"Gather", "Range"}.isdisjoint(
        list_operators(long)
    )


def build_torch_istft(n, hop, frames, window_is_input):
    """Build torch.istft as it is exported: one scatter for the frames, and one per tap."""
    graph = Graph()
    window = np.hanning(n + 2)[1:-1]
    spectrum = graph.input("x", [2, n // 2 + 1, frames, 2])
    window = graph.input("window", [n]) if window_is_input else graph.constant(window)
    signal = graph.Mul(graph.irfft(graph.Transpose(spectrum, perm=[0, 2, 1, 3]), 2, n), window)
    count = graph.Squeeze(graph.Shape(spectrum, start=2, end=3), [0])
    total = graph.Unsqueeze(graph.Add(graph.Mul(count, hop), n - hop), [0])
    zeros = graph.ConstantOfShape(graph.Concat(total, [2], axis=0))
    starts = graph.Unsqueeze(graph.Cast(graph.Mul(graph.Range(0, count, 1), hop), to=6), [1])
    indices = graph.Reshape(graph.Add(starts, np.arange(n, dtype=np.int32)), [-1, 1])
    y = graph.ScatterND(
        zeros, indices, graph.Transpose(graph.Reshape(signal, [2, -1])), reduction="add"
    )
    envelope = zeros
    squared = graph.Mul(window, window)
    for tap in range(n):
        weights = graph.Expand(
            graph.Gather(squared, tap), graph.Concat(graph.Unsqueeze(count, [0]), [2], axis=0)
        )
        envelope = graph.ScatterND(
            envelope, graph.Add(starts, np.int32(tap)), weights, reduction="add"
        )
    y, envelope = (graph.Slice(graph.Transpose(v), [n // 2], [-n // 2], [1]) for v in (y, envelope))
    return graph.model(graph.Div(y, envelope))


@pytest.mark.parametrize("window_is_input", [False, True])
@pytest.mark.parametrize("frames", [9, "frames"])
def test_torch_istft_is_lowered_to_few_nodes(frames, window_is_input):
    is_built = frames == "frames" and window_is_input
    check_options = {"require": ["build"]} if is_built else CPU
    model = build_torch_istft(64, 16, frames, window_is_input)
    conversion = fftconvert.convert(model, shapes="x:2x33x9x2", **check_options)
    assert len(conversion.model.graph.node) < 60
    assert any("int32 indices" in repair for repair in conversion.inspection.repairs)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("n", "hop", "pads", "channels"),
    [(8, 2, (0, 0), 1), (9, 4, (3, 1), 1), (4, 6, (0, 2), 3), (6, 6, (0, 0), 2)],
)
@pytest.mark.parametrize("column", [False, True])
def test_one_dimensional_col2im_is_replaced(target, n, hop, pads, channels, column):
    def order_axes(other_axis, signal_axis):
        return [signal_axis, other_axis] if column else [other_axis, signal_axis]

    graph = Graph()
    x = graph.input("x", ["batch", channels * n, 5])
    length = 4 * hop + n + 1 - sum(pads)
    y = graph.Col2Im(
        x,
        order_axes(1, length),
        order_axes(1, n),
        strides=order_axes(1, hop),
        pads=order_axes(0, pads[0]) + order_axes(0, pads[1]),
    )
    assert "Col2Im" not in list_operators(assert_check_passes(graph.model(y), target))


def test_inspect_reports_nodes_that_tensorrt_rejects():
    graph = Graph()
    y = graph.Det(graph.DFT(graph.input("x", [3, 2, 2])))
    inspection = fftconvert.inspect(graph.model(graph.Mystery(y, domain="example")))
    assert [(r.operator, r.fatal) for r in inspection.refusals] == [
        ("Det", False),
        ("Mystery", False),
    ]
    assert [decision.transform for decision in inspection.decisions] == ["fft 2"]


def test_an_axis_known_only_at_run_time_is_refused(tmp_path):
    graph = Graph()
    model = graph.model(
        graph.DFT(graph.input("x", [3, 4, 2]), "", graph.input("axis", [], np.int64))
    )
    with pytest.raises(
        fftconvert.ConversionError,
        match=r"DFT node 'DFT_v0' .* run time; export it with a constant axis",
    ):
        fftconvert.convert(model, tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())
