"""Inferred shapes of dynamic inputs, against those that onnxruntime computes."""

import random

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto

from benchmarks.graphs import Graph
from fftconvert.graph.dims import evaluate_dim, get_dim_symbols
from fftconvert.graph.io import load_model
from fftconvert.graph.ir import get_shape, peek_constant
from fftconvert.graph.shape_inference.propagation import infer_shapes

from ..support import convert_unchecked, make_noise

SIZES = [(1, 4, 17), (3, 4, 24), (2, 4, 41)]
OPEN_BOUND = 2**63 - 1


def infer_outputs(graph, *outputs):
    main = infer_shapes(load_model(graph.model(*outputs)))
    return main.graph.inputs[0], [get_shape(value) for value in main.graph.outputs]


def assert_inferred(graph, outputs, sizes=SIZES):
    """Assert that each output shape depends only on the input's, and equals onnxruntime's."""
    x, shapes = infer_outputs(graph, *outputs)
    for dim in (dim for output_shape in shapes for dim in output_shape):
        assert all(symbol.source.value is x for symbol in get_dim_symbols(dim))
    session = onnxruntime.InferenceSession(graph.model(*outputs).SerializeToString())
    for size in sizes:
        results = session.run(None, {"x": make_noise(*size)})
        for name, symbolic, result in zip(outputs, shapes, results, strict=True):
            extents = [
                evaluate_dim(dim, lambda s, size=size: size[s.source.index]) for dim in symbolic
            ]
            assert tuple(extents) == result.shape, (name, size)


def make_signal_graph():
    graph = Graph()
    return graph, graph.input("x", ["batch", 4, "samples"])


def add_length(g, x):
    return g.Shape(x, start=2)


def add_scalar_length(g, x):
    return g.Gather(g.Shape(x), 2)


def make_branch(name, add_nodes):
    inner = Graph(prefix=name)
    return inner.body(add_nodes(inner))


CASES = {
    "Reshape": lambda g, x: g.Reshape(x, [0, -1, 2]),
    "Reshape to a computed shape": lambda g, x: g.Reshape(
        x, g.Concat(add_length(g, x), [-1], axis=0)
    ),
    "Flatten": lambda g, x: g.Flatten(x, axis=-1),
    "Squeeze": lambda g, x: g.Squeeze(g.Unsqueeze(x, [-1, 0, 2]), [0, -1]),
    "Transpose": lambda g, x: g.Transpose(x),
    "Concat": lambda g, x: g.Concat(x, g.Pad(x, [3, -1], "", [2]), axis=-1),
    "Gather": lambda g, x: g.Gather(x, np.zeros((5, 2), np.int64), axis=-2),
    "Expand": lambda g, x: g.Expand(
        g.ReduceMax(x, [2]), g.Concat([3, 1, 1], add_length(g, x), axis=0)
    ),
    "Tile": lambda g, x: g.Tile(x, g.Concat(add_length(g, x), [2, 1], axis=0)),
    "Split of a shape": lambda g, x: g.ConstantOfShape(g.Split(g.Shape(x), [1, 2], outputs=2)[1]),
    "Size": lambda g, x: g.ConstantOfShape(g.Unsqueeze(g.Size(x), [0])),
    "ReduceProd": lambda g, x: g.ConstantOfShape(g.ReduceProd(g.Gather(g.Shape(x), [0, 2]))),
    "ReduceSum": lambda g, x: g.ConstantOfShape(
        g.ReduceSum(g.Unsqueeze(g.Shape(x), [1]), [-2], keepdims=0)
    ),
    "ReduceSum of no axes": lambda g, x: g.ConstantOfShape(
        g.ReduceSum(g.Shape(x), noop_with_empty_axes=1)
    ),
    "ReduceProd to a scalar": lambda g, x: g.HannWindow(g.ReduceProd(g.Shape(x), keepdims=0)),
    "Mod": lambda g, x: g.ConstantOfShape(g.Mod(add_length(g, x), [5])),
    "Div": lambda g, x: g.ConstantOfShape(g.Add(g.Div(g.Sub([20], add_length(g, x)), [7]), [9])),
    "Where": lambda g, x: g.ConstantOfShape(g.Where(g.Equal(g.Shape(x), -1), 1, g.Shape(x))),
    "Range": lambda g, x: g.Cast(g.Range(20, add_scalar_length(g, x), 3), to=TensorProto.FLOAT),
    "MatMul": lambda g, x: g.MatMul(g.Transpose(x, perm=[0, 2, 1]), make_noise(2, 1, 4, 3)),
    "Einsum": lambda g, x: g.Einsum(x, make_noise(4, 3), equation="...ct,cd->...td"),
    "implicit Einsum": lambda g, x: g.Einsum(x, make_noise(4, 3), equation="bct,ca"),
    "Resize": lambda g, x: g.Resize(x, "", np.float32([1, 1, 3])),
    "DFT": lambda g, x: g.rfft(x, 2),
    "DFT of a given length": lambda g, x: g.rfft(x, 2, g.Mul(add_scalar_length(g, x), 2)),
    "inverse DFT": lambda g, x: g.irfft(g.rfft(x, 2), 2),
    "STFT": lambda g, x: g.STFT(g.Unsqueeze(g.ReduceMax(x, [1], keepdims=0), [2]), 3, np.ones(8)),
    "window": lambda g, x: g.HannWindow(add_scalar_length(g, x)),
    "Col2Im": lambda g, x: g.Col2Im(x, g.Concat([1], g.Add(add_length(g, x), [1]), axis=0), [1, 2]),
    "an operator with no rule": lambda g, x: g.Softplus(x),
    "If": lambda g, x: g.If(
        g.Less(g.ReduceMax(x, keepdims=0), 0.0),
        then_branch=make_branch("then", lambda inner: inner.Neg(x)),
        else_branch=make_branch("else", lambda inner: inner.Abs(x)),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_rule_matches_onnxruntime(case):
    graph, x = make_signal_graph()
    assert_inferred(graph, [CASES[case](graph, x)])


def test_random_slices_match_onnxruntime():
    rng = random.Random(0)
    graph, x = make_signal_graph()

    def draw_bound():
        return [rng.choice([rng.randint(-50, 50), OPEN_BOUND, -OPEN_BOUND])]

    slices = [
        graph.Slice(x, draw_bound(), draw_bound(), [2], [rng.randint(1, 5)]) for _ in range(60)
    ]
    steps = [-3, -1, 1, 2]
    static_slices = [
        graph.Slice(x, [rng.randint(-6, 6)], [rng.randint(-6, 6)], [1], [rng.choice(steps)])
        for _ in range(60)
    ]
    assert_inferred(graph, slices + static_slices)


def test_random_convolutions_match_onnxruntime():
    rng = random.Random(0)
    graph, x = make_signal_graph()
    outputs = []
    for _ in range(30):
        stride = rng.randint(1, 4)
        group = rng.choice([1, 2])
        kernel_size = rng.randint(1, 5)
        pads = [rng.randint(0, 3), rng.randint(0, 3)]
        options = dict(strides=[stride], dilations=[rng.randint(1, 3)], pads=pads, group=group)
        outputs.append(graph.Conv(x, make_noise(6, 4 // group, kernel_size), **options))
        options["output_padding"] = [rng.randrange(stride)]
        outputs.append(graph.ConvTranspose(x, make_noise(4, 3, kernel_size), **options))
    assert_inferred(graph, outputs)


def test_equal_extents_have_equal_dims():
    graph, x = make_signal_graph()
    cropped = graph.Slice(graph.Pad(x, [5, 5], "", [2]), [5], [-5], [2])
    reshaped = graph.Reshape(graph.Flatten(x), [0, 4, -1])
    input_value, shapes = infer_outputs(graph, cropped, reshaped)
    assert shapes == [get_shape(input_value)] * 2


def test_data_dependent_extent_gets_a_new_symbol():
    graph, x = make_signal_graph()
    input_value, [(rank, count)] = infer_outputs(graph, (graph.NonZero(x), np.int64))
    assert rank == 3 and not isinstance(count, int) and count not in get_shape(input_value)


def test_loop_keeps_only_invariant_extents():
    graph, x = make_signal_graph()
    body = Graph(prefix="body")
    body.input("step", [], np.int64)
    condition = body.input("condition", [], bool)
    state = body.input("state", None)
    body = body.body((body.Identity(condition), bool), body.Concat(state, state, axis=2))
    input_value, [output_shape] = infer_outputs(graph, graph.Loop(2, True, x, body=body))
    assert output_shape[:2] == get_shape(input_value)[:2] and get_dim_symbols(
        output_shape[2]
    ).isdisjoint(get_dim_symbols(get_shape(input_value)[2]))


def test_stored_shape_gives_a_rank_but_no_extent():
    graph, x = make_signal_graph()
    model = graph.model(y := graph.Mystery(x, domain="example"))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(y, TensorProto.FLOAT, [2, 9]))
    output_shape = get_shape(infer_shapes(load_model(model)).graph.outputs[0])
    assert len(output_shape) == 2 and not any(isinstance(dim, int) for dim in output_shape)


def test_deep_chain_of_skip_connections_is_evaluated_without_recursion():
    graph = Graph()
    length = graph.Shape(graph.input("x", ["samples"]))
    expected = 1000
    for _ in range(1100):  # Deeper than Python's recursion limit, and each level is read twice.
        length = graph.Add(graph.Div(length, [2]), graph.Div(graph.Add(length, [2]), [3]))
        length = graph.Max(length, [7])
        expected = max(expected // 2 + (expected + 2) // 3, 7)
    _, [(dim,)] = infer_outputs(graph, graph.ConstantOfShape(length))
    assert evaluate_dim(dim, 1000) == expected


def test_repeated_squaring_does_not_grow_degree_or_rank():
    graph = Graph()
    length = graph.Shape(graph.input("x", ["samples"]))
    indices = graph.input("indices", [1, 1], np.int64)
    for _ in range(60):
        length = graph.Mul(length, length)
        indices = graph.Gather(indices, indices)
    _, shapes = infer_outputs(graph, graph.ConstantOfShape(length), (indices, np.int64))
    assert len(shapes[0]) == 1 and shapes[1] is None


def test_constant_is_read_through_a_deep_chain_of_transposes():
    graph = Graph()
    weights = make_noise(2, 3)
    value = graph.constant(weights)
    for _ in range(1101):
        value = graph.Transpose(value)
    (output,) = infer_shapes(load_model(graph.model(value))).graph.outputs
    assert (peek_constant(output) == weights.T).all()


def test_output_shape_of_fused_node_stays_symbolic():
    graph = Graph()
    x = graph.input("x", ["batch", "samples"])
    frames = graph.STFT(graph.Unsqueeze(graph.Slice(x, [5], [-7], [1]), [2]), 3, np.ones(8))
    main = infer_shapes(load_model(convert_unchecked(graph.model(frames), "fused")))
    batch, frame_count, *_ = get_shape(main.graph.outputs[0])
    assert batch == get_shape(main.graph.inputs[0])[0]
    assert evaluate_dim(frame_count, 100) == (100 - 12 - 8) // 3 + 1
    assert {symbol.source.value for symbol in get_dim_symbols(frame_count)} == {*main.graph.inputs}
