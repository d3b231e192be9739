"""Collects TensorRT's error messages, and reduces them to the part that users can act on."""

from __future__ import annotations

import re
from types import ModuleType
from typing import Any

# TensorRT-RTX builds without a driver, but logs its absence and appends that to parser errors.
_NO_DRIVER_ERROR = re.compile(
    r"(\[\S+\] )?Error Code 1: Cuda Runtime \([^()]*\(cudaError 35[^()]*\)\)"
)
_SOURCE_LOCATION = re.compile(r"\.? In \w+ at \S+:\d+")


def clean_message(message: str) -> str:
    """Remove the no-driver error, C++ source locations and the condition of a failed assertion."""
    text = _SOURCE_LOCATION.sub("", _NO_DRIVER_ERROR.sub("", " ".join(message.split())))
    return text.rpartition('&& "')[2].rstrip('". ')


def make_error_logger(trt: ModuleType, errors: list[str]) -> Any:
    """Return a TensorRT logger that appends each error message to `errors`."""

    class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
        def log(self, severity: Any, message: str) -> None:
            is_error = int(severity) <= int(trt.ILogger.Severity.ERROR)
            if is_error and (text := clean_message(message)):
                errors.append(text)

    return Logger()
