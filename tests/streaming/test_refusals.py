"""What cannot be streamed is refused, with the operator and the reason."""

import json

import onnx
import pytest
import soundfile

import fftconvert

from ..support import make_noise, run_cli
from .support import END, GraphBuilder, add_recurrence, make_mask_estimator


def add_time_recurrence(graph, direction):
    return add_recurrence(
        graph, "GRU", graph.Transpose("x", perm=[2, 0, 1]), 2, 2, direction=direction
    )


@pytest.mark.parametrize(
    ("add_result", "message"),
    [
        (
            lambda g: g.Sub("x", g.ReduceMean("x", [2])),
            "ReduceMean node 'ReduceMean0' .* whole clip",
        ),
        (lambda g: g.Softmax("x"), "Softmax .* whole clip"),
        (lambda g: g.InstanceNormalization("x", [1.0, 1.0], [0.0, 0.0]), "Instance.* whole clip"),
        (lambda g: g.MatMul(g.Transpose("x", perm=[0, 2, 1]), "x"), "MatMul .* whole clip"),
        (lambda g: g.DFT(g.Unsqueeze("x", [3])), "DFT .* whole clip"),
        (lambda g: add_time_recurrence(g, "bidirectional"), "GRU .* bidirectional along time"),
        (lambda g: add_time_recurrence(g, "reverse"), "GRU .* reverse along time"),
        (lambda g: g.CumSum("x", 2, reverse=1), "CumSum .* end of the clip"),
        (lambda g: g.Slice("x", [-1], [-END], [2], [-1]), "Slice .* reverses time"),
        (lambda g: g.Slice("x", [-4], [END], [2]), "Slice .* end of the clip"),
        (lambda g: g.Slice("x", [0], g.Div(g.get_extent("x", 2), [2]), [2]), "Slice .* its length"),
        (lambda g: g.Gather("x", -1, axis=2), "Gather .* end of the clip"),
        (lambda g: g.Pad("x", [0, 0, 2, 0, 0, 0], mode="wrap"), "Pad .* 'wrap'"),
        (lambda g: g.Concat("x", "x", axis=2), "Concat .* one whole clip to another"),
        (lambda g: g.Reshape("x", [0, 2, 2, -1]), "Reshape .* distant times"),
        (lambda g: g.Flatten("x"), "no time axis of its own"),
        (lambda g: g.Div("x", g.Cast(g.get_extent("x", 2), to=1)), "Shape .* length of the clip"),
        (lambda g: g.Sub("x", g.ReduceMean("x", [0])), "ReduceMean .* rows of the batch"),
        (lambda g: g.Add("x", g.RandomNormalLike("x")), "RandomNormalLike .* random numbers"),
        (lambda g: g.Resize("x", "", [1.0, 1.0, 2.0], mode="linear"), "Resize .* repeating"),
        (lambda g: g.MeanVarianceNormalization("x"), "MeanVariance.* no streaming rule"),
        (
            lambda g: g.Conv("x", g.make_weights(2, 2, 3), strides=[2], auto_pad="SAME_LOWER"),
            "Conv .* depends on the clip's length",
        ),
    ],
)
def test_an_operator_that_needs_the_whole_clip_is_named(add_result, message):
    graph = GraphBuilder(["batch", 2, "time"])
    with pytest.raises(fftconvert.ConversionError, match=message):
        fftconvert.stream(graph.build_model(add_result(graph)), axis="x:2", chunk=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": "x:1"}, "Give the time axis and the chunk size"),
        ({"axis": "x:1", "chunk": 0}, "from 1 to"),
        ({"axis": "x:1", "chunk": 8.0}, "must be an integer"),
        ({"axis": "x:1", "chunk": 20}, "multiple of 8, such as 16 or 24"),
        ({"axis": "x:1", "chunk": 3}, "such as 8\\."),
        ({"axis": "1", "chunk": 8}, "INPUT:AXIS"),
        ({"axis": "y:1", "chunk": 8}, "no input 'y'"),
        ({"axis": "x:2", "chunk": 8}, "no axis '2'"),
        ({"axis": "x:0,x:1", "chunk": 8}, "two time axes"),
        ({"axis": "x:1", "chunk": 8, "target": "fused"}, "no option 'target'"),
    ],
)
def test_invalid_options_are_usage_errors(options, message):
    with pytest.raises(fftconvert.UsageError, match=message):
        fftconvert.stream(make_mask_estimator(), **options)


def test_the_command_reports_and_writes_only_a_checked_model(tmp_path):
    onnx.save(make_mask_estimator(), offline := tmp_path / "offline.onnx")
    soundfile.write(speech := tmp_path / "speech.wav", make_noise(1001) / 8, 16000)
    (tmp_path / "fftconvert.toml").write_text('[defaults]\naxis = "x:1"\nchunk = 16\n')
    output = tmp_path / "streaming.onnx"
    report = tmp_path / "report.json"
    result = run_cli("stream", offline, "-o", output, "--input", f"x={speech}", "--json", report)
    assert result.exit_code == 0 and "latency  40 samples" in result.output, result.output
    assert json.loads(report.read_text())["models"][0]["stream"]["delay"] == {"y": 24}
    skips = "--skip", "build", "--skip", "engine"
    result = run_cli("check", output, "--input", f"x={speech}", *skips)
    assert result.exit_code == 0 and f"65 chunks of x={speech}" in result.output, result.output
    assert run_cli("check", offline, "--converted", output).exit_code == 0
    assert run_cli("stream", output, "-o", tmp_path / "again.onnx").exit_code == 2
    assert run_cli("stream", offline, "-o", offline).exit_code == 2

    graph = GraphBuilder(["batch", "samples"])
    onnx.save(graph.build_model(graph.Softmax("x")), offline)
    result = run_cli("stream", offline, "-o", refused := tmp_path / "refused.onnx")
    assert result.exit_code == 3 and "Softmax0" in result.output and not refused.exists()


def test_a_fixed_length_streams_unless_the_graph_uses_it():
    graph = GraphBuilder([1, 64])
    assert fftconvert.stream(
        graph.build_model(graph.CumSum("x", 1)), axis="x:1", chunk=4
    ).check.passed
    with pytest.raises(fftconvert.ConversionError, match=r"Reshape .* dynamic time axis"):
        fftconvert.stream(graph.build_model(graph.Reshape("x", [1, 1, 64])), axis="x:1", chunk=4)
