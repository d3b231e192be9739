"""The choices that the CLI, the API and fftconvert.toml share. It imports quickly."""

from __future__ import annotations

import difflib
import enum
import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from .errors import UsageError


class TargetName(enum.StrEnum):
    PLUGIN = "plugin"
    FUSED = "fused"
    NATIVE = "native"


class Precision(enum.StrEnum):
    ACCURATE = "accurate"
    FAST = "fast"


AUDIO_SUFFIXES = ".wav", ".flac", ".ogg", ".mp3"
type Shapes = str | Mapping[str, Sequence[int]]
"""Text in the syntax of trtexec or Polygraphy, or a mapping from input names to shapes."""


class ProfileOptions(TypedDict, total=False):
    shapes: Shapes | None
    min_shapes: Shapes | None
    opt_shapes: Shapes | None
    max_shapes: Shapes | None


class ShapeOptions(ProfileOptions, total=False):
    profiles: Sequence[ProfileOptions] | None
    """Several optimization profiles, in place of the shape options of a single one."""


class TargetOptions(TypedDict, total=False):
    target: str
    precision: str
    fp16: bool
    keep_fp32: Sequence[str] | str | None
    lift_float32_bases: bool


class CheckOptions(TypedDict, total=False):
    inputs: str | os.PathLike[str] | Mapping[str, Any] | None
    input: Mapping[str, Any] | Sequence[str] | str | None
    tolerance: float | None
    atol: float | None
    rtol: float | None
    seed: int


class StateOptions(TypedDict, total=False):
    state: Mapping[str, str] | Sequence[str] | str | None


class ServingOptions(ShapeOptions, StateOptions, total=False):
    """Those that apply to a model that is already converted."""


class Options(ServingOptions, TargetOptions, CheckOptions, total=False):
    expected: str | os.PathLike[str] | Mapping[str, Any] | None
    require: Sequence[str]
    skip: Sequence[str]


class StreamOptions(CheckOptions, total=False):
    axis: Mapping[str, int] | Sequence[str] | str
    chunk: int
    shapes: Shapes | None


def make_unknown_name_error(noun: str, name: object, known: Iterable[str]) -> UsageError:
    names = list(known)
    similar = difflib.get_close_matches(str(name), names, n=1)
    hint = (
        f"did you mean '{similar[0]}'?"
        if similar
        else f"the choices are {', '.join(names) or 'none'}."
    )
    return UsageError(f"There is no {noun} '{name}'; {hint}")


def parse_choice[Choice: enum.StrEnum](option_type: type[Choice], noun: str, name: str) -> Choice:
    try:
        return option_type(name)
    except ValueError:
        raise make_unknown_name_error(noun, name, option_type) from None


def parse_single_inputs(options: CheckOptions) -> dict[str, Any]:
    """Returns the option `input` as a mapping, also if it was written as NAME=VALUE."""
    option = options.get("input") or {}
    if isinstance(option, Mapping):
        return dict(option)
    inputs: dict[str, Any] = {}
    for text in [option] if isinstance(option, str) else option:
        name, _, value = str(text).partition("=")
        if not (name and value):
            raise UsageError(
                f"Write an input as NAME=VALUE, not '{text}'; a whole .npz goes with --inputs."
            )
        if name.strip() in inputs:
            raise UsageError(f"The input '{name}' is given twice.")
        inputs[name.strip()] = value.strip()
    return inputs


def parse_keep_fp32(options: TargetOptions) -> list[str]:
    """Returns the patterns of the option `keep_fp32` as a list, also if it is a single one."""
    patterns = options.get("keep_fp32") or ()
    if patterns and not options.get("fp16"):
        raise UsageError("--keep-fp32 names the exceptions to --fp16, so it needs that flag.")
    return [patterns] if isinstance(patterns, str) else list(map(str, patterns))


def list_data_files(options: CheckOptions) -> list[Path]:
    """Returns the files that `options` may name as data for the check."""
    named = options.get("inputs"), options.get("expected"), *parse_single_inputs(options).values()
    return [Path(path).expanduser() for path in named if isinstance(path, str | os.PathLike)]


def require_known_names(noun: str, names: Iterable[str], known: Collection[str]) -> None:
    if unknown_names := sorted(name for name in names if name not in known):
        raise make_unknown_name_error(noun, unknown_names[0], known)


def require_known_options(options: Iterable[str], option_type: type) -> None:
    """`option_type` is the TypedDict of the options that a function takes."""
    require_known_names("option", options, option_type.__annotations__)


@dataclass(frozen=True)
class Tolerances:
    """Overrides of the check's defaults. `atol` or `rtol` makes the comparison element-wise."""

    tolerance: float | None = None
    atol: float | None = None
    rtol: float | None = None
    peak_factor: float = 1
    """The factor on the tolerance for the peak error."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if value is not None and not (is_number and 0 <= value < math.inf):
                raise UsageError(
                    f"'{name}' must be a finite number that is not negative, not {value!r}."
                )
        if self.tolerance is not None and self.is_elementwise:
            raise UsageError("Give either 'tolerance' or 'atol' and 'rtol', not both.")

    def drop_elementwise_limits(self) -> Tolerances:
        """For inner values. Element-wise limits apply to outputs, whose scale the user knows."""
        return Tolerances(self.tolerance)

    @property
    def is_elementwise(self) -> bool:
        return self.atol is not None or self.rtol is not None
