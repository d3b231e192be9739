"""The state of one graph during fusion: the consumers of each value, and the fused nodes."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

from fftconvert_plugins.ops import FusedSpectral

from ...graph.dims import Shape, to_static_shape
from ...graph.ir import (
    Node,
    Scope,
    Value,
    get_info,
    get_op_type,
    get_producer,
    get_shape,
    is_shape_consumer,
)
from ...graph.op_traits import Trait, has_trait
from ...graph.protos import list_used_names
from ..dataflow import NodeQueue
from ..heuristics import MAX_UNROLLED_EXTENT
from ..matches import ComplexProductSpec, TransformMatch
from ..patterns.registry import MatchRegistry
from .elementwise import ELEMENTWISE
from .operators import LAYOUTS


@dataclass(frozen=True, eq=False)
class PlannedNode:
    definition: FusedSpectral
    inputs: list[Value]
    outputs: list[Value]
    replaced: set[Node]
    stops: dict[Node, str]
    """The adjacent nodes at which fusion stopped, each with the reason."""
    matches: Sequence[TransformMatch] = ()
    table_matches: Sequence[TransformMatch] = ()
    """The matches of windows and envelopes that have become constant tables."""

    @property
    def first_output_node(self) -> Node:
        """The earliest original node whose output this node produces."""
        return min((value.inputs[0] for value in self.outputs), key=lambda node: node.position)

    @property
    def last_input_position(self) -> int:
        return max((node.position for node in map(get_producer, self.inputs) if node), default=-1)


class FusionGraph:
    def __init__(
        self,
        scope: Scope,
        matches: Sequence[TransformMatch],
        registry: MatchRegistry,
        min_shapes: Mapping[str, Shape],
    ) -> None:
        self.scope = scope
        self.registry = registry
        self.min_shapes = min_shapes
        """The profile's minimum shapes, by input name."""
        self.matches = [m for m in matches if not isinstance(m.transform, ComplexProductSpec)]
        self.fused_nodes: set[Node] = set()
        """The original nodes that fused nodes have replaced."""
        self.planned_nodes: list[PlannedNode] = []
        self._transform_nodes = {node for match in self.matches for node in match.nodes}
        self._transform_results = {port.value for match in self.matches for port in match.results}
        self._values = {value.name: value for node in scope.graph.nodes for value in node.outputs}
        self._fused_outputs: dict[Value, PlannedNode] = {}
        self._fused_inputs: set[Value] = set()

    def add_fused_node(self, planned: PlannedNode) -> None:
        self.planned_nodes.append(planned)
        self.fused_nodes |= planned.replaced
        self._fused_outputs |= dict.fromkeys(planned.outputs, planned)
        self._fused_inputs.update(planned.inputs)

    def may_trace_backward(self, node: Node) -> bool:
        """Whether backward tracing may enter `node`. It stops at a transform's or fused output."""
        return node.scope is self.scope and not any(
            value in self._transform_results or value in self._fused_outputs
            for value in node.outputs
        )

    def may_trace_forward(self, node: Node) -> bool:
        """Whether forward tracing may enter `node`. It stops at the nodes of a transform."""
        return node.scope is self.scope and node not in self._transform_nodes

    def get_consumers(self, value: Value) -> list[Node]:
        """Return the distinct unfused consumers of `value`, except those of its known shape."""
        return [
            node
            for node in dict.fromkeys(value.outputs)
            if node not in self.fused_nodes
            and not (
                is_shape_consumer(node, value) and get_info(node.outputs[0]).elements is not None
            )
        ]

    def is_used_outside(self, value: Value, members: Container[Node]) -> bool:
        """Whether `value` is a graph output, or has a consumer that is not in `members`."""
        has_consumer = any(node not in members for node in self.get_consumers(value))
        return has_consumer or get_info(value).is_graph_output or value in self._fused_inputs

    def find_private_producers(
        self, members: set[Node], predicate: Callable[[Node], bool]
    ) -> set[Node]:
        """Return the ancestors that only `members` use, and for which `predicate` holds."""
        region = set(members)
        queue = NodeQueue(reverse=True)
        queue.add_nodes(members)
        for node in queue:
            if node in members or (
                not any(self.is_used_outside(value, region) for value in node.outputs)
                and self.may_trace_backward(node)
                and predicate(node)
            ):
                region.add(node)
                parents = filter(None, map(get_producer, node.inputs))
                queue.add_nodes(parent for parent in parents if parent.scope is self.scope)
        return region - members

    def is_cheap_to_recompute(self, node: Node) -> bool:
        """Whether to fuse `node` even if other consumers make TensorRT compute it too."""
        if get_op_type(node) in LAYOUTS:
            # Fusing a layout must not force TensorRT to store an input that it keeps in registers.
            parent = get_producer(source := node.inputs[0])
            is_computed = get_op_type(parent) in ELEMENTWISE and source not in self._fused_outputs
            return parent is None or not is_computed or self.is_cheap_to_recompute(parent)
        if get_op_type(node) not in ELEMENTWISE:
            return False
        sizes = (
            None
            if (output_shape := get_shape(node.outputs[0])) is None
            else to_static_shape(output_shape)
        )
        is_tiny = sizes is not None and math.prod(sizes) <= MAX_UNROLLED_EXTENT
        operands = [
            value for value in node.inputs if value.name and not get_info(value).is_constant
        ]
        return is_tiny or (len(operands) == 1 and self._is_in_memory(operands[0]))

    def _is_in_memory(self, value: Value) -> bool:
        """Whether `value` is a graph input or the output of a fused node, or a reshape of one."""
        while value not in self._fused_outputs and (node := get_producer(value)):
            if not has_trait(get_op_type(node), Trait.RESHAPE):
                return False
            value = node.inputs[0]
        return True

    def depends_on(self, value: Value, root: Node, cache: dict[Value, bool]) -> bool:
        """Whether `value` depends on the result of `root`. `cache` holds results for that root."""
        # A fused node can carry a dependency on `root` to a position before it.
        min_position = root.position
        for planned in self._fused_outputs.values():
            if planned.last_input_position >= root.position:
                min_position = min(min_position, planned.first_output_node.position)
        pending = [value]
        while pending:
            node = get_producer(pending[-1])
            sources: list[Value] = []
            if fused_node := self._fused_outputs.get(pending[-1]):
                sources = fused_node.inputs
            elif node and node.scope is self.scope and node.position >= min_position:
                is_known = get_info(pending[-1]).elements is not None and node.op in (
                    "Shape",
                    "Size",
                )
                names = () if is_known or node is root else list_used_names(node.proto)
                sources = [self._values[name] for name in names if name in self._values]
            if missing := [source for source in sources if source not in cache]:
                pending += missing
            else:
                cache[pending.pop()] = node is root or any(cache[source] for source in sources)
        return cache[value]
