"""Compares a converted streaming model with its original, each carrying its own state."""

from functools import partial
from typing import Any

from fftconvert_plugins.errors import PLUGIN_ERRORS

from ...errors import FFTConvertError, UsageError
from ...graph.inputs import get_input_specs
from ...graph.io import Model
from ...options import Tolerances
from ...profiles import Profile
from ..checks.comparison_log import ComparisonLog
from ..comparison import ComparedValue, RunComparison
from ..inputs.generator import InputGenerator
from ..metrics import Criterion
from ..runners.base import Runner, RunResult
from ..runners.model_runner import make_standalone_runner
from ..runners.segment import raise_if_out_of_resources
from .runner import STREAM_TOLERANCE, InputNoise, StreamRunner, join_output, stack_steps
from .signals import StreamRequest, make_stream_case


class DriftCheck:
    """Runs `original` over one long case, as the reference for each stage."""

    def __init__(
        self,
        original: Model,
        request: StreamRequest,
        profile: Profile,
        tolerances: Tolerances,
        seed: int,
    ) -> None:
        shapes = InputGenerator(get_input_specs(original.proto), seed).get_shapes(profile, "min")
        self.case = make_stream_case(original, request.spec, shapes, request.signals, seed)
        self._spec = request.spec
        self._tolerances = tolerances
        self._feeds = stack_steps(self.case)
        self._original = self._carry_state(make_standalone_runner(original))
        self._reference = self._original.run(self._feeds)
        if error := self._reference.error:
            raise UsageError(
                f"{original.name} cannot run on {self.case.name} from a zero state: {error}."
            )

    def _carry_state(self, runner: Runner) -> StreamRunner:
        return StreamRunner(runner, self._spec, self.case.initial_state)

    @property
    def step_types(self) -> RunResult:
        """Arrays with the types of the outputs of one step."""
        state = {output: self.case.initial_state[name] for name, output in self._spec.state.items()}
        return RunResult(self._reference.outputs | state)

    def _select_output(self, name: str, run: RunResult) -> list[Any]:
        steps = run.outputs.get(name)
        return [] if steps is None else [join_output(self._spec, name, steps)]

    def compare_runner(self, runner: Runner, log: ComparisonLog, min_tolerance: float = 0) -> None:
        """Add the outputs of `runner`, which runs one step, to `log`."""
        name = self.case.name
        try:
            comparison = RunComparison(self._carry_state(runner), self._feeds, self._reference)
        except (FFTConvertError, *PLUGIN_ERRORS) as error:
            raise_if_out_of_resources(error)
            return log.add_error(error, name, "engine")
        if comparison.actual.error:
            return log.add_error(comparison.actual.error, name)
        tolerance = max(STREAM_TOLERANCE, min_tolerance)
        criterion = Criterion(tolerance, self._tolerances)
        values = [
            ComparedValue(x, criterion, partial(self._select_output, x))
            for x in self._reference.outputs
        ]
        for output, result in comparison.compare(values, InputNoise(self._original, tolerance)):
            label = f"{output} (streamed)"
            log.add_result(result, label, label, name, is_output=True)
