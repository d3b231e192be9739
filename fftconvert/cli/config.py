"""fftconvert.toml: options for all models, and for those that a pattern names."""

from __future__ import annotations

import os
import tomllib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, cast

from ..errors import UsageError
from ..files import wrap_os_errors
from ..options import (
    AUDIO_SUFFIXES,
    Options,
    ShapeOptions,
    make_unknown_name_error,
    parse_single_inputs,
    require_known_names,
)

FILE_NAME = "fftconvert.toml"
FORMAT = 1
_SHAPE_KEYS = tuple(ShapeOptions.__annotations__)
_KEY_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_SHAPE_KEYS, (str, dict)),
    "profiles": (list,),
    **dict.fromkeys(("target", "precision", "inputs", "expected"), (str,)),
    "input": (dict, list, str),
    "fp16": (bool,),
    "keep_fp32": (list, str),
    **dict.fromkeys(("tolerance", "atol", "rtol"), (float, int)),
    **dict.fromkeys(("require", "skip"), (list,)),
    **dict.fromkeys(("seed", "chunk"), (int,)),
    **dict.fromkeys(("state", "axis"), (dict, list, str)),
    "lift_float32_bases": (bool,),
}
# Setting any option of a group overrides the whole group.
_OPTION_GROUPS = (_SHAPE_KEYS, ("tolerance", "atol", "rtol"))


def merge_options(base: Options, overrides: Options) -> Options:
    replaced = {
        key for group in _OPTION_GROUPS if not overrides.keys().isdisjoint(group) for key in group
    }
    merged = {key: value for key, value in base.items() if key not in replaced} | dict(overrides)
    if "input" in base and "input" in overrides:
        merged["input"] = parse_single_inputs(base) | parse_single_inputs(overrides)
    return cast(Options, merged)


def _normalize_slashes(text: str) -> str:
    return text.replace("\\", "/")


def _parse_options(table: Any, directory: Path) -> Options:
    if not isinstance(table, dict):
        raise UsageError(f"Expected a table of options, not {table!r}.")
    options: dict[str, Any] = {}
    for written_key, value in table.items():
        key = written_key.replace("-", "_")
        if key not in _KEY_TYPES:
            error = make_unknown_name_error("key", written_key, _KEY_TYPES)
            if isinstance(value, dict):  # TOML reads the dot in a bare name as a nested table.
                raise UsageError(f'{error} Put a file name in quotes, as in [models."name.onnx"].')
            raise error
        if not isinstance(value, _KEY_TYPES[key]):
            raise UsageError(
                f"The key '{written_key}' takes a {_KEY_TYPES[key][0].__name__}, not {value!r}."
            )
        options[key] = (
            directory / _normalize_slashes(str(value)) if key in ("inputs", "expected") else value
        )
    if "profiles" in options:
        options["profiles"] = [_parse_options(entry, directory) for entry in options["profiles"]]
    for name, value in (inputs := parse_single_inputs(cast(Options, options))).items():
        if isinstance(value, str) and Path(value).suffix.lower() in (".npy", *AUDIO_SUFFIXES):
            inputs[name] = directory / Path(_normalize_slashes(value)).expanduser()
    if inputs:
        options["input"] = inputs
    return cast(Options, options)


@dataclass(frozen=True)
class Config:
    directory: Path
    defaults: Options
    models: dict[str, Options]

    def get_options(self, model: Path) -> Options:
        name = Path(os.path.relpath(model, self.directory)).as_posix()
        options = self.defaults
        for pattern, model_options in self.models.items():
            if pattern == name or fnmatchcase(name, pattern):
                options = merge_options(options, model_options)
        return options


def _parse_config(document: dict[str, Any], directory: Path) -> Config:
    require_known_names("top-level key", document, ("format", "defaults", "models"))
    if document.get("format", FORMAT) != FORMAT:
        raise UsageError(f"This fftconvert reads format {FORMAT}, not {document['format']!r}.")
    if not isinstance(tables := document.get("models", {}), dict):
        raise UsageError('Write each model as a table, as in [models."name.onnx"].')
    models = {
        Path(_normalize_slashes(name)).as_posix(): _parse_options(table, directory)
        for name, table in tables.items()
    }
    for name in models:
        # A misspelled name would otherwise silently leave its model with the defaults.
        if not any(wildcard in name for wildcard in "*?[") and not (directory / name).exists():
            siblings = (directory / name).parent.glob("*.*")
            raise make_unknown_name_error(
                "model", name, (os.path.relpath(path, directory) for path in siblings)
            )
    return Config(directory, _parse_options(document.get("defaults", {}), directory), models)


def read_config(path: Path) -> Config:
    with wrap_os_errors("read", path):
        data = path.read_bytes()
    try:
        return _parse_config(tomllib.loads(data.decode("utf-8-sig")), path.parent)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8; save it with that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    except UsageError as error:
        raise UsageError(f"In {path}: {error}") from None


def find_config(model: Path, explicit_path: Path | None) -> Path | None:
    """Returns `explicit_path`, or else the nearest file in the model's directory or above it."""
    nearest = (directory / FILE_NAME for directory in Path(os.path.abspath(model)).parents)
    return explicit_path or next(filter(os.path.isfile, nearest), None)


def read_configured_options(model: Path, explicit_path: Path | None) -> Options:
    path = find_config(model, explicit_path)
    return read_config(path).get_options(model) if path else {}
