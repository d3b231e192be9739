"""Turns the result of a check that has not passed into an exception."""

from collections.abc import Iterable

from ...errors import (
    CheckInconclusive,
    ConversionError,
    FFTConvertError,
    MissingRequirement,
    ResultsDiffer,
)
from ...results import Check, Stage, StageName, Status


def make_skipped_stage(name: StageName, reason: object) -> Stage:
    return Stage(name, Status.SKIPPED, str(reason).rstrip("."))


def make_failed_stage(name: StageName, reason: object) -> Stage:
    return Stage(name, Status.FAILED, str(reason).rstrip("."))


def _make_error(check: Check, required_stages: Iterable[str]) -> FFTConvertError | None:
    failures = [stage for stage in check.stages if stage.status is Status.FAILED]
    if mismatch := next((stage for stage in failures if stage.name is not StageName.BUILD), None):
        hint = f" Replay it with --inputs {check.saved_inputs}" if check.saved_inputs else ""
        return ResultsDiffer(f"The {mismatch.name} stage failed: {mismatch.detail}.{hint}")
    if failures:
        return ConversionError(f"{failures[0].detail}.")
    if not check.passed:
        reason = check.stage(StageName.GRAPH).detail
        return CheckInconclusive(f"The check proves nothing: {reason}.")
    for stage in map(check.stage, required_stages):
        if stage.status is Status.SKIPPED:
            message = f"The {stage.name} stage is required, but was skipped: {stage.detail}."
            return MissingRequirement(message)
    return None


def raise_unless_passed(check: Check, required_stages: Iterable[str] = ()) -> None:
    if error := _make_error(check, required_stages):
        error.check = check
        raise error
