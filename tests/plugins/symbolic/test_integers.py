"""Index arithmetic gives what integers do, and layouts that undo each other cancel."""

import operator

import numpy as np
import pytest

from fftconvert_plugins.ir.fft_spec import StoredRange
from fftconvert_plugins.ir.signals import locate_stored_index, read_padded
from fftconvert_plugins.symbolic.evaluation import evaluate
from fftconvert_plugins.symbolic.indexing import flatten_index, make_coordinates, unflatten_offset
from fftconvert_plugins.symbolic.integers import (
    assume_lower_bound,
    get_lower_bound,
    make_and,
    make_coordinate,
    make_extent,
    make_in_range,
    make_indicator,
    make_max,
    make_min,
    make_not,
    make_or,
    make_select,
    make_symbol,
    multiply_all,
    to_int,
)
from fftconvert_plugins.symbolic.node import FALSE, TRUE
from fftconvert_plugins.symbolic.substitution import Substitution

N = make_extent(0, 0)
ROW, COLUMN = make_coordinate(0, N), make_coordinate(1, 12)
ARITHMETIC = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (make_min, np.minimum),
    (make_max, np.maximum),
    (lambda a, b: make_select(a < b, a + 1, b * 2), lambda a, b: np.where(a < b, a + 1, b * 2)),
    (lambda a, b: make_indicator(make_in_range(a, 2, b)), lambda a, b: (a >= 2) & (a < b)),
    (
        lambda a, b: make_indicator(make_or(a < 3, make_not(make_and(b >= 1, b < a)))),
        lambda a, b: (a < 3) | ~((b >= 1) & (b < a)),
    ),
]


@pytest.mark.parametrize("seed", range(60))
def test_any_arithmetic_has_its_value_and_keeps_its_bounds(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.integers(1, 9))
    i, j = np.indices((n, 12))
    terms = [
        (ROW, i),
        (COLUMN, j),
        (N, i * 0 + n),
        *((to_int(k), i * 0 + k) for k in (1, 2, 3, 4)),
    ]
    for _ in range(8):
        (a, x), (b, y) = (terms[k] for k in rng.integers(len(terms), size=2))
        choices = ARITHMETIC
        if x.min() >= 0 and b.bounds[0] > 0:
            choices = [*choices, *[(operator.floordiv,) * 2, (operator.mod,) * 2] * 4]
        symbolic, numeric = choices[rng.integers(len(choices))]
        actual, expected = symbolic(a, b), numeric(x, y).astype(int)
        assert (evaluate([actual], {ROW: i, COLUMN: j, N: n})[0] == expected).all(), actual
        assert actual.bounds[0] <= expected.min() and expected.max() <= actual.bounds[1], actual
        terms.append((actual, expected))


@pytest.mark.parametrize("sizes", [(4, 5, 6), (N, 1, 7), (3, N, make_extent(0, 1))])
def test_a_reshape_and_its_inverse_cancel(sizes):
    shape = tuple(map(to_int, sizes))
    index, offset = make_coordinates(shape), make_coordinate("flat", multiply_all(shape))
    assert unflatten_offset(flatten_index(index, shape), shape) == index
    assert flatten_index(unflatten_offset(offset, shape), shape) == offset


def test_conditions_that_the_extents_decide_are_folded():
    assert make_in_range(ROW, 0, N) == make_in_range(COLUMN // 4, 0, 3) == TRUE
    assert (ROW >= N) == make_and(COLUMN < 3, COLUMN >= 3) == FALSE
    assert make_min(ROW, N) == ROW and (2 * COLUMN + 1) // 2 == COLUMN


def test_equivalent_range_predicates_have_one_canonical_form():
    assert make_or(COLUMN < 2, make_in_range(COLUMN, 2, 5)) == (COLUMN < 5) == (COLUMN // 5 < 1)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_padding_reads_what_numpy_does(mode):
    source = read_padded(lambda index: index, COLUMN - 3, to_int(5), mode)
    assert (
        evaluate([source], {COLUMN: np.arange(12)})[0] == np.pad(np.arange(5), (3, 4), mode)
    ).all()


def test_stored_modes_are_packed_in_order():
    is_stored, slot = evaluate(
        locate_stored_index(COLUMN, StoredRange(12, 3, 2)), {COLUMN: np.arange(12)}
    )
    assert np.flatnonzero(is_stored).tolist() == [0, 1, 2, 10, 11]
    assert slot[is_stored].tolist() == [0, 1, 2, 3, 4]


def test_frame_counts_have_one_normal_form():
    n = make_symbol("n", 0)
    assert (n - 400) // 160 + 1 == (n - 240) // 160 == (n + 80) // 160 - 2
    assert (6 * n * N) // (2 * N) == 3 * n


def test_a_lower_bound_cancels_through_an_atom():
    a, b = make_symbol("a", 0), make_symbol("b", 0)
    assert get_lower_bound(make_max(a, b) - a) == get_lower_bound(a - make_min(a, b)) == 0
    assert get_lower_bound(160 * (a // 160) - a) == -159
    assert make_min(make_max(a, b), a) == a


def test_an_assumed_bound_does_not_leak_to_an_equal_integer():
    frame_count = (N - 400) // 160 + 1
    assumed = assume_lower_bound(frame_count, 1)
    assert assumed == frame_count and (COLUMN + assumed >= 1) == TRUE
    assert (COLUMN + frame_count >= 1) != TRUE


def test_substitution_handles_thousands_of_nested_atoms():
    value, expected = N, 1000
    for _ in range(2000):
        value = make_max(value * 3 // 2 - 499, to_int(7))
        expected = max(expected * 3 // 2 - 499, 7)
    assert Substitution({N: to_int(1000)})(value) == to_int(expected)
