"""Executes a graph in onnxruntime, stopping at plugin nodes and at watched values."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from fftconvert_plugins.errors import InvalidNodeError

from ...graph.io import Model
from ...graph.metadata import FP16_SUFFIX
from ...graph.plugin_nodes import is_plugin
from ...graph.protos import (
    get_attributes,
    get_display_name,
    get_opset,
    iterate_nodes,
    iterate_subgraphs,
    list_used_names,
)
from ..graph_diff.model_index import collect_weights
from ..operators import CONTRIB_OPERATORS
from .numpy_nodes import NumpyEvaluator, needs_numpy
from .segment import RunError, Segment
from .workarounds import widen_bfloat16

type PluginFunction = Callable[[onnx.NodeProto, list[Any]], list[Any]]
type Visitor = Callable[[str, Any], Any]
type _Environment = ChainMap[str, Any]
type _Step = Segment | onnx.NodeProto
type _SubgraphCall = Callable[..., list[Any]]

_MAX_LOOP_ITERATIONS = 100_000


@dataclass(frozen=True)
class Hooks:
    run_plugin: PluginFunction
    visit_value: Visitor = lambda name, value: value
    """Receives each watched value, and returns what its consumers read."""
    run_segment: Callable[[Segment, Mapping[str, Any]], dict[str, Any]] = Segment.run
    record_value: Callable[[str, Any], None] | None = None
    """Receives each recorded value. Unlike watching, recording does not split a session."""


def _is_shapeless_scan(node: onnx.NodeProto) -> bool:
    """onnxruntime's Scan refuses a body whose output shapes it cannot infer."""
    types = (value.type.tensor_type for graph in iterate_subgraphs(node) for value in graph.output)
    return node.op_type == "Scan" and not all(x.HasField("shape") for x in types)


def _is_fp16_boundary(node: onnx.NodeProto) -> bool:
    """Within a session, onnxruntime would not round the result of such a Cast."""
    return any(name.endswith(FP16_SUFFIX) for name in node.output)


def _is_unsupported(node: onnx.NodeProto) -> bool:
    return is_plugin(node) or needs_numpy(node) or node.op_type in CONTRIB_OPERATORS


def is_session_node(node: onnx.NodeProto) -> bool:
    """Return whether `node`, which has no subgraph, may be at any index of a segment."""
    return not (_is_unsupported(node) or _is_fp16_boundary(node))


class Executor:
    """Executes `graph`, by default the main graph of `model`.

    `shared` are segments that other executors run too. Those with no `watched` value are used.
    """

    def __init__(
        self,
        model: Model,
        watched: frozenset[str] = frozenset(),
        graph: onnx.GraphProto | None = None,
        recorded: frozenset[str] = frozenset(),
        shared: Sequence[Segment] = (),
    ) -> None:
        self.graph = model.proto.graph if graph is None else graph
        self._model = model
        self._watched = watched
        self._recorded = recorded
        self._subgraph_executors: dict[tuple[int, str], Executor] = {}
        self._weights: dict[str, Any] = collect_weights(self.graph, model)
        self._numpy_evaluator = NumpyEvaluator(self.graph, get_opset(model.proto))
        self._steps = self._plan_steps(shared)

    def _is_interpreted(self, node: onnx.NodeProto) -> bool:
        """Return whether this class evaluates `node`, instead of onnxruntime."""
        inner_nodes = (inner for graph in iterate_subgraphs(node) for inner in iterate_nodes(graph))
        return (
            is_plugin(node)
            or self._numpy_evaluator.is_supported(node)
            or any(
                _is_unsupported(x) or not self._watched.isdisjoint(x.output) for x in inner_nodes
            )
            or _is_shapeless_scan(node)
        )

    def _partition_nodes(self, shared: Sequence[Segment]) -> Iterator[list[onnx.NodeProto] | _Step]:
        """Yield, in order, the nodes of a session, an interpreted node or a shared segment."""
        segments = {
            name: segment
            for segment in shared
            if self._watched.isdisjoint(segment.computed_values)
            and not any(map(self._numpy_evaluator.is_supported, segment.nodes))
            for name in segment.computed_values
        }
        pending: list[onnx.NodeProto] = []
        for node in self.graph.node:
            if node.output and (segment := segments.get(node.output[0])):
                if node.output[0] != segment.nodes[0].output[0]:
                    continue
                yield from (pending, segment)
            elif self._is_interpreted(node):
                yield from (pending, node)
            elif node.op_type in CONTRIB_OPERATORS:
                yield from (pending, [node])
            else:
                pending.append(node)
                if not _is_fp16_boundary(node) and self._watched.isdisjoint(node.output):
                    continue
                yield pending
            pending = []
        yield pending

    def _plan_steps(self, shared: Sequence[Segment]) -> list[tuple[_Step, set[str]]]:
        """Return the steps, each with the values that are live after it."""
        live = {value.name for value in self.graph.output}
        steps: list[tuple[_Step, set[str]]] = []
        exposed = self._watched | self._recorded
        for part in reversed([part for part in self._partition_nodes(shared) if part]):
            step = Segment(self._model, part, live | exposed) if isinstance(part, list) else part
            if not isinstance(step, Segment):
                steps.append((step, live))
                live = live.difference(step.output).union(list_used_names(step))
            elif step.outputs:
                steps.append((step, live))
                live = live.difference(step.outputs).union(step.inputs)
        return steps[::-1]

    def _get_array(self, values: _Environment, name: str) -> Any:
        if isinstance(value := values[name], onnx.TensorProto):
            return self._model.read_array(widen_bfloat16(value, self._model))
        return value

    def _record_values(self, names: Iterable[str], values: _Environment, hooks: Hooks) -> None:
        if hooks.record_value:
            for name in self._recorded.intersection(names):
                hooks.record_value(name, self._get_array(values, name))

    def run(
        self, feeds: Mapping[str, Any], hooks: Hooks, outer: _Environment | None = None
    ) -> list[Any]:
        """Return the graph's outputs. `outer` has the values of the enclosing graphs."""
        local = dict(feeds)
        values = ChainMap(local, self._weights, *(outer.maps if outer else ()))
        self._record_values((value.name for value in self.graph.input), values, hooks)
        for step, live in self._steps:
            if isinstance(step, Segment):
                outputs = hooks.run_segment(step, values)
            else:
                outputs = dict(zip(step.output, self._run_node(step, values, hooks), strict=False))
            for name, value in outputs.items():
                local[name] = hooks.visit_value(name, value) if name in self._watched else value
            self._record_values(outputs, values, hooks)
            for name in local.keys() - live:
                del local[name]
        return [self._get_array(values, value.name) for value in self.graph.output]

    def _run_node(self, node: onnx.NodeProto, values: _Environment, hooks: Hooks) -> list[Any]:
        def call_subgraph(name: str, *arguments: Any) -> list[Any]:
            if not (executor := self._subgraph_executors.get(key := (id(node), name))):
                executor = Executor(self._model, self._watched, graphs[name], self._recorded)
                self._subgraph_executors[key] = executor
            feeds = {
                value.name: argument if isinstance(argument, list) else np.asarray(argument)
                for value, argument in zip(executor.graph.input, arguments, strict=False)
            }
            return executor.run(feeds, hooks, values)

        graphs = {attribute.name: attribute.g for attribute in node.attribute}
        inputs: list[Any] = [self._get_array(values, name) if name else None for name in node.input]
        try:
            if is_plugin(node):
                return hooks.run_plugin(node, inputs)
            if self._numpy_evaluator.is_supported(node):
                return self._numpy_evaluator(node, inputs)
        except InvalidNodeError as error:
            raise RunError(str(error), get_display_name(node)) from error
        if node.op_type == "If":
            return call_subgraph("then_branch" if inputs[0].item() else "else_branch")
        return (_run_loop if node.op_type == "Loop" else _run_scan)(node, inputs, call_subgraph)


def _stack_scan_outputs(iterations: list[list[Any]], axes: list[int]) -> list[Any]:
    if not iterations:
        return [np.zeros(0, np.float32) for _ in axes]
    return list(map(np.stack, zip(*iterations, strict=True), axes))


def _run_loop(node: onnx.NodeProto, inputs: list[Any], call_subgraph: _SubgraphCall) -> list[Any]:
    trip_count, initial_condition, *states = inputs
    condition = True if initial_condition is None else initial_condition
    iterations: list[list[Any]] = []
    for index in itertools.count() if trip_count is None else range(trip_count.item()):
        if initial_condition is not None and not np.all(condition):
            break
        if index == _MAX_LOOP_ITERATIONS:
            raise RunError(f"a Loop has not ended after {index} iterations")
        condition, *outputs = call_subgraph("body", np.int64(index), condition, *states)
        iterations.append(outputs[len(states) :])
        states = outputs[: len(states)]
    return states + _stack_scan_outputs(iterations, [0] * (len(node.output) - len(states)))


def _run_scan(node: onnx.NodeProto, inputs: list[Any], call_subgraph: _SubgraphCall) -> list[Any]:
    options: dict[str, Any] = get_attributes(node)
    input_count = options["num_scan_inputs"]
    states = inputs[:-input_count]
    input_axes, input_directions, output_axes, output_directions = (
        options.get(f"scan_{role}_{option}", [0] * count)
        for role, count in (("input", input_count), ("output", len(node.output) - len(states)))
        for option in ("axes", "directions")
    )
    scanned = zip(inputs[-input_count:], input_axes, input_directions, strict=True)
    sequences = [np.moveaxis(x, axis, 0)[:: -1 if reverse else 1] for x, axis, reverse in scanned]
    iterations = []
    for elements in zip(*sequences, strict=True):
        outputs = call_subgraph("body", *states, *elements)
        iterations.append(outputs[len(states) :])
        states = outputs[: len(states)]
    arrays = _stack_scan_outputs(iterations, output_axes)
    stacked = zip(arrays, output_axes, output_directions, strict=True)
    return states + [np.flip(x, axis) if reverse else x for x, axis, reverse in stacked]
