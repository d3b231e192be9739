"""NVRTC, behind a bounded disk cache that processes can share."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import tempfile
from functools import lru_cache
from pathlib import Path

from cuda.bindings import nvrtc

from ..errors import CudaError
from ..runtime.driver import unwrap_result

MAX_CACHED_KERNELS = 2048
_DIGEST_BYTES = 32
_logger = logging.getLogger(__name__)


def _get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fftconvert"
    return Path(os.environ.get("FFTCONVERT_CACHE_DIR") or default) / "kernels"


def get_nvrtc_version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def list_supported_architectures() -> list[int]:
    return list(unwrap_result(nvrtc.nvrtcGetSupportedArchs()))


def get_min_driver_version(*, ptx: bool) -> int:
    """In the format of cuDriverGetVersion. A cubin runs on any driver of its major version."""
    major, minor = get_nvrtc_version()
    return 1000 * major + 10 * minor * ptx


def _make_options(architecture: int, ptx: bool) -> list[bytes]:
    target = f"--gpu-architecture={'compute' if ptx else 'sm'}_{architecture}"
    flags = "--std=c++17 --prec-sqrt=false --prec-div=false --minimal --disable-warnings"
    return f"{target} {flags}".encode().split()


def compile_source(source: str, architecture: int, ptx: bool = False) -> bytes:
    _logger.debug("Running NVRTC on %d lines for sm_%d", source.count("\n"), architecture)
    program = unwrap_result(nvrtc.nvrtcCreateProgram(source.encode(), b"fftconvert.cu", 0, [], []))
    try:
        options = _make_options(architecture, ptx)
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(unwrap_result(nvrtc.nvrtcGetProgramLogSize(program)))
            unwrap_result(nvrtc.nvrtcGetProgramLog(program, log))
            raise CudaError(f"NVRTC cannot compile for sm_{architecture}: {log.decode()[:2000]}")
        image_type = "PTX" if ptx else "CUBIN"
        image = bytearray(unwrap_result(getattr(nvrtc, f"nvrtcGet{image_type}Size")(program)))
        unwrap_result(getattr(nvrtc, f"nvrtcGet{image_type}")(program, image))
        return bytes(image)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _write_cache_entry(path: Path, image: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".part", delete=False) as file:
        file.write(hashlib.sha256(image).digest() + image)
    os.replace(file.name, path)
    entries = list(path.parent.glob("*.cubin"))
    if len(entries) > MAX_CACHED_KERNELS:
        for stale in sorted(entries, key=os.path.getmtime)[:-MAX_CACHED_KERNELS]:
            stale.unlink()


@lru_cache(maxsize=128)
def get_image(source: str, architecture: int, ptx: bool = False) -> bytes:
    """Compiles `source` unless the cache has an intact entry. The cache may be read-only."""
    key = repr((source, _make_options(architecture, ptx), get_nvrtc_version()))
    path = _get_cache_directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            with contextlib.suppress(OSError):
                path.touch()
            return entry[_DIGEST_BYTES:]
    image = compile_source(source, architecture, ptx)
    with contextlib.suppress(OSError):
        _write_cache_entry(path, image)
    return image
