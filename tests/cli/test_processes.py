"""A stopped command leaves no process or file behind. The builder is a stub that never returns."""

import os
import signal
import subprocess
import sys

import onnx
import pytest

from benchmarks.graphs import Graph

# Python imports this at start-up. The pipe ends only when every process that holds it has.
STALLED_BUILDER = """
import json, sys, time

def stall(*_, **__):
    with open({pipe!r}, "w") as pipe:
        print("building", file=pipe, flush=True)
        time.sleep(600)

if "fftconvert.processes" in sys.orig_argv:
    json.load = stall
"""


@pytest.mark.parametrize(
    ("command", "stop", "code"),
    [
        ("convert a.onnx -o out/o.onnx", signal.SIGINT, 130),
        ("convert a.onnx -o out/o.onnx --engine out/e", signal.SIGKILL, -9),
        ("check . --jobs 1 --json out/r.json", signal.SIGKILL, -9),
    ],
)
def test_nothing_outlives_a_stopped_command(command, stop, code, tmp_path):
    graph = Graph()
    model = graph.model(graph.rfft(graph.input("x", [2, 16]), 1))
    for name in ("a.onnx", "b.onnx"):
        onnx.save(model, tmp_path / name)
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "out").mkdir()
    (tmp_path / "sitecustomize.py").write_text(STALLED_BUILDER.format(pipe=str(pipe)))
    paths = os.pathsep.join([str(tmp_path), *map(os.path.abspath, sys.path)])
    process = subprocess.Popen(
        [sys.executable, "-m", "fftconvert", *command.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths, "TMPDIR": str(tmp_path / "out")},
        stdout=subprocess.PIPE,
    )
    with pipe.open() as builder:
        assert builder.readline() == "building\n"
        process.send_signal(stop)
        process.communicate(timeout=60)
        assert builder.read() == ""
    left = {path.name for path in (tmp_path / "out").iterdir()} - {".ses"}  # onnxruntime writes it.
    assert (process.returncode, left) == (code, set())
