"""Every legal DFT and STFT, compared with NumPy. This also tests the check's reference."""

import importlib

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.graphs import Graph
from fftconvert_plugins.ops.base import to_complex, to_pairs

from ..support import (
    EXHAUSTIVE,
    TARGETS,
    assert_check_passes,
    compute_relative_error,
    convert_unchecked,
    list_operators,
    make_noise,
    run_model,
)

TOLERANCES = {np.float32: 2e-6, np.float64: 2e-6, np.float16: 2e-3, ml_dtypes.bfloat16: 1.5e-2}
dtypes = st.sampled_from([np.float32] * 4 + list(TOLERANCES))
flags = st.integers(0, 1)
# Each example runs the whole check.
CHECK_SETTINGS = settings(max_examples=settings.default.max_examples // (1 if EXHAUSTIVE else 3))
REPLACED_OPS = {
    "DFT",
    "STFT",
    "Rfft",
    "Irfft",
    "ComplexMul",
    "ComplexMulConj",
    "MelWeightMatrix",
    "HannWindow",
    "HammingWindow",
    "BlackmanWindow",
}


def draw_declared_shape(draw, shape, static_axes=()):
    return [
        n if axis in static_axes or draw(st.booleans()) else f"d{axis}"
        for axis, n in enumerate(shape)
    ]


def round_to_dtype(values, dtype):
    return values.astype(dtype).astype(np.float32 if dtype is ml_dtypes.bfloat16 else dtype)


def assert_computes(model, target, feeds, expected, dtype=np.float32, *, is_checked=True):
    result = (
        assert_check_passes(model, target, inputs=feeds)
        if is_checked
        else convert_unchecked(model, target)
    )
    assert REPLACED_OPS.isdisjoint(list_operators(result))
    assert compute_relative_error(run_model(result, **feeds)[0], expected) < TOLERANCES[dtype] * (
        1 if expected.size > 8 else 10
    )


def compute_numpy_dft(x, n, axis, inverse, onesided):
    values = x[..., 0].astype(float) if x.shape[-1] == 1 else to_complex(x)
    if inverse and onesided:
        return np.fft.irfft(values, n, axis)[..., None]
    spectrum = (np.fft.ifft if inverse else np.fft.fft)(values, n, axis)
    return to_pairs(spectrum.take(range(n // 2 + 1), axis) if onesided else spectrum)


@pytest.mark.parametrize("target", TARGETS)
@CHECK_SETTINGS
@given(st.data(), dtypes, st.sampled_from([17, 20]))
def test_dft_chains_match_numpy(target, data, dtype, opset):
    draw = data.draw
    graph = Graph(dtype, opset)
    shape = [*draw(st.lists(st.integers(1, 9), min_size=1, max_size=4)), draw(st.integers(1, 2))]
    expected = x = round_to_dtype(make_noise(*shape) + 0.1, dtype)
    value = graph.input("x", draw_declared_shape(draw, shape, [len(shape) - 1]))
    rank = len(shape)
    inverse = draw(flags)
    is_checked = True
    for _ in range(draw(st.integers(1, 3))):
        axis = draw(st.integers(0, rank - 2))
        onesided = draw(flags)
        inverse ^= draw(st.integers(0, 5)) == 0
        extent = expected.shape[axis]
        length_source = draw(st.sampled_from(["default", "constant", "computed"]))
        n = 2 * (extent - 1) if inverse and onesided else extent
        length = ""
        if length_source == "computed":
            n = extent + (extra_length := draw(st.integers(1 - extent, 5)))
            length = graph.Add(graph.Gather(graph.Shape(value), axis), extra_length)
        elif length_source == "constant" or n < 1:
            n = length = draw(st.integers(1, 16))
        axis_argument = draw(st.sampled_from([axis, axis - rank]))
        if axis == (1 if opset < 20 else rank - 2) and draw(flags):
            value = graph.DFT(value, length, inverse=inverse, onesided=onesided)
        elif opset < 20:
            value = graph.DFT(value, length, axis=axis_argument, inverse=inverse, onesided=onesided)
        else:
            value = graph.DFT(value, length, axis_argument, inverse=inverse, onesided=onesided)
        expected = compute_numpy_dft(expected, n, axis, inverse, onesided)
        # The check is inconclusive on a constant result, such as the irfft of a single bin.
        is_checked &= np.ptp(expected) > 0
        if draw(flags):
            value = graph.Div(value, 4.0)
            expected = expected / 4
        if draw(flags):
            order = [*draw(st.permutations(range(rank - 1))), rank - 1]
            value = graph.Transpose(value, perm=order)
            expected = expected.transpose(order)
    if np.ptp(expected) > 1e-2:
        model = graph.model(value)
        assert_computes(model, target, {"x": x}, expected, dtype, is_checked=is_checked)


@pytest.mark.parametrize("target", TARGETS)
@CHECK_SETTINGS
@given(
    st.data(),
    dtypes,
    st.integers(2, 40),
    st.integers(1, 44),
    flags,
    st.sampled_from([(), (1,), (2,)]),
)
def test_stft_matches_numpy(target, data, dtype, n, hop, onesided, parts):
    draw = data.draw
    graph = Graph(dtype, 17)
    source = draw(st.sampled_from(["absent", "constant", "computed", "input"]))
    has_length = draw(flags)
    shape = [
        draw(st.integers(1, 3)),
        n + draw(st.integers(0, 100)) * (has_length or source != "absent"),
        *parts,
    ]
    feeds = {
        graph.input("x", draw_declared_shape(draw, shape, [2])): round_to_dtype(
            make_noise(*shape), dtype
        )
    }
    window_values = round_to_dtype(np.abs(make_noise(n)) + 0.1, dtype)
    window = ""
    if source == "absent":
        window_values = np.ones(n)
    elif source == "constant":
        window = window_values.astype(float)
    elif source == "computed":
        window = graph.Cast(graph.HammingWindow(n), to=graph.inputs[0].type.tensor_type.elem_type)
        window_values = round_to_dtype(
            25 / 46 - 21 / 46 * np.cos(2 * np.pi * np.arange(n) / n), dtype
        )
    else:
        feeds[window := graph.input("window", draw_declared_shape(draw, [n]))] = window_values
    step = draw(st.sampled_from([hop, [hop], "step"]))
    if step == "step":
        feeds[graph.input("step", [], np.int64)] = np.array(hop)
    model = graph.model(graph.STFT("x", step, window, n if has_length else "", onesided=onesided))
    signal = (
        to_complex(feeds["x"]) if parts == (2,) else feeds["x"].reshape(shape[:2]).astype(float)
    )
    spectrum = np.fft.fft(sliding_window_view(signal, n, axis=1)[:, ::hop] * window_values)
    assert_computes(
        model, target, feeds, to_pairs(spectrum[..., : n // 2 + 1 if onesided else n]), dtype
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("opset", [11, 15])
@pytest.mark.parametrize("product", ["ComplexMul", "ComplexMulConj"])
def test_microsoft_operators_match_numpy(target, count, opset, product):
    graph = Graph(opset=opset)
    axes = tuple(range(-count, 0))
    contrib = {"domain": "com.microsoft"}
    x = make_noise(2, 3, 5, 8)
    h = make_noise(5, 5, 2, seed=1)
    spectrum = graph.Rfft(graph.input("x", ["batch", 3, 5, 8]), signal_ndim=count, **contrib)
    model = graph.model(
        graph.Irfft(getattr(graph, product)(spectrum, h, **contrib), signal_ndim=count, **contrib)
    )
    factor = to_complex(h).conj() if product.endswith("Conj") else to_complex(h)
    assert_computes(
        model,
        target,
        {"x": x},
        np.fft.irfftn(np.fft.rfftn(x.astype(float), axes=axes) * factor, axes=axes),
    )


@pytest.mark.parametrize("target", TARGETS)
def test_rank_8_input_matches_numpy(target):
    graph = Graph()
    x = make_noise(2, 1, 2, 1, 2, 3, 4, 2)
    model = graph.model(graph.DFT(graph.input("x", x.shape), inverse=1, onesided=1))
    assert_computes(model, target, {"x": x}, compute_numpy_dft(x, 6, 6, 1, 1))


@pytest.mark.parametrize("n", [700, 1024, 2 * 3 * 5 * 7 * 11, 1031, 2 * 1031, 65536])
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"), [(1, 0, 1), (1, 1, 0), (2, 0, 0), (2, 1, 0), (2, 1, 1)]
)
def test_long_native_transforms_match_numpy(n, parts, inverse, onesided):
    graph = Graph()
    x = make_noise(3, n // 2 + 1 if inverse and onesided else n - 5, parts)
    model = graph.model(
        graph.DFT(graph.input("x", ["batch", *x.shape[1:]]), n, inverse=inverse, onesided=onesided)
    )
    result = convert_unchecked(model, "native")
    assert (
        compute_relative_error(
            run_model(result, x=x)[0], compute_numpy_dft(x, n, 1, inverse, onesided)
        )
        < 2e-6
    )
    assert result.ByteSize() < 7e6


@pytest.mark.parametrize("target", ["plugin", "native"])
def test_fp16_partial_sums_do_not_overflow(target):
    graph = Graph(np.float16)
    x = np.full((1, 4096, 2), 1000, np.float16)
    (result,) = run_model(
        convert_unchecked(graph.model(graph.DFT(graph.input("x", x.shape), inverse=1)), target), x=x
    )
    assert compute_relative_error(result, compute_numpy_dft(x, 4096, 1, 1, 0)) < 1e-3


def load_backend_cases():
    """Import only the modules that are needed; `collect_testcases` generates all ONNX cases."""
    package = "onnx.backend.test.case.node"
    for name in "dft stft melweightmatrix hannwindow hammingwindow blackmanwindow".split():
        importlib.import_module(f"{package}.{name}")
    return importlib.import_module(package)._NodeTestCases


def test_onnx_backend_cases_pass():
    """The cases pass axes and mel parameters as inputs, so those become initializers."""
    cases = load_backend_cases()
    for case in cases:
        model = case.model
        ((inputs, (expected,)),) = case.data_sets
        feeds = {
            value.name: np.asarray(array)
            for value, array in zip(model.graph.input, inputs, strict=True)
        }
        frozen = (
            list(feeds) if "melweight" in case.name else [name for name in feeds if name == "axis"]
        )
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(feeds.pop(name), name) for name in frozen
        )
        for value in [value for value in model.graph.input if value.name in frozen]:
            model.graph.input.remove(value)
        for target in TARGETS:
            result = convert_unchecked(model, target)
            assert REPLACED_OPS.isdisjoint(list_operators(result)), case.name
            assert compute_relative_error(run_model(result, **feeds)[0], expected) < 2e-6, case.name
    assert len(cases) >= 31
