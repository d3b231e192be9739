"""What `bench` times and reports, with a stub for the GPU timer."""

import json

import numpy as np
import onnx
import pytest

from benchmarks.graphs import Graph
from fftconvert.bench import targets
from fftconvert.engine.builder import BuildRejectedError
from fftconvert.graph.tensorrt_support import find_unsupported_nodes

from ..support import list_operators, make_noise, run_cli


@pytest.fixture
def timed_engines(monkeypatch):
    """The operators, the profile and the input's shape of each engine that was timed."""
    calls = []

    def time_engine(model, profile, feeds):
        if refusals := find_unsupported_nodes(model.proto):
            raise BuildRejectedError(f"{refusals[0].reason}.")
        calls.append((list_operators(model.proto), profile["x"]["max"], feeds["x"].shape))
        return float(len(calls))

    monkeypatch.setattr(targets, "get_gpu_name", lambda: "stub")
    monkeypatch.setattr(targets, "time_engine", time_engine)
    return calls


def run_bench(transform, directory, *flags):
    graph = Graph()
    onnx.save(graph.model(transform(graph, graph.input("x", ["batch", 256]))), directory / "m.onnx")
    result = run_cli("bench", directory / "m.onnx", "--json", "-", *flags)
    assert result.exit_code == 0, result.stderr
    return {
        timing["target"]: timing for timing in json.loads(result.stdout)["models"][0]["timings"]
    }


def test_the_original_is_timed_on_the_same_inputs(timed_engines, tmp_path):
    np.savez(inputs := tmp_path / "x.npz", x=make_noise(3, 256))
    timings = run_bench(lambda g, x: g.STFT(x, 16, np.hanning(64)), tmp_path, "--inputs", inputs)
    assert list(timings) == ["plugin", "fused", "native", "original"]
    assert [timing["microseconds"] for timing in timings.values()] == [1, 2, 3, 4]
    assert ["STFT" in op_types for op_types, *_ in timed_engines] == [False, False, False, True]
    assert {shape for _, *shapes in timed_engines for shape in shapes} == {(3, 256)}


def test_an_original_that_tensorrt_refuses_costs_no_other_timing(timed_engines, tmp_path):
    timings = run_bench(lambda g, x: g.rfft(x, 1), tmp_path, "--shapes", "x:2x256")
    assert len(timed_engines) == 3 and timings["original"]["microseconds"] is None
    assert timings["original"]["measured"].startswith("TensorRT-RTX has no such operator")
