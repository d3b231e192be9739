"""fftconvert's TensorRT plugins, which are all that a serving process needs."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from types import ModuleType

from .library_alias import add_alias

TENSORRT_MODULES = ("tensorrt", "tensorrt_rtx", "tensorrt_lean")


def find_tensorrt_module(candidates: tuple[str, ...] = TENSORRT_MODULES) -> str | None:
    """Returns the first of `candidates` that is imported, or else the first that is installed."""
    imported = [name for name in candidates if sys.modules.get(name)]
    return next(iter(imported or filter(importlib.util.find_spec, candidates)), None)


def prepare_tensorrt(trt: ModuleType) -> None:
    """Must run before a plugin node is parsed, whichever library implements the plugin."""
    if trt.__name__ == "tensorrt_rtx":
        # At a plugin node, its parser opens a name that the wheel lacks, and aborts without it.
        add_alias("libtensorrt_rtx.so", f"libtensorrt_rtx.so.{trt.__version__.partition('.')[0]}")
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(None, "")


def register(trt: ModuleType | None = None) -> list[str]:
    """Registers fftconvert's plugins. Call it before parsing a model or loading an engine.

    Calling it again has no effect. TensorRT's own FFTPlugin, where there is one, is not replaced.

    Args:
        trt: The TensorRT module. By default, the one that is imported, or else installed.

    Returns:
        The names of the operators that fftconvert's plugins now implement.

    Raises:
        ImportError: `trt` is None and no TensorRT is installed.
    """
    from .ops import OP_DEFINITIONS, FftOp
    from .plugin import get_creator
    from .state import COMPILED_NAME, NAMESPACE, VERSION

    trt = trt or importlib.import_module(find_tensorrt_module() or TENSORRT_MODULES[0])
    prepare_tensorrt(trt)
    registry = trt.get_plugin_registry()
    creators = {(c.name, c.plugin_version, c.plugin_namespace): c for c in registry.all_creators}

    def add_creator(name: str, namespace: str) -> bool:
        creator = get_creator(trt, name, namespace, OP_DEFINITIONS.get(name))
        existing = creators.get((name, VERSION, namespace))
        return existing is creator or (
            existing is None and registry.register_creator(creator, namespace)
        )

    # These serve nodes that NVIDIA's FFTPlugin must not run, and nodes that are already compiled.
    add_creator(FftOp.NAME, NAMESPACE)
    add_creator(COMPILED_NAME, NAMESPACE)
    registered = [name for name, op in OP_DEFINITIONS.items() if add_creator(name, op.NAMESPACE)]
    if FftOp.NAME not in registered:
        preload_cufft()
    return registered


def preload_cufft() -> None:
    """C++ plugins open cuFFT by its bare name, which finds pip's copy only once that is loaded."""
    from .errors import CudaError
    from .runtime.cufft import load_cufft

    with contextlib.suppress(CudaError):  # Most nodes do not need it, and the others report it.
        load_cufft()


__all__ = ["register"]
