"""Arguments and exit codes."""

from __future__ import annotations

import gc
import multiprocessing
import signal
import sys

from ..errors import ConversionError
from ..processes import SHUTDOWN_TIMEOUT_SECONDS, exit_with_parent
from .commands import app
from .flags import join_shape_arguments


def _run_cli(arguments: list[str]) -> None:
    exit_with_parent()
    # A graph consists of many small long-lived objects, which make garbage collection slow.
    gc.set_threshold(50_000)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(join_shape_arguments(arguments), prog_name="fftconvert")


def main() -> None:
    """Runs the command in a child process, since onnxruntime and TensorRT crash on some models."""
    # This process has no threads yet. A fork server would import everything again, and leave its
    # socket's directory behind when the command is killed.
    child = multiprocessing.get_context("fork").Process(target=_run_cli, args=(sys.argv[1:],))
    child.start()
    try:
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop_signal, lambda received, frame: sys.exit(128 + received))
        child.join()
    finally:
        child.terminate()
        child.join(SHUTDOWN_TIMEOUT_SECONDS)
        child.kill()
    code = child.exitcode or 0
    if code < 0:
        cause = signal.strsignal(-code)
        print(
            f"error: A runtime crashed on this model, or memory ran out ({cause}).", file=sys.stderr
        )
    sys.exit(ConversionError.exit_code if code < 0 else code)
