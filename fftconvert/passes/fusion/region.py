"""The stages, operators and outputs of one fused node, as it grows forward from a match."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from onnx import TensorProto

from fftconvert_plugins.ir.expr import condition_to_real
from fftconvert_plugins.ir.stages import (
    Domain,
    MinMaxReduction,
    Stage,
    Store,
    Transform,
    collect_expressions,
)
from fftconvert_plugins.symbolic.indexing import flatten_index
from fftconvert_plugins.symbolic.node import Expr

from ...graph.ir import Node, Value, get_dtype, get_info, get_op_type, get_shape
from ...graph.op_traits import Trait, has_trait
from ..dataflow import NodeQueue, find_reachable
from ..heuristics import MAX_FORWARD_NODES, MAX_FUSED_FANOUT, MAX_FUSED_OUTPUTS, MAX_FUSED_STAGES
from ..matches import TransformMatch
from .backward import BackwardTracer
from .broadcasting import get_domain, unify_row_extents
from .budget import UnfusableError, describe_limit, require_node_count, require_within_budget
from .definition import get_transformed_axes, make_definition
from .elements import StageGroup, StageInput
from .elementwise import VALUE_TYPES
from .forward import ForwardTracer
from .fusion_graph import FusionGraph, PlannedNode
from .operators import FUSABLE_OP_TYPES
from .reduction_stages import make_extremum_stage, make_filter_bank_stage
from .state_updates import find_state_updates, make_state_stores
from .transform_stages import make_first_stages, make_next_stages

type _StageMaker = Callable[[Node, StageInput], StageGroup | None]


class Region:
    """Starts with the stages of `match` and the producers for which `may_fuse` holds."""

    def __init__(
        self, graph: FusionGraph, match: TransformMatch, may_fuse: Callable[[Node], bool]
    ) -> None:
        self.graph = graph
        self._state_nodes: set[Node] = set()
        self.backward = BackwardTracer(graph, lambda x: x in self._state_nodes or may_fuse(x))
        self.shapes = self.backward.shapes
        self.matches = [match]
        self.members = set(match.nodes)
        self.stages: list[Stage] = []
        self.outputs: list[Value] = []
        self.stops: dict[Node, str] = {}
        self._broadcast_axes: set[int] = set()
        self._dependency_cache: dict[Value, bool] = {}
        for source in match.sources:
            self.shapes.detach_deep_sizes(source.value)
        self._first_domain, group = make_first_stages(self.backward, match)
        self._domain = self._first_domain
        self._add_stages(group)

    def _add_stages(self, group: StageGroup) -> None:
        for stage in group.stages:
            self.stages.append(stage)
            self._domain = stage.get_result_domain(self._domain)
        self._elements = group.results
        """The values that are computed from the last stage's result, in topological order."""

    def grow_forward(self, *, adds_parts: bool) -> None:
        """Fuse all consumers that fit. With `adds_parts`, a real value may become a complex one."""
        while True:
            self._fuse_consumers(adds_parts)
            group = self._find_next_stages()
            self.add_stores()
            if group is None:
                return
            self._add_stages(group)

    def _depends_on_result(self, value: Value) -> bool:
        return self.graph.depends_on(value, self.matches[0].root, self._dependency_cache)

    def _require_acyclic(self, expressions: Sequence[Expr]) -> None:
        """Raise if `expressions` read a value that depends on this node's result."""
        for leaf in set().union(*(expression.leaves for expression in expressions)):
            value = self.backward.inputs.get(leaf) or self.shapes.origins.get(leaf, (None,))[0]
            if value is not None and self._depends_on_result(value):
                raise UnfusableError(f"it needs '{value.name}', which depends on the whole result")

    def _fuse_consumer(self, forward: ForwardTracer, node: Node) -> list[Value]:
        """Add `node` to the last stage and return its used outputs, or raise UnfusableError."""
        outputs = [value for value in node.outputs if self.graph.is_used_outside(value, ())]
        if not outputs or any(get_dtype(value) not in VALUE_TYPES for value in outputs):
            raise UnfusableError("its output is unused, or has an unsupported type")
        require_within_budget(len(outputs), MAX_FUSED_OUTPUTS, "outputs")
        results = {value: forward.trace_node(node, value) for value in outputs}
        if not all(results.values()):
            raise UnfusableError("its output is empty")
        store_count = max(map(len, results.values()))
        require_within_budget(store_count, MAX_FUSED_FANOUT, "stores for each output")
        expressions = collect_expressions(tuple(itertools.chain(*results.values())))
        require_node_count(expressions, MAX_FORWARD_NODES)
        self.shapes.meter.measure(expressions)
        sizes = sum(map(self.shapes.get_shape, outputs), ())
        self._require_acyclic([*expressions, *sizes, *self.shapes.requirements])
        self._elements |= results
        self.members.add(node)
        return outputs

    def _fuse_consumers(self, adds_parts: bool) -> None:
        graph = self.graph
        axes = get_transformed_axes(self.stages)
        forward = ForwardTracer(
            self.backward, self._elements, axes, self._broadcast_axes, adds_parts
        )
        queue = NodeQueue()

        def enqueue_consumers(values: Sequence[Value]) -> None:
            for value in values:
                nodes = [node for node in graph.get_consumers(value) if node not in queue.seen]
                candidates = filter(graph.may_trace_forward, nodes)
                fusable = [node for node in candidates if get_op_type(node) in FUSABLE_OP_TYPES]
                if len(nodes) <= MAX_FUSED_FANOUT:
                    queue.add_nodes(fusable)
                elif fusable:
                    reason = describe_limit(MAX_FUSED_FANOUT, "consumers of one value")
                    self.stops[fusable[0]] = reason

        enqueue_consumers(list(self._elements))
        for node in queue:
            broadcast_axes = set(self._broadcast_axes)
            try:
                with self.backward.undo_on_failure():
                    enqueue_consumers(self._fuse_consumer(forward, node))
            except UnfusableError as error:
                self._broadcast_axes &= broadcast_axes
                self.stops[node] = str(error)

    def _find_next_stages(self) -> StageGroup | None:
        """Return the next stages, if any. An extremum ends the node, so it is tried last."""
        if len(self.stages) >= MAX_FUSED_STAGES or isinstance(self.stages[-1], MinMaxReduction):
            return None

        def iterate_attempts() -> Iterator[StageGroup | None]:
            for value in reversed(self._elements):
                yield self._find_transform_stage(value)
                yield self._find_consumer_stage(value, {"MatMul"}, make_filter_bank_stage)
            for value in reversed(self._elements):
                yield self._find_consumer_stage(
                    value, {"ReduceMax", "ReduceMin"}, make_extremum_stage
                )

        return next(filter(None, iterate_attempts()), None)

    def _make_stage_input(self, value: Value) -> StageInput:
        elements = self._elements[value]
        domain = get_domain(collect_expressions(tuple(elements)), self._domain)
        return StageInput(self.shapes, self.stages, domain, elements)

    def _find_transform_stage(self, value: Value) -> StageGroup | None:
        for match in self.graph.registry.sources.get(value, ()):
            is_supported = len(match.sources) == 1 and match.dtype in VALUE_TYPES
            if not is_supported or match not in self.graph.matches:
                continue
            try:
                with self.backward.undo_on_failure():
                    group = make_next_stages(match, self._make_stage_input(value))
            except UnfusableError:
                continue
            members = self.members.union(match.nodes)
            if isinstance(stage := group.stages[0], Transform):
                fits = self._broadcast_axes.isdisjoint(stage.axes)
            else:  # Blocks of an overlap-add recompute adjacent frames, so they cannot store them.
                fits = not (self._list_outputs(members) or any(s.stores for s in self.stages))
            if fits:
                self.members = members
                self.matches.append(match)
                return group
        return None

    def _find_consumer_stage(
        self, value: Value, op_types: set[str], make_stage: _StageMaker
    ) -> StageGroup | None:
        for node in self.graph.get_consumers(value):
            is_available = self.graph.may_trace_forward(node) and node not in self.members
            if (
                get_op_type(node) in op_types
                and is_available
                and get_shape(node.outputs[0]) is not None
            ):
                try:
                    if group := make_stage(node, self._make_stage_input(value)):
                        self.members.add(node)
                        return group
                except UnfusableError as error:
                    self.stops[node] = str(error)
        return None

    def _list_outputs(self, members: set[Node]) -> list[Value]:
        return [value for value in self._elements if self.graph.is_used_outside(value, members)]

    def _stays_in_registers(self, value: Value) -> bool:
        """Whether TensorRT would compute `value` inside the kernels of its consumers."""

        def get_views(value: Value) -> Iterator[Value]:
            consumers = self.graph.get_consumers(value)
            return (node.outputs[0] for node in consumers if has_trait(node.op, Trait.RESHAPE))

        views = find_reachable([value], get_views)
        op_types = {get_op_type(node) for view in views for node in self.graph.get_consumers(view)}
        return op_types <= FUSABLE_OP_TYPES and not any(
            get_info(view).is_graph_output for view in views
        )

    def _is_recomputable(self, value: Value) -> bool:
        """Whether `value` can be computed from the other stored values."""

        def get_sources(value: Value) -> set[Value]:
            return self._elements.keys() & value.inputs[0].inputs

        def get_unstored_sources(value: Value) -> Iterator[Value]:
            return (
                x for x in get_sources(value) if not self.graph.is_used_outside(x, self.members)
            )

        return all(map(get_sources, find_reachable([value], get_unstored_sources)))

    def _unfuse_recomputable_outputs(self) -> None:
        """Unfuse the outputs that their consumers can recompute from other outputs."""
        for value in list(reversed(self._elements)):
            node = value.inputs[0]
            if (
                len(node.outputs) == 1
                and self.members.isdisjoint(self.graph.get_consumers(value))
                and self.graph.is_used_outside(value, self.members)
                and (has_trait(node.op, Trait.RESHAPE) or self._stays_in_registers(value))
                and self._is_recomputable(value)
            ):
                self.members.remove(node)
                del self._elements[value]

    def add_stores(self) -> None:
        """Make the last stage store each of its values that is used outside the region."""
        self._unfuse_recomputable_outputs()
        stores = []
        for output in self._list_outputs(self.members):
            for element in self._elements[output]:
                offset = flatten_index(element.index, self.shapes.get_shape(output))
                is_boolean = get_dtype(output) == TensorProto.BOOL
                value = condition_to_real(element.value) if is_boolean else element.value
                stores.append(Store(len(self.outputs), offset, value, element.condition))
            self.outputs.append(output)
        self.stages[-1] = replace(self.stages[-1], stores=tuple(stores))

    @property
    def transform_pair_count(self) -> int:
        """The count of consecutive transforms on the same axes. Each saves storing a spectrum."""
        axes = [set(stage.axes) for stage in self.stages if isinstance(stage, Transform)]
        return sum(first == second for first, second in itertools.pairwise(axes))

    def _add_state_stores(self, domain: Domain, stages: Sequence[Stage]) -> Sequence[Stage]:
        """Return `stages`, of which the last also stores the state updates that fit its domain."""
        for stage in stages:
            domain = stage.get_result_domain(domain)
        last = stages[-1]
        for output, nodes in find_state_updates(self.graph, set(self.backward.inputs.values())):
            if isinstance(last, MinMaxReduction) or len(self.outputs) >= MAX_FUSED_OUTPUTS:
                break
            self._state_nodes |= nodes
            with contextlib.suppress(UnfusableError):
                stores = make_state_stores(self.backward, output, domain, len(self.outputs))
                if nodes.isdisjoint(self.backward.stops):
                    last = replace(last, stores=(*last.stores, *stores))
                    self.outputs.append(output)
                    self.members.add(output.inputs[0])
        return [*stages[:-1], last]

    def plan_node(self) -> PlannedNode:
        if not self.stages[-1].stores:
            raise UnfusableError("it would have no output")
        require_within_budget(len(self.outputs), MAX_FUSED_OUTPUTS, "outputs")
        domain, stages = unify_row_extents(
            self.shapes, self._broadcast_axes, self._first_domain, self.stages
        )
        stages = self._add_state_stores(domain, stages)
        definition, inputs = make_definition(
            self.backward.shapes, self.backward.inputs, domain, stages, self.outputs
        )
        if any(map(self._depends_on_result, inputs)):
            raise UnfusableError("an extent is known only after the transform")
        traced = self.backward.nodes.keys() - self.backward.stops
        replaced = self.members | self.graph.find_private_producers(
            self.members, traced.__contains__
        )
        tables = [
            m for m in self.graph.matches if m.root in self.backward.nodes and m not in self.matches
        ]
        stops = self.backward.failures | self.backward.stops | self.stops
        stops = {node: reason for node, reason in stops.items() if node not in self.members}
        return PlannedNode(definition, inputs, self.outputs, replaced, stops, self.matches, tables)
