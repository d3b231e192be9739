"""The kernels check: each plugin node runs on the GPU, on the inputs that it gets in the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from fftconvert_plugins.errors import PLUGIN_ERRORS, NoPlanError
from fftconvert_plugins.ir.interpreter import Array
from fftconvert_plugins.ir.stages import SpectralStage
from fftconvert_plugins.ops import FusedSpectral, OpDefinition

from ...engine.compiled import has_fixed_lengths
from ...graph.plugin_nodes import is_plugin, read_definition
from ...graph.protos import get_display_name
from ...profiles import Profile, has_shape_range
from ...results import StageName
from ..comparison import ComparedValue, RunComparison
from ..graph_diff.model_index import ModelIndex, iterate_inferred_nodes
from ..metrics import ComparisonResult, Criterion
from ..runners.base import RunResult, Values
from ..runners.segment import raise_if_out_of_resources
from ..tolerances import get_type_tolerance
from .comparison_log import ComparisonLog
from .inner_stages import find_hidden_stages, format_stage_name, lower_to_pipeline
from .kernel_noise import KernelNoise
from .request import Request


def run_kernel(definition: OpDefinition, inputs: list[Array], *, lengths_vary: bool) -> list[Array]:
    from fftconvert_plugins.direct import run_on_gpu

    return run_on_gpu(definition, inputs, lengths_vary=lengths_vary)


@dataclass(frozen=True)
class _KernelRunner:
    """Runs a plugin's own `enqueue`. The names of its feeds and outputs are their indices."""

    definition: OpDefinition
    output_types: list[str]
    lengths_vary: bool

    def make_result(self, outputs: Sequence[Array]) -> RunResult:
        rounded = (x.astype(dtype) for x, dtype in zip(outputs, self.output_types, strict=True))
        return RunResult({str(index): x.astype(np.float64) for index, x in enumerate(rounded)})

    def run(self, feeds: Values) -> RunResult:
        outputs = run_kernel(self.definition, list(feeds.values()), lengths_vary=self.lengths_vary)
        return self.make_result(outputs)


class KernelsCheck:
    """A fused node also runs truncated after each transform that a later operation could hide."""

    def __init__(self, converted: ModelIndex, request: Request, profile: Profile) -> None:
        self.log = ComparisonLog(StageName.KERNELS)
        self._converted = converted
        self._overrides = request.tolerances.drop_elementwise_limits()
        self._shapes_vary = has_shape_range(profile)
        nodes = iterate_inferred_nodes(converted.scope)
        self._nodes = {node.outputs[0].name: node for node in nodes if is_plugin(node.proto)}

    @np.errstate(invalid="ignore", over="ignore")
    def _compare_outputs(
        self, definition: OpDefinition, inputs: list[Array], *, lengths_vary: bool
    ) -> list[ComparisonResult]:
        types = definition.infer_output_types(inputs[0].dtype.name)
        runner = _KernelRunner(definition, types, lengths_vary)
        reference = runner.make_result(definition.evaluate(inputs))
        values = [
            ComparedValue(name, Criterion(tolerance, self._overrides, has_elementwise_spread=True))
            for name, tolerance in zip(
                reference.outputs, map(get_type_tolerance, types), strict=True
            )
        ]
        fused = lower_to_pipeline(definition, inputs)
        noise_models = [KernelNoise(fused, runner.make_result)] if fused else []
        comparison = RunComparison(runner, {str(i): x for i, x in enumerate(inputs)}, reference)
        return [result for _, result in comparison.compare(values, *noise_models)]

    def _compare_node(
        self, node: onnx.NodeProto, inputs: list[Any]
    ) -> Iterator[tuple[str, ComparisonResult]]:
        definition, used_input_count = read_definition(node)
        # The CPU runners store bf16 as fp32, so the inputs are cast to their true types.
        types = [self._converted.get_type_name(node.input[0])] * definition.input_count
        if isinstance(definition, FusedSpectral):
            types = [tensor.dtype for tensor in definition.inputs]
        arrays = [array.astype(dtype) for array, dtype in zip(inputs, types, strict=False)]
        is_fixed = has_fixed_lengths(self._nodes[node.output[0]], definition)
        lengths_vary = self._shapes_vary and not is_fixed
        all_inputs = [*arrays, *inputs[len(arrays) : used_input_count]]
        results = self._compare_outputs(definition, all_inputs, lengths_vary=lengths_vary)
        if all(array.size for array in arrays) and (fused := lower_to_pipeline(definition, arrays)):
            for index in find_hidden_stages(fused):
                if isinstance(fused.stages[index], SpectralStage):
                    try:
                        prefix = FusedSpectral(**vars(fused.truncate_after(index)))
                        (result,) = self._compare_outputs(prefix, arrays, lengths_vary=lengths_vary)
                    except NoPlanError:  # The whole node may need only a few bins of the stage.
                        result = ComparisonResult()
                    yield format_stage_name(node.output[0], index), result
        yield from zip(node.output, results, strict=True)

    def observe_node(self, case: str, node: onnx.NodeProto, inputs: list[Any]) -> None:
        try:
            results = list(self._compare_node(node, inputs))
        except PLUGIN_ERRORS as error:
            raise_if_out_of_resources(error)
            return self.log.add_error(error, case, get_display_name(node))
        for name, result in results:
            self.log.add_result(result, name, get_display_name(node), case)
