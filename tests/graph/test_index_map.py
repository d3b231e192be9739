"""Decoded layout operators, and the table of operator traits."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from benchmarks.graphs import Graph
from fftconvert.graph.index_map import AxisRange, get_index_map, is_view
from fftconvert.graph.io import load_model
from fftconvert.graph.ir import get_producer, get_shape
from fftconvert.graph.op_traits import Trait, get_op_types, has_trait
from fftconvert.graph.shape_inference.propagation import infer_shapes


def decode_outputs(add_nodes):
    """Return the index map of each output of `add_nodes`, for an input of shape [2, 1, n]."""
    graph = Graph()
    outputs = add_nodes(graph, graph.input("x", [2, 1, "n"]))
    values = infer_shapes(load_model(graph.model(*outputs))).graph.outputs
    return [get_index_map(get_producer(value), value) for value in values]


def test_axes_are_normalized_and_defaults_are_filled_in():
    transpose, unsqueeze, gather, pad, concat = decode_outputs(
        lambda g, x: [
            g.Transpose(x),
            g.Unsqueeze(x, [-1, 0]),
            g.Gather(x, 0, axis=-2),
            g.Pad(x, [3, -1], "", [-1]),
            g.Concat(x, g.Neg(x), axis=-3),
        ]
    )
    assert transpose.permutation == (2, 1, 0) and unsqueeze.unit_axes == (0, 4) and gather.axis == 1
    assert (pad.amounts, pad.mode, pad.fill) == ([(0, 0), (0, 0), (3, -1)], "constant", None)
    assert (concat.axis, concat.offsets) == (0, [0, 2, 4])


def test_unpermute_inverts_permute():
    (transpose,) = decode_outputs(lambda g, x: [g.Transpose(x, perm=[1, 2, 0])])
    assert transpose.permute("abc") == tuple("bca") and transpose.unpermute("bca") == tuple("abc")


def test_slice_and_split_have_the_same_map():
    sliced, _, second_part = decode_outputs(
        lambda g, x: [g.Slice(x, [-1], [99], [-3]), *g.Split(x, [1, 1], outputs=2)]
    )
    assert sliced.ranges == second_part.ranges == {0: AxisRange(1, 2)}


def test_only_maps_that_keep_every_element_are_views():
    maps = decode_outputs(
        lambda g, x: [
            g.Slice(x, [0], [2**63 - 1], [2]),
            g.Gather(x, 0, axis=1),
            g.Slice(x, [1], [2**63 - 1], [2]),
            g.Gather(x, 0, axis=0),
        ]
    )
    assert maps[0].ranges == {2: AxisRange(0, get_shape(maps[0].source)[2])}
    assert [is_view(get_producer(index_map.result)) for index_map in maps] == [
        True,
        True,
        False,
        False,
    ]


def test_every_standard_operator_with_a_trait_exists():
    op_types = get_op_types(~Trait(0))
    assert all(onnx.defs.has(op_type) for op_type in op_types if "." not in op_type)
    assert has_trait("Gather", Trait.LAYOUT) and not has_trait("Softmax", Trait.ELEMENTWISE)


def test_zero_preserving_operators_map_zero_to_zero():
    graph = Graph(opset=22)
    zero = graph.input("x", [1])
    op_types = get_op_types(Trait.ZERO_PRESERVING) - {"Cast", "CastLike", "PRelu"}
    model = graph.model(*(getattr(graph, op_type)(zero) for op_type in sorted(op_types)))
    assert not np.any(ReferenceEvaluator(model).run(None, {"x": np.zeros(1, np.float32)}))
