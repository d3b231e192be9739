"""Measures how far a constant-weight DFT of the original is from an exact DFT.

The method needs no layout. The squares of a cosine row and of its sine row sum to the squared
window. A row divided by the window is a sinusoid, which obeys u[t-1] + u[t+1] = 2 cos(w) u[t].
The residual of that recurrence is the error of the weights.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import onnx

from ...graph.ir import Array, Scope, get_constant
from ..operators import DENSE_OPERATORS
from .model_index import iterate_inferred_nodes

_SAMPLED_ROW_COUNT = 97
_MIN_TAP_COUNT = 16
_MIN_WINDOW = 0.2
"""A smaller window may change its sign, and dividing by it amplifies rounding errors."""
_MAX_EXACT_ERROR = 2e-6
_STORAGE_ERRORS = {"float64": 0, "float32": 0, "float16": 2**-10, "bfloat16": 2**-7}


def _get_max_explained_error(weights: Array, tap_count: int) -> float:
    """Return the error that float32 angles, a float32 pinv and the weights' type can cause."""
    return min(1e-3, 1e-5 + 1.5e-6 * tap_count) + _STORAGE_ERRORS[weights.dtype.name]


def _measure_residual(rows: Array, energy: Array) -> float:
    """Return the largest residual relative to its row's peak. `energy` is the squared window."""
    window = np.sqrt(energy / (energy.max() or 1))
    is_inner = np.minimum.reduce([window[:-2], window[1:-1], window[2:]]) > _MIN_WINDOW
    rows = rows[np.linspace(0, len(rows) - 1, _SAMPLED_ROW_COUNT).astype(int)].astype(np.float64)
    peaks = np.abs(rows).max(1)
    is_significant = peaks > 1e-3 * peaks.max()
    if is_inner.sum() < _MIN_TAP_COUNT // 4 or not is_significant.any():
        return math.inf
    waves = rows[is_significant] / peaks[is_significant, None] / np.maximum(window, _MIN_WINDOW)
    centers = waves[:, 1:-1][:, is_inner]
    neighbor_sums = (waves[:, :-2] + waves[:, 2:])[:, is_inner]
    coefficients = (centers * neighbor_sums).sum(1) / ((centers * centers).sum(1) + 1e-30)
    residuals = (neighbor_sums - coefficients[:, None] * centers) * window[1:-1][is_inner]
    # A residual sums up to four weight errors, which are seldom all at their maximum.
    return float(np.abs(residuals).max() / 2)


def _get_rows(weights: Array, axis: int) -> Array:
    return np.moveaxis(weights, axis, -1).reshape(-1, weights.shape[axis])


def _measure_energy(weights: Array, axis: int) -> Array:
    return np.asarray(np.square(_get_rows(weights, axis).astype(np.float64)).sum(0))


def _generate_errors(weights: Array, all_weights: Iterable[Array]) -> Iterator[float]:
    """Try each axis as the taps, and each tensor of equal shape as the other complex component."""
    siblings = [array for array in all_weights if array.shape == weights.shape]
    for axis, tap_count in enumerate(weights.shape):
        if tap_count < _MIN_TAP_COUNT:
            continue
        energy = _measure_energy(weights, axis)
        for sibling in siblings:
            total = energy + (0 if sibling is weights else _measure_energy(sibling, axis))
            error = _measure_residual(_get_rows(weights, axis), total)
            if error <= _get_max_explained_error(weights, tap_count):
                yield error


def measure_basis_errors(scope: Scope, replaced: Iterable[onnx.NodeProto]) -> dict[str, float]:
    """Return, by output name, the error of each `replaced` node that is an inexact DFT."""
    names = {node.output[0] for node in replaced if node.op_type in DENSE_OPERATORS}
    weights = {
        node.outputs[0].name: array
        for node in (iterate_inferred_nodes(scope) if names else ())
        if node.op in DENSE_OPERATORS and node.outputs[0].name in names
        for array in map(get_constant, node.inputs[:2])
        if array is not None and array.dtype.name in _STORAGE_ERRORS and array.size
    }
    errors = {n: min(_generate_errors(x, weights.values()), default=0) for n, x in weights.items()}
    return {name: error for name, error in errors.items() if error > _MAX_EXACT_ERROR}
