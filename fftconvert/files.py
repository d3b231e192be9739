"""Atomic writes: each either completes, or leaves the existing file unchanged."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .errors import UsageError


@contextmanager
def wrap_os_errors(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot {action} {path}: {error.strerror or error}.") from error


def _resolve_destination(path: Path) -> Path:
    """Follows symbolic links, so that their targets are written."""
    destination = Path(os.path.realpath(path))
    if path.is_dir():
        raise IsADirectoryError("it is a directory")
    if destination.is_symlink() or (path.exists() and not path.is_file()):
        raise OSError("it is not a regular file")
    return destination


@contextmanager
def _make_staging_directory(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fftconvert-", dir=path.parent) as directory:
        yield Path(directory)


def _commit_files(directory: Path, path: Path) -> None:
    """Holds a lock, or concurrent writers could leave one's graph with the other's weights."""
    with ExitStack() as stack:
        moves = []
        for staged_file in sorted(directory.iterdir(), key=lambda file: file.name == path.name):
            # A link may point to another file system, and a rename cannot cross those.
            destination = _resolve_destination(path.with_name(staged_file.name))
            moves.append(
                (
                    shutil.move(
                        staged_file, stack.enter_context(_make_staging_directory(destination))
                    ),
                    destination,
                )
            )
        lock = os.open(directory.parent, os.O_RDONLY)
        stack.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX)
        for source, destination in moves:
            os.replace(source, destination)


@contextmanager
def stage_output(path: Path) -> Iterator[Path]:
    """Yields a temporary path. If nothing raises, all files beside it move beside `path`."""
    with (
        wrap_os_errors("write", path),
        _make_staging_directory(_resolve_destination(path)) as directory,
    ):
        yield directory / path.name
        # Ctrl-C interrupts only the main thread, so it cannot occur between two renames.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(_commit_files, directory, path).result()


def get_data_path(model: Path) -> Path:
    """Returns the path of the external weights of `model`."""
    return model.with_name(f"{model.name}.data")


def write_bytes(path: Path, data: bytes) -> None:
    with stage_output(path) as temporary:
        temporary.write_bytes(data)


def require_distinct_paths(outputs: Mapping[str, Path | None], inputs: list[Path]) -> None:
    """Raises UsageError if one of `outputs`, keyed by role, is an input or another output."""
    roles = {os.path.realpath(path): "a file that the command uses" for path in inputs}
    for role, path in outputs.items():
        if (
            path is not None
            and (other_role := roles.setdefault(os.path.realpath(path), role)) != role
        ):
            raise UsageError(f"{path} is both {other_role} and {role}; choose another name.")
