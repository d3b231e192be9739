"""Engine builds with TensorRT-RTX, which needs no GPU."""

import importlib
import json
import os
import shlex
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.engine.distribution import find_distribution
from fftconvert.graph.tensorrt_support import UNSUPPORTED_OP_TYPES

from ..support import ROOT, TARGETS, convert_unchecked, list_operators, run_cli, without_gpu


def make_irfft_model(dtype=np.float32):
    graph = Graph(dtype)
    return graph.model(graph.irfft(graph.input("x", ["batch", 33, 2]), 1))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_types_other_than_fp32_build(target, dtype):
    assert fftconvert.check(make_irfft_model(dtype), target=target, require=["build"]).passed


def test_a_missing_profile_error_suggests_valid_flags(tmp_path):
    onnx.save(convert_unchecked(make_irfft_model()), path := tmp_path / "m.onnx")
    result = run_cli("build", path, "-o", tmp_path / "m.engine")
    assert result.exit_code == 2
    flags = shlex.split(result.stderr.partition("sizes: ")[2])
    assert run_cli("build", path, "-o", tmp_path / "m.engine", *flags).exit_code == 0


@pytest.mark.parametrize("target", ["plugin", "native"])
def test_a_shape_tensor_input_takes_values_in_the_profile(target, tmp_path):
    graph = Graph()
    model = graph.model(
        graph.STFT(graph.input("x", [1, 200]), graph.input("hop", [], np.int64), np.hanning(16))
    )
    with pytest.raises(fftconvert.ConversionError, match="--shapes hop:"):
        fftconvert.convert(model, target=target, engine=tmp_path / "m.engine")
    assert fftconvert.convert(
        model, target=target, engine=tmp_path / "m.engine", min_shapes="hop:4", max_shapes="hop:8"
    ).check.passed


def test_an_up_to_date_engine_is_not_rebuilt(tmp_path):
    model = convert_unchecked(make_irfft_model())
    path = tmp_path / "m.engine"
    progress_events = []
    first_build = fftconvert.build(
        model, path, shapes="x:2x33x2", progress=lambda *event: progress_events.append(event)
    )
    record = json.loads((tmp_path / "m.engine.json").read_text())
    assert progress_events and (record["format"], record["target"], record["plugins"]) == (
        1,
        "plugin",
        ["FFTPlugin"],
    )
    assert (
        record["profiles"]["x"]["max"] == [2, 33, 2]
        and record["tensorrt_version"] == find_distribution().version
    )
    assert not first_build.reused and fftconvert.build(model, path, shapes="x:2x33x2").reused
    assert not fftconvert.build(model, path, shapes="x:3x33x2").reused
    path.write_bytes(path.read_bytes()[::-1])
    assert not fftconvert.build(model, path, shapes="x:3x33x2").reused
    assert not fftconvert.build(
        convert_unchecked(make_irfft_model(), "fused"), path, shapes="x:3x33x2"
    ).reused


@without_gpu
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "no NVIDIA GPU"),
        ({"tensorrt_version": "1.2.0.5"}, "needs TensorRT-RTX 1.2.0.5, but"),
        ({"tensorrt": "tensorrt", "tensorrt_version": "11.2.1"}, "needs TensorRT 11.2.1"),
    ],
)
def test_an_incompatible_environment_is_reported(change, message, tmp_path):
    fftconvert.build(
        convert_unchecked(make_irfft_model()), path := tmp_path / "m.engine", shapes="x:2x33x2"
    )
    record = tmp_path / "m.engine.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(fftconvert.MissingRequirement, match=message):
        fftconvert.Engine(path)


def test_a_refusal_names_the_node_and_the_cause(tmp_path):
    with pytest.raises(
        fftconvert.ConversionError, match=r"DFT node 'DFT_v1': TensorRT-RTX has no such operator"
    ):
        fftconvert.build(make_irfft_model(), tmp_path / "m.engine", shapes="x:2x33x2")


@pytest.mark.parametrize(
    ("shape", "attributes", "length", "message"),
    [
        ([2, 8, 2], {"ndims": 4}, None, "'ndims' must be 1, 2 or 3"),
        ([2, 8, 2], {"inverse": 2}, None, "'inverse' must be 0 or 1"),
        ([8, 2], {"ndims": 2}, None, "rank 3 to 8"),
        ([2, 8, 3], {}, None, "axis of 2"),
        (
            [2, 8, 2],
            {"inverse": 1, "onesided": 1, "tensorrt_plugin_shape_input_indices": [1]},
            20,
            "needs 11 bins",
        ),
        ([2, 8, 2], {"inverse": 1, "onesided": 1}, 15, "tensorrt_plugin_shape_input_indices"),
    ],
)
def test_an_invalid_plugin_node_is_an_error_not_a_crash(
    shape, attributes, length, message, tmp_path
):
    graph = Graph()
    lengths = [[length]] if length else []
    y = graph.FFTPlugin(
        graph.input("x", shape),
        *lengths,
        domain="trt.plugins",
        plugin_version="1",
        plugin_namespace="",
        **attributes,
    )
    with pytest.raises(fftconvert.ConversionError, match=message):
        fftconvert.build(graph.model(y), tmp_path / "m.engine")
    assert not list(tmp_path.iterdir())


def test_a_crashed_builder_is_an_error(tmp_path, monkeypatch):
    crash = tmp_path / "crash"
    crash.write_text("#!/bin/sh\ncat >/dev/null\necho assertion failed >&2\nkill -ABRT $$\n")
    crash.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(crash))
    with pytest.raises(fftconvert.ConversionError, match=r"crashed \(assertion failed"):
        fftconvert.build(
            convert_unchecked(make_irfft_model()), tmp_path / "m.engine", shapes="x:2x33x2"
        )


@pytest.mark.parametrize(
    "function",
    [
        "fftconvert.engine.build_worker._add_profiles",
        "fftconvert_plugins.compiler.nvrtc.get_image",
        "fftconvert_plugins.runtime.evaluator.FormulaEvaluator.get_workspace_bytes",
    ],
)
def test_an_exception_in_the_worker_is_an_internal_error(function, tmp_path, monkeypatch):
    owner, _, name = function.rpartition(".")
    (tmp_path / "sitecustomize.py").write_text(
        f"import pkgutil; pkgutil.resolve_name({owner!r}).{name} = lambda *_: {{}}['injected']"
    )
    monkeypatch.syspath_prepend(tmp_path)
    onnx.save(convert_unchecked(make_irfft_model()), path := tmp_path / "m.onnx")
    result = run_cli("build", path, "-o", tmp_path / "m.engine", "--shapes", "x:2x33x2")
    assert "fftconvert has a bug (KeyError('injected'))" in result.stderr
    assert result.exit_code == 3 and not (tmp_path / "m.engine").exists()


def test_a_parser_error_omits_the_missing_driver_and_source_locations(tmp_path):
    graph = Graph(np.uint8)
    x = graph.input("x", [4])
    with pytest.raises(fftconvert.ConversionError, match=r"But type is UInt8\)\.$") as caught:
        fftconvert.build(graph.model(graph.Add(x, x)), tmp_path / "m.engine")
    assert "cuda" not in str(caught.value).lower()


def test_the_parser_rejects_every_operator_listed_as_unsupported():
    trt = importlib.import_module(find_distribution().module)
    builder = trt.Builder(logger := trt.Logger())
    parser = trt.OnnxParser(network := builder.create_network(0), logger)
    assert (
        not [name for name in UNSUPPORTED_OP_TYPES if parser.supports_operator(name)]
        and not network.num_layers
    )


@pytest.mark.parametrize("samples", [8192, 441000])
def test_the_native_4096_engine_is_small(samples, tmp_path):
    graph = Graph()
    model = convert_unchecked(
        graph.model(graph.STFT(graph.input("x", [16, samples]), 1024, np.hanning(4096))), "native"
    )
    assert fftconvert.build(model, tmp_path / "m.engine").engine_bytes < 7e6


def test_without_tensorrt_the_cpu_check_still_works(tmp_path):
    onnx.save(make_irfft_model(), path := tmp_path / "m.onnx")
    script = "import sys; sys.modules.update(tensorrt_rtx=None, tensorrt=None, cuda=None)"
    script += "; from fftconvert.cli import main; main()"

    def run_cli(*arguments):
        return subprocess.run(
            [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True
        )

    for target in TARGETS:
        assert (
            "TensorRT is not installed"
            in run_cli("convert", path, "-o", tmp_path / "o.onnx", "--target", target).stdout
        )
        assert "DFT" not in list_operators(onnx.load(tmp_path / "o.onnx"))
    assert (
        run_cli(
            "build", tmp_path / "o.onnx", "-o", tmp_path / "e", "--shapes", "x:1x33x2"
        ).returncode
        == 4
    )


def test_changed_plugin_code_makes_an_engine_stale(tmp_path):
    model = tmp_path / "m.onnx"
    engine = tmp_path / "m.engine"
    graph = Graph()
    source = graph.model(graph.rfft(graph.input("x", [2, 64]), 1))
    fftconvert.convert(source, model, engine=engine, target="fused", check=False)
    shutil.copytree(ROOT / "plugins/fftconvert_plugins", tmp_path / "fftconvert_plugins")

    def is_reused():
        command = [sys.executable, "-m", "fftconvert", "build", model, "-o", engine]
        environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
        return "kept the unchanged" in subprocess.check_output(command, env=environment, text=True)

    assert is_reused()
    with (tmp_path / "fftconvert_plugins/compiler/scheduling/schedule.py").open("a") as file:
        file.write("UNUSED_CONSTANT = 1\n")
    assert not is_reused()
