"""The steps of an export: trace, lower to real tensors, translate, verify and write."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from ..errors import UsageError
from ..files import require_distinct_paths, stage_output
from ..graph.io import load_model
from ..options import Tolerances
from ..results import Export
from .axes import get_input_nodes
from .capture import use_tracing_settings
from .failures import translate_errors
from .lowering import RealModule, functionalize_program
from .rules.nodes import BASE_OPSET
from .source import TracedModule, trace_module
from .translation import InterfaceNames, translate_module
from .verification import Verifier


@dataclass(frozen=True)
class ExportOptions:
    input_names: Sequence[str] | None
    output_names: Sequence[str] | None
    opset: int
    tolerances: Tolerances


@contextlib.contextmanager
def _suppress_logging() -> Iterator[None]:
    """PyTorch warns about its own internals, and logs each error that it also raises."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def _override_names(kind: str, overrides: Sequence[str] | None, defaults: list[str]) -> list[str]:
    names = [overrides] if isinstance(overrides, str) else list(overrides or ())
    if len(names) > len(defaults):
        raise UsageError(
            f"There are {len(names)} {kind} names for {len(defaults)} {kind}s: {names}."
        )
    return names + defaults[len(names) :]


def _choose_names(source: TracedModule, options: ExportOptions) -> InterfaceNames:
    parameter_names = [node.name for node in get_input_nodes(source.program)]
    inputs = _override_names("input", options.input_names, parameter_names)
    keys = [f"{key}_out" if key in inputs else key for key in source.get_output_keys()]
    outputs = _override_names("output", options.output_names, keys)
    if not outputs:
        raise UsageError("The module returns no tensor.")
    for name in (names := inputs + outputs):
        if not (name and isinstance(name, str)) or names.count(name) > 1:
            raise UsageError(
                f"Input and output names must be unique nonempty strings, not {name!r}."
            )
    return InterfaceNames(inputs, outputs)


def run_export(
    module: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    path: Path,
    options: ExportOptions,
) -> Export:
    max_opset = onnx.defs.onnx_opset_version()
    if options.opset not in range(BASE_OPSET, max_opset + 1):
        raise UsageError(
            f"opset_version must be {BASE_OPSET} to {max_opset}, not {options.opset!r}."
        )
    if isinstance(module, str | os.PathLike):
        require_distinct_paths({"the output": path}, [Path(module)])
    with stage_output(path) as temporary_path, _suppress_logging(), use_tracing_settings():
        source = trace_module(module, args, kwargs, dynamic_shapes)
        names = _choose_names(source, options)
        with translate_errors("functionalize the module"):
            program = functionalize_program(source.program)
        translation = translate_module(
            RealModule(program), source, names, options.opset, temporary_path
        )
        model = load_model(temporary_path)
        trials = Verifier(source, program, translation, model, options.tolerances).run_trials()
    if sensitive := sorted({name for trial in trials for name in trial.sensitive}):
        error = max(trial.error for trial in trials)
        warnings.warn(
            f"Rounding error dominates {', '.join(sensitive)}, so an error of {error:.2g} was "
            "accepted; the comparison is weak evidence.",
            stacklevel=3,
        )
    return Export(str(path), names.inputs, names.outputs, len(model.proto.graph.node), trials)
