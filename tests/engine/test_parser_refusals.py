"""Parser refusals of a model whose large weights are moved to an external file."""

import ml_dtypes
import numpy as np
import pytest

import fftconvert
from benchmarks.graphs import Graph

from ..support import make_noise


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
def test_large_weights_neither_add_a_refusal_nor_hide_one(dtype):
    graph = Graph(dtype)
    branches = {}
    x = graph.MatMul(graph.input("x", [2, 256]), make_noise(256, 256))
    x = graph.Gather(x, np.arange(256 * 64).reshape(64, 256) % 256, axis=1)
    for name in ("then_branch", "else_branch"):
        branch = Graph(dtype, prefix=name)
        branches[name] = branch.body(branch.MatMul(x, make_noise(256, 256, seed=1)))
    y = graph.If(graph.input("flag", [], bool), **branches)
    resized = graph.Resize(
        graph.Unsqueeze(y, [0]), "", "", [1, 2, 32, 128], mode="linear", antialias=1
    )
    model = graph.model(resized)
    serialized = model.SerializeToString()
    assert [refusal.operator for refusal in fftconvert.inspect(model).refusals] == ["Resize"]
    assert model.SerializeToString() == serialized
