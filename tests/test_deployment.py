"""From an unconverted model to a package, with stored profiles, and back into the check."""

import json
import shlex
import shutil
import time

import numpy as np
import onnx
import pytest

import fftconvert
from fftconvert.cli import progress
from fftconvert.engine.compiled import compile_plugin_nodes
from fftconvert.engine.profile_selection import select_profile
from fftconvert.engine.record import read_record
from fftconvert.graph.io import load_model
from fftconvert.graph.plugin_nodes import is_plugin, read_definition
from fftconvert.profiles import read_profiles
from fftconvert_plugins.runtime.evaluator import FormulaEvaluator
from fftconvert_plugins.runtime.program import Launch

from .engine.triton_schema import parse_config
from .native.headers import find_tensorrt_headers
from .plugins import host
from .plugins.stored import FIXTURES_0_2
from .support import (
    CPU,
    TARGETS,
    compute_relative_error,
    convert_unchecked,
    list_operators,
    run_cli,
    without_gpu,
)

TWO_PROFILES = (
    "--profile 0 --min-shapes x:1x16 --max-shapes x:8x16 --profile=1 --maxShapes x:4x32 "
    "--minShapes x:1x32"
)
POWER = """
    last = Constant<value_ints = [-1]>()
    signal = Unsqueeze(x, last)
    spectrum = DFT<onesided = 1>(signal)
    power = ReduceSumSquare<keepdims = 0>(spectrum, last)
"""


def parse_model(signature, body):
    header = '<ir_version: 9, opset_import: ["" : 18]>'
    return onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}")


MODEL = parse_model("(float[batch, n] x) => (float[batch, bins] power)", POWER)


@pytest.fixture(autouse=True)
def _save_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")


def run_json(command, code=0):
    result = run_cli(*command.split(), "--json", "-")
    assert result.exit_code == code, result.stderr
    return json.loads(result.stdout)["models"][0]


def test_one_command_converts_checks_and_packages(tmp_path):
    find_tensorrt_headers()
    (tmp_path / "p/2").mkdir(parents=True)
    report = run_json(f"package m.onnx -o p --arch sm_86 {TWO_PROFILES}")
    assert report["inspection"]["target"] == "fused"
    assert [stage["status"] for stage in report["check"]["stages"][:2]] == ["passed"] * 2
    assert {"noise at x:8x16", "noise at x:4x32"} <= set(report["check"]["inputs"])
    assert "p/2" in report["package"]["notes"][-1]
    rebuild = shlex.split(report["package"]["commands"]["rebuild"])
    assert rebuild[-4:-2] == ["--profile=1", "--minShapes=x:1x32"]

    checked = run_json("check m.onnx --converted p")["check"]
    assert checked["inputs"] == report["check"]["inputs"]
    assert checked["transforms"] == ["DFT node 'spectrum'"]
    other = parse_model(
        "(float[batch, n] x) => (float[batch, bins] power)", POWER.replace("SumSquare", "L2")
    )
    assert not fftconvert.check(other, "p", **CPU).passed

    shutil.copytree("p", "damaged")
    for name in ("1/model.plan", "model.onnx"):
        data = bytearray((path := tmp_path / "damaged" / name).read_bytes())
        data[data.index(b"FFTP") + 99] ^= 1
        path.write_bytes(data.replace(b"FFTP", b"FFTQ") if "plan" in name else data)
        assert "is damaged" in run_json("check m.onnx --converted damaged", 2)["error"]

    config = parse_config((tmp_path / "p/config.pbtxt").read_text())
    assert (config.max_batch_size, list(config.instance_group[0].profile)) == (4, ["0", "1"])


def test_scalars_become_vectors_and_the_check_follows(tmp_path):
    signature = "(float[2, 16] x, float gain) => (float[2, 9] y, float peak)"
    body = f"{POWER} y = Mul(power, gain) peak = ReduceMax<keepdims = 0>(y)"
    model = parse_model(signature, body)
    package = fftconvert.package(model, "p", target="native", shapes="x:2x16")
    assert package.check.passed and "Shapes" not in package.commands["rebuild"]
    assert fftconvert.check(model, "p").passed
    config = parse_config((tmp_path / "p/config.pbtxt").read_text())
    for tensor in (config.input[1], config.output[1]):
        assert list(tensor.dims) == [1] and not tensor.HasField("reshape")


def test_options_that_a_converted_model_cannot_follow_are_refused():
    with pytest.raises(fftconvert.UsageError, match="already converted, so 'target'"):
        fftconvert.package(convert_unchecked(MODEL, "native"), "p", target="fused", shapes="x:1x16")
    with pytest.raises(fftconvert.UsageError, match=r"package of fftconvert 0\.2\.0"):
        fftconvert.package(FIXTURES_0_2 / "package/model.onnx", "p")


def test_a_converted_model_stores_its_profiles_and_flags_override_them(tmp_path):
    run_json(f"convert m.onnx -o c.onnx --target native --no-check {TWO_PROFILES}")
    build = run_json("build c.onnx -o c.engine")["build"]
    profiles = [build["profiles"], *build["additional_profiles"]]
    assert [profile["x"]["max"] for profile in profiles] == [[8, 16], [4, 32]]
    assert read_record(tmp_path / "c.engine").additional_profiles == profiles[1:]
    model = load_model("c.onnx")
    assert [x["x"]["max"] for x in read_profiles(model, {"shapes": "x:3x8"})] == [(3, 8)]


def test_the_config_file_takes_profiles(tmp_path):
    entries = (f'[[defaults.profiles]]\nopt-shapes = "x:1x{n}"\n' for n in (8, 12))
    (tmp_path / "fftconvert.toml").write_text("".join(entries))
    inputs = run_json("check m.onnx --skip build")["check"]["inputs"]
    assert {"noise at x:1x8", "noise at x:1x12"} <= set(inputs)
    assert (
        "noise at x:1x8"
        not in run_json("check m.onnx --skip build --shapes x:1x4")["check"]["inputs"]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--profile 1 --shapes x:1x8", "profile 0 has no shape flags"),
        ("--shapes x:1x8 --profile 1", "profile 1 has no shape flags"),
        ("--shapes x:1x8 --profile 1 --shapes z:1", "In profile 1: There is no input 'z'"),
    ],
)
def test_an_invalid_profile_is_named(flags, message):
    result = run_cli("check", "m.onnx", *flags.split())
    assert result.exit_code == 2 and message in result.stderr


def test_one_program_has_the_exact_kernel_of_each_profiles_optimum():
    model = load_model(convert_unchecked(MODEL, "fused"))
    entries = [{"shapes": "x:2x16"}, {"shapes": "x:3x32"}]

    def get_selected_images(profile_entries, shapes):
        profiles = read_profiles(model, {"profiles": profile_entries})
        ((_, program),) = compile_plugin_nodes(model, profiles, [86], ptx=False)
        (binary,) = program.binaries
        evaluator = FormulaEvaluator(program)
        for shape in shapes:
            values = evaluator.evaluate_checked([shape], evaluator.get_output_shapes([shape]), 99)
            (step,) = next(x for x in binary.variants if values[x.guard]).steps
            assert isinstance(step, Launch)
            yield program.blobs[binary.kernels[step.kernel].image]

    shapes = [(2, 16), (3, 32)]
    images = list(get_selected_images(entries, shapes))
    assert images[0] != images[1]
    assert list(get_selected_images(entries[::-1], shapes)) == images


@pytest.mark.parametrize(
    ("shape", "expected"), [((1, 9), 0), ((4, 90), 1), ((7, 9), 0), ((7, 200), None)]
)
def test_an_engine_selects_the_nearest_profile_that_contains_the_inputs(shape, expected):
    class EngineStub:
        num_optimization_profiles = 2

        def is_shape_inference_io(self, name):
            return False

        def get_tensor_shape(self, name):
            return -1, -1

        def get_tensor_profile_shape(self, name, index):
            return [[(1, 1), (1, 10), (8, 99)], [(1, 1), (4, 100), (4, 999)]][index]

    assert select_profile(EngineStub(), {"x": np.zeros(shape)}) == expected


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("fp16", [False, True])
def test_an_int16_input_is_widened(target, fp16):
    cast = "flat = Flatten(pcm) wide = Cast<to = 1>(flat) k = Constant<value_float = 32768.0>()"
    model = parse_model(
        "(int16[2, 1, 256] pcm) => (float[2, 129] power)", f"{cast} x = Div(wide, k) {POWER}"
    )
    conversion = fftconvert.convert(model, target=target, fp16=fp16, **CPU)
    assert conversion.model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.INT32
    assert any("'pcm' from int16" in repair for repair in conversion.inspection.repairs)
    if target == "fused":
        assert list_operators(conversion.model) == ["FusedSpectral"]
        (node,) = filter(is_plugin, conversion.model.graph.node)
        pcm = np.random.default_rng(0).integers(-32768, 32768, (2, 1, 256), np.int32)
        (power,) = host.run_on_cpu(read_definition(node)[0], [pcm])
        assert compute_relative_error(power, np.abs(np.fft.rfft(pcm[:, 0] / 32768)) ** 2) < 1e-6


def test_an_int16_input_with_arithmetic_is_named_in_the_refusal():
    body = f"sum = Add(pcm, pcm) x = Cast<to = 1>(sum) {POWER}"
    model = parse_model("(int16[2, 16] pcm) => (float[2, 9] power)", body)
    with pytest.raises(fftconvert.ConversionError, match="input 'pcm': TensorRT has no int16"):
        fftconvert.convert(model, target="native", engine="m.engine", check=False)


def test_convert_says_when_fused_would_absorb_more():
    command = "convert m.onnx -o c.onnx --no-check"
    assert "--target fused would absorb" in run_json(command)["inspection"]["notes"][-1]
    assert not run_json(f"{command} --target plugin")["inspection"]["notes"]


@without_gpu
def test_bench_without_a_gpu_times_onnxruntime_for_each_profile():
    timings = run_json(f"bench m.onnx {TWO_PROFILES}")["timings"]
    expected = [(index, name) for index in (0, 1) for name in ("native", "original")]
    assert [(x["profile"], x["target"]) for x in timings if x["microseconds"]] == expected
    run_json("convert m.onnx -o c.onnx --target native --no-check --shapes x:1x16")
    assert [timing["target"] for timing in run_json("bench c.onnx")["timings"]] == ["native"]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (MODEL, "converted 1 transform"),
        (parse_model("(float[4] x) => (float[4] y)", "y = Relu(x)"), "no transform was converted"),
    ],
)
def test_every_report_format_lists_the_transforms(model, expected, tmp_path):
    onnx.save(model, "m.onnx")
    result = run_cli(*"check m.onnx --skip build --junit a --markdown b --html c".split())
    texts = [result.stdout, *((tmp_path / name).read_text() for name in "abc")]
    assert all(expected in text for text in texts)


def test_inspect_takes_a_directory(monkeypatch):
    monkeypatch.setattr("fftconvert.api.find_parser_refusals", lambda model: [])
    assert run_json("inspect .")["model"] == "m.onnx"


def test_a_long_step_prints_one_line_to_a_log(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_POLL_SECONDS", 0.001)
    text = ""
    with progress.open_progress() as report_progress:
        report_progress("Checking", 3, 7)
        while "Checking" not in (text := text + capsys.readouterr().err):
            time.sleep(0.001)
    assert (text + capsys.readouterr().err).count("] Checking (3 of 7)\n") == 1


def test_a_refusal_that_holds_only_for_tensorrt_rtx_says_so():
    body = "y = NonZero(x) z = Det(x)"
    onnx.save(parse_model("(float[4, 4] x) => (int64[2, n] y, float z)", body), "m.onnx")
    output = run_cli(*"convert m.onnx -o c.onnx --no-check".split()).stdout
    assert "TensorRT-RTX will refuse NonZero" in output and "TensorRT will refuse Det" in output
