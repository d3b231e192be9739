"""Compares a streaming model with the offline model that it was made from."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...errors import UsageError
from ...graph.inputs import get_input_specs
from ...graph.io import Model
from ...graph.protos import read_type
from ...graph.stream_state import read_stream_spec
from ...options import Options, Tolerances
from ...results import Check, StageName
from ...stream_spec import StreamSpec
from ..checks.comparison_log import ComparisonLog
from ..checks.fp16 import get_output_tolerances
from ..checks.outcome import make_skipped_stage
from ..checks.request import read_seed
from ..comparison import ComparedValue, RunComparison
from ..metrics import Criterion
from ..runners.base import Runner, RunResult, Values
from ..runners.model_runner import make_standalone_runner
from .runner import (
    STREAM_TOLERANCE,
    InputNoise,
    StreamRunner,
    join_output,
    join_steps,
    slice_axis,
    stack_steps,
)
from .signals import StreamCase, make_stream_case, read_user_signals

_TAIL_STEP_COUNT = 4
_RESTARTED_ROW = 1


@dataclass(frozen=True)
class _OfflineRunner:
    """Runs the whole clip at once, and keeps the elements that a stream has output by its end."""

    runner: Runner
    spec: StreamSpec
    counts: dict[str, int]
    """The elements of each streamed output in one step."""

    def run(self, feeds: Values) -> RunResult:
        axes = self.spec.axes
        step_count = len(next(iter(feeds.values())))
        clip = {}
        for name, steps in feeds.items():
            # The zeros keep a crop or a reflection at the clip's end out of the comparison.
            tail = np.zeros_like(steps[: max(_TAIL_STEP_COUNT, step_count // 2)])
            is_streamed = name in axes
            clip[name] = (
                join_steps(np.concatenate([steps, tail]), axes[name])
                if is_streamed
                else steps[0, ...]
            )
        result = self.runner.run(clip)
        for name in result.outputs.keys() & self.counts:
            length = max(0, step_count * self.counts[name] - self.spec.delay[name])
            result.outputs[name] = slice_axis(result.outputs[name], axes[name], 0, length)
        return result


@dataclass(frozen=True)
class _JoinedRunner:
    """Concatenates the chunks of each output from `first_step` on, and drops its delay."""

    runner: StreamRunner
    warm_up: Values
    """The feeds of the steps that precede those of `run`."""

    def run(self, feeds: Values) -> RunResult:
        spec = self.runner.spec
        first_step = len(next(iter(self.warm_up.values())))
        result = self.runner.run({x: np.concatenate([self.warm_up[x], feeds[x]]) for x in feeds})
        for name, steps in result.outputs.items():
            joined = join_output(spec, name, steps[first_step:])
            result.outputs[name] = joined if name in spec.axes else steps[-1, ...]
        return result


class OfflineCheck:
    def __init__(
        self, offline: Model, streaming: Model, spec: StreamSpec, tolerances: Tolerances
    ) -> None:
        """Raises UsageError if the two models do not have the same inputs and outputs."""
        self.log = ComparisonLog(StageName.GRAPH)
        self._spec = spec
        self._criterion = Criterion(STREAM_TOLERANCE, tolerances)
        self._streaming = make_standalone_runner(streaming)
        inputs = get_input_specs(streaming.proto)
        shapes = {x.name: read_type(x.type)[1] or () for x in streaming.proto.graph.output}
        names = {x.name for x in inputs} - set(spec.state), shapes.keys() - spec.state.values()
        offline_names = get_input_specs(offline.proto), offline.proto.graph.output
        if names != tuple({x.name for x in values} for values in offline_names) or not spec.axes:
            raise UsageError(f"{streaming.name} was not made from {offline.name} by `stream`.")
        counts = {name: int(shapes[name][spec.axes[name]] or 0) for name in spec.delay}
        self._offline = _OfflineRunner(make_standalone_runner(offline), spec, counts)
        batch = next((x.shape[0] for x in inputs if x.name in spec.state and x.shape), None)
        is_named = isinstance(batch, str)
        self._row_axes = {
            x: dims.index(batch) for x, dims in shapes.items() if is_named and batch in dims
        }

    def _compare_run(
        self,
        case: str,
        runner: Runner,
        feeds: Values,
        reference: RunResult,
        values: list[ComparedValue],
    ) -> None:
        comparison = RunComparison(runner, feeds, reference)
        if error := comparison.actual.error:
            return self.log.add_error(error, case)
        for name, result in comparison.compare(values, InputNoise(self._offline, STREAM_TOLERANCE)):
            self.log.add_result(result, name, name, case, is_output=True)

    def compare_case(self, case: StreamCase, *, restarts_row: bool) -> list[str]:
        """Return the names of the runs. With `restarts_row`, one row starts a second stream."""
        feeds = stack_steps(case)
        reference = self._offline.run(feeds)
        if reference.error:
            raise UsageError(
                f"The offline model cannot run on {case.name}: {reference.error}; "
                "export it with a dynamic time axis, or give real inputs with --input."
            )
        runner = StreamRunner(self._streaming, self._spec, case.initial_state)
        values = [ComparedValue(name, self._criterion) for name in reference.outputs]
        no_steps = {name: steps[:0] for name, steps in feeds.items()}
        self._compare_run(case.name, _JoinedRunner(runner, no_steps), feeds, reference, values)
        row_count = min(map(len, case.initial_state.values()), default=0)
        if self.log.first_failure or not restarts_row or row_count <= _RESTARTED_ROW:
            return [case.name]

        def select_row(name: str) -> ComparedValue:
            axis = self._row_axes[name]
            return ComparedValue(
                name, self._criterion, lambda run: [run.outputs[name].take(_RESTARTED_ROW, axis)]
            )

        step_count = len(case.steps) // 3
        warm_up = {name: steps[::-1][:step_count] for name, steps in feeds.items()}
        restarted = _JoinedRunner(replace(runner, restart=(step_count, _RESTARTED_ROW)), warm_up)
        values = [select_row(name) for name in reference.outputs if name in self._row_axes]
        name = f"the same after a restart of row {_RESTARTED_ROW} alone"
        self._compare_run(name, restarted, feeds, reference, values)
        return [case.name, name]


def check_against_offline(
    offline: Model, streaming: Model, options: Options, engine: Path | None = None
) -> Check:
    """Compare `streaming`, on the CPU, with `offline`. It has the graph stage only.

    Raises:
        UsageError: An option is invalid, or `streaming` was not made from `offline`.
    """
    if engine or options.get("expected") is not None or set(options.get("require", ())) - {"graph"}:
        raise UsageError(
            "An offline model is compared with its streaming model in onnxruntime only; for an "
            "engine, expected outputs or another stage, check the streaming model itself."
        )
    spec = read_stream_spec(streaming.proto)
    assert spec is not None
    tolerances = Tolerances(options.get("tolerance"), options.get("atol"), options.get("rtol"))
    check = OfflineCheck(offline, streaming, spec, get_output_tolerances(streaming, tolerances))
    shapes = {
        x.name: tuple(dim if isinstance(dim, int) else _RESTARTED_ROW + 1 for dim in x.shape or ())
        for x in get_input_specs(streaming.proto)
    }
    # A user's signal adds a case, since it may be too short or too quiet to show a fault.
    signals = read_user_signals(streaming, spec, options)
    parameters = {name: x for name, x in signals.arrays.items() if name not in spec.axes}
    variants = [replace(signals, arrays=parameters)] + [signals] * (
        len(parameters) < len(signals.arrays)
    )
    case_names = []
    for user_inputs in variants:
        case = make_stream_case(streaming, spec, shapes, user_inputs, read_seed(options))
        case_names += check.compare_case(case, restarts_row=user_inputs is variants[0])
    reason = "only onnxruntime compares a stream with its offline model"
    others = [make_skipped_stage(name, reason) for name in StageName if name is not StageName.GRAPH]
    return Check([check.log.build_stage(), *others], case_names, [])
