"""Compares a model with the outputs of the framework that it was exported from."""

from ...graph.io import Model
from ...options import Tolerances
from ..comparison import ComparedValue, RunComparison
from ..metrics import ComparisonResult, Criterion
from ..noise_models import LayerNoise
from ..runners.base import RunResult, Values
from ..runners.model_runner import make_standalone_runner

_CROSS_FRAMEWORK_TOLERANCE = 1e-4
"""Two frameworks round every layer differently, not only the transforms."""


class SourceComparison:
    """If `model` is a conversion, `original` shows how much it may amplify rounding errors."""

    def __init__(self, model: Model, tolerances: Tolerances, original: Model | None = None) -> None:
        self._tolerances = tolerances
        self._runner = make_standalone_runner(model)
        self._noise = LayerNoise(make_standalone_runner(original) if original else self._runner)

    def compare_outputs(
        self, feeds: Values, expected: Values, min_tolerance: float = 0
    ) -> dict[str, ComparisonResult]:
        """Return a result for each `expected` output. Raises RunError if the model cannot run."""
        comparison = RunComparison(self._runner, feeds, RunResult(dict(expected)))
        comparison.actual.require_outputs()
        criterion = Criterion(max(_CROSS_FRAMEWORK_TOLERANCE, min_tolerance), self._tolerances)
        values = [ComparedValue(name, criterion) for name in expected]
        return dict(comparison.compare(values, self._noise))
