"""Many models, and fftconvert.toml."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from benchmarks.graphs import Graph

from ..support import TARGETS, make_noise, run_cli


@pytest.fixture(autouse=True)
def _write_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("zoo/speech").mkdir(parents=True)
    graph = Graph()
    model = graph.model(graph.rfft(graph.input("x", ["batch", 16]), 1))
    for name in ("a", "b", "speech/c"):
        onnx.save(model, f"zoo/{name}.onnx")


def run_check(*arguments, code=0):
    result = run_cli("check", *arguments, "--skip", "build", "--json", "-")
    assert result.exit_code == code, result.stderr
    document = json.loads(result.stdout)
    assert (document["format"], document["command"]) == (1, "check")
    return {report["model"]: report for report in document["models"]}


def test_a_directory_check_continues_after_a_failure():
    Path("zoo/b.onnx").write_bytes(b"")
    assert [report["exit_code"] for report in run_check("zoo", code=2).values()] == [0, 2, 0]


def test_a_crashed_worker_fails_only_one_model():
    def kill_the_first_worker():
        while not (workers := multiprocessing.active_children()):
            time.sleep(0.01)
        os.kill(workers[0].pid, signal.SIGKILL)

    threading.Thread(target=kill_the_first_worker, daemon=True).start()
    first, *rest = run_check("zoo", "--jobs", 1, code=3).values()
    assert "crashed" in first["error"] and [report["exit_code"] for report in rest] == [0, 0]


def test_shards_cover_each_model_once():
    assert sorted([*run_check("zoo", "--shard", "1/2"), *run_check("zoo", "--shard", "2/2")]) == [
        "zoo/a.onnx",
        "zoo/b.onnx",
        "zoo/speech/c.onnx",
    ]
    assert [
        run_cli("check", "zoo", "--shard", shard).exit_code for shard in ("0/2", "3/2", "4/4")
    ] == [
        2,
        2,
        2,
    ]


CONFIG = """format = 1
[defaults]
shapes = "x:3x16"
[models.'speech\\c.onnx']
inputs = 'speech\\real.npz'
[models."b*"]
target = "native"
min-shapes = { x = [1, 16] }
max_shapes = "x:5x16"
tolerance = 0.25
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_config_applies_per_model_options(encoding, newline):
    np.savez("zoo/speech/real.npz", x=make_noise(7, 16))
    Path("zoo/fftconvert.toml").write_text(CONFIG, encoding, newline=newline)
    a, b, c = (report["check"] for report in run_check("zoo").values())
    assert a["inputs"][0] == "noise at x:3x16" and c["inputs"][0].endswith("real.npz")
    assert b["inputs"][:10:5] == ["noise at x:5x16", "noise at x:1x16"]
    assert b["stages"][0]["comparisons"][0]["allowed"] == 0.25
    assert "target native" in run_cli("inspect", "zoo/b.onnx").stdout
    assert "target fused" in run_cli("inspect", "zoo/b.onnx", "--target", "fused").stdout
    assert run_check("zoo/b.onnx", "--shapes", "x:[9,16]")["zoo/b.onnx"]["check"]["inputs"][
        :-1:5
    ] == ["noise at x:9x16"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[defaults]\ntolerence = 1", "no key 'tolerence'; did you mean 'tolerance'?"),
        (b"[default]", "did you mean 'defaults'?"),
        (b'[models."aa.onnx"]', "did you mean 'a.onnx'?"),
        (b"[models.a.onnx]", "in quotes"),
        (b'[defaults]\ntarget = "fuse"', "did you mean 'fused'?"),
        (b'[defaults]\ntolerance = "1e-3"', "takes a float"),
        (b"format = 2", "reads format 1"),
        (b"[defaults", "not valid TOML"),
        ("format = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_invalid_config_is_refused_with_the_cause(text, message):
    Path("zoo/fftconvert.toml").write_bytes(text)
    result = run_cli("check", "zoo/a.onnx")
    assert result.exit_code == 2 and message in result.stderr


def test_a_shape_flag_accepts_several_words():
    graph = Graph()
    onnx.save(
        graph.model(
            graph.rfft(graph.Add(graph.input("x", ["n", 8]), graph.input("y", ["m", 8])), 1)
        ),
        "two.onnx",
    )
    assert (
        run_check("--shapes", "x:[3,8]", "y:[1,8]", "two.onnx")["two.onnx"]["check"]["inputs"][0]
        == "noise at x:3x8,y:1x8"
    )


@pytest.mark.parametrize("target", TARGETS)
def test_nothing_but_json_reaches_standard_output(target):
    graph = Graph(ml_dtypes.bfloat16)
    signal = graph.input("x", [2, 64, 1])
    onnx.save(graph.model(graph.Mul(graph.STFT(signal, 4, np.hanning(16)), 0.5)), "half.onnx")
    result = run_cli("check", "half.onnx", "--target", target, "--skip", "build", "--json", "-")
    assert json.loads(result.stdout)["models"][0]["exit_code"] == 0


@pytest.mark.parametrize("flags", [[], ["--verbose"]])
def test_verbose_shows_the_logs_of_the_converter_and_of_its_worker(flags):
    command = "convert zoo/a.onnx -o out.onnx --engine e --no-check --shapes x:2x16".split()
    result = subprocess.run(
        [sys.executable, "-m", "fftconvert", *command, *flags],
        capture_output=True,
        text=True,
        check=True,
    )
    for logger in ("fftconvert.passes", "fftconvert_plugins.compiler"):
        assert (f" ms {logger}" in result.stderr) == bool(flags)
