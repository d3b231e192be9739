"""A block skips its transform where a mask hides all its rows, and the outputs do not change."""

import numpy as np
import pytest

import fftconvert
from benchmarks.graphs import Graph
from benchmarks.signals import make_hann_window, make_mel_bank
from fftconvert.graph.plugin_nodes import read_definition
from fftconvert_plugins.compiler.scheduling.schedule import CodegenOptions
from fftconvert_plugins.compiler.signature import Signature
from fftconvert_plugins.compiler.variants import list_variants
from fftconvert_plugins.ir.dtypes import DType

from ..host import HOPPER, run_on_cpu

BATCH, SAMPLE_COUNT, FRAME_COUNT = 4, 1648, 100


def make_masked_node(masked, *, has_bank, offset=0.0, frames_last=False):
    graph = Graph()
    y = graph.input("x", [BATCH, SAMPLE_COUNT])
    if masked == "samples":
        y = graph.Where(graph.input("mask", [BATCH, SAMPLE_COUNT], bool), y, 0.0)
    y = graph.ReduceSumSquare(
        graph.STFT(graph.Unsqueeze(y, [2]), 16, make_hann_window(64)), [-1], keepdims=0
    )
    y = graph.Add(y, offset) if offset else y
    y = graph.Log(graph.Add(graph.MatMul(y, make_mel_bank(8, 64).T) if has_bank else y, 0.5))
    if masked != "samples":
        mask = graph.input("mask", [BATCH, FRAME_COUNT, 1], bool)
        y = graph.Where(mask, *[y, -3.0][:: 1 if masked == "frames" else -1])
    y = graph.Transpose(y, perm=[0, 2, 1]) if frames_last else y
    (node,) = fftconvert.convert(graph.model(y), target="fused", check=False).model.graph.node
    return read_definition(node)[0]


def has_early_exit(op):
    shapes = tuple(tuple(n.static_value for n in tensor.shape) for tensor in op.inputs)
    variants = list_variants(Signature(op, DType.FLOAT32, shapes), CodegenOptions(HOPPER))
    return all("__syncthreads_or" in kernel.source for x in variants for kernel in x.kernels)


@pytest.mark.parametrize("masked", ["samples", "frames", "inverted frames"])
@pytest.mark.parametrize("has_bank", [False, True])
def test_masked_rows_keep_their_outputs(masked, has_bank):
    op = make_masked_node(masked, has_bank=has_bank, frames_last=has_bank)
    assert has_early_exit(op)
    rng = np.random.default_rng(0)
    inputs = []
    for tensor in op.inputs:
        shape = [n.static_value for n in tensor.shape]
        if tensor.dtype == "bool":
            mask = np.arange(shape[1]) < shape[1] * np.array([[1], [0.3], [0], [0]])
            mask[3, shape[1] * 2 // 3 + 5] = True  # One element, far from the start of a block.
            inputs.append(mask.reshape(shape) ^ (masked == "inverted frames"))
        else:
            inputs.append(rng.standard_normal(shape, np.float32))
    for few_rows in (False, True):
        (actual,) = run_on_cpu(op, inputs, fixed=True, few_rows=few_rows)
        np.testing.assert_allclose(actual, *op.evaluate(inputs), atol=2e-5)


def test_a_bank_of_a_nonzero_constant_is_not_skipped():
    assert not has_early_exit(make_masked_node("samples", has_bank=True, offset=1.0))
