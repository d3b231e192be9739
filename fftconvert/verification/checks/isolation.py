"""Compares each region in isolation, on inputs that can expose a fault.

The inputs of a model may skip a branch, or reach a transform as zeros. So each region is extracted
from both models and fed noise. A transform is verified only if a fault injected into the
original's transform fails the same comparison.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from ...graph.dims import evaluate_dim
from ...graph.ir import Array, ValueInfo
from ...graph.shape_inference.propagation import infer_shapes
from ..graph_diff.model_index import collect_value_infos, find_ancestors
from ..graph_diff.regions import GraphDiff, Region
from ..inputs.generator import Shapes, get_runtime_dtype
from ..inputs.probes import ProbeGenerator, get_sample_cost
from ..metrics import ComparisonResult
from ..runners.base import RunResult, Values
from ..runners.executor import PluginFunction
from ..runners.model_pair import ModelPair
from .comparison_log import ComparisonLog
from .inner_stages import find_stage_candidates
from .request import Request
from .trial import Trial

_DUMMY_EXTENTS = 16, 64, 1000, 4096, 16000
_MAX_DUMMY_SIZE = 1 << 24
_MAX_TRIAL_COUNT = 12
_BYPASS_GAIN = 1e-9


def _make_dummy_input(info: ValueInfo | None, extent: int) -> Array | None:
    """Return a value that fits `info`, with `extent` for every symbol."""
    if not (info and info.dtype) or info.shape is None:
        return None
    shape = [evaluate_dim(dim, extent) for dim in info.shape]
    if min(shape, default=1) < 1 or math.prod(shape) > _MAX_DUMMY_SIZE:
        return None
    if info.elements is None:
        return np.ones(shape, get_runtime_dtype(info.dtype))
    elements = [evaluate_dim(dim, extent) for dim in info.elements.flat]
    return np.reshape(elements, shape).astype(get_runtime_dtype(info.dtype))


def _generate_variants(sample: Values, seed: int, transformed: Collection[str]) -> Iterator[Values]:
    """Yield feeds with the shapes of `sample`, those most likely to expose a fault first."""
    rng = np.random.default_rng(seed)
    noise = {
        name: np.asarray(rng.standard_normal(value.shape, np.float32), value.dtype)
        for name, value in sample.items()
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim
    }
    yield {**sample, **noise}
    if bypassing := noise.keys() - transformed:  # These may dominate a weak transform.
        yield {**sample, **noise, **{name: noise[name] * _BYPASS_GAIN for name in bypassing}}
    yield {**sample, **{name: np.abs(value) for name, value in noise.items()}}  # For Sqrt and Log.
    yield sample
    for gain in (1e3, 1e-3):  # For a threshold or a saturating operator.
        yield {**sample, **{name: value * gain for name, value in noise.items()}}


@dataclass
class _RegionState:
    region: Region
    unverified_transforms: set[str]
    is_verified: bool = False
    probe_sample: Values | None = None
    """The source values whose shapes the probes take."""
    suspect_stage: tuple[ComparisonResult, str, str] | None = None
    """The result, name and case of a stage that differed although the region's result did not.

    It is reported unless a trial shows that an error of that size would have reached the result.
    """


class IsolationCheck:
    """`make_evaluator` returns, for the name of a case, what evaluates its plugin nodes."""

    def __init__(
        self,
        diff: GraphDiff,
        request: Request,
        log: ComparisonLog,
        make_evaluator: Callable[[str], PluginFunction],
    ) -> None:
        self._diff = diff
        self._overrides = request.tolerances.drop_elementwise_limits()
        self._seed = request.seed
        self._log = log
        self._make_evaluator = make_evaluator
        self._outputs = {value.name for value in diff.original.graphs[0].output}
        self._states = [_RegionState(region, set(region.transforms)) for region in diff.regions]
        self.has_run = False

    @property
    def unverified_regions(self) -> list[Region]:
        return [state.region for state in self._states if not state.is_verified]

    def _find_verified_elsewhere(self, region: Region) -> set[str]:
        """Return the transforms of the verified regions whose converted nodes `region` includes.

        The mean of a clip shows little of its transform, but the normalized clip shows all of it.
        """
        return {
            name
            for other in (state.region for state in self._states if state.is_verified)
            if all(node in region.converted_nodes for node in other.converted_nodes)
            for name in other.transforms
        }

    def _run_trial(self, state: _RegionState, trial: Trial, probe_name: str = "") -> None:
        """Log the comparisons of `trial`, and mark the transforms that it verifies."""
        region = state.region
        case = f"{probe_name or 'noise'} into '{region.result}' alone"
        # GPU kernels run in fp32, so the observer does not receive the extreme values of probes.
        run_plugin = trial.pair.converted_runner.run_plugin
        outcome = trial.compare_region(run_plugin if probe_name else self._make_evaluator(case))
        if error := outcome.comparison.actual.error:
            return self._log.add_error(error, case)
        # On inputs that give a constant result, as dummy inputs may, stages match by chance.
        is_reliable = outcome.result.informative and not probe_name
        if outcome.dismissed_stages and is_reliable and not state.suspect_stage:
            stage, result = outcome.dismissed_stages[0]
            state.suspect_stage = result, stage.name, case
            state.is_verified = False
            ancestors = find_ancestors(region.original_nodes, stage.sources)
            state.unverified_transforms |= ancestors.intersection(region.transforms)
        has_failed = bool(outcome.result.problem)
        # The summary of a passing check includes a probe only if it is needed as evidence.
        if has_failed or not (probe_name and state.is_verified):
            for stage, result in outcome.stages:
                if has_failed or not (probe_name and result.problem):
                    self._log.add_result(result, stage.name, region.node_name, case)
            is_output = region.result in self._outputs
            self._log.add_result(
                outcome.result, region.result, region.node_name, case, is_output=is_output
            )
        if not (state.is_verified or has_failed or any(x.problem for _, x in outcome.stages)):
            transforms = state.unverified_transforms - self._find_verified_elsewhere(region)
            max_fault_size = state.suspect_stage[0].error if state.suspect_stage else None
            state.unverified_transforms = trial.find_unverified(outcome, transforms, max_fault_size)
            state.is_verified = not state.unverified_transforms

    def _verify_region(self, state: _RegionState, samples: Iterable[Values]) -> None:
        self.has_run = True
        region = state.region
        pair = ModelPair(self._diff, find_stage_candidates(region), region)
        transformed = find_ancestors(region.original_nodes, region.transforms)
        trial_count = 0
        for feeds in (x for y in samples for x in _generate_variants(y, self._seed, transformed)):
            if self._log.first_failure or trial_count == _MAX_TRIAL_COUNT:
                return
            if (reference := pair.reference_runner.run(feeds)).is_usable:
                trial_count += 1
                state.probe_sample = feeds if state.probe_sample is None else state.probe_sample
                self._run_trial(state, Trial(pair, region, feeds, reference, self._overrides))
                if state.is_verified:
                    return

    def verify_reached_regions(self, reference: RunResult) -> None:
        """Use the source shapes of `reference`. Hidden stages are compared at every shape."""
        for state in self._states:
            region = state.region
            if not reference.watched.get(region.result):
                continue
            sample = {x: reference.recorded[x] for x in region.sources if x in reference.recorded}
            if reference.is_usable:
                state.probe_sample = min(state.probe_sample or sample, sample, key=get_sample_cost)
            if not region.transforms:
                state.is_verified = True
            elif not state.is_verified or find_stage_candidates(region):
                self._verify_region(state, [sample])

    def verify_remaining_regions(self, all_shapes: list[Shapes]) -> None:
        """Infer the source shapes from each of `all_shapes` of the model's inputs in turn."""
        model = self._diff.original.model
        get_infos = cache(lambda index: collect_value_infos(infer_shapes(model, all_shapes[index])))

        def generate_samples(region: Region) -> Iterator[Values]:
            seen = set()
            for infos in map(get_infos, range(len(all_shapes))):
                for extent in _DUMMY_EXTENTS:
                    feeds = {x: _make_dummy_input(infos.get(x), extent) for x in region.sources}
                    key = tuple((x.shape, x.flat[0]) for x in feeds.values() if x is not None)
                    if len(key) == len(feeds) and key not in seen:
                        seen.add(key)
                        yield feeds

        for state in self._states:
            if not state.is_verified:
                self._verify_region(state, generate_samples(state.region))

    def _probe_region(self, state: _RegionState, sample: Values) -> None:
        region = state.region
        values = {name for node in region.original_nodes for name in (*node.input, *node.output)}
        pair = ModelPair(self._diff, values - {""}, region)
        irrelevant: set[str] | None = None
        runner = pair.reference_runner
        for probe in ProbeGenerator(region, self._diff.original, runner, sample, self._seed):
            trial = Trial(pair, region, probe.feeds, probe.reference, self._overrides)
            self._run_trial(state, trial, probe.name)
            if self._log.first_failure:
                return
            if not state.is_verified:
                transforms = state.unverified_transforms if irrelevant is None else irrelevant
                irrelevant = set(filter(trial.is_independent_of, transforms))
        state.is_verified |= irrelevant is not None and irrelevant >= state.unverified_transforms
        if state.suspect_stage and not state.is_verified:
            result, name, case = state.suspect_stage
            self._log.add_result(result, name, region.node_name, case)

    def probe_regions(self) -> None:
        """Compare each region on inputs that make its constants and comparisons matter."""
        for state in self._states:
            if state.probe_sample is not None and not self._log.first_failure:
                self._probe_region(state, state.probe_sample)
