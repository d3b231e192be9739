"""The fused target fuses every operator that it safely can."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fftconvert
from benchmarks.graphs import Graph
from benchmarks.signals import make_hann_window, make_mel_bank
from fftconvert.graph.op_traits import Trait, has_trait
from fftconvert.graph.plugin_nodes import read_definition

from ...support import TARGETS, assert_check_passes, list_operators, make_noise


def list_fused_operators(model, **options):
    return [
        op
        for op in list_operators(assert_check_passes(model, "fused", **options))
        if not has_trait(op, Trait.RESHAPE)
    ]


def get_notes(model):
    return " ".join(
        note
        for decision in fftconvert.inspect(model, target="fused").decisions
        for note in decision.notes
    )


def add_power(graph, z, pattern):
    if pattern == "parts":
        real, imaginary = (graph.Gather(z, part, axis=-1) for part in (0, 1))
        return graph.Add(graph.Mul(real, real), graph.Pow(imaginary, 2.0))
    if pattern == "ReduceSum":
        return graph.Squeeze(graph.ReduceSum(graph.Mul(z, z), [-1]), [-1])
    if pattern == "ReduceL2":
        return graph.Pow(graph.ReduceL2(z, [3], keepdims=0), 2.0)
    return graph.ReduceSumSquare(z, [-1], keepdims=0)


@given(
    st.data(),
    st.sampled_from(["constant", "reflect", "edge"]),
    st.sampled_from(["parts", "ReduceSum", "ReduceL2", "ReduceSumSquare"]),
)
@settings(max_examples=50)
def test_front_ends_become_one_node(data, mode, pattern):
    def draw_bool():
        return data.draw(st.booleans())

    graph = Graph()
    transposed = draw_bool()
    y = graph.Pad(graph.Mul(graph.input("x", ["batch", "samples"]), 3.0), [0, 20, 0, 31], mode=mode)
    y = graph.STFT(graph.Unsqueeze(y, [2]), 16, make_hann_window(64))
    y = graph.Transpose(y, perm=[0, 2, 1, 3]) if transposed else y
    y = graph.Slice(y, [0], [-1], [1 + transposed]) if draw_bool() else y
    y = add_power(graph, graph.Div(y, 8.0) if draw_bool() else y, pattern)
    y = graph.Sqrt(graph.Add(y, 1e-3) if draw_bool() else y) if draw_bool() else y
    y = (
        graph.Mul(y, 0.3)
        if draw_bool() and "Add" not in [node.op_type for node in graph.nodes[-2:]]
        else y
    )
    if draw_bool():
        y = (
            graph.MatMul(make_mel_bank(10, 64), y)
            if transposed
            else graph.MatMul(y, make_mel_bank(10, 64).T)
        )
    y = graph.Add(y, 0.01) if draw_bool() else graph.Max(y, 0.01)
    y = graph.Clip(y, "", 40.0) if draw_bool() else y
    y = graph.Div(graph.Log(y), 2.3) if draw_bool() else y
    assert list_fused_operators(
        graph.model(graph.Transpose(y, perm=[0, 2, 1]) if draw_bool() else y)
    ) == ["FusedSpectral"]


@pytest.mark.parametrize("use", ["output", "consumer", "shape"])
def test_a_used_intermediate_does_not_stop_fusion(use):
    graph = Graph()
    spectrum = add_power(
        graph, graph.STFT(graph.input("x", ["batch", "samples"]), 16, make_hann_window(64)), ""
    )
    extra = {
        "output": lambda: spectrum,
        "consumer": lambda: graph.Neg(spectrum),
        "shape": lambda: (graph.Shape(spectrum), np.int64),
    }[use]()
    model = graph.model(graph.Log(graph.Add(spectrum, 1.0)), extra)
    remaining_operators = list_fused_operators(model)
    assert (
        remaining_operators.count("FusedSpectral") == 1
        and "ReduceSumSquare" not in remaining_operators
    )


def test_a_long_transform_fuses_but_a_dense_filter_bank_does_not():
    graph = Graph()
    spectrum = add_power(
        graph, graph.STFT(graph.input("x", [1, 4000]), 100, make_hann_window(400)), ""
    )
    model = graph.model(
        graph.MatMul(spectrum, make_noise(201, 64).astype(float)), graph.rfft("x", 1, 2**16)
    )
    assert list_fused_operators(model) == ["FusedSpectral", "MatMul", "FusedSpectral"]
    assert "matrix is dense" in get_notes(model)


def test_frames_that_are_counted_by_a_division_fuse():
    graph = Graph()
    x = graph.input("x", [2, "samples"])
    remainder = graph.Sub(graph.Gather(graph.Shape(x), 1), 40)
    starts = graph.Mul(graph.Range(0, graph.Add(graph.Div(remainder, 16), 1), 1), 16)
    frames = graph.Gather(x, graph.Add(graph.Unsqueeze(starts, [1]), np.arange(40)), axis=1)
    centered = graph.Sub(frames, graph.ReduceMean(frames, [2]))
    assert list_fused_operators(graph.model(graph.rfft(centered, 2, 64))) == ["FusedSpectral"]


def test_chained_maxima_become_one_epilogue_node():
    graph = Graph()
    y = add_power(
        graph, graph.STFT(graph.input("x", ["batch", "samples"]), 16, make_hann_window(64)), ""
    )
    floor = graph.Sub(graph.ReduceMax(graph.ReduceMax(y, [2]), [1]), 8.0)
    assert list_fused_operators(graph.model(graph.Max(y, floor))) == ["FusedSpectral"] * 2


def test_a_reshaped_magnitude_is_fused_with_its_stored_spectrum():
    graph = Graph()
    z = graph.STFT(graph.input("x", [2, 200]), 16, make_hann_window(64))
    level = graph.Softmax(graph.Unsqueeze(add_power(graph, z, ""), [1]))
    assert list_fused_operators(graph.model(z, level)) == ["FusedSpectral", "Softmax"]


def test_a_constant_sliced_to_the_signal_length_fuses():
    graph = Graph()
    n = graph.Shape(graph.input("x", [2, "samples"]), start=1)
    taps = graph.Neg(graph.Slice(make_noise(2, 99).astype(float), [0], n, [1]))
    y = graph.product(graph.rfft("x", 1, 128), graph.rfft(taps, 1, 128))
    assert "Neg" not in list_fused_operators(graph.model(y))


def test_each_half_of_a_dynamic_split_is_read_in_place():
    graph = Graph()
    halves = graph.Split(graph.input("x", ["rows", 9]), axis=0, num_outputs=2, outputs=2)
    z = graph.Concat(*(graph.Unsqueeze(half, [-1]) for half in halves), axis=-1)
    assert "Concat" not in list_fused_operators(graph.model(graph.irfft(z, 0)), shapes="x:8x9")


def test_a_length_that_is_a_symbolic_quotient_fuses():
    graph = Graph()
    x = graph.STFT(graph.input("x", [1, "samples"]), 2, make_hann_window(5))
    y = graph.irfft(x, 2, 6)
    y = graph.Softmax(graph.Reshape(y, [0, 0, -1, 3]))
    assert list_fused_operators(graph.model(graph.rfft(y, 2)))[-1] == "FusedSpectral"


def test_an_epilogue_node_reads_no_extent_from_its_own_output():
    graph = Graph()
    z = graph.rfft(graph.input("x", [4, "n"]), 0)
    y = graph.Max(z, graph.Sub(graph.ReduceMax(z, [1, 2]), 1.0))
    assert "ReduceMax" not in list_fused_operators(
        graph.model(graph.Mean(graph.input("w", [3, "n", 1]), y))
    )


def add_roll(graph, x, axis, split):
    return graph.Concat(
        graph.Slice(x, [split], [2**62], [axis]), graph.Slice(x, [0], [split], [axis]), axis=axis
    )


@given(st.data(), st.sampled_from(["real", "complex", "inverse"]))
@settings(max_examples=60)
def test_padding_rolls_and_mode_slices_fuse(data, kind):
    def draw_int(low, high):
        return data.draw(st.integers(low, high))

    graph = Graph()
    axes = data.draw(st.permutations([1, 2, 3]))[: draw_int(1, 3)]
    shape = ["batch", *(draw_int(3, 8) for _ in range(3))]
    y = graph.input("x", shape if kind == "real" else [*shape, 2])
    for axis in axes:
        y = add_roll(graph, y, axis, draw_int(1, 2)) if draw_int(0, 1) and len(axes) > 1 else y
    if len(axes) == 1:
        y = graph.Pad(y, [0, draw_int(0, 3)], "", axes)
    y = (
        graph.rfft(y, axes[0])
        if kind == "real"
        else graph.DFT(y, "", axes[0], inverse=kind == "inverse")
    )
    for axis in axes[1:]:
        y = graph.DFT(graph.Mul(y, 0.5), "", axis, inverse=kind == "inverse")
    y = add_roll(graph, y, axes[-1], 1) if draw_int(0, 1) else y
    corners = [graph.Slice(y, [0] * len(axes), [draw_int(1, 2)] * len(axes), axes)]
    corners += [
        graph.Slice(graph.Slice(y, [-1], [2**62], axes[-1:]), [0], [1], axes[:1])
    ] * draw_int(0, 1)
    first, *rest = [op for op in list_fused_operators(graph.model(*corners)) if op != "Slice"]
    assert first == "FusedSpectral" and not rest


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize(
    "pattern", ["parts", "two inputs", "conjugate", "real", "ComplexMul", "computed"]
)
def test_an_fft_convolution_fuses(pattern, axis):
    graph = Graph()
    x = graph.input("x", ["batch", 10, 10])
    shape = [10, 17] if axis == 2 else [17, 10]
    z = graph.rfft(x, axis, 32)
    h = make_noise(*shape, 2).astype(float)
    if pattern == "parts":
        y = graph.product(h, z)
    elif pattern == "computed":
        y = graph.product(z, graph.rfft(graph.input("taps", [10, 10]), axis - 1, 32))
    elif pattern == "real":
        y = graph.Mul(h[..., :1], z)
    elif pattern == "ComplexMul":
        y = graph.ComplexMul(h, z, domain="com.microsoft")
    else:
        (a, b) = (graph.Gather(z, i, axis=3) for i in (0, 1))
        (c, d) = (graph.input(name, shape) for name in "cd")
        first, second = (graph.Add, graph.Sub) if pattern == "conjugate" else (graph.Sub, graph.Add)
        parts = first(graph.Mul(a, c), graph.Mul(b, d)), second(graph.Mul(b, c), graph.Mul(d, a))
        y = graph.Concat(*(graph.Unsqueeze(part, [3]) for part in parts), axis=3)
    remaining_operators = list_fused_operators(
        graph.model(graph.Slice(graph.irfft(y, axis, 32), [4], [15], [axis]))
    )
    assert remaining_operators == ["FusedSpectral"] * (1 + (pattern == "computed"))


@pytest.mark.parametrize("axes", [[2], [2, 1]])
def test_a_two_sided_round_trip_of_a_real_signal_is_one_node(axes):
    graph = Graph()
    y = graph.Unsqueeze(graph.input("x", ["batch", 6, 10]), [-1])
    for axis in axes:
        y = graph.DFT(y, "", axis)
    y = add_roll(
        graph, graph.product(add_roll(graph, y, 2, 5), make_noise(6, 10, 2).astype(float)), 2, 5
    )
    for axis in axes:
        y = graph.DFT(y, "", axis, inverse=1)
    assert list_fused_operators(graph.model(graph.ReduceL2(y, [-1]))) == ["FusedSpectral"]


@pytest.mark.parametrize("length", [53, "n"])
def test_a_two_sided_spectrum_stays_mirrored_where_its_transform_is_slow(length):
    graph = Graph()
    z = graph.DFT(graph.input("x", [2, length, 1]), "", 1)
    assert (
        list_fused_operators(graph.model(graph.DFT(graph.Tanh(z), "", 1, inverse=1)))
        == ["FusedSpectral"] * 2
    )


@pytest.mark.parametrize("pattern", ["Pad", "Concat"])
def test_a_zero_imaginary_part_is_fused_only_before_an_inverse(pattern):
    def make_model(axis):
        graph = Graph()
        y = graph.ReduceSumSquare(graph.rfft(graph.input("x", ["batch", 5, 16]), 2), [-1])
        if pattern == "Pad":
            z = graph.Pad(y, [0, 1], "", [-1])
        else:
            z = graph.Concat(y, graph.Expand(0.0, graph.Shape(y)), axis=-1)
        return graph.model(graph.irfft(z, axis))

    assert list_fused_operators(make_model(2)) == ["FusedSpectral"]
    first, _ = assert_check_passes(make_model(1), "fused").graph.node
    assert read_definition(first)[0].outputs[0].shape[-1].static_value == 1


@pytest.mark.parametrize(("taps", "unfused_operators"), [(2, []), (3, []), (4, ["Pad", "Conv"])])
def test_a_short_preemphasis_convolution_fuses(taps, unfused_operators):
    graph = Graph()
    y = graph.Pad(graph.input("x", ["batch", 1, "samples"]), [1, 0], "", [2], mode="reflect")
    y = graph.Conv(y, make_noise(1, 1, taps).astype(float))
    model = graph.model(graph.STFT(graph.Squeeze(y, [1]), 16, make_hann_window(64)))
    assert list_fused_operators(model) == [*unfused_operators, "FusedSpectral"]


@pytest.mark.parametrize(("hop", "is_fused"), [(4, True), (9, True), (10, False)])
def test_padding_to_the_signals_length_fuses_if_it_never_adds_anything(hop, is_fused):
    graph = Graph()
    n = 16
    x = graph.input("x", [2, "samples"])
    z = graph.STFT(graph.Pad(x, [n // 2] * 2, "", [1]), hop, make_hann_window(n))
    sample_count = graph.Add(graph.Mul(graph.Shape(z, start=1, end=2), hop), n - hop)
    y = graph.Transpose(graph.irfft(z, 2), perm=[0, 2, 1])
    y = graph.Col2Im(y, graph.Concat([1], sample_count, axis=0), [1, n], strides=[1, hop])
    y = graph.Slice(y, [n // 2], [2**62], [3])
    length = graph.Shape(x, start=1)
    missing = graph.Max(graph.Sub(length, graph.Shape(y, start=3)), [0])
    y = graph.Pad(y, graph.Concat([0], missing, axis=0), "", [3])
    model = graph.model(graph.Slice(y, [0], length, [3]))
    remaining_operators = list_fused_operators(
        model, min_shapes="x:2x89", opt_shapes="x:2x90", max_shapes="x:2x179"
    )
    assert ("Pad" not in remaining_operators) == is_fused


def test_a_spectrum_with_another_consumer_becomes_an_output():
    graph = Graph()
    z = graph.rfft(graph.input("x", [2, 16]), 1)
    remaining_operators = list_fused_operators(
        graph.model(graph.irfft(graph.product(z, make_noise(9, 2).astype(float)), 1), graph.Abs(z))
    )
    assert remaining_operators == ["FusedSpectral"]


@pytest.mark.parametrize("envelope", ["squared window", "something else"])
def test_a_folded_envelope_is_fused_whatever_its_values(envelope):
    graph = Graph()
    window = make_hann_window(16).astype(float) + 0.1
    y = graph.Mul(graph.irfft(graph.input("x", ["batch", 9, 6, 2]), 1), window[:, None])
    y = graph.Slice(
        graph.Squeeze(graph.Col2Im(y, [1, 36], [1, 16], strides=[1, 4]), [1, 2]), [8], [-8], [1]
    )
    divisor = sum(np.pad(window**2, (4 * i, 20 - 4 * i)) for i in range(6))[8:-8]
    divisor[3] *= 1 + 1e-3 * (envelope == "something else")
    assert list_fused_operators(graph.model(graph.Div(y, divisor))) == ["FusedSpectral"]


def make_constant_weight_dft(operator, layout, inverse, n, *, sign=1, weight_error=0.0):
    graph = Graph()
    bins = n // 2 + 1
    basis = np.fft.rfft(np.diag(np.hanning(n + 2)[1:-1])).T
    basis *= np.where(2 * np.arange(bins) % n, 2, 1)[:, None] / n if inverse else 1
    parts = [basis.real * (1 + weight_error * make_noise(bins, n)), sign * basis.imag]
    matrices = {
        "stacked": [np.concatenate(parts)],
        "interleaved": [np.stack(parts, 1).reshape(-1, n)],
        "two nodes": parts,
    }[layout]
    results = []
    for name, matrix in zip("xy", matrices, strict=False):
        rows = len(matrix)
        shape = {
            "Conv": [2, rows, 5] if inverse else [2, 1, 3 * n],
            "MatMul": [2, 5, rows if inverse else n],
        }[operator]
        x = graph.input(name, shape) if inverse or name == "x" else "x"
        if operator == "MatMul":
            results.append(graph.MatMul(x, matrix if inverse else matrix.T))
        else:
            results.append(
                (graph.ConvTranspose if inverse else graph.Conv)(
                    x, matrix[:, None], strides=[n // 4], pads=[3, 5]
                )
            )
    return graph, [graph.Sub(*results)] if inverse and len(results) == 2 else results


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("layout", ["stacked", "interleaved", "two nodes"])
@pytest.mark.parametrize("operator", ["Conv", "MatMul"])
def test_constant_weight_dfts_are_replaced(operator, layout, inverse, sign):
    graph, results = make_constant_weight_dft(operator, layout, inverse, 256, sign=sign)
    for target in ("plugin", "fused"):
        assert {"Conv", "ConvTranspose", "MatMul"}.isdisjoint(
            list_operators(assert_check_passes(graph.model(*results), target))
        )


@pytest.mark.parametrize("layout", ["stacked", "interleaved", "two nodes"])
def test_the_magnitude_of_a_constant_weight_dft_is_one_node(layout):
    graph, parts = make_constant_weight_dft("Conv", layout, False, 64)
    cuts = {
        "stacked": [([0], [33], [1]), ([33], [66], [1])],
        "interleaved": [([0], [66], [1], [2]), ([1], [66], [1], [2])],
    }
    parts = [graph.Slice(parts[0], *cut) for cut in cuts.get(layout, [])] or parts
    assert list_fused_operators(
        graph.model(graph.Sqrt(graph.Add(*(graph.Pow(part, 2.0) for part in parts))))
    ) == ["FusedSpectral"]


@pytest.mark.parametrize("target", TARGETS)
def test_weights_are_replaced_only_when_exact_and_faster(target):
    for n, weight_error, is_replaced in [
        (2048, 0, True),
        (2048, 1e-4, False),
        (20, 0, target == "fused"),
    ]:
        graph, results = make_constant_weight_dft(
            "MatMul", "stacked", False, n, weight_error=weight_error
        )
        conversion = fftconvert.convert(graph.model(*results), target=target, skip=["build"])
        assert (graph.nodes[0] not in conversion.model.graph.node) == is_replaced
        assert [decision.converted for decision in conversion.inspection.decisions] == [
            is_replaced
        ] * (not weight_error)
