"""Only the layers that are identical in both models are shared, and they run once."""

import gc

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.verification.runners import segment
from fftconvert.verification.runners.segment import Segment

from ..support import CPU, convert_unchecked, make_noise
from .fault_injection import copy_model, find_transform_outputs, inject_gain

WIDTH = 512
INPUTS = {"x": make_noise(2, 4, WIDTH)}


def build_network():
    """Put a heavy layer on each side of a transform, and one in parallel with it."""
    graph = Graph()
    first, second, parallel = (make_noise(WIDTH, WIDTH, seed=seed) / 20 for seed in range(3))
    x = graph.input("x", [2, 4, WIDTH])
    hidden = graph.Softmax(graph.MatMul(x, first))
    spectrum = graph.DFT(graph.Reshape(hidden, [2, 4, WIDTH // 2, 2]))
    y = graph.MatMul(graph.Tanh(graph.Reshape(spectrum, [2, 4, WIDTH])), second)
    return graph.model(graph.Add(y, graph.MatMul(hidden, parallel)))


def check_graph(original, model):
    return fftconvert.check(original, model, inputs=INPUTS, **CPU).stage("graph")


@pytest.mark.parametrize("external", [False, True])
def test_layer_before_transform_runs_once(external, monkeypatch, tmp_path):
    original, executed_nodes, run = build_network(), [], Segment.run
    first = original.graph.node[0].name
    onnx.save(original, path := tmp_path / "m.onnx", save_as_external_data=external)
    monkeypatch.setattr(
        Segment, "run", lambda self, x: executed_nodes.extend(self.nodes) or run(self, x)
    )
    assert fftconvert.convert(path, tmp_path / "out/m.onnx", inputs=INPUTS, **CPU).check.passed
    assert [node.name for node in executed_nodes].count(first) == 1


@pytest.mark.parametrize("layer", range(3))
def test_one_changed_weight_in_any_layer_is_caught(layer):
    faulty = convert_unchecked(original := build_network())
    tensor = [weight for weight in faulty.graph.initializer if weight.dims == [WIDTH, WIDTH]][layer]
    weights = numpy_helper.to_array(tensor).copy()
    weights[-1, -1] += 1
    tensor.raw_data = weights.tobytes()
    assert "errs by" in check_graph(original, faulty).detail


def test_fault_between_shared_layers_is_caught():
    model = convert_unchecked(original := build_network())
    (value,) = find_transform_outputs(model)
    assert check_graph(original, model).status == "passed"
    assert "errs by" in check_graph(original, inject_gain(model, value)).detail


def test_heaviest_segments_get_threads():
    graph, weight_counts = Graph(), set()
    x = graph.input("x", [2, WIDTH])
    for seed in range(8):
        pairs = graph.Reshape(
            graph.MatMul(x, make_noise(WIDTH, WIDTH, seed=seed) / 500), [2, -1, 2]
        )
        x = graph.Reshape(graph.DFT(pairs), [2, WIDTH])
    model = graph.model(graph.MatMul(graph.Tanh(x), make_noise(WIDTH, 4 * WIDTH)))

    def record_threads(*_):
        assert len(segment._threaded_segments) <= 6
        weight_counts.update(segment._threaded_segments.values())

    gc.collect()  # An earlier check's segments may still hold threads.
    assert fftconvert.check(model, progress=record_threads, **CPU).passed
    assert max(weight_counts) >= 4 * WIDTH * WIDTH


def test_nodes_under_another_opset_are_not_shared():
    """Until opset 13, Softmax flattened its input from axis 1."""
    graph = Graph(opset=12)
    x = graph.input("x", [2, 4, WIDTH])
    original = graph.model(graph.Softmax(graph.MatMul(x, np.eye(WIDTH))))
    (relabeled := copy_model(original)).opset_import[0].version = 13
    assert check_graph(original, relabeled).status == "failed"
