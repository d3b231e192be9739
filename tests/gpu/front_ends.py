"""Models with enough rows for the kernels that fill a GPU, which small random ones never get."""

import numpy as np

from benchmarks.graphs import Graph
from benchmarks.signals import make_hann_window, make_mel_bank
from fftconvert.graph.io import load_model
from fftconvert.verification.runners.executor import Executor, Hooks
from fftconvert.verification.runners.plugin_evaluator import PluginEvaluator

from ..passes.fusion.test_fusion_properties import make_kernel_plugin
from ..support import compute_relative_error, convert_unchecked, make_noise

SHAPE = 3, 24001


def _add_stft(graph):
    return graph.STFT(graph.Unsqueeze(graph.input("x", SHAPE), [2]), 160, make_hann_window(400))


def _add_clipped_log_mel(graph):
    power = graph.Transpose(
        graph.ReduceSumSquare(_add_stft(graph), [-1], keepdims=0), perm=[0, 2, 1]
    )
    y = graph.Log(graph.Add(graph.MatMul(make_mel_bank(80, 400), power), 1.0))
    return graph.Max(y, graph.Sub(graph.ReduceMax(y, [1, 2]), 2.0))


def _add_cepstrum(graph):
    return graph.MatMul(make_noise(16, 80), _add_clipped_log_mel(graph))


def _add_planar_spectrum(graph):
    return graph.Transpose(graph.Tanh(graph.Mul(_add_stft(graph), 0.1)), perm=[0, 3, 1, 2])


def _add_channels_last_fft(graph):
    images = graph.Reshape(graph.Slice(graph.input("x", SHAPE), [1], [24001], [1]), [1, 30, 40, 60])
    return graph.Transpose(graph.DFT(graph.rfft(images, 3), "", 2), perm=[0, 2, 3, 1, 4])


FRONT_ENDS = [_add_clipped_log_mel, _add_cepstrum, _add_planar_spectrum, _add_channels_last_fft]


def measure_front_end_error(add_nodes, run_all):
    """Compares the kernels that `run_all` launches with the nodes' definitions."""
    graph, feeds = Graph(), {"x": make_noise(*SHAPE)}
    model = convert_unchecked(graph.model(add_nodes(graph)), "fused")
    exact = PluginEvaluator(model)
    launched = make_kernel_plugin(exact, run_all, fixed=True, lengths_vary=False)
    (expected,), (result,) = (
        Executor(load_model(model)).run(feeds, Hooks(plugins)) for plugins in (exact, launched)
    )
    return compute_relative_error(np.asarray(result), expected)
