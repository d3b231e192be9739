"""The Transposes, scatters and Pads next to a plugin move as few elements as possible."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.graphs import Graph
from fftconvert.graph.io import load_model
from fftconvert.graph.ir import get_known_shape
from fftconvert.graph.shape_inference.propagation import infer_shapes

from ..support import assert_check_passes, convert_unchecked, list_operators, make_noise
from .support import assert_equivalent

INT64_MAX = 2**63 - 1
PROFILE = {"min_shapes": "x:1x40", "opt_shapes": "x:2x61", "max_shapes": "x:3x90"}


def emit_spectrogram(graph, x):
    """Emit an STFT in PyTorch's layout, with bins before frames."""
    frames = graph.STFT(graph.Unsqueeze(x, [-1]), 5, np.hanning(16), 16)
    return graph.Transpose(frames, perm=[0, 2, 1, 3])


def list_operators_after_plugin(model):
    names = list_operators(model)
    return [name for name in names[names.index("FFTPlugin") + 1 :] if name != "Identity"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_filter_bank_is_applied_before_the_transpose(dynamic):
    graph = Graph()
    x = graph.Pad(graph.input("x", ["b", "n"] if dynamic else [2, 61]), [0, 8, 0, 8])
    power = graph.ReduceSum(graph.Pow(emit_spectrogram(graph, x), 2.0), [-1], keepdims=0)
    model = graph.model(graph.Log(graph.Add(graph.MatMul(np.abs(make_noise(3, 9)), power), 1e-3)))
    result = assert_check_passes(model, "plugin", **PROFILE if dynamic else {})
    assert list_operators_after_plugin(result) == [
        "Pow",
        "ReduceSum",
        "Pad",
        "MatMul",
        "Add",
        "Log",
        "Transpose",
    ]
    assert list_operators(result).count("Pad") == 2
    assert_equivalent(model, result, x=make_noise(2, 61))


def test_transposes_merge_across_a_compression():
    graph = Graph()
    z = emit_spectrogram(graph, graph.input("x", ["b", "n"]))
    gain = graph.Pow(graph.ReduceSum(graph.Mul(z, z), [-1]), -0.35)
    model = graph.model(graph.Transpose(graph.Mul(z, gain), perm=[0, 3, 2, 1]))
    result = assert_check_passes(model, "plugin", **PROFILE)
    nodes = infer_shapes(load_model(result)).graph.nodes
    # The zero guard's mask and floor are transposed too, but neither has an axis of 9 bins.
    transposes = [
        node for node in nodes if node.op == "Transpose" and 9 in get_known_shape(node.outputs[0])
    ]
    assert transposes == [nodes[-1]]


def test_a_transpose_stays_where_moving_it_would_copy_more():
    graph = Graph()
    z = emit_spectrogram(graph, graph.input("x", [2, 61]))
    result = convert_unchecked(graph.model(graph.Sin(z), graph.Cos(z)))
    assert list_operators_after_plugin(result) == ["Transpose", "Sin", "Cos"]


def emit_slice_assignment(graph, data, axis, start, stop, updates):
    """`data[..., start:stop] = updates`, as PyTorch exports it."""
    perm = list(range(5))
    perm[0] = axis
    perm[axis] = 0
    indices = graph.Slice(graph.Range(0, graph.Gather(graph.Shape(data), axis), 1), [start], [stop])
    data, updates = (graph.Transpose(value, perm=perm) for value in (data, updates))
    return graph.Transpose(
        graph.ScatterND(data, graph.Unsqueeze(indices, [-1]), updates), perm=perm
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_modes_are_assigned_without_scatters(dynamic):
    graph = Graph()
    x = graph.input("x", [2, 3, "h", "w"] if dynamic else [2, 3, 5, 8])
    z = graph.DFT(graph.rfft(x, 3), "", 2)
    spectrum = graph.Expand(0.0, graph.Shape(z))
    for start, stop in ((0, 3), (-3, INT64_MAX), (1, 2)):
        modes = graph.Sin(graph.Slice(z, [start, 0], [stop, 2], [2, 3]))
        updates = emit_slice_assignment(
            graph, graph.Slice(spectrum, [start], [stop], [2]), 3, 0, 2, modes
        )
        spectrum = emit_slice_assignment(graph, spectrum, 2, start, stop, updates)
    model = graph.model(graph.irfft(graph.DFT(spectrum, "", 2, inverse=1), 3))
    shapes = {"min_shapes": "x:2x3x2x4", "opt_shapes": "x:2x3x5x8", "max_shapes": "x:2x3x9x11"}
    result = assert_check_passes(model, "plugin", **shapes if dynamic else {})
    assert not {"ScatterND", "Transpose"} & set(list_operators(result))
    assert_equivalent(model, result, x=make_noise(2, 3, 5, 8))


def emit_random_node(graph, value, array, draw):
    """Append a random node to `value`; return its output and an array of the same shape."""
    rank = array.ndim
    axis = draw(st.integers(-rank, rank - 1))
    match draw(st.integers(0, 9)):
        case 0:
            perm = draw(st.permutations(range(rank)))
            return graph.Transpose(value, perm=perm), array.transpose(perm)
        case 1:
            shape = [draw(st.sampled_from([1, n])) for n in array.shape[axis:]]
            return graph.Mul(make_noise(*shape), value), array
        case 2 if rank > 2:
            return graph.Gather(value, -1, axis=axis), array.take(-1, axis)
        case 3 if array.shape[axis] > 1:
            return graph.Slice(value, [1], [INT64_MAX], [axis]), np.delete(array, 0, axis)
        case 4:
            joined = graph.Concat(value, graph.Neg(value), axis=axis)
            return joined, np.concatenate([array, array], axis)
        case 5 if rank > 2:
            keepdims = draw(st.booleans())
            total = graph.ReduceL2(value, [axis], keepdims=int(keepdims))
            return total, array.sum(axis, keepdims=keepdims)
        case 6 if rank < 6:
            return graph.Unsqueeze(value, [axis]), np.expand_dims(array, axis)
        case 7:
            product = graph.MatMul(make_noise(3, array.shape[-2]), value)
            return product, np.ones((3, array.shape[-2])) @ array
        case 8:
            return graph.Softmax(graph.Mul(value, 0.1), axis=axis), array
    return graph.Add(value, graph.Abs(value)), array


@given(st.data(), st.booleans())
def test_sinking_transposes_preserves_random_graph_outputs(data, dynamic):
    graph = Graph()
    x = graph.input("x", ["b", "n"] if dynamic else [2, 41])
    # Without the offset, an output may hold only imaginary parts that are zero up to rounding.
    values = [(graph.Add(emit_spectrogram(graph, x), 0.5), np.ones((2, 9, 6, 2)))]
    for _ in range(data.draw(st.integers(1, 6))):
        values.append(emit_random_node(graph, *values[-1], data.draw))
    value, array = values[-1]
    last = graph.Transpose(value, perm=data.draw(st.permutations(range(array.ndim))))
    extra_outputs = data.draw(st.lists(st.sampled_from([name for name, _ in values]), max_size=1))
    model = graph.model(last, *extra_outputs)
    assert_equivalent(model, convert_unchecked(model), x=make_noise(2, 41))
