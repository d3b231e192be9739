"""python -m benchmarks --json FILE: times every workload and its PyTorch baselines."""

from __future__ import annotations

import importlib.util
import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from . import measure
from .pool import Metrics, Task, run_tasks
from .workloads import Workload

_PEER_MODULES = {"VkFFT": "pyvkfft", "flashmel": "flashmel"}
_ENVIRONMENT = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
_MAX_ERROR = {"float32": 1e-5, "float16": 1e-3}
_MAX_TF32_ERROR = 3e-3


def _make_baseline_tasks(name: str, workload: Workload) -> dict[str, Task]:
    peers = [
        peer
        for peer in workload.peers
        if importlib.util.find_spec(_PEER_MODULES.get(peer, "torch"))
    ]
    tasks = {
        implementation: partial(measure.prepare_baseline, name, implementation)
        for implementation in (*workload.baselines, *peers)
    }
    if "native" in workload.targets:
        tasks["TensorRT-RTX STFT"] = partial(measure.prepare_unconverted, name)
    return tasks


def _make_records(
    name: str, workload: Workload, implementations: dict[str, Metrics]
) -> Iterator[Metrics]:
    """Yield a record for each timed target. All but the first are named `WORKLOAD:TARGET`."""
    baseline_metrics = {
        implementation: metrics
        for implementation, metrics in implementations.items()
        if implementation not in workload.targets
    }
    times = {
        implementation: metrics["us"]
        for implementation, metrics in baseline_metrics.items()
        if "us" in metrics
    }
    baseline_times = {
        implementation: times.pop(implementation)
        for implementation in workload.baselines
        if implementation in times
    }
    common_fields = {
        "stock_us": min(baseline_times.values(), default=None),
        "stock": baseline_times,
        "peers": times,
    }
    if failures := [
        f"{implementation}: {metrics['error']}"
        for implementation, metrics in baseline_metrics.items()
        if "error" in metrics
    ]:
        common_fields["error"] = "; ".join(failures)
    for target in (target for target in workload.targets if target in implementations):
        title = name if target == workload.targets[0] else f"{name}:{target}"
        record = {"workload": title, "target": target} | common_fields | implementations[target]
        tolerance = _MAX_TF32_ERROR if record.get("multiplies") else _MAX_ERROR[workload.dtype]
        if not record.get("rel_l2", 0) < tolerance:
            record["error"] = f"the error exceeds {tolerance}"
        yield record


def _print_record(record: Metrics) -> None:
    line = f"{record['workload']:36}"
    if "us" in record:
        baseline_us = record["stock_us"] or math.nan
        line += f"{record['us']:7.1f} us  stock {baseline_us:7.1f}  floor {record['floor_us']:5.1f}"
        line += f"  {baseline_us / record['us']:5.2f}x  error {record['rel_l2']:.1e}"
        line += "".join(f"  {name} {us:.1f}" for name, us in record["peers"].items())
    print(line + (f"  FAILED: {record['error'][:300]}" if "error" in record else ""), flush=True)
    if rows := record.get("profile"):
        print(
            "    " + "; ".join(f"{row['name'][:32]}: {row['us']:.1f}" for row in rows), flush=True
        )


def _print_sweep_summaries(records: list[Metrics]) -> None:
    speedups = defaultdict(list)
    for record in records:
        sweep, is_swept, _ = record["workload"].partition("@")
        if is_swept and record.get("us") and record["stock_us"]:
            speedups[sweep, record["target"]].append(record["stock_us"] / record["us"])
    for (sweep, target), ratios in speedups.items():
        mean = statistics.geometric_mean(ratios)
        print(
            f"{sweep} in {target}: {len(ratios)} shapes, mean {mean:.2f}x, least {min(ratios):.2f}x"
        )


def _time_workloads(
    workloads: dict[str, Workload], tasks: dict[tuple[str, str], Task]
) -> Iterator[tuple[str, Metrics]]:
    """Yield the records of each workload as soon as all its implementations are timed."""
    keys = list(tasks)
    implementations = {name: {} for name in workloads}
    for index, metrics in run_tasks(list(tasks.values()), measure.release_gpu, _ENVIRONMENT):
        name, implementation = keys[index]
        implementations[name][implementation] = metrics
        if len(implementations[name]) == sum(key[0] == name for key in keys):
            yield from (
                (name, record)
                for record in _make_records(name, workloads[name], implementations[name])
            )


def _check_without_tf32(inaccurate: list[tuple[str, Metrics]]) -> None:
    """Rerun with NVIDIA_TF32_OVERRIDE=0, because TensorRT-RTX ignores the TF32 builder flag."""
    tasks = [
        partial(measure.prepare_converted, name, record["target"], False)
        for name, record in inaccurate
    ]
    environment = _ENVIRONMENT | {"NVIDIA_TF32_OVERRIDE": "0"}
    for index, metrics in run_tasks(tasks, measure.release_gpu, environment):
        record = inaccurate[index][1]
        record["rel_l2_without_tf32"] = error = metrics.get("rel_l2")
        if error is None or not error < _MAX_ERROR["float32"]:
            record["error"] = f"without TF32: {metrics.get('error', error)}"
        print(f"{record['workload']:36}without TF32: {metrics.get('error', error)}", flush=True)


def main(
    path: Annotated[Path | None, typer.Option("--json")] = None,
    only: Annotated[
        str, typer.Option(help="Comma-separated regular expressions for name prefixes.")
    ] = "",
    targets: Annotated[str, typer.Option(help="Comma-separated targets.")] = "fused,plugin,native",
    stock: Annotated[
        bool, typer.Option(help="Time the PyTorch baselines and other libraries too.")
    ] = True,
    recheck: Annotated[bool, typer.Option(help="Run again where TF32 costs accuracy.")] = True,
    profile: Annotated[bool, typer.Option(help="Time each step and each kernel too.")] = False,
) -> None:
    pattern = only.replace(",", "|")
    workloads = {
        name: make_workload()
        for name, make_workload in measure.WORKLOADS.items()
        if re.match(pattern, name)
    }
    tasks: dict[tuple[str, str], Task] = {}
    for name, workload in workloads.items():
        selected_targets = [target for target in workload.targets if target in targets.split(",")]
        implementations = {
            target: partial(measure.prepare_converted, name, target, profile)
            for target in selected_targets
        }
        implementations |= (
            _make_baseline_tasks(name, workload) if stock and selected_targets else {}
        )
        tasks |= {(name, implementation): task for implementation, task in implementations.items()}
    if not tasks:
        raise typer.BadParameter("no workload has such a name and target")
    records = []
    inaccurate = []

    def save_records() -> None:
        if path:
            path.write_text(json.dumps(records, indent=1) + "\n")

    for name, record in _time_workloads(workloads, tasks):
        records.append(record)
        _print_record(record)
        save_records()
        if record.get("multiplies") and record["rel_l2"] >= _MAX_ERROR[workloads[name].dtype]:
            inaccurate.append((name, record))
    _print_sweep_summaries(records)
    _check_without_tf32(inaccurate if recheck else [])
    save_records()
    raise typer.Exit(any("error" in record for record in records))


if __name__ == "__main__":
    typer.run(main)
