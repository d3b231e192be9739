"""The element-wise operations: one row gives the NumPy function and the CUDA source of each."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..symbolic.node import Op


class Operation(NamedTuple):
    numpy: Callable[..., Any]
    cuda: str
    """A template in fp32. Its operands are names or literals, so it may repeat them."""
    is_condition: bool = False

    @property
    def arity(self) -> int:
        return 2 if "{1}" in self.cuda else 1


def _make_rounding(dtype: Any) -> Callable[[Any], Any]:
    return lambda x: np.asarray(x).astype(dtype).astype(np.float64)


OPERATIONS: dict[str, Operation] = {
    Op.ADD: Operation(np.add, "{0} + {1}"),
    Op.SUB: Operation(np.subtract, "{0} - {1}"),
    Op.MUL: Operation(np.multiply, "{0} * {1}"),
    Op.DIV: Operation(np.divide, "{0} / {1}"),
    Op.POW: Operation(np.power, "powf({0}, {1})"),
    Op.FRACTIONAL_POW: Operation(np.power, "exp2f({1} * __log2f({0}))"),
    # fmaxf and fminf are not used, because they drop a NaN operand.
    Op.MAX: Operation(np.maximum, "{0} < {1} || {1} != {1} ? {1} : {0}"),
    Op.MIN: Operation(np.minimum, "{0} > {1} || {1} != {1} ? {1} : {0}"),
    Op.NEG: Operation(np.negative, "-{0}"),
    Op.ABS: Operation(np.abs, "fabsf({0})"),
    Op.SIGN: Operation(np.sign, "{0} > 0.0f ? 1.0f : {0} < 0.0f ? -1.0f : {0}"),
    Op.FLOOR: Operation(np.floor, "floorf({0})"),
    Op.CEIL: Operation(np.ceil, "ceilf({0})"),
    Op.ROUND: Operation(np.round, "rintf({0})"),
    Op.SQRT: Operation(np.sqrt, "sqrtf({0})"),
    Op.EXP: Operation(np.exp, "__expf({0})"),
    Op.LOG: Operation(np.log, "__logf({0})"),
    Op.SIN: Operation(np.sin, "fast_sin({0})"),
    Op.COS: Operation(np.cos, "fast_cos({0})"),
    Op.TAN: Operation(np.tan, "tanf({0})"),
    Op.ATAN: Operation(np.arctan, "atanf({0})"),
    Op.ASIN: Operation(np.arcsin, "asinf({0})"),
    Op.ACOS: Operation(np.arccos, "acosf({0})"),
    Op.ASINH: Operation(np.arcsinh, "asinhf({0})"),
    Op.SINH: Operation(np.sinh, "sinhf({0})"),
    Op.COSH: Operation(np.cosh, "coshf({0})"),
    Op.TANH: Operation(np.tanh, "tanhf({0})"),
    Op.ERF: Operation(np.vectorize(math.erf, otypes=[float]), "erff({0})"),
    Op.SIGMOID: Operation(lambda x: 1 / (1 + np.exp(-x)), "1.0f / (1.0f + __expf(-{0}))"),
    Op.SOFTPLUS: Operation(lambda x: np.logaddexp(x, 0), "{0} > 20.0f ? {0} : log1pf(__expf({0}))"),
    Op.TO_HALF: Operation(_make_rounding(np.float16), "round_to<half_t>({0})"),
    Op.TO_BFLOAT: Operation(_make_rounding(ml_dtypes.bfloat16), "round_to<bfloat_t>({0})"),
    Op.LESS: Operation(np.less, "{0} < {1}", True),
    Op.LESS_OR_EQUAL: Operation(np.less_equal, "{0} <= {1}", True),
    Op.GREATER: Operation(np.greater, "{0} > {1}", True),
    Op.GREATER_OR_EQUAL: Operation(np.greater_equal, "{0} >= {1}", True),
    Op.EQUAL: Operation(np.equal, "{0} == {1}", True),
    Op.IS_NAN: Operation(np.isnan, "{0} != {0}", True),
}
