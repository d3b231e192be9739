"""Runs one command on one model, and turns any outcome into a Report."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import fftconvert

from ..errors import ConversionError, FFTConvertError
from ..messages import format_count
from ..options import (
    Options,
    ServingOptions,
    ShapeOptions,
    StreamOptions,
    TargetName,
    TargetOptions,
)
from ..processes import LOGGER_NAMES
from ..progress import Progress, ignore_progress
from ..results import Inspection, Report
from ..verification.checks.outcome import raise_unless_passed
from .config import merge_options, read_configured_options


@dataclass(frozen=True)
class Job:
    command: str
    model: Path
    options: Options
    parameters: dict[str, Any]
    """All of the command's flags."""


def _filter_options(option_type: type, options: Options) -> Any:
    return {key: value for key, value in options.items() if key in option_type.__annotations__}


def _run_export(job: Job, options: Options, progress: Progress) -> Report:
    flags = job.parameters
    names: dict[str, Any] = {
        flag: [name.strip() for text in flags[flag] or () for name in text.split(",")]
        for flag in ("input_names", "output_names")
    }
    progress("Exporting", 0, 0)
    with warnings.catch_warnings(action="ignore"):  # The report repeats the warnings.
        result = fftconvert.export(
            job.model,
            path=flags["output"],
            opset_version=flags["opset"],
            tolerance=flags["tolerance"],
            **names,
        )
    return Report(str(job.model), export=result)


def _run_stream(job: Job, options: Options, progress: Progress) -> Report:
    flags = job.parameters
    given = {key: flags[key] for key in ("axis", "chunk") if flags[key] not in (None, (), [])}
    # The shapes in fftconvert.toml are an engine's profile, which must not fix the batch size.
    selected = _filter_options(StreamOptions, options) | {"shapes": job.options.get("shapes")}
    result = fftconvert.stream(job.model, flags["output"], progress=progress, **selected | given)
    return Report(str(job.model), output=result.path, check=result.check, stream=result.summary)


def _run_inspect(job: Job, options: Options, progress: Progress) -> Report:
    inspection = fftconvert.inspect(job.model, **_filter_options(TargetOptions, options))
    if fatal := sum(refusal.fatal for refusal in inspection.refusals):
        message = f"{format_count(fatal, 'transform')} cannot be converted."
        return Report(str(job.model), ConversionError.exit_code, message, inspection)
    return Report(str(job.model), inspection=inspection)


def _add_fusion_note(
    inspection: Inspection, job: Job, options: Options, progress: Progress
) -> Inspection:
    """Compares the default target with `fused`, for a user who has chosen neither."""
    if "target" in options or not any(decision.plugins for decision in inspection.decisions):
        return inspection
    fused_options: Options = {**options, "target": TargetName.FUSED, "require": ()}
    try:
        fused = fftconvert.convert(job.model, check=False, progress=progress, **fused_options)
    except FFTConvertError:
        return inspection
    count, fused_count = (
        sum(decision.replaced for decision in x.decisions if decision.converted)
        for x in (inspection, fused.inspection)
    )
    if fused_count <= count:
        return inspection
    note = f"--target fused would absorb {fused_count} nodes instead of {count}"
    return replace(inspection, notes=[*inspection.notes, note])


def _run_convert(job: Job, options: Options, progress: Progress) -> Report:
    flags = job.parameters
    result = fftconvert.convert(
        job.model,
        flags["output"],
        engine=flags["engine"],
        check=not flags["no_check"],
        progress=progress,
        **options,
    )
    return Report(
        str(job.model),
        inspection=_add_fusion_note(result.inspection, job, options, progress),
        output=result.path,
        build=result.build,
        check=result.check,
    )


def _run_build(job: Job, options: Options, progress: Progress) -> Report:
    flags = job.parameters
    shapes = _filter_options(ShapeOptions, options)
    built = fftconvert.build(
        job.model, flags["output"], lean=flags["lean"], progress=progress, **shapes
    )
    return Report(str(job.model), build=built)


def _run_package(job: Job, options: Options, progress: Progress) -> Report:
    from ..conversion import is_converted
    from ..graph.io import read_proto

    flags = job.parameters
    if is_converted(read_proto(job.model)):  # The rest of fftconvert.toml was for `convert`.
        options = _filter_options(ServingOptions, options) | job.options
    result = fftconvert.package(
        job.model,
        flags["output"],
        arch=flags["arch"],
        tensorrt_include=flags["tensorrt_include"],
        check=not flags["no_check"],
        progress=progress,
        **options,
    )
    return Report(str(job.model), inspection=result.inspection, check=result.check, package=result)


def _run_check(job: Job, options: Options, progress: Progress) -> Report:
    flags = job.parameters
    result = fftconvert.check(
        job.model, flags["converted"], engine=flags["engine"], progress=progress, **options
    )
    raise_unless_passed(result)
    return Report(str(job.model), check=result)


def _run_bench(job: Job, options: Options, progress: Progress) -> Report:
    from ..bench.targets import time_targets

    return Report(str(job.model), timings=time_targets(job.model, options, progress))


_COMMANDS: dict[str, Callable[[Job, Options, Progress], Report]] = {
    "export": _run_export,
    "stream": _run_stream,
    "inspect": _run_inspect,
    "convert": _run_convert,
    "build": _run_build,
    "package": _run_package,
    "check": _run_check,
    "bench": _run_bench,
}


def run_job(job: Job, progress: Progress = ignore_progress) -> Report:
    if job.parameters["verbose"]:
        logging.basicConfig(format="%(relativeCreated)6d ms %(name)s: %(message)s")
        for name in LOGGER_NAMES:
            logging.getLogger(name).setLevel(logging.DEBUG)
    try:
        config = job.parameters.get("config")
        options = merge_options(
            read_configured_options(job.model, config and Path(config)), job.options
        )
        if job.command != "stream":
            options = _filter_options(Options, options)
        return _COMMANDS[job.command](job, options, progress)
    except FFTConvertError as error:
        return Report(
            str(job.model), error.exit_code, str(error), error.inspection, check=error.check
        )
    except MemoryError:
        return Report(
            str(job.model),
            ConversionError.exit_code,
            "There is not enough memory for this model at these shapes.",
        )
    except Exception as error:
        if os.environ.get("FFTCONVERT_DEBUG"):
            raise
        message = f"fftconvert has a bug ({error!r}); FFTCONVERT_DEBUG=1 shows where."
        return Report(str(job.model), ConversionError.exit_code, message)
