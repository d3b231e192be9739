"""Compares one isolated region on one set of inputs, and tests what that comparison can detect."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...graph.plugin_nodes import is_plugin
from ...options import Tolerances
from ..comparison import ComparedValue, NoiseModel, RunComparison
from ..graph_diff.model_index import find_ancestors
from ..graph_diff.regions import Region
from ..metrics import ComparisonResult, Criterion
from ..noise_models import FixedNoise, RegionNoise
from ..operators import DENSE_OPERATORS
from ..perturbation import Perturbation
from ..runners.base import RunResult, Values
from ..runners.executor import PluginFunction
from ..runners.model_pair import ModelPair
from .inner_stages import (
    InnerStage,
    StageSubstitution,
    find_omitted_elements,
    find_stage_candidates,
    find_uncompared,
)

_FAULT_TO_TOLERANCE_RATIO = 100
_GROSS_FAULT = 1.0


@dataclass(frozen=True)
class TrialResult:
    comparison: RunComparison
    result: ComparisonResult
    stages: list[tuple[InnerStage, ComparisonResult]]
    dismissed_stages: list[tuple[InnerStage, ComparisonResult]]
    """Stages that differ although the region's result does not. They may be false matches."""


@dataclass
class Trial:
    pair: ModelPair
    region: Region
    feeds: Values
    reference: RunResult
    overrides: Tolerances

    @property
    def _fault_size(self) -> float:
        return _FAULT_TO_TOLERANCE_RATIO * max(self.region.tolerance, self.overrides.tolerance or 0)

    def _compare_result(
        self, comparison: RunComparison, noise_model: NoiseModel, *, is_strict: bool = True
    ) -> ComparisonResult:
        criterion = Criterion(self.region.tolerance, self.overrides, is_strict=is_strict)
        results = comparison.compare([ComparedValue(self.region.result, criterion)], noise_model)
        return results[0][1] if results else ComparisonResult()

    def _compare_stage(self, comparison: RunComparison, stage: InnerStage) -> ComparisonResult:
        def select_stage(run: RunResult) -> list[Any]:
            return [stage.result if run is comparison.actual else stage.select_from(run.recorded)]

        criterion = Criterion(max(map(self.region.get_tolerance, stage.sources)), self.overrides)
        value = ComparedValue(stage.name, criterion, select_stage)
        return comparison.compare([value], RegionNoise(self.pair))[0][1]

    @cached_property
    def _unsubstituted_result(self) -> ComparisonResult:
        """The comparison in which each plugin node uses its own stage results."""
        runner = self.pair.make_converted_runner(self.reference)
        comparison = RunComparison(runner, self.feeds, self.reference)
        return self._compare_result(comparison, RegionNoise(self.pair))

    def _is_unsubstituted_within(self, max_limit: float) -> bool:
        result = self._unsubstituted_result
        return not result.problem and result.allowed < max_limit

    def compare_region(
        self, run_plugin: PluginFunction, excluded: frozenset[str] = frozenset()
    ) -> TrialResult:
        """Compare the hidden stages, then the result that follows from the reference's stages.

        The stages named in `excluded` keep their own results.
        """
        recorded = self.reference.recorded
        # The earliest candidate wins a tie, so a product is preferred to its sum with an epsilon.
        candidates = find_stage_candidates(self.region)
        outputs = (name for node in self.region.original_nodes for name in node.output)
        names = [name for name in outputs if name in candidates and name in recorded]
        substitution = StageSubstitution(run_plugin, {x: recorded[x] for x in names}, excluded)
        runner = self.pair.make_converted_runner(self.reference, substitution)
        comparison = RunComparison(runner, self.feeds, self.reference)
        if comparison.actual.error:
            return TrialResult(comparison, ComparisonResult(), [], [])
        stages = [(stage, self._compare_stage(comparison, stage)) for stage in substitution.stages]
        failed = [pair for pair in stages if pair[1].problem]
        if failed and self._is_unsubstituted_within(self._fault_size):
            # Such a stage may only resemble the original's, as where a filter includes a skip.
            retry = self.compare_region(run_plugin, excluded | {stage.name for stage, _ in failed})
            return replace(retry, dismissed_stages=failed + retry.dismissed_stages)
        # An incomplete stage keeps its own imaginary part, so that part keeps its noise.
        substituted = find_omitted_elements((x for x, _ in stages if x.is_complete), recorded)
        result = self._compare_result(comparison, RegionNoise(self.pair, substituted=substituted))
        if result.problem and stages and not failed:
            # The scale of a noisy stage is fitted inexactly, and a node may bypass a stage.
            unreliable = {stage.name for stage, stage_result in stages if stage_result.widened}
            max_limit = math.inf if result.error < self._fault_size / 2 else result.error / 2
            if not unreliable and self._is_unsubstituted_within(max_limit):
                unreliable = {stage.name for stage, _ in stages}
            if unreliable:
                return self.compare_region(run_plugin, excluded | unreliable)
        return TrialResult(comparison, result, stages, [])

    def _inject_fault(
        self, name: str, size: float, noisy_runs: list[RunResult]
    ) -> ComparisonResult:
        """Compare the original with itself, with noise of relative `size` added to `name`."""
        perturbation = Perturbation(np.random.default_rng(0))
        runner = RegionNoise(self.pair).make_runner(self.reference, perturbation, {name: size}, {})
        comparison = RunComparison(runner, self.feeds, self.reference)
        # That noise moves low bins more than a wrong gain does, so the median is ignored.
        return self._compare_result(comparison, FixedNoise(noisy_runs), is_strict=False)

    def _get_fault_size(self, name: str) -> float:
        """A product after a transform may be a weak term, so it gets a gross fault.

        The small fault in the preceding transform then shows that the inputs hide nothing.
        """
        region = self.region
        is_product = self.pair.diff.original.producers[name].op_type in DENSE_OPERATORS
        earlier = find_ancestors(region.original_nodes, [name]) - {name}
        is_weak = is_product and not earlier.isdisjoint(region.transforms)
        return _GROSS_FAULT if is_weak else self._fault_size

    def is_independent_of(self, transform: str) -> bool:
        """Return whether the original's result ignores a `transform` that a fused node hides.

        That holds for `z - z` and `z * 0`. The faults are large enough to open any gate, and a NaN
        from their overflow does not count.
        """
        results = map(partial(self._inject_fault, transform, noisy_runs=[]), (1, 1e3, 1e6, 1e12))
        is_fused = any(map(is_plugin, self.region.converted_nodes))
        return is_fused and not any(x.problem and math.isfinite(x.error) for x in results)

    def find_unverified(
        self, trial: TrialResult, transforms: Collection[str], max_fault_size: float | None
    ) -> set[str]:
        """Return the `transforms` that `trial` did not compare and in which it would miss a fault.

        With `max_fault_size`, a fault of that size must show in the region's result.
        """
        region = self.region
        result = trial.result
        if result.informative and region.transforms == [region.result] and not result.widened:
            return set()
        # A stage is compared up to a scale, which only a result with a low limit can confirm.
        is_scale_confirmed = max_fault_size is None and result.allowed < 10 * self._fault_size
        stages = [stage for stage, x in trial.stages if is_scale_confirmed and not x.widened]
        compared = [name for stage in stages for name in stage.sources]

        def is_detected(name: str) -> bool:
            size = min(self._get_fault_size(name), max_fault_size or math.inf)
            return bool(self._inject_fault(name, size, trial.comparison.noisy_runs).problem)

        uncompared = find_uncompared(region, compared).intersection(transforms)
        return {name for name in uncompared if not (result.informative and is_detected(name))}
