"""Detects the installed TensorRT distribution and the GPU."""

from __future__ import annotations

import importlib.metadata
import importlib.util
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

from fftconvert_plugins import find_tensorrt_module
from fftconvert_plugins.errors import CudaError

from ..errors import MissingRequirement, UsageError

if TYPE_CHECKING:
    from fftconvert_plugins.runtime.driver import Device

RTX = "tensorrt_rtx"
_BUILDER_MODULES = ("tensorrt", RTX)
_INSTALL_HINT = "install fftconvert[rtx] or fftconvert[tensorrt]"


@dataclass(frozen=True)
class TensorRTDistribution:
    module: str
    version: str

    @property
    def supports_plugins(self) -> bool:
        return self.module != RTX or [int(part) for part in self.version.split(".")[:2]] >= [1, 7]

    def __str__(self) -> str:
        return f"{'TensorRT-RTX' if self.module == RTX else 'TensorRT'} {self.version}"


def find_distribution() -> TensorRTDistribution:
    """Return `tensorrt` if it is installed, and else `tensorrt-rtx`, without importing either."""
    module = find_tensorrt_module(_BUILDER_MODULES)
    if module is None:
        raise MissingRequirement(f"TensorRT is not installed; {_INSTALL_HINT}.")
    # Wheels are named for the module, or for the module and a CUDA version.
    names = (f"{module}{suffix}" for suffix in ("", "_cu13", "_cu12"))
    installed = next(
        (candidate for name in names for candidate in importlib.metadata.distributions(name=name)),
        None,
    )
    return TensorRTDistribution(
        module, installed.version if installed else importlib.import_module(module).__version__
    )


def import_tensorrt(module_name: str) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except (ImportError, OSError) as error:
        raise MissingRequirement(f"{module_name} cannot be imported: {error}.") from error


def _require_bindings() -> None:
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        raise MissingRequirement(f"cuda-bindings is not installed; {_INSTALL_HINT}.")


def require_nvrtc() -> None:
    _require_bindings()
    from fftconvert_plugins.compiler.nvrtc import get_nvrtc_version

    try:
        get_nvrtc_version()
    except (RuntimeError, OSError) as error:
        raise MissingRequirement(f"NVRTC is not installed; {_INSTALL_HINT}.") from error


def get_gpu(ordinal: int | None = None) -> Device:
    """Return the GPU with this `ordinal`, or the calling thread's current GPU if it is None."""
    _require_bindings()
    from fftconvert_plugins.runtime.driver import count_devices, get_current_device, get_device

    try:
        if ordinal is None:
            return get_current_device()
        if not (isinstance(ordinal, int) and 0 <= ordinal < count_devices()):
            raise UsageError(
                f"There is no GPU {ordinal!r}; they count from 0 to {count_devices() - 1}."
            )
        return get_device(ordinal)
    except (CudaError, RuntimeError, OSError) as error:
        raise MissingRequirement("There is no NVIDIA GPU with a working driver.") from error


def get_gpu_name() -> str:
    return get_gpu().name
