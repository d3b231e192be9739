"""Converts the Fourier transforms in ONNX models for TensorRT, and checks the result."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .errors import (
    CheckInconclusive,
    ConversionError,
    FFTConvertError,
    MissingRequirement,
    ResultsDiffer,
    UsageError,
)
from .results import Build, Check, Conversion, Inspection, Package, Streaming
from .version import VERSION as __version__

if TYPE_CHECKING:
    from .api import build, check, convert, inspect, package
    from .engine.runner import Engine
    from .pytorch import export
    from .streaming import stream

# Imported on first use, so that --help and a process that only serves never load onnx.
_LAZY = {
    "inspect": "api",
    "convert": "api",
    "build": "api",
    "check": "api",
    "package": "api",
    "export": "pytorch",
    "stream": "streaming",
    "Engine": "engine.runner",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'fftconvert' has no attribute '{name}'")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


__all__ = [
    "Build",
    "Check",
    "CheckInconclusive",
    "Conversion",
    "ConversionError",
    "Engine",
    "FFTConvertError",
    "Inspection",
    "MissingRequirement",
    "Package",
    "ResultsDiffer",
    "Streaming",
    "UsageError",
    "__version__",
    "build",
    "check",
    "convert",
    "export",
    "inspect",
    "package",
    "stream",
]
