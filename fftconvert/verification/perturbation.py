"""Adds simulated rounding errors to one array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from ..graph.ir import Array
from .metrics import is_float_array
from .operators import APPROXIMATED_OPERATORS, LONG_SUM_OPERATORS, has_finite_result

_APPROXIMATION_FLOOR = 0.1
"""The error of an approximated operator is at least that of a result of this magnitude."""
_TERM_FRACTION = 0.01
"""The fraction of the norm of a long sum's terms that contributes to its error."""


def zero_nonfinite(array: Array) -> Array:
    return np.nan_to_num(array, posinf=0, neginf=0)


def _measure_terms(op_type: str, result: Array, operands: Sequence[Array]) -> float:
    """A long sum has the rounding error of its terms, even where they cancel."""
    if op_type not in LONG_SUM_OPERATORS or not (operands and operands[0].size and result.size):
        return 0
    terms = zero_nonfinite(operands[0].astype(np.float64))
    count = 1 if op_type == "ReduceMean" else terms.size / result.size
    return _TERM_FRACTION * math.sqrt(count * np.mean(np.square(terms)))


def _undo_underflow(op_type: str, result: Array, operands: Sequence[Array]) -> Array:
    """Replace each product that underflows to zero by the smallest normal number."""
    if op_type not in ("Mul", "Pow") or not operands or result.all():
        return result
    tiny = np.finfo(result.dtype).tiny
    smallest = reduce(np.minimum, map(np.abs, operands))
    is_underflow = (result == 0) & (smallest > 0) & (smallest < np.sqrt(tiny))
    return np.where(is_underflow, np.copysign(tiny, result), result)


@dataclass(frozen=True)
class Perturbation:
    """Adds noise from `rng` times `sign`. Without `rng`, it flushes sub-noise values to zero."""

    rng: np.random.Generator | None
    sign: int = 1

    @np.errstate(over="ignore")
    def perturb_sum(
        self,
        value: Any,
        level: float,
        *,
        is_fourier: bool = False,
        row_axes: tuple[int, ...] | None = None,
    ) -> Any:
        """Perturb the result of a transform or a product. A zero may change its sign.

        `level` is relative to the RMS of `value`. A row along `row_axes` that is zero stays zero.
        """
        if not is_float_array(value):
            return value
        scale = zero_nonfinite(value.astype(np.float64))
        # Nonnegative sums have no cancellation, so their error is relative to each element.
        if is_fourier or (scale < 0).any():
            scale = np.sqrt(np.square(scale).sum() / max(np.count_nonzero(scale), 1))
        if self.rng is None:
            # Which bins of a row become NaN or infinite depends on the algorithm.
            is_flushed = (np.abs(value) < level * scale) | (is_fourier & ~np.isfinite(value))
            return np.where(is_flushed, 0, value).astype(value.dtype)
        if row_axes is not None:
            scale = scale * value.any(row_axes, keepdims=True)
        noise = self.rng.standard_normal(value.shape, np.float32) * (self.sign * level * scale)
        return np.where(value == 0, noise, value + noise).astype(value.dtype)

    @np.errstate(invalid="ignore", over="ignore")
    def perturb_elementwise(
        self, value: Array, level: float, op_type: str, operands: Sequence[Array]
    ) -> Array:
        """Perturb the result of `op_type` on `operands`. `level` is relative to each element."""
        floor = _APPROXIMATION_FLOOR * (op_type in APPROXIMATED_OPERATORS)
        if self.rng is None:
            # The float64 reference of a fused node neither overflows nor underflows.
            if operands and has_finite_result(op_type, operands):
                limits = np.finfo(value.dtype)
                value = np.clip(value, limits.tiny if op_type == "Exp" else limits.min, limits.max)
            terms = sum(map(np.abs, operands)) if op_type in ("Add", "Sub") else floor
            return np.where(np.abs(value) < level * terms, 0, value).astype(value.dtype)
        value = _undo_underflow(op_type, value, operands)
        scale = zero_nonfinite(np.abs(value)) + floor + _measure_terms(op_type, value, operands)
        noise = self.rng.standard_normal(value.shape, np.float32) * (self.sign * level) * scale
        return np.where(scale == 0, value, value + noise).astype(value.dtype)
