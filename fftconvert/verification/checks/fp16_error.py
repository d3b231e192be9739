"""Measures mixed-precision variants of a model on the case that one of them has failed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...graph.io import Model
from ...options import Tolerances
from ...results import Check, Comparison, StageName
from ..metrics import ComparisonResult, Criterion, compare_arrays
from ..runners.model_runner import make_standalone_runner
from .fp16 import ROUNDING_HINT, get_output_tolerances


def list_inaccurate_outputs(check: Check) -> list[Comparison]:
    """Return the comparisons of the outputs that fp16 rounding has moved beyond their tolerance."""
    return [x for x in check.stage(StageName.GRAPH).comparisons if ROUNDING_HINT in x.problem]


def _get_error_ratio(result: Comparison | ComparisonResult) -> float:
    return result.error and (result.error / result.allowed if result.allowed else math.inf)


class Fp16ErrorMeter:
    """`baseline` is the variant of `original` that had `failures` on the feeds in `feeds_path`."""

    def __init__(
        self,
        original: Model,
        baseline: Model,
        feeds_path: Path,
        failures: Sequence[Comparison],
        tolerances: Tolerances,
    ) -> None:
        with np.load(feeds_path) as archive:
            self._feeds = dict(archive)
        self._reference = make_standalone_runner(original).run(self._feeds)
        self._criterion = Criterion(overrides=get_output_tolerances(baseline, tolerances))
        self._limit_factors = {failure.value: 1.0 for failure in failures}
        """By output, how far the check's noise models raised its limit. They are slow to repeat."""
        ratios = self._measure_ratios(baseline)
        for failure in failures:
            if failure.widened and math.isfinite(ratio := ratios[failure.value]):
                self._limit_factors[failure.value] = max(1, ratio / _get_error_ratio(failure))

    def _measure_ratios(self, candidate: Model) -> dict[str, float]:
        runner = replace(make_standalone_runner(candidate), reference=self._reference)
        with np.errstate(over="ignore"):
            run = runner.run(self._feeds)
        if run.error:
            return dict.fromkeys(self._limit_factors, math.inf)
        expected = self._reference.require_outputs()
        return {
            name: _get_error_ratio(
                compare_arrays(expected[name], run.outputs[name], self._criterion)
            )
            / factor
            for name, factor in self._limit_factors.items()
        }

    def measure_error(self, candidate: Model) -> float:
        """Return the largest ratio of error to limit among the outputs that failed."""
        return max(self._measure_ratios(candidate).values())
