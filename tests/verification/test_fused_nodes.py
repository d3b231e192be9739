"""Faults injected inside fused nodes, and correct nodes that could raise a false alarm."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto

import fftconvert
from benchmarks.graphs import Graph
from benchmarks.signals import make_hann_window, make_mel_bank
from fftconvert.graph.plugin_nodes import is_plugin, read_definition
from fftconvert.verification.checks import kernels, pipeline
from fftconvert_plugins.ir.expr import apply_op, make_load, make_table
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ir.stages import Transform, collect_expressions, map_expressions
from fftconvert_plugins.symbolic.node import find_nodes
from fftconvert_plugins.symbolic.substitution import Substitution

from ..plugins import host
from ..support import CPU, convert_unchecked, make_noise
from .fault_injection import (
    copy_model,
    inject_uneven_gain,
    replace_stage,
    set_definition,
    shuffle_names,
)

FRAME_LENGTH, HOP, SAMPLE_COUNT = 32, 8, 400


def emit_spectrum(graph):
    return graph.STFT(graph.input("x", [2, SAMPLE_COUNT]), HOP, make_hann_window(FRAME_LENGTH))


def emit_power(graph, z):
    return graph.ReduceSumSquare(z, [-1], keepdims=0)


def emit_normalized_log_mel(graph):
    y = graph.Log(
        graph.Add(
            graph.MatMul(emit_power(graph, emit_spectrum(graph)), make_mel_bank(6, FRAME_LENGTH).T),
            0.1,
        )
    )
    centered = graph.Sub(y, graph.ReduceMean(y, [1]))
    deviation = graph.Sqrt(graph.ReduceMean(graph.Mul(centered, centered), [1]))
    return [graph.Div(centered, graph.Add(deviation, 1e-5))]


def emit_magnitude_and_phase(graph):
    z = emit_spectrum(graph)
    ratio = graph.Div(*(graph.Gather(z, part, axis=3) for part in (1, 0)))
    return [graph.Sqrt(emit_power(graph, z)), graph.Atan(ratio)]


def emit_dependent_outputs(graph):
    level = emit_power(graph, emit_spectrum(graph))
    is_high = graph.Greater(level, 9.0)
    return [level, (is_high, bool), graph.Where(is_high, -1.0, graph.Log(level))]


def emit_spectral_mask(graph):
    frames = (SAMPLE_COUNT - FRAME_LENGTH) // HOP + 1
    mask = graph.Sigmoid(graph.input("mask", [2, frames, FRAME_LENGTH // 2 + 1, 1]))
    y = graph.irfft(
        graph.Transpose(graph.Mul(emit_spectrum(graph), mask), perm=[0, 2, 1, 3]), 1, FRAME_LENGTH
    )
    y = graph.Col2Im(
        graph.Mul(y, make_hann_window(FRAME_LENGTH)[:, None]),
        [1, SAMPLE_COUNT],
        [1, FRAME_LENGTH],
        strides=[1, HOP],
    )
    return [graph.Tanh(graph.Mul(y, 0.3))]


def emit_convolution_with_skip(graph):
    x, response = (
        graph.input("x", [2, 3, FRAME_LENGTH]),
        make_noise(3, FRAME_LENGTH + 1, 2).astype(float),
    )
    y = graph.irfft(
        graph.product(graph.rfft(x, 2, 2 * FRAME_LENGTH), response), 2, 2 * FRAME_LENGTH
    )
    return [graph.Tanh(graph.Add(graph.Slice(y, [0], [FRAME_LENGTH], [2]), graph.Mul(x, 0.2)))]


def emit_centered_frames(graph):
    index = np.arange(0, SAMPLE_COUNT - FRAME_LENGTH, HOP)[:, None] + np.arange(FRAME_LENGTH - 7)
    frames = graph.Gather(graph.Mul(graph.input("x", [2, SAMPLE_COUNT]), 0.3), index, axis=1)
    z = graph.rfft(graph.Sub(frames, graph.ReduceMean(frames, [2])), 2, FRAME_LENGTH)
    return [graph.Log(emit_power(graph, z))]


def emit_normalization_with_mean(graph):
    """The mean of a tone's spectrum is near zero, so its relative rounding error is large."""
    centered = graph.Sub(z := emit_spectrum(graph), mean := graph.ReduceMean(z, [1, 2, 3]))
    deviation = graph.Sqrt(graph.ReduceMean(graph.Mul(centered, centered), [1, 2, 3]))
    return [graph.Div(centered, graph.Add(deviation, 1e-5)), mean]


def emit_cast_to_fp16(graph):
    return [(graph.Cast(emit_spectrum(graph), to=TensorProto.FLOAT16), np.float16)]


def emit_large_offset(graph):
    z = graph.DFT(graph.DFT(graph.input("x", [2, 6, 10, 1]), "", 2), "", 1)
    return [graph.Log(graph.Add(emit_power(graph, z), 1e7))]


BLOCKS = [
    emit_normalized_log_mel,
    emit_magnitude_and_phase,
    emit_dependent_outputs,
    emit_spectral_mask,
    emit_convolution_with_skip,
    emit_centered_frames,
    emit_cast_to_fp16,
    emit_large_offset,
]


def build_model(block):
    return (graph := Graph()).model(*block(graph))


def substitute_expression(node, old, new):
    return map_expressions(node, Substitution({old: new}))


def inject_table_errors(node):
    for expression in find_nodes("table", collect_expressions(node)):
        values = expression.values
        yield substitute_expression(
            node, expression, make_table(values * (1 + 1e-3 * make_noise(len(values))))
        )


def inject_gain_errors(node):
    for index, stage in enumerate(node.stages):
        if isinstance(stage, Transform):
            yield inject_uneven_gain(node, index)


def inject_scale_errors(node):
    for index, stage in enumerate(node.stages):
        for store in stage.stores[-1:]:
            if node.outputs[store.buffer - node.input_count].dtype == "float32":
                scaled = replace(store, value=apply_op("Mul", store.value, 1.001))
                yield replace_stage(node, index, stores=(*stage.stores[:-1], scaled))


def inject_offset_errors(node):
    first = next(
        expression
        for expression in find_nodes("load", collect_expressions(node))
        if expression.args[0].op == "buffer"
    )
    yield substitute_expression(node, first, make_load(first.args[0], first.args[1] + 1))


def inject_direction_errors(node):
    for index, stage in enumerate(node.stages):
        if isinstance(stage, Transform) and stage.kind != FftKind.C2R:
            yield replace_stage(node, index, inverse=1 - stage.inverse)


def generate_faulty_models(model, faults):
    for index, node in enumerate(model.graph.node):
        for faulty in faults(read_definition(node)[0]) if is_plugin(node) else ():
            set_definition((copy := copy_model(model)).graph.node[index], faulty)
            yield copy


def check_graph(original, model):
    return fftconvert.check(original, model, **CPU).stage("graph")


@pytest.mark.parametrize("block", BLOCKS)
def test_correct_node_passes_with_or_without_names(block):
    model = convert_unchecked(original := build_model(block), "fused")
    for candidate in (model, shuffle_names(model)):
        stage = check_graph(original, candidate)
        assert stage.status == "passed", stage.detail
        assert any("(transform" in expression.value for expression in stage.comparisons)


@pytest.mark.parametrize(
    ("block", "faults"),
    [(block, faults) for block in BLOCKS for faults in (inject_gain_errors, inject_offset_errors)]
    + [(block, inject_table_errors) for block in BLOCKS[:5]]
    + [(block, inject_scale_errors) for block in BLOCKS[:6]]
    + [
        (block, inject_direction_errors)
        for block in (emit_magnitude_and_phase, emit_spectral_mask, emit_cast_to_fp16)
    ],
)
def test_fault_inside_node_is_caught(block, faults):
    original = build_model(block)
    faulty = list(generate_faulty_models(convert_unchecked(original, "fused"), faults))
    assert faulty
    for model in map(shuffle_names, faulty):
        assert check_graph(original, model).status == "failed"


def check_kernels(block, monkeypatch, change=lambda node: node):
    """Run the kernels stage with the generated kernels compiled for the CPU."""

    def run_kernel(definition, inputs, *, lengths_vary):
        return host.run_on_cpu(change(definition), inputs, fixed=True)

    monkeypatch.setattr(pipeline, "get_gpu_name", lambda: "a mock GPU")
    monkeypatch.setattr(kernels, "run_kernel", run_kernel)
    model = build_model(block)
    return fftconvert.check(model, target="fused", skip=["build", "engine"]).stage("kernels")


@pytest.mark.parametrize("block", [*BLOCKS, emit_normalization_with_mean])
def test_correct_kernels_pass(block, monkeypatch):
    stage = check_kernels(block, monkeypatch)
    assert stage.status == "passed", stage.detail


@pytest.mark.parametrize("block", [emit_cast_to_fp16, emit_large_offset])
def test_wrong_transform_in_kernel_is_caught(block, monkeypatch):
    stage = check_kernels(block, monkeypatch, lambda node: next(inject_gain_errors(node)))
    assert stage.status == "failed" and "(transform)" in stage.detail


def test_long_mean_of_silence_raises_no_false_alarm():
    """onnxruntime's mean of equal values has an error, which the normalization amplifies."""
    graph = Graph()
    x = graph.Unsqueeze(graph.input("x", [1, 24008]), [2])
    power = graph.ReduceSumSquare(graph.STFT(x, 8, np.ones(16, np.float32)), [-1], keepdims=0)
    level = graph.Log(graph.Add(graph.Transpose(power, perm=[0, 2, 1]), 2.0**-24))
    centered = graph.Sub(level, graph.ReduceMean(level, [2]))
    deviation = graph.Sqrt(graph.ReduceMean(graph.Mul(centered, centered), [2]))
    model = graph.model(graph.Div(centered, graph.Add(deviation, 1e-5)))
    assert fftconvert.check(model, target="fused", **CPU).stage("graph").status == "passed"
