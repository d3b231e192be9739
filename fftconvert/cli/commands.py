"""The commands. Modules that load onnx are imported lazily, which keeps --help fast."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Context, Option

from ..version import VERSION
from . import flags
from .profile_flags import ProfileCommand
from .stream_command import stream

app = typer.Typer(
    help="Converts the Fourier transforms in ONNX models for TensorRT, and checks the result.",
    epilog="Exit codes: 0 done, 1 results differ, 2 bad usage or unreadable file, "
    "3 cannot convert or build, 4 a required GPU or TensorRT is missing.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"fftconvert {VERSION}")
        raise typer.Exit


def _dispatch_command(context: Context) -> None:
    from .run import run_command

    raise typer.Exit(
        run_command(
            context.command.name or "", context.params | {"profiles": context.meta.get("profiles")}
        )
    )


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def export(
    context: Context,
    model: Annotated[Path, Argument(metavar="PROGRAM.pt2", help="From torch.export.save.")],
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL.onnx", help="The ONNX model.")],
    input_names: Annotated[list[str] | None, Option(metavar="A,B", help="For the inputs.")] = None,
    output_names: Annotated[
        list[str] | None, Option(metavar="A,B", help="For the outputs.")
    ] = None,
    opset: Annotated[int, Option(help="18 or later.")] = 20,
    tolerance: flags.Tolerance = None,
    json: flags.Json = None,
    verbose: flags.Verbose = False,
) -> None:
    """Write a PyTorch program as ONNX, if their outputs match."""
    _dispatch_command(context)


app.command()(stream)


@app.command()
def inspect(
    context: Context,
    models: flags.Models,
    target: flags.Target = None,
    precision: flags.PrecisionFlag = None,
    fp16: flags.Fp16 = None,
    keep_fp32: flags.KeepFp32 = None,
    lift_float32_bases: flags.LiftBases = None,
    config: flags.Config = None,
    json: flags.Json = None,
    verbose: flags.Verbose = False,
) -> None:
    """List each transform, its replacement, and what TensorRT would refuse."""
    _dispatch_command(context)


@app.command(cls=ProfileCommand)
def convert(
    context: Context,
    model: flags.Model,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT.onnx", help="The converted model.")
    ],
    target: flags.Target = None,
    precision: flags.PrecisionFlag = None,
    fp16: flags.Fp16 = None,
    keep_fp32: flags.KeepFp32 = None,
    lift_float32_bases: flags.LiftBases = None,
    engine: Annotated[Path | None, Option(metavar="FILE", help="Also build this engine.")] = None,
    no_check: flags.NoCheck = False,
    shapes: flags.Shapes = None,
    min_shapes: flags.MinShapes = None,
    opt_shapes: flags.OptShapes = None,
    max_shapes: flags.MaxShapes = None,
    profile: flags.ProfileIndex = None,
    inputs: flags.Inputs = None,
    input: flags.SingleInput = None,
    expected: flags.Expected = None,
    tolerance: flags.Tolerance = None,
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
    require: flags.Require = None,
    skip: flags.Skip = None,
    seed: flags.Seed = None,
    state: flags.State = None,
    config: flags.Config = None,
    json: flags.Json = None,
    verbose: flags.Verbose = False,
) -> None:
    """Rewrite a model and check it. A failure writes nothing."""
    _dispatch_command(context)


@app.command(cls=ProfileCommand)
def build(
    context: Context,
    model: flags.Converted,
    output: Annotated[Path, Option("--output", "-o", metavar="ENGINE", help="The engine.")],
    lean: Annotated[
        bool, Option("--lean", help="Let TensorRT's lean runtime load it. Needs full TensorRT.")
    ] = False,
    shapes: flags.Shapes = None,
    min_shapes: flags.MinShapes = None,
    opt_shapes: flags.OptShapes = None,
    max_shapes: flags.MaxShapes = None,
    profile: flags.ProfileIndex = None,
    config: flags.Config = None,
    json: flags.Json = None,
    verbose: flags.Verbose = False,
) -> None:
    """Build a TensorRT engine, unless the existing one is up to date."""
    _dispatch_command(context)


@app.command(cls=ProfileCommand)
def package(
    context: Context,
    model: flags.Model,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The directory.")],
    target: flags.Target = None,
    precision: flags.PrecisionFlag = None,
    fp16: flags.Fp16 = None,
    keep_fp32: flags.KeepFp32 = None,
    lift_float32_bases: flags.LiftBases = None,
    no_check: flags.NoCheck = False,
    shapes: flags.Shapes = None,
    min_shapes: flags.MinShapes = None,
    opt_shapes: flags.OptShapes = None,
    max_shapes: flags.MaxShapes = None,
    profile: flags.ProfileIndex = None,
    inputs: flags.Inputs = None,
    input: flags.SingleInput = None,
    expected: flags.Expected = None,
    tolerance: flags.Tolerance = None,
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
    require: flags.Require = None,
    skip: flags.Skip = None,
    seed: flags.Seed = None,
    state: flags.State = None,
    arch: Annotated[
        list[str] | None, Option(metavar="sm_86,sm_90", help="The GPUs to compile kernels for.")
    ] = None,
    tensorrt_include: Annotated[
        Path | None, Option(metavar="DIR", help="Where TensorRT's C++ headers are.")
    ] = None,
    config: flags.Config = None,
    json: flags.Json = None,
    verbose: flags.Verbose = False,
) -> None:
    """Convert and check a model, and write a directory that Triton, trtexec or C++ serves."""
    _dispatch_command(context)


@app.command(cls=ProfileCommand)
def check(
    context: Context,
    models: flags.Models,
    converted: Annotated[
        Path | None,
        Option(metavar="OUT.onnx|DIR", help="Check this model or package, not a fresh conversion."),
    ] = None,
    engine: Annotated[
        Path | None, Option(metavar="FILE", help="Check this, not a fresh engine.")
    ] = None,
    target: flags.Target = None,
    precision: flags.PrecisionFlag = None,
    fp16: flags.Fp16 = None,
    keep_fp32: flags.KeepFp32 = None,
    lift_float32_bases: flags.LiftBases = None,
    shapes: flags.Shapes = None,
    min_shapes: flags.MinShapes = None,
    opt_shapes: flags.OptShapes = None,
    max_shapes: flags.MaxShapes = None,
    profile: flags.ProfileIndex = None,
    inputs: flags.Inputs = None,
    input: flags.SingleInput = None,
    expected: flags.Expected = None,
    tolerance: flags.Tolerance = None,
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
    require: flags.Require = None,
    skip: flags.Skip = None,
    seed: flags.Seed = None,
    state: flags.State = None,
    jobs: Annotated[
        int | None,
        Option("--jobs", "-j", min=1, help="Models at once.  [default: the cores, up to 8]"),
    ] = None,
    shard: Annotated[
        str | None,
        Option(metavar="I/N", help="Take every Nth model from the Ith, counting from 1."),
    ] = None,
    config: flags.Config = None,
    json: flags.Json = None,
    verbose: flags.Verbose = False,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    markdown: Annotated[
        Path | None, Option(metavar="FILE", help="Write a Markdown summary.")
    ] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a page with plots.")] = None,
) -> None:
    """Check conversions against onnxruntime."""
    _dispatch_command(context)


@app.command(cls=ProfileCommand)
def bench(
    context: Context,
    model: flags.Model,
    shapes: flags.Shapes = None,
    min_shapes: flags.MinShapes = None,
    opt_shapes: flags.OptShapes = None,
    max_shapes: flags.MaxShapes = None,
    profile: flags.ProfileIndex = None,
    inputs: flags.Inputs = None,
    precision: flags.PrecisionFlag = None,
    config: flags.Config = None,
    json: flags.Json = None,
    verbose: flags.Verbose = False,
) -> None:
    """Time each target on this GPU, or without one the native target on the CPU."""
    _dispatch_command(context)
