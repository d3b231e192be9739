"""The engine check: the whole converted model runs on the GPU, as one engine or partitioned."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, override

import numpy as np

from fftconvert_plugins.errors import PLUGIN_ERRORS

from ...errors import FFTConvertError, MissingRequirement
from ...graph.metadata import read_metadata
from ...graph.protos import GENERATED_PREFIX
from ...options import Precision, TargetName, Tolerances
from ...results import Stage, StageName, Status
from ..comparison import ComparedValue, RunComparison
from ..metrics import Criterion
from ..noise_models import RegionNoise, Tf32Noise
from ..operators import DENSE_OPERATORS, LONG_SUM_OPERATORS
from ..runners.base import RunResult, Values
from ..runners.model_pair import ModelPair
from ..runners.segment import raise_if_out_of_resources
from ..streaming.drift import DriftCheck
from ..tolerances import LONG_SUM_MARGIN, TF32_TOLERANCE
from .build import is_unrelated_refusal
from .comparison_log import ComparisonLog

_TF32_OPERATORS = {*DENSE_OPERATORS, "LSTM", "GRU", "RNN", "Attention"}


@dataclass(frozen=True)
class _EngineRunner:
    """Runs `engine`, which has `inputs` and `run`, and gives its outputs `reference`'s types."""

    engine: Any
    reference: RunResult

    def run(self, feeds: Values) -> RunResult:
        outputs = self.engine.run({x: feeds[x] for x in self.engine.inputs if x in feeds})
        for name in outputs.keys() & self.reference.outputs:
            dtype = self.reference.outputs[name].dtype
            if self.reference.outputs[name].ndim == 0 and outputs[name].shape == (1,):
                outputs[name] = outputs[name].reshape(())  # A package has no scalars.
            # The CPU runners store bf16 as fp32, and TensorRT stores fp64 as fp32.
            if outputs[name].dtype.name == "bfloat16" or dtype == np.float64:
                outputs[name] = outputs[name].astype(dtype)
        return RunResult(outputs)


class EngineCheck:
    """Compares the outputs of the engine that `load_engine` returns with the original's."""

    def __init__(
        self, load_engine: Callable[[], Any], pair: ModelPair, tolerances: Tolerances
    ) -> None:
        self.log = ComparisonLog(StageName.ENGINE)
        self._load_engine = cache(load_engine)
        self._pair = pair
        self._overrides = tolerances
        converted = pair.diff.converted
        metadata = read_metadata(converted.model.proto)
        nodes = [node for node in converted.nodes if not node.name.startswith(GENERATED_PREFIX)]
        emitted_types = {x.op_type for x in converted.nodes if x.name.startswith(GENERATED_PREFIX)}
        if metadata.get("target") != TargetName.NATIVE and emitted_types & _TF32_OPERATORS:
            # Outside the native target, an emitted product is the original's in another layout.
            nodes = pair.diff.original.nodes
        # The original's products run in TF32, and its sums in another order. The native target
        # splits its products to keep the accuracy of fp32, unless the precision is "fast".
        products = {node.output[0] for node in nodes if node.op_type in _TF32_OPERATORS}
        self._tf32_noise = Tf32Noise(pair.diff.original, products)
        self._long_sums = [node.output[0] for node in nodes if node.op_type in LONG_SUM_OPERATORS]
        self._fast_tolerance = TF32_TOLERANCE * (metadata.get("precision") == Precision.FAST)

    def _report_error(self, error: Exception, case: str) -> None:
        self.log.add_error(error, case, "engine")

    def compare_case(self, case: str, feeds: Values, reference: RunResult) -> None:
        try:
            runner = _EngineRunner(self._load_engine(), reference)
            comparison = RunComparison(runner, feeds, reference)
        except (FFTConvertError, *PLUGIN_ERRORS) as error:
            raise_if_out_of_resources(error)
            return self._report_error(error, case)
        diff = self._pair.diff
        products = self._tf32_noise.products
        tolerances = {name: diff.get_output_tolerance(name) for name in reference.outputs}
        transform_tolerance = max(self._fast_tolerance, *tolerances.values())
        min_tolerance = max(self._fast_tolerance, TF32_TOLERANCE * bool(products))
        extra_tolerances = dict.fromkeys(self._long_sums, LONG_SUM_MARGIN * transform_tolerance)
        extra_tolerances |= dict.fromkeys(products, max(transform_tolerance, min_tolerance))
        values = [
            ComparedValue(name, Criterion(max(min_tolerance, tolerance), self._overrides))
            for name, tolerance in tolerances.items()
        ]
        noise = RegionNoise(self._pair, transform_tolerance, extra_tolerances)
        for name, result in comparison.compare(values, noise, self._tf32_noise):
            self.log.add_result(result, name, diff.get_responsible_node(name), case, is_output=True)

    def compare_stream(self, drift: DriftCheck) -> None:
        min_tolerance = max(self._fast_tolerance, TF32_TOLERANCE * bool(self._tf32_noise.products))
        runner = _EngineRunner(self._load_engine(), drift.step_types)
        drift.compare_runner(runner, self.log, min_tolerance)


class PartitionedCheck(EngineCheck):
    """The second half of the kernels stage, for a TensorRT that cannot run plugins in an engine."""

    skip_reason = ""

    @override
    def _report_error(self, error: Exception, case: str) -> None:
        if is_unrelated_refusal(error) or isinstance(error, MissingRequirement):
            self.skip_reason = str(error).rstrip(".")
        else:
            super()._report_error(error, case)

    @override
    def compare_case(self, case: str, feeds: Values, reference: RunResult) -> None:
        if not self.skip_reason:
            super().compare_case(case, feeds, reference)

    @override
    def compare_stream(self, drift: DriftCheck) -> None:
        if not self.skip_reason:
            super().compare_stream(drift)

    def merge_into(self, kernels: Stage) -> Stage:
        stage = self.log.build_stage()
        merged = replace(kernels, comparisons=kernels.comparisons + stage.comparisons)
        if kernels.status is Status.FAILED:
            return merged
        if stage.status is Status.FAILED:
            return replace(merged, status=Status.FAILED, detail=f"as a chain, {stage.detail}")
        label = "not run as a chain" if self.skip_reason else "the whole as a chain"
        detail = f"{kernels.detail}; {label}: {self.skip_reason or stage.detail}"
        return replace(merged, detail=detail)
