"""No input and no unrelated file is overwritten, and an engine must match its record."""

import hashlib
import json
import os
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.files import stage_output

from ..support import make_noise, run_cli, without_gpu
from .test_bad_input import assert_refused


def make_weighted_model(seed=0):
    graph = Graph()
    spectrum = graph.Reshape(graph.rfft(graph.input("x", [2, 16]), 1), [2, 18])
    return graph.model(graph.MatMul(spectrum, make_noise(18, 64, seed=seed)))


def save_with_external_data(model, name, location):
    onnx.save(model, name, save_as_external_data=True, location=location)


@pytest.fixture(autouse=True)
def _enter_model_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FFTCONVERT_DEBUG", "1")
    save_with_external_data(make_weighted_model(), "m.onnx", "weights.bin")


@pytest.mark.parametrize(
    "command",
    [
        "inspect m.onnx --json weights.bin",
        "check . --html weights.bin",
        "check m.onnx --converted other.onnx --junit other.bin",
        "check m.onnx --json real.npz",
        "check m.onnx --markdown fftconvert.toml",
        "convert m.onnx -o weights.bin",
        "convert m.onnx -o fftconvert.toml",
        "build m.onnx -o real.npz",
    ],
)
def test_no_file_that_is_read_is_written(command):
    save_with_external_data(make_weighted_model(), "other.onnx", "other.bin")
    np.savez("real.npz", x=make_noise(2, 16))
    Path("fftconvert.toml").write_text('[defaults]\ninputs = "real.npz"')
    assert_refused(2, "is both", *command.split())


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("config.json", "build m.onnx -o config"),
        ("config.json", "convert m.onnx -o o.onnx --engine config"),
        ("config.timing", "build m.onnx -o config"),
        ("o.onnx.data", "convert m.onnx -o o.onnx"),
    ],
)
def test_no_unrelated_file_is_replaced(name, command):
    Path(name).write_text('{"format": 1}')
    assert_refused(2, f"would replace {name}", *command.split())
    assert Path(name).read_text() == '{"format": 1}'


def test_links_are_written_through_and_earlier_outputs_replaced():
    os.mkdir("store")
    for name in ("o.onnx", "r.json"):
        os.symlink(f"store/{name}", name)
    for _ in range(2):
        assert not run_cli(
            "convert", "m.onnx", "-o", "o.onnx", "--no-check", "--json=r.json"
        ).exit_code
    assert os.path.islink("o.onnx") and sorted(os.listdir("store")) == ["o.onnx", "r.json"]
    assert fftconvert.check("m.onnx", "o.onnx", skip=["build"]).passed


def test_concurrent_writers_leave_one_consistent_result(monkeypatch):
    def write_files(text):
        with stage_output(Path("o")) as temporary:
            temporary.write_text(text)
            temporary.with_name("o.data").write_text(text)

    other_writer, replace = threading.Thread(target=write_files, args=["second"]), os.replace

    def replace_and_start_other_writer(source, destination):
        replace(source, destination)
        if other_writer.ident is None:
            other_writer.start()
            other_writer.join(0.2)

    monkeypatch.setattr(os, "replace", replace_and_start_other_writer)
    write_files("first")
    other_writer.join()
    assert Path("o").read_text() == Path("o.data").read_text()


@pytest.mark.parametrize("output", [None, "build/m.onnx"])
def test_a_returned_model_holds_its_own_weights(output, monkeypatch):
    conversion, original = fftconvert.convert("m.onnx", output, check=False), make_weighted_model()
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    for location in ("weights.bin", "m.onnx.data"):
        save_with_external_data(make_weighted_model(seed=1), "decoy.onnx", location)
    assert fftconvert.check(original, conversion.model, skip=["build"]).passed


def test_external_weights_that_changed_after_conversion_are_refused():
    conversion = fftconvert.convert("m.onnx", "o.onnx", check=False)
    os.truncate("o.onnx.data", 1 << 16)
    with pytest.raises(fftconvert.UsageError, match="changed since"):
        fftconvert.check("m.onnx", conversion.model)


@without_gpu
def test_an_engine_must_be_built_from_the_checked_model():
    fftconvert.convert("m.onnx", "o.onnx", engine="e", target="native", check=False)
    onnx.save(make_weighted_model(seed=1), "other.onnx")
    Path("notes.txt").write_text("no engine")
    command = ["check", "m.onnx", "--engine", "e"]
    assert run_cli(*command).exit_code == run_cli(*command, "--converted", "o.onnx").exit_code == 0
    assert_refused(2, "another model", "check", "other.onnx", "--engine", "e")
    assert_refused(2, "no record", "check", "m.onnx", "--engine", "notes.txt")

    record = json.loads(Path("e.json").read_text())
    digests = (hashlib.sha256(Path(n).read_bytes()).digest() for n in ("o.onnx", "o.onnx.data"))
    digest_of_0_1 = {"source_sha256": hashlib.sha256(b"".join(digests)).hexdigest()}
    Path("e.json").write_text(json.dumps(record | digest_of_0_1))
    assert run_cli(*command, "--converted", "o.onnx").exit_code == 0

    changes = {"profiles": 3}, {"profiles": {"x": {}}}, {"tensorrt_version": None}, {"format": []}
    for text in (*(json.dumps(record | item) for item in changes), json.dumps(record)[:60]):
        Path("e.json").write_text(text)
        assert_refused(2, "e.json is damaged", *command)
    assert not fftconvert.build("o.onnx", "e").reused
    os.truncate("e", 1000)
    assert_refused(2, "truncated", *command)
