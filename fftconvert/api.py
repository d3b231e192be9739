"""inspect, convert, build, package and check. The CLI is a thin layer over these."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from .conversion import attach_inspection, convert_in_place, make_fp16_reference, rewrite_in_place
from .deployment import package_model
from .engine.builder import build_engine, require_builder
from .engine.compiled import read_programs, restore_plugin_nodes
from .engine.digests import read_verified_record
from .engine.package import (
    MODEL,
    PLAN,
    read_package_request,
    require_same_programs,
    restore_packaged_model,
)
from .engine.parser_refusals import find_parser_refusals
from .errors import ResultsDiffer, UsageError
from .files import stage_output
from .fp16_search import extend_fp32_nodes
from .graph.io import Model, ModelSource, load_model
from .graph.shape_inference.contradictions import require_consistent_shapes
from .graph.stream_state import declare_state, read_stream_spec
from .options import Options, ShapeOptions, TargetOptions, list_data_files, require_known_options
from .outputs import list_model_files, require_safe_model_outputs
from .profiles import merge_profiles, read_profiles, store_profiles
from .progress import Progress, ignore_progress
from .results import Build, Check, Conversion, Inspection, Package
from .verification.checks.outcome import raise_unless_passed
from .verification.checks.pipeline import run_check
from .verification.checks.request import read_request
from .verification.streaming.offline import check_against_offline

type PathLike = str | os.PathLike[str]


def _to_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def _require_check_for_required_stages(options: Options, *, check: bool) -> None:
    if options.get("require") and not check:
        raise UsageError(
            "A stage is required, by a flag or by fftconvert.toml, so the check cannot be left out."
        )


def _load_converted(source: ModelSource) -> tuple[Model, Path | None]:
    """Returns the converted model, and the plan if `source` is the directory of a package."""
    directory = Path(source) if isinstance(source, str | os.PathLike) else None
    if directory is None or not directory.is_dir():
        restore_packaged_model(model := load_model(source))
        return model, None
    if not (directory / MODEL).is_file():
        raise UsageError(f"{directory} is not a package: it has no {MODEL}.")
    model = load_model(directory / MODEL)
    require_same_programs(directory / PLAN, restore_packaged_model(model))
    return model, directory / PLAN


def inspect(model: ModelSource, **options: Unpack[TargetOptions]) -> Inspection:
    """Lists each transform, what would be done with it, and what TensorRT would still refuse.

    Args:
        model: A path, an `onnx.ModelProto` or a graphsurgeon graph.
        **options: `target`, `precision`, `fp16`, `keep_fp32` and `lift_float32_bases`.

    Returns:
        The decisions, repairs and refusals. An unconvertible transform is a `fatal` refusal.

    Raises:
        UsageError: An option or a file is invalid.
        ConversionError: The model's shapes contradict each other.
    """
    require_known_options(options, TargetOptions)
    converted = load_model(model)
    restore_plugin_nodes(converted)
    inspection = rewrite_in_place(converted, options, {})
    reported = {refusal.node for refusal in inspection.refusals}
    additional = [
        refusal for refusal in find_parser_refusals(converted) if refusal.node not in reported
    ]
    return replace(inspection, refusals=inspection.refusals + additional)


def convert(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    engine: PathLike | None = None,
    check: bool = True,
    progress: Progress = ignore_progress,
    **options: Unpack[Options],
) -> Conversion:
    """Rewrites a model, optionally builds its engine, and checks both. A failure writes nothing.

    Args:
        model: A path, an `onnx.ModelProto` or a graphsurgeon graph.
        output: The path for the converted model. If None, the model is only returned.
        engine: The path for the engine, which is built only if this is given.
        check: Whether to compare the result with the original.
        progress: Called with an activity, its completed steps and its total steps.
        **options: The target, shape and check options, named as the CLI's flags.

    Returns:
        The converted model, with the report of each step.

    Raises:
        UsageError: An option or a file is invalid.
        ConversionError: The model cannot be converted or built.
        ResultsDiffer: The check failed, or was inconclusive (`CheckInconclusive`).
        MissingRequirement: `engine` or a required stage needs TensorRT or a GPU.
    """
    # All validation that does not run the model comes before the slow steps.
    require_known_options(options, Options)
    _require_check_for_required_stages(options, check=check)
    original, output, engine = load_model(model), _to_path(output), _to_path(engine)
    declare_state(original.proto, options.get("state"))
    input_files = list_model_files(model, original) + list_data_files(options)
    require_safe_model_outputs(original, input_files, output=output, engine=engine)
    profiles = read_profiles(original, options)
    request = read_request(original, profiles, options) if check else None
    if engine:
        require_builder(original, profiles)

    converted = original.copy() if check else original
    progress("Converting", 0, 1)
    inspection = convert_in_place(converted, options, merge_profiles(profiles))
    store_profiles(converted.proto, profiles)

    # The staged files are committed only if this block raises nothing.
    built = checked = None
    try:
        with attach_inspection(inspection), ExitStack() as files:
            if output:
                converted = converted.save(files.enter_context(stage_output(output)))
            if engine:
                staged_engine = files.enter_context(stage_output(engine))
                built = build_engine(
                    converted, profiles, staged_engine, progress, destination=engine
                )
                request = request and replace(request, engine=staged_engine, build_record=built)
            if request:
                halved = make_fp16_reference(original, converted)
                checked = run_check(original, converted, request, progress, halved)
                raise_unless_passed(checked, request.required_stages)
    except ResultsDiffer as error:
        if not (extended := extend_fp32_nodes(original, error.check, options, progress)):
            raise
        return convert(model, output, engine=engine, progress=progress, **extended)

    if output:
        converted = replace(converted, base_directory=output.parent)
    return Conversion(
        inspection,
        converted.register_external_data(),
        str(output) if output else None,
        built,
        checked,
    )


def check(
    model: ModelSource,
    converted: ModelSource | None = None,
    *,
    engine: PathLike | None = None,
    progress: Progress = ignore_progress,
    **options: Unpack[Options],
) -> Check:
    """Compares a conversion with its original. A difference is returned, not raised.

    Args:
        model: A path, an `onnx.ModelProto` or a graphsurgeon graph.
        converted: The converted model or a package's directory, whose profiles apply unless
            `options` give shapes. If None, `model` is converted in memory.
        engine: An engine to check, instead of a newly built one.
        progress: Called with an activity, its completed steps and its total steps.
        **options: The target, shape and check options, named as the CLI's flags.

    Returns:
        The result of each stage.

    Raises:
        UsageError: An option or a file is invalid.
        ConversionError: The model cannot be converted.
        MissingRequirement: A stage in `require` cannot run on this machine.
    """
    require_known_options(options, Options)
    original, engine = load_model(model), _to_path(engine)
    declare_state(original.proto, options.get("state"))
    candidate, plan = (None, None) if converted is None else _load_converted(converted)
    if candidate and not read_stream_spec(original.proto):
        if (spec := read_stream_spec(candidate.proto)) and spec.chunk:
            return check_against_offline(original, candidate, options, engine or plan)
        declare_state(original.proto, spec.state if spec else None)
    record = read_verified_record(engine) if engine else None
    # The record of an engine that was built for other shapes overrides the stored ones.
    profiles = read_profiles(original, options, [] if record else [candidate or original])
    request = replace(read_request(original, profiles, options), must_build=True, engine=plan)

    if candidate is None:
        if record and record.target:
            options.setdefault("target", record.target)
        candidate = original.copy()
        progress("Converting", 0, 1)
        convert_in_place(candidate, options, merge_profiles(profiles))
    else:
        require_consistent_shapes(original)

    if engine:
        request = request.with_engine(engine, record, candidate)
    halved = make_fp16_reference(original, candidate)
    checked = run_check(original, candidate, request, progress, halved)
    if converted is None and (extended := extend_fp32_nodes(original, checked, options, progress)):
        return check(model, engine=engine, progress=progress, **extended)
    if checked.passed:  # A skipped stage in `require` is not a difference, so it raises.
        raise_unless_passed(checked, request.required_stages)
    return checked


def build(
    model: ModelSource,
    output: PathLike,
    *,
    lean: bool = False,
    progress: Progress = ignore_progress,
    **options: Unpack[ShapeOptions],
) -> Build:
    """Builds an engine from a converted model, unless the one at `output` is up to date.

    Args:
        model: A path, an `onnx.ModelProto` or a graphsurgeon graph.
        output: The path for the engine. Its record is written to that path plus `.json`.
        lean: Whether TensorRT's lean runtime must be able to load the engine.
        progress: Called with an activity, its completed steps and its total steps.
        **options: `shapes`, or `min_shapes`, `opt_shapes` and `max_shapes`, or a list of such
            options as `profiles`. By default, the profiles that `model` stores.

    Returns:
        The engine's record.

    Raises:
        UsageError: An option or a file is invalid.
        ConversionError: TensorRT refuses the model.
        MissingRequirement: TensorRT, or a GPU that it needs, is missing.
    """
    require_known_options(options, ShapeOptions)
    converted, engine = load_model(model), Path(output)
    require_safe_model_outputs(converted, list_model_files(model, converted), engine=engine)
    read_programs(converted)
    restore_plugin_nodes(converted)  # A package's programs suit only its own profiles.
    profiles = read_profiles(converted, options)
    with stage_output(engine) as staged_engine:
        return build_engine(
            converted, profiles, staged_engine, progress, destination=engine, lean=lean
        )


def package(
    model: ModelSource,
    output: PathLike,
    *,
    arch: str | Sequence[str | int] | None = None,
    tensorrt_include: PathLike | None = None,
    check: bool = True,
    progress: Progress = ignore_progress,
    **options: Unpack[Options],
) -> Package:
    """Writes a directory that trtexec, Triton or C++ serves with no Python, or nothing on failure.

    A model that is not yet converted is converted, by default to the target `fused`, and checked.

    Args:
        model: A path, an `onnx.ModelProto` or a graphsurgeon graph.
        output: The directory to write.
        arch: The architectures to compile kernels for, as in `sm_86`. By default, all common ones.
        tensorrt_include: The directory of TensorRT's C++ headers, if it is not a usual one.
        check: Whether to compare the package with `model`, if that is not yet converted.
        progress: Called with an activity, its completed steps and its total steps.
        **options: As for `convert`. A converted model takes only `state` and the shape options,
            which default to the profiles that it stores.

    Returns:
        The package's record, the commands that run it, and the report of any conversion.

    Raises:
        UsageError: An option or a file is invalid, or an edited config.pbtxt cannot be updated.
        ConversionError: The model cannot be converted or compiled, or TensorRT refuses it.
        ResultsDiffer: The check failed, or was inconclusive (`CheckInconclusive`).
        MissingRequirement: TensorRT, its headers or a C++ compiler is missing.
    """
    require_known_options(options, Options)
    _require_check_for_required_stages(options, check=check)
    source = load_model(model)
    declare_state(source.proto, options.get("state"))
    input_files = list_model_files(model, source) + list_data_files(options)
    request = read_package_request(Path(output), arch, _to_path(tensorrt_include), input_files)
    return package_model(source, request, options, progress, check=check)
