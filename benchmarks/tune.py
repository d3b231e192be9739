"""Times many plans on a GPU, and fits the planner's weights to the timings on any machine.

python -m benchmarks.tune measure TIMINGS.jsonl [--few-rows]
python -m benchmarks.tune fit TIMINGS.jsonl[.gz]... [--few-rows]
"""

from __future__ import annotations

import dataclasses
import fileinput
import json
import multiprocessing
import random
import re
import statistics
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import typer

from fftconvert.bench.timing import time_captured_calls
from fftconvert_plugins.compiler.architectures import get_limits
from fftconvert_plugins.compiler.linker import link_program
from fftconvert_plugins.compiler.planning import search
from fftconvert_plugins.compiler.planning.cost import Weights
from fftconvert_plugins.compiler.planning.plan import Limits, Plan, Workload
from fftconvert_plugins.compiler.planning.search import (
    Planner,
    Plans,
    iterate_candidates,
    make_candidate,
)
from fftconvert_plugins.compiler.scheduling.schedule import CodegenOptions, Schedule
from fftconvert_plugins.compiler.signature import Signature
from fftconvert_plugins.compiler.variants import iterate_schedulers
from fftconvert_plugins.ir.dtypes import DType
from fftconvert_plugins.runtime.driver import DeviceBuffer, get_current_device
from fftconvert_plugins.runtime.launcher import Launcher
from fftconvert_plugins.runtime.program import Program

from .fit import CaseTimings, fit_weights, get_initial_weights
from .tune_cases import get_tuning_cases

app = typer.Typer()
_BUFFER_SCALARS = 2**26
_MAX_BUFFERS = 6


def _make_signature(name: str, options: CodegenOptions) -> Signature:
    op, shapes = get_tuning_cases(few_rows=options.few_rows)[name]()
    return Signature(op, DType.FLOAT32, tuple(shapes))


def _make_schedule(node: Signature, options: CodegenOptions, planner: Planner) -> Schedule:
    return next(iterate_schedulers(node))[1](dataclasses.replace(options, planner=planner))


def _get_workloads(name: str, node: Signature, options: CodegenOptions) -> tuple[Workload, ...]:
    """Return the workloads of the kernel whose index follows # in `name`, by default 0."""
    planned = []

    def record_workloads(workloads: tuple[Workload, ...], limits: Limits) -> Plans:
        plans = search.select_plans(workloads, limits)
        planned.append(workloads)
        return plans

    _make_schedule(node, options, record_workloads)
    return planned[int(name.partition("#")[2] or 0)]


class _Trial(NamedTuple):
    name: str
    node: Signature
    workloads: tuple[Workload, ...]
    plans: Plans


def _sample_plans(options: CodegenOptions, count: int, seed: int, name: str) -> list[_Trial]:
    """Return the lowest-cost plans, and a random sample of others biased toward low cost."""
    workloads = _get_workloads(name, node := _make_signature(name, options), options)
    ranked = sorted(
        iterate_candidates(workloads, options.limits), key=lambda candidate: candidate.cost
    )
    rng = random.Random(f"{seed}{name}")
    sampled_ranks = (int((len(ranked) / 2) ** rng.random() ** 0.5) for _ in range(count))
    ranks = sorted({*range(count // 3), *sampled_ranks} & set(range(len(ranked))))
    return [_Trial(name, node, workloads, ranked[rank].plans) for rank in ranks]


def _compile_trial(
    options: CodegenOptions, architecture: int, trial: _Trial
) -> tuple[_Trial, Program]:
    def force_plans(workloads: tuple[Workload, ...], limits: Limits) -> Plans:
        return (
            trial.plans if workloads == trial.workloads else search.select_plans(workloads, limits)
        )

    schedule = _make_schedule(trial.node, options, force_plans)
    return trial, link_program(trial.node, {(architecture, False): [schedule]})


@app.command("measure")
def measure_plans(
    path: Path, few_rows: bool = False, count: int = 30, seed: int = 0, only: str = ""
) -> None:
    """Append timings to PATH. --only is a regular expression for name prefixes."""
    device = get_current_device()
    options = CodegenOptions(get_limits(device.architecture, ptx=False), few_rows=few_rows)
    noise = np.random.default_rng(0).standard_normal(_BUFFER_SCALARS, np.float32)
    buffers = [[DeviceBuffer.from_array(noise) for _ in range(_MAX_BUFFERS)] for _ in range(3)]
    buffer_sets = [[buffer.pointer for buffer in buffer_set] for buffer_set in buffers] * (
        8 if few_rows else 2
    )
    names = [name for name in get_tuning_cases(few_rows=few_rows) if re.match(only, name)]
    with multiprocessing.get_context("spawn").Pool() as pool, path.open("a") as file:
        samples = pool.imap_unordered(partial(_sample_plans, options, count, seed), names)
        trials = [trial for sample in samples for trial in sample]
        compile_trial = partial(_compile_trial, options, device.architecture)
        for (name, node, _, plans), program in pool.imap_unordered(compile_trial, trials, 4):
            launcher = Launcher(program)
            tensor_count = len(node.input_shapes) + len(node.output_shapes)
            launcher.set_shapes(node.input_shapes, node.output_shapes)
            calls = [
                partial(launcher.enqueue, buffer_set[:tensor_count], buffer_set[-1])
                for buffer_set in buffer_sets
            ]
            record = {
                "case": name,
                "us": round(time_captured_calls(calls, repeats=3), 2),
                "plans": list(map(vars, plans)),
                "limits": vars(options.limits),
            }
            print(json.dumps(record), file=file, flush=True)


def _load_timings(path: Path, few_rows: bool) -> dict[str, CaseTimings]:
    with fileinput.hook_compressed(path, "r", encoding="utf-8") as lines:
        records = list(map(json.loads, lines))
    options = CodegenOptions(Limits(**records[0]["limits"]), few_rows=few_rows)
    cases = {}
    for name in sorted({record["case"] for record in records}):
        workloads = _get_workloads(name, _make_signature(name, options), options)
        times = {}
        for record in (record for record in records if record["case"] == name):
            plans = (
                Plan(**fields | {"radices": tuple(fields["radices"])}) for fields in record["plans"]
            )
            times[tuple(plans)] = record["us"]
        timed = [(make_candidate(workloads, plans), us) for plans, us in times.items()]
        # Multi-pass plans are preselected by cost, which must not depend on the current weights.
        with mock.patch.object(
            search, "Weights", lambda: Weights(*get_initial_weights(few_rows=False))
        ):
            untimed = [
                candidate
                for candidate in iterate_candidates(workloads, options.limits)
                if candidate.plans not in times
            ]
        # An untimed plan counts as slow, so exclude a kind of plan that has no timing at all.
        if not any(plans[-1].copies_output for plans in times):
            untimed = [candidate for candidate in untimed if not candidate.plans[-1].copies_output]
        cases[name] = CaseTimings(timed, untimed)
    return cases


@app.command("fit")
def fit_timings(paths: list[Path], few_rows: bool = False) -> None:
    """Print the weights for compiler/planning/cost.py, and the slowdown of their selections."""
    cases = {
        f"{name} ({path.stem})": timings
        for path in paths
        for name, timings in _load_timings(path, few_rows).items()
    }
    weights, selected_times = fit_weights(list(cases.values()), few_rows=few_rows)
    best_times = [min(us for _, us in timings.timed) for timings in cases.values()]
    for name, us, best in zip(cases, selected_times, best_times, strict=True):
        print(f"{name:32} chosen {us:7.1f} us, best {best:7.1f} us")
    print(weights, f"\nmean loss {statistics.geometric_mean(selected_times / best_times) - 1:.1%}")


if __name__ == "__main__":
    app()
