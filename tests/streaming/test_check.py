"""The check carries the state, and so finds faults in it."""

import copy
import itertools
from functools import cache

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import fftconvert

from ..support import CPU, make_noise
from .support import GraphBuilder, make_mask_estimator, read_stream_metadata

STATES = "state_0_step", "state_1_history", "state_2_hidden", "state_3_cell", "state_4_overlap"


@cache
def make_models():
    offline = make_mask_estimator()
    streaming = fftconvert.stream(offline, axis="x:1", chunk=8).model
    assert tuple(read_stream_metadata(streaming)["state"]) == STATES
    return offline, streaming, fftconvert.convert(streaming, check=False).model


def rewire_inputs(model, names):
    model = copy.deepcopy(model)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    return model


def drop_state(model, name):
    model = rewire_inputs(model, {name: "faulty"})
    model.graph.node.insert(0, helper.make_node("Sub", [name, name], ["faulty"]))
    return model


def shift_state(model, name):
    """Moves the samples of a state by one frame."""
    model = rewire_inputs(model, {name: "faulty"})
    model.graph.initializer.append(numpy_helper.from_array(np.int64([0, 8, 0, -8]), "shift"))
    model.graph.node.insert(0, helper.make_node("Pad", [name, "shift"], ["faulty"]))
    return model


def swap_states(model, first, second):
    return rewire_inputs(model, {first: second, second: first})


FAULTS = [
    *((drop_state, name) for name in STATES),
    *((shift_state, name) for name in STATES[1::3]),
    (swap_states, *STATES[2:4]),
    (swap_states, *STATES[1::3]),
]


@pytest.mark.parametrize(("fault", "index"), list(itertools.product(FAULTS, (0, 1))))
def test_a_fault_in_the_state_fails_the_check(fault, index):
    original, converted = make_models()[index : index + 2]
    inject_fault, *names = fault
    checked = fftconvert.check(original, inject_fault(converted, *names), **CPU)
    assert checked.stage("graph").status == "failed"


def test_a_wrong_delay_fails_the_check():
    offline, streaming, _ = make_models()
    assert fftconvert.check(offline, streaming).passed
    entry = (wrong := copy.deepcopy(streaming)).metadata_props[0]
    entry.value = entry.value.replace('"y": 24', '"y": 32')
    assert not fftconvert.check(offline, wrong).passed


def test_state_that_rows_share_fails_the_restart():
    offline, streaming, _ = make_models()
    model = rewire_inputs(streaming, {STATES[0]: "faulty"})
    model.graph.node.insert(0, helper.make_node("ReduceMax", [STATES[0]], ["latest"]))
    model.graph.node.insert(1, helper.make_node("Max", [STATES[0], "latest"], ["faulty"]))
    assert "restart of row 1" in fftconvert.check(offline, model).stage("graph").detail


def make_accumulator(gain):
    """A hand-written streaming model, in which an error of `gain` grows with each step."""
    graph = GraphBuilder([1, 16])
    graph.inputs.append(helper.make_tensor_value_info("cache", TensorProto.FLOAT, [1, 9]))
    spectrum = graph.DFT(graph.Unsqueeze("x", [2]), 16, 1, onesided=1)
    total = graph.Add(graph.Mul("cache", gain), graph.ReduceL2(spectrum, [2], keepdims=0))
    return graph.build_model(graph.Neg(total), total)


def test_drift_shows_only_with_the_state_carried():
    models = make_accumulator(1.0), make_accumulator(1.000005)
    signal = {"x": make_noise(1, 16 * 200)}
    assert fftconvert.check(*models, **CPU).passed
    checked = fftconvert.check(*models, state="cache:y1", input=signal, **CPU)
    assert "200 chunks of the given 'x'" in checked.stage("graph").detail and not checked.passed


def test_declared_state_is_stored_in_the_converted_model():
    converted = fftconvert.convert(make_accumulator(0.9), state={"cache": "y1"}, **CPU).model
    assert read_stream_metadata(converted)["state"] == {"cache": "y1"}


@pytest.mark.parametrize(
    ("state", "message"),
    [("cache", "not INPUT:OUTPUT"), ("x:y1", "type or shape"), ("cache:y,cache:y1", "repeats")],
)
def test_invalid_state_is_a_usage_error(state, message):
    model = make_accumulator(0.9)
    model.graph.output[1].type.CopyFrom(model.graph.input[1].type)
    with pytest.raises(fftconvert.UsageError, match=message):
        fftconvert.check(model, state=state, **CPU)


def test_fp16_is_checked_with_the_state_carried():
    checked = fftconvert.check(make_models()[1], fp16=True, **CPU)
    (streamed,) = (x for x in checked.stage("graph").comparisons if x.value == "y (streamed)")
    assert checked.passed and 1e-6 < streamed.error < streamed.allowed
