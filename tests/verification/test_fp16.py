"""--fp16: which nodes are converted, and how the check compares the result."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import fftconvert
from benchmarks.graphs import Graph
from fftconvert import ResultsDiffer

from ..support import (
    CPU,
    TARGETS,
    compute_relative_error,
    convert_unchecked,
    make_noise,
    run_cli,
    run_model,
)

FRAME_LENGTH = 1024


def make_weights(*shape, seed=0):
    return make_noise(*shape, seed=seed) / np.sqrt(shape[0])


def emit_log_mel(graph):
    audio = graph.Unsqueeze(graph.input("audio", ["batch", 4 * FRAME_LENGTH]), [-1])
    power = graph.ReduceSumSquare(
        graph.STFT(audio, 256, np.hanning(FRAME_LENGTH)), [-1], keepdims=0
    )
    bank = np.maximum(0, 1 - np.abs(np.arange(FRAME_LENGTH // 2 + 1)[:, None] / 32 - np.arange(16)))
    return graph.Log(graph.Max(graph.MatMul(power, bank), 1e-3))


def build_classifier(gain=1.0):
    graph = Graph()
    hidden = graph.Relu(graph.Conv(emit_log_mel(graph), make_weights(32, 13, 3) * gain))
    return graph.model(
        graph.MatMul(graph.Tanh(graph.Mul(hidden, 0.1)), make_weights(14, 8, seed=1))
    )


def get_fp16_weight_shapes(model):
    tensors = model.graph.initializer
    return {tuple(t.dims) for t in tensors if t.data_type == TensorProto.FLOAT16 and t.dims}


@pytest.mark.parametrize("target", TARGETS)
def test_network_becomes_fp16_without_spectrum_overflow(target):
    feeds = {"audio": np.sin(0.3 * np.arange(4 * FRAME_LENGTH, dtype=np.float32))[None] * 32767}
    feeds["audio"] += 300 * make_noise(1, 4 * FRAME_LENGTH)
    conversion = fftconvert.convert(
        build_classifier(), target=target, fp16=True, inputs=feeds, **CPU
    )
    assert get_fp16_weight_shapes(conversion.model) == {(32, 13, 3), (14, 8)}
    interface = (*conversion.model.graph.input, *conversion.model.graph.output)
    assert {value.type.tensor_type.elem_type for value in interface} == {TensorProto.FLOAT}
    comparisons = conversion.check.stage("graph").comparisons
    (output,) = (comparison for comparison in comparisons if comparison.is_output)
    assert 1e-5 < output.error < output.allowed and output.allowed in (1e-2, 1e-1)
    assert min(comparison.allowed for comparison in comparisons) == 1e-5
    assert convert_unchecked(conversion.model, target, fp16=True) == conversion.model


@pytest.mark.parametrize(("phases", "taps"), [(1, 2), (2, 24)])
def test_filter_before_transform_stays_fp32(phases, taps):
    graph = Graph()
    y = graph.Conv(graph.input("x", [2, 1, 400]), make_weights(phases, 1, taps), strides=[phases])
    y = graph.Reshape(graph.Transpose(y, perm=[0, 2, 1]), [2, -1, 1])
    y = graph.Log(
        graph.Add(graph.ReduceSumSquare(graph.STFT(y, 32, np.hanning(64)), [-1], keepdims=0), 1e-6)
    )
    conversion = fftconvert.convert(
        graph.model(graph.MatMul(y, make_weights(33, 8))), fp16=True, **CPU
    )
    assert get_fp16_weight_shapes(conversion.model) == {(33, 8)}


def test_round_trip_with_shared_external_weights_converts(tmp_path):
    graph = Graph()
    shared = graph.constant(make_weights(64, 64))
    x = graph.MatMul(graph.MatMul(graph.input("x", ["batch", 4, 64]), shared), make_weights(64, 48))
    mixed = graph.Einsum(graph.rfft(x, 2), make_weights(4, 4), equation="bcfp,cd->bdfp")
    y = graph.MatMul(graph.irfft(mixed, 2, 48), graph.Transpose(make_weights(64, 48, seed=1)))
    model = graph.model(graph.Add(y, graph.ReduceMean(shared, [0])), x)
    onnx.save(model, tmp_path / "a.onnx", save_as_external_data=True, size_threshold=200)
    (tmp_path / "fftconvert.toml").write_text('[defaults]\nfp16 = true\nskip = ["build"]')
    result = run_cli("convert", tmp_path / "a.onnx", "-o", tmp_path / "out/b.onnx")
    assert result.exit_code == 0 and "in half precision" in result.stdout, result.output
    assert get_fp16_weight_shapes(onnx.load(tmp_path / "out/b.onnx")) == {(64, 48)}
    # The model records that it is mixed-precision, so the check needs no flag.
    assert fftconvert.check(tmp_path / "a.onnx", tmp_path / "out/b.onnx", **CPU).passed


@pytest.mark.parametrize("target", TARGETS)
def test_transform_reads_rounded_layer_output(target):
    graph = Graph()
    spectrum = graph.Conv(
        graph.input("x", [2, 3, 33, 2]), make_weights(4, 3, 3, 1), pads=[1, 0, 1, 0]
    )
    conversion = fftconvert.convert(
        graph.model(graph.irfft(spectrum, 2)), target=target, fp16=True, **CPU
    )
    assert get_fp16_weight_shapes(conversion.model) == {(4, 3, 3, 1)}


def test_overflow_is_reported_although_output_hides_it(tmp_path):
    model = build_classifier(gain=3e4)
    product = next(node for node in model.graph.node if node.op_type == "Conv")
    x = {"audio": make_noise(1, 4 * FRAME_LENGTH)}
    assert (
        compute_relative_error(
            run_model(convert_unchecked(model, fp16=True), **x)[0], run_model(model, **x)[0]
        )
        < 1e-2
    )
    message = f"'{product.output[0]}' of node '{product.name}' overflows"
    with pytest.raises(ResultsDiffer, match=message):
        fftconvert.convert(model, tmp_path / "a.onnx", fp16=True, **CPU)
    assert not (tmp_path / "a.onnx").exists()


def build_network_with_offsets(*layer_indices):
    """After each layer in `layer_indices`, a large offset is added and subtracted again."""
    graph = Graph()
    hidden = graph.Mul(emit_log_mel(graph), 0.1)
    for index in range(6):
        hidden = graph.MatMul(hidden, make_weights(16, 16, seed=index))
        if index in layer_indices:
            hidden = graph.Sub(graph.Add(hidden, 4096.0), 4096.0)
    model = graph.model(hidden)
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}[{index}]"
    return model, [node.name for node in model.graph.node if node.op_type in ("Add", "Sub")]


def test_intermediates_are_rounded():
    model, _ = build_network_with_offsets(2)
    check = fftconvert.check(model, convert_unchecked(model, fp16=True), **CPU)
    detail = check.stage("graph").detail
    assert not check.passed and "errs by" in detail and "--keep-fp32" in detail


@pytest.mark.parametrize("layer_indices", [(0,), (5,), (1, 4)])
def test_search_keeps_only_inaccurate_nodes_in_fp32(layer_indices):
    model, expected = build_network_with_offsets(*layer_indices)
    conversion = fftconvert.convert(model, fp16=True, **CPU)
    assert conversion.inspection.fp32_nodes == expected
    assert any(", ".join(expected) in note for note in conversion.inspection.notes)
    assert conversion.model == convert_unchecked(model, fp16=True, keep_fp32=expected)
    assert fftconvert.check(model, conversion.model, **CPU).passed


def test_check_without_converted_model_searches_too():
    assert fftconvert.check(build_network_with_offsets(2)[0], fp16=True, **CPU).passed


def test_search_does_not_keep_whole_model_in_fp32():
    with pytest.raises(ResultsDiffer, match="errs by"):
        fftconvert.convert(build_network_with_offsets()[0], fp16=True, tolerance=1e-5, **CPU)


def test_keep_fp32_takes_globs_from_flags_and_config(tmp_path):
    model, expected = build_network_with_offsets(3)
    onnx.save(model, source := tmp_path / "a.onnx")
    arguments = "convert", source, "-o", tmp_path / "b.onnx", "--fp16", "--no-check"
    result = run_cli(*arguments, "--keep-fp32", "Add*", "--keep-fp32", expected[1])
    assert f"kept 2 nodes in fp32: {', '.join(expected)}" in result.stdout, result.output
    (tmp_path / "fftconvert.toml").write_text('[defaults]\nkeep-fp32 = "Sub*"')
    assert f"kept 1 node in fp32: {expected[1]}" in run_cli(*arguments).stdout


@pytest.mark.parametrize(("fp16", "message"), [(True, "No node"), (False, "needs that flag")])
def test_ineffective_keep_fp32_is_refused(fp16, message):
    with pytest.raises(fftconvert.UsageError, match=message):
        convert_unchecked(build_classifier(), fp16=fp16, keep_fp32="decoder*")


def test_cancelling_output_keeps_tolerance_of_noise_case():
    graph, balanced = Graph(), make_weights(64, 8)
    balanced -= balanced.mean(0)
    y = graph.MatMul(graph.input("x", [4, 64]), balanced)
    assert fftconvert.convert(graph.model(y), fp16=True, **CPU).check.passed


def test_normalization_masks_and_positions_keep_their_range():
    graph = Graph()
    hidden = graph.MatMul(emit_log_mel(graph), make_weights(16, 13) * 200)
    rms = graph.Sqrt(graph.Add(graph.ReduceMean(graph.Pow(hidden, 2.0), [-1]), 1e-12))
    positions = graph.Sin(graph.Add(graph.Range(0.0, 13.0, 1.0), 5000.0))
    mask = graph.Mul(np.triu(np.ones((13, 13)), 1), float(np.finfo(np.float32).min))
    scores = graph.Add(graph.Add(graph.Div(hidden, rms), positions), mask)
    model = graph.model(graph.MatMul(graph.Softmax(scores), make_weights(13, 4)))
    assert get_fp16_weight_shapes(fftconvert.convert(model, fp16=True, **CPU).model) == {
        (16, 13),
        (13, 4),
    }


def test_transform_keeps_fp32_tolerance():
    conversion = convert_unchecked(build_classifier(), "native", fp16=True)
    tables = (t for t in conversion.graph.initializer if t.name.startswith("fftconvert/"))
    table = max((t for t in tables if t.data_type == TensorProto.FLOAT), key=lambda t: t.ByteSize())
    table.raw_data = (onnx.numpy_helper.to_array(table) * np.float32(1.0005)).tobytes()
    detail = fftconvert.check(build_classifier(), conversion, **CPU).stage("graph").detail
    assert "STFT" in detail and "errs by 0.0005" in detail


def test_model_without_layers_stays_fp32_with_note():
    graph = Graph()
    conversion = fftconvert.convert(graph.model(emit_log_mel(graph)), fp16=True, check=False)
    assert (
        not get_fp16_weight_shapes(conversion.model)
        and "no fp32 layer" in conversion.inspection.notes[0]
    )
