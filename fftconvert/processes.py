"""Child processes that terminate when their parent exits or cancels them."""

from __future__ import annotations

import importlib
import json
import logging
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing.connection import wait
from typing import IO, Any

SHUTDOWN_TIMEOUT_SECONDS = 3
"""The time allowed for cleanup. Python's signal handlers wait for any native call to return."""
LOGGER_NAMES = "fftconvert", "fftconvert_plugins"

type Message = dict[str, Any]
type SendEvent = Callable[..., None]
_cancellation: ContextVar[Future[None]] = ContextVar("cancellation")


class WorkerCrashed(Exception):
    """A worker process was terminated by a signal or by native code."""


def _terminate_on_close(descriptor: int) -> None:
    """`descriptor` is a pipe that only the parent holds open, so even SIGKILL closes it."""

    def watch_pipe() -> None:
        wait([descriptor])
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(SHUTDOWN_TIMEOUT_SECONDS)
        os._exit(128 + signal.SIGTERM)

    threading.Thread(target=watch_pipe, daemon=True).start()


def exit_with_parent() -> None:
    """Makes a multiprocessing child raise SystemExit, and so clean up, when its parent exits."""
    signal.signal(signal.SIGTERM, lambda signal_number, frame: sys.exit(128 + signal_number))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent forwards it as SIGTERM.
    parent = multiprocessing.parent_process()
    assert parent
    _terminate_on_close(parent.sentinel)


def run_worker(
    function: Callable[[Message, SendEvent], None], request: Message, stderr: IO[str] | int
) -> Iterator[Message]:
    """Calls `function(request, send_event)` in a new interpreter, and yields the events it sends.

    An exception that `function` raises is raised here too, with the worker's traceback as a note.
    """
    read_end, write_end = os.pipe()
    arguments = [str(read_end), function.__module__, function.__name__]
    try:
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            pass_fds=[read_end],
            encoding="utf-8",
        ) as worker:
            assert worker.stdin and worker.stdout
            try:
                _cancellation.get(Future()).add_done_callback(lambda _: worker.kill())
                worker.stdin.write(json.dumps(request))
                worker.stdin.close()
                for event in map(json.loads, worker.stdout):
                    if "exception" in event:
                        raise pickle.loads(bytes.fromhex(event["exception"]))
                    if "returned" in event:
                        return
                    if "log" in event:
                        logging.getLogger(event["logger"]).log(event["level"], "%s", event["log"])
                    else:
                        yield event
                raise WorkerCrashed
            finally:
                worker.kill()
    finally:
        os.close(read_end)
        os.close(write_end)


def _serve_request(module_name: str, function_name: str) -> None:
    """Sends events as lines of JSON. All other output, of native code too, goes to stderr."""
    events = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def send_event(**event: Any) -> None:
        print(f"{json.dumps(event)}\n", end="", file=events, flush=True)

    class LogForwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send_event(log=record.getMessage(), logger=record.name, level=record.levelno)

    for name in LOGGER_NAMES:
        logging.getLogger(name).setLevel(logging.DEBUG)
        logging.getLogger(name).addHandler(LogForwarder())
    try:
        request = json.load(sys.stdin)
        getattr(importlib.import_module(module_name), function_name)(request, send_event)
    except Exception as error:
        error.add_note(f"In the worker process:\n{traceback.format_exc()}")
        send_event(exception=pickle.dumps(error).hex())
    else:
        send_event(returned=True)


@contextmanager
def run_in_background[Result](function: Callable[[], Result]) -> Iterator[Future[Result]]:
    """Calls `function` on a thread. Leaving the block kills any worker that it has started."""
    cancellation = Future[None]()
    with ThreadPoolExecutor(1, initializer=_cancellation.set, initargs=(cancellation,)) as pool:
        try:
            yield pool.submit(function)
        finally:
            cancellation.set_result(None)


if __name__ == "__main__":
    _terminate_on_close(int(sys.argv[1]))
    _serve_request(*sys.argv[2:])
