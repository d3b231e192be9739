"""--input and --expected."""

import numpy as np
import onnx
import pytest
import soundfile

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.graph.io import load_model
from fftconvert.verification.inputs.user_data import read_user_data

from ..support import CPU, make_noise, run_cli

SIGNAL = make_noise(2, 64)
SPECTRUM = np.fft.rfft(SIGNAL.astype(float)) * 3


@pytest.fixture(autouse=True)
def write_fixtures(tmp_path, monkeypatch):
    graph = Graph()
    spectrum = graph.rfft(graph.input("x", ["batch", "samples"]), 1)
    gain = graph.Cast(graph.input("gain", ["batch"], np.int64), to=onnx.TensorProto.FLOAT)
    model = graph.model(graph.Mul(spectrum, graph.Unsqueeze(gain, [1, 2])))
    model.graph.node[-1].output[0] = model.graph.output[0].name = "y"
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "a.onnx")
    np.save("x.npy", SIGNAL)
    np.savez("both.npz", x=SIGNAL, gain=[3, 3], y=SPECTRUM)
    np.savez("y.npz", y=np.stack([SPECTRUM.real, SPECTRUM.imag], -1))
    soundfile.write("mono.wav", SIGNAL[0] / 4, 16000)
    soundfile.write("stereo.wav", SIGNAL.T / 4, 16000)


def run_check_command(flags):
    return run_cli("check", "a.onnx", "--skip", "build", *flags.split())


@pytest.mark.parametrize(
    "flags",
    [
        "--expected both.npz",
        "--inputs both.npz --expected both.npz",
        "--inputs both.npz --expected y.npz",
        "--input x=x.npy --input gain=3 --expected y.npz",
    ],
)
def test_expected_outputs_catch_wrong_export(flags):
    assert run_check_command(flags).exit_code == 0
    model = onnx.load("a.onnx")
    model.graph.node[-1].op_type = "Div"
    onnx.save(model, "a.onnx")
    result = run_cli("convert", "a.onnx", "-o", "b.onnx", "--skip", "build", *flags.split())
    assert result.exit_code == 1 and "'y (expected)'" in result.stderr and "export" in result.stderr


def test_remaining_inputs_are_generated_with_matching_shapes():
    result = fftconvert.check("a.onnx", input={"x": make_noise(5, 24)}, **CPU)
    assert result.passed and result.inputs[0] == "noise at x:5x24,gain:5, with the given 'x'"
    result = fftconvert.check("a.onnx", input=["gain=2"], **CPU)
    assert result.passed and any(
        name.startswith("tone") and "gain=2" in name for name in result.inputs
    )


def test_config_accepts_input_and_expected_keys(tmp_path, monkeypatch):
    keys = 'input = { x = "x.npy", gain = 3 }\nexpected = "y.npz"\nskip = ["build"]'
    (tmp_path / "fftconvert.toml").write_text(f"[defaults]\n{keys}")
    monkeypatch.chdir(tmp_path.parent)
    assert run_cli("check", tmp_path / "a.onnx").exit_code == 0
    assert run_cli("check", tmp_path / "a.onnx", "--input", "gain=4").exit_code == 1
    assert run_cli("check", tmp_path / "a.onnx", "--json", tmp_path / "y.npz").exit_code == 2


@pytest.mark.parametrize(
    ("file", "shape", "expected"),
    [
        ("mono", ["n"], SIGNAL[0]),
        ("mono", ["b", "n"], SIGNAL[:1]),
        ("mono", ["b", 1, 64], SIGNAL[None, :1]),
        ("mono", ["b", "n", 1], SIGNAL[:1, :, None]),
        ("stereo", ["b", "c", "n"], SIGNAL[None]),
        ("stereo", [2, "n"], SIGNAL),
        ("stereo", ["b", "n", 2], SIGNAL.T[None]),
    ],
)
def test_audio_file_takes_layout_of_input(file, shape, expected):
    graph = Graph()
    model = load_model(graph.model(graph.Neg(graph.input("x", shape))))
    actual = read_user_data(model, {"input": f"x={file}.wav"}).make_feeds()["x"]
    np.testing.assert_allclose(actual, expected / 4, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input gian=1", "no input 'gian'; did you mean 'gain'"),
        ("--input both.npz", "NAME=VALUE"),
        ("--input gain=1 --input gain=2", "'gain' is given twice"),
        ("--input gain=0.5", "'gain' [batch] is int64, which cannot hold 0.5"),
        ("--input gain=x.npy", "'gain' [batch] is int64, but x.npy has float32 [2, 64]"),
        ("--input x=absent.wav", "Cannot read absent.wav"),
        ("--input x=loud", "a number, an .npy or a .wav"),
        ("--input x=stereo.wav", "64 samples in 2 channels"),
        ("--input x=bad.wav", "bad.wav is not a sound file"),
        ("--input x=bad.npy", "bad.npy is not an .npy"),
        ("--expected y.npz", "'x' [batch, samples] is missing"),
        ("--inputs both.npz --expected none.npz", "output 'y' is missing from none.npz"),
        ("--inputs both.npz --expected other.npz", "no output 'z'"),
        ("--inputs both.npz --expected short.npz", "'y' [2, 33, 2] is float32, but short.npz"),
        ("--inputs both.npz --expected whole.npz", "whole.npz has int64"),
    ],
)
def test_invalid_data_gives_specific_message(flags, message, tmp_path):
    np.savez("none.npz", x=SIGNAL)
    np.savez("other.npz", z=SIGNAL)
    np.savez("short.npz", y=SPECTRUM[:, 1:])
    np.savez("whole.npz", y=np.ones((2, 33, 2), np.int64))
    for name in ("bad.wav", "bad.npy"):
        (tmp_path / name).write_text("text")
    result = run_check_command(flags)
    assert result.exit_code == 2 and message in result.stderr, result.output
