"""Compares symbolic extents with Python's integers."""

import itertools
import operator
import random
from functools import reduce

import pytest

from fftconvert.graph.dims import (
    MAX_EXTENT,
    DimSource,
    assume_at_least,
    broadcast_shapes,
    decompose_dim,
    divide_dim_exactly,
    divide_toward_zero,
    evaluate_dim,
    get_dim_lower_bound,
    get_dim_symbols,
    get_range_length,
    is_data_dependent,
    make_dim_symbol,
    make_max_dim,
    make_min_dim,
    to_dim,
    to_static_shape,
)
from fftconvert_plugins.symbolic.integers import make_in_range, make_or, make_select

A, B, C = (make_dim_symbol(DimSource(name)) for name in "abc")
ELEMENT = make_dim_symbol(DimSource("e", is_element=True), float("-inf"))
# Each operation on Dims, with the equivalent on Python integers.
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (make_min_dim, min),
    (make_max_dim, max),
    (divide_toward_zero, lambda a, b: int(a / b)),
]
ONNX_FUNCTIONS = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": divide_toward_zero,
    "Min": make_min_dim,
    "Max": make_max_dim,
}


def evaluate_at(dim, sizes):
    return evaluate_dim(dim, lambda symbol: sizes[symbol.source.name])


def make_random_dim(rng, points, depth):
    """Return a random Dim and its expected value at each of `points`."""
    if not depth or rng.random() < 0.15:
        leaf = rng.choice([A, B, C, ELEMENT, rng.randint(-6, 9), rng.randint(1, 9)])
        return leaf, [evaluate_at(leaf, sizes) for sizes in points]
    (a, left_values), (b, right_values) = (
        make_random_dim(rng, points, depth - 1) for _ in range(2)
    )
    on_dims, on_integers = rng.choice(OPERATIONS[:-1] if 0 in right_values else OPERATIONS)
    return on_dims(a, b), list(map(on_integers, left_values, right_values))


def iterate_random_cases(seed):
    rng = random.Random(seed)
    for _ in range(300):
        points = [
            {name: rng.randint(1, limit) for name in "abc"} | {"e": rng.randint(-limit, limit)}
            for limit in (1, 3, 9, 40)
        ]
        yield *make_random_dim(rng, points, 3), points


@pytest.mark.parametrize("seed", range(3))
def test_arithmetic_and_lower_bounds_agree_with_integers(seed):
    for dim, values, points in iterate_random_cases(seed):
        assert [evaluate_at(dim, sizes) for sizes in points] == values, dim
        assert get_dim_lower_bound(dim) <= min(values), dim


def test_decomposition_computes_the_same_dim():
    for dim, values, points in iterate_random_cases(4):
        if not isinstance(dim, int) and dim.source is None:
            op_type, operands = decompose_dim(dim)
            result = reduce(ONNX_FUNCTIONS[op_type], operands)
            assert [evaluate_at(result, sizes) for sizes in points] == values, dim


def test_floor_division_agrees_where_the_dividend_is_not_negative():
    for divisor, (dim, values, points) in enumerate(iterate_random_cases(3)):
        divisor = divisor % 7 + 1
        for value, sizes in zip(values, points, strict=True):
            assert value < 0 or evaluate_at(dim // divisor, sizes) == value // divisor, dim


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((A + B) * (A - B), A * A - B * B),
        (A + 3 - A, 3),
        (6 * A * B // (2 * B), 3 * A),
        ((A + 4) // 2, A // 2 + 2),
        ((A - 400) // 160 + 1, (A - 240) // 160),
        ((2 * A + 1) // 2, A),
        (make_min_dim(A, B), make_min_dim(B, A)),
        (make_min_dim(A, A + B), A),
        (make_max_dim(A - 1, 0), A - 1),
        (make_min_dim(make_max_dim(A, B), A), A),
        (get_range_length(0, 4 * A, 4), A),
    ],
)
def test_equal_extents_compare_equal(first, second):
    assert first == second and hash(first) == hash(second)


@pytest.mark.parametrize("hop", [1, 2, 7, 160])
def test_remainder_is_bounded_by_the_hop(hop):
    remainder = A - A // hop * hop
    assert get_dim_lower_bound(-remainder) == get_dim_lower_bound(-2 * remainder) / 2 == 1 - hop
    assert make_max_dim(remainder - (hop - 1), 0) == 0 != make_max_dim(remainder - (hop - 2), 0)


def test_different_extents_compare_unequal():
    assert (
        len({A, B, A // 2 * 2, make_max_dim(A - 2, 0) + 2, make_min_dim(A, B), make_max_dim(A, B)})
        == 6
    )


@pytest.mark.parametrize(
    ("dividend", "divisor", "quotient"),
    [
        (4 * A * B + 2 * A, 2 * A, 2 * B + 1),
        (A + 1, A + 1, 1),
        (A * A, A, A),
        (A + 1, A, None),
        (3 * A, 2, None),
        (A, A * A, None),
        (A, 0, None),
        (0, 0, None),
    ],
)
def test_exact_division_returns_none_for_a_remainder(dividend, divisor, quotient):
    assert divide_dim_exactly(dividend, divisor) == quotient


def test_nonempty_assumption_raises_the_bound_and_keeps_equality():
    frames = (A - 400) // 160 + 1
    assert (
        get_dim_lower_bound(frames) < 1 == get_dim_lower_bound(assume_at_least(frames, 1))
        and assume_at_least(frames, 1) == frames
    )
    assert get_dim_lower_bound(assume_at_least(A - B, 1)) < 0


def test_broadcasting_prefers_a_number_and_takes_the_larger_of_two_symbols():
    assert broadcast_shapes((A, 1, B, A), (5, 7, A), (C, 1, 1, 1, 1)) == (C, A, 5, 7, A)
    assert broadcast_shapes((A,), (B,)) == (make_max_dim(A, B),)


def test_dim_reports_its_symbols():
    assert {symbol.source.name for symbol in get_dim_symbols(make_min_dim(A // 2, B) + C - C)} == {
        "a",
        "b",
    }
    assert is_data_dependent(A + ELEMENT) and not is_data_dependent(A)
    assert to_static_shape([2, A - A]) == (2, 0) and to_static_shape([2, A]) is None


def test_oversized_polynomial_raises_overflow_error():
    with pytest.raises(OverflowError):
        A * MAX_EXTENT * 2
    with pytest.raises(OverflowError):
        total = A + B + C
        for _ in range(4):
            total *= total


def test_select_is_kept_and_decomposes_into_onnx_arithmetic():
    a, b = A.expression, B.expression
    dim = to_dim(make_select(make_or(make_in_range(a, 3, 5), b < 2), a + b, b))

    def evaluate_operands(dim, sizes):
        if isinstance(dim, int) or dim.source:
            return evaluate_at(dim, sizes)
        op_type, operands = decompose_dim(dim)
        return reduce(ONNX_FUNCTIONS[op_type], (evaluate_operands(x, sizes) for x in operands))

    for m, n in itertools.product(range(1, 7), range(1, 4)):
        sizes = {"a": m, "b": n}
        expected = m + n if 3 <= m < 5 or n < 2 else n
        assert evaluate_at(dim, sizes) == evaluate_operands(dim, sizes) == expected
