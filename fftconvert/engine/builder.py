"""Builds an engine in a worker process, unless the existing engine is up to date."""

from __future__ import annotations

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fftconvert_plugins.state import COMPILED_NAME

from ..errors import ConversionError, MissingRequirement, UsageError
from ..graph.io import Model
from ..graph.metadata import read_metadata
from ..graph.tensorrt_support import find_unsupported_inputs, find_unsupported_nodes
from ..processes import Message, WorkerCrashed, run_worker
from ..profiles import Profile, merge_profiles, require_profile
from ..progress import Progress
from ..results import Build
from . import build_worker
from .compiled import assign_dynamic_lengths_to_own_plugin, list_required_plugins
from .digests import hash_compiler, hash_file, hash_model
from .distribution import (
    RTX,
    TensorRTDistribution,
    find_distribution,
    get_gpu,
    get_gpu_name,
    require_nvrtc,
)
from .record import get_record_path, get_timing_cache_path, has_record, read_record, write_record

_logger = logging.getLogger(__name__)


class BuildRejectedError(ConversionError):
    """TensorRT rejected a model. `node` and `operator` are empty if its parser named no node."""

    node: str = ""
    operator: str = ""


def _make_rejection_error(
    event: dict[str, Any], model: Model, distribution: TensorRTDistribution
) -> BuildRejectedError:
    """Return the exception for the worker's error `event`.

    A reason from `find_unsupported_nodes` takes precedence, because the parser reports
    "Plugin not found" for every unknown operator.
    """
    node = event.get("node")
    operator = event.get("operator")
    cause = event["error"]
    if refusals := find_unsupported_inputs(model.proto):
        return BuildRejectedError(
            f"{distribution} refuses {refusals[0].node}: {refusals[0].reason}."
        )
    for refusal in find_unsupported_nodes(model.proto) if operator != COMPILED_NAME else ():
        if refusal.operator == operator and node in ("", refusal.node):
            node, cause = refusal.node, refusal.reason
            break
    if operator == "DFT":
        cause += "; run fftconvert convert first"
    subject = f"{operator} node '{node}'" if operator else model.name
    error = BuildRejectedError(f"{distribution} refuses {subject}: {cause.rstrip('.')}.")
    error.node = node or ""
    error.operator = operator or ""
    return error


def _run_worker(request: Message, log_directory: Path, progress: Progress) -> Message:
    outcome: Message = {}
    with (log_directory / "log").open("w+", encoding="utf-8", errors="replace") as log:
        try:
            for event in run_worker(build_worker.run_build, request, stderr=log):
                if "phase" in event:
                    progress(event["phase"], event["done"], event["total"])
                else:
                    outcome = event
        except WorkerCrashed:
            log.seek(0)
            log_tail = " ".join(log.read().split())[-300:]
            return outcome or {"error": f"the builder crashed ({log_tail})"}
    return outcome


def _read_existing_record(engine: Path) -> Build | None:
    """Return the record of an existing `engine`. Raise if a build would overwrite foreign files."""
    for path in (get_record_path(engine), get_timing_cache_path(engine)):
        if path.exists() and not has_record(engine):
            raise UsageError(
                f"Building {engine} would replace {path}, which fftconvert did not write; "
                "choose another name, or remove that file."
            )
    with contextlib.suppress(UsageError):  # A rebuild replaces a damaged record.
        return read_record(engine) if engine.is_file() else None
    return None


def require_builder(model: Model, profiles: Sequence[Profile]) -> TensorRTDistribution:
    """Return the installed TensorRT, and raise if `profiles` lack a dynamic input of `model`."""
    distribution = find_distribution()
    require_profile(model.proto, profiles[0])
    return distribution


def require_model_support(model: Model, profiles: Sequence[Profile]) -> TensorRTDistribution:
    """Return the installed TensorRT, and raise if it cannot build the converted `model`."""
    distribution = require_builder(model, profiles)
    if list_required_plugins(model):
        if not distribution.supports_plugins:
            raise MissingRequirement(
                f"{distribution} takes no plugins; use 1.7 or later, or --target native."
            )
        require_nvrtc()
    if distribution.module != RTX:
        get_gpu_name()
    return distribution


def make_parse_request(model: Model, directory: Path) -> Message:
    """Write `model` to `directory`, and return the request fields that a worker parses it by."""
    (path := directory / "model.onnx").write_bytes(model.serialize_proto())
    data_path = model.base_directory.absolute() / "model.onnx"
    return {
        "module": find_distribution().module,
        "model": str(path),
        "external_data_path": str(data_path),
    }


def run_builder(
    model: Model,
    profiles: Sequence[Profile],
    path: Path,
    progress: Progress,
    *,
    timing_cache: Path | None = None,
    lean: bool = False,
    library: Path | None = None,
    architectures: Sequence[int] = (),
) -> list[dict[str, Any]]:
    """Write an engine to `path`, and return its I/O tensor descriptions.

    `library` implements the plugins instead of Python. `architectures` are those that the user
    asked for, and by default that of the local GPU.
    """
    distribution = find_distribution()
    with contextlib.suppress(MissingRequirement):
        architectures = architectures or [get_gpu().architecture]
    with tempfile.TemporaryDirectory(prefix="fftconvert-") as directory:
        request = make_parse_request(model, Path(directory)) | {
            "engine": str(path),
            "profiles": list(profiles),
            "merged_profile": merge_profiles(profiles),
            "architectures": list(architectures),
            "plugins": list_required_plugins(model),
            "timing_cache": timing_cache and str(timing_cache),
            "lean": lean,
            "library": library and str(library),
        }
        _logger.info("Building %s with %s", model.name, distribution)
        outcome = _run_worker(request, Path(directory), progress)
    if "error" in outcome:
        raise _make_rejection_error(outcome, model, distribution)
    return list(outcome["tensors"])


def _add_engine_digest(record: Build, path: Path) -> Build:
    return replace(record, engine_sha256=hash_file(path), engine_bytes=path.stat().st_size)


def make_record(model: Model, profiles: Sequence[Profile], engine: Path | None = None) -> Build:
    """Return the record that a build would write now. An engine with another record is stale."""
    distribution = find_distribution()
    plugins = list_required_plugins(model)
    device_name = None
    with contextlib.suppress(MissingRequirement):
        device_name = get_gpu_name()
    first_profile, *additional_profiles = (
        {name: {key: list(dims) for key, dims in shapes.items()} for name, shapes in x.items()}
        for x in profiles
    )
    record = Build(
        hash_model(model),
        read_metadata(model.proto).get("target"),
        first_profile,
        distribution.module,
        distribution.version,
        plugins,
        engine_sha256="",
        engine_bytes=0,
        compiler_sha256=hash_compiler(has_plugins=bool(plugins)),
        gpu=device_name,
        additional_profiles=additional_profiles,
    )
    return _add_engine_digest(record, engine) if engine else record


def build_engine(
    model: Model,
    profiles: Sequence[Profile],
    path: Path,
    progress: Progress,
    *,
    destination: Path | None = None,
    lean: bool = False,
) -> Build:
    """Write the engine and its record to `path`, which the caller may move to `destination`.

    An up-to-date engine at `destination` is copied instead of rebuilt.
    """
    distribution = require_model_support(model, profiles)
    if lean and distribution.module == RTX:
        raise MissingRequirement(
            f"The lean runtime loads no engine of {distribution}; install fftconvert[tensorrt]."
        )
    prepared_model = assign_dynamic_lengths_to_own_plugin(model, merge_profiles(profiles))
    expected_record = replace(
        make_record(model, profiles), plugins=list_required_plugins(prepared_model), lean=lean
    )
    existing_record = _read_existing_record(destination) if destination else None
    if (
        destination
        and existing_record
        and existing_record == _add_engine_digest(expected_record, destination)
    ):
        _logger.info("Reusing the up-to-date engine %s", destination)
        shutil.copy2(destination, path)
        write_record(path, existing_record)
        return replace(existing_record, path=str(destination), reused=True)
    timing_cache = None if distribution.module == RTX else get_timing_cache_path(path)
    if timing_cache and destination and get_timing_cache_path(destination).is_file():
        shutil.copyfile(get_timing_cache_path(destination), timing_cache)
    run_builder(prepared_model, profiles, path, progress, timing_cache=timing_cache, lean=lean)
    write_record(path, record := _add_engine_digest(expected_record, path))
    return replace(record, path=str(destination or path))
