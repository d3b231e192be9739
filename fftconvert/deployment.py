"""Takes a model to a package: converts it if needed, decides on batching, and checks the plan."""

from collections.abc import Sequence
from dataclasses import replace

from .conversion import attach_inspection, convert_in_place, is_converted, make_fp16_reference
from .engine.batching.limit import BatchLimit, find_batch_limit
from .engine.builder import require_builder
from .engine.package import PLAN, PackageRequest, restore_packaged_model, stage_package
from .errors import ResultsDiffer, UsageError
from .fp16_search import extend_fp32_nodes
from .graph.io import Model
from .graph.metadata import read_metadata
from .options import Options, ServingOptions, TargetName
from .profiles import Profile, merge_profiles, read_profiles
from .progress import Progress
from .results import Package
from .verification.checks.batching import find_row_interference
from .verification.checks.outcome import raise_unless_passed
from .verification.checks.pipeline import run_check
from .verification.checks.request import read_request


def _decide_batching(
    converted: Model, original: Model | None, profiles: Sequence[Profile], progress: Progress
) -> BatchLimit:
    """Either graph may show that the rows are independent. The original has the user's names."""
    progress("Testing whether requests can be batched", 0, 1)
    limit = find_batch_limit(converted, profiles)
    if original and not limit.max_batch_size:
        limit = find_batch_limit(original, profiles)
    for profile in profiles if limit.max_batch_size else ():
        if reason := find_row_interference(converted, profile):
            return BatchLimit(0, reason)
    return limit


def _require_no_conversion_options(converted: Model, options: Options) -> None:
    metadata = read_metadata(converted.proto)
    for name, value in options.items():
        is_stored = metadata.get(name) == ("1" if value is True else value)
        if name not in ServingOptions.__annotations__ and value and not is_stored:
            raise UsageError(
                f"{converted.name} is already converted, so '{name}' would have no effect; "
                "package the original model, or leave that option out."
            )


def _convert_and_package(
    original: Model,
    profiles: list[Profile],
    request: PackageRequest,
    options: Options,
    progress: Progress,
    *,
    check: bool,
) -> Package:
    check_request = read_request(original, profiles, options) if check else None
    converted = original.copy()
    progress("Converting", 0, 1)
    inspection = convert_in_place(converted, options, merge_profiles(profiles))
    with attach_inspection(inspection):
        batching = _decide_batching(converted, original, profiles, progress)
        with stage_package(converted, profiles, batching, request, progress) as (package, staged):
            checked = None
            if check_request:
                check_request = replace(
                    check_request, engine=staged / PLAN, build_record=package.build
                )
                fp16_original = make_fp16_reference(original, converted)
                checked = run_check(original, converted, check_request, progress, fp16_original)
                raise_unless_passed(checked, check_request.required_stages)
            return replace(package, inspection=inspection, check=checked)


def package_model(
    model: Model, request: PackageRequest, options: Options, progress: Progress, *, check: bool
) -> Package:
    """Write the package of `model`, or nothing on failure. This modifies `model`."""
    restore_packaged_model(model)
    profiles = read_profiles(model, options)
    require_builder(model, profiles)
    if is_converted(model.proto):
        _require_no_conversion_options(model, options)
        batching = _decide_batching(model, None, profiles, progress)
        with stage_package(model, profiles, batching, request, progress) as (package, _):
            return package
    options = {"target": TargetName.FUSED, **options}
    while True:
        try:
            return _convert_and_package(model, profiles, request, options, progress, check=check)
        except ResultsDiffer as error:
            if not (extended := extend_fp32_nodes(model, error.check, options, progress)):
                raise
            options = extended
