"""Whole audio models stream at several chunk sizes, and then convert like any other model."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import fftconvert
from fftconvert.graph.io import load_model
from fftconvert.verification.runners.executor import Executor, Hooks
from fftconvert.verification.runners.plugin_evaluator import PluginEvaluator

from ..passes.fusion.test_fusion_properties import make_kernel_plugin
from ..plugins import host
from ..support import (
    CORPUS,
    CPU,
    TARGETS,
    compute_relative_error,
    list_operators,
    make_noise,
    run_model,
)
from .support import (
    END,
    GraphBuilder,
    add_istft,
    add_recurrence,
    add_stft,
    assert_streams,
    make_mask_estimator,
    make_window,
    read_stream_metadata,
)


def add_log_mel(graph, spectrum, bin_count):
    power = graph.ReduceSumSquare(spectrum, [-1], keepdims=0)
    return graph.Log(graph.Add(graph.MatMul(power, np.abs(graph.make_weights(bin_count, 5))), 1e-3))


def make_kaldi_filter_bank():
    """Frames of 25 every 10 samples; each loses its mean, and is pre-emphasized on its own."""
    graph = GraphBuilder(["batch", "samples"])
    limit = graph.Sub(graph.Squeeze(graph.get_extent("x", 1), [0]), 24)
    indices = graph.Add(graph.Unsqueeze(graph.Range(0, limit, 10), [1]), list(range(25)))
    frames = graph.Gather("x", indices, axis=1)
    frames = graph.Sub(frames, graph.ReduceMean(frames, [2]))
    previous = graph.Slice(graph.Pad(frames, [0, 0, 1, 0, 0, 0], mode="edge"), [0], [-1], [2])
    frames = graph.Mul(graph.Sub(frames, graph.Mul(previous, 0.97)), make_window(25) ** 0.85)
    spectrum = graph.DFT(graph.Unsqueeze(frames, [3]), 32, 2, onesided=1)
    return graph.build_model(add_log_mel(graph, spectrum, 17))


def make_preemphasized_log_mel():
    graph = GraphBuilder(["batch", "samples"])
    rest = graph.Sub(
        graph.Slice("x", [1], [END], [1]), graph.Mul(graph.Slice("x", [0], [-1], [1]), 0.97)
    )
    signal = graph.Concat(graph.Slice("x", [0], [1], [1]), rest, axis=1)
    return graph.build_model(add_log_mel(graph, add_stft(graph, signal, 32, 10), 17))


def make_vocoder_head():
    graph = GraphBuilder(["batch", "frames", 4])
    hidden = graph.Conv(
        graph.Transpose("x", perm=[0, 2, 1]), graph.make_weights(34, 4, 7), pads=[6, 0]
    )
    hidden = graph.Unsqueeze(graph.Transpose(hidden, perm=[0, 2, 1]), [3])
    magnitude, phase = graph.Split(hidden, axis=2, num_outputs=2, output_count=2)
    spectrum = graph.Mul(
        graph.Exp(magnitude), graph.Concat(graph.Cos(phase), graph.Sin(phase), axis=3)
    )
    return graph.build_model(add_istft(graph, spectrum, 32, 8, crop=12))


MODELS = {
    make_mask_estimator: 8,
    make_kaldi_filter_bank: 10,
    make_preemphasized_log_mel: 10,
    make_vocoder_head: 1,
}


@pytest.mark.parametrize("make_model", MODELS)
@pytest.mark.parametrize(("frame_count", "target"), list(zip((1, 2, 7), TARGETS, strict=True)))
def test_models_stream_and_convert(make_model, frame_count, target):
    streaming = assert_streams(make_model(), 1, MODELS[make_model] * frame_count, 1).model
    conversion = fftconvert.convert(streaming, target=target, **CPU)
    assert {"DFT", "STFT", "Col2Im"}.isdisjoint(list_operators(conversion.model))
    assert read_stream_metadata(conversion.model) == read_stream_metadata(streaming)
    assert any("chunks of noise" in case for case in conversion.check.inputs)


@pytest.mark.parametrize(
    ("name", "axis", "chunk"),
    [
        ("enhancer_op20_dyn", 1, 96),
        ("wild/vocos_same", 1, 1),
        ("wild/torchaudio_kaldi_fbank", 1, 160),
        ("wild/asteroid_legacy", 2, 64),
    ],
)
def test_real_exports_stream(name, axis, chunk):
    if not (path := CORPUS / f"{name}.onnx").exists():
        pytest.skip("needs the corpus")
    assert fftconvert.stream(path, axis={"x": axis}, chunk=chunk).check.passed


def make_round_trip(mode):
    graph = GraphBuilder(["batch", "samples"])
    spectrum = graph.Tanh(add_stft(graph, "x", 512, 256, mode))
    return graph.build_model(add_istft(graph, spectrum, 512, 256))


def test_the_metadata_and_the_summary_describe_the_stream():
    result = fftconvert.stream(make_round_trip("constant"), axis="x:samples", chunk=256)
    state = {name: f"{name}_next" for name in ("state_0_history", "state_1_overlap")}
    expected = {"format": 1, "chunk": 256, "delay": {"y": 256}, "state": state}
    assert read_stream_metadata(result.model) == expected
    assert (result.summary.latency, result.summary.state_bytes) == (512, 2 * 256 * 4)


@pytest.mark.parametrize(("mode", "chunk"), [("reflect", 256), (None, 256), ("reflect", 768)])
def test_a_round_trip_and_its_state_fuse_into_one_node(mode, chunk):
    streaming = fftconvert.stream(make_round_trip(mode), axis="x:1", chunk=chunk).model
    fused = fftconvert.convert(streaming, target="fused", check=False).model
    assert list_operators(fused) == ["FusedSpectral"]
    sizes = {x.name: x.type.tensor_type.shape.dim[1].dim_value for x in streaming.graph.input}
    feeds = {name: make_noise(3, size, seed=size + len(name)) for name, size in sizes.items()}
    feeds |= {name: np.float32([[0], [1], [0]]) for name in sizes if name.endswith("step")}
    plugin = make_kernel_plugin(PluginEvaluator(fused), host.run_on_cpu)
    results = Executor(load_model(fused)).run(feeds, Hooks(plugin))
    for result, expected in zip(results, run_model(streaming, **feeds), strict=True):
        assert compute_relative_error(result, expected) < 1e-5


@pytest.mark.parametrize(
    "shape", [["samples"], [1, "samples"], [2, "samples"], ["samples", "batch"]]
)
def test_any_batch_axis_streams(shape):
    graph = GraphBuilder(shape)
    axis = shape.index("samples")
    result = fftconvert.stream(
        graph.build_model(graph.CumSum("x", axis)), axis={"x": axis}, chunk=3
    )
    rows = result.model.graph.input[1].type.tensor_type.shape.dim[0]
    assert (rows.dim_param or rows.dim_value) == next((n for n in shape if n != "samples"), 1)


def test_static_rows_that_are_combined_form_one_stream():
    graph = GraphBuilder([2, "samples"])
    model = graph.build_model(graph.CumSum(graph.ReduceMean("x", [0]), 1))
    assert fftconvert.stream(model, axis="x:1", chunk=4).summary.state_bytes == 4


def test_two_signals_and_a_parameter_give_outputs_of_their_own_delays():
    graph = GraphBuilder(["batch", 1, "samples"])
    for name, shape in {"far": ["batch", 1, "samples"], "gain": ["batch", 1, 1]}.items():
        graph.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    echo = graph.Conv("far", graph.make_weights(1, 1, 9), auto_pad="SAME_UPPER")
    model = graph.build_model(graph.Sub("x", echo), graph.Mul("x", "gain"), graph.Neg("gain"))
    assert fftconvert.stream(model, axis=["x:2", "far:-1"], chunk=3).summary.delay == {
        "y": 4,
        "y1": 0,
    }


def test_a_recurrence_that_starts_within_a_chunk_adds_no_delay():
    graph = GraphBuilder(["steps", "batch", 2], opset=13)
    hidden = add_recurrence(graph, "LSTM", graph.Slice("x", [5], [END], [0]), 2, 3)
    assert fftconvert.stream(graph.build_model(hidden), axis="x:0", chunk=4).summary.delay == {
        "y": 5
    }


def add_slice_assignment(graph):
    """`x[:, 1] = tanh(x[:, 0])`, as PyTorch exports it."""
    moved = graph.Transpose("x", perm=[1, 0, 2])
    updates = graph.Tanh(graph.GatherND(moved, [[0]]))
    return graph.Transpose(graph.ScatterND(moved, [[1]], updates), perm=[1, 0, 2])


def add_stacked_slices(graph):
    """Frames of 5 samples every 2, with one strided Slice for each tap."""
    taps = (graph.Slice("x", [i], [i - 5], [2], [2]) for i in range(5))
    return graph.ReduceMax(
        graph.Concat(*(graph.Unsqueeze(x, [3]) for x in taps), axis=3), [3], keepdims=0
    )


def add_position_encoding(graph):
    length = graph.Squeeze(graph.get_extent("x", 2), [0])
    angles = graph.Mul(graph.Cast(graph.Range(0, length, 1), to=1), [[0.1], [0.3]])
    return graph.Add("x", graph.Sin(angles))


@pytest.mark.parametrize(
    "add_result",
    [
        add_slice_assignment,
        add_stacked_slices,
        add_position_encoding,
        lambda g: g.Sub("x", g.Slice("x", [3], [4], [2])),
        lambda g: g.Pad("x", [0, 1, 30, 0, 0, 0], mode="reflect"),
        lambda g: g.MaxPool("x", kernel_shape=[3], strides=[2], ceil_mode=1),
        lambda g: g.Conv("x", g.make_weights(2, 2, 2), dilations=[150], pads=[150, 0]),
    ],
)
def test_other_forms_stream(add_result):
    graph = GraphBuilder(["batch", 2, "time"])
    assert_streams(graph.build_model(add_result(graph)), 2, 2, 2, step_count=90)


def test_a_mask_by_each_row_s_length_streams():
    graph = GraphBuilder(["batch", "samples"])
    graph.inputs.append(helper.make_tensor_value_info("lengths", TensorProto.INT64, ["batch"]))
    indices = graph.Range(0, graph.Squeeze(graph.get_extent("x", 1), [0]), 1)
    is_valid = graph.Less(indices, graph.Unsqueeze("lengths", [1]))
    model = graph.build_model(graph.Where(is_valid, "x", 0.0))
    lengths = {"lengths": np.int64([21, 70])}
    assert fftconvert.stream(model, axis="x:1", chunk=4, input=lengths).check.passed
