"""A kernel's integers: their C source has their value, and their bounds contain it."""

import operator

import numpy as np
import pytest

from fftconvert_plugins.compiler.codegen.index import Index

THREADS = np.arange(40)
NAMES = {"t": THREADS, "quotient": operator.floordiv, "modulo": operator.mod}


@pytest.mark.parametrize("seed", range(30))
def test_arithmetic_has_its_value_and_lies_within_its_bounds(seed):
    rng = np.random.default_rng(seed)
    index = Index("t", 0, 0, 39)
    expected = THREADS
    for _ in range(6):
        choices = [operator.add, operator.sub, operator.mul]
        choices += [operator.floordiv, operator.mod] * (index.low >= 0)
        step, n = choices[rng.integers(len(choices))], int(rng.integers(1, 50))
        index, expected = step(index, n), step(expected, n)
        assert np.all(eval(str(index), dict(NAMES)) == expected)
        assert index.low <= expected.min() and expected.max() <= index.high
        assert np.all(eval(str(index < n), dict(NAMES)) == (expected < n))


def test_a_condition_that_the_bounds_decide_is_folded():
    lane = Index("t", 0, 0, 39) % 8
    assert (lane < 8, lane + 8 < 8, lane.is_equal_to(9), str(lane // 8)) == (
        True,
        False,
        False,
        "0",
    )
