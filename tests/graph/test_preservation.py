"""A conversion changes only the transforms, including those in subgraphs and functions."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from onnx import TensorProto, helper

import fftconvert
from benchmarks.graphs import Graph

from ..support import (
    CPU,
    EXHAUSTIVE,
    TARGETS,
    assert_check_passes,
    compute_relative_error,
    convert_unchecked,
    list_operators,
    make_noise,
    run_model,
)


def make_function(name, nodes, **options):
    imports = [helper.make_opsetid("", 20), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, ["a"], ["b"], nodes, imports, **options)


def make_annotated_model():
    graph = Graph()
    x = graph.input("x", ["batch", 16])
    gain = graph.input("gain", [16])
    graph.weights.append(onnx.numpy_helper.from_array(np.ones(16, np.float32), gain))
    graph.constant([1.0, 2.0])
    graph.weights.append(helper.make_tensor("nibbles", TensorProto.INT4, [16], range(-8, 8)))
    graph.Neg(x)
    y = graph.Add(graph.Mul(x, gain), graph.DequantizeLinear("nibbles", 0.5))
    model = graph.model(graph.rfft(graph.Twice(y, domain="local"), 1), y)
    model.functions.append(
        make_function("Twice", [helper.make_node("Add", ["a", "a"], ["b"])], doc_string="doubles")
    )
    model.opset_import[0].version = model.functions[0].opset_import[0].version = 21
    model.model_version = 7
    model.doc_string = "description"
    model.domain = "example"
    model.graph.doc_string = "graph"
    for message in (
        model,
        model.graph,
        *model.graph.node,
        *model.graph.input,
        *model.graph.initializer,
    ):
        message.metadata_props.add(key="origin", value="test")
    return model


@pytest.mark.parametrize("target", TARGETS)
def test_conversion_preserves_everything_but_the_transform(target):
    model = make_annotated_model()
    before = model.SerializeToString()
    result = assert_check_passes(model, target)
    assert model.SerializeToString() == before
    assert list(result.graph.node[:5]) == list(model.graph.node[:5])
    assert list(result.graph.initializer[:4]) == list(model.graph.initializer[:4])
    assert result.metadata_props[0] == model.metadata_props[0]
    for proto in (result, model):
        for field in ("node", "initializer", "value_info"):
            proto.graph.ClearField(field)
        del proto.metadata_props[1:], proto.opset_import[2:]
    assert result == model


def test_model_without_transform_is_unchanged():
    graph = Graph()
    model = graph.model(graph.Relu(graph.input("x", [3])))
    conversion = fftconvert.convert(model)
    assert conversion.model == model and not conversion.inspection.decisions


def test_graphsurgeon_graph_is_accepted():
    graph = Graph()
    model = graph.model(graph.rfft(graph.input("x", [2, 8]), 1))
    assert list_operators(assert_check_passes(gs.import_onnx(model), "plugin")) == ["FFTPlugin"]


def test_default_input_stays_overridable():
    graph = Graph()
    model = graph.model(graph.STFT(graph.input("x", [1, 32]), 4, graph.input("window", [8])))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(8, np.float32), "window"))
    feeds = {"x": make_noise(1, 32), "window": make_noise(8)}
    assert (
        compute_relative_error(
            run_model(convert_unchecked(model, "fused"), **feeds)[0], run_model(model, **feeds)[0]
        )
        < 1e-6
    )


def add_filter(graph, x):
    return graph.irfft(graph.Mul(graph.rfft(x, 1), make_noise(7, 2).astype(float)), 1)


def make_control_flow_model(kind):
    graph = Graph()
    inner = Graph(prefix="inner")
    x = graph.input("x", ["batch", 12])
    if kind == "If":
        other = Graph(prefix="other")
        condition = graph.Greater(graph.ReduceMax(x, keepdims=0), 0.5)
        return graph.model(
            graph.If(
                condition,
                then_branch=inner.body(add_filter(inner, x)),
                else_branch=other.body(add_filter(other, other.Cos(x))),
            )
        )
    if kind == "Loop":
        inner.input("iteration", [], np.int64)
        condition = inner.input("condition", [], bool)
        state = inner.input("state", None)
        y = add_filter(inner, state)
        body = inner.body((inner.Identity(condition), bool), y, inner.Identity(y))
        return graph.model(*graph.Loop(3, True, x, body=body, outputs=2))
    state = inner.input("state", None)
    row = inner.input("row", None)
    y = add_filter(inner, inner.Add(state, row))
    rows = graph.input("rows", [3, 12])
    return graph.model(
        *graph.Scan(
            x,
            rows,
            body=inner.body(y, inner.Neg(y)),
            num_scan_inputs=1,
            scan_input_directions=[1],
            scan_output_axes=[1],
            outputs=2,
        )
    )


CONTROL_FLOW = ["If", "Loop", "Scan"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", CONTROL_FLOW)
def test_transforms_in_subgraphs_are_converted(kind, target):
    model = make_control_flow_model(kind)
    feeds = {"x": make_noise(2, 12)} | ({"rows": make_noise(3, 12)} if kind == "Scan" else {})
    # A build takes a second, so each `kind` is built for only one target.
    should_build = EXHAUSTIVE or TARGETS.index(target) == CONTROL_FLOW.index(kind)
    stages = {"require": ["build"]} if should_build else CPU
    result = fftconvert.convert(model, target=target, **stages).model
    assert "DFT" not in list_operators(result)
    for actual, expected in zip(run_model(result, **feeds), run_model(model, **feeds), strict=True):
        assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("target", TARGETS)
def test_inlining_applies_default_attributes(target):
    graph = Graph()
    dft = helper.make_node("DFT", ["a"], ["b"])
    dft.attribute.append(helper.make_attribute_ref("inverse", onnx.AttributeProto.INT))
    x = graph.input("x", [2, 6, 2])
    model = graph.model(
        graph.Outer(x, domain="local"),
        graph.Spectrum(x, inverse=0, domain="local"),
        graph.Plain(x, domain="local"),
    )
    model.functions.append(
        make_function("Spectrum", [dft], attribute_protos=[helper.make_attribute("inverse", 1)])
    )
    model.functions.append(
        make_function("Outer", [helper.make_node("Spectrum", ["a"], ["b"], domain="local")])
    )
    model.functions.append(plain := make_function("Plain", [helper.make_node("Neg", ["a"], ["b"])]))
    result = assert_check_passes(model, target)
    x = make_noise(2, 6, 2)
    inverse, forward, _ = run_model(result, x=x)
    assert np.allclose([inverse[:, 0], forward[:, 0]], [x.mean(1), x.sum(1)], atol=1e-5)
    assert list(result.functions) == [plain]


@pytest.mark.parametrize("target", TARGETS if EXHAUSTIVE else ["plugin"])
def test_external_data_is_copied_to_the_output(target, tmp_path):
    graph = Graph()
    y = graph.STFT(
        graph.MatMul(graph.input("x", [2, 50]), make_noise(50, 900).astype(float)),
        100,
        np.hanning(400),
    )
    (tmp_path / "in").mkdir()
    onnx.save(
        graph.model(y), tmp_path / "in/m.onnx", save_as_external_data=True, location="weights.bin"
    )
    assert fftconvert.check(tmp_path / "in/m.onnx", target=target, **CPU).passed
    fftconvert.convert(
        tmp_path / "in/m.onnx", tmp_path / "out/m.onnx", target=target, engine=tmp_path / "m.engine"
    )
    (tmp_path / "in/weights.bin").unlink()
    assert (tmp_path / "out/m.onnx.data").stat().st_size == 50 * 900 * 4
    assert (
        onnx.numpy_helper.to_array(onnx.load(tmp_path / "out/m.onnx").graph.initializer[0])
        == make_noise(50, 900)
    ).all()


def test_nodes_out_of_order_are_sorted():
    graph = Graph()
    y = graph.Neg(graph.rfft(graph.input("x", [2, 8]), 1))
    graph.nodes.reverse()
    assert list_operators(assert_check_passes(graph.model(y), "plugin")) == ["FFTPlugin", "Neg"]


def test_false_stored_shape_is_corrected():
    graph = Graph()
    x = graph.input("x", [2, "n", 1])
    spectrum = graph.DFT(x, onesided=1)
    model = graph.model(graph.Add(graph.Abs(spectrum), 1.0))
    model.graph.value_info.append(helper.make_tensor_value_info(spectrum, 1, [2, "n", 2]))
    conversion = fftconvert.convert(model, target="native")
    assert conversion.inspection.repairs == [f"corrected the false stored shape of '{spectrum}'"]
    assert not conversion.model.graph.value_info[0].type.tensor_type.shape.dim[1].dim_param
