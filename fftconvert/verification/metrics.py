"""Measures the error of one array, relative to the scale of the expected array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..graph.ir import Array
from ..options import Tolerances
from ..results import Excerpt
from .tolerances import FLOAT32_TOLERANCE, SPREAD_MARGIN, get_type_tolerance

_UNSTABLE_FRACTION = 0.05
"""An element that noise changes by this fraction is dominated by rounding error."""
_EXCERPT_SIZE = 192
_MAX_QUANTILE_SIZE = 1 << 16
_MIN_QUANTILE_SCALE = 1e-30


@dataclass(frozen=True)
class Criterion:
    """How close an array must be to the expected one."""

    tolerance: float = FLOAT32_TOLERANCE
    """The default relative tolerance. The array's type may raise it."""
    overrides: Tolerances = field(default_factory=Tolerances)
    keeps_nonfinite: bool = False
    """Whether each expected NaN and infinity must be reproduced, unless noise removes it."""
    is_strict: bool = False
    """Whether the median error is limited too, and expected all-zero arrays get no tolerance."""
    has_elementwise_spread: bool = False
    """Whether noise raises only the limits of the elements that it moves."""


@dataclass(frozen=True)
class ComparisonResult:
    """The outcome for one value in one case. The fields are those of `results.Comparison`."""

    error: float = 0.0
    allowed: float = 0.0
    informative: bool = False
    problem: str = ""
    excerpt: Excerpt | None = None
    widened: bool = False


def make_failure(problem: str, allowed: float = 0.0) -> ComparisonResult:
    """Return the result for a difference that has no magnitude."""
    return ComparisonResult(math.inf, allowed, True, problem)


def is_float_array(value: Any) -> bool:
    return not isinstance(value, list) and value.dtype.kind not in "iubOUS"


def get_finite_peak(array: Array) -> float:
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))


@np.errstate(over="ignore")
def _measure_errors(expected: Array, difference: Array) -> tuple[float, float]:
    """Return the relative L2 error, and the peak error, which exposes one wrong bin or frame."""
    peak, max_error = (float(np.abs(array).max(initial=0)) for array in (expected, difference))
    if not (peak and max_error):
        return max_error, max_error
    l2_error = np.linalg.norm(difference / peak) / np.linalg.norm(expected / peak)
    return float(l2_error), max_error / peak


def _select_worst(errors: Sequence[float], limits: Sequence[float]) -> tuple[float, float]:
    """Return the error and the limit with the highest ratio."""
    return max(zip(errors, limits, strict=True), key=lambda pair: pair[0] / (pair[1] or 1e-300))


def _measure_median_error(
    expected: Array, difference: Array, noisy: list[Array], tolerance: float
) -> tuple[float, float]:
    """Return the median error and its limit, which a few huge or unstable elements cannot raise."""
    step = 1 + 2 * (expected.size // _MAX_QUANTILE_SIZE)
    expected, difference, *noisy = (x.ravel()[::step] for x in (expected, difference, *noisy))
    spreads = np.max([np.abs(array - expected) for array in (expected, *noisy)], axis=0)
    scale, spread = np.quantile([np.abs(expected), spreads], 0.75, 1, method="higher").tolist()
    if scale < _MIN_QUANTILE_SCALE:
        return 0, tolerance
    median = float(np.quantile(difference, 0.5, method="lower"))
    return median / scale, tolerance + SPREAD_MARGIN * spread / scale


def _measure_relative_error(
    expected: Array, difference: Array, noisy: list[Array], criterion: Criterion
) -> tuple[float, float, bool]:
    """Return the error, its limit, and whether the spread of `noisy` had to raise that limit."""
    tolerance = 0 if criterion.is_strict and not expected.any() else criterion.tolerance
    limits = np.array([tolerance, tolerance * criterion.overrides.peak_factor])
    errors = _measure_errors(expected, difference)
    if is_widened := bool(noisy and (errors > limits).any()):
        spreads = [_measure_errors(expected, array - expected) for array in noisy]
        limits = limits + SPREAD_MARGIN * np.max(spreads, axis=0)
    error, limit = _select_worst(errors, limits.tolist())
    if criterion.is_strict and error <= limit:
        median, median_limit = _measure_median_error(expected, difference, noisy, tolerance)
        if median > median_limit:
            return median, median_limit, is_widened
    return error, limit, is_widened


def _find_nonfinite_mismatches(
    expected: Array, actual: Array, noisy: list[Array], criterion: Criterion
) -> Array:
    """Return a mask of the NaNs and infinities, in either array, that rounding does not explain."""

    def is_unchanged(array: Array) -> Array:
        return np.asarray((array == expected) | (np.isnan(array) & np.isnan(expected)))

    is_stable = np.logical_and.reduce(list(map(is_unchanged, (expected, *noisy))))
    is_known = np.isfinite(expected) | (np.isinf(expected) & is_stable)
    is_new_nan, *noisy_nans = (is_known & np.isnan(array) for array in (actual, *noisy))
    if np.count_nonzero(is_new_nan) > sum(map(np.count_nonzero, noisy_nans)):
        return np.asarray(is_new_nan)
    is_mismatch = is_known & np.isinf(actual) & (actual != expected)
    for array in noisy:  # The log of 1e-30 may round to minus infinity.
        is_mismatch &= np.isclose(array, expected, rtol=_UNSTABLE_FRACTION, atol=0)
    if criterion.keeps_nonfinite:
        is_mismatch |= ~np.isfinite(expected) & is_stable & ~is_unchanged(actual)
    return np.asarray(is_mismatch)


def _locate_error(
    result: ComparisonResult, expected: Array, actual: Array, offset: int
) -> ComparisonResult:
    """Add an excerpt around the flat index `offset` to `result`, and that element to its text."""
    start = max(0, min(offset - _EXCERPT_SIZE // 2, expected.size - _EXCERPT_SIZE))
    slices = (array.flat[start : start + _EXCERPT_SIZE].tolist() for array in (expected, actual))
    index = list(map(int, np.unravel_index(offset, expected.shape)))
    element = f"at {index} it is {actual.flat[offset]:.6g}, not {expected.flat[offset]:.6g}"
    problem = result.problem and f"{result.problem}; {element}"
    return replace(result, problem=problem, excerpt=Excerpt(start, *slices))


@np.errstate(invalid="ignore", over="ignore")
def _compare_floats(
    expected: Array, actual: Array, noisy: list[Array], criterion: Criterion
) -> ComparisonResult:
    if criterion.has_elementwise_spread and noisy:
        spread = SPREAD_MARGIN * np.fmax.reduce([np.abs(array - expected) for array in noisy])
        is_amplified = spread > criterion.tolerance * get_finite_peak(expected)
        actual = np.where(is_amplified & (np.abs(actual - expected) <= spread), expected, actual)
        return replace(_compare_floats(expected, actual, [], criterion), widened=True)
    unmasked = expected, actual
    is_finite = np.logical_and.reduce([np.isfinite(x) for x in (expected, actual, *noisy)])
    if not is_finite.all():
        if (is_mismatch := _find_nonfinite_mismatches(expected, actual, noisy, criterion)).any():
            failure = make_failure("differs in what is finite", criterion.tolerance)
            return _locate_error(failure, *unmasked, int(is_mismatch.argmax()))
        expected, actual, *noisy = (np.where(is_finite, x, 0) for x in (expected, actual, *noisy))
    if not is_finite.any():
        return ComparisonResult(allowed=criterion.tolerance)
    is_informative = bool(expected.any() if expected.size == 1 else np.ptp(expected[is_finite]))
    difference = np.abs(actual - expected)
    if (overrides := criterion.overrides).is_elementwise:
        limits = (overrides.atol or 0) + (overrides.rtol or 0) * np.abs(expected)
        offset = int((difference - limits).argmax())
        error, limit, is_widened = float(difference.flat[offset]), float(limits.flat[offset]), False
    else:
        offset = int(difference.argmax())
        error, limit, is_widened = _measure_relative_error(expected, difference, noisy, criterion)
    problem = f"errs by {error:.2g} where {limit:.2g} is allowed" if error > limit else ""
    result = ComparisonResult(error, limit, is_informative, problem, widened=is_widened)
    return _locate_error(result, *unmasked, offset)


def _compare_exactly(expected: Array, actual: Array, noisy: list[Array]) -> ComparisonResult:
    """Measure the error as the fraction of the elements that differ."""
    error, *spreads = (
        float(np.count_nonzero(array != expected) / max(1, array.size))
        for array in (actual, *noisy)
    )
    limit = SPREAD_MARGIN * max(spreads, default=0.0)
    problem = f"differs in {error:.2%} of its elements" if error > limit else ""
    is_informative = len(np.unique(expected)) > 1
    return ComparisonResult(error, limit, is_informative, problem, widened=bool(error))


def _to_array(value: Any) -> Array:
    """Convert a tensor to an array, and a sequence to the concatenation of its flat tensors."""
    if isinstance(value, list):
        return np.concatenate([np.ravel(tensor) for tensor in value] or [np.zeros(0)])
    return np.asarray(value)


def compare_arrays(
    expected: Any, actual: Any, criterion: Criterion, noisy_values: Sequence[Any] = ()
) -> ComparisonResult:
    """Compare `actual` with `expected`.

    `noisy_values` are `expected` computed with simulated rounding errors. Their spread shows how
    much the model amplifies rounding, and raises the limit.
    """
    expected, actual, *noisy = map(_to_array, (expected, actual, *noisy_values))
    tolerance = criterion.overrides.tolerance
    if tolerance is None:
        tolerance = max(criterion.tolerance, get_type_tolerance(expected.dtype.name))
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        actual_type, expected_type = (f"{x.dtype} {list(x.shape)}" for x in (actual, expected))
        return make_failure(f"is {actual_type}, not {expected_type}", tolerance)
    noisy = [array for array in noisy if array.shape == expected.shape]
    if not is_float_array(expected):
        return _compare_exactly(expected, actual, noisy)
    dtype = np.promote_types(expected.dtype, np.float32)
    expected, actual, *noisy = (
        np.atleast_1d(array).astype(dtype, copy=False) for array in (expected, actual, *noisy)
    )
    return _compare_floats(expected, actual, noisy, replace(criterion, tolerance=tolerance))
