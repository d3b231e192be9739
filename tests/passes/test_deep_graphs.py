"""Chains longer than the recursion limit convert, and shared subgraphs are visited once."""

import numpy as np

from benchmarks.graphs import Graph

from ..support import convert_unchecked, list_operators, make_noise
from .support import assert_equivalent, make_basis

DEPTH = 1100


def test_a_chain_of_views_between_two_convolutions():
    graph = Graph()
    signal = graph.input("x", [1, 1, 600])
    for _ in range(DEPTH):
        signal = graph.Identity(signal)
    model = graph.model(
        *(graph.Conv(signal, part[:, None], strides=[64]) for part in make_basis(128))
    )
    assert "Conv" not in list_operators(convert_unchecked(model))


def test_deeply_nested_symbolic_extents():
    graph = Graph()
    signal = graph.input("x", [1, "samples"])
    for _ in range(150):
        decimated = graph.Slice(signal, [1], [2**62], [1], [2])
        signal = graph.Concat(decimated, decimated, axis=1)
    model = graph.model(graph.rfft(signal, 1))
    assert_equivalent(model, convert_unchecked(model, "native"), x=make_noise(1, 21))


def test_a_chain_of_casts_on_scatter_indices():
    graph = Graph()
    indices = graph.Range(0, graph.Squeeze(graph.Shape(graph.input("rows", ["count"]))), 1)
    for _ in range(DEPTH):
        indices = graph.Cast(indices, to=7)
    spectrum = graph.Transpose(graph.input("x", [2, "count", 2]), perm=[1, 0, 2])
    zeros = graph.Transpose(graph.input("y", [2, 9, 2]), perm=[1, 0, 2])
    updated = graph.ScatterND(zeros, graph.Unsqueeze(indices, [1]), spectrum)
    model = graph.model(graph.irfft(graph.Transpose(updated, perm=[1, 0, 2]), 1))
    feeds = {"rows": np.zeros(4, np.float32), "x": make_noise(2, 4, 2), "y": make_noise(2, 9, 2)}
    assert_equivalent(model, convert_unchecked(model), **feeds)
