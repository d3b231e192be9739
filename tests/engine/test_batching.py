"""Whether the rows of a batch are independent, from the graph and numerically."""

import onnx
import pytest

from fftconvert.engine.batching.limit import find_batch_limit
from fftconvert.graph.io import load_model
from fftconvert.profiles import read_profiles
from fftconvert.verification.checks.batching import find_row_interference

from ..support import TARGETS, convert_unchecked, list_operators

SHAPES = {"min_shapes": "x:1x16", "max_shapes": "x:8x16"}
CONSTANTS = {
    "zero": "value_ints = [0]",
    "one": "value_ints = [1]",
    "last": "value_ints = [-1]",
    "start": "value_ints = [-999]",
    "axis0": "value_int = 0",
    "axis1": "value_int = 1",
    "frames": "value_ints = [-1, 4]",
    "rows": "value_ints = [-1, 16]",
    "columns": "value_ints = [16, -1]",
    "pads": "value_ints = [1, 0, -1, 0]",
}
SPECTRUM = (
    "s = Unsqueeze(x, last) f = DFT<onesided = 1>(s) p = ReduceSumSquare<keepdims = 0>(f, last)"
)


def parse_model(body, length=16):
    constants = (f"{name} = Constant<{value}>()" for name, value in CONSTANTS.items())
    signature = f"g (float[batch, {length}] x) => (float[?, ?] y)"
    text = (
        f'<ir_version: 9, opset_import: ["" : 18]> {signature} {{ {" ".join(constants)} {body} }}'
    )
    return onnx.parser.parse_model(text)


def get_limit(proto, **options):
    model = load_model(proto)
    return find_batch_limit(model, read_profiles(model, options or SHAPES))


def get_interference(proto):
    model = load_model(proto)
    return find_row_interference(model, read_profiles(model, SHAPES)[0])


@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMax(x, one) y = Sub(x, m)",
        "y = CumSum(x, axis1)",
        "y = Slice(x, last, start, one, last)",
        "a = Reshape(x, frames) b = Softmax(a) y = Reshape(b, rows)",
        "a = Transpose(x) b = Softmax<axis = 0>(a) y = Transpose(b)",
        "s = Shape(x) c = ConstantOfShape(s) y = Concat<axis = 1>(x, c)",
        "n = Shape<start = 1>(x) c = Cast<to = 1>(n) y = Div(x, c)",
    ],
)
def test_independent_rows_are_batched(body):
    assert get_limit(parse_model(body)).max_batch_size == 8
    assert not get_interference(parse_model(body))


@pytest.mark.parametrize(
    ("body", "culprit"),
    [
        ("m = ReduceMax(x) y = Sub(x, m)", "ReduceMax node 'm'"),
        ("y = CumSum(x, axis0)", "CumSum"),
        ("y = Softmax<axis = 0>(x)", "Softmax"),
        ("y = Slice(x, last, start, zero, last)", "Slice"),
        ("y = Pad(x, pads)", "Pad"),
        ("t = Transpose(x) g = MatMul(t, x) y = MatMul(x, g)", "MatMul node 'g'"),
        ('y = Einsum<equation = "bi,ci->bi">(x, x)', "Einsum"),
        ("a = Reshape(x, columns) y = Transpose(a)", "Reshape"),
        ("t = Transpose(x) y = Reshape(t, rows)", "Reshape"),
        ("n = Shape<end = 1>(x) c = Cast<to = 1>(n) y = Div(x, c)", "Div"),
        ("n = Shape<end = 1>(x) e = Add(n, one) y = Slice(x, n, e, one)", "Slice"),
    ],
)
def test_dependent_rows_are_not_batched_and_differ_numerically(body, culprit):
    limit = get_limit(parse_model(body))
    assert limit.max_batch_size == 0 and culprit in limit.reason
    assert "differs" in get_interference(parse_model(body))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("axes", "expected"), [(", one", 8), (", zero", 0), ("", 0)])
def test_the_verdict_holds_after_conversion(target, axes, expected):
    model = parse_model(f"{SPECTRUM} m = ReduceMax(p{axes}) y = Div(p, m)")
    assert get_limit(convert_unchecked(model, target)).max_batch_size == expected


@pytest.mark.parametrize(
    "body",
    [
        "s = Unsqueeze(x, last) f = DFT<axis = 0>(s) y = ReduceSumSquare<keepdims = 0>(f, last)",
        f"{SPECTRUM} n = Shape<end = 1>(x) c = Cast<to = 1>(n) y = Div(p, c)",
        f"{SPECTRUM} y = Pad(p, pads)",
    ],
)
def test_a_fused_node_that_mixes_rows_is_not_batched(body):
    fused = convert_unchecked(parse_model(body), "fused")
    assert "FusedSpectral" in list_operators(fused) and get_limit(fused).max_batch_size == 0


def test_an_output_must_have_the_batch_axis_first():
    assert "the output 'y'" in get_limit(parse_model("y = Transpose(x)")).reason


@pytest.mark.parametrize(
    ("ranges", "expected"),
    [
        ([("4x16", "4x16")], 0),
        ([("1x16", "4x99"), ("5x16", "9x99")], 9),
        ([("1x16", "32x99"), ("1x100", "2x999")], 2),
        ([("1x16", "4x99"), ("6x16", "9x99")], 0),
    ],
)
def test_every_batch_up_to_the_limit_fits_a_profile(ranges, expected):
    profiles = [{"min_shapes": f"x:{low}", "max_shapes": f"x:{high}"} for low, high in ranges]
    assert get_limit(parse_model("y = Relu(x)", "n"), profiles=profiles).max_batch_size == expected
