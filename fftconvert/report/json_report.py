"""The versioned JSON report."""

from __future__ import annotations

import json
import math
from typing import Any

from .. import results
from ..version import VERSION

FORMAT = 1
_STORED_FIELDS: dict[type, str] = {
    results.Report: "model exit_code error inspection output build check timings package export "
    "stream",
    results.StreamSummary: "chunk latency delay state state_bytes",
    results.Inspection: "target decisions repairs refusals notes",
    results.Decision: "node transform converted replaced plugins notes",
    results.Refusal: "node operator reason fatal",
    results.Build: "source_sha256 target profiles tensorrt tensorrt_version plugins engine_sha256 "
    "engine_bytes path reused compiler_sha256 gpu lean additional_profiles",
    results.Check: "stages inputs notes saved_inputs transforms",
    results.Stage: "name status detail comparisons",
    results.Comparison: "value node case is_output passed error allowed informative problem "
    "widened",
    results.Timing: "target microseconds measured profile",
    results.Package: "path build architectures commands kept_config max_batch_size glibc notes",
    results.Export: "path inputs outputs nodes trials",
    results.Trial: "shapes error sensitive",
}
"""The keys of each record. A later release may add keys, but never renames or removes one."""


def _to_json(value: Any) -> Any:
    if field_names := _STORED_FIELDS.get(type(value)):
        return {name: _to_json(getattr(value, name)) for name in field_names.split()}
    if isinstance(value, list):
        return list(map(_to_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def render_json(reports: list[results.Report], command: str) -> str:
    document = {
        "format": FORMAT,
        "fftconvert": VERSION,
        "command": command,
        "models": _to_json(reports),
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"
