"""Compares a mixed-precision model with its fp32 original, and finds the first overflow."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from ...graph.io import Model
from ...graph.metadata import FP16_SUFFIX, is_fp16
from ...graph.protos import get_display_name, iterate_nodes
from ...options import Tolerances
from ..comparison import ComparedValue, Results, RunComparison
from ..metrics import Criterion, make_failure
from ..noise_models import LayerNoise, make_slack_noise
from ..runners.base import RunResult, Values
from ..runners.model_runner import ModelRunner, make_standalone_runner
from .comparison_log import ComparisonLog

ROUNDING_HINT = "the cause is rounding in the fp16 nodes before it, which --keep-fp32 can exclude"
_MAX_FP16 = float(np.finfo(np.float16).max)
_MAX_MASK_VALUE = -1e9
"""A lower value already represents minus infinity, as in an attention mask."""


def get_output_tolerances(converted: Model, requested: Tolerances) -> Tolerances:
    """The outputs of a mixed-precision model get 1e-2 in L2 and 1e-1 at the peak."""
    if requested.is_elementwise or not is_fp16(converted.proto):
        return requested
    return Tolerances(1e-2 if requested.tolerance is None else requested.tolerance, peak_factor=10)


def _find_overflow(original: ModelRunner, feeds: Values, fp16_counts: Counter[str]) -> Results:
    """Report the first value that has more non-finite elements in `fp16_counts` than in fp32."""
    fp32_counts = Counter[str]()
    peaks: dict[str, float] = {}

    def measure_value(name: str, value: Any) -> Any:
        if name in fp16_counts:
            is_regular = np.isfinite(value) & (value > _MAX_MASK_VALUE)
            fp32_counts[name] += int(np.count_nonzero(~is_regular))
            peaks[name] = float(np.abs(value[is_regular]).max(initial=peaks.get(name, 0)))
        return value

    original.with_visitor(measure_value, fp16_counts).run(feeds)
    for name, count in fp16_counts.items():
        if name in peaks and count > fp32_counts[name]:
            problem = "is not finite in half precision, where its operands are rounded"
            if peaks[name] >= _MAX_FP16:
                limit = f"it reaches {peaks[name]:.3g}, and fp16 ends at {_MAX_FP16:.0f}"
                problem = f"overflows in half precision: {limit}"
            hint = "name it and the nodes with the same range in --keep-fp32"
            return [(name, make_failure(f"{problem}; {hint}"))]
    return []


class Fp16Check:
    def __init__(self, original: Model, converted: Model, tolerances: Tolerances) -> None:
        self._original = make_standalone_runner(original)
        self._converted = make_standalone_runner(converted)
        self._criterion = Criterion(overrides=tolerances)
        self._first_rms: dict[str, float] = {}
        """The RMS of each output in the first case, which is noise or the user's input."""
        nodes = iterate_nodes(original.proto.graph)
        self._node_names = {name: get_display_name(node) for node in nodes for name in node.output}

    def _get_slacks(self, outputs: Values) -> dict[str, float]:
        """An output that cancels, as for an out-of-band tone, keeps the first case's tolerance."""
        slacks = {}
        for name, value in outputs.items():
            if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size:
                energy = np.square(value[np.isfinite(value)], dtype=float).sum()
                rms = float(np.sqrt(energy / value.size))
                deficit = max(self._first_rms.setdefault(name, rms) - rms, 0)
                slacks[name] = deficit * (self._criterion.overrides.tolerance or 0)
        return slacks

    def compare_case(
        self, case: str, feeds: Values, random_source: RunResult, log: ComparisonLog
    ) -> dict[str, Any]:
        """Return the fp32 original's outputs. Every run takes `random_source`'s random numbers."""
        draws = RunResult(watched=random_source.watched)
        original = replace(self._original, reference=draws)
        reference = RunResult(original.run(feeds).require_outputs())
        counts = Counter[str]()

        def count_nonfinite(name: str, value: Any) -> Any:
            is_fp16 = getattr(value, "dtype", None) == np.float16
            if is_fp16 and (count := np.count_nonzero(~np.isfinite(value))):
                counts[name.removesuffix(FP16_SUFFIX)] += int(count)
            return value

        converted = replace(self._converted, reference=draws, visitor=count_nonfinite)
        with np.errstate(over="ignore"):
            comparison = RunComparison(converted, feeds, reference)
        if error := comparison.actual.error:
            results = [(error.node or "?", make_failure(f"cannot run in half precision: {error}"))]
        elif not (results := _find_overflow(original, feeds, counts) if counts else []):
            values = [ComparedValue(name, self._criterion) for name in reference.outputs]
            slack = make_slack_noise(reference, self._get_slacks(reference.outputs))
            results = [
                (name, replace(x, problem=x.problem and f"{x.problem}; {ROUNDING_HINT}"))
                for name, x in comparison.compare(values, slack, LayerNoise(original))
            ]
        for name, result in results:
            node = self._node_names.get(name, name)
            log.add_result(result, name, node, case, is_output=name in reference.outputs)
        return reference.outputs
