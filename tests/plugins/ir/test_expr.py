"""Real-valued expressions: what is folded, and what must not be."""

import numpy as np
import pytest

from fftconvert_plugins.ir.expr import (
    ONE,
    ZERO,
    apply_op,
    make_buffer,
    make_constant,
    make_load,
    make_table,
    make_where,
    reduce_coordinates,
)
from fftconvert_plugins.ir.operations import OPERATIONS
from fftconvert_plugins.ir.support import infer_support
from fftconvert_plugins.symbolic.evaluation import evaluate
from fftconvert_plugins.symbolic.integers import make_coordinate, to_int
from fftconvert_plugins.symbolic.node import TRUE, find_nodes
from fftconvert_plugins.symbolic.substitution import Substitution

DATA = np.array([-np.inf, -2.5, -1, 0, 0.3, 1, 7, np.inf, np.nan])
INDEX = make_coordinate(0, len(DATA))
X = make_load(make_buffer(0), INDEX)
CONSTANTS = [0.0, 1.0, -1.0, 2.0, 3.0, -2.0, 0.3, -0.35]


def evaluate_on_data(expression):
    leaves = {make_buffer(0): DATA, INDEX: np.arange(len(DATA))}
    return np.broadcast_to(evaluate([expression], leaves)[0], DATA.shape)


@pytest.mark.parametrize(
    "name", [name for name, operation in OPERATIONS.items() if operation.arity == 2]
)
@np.errstate(all="ignore")
def test_folding_changes_no_value(name):
    function = OPERATIONS[name].numpy
    for constant in CONSTANTS:
        np.testing.assert_allclose(
            evaluate_on_data(apply_op(name, X, constant)), function(DATA, constant)
        )
        np.testing.assert_allclose(
            evaluate_on_data(apply_op(name, constant, X)), function(constant, DATA)
        )


def test_identities_are_removed():
    assert apply_op("Pow", apply_op("Add", apply_op("Mul", 1.0, X), 0.0), 1.0) == X
    assert apply_op("Pow", apply_op("Sqrt", square := apply_op("Mul", X, X)), 2.0) == square
    assert apply_op("Exp", 0.0) == ONE


def test_only_a_finite_constant_times_zero_is_zero():
    assert apply_op("Mul", make_load(make_table([1, 2]), INDEX), 0.0) == ZERO
    assert (
        apply_op("Mul", make_load(make_table([1, np.inf]), INDEX), 0.0)
        != ZERO
        != apply_op("Mul", X, 0.0)
    )


def test_padding_is_known_to_be_zero_until_a_function_changes_zero():
    padded = make_where(INDEX < 4, X, ZERO)
    assert infer_support(apply_op("Mul", padded, 2.0)) == (INDEX < 4)
    assert (
        infer_support(apply_op("Exp", padded)) == infer_support(apply_op("Mul", padded, X)) == TRUE
    )


def test_a_roll_is_one_load():
    rolled = make_where(
        INDEX < 6, make_load(make_buffer(0), INDEX + 3), make_load(make_buffer(0), INDEX - 6)
    )
    assert len(find_nodes("load", [rolled])) == 1
    np.testing.assert_array_equal(evaluate_on_data(rolled), np.roll(DATA, -3))


def test_substitution_folds_what_becomes_known():
    value = make_where(INDEX < 4, make_load(make_table(np.arange(9) * 2), INDEX), X)
    assert Substitution({INDEX: to_int(3)})(value) == make_constant(6)


def test_a_reduction_covers_two_coordinates():
    row, column, data = make_coordinate(0, 3), make_coordinate(1, 4), np.arange(12.0)
    total = reduce_coordinates(
        "Add", [row, column], make_load(make_buffer(0), row * 4 + column), "both"
    )
    assert (
        total.leaves == {make_buffer(0)}
        and evaluate([total], {make_buffer(0): data})[0] == data.sum()
    )
