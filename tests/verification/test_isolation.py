"""The check passes only if each rewritten transform is compared on data that exposes faults."""

import os

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import fftconvert
from benchmarks.graphs import Graph
from benchmarks.signals import make_hann_window
from fftconvert.verification.inputs import sizes

from ..support import CPU, TARGETS, convert_unchecked, make_noise, run_cli
from .fault_injection import copy_model, find_transform_outputs, inject_gain, shuffle_names
from .test_injected_faults import build_spectrogram


def check_graph(original, model, **options):
    return fftconvert.check(original, model, **CPU, **options).stage("graph")


def assert_faults_are_caught(original, target, **options):
    model = convert_unchecked(original, target)
    for candidate in (model, shuffle_names(model)):
        assert check_graph(original, candidate, **options).status == "passed"
    values = list(find_transform_outputs(model))
    assert values
    for faulty in (inject_gain(model, value) for value in values):
        for candidate in (faulty, shuffle_names(faulty)):
            assert "errs by" in check_graph(original, candidate, **options).detail


@pytest.mark.parametrize("target", TARGETS)
def test_fault_in_untaken_branch_is_caught(target):
    graph, branches = Graph(), {}
    x, rate = graph.input("x", ["batch", "samples"]), graph.input("rate", [], np.int64)
    for name, n in (("then_branch", 64), ("else_branch", 32)):
        branch = Graph(prefix="inner")  # The two branches use the same value names.
        branches[name] = branch.body(
            branch.Tanh(branch.STFT(branch.Neg(x), 16, make_hann_window(n)))
        )
    model = graph.model(graph.If(graph.Equal(rate, 16000), **branches))
    assert check_graph(model, correct := convert_unchecked(model, target)).status == "passed"
    for name in branches:
        wrong = copy_model(model)
        (branch,) = (a.g for a in wrong.graph.node[-1].attribute if a.name == name)
        (window,) = (tensor for tensor in branch.initializer if tensor.dims)
        window.CopyFrom(
            numpy_helper.from_array(np.roll(make_hann_window(*window.dims), 1), window.name)
        )
        for candidate in (faulty := convert_unchecked(wrong, target), shuffle_names(faulty)):
            assert "errs by" in check_graph(model, candidate).detail
    assert check_graph(model, shuffle_names(correct)).status == "passed"


@pytest.mark.parametrize("trip_count", [0, 2])
def test_fault_in_loop_is_caught_at_any_trip_count(trip_count):
    graph, body = Graph(), Graph(prefix="inner")
    body.input("turn", [], np.int64)
    condition, state = body.input("going", [], bool), body.input("state", [2, 16, 2])
    body = body.body((body.Identity(condition), bool), body.Tanh(body.DFT(state, "", 1)))
    model = graph.model(graph.Loop(trip_count, "", graph.input("x", [2, 16, 2]), body=body))
    assert_faults_are_caught(model, "plugin")


@pytest.mark.parametrize("target", TARGETS)
def test_fault_is_caught_when_transform_receives_zeros(target):
    graph = Graph()
    x = graph.input("x", [2, 16])
    gated = graph.rfft(graph.Relu(graph.Sub(x, 100.0)), 1)
    assert_faults_are_caught(graph.model(graph.Tanh(gated), graph.Neg(x)), target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("tail", ["phase", "log-mel"])
def test_matching_does_not_need_names(target, tail):
    assert_faults_are_caught(build_spectrogram(tail=tail, sample_count=600), target)


def test_comparison_that_hides_faults_is_inconclusive():
    header = """<ir_version: 9, opset_import: ["" : 20]>
        g (float[2,8,2] x) => (float[2,8,2] y, float[2,8,2] z)"""
    body = "{{ zero = Constant<value_float=0.0>() t = {}(x) y = Mul(t, zero) z = Neg(x) }}"
    original, other = (onnx.parser.parse_model(header + body.format(op)) for op in ("DFT", "Abs"))
    stage = check_graph(original, other)
    assert stage.status == "skipped" and "would show a fault in node 't'" in stage.detail


def test_fused_transform_is_compared_before_its_logarithm():
    def build_model(window):
        graph = Graph()
        spectrum = graph.STFT(graph.input("x", [2, 600]), 12, window)
        power = graph.ReduceSumSquare(spectrum, [-1], keepdims=0)
        return graph.model(graph.Log(graph.Add(power, 1e4)))

    correct, wrong = make_hann_window(48), make_hann_window(48) * (1 + 1e-4 * make_noise(48))
    stage = check_graph(
        build_model(correct), shuffle_names(convert_unchecked(build_model(wrong), "fused"))
    )
    failed = [result.value for result in stage.comparisons if not result.passed]
    assert len(failed) == 1 and failed[0].endswith("(transform)")


@pytest.mark.parametrize("half_type", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("target", ["plugin", "fused"])
def test_fp16_elsewhere_does_not_raise_transform_tolerance(half_type, target):
    graph, element_type = Graph(), helper.np_dtype_to_tensor_dtype(np.dtype(half_type))
    spectrum = graph.rfft(graph.Cast(graph.input("x", [2, 64], half_type), to=1), 1)
    assert_faults_are_caught(
        graph.model((graph.Cast(spectrum, to=element_type), half_type)), target
    )


def build_dynamic_model(shape):
    graph = Graph()
    return graph.model(graph.rfft(graph.input("x", shape), 1))


def test_cases_cover_feasible_profile_shapes_and_a_prime(monkeypatch):
    monkeypatch.setattr(sizes, "MAX_VALUE_SIZE", 10_000)
    shapes = {"min_shapes": "x:1x16", "max_shapes": "x:64x4096"}
    result = fftconvert.check(build_dynamic_model(["batch", "n"]), **shapes, **CPU)
    assert {"constant at x:1x16", "noise at x:11x257"} < set(result.inputs)
    assert result.passed and "cannot run at x:64x4096" in result.notes[0]


def test_each_dynamic_axis_gets_two_extents():
    result = fftconvert.check(build_dynamic_model(["batch", "h", "w"]), **CPU)
    assert {"noise at x:2x48x48", "noise at x:3x63x65"} < set(result.inputs)


@pytest.mark.parametrize(
    "change",
    [
        lambda graph: graph.output.reverse(),
        lambda graph: graph.input.reverse(),
        lambda graph: setattr(graph.input[0].type.tensor_type.shape.dim[0], "dim_value", 2),
        lambda graph: setattr(graph.output[0].type.tensor_type.shape.dim[1], "dim_value", 7),
        lambda graph: setattr(graph.output[1].type.tensor_type, "elem_type", 10),
        lambda graph: graph.output.add(name="x"),
    ],
)
def test_changed_interface_fails(change):
    original = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 20]>
        g (float[B,8,2] x, float[3] z) => (float[B,8,2] y, float[3] w) { y = DFT(x) w = Neg(z) }""")
    change((model := convert_unchecked(original)).graph)
    stage = check_graph(original, model)
    assert stage.status == "failed" and "interface differs" in stage.detail


def expose_initializer(model, name):
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    model.graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
    return model


def test_input_with_default_may_become_constant():
    graph = Graph()
    hop, gain = graph.constant(4), graph.constant(2.0)
    model = graph.model(
        graph.Mul(graph.STFT(graph.input("x", [2, 64]), hop, make_hann_window(16)), gain)
    )
    model, x = expose_initializer(expose_initializer(model, hop), gain), make_noise(2, 64)
    assert fftconvert.check(model, inputs={"x": x, gain: 3.0, hop: 4}, **CPU).passed
    with pytest.raises(fftconvert.UsageError, match=f"fixes the input '{hop}'"):
        fftconvert.check(model, inputs={"x": x, hop: 8}, **CPU)
    stale = convert_unchecked(model)
    stale.graph.initializer.append(numpy_helper.from_array(np.array(4), hop))
    expose_initializer(stale, hop)
    stale.graph.input.sort(key=lambda value: ["x", hop, gain].index(value.name))
    assert "ignores it" in check_graph(model, stale).detail


def test_sparse_initializers_are_supported():
    graph = Graph()
    model = graph.model(graph.rfft(graph.Add(graph.input("x", [2, 8]), "bias"), 1))
    parts = (
        numpy_helper.from_array(make_noise(2), "bias"),
        numpy_helper.from_array(np.array([1, 5])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [8]))
    result = fftconvert.check(model, **CPU)
    assert result.passed and not result.notes


def test_unrelated_refused_node_fails_only_required_build(tmp_path):
    graph = Graph()
    model = graph.model(graph.Det(graph.rfft(graph.input("x", [3, 2]), 1)))
    onnx.save(model, path := tmp_path / "m.onnx")
    refused, convert = run_cli("check", path), ["convert", path, "-o", tmp_path / "o.onnx"]
    assert refused.exit_code == 3 and "--skip build" in refused.stderr
    assert run_cli("check", path, "--skip", "build").exit_code == 0
    assert run_cli(*convert, "--engine", tmp_path / "e").exit_code == 3
    assert os.listdir(tmp_path) == ["m.onnx"]
    written_result = run_cli(*convert)
    assert written_result.exit_code == 0 and "will not build" in written_result.stdout
    assert (tmp_path / "o.onnx").exists()


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
def test_thread_count_is_independent_of_transform_count():
    graph, counts = Graph(), []
    x = graph.input("x", [1, 8, 2])
    for _ in range(30):
        x = graph.Tanh(graph.DFT(x, "", 1))

    def record_thread_count(*_):
        counts.append(len(os.listdir("/proc/self/task")))

    record_thread_count()
    assert fftconvert.check(graph.model(x), progress=record_thread_count, **CPU).passed
    assert max(counts) <= counts[0] + 2


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("pthread_create failed, error 11")])
def test_resource_exhaustion_is_not_reported_as_difference(error, monkeypatch):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(onnxruntime, "InferenceSession", raise_error)
    with pytest.raises(fftconvert.ConversionError, match="ran out of"):
        fftconvert.check(build_dynamic_model([2, 8]), **CPU)


def test_weak_transform_is_compared_between_fused_nodes():
    graph = Graph()
    x = graph.input("x", [2, 32, 2])
    strong, weak = graph.irfft(x, 1, 63), graph.rfft(graph.Gather(x, 0, axis=2), 1, 124)
    model = graph.model(graph.Add(strong, graph.Gather(graph.Mul(weak, 1e-6), 0, axis=2)))
    correct = convert_unchecked(model, "fused")
    assert [node.op_type for node in correct.graph.node] == ["FusedSpectral"] * 2
    assert check_graph(model, correct).status == "passed"
    assert (
        "errs by"
        in check_graph(model, inject_gain(correct, correct.graph.node[0].output[0])).detail
    )


def test_weak_round_trip_with_negligible_imaginary_part_is_compared():
    def build_model(taps):
        graph = Graph()
        z = graph.DFT(graph.Unsqueeze(x := graph.input("x", [2, 32]), [-1]), "", 1)
        y = graph.DFT(graph.Mul(z, taps[:, None]), "", 1, inverse=1)
        return graph.model(graph.Add(x, graph.Mul(graph.Gather(y, 0, axis=2), 1e-6)))

    original, other = (build_model(abs(np.fft.fftfreq(32)) + level) for level in (0, 1e-3))
    assert check_graph(original, convert_unchecked(original, "fused")).status == "passed"
    assert "errs by" in check_graph(original, convert_unchecked(other, "fused")).detail


def build_weak_term(scale, bypass):
    """The plugin target changes the layout of all these nodes, so no inner value is matched."""
    graph = Graph()
    z = graph.STFT(graph.input("x", [2, 400]), 16, make_hann_window(64))
    real = graph.Gather(graph.Transpose(z, perm=[0, 2, 1, 3]), 0, axis=3)
    weak = graph.MatMul(make_noise(4, 33).astype(float) * scale, real)
    strong = (
        graph.input("y", [2, 4, 1]) if bypass else graph.MatMul(make_noise(4, 33, seed=1), real)
    )
    return graph.model(graph.Add(weak, strong))


@pytest.mark.parametrize("bypass", [False, True])
def test_fault_in_weak_product_is_caught(bypass):
    model = build_weak_term(1e-4, bypass)
    assert check_graph(model, convert_unchecked(model)).status == "passed"
    assert "errs by" in check_graph(model, convert_unchecked(build_weak_term(2e-4, bypass))).detail
