"""The JSON record next to an engine: its source model and its run-time requirements."""

from __future__ import annotations

import json
import typing
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..files import wrap_os_errors
from ..results import Build
from .distribution import TensorRTDistribution

FORMAT = 1
OWN_FFT = "fftconvert::FFTPlugin"
"""The name in `Build.plugins` of an FFTPlugin node that NVIDIA's plugin must not run."""
_REQUIRED_FIELDS = [
    "source_sha256",
    "target",
    "profiles",
    "tensorrt",
    "tensorrt_version",
    "plugins",
    "engine_sha256",
    "engine_bytes",
]
_OPTIONAL_FIELDS = ["compiler_sha256", "gpu", "lean", "additional_profiles"]
"""The records of earlier versions lack some of these fields."""
_IDENTIFYING_KEYS = b'"source_sha256"', b'"engine_sha256"'


def get_record_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def get_timing_cache_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.timing")


def format_summary(build: Build) -> str:
    distribution = TensorRTDistribution(build.tensorrt, build.tensorrt_version)
    text = f"{distribution}, {build.engine_bytes / 1e6:.2f} MB"
    if build.additional_profiles:
        text += f", {1 + len(build.additional_profiles)} profiles"
    if OWN_FFT in build.plugins:
        text += "; a transform's length varies, so serving needs fftconvert's plugins or library"
    return text


def write_record(engine: Path, build: Build) -> None:
    record = {"format": FORMAT} | {
        name: getattr(build, name) for name in _REQUIRED_FIELDS + _OPTIONAL_FIELDS
    }
    if not build.additional_profiles:
        del record["additional_profiles"]
    get_record_path(engine).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def has_record(engine: Path) -> bool:
    """Whether fftconvert wrote the record file of `engine`, even if it is now damaged."""
    path = get_record_path(engine)
    with wrap_os_errors("read", path):
        return path.is_file() and any(map(path.read_bytes().__contains__, _IDENTIFYING_KEYS))


def _matches_type(value: Any, hint: Any) -> bool:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin not in (list, dict):
        return isinstance(value, hint)
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, origin) and all(_matches_type(item, arguments[-1]) for item in items)


def _parse_record(record: dict[str, Any]) -> Build:
    hints = typing.get_type_hints(Build)
    names = _REQUIRED_FIELDS + [name for name in _OPTIONAL_FIELDS if name in record]
    for name in names:
        if name not in record or not _matches_type(record[name], hints[name]):
            raise ValueError(f"'{name}' is missing or of the wrong type")
    profiles = record["profiles"], *record.get("additional_profiles", ())
    if any(shapes.keys() != {"min", "opt", "max"} for x in profiles for shapes in x.values()):
        raise ValueError("a profile needs 'min', 'opt' and 'max'")
    return Build(**{name: record[name] for name in names})


def read_record(engine: Path) -> Build | None:
    """Return the record of `engine`, or None if it has none or its format is newer."""
    if not has_record(engine):
        return None
    path = get_record_path(engine)
    try:
        record = json.loads(path.read_bytes())
        if not isinstance(record, dict) or not isinstance(record.get("format"), int):
            raise ValueError("it has no 'format'")
        return _parse_record(record) if record["format"] == FORMAT else None
    except ValueError as error:
        raise UsageError(f"{path} is damaged ({error}); build the engine again.") from None
