"""A fused node computes every legal broadcast of a dynamic axis, or leaves it to the graph."""

import itertools

import numpy as np
import pytest

from benchmarks.graphs import Graph
from benchmarks.signals import make_hann_window, make_mel_bank
from fftconvert.graph.io import load_model
from fftconvert.graph.op_traits import Trait, has_trait
from fftconvert.verification.runners.executor import Executor, Hooks
from fftconvert.verification.runners.plugin_evaluator import PluginEvaluator

from ...plugins import host
from ...support import (
    compute_relative_error,
    convert_unchecked,
    list_operators,
    list_stage_types,
    make_noise,
    run_model,
)
from .test_fusion_properties import make_kernel_plugin


def assert_same_results(model, fused_model, shapes, *, use_kernels=False):
    feeds = {
        name: make_noise(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())
    }
    plugin = PluginEvaluator(fused_model)
    if use_kernels:
        plugin = make_kernel_plugin(plugin, host.run_on_cpu)
    results = Executor(load_model(fused_model)).run(feeds, Hooks(plugin))
    for result, expected in zip(results, run_model(model, **feeds), strict=True):
        assert compute_relative_error(result, expected) < 1e-5, shapes


def list_unfused_operators(model):
    return [
        op
        for op in list_operators(model)
        if op != "FusedSpectral" and not has_trait(op, Trait.RESHAPE)
    ]


def add_power_spectrogram(graph, signal):
    return graph.ReduceSumSquare(
        graph.STFT(signal, 4, make_hann_window(16) + 0.1), [-1], keepdims=0
    )


def get_sample_count(frame_count):
    return 12 + 4 * frame_count


LEGAL_EXTENTS = [(1, 1), (1, 3), (3, 1), (3, 3)]


@pytest.mark.parametrize("mask_count", ["masks", 3])
def test_merged_rows_are_broadcast_against_masks(mask_count):
    graph = Graph()
    rows = graph.Reshape(graph.input("x", ["batch", "channels", 32]), [-1, 32])
    mask = graph.input("mask", [mask_count, 5, 9])
    model = graph.model(graph.Mul(add_power_spectrogram(graph, rows), mask))
    fused_model = convert_unchecked(model, "fused")
    assert list_unfused_operators(fused_model) == []
    for channel_count in (1, 3):
        shapes = {"x": (1, channel_count, 32), "mask": (3, 5, 9)}
        assert_same_results(model, fused_model, shapes)


def test_batch_and_frames_are_broadcast_beside_an_output_that_is_not():
    graph = Graph()
    power = add_power_spectrogram(graph, graph.input("x", ["batch", "samples"]))
    scaled = graph.Mul(power, graph.input("gain", ["batch", 1, 1]))
    masked = graph.Mul(scaled, graph.input("mask", ["masks", "frames", 9]))
    model = graph.model(power, graph.Add(masked, power))
    fused_model = convert_unchecked(model, "fused")
    assert list_unfused_operators(fused_model) == []
    for (batch, mask_count), (frames, mask_frames) in itertools.product(LEGAL_EXTENTS, repeat=2):
        shapes = {
            "x": (batch, get_sample_count(frames)),
            "gain": (batch, 1, 1),
            "mask": (mask_count, mask_frames, 9),
        }
        use_kernels = batch != mask_count and frames < mask_frames
        assert_same_results(model, fused_model, shapes, use_kernels=use_kernels)


def test_two_branches_are_broadcast_to_different_extents():
    graph = Graph()
    spectrum = graph.rfft(graph.input("x", ["batch", 8]), 1)
    filtered = graph.Mul(spectrum, graph.input("h", ["filters", 5, 1]))
    shifted = graph.Add(spectrum, graph.input("offset", ["offsets", 5, 2]))
    model = graph.model(graph.irfft(filtered, 1), shifted)
    fused_model = convert_unchecked(model, "fused")
    assert list_stage_types(fused_model) == ["Transform Transform"]
    for batch, filters, offsets in [(1, 2, 5), (1, 5, 2), (1, 1, 4), (3, 1, 3), (3, 1, 1)]:
        shapes = {"x": (batch, 8), "h": (filters, 5, 1), "offset": (offsets, 5, 2)}
        assert_same_results(model, fused_model, shapes, use_kernels=filters == 2)


def test_a_broadcast_frame_is_overlap_added():
    graph = Graph()
    spectrum = graph.STFT(graph.input("x", [2, "samples"]), 4, make_hann_window(16) + 0.1)
    for name in ("mask", "gain"):
        spectrum = graph.Mul(spectrum, graph.input(name, [2, f"{name}_frames", 9, 1]))
    sample_count = graph.Add(graph.Mul(graph.Shape(spectrum, start=1, end=2), 4), 12)
    frames = graph.Transpose(graph.irfft(spectrum, 2), perm=[0, 2, 1])
    image_shape = graph.Concat([1], sample_count, axis=0)
    model = graph.model(graph.Col2Im(frames, image_shape, [1, 16], strides=[1, 4]))
    fused_model = convert_unchecked(model, "fused")
    assert list_stage_types(fused_model) == ["Transform Transform OverlapAdd"]
    for frame_count, mask_frames, gain_frames in itertools.product((1, 6), repeat=3):
        shapes = {
            "x": (2, get_sample_count(frame_count)),
            "mask": (2, mask_frames, 9, 1),
            "gain": (2, gain_frames, 9, 1),
        }
        use_kernels = (frame_count, mask_frames, gain_frames) == (1, 1, 6)
        assert_same_results(model, fused_model, shapes, use_kernels=use_kernels)


def test_a_filter_bank_and_its_maximum_follow_a_broadcast():
    graph = Graph()
    power = add_power_spectrogram(graph, graph.input("x", [2, "samples"]))
    masked = graph.Mul(power, graph.input("mask", [2, "frames", 9]))
    peak = graph.ReduceMax(graph.MatMul(masked, make_mel_bank(4, 16).T), [1, 2])
    model = graph.model(power, peak)
    fused_model = convert_unchecked(model, "fused")
    assert list_stage_types(fused_model) == ["Transform FilterBank MinMaxReduction"]
    for frames, mask_frames in LEGAL_EXTENTS:
        shapes = {"x": (2, get_sample_count(frames)), "mask": (2, mask_frames, 9)}
        assert_same_results(model, fused_model, shapes)


@pytest.mark.parametrize("axis_kind", ["sliced frames", "bins", "transformed later"])
def test_a_broadcast_that_one_node_cannot_hold_is_left_to_the_graph(axis_kind):
    graph = Graph()
    signal = graph.input("x", [2, "samples"])
    if axis_kind == "bins":
        result = graph.rfft(signal, 1)
        sample_count = 1
    else:
        result = graph.STFT(signal, 4, make_hann_window(16) + 0.1)
        sample_count = get_sample_count(1)
        result = graph.Gather(result, 3, axis=2)
    if axis_kind == "sliced frames":
        result = graph.Slice(result, [0], [-1], [1])
        sample_count = get_sample_count(2)
    result = graph.Mul(result, graph.input("mask", [2, "n", 2]))
    model = graph.model(graph.DFT(result, "", 1) if axis_kind == "transformed later" else result)
    assert_same_results(
        model, convert_unchecked(model, "fused"), {"x": (2, sample_count), "mask": (2, 5, 2)}
    )


def test_bins_are_fused_if_the_profile_excludes_a_single_bin():
    graph = Graph()
    spectrum = graph.rfft(graph.input("x", [2, "samples"]), 1)
    model = graph.model(graph.Mul(spectrum, graph.input("h", ["bins", 2])))
    for min_samples, expected in [(1, ["Mul"]), (2, [])]:
        profile = {"min_shapes": f"x:2x{min_samples},h:1x2", "max_shapes": "x:2x16,h:9x2"}
        assert list_unfused_operators(convert_unchecked(model, "fused", **profile)) == expected


def test_a_skip_connection_of_a_clamped_length_is_fused():
    graph = Graph()
    signal = graph.input("x", [2, "samples"])
    filtered = graph.irfft(graph.Tanh(graph.rfft(signal, 1, 32)), 1, 32)
    filtered = graph.Slice(filtered, [0], graph.Shape(signal, start=1), [1])
    model = graph.model(graph.Add(filtered, signal))
    fused_model = convert_unchecked(model, "fused")
    assert "Add" not in list_operators(fused_model)
    for sample_count in (1, 20):
        assert_same_results(model, fused_model, {"x": (2, sample_count)})


@pytest.mark.parametrize("is_before_transform", [False, True])
def test_an_empty_axis_is_broadcast_against_one_row(is_before_transform):
    graph = Graph()
    signal = graph.input("x", ["batch", 8, 2])
    gain = graph.input("gain", ["gains", 1, 1])
    if is_before_transform:
        model = graph.model(graph.DFT(graph.Mul(signal, gain), "", 1))
    else:
        model = graph.model(graph.Mul(graph.DFT(signal, "", 1), gain))
    fused_model = convert_unchecked(model, "fused")
    assert list_unfused_operators(fused_model) == []
    for batch, gain_count in [(0, 1), (1, 0)]:
        (result,) = run_model(
            fused_model, x=make_noise(batch, 8, 2), gain=make_noise(gain_count, 1, 1)
        )
        assert result.shape == (0, 8, 2)


def test_an_einsum_broadcasts_dynamic_modes_and_channels():
    graph = Graph()
    spectrum = graph.input("x", [2, "channels", "modes", 2])
    weights = make_noise(3, 5, 4, 2).astype(np.float64)
    model = graph.model(graph.irfft(graph.Einsum(spectrum, weights, equation="bixp,ioxp->boxp"), 2))
    fused_model = convert_unchecked(model, "fused")
    assert list_unfused_operators(fused_model) == []
    for channel_count, mode_count in itertools.product((1, 3), (1, 4)):
        assert_same_results(model, fused_model, {"x": (2, channel_count, mode_count, 2)})
