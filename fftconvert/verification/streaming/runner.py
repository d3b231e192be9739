"""The `Runner` that feeds a model's state outputs back to its inputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ...graph.ir import Array
from ...stream_spec import StreamSpec
from ..runners.base import Runner, RunResult, Values
from ..runners.segment import RunError
from ..tolerances import NOISE_FRACTION
from .signals import Feeds, StreamCase, perturb_feeds

STREAM_TOLERANCE = 1e-4
_NOISY_RUN_COUNT = 2


def stack_steps(case: StreamCase) -> Feeds:
    """Return the feeds of a `StreamRunner`, which have the step as their first axis."""
    return {name: np.stack([feeds[name] for feeds in case.steps]) for name in case.steps[0]}


def join_steps(steps: Array, axis: int) -> Array:
    return np.concatenate(list(steps), axis)


def slice_axis(array: Array, axis: int, start: int, stop: int | None = None) -> Array:
    return array[(slice(None),) * axis + (slice(start, stop),)]


def join_output(spec: StreamSpec, name: str, steps: Array) -> Array:
    """Concatenate the chunks of an output whose time axis is known, and drop its delay."""
    if name not in spec.axes:
        return steps
    return slice_axis(join_steps(steps, spec.axes[name]), spec.axes[name], spec.delay.get(name, 0))


@dataclass(frozen=True)
class StreamRunner:
    """Its feeds and outputs have the step as their first axis. It omits the state outputs."""

    step_runner: Runner
    spec: StreamSpec
    initial_state: Mapping[str, Array]
    restart: tuple[int, int] | None = None
    """A step, and a batch row whose state is zeroed before it."""

    def run(self, feeds: Values) -> RunResult:
        state = dict(self.initial_state)
        history = []
        for step in range(len(next(iter(feeds.values())))):
            if self.restart and step == self.restart[0]:
                state = {name: array.copy() for name, array in state.items()}
                for array in state.values():
                    array[self.restart[1]] = 0
            chunk = {name: array[step, ...] for name, array in feeds.items()}
            result = self.step_runner.run(chunk | state)
            if error := result.error:
                return RunResult(error=RunError(f"{error}, in step {step}", error.node))
            outputs = dict(result.outputs)
            state = {name: outputs.pop(output) for name, output in self.spec.state.items()}
            history.append(outputs)
        return RunResult({name: _stack_outputs([x[name] for x in history]) for name in history[0]})


def _stack_outputs(arrays: list[Array]) -> Array:
    """An output whose shape changes between steps is flattened."""
    if len({np.shape(array) for array in arrays}) == 1:
        return np.stack(arrays)
    return np.concatenate([np.ravel(array) for array in arrays])


@dataclass(frozen=True)
class InputNoise:
    """Shows how far `runner` amplifies an error of its input well below `tolerance`."""

    runner: Runner
    tolerance: float

    def generate_runs(self, feeds: Values, reference: RunResult) -> Iterator[RunResult]:
        for seed in range(_NOISY_RUN_COUNT):
            amplitude = self.tolerance * NOISE_FRACTION**2
            yield self.runner.run(perturb_feeds(feeds, amplitude, seed))
