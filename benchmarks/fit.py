"""Searches for the cost model weights whose selected plans are closest to the fastest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fftconvert_plugins.compiler.planning.cost import (
    LatencyWeights,
    Weights,
    estimate_cycles,
    estimate_latency,
)
from fftconvert_plugins.compiler.planning.features import CostFeatures
from fftconvert_plugins.compiler.planning.search import Candidate

type Floats = NDArray[np.float64]
# The initial weights are fixed, so that the same timings always give the same result.
_INITIAL_WEIGHTS = """
0.0207 0.011 4.71 2.38 0.0776 0.0214 0.264 43.5 0.502 19.2 2.49 39.5 1.84
2.29 16.8 2.91 10.9 1450 266 12.4 1660 1.2 0.0149 0.00307 0.0791 0.1 0.7 0.5 4
"""
_INITIAL_FEW_ROWS_WEIGHTS = "1910 1.51 0.107 1.61 1.26 0.211 438 155 223 55.2 2.33"
_ITERATION_COUNT = 3000
_MAX_UNTIMED_CANDIDATES = 150
_UNTIMED_LOSS = 0.2
_FEW_ROWS_REGULARIZATION = 1.5e-3
_REGULARIZATION = 8e-3
"""L1 regularization toward the initial weights, so that timing noise does not move them."""


class CaseTimings(NamedTuple):
    timed: list[tuple[Candidate, float]]
    untimed: list[Candidate]


class _BatchedCostModel:
    """Evaluates the cost model on many candidates at once."""

    def __init__(self, candidates: Sequence[Candidate], few_rows: bool) -> None:
        self.weights_type = LatencyWeights if few_rows else Weights
        self.model = estimate_latency if few_rows else estimate_cycles
        self.features = CostFeatures(
            *np.array(
                [list(vars(candidate.features).values()) for candidate in candidates]
            ).T.copy()
        )
        blocks = [
            (candidate.plans[0].threads, candidate.plans[0].resident_blocks, candidate.unit_count)
            for candidate in candidates
        ]
        self.threads, self.resident, self.units = np.array(blocks, float).T.copy()

    def __call__(self, weights: Floats) -> Floats:
        return (
            self.model(self.features, self.threads, self.resident, self.weights_type(*weights))
            / self.units
        )


def get_initial_weights(*, few_rows: bool) -> Floats:
    return np.array((_INITIAL_FEW_ROWS_WEIGHTS if few_rows else _INITIAL_WEIGHTS).split(), float)


def fit_weights(cases: Sequence[CaseTimings], *, few_rows: bool) -> tuple[Any, Floats]:
    """Return the fitted weights, and the time of the plan that they select in each case.

    A plan that was not timed counts as slower than the fastest by `_UNTIMED_LOSS`.
    """
    initial_weights = get_initial_weights(few_rows=few_rows)
    regularization = _FEW_ROWS_REGULARIZATION if few_rows else _REGULARIZATION
    candidates = []
    times = []
    case_slices = []
    for timed, untimed in cases:
        competitors = (
            np.argsort(_BatchedCostModel(untimed, few_rows)(initial_weights), stable=True)
            if untimed
            else []
        )
        competitors = [untimed[index] for index in competitors[:_MAX_UNTIMED_CANDIDATES]]
        case_slices.append(slice(len(candidates), len(candidates) + len(timed) + len(competitors)))
        candidates += [*(candidate for candidate, _ in timed), *competitors]
        case_times = [us for _, us in timed]
        times += [*case_times, *[min(case_times) * (1 + _UNTIMED_LOSS)] * len(competitors)]
    costs = _BatchedCostModel(candidates, few_rows)
    times = np.array(times)
    best_times = np.array([times[case_slice].min() for case_slice in case_slices])

    def get_selected_times(weights: Floats) -> Floats:
        candidate_costs = costs(weights)
        return np.array(
            [times[case_slice][candidate_costs[case_slice].argmin()] for case_slice in case_slices]
        )

    def compute_loss(weights: Floats) -> float:
        """The quadratic term penalizes one large slowdown more than several small ones."""
        log_slowdowns = np.log(get_selected_times(weights) / best_times)
        return float(
            (log_slowdowns + 20 * log_slowdowns**2).mean()
            + regularization * np.abs(np.log(weights / initial_weights)).sum()
        )

    rng = np.random.default_rng(0)
    best = initial_weights
    best_loss = compute_loss(initial_weights)
    for _ in range(_ITERATION_COUNT):
        steps = rng.normal(0, rng.choice([0.1, 0.4, 1]), len(initial_weights)) * (
            rng.random(len(initial_weights)) < 0.15
        )
        trial_weights = np.array([float(f"{weight:.3g}") for weight in best * np.exp(steps)])
        if (trial_loss := compute_loss(trial_weights)) < best_loss:
            best = trial_weights
            best_loss = trial_loss
    return costs.weights_type(*best.tolist()), get_selected_times(best)
