"""Shows progress on standard error: a bar on a terminal, and occasional lines in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from ..progress import Progress
from ..report.common import escape_unprintable

_POLL_SECONDS = 5.0
_REPEAT_SECONDS = 30.0
"""The interval between two lines about the same activity."""


@contextmanager
def _open_progress_log() -> Iterator[Progress]:
    """A timer prints the lines, because a step may report nothing for minutes."""
    current = "Working", 0, 0
    is_finished = threading.Event()

    def record_progress(activity: str, done: int, total: int) -> None:
        nonlocal current
        current = activity, done, total

    def print_lines() -> None:
        start = printed_at = time.monotonic()
        printed_activity = None
        while not is_finished.wait(_POLL_SECONDS):
            activity, done, total = current
            now = time.monotonic()
            if activity != printed_activity or now - printed_at >= _REPEAT_SECONDS:
                steps = f" ({done} of {total})" if total > 1 else ""
                sys.stderr.write(f"[{now - start:.0f} s] {escape_unprintable(activity)}{steps}\n")
                printed_activity, printed_at = activity, now

    thread = threading.Thread(target=print_lines, daemon=True)
    thread.start()
    try:
        yield record_progress
    finally:
        is_finished.set()
        thread.join()


@contextmanager
def _open_progress_bar() -> Iterator[Progress]:
    from rich import progress
    from rich.console import Console

    text = progress.TextColumn("{task.description}", markup=False)
    columns = progress.SpinnerColumn(), text, progress.BarColumn(), progress.TimeElapsedColumn()
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task("Working", total=None)
        yield lambda activity, done, total: bar.update(
            task, description=activity, completed=done, total=total + 1
        )


def open_progress() -> AbstractContextManager[Progress]:
    return _open_progress_bar() if sys.stderr.isatty() else _open_progress_log()
