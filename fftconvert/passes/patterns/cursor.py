"""Extends a match over the views and scalar factors next to a transform."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...graph.ir import Node, Value, get_op_type, get_other_input, get_shape
from ...graph.labeled_value import LabeledValue
from ...graph.scale import ONE, Scale, match_scale
from .registry import MatchRegistry


def _get_scalar_factor(node: Node, data: Value) -> Scale | None:
    """Return the scalar by which `node` multiplies `data`, or None if it does anything else."""
    op_type = get_op_type(node)
    if op_type not in ("Mul", "Div") or get_shape(node.outputs[0]) != get_shape(data):
        return None
    if (op_type == "Div" and node.inputs[0] is not data) or node.inputs[0] is node.inputs[1]:
        return None
    factor = match_scale(get_other_input(node, data))
    return factor and factor ** (1 if op_type == "Mul" else -1)


@dataclass(frozen=True)
class Cursor:
    """A tensor in the graph, with the nodes and the scale that were traversed to reach it."""

    registry: MatchRegistry
    tensor: LabeledValue
    nodes: tuple[Node, ...] = ()
    scale: Scale = ONE

    @property
    def value(self) -> Value:
        return self.tensor.value

    def move_to(
        self, tensor: LabeledValue, nodes: Iterable[Node] = (), scale: Scale = ONE
    ) -> Cursor:
        """Return a cursor at `tensor`, which has also traversed `nodes` and `scale`."""
        return Cursor(self.registry, tensor, (*self.nodes, *nodes), self.scale * scale)

    def move_to_output(self, node: Node, scale: Scale = ONE) -> Cursor:
        """Return a cursor at the output of `node`, which must preserve the axis labels."""
        return self.move_to(self.tensor.replace_value(node.outputs[0]), [node], scale)

    def get_consumer(self, *op_types: str) -> Node | None:
        """Return the sole consumer if its shape is known and it is one of any given `op_types`."""
        node = self.registry.get_sole_consumer(self.value)
        has_shape = node is not None and get_shape(node.outputs[0]) is not None
        return node if has_shape and (not op_types or get_op_type(node) in op_types) else None

    def get_producer(self, *op_types: str) -> Node | None:
        return self.registry.get_producer(self.value, *op_types)

    def extend_forward(self, *, over_scales: bool = True) -> Cursor:
        """Return the cursor after consecutive views and, with `over_scales`, scalar factors."""
        cursor = self
        while node := cursor.get_consumer():
            if tensor := cursor.tensor.follow_view(node, forward=True):
                cursor = cursor.move_to(tensor, [node])
            elif over_scales and (scale := _get_scalar_factor(node, cursor.value)):
                cursor = cursor.move_to(
                    replace(cursor.tensor, value=node.outputs[0]), [node], scale
                )
            else:
                break
        return cursor

    def extend_backward(self, *, over_scales: bool = True) -> Cursor:
        """Return the cursor before consecutive views and, with `over_scales`, scalar factors."""
        cursor = self
        while previous := cursor._step_backward(over_scales=over_scales):
            cursor = previous
        return cursor

    def _step_backward(self, *, over_scales: bool) -> Cursor | None:
        node = self.get_producer()
        if node is None or not node.inputs:
            return None
        if tensor := self.tensor.follow_view(node, forward=False):
            return self.move_to(tensor, [node])
        for data in node.inputs[:2]:
            if over_scales and data.name and (scale := _get_scalar_factor(node, data)):
                return self.move_to(replace(self.tensor, value=data), [node], scale)
        return None
