"""Refuses outputs that would overwrite a command's input or an unrelated file."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import onnx

from .engine.record import get_record_path, get_timing_cache_path
from .errors import UsageError
from .files import get_data_path, require_distinct_paths
from .graph.io import Model, ModelSource, read_proto
from .graph.protos import iterate_tensors


def list_model_files(source: ModelSource, model: Model) -> list[Path]:
    """Returns the files that `model` was loaded from."""
    return (
        [Path(source)] if isinstance(source, str | os.PathLike) else []
    ) + model.list_data_files()


def list_weight_files(model: Path) -> list[Path]:
    """Returns the external data files that `model` refers to, even if it is otherwise invalid."""
    proto = onnx.ModelProto()
    with contextlib.suppress(UsageError):
        proto = read_proto(model) if model.is_file() else proto
    entries = (entry for tensor in iterate_tensors(proto) for entry in tensor.external_data)
    locations = {str(entry.value) for entry in entries if entry.key == "location"}
    return [model.parent / location for location in locations if "\0" not in location]


def require_safe_model_outputs(
    model: Model, inputs: list[Path], *, output: Path | None = None, engine: Path | None = None
) -> None:
    """Checks the paths `output` and `engine`, and the sidecar files of both."""
    data = (
        get_data_path(output) if output and output.name and model.list_external_tensors() else None
    )
    outputs = {"the output": output, "its data": data}
    if engine and engine.name:
        outputs["the engine"] = engine
        outputs["the engine's record"] = get_record_path(engine)
        outputs["the engine's timings"] = get_timing_cache_path(engine)
    require_distinct_paths(outputs, inputs)
    # A model that was renamed still keeps its weights under its old name.
    if output and data and data.exists() and data not in list_weight_files(output):
        raise UsageError(
            f"Writing {output} would replace {data}, which may hold another model's weights; "
            "choose another name, or remove that file."
        )
