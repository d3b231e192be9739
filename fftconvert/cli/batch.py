"""Finds, shards and concurrently checks many models."""

from __future__ import annotations

import multiprocessing
import os
import re
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path

from ..errors import ConversionError, UsageError
from ..processes import exit_with_parent
from ..results import Report
from .jobs import Job, run_job

_MAX_WORKERS = 8


def find_models(paths: list[Path]) -> list[Path]:
    models = []
    for path in paths:
        if not os.path.isdir(path):
            models.append(path)
            continue
        files = [
            file
            for file in sorted(path.rglob("*"))
            if file.suffix.lower() == ".onnx" and not file.is_dir()
            if not any(part.startswith(".") for part in file.relative_to(path).parts)
        ]
        if not files:
            raise UsageError(f"{path} holds no .onnx file.")
        models += files
    return list(dict.fromkeys(models))


def select_shard(models: list[Path], shard: str | None) -> list[Path]:
    if shard is None:
        return models
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"--shard takes I/N with I from 1 to N, not {shard!r}.")
    if not (selected := sorted(models)[int(match[1]) - 1 :: int(match[2])]):
        raise UsageError(
            f"Shard {shard} of {len(models)} models would check nothing; use fewer shards."
        )
    return selected


def run_jobs(jobs: list[Job], workers: int | None) -> Iterator[Report]:
    """Each thread has its own process, so that a crash affects only one model."""
    thread_state = threading.local()
    pools: list[ProcessPoolExecutor] = []

    def run_in_process(job: Job) -> Report:
        if not getattr(thread_state, "pool", None):
            thread_state.pool = ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn"), exit_with_parent
            )
            pools.append(thread_state.pool)
        try:
            report: Report = thread_state.pool.submit(run_job, job).result()
        except BrokenExecutor:
            thread_state.pool = None
            message = "The process that was checking it crashed, or memory ran out."
            return Report(str(job.model), ConversionError.exit_code, message)
        return report

    threads = ThreadPoolExecutor(workers or min(os.cpu_count() or 1, _MAX_WORKERS))
    try:
        yield from (
            future.result()
            for future in as_completed([threads.submit(run_in_process, job) for job in jobs])
        )
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for process in multiprocessing.active_children():
            process.terminate()
        for pool in pools:
            pool.shutdown()
