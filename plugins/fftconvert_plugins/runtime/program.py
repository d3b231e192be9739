"""A compiled node as data, and its serialization. plugins/native/program.cpp reads the same format.

After the header, every number is eight little-endian bytes. A tuple or a string is its length and
then its content, a record is its fields in order, and a step is its tag and then its record.
"""

from __future__ import annotations

import enum
import io
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import ProgramError

FORMAT = 2
"""Format 2 skips a step of zero blocks, which format 1 never has. The layout is the same."""
KERNEL_NAME = "fftconvert_kernel"
_MAGIC = b"FFTP"
_HEADER = struct.Struct("<4sII")
"""The magic, the format, and the CRC-32 of the rest."""
_INTEGER = struct.Struct("<q")

type Slot = int
"""An index into `Program.formulas`, which stands for that formula's value."""
type Blob = int
"""An index into `Program.blobs`."""


class Opcode(enum.IntEnum):
    """Programs store these values. Up to CEIL_DIV they are TensorRT's DimensionOperation."""

    SUM = 0
    PROD = 1
    MAX = 2
    MIN = 3
    SUB = 4
    EQUAL = 5
    LESS = 6
    FLOOR_DIV = 7
    CEIL_DIV = 8
    CONSTANT = 9
    INPUT_EXTENT = 10
    """Its operands are an input and an axis."""
    OUTPUT_EXTENT = 11
    """Its operands are an output and the axis whose extent the node's shape input gives."""
    PROCESSOR_COUNT = 12


@dataclass(frozen=True)
class Operand:
    dtype: int
    """The value of TensorRT's DataType."""
    alignment: int
    shape: tuple[Slot, ...]


@dataclass(frozen=True)
class Precondition:
    condition: Slot
    message: str


@dataclass(frozen=True)
class Kernel:
    """Its parameters are a launch's pointers, the table, then the launch's scalars."""

    image: Blob
    table: Blob
    threads: int
    shared_bytes: int


@dataclass(frozen=True)
class Pointer:
    buffer: int
    """Counts the inputs, then the outputs, then the workspace."""
    offset: Slot


@dataclass(frozen=True)
class Launch:
    kernel: int
    blocks: Slot
    pointers: tuple[Pointer, ...]
    scalars: tuple[Slot, ...]


@dataclass(frozen=True)
class CufftCall:
    """The arguments of cufftMakePlanMany64 and cufftXtExec, for dense data."""

    type: int
    direction: int
    batch: Slot
    pointers: tuple[Pointer, ...]
    lengths: tuple[Slot, ...]


type Step = Launch | CufftCall


@dataclass(frozen=True)
class Variant:
    guard: Slot
    workspace: Slot
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Binary:
    """The code for one architecture. A node runs the first variant whose guard holds."""

    architecture: int
    compatible_architectures: tuple[int, ...]
    """Those that its cubins run on. PTX lists none, and runs on any later one."""
    min_driver_version: int
    kernels: tuple[Kernel, ...]
    variants: tuple[Variant, ...]


@dataclass(frozen=True)
class Program:
    formulas: tuple[tuple[int, ...], ...]
    """Each is an Opcode and two operands. The operands of arithmetic are earlier slots."""
    blobs: tuple[bytes, ...]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    preconditions: tuple[Precondition, ...]
    own_workspace: int
    """Bytes to allocate for each execution context instead of TensorRT's workspace, or -1."""
    binaries: tuple[Binary, ...]
    """A GPU uses the first one that is compatible with it."""


_STORED_FIELDS: dict[type, dict[str, Any]] = {
    Operand: {"dtype": int, "alignment": int, "shape": [int]},
    Precondition: {"condition": int, "message": str},
    Kernel: {"image": int, "table": int, "threads": int, "shared_bytes": int},
    Pointer: {"buffer": int, "offset": int},
    Launch: {"kernel": int, "blocks": int, "pointers": [Pointer], "scalars": [int]},
    CufftCall: {
        "type": int,
        "direction": int,
        "batch": int,
        "pointers": [Pointer],
        "lengths": [int],
    },
    Variant: {"guard": int, "workspace": int, "steps": [Step]},
    Binary: {
        "architecture": int,
        "compatible_architectures": [int],
        "min_driver_version": int,
        "kernels": [Kernel],
        "variants": [Variant],
    },
    Program: {
        "formulas": [[int]],
        "blobs": [bytes],
        "inputs": [Operand],
        "outputs": [Operand],
        "preconditions": [Precondition],
        "own_workspace": int,
        "binaries": [Binary],
    },
}
"""The fields of each record in stored order. `[T]` is a sequence of T."""
_STEP_TAGS: dict[type, int] = {Launch: 0, CufftCall: 1}
_STEP_TYPES = {tag: step_type for step_type, tag in _STEP_TAGS.items()}


def _encode_value(value: Any, stored_type: Any) -> Iterator[bytes]:
    if stored_type is int:
        yield _INTEGER.pack(value)
    elif stored_type in (bytes, str):
        data = value.encode() if stored_type is str else value
        yield _INTEGER.pack(len(data)) + data
    elif stored_type is Step:
        yield _INTEGER.pack(_STEP_TAGS[type(value)])
        yield from _encode_value(value, type(value))
    elif isinstance(stored_type, list):
        yield _INTEGER.pack(len(value))
        for item in value:
            yield from _encode_value(item, stored_type[0])
    else:
        for name, field_type in _STORED_FIELDS[stored_type].items():
            yield from _encode_value(getattr(value, name), field_type)


def _decode_value(stream: io.BytesIO, stored_type: Any) -> Any:
    if isinstance(stored_type, type) and (fields := _STORED_FIELDS.get(stored_type)):
        return stored_type(**{name: _decode_value(stream, fields[name]) for name in fields})
    (value,) = _INTEGER.unpack(stream.read(_INTEGER.size))
    if stored_type is int:
        return value
    if stored_type in (bytes, str):
        data = stream.read(value)
        return data.decode() if stored_type is str else data
    if stored_type is Step:
        return _decode_value(stream, _STEP_TYPES[value])
    return tuple(_decode_value(stream, stored_type[0]) for _ in range(value))


def serialize_program(program: Program) -> bytes:
    body = b"".join(_encode_value(program, Program))
    return _HEADER.pack(_MAGIC, FORMAT, zlib.crc32(body)) + body


def deserialize_program(data: bytes) -> Program:
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise ProgramError("the program is damaged")
    (_, version, checksum), body = _HEADER.unpack_from(data), data[_HEADER.size :]
    if not 1 <= version <= FORMAT:
        raise ProgramError(
            f"the program has format {version}, and this runtime reads 1 to {FORMAT}; "
            "update fftconvert"
        )
    if zlib.crc32(body) != checksum:
        raise ProgramError("the program is damaged")
    program: Program = _decode_value(io.BytesIO(body), Program)
    return program
