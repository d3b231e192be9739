"""Keeps a command from writing over a file that it reads, or over another of its outputs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..engine.record import get_record_path, get_timing_cache_path
from ..errors import UsageError
from ..files import get_data_path, require_distinct_paths
from ..options import list_data_files
from .config import find_config, read_configured_options
from .flags import collect_options

_FILE_FLAGS = ("output", "engine", "converted", "config")


def _get_flag_paths(parameters: dict[str, Any], *flags: str) -> list[Path]:
    return [Path(parameters[flag]) for flag in flags if parameters.get(flag)]


def _add_sidecar_files(files: list[Path]) -> list[Path]:
    path_functions = get_record_path, get_timing_cache_path, get_data_path
    return files + [get_path(file) for file in files if file.name for get_path in path_functions]


def _iterate_config_files(models: list[Path], parameters: dict[str, Any]) -> Iterator[Path]:
    """Yields each model's fftconvert.toml, and the input files that it names."""
    for model in models:
        if path := find_config(model, next(iter(_get_flag_paths(parameters, "config")), None)):
            yield path
            with contextlib.suppress(UsageError):  # The model's own job reports it.
                yield from list_data_files(read_configured_options(model, path))


def require_safe_outputs(
    command: str, models: list[Path], parameters: dict[str, Any], reports: dict[str, Path]
) -> None:
    """The API checks its own outputs, but does not know about reports or fftconvert.toml."""
    config_files = list(_iterate_config_files(models, parameters))
    if command != "check":
        for path in _add_sidecar_files(_get_flag_paths(parameters, "output", "engine")):
            require_distinct_paths({"an output": path}, config_files)
    used = models + config_files + list_data_files(collect_options(parameters))
    used += _add_sidecar_files(_get_flag_paths(parameters, *_FILE_FLAGS))
    directories = _get_flag_paths(parameters, "output" if command == "package" else "converted")
    for directory in directories if command == "package" else filter(Path.is_dir, directories):
        from ..engine.package import CONFIG, LIBRARY, MODEL, PLAN

        used += [directory / name for name in (PLAN, CONFIG, MODEL, get_data_path(MODEL), LIBRARY)]
    if any(map(os.path.exists, reports.values())):  # Finding the weights means reading each model.
        from ..outputs import list_weight_files

        used += [
            f
            for path in models + _get_flag_paths(parameters, "converted")
            for f in list_weight_files(path)
        ]
    require_distinct_paths({f"the {name} report": path for name, path in reports.items()}, used)
