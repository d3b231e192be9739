"""Writes a node's stages, plans and CUDA source to FFTCONVERT_DUMP_DIR, if that is set."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..ir.printer import format_expressions, format_pipeline
from .scheduling.schedule import KernelCall, Schedule
from .signature import Signature

_logger = logging.getLogger(__name__)


def _iterate_files(target: str, schedules: list[Schedule]) -> Iterator[tuple[str, str]]:
    lines = []
    for variant, schedule in enumerate(schedules):
        lines.append(f"variant {variant}, under the guard\n{format_expressions([schedule.guard])}")
        for index, step in enumerate(schedule.steps):
            if isinstance(step, KernelCall):
                name = f"{target}.variant{variant}.step{index}.cu"
                lines.append(f"step {index}: {name}, {step.kernel.shared_bytes} shared bytes")
                lines += (f"  {plan}" for plan in step.kernel.plans)
                yield name, step.kernel.source
            else:
                lines.append(f"step {index}: cuFFT {step.kind.name} of the lengths")
                lines.append(format_expressions(step.lengths))
    yield f"{target}.plan.txt", "\n".join(lines) + "\n"


def dump_node(signature: Signature, targets: Mapping[tuple[int, bool], list[Schedule]]) -> None:
    if not (root := os.environ.get("FFTCONVERT_DUMP_DIR")):
        return
    files = {"stages.txt": f"inputs {signature.inputs}\n{format_pipeline(signature.pipeline)}"}
    for (architecture, ptx), schedules in targets.items():
        files.update(_iterate_files(f"{'compute' if ptx else 'sm'}_{architecture}", schedules))
    digest = hashlib.sha256(files["stages.txt"].encode()).hexdigest()[:12]
    directory = Path(root, f"{signature.op.NAME}-{digest}")
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (directory / name).write_text(text, encoding="utf-8")
    _logger.info("Wrote %s", directory)
