"""Runs passes on a model, and invalidates its analysis whenever one changes the graph."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..errors import ConversionError
from ..graph.io import Model
from ..graph.protos import iterate_nodes
from ..results import Decision, Refusal
from .analysis import ModelAnalysis, PassOptions
from .errors import UnsupportedNodeError
from .heuristics import MAX_PASS_STEPS
from .matches import TransformMatch

logger = logging.getLogger(__name__)

type Pass = Callable[[PassContext], bool]
"""Returns whether it added, removed or rewired a node, which invalidates the analysis."""


@dataclass
class PassContext:
    """The model that the passes edit, and what they record for the report."""

    model: Model
    options: PassOptions
    repairs: list[str] = field(default_factory=list)
    errors: list[UnsupportedNodeError] = field(default_factory=list)
    """Raised by passes. The errors of matchers are in the analysis."""
    refusals: list[Refusal] = field(default_factory=list)
    decisions: dict[TransformMatch, Decision] = field(default_factory=dict)
    near_misses: list[str] = field(default_factory=list)
    weight_errors: dict[str, float] = field(default_factory=dict)
    """By match name. Canonicalization removes the weights, so later matches lack their error."""
    plugins: dict[str, list[str]] = field(default_factory=dict)
    """By match name, the plugin nodes that each unfused match was lowered to."""
    is_fully_fused: bool = False
    """Whether fusion left nothing to lower, which saves one analysis of a large model."""
    cached_analysis: ModelAnalysis | None = None

    @property
    def analysis(self) -> ModelAnalysis:
        self.cached_analysis = self.cached_analysis or ModelAnalysis(self.model, self.options)
        return self.cached_analysis


class PassManager:
    def __init__(self, context: PassContext) -> None:
        self.context = context
        self.step_count = 0
        # A pass may need one step per node, if each rewrite reveals the shape for the next.
        self.max_steps = MAX_PASS_STEPS + sum(1 for _ in iterate_nodes(context.model.proto.graph))

    def run_pass(self, graph_pass: Pass) -> bool:
        """Run `graph_pass`, and return whether it changed the graph."""
        has_changed = True  # A pass that raises may have applied some of its edits.
        try:
            has_changed = graph_pass(self.context)
        finally:
            if has_changed:
                self.context.cached_analysis = None
        if has_changed:
            self.step_count += 1
            logger.debug("step %d: %s changed the graph", self.step_count, graph_pass.__name__)
        if self.step_count > self.max_steps:
            raise ConversionError(
                f"Pass {graph_pass.__name__} still changes the graph after {self.max_steps} steps; "
                "this is a bug in fftconvert."
            )
        return has_changed

    def run_to_fixed_point(self, passes: Sequence[Pass]) -> None:
        """Run `passes` in order, restarting from the first after each change."""
        while any(map(self.run_pass, passes)):
            continue
