"""Invalid input gives one sentence and the documented exit code, and changes no file."""

import os
import pickle
import random
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.profiles import parse_shapes

from ..support import EXHAUSTIVE, ROOT, TARGETS, make_noise, run_cli


@pytest.fixture(autouse=True)
def _enter_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FFTCONVERT_DEBUG", "1")


def make_stft_model(samples="samples", hop=4, window=8, length=8):
    graph = Graph()
    return graph.model(
        graph.STFT(graph.input("x", ["batch", samples]), hop, np.hanning(window), length)
    )


def save_model(model, name="m.onnx"):
    with open(name, "wb") as file:
        file.write(model if isinstance(model, bytes) else model.SerializeToString())
    return name


def assert_refused(code, message, *arguments):
    before = sorted(os.listdir())
    result = run_cli(*arguments)
    assert (result.exit_code, result.stderr.count("\n")) == (code, 1), result.stderr
    assert result.stderr.startswith("error: ") and message in result.stderr
    assert sorted(os.listdir()) == before


class UnpickleDetector:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    "command",
    [["inspect"], ["check"], ["convert", "-o", "o.onnx"], ["build", "-o", "e"], ["bench"]],
)
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (make_stft_model().SerializeToString()[:90], "truncated"),
        (make_stft_model().SerializeToString()[:2], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"PK\x03\x04archive/data.pkl", "PyTorch checkpoint"),
        (pickle.dumps(UnpickleDetector(), 2), "PyTorch checkpoint"),
        (b"<!doctype html><title>Not found</title>", "not an ONNX model"),
    ],
    ids=range(7),
)
def test_a_file_that_is_not_a_model_is_refused(command, content, message):
    assert_refused(2, message, *command, save_model(content))


def test_a_path_that_is_not_a_file_is_refused():
    os.mkdir("directory")
    assert_refused(2, "No such file", "inspect", "absent.onnx")
    assert_refused(2, "Is a directory", "bench", "directory")
    assert_refused(2, "holds no .onnx file", "inspect", "directory")
    assert_refused(2, "holds no .onnx file", "check", "directory")
    assert_refused(
        2, "it is a directory", "convert", save_model(make_stft_model()), "-o", "directory"
    )


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("absent.bin", "is missing"),
        ("short.bin", "too short"),
        ("../secret.bin", "outside"),
        ("link.bin", "outside"),
        ("{}/secret.bin", "outside"),
    ],
)
def test_invalid_external_data_is_refused(location, message):
    os.mkdir("models")
    save_model(bytes(64), "secret.bin"), save_model(bytes(3), "models/short.bin")
    os.symlink("../secret.bin", "models/link.bin")
    model = make_stft_model()
    window = model.graph.initializer[1]
    window.ClearField("raw_data")
    window.data_location = onnx.TensorProto.EXTERNAL
    window.external_data.add(key="location", value=location.format(os.getcwd()))
    window.external_data.add(key="length", value="32")
    assert_refused(2, message, "convert", save_model(model, "models/m.onnx"), "-o", "o.onnx")


def test_paths_may_hold_spaces_and_unicode():
    os.mkdir("mes modèles")
    save_model(make_stft_model(100), "mes modèles/音声 1.ONNX")
    assert "1 of 1 model passed" in run_cli("check", "mes modèles").stdout
    assert (
        run_cli(
            "convert",
            "mes modèles/音声 1.ONNX",
            "-o",
            "sortie é/a.json",
            "--engine",
            "sortie é/b c.plan",
            "--shapes",
            "x:1x100",
        ).exit_code
        == 0
    )
    assert run_cli("inspect", "sortie é/a.json").exit_code == 0


def test_no_output_overwrites_an_input_or_another():
    name = save_model(make_stft_model(100))
    os.symlink(name, "alias.onnx")
    for flags in (
        ["-o", name],
        ["-o", "alias.onnx"],
        ["-o", "o", "--engine", "o"],
        ["-o", "o", "--json", name],
        ["-o", "e.json", "--engine", "e"],
        ["-o", "o", "--engine", "e", "--json", "e.json"],
    ):
        assert_refused(2, "is both", "convert", name, *flags)
    assert onnx.load(name) == make_stft_model(100)


def test_an_invalid_graph_is_refused():
    cyclic, unknown, dangling = make_stft_model(), make_stft_model(), make_stft_model()
    cyclic.graph.node[0].input[0] = cyclic.graph.node[0].output[0]
    unknown.opset_import[0].version = 999
    dangling.graph.node[0].input[0] = "y"
    for model, message in (
        (cyclic, "cycle"),
        (unknown, "opset 999"),
        (dangling, "nothing produces"),
    ):
        assert_refused(2, message, "convert", save_model(model), "-o", "o.onnx")


def make_dft_model(length, axis=1, parts=2):
    graph = Graph()
    return graph.model(graph.DFT(graph.input("x", [2, 8, parts]), length, axis))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (make_stft_model(hop=0), "step of 0"),
        (make_stft_model(length=0), "frame length of 0"),
        (make_stft_model(window=6), "window of 6 for frames of 8"),
        (make_stft_model(samples=5), "shorter than a frame"),
        (make_dft_model(0), "length of 0"),
        (make_dft_model(8, axis=2), "has axis 2"),
        (make_dft_model(8, parts=3), "last axis of 3"),
        (make_dft_model(2**40), "longer than"),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("target", TARGETS)
def test_an_invalid_transform_is_refused(model, message, target):
    assert_refused(3, message, "convert", save_model(model), "-o", "o.onnx", "--target", target)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shapes", "y:1x100"], "no input 'y'"),
        (["--shapes", "x:100"], "[batch, samples]"),
        (["--shapes", "x:1x-1"], "cannot read"),
        (["--shapes", "x:1,100"], "cannot read"),
        (["--shapes", "x:1x99999999999"], "above"),
        (["--shapes", "x:100000x100000"], "2^28"),
        (["--shapes", "x:1x5"], "shorter than a frame"),
        (["--min-shapes", "x:1x5", "--max-shapes", "x:1x500"], "shorter than a frame"),
        (
            ["--min-shapes", "x:4x100", "--max-shapes", "x:2x100"],
            "min shape of 'x', [4, 100], exceeds its max",
        ),
        (["--tolerance", "nan"], "finite"),
        (["--tolerance", "1", "--atol", "1"], "not both"),
        (["--skip", "graph"], "cannot be skipped"),
        (["--inputs", "m.onnx"], "not an .npz"),
    ],
)
def test_an_invalid_flag_is_refused(flags, message):
    assert_refused(2, message, "convert", save_model(make_stft_model()), "-o", "o.onnx", *flags)


def test_invalid_input_files_are_refused():
    for arrays, code, message in [
        ({"x": np.array([UnpickleDetector()])}, 2, "plain arrays"),
        ({"arr_0": make_noise(1, 99)}, 2, "no input 'arr_0'"),
        ({"x": make_noise(99)}, 2, "has float32 [99]"),
        ({"x": make_noise(1, 99) * 1j}, 2, "complex"),
        ({"x": make_noise(1, 5)}, 2, "shorter than a frame"),
    ]:
        np.savez("in.npz", **arrays)
        assert_refused(code, message, "check", save_model(make_stft_model()), "--inputs", "in.npz")
    with zipfile.ZipFile("in.npz", "w") as archive:
        archive.writestr("x", "text")
    assert run_cli("check", "m.onnx", "--inputs", "in.npz").exit_code == 2
    np.savez("in.npz", x=make_noise(1, 99).astype(float))
    assert run_cli("check", "m.onnx", "--inputs", "in.npz").exit_code == 0


def test_inputs_shorter_than_a_frame_are_refused_before_any_step():
    steps = []
    with pytest.raises(fftconvert.UsageError, match="shorter than a frame"):
        fftconvert.convert(
            make_stft_model(),
            engine="m.engine",
            shapes="x:1x99",
            inputs={"x": make_noise(1, 5)},
            progress=lambda *step: steps.append(step),
        )
    assert not steps


@pytest.mark.parametrize(
    "text",
    [
        "a:0:1x16000,n:1",
        "'a:0':1X16000, n:1,",
        "a:0:[1,16000] n:[1]",
        "a:0:[1, 16000],n:[1]",
        ' "a:0": (1,16000) n:1 ',
    ],
)
def test_each_shape_syntax_is_parsed(text):
    assert parse_shapes(text, "--shapes") == {"a:0": (1, 16000), "n": (1,)}


@given(
    st.text("xn:[](),'\" 0123456789-X\n", max_size=30) | st.text(max_size=12),
    st.sampled_from(["--shapes", "--min-shapes", "--shard"]),
)
def test_fuzzed_flags(text, flag):
    command = (
        ["check", "--skip", "build"]
        if flag == "--shard"
        else ["convert", "-o", "o.onnx", "--no-check"]
    )
    assert run_cli(*command, save_model(make_stft_model()), f"{flag}={text}").exit_code in (0, 2)


def mutate_model(model, rng):
    graph, node = model.graph, rng.choice(model.graph.node)
    names = [name for item in graph.node for name in (*item.input, *item.output)]
    small = [
        tensor for tensor in graph.initializer if tensor.data_type == 7 and np.prod(tensor.dims) < 9
    ]
    edge_value = rng.choice([0, 1, -1, 2, 3, -7, 400, 2**31, -(2**63)])
    match rng.randrange(8):
        case 0 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice([*names, ""])
        case 1:
            node.op_type = rng.choice(graph.node).op_type
        case 2 if node.attribute:
            attribute = rng.choice(node.attribute)
            attribute.i, attribute.ints[:] = edge_value, [edge_value for _ in attribute.ints]
        case 3 | 4:
            values = onnx.numpy_helper.to_array(tensor := rng.choice(small)).copy()
            values.flat[rng.randrange(values.size)] = edge_value
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        case 5:
            rng.choice(graph.input[0].type.tensor_type.shape.dim).dim_value = edge_value
        case 6:
            rng.choice(graph.initializer).dims.append(rng.choice([0, 1, 2]))
        case _:
            data = bytearray(model.SerializeToString())
            data[rng.randrange(min(len(data), 3000))] = rng.randrange(256)
            return bytes(data)
    return model


@pytest.mark.parametrize("seed", range(2000 if EXHAUSTIVE else 120))
def test_fuzzed_models(seed):
    rng = random.Random(seed)
    name = save_model(mutate_model(onnx.load(rng.choice(sorted(ROOT.glob("models/*.onnx")))), rng))
    try:
        fftconvert.convert(
            name, "o.onnx", target=rng.choice(TARGETS), skip=["build", "kernels", "engine"]
        )
    except fftconvert.FFTConvertError as error:
        assert type(error) is not fftconvert.ResultsDiffer, error
        assert str(error).strip() and not os.path.exists("o.onnx")


def test_a_crash_in_onnxruntime_is_one_sentence():
    graph = Graph()
    x = graph.input("x", [2, 8])
    model = graph.model(graph.rfft(x, 1), (graph.Mod(graph.Shape(x), 0), np.int64))
    result = subprocess.run(
        [sys.executable, "-m", "fftconvert", "check", save_model(model), "--skip", "build"],
        capture_output=True,
        text=True,
    )
    # A release that reports the division by zero lets the transform be checked alone.
    assert "checked alone" in result.stdout or (result.returncode, result.stderr.count("\n")) == (
        3,
        1,
    )
