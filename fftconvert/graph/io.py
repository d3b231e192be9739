"""Loads and saves models losslessly. External weights stay on disk throughout."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import uuid
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, EncodeError
from numpy.typing import NDArray

from ..errors import ConversionError, UsageError
from ..files import get_data_path, wrap_os_errors
from .protos import iterate_tensors
from .validation import validate_model

type ModelSource = str | os.PathLike[str] | onnx.ModelProto | Any
"""A path, a ModelProto or a graphsurgeon Graph."""

_NON_ONNX_MAGIC = {
    b"version https://git-lfs": "is a Git LFS pointer; fetch the model with `git lfs pull`",
    b"PK\x03\x04": "is a zip archive, such as a PyTorch checkpoint; export the model to ONNX first",
    **dict.fromkeys(
        (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"),
        "is a pickle, such as a PyTorch checkpoint; export the model to ONNX first",
    ),
}
_MAX_PROTOBUF_BYTES = 2**31 - 1
_COPY_CHUNK_BYTES = 16 << 20
_DATA_ALIGNMENT = 4096
_MAPPED_DTYPES: dict[int, str] = {onnx.TensorProto.FLOAT: "<f4", onnx.TensorProto.FLOAT16: "<f2"}
_MIN_MAPPED_BYTES = 1 << 20
"""Only large weights are memory-mapped, since each mapping holds a file descriptor."""
_PARSE_ERRORS = (
    DecodeError,
    UnicodeDecodeError,
    json_format.ParseError,
    text_format.ParseError,
    onnx.parser.ParseError,
)
_WEIGHTS_KEY = "fftconvert.weights"
_EXTERNAL_DATA_REGISTRY: dict[str, tuple[Path, str, dict[Path, tuple[int, ...]]]] = {}
"""For each value of _WEIGHTS_KEY: the model's directory, its name, and its data files' versions."""


@dataclass(frozen=True)
class FileRange:
    path: Path
    offset: int
    length: int


@dataclass
class Model:
    proto: onnx.ModelProto
    base_directory: Path
    """The directory that the locations of external data are relative to."""
    name: str

    def copy(self) -> Model:
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return Model(proto, self.base_directory, self.name)

    def list_external_tensors(self) -> list[onnx.TensorProto]:
        return [
            t for t in iterate_tensors(self.proto) if t.data_location == onnx.TensorProto.EXTERNAL
        ]

    def list_data_files(self) -> list[Path]:
        return sorted({self._locate_data(tensor).path for tensor in self.list_external_tensors()})

    def _locate_data(self, tensor: onnx.TensorProto) -> FileRange:
        """Return the byte range of an external `tensor`. Raises UsageError if it is unreadable."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = str(entries.get("location", ""))
        prefix = f"{self.name} stores '{tensor.name}' in '{location}', which"
        path = self.base_directory / location
        # Model hubs symlink the model and its data into one store, which is allowed as well.
        roots = (
            self.base_directory.resolve(),
            (self.base_directory / Path(self.name).name).resolve().parent,
        )
        if "\0" in location or not any(path.resolve().is_relative_to(root) for root in roots):
            raise UsageError(f"{prefix} is outside the model's directory.")
        if not path.is_file():
            raise UsageError(f"{prefix} is missing; put that file in the model's directory.")
        file_size = path.stat().st_size
        fields = [entries.get(key, "0") for key in ("offset", "length")]
        if not all(text.isdecimal() for text in fields) or sum(map(int, fields)) > file_size:
            raise UsageError(f"{prefix} is too short; it may be truncated or a Git LFS pointer.")
        offset, length = map(int, fields)
        return FileRange(path, offset, length if "length" in entries else file_size - offset)

    def inline_tensor(self, tensor: onnx.TensorProto) -> onnx.TensorProto:
        """Return `tensor`, or a copy that holds its external data."""
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return tensor
        source = self._locate_data(tensor)
        data = np.fromfile(source.path, np.uint8, source.length, offset=source.offset).tobytes()
        return onnx.TensorProto(
            name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data
        )

    def read_array(self, tensor: onnx.TensorProto) -> NDArray[Any]:
        is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
        try:
            if is_external and tensor.data_type in _MAPPED_DTYPES:
                source = self._locate_data(tensor)
                dtype = np.dtype(_MAPPED_DTYPES[tensor.data_type])
                shape = tuple(tensor.dims)
                if _MIN_MAPPED_BYTES <= source.length == math.prod(shape) * dtype.itemsize:
                    return np.asarray(np.memmap(source.path, dtype, "r", source.offset, shape))
            return onnx.numpy_helper.to_array(self.inline_tensor(tensor))
        except (ValueError, TypeError, KeyError) as error:
            raise UsageError(f"{self.name} has a corrupt tensor '{tensor.name}'.") from error

    def densify_tensor(self, sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        values = self.read_array(sparse.values)
        indices = self.read_array(sparse.indices)
        try:
            array = np.zeros(tuple(sparse.dims), values.dtype)
            if indices.ndim == 1:  # Offsets into the flattened tensor, instead of coordinates.
                array.reshape(-1)[indices] = values
            else:
                array[*np.atleast_2d(indices.T)] = values
        except (ValueError, IndexError) as error:
            raise UsageError(f"{self.name} has a corrupt tensor '{sparse.values.name}'.") from error
        return onnx.numpy_helper.from_array(array, sparse.values.name)

    def register_external_data(self) -> onnx.ModelProto:
        """Add a metadata entry by which `load_model` finds the data files, and return `proto`."""
        if paths := self.list_data_files():
            key = uuid.uuid4().hex
            versions = {path.absolute(): _get_file_version(path) for path in paths}
            _EXTERNAL_DATA_REGISTRY[key] = self.base_directory.absolute(), self.name, versions
            self.proto.metadata_props.add(key=_WEIGHTS_KEY, value=key)
        return self.proto

    def save(self, path: Path) -> Model:
        """Write `path` and any external data to `<path>.data`, and return the saved model.

        The tensors of `self` then refer to the new file, so `self` must not be used again.
        """
        if tensors := self.list_external_tensors():
            self._copy_data(tensors, get_data_path(path))
        path.write_bytes(self.serialize_proto())
        return Model(self.proto, path.parent, self.name)

    def serialize_proto(self) -> bytes:
        with contextlib.suppress(EncodeError):
            if len(data := bytes(self.proto.SerializeToString())) <= _MAX_PROTOBUF_BYTES:
                return data
        raise ConversionError(f"{self.name} exceeds protobuf's 2 GB; save it with external data.")

    def _copy_data(self, tensors: list[onnx.TensorProto], path: Path) -> None:
        offsets: dict[FileRange, int] = {}
        with path.open("wb") as writer:
            for tensor in tensors:
                source = self._locate_data(tensor)
                if source not in offsets:
                    writer.write(bytes(-writer.tell() % _DATA_ALIGNMENT))
                    offsets[source] = writer.tell()
                    with source.path.open("rb") as reader:
                        reader.seek(source.offset)
                        for remaining in range(source.length, 0, -_COPY_CHUNK_BYTES):
                            writer.write(reader.read(min(_COPY_CHUNK_BYTES, remaining)))
                del tensor.external_data[:]
                entries = {
                    "location": path.name,
                    "offset": offsets[source],
                    "length": source.length,
                }
                for key, value in entries.items():
                    tensor.external_data.add(key=key, value=str(value))


def read_proto(path: Path) -> onnx.ModelProto:
    with wrap_os_errors("read", path), path.open("rb") as file:
        if not (header := file.peek(64)):
            raise UsageError(f"{path} is empty.")
        for magic, description in _NON_ONNX_MAGIC.items():
            if header.startswith(magic):
                raise UsageError(f"{path} {description}.")
        if not path.is_file() or path.stat().st_size > _MAX_PROTOBUF_BYTES:
            raise UsageError(f"{path} is not an ONNX file of at most 2 GB.")
        # The suffix selects the format, but a binary model may have any suffix.
        suffix_format = onnx.serialization.registry.get_format_from_file_extension(path.suffix)
        for file_format in dict.fromkeys((suffix_format or "protobuf", "protobuf")):
            with contextlib.suppress(*_PARSE_ERRORS), warnings.catch_warnings(action="ignore"):
                return onnx.load(path, file_format, load_external_data=False)
    if suffix_format not in (None, "protobuf"):
        raise UsageError(
            f"{path} is not a model in ONNX's {suffix_format} format, nor a binary one."
        )
    raise UsageError(f"{path} is truncated or is not an ONNX model.")


def _get_file_version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _pop_registry_key(proto: onnx.ModelProto) -> str | None:
    """Remove and return the metadata value that `Model.register_external_data` added."""
    for index, entry in enumerate(proto.metadata_props):
        if entry.key == _WEIGHTS_KEY:
            return str(proto.metadata_props.pop(index).value)
    return None


def _resolve_external_data(model: Model, key: str) -> Model:
    if key in _EXTERNAL_DATA_REGISTRY:
        directory, name, versions = _EXTERNAL_DATA_REGISTRY[key]
        if all(path.is_file() and _get_file_version(path) == versions[path] for path in versions):
            return Model(model.proto, directory, name)
    raise UsageError(
        f"The external weights of {model.name} have changed since it was converted, or it was "
        "converted in another process; pass the converted file's path."
    )


def load_model(source: ModelSource) -> Model:
    """Return a validated copy of `source`. The caller's object is never modified."""
    graphsurgeon = sys.modules.get("onnx_graphsurgeon")
    if isinstance(source, str | os.PathLike):
        model = Model(read_proto(Path(source)), Path(source).parent, os.fspath(source))
    elif isinstance(source, onnx.ModelProto):
        model = Model(source, Path(), source.graph.name or "the model").copy()
    elif graphsurgeon and isinstance(source, graphsurgeon.Graph):
        model = Model(graphsurgeon.export_onnx(source), Path(), source.name or "the model")
    else:
        raise UsageError(
            f"A model is a path, a ModelProto or a Graph, not {type(source).__name__}."
        )
    validate_model(model.proto, model.name)
    key = _pop_registry_key(model.proto)
    if key and isinstance(source, onnx.ModelProto) and model.list_external_tensors():
        model = _resolve_external_data(model, key)
    model.list_data_files()  # Raises if one is unreadable.
    return model
