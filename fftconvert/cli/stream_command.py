"""The arguments of `fftconvert stream`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Exit, Option

from . import flags


def stream(
    context: Context,
    model: flags.Model,
    output: Annotated[
        Path, Option("--output", "-o", metavar="STREAMING.onnx", help="The streaming model.")
    ],
    axis: Annotated[
        list[str] | None,
        Option(metavar="INPUT:AXIS", help="The time axis of an input, by index or name."),
    ] = None,
    chunk: Annotated[
        int | None, Option(metavar="COUNT", help="The elements along that axis in one step.")
    ] = None,
    shapes: flags.Shapes = None,
    inputs: flags.Inputs = None,
    input: flags.SingleInput = None,
    tolerance: flags.Tolerance = None,
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
    seed: flags.Seed = None,
    config: flags.Config = None,
    json: flags.Json = None,
    verbose: flags.Verbose = False,
) -> None:
    """Rewrite an offline model to take a chunk and its state, and check it."""
    from .run import run_command

    raise Exit(run_command("stream", context.params))
