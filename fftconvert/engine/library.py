"""Compiles the C++ plugin library against the user's TensorRT headers."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import fftconvert_plugins

from ..errors import MissingRequirement

LIBRARY_NAME = "libfftconvert.so"
ERROR_FUNCTION = "fftconvert_take_error"
SOURCES = Path(fftconvert_plugins.__file__).with_name("native")
_HEADER = "NvInferRuntime.h"
_HEADER_SOURCE_HINT = (
    "They come with the TensorRT SDK, with Debian's libnvinfer-headers-dev, and as include/ of "
    "https://github.com/NVIDIA/TensorRT; pass their directory as --tensorrt-include."
)


def _list_default_directories() -> list[str]:
    variables = ("CPLUS_INCLUDE_PATH", "CPATH", "TENSORRT_ROOT", "TRT_ROOT", "CONDA_PREFIX")
    return [
        *(
            directory
            for name in variables
            for directory in os.environ.get(name, "").split(os.pathsep)
            if directory
        ),
        f"/usr/include/{sysconfig.get_config_var('MULTIARCH')}",
        *("/usr", "/usr/local", "/usr/local/tensorrt", "/opt/tensorrt"),
    ]


def find_headers(include_directory: Path | None) -> Path:
    """Return the directory with TensorRT's headers: `include_directory`, or its `include/`.

    If `include_directory` is None, the default directories are searched.
    """
    for directory in (
        [include_directory] if include_directory else map(Path, _list_default_directories())
    ):
        for candidate in (directory, directory / "include"):
            if os.path.isfile(candidate / _HEADER):
                return candidate
    location = f"in {include_directory}" if include_directory else "in the default directories"
    raise MissingRequirement(
        f"TensorRT's headers ({_HEADER}) are not {location}. {_HEADER_SOURCE_HINT}"
    )


def find_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "g++")
    if not shutil.which(command[0]):
        raise MissingRequirement(
            f"There is no {command[0]}; install g++, or name a compiler in CXX."
        )
    return command


def compile_library(headers: Path, path: Path) -> None:
    command = [
        *find_compiler(),
        *"-std=c++17 -O2 -s -shared -fPIC -fvisibility=hidden -pthread -x c++ -".split(),
        *("-I", str(SOURCES), "-I", str(SOURCES / "include"), "-isystem", str(headers.absolute())),
        *"-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL".split(),
        "-Wl,-z,nodelete",  # TensorRT's registry keeps pointers into the library after a dlclose.
        *(f"-Wl,-soname,{LIBRARY_NAME}", "-ldl", "-o", str(path.absolute())),
    ]
    # A single translation unit parses the standard headers once, which halves the time.
    translation_unit = "".join(
        f'#include "{file.name}"\n' for file in sorted(SOURCES.glob("*.cpp"))
    )
    result = subprocess.run(
        command, input=translation_unit, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        first_error = next(
            (line for line in result.stderr.splitlines() if "error" in line), result.stderr
        )
        raise MissingRequirement(
            f"The plugin library needs C++17 and the headers of TensorRT 10.3 or later, and does "
            f"not compile with those in {headers}: {first_error.strip()[:400]}"
        )


def take_library_error() -> str | None:
    """Return and clear this thread's last error in the plugin library, if that is loaded."""
    with contextlib.suppress(OSError):
        take_error = getattr(ctypes.CDLL(LIBRARY_NAME, os.RTLD_NOLOAD), ERROR_FUNCTION)
        take_error.restype = ctypes.c_char_p
        if message := take_error():
            return str(message.decode(errors="replace"))
    return None


def read_glibc_version(library: Path) -> str | None:
    """Return the oldest glibc that loads `library`, or None if it uses another C library."""
    minor_versions = re.findall(rb"\0GLIBC_2\.(\d+)", library.read_bytes())
    return f"2.{max(map(int, minor_versions))}" if minor_versions else None
