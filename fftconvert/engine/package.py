"""Writes a directory that trtexec, Triton or a C++ program can serve without Python."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import UsageError
from ..files import get_data_path, require_distinct_paths, stage_output, wrap_os_errors
from ..graph.io import Model
from ..graph.stream_state import read_stream_spec
from ..options import make_unknown_name_error
from ..processes import run_in_background
from ..profiles import Profile, merge_profiles, store_profiles
from ..progress import Progress
from ..results import Package
from .batching.limit import BatchLimit
from .builder import make_record, require_model_support, run_builder
from .compiled import embed_programs, list_required_plugins, read_programs, restore_plugin_nodes
from .distribution import RTX, require_nvrtc
from .library import LIBRARY_NAME, compile_library, find_compiler, find_headers, read_glibc_version
from .scalars import expand_scalar_tensors, list_scalar_tensors, restore_scalar_tensors
from .shell_commands import format_commands
from .triton import CONFIG_HEADER, TritonModel, format_triton_config, is_unedited
from .triton_sequences import add_sequence_batching
from .triton_update import update_triton_config

PLAN, CONFIG, MODEL, LIBRARY = map(
    Path, ("1/model.plan", "config.pbtxt", "model.onnx", LIBRARY_NAME)
)
_FILES = PLAN, CONFIG, MODEL, get_data_path(MODEL), LIBRARY
_DEFAULT_ARCHITECTURES = 75, 80, 86, 90, 100, 120
"""Their cubins cover every supported GPU except the Jetson modules."""


@dataclass(frozen=True)
class PackageRequest:
    directory: Path
    architectures: list[int]
    """The compute capabilities that the user asked for, if any."""
    include_directory: Path | None
    existing_config: str | None


def _list_supported_architectures() -> list[int]:
    require_nvrtc()
    from fftconvert_plugins.compiler.nvrtc import list_supported_architectures

    return [architecture for architecture in list_supported_architectures() if architecture >= 75]


def _parse_architectures(arch: str | Sequence[str | int] | None) -> list[int]:
    """Return the compute capabilities in `arch`, which accepts sm_86, 86 and 8.6."""
    text = arch if isinstance(arch, str) else ",".join(map(str, arch or ()))
    requested = set()
    for token in re.findall(r"[^\s,;]+", text):
        supported = _list_supported_architectures()
        match = re.fullmatch(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)", token.lower())
        if not match or int(match[1] + match[2]) not in supported:
            raise make_unknown_name_error(
                "architecture", token, (f"sm_{architecture}" for architecture in supported)
            )
        requested.add(int(match[1] + match[2]))
    return sorted(requested)


def _select_kernel_architectures(requested: list[int], *, portable: bool) -> tuple[int, ...]:
    from fftconvert_plugins.compiler.architectures import select_architectures

    defaults = set(_DEFAULT_ARCHITECTURES).intersection(_list_supported_architectures())
    # Full TensorRT runs each plugin on the local GPU during the build.
    return select_architectures(
        requested or [*defaults], include_current=not (requested and portable)
    )


def _read_existing_config(directory: Path) -> str | None:
    """Return the existing config.pbtxt, if any. Raise if `directory` holds another tool's files."""
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"Cannot write {directory}: it is not a directory.")
    config = (
        (directory / CONFIG).read_text("utf-8", "surrogateescape")
        if (directory / CONFIG).is_file()
        else None
    )
    existing_path = next((directory / name for name in _FILES if (directory / name).exists()), None)
    if existing_path and CONFIG_HEADER not in (config or ""):
        raise UsageError(
            f"Packaging would replace {existing_path}, which fftconvert did not write; "
            "choose another directory, or remove that file."
        )
    return config


def _install_package(staging_directory: Path, directory: Path) -> None:
    """Create `directory` atomically, or replace only the package's files if it exists."""
    if not directory.exists():
        with tempfile.TemporaryDirectory(
            prefix=".fftconvert-", dir=directory.resolve().parent
        ) as sibling_directory:
            shutil.move(shutil.move(staging_directory, sibling_directory), directory.resolve())
        return
    with ExitStack() as stack:
        for name in (name for name in _FILES if (staging_directory / name).exists()):
            shutil.move(
                staging_directory / name, stack.enter_context(stage_output(directory / name))
            )


def read_package_request(
    directory: Path,
    arch: str | Sequence[str | int] | None,
    include_directory: Path | None,
    input_files: list[Path],
) -> PackageRequest:
    """Validate the options, and that the package replaces no foreign file or `input_files`."""
    outputs = {f"the package's {name}": directory / name for name in _FILES}
    require_distinct_paths(outputs, input_files)
    with wrap_os_errors("write", directory):
        existing_config = _read_existing_config(directory)
    return PackageRequest(directory, _parse_architectures(arch), include_directory, existing_config)


def restore_packaged_model(model: Model) -> list[bytes]:
    """Turn a package's model back into the converted one, and return the programs that it had."""
    programs = read_programs(model)
    if not restore_plugin_nodes(model):
        raise UsageError(
            f"{model.name} is from a package of fftconvert 0.2.0, which holds only compiled code "
            "for its own shapes and GPUs; name the model that it was packaged from."
        )
    restore_scalar_tensors(model.proto.graph)
    return programs


def require_same_programs(plan: Path, programs: list[bytes]) -> None:
    with wrap_os_errors("read", plan):
        data = plan.read_bytes()
    if not all(program in data for program in programs):
        raise UsageError(
            f"{plan} is damaged, or was not built from the {MODEL} beside it; package it again."
        )


def _make_config(model: TritonModel, request: PackageRequest) -> tuple[str, int, list[str]]:
    """Return the text of config.pbtxt, its `max_batch_size`, and notes for the report."""
    existing = request.existing_config
    if existing is None or is_unedited(existing):
        return format_triton_config(model), model.max_batch_size, []
    try:
        text, max_batch_size = update_triton_config(existing, model)
    except ValueError as error:
        raise UsageError(
            f"The edited {request.directory / CONFIG} does not fit the new engine: {error}; "
            "correct that file, or package into another directory."
        ) from None
    notes = [f"updated the tensors, batch size and profiles in {CONFIG}"] * (text != existing)
    if max_batch_size < model.max_batch_size:
        notes.append(f"the engine allows a max_batch_size of up to {model.max_batch_size}")
    return text, max_batch_size, notes


def _describe_later_versions(directory: Path) -> list[str]:
    names = (path.name for path in directory.glob("*/") if path.name.isdecimal())
    if int(latest := max(names, key=int, default="1")) <= 1:
        return []
    return [
        f"Triton serves the latest version, {directory / latest}, in place of the new "
        f"{PLAN}; remove that directory, or set version_policy"
    ]


def _compile_plugins(
    model: Model,
    profiles: Sequence[Profile],
    architectures: Sequence[int],
    library: Path,
    request: PackageRequest,
) -> Model:
    """Write `library`, and return a copy of `model` with the programs that it runs."""
    headers = find_headers(request.include_directory)
    find_compiler()
    with run_in_background(lambda: compile_library(headers, library)) as library_build:
        compiled = embed_programs(model, profiles, architectures)
        library_build.result()
    return compiled


@contextmanager
def stage_package(
    model: Model,
    profiles: Sequence[Profile],
    batching: BatchLimit,
    request: PackageRequest,
    progress: Progress,
) -> Iterator[tuple[Package, Path]]:
    """Yield the package and its temporary directory, and install it if nothing raises."""
    directory = request.directory
    is_rtx = require_model_support(model, profiles).module == RTX
    with (
        tempfile.TemporaryDirectory(prefix="fftconvert-") as temporary_directory,
        wrap_os_errors("write", directory),
    ):
        staged = Path(temporary_directory, "package")
        (staged / PLAN).parent.mkdir(parents=True)
        compiled = model.copy()
        architectures: tuple[int, ...] = ()
        if library := staged / LIBRARY if list_required_plugins(model) else None:
            progress("Compiling kernels", 0, 1)
            architectures = _select_kernel_architectures(request.architectures, portable=is_rtx)
            compiled = _compile_plugins(model, profiles, architectures, library, request)
        expand_scalar_tensors(compiled.proto.graph, scalars := list_scalar_tensors(model))
        store_profiles(compiled.proto, profiles)
        compiled = compiled.save(staged / MODEL)
        tensors = run_builder(
            compiled,
            profiles,
            staged / PLAN,
            progress,
            library=library,
            architectures=request.architectures,
        )

        served = TritonModel(tensors, batching.max_batch_size, len(profiles))
        if stream := read_stream_spec(model.proto):
            served = add_sequence_batching(served, stream.state, merge_profiles(profiles))
        config, max_batch_size, notes = _make_config(served, request)
        (staged / CONFIG).write_text(config, encoding="utf-8", errors="surrogateescape")
        if batching.reason:
            notes.insert(0, f"max_batch_size is {max_batch_size}, because {batching.reason}")
        notes += [f"'{name}' has the shape [1], because Triton has no scalars" for name in scalars]

        dynamic = {x["name"] for x in tensors if x["is_dynamic"] or x["is_shape_tensor"]}
        flags = [{name: x[name] for name in x if name in dynamic} for x in profiles]
        record = make_record(model, profiles, staged / PLAN)
        package = Package(
            str(directory),
            replace(record, path=str(directory / PLAN), plugins=list_required_plugins(compiled)),
            [f"sm_{architecture}" for architecture in architectures],
            format_commands(directory / MODEL, directory / PLAN, library, flags),
            request.existing_config is not None and not is_unedited(request.existing_config),
            max_batch_size,
            read_glibc_version(library) if library else None,
            notes + _describe_later_versions(directory),
        )
        yield package, staged
        directory.resolve().parent.mkdir(parents=True, exist_ok=True)
        _install_package(staged, directory)
