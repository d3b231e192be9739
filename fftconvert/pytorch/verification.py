"""Compares an exported model with its module, and finds the first operator that differs."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ..errors import ConversionError, FFTConvertError, ResultsDiffer
from ..graph.io import Model, load_model
from ..graph.protos import get_opset
from ..options import Tolerances
from ..results import Trial
from ..verification.checks.source_comparison import SourceComparison
from ..verification.runners.segment import RunError
from .axes import Sizes, list_alternative_sizes
from .branches import is_runnable, verify_branches
from .conditions import explain_violation, find_violation, read_conditions
from .failures import format_user_location, translate_errors
from .lowering import RealModule, compute_intermediates, to_pairs
from .source import Reference, TracedModule, is_constant_signal
from .translation import InterfaceNames, Translation, translate_module

_MIN_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 3e-2}
"""For a module that has an input or an output of such a dtype."""


def _to_arrays(names: Sequence[str], tensors: Sequence[Tensor]) -> dict[str, Any]:
    """NumPy has no bf16, and the check runs it as fp32."""
    widened = (x.float() if x.dtype == torch.bfloat16 else x for x in tensors)
    return {name: to_pairs(x).numpy(force=True) for name, x in zip(names, widened, strict=True)}


class Verifier:
    """Compares `model`, the translation of the functional `program`, with the module `source`."""

    def __init__(
        self,
        source: TracedModule,
        program: ExportedProgram,
        translation: Translation,
        model: Model,
        tolerances: Tolerances,
    ) -> None:
        self._source = source
        self._program = program
        self._translation = translation
        self._model = model
        self._tolerances = tolerances
        self._comparison = SourceComparison(model, tolerances)
        self._conditions = [
            *source.path,
            *read_conditions(source.program, source.axes),
            *read_conditions(translation.real_program, source.axes),
        ]

    def run_trials(self) -> list[Trial]:
        """Return one Trial for each compared shape. Raises ResultsDiffer at the first mismatch."""
        return list(map(self._compare_outputs, self._iterate_references()))

    def _iterate_references(self) -> Iterator[Reference]:
        """Yield the example, a second shape, and a shape that violates each condition."""
        source = self._source
        example_sizes = source.example_sizes
        with translate_errors("run the module on the example"):
            # An ONNX model has no state, so the module's second call must equal its first.
            outputs = source.run_module(source.tensors, call_count=2)
        yield Reference(example_sizes, source.tensors, outputs)
        if not source.axes:
            if any(map(is_constant_signal, source.tensors)) and (reference := source.try_run({})):
                yield reference
            return
        references = map(source.try_run, list_alternative_sizes(example_sizes))
        if (reference := next(filter(None, references), None)) is None:
            raise ConversionError(
                "The module ran at no shape but the example's, so its dynamic axes cannot be "
                "checked; make them static, or declare their step, as in 64 * Dim('blocks')."
            )
        yield reference
        compared_sizes = [reference.sizes]
        rejected_sizes: list[Sizes] = []
        violations = (
            find_violation(self._conditions, index, example_sizes)
            for index, condition in enumerate(self._conditions)
            if not any(map(condition.is_violated, compared_sizes))
        )
        for sizes in itertools.chain(violations, verify_branches(source)):
            if sizes and is_runnable(sizes) and sizes not in compared_sizes + rejected_sizes:
                reference = source.try_run(sizes)
                (compared_sizes if reference else rejected_sizes).append(sizes)
                if reference:
                    yield reference

    def _explain_sizes(self, reference: Reference) -> str:
        return explain_violation(self._conditions, self._source.example_sizes, reference.sizes)

    def _compare_outputs(self, reference: Reference) -> Trial:
        names = self._translation.names
        feeds = _to_arrays(names.inputs, reference.inputs)
        shapes = {name: list(array.shape) for name, array in feeds.items()}
        prefix = "At " + ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        if len(reference.outputs) != len(names.outputs):
            raise ResultsDiffer(
                f"{prefix} the module has {len(reference.outputs)} outputs, not "
                f"{len(names.outputs)}.{self._explain_sizes(reference)}"
            )
        expected = _to_arrays(names.outputs, reference.outputs)
        tensors = *reference.inputs, *reference.outputs
        min_tolerance = max(_MIN_TOLERANCES.get(tensor.dtype, 0.0) for tensor in tensors)
        try:
            results = self._comparison.compare_outputs(feeds, expected, min_tolerance)
        except RunError as error:
            origin = self._translation.node_origins.get(error.node, "the exported model")
            cause = self._explain_sizes(reference)
            error_class = ResultsDiffer if cause else ConversionError
            raise error_class(
                f"{prefix}, onnxruntime cannot run {origin}: {error}.{cause}"
            ) from error
        for name, result in results.items():
            if result.problem:
                cause = self._explain_sizes(reference) or self._find_first_difference(reference)
                raise ResultsDiffer(
                    f"{prefix} the export differs from the module, so nothing was written: "
                    f"'{name}' {result.problem}.{cause}"
                )
        sensitive = [name for name, result in results.items() if result.widened]
        return Trial(shapes, max(result.error for result in results.values()), sensitive)

    def _find_first_difference(self, reference: Reference) -> str:
        """Export again with every intermediate as an output, and name the first that differs."""
        with contextlib.suppress(FFTConvertError, RunError):
            values = compute_intermediates(self._program, reference.inputs)
            input_names = [f"in{index}" for index in range(len(reference.inputs))]
            names = InterfaceNames(input_names, [f"{node}/out" for node in values])
            module = RealModule(self._program, list(values))
            path = self._model.base_directory / "intermediates.onnx"
            translate_module(module, self._source, names, get_opset(self._model.proto), path)
            results = SourceComparison(load_model(path), self._tolerances).compare_outputs(
                _to_arrays(names.inputs, reference.inputs),
                _to_arrays(names.outputs, list(values.values())),
            )
            for node, result in zip(values, results.values(), strict=True):
                if result.problem:
                    location = format_user_location(node.meta.get("stack_trace") or "")
                    return f" The first to differ is {node.target}{location}."
            return " Every operator agrees, so the module has state or does what tracing misses."
        return ""
