"""Translates PyTorch's errors into one sentence that names the operator and the user's line."""

import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..errors import ConversionError, FFTConvertError

LIBRARY_DIRECTORIES = (
    os.path.join(Path(torch.__file__).parent, ""),
    os.path.join(Path(__file__).parents[1], ""),
)
"""The directories of PyTorch and of this package, whose stack frames are not the user's."""
_DATA_HINT = (
    " That code reads a tensor's values into Python. Pass the value as a Python number, write the "
    "branch with torch.where or torch.cond, or if it derives from a size, make that axis static."
)
_FRAME = re.compile(r'File "([^"]+)", line (\d+), in [^\n]*\n(?: +(?!File ")(\S[^\n]*))?')


def format_user_location(stack: str) -> str:
    """Return " at file:line (`code`)" for the user's innermost frame in `stack`, if any."""
    for path, line, code in reversed(_FRAME.findall(stack + "\n")):
        if (
            not path.startswith((*LIBRARY_DIRECTORIES, "<eval_with_key>"))
            and "contextlib" not in path
        ):
            return f" at {path}:{line}" + (f" (`{code.strip()}`)" if code else "")
    return ""


def is_raised_by_user(error: BaseException) -> bool:
    """Whether the innermost frame of `error` is outside PyTorch and this package."""
    return not traceback.extract_tb(error.__traceback__)[-1].filename.startswith(
        LIBRARY_DIRECTORIES
    )


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`. PyTorch's messages can be hundreds of lines long."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0].rstrip(".") if lines else type(error).__name__


def make_export_error(error: BaseException, node: fx.Node) -> FFTConvertError:
    if isinstance(error, FFTConvertError):
        return error
    location = format_user_location(node.meta.get("stack_trace") or "")
    return ConversionError(f"Cannot export {node.target}{location}: {summarize_error(error)}.")


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _find_current_node(causes: list[BaseException]) -> fx.Node | None:
    """Return the node that a failed PyTorch pass was processing, from its local variables."""
    frames = (frame for error in causes for frame, _ in traceback.walk_tb(error.__traceback__))
    candidates = (frame.f_locals.get(name) for frame in frames for name in ("node", "n"))
    return next(
        (x for x in candidates if isinstance(x, fx.Node) and x.meta.get("stack_trace")), None
    )


@contextmanager
def translate_errors(action: str) -> Iterator[None]:
    """Raise any error of the block as a ConversionError that begins with "Cannot `action`"."""
    try:
        yield
    except Exception as error:
        causes = list(_iterate_causes(error))
        if own_error := next(
            (cause for cause in causes if isinstance(cause, FFTConvertError)), None
        ):
            raise own_error from own_error.__cause__
        if node := _find_current_node(causes):
            raise make_export_error(causes[-1], node) from error
        location = format_user_location("".join(traceback.format_tb(causes[-1].__traceback__)))
        is_data = isinstance(causes[-1], GuardOnDataDependentSymNode)
        raise ConversionError(
            f"Cannot {action}{location}: {summarize_error(causes[-1])}.{_DATA_HINT * is_data}"
        ) from error
