"""The flags that several commands share."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

from ..options import Options, Precision, TargetName
from ..results import StageName


def _make_shape_option(help_text: str, *names: str) -> Any:
    return Option(*names, metavar="SHAPES", help=help_text)


Model = Annotated[Path, Argument(metavar="MODEL", help="An ONNX file.", readable=False)]
Converted = Annotated[Path, Argument(metavar="CONVERTED", help="A converted ONNX file.")]
Models = Annotated[
    list[Path], Argument(metavar="MODEL...", help="ONNX files, or directories of them.")
]
NoCheck = Annotated[bool, Option("--no-check", help="Write the result unchecked.")]
Target = Annotated[
    TargetName | None,
    Option(case_sensitive=False, help="What to emit.  [default: plugin; fused for package]"),
]
PrecisionFlag = Annotated[
    Precision | None,
    Option(
        "--precision",
        case_sensitive=False,
        help="For the native target: 'fast' gives up accuracy for speed.",
    ),
]
KeepFp32 = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="With --fp16: nodes that stay in fp32, by glob on their names."),
]
LiftBases = Annotated[
    bool | None,
    Option(
        "--lift-float32-bases",
        help="Replace an inexact constant-weight DFT even if later steps amplify its error.",
    ),
]
Shapes = Annotated[
    list[str] | None, _make_shape_option("As x:1x16000,n:1 or x:[1,16000].", "--shapes")
]
MinShapes = Annotated[
    list[str] | None, _make_shape_option("The profile's minimum.", "--min-shapes", "--minShapes")
]
OptShapes = Annotated[
    list[str] | None, _make_shape_option("The profile's optimum.", "--opt-shapes", "--optShapes")
]
MaxShapes = Annotated[
    list[str] | None, _make_shape_option("The profile's maximum.", "--max-shapes", "--maxShapes")
]
ProfileIndex = Annotated[
    list[int] | None,
    Option(
        "--profile",
        metavar="INDEX",
        min=0,
        help="Start an optimization profile; the shape flags after it belong to it.",
    ),
]
Inputs = Annotated[Path | None, Option(metavar="FILE.npz", help="Real inputs by name.")]
SingleInput = Annotated[
    list[str] | None,
    Option("--input", metavar="NAME=VALUE", help="One input: a number, an .npy or a .wav."),
]
Expected = Annotated[
    Path | None, Option(metavar="FILE.npz", help="The source framework's outputs for those inputs.")
]
Fp16 = Annotated[
    bool | None,
    Option("--fp16/--no-fp16", help="The network in half precision, the spectral parts in fp32."),
]
Tolerance = Annotated[
    float | None, Option(help="The error allowed, relative to each value's scale.")
]
Atol = Annotated[float | None, Option(help="The absolute part of an element-wise tolerance.")]
Rtol = Annotated[float | None, Option(help="The relative part of an element-wise tolerance.")]
Require = Annotated[list[StageName] | None, Option(help="Exit with 4 if this stage is skipped.")]
Skip = Annotated[list[StageName] | None, Option(help="Leave this stage out.")]
Seed = Annotated[int | None, Option(help="For generated inputs.  [default: 0]")]
State = Annotated[
    list[str] | None,
    Option(metavar="INPUT:OUTPUT", help="A state tensor of a hand-written streaming model."),
]
Config = Annotated[
    Path | None, Option(metavar="FILE", help="Instead of the nearest fftconvert.toml.")
]
Json = Annotated[
    Path | None,
    Option("--json", metavar="FILE", help="Write the JSON report; - for standard output."),
]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Log each step to standard error.")]


def collect_options(parameters: dict[str, Any]) -> Options:
    """Returns the flags that were set, under the API's names."""
    values = {key: parameters.get(key) for key in Options.__annotations__}
    kept = {key: value for key, value in values.items() if value not in (None, (), [])}
    return cast(
        Options,
        {key: ",".join(value) if key.endswith("shapes") else value for key, value in kept.items()},
    )


def join_shape_arguments(arguments: list[str]) -> list[str]:
    """Accepts several words after one flag, as Polygraphy does: --shapes x:[1,16000] n:[1]."""
    joined: list[str] = []
    for argument in arguments:
        follows_shapes = len(joined) > 1 and re.fullmatch(r"--.*[sS]hapes", joined[-2])
        if follows_shapes and re.fullmatch(r"[^-].*:(\[[\d, ]*\]|[\dx]+),?", argument):
            joined[-1] += f" {argument}"
        else:
            joined.append(argument)
    return joined
