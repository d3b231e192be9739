"""An inexact constant-weight DFT is replaced only where no consumer can amplify its error."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import fftconvert
from benchmarks.graphs import Graph

from ..support import CPU, convert_unchecked, inspect_without_parser, make_noise
from .support import assert_equivalent, make_basis, merge_parts

LENGTH = 256
BIN_COUNT = LENGTH // 2 + 1
FILTER_BANK = np.abs(make_noise(8, BIN_COUNT))
WHITENING = np.geomspace(1, 1e4, BIN_COUNT)
ONES = np.ones(BIN_COUNT)


def emit_if(graph, emit_branch):
    branches = {name: Graph(prefix=name) for name in ("then_branch", "else_branch")}
    bodies = {name: branch.body(emit_branch(branch)) for name, branch in branches.items()}
    return graph.If(graph.input("flag", [], bool), **bodies)


def emit_mask(graph):
    return graph.input("mask", [1, BIN_COUNT, 1])


HARMLESS = {
    "power": lambda g, re, im, power: power,
    "scaled magnitude": lambda g, re, im, power: g.Div(g.Sqrt(g.Add(power, 1e-9)), 3.0),
    "filter bank": lambda g, re, im, power: g.Pow(g.MatMul(FILTER_BANK, power), 0.5),
    "linear layer": lambda g, re, im, power: g.Relu(
        g.MatMul(make_noise(8, BIN_COUNT), g.Sub(re, im))
    ),
    "floor": lambda g, re, im, power: g.ReduceMean(g.Clip(power, 1e-3), [2]),
    "shape": lambda g, re, im, power: g.Div(re, g.CastLike(g.Size(re), im)),
    "branch": lambda g, re, im, power: emit_if(g, lambda branch: branch.Sqrt(power)),
}
AMPLIFYING = {
    "log-mel": lambda g, re, im, power: g.Log(g.Add(g.MatMul(FILTER_BANK, power), 1e-6)),
    "phase": lambda g, re, im, power: g.Atan(g.Div(im, re)),
    "phasor": lambda g, re, im, power: g.Div(re, g.Add(g.Sqrt(power), 1e-8)),
    "normalization": lambda g, re, im, power: g.InstanceNormalization(g.Sqrt(power), ONES, ONES),
    "Asinh": lambda g, re, im, power: g.Asinh(g.Mul(re, 1e4)),
    "fourth root": lambda g, re, im, power: g.Sqrt(g.Sqrt(power)),
    "root of a difference": lambda g, re, im, power: g.Sqrt(g.Relu(g.Sub(power, 1e-3))),
    "ceiling": lambda g, re, im, power: g.Clip(power, 0.0, 1e-3),
    "threshold": lambda g, re, im, power: g.Cast(g.Greater(power, 1e-4), to=TensorProto.FLOAT),
    "whitening": lambda g, re, im, power: g.Mul(re, WHITENING[:, None]),
    "whitening matrix": lambda g, re, im, power: g.MatMul(np.diag(WHITENING), re),
    "unknown gains": lambda g, re, im, power: g.Mul(re, emit_mask(g)),
    "signed layer": lambda g, re, im, power: g.Sigmoid(g.MatMul(make_noise(8, BIN_COUNT), power)),
    "inside a branch": lambda g, re, im, power: emit_if(g, lambda branch: branch.Tanh(power)),
    "after a branch": lambda g, re, im, power: g.Tanh(emit_if(g, lambda branch: branch.Abs(re))),
}


def build_model(consumer, angle_type=np.float32, weight_type=np.float32):
    graph = Graph(weight_type)
    x = graph.input("x", [1, 1, 1000])
    parts = make_basis(LENGTH, angle_type=angle_type)
    re, im = (graph.Conv(x, part[:, None], strides=[128]) for part in parts)
    return graph.model(consumer(graph, re, im, graph.Add(graph.Mul(re, re), graph.Mul(im, im))))


@pytest.mark.parametrize("consumer", HARMLESS)
def test_inexact_weights_are_replaced_before_harmless_consumers(consumer):
    model = build_model(HARMLESS[consumer])
    conversion = fftconvert.convert(model, check=False)
    assert conversion.inspection.decisions[0].converted
    feeds = {"x": np.sin(0.05 * np.arange(1000, dtype=np.float32))[None, None]}
    feeds |= {"flag": np.array(True)} if consumer == "branch" else {}
    assert_equivalent(model, conversion.model, 1e-4, **feeds)


@pytest.mark.parametrize("consumer", AMPLIFYING)
def test_only_exact_weights_are_replaced_before_other_consumers(consumer):
    model = build_model(AMPLIFYING[consumer])
    conversion = fftconvert.convert(model, check=False)
    assert conversion.model == model
    assert "--lift-float32-bases" in conversion.inspection.decisions[0].notes[0]
    assert (
        inspect_without_parser(build_model(AMPLIFYING[consumer], np.float64)).decisions[0].converted
    )


@pytest.mark.parametrize("consumer", ["log-mel", "phase", "phasor", "signed layer"])
@pytest.mark.parametrize("angle_type", [np.float32, np.float64])
def test_the_flag_forces_the_replacement(consumer, angle_type):
    model = build_model(AMPLIFYING[consumer], angle_type)
    forced = fftconvert.convert(model, target="fused", lift_float32_bases=True, **CPU)
    is_inexact = angle_type is np.float32
    assert forced.inspection.decisions[0].converted
    assert any("float32 weights" in note for note in forced.check.notes) == is_inexact
    keys = [entry.key for entry in forced.model.metadata_props]
    assert ("fftconvert.lift_float32_bases" in keys) == is_inexact


def test_fp16_weights_are_inexact():
    model = build_model(AMPLIFYING["log-mel"], np.float64, np.float16)
    (decision,) = inspect_without_parser(model).decisions
    assert not decision.converted and "float16 weights" in decision.notes[0]
    assert convert_unchecked(model, lift_float32_bases=True) != model
    assert (
        inspect_without_parser(build_model(HARMLESS["power"], np.float64, np.float16))
        .decisions[0]
        .converted
    )


def test_a_local_function_is_not_assumed_harmless():
    model = build_model(lambda g, re, im, power: g.compress(power, domain="local"))
    function = '<domain: "local", opset_import: ["": 20]> compress (a) => (b) { b = Asinh(a) }'
    model.functions.append(onnx.parser.parse_function(function))
    assert not inspect_without_parser(model).decisions[0].converted


@pytest.mark.parametrize(
    ("consumer", "is_replaced"),
    [
        (lambda g, y: g.Div(y, np.geomspace(1e-3, 1, 512)), True),
        (lambda g, y: g.ReduceL2(g.rfft(y, 2), [-1]), True),
        (lambda g, y: g.Log(g.ReduceL2(g.rfft(y, 2), [-1])), False),
    ],
)
def test_an_inexact_inverse_follows_the_same_rule(consumer, is_replaced):
    graph = Graph()
    weights = merge_parts(make_basis(LENGTH, angle_type=np.float32), "stacked")[:, None]
    signal = graph.ConvTranspose(graph.input("x", [1, 2 * BIN_COUNT, 5]), weights, strides=[64])
    assert (
        inspect_without_parser(graph.model(consumer(graph, signal))).decisions[0].converted
        == is_replaced
    )
