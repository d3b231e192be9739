"""A random causal graph gives the same result in chunks as on the whole clip."""

import pytest

import fftconvert

from ..support import EXHAUSTIVE
from .random_graphs import RandomGraph
from .support import assert_streams


@pytest.mark.parametrize("seed", range(1500 if EXHAUSTIVE else 50))
def test_chunks_equal_the_offline_result(seed):
    drawn = RandomGraph(seed)
    assert_streams(drawn.model, 2, drawn.chunk_unit * drawn.draw_item([1, 1, 2, 5]), 2)
    if drawn.chunk_unit > 1:
        unit = drawn.chunk_unit
        with pytest.raises(fftconvert.UsageError, match=f"such as {unit} or {2 * unit}"):
            fftconvert.stream(drawn.model, axis="x:2", chunk=unit + 1)
