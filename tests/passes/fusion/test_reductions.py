"""Reductions and products after a transform, run through the kernels on the CPU."""

import pytest

from benchmarks.graphs import Graph
from benchmarks.signals import make_hann_window, make_mel_bank
from fftconvert.graph.io import load_model
from fftconvert.graph.op_traits import Trait, has_trait
from fftconvert.graph.plugin_nodes import is_plugin, read_definition
from fftconvert.verification.runners.executor import Executor, Hooks
from fftconvert.verification.runners.plugin_evaluator import PluginEvaluator

from ...plugins import host
from ...support import (
    assert_check_passes,
    compute_relative_error,
    list_operators,
    make_noise,
    run_model,
)
from .test_fusion_properties import make_kernel_plugin


def run_fused_kernels(model, feeds, unfused_operators=(), **options):
    """Return the stages of each fused node, after asserting that its kernels match the model."""
    fused_model = assert_check_passes(
        model, "fused", shapes={name: x.shape for name, x in feeds.items()}
    )
    assert [
        op
        for op in list_operators(fused_model)
        if op != "FusedSpectral" and not has_trait(op, Trait.RESHAPE)
    ] == list(unfused_operators)
    plugin = make_kernel_plugin(PluginEvaluator(fused_model), host.run_on_cpu, **options)
    results = Executor(load_model(fused_model)).run(feeds, Hooks(plugin))
    for result, expected in zip(results, run_model(model, **feeds), strict=True):
        assert compute_relative_error(result, expected) < 1e-5
    definitions = (read_definition(node)[0] for node in fused_model.graph.node if is_plugin(node))
    return [
        " ".join(type(stage).__name__ for stage in definition.stages) for definition in definitions
    ]


def add_power(graph, shape, n=64):
    z = graph.STFT(graph.Unsqueeze(graph.input("x", shape), [2]), 16, make_hann_window(n) + 0.1)
    return graph.Transpose(graph.ReduceSumSquare(z, [-1], keepdims=0), perm=[0, 2, 1])


def add_log_mel(graph, shape, n=64):
    mels = graph.MatMul(
        make_mel_bank(11, n), graph.Slice(add_power(graph, shape, n), [0], [-1], [2])
    )
    return graph.Log(graph.Add(mels, 0.1))


@pytest.mark.parametrize(
    ("operator", "axes", "shape", "options"),
    [
        ("Max", [1, 2], (3, 700), dict(fixed=True)),
        ("Min", [1, 2], ("batch", "samples"), {}),
        ("Max", [0, 1, 2], ("batch", "samples"), dict(few_rows=True)),
        ("Min", [1], (3, 700), dict(fixed=True)),
    ],
)
def test_an_extremum_is_reduced_in_the_filter_bank_kernel(operator, axes, shape, options):
    graph = Graph()
    y = add_log_mel(graph, shape)
    limit = graph.Mul(getattr(graph, f"Reduce{operator}")(y, axes), 0.7)
    model = graph.model(graph.Add(getattr(graph, operator)(y, limit), 4.0))
    assert run_fused_kernels(model, {"x": make_noise(3, 700)}, **options) == [
        "Transform FilterBank MinMaxReduction",
        "Pointwise",
    ]


def test_an_extremum_fuses_at_a_length_that_needs_cufft():
    graph = Graph()
    n = 2 * 16411
    level = graph.ReduceSumSquare(graph.rfft(graph.input("x", [2, 3, n]), 2), [-1], keepdims=0)
    mels = graph.MatMul(graph.Slice(level, [0], [40], [2]), abs(make_noise(40, 5)).astype(float))
    model = graph.model(graph.ReduceMax(mels, [1, 2], keepdims=0))
    assert run_fused_kernels(model, {"x": make_noise(2, 3, n)}) == [
        "Transform FilterBank MinMaxReduction"
    ]


def test_a_maximum_over_many_frames_is_reduced_in_chunks():
    graph = Graph()
    x = make_noise(1, 16 * 70000)
    model = graph.model(graph.ReduceMax(add_log_mel(graph, x.shape, 8), [1, 2]))
    assert run_fused_kernels(model, {"x": x}, fixed=True) == [
        "Transform FilterBank MinMaxReduction"
    ]


def test_the_epilogue_node_includes_the_dct_of_a_cepstrum():
    graph = Graph()
    y = add_log_mel(graph, ["batch", "samples"])
    y = graph.Transpose(graph.Max(y, graph.Sub(graph.ReduceMax(y, [1, 2]), 2.0)), perm=[0, 2, 1])
    model = graph.model(graph.Transpose(graph.MatMul(y, make_noise(11, 8)), perm=[0, 2, 1]))
    assert run_fused_kernels(model, {"x": make_noise(2, 500)}) == [
        "Transform FilterBank MinMaxReduction",
        "Pointwise",
    ]


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("frames", [6, 11, 40])
def test_a_variance_is_reduced_after_its_mean(frames, fixed):
    graph = Graph()
    x = make_noise(2, 8 + 16 * (frames - 1))
    y = add_power(graph, x.shape, 8)
    centered = graph.Sub(y, graph.ReduceMean(y, [2]))
    model = graph.model(graph.Div(centered, graph.ReduceL2(centered, [2])))
    assert run_fused_kernels(model, {"x": x}, fixed=fixed) == ["Transform", "Pointwise"]


def test_reused_statistics_are_outputs_of_the_epilogue_node():
    graph = Graph()
    y = add_power(graph, [2, 300])
    centered = graph.Sub(y, mean := graph.ReduceMean(y, [1, 2]))
    scaled = graph.Div(centered, deviation := graph.ReduceL2(centered, [1, 2]))
    model = graph.model(graph.Mul(graph.Softmax(scaled), deviation), mean)
    assert run_fused_kernels(model, {"x": make_noise(2, 300)}, ["Softmax", "Mul"]) == [
        "Transform",
        "Pointwise",
    ]


def test_a_short_sum_becomes_an_epilogue_node():
    graph = Graph()
    z = graph.DFT(graph.input("x", [2, 3, 20, 2]), "", 2)
    model = graph.model(graph.ReduceSum(z, [1]))
    assert run_fused_kernels(model, {"x": make_noise(2, 3, 20, 2)}, fixed=True) == [
        "Transform",
        "Pointwise",
    ]


def test_an_overlap_add_by_padding_and_reshaping_fuses():
    """This is TensorFlow's pattern."""
    graph = Graph()
    y = graph.Pad(graph.irfft(graph.input("x", [2, 9, 9, 2]), 2), [0, 0, 0, 0, 4, 0])
    y = graph.Transpose(graph.Reshape(y, [2, 13, 4, 4]), perm=[0, 2, 1, 3])
    y = graph.Reshape(graph.Slice(graph.Reshape(y, [2, 52, 4]), [0], [48], [1]), [2, 4, 12, 4])
    model = graph.model(graph.Reshape(graph.ReduceSum(y, [1]), [2, 48]))
    assert run_fused_kernels(model, {"x": make_noise(2, 9, 9, 2)}, fixed=True) == [
        "Transform",
        "Pointwise",
    ]


@pytest.mark.parametrize("n", [15, 64])
def test_an_inverse_mdct_adds_the_real_part_of_a_complex_transform(n):
    graph = Graph()
    z = graph.DFT(graph.input("x", ["batch", 21, n, 2]), "", 2, inverse=1)
    frames = graph.Gather(graph.product(z, make_noise(n, 2).astype(float)), 0, axis=3)
    frames = graph.Transpose(graph.Mul(frames, make_hann_window(n)), perm=[0, 2, 1])
    model = graph.model(graph.Col2Im(frames, [1, 20 * 7 + n], [1, n], strides=[1, 7]))
    assert run_fused_kernels(model, {"x": make_noise(2, 21, n, 2)}) == ["Transform OverlapAdd"]


def test_modes_are_mixed_under_an_ellipsis():
    graph = Graph()
    z = graph.Slice(graph.rfft(graph.input("x", [2, 3, 16]), 2), [0], [4], [2])
    z = graph.Einsum(z, make_noise(3, 5, 4, 2), equation="bi...,io...->bo...")
    model = graph.model(graph.irfft(z, 2, 16))
    assert run_fused_kernels(model, {"x": make_noise(2, 3, 16)}, fixed=True) == ["Transform"] * 2


@pytest.mark.parametrize("grid", [(6, 6), (5, 9)])
def test_a_pointwise_convolution_of_a_spectrum_becomes_a_matmul(grid):
    graph = Graph()
    (height, width) = grid
    z = graph.DFT(graph.rfft(graph.input("x", [2, 3, *grid]), 3), "", 2)
    y = graph.Reshape(graph.Transpose(z, perm=[0, 1, 4, 2, 3]), [2, 6, height, -1])
    y = graph.Relu(graph.Conv(y, make_noise(6, 6, 1, 1), make_noise(6)))
    z = graph.Transpose(graph.Reshape(y, [2, 3, 2, height, -1]), perm=[0, 1, 3, 4, 2])
    model = graph.model(graph.irfft(graph.DFT(z, "", 2, inverse=1), 3, width))
    assert (
        run_fused_kernels(model, {"x": make_noise(2, 3, height, width)}, ["MatMul"])
        == ["Transform"] * 2
    )
