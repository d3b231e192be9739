"""Whole models on a GPU. With full TensorRT, plugin engines run end to end here too."""

import numpy as np
import onnx
import pytest

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.engine.distribution import find_distribution
from fftconvert_plugins.ops.base import to_pairs

from ..support import (
    ASR_SHAPES,
    CORPUS,
    MANIFEST,
    PREPROCESSORS,
    ROOT,
    TARGETS,
    compute_relative_error,
    get_corpus_profile,
    make_noise,
    run_cli,
)

pytestmark = pytest.mark.gpu
MODELS = [
    pytest.param(CORPUS / f"{name}.onnx", get_corpus_profile(name), id=name) for name in MANIFEST
]
MODELS += [pytest.param(path, ASR_SHAPES, id=path.stem) for path in PREPROCESSORS]
MODELS += [pytest.param(path, {}, id=path.stem) for path in sorted(ROOT.glob("models/*.onnx"))]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("path", "shapes"), MODELS)
def test_every_stage_that_can_run(path, shapes, target, record_property):
    stages = (
        ["build", "engine"] if target == "native" or find_distribution().supports_plugins else []
    )
    stages += ["kernels"] * (target != "native")
    result = fftconvert.check(path, target=target, require=stages, **shapes)
    record_property("stages", {stage.name.value: stage.detail for stage in result.stages})
    assert result.passed, [stage.detail for stage in result.stages]


@pytest.mark.parametrize(
    ("n", "precision", "bound"),
    [(65536, "accurate", 1e-5), (4099, "accurate", 1e-5), (400, "fast", 1e-3)],
)
def test_the_runner_on_a_native_engine(n, precision, bound, tmp_path):
    import cupy

    graph, path = Graph(), tmp_path / "fft.engine"
    model = graph.model(name := graph.rfft(graph.input("x", ["batch", n]), 1))
    shapes = {"min_shapes": f"x:1x{n}", "max_shapes": f"x:4x{n}"}
    fftconvert.convert(
        model, target="native", precision=precision, engine=path, require=["engine"], **shapes
    )
    engine, x = fftconvert.Engine(path), make_noise(3, n)
    expected = to_pairs(np.fft.rfft(x.astype(float)))
    assert compute_relative_error(engine.run({"x": x})[name], expected) < bound
    assert (
        compute_relative_error(
            cupy.asarray(engine.run({"x": cupy.asarray(x)})[name]).get(), expected
        )
        < bound
    )
    for inputs, message in [
        ({"x": make_noise(5, n)}, "cannot have the shape"),
        ({}, "missing"),
        ({"x": cupy.asarray(x)[:, ::2]}, "contiguous"),
    ]:
        with pytest.raises(fftconvert.UsageError, match=message):
            engine.run(inputs)


TWO_PROFILES = [
    {"min_shapes": "x:1x64", "opt_shapes": "x:2x256", "max_shapes": "x:8x300"},
    {"min_shapes": "x:1x400", "opt_shapes": "x:1x1024", "max_shapes": "x:2x2000"},
]


@pytest.mark.parametrize("target", TARGETS)
def test_the_check_runs_two_profiles(target):
    graph = Graph()
    x = graph.input("x", ["batch", "n"])
    model = graph.model(graph.rfft(x, 1, 128) if target == "native" else graph.rfft(x, 1))
    stages = ["engine"] if target == "native" else ["kernels"]
    result = fftconvert.check(model, target=target, profiles=TWO_PROFILES, require=stages)
    assert result.passed, [stage.detail for stage in result.stages]
    assert {"noise at x:8x300", "noise at x:2x2000"} <= set(result.inputs)


def test_a_packaged_engine_switches_between_two_profiles(tmp_path):
    graph = Graph()
    model = graph.model(name := graph.rfft(graph.input("x", ["batch", "n"]), 1, 64))
    package = fftconvert.package(
        model, tmp_path / "m", target="native", profiles=TWO_PROFILES, require=["engine"]
    )
    assert fftconvert.check(model, package.path, require=["engine"]).passed
    engine = fftconvert.Engine(package.build.path)
    for shape in [(8, 64), (2, 2000), (3, 300)]:
        x = make_noise(*shape)
        expected = to_pairs(np.fft.rfft(x.astype(float), 64))
        assert compute_relative_error(engine.run({"x": x})[name], expected) < 1e-5
    with pytest.raises(fftconvert.UsageError, match="None of the engine's profiles"):
        engine.run({"x": make_noise(8, 2000)})
    with pytest.raises(fftconvert.UsageError, match="cannot have the shape"):
        fftconvert.Engine(package.build.path, profile=1).run({"x": make_noise(8, 64)})


def make_pcm_model():
    return onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        g (int16[2, 256, 1] pcm, float gain) => (float[2, 129, 2] spectrum, float peak) {
            wide = Cast<to = 1>(pcm)
            signal = Mul(wide, gain)
            spectrum = DFT<onesided = 1>(signal)
            peak = ReduceMax<keepdims = 0>(spectrum)
        }""")


def test_an_int16_input_and_scalars_run_in_kernels_and_in_a_package(tmp_path):
    assert fftconvert.check(make_pcm_model(), target="fused", require=["kernels"]).passed
    package = fftconvert.package(make_pcm_model(), tmp_path / "m", target="native")
    assert package.check.stage("engine").status == "passed"


def test_an_engine_of_another_model_fails_the_check(tmp_path):
    def model(inverse):
        graph = Graph()
        return graph.model(graph.DFT(graph.input("x", [4, 64, 2]), inverse=inverse))

    fftconvert.convert(model(1), target="native", engine=tmp_path / "other.engine")
    assert (
        fftconvert.check(model(0), target="native", engine=tmp_path / "other.engine")
        .stage("engine")
        .status
        == "failed"
    )


def test_bench_times_every_target_and_the_original():
    result = run_cli("bench", ROOT / "models/log_mel.onnx", "--shapes", "audio:4x160000")
    print(result.output)
    assert result.exit_code == 0 and result.output.count(" us ") == 4


def test_bench_says_why_tensorrt_refuses_the_original(tmp_path):
    graph = Graph()
    onnx.save(graph.model(graph.rfft(graph.input("x", [64, 512]), 1)), path := tmp_path / "m.onnx")
    result = run_cli("bench", path)
    print(result.output)
    assert result.exit_code == 0 and result.output.count(" us ") >= 3
    assert find_distribution().module != "tensorrt_rtx" or "no such operator" in result.output
