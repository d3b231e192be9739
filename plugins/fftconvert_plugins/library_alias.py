"""Lets a loaded library be opened by a second name, without a symlink or LD_LIBRARY_PATH."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
import tempfile

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SHARED_OBJECT, _LOAD, _DYNAMIC, _STACK, _READ_WRITE = 3, 1, 2, 0x6474E551, 6
_NEEDED, _STRINGS, _SYMBOLS, _STRING_BYTES, _SONAME = 1, 5, 6, 10, 14


def _make_stub_library(name: str, needed: str) -> bytes:
    """Returns a 64-bit ELF object with no code, the SONAME `name`, and the dependency `needed`."""
    with open(sys.executable, "rb") as file:
        identity, _, machine, *_ = _HEADER.unpack(file.read(_HEADER.size))
    strings = f"\0{name}\0{needed}\0".encode()
    dynamic = _HEADER.size + 3 * _SEGMENT.size
    symbols = dynamic + 6 * 16
    symbol_bytes = 24
    size = symbols + symbol_bytes + len(strings)
    entries = {
        _SONAME: 1,
        _NEEDED: len(name) + 2,
        _SYMBOLS: symbols,
        _STRINGS: symbols + symbol_bytes,
        _STRING_BYTES: len(strings),
        0: 0,
    }
    sizes = _HEADER.size, _SEGMENT.size
    return b"".join(
        [
            _HEADER.pack(
                identity, _SHARED_OBJECT, machine, 1, 0, sizes[0], 0, 0, *sizes, 3, 0, 0, 0
            ),
            _SEGMENT.pack(_LOAD, _READ_WRITE, 0, 0, 0, size, size, os.sysconf("SC_PAGESIZE")),
            _SEGMENT.pack(_DYNAMIC, _READ_WRITE, dynamic, dynamic, dynamic, 96, 96, 8),
            _SEGMENT.pack(_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),
            *(struct.pack("<QQ", *entry) for entry in entries.items()),
            bytes(symbol_bytes),
            strings,
        ]
    )


def add_alias(name: str, loaded_name: str) -> None:
    """Makes `dlopen(name)` find the symbols of the library `loaded_name`, unless `name` resolves.

    The dynamic loader matches a name against the SONAME of every loaded object, and looks up
    symbols in that object's dependencies. The stub stays mapped after its file is deleted.
    """
    try:
        ctypes.CDLL(name)
    except OSError:
        with tempfile.NamedTemporaryFile(prefix="fftconvert-", buffering=0) as stub:
            stub.write(_make_stub_library(name, loaded_name))
            ctypes.CDLL(stub.name)
