"""Other nodes that TensorRT rejects are rewritten exactly, or reported."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.profiles import require_profile

from ..support import (
    compute_relative_error,
    convert_unchecked,
    list_operators,
    make_noise,
    run_model,
)
from .support import assert_outputs_match

AXES = st.tuples(
    st.integers(1, 3),
    st.integers(1, 4),
    st.integers(1, 3),
    st.integers(0, 2),
    st.integers(0, 2),
    st.integers(8, 11),
)


@given(st.lists(AXES, min_size=1, max_size=3), st.booleans())
def test_col2im_of_any_rank_is_rewritten(axes, dynamic):
    block, strides, dilations, begins, ends, image = map(np.array, zip(*axes, strict=True))
    count = ((image + begins + ends - (block - 1) * dilations - 1) // strides + 1).prod()
    graph = Graph()
    shape = 2, 3 * int(block.prod()), int(count)
    x = graph.input("x", ["b", shape[1], "blocks"])
    image_input = graph.input("like", [None] * len(axes))
    image_shape = graph.Shape(image_input) if dynamic else image
    model = graph.model(
        graph.Col2Im(
            x, image_shape, block, strides=strides, dilations=dilations, pads=[*begins, *ends]
        )
    )
    result = convert_unchecked(model)
    assert "Col2Im" not in list_operators(result)
    assert_outputs_match(model, result, {"x": make_noise(*shape), "like": make_noise(*image)})


@pytest.mark.parametrize(
    "attributes", [{"pads": [0, 0]}, {"strides": [4]}, {"dilations": [1]}, {"pads": [0, -1, 0, 1]}]
)
def test_col2im_with_invalid_attributes_is_reported_and_kept(attributes):
    graph = Graph()
    model = graph.model(graph.Col2Im(graph.input("x", [1, 8, 9]), [1, 16], [1, 8], **attributes))
    conversion = fftconvert.convert(model, check=False)
    assert list_operators(conversion.model) == ["Col2Im"]
    assert [refusal.node for refusal in conversion.inspection.refusals] == [
        model.graph.node[0].name
    ]


@pytest.mark.parametrize("keepdims", [0, 1])
def test_reductions_of_a_scalar_are_removed(keepdims):
    graph = Graph()
    y = graph.ReduceMean(graph.input("x", [2, 5]), keepdims=0)
    for name in ("Max", "Mean", "Min", "Prod", "Sum"):
        y = getattr(graph, f"Reduce{name}")(graph.Neg(y), keepdims=keepdims)
    conversion = fftconvert.convert(model := graph.model(y), require=["build"])
    assert [op for op in list_operators(conversion.model) if op.startswith("Reduce")] == [
        "ReduceMean"
    ]
    assert_outputs_match(model, conversion.model, {"x": make_noise(2, 5)})


def test_unsupported_operators_of_constants_are_folded():
    graph = Graph()
    indices = np.int32([[3], [0], [3], [1]])
    table = graph.ScatterND(np.ones(5), indices, make_noise(4), reduction="mul")
    gathered = graph.Gather(graph.input("x", [5]), graph.NonZero(graph.Greater(table, 0.0)))
    model = graph.model(graph.Mul(gathered, graph.ReduceSum(table)))
    conversion = fftconvert.convert(model, require=["build"])
    assert not conversion.inspection.refusals
    assert_outputs_match(model, conversion.model, {"x": make_noise(5)})


@pytest.mark.parametrize(
    ("min_shapes", "has_transform", "adds_axes"),
    [(None, False, False), ("x:1x1x5", False, False), ("x:2x1x5", False, True), (None, True, True)],
)
def test_squeeze_gets_axes_only_where_they_cannot_vary(min_shapes, has_transform, adds_axes):
    graph = Graph()
    y = graph.Squeeze(graph.input("x", ["b", 1, "n"]))
    model = graph.model(graph.rfft(y, 1) if has_transform else y)
    conversion = fftconvert.convert(model, check=False, min_shapes=min_shapes)
    assert any("axes of Squeeze" in entry for entry in conversion.inspection.repairs) == adds_axes
    assert_outputs_match(model, conversion.model, {"x": make_noise(1 + adds_axes, 1, 5)})


@pytest.mark.parametrize(
    ("scale", "flags"),
    [
        (3, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}),
        (4, {}),
        (300, {"mode": "linear"}),
        (1 / 3, {"mode": "linear"}),
        (2.5, {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}),
    ],
)
def test_a_resize_after_a_recurrent_layer_becomes_gathers(scale, flags, tmp_path):
    graph = Graph()
    y = graph.LSTM(
        graph.input("x", ["n", 1, 4]), make_noise(1, 16, 4), make_noise(1, 16, 4), hidden_size=4
    )
    y = graph.Transpose(graph.Squeeze(y, [1]), perm=[1, 2, 0])
    model = graph.model(graph.Resize(y, "", np.float32([1, 1, scale]), **flags))
    result = convert_unchecked(model)
    assert "Resize" not in list_operators(result)
    if scale == 1 / 3:  # A recurrent layer is slow to build.
        fftconvert.build(result, tmp_path / "m.engine", min_shapes="x:6x1x4", max_shapes="x:40x1x4")
    for n in (6, 7, 20):
        assert_outputs_match(model, result, {"x": make_noise(n, 1, 4)}, 3e-7)


def emit_folded_product(graph, z):
    """PyTorch slices both parts from the last axis of a fill, and merges the equal products."""
    x, y = (
        graph.Mul(graph.Slice(z, [i], [i + 1], [-1]), np.full((2, 1), 2 + 1j, np.complex64))
        for i in (0, 1)
    )
    return graph.Concat(graph.Sub(x, y), graph.Add(y, x), axis=-1)


@pytest.mark.parametrize(
    "emit_product",
    [
        emit_folded_product,
        lambda g, z: g.product(z, g.constant(np.full((2, 9), 2 + 1j, np.complex64))),
        lambda g, z: g.product(z, g.Expand(np.complex64(2 + 1j), [2, 9])),
        lambda g, z: g.product(z, g.Expand(np.complex64([2, 1]), [2, 9])),
    ],
)
def test_complex_constants_are_converted(emit_product):
    graph = Graph()
    model = graph.model(emit_product(graph, graph.rfft(graph.input("x", [2, 16]), 1)))
    conversion = fftconvert.convert(model, check=False)
    expected = np.fft.rfft(make_noise(2, 16)) * (2 + 1j)
    assert not conversion.inspection.refusals
    assert (
        compute_relative_error(
            run_model(conversion.model, x=make_noise(2, 16))[0],
            np.stack([expected.real, expected.imag], -1),
        )
        < 1e-6
    )


def test_inspect_reports_all_unsupported_nodes():
    graph = Graph()
    x = graph.input("x", ["b", 1, "n"])
    y = graph.Resize(
        graph.Det(graph.Unsqueeze(x, [1])), "", np.float32([1, 0.5]), mode="linear", antialias=1
    )
    positions = graph.Range(0.0, graph.ReduceMax(x, keepdims=0), 1.0)
    model = graph.model(
        y, graph.Mystery(x), positions, graph.Conv(x, graph.input("w", [1, 1, "k"]))
    )
    assert {entry.operator for entry in fftconvert.inspect(model).refusals} >= {
        "Det",
        "Resize",
        "Mystery",
        "Conv",
    }


@pytest.mark.parametrize(
    ("inputs", "max_shapes"),
    [
        ({"audio": ["b", "n"], "lengths:int": ["b"]}, "audio:8x160000,lengths:8"),
        ({"input_ids:int": [1, "n"], "style": [1, 256]}, "input_ids:1x512"),
        ({"input": [None, None], "state": [2, None, 128]}, "input:8x160000,state:2x8x128"),
        ({"mel": ["b", 80, "frames"]}, "mel:8x80x256"),
        (
            {"x": [1, 2, "n"], "cache": [1, "past"], "mask:int": [1, "n"]},
            "x:1x2x160000,cache:1x256,mask:1x160000",
        ),
    ],
)
def test_suggested_shapes_use_audio_lengths_only_for_audio_inputs(inputs, max_shapes):
    graph = Graph()
    for name, shape in inputs.items():
        graph.input(name.partition(":")[0], shape, np.int64 if ":" in name else None)
    with pytest.raises(fftconvert.UsageError, match=f"--max-shapes {max_shapes}$"):
        require_profile(graph.model(), {})
