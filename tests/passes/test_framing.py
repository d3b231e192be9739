"""Framing and overlap-add, in every export pattern."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fftconvert
from benchmarks.graphs import Graph

from ..support import TARGETS, convert_unchecked, list_operators, make_noise
from .support import assert_outputs_match, make_basis, merge_parts

SAMPLE_COUNT = 200
FRAME_COUNT = 6


def emit_extent(graph, x, axis):
    return graph.Squeeze(graph.Shape(x, start=axis, end=axis + 1))


def emit_frame_indices(graph, count, n, hop, start=0):
    starts = graph.Add(graph.Mul(graph.Range(0, count, 1), hop), start)
    return graph.Add(graph.Unsqueeze(starts, [1]), np.arange(n))


def emit_batched_indices(graph, x, indices):
    shape = graph.Concat(graph.Shape(x, end=1), [1], axis=0)
    return graph.Expand(graph.Reshape(indices, [1, -1]), shape)


def frame_by_blocks(graph, x, indices, n, hop):
    """Frame `x` as tf.signal.frame does, by gathering blocks of two samples."""
    blocks = graph.Reshape(x, [0, SAMPLE_COUNT // 2, 2])
    count = (SAMPLE_COUNT - n) // (2 * hop) + 1
    gathered = graph.Gather(blocks, np.arange(count)[:, None] * hop + np.arange(n // 2), axis=1)
    return graph.Reshape(gathered, [0, count, n])


FRAMINGS = {
    "Gather": lambda g, x, indices, n, hop: g.Gather(x, indices, axis=-1),
    "transposed": lambda g, x, indices, n, hop: g.Transpose(
        g.Gather(x, g.Transpose(indices), axis=1), perm=[0, 2, 1]
    ),
    "flat": lambda g, x, indices, n, hop: g.Reshape(
        g.Gather(x, g.Reshape(indices, [-1]), axis=1), [0, -1, n]
    ),
    "GatherND": lambda g, x, indices, n, hop: g.Transpose(
        g.GatherND(g.Transpose(x), g.Unsqueeze(indices, [-1])), perm=[2, 0, 1]
    ),
    "GatherElements": lambda g, x, indices, n, hop: g.Reshape(
        g.GatherElements(x, emit_batched_indices(g, x, indices), axis=1), [0, -1, n]
    ),
    "Conv": lambda g, x, indices, n, hop: g.Transpose(
        g.Conv(g.Unsqueeze(x, [1]), np.eye(n)[:, None], strides=[hop]), perm=[0, 2, 1]
    ),
    "Slices": lambda g, x, indices, n, hop: g.Concat(
        *(g.Unsqueeze(g.Slice(x, [i * hop], [i * hop + n], [1]), [1]) for i in range(3)), axis=1
    ),
    "blocks": frame_by_blocks,
}


@given(
    st.sampled_from(list(FRAMINGS)),
    st.sampled_from([1, 7, 32, 45]),
    st.sampled_from([(0, 0), (3, 1), (0, 1)]),
    st.sampled_from(["DFT", "padded", "dft_length", "MatMul"]),
    st.booleans(),
    st.sampled_from(TARGETS),
)
def test_explicit_framing_becomes_an_stft(pattern, hop, frame_range, transform, dynamic, target):
    graph = Graph()
    n = 32
    start, dropped_count = frame_range
    x = graph.input(
        "x", ["b", "samples" if dynamic and pattern not in ("Slices", "blocks") else SAMPLE_COUNT]
    )
    count = graph.Add(
        graph.Div(graph.Sub(emit_extent(graph, x, 1), n + start), hop), 1 - dropped_count
    )
    frames = FRAMINGS[pattern](graph, x, emit_frame_indices(graph, count, n, hop, start), n, hop)
    frames = graph.Mul(frames, np.hanning(n))
    frames = graph.Pad(frames, [0, 0, 5, 0, 0, 11]) if transform == "padded" else frames
    if transform == "MatMul":
        model = graph.model(
            graph.MatMul(frames, merge_parts(make_basis(128, tap_count=n), "stacked").T)
        )
    else:
        model = graph.model(graph.rfft(frames, 2, 40 if transform == "dft_length" else ""))
    conversion = fftconvert.convert(model, target=target, check=False)
    (decision,) = conversion.inspection.decisions
    assert decision.transform.endswith(f"/{hop * (1 + (pattern == 'blocks'))}")
    assert_outputs_match(model, conversion.model, {"x": make_noise(2, SAMPLE_COUNT)})


@given(st.integers(0, 999), st.sampled_from(["one", "row", "dilated", "backward"]), st.booleans())
def test_irregular_indices_match_neither_framing_nor_overlap_add(seed, fault, is_gather):
    rng = np.random.default_rng(seed)
    indices = np.arange(FRAME_COUNT)[:, None] * 5 + np.arange(16)
    if fault in ("one", "row"):
        indices[rng.integers(FRAME_COUNT), rng.integers(16) if fault == "one" else slice(None)] += 1
    indices = {"dilated": indices + np.arange(16), "backward": indices[::-1]}.get(fault, indices)
    graph = Graph()
    if is_gather:
        feeds = {graph.input("x", [2, 60]): make_noise(2, 60)}
        model = graph.model(graph.rfft(graph.Gather("x", indices, axis=1), 2))
    else:
        feeds = {graph.input("x", [1, FRAME_COUNT * 16]): make_noise(1, FRAME_COUNT * 16)}
        model = graph.model(
            graph.ScatterElements(
                np.zeros((1, 60)), indices.reshape(1, -1), "x", axis=1, reduction="add"
            )
        )
    assert_outputs_match(model, convert_unchecked(model), feeds)


def emit_zeros(graph, frames, n, hop):
    total = graph.Add(graph.Mul(graph.Shape(frames, start=1, end=2), hop), n - hop)
    return graph.ConstantOfShape(graph.Concat(graph.Shape(frames, end=1), total, axis=0))


def scatter_elements(graph, frames, n, hop):
    indices = emit_batched_indices(
        graph, frames, emit_frame_indices(graph, emit_extent(graph, frames, 1), n, hop)
    )
    updates = graph.Reshape(frames, [0, -1])
    return graph.ScatterElements(
        emit_zeros(graph, frames, n, hop), indices, updates, axis=-1, reduction="add"
    )


def scatter_rows(graph, frames, n, hop):
    indices = graph.Unsqueeze(
        emit_frame_indices(graph, emit_extent(graph, frames, 1), n, hop), [-1]
    )
    data = graph.Transpose(emit_zeros(graph, frames, n, hop))
    updates = graph.Transpose(frames, perm=[1, 2, 0])
    return graph.Transpose(graph.ScatterND(data, indices, updates, reduction="add"))


def scatter_coordinates(graph, frames, n, hop):
    indices = emit_batched_indices(
        graph, frames, emit_frame_indices(graph, emit_extent(graph, frames, 1), n, hop)
    )
    batch = graph.Expand(
        graph.Unsqueeze(graph.Range(0, emit_extent(graph, frames, 0), 1), [1]), graph.Shape(indices)
    )
    columns = graph.Concat(*(graph.Unsqueeze(value, [-1]) for value in (batch, indices)), axis=-1)
    return graph.ScatterND(
        emit_zeros(graph, frames, n, hop), columns, graph.Reshape(frames, [0, -1]), reduction="add"
    )


def emit_diagonal_conv(graph, frames, n, hop, window=1.0):
    kernel = (np.eye(n) * window)[:, None]
    return graph.Squeeze(
        graph.ConvTranspose(graph.Transpose(frames, perm=[0, 2, 1]), kernel, strides=[hop]), [1]
    )


def emit_windowed_conv(graph, frames, n, hop):
    return emit_diagonal_conv(graph, frames, n, hop, np.hanning(n))


@pytest.mark.parametrize(
    "emit_overlap_add",
    [scatter_elements, scatter_rows, scatter_coordinates, emit_diagonal_conv, emit_windowed_conv],
)
@pytest.mark.parametrize("batch_shape", [(2, FRAME_COUNT), ("b", "frames"), (2, 1)])
@pytest.mark.parametrize("hop", [5, 16, 20])
def test_overlap_add_fuses_with_its_inverse_transform(emit_overlap_add, batch_shape, hop):
    graph = Graph()
    frames = graph.Mul(graph.irfft(graph.input("x", [*batch_shape, 9, 2]), 2), np.hanning(16))
    model = graph.model(emit_overlap_add(graph, frames, 16, hop))
    for target in TARGETS:
        result = convert_unchecked(model, target)
        assert {"ScatterND", "ScatterElements", "ConvTranspose", "Col2Im"}.isdisjoint(
            list_operators(result)
        )
        is_fused = target == "fused" and batch_shape[1] != 1 and hop <= 16
        assert not is_fused or list_operators(result) == ["FusedSpectral"]
        assert_outputs_match(
            model, result, {"x": make_noise(2, 1 if batch_shape[1] == 1 else FRAME_COUNT, 9, 2)}
        )


def emit_conv_envelope(graph, frames, squared):
    ones = graph.Expand(1.0, graph.Concat([1, 1], graph.Shape(frames, start=1, end=2), axis=0))
    return graph.Squeeze(graph.ConvTranspose(ones, squared[None, None], strides=[4]), [0, 1])


def emit_tiled_envelope(graph, frames, squared):
    count = graph.Shape(frames, start=1, end=2)
    indices = graph.Reshape(emit_frame_indices(graph, graph.Squeeze(count), 16, 4), [-1])
    start = graph.ConstantOfShape(graph.Add(graph.Mul(count, 4), 12))
    return graph.ScatterElements(start, indices, graph.Tile(squared, count), reduction="add")


@pytest.mark.parametrize("envelope", [emit_conv_envelope, emit_tiled_envelope])
@pytest.mark.parametrize("frames", [FRAME_COUNT, "frames"])
def test_window_envelope_is_fused(envelope, frames):
    graph = Graph()
    window = np.hanning(18)[1:-1]
    y = graph.Mul(graph.irfft(graph.input("x", [2, frames, 9, 2]), 2), window)
    model = graph.model(
        graph.Div(emit_diagonal_conv(graph, y, 16, 4), envelope(graph, y, window**2))
    )
    result = convert_unchecked(model, "fused")
    assert list_operators(result) == ["FusedSpectral"]
    assert_outputs_match(model, result, {"x": make_noise(2, FRAME_COUNT, 9, 2)})


def divide_masked_rows(graph, y, envelope, mask):
    """Emit `y[:, mask] /= envelope[mask]` as PyTorch's dynamo exporter does."""
    indices = graph.Transpose(graph.NonZero(mask))
    y = graph.Transpose(y)
    ratio = graph.Div(
        graph.Transpose(graph.GatherND(y, indices)), graph.GatherND(envelope, indices)
    )
    return graph.Transpose(graph.ScatterND(y, indices, graph.Transpose(ratio)))


def divide_masked_coordinates(graph, y, envelope, mask):
    """Emit `y[:, mask] /= envelope[mask]` as PyTorch's legacy exporter does."""
    indices = graph.Squeeze(graph.NonZero(mask), [0])
    ratio = graph.Div(graph.Gather(y, indices, axis=1), graph.Gather(envelope, indices))
    batch = graph.Reshape(graph.Range(0, emit_extent(graph, y, 0), 1), [-1, 1])
    shape = graph.Shape(graph.Add(batch, indices))
    columns = (graph.Unsqueeze(graph.Expand(value, shape), [-1]) for value in (batch, indices))
    return graph.ScatterND(y, graph.Concat(*columns, axis=-1), graph.Reshape(ratio, shape))


def divide_masked_elements(graph, y, envelope, mask):
    envelope, mask = (graph.Expand(value, graph.Shape(y)) for value in (envelope, mask))
    indices = graph.Transpose(graph.NonZero(mask))
    return graph.ScatterND(
        y, indices, graph.Div(graph.GatherND(y, indices), graph.GatherND(envelope, indices))
    )


@pytest.mark.parametrize(
    ("emit_division", "envelope_length"),
    [
        (divide_masked_rows, 30),
        (divide_masked_rows, 9),
        (divide_masked_coordinates, 30),
        (divide_masked_coordinates, 9),
        (divide_masked_elements, 30),
    ],
)
def test_masked_division_becomes_one_bit_exact_div(emit_division, envelope_length):
    graph = Graph()
    y = graph.input("y", ["b", "n"])
    table = np.maximum(make_noise(envelope_length), 0)
    envelope = graph.Slice(table, [0], graph.Shape(y, start=1))
    envelope = (
        graph.Expand(envelope, graph.Shape(y, start=1))
        if emit_division is divide_masked_elements
        else envelope
    )
    model = graph.model(emit_division(graph, y, envelope, graph.Greater(envelope, 1e-9)))
    result = convert_unchecked(model)
    assert {"NonZero", "ScatterND"}.isdisjoint(list_operators(result))
    assert_outputs_match(model, result, {"y": make_noise(2, 20)}, 1e-30)


def test_masked_division_of_another_tensor_is_kept():
    graph = Graph()
    y = graph.input("y", [20, 2])
    indices = graph.Transpose(graph.NonZero(graph.Greater(graph.input("e", [20]), 0.0)))
    ratio = graph.Div(graph.GatherND(graph.Neg(y), indices), graph.GatherND(y, indices))
    model = graph.model(graph.ScatterND(y, indices, ratio))
    assert convert_unchecked(model) == model


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("n", "frames"), [(16, 1), (16, 3), (2048, 1), (2048, 4)])
def test_a_short_torch_istft_leaves_no_scatter(n, frames, target):
    """Up to 8,192 elements, the exporter folds the envelope's updates into one constant."""
    graph = Graph()
    window = np.hamming(n)
    hop = n // 4
    y = graph.Mul(graph.irfft(graph.input("x", [1, frames, n // 2 + 1, 2]), 2), window)
    indices = (np.arange(frames)[:, None] * hop + np.arange(n)).reshape(-1, 1).astype(np.int32)
    start = graph.ConstantOfShape([(frames - 1) * hop + n, 1])
    updates = graph.Transpose(graph.Reshape(y, [1, -1])), np.tile(window**2, frames)[:, None]
    sums = (
        graph.Transpose(graph.ScatterND(start, indices, value, reduction="add"))
        for value in updates
    )
    model = graph.model(graph.Div(*sums))
    conversion = fftconvert.convert(model, target=target, check=False)
    assert not conversion.inspection.refusals
    assert_outputs_match(model, conversion.model, {"x": make_noise(1, frames, n // 2 + 1, 2)})
