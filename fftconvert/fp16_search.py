"""Chooses the nodes to keep in fp32 after a mixed-precision model has missed its tolerance."""

import glob
import itertools
from collections.abc import Collection
from pathlib import Path

from .graph.io import Model
from .graph.metadata import is_fp16
from .options import Options, parse_keep_fp32
from .passes.heuristics import MAX_FP32_COST, MAX_FP32_PRUNING_STEPS, MAX_FP32_SEARCH_SPLITS
from .progress import Progress
from .results import Check
from .verification.checks.fp16_error import Fp16ErrorMeter, list_inaccurate_outputs
from .verification.checks.request import read_tolerances


def extend_fp32_nodes(
    original: Model, check: Check | None, options: Options, progress: Progress
) -> Options | None:
    """Return `options` with a longer `keep_fp32` that corrects the case on which `check` failed.

    Returns None if the failure is not an output's fp16 error, or if the search finds no such set.
    """
    if not (options.get("fp16") and check and check.saved_inputs) or is_fp16(original.proto):
        return None
    if not (failures := list_inaccurate_outputs(check)):
        return None
    from .passes import mixed_precision  # Deferred: it imports onnxruntime.

    patterns = parse_keep_fp32(options)
    kept = mixed_precision.match_node_names(original, patterns)
    all_costs = mixed_precision.estimate_fp32_costs(original)
    if not (costs := {name: cost for name, cost in all_costs.items() if name not in kept}):
        return None

    def convert_nodes(fp16_names: Collection[str]) -> Model:
        fp32_names = {*kept, *costs}.difference(fp16_names)
        mixed_precision.convert_to_fp16(candidate := original.copy(), fp32_names)
        return candidate

    feeds_path = Path(check.saved_inputs)
    tolerances = read_tolerances(options)
    meter = Fp16ErrorMeter(original, convert_nodes(costs), feeds_path, failures, tolerances)
    steps = itertools.count()

    def measure_error(fp16_names: Collection[str]) -> float:
        step_count = 2 * MAX_FP32_SEARCH_SPLITS + MAX_FP32_PRUNING_STEPS + 1
        progress("Choosing nodes to keep in fp32", min(next(steps), step_count - 1), step_count)
        return meter.measure_error(convert_nodes(fp16_names))

    max_cost = MAX_FP32_COST - (1 - sum(costs.values()))
    if not (names := mixed_precision.search_fp32_nodes(costs, max_cost, measure_error)):
        return None
    feeds_path.unlink()
    return {**options, "keep_fp32": [*patterns, *map(glob.escape, names)]}
