"""Sinks the Transposes next to a plugin, until they cancel or move fewer elements.

TensorRT does not move a Transpose, and fuses it with its consumers into a kernel with strided
reads. This pass runs after lowering, which emits most of these Transposes.
"""

import heapq
import math
from collections.abc import Iterator
from functools import partial

from ...graph.dims import TYPICAL_EXTENT, evaluate_dim
from ...graph.index_map import TransposeMap, get_index_map
from ...graph.ir import (
    Node,
    Scope,
    Value,
    ValueInfo,
    get_dtype,
    get_known_shape,
    get_producer,
    is_shape_consumer,
)
from ...graph.plugin_nodes import PLUGIN_DOMAIN
from ...graph.protos import GENERATED_PREFIX
from ..lowering.edits import Edit, make_shape_edits
from ..lowering.emitter import Emitter
from .permuted import Order, PermutedOp, has_permutation_rule, permute_node


def _estimate_size(value: Value) -> int:
    return math.prod(int(evaluate_dim(dim, TYPICAL_EXTENT)) for dim in get_known_shape(value))


def _get_logical_order(value: Value) -> Order:
    return tuple(range(len(get_known_shape(value))))


def _broadcast_order(order: Order, rank: int) -> Order:
    """Return `order` with the leading axes that broadcasting to `rank` adds."""
    added_count = rank - len(order)
    return (*range(added_count), *(axis + added_count for axis in order))


def _emit_reorder(emitter: Emitter, value: Value, order: Order, new_order: Order) -> Value:
    if not order:
        return value
    if added_count := len(new_order) - len(order):
        value = emitter.emit_op("Unsqueeze", value, list(range(added_count)))
        order = _broadcast_order(order, len(new_order))
    if order == new_order:
        return value
    return emitter.emit_op("Transpose", value, perm=[order.index(axis) for axis in new_order])


class _SinkPlan:
    """One Transpose, and the nodes after it that can operate on its untransposed input."""

    def __init__(self, transpose: Node, reserved: set[Node]) -> None:
        self.nodes: list[Node] = []
        """The nodes that this plan replaces or bypasses, which no other plan may change."""
        self.saved_elements = 0
        """The reduction in the number of elements that are transposed or scattered."""
        self._reserved = reserved
        self._steps: list[tuple[Node, PermutedOp, Order]] = []
        self._orders: dict[Value, Order] = {}
        """The storage order of each planned result."""
        self._stored: dict[Value, tuple[Value, Order]] = {}
        """For each external operand or emitted result, the value that holds it and its order."""
        self._restored: set[Value] = set()
        """The planned results that some consumer needs in their logical order."""
        self._add_consumers(transpose)

    def _add_consumers(self, transpose: Node) -> None:
        """Add `transpose`, and then the consumers of each permuted result, in graph order."""
        pending = [transpose.position]
        visited = {transpose.position}
        while pending:
            node = transpose.scope.graph.nodes[heapq.heappop(pending)]
            if not self._add_node(node, is_first=node is transpose):
                for value in node.inputs:
                    self._restore_order(value)
                continue
            result = node.outputs[0]
            consumers = [user for user in result.outputs if not is_shape_consumer(user, result)]
            is_local = all(consumer.scope is transpose.scope for consumer in consumers)
            if result.info.is_graph_output or not is_local or not self._is_permuted(result):
                self._restore_order(result)
                continue
            for position in {consumer.position for consumer in consumers} - visited:
                visited.add(position)
                heapq.heappush(pending, position)

    def _is_permuted(self, value: Value) -> bool:
        return value in self._orders and self._orders[value] != _get_logical_order(value)

    def _restore_order(self, value: Value) -> None:
        """Record that `value` is needed in its logical order, which costs a Transpose."""
        if value in self._orders and value not in self._restored:
            self._restored.add(value)
            if self._is_permuted(value):
                self.saved_elements -= _estimate_size(value)

    def _bypass_transpose(self, value: Value) -> tuple[Value, Order]:
        """Return the external operand `value` and its order, before its own Transpose if any."""
        node = get_producer(value, "Transpose")
        mapping = get_index_map(node) if node and has_permutation_rule(node) else None
        if not node or not isinstance(mapping, TransposeMap) or node in self._reserved:
            return value, _get_logical_order(value)
        self.nodes.append(node)
        self._restore_order(mapping.source)
        return mapping.source, mapping.unpermute(_get_logical_order(value))

    def _add_node(self, node: Node, *, is_first: bool) -> bool:
        """Plan `node` on permuted operands, update `saved_elements`, and return if that worked."""
        permuted = [v for v in node.inputs if self._is_permuted(v) and v not in self._restored]
        if node in self._reserved or not (permuted or is_first):
            return False
        largest = node.inputs[0] if is_first else max(permuted, key=_estimate_size)
        order = self._orders.get(largest, _get_logical_order(largest))
        step = permute_node(node, order)
        if step is None or largest not in step.operands:
            return False
        for value in node.inputs:
            if value not in step.operands:
                self._restore_order(value)
        for value in step.operands:
            if value not in self._orders and value not in self._stored:
                self._stored[value] = (value, order) if is_first else self._bypass_transpose(value)
            stored_order = self._orders[value] if value in self._orders else self._stored[value][1]
            if _broadcast_order(stored_order, len(order)) != order and not value.info.is_constant:
                self.saved_elements -= _estimate_size(value)
        if node.op in ("Transpose", "ScatterND"):
            self.saved_elements += _estimate_size(node.outputs[0])
        self.nodes.append(node)
        self._steps.append((node, step, order))
        self._orders[node.outputs[0]] = step.result_order
        return True

    def _emit_step(self, node: Node, step: PermutedOp, order: Order, emitter: Emitter) -> None:
        result = node.outputs[0]
        operands = [_emit_reorder(emitter, *self._stored[v], order) for v in step.operands]
        value = step.emit_result(emitter, operands)
        self._stored[result] = value, step.result_order
        if emitter.get_new_producer(value):
            # Inference would create new symbols, but later steps compare with the original ones.
            extents = tuple(get_known_shape(result)[axis] for axis in step.result_order)
            emitter.scope.set_value_info(value, ValueInfo(get_dtype(result), extents))
        if result in self._restored:
            restored = _emit_reorder(emitter, value, step.result_order, _get_logical_order(result))
            emitter.replace_value(result, restored)

    def make_edits(self) -> Iterator[Edit]:
        for node, step, order in self._steps:
            yield Edit(node, partial(self._emit_step, node, step, order))
        results = (node.outputs[0] for node, _, _ in self._steps)
        yield from make_shape_edits(value for value in results if value not in self._restored)


def _find_candidates(scope: Scope) -> list[Node]:
    """Return the Transposes from lowering, and those of slice assignments that feed a plugin."""
    plugin_ancestors: set[Value] = set()
    candidates = []
    for node in reversed(scope.graph.nodes):
        feeds_plugin = not plugin_ancestors.isdisjoint(node.outputs)
        if node.domain == PLUGIN_DOMAIN or (feeds_plugin and has_permutation_rule(node)):
            plugin_ancestors.update(node.inputs)
        if (
            node.op == "Transpose"
            and has_permutation_rule(node)
            and not node.inputs[0].info.is_constant
        ):
            feeds_scatter = any(user.op == "ScatterND" for user in node.outputs[0].outputs)
            if (feeds_plugin and feeds_scatter) or node.name.startswith(GENERATED_PREFIX):
                candidates.append(node)
    return candidates[::-1]


def sink_transposes(main: Scope) -> Iterator[Edit]:
    reserved: set[Node] = set()
    for node in (node for scope in main.iterate_scopes() for node in _find_candidates(scope)):
        if (plan := _SinkPlan(node, reserved)).saved_elements > 0:
            reserved.update(plan.nodes)
            yield from plan.make_edits()
