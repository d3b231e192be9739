"""Models whose shapes contradict each other, with onnxruntime as the oracle."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.graph.io import load_model
from fftconvert.graph.shape_inference.contradictions import require_consistent_shapes

from ..support import TARGETS, make_noise, run_cli
from .test_preservation import make_function

BIN_COUNT = 33
MAX_INDEX = 2**63 - 1


def make_ones(*shape):
    return np.ones(shape, np.float32)


def make_magnitude(dft_length=64):
    """Return a graph and the magnitude of its spectrum, of shape [batch, 4, bins]."""
    graph = Graph()
    spectrum = graph.rfft(graph.input("x", ["batch", 4, 64]), 2, dft_length)
    return graph, graph.ReduceL2(spectrum, [-1], keepdims=0)


def is_runnable(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        session.run(None, {"x": make_noise(3, 4, 64)})
    except Exception:  # onnxruntime's errors have no common base class.
        return False
    return True


# Each case is valid if `n` is BIN_COUNT, and contradictory if `n` is BIN_COUNT + 2.
EXTENT_CASES = {
    "Add": lambda g, x, n: g.Add(x, make_ones(n)),
    "BatchNormalization": lambda g, x, n: g.BatchNormalization(
        g.Transpose(x, perm=[0, 2, 1]), *[make_ones(n)] * 4
    ),
    "Concat": lambda g, x, n: g.Concat(x, g.Pad(x, [0, n - BIN_COUNT], "", [0]), axis=1),
    "Conv": lambda g, x, n: g.Conv(g.Transpose(x, perm=[0, 2, 1]), make_ones(2, n, 1)),
    "Conv bias": lambda g, x, n: g.Conv(x, make_ones(BIN_COUNT, 4, 1), make_ones(n)),
    "Conv kernel": lambda g, x, n: g.Conv(x, make_ones(2, 4, n)),
    "ConvTranspose": lambda g, x, n: g.ConvTranspose(
        g.Transpose(x, perm=[0, 2, 1]), make_ones(n, 2, 3)
    ),
    "Einsum": lambda g, x, n: g.Einsum(x, make_ones(n, 5), equation="bck,km->bcm"),
    "Einsum of three": lambda g, x, n: g.Einsum(
        x, make_ones(n, 5), make_ones(5), equation="bck,km,m->bc"
    ),
    "Expand": lambda g, x, n: g.Expand(x, [1, 1, n]),
    "Gather": lambda g, x, n: g.Gather(x, [n - 1], axis=2),
    "Gather table": lambda g, x, n: g.Gather(x, np.arange(100) % n, axis=2),
    "Gemm": lambda g, x, n: g.Gemm(g.Flatten(x, axis=2), make_ones(5, n), transB=1),
    "Gemm bias": lambda g, x, n: g.Gemm(g.Flatten(x), make_ones(132, 33), make_ones(n)),
    "GRU": lambda g, x, n: g.GRU(x, make_ones(1, 6, n), make_ones(1, 6, 2), hidden_size=2),
    "InstanceNormalization": lambda g, x, n: g.InstanceNormalization(
        g.Transpose(x, perm=[0, 2, 1]), make_ones(n), make_ones(n)
    ),
    "LayerNormalization": lambda g, x, n: g.LayerNormalization(x, make_ones(n)),
    "MatMul": lambda g, x, n: g.MatMul(x, make_ones(n, 5)),
    "MatMul batch": lambda g, x, n: g.MatMul(g.Unsqueeze(x, [3, 4]), make_ones(n, 1, 2)),
    "MatMul vector": lambda g, x, n: g.MatMul(x, make_ones(n)),
    "Mul of dynamic extents": lambda g, x, n: g.Mul(
        g.Pad(x, [0, 2], "", [0]), g.Pad(x, [0, n - 31], "", [0])
    ),
    "PRelu": lambda g, x, n: g.PRelu(x, make_ones(n)),
    "Reshape": lambda g, x, n: g.Reshape(x, [0, 4 * n]),
    "Reshape with -1": lambda g, x, n: g.Reshape(x, [0, -1, n]),
    "ScatterElements": lambda g, x, n: g.ScatterElements(
        x, np.zeros((1, 1, BIN_COUNT), np.int64), make_ones(1, 1, n)
    ),
    "ScatterND": lambda g, x, n: g.ScatterND(x, [[0]], make_ones(1, 4, n)),
    "Split": lambda g, x, n: g.Split(x, [3, n - 3], axis=2, outputs=2)[0],
    "Squeeze": lambda g, x, n: g.Squeeze(g.Slice(x, [0], [n - 32], [2]), [2]),
    "Where": lambda g, x, n: g.Where(np.ones(n, bool), x, 0.0),
}
# Each case is valid if `axis` is 2, and contradictory if `axis` is 3.
RANK_CASES = {
    "Concat": lambda g, x, axis: g.Concat(x, x, axis=axis),
    "Conv": lambda g, x, axis: g.Conv(x, make_ones(2, 4, *[1] * (axis - 1))),
    "Einsum": lambda g, x, axis: g.Einsum(
        x, make_ones(BIN_COUNT), equation=f"{'abc'[:axis]}k,k->a"
    ),
    "GatherElements": lambda g, x, axis: g.GatherElements(x, np.zeros([1] * (axis + 1), np.int64)),
    "Gemm": lambda g, x, axis: g.Gemm(g.Flatten(x), make_ones(132, *[1] * (axis - 1))),
    "MaxPool": lambda g, x, axis: g.MaxPool(x, kernel_shape=[1] * (axis - 1)),
    "Pad": lambda g, x, axis: g.Pad(x, [0, 0] * (axis + 1)),
    "ReduceMean": lambda g, x, axis: g.ReduceMean(x, [axis]),
    "Slice": lambda g, x, axis: g.Slice(x, [0], [MAX_INDEX], [axis]),
    "Softmax": lambda g, x, axis: g.Softmax(x, axis=axis),
    "Tile": lambda g, x, axis: g.Tile(x, [1] * (axis + 1)),
    "Transpose": lambda g, x, axis: g.Transpose(x, perm=list(range(axis + 1))),
}
CASES = {
    **{name: (case, BIN_COUNT, BIN_COUNT + 2) for name, case in EXTENT_CASES.items()},
    **{f"{name} rank": (case, 2, 3) for name, case in RANK_CASES.items()},
}


@pytest.mark.parametrize("name", CASES)
def test_model_is_rejected_exactly_if_it_cannot_run(name):
    add_nodes, *parameters = CASES[name]
    models = []
    for parameter in parameters:
        graph, magnitude = make_magnitude()
        models.append(graph.model(add_nodes(graph, magnitude, parameter)))
    valid_model, invalid_model = models
    assert is_runnable(valid_model) and not is_runnable(invalid_model)
    require_consistent_shapes(load_model(valid_model))
    node = invalid_model.graph.node[-1]
    message = f"{node.op_type} node '{node.name}' cannot run.*likely cause"
    with pytest.raises(fftconvert.ConversionError, match=message):
        require_consistent_shapes(load_model(invalid_model))
    with pytest.raises(fftconvert.ConversionError, match=message):
        fftconvert.convert(invalid_model, target="fused", check=False)


@pytest.mark.parametrize("flags", [[], ["--no-check"]])
@pytest.mark.parametrize("target", TARGETS)
def test_wrong_dft_length_is_named_and_nothing_is_written(target, flags, tmp_path):
    graph, magnitude = make_magnitude(dft_length=1)
    onnx.save(
        graph.model(graph.MatMul(magnitude, make_noise(BIN_COUNT, 8))), path := tmp_path / "a.onnx"
    )
    result = run_cli("convert", path, "-o", tmp_path / "b.onnx", "--target", target, *flags)
    message = " ".join(result.output.split())
    assert result.exit_code == 3 and list(tmp_path.iterdir()) == [path]
    assert "MatMul node" in message and "are 1 and 33" in message
    assert "dft_length of 1 for an axis of 64" in message


def make_model_with_declared_output(shape):
    graph = Graph()
    model = graph.model(output := graph.Abs(graph.rfft(graph.input("x", [2, 64]), 1)))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(output, TensorProto.FLOAT, shape))
    return model


@pytest.mark.parametrize("target", TARGETS)
def test_false_output_rank_is_rejected(target):
    message = r"Abs node .* \[2, 33, 2\], but the model declares \[2, 33\].*real and imaginary"
    with pytest.raises(fftconvert.ConversionError, match=message):
        fftconvert.convert(make_model_with_declared_output([2, 33]), target=target, check=False)


def test_false_output_extent_is_repaired():
    model = fftconvert.convert(make_model_with_declared_output([2, 64, 2]), check=False).model
    dims = model.graph.output[0].type.tensor_type.shape.dim
    assert [dim.dim_value for dim in dims] == [2, 33, 2]


def test_first_false_stored_shape_is_named_as_the_cause():
    graph = Graph()
    transposed = graph.Transpose(graph.input("x", [3, 4]), perm=[0, 1])
    model = graph.model(graph.MatMul(graph.Relu(transposed), make_ones(3, 2)))
    model.graph.value_info.append(helper.make_tensor_value_info(transposed, 1, [4, 3]))
    with pytest.raises(fftconvert.ConversionError, match=r"Transpose .* \[3, 4\], not \[4, 3\]"):
        fftconvert.convert(model, check=False)


def make_model_with_invalid_branch(make_condition):
    graph, magnitude = make_magnitude()
    then_graph = Graph(prefix="then")
    else_graph = Graph(prefix="else")
    output = graph.If(
        make_condition(graph, magnitude),
        then_branch=then_graph.body(then_graph.Squeeze(magnitude, [1])),
        else_branch=else_graph.body(else_graph.Neg(magnitude)),
    )
    return load_model(graph.model(output))


def test_only_reachable_branches_are_checked():
    require_consistent_shapes(
        make_model_with_invalid_branch(lambda g, x: g.Equal(g.Gather(g.Shape(x), 1), 1))
    )
    model = make_model_with_invalid_branch(lambda g, x: g.Less(g.ReduceMax(x, keepdims=0), 1.0))
    with pytest.raises(fftconvert.ConversionError, match="Squeeze node"):
        require_consistent_shapes(model)


def test_contradiction_in_local_function_is_rejected():
    graph, magnitude = make_magnitude()
    model = graph.model(graph.Square(magnitude, domain="local"))
    model.functions.append(make_function("Square", [helper.make_node("MatMul", ["a", "a"], ["b"])]))
    with pytest.raises(fftconvert.ConversionError, match="Square node"):
        require_consistent_shapes(load_model(model))


def test_shapes_that_only_runtimes_accept_are_not_rejected():
    graph = Graph()
    signal = graph.Flatten(graph.input("x", ["batch", 4, 64]))
    model = graph.model(graph.STFT(signal, [4], make_ones(16)))
    assert is_runnable(model)
    require_consistent_shapes(load_model(model))
