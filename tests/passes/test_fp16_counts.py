"""--fp16 keeps lengths, counts and indices, and the values that scale with them, in fp32."""

import numpy as np
import pytest
from onnx import TensorProto

from benchmarks.graphs import Graph
from fftconvert.graph.io import load_model
from fftconvert.graph.ir import get_dtype
from fftconvert.graph.shape_inference.propagation import infer_shapes

from ..support import convert_unchecked, make_noise


def cast_to_float(graph, value):
    return graph.Cast(value, to=TensorProto.FLOAT)


def emit_length(graph):
    return cast_to_float(graph, graph.Shape("x", start=1, end=2))


def emit_positions(graph):
    return graph.Range(0.0, graph.Squeeze(emit_length(graph)), 1.0)


def emit_mask_count(graph, scores):
    return graph.ReduceSum(cast_to_float(graph, graph.Greater(scores, 0.5)), [1])


# Each function receives the network's scores, of shape [1, frames, 4].
COUNT_VALUES = {
    "shape": lambda g, y: g.Mul(y, emit_length(g)),
    "chain": lambda g, y: g.Round(g.Sub(g.Transpose(g.Mul(y, emit_length(g))), 1.0)),
    "reciprocal": lambda g, y: g.Mul(y, g.Reciprocal(emit_length(g))),
    "length input": lambda g, y: g.Mul(y, cast_to_float(g, g.input("lengths", [1], np.int64))),
    "shape of a layer": lambda g, y: g.Add(cast_to_float(g, g.Size(y)), g.ReduceMean(y)),
    "CastLike": lambda g, y: g.Mul(y, g.CastLike(g.Size(y), y)),
    "ArgMax": lambda g, y: g.Div(cast_to_float(g, g.ArgMax(y, axis=1)), 2.0),
    "mask count": lambda g, y: g.Add(emit_mask_count(g, y), 1.0),
    "soft count": lambda g, y: g.Neg(g.ReduceSum(y, [1])),
    "running count": lambda g, y: g.Neg(g.CumSum(y, 1)),
    "soft argmax": lambda g, y: g.Neg(g.MatMul(emit_positions(g), y)),
    "folded length": lambda g, y: g.Neg(g.Mul(y, 16001.0)),
    "folded positions": lambda g, y: g.Neg(g.Add(g.ReduceMean(y), np.arange(3000.0))),
}
NORMALIZED_VALUES = {
    "mean": lambda g, y: g.Div(g.ReduceSum(y, [1]), emit_length(g)),
    "masked mean": lambda g, y: g.Div(g.ReduceSum(y, [1]), emit_mask_count(g, y)),
    "position encoding": lambda g, y: g.Add(y, g.Sin(g.Unsqueeze(emit_positions(g), [1]))),
    "length mask": lambda g, y: g.Mul(
        y, cast_to_float(g, g.Less(g.Unsqueeze(emit_positions(g), [1]), emit_length(g)))
    ),
}


def emit_scores(graph):
    return graph.Sigmoid(graph.MatMul(graph.input("x", [1, "frames", 8]), make_noise(8, 4)))


def get_fp16_operators(model):
    nodes = infer_shapes(load_model(convert_unchecked(model, fp16=True))).graph.nodes
    return [
        n.op for n in nodes if n.op != "Cast" and get_dtype(n.outputs[0]) == TensorProto.FLOAT16
    ]


@pytest.mark.parametrize("value", COUNT_VALUES)
def test_a_value_that_scales_with_a_count_stays_fp32(value):
    graph = Graph()
    model = graph.model(COUNT_VALUES[value](graph, emit_scores(graph)))
    assert [op for op in get_fp16_operators(model) if op != "ReduceMean"] == ["MatMul", "Sigmoid"]


@pytest.mark.parametrize("value", NORMALIZED_VALUES)
def test_layers_after_a_normalized_count_are_fp16(value):
    graph = Graph()
    y = graph.MatMul(NORMALIZED_VALUES[value](graph, emit_scores(graph)), make_noise(4, 4))
    assert get_fp16_operators(graph.model(y)).count("MatMul") == 2
