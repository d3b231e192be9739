"""The graph check: on the CPU, the converted model computes what the original does."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from ...graph.io import Model
from ...graph.metadata import read_metadata
from ...results import Stage, StageName, Status
from ..comparison import ComparedValue, Results, RunComparison, has_failure
from ..inputs.scheduler import CaseScheduler, ReferenceCase
from ..metrics import Criterion, get_finite_peak
from ..noise_models import RegionNoise, make_slack_noise
from ..runners.base import RunResult, Values
from ..runners.executor import PluginFunction
from ..runners.model_pair import ModelPair
from .comparison_log import ComparisonLog, is_conclusive
from .fp16 import Fp16Check, get_output_tolerances
from .interface import find_interface_changes
from .isolation import IsolationCheck
from .request import Request
from .source_comparison import SourceComparison

type PluginObserver = Callable[[str, onnx.NodeProto, list[Any]], None]
"""Receives the name of a case, a plugin node, and the inputs of that node."""

_MAX_BASIS_ERROR_GAIN = 10


def _select_watched(name: str, run: RunResult) -> list[Any]:
    return run.watched.get(name, [])


class GraphCheck:
    """With `is_fp16`, the original in `pair` is a mixed-precision copy of `original`.

    The regions are then compared with that copy, and the outputs with `original`.
    """

    def __init__(
        self,
        original: Model,
        converted: Model,
        pair: ModelPair,
        request: Request,
        observer: PluginObserver | None,
        *,
        is_fp16: bool,
    ) -> None:
        self.log = ComparisonLog(StageName.GRAPH)
        self._pair = pair
        self._diff = pair.diff
        self._request = request
        self._observer = observer
        is_lifted = read_metadata(converted.proto).get("lift_float32_bases") == "1"
        self._limits_basis_error = not (request.accepts_inexact_bases or is_lifted)
        self._first_peaks: dict[str, float] = {}
        tolerances = get_output_tolerances(converted, request.tolerances)
        self._fp16_check = Fp16Check(original, converted, tolerances) if is_fp16 else None
        self._compare_source = partial(SourceComparison, converted, tolerances, original)
        self.isolation = IsolationCheck(pair.diff, request, self.log, self._make_plugin_function)

    def _make_plugin_function(self, case: str) -> PluginFunction:
        def run_plugin(node: onnx.NodeProto, inputs: list[Any]) -> list[Any]:
            outputs = self._pair.converted_runner.run_plugin(node, inputs)
            if self._observer:
                self._observer(case, node, inputs)
            return outputs

        return run_plugin

    def _get_basis_slacks(self, outputs: Values) -> dict[str, float]:
        """Return how far a harmless consumer of an inexact basis may move each of `outputs`.

        That is relative to an output's peak, or to its peak in the first case if that is higher:
        the response to an out-of-band signal consists of basis error.
        """
        slacks = {}
        for name, value in outputs.items() if self._limits_basis_error else ():
            error = self._diff.get_upstream_basis_error(name)
            if error and isinstance(value, np.ndarray) and value.dtype.kind == "f":
                peak = get_finite_peak(value)
                peak = max(peak, self._first_peaks.setdefault(name, peak))
                slacks[name] = _MAX_BASIS_ERROR_GAIN * error * peak
        return slacks

    def _list_outputs(self, reference: RunResult, *, keeps_nonfinite: bool) -> list[ComparedValue]:
        criterion = Criterion(overrides=self._request.tolerances, keeps_nonfinite=keeps_nonfinite)
        return [
            ComparedValue(name, replace(criterion, tolerance=self._diff.get_output_tolerance(name)))
            for name in reference.outputs
        ]

    def _compare_models(self, case: str, feeds: Values, reference: RunResult) -> None:
        """Compare the region results and the outputs. If any differs, separate the two causes.

        A forced run gives each region the reference's values, so only its own error counts. The
        outputs of the free run may then deviate as far as rounding noise moves the reference.
        """
        pair = self._pair
        overrides = self._request.tolerances.drop_elementwise_limits()
        criteria = {x.result: Criterion(x.tolerance, overrides) for x in pair.regions}
        names = (name for name in reference.watched if name in criteria)
        regions = [ComparedValue(x, criteria[x], partial(_select_watched, x)) for x in names]
        outputs = self._list_outputs(reference, keeps_nonfinite=True)
        slack = make_slack_noise(reference, self._get_basis_slacks(reference.outputs))
        runner = pair.make_converted_runner(reference, self._make_plugin_function(case))
        forced = free = RunComparison(runner, feeds, reference)
        results: Results = free.compare([*regions, *outputs])
        if has_failure(results):
            runner = pair.make_converted_runner(reference, is_forced=True)
            forced = RunComparison(runner, feeds, reference)
            results = forced.compare(regions, RegionNoise(pair, is_forced=True))
            # The forced outputs equal the reference's unless a node outside the regions differs.
            unchanged = forced.compare(self._list_outputs(reference, keeps_nonfinite=False))
            if has_failure(results) or has_failure(unchanged):
                results += unchanged
            else:
                is_limited = self._limits_basis_error
                noise = RegionNoise(pair, keeps_silence=True, ignores_basis_error=is_limited)
                results += free.compare(outputs, slack, noise)
        for name, result in results:
            if name not in self._diff.original.random_values:
                node = self._diff.get_responsible_node(name)
                self.log.add_result(result, name, node, case, is_output=name in reference.outputs)
        if error := forced.actual.error or free.actual.error:
            self.log.add_error(error, case)

    def _compare_expected(self, feeds: Values) -> None:
        user_data = self._request.user_data
        min_tolerance = max(map(self._diff.get_output_tolerance, user_data.expected))
        results = self._compare_source().compare_outputs(feeds, user_data.expected, min_tolerance)
        hint = "; the conversion matches the original, so suspect the export or the file"
        case = f"against {user_data.expected_source}"
        for name, result in results.items():
            result = replace(result, problem=result.problem and result.problem + hint)
            self.log.add_result(result, f"{name} (expected)", name, case, is_output=True)

    def compare_case(self, case: ReferenceCase) -> dict[str, Any] | None:
        """Return the outputs that an engine should give, or None if the fp16 comparison failed."""
        reference = case.reference
        outputs = reference.outputs
        if self._fp16_check:  # This comes first, because an overflow invalidates everything else.
            outputs = self._fp16_check.compare_case(case.case.name, case.feeds, reference, self.log)
            if self.log.first_failure:
                return None
            reference = replace(reference, outputs={})
        self._compare_models(case.case.name, case.feeds, reference)
        if self._request.user_data.expected and not self.log.first_failure:
            self._compare_expected(case.feeds)
        return outputs

    def build_stage(self, scheduler: CaseScheduler) -> Stage:
        stage = self.log.build_stage()
        if stage.status is Status.FAILED:
            return stage
        if change := next(find_interface_changes(self._diff.original, self._diff.converted), None):
            return replace(stage, status=Status.FAILED, detail=f"the interface differs: {change}")
        if self._fp16_check and not scheduler.can_run_whole_model:
            detail = "half precision shows only in a run of the whole model; give --inputs"
            return replace(stage, status=Status.SKIPPED, detail=detail)
        nodes = [x.node_name for x in self.isolation.unverified_regions if x.transforms]
        if nodes and stage.status is Status.PASSED:
            detail = f"no data was found that would show a fault in node '{nodes[0]}'"
            return replace(stage, status=Status.SKIPPED, detail=f"{detail}; give --inputs")
        return stage

    def collect_notes(self, scheduler: CaseScheduler, stage: Stage) -> list[str]:
        notes = scheduler.notes + [
            f"The float32 weights of node '{self._diff.get_responsible_node(name)}' miss a true "
            f"transform by about {error:.0e} of their peak, and the check allows for that."
            for name, error in self._diff.float32_basis_errors.items()
        ]
        for region in self.isolation.unverified_regions if stage.status is Status.PASSED else ():
            notes.append(f"Node '{region.node_name}' differs, and no input reached it.")
        for comparison in stage.comparisons if scheduler.can_run_whole_model else ():
            if comparison.is_output and comparison.passed and not is_conclusive(comparison):
                notes.append(
                    f"The model amplifies rounding in '{comparison.value}', "
                    "so the verdict rests on its transforms' own results."
                    if comparison.informative
                    else f"The output '{comparison.value}' was constant or not finite in every "
                    "case, so it is no evidence."
                )
        return list(dict.fromkeys(notes))
