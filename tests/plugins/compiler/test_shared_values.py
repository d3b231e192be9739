"""A value that is used under many conditions is computed once, and loaded only within bounds."""

import numpy as np
import pytest

from fftconvert_plugins.compiler.scheduling.schedule import CodegenOptions
from fftconvert_plugins.compiler.signature import Signature
from fftconvert_plugins.compiler.variants import list_variants
from fftconvert_plugins.ir.dtypes import DType
from fftconvert_plugins.ir.expr import (
    RESULT,
    ZERO,
    apply_op,
    make_buffer,
    make_constant,
    make_load,
    make_reduction,
    make_where,
)
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ir.stages import Pointwise, Tensor, Transform, make_dense_stores
from fftconvert_plugins.ops import FusedSpectral
from fftconvert_plugins.symbolic.indexing import make_coordinates
from fftconvert_plugins.symbolic.integers import make_and, make_coordinate, make_in_range, to_int
from fftconvert_plugins.symbolic.node import find_nodes

from .. import cases, host

SHAPE = 3, 200
DOMAIN = tuple(map(to_int, SHAPE))
ROW, COLUMN = make_coordinates(DOMAIN)


def load_column(column):
    return make_load(make_buffer(0), ROW * SHAPE[1] + column)


def make_pointwise_node(value):
    tensor = Tensor("float32", DOMAIN)
    return FusedSpectral(
        (tensor,),
        (tensor,),
        DOMAIN,
        (Pointwise(make_dense_stores(1, [ROW, COLUMN], DOMAIN, [value])),),
    )


def generate_source(node):
    signature = Signature(node, DType.FLOAT32, (SHAPE,))
    (kernel,) = list_variants(signature, CodegenOptions(host.HOPPER))[-1].kernels
    return kernel.source.partition("fftconvert_kernel")[2]


def apply_random_steps(rng, step_count):
    """Every step uses the previous value several times, each under another condition."""
    value = load_column(COLUMN - 2)
    for index in range(step_count):
        start = int(rng.integers(150))
        in_range = make_in_range(COLUMN, start, start + 40)
        term = make_coordinate(-1 - index, 3)
        window_sum = make_reduction("Add", term, load_column(COLUMN - term))
        halved, is_positive = apply_op("Mul", value, 0.5), apply_op("Greater", value, 0.0)
        first = make_where(in_range, halved, ZERO)
        value = cases.choose_item(
            rng,
            [
                make_where(in_range, halved, value),
                make_where(COLUMN < start, value, make_where(COLUMN < start + 9, halved, value)),
                apply_op("Add", first, make_where(COLUMN % 3 < 2, value, make_constant(1))),
                apply_op(
                    "Add",
                    first,
                    make_where(make_and(COLUMN >= 9, is_positive), value, make_constant(1)),
                ),
                make_where(is_positive, apply_op("Add", window_sum, halved), value),
            ],
        )
    return make_where(COLUMN >= 2, value, ZERO)


@pytest.mark.parametrize("seed", range(6))
def test_the_kernel_grows_linearly_with_the_expression(seed):
    rng = np.random.default_rng(seed)
    node = make_pointwise_node(apply_random_steps(rng, 30))
    assert generate_source(node).count("\n") < 30 * 150
    assert host.measure_error(cases.Case(node, [cases.make_noise(rng, *SHAPE)])) < 1e-6


def test_a_load_in_a_condition_is_not_moved_into_an_index():
    is_positive = apply_op("Greater", load_column(COLUMN - 2), 0.0)
    value = make_where(is_positive, load_column(COLUMN - 1), load_column(COLUMN - 2))
    assert not find_nodes("select", [value])


def test_the_sign_of_a_long_chain_is_known():
    value = apply_op("Abs", load_column(COLUMN))
    for _ in range(200):
        value = apply_op("Add", value, apply_op("Sqrt", value))
    assert apply_op("Pow", value, 0.3).args[0] == value


def test_a_row_reduction_in_a_store_is_computed_once_for_each_row():
    sample = make_coordinate(-1, SHAPE[1])
    peak = make_reduction("Max", sample, apply_op("Abs", load_column(sample)))
    bins = DOMAIN[0], to_int(SHAPE[1] // 2 + 1)
    stores = make_dense_stores(1, make_coordinates(bins), bins, [apply_op("Div", RESULT[0], peak)])
    stage = Transform((load_column(COLUMN),), FftKind.R2C, 0, (1,), DOMAIN[1:], stores)
    node = FusedSpectral((Tensor("float32", DOMAIN),), (Tensor("float32", bins),), DOMAIN, (stage,))
    assert generate_source(node).count("for (") == 1
    assert (
        host.measure_error(cases.Case(node, [cases.make_noise(np.random.default_rng(0), *SHAPE)]))
        < 1e-6
    )
