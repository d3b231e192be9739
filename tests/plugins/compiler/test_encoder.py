"""A program's instructions compute what the same arithmetic on Python integers does."""

import operator

from hypothesis import given
from hypothesis import strategies as st

from fftconvert_plugins.compiler.encoder import FormulaEncoder
from fftconvert_plugins.runtime.evaluator import FormulaEvaluator
from fftconvert_plugins.runtime.program import Opcode, Operand, Program
from fftconvert_plugins.symbolic import integers
from fftconvert_plugins.symbolic.integers import make_indicator, make_symbol, to_int

OPERATIONS = [
    *((function, function) for function in (operator.add, operator.sub, operator.mul)),
    (lambda a, b: make_indicator(a < b), operator.lt),
    (lambda a, b: make_indicator(a >= b), operator.ge),
    (lambda a, b: make_indicator(integers.make_equal(a, b)), operator.eq),
    (
        lambda a, b: integers.make_select(integers.make_or(a < 3, b < a), a, b),
        lambda a, b: a if a < 3 or b < a else b,
    ),
    (lambda a, b: a // (b * b + 1),) * 2,
    (lambda a, b: a // -3 + b % 7,) * 2,
    (lambda a, b: integers.ceil_divide(a, b * b + 1), lambda a, b: -(-a // (b * b + 1))),
    (integers.make_max, max),
    (integers.make_min, min),
]


@given(st.lists(st.integers(0, 40), min_size=2, max_size=2), st.integers(-3, 40), st.data())
def test_encoded_arithmetic_has_its_value_and_lies_within_its_bounds(shape, constant, data):
    terms = [(make_symbol((Opcode.INPUT_EXTENT, 0, axis), 0), n) for axis, n in enumerate(shape)]
    terms += [(to_int(n), n) for n in (0, 1, constant)]
    for _ in range(6):
        symbolic, numeric = data.draw(st.sampled_from(OPERATIONS))
        (a, x), (b, y) = (terms[data.draw(st.integers(0, len(terms) - 1))] for _ in range(2))
        terms.append((symbolic(a, b), int(numeric(x, y))))
    encoder = FormulaEncoder({})
    output = Operand(0, 1, encoder.encode_all(value for value, _ in terms))
    program = Program(tuple(encoder.instructions), (), (Operand(0, 1, ()),), (output,), (), -1, ())
    assert FormulaEvaluator(program).get_output_shapes([shape]) == [tuple(n for _, n in terms)]
    assert all(integers.get_lower_bound(value) <= n <= value.bounds[1] for value, n in terms)
