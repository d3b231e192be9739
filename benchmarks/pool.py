"""Worker processes that compile in parallel, and then use the GPU one at a time."""

from __future__ import annotations

import multiprocessing
import os
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

type Metrics = dict[str, Any]
type Task = Callable[[], Callable[[], Metrics]]
"""Compiles, and returns the function that measures. It must be picklable."""

_MAX_WORKERS = 14
_PREPARE_TIMEOUT_S = 240
_MEASURE_TIMEOUT_S = 40


def _serve_requests(
    pipe: Connection, environment: Mapping[str, str], cleanup: Callable[[], None]
) -> None:
    """Receive an index with a task to prepare, or an index alone to measure, and reply."""
    os.environ.update(environment)
    prepared: dict[int, Callable[[], Metrics]] = {}
    while True:
        index, task = pipe.recv()
        try:
            if task:
                prepared[index] = task()
            metrics = {} if task else prepared.pop(index)()
        except Exception as error:
            traceback.print_exc(limit=-6)
            metrics = {"error": repr(error)}
        try:
            cleanup()
        except Exception as error:  # An illegal memory access leaves the CUDA context unusable.
            pipe.send(({"error": repr(error)} | metrics, False))
            return
        pipe.send((metrics, True))


class _Worker:
    def __init__(self, environment: Mapping[str, str], cleanup: Callable[[], None]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, worker_pipe = context.Pipe()
        self._process = context.Process(
            target=_serve_requests, args=(worker_pipe, environment, cleanup), daemon=True
        )
        self._process.start()
        worker_pipe.close()
        self.is_usable = True

    def send_request(self, index: int, task: Task | None = None) -> Metrics:
        timeout = _PREPARE_TIMEOUT_S if task else _MEASURE_TIMEOUT_S
        metrics = {"error": f"the task exceeded the timeout of {timeout} s"}
        self.is_usable = False
        try:
            self._pipe.send((index, task))
            if self._pipe.poll(timeout):
                metrics, self.is_usable = self._pipe.recv()
        except (EOFError, OSError):
            metrics = {"error": "the worker process died"}
        if not self.is_usable:
            self.stop()
        return metrics

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _run_round(tasks: dict[int, Task], workers: list[_Worker]) -> Iterator[tuple[int, Metrics]]:
    """Run `tasks`, omitting those whose worker died because of another task."""
    pending = deque(tasks)
    prepared: dict[int, tuple[_Worker, Metrics]] = {}

    def prepare_tasks(worker: _Worker) -> None:
        while worker.is_usable:
            try:
                index = pending.popleft()
            except IndexError:
                return
            prepared[index] = worker, worker.send_request(index, tasks[index])

    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(prepare_tasks, workers))
    for index, (worker, failure) in sorted(prepared.items()):
        if failure or worker.is_usable:
            yield index, failure or worker.send_request(index)


def run_tasks(
    tasks: Sequence[Task], cleanup: Callable[[], None], environment: Mapping[str, str]
) -> Iterator[tuple[int, Metrics]]:
    """Yield the index and the metrics, or an "error", of each task. A crash affects only its task.

    Workers call `cleanup` after every request, and are stopped if it raises.
    """
    remaining = dict(enumerate(tasks))
    while remaining:
        worker_count = min(len(remaining), os.cpu_count() or 1, _MAX_WORKERS)
        workers = [_Worker(environment, cleanup) for _ in range(worker_count)]
        try:
            for index, metrics in _run_round(dict(remaining), workers):
                del remaining[index]
                yield index, metrics
        finally:
            for worker in workers:
                worker.stop()
