"""Patterns that are found by evaluating a linear subgraph: factored DFTs and slice assignments."""

from functools import partial

import numpy as np
import pytest

import fftconvert
from benchmarks.graphs import Graph

from ..support import (
    TARGETS,
    assert_check_passes,
    convert_unchecked,
    list_operators,
    make_noise,
)
from .support import assert_equivalent


def make_roots(row_count, column_count, length, sign=-1, dtype=np.float64):
    angles = np.outer(np.arange(row_count), np.arange(column_count)).astype(dtype)
    angles *= dtype(sign * 2 * np.pi / length)
    return np.cos(angles) + 1j * np.sin(angles)


def multiply_complex(graph, multiply, parts, factor):
    """`parts` are the real part, and the imaginary part if there is one."""
    products = [[multiply(x, weights) for weights in (factor.real, factor.imag)] for x in parts]
    if len(parts) == 1:
        return products[0]
    (a, b), (c, d) = products
    return [graph.Sub(a, d), graph.Add(b, c)]


def emit_two_stages(graph, parts, rows, columns, *, bins=None, twiddle=None, **options):
    """Return the parts of bin `k + rows * j` at the index [k, j]."""
    parts = [graph.Reshape(x, [-1, rows, columns]) for x in parts]
    first, second = (make_roots(n, n, n, **options) for n in (rows, columns))
    if twiddle is None:
        twiddle = make_roots(rows, columns, rows * columns, **options)
    parts = multiply_complex(graph, lambda x, w: graph.MatMul(w, x), parts, first)
    parts = multiply_complex(graph, graph.Mul, parts, twiddle)
    return multiply_complex(graph, graph.MatMul, parts, second[:, :bins])


def emit_gemm_stages(graph, x):
    """Each stage is one real Gemm, with both parts side by side."""
    first = make_roots(8, 8, 8)
    x = graph.Reshape(graph.Transpose(graph.Reshape(x, [-1, 8, 16]), perm=[0, 2, 1]), [-1, 8])
    y = graph.Reshape(graph.Gemm(x, np.hstack([first.real, first.imag])), [-1, 16, 16])
    parts = graph.Split(y, axis=2, num_outputs=2, outputs=2)
    parts = multiply_complex(graph, graph.Mul, parts, make_roots(16, 8, 128))
    y = graph.Reshape(graph.Transpose(graph.Concat(*parts, axis=1), perm=[0, 2, 1]), [-1, 32])
    second = make_roots(16, 16, 16) / 4
    return [graph.Gemm(y, np.block([[second.real, second.imag], [-second.imag, second.real]]))]


def emit_three_stages(graph, x):
    parts = [graph.Reshape(x, [-1, 4, 4, 8])]
    for equation, factor, twiddle in (
        ("nabc,ai->nibc", 4, make_roots(4, 32, 128).reshape(4, 4, 8)),
        ("nibc,bj->nijc", 4, make_roots(4, 8, 32)),
        ("nijc,ck->nkji", 8, None),
    ):
        multiply = partial(graph.Einsum, equation=equation)
        parts = multiply_complex(graph, multiply, parts, make_roots(factor, factor, factor))
        parts = parts if twiddle is None else multiply_complex(graph, graph.Mul, parts, twiddle)
    return parts


FACTORED_DFTS = {
    "real": lambda g, x: emit_two_stages(g, [x], 16, 8),
    "lower bins": lambda g, x: emit_two_stages(g, [x], 8, 16, bins=9),
    "complex": lambda g, x: emit_two_stages(g, [x, g.Sin(x)], 4, 32),
    "inverse": lambda g, x: emit_two_stages(g, [g.Sin(x), x], 16, 8, sign=1),
    "Gemm": emit_gemm_stages,
    "three stages": emit_three_stages,
}


@pytest.mark.parametrize("batch", ["batch", 8])
@pytest.mark.parametrize("form", FACTORED_DFTS)
def test_factored_dft_becomes_one_transform(form, batch):
    graph = Graph()
    model = graph.model(*FACTORED_DFTS[form](graph, graph.input("x", [batch, 128])))
    result = convert_unchecked(model, "fused")
    assert list_operators(result) == ["FusedSpectral"]
    assert_equivalent(model, result, x=make_noise(8, 128))


def build_power_spectrum(size=16, consumer="Identity", **options):
    graph = Graph()
    x = graph.input("x", ["batch", size * size])
    squares = (graph.Mul(y, y) for y in emit_two_stages(graph, [x], size, size, **options))
    return graph.model(getattr(graph, consumer)(graph.Add(*squares)))


def has_factored_dft(model, **options):
    repairs = fftconvert.convert(model, check=False, **options).inspection.repairs
    return any("one factored DFT" in repair for repair in repairs)


@pytest.mark.parametrize("target", TARGETS)
def test_factored_dft_passes_the_check(target):
    model = build_power_spectrum()
    assert has_factored_dft(model, target=target)
    assert_check_passes(model, target)


@pytest.mark.parametrize("factor", [1.0002, 1.1])
def test_one_changed_twiddle_factor_prevents_the_match(factor):
    twiddle = make_roots(16, 16, 256)
    twiddle[5, 7] *= factor
    assert not has_factored_dft(build_power_spectrum(twiddle=twiddle))


def test_float32_stages_are_replaced_only_where_their_error_is_harmless():
    model = build_power_spectrum(32, dtype=np.float32)
    assert has_factored_dft(model)
    assert_check_passes(model, "fused")
    model = build_power_spectrum(32, "Log", dtype=np.float32)
    assert not has_factored_dft(model) and has_factored_dft(model, lift_float32_bases=True)


def test_stages_that_treat_rows_differently_stay():
    graph = Graph()
    twiddle = make_roots(8, 8, 64) * np.array([1, 2])[:, None, None]
    parts = emit_two_stages(graph, [graph.input("x", [2, 64])], 8, 8, twiddle=twiddle)
    assert not has_factored_dft(graph.model(*parts))


def test_factored_dft_stays_fp32():
    graph = Graph()
    parts = emit_two_stages(graph, [graph.input("x", [2, 64])], 8, 8)
    assert has_factored_dft(
        graph.model(graph.MatMul(parts[0], make_noise(8, 8)), parts[1]), fp16=True
    )


def emit_assignment(graph, data, indices, updates):
    """Emit `data[:, indices] = updates`, as PyTorch exports it."""
    data, updates = (graph.Transpose(x, perm=[1, 0]) for x in (data, updates))
    return graph.Transpose(
        graph.ScatterND(data, np.reshape(indices, (-1, 1)), updates), perm=[1, 0]
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("length", [16, 15])
def test_interleaving_assignments_of_an_inverse_dct_are_removed(length, target):
    graph = Graph()
    signal = graph.irfft(graph.input("x", ["batch", length // 2 + 1, 2]), 1, length)
    y = graph.ConstantOfShape(graph.Shape(signal))
    sources = signal, graph.Slice(signal, [-1], [-99], [1], [-1])
    for start, source in enumerate(sources):
        indices = range(start, length, 2)
        half = graph.Slice(source, [0], [len(indices)], [1])
        updates = graph.Add(graph.Slice(y, [start], [99], [1], [2]), half)
        y = emit_assignment(graph, y, indices, updates)
    operators = list_operators(assert_check_passes(graph.model(y), target))
    assert "ScatterND" not in operators and (target != "fused" or operators == ["FusedSpectral"])


def test_scaling_assignments_of_a_dct_are_fused():
    graph = Graph()
    y = graph.ReduceSum(graph.rfft(graph.input("x", ["batch", 16]), 1), [-1], keepdims=0)
    for start, stop, divisor in ((0, 1, 8.0), (1, 9, 5.0)):
        updates = graph.Div(graph.Slice(y, [start], [stop], [1]), divisor)
        y = emit_assignment(graph, y, range(start, stop), updates)
    assert list_operators(assert_check_passes(graph.model(y), "fused")) == ["FusedSpectral"]


def test_assignment_that_mixes_elements_stays():
    graph = Graph()
    y = graph.irfft(graph.input("x", ["batch", 5, 2]), 1, 8)
    total = graph.Add(*(graph.Slice(y, [i], [i + 1], [1]) for i in (2, 4)))
    model = graph.model(emit_assignment(graph, y, [0], total))
    assert "ScatterND" in list_operators(assert_check_passes(model, "plugin"))


def test_assignment_to_one_index_is_fused():
    graph = Graph()
    y = graph.irfft(graph.input("x", ["batch", 5, 2]), 1, 8)
    updates = graph.Unsqueeze(graph.Div(graph.Gather(y, 0, axis=1), 3.0), [1])
    indices = graph.Expand(0, graph.Shape(updates))
    model = graph.model(graph.ScatterElements(y, indices, updates, axis=1))
    assert list_operators(assert_check_passes(model, "fused")) == ["FusedSpectral"]
