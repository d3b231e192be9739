"""Adds a long run with the state carried to each stage of a streaming model's check."""

import re
from collections.abc import Iterable

from ...graph.io import Model
from ..inputs.generator import Case
from ..inputs.scheduler import CaseScheduler
from ..runners.model_runner import make_standalone_runner
from ..streaming.drift import DriftCheck
from .comparison_log import ComparisonLog
from .engine import EngineCheck
from .fp16 import get_output_tolerances
from .request import Request


def omit_state_shapes(texts: Iterable[str], request: Request) -> list[str]:
    """Remove the states from the shapes in `texts`, since a model may have dozens of them."""
    names = "|".join(map(re.escape, request.stream.spec.state if request.stream else ()))
    return [re.sub(rf",(?:{names}):[\dx]+", "", text) if names else text for text in texts]


def check_stream(
    original: Model,
    converted: Model,
    request: Request,
    scheduler: CaseScheduler,
    graph_log: ComparisonLog,
    engine_checks: Iterable[EngineCheck],
) -> list[str]:
    """Return the names of the cases that were run: none for an offline model."""
    if request.stream is None:
        return []
    tolerances = get_output_tolerances(converted, request.tolerances)
    drift = DriftCheck(original, request.stream, scheduler.profile, tolerances, request.seed)
    drift.compare_runner(make_standalone_runner(converted), graph_log)
    if scheduler.is_in_profile(Case(drift.case.name, dict, drift.case.shapes)):
        for check in engine_checks:
            check.compare_stream(drift)
    return [drift.case.name]
