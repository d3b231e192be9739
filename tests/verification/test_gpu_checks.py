"""The results of the kernels and engine stages, with mocks for the GPU."""

import re

import numpy as np
import pytest

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.engine.builder import BuildRejectedError
from fftconvert.engine.distribution import RTX, TensorRTDistribution
from fftconvert.graph.io import load_model
from fftconvert.graph.plugin_nodes import read_definition
from fftconvert.verification.checks import kernels, pipeline
from fftconvert.verification.checks.inner_stages import find_hidden_stages, lower_to_pipeline
from fftconvert.verification.checks.kernel_noise import KernelNoise
from fftconvert.verification.graph_diff.model_index import ModelIndex
from fftconvert.verification.noise_models import Tf32Noise
from fftconvert.verification.runners.base import RunResult
from fftconvert_plugins.ir.interpreter import run_pipeline
from fftconvert_plugins.ir.stages import Transform

from ..support import ROOT, compute_relative_error, convert_unchecked, make_noise, run_model
from .test_injected_faults import build_spectrogram


def make_fp32_kernel(core_error=0.0, gain=1.0):
    """Return a mock kernel whose error is relative to each row's RMS, and that flushes below it."""

    def run_kernel(definition, inputs, *, lengths_vary):
        node = lower_to_pipeline(definition, inputs)

        def perturb_stage(index, result):
            if not isinstance(node.stages[index], Transform):
                return result
            amplitude = np.sqrt(
                np.square(abs(result)).mean(node.stages[index].axes, keepdims=True) / 2
            )
            error = np.random.default_rng(99).standard_normal((*result.shape, 2)) @ [1, 1j]
            error = error if np.iscomplexobj(result) else error.real
            return np.where(
                abs(result) < 1e-7 * amplitude, 0, result + (3e-7 + core_error) * amplitude * error
            )

        results = run_pipeline(
            node, inputs, definition.validate_shapes([x.shape for x in inputs]), perturb_stage
        )
        factor = gain if find_hidden_stages(node) else 1
        return [(y * factor).astype(t.dtype) for y, t in zip(results, node.outputs, strict=True)]

    return run_kernel


@pytest.fixture(autouse=True)
def mock_gpu(monkeypatch):
    monkeypatch.setattr(pipeline, "get_gpu_name", lambda: "a mock GPU")


@pytest.mark.parametrize("tail", ["spectrum", "log-mel", "log"])
@pytest.mark.parametrize(
    ("fault", "status"),
    [({}, "passed"), ({"core_error": 2e-5}, "failed"), ({"gain": 1.00002}, None)],
)
def test_kernel_tolerance_is_independent_of_fused_tail(tail, fault, status, monkeypatch):
    monkeypatch.setattr(kernels, "run_kernel", make_fp32_kernel(**fault))
    model = build_spectrogram(tail=tail, sample_count=6000)
    stage = fftconvert.check(model, target="fused", skip=["build", "engine"]).stage("kernels")
    assert stage.status == (status or ("passed" if tail == "spectrum" else "failed")), stage.detail


def check_engine(tail, monkeypatch, tmp_path):
    model = build_spectrogram(tail=tail, sample_count=6000)
    native = convert_unchecked(model, "native")

    class Engine:
        def __init__(self, path):
            self.inputs = ["x"]

        def run(self, feeds):
            return {native.graph.output[0].name: run_model(native, **feeds)[0]}

    monkeypatch.setattr(pipeline, "Engine", Engine)
    (path := tmp_path / "engine").touch()
    return fftconvert.check(model, native, engine=path).stage("engine")


def test_summary_shows_the_unwidened_limit(monkeypatch, tmp_path):
    stage = check_engine("log", monkeypatch, tmp_path)
    assert stage.status == "passed" and "more where the model amplifies" in stage.detail
    assert float(re.search(r"of (\S+) allowed", stage.detail)[1]) < 1e-3


@pytest.mark.parametrize(
    ("fault", "status", "expected_detail"),
    [
        (1.0, "passed", "the whole as a chain: 1 value"),
        (1.01, "failed", "as a chain, 'v"),
        ("Det", "passed", "not run as a chain: refused"),
        ("FusedSpectral", "failed", "cannot run: refused"),
    ],
)
def test_partitioned_run_replaces_plugin_engine(fault, status, expected_detail, monkeypatch):
    class PartitionedRunner:
        def __init__(self, model, profile):
            self.model, self.inputs = model.proto, ["x"]

        def run(self, feeds):
            if isinstance(fault, str):
                error = BuildRejectedError("refused.")
                error.operator = fault
                raise error
            return {self.model.graph.output[0].name: run_model(self.model, **feeds)[0] * fault}

    monkeypatch.setattr("fftconvert.engine.partitioned_runner.PartitionedRunner", PartitionedRunner)
    monkeypatch.setattr(kernels, "run_kernel", make_fp32_kernel())
    monkeypatch.setattr(pipeline, "find_distribution", lambda: TensorRTDistribution(RTX, "1.6.1"))
    result = fftconvert.check(build_spectrogram(sample_count=600), target="fused", skip=["build"])
    assert (
        result.stage("kernels").status == status
        and expected_detail in result.stage("kernels").detail
    )
    assert result.stage("engine").status == "skipped"


def test_product_in_new_layout_gets_tf32_tolerance(monkeypatch):
    class PartitionedRunner:
        def __init__(self, model, profile):
            self.model, self.inputs = model.proto, ["audio"]

        def run(self, feeds):
            return {self.model.graph.output[0].name: run_model(self.model, **feeds)[0] * 1.0003}

    monkeypatch.setattr("fftconvert.engine.partitioned_runner.PartitionedRunner", PartitionedRunner)
    monkeypatch.setattr(
        kernels, "run_kernel", lambda node, inputs, lengths_vary: node.evaluate(inputs)
    )
    monkeypatch.setattr(pipeline, "find_distribution", lambda: TensorRTDistribution(RTX, "1.6.1"))
    result = fftconvert.check(ROOT / "models/log_mel.onnx", shapes="audio:1x1600", skip=["build"])
    assert result.passed and "the whole as a chain" in result.stage("kernels").detail


@pytest.mark.parametrize(("gain", "status"), [(1, "passed"), (1.5, "failed")])
def test_engine_tolerance_includes_tf32_rounding_error(gain, status, monkeypatch):
    weights = np.float32([[1.0003], [-1]])

    def build_model(weights):
        """Two large terms nearly cancel, and their residual is amplified."""
        graph = Graph()
        level = graph.ReduceL2(graph.rfft(graph.input("x", [2, 64]), 1), [-1])
        residual = graph.MatMul(graph.Concat(level, level, axis=-1), weights)
        return graph.model(graph.Add(graph.Mul(residual, 100.0), level))

    class PartitionedRunner:
        def __init__(self, model, profile):
            self.inputs = ["x"]

        def run(self, feeds):
            rounded = build_model(weights.astype(np.float16).astype(np.float32))
            return {rounded.graph.output[0].name: run_model(rounded, **feeds)[0] * gain}

    monkeypatch.setattr("fftconvert.engine.partitioned_runner.PartitionedRunner", PartitionedRunner)
    monkeypatch.setattr(kernels, "run_kernel", make_fp32_kernel())
    monkeypatch.setattr(pipeline, "find_distribution", lambda: TensorRTDistribution(RTX, "1.6.1"))
    result = fftconvert.check(build_model(weights), target="fused", skip=["build"])
    assert result.stage("kernels").status == status, result.stage("kernels").detail


def test_tf32_noise_rounds_operands_in_subgraphs():
    graph, branch = Graph(), Graph(prefix="inner")
    x, weights = graph.input("x", [5, 7]), make_noise(7, 3, seed=1)
    body = branch.body(product := branch.MatMul(x, weights))
    model = graph.model(graph.If(np.array(True), then_branch=body, else_branch=body), graph.Neg(x))
    signal = make_noise(5, 7)
    runs = Tf32Noise(ModelIndex(load_model(model)), {product}).generate_runs(
        {"x": signal}, RunResult()
    )
    for noisy_run, rounding in zip(runs, (np.trunc, np.round), strict=True):
        a, b = (np.ldexp(rounding(m * 2**11), e - 11) for m, e in map(np.frexp, (signal, weights)))
        actual, untouched = noisy_run.outputs.values()
        assert (
            compute_relative_error(actual, a @ b)
            < 1e-6
            < compute_relative_error(actual, signal @ weights)
        )
        assert (untouched == -signal).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_kernel_noise_covers_sum_of_either_sign(sign):
    graph = Graph()
    z = graph.rfft(graph.input("x", [2, 25, 8]), 2)
    level = graph.ReduceL2(z, [-1], keepdims=0)
    model = convert_unchecked(graph.model(graph.ReduceSum(level, [1])), "fused")
    node = read_definition(model.graph.node[-1])[0]
    # Terms whose norm is five times their sum.
    terms = np.ones((2, 25, 5)) * sign * (-1.0) ** np.arange(25)[:, None]
    (exact,) = node.evaluate([terms])
    noise_model = KernelNoise(node, lambda outputs: RunResult({"y": outputs[0]}))
    runs = noise_model.generate_runs({"x": terms}, RunResult({"y": exact}))
    deviations = [abs(noisy_run.outputs["y"] - exact).max() for noisy_run in runs]
    assert 1e-6 < max(deviations) < 1e-5
