"""Tests `package`, and the assignment of nodes to plugins. The adapter needs TensorRT's headers."""

import dataclasses
import importlib.util
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import pytest

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.engine import library
from fftconvert.engine.build_worker import enable_lean_runtime, set_compute_capabilities
from fftconvert.engine.builder import run_builder
from fftconvert.engine.compiled import assign_dynamic_lengths_to_own_plugin, embed_programs
from fftconvert.engine.host_code import has_host_code
from fftconvert.engine.record import write_record
from fftconvert.graph.io import load_model
from fftconvert.profiles import parse_profile
from fftconvert.progress import ignore_progress
from fftconvert_plugins.runtime.program import deserialize_program

from ..native.headers import find_tensorrt_headers
from ..support import (
    CORPUS,
    EXHAUSTIVE,
    MANIFEST,
    ROOT,
    convert_unchecked,
    get_corpus_profile,
    list_operators,
    make_noise,
    run_cli,
    without_gpu,
)

SHAPES = {"min_shapes": "x:1x64", "opt_shapes": "x:2x400", "max_shapes": "x:4x999"}
FLAGS = [
    argument
    for name, value in SHAPES.items()
    for argument in (f"--{name.replace('_', '-')}", value)
]
STANDALONE_BUILD_SCRIPT = """
import ctypes, json, shutil, sys, tensorrt_rtx as trt
directory, profiles = sys.argv[1], json.loads(sys.argv[2])
builder = trt.Builder(logger := trt.Logger(trt.Logger.ERROR))
ctypes.CDLL(f"{directory}/libfftconvert.so")
ctypes.CDLL(shutil.copy(f"{directory}/libfftconvert.so", sys.argv[3]))  # As for a second package.
parser = trt.OnnxParser(network := builder.create_network(0), logger)
assert parser.parse_from_file(f"{directory}/model.onnx")
config = builder.create_builder_config()
for profile in profiles:
    ranges = builder.create_optimization_profile()
    for name, shape_range in profile.items():
        ranges.set_shape(name, shape_range["min"], shape_range["opt"], shape_range["max"])
    config.add_optimization_profile(ranges)
assert b"FFTP" in bytes(builder.build_serialized_network(network, config))
runtime = trt.Runtime(logger)
for _ in range(2):  # As for two instances. Without a GPU, this fails after the plugins are loaded.
    runtime.deserialize_cuda_engine(open(f"{directory}/1/model.plan", "rb").read())
    assert runtime.get_plugin_registry().all_creators == []
assert not [name for name in sys.modules if name.startswith("fftconvert")]
"""
LEAN_LOAD_SCRIPT = """
import ctypes, sys, tensorrt_lean as trt
registry = trt.get_plugin_registry()
for load_library in (ctypes.CDLL, registry.load_library):
    assert load_library(f"{sys.argv[1]}/libfftconvert.so")
    assert registry.get_creator("CompiledProgram", "1", "fftconvert")
"""


def make_mixed_length_model():
    """Return a model with one transform of dynamic length, and two of static length."""
    graph = Graph()
    x = graph.input("x", ["batch", "n"])
    return graph.model(graph.irfft(graph.rfft(x, 1), 1, 64), graph.rfft(x, 1, 32))


def run_python(script, *arguments, **environment):
    result = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def read_files(directory):
    return {
        str(file.relative_to(directory)): file.read_bytes()
        for file in directory.rglob("*")
        if file.is_file()
    }


def assert_serves_without_fftconvert(package, tmp_path):
    libraries = Path(importlib.util.find_spec("tensorrt_rtx_libs").origin).parent
    (tmp_path / "libtensorrt_rtx.so").symlink_to(libraries / "libtensorrt_rtx.so.1")
    run_python(
        STANDALONE_BUILD_SCRIPT,
        package.path,
        json.dumps([package.build.profiles, *package.build.additional_profiles]),
        tmp_path,
        LD_LIBRARY_PATH=str(tmp_path),
    )
    if lean := os.environ.get("FFTCONVERT_LEAN"):
        run_python(LEAN_LOAD_SCRIPT, package.path, PYTHONPATH=lean)


def test_a_package_builds_and_loads_without_fftconvert(tmp_path):
    find_tensorrt_headers()
    package = fftconvert.package(
        convert_unchecked(make_mixed_length_model()),
        directory := tmp_path / "a b",
        arch="8.7, SM_90",
        profiles=[SHAPES, {"shapes": "x:8x128"}],
    )
    assert read_files(directory).keys() == {
        "1/model.plan",
        "config.pbtxt",
        "model.onnx",
        "libfftconvert.so",
    }
    assert package.architectures == ["sm_87", "sm_90"]
    assert f"--staticPlugins={directory}/libfftconvert.so" in shlex.split(
        package.commands["rebuild"]
    )
    assert_serves_without_fftconvert(package, tmp_path)
    assert not has_host_code((directory / "1/model.plan").read_bytes())
    binary = (directory / "libfftconvert.so").read_bytes()
    assert b"libstdc++" not in binary and f"GLIBC_{package.glibc}".encode() in binary

    # A record, which any engine may have beside it, does not vouch for embedded code.
    plan = (ROOT / "tests/fixtures/v1/stft.engine").read_bytes() + binary
    (path := tmp_path / "embedding.engine").write_bytes(plan)
    write_record(path, dataclasses.replace(package.build, engine_bytes=len(plan)))
    with pytest.raises(fftconvert.UsageError, match="allow_host_code=True"):
        fftconvert.Engine(path)


@pytest.mark.skipif(not EXHAUSTIVE, reason="takes minutes")
@pytest.mark.parametrize("name", MANIFEST)
def test_the_corpus_packages(name, tmp_path):
    find_tensorrt_headers()
    model = convert_unchecked(CORPUS / f"{name}.onnx", "fused")
    assert_serves_without_fftconvert(
        fftconvert.package(model, tmp_path / "m", **get_corpus_profile(name)), tmp_path
    )


def test_compiled_nodes_build_through_the_python_plugin_too(tmp_path):
    model = load_model(convert_unchecked(make_mixed_length_model()))
    profile = parse_profile(model.proto, SHAPES)
    compiled = embed_programs(model, [profile], [87])
    assert list_operators(compiled.proto).count("CompiledProgram") == 3
    tensors = (
        attribute.t
        for node in compiled.proto.graph.node
        for attribute in node.attribute
        if attribute.name == "program"
    )
    assert {
        deserialize_program(tensor.raw_data).binaries[0].compatible_architectures
        for tensor in tensors
    } == {(87,)}
    tensor_descriptions = run_builder(compiled, [profile], tmp_path / "m.plan", ignore_progress)
    assert [tensor["shape"] for tensor in tensor_descriptions] == [[-1, -1], [-1, 64], [-1, 17, 2]]


def test_a_package_is_written_atomically_and_overwrites_no_foreign_file(tmp_path):
    graph = Graph()
    directory = tmp_path / "repository/m"
    model = graph.model(graph.rfft(graph.input("x", ["batch", "n"]), 1, 16))
    onnx.save(model, unconverted := tmp_path / "original.onnx")
    onnx.save(convert_unchecked(model, "native"), path := tmp_path / "m.onnx")
    np.savez(inputs := tmp_path / "x.npz", x=make_noise(2, 64))
    np.savez(wrong := tmp_path / "y.npz", **{model.graph.output[0].name: make_noise(2, 9, 2)})
    flags = "--target", "native", "--inputs", inputs, "--expected", wrong
    assert run_cli("package", unconverted, "-o", directory, *FLAGS, *flags).exit_code == 1
    assert not directory.parent.exists()
    result = run_cli("package", path, "-o", directory, *FLAGS)
    assert (
        result.exit_code == 0
        and "--load-model=m" in result.stdout
        and "trtexec --onnx" in result.stdout
    )
    assert read_files(directory).keys() == {"1/model.plan", "config.pbtxt", "model.onnx"}
    edited = (directory / "config.pbtxt").read_text() + "instance_group { count: 2 }\n"
    (directory / "config.pbtxt").write_text(edited)
    (directory / "labels.txt").write_text("mine")
    assert fftconvert.package(path, directory, **SHAPES).kept_config
    assert (before := read_files(directory))[
        "config.pbtxt"
    ].decode() == edited and "labels.txt" in before
    assert run_cli("package", directory / "model.onnx", "-o", directory, *FLAGS).exit_code == 2
    assert read_files(directory) == before
    (directory / "config.pbtxt").write_text('platform: "onnxruntime_onnx"')
    assert "fftconvert did not write" in run_cli("package", path, "-o", directory, *FLAGS).stderr


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ([], 4, "github.com/NVIDIA/TensorRT"),
        (["--tensorrt-include", "nowhere"], 4, "not in nowhere"),
        (["--arch", "sm_61"], 2, "no architecture 'sm_61'"),
    ],
)
def test_a_missing_requirement_is_reported(flags, code, message, tmp_path, monkeypatch):
    monkeypatch.setattr(library, "_list_default_directories", list)
    onnx.save(convert_unchecked(make_mixed_length_model()), path := tmp_path / "m.onnx")
    result = run_cli("package", path, "-o", tmp_path / "out", *FLAGS, *flags)
    assert result.exit_code == code and message in result.stderr
    assert list(tmp_path.iterdir()) == [path]


def test_nvidias_plugin_gets_only_fixed_lengths(tmp_path):
    """In a subprocess, a stub creator takes the name FFTPlugin, as NVIDIA's plugin does."""
    model = load_model(convert_unchecked(make_mixed_length_model()))
    prepared = assign_dynamic_lengths_to_own_plugin(model, parse_profile(model.proto, SHAPES))
    onnx.save(prepared.proto, path := tmp_path / "m.onnx")
    script = """
import sys, tensorrt_rtx as trt, fftconvert_plugins
from fftconvert_plugins.ops import FftOp
from fftconvert_plugins.plugin import get_creator
own_creator = get_creator(trt, "FFTPlugin", "", FftOp)
class StubCreator(trt.IPluginCreatorV3One):
    def __init__(self):
        super().__init__()
        self.name, self.plugin_version, self.plugin_namespace = "FFTPlugin", "1", ""
        self.field_names = own_creator.field_names
    def create_plugin(self, name, fields, phase):
        print(name)
        return own_creator.create_plugin(name, fields, phase)
trt.get_plugin_registry().register_creator(stub := StubCreator(), "")
assert "FFTPlugin" not in fftconvert_plugins.register()
import ctypes; ctypes.CDLL("libcufft.so.12")
builder = trt.Builder(logger := trt.Logger(trt.Logger.ERROR))
assert trt.OnnxParser(network := builder.create_network(0), logger).parse_from_file(sys.argv[1])
"""
    nodes = [node for node in model.proto.graph.node if node.op_type == "FFTPlugin"]
    assert len(nodes) == 3 and run_python(script, path).split() == [node.name for node in nodes[1:]]
    built = fftconvert.build(model.proto, tmp_path / "m.engine", **SHAPES)
    assert built.plugins == ["FFTPlugin", "fftconvert::FFTPlugin"]
    assert fftconvert.build(model.proto, tmp_path / "m.engine", shapes="x:2x400").plugins == [
        "FFTPlugin"
    ]


def test_a_lean_plan_embeds_the_libraries_that_it_needs():
    names = SimpleNamespace(VERSION_COMPATIBLE="compatible", EXCLUDE_LEAN_RUNTIME="excluded")
    parser = SimpleNamespace(get_used_vc_plugin_libraries=lambda: ["libnvinfer_vc_plugin.so"])
    enable_lean_runtime(SimpleNamespace(BuilderFlag=names), config := mock.Mock(), parser)
    assert [call.args[0] for call in config.set_flag.call_args_list] == ["compatible", "excluded"]
    assert config.plugins_to_serialize == ["libnvinfer_vc_plugin.so"]


@pytest.mark.parametrize(
    ("architectures", "expected"), [([86], set()), ([75], {"SM75"}), ([75, 86], {"SM75", "SM86"})]
)
def test_tensorrt_rtx_is_asked_for_compute_capability_75(architectures, expected):
    trt = pytest.importorskip("tensorrt_rtx")
    builder = trt.Builder(trt.Logger(trt.Logger.INTERNAL_ERROR))
    set_compute_capabilities(trt, config := builder.create_builder_config(), architectures)
    names = {config.get_compute_capability(i).name for i in range(config.num_compute_capabilities)}
    assert names & {"SM75", "SM86"} == expected


@without_gpu
def test_a_runtime_that_cannot_initialize_cuda_is_not_used():
    lean = os.environ.get("FFTCONVERT_LEAN") or pytest.skip("FFTCONVERT_LEAN is not set")
    script = """
import fftconvert, tensorrt_lean as trt
from fftconvert.engine.runner import create_runtime, make_error_logger
errors = []
try: create_runtime(trt, make_error_logger(trt, errors), errors)
except fftconvert.MissingRequirement as error: print(error)
"""
    output = run_python(script, PYTHONPATH=os.pathsep.join([lean, *sys.path]))
    assert "CUDA initialization failure" in output


def test_the_lean_runtime_rejects_an_engine_built_without_lean(tmp_path):
    lean = os.environ.get("FFTCONVERT_LEAN") or pytest.skip("FFTCONVERT_LEAN is not set")
    (path := tmp_path / "m.engine").write_bytes(
        (ROOT / "tests/fixtures/v1/stft.engine").read_bytes()
    )
    record = json.loads((ROOT / "tests/fixtures/v1/stft.engine.json").read_text())
    (tmp_path / "m.engine.json").write_text(json.dumps(record | {"tensorrt": "tensorrt"}))
    script = "import sys, fftconvert\ntry: fftconvert.Engine(sys.argv[1])\n"
    script += "except fftconvert.MissingRequirement as error: print(error)"
    assert "build it with --lean" in run_python(
        script, path, PYTHONPATH=os.pathsep.join([lean, *sys.path])
    )


def test_an_engine_is_stale_after_a_plugin_code_or_gpu_change(tmp_path, monkeypatch):
    graph = Graph()
    path = tmp_path / "m.engine"
    model = convert_unchecked(graph.model(graph.DFT(graph.input("x", [2, 8, 2]))))
    assert [fftconvert.build(model, path).reused for _ in range(2)] == [False, True]
    monkeypatch.setattr("fftconvert.engine.builder.get_gpu_name", lambda: "Another GPU")
    assert not fftconvert.build(model, path).reused
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins/__init__.py").write_text("other = 'code'")
    monkeypatch.setattr("fftconvert_plugins.__file__", str(tmp_path / "plugins/__init__.py"))
    assert not fftconvert.build(model, path).reused
    assert b"FFTP" in path.read_bytes()
