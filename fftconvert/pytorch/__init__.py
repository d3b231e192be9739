"""Exports PyTorch modules to ONNX. Only this package imports torch, once `export` is called."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import MissingRequirement, UsageError
from ..options import Tolerances
from ..results import Export


def export(
    module: Any,
    args: Any = None,
    path: str | os.PathLike[str] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int = 20,
    tolerance: float | None = None,
) -> Export:
    """Export a PyTorch module to an ONNX file, after verifying that both compute the same outputs.

    Args:
        module: A `torch.nn.Module`, an `ExportedProgram`, or the path of a `.pt2` file.
        args: The positional example inputs. By default, those that a program stores.
        path: The ONNX file to write. Weights too large for one file go to `<path>.data`.
        kwargs: The keyword example inputs.
        dynamic_shapes: As for `torch.export.export`. A string declares a dynamic axis of that name.
        input_names: The names of the input tensors, in order. By default, those in `forward`.
        output_names: The names of the output tensors, in order. By default, the keys of a returned
            dictionary, or `output`.
        opset_version: The ONNX opset, 18 or later.
        tolerance: The maximum relative error, in the L2 and the maximum norm. By default, 1e-4.

    Returns:
        The path, the input and output names, the node count, and the error at each compared shape.

    Raises:
        UsageError: An argument is invalid, or a file cannot be read or written.
        ConversionError: The module cannot be traced or translated, or it fixes a dynamic axis.
        ResultsDiffer: The model differs from the module, or lacks a branch that the module takes
            within the declared ranges.
        MissingRequirement: PyTorch or onnxscript is not installed.
    """
    if path is None and isinstance(args, str | os.PathLike):
        args, path = None, args
    if path is None:
        raise UsageError("The argument `path`, the ONNX file to write, is missing.")
    if not all(map(importlib.util.find_spec, ("torch", "onnxscript"))):
        raise MissingRequirement("Exporting needs PyTorch: pip install 'fftconvert[torch]'.")
    from .pipeline import ExportOptions, run_export

    options = ExportOptions(input_names, output_names, opset_version, Tolerances(tolerance))
    return run_export(module, args, kwargs, dynamic_shapes, Path(path), options)
