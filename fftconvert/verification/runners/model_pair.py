"""The runners of an original and its conversion, or of one region of each."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial

import onnx

from ...graph.plugin_nodes import is_plugin
from ...graph.protos import get_attributes
from ..graph_diff.model_index import ModelIndex
from ..graph_diff.regions import GraphDiff, Region
from ..operators import DENSE_OPERATORS, EXACT_OPERATORS, LONG_SUM_OPERATORS
from ..tolerances import LONG_SUM_MARGIN
from .base import RunResult
from .executor import Executor, PluginFunction
from .model_runner import ModelRunner
from .plugin_evaluator import PluginEvaluator
from .sharing import find_shared_segments


def is_real_inverse(node: onnx.NodeProto) -> bool:
    flags = get_attributes(node) if node.op_type == "DFT" else {}
    return bool(flags.get("inverse") and flags.get("onesided"))


def _get_sum_tolerances(regions: Iterable[Region], index: ModelIndex) -> dict[str, float]:
    """Return the tolerance of each value at which a transform's rounding error enters.

    That includes the operands of a dense or real inverse transform, whose result may cancel.
    """
    tolerances: dict[str, float] = {}
    for region in regions:
        names = [*region.transforms, region.result]
        for node in map(index.producers.__getitem__, region.transforms):
            operands = node.input if node.op_type in DENSE_OPERATORS else []
            names += index.data_values & {*(node.input[:1] if is_real_inverse(node) else operands)}
        tolerances |= {name: region.get_tolerance(name) for name in names}
    return tolerances


def _get_fused_tolerances(regions: Iterable[Region], index: ModelIndex) -> dict[str, float]:
    """Return the tolerance of each value that a fused node may round differently."""
    tolerances = {}
    for region in regions:
        is_fused = any(map(is_plugin, region.converted_nodes))
        for name, tolerance in region.value_tolerances.items() if is_fused else ():
            node = index.producers[name]
            if index.is_float(name) and node.op_type not in EXACT_OPERATORS:
                # A sum of the real and the imaginary part is not long.
                is_long_sum = node.op_type in LONG_SUM_OPERATORS and (
                    (index.get_info(node.input[0]).shape or ())[-1:] != (2,)
                )
                tolerances[name] = tolerance * (LONG_SUM_MARGIN if is_long_sum else 1)
    return tolerances


class ModelPair:
    """Runs the whole models of `diff`, or only `region`. A reference run records `recorded`."""

    def __init__(
        self, diff: GraphDiff, recorded: Iterable[str], region: Region | None = None
    ) -> None:
        self.diff = diff
        self.regions = [region] if region else diff.regions
        self.sum_tolerances = _get_sum_tolerances(self.regions, diff.original)
        self.fused_tolerances = _get_fused_tolerances(self.regions, diff.original)
        inexact = (x for x in self.regions if not diff.basis_errors.keys().isdisjoint(x.transforms))
        self.inexact_sums = _get_sum_tolerances(inexact, diff.original).keys()
        """The keys of `sum_tolerances` in regions with an inexact constant-weight DFT."""
        self._is_whole = region is None

        original = diff.original.model
        converted = diff.converted.model
        if region:
            original = region.extract_model(region.original_nodes, diff.original)
            converted = region.extract_model(region.converted_nodes, diff.converted)
        recorded = frozenset(recorded)
        results = frozenset(region.result for region in self.regions)
        random_values = diff.original.random_values
        stops = results.union(random_values, self.sum_tolerances, self.fused_tolerances)
        shared = find_shared_segments(diff, stops, recorded) if self._is_whole else []
        self.reference_runner = ModelRunner(
            original,
            cache(partial(Executor, original, recorded=recorded, shared=shared)),
            PluginEvaluator(diff.original.model.proto),
            random_values,
            results,
            frozenset(self.sum_tolerances),
            is_cached=lambda segment: segment.has_transform or segment in shared,
            is_recording=True,
        )
        self.converted_runner = ModelRunner(
            converted,
            cache(partial(Executor, converted, shared=shared)),
            PluginEvaluator(diff.converted.model.proto),
            random_values,
            results,
            is_cached=shared.__contains__,
        )

    def make_converted_runner(
        self,
        reference: RunResult,
        run_plugin: PluginFunction | None = None,
        *,
        is_forced: bool = False,
    ) -> ModelRunner:
        """With `is_forced`, the consumers of each region read the result of `reference`."""
        runner = self.converted_runner
        forced = runner.watched_values if is_forced else ()
        run_plugin = run_plugin or runner.run_plugin
        return replace(runner, run_plugin=run_plugin, reference=reference, forced_values=forced)

    def make_noisy_runner(self, reference: RunResult, *, is_forced: bool) -> ModelRunner:
        """Return a runner of the original for a noise model to add its visitor to."""
        # A fused node computes one result from its own value of another, so noise must pass there.
        inner = {name for x in self.regions for name in x.value_tolerances if name != x.result}
        return replace(
            self.reference_runner,
            reference=reference,
            forced_values=self.reference_runner.watched_values - inner if is_forced else (),
            is_recording=not self._is_whole,
        )
