"""The conversion assumes nothing about shapes, types or defaults that a run could violate."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.graph.io import load_model
from fftconvert.graph.ir import get_constant, get_elements
from fftconvert.graph.shape_inference.propagation import infer_shapes

from ..support import (
    TARGETS,
    convert_unchecked,
    inspect_without_parser,
    list_operators,
    make_noise,
    run_model,
)
from .support import assert_equivalent


def declare_shape(model, name, shape):
    model.graph.value_info.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("location", ["main", "Loop"])
def test_stored_extent_does_not_truncate_a_longer_signal(location, target):
    graph = Graph()
    x = graph.input("x", [1, "samples"])
    if location == "main":
        flat = graph.Squeeze(x)
        model = graph.model(graph.STFT(graph.Unsqueeze(flat, [0, 2]), 4, np.hanning(16)))
        declare_shape(model, flat, [40])
    else:
        inner = Graph(prefix="inner")
        inner.input("iteration", [], np.int64)
        condition = inner.input("condition", [], bool)
        carried = inner.input("carried", [1, "any"])
        hidden = inner.Reshape(carried, inner.Abs(inner.Shape(carried)))
        flat = inner.Squeeze(hidden)
        y = inner.STFT(inner.Unsqueeze(flat, [0, 2]), 4, np.hanning(16))
        body = inner.body((inner.Identity(condition), bool), inner.Identity(carried), y)
        body.value_info.append(helper.make_tensor_value_info(flat, TensorProto.FLOAT, [40]))
        model = graph.model(graph.Loop(1, True, x, body=body, outputs=2)[1])
    assert_equivalent(model, convert_unchecked(model, target), x=make_noise(1, 100))


@pytest.mark.parametrize(
    ("index_type", "hop", "is_matched"),
    [(np.int64, 4, True), (np.int32, 4, True), (np.float32, 4.5, False), (np.uint8, 70, False)],
)
def test_indices_are_evaluated_in_their_own_type(index_type, hop, is_matched):
    graph = Graph()
    x = graph.input("x", ["frames", 16])
    frames = graph.Shape(x, end=1)
    positions = graph.Cast(
        graph.Range(0, graph.Squeeze(frames), 1),
        to=helper.np_dtype_to_tensor_dtype(np.dtype(index_type)),
    )
    starts = graph.Cast(graph.Mul(positions, index_type(hop)), to=TensorProto.INT64)
    indices = graph.Reshape(graph.Add(graph.Unsqueeze(starts, [1]), np.arange(16)), [-1, 1])
    zeros = graph.ConstantOfShape(graph.Mul(frames, [100]))
    model = graph.model(graph.ScatterND(zeros, indices, graph.Reshape(x, [-1]), reduction="add"))
    assert bool(inspect_without_parser(model).decisions) == is_matched
    assert_equivalent(model, convert_unchecked(model), x=make_noise(6, 16))


@pytest.mark.parametrize("cast_type", ["INT8", "UINT8", "BOOL", "FLOAT16", "BFLOAT16", "INT32"])
def test_a_scale_is_read_through_its_casts(cast_type):
    graph = Graph()
    x = graph.input("x", ["batch", 4])
    root = graph.Sqrt(graph.Cast(graph.Mul(graph.Shape(x, end=1), 41), to=TensorProto.FLOAT))
    factor = graph.Cast(graph.Cast(root, to=getattr(TensorProto, cast_type)), to=TensorProto.FLOAT)
    model = graph.model(graph.Mul(graph.rfft(x, 1), factor))
    assert_equivalent(model, convert_unchecked(model), 1e-6, x=make_noise(3, 4))


def test_a_scale_is_read_through_narrow_integer_arithmetic():
    graph = Graph()
    x = graph.input("x", ["batch", 4])
    half = graph.Div(graph.Cast(graph.Shape(x, end=1), to=TensorProto.INT16), np.int16(2))
    model = graph.model(graph.Mul(graph.rfft(x, 1), graph.Cast(half, to=TensorProto.FLOAT)))
    assert_equivalent(model, convert_unchecked(model), x=make_noise(3, 4))


def test_integer_constants_wrap_and_truncate_as_in_a_run():
    graph = Graph()
    values = [
        graph.Cast(graph.Cast([2**32 + 5, 2**63 - 1], to=TensorProto.INT32), to=TensorProto.INT64),
        graph.Cast(graph.Mul(np.int32([2**20]), np.int32([2**12 + 1])), to=TensorProto.INT64),
        graph.Div([-7, 7], 2),
        graph.Div(np.arange(-50, 50), 7),
        graph.Mod([-7, 7], 3),
        graph.Cast([-4.5, 4.5], to=TensorProto.INT64),
        graph.Slice([1, 2, 3], [-9], [-9], [0], [-1]),
    ]
    model = graph.model(*((value, np.int64) for value in values))
    for value, expected in zip(
        infer_shapes(load_model(model)).graph.outputs, run_model(model), strict=True
    ):
        assert (get_elements(value) or get_constant(value).tolist()) == expected.tolist()


def add_defaults(model, **defaults):
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(v), k) for k, v in defaults.items()
    )
    return model


def test_integer_default_is_kept_or_frozen_and_reported():
    graph = Graph()
    y = graph.STFT(graph.input("x", [1, 64, 1]), graph.input("hop", [], np.int64), np.hanning(16))
    y = graph.Tile(y, graph.input("repeats", [4], np.int64))
    model = add_defaults(graph.model(y), hop=4, repeats=[1, 1, 1, 1])
    conversion = fftconvert.convert(model, check=False)
    assert [value.name for value in conversion.model.graph.input] == ["x", "repeats"]
    assert conversion.inspection.repairs == ["fixed the input 'hop' at its default and removed it"]
    assert_equivalent(
        model, conversion.model, x=make_noise(1, 64, 1), repeats=np.array([2, 1, 1, 1])
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (0, 0)])
@pytest.mark.parametrize("declared", ["dynamic", "static"])
def test_an_empty_axis_keeps_its_shape(declared, shape, target):
    graph = Graph()
    batch_shape = shape if declared == "static" else ("batch", "frames")
    x = graph.input("x", [*batch_shape, 16])
    rows = graph.input("rows", [batch_shape[0], 64])
    spectrum = graph.rfft(x, 2)
    inner = graph.DFT(graph.Transpose(spectrum, perm=[0, 2, 1, 3]), "", 1)
    model = graph.model(
        spectrum, graph.irfft(spectrum, 2), inner, graph.STFT(rows, 8, np.hanning(32))
    )
    results = run_model(
        convert_unchecked(model, target), x=make_noise(*shape, 16), rows=make_noise(shape[0], 64)
    )
    expected = [(*shape, 9, 2), (*shape, 16), (shape[0], 9, shape[1], 2), (shape[0], 5, 17, 2)]
    assert [result.shape for result in results] == expected


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("length", "hop"), [(32, 8), (30, 7), (32, 40), (2048, 512)])
def test_a_signal_shorter_than_a_frame_gives_zero_frames(length, hop, target):
    graph = Graph()
    signal = graph.input("x", ["batch", "samples", 1])
    result = convert_unchecked(graph.model(graph.STFT(signal, hop, np.hanning(length))), target)
    shortest = max(length - hop, 1) if target == "fused" else 3
    for sample_count, frame_count in {
        shortest: 0,
        length - 1: 0,
        length: 1,
        length + hop: 2,
    }.items():
        (spectrum,) = run_model(result, x=make_noise(2, sample_count, 1))
        assert spectrum.shape == (2, frame_count, length // 2 + 1, 2)


def test_opset_13_is_raised_for_an_empty_axis():
    graph = Graph(opset=13)
    model = graph.model(graph.Rfft(graph.input("x", ["a", "b", 8]), domain="com.microsoft"))
    conversion = fftconvert.convert(model, target="native", check=False)
    assert conversion.inspection.repairs == ["upgraded opset 13 to 14"]
    assert run_model(conversion.model, x=make_noise(2, 0, 8))[0].shape == (2, 0, 5, 2)


def build_declared_rfft(length, node_shape, downstream_shape, **flags):
    graph = Graph()
    spectrum = graph.DFT(graph.input("x", [4, 64, 1]), length, **flags)
    y = graph.Transpose(graph.ReduceL2(spectrum, [-1], keepdims=0))
    model = graph.model(graph.Relu(y))
    if node_shape:
        declare_shape(model, spectrum, node_shape)
    if downstream_shape:
        declare_shape(model, y, downstream_shape)
    return model


@pytest.mark.parametrize(
    ("node_shape", "downstream_shape", "onesided"),
    [([4, 33, 2], None, 1), (None, [33, 4], 1), ([4, 2, 2], [33, 4], 1), ([4, 64, 2], None, 0)],
)
def test_a_contradicted_dft_length_is_refused(node_shape, downstream_shape, onesided, tmp_path):
    model = build_declared_rfft(2, node_shape, downstream_shape, onesided=onesided)
    with pytest.raises(fftconvert.ConversionError, match="dft_length that contradicts"):
        fftconvert.convert(model, tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("node_shape", "downstream_shape"),
    [([4, 64, 2], [64, 4]), (None, [64, 4]), ([1, 33, 2], [33, 1])],
)
def test_other_false_shapes_are_still_repaired(node_shape, downstream_shape):
    conversion = fftconvert.convert(
        build_declared_rfft(64, node_shape, downstream_shape, onesided=1), check=False
    )
    assert "false stored shape" in conversion.inspection.repairs[0]


@pytest.mark.parametrize("target", TARGETS)
def test_transforms_of_constants_are_folded(target):
    graph = Graph()
    spectrum = graph.Rfft(make_noise(3, 10), domain="com.microsoft")
    product = graph.ComplexMulConj(spectrum, make_noise(6, 2), domain="com.microsoft")
    constants = [
        graph.irfft(graph.Mul(product, make_noise(6, 1)), 1, 13),
        graph.Transpose(graph.irfft(graph.DFT(make_noise(4, 3, 5, 2), 6, 0, inverse=1), 2)),
        graph.Mul(graph.DFT(make_noise(2, 7, 2), "", 1, onesided=1), 0.5),
        graph.DFT(make_noise(2, 7, 1), 9, 1, inverse=1),
        graph.STFT(make_noise(2, 40), 3, np.hanning(8)),
        graph.STFT(make_noise(2, 40, 2), 3, "", 8, onesided=0),
    ]
    x = graph.input("x", [1])
    model = graph.model(*(graph.Add(value, x) for value in constants))
    result = convert_unchecked(model, target)
    assert set(list_operators(result)) == {"Identity", "Add"}
    assert_equivalent(model, result, x=make_noise(1))


def test_a_spectrum_listed_as_an_input_is_folded_too():
    graph = Graph()
    y = graph.Add(graph.irfft(graph.input("h", [2, 5, 2]), 1), graph.input("x", [2, 8]))
    conversion = fftconvert.convert(
        add_defaults(graph.model(y), h=make_noise(2, 5, 2)), check=False
    )
    assert (
        list_operators(conversion.model) == ["Identity", "Add"]
        and "'h'" in conversion.inspection.repairs[0]
    )


def test_native_target_rejects_a_prime_length_above_its_limit():
    graph = Graph()
    model = graph.model(graph.rfft(graph.input("x", [1, 16_777_213]), 1))
    with pytest.raises(fftconvert.ConversionError, match="such lengths to 4194304"):
        convert_unchecked(model, "native")
    assert list_operators(convert_unchecked(model)) == ["FFTPlugin"]


def build_nested_loops(depth):
    """Each level passes a static extent to its body, which changes that extent."""
    graph = Graph(prefix=f"v{depth}_")
    graph.input(f"iteration{depth}", [], np.int64)
    condition = graph.input(f"condition{depth}", [], bool)
    carried = graph.input(f"x{depth}", None)
    fixed = graph.Reshape(graph.Slice(carried, [0], [1], [0]), [1, 8])
    y = (
        graph.Loop(1, True, fixed, body=build_nested_loops(depth - 1))
        if depth
        else graph.irfft(graph.rfft(fixed, 1), 1)
    )
    return graph.body((graph.Identity(condition), bool), graph.Concat(y, fixed, axis=0))


def test_nested_loops_are_not_inferred_exponentially_often():
    graph = Graph()
    model = graph.model(graph.Loop(1, True, graph.input("x", [1, 8]), body=build_nested_loops(24)))
    assert "DFT" not in list_operators(convert_unchecked(model, "native"))
