"""Finds the shared libraries that a plan embeds, without passing the plan to TensorRT."""

import re

from .library import ERROR_FUNCTION

# A 64-bit little-endian ELF header of type ET_DYN, for x86-64 or AArch64. Cubins are ELF files
# too, but for the machine EM_CUDA.
_SHARED_OBJECT_HEADER = re.compile(rb"\x7fELF\x02\x01\x01.{9}\x03\x00[\x3e\xb7]\x00", re.DOTALL)


def has_host_code(plan: bytes) -> bool:
    """Whether `plan` holds an uncompressed library. A plan that was crafted to hide one passes."""
    return _SHARED_OBJECT_HEADER.search(plan) is not None


def embeds_plugin_library(plan: bytes) -> bool:
    """Whether `plan` holds our own library, as the packages of version 0.2.0 do."""
    return has_host_code(plan) and ERROR_FUNCTION.encode() in plan
