"""Two transforms of dynamic length, their product and its inverse become one Convolution stage."""

import numpy as np
import pytest

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.graph.plugin_nodes import read_definition
from fftconvert_plugins.ir.stages import Convolution

from ...support import assert_check_passes

PROFILE = {
    "min_shapes": {"x": (2, 3, 9), "h": (3, 9)},
    "opt_shapes": {"x": (2, 3, 12), "h": (3, 12)},
    "max_shapes": {"x": (2, 3, 15), "h": (3, 15)},
}


def make_convolution_model(
    *, is_real=True, conjugated="", filter_first=False, padding=2, edit_product=None, exposes=False
):
    graph = Graph()
    x = graph.input("x", [2, 3, "n"])
    h = graph.Slice(graph.input("h", [3, "n"]), [0], graph.Shape(x, start=2), [1])
    count = graph.Shape(x, start=2)
    length = graph.Squeeze(graph.Mul(count, [padding]))

    def add_spectrum(name):
        signal = graph.Unsqueeze({"x": x, "h": h}[name], [-1])
        signal = signal if is_real else graph.Concat(signal, graph.Sin(signal), axis=-1)
        spectrum = graph.DFT(signal, length, -2, onesided=int(is_real))
        return graph.Mul(spectrum, [1.0, -1.0]) if name in conjugated else spectrum

    spectra = {name: add_spectrum(name) for name in ("hx" if filter_first else "xh")}
    product = graph.Mul(graph.product(spectra["x"], spectra["h"]), 0.25)
    product = edit_product(graph, product) if edit_product else product
    y = graph.DFT(product, length, -2, inverse=1, onesided=int(is_real))
    y = graph.Tanh(graph.Slice(y, [0], count, [2]))
    return graph.model(y, *[spectra["h"]] * exposes)


def count_convolutions(model):
    nodes = (node for node in model.graph.node if node.op_type == "FusedSpectral")
    stages = [stage for node in nodes for stage in read_definition(node)[0].stages]
    return sum(isinstance(stage, Convolution) for stage in stages)


@pytest.mark.parametrize("seed", range(12))
def test_a_product_of_spectra_becomes_a_convolution(seed):
    rng = np.random.default_rng(seed)
    model = make_convolution_model(
        is_real=seed % 3 > 0,
        conjugated=("", "h", "x", "xh")[seed % 4],
        filter_first=bool(rng.integers(2)),
        padding=int(rng.integers(1, 4)),
    )
    converted = assert_check_passes(model, "fused", **PROFILE)
    assert [node.op_type for node in converted.graph.node].count("FusedSpectral") == 1
    assert count_convolutions(converted) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"exposes": True},
        {"edit_product": lambda graph, z: graph.Mul(z, [1.0, 0.5])},
        {"edit_product": lambda graph, z: graph.Add(z, 1.0)},
        {"edit_product": lambda graph, z: graph.Tanh(z)},
        {"edit_product": lambda graph, z: graph.Slice(z, [-1], [-1000], [2], [-1])},
    ],
)
def test_any_other_function_of_the_spectra_keeps_its_transforms(options):
    model = make_convolution_model(**options)
    assert count_convolutions(assert_check_passes(model, "fused", **PROFILE)) == 0


def test_the_report_lists_all_three_transforms():
    (decision,) = fftconvert.inspect(make_convolution_model(), target="fused").decisions
    assert decision.transform == "rfft ?, rfft ?, irfft ?, convolution"
