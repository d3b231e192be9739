"""Hashes that show whether an engine is intact, and which model it was built from."""

from __future__ import annotations

import hashlib
from pathlib import Path

import fftconvert_plugins

from ..errors import UsageError
from ..files import wrap_os_errors
from ..graph.io import Model
from ..graph.metadata import remove_metadata_entry
from ..graph.protos import iterate_tensors
from ..profiles import PROFILES_KEY
from ..results import Build
from .record import get_record_path, read_record


def hash_file(path: Path) -> str:
    with wrap_os_errors("read", path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_model(model: Model) -> str:
    """Return a hash of `model` that ignores its profiles and where its weights are stored."""
    skeleton = model.copy()
    remove_metadata_entry(skeleton.proto, PROFILES_KEY)
    for tensor in iterate_tensors(skeleton.proto):
        tensor.raw_data = hashlib.sha256(model.inline_tensor(tensor).raw_data).digest()
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return hashlib.sha256(skeleton.serialize_proto()).hexdigest()


def hash_compiler(*, has_plugins: bool) -> str:
    """Return a hash of the code that affects an engine: the build worker, the plugins and NVRTC."""
    files = [Path(__file__).with_name("build_worker.py")]
    nvrtc_version = None
    if has_plugins:
        from fftconvert_plugins.compiler.nvrtc import get_nvrtc_version

        sources = Path(fftconvert_plugins.__file__).parent.rglob("*")
        files += sorted(file for file in sources if file.suffix in (".py", ".cuh"))
        nvrtc_version = get_nvrtc_version()
    return hashlib.sha256(repr((nvrtc_version, *map(hash_file, files))).encode()).hexdigest()


def _hash_model_files(model: Model) -> str:
    """Return the model hash in the form that the records of version 0.1.0 store."""
    graph = hashlib.sha256(model.serialize_proto())
    weights = bytes.fromhex("".join(map(hash_file, model.list_data_files())))
    return (hashlib.sha256(graph.digest() + weights) if weights else graph).hexdigest()


def read_verified_record(engine: Path) -> Build | None:
    """Return the record of `engine`, if it has one. Raise if the hash of the file differs."""
    digest = hash_file(engine)
    record = read_record(engine)
    if record and record.engine_sha256 != digest:
        raise UsageError(
            f"{engine} is truncated or is not the engine that {get_record_path(engine)} describes."
        )
    return record


def is_built_from(record: Build, model: Model) -> bool:
    return any(
        hash_function(model) == record.source_sha256
        for hash_function in (hash_model, _hash_model_files)
    )
