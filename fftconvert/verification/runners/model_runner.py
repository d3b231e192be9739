"""The `Runner` for a model on the CPU."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import numpy as np
from onnx import TensorProto

from ...graph.inputs import widen_feeds
from ...graph.io import Model
from ...graph.metadata import is_fp16
from ...graph.shape_inference.propagation import infer_shapes
from ..graph_diff.model_index import collect_value_infos, find_random_values
from .base import RunResult, Values
from .executor import Executor, Hooks, PluginFunction, Visitor
from .plugin_evaluator import PluginEvaluator
from .segment import RunError, Segment


def _is_bit_identical(left: Any, right: Any) -> bool:
    if left is right or not (isinstance(left, np.ndarray) and isinstance(right, np.ndarray)):
        return left is right
    has_same_type = (left.dtype, left.shape) == (right.dtype, right.shape)
    return has_same_type and left.dtype != object and left.tobytes() == right.tobytes()


def _copy_zero_signs(value: Any, source: Any) -> Any:
    if isinstance(value, list) or value.dtype.kind != "f" or value.shape != source.shape:
        return value
    return np.where(value == 0, np.copysign(value, source), value)


@dataclass(frozen=True)
class ModelRunner:
    model: Model
    get_executor: Callable[[frozenset[str]], Executor]
    """Returns a cached executor of `model` that stops at the given values."""
    run_plugin: PluginFunction
    random_values: frozenset[str]
    watched_values: frozenset[str] = frozenset()
    """The values to keep in `RunResult.watched`, besides `random_values`."""
    visited_values: frozenset[str] = frozenset()
    """Further values to stop at."""
    visitor: Visitor | None = None
    """Replaces each input and each value that the run stops at."""
    reference: RunResult | None = None
    """An earlier run on the same feeds, which provides random numbers and cached segments."""
    forced_values: Collection[str] = ()
    """The watched values whose consumers read those of `reference` instead."""
    is_cached: Callable[[Segment], bool] = lambda segment: False
    is_recording: bool = False

    def with_visitor(self, visitor: Visitor, names: Iterable[str] = ()) -> Self:
        return replace(self, visitor=visitor, visited_values=self.visited_values.union(names))

    def _visit_value(self, run: RunResult, name: str, value: Any) -> Any:
        value = self.visitor(name, value) if self.visitor else value
        if name not in self.watched_values and name not in self.random_values:
            return value
        iteration = len(run.watched[name])
        earlier = self.reference.watched.get(name, ()) if self.reference else ()
        substitute = earlier[iteration] if iteration < len(earlier) else value
        value = substitute if name in self.random_values else value
        run.watched[name].append(value)
        if name not in self.forced_values:
            return value
        # The sign of a zero depends on the algorithm, so a perturbed value keeps its own.
        return _copy_zero_signs(substitute, value) if self.visitor else substitute

    def _run_segment(self, run: RunResult, segment: Segment, values: Values) -> dict[str, Any]:
        if not self.is_cached(segment):
            return segment.run(values)
        # Each executor has its own segments, but equal nodes have equal output names.
        key = tuple(segment.computed_values), tuple(segment.outputs)
        feeds = segment.select_feeds(values)
        if not self.reference:
            run.segment_cache[key] = feeds, segment.run(values)
            return run.segment_cache[key][1]
        cached_feeds, outputs = self.reference.segment_cache.get(key, ({}, {}))
        is_hit = all(map(_is_bit_identical, feeds.values(), map(cached_feeds.get, feeds)))
        return outputs if outputs and is_hit else segment.run(values)

    def run(self, feeds: Values) -> RunResult:
        run = RunResult()
        feeds = widen_feeds(self.model.proto, feeds)
        executor = self.get_executor(self.watched_values | self.random_values | self.visited_values)
        hooks = Hooks(
            self.run_plugin,
            partial(self._visit_value, run),
            partial(self._run_segment, run),
            run.recorded.__setitem__ if self.is_recording else None,
        )
        if self.visitor:
            feeds = {name: self.visitor(name, value) for name, value in feeds.items()}
        try:
            names = [value.name for value in executor.graph.output]
            run.outputs = dict(zip(names, executor.run(feeds, hooks), strict=True))
        except RunError as error:
            run.error = error
        return run


def make_standalone_runner(model: Model) -> ModelRunner:
    """Return a runner that rounds each fp16 value of a mixed-precision model, as a GPU does.

    Within one session, onnxruntime's CPU provider keeps those values in fp32.
    """
    infos = collect_value_infos(infer_shapes(model)) if is_fp16(model.proto) else {}
    return ModelRunner(
        model,
        cache(partial(Executor, model)),
        PluginEvaluator(model.proto),
        find_random_values(model),
        visited_values=frozenset(n for n, x in infos.items() if x.dtype == TensorProto.FLOAT16),
    )
