"""The one comparison of all checks: a `Runner` against a reference run, under a `NoiseModel`."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .metrics import ComparisonResult, Criterion, compare_arrays, make_failure
from .runners.base import Runner, RunResult, Values

type Results = list[tuple[str, ComparisonResult]]


class NoiseModel(Protocol):
    def generate_runs(self, feeds: Values, reference: RunResult) -> Iterable[RunResult]:
        """Repeat `reference` with rounding errors that a correct implementation may make."""


@dataclass(frozen=True)
class ComparedValue:
    name: str
    criterion: Criterion
    select: Callable[[RunResult], Sequence[Any]] | None = None
    """Returns the value from a run, once for each loop iteration. The default is an output."""

    def get_iterations(self, run: RunResult) -> Sequence[Any]:
        if self.select:
            return self.select(run)
        return [run.outputs[self.name]] if self.name in run.outputs else []


def has_failure(results: Results) -> bool:
    return any(result.problem for _, result in results)


class RunComparison:
    """Runs `runner` once on `feeds`, and compares its values with those of `reference`."""

    def __init__(self, runner: Runner, feeds: Values, reference: RunResult) -> None:
        self._feeds = feeds
        self._reference = reference
        self.actual = runner.run(feeds)
        self.noisy_runs: list[RunResult] = []
        """The runs that the latest call of `compare` needed."""

    def _compare_value(self, value: ComparedValue) -> Iterator[ComparisonResult]:
        expected = value.get_iterations(self._reference)
        actual = value.get_iterations(self.actual)
        if len(actual) != len(expected) and not self.actual.error:
            mismatch = f"is computed {len(actual)} times, not {len(expected)}"
            yield make_failure(mismatch if actual or value.select else "is missing")
        noisy = [value.get_iterations(run) for run in self.noisy_runs]
        for index, pair in enumerate(zip(expected, actual, strict=False)):
            noisy_values = [iterations[index] for iterations in noisy if index < len(iterations)]
            yield compare_arrays(*pair, value.criterion, noisy_values)

    def compare(self, values: Iterable[ComparedValue], *noise_models: NoiseModel) -> Results:
        """Return a result for each of `values` and each of its iterations.

        A noisy run can only raise a limit, so `noise_models` are sampled only while a value fails.
        """
        self.noisy_runs = []
        results = [(value, list(self._compare_value(value))) for value in values]
        noisy_runs = itertools.chain.from_iterable(
            model.generate_runs(self._feeds, self._reference) for model in noise_models
        )
        while failed := [pair for pair in results if any(result.problem for result in pair[1])]:
            if not (run := next(noisy_runs, None)):
                break
            self.noisy_runs.append(run)
            for value, iterations in failed:
                iterations[:] = self._compare_value(value)
        return [(value.name, result) for value, iterations in results for result in iterations]
