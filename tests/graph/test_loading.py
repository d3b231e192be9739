"""Loading models from files and objects."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.graph.io import load_model
from fftconvert.graph.protos import iterate_graphs
from fftconvert.graph.shape_inference import propagation

from ..support import compute_relative_error, convert_unchecked, list_operators, make_noise
from .test_preservation import make_function


def make_spectrum_model():
    graph = Graph()
    return graph.model(graph.rfft(graph.MatMul(graph.input("x", [2, 40]), make_noise(40, 16)), 1))


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", [".textproto", ".onnxtxt", ".json"])
def test_text_formats_are_loaded(suffix, tmp_path):
    path = tmp_path / f"m{suffix}"
    onnx.save(make_spectrum_model(), path)
    assert list_operators(convert_unchecked(path)) == ["MatMul", "FFTPlugin"]
    path.write_bytes(make_spectrum_model().SerializeToString())
    assert list_operators(convert_unchecked(path)) == ["MatMul", "FFTPlugin"]
    path.write_text("{ not a model")
    with pytest.raises(fftconvert.UsageError, match=r"not a model in ONNX's \w+ format"):
        convert_unchecked(path)


def make_sparse_tensor(name):
    values = numpy_helper.from_array(np.float32([2, 3]), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([1, 5])), [8])


def test_sparse_tensors_survive_inlining():
    graph = Graph()
    branch = Graph(prefix="branch")
    body = branch.body(branch.Mul("x", "inner"))
    body.sparse_initializer.append(make_sparse_tensor("inner"))
    other = helper.make_graph(
        [helper.make_node("Neg", ["x"], ["n"])],
        "other",
        [],
        [helper.make_tensor_value_info("n", 1, None)],
    )
    graph.input("x", [2, 8])
    y = graph.Add(
        graph.If(graph.input("which", [], bool), then_branch=body, else_branch=other), "outer"
    )
    model = graph.model(graph.Spectrum(graph.Unsqueeze(y, [-1]), domain="local"))
    model.functions.append(make_function("Spectrum", [helper.make_node("DFT", ["a"], ["b"])]))
    model.graph.sparse_initializer.append(make_sparse_tensor("outer"))
    result = convert_unchecked(model, "native")
    feeds = {"x": make_noise(2, 8), "which": np.array(True)}
    preserved = [
        tensor
        for subgraph in iterate_graphs(result.graph)
        for tensor in subgraph.sparse_initializer
    ]
    assert preserved == [make_sparse_tensor("outer"), make_sparse_tensor("inner")]
    actual, expected = (
        onnxruntime.InferenceSession(m.SerializeToString()).run(None, feeds)[0]
        for m in (result, model)
    )
    assert compute_relative_error(actual, expected) < 1e-5


def test_sparse_window_is_a_constant():
    graph = Graph()
    model = graph.model(graph.STFT(graph.input("x", [1, 32]), 4, "window"))
    model.graph.sparse_initializer.append(make_sparse_tensor("window"))
    (node,) = convert_unchecked(model, "fused").graph.node
    assert helper.get_node_attr_value(node, "tables") == [0, 2, 0, 0, 0, 3, 0, 0]


def test_registered_proto_finds_its_external_data_unless_it_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    onnx.save(make_spectrum_model(), "out/m.onnx", save_as_external_data=True, location="m.data")
    (tmp_path / "m.data").write_bytes(bytes(40 * 16 * 4))
    proto = load_model("out/m.onnx").register_external_data()
    model = load_model(proto)
    assert (model.read_array(model.proto.graph.initializer[0]) == make_noise(40, 16)).all()
    assert not model.proto.metadata_props
    (tmp_path / "m.data").replace("out/m.data")
    with pytest.raises(fftconvert.UsageError, match="have changed since"):
        load_model(proto)


def test_bug_in_shape_rule_is_not_reported_as_invalid_model(monkeypatch):
    monkeypatch.setitem(propagation._RULES, "MatMul", lambda node, left, right: left.shape + 1)
    with pytest.raises(TypeError):
        fftconvert.inspect(make_spectrum_model())


def test_node_with_too_many_inputs_is_rejected():
    graph = Graph()
    x = graph.input("x", [2, 8])
    model = graph.model(graph.Rfft(x, x, domain="com.microsoft"))
    with pytest.raises(fftconvert.UsageError, match="wrong inputs or outputs"):
        fftconvert.inspect(model)
