"""Inserts nodes into the original protobuf, so that everything untouched is preserved exactly."""

from collections.abc import Callable, Mapping, MutableSequence, Sequence
from typing import Any

import onnx

from .protos import list_used_names


def reorder_field(field: Any, messages: Sequence[Any]) -> None:
    """Reduce the repeated `field` to `messages` in place, since rebuilding would copy weights."""
    indices = {id(message): index for index, message in enumerate(messages)}
    field.sort(key=lambda message: indices.get(id(message), len(indices)))
    del field[len(indices) :]


def remove_messages[Message](
    field: MutableSequence[Message], predicate: Callable[[Message], bool]
) -> None:
    remaining = [message for message in field if not predicate(message)]
    if len(remaining) < len(field):
        reorder_field(field, remaining)


def remove_inputs(graph: onnx.GraphProto, names: set[str]) -> None:
    remove_messages(graph.input, lambda value: value.name in names)


def collect_used_names(graph: onnx.GraphProto) -> set[str]:
    return {name for node in graph.node for name in list_used_names(node)} | {
        v.name for v in graph.output
    }


def _sort_stably(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Sort `nodes` topologically, moving only those that precede one of their producers."""
    undefined = {name for node in nodes for name in node.output if name}
    blocked: dict[str, list[onnx.NodeProto]] = {}
    ordered = []
    stack = list(reversed(nodes))
    while stack:
        node = stack.pop()
        if missing := next((name for name in list_used_names(node) if name in undefined), None):
            blocked.setdefault(missing, []).append(node)
            continue
        ordered.append(node)
        undefined.difference_update(node.output)
        stack += reversed([consumer for name in node.output for consumer in blocked.pop(name, ())])
    assert not blocked, f"the new nodes form a cycle through {sorted(blocked)}"
    return ordered


def _merge_nodes(
    graph: onnx.GraphProto, insertions: Mapping[int, Sequence[onnx.NodeProto]]
) -> tuple[list[onnx.NodeProto], set[int]]:
    """Return the sorted old and new nodes without the overwritten ones, and the untouched `id`s."""
    new_names = {name for nodes in insertions.values() for node in nodes for name in node.output}
    nodes: list[onnx.NodeProto] = []
    untouched_ids: set[int] = set()
    for position, old in enumerate(list(graph.node)):
        for node in insertions.get(position, ()):
            graph.node.append(node)
            nodes.append(graph.node[-1])
        if new_names.isdisjoint(old.output):
            nodes.append(old)
            untouched_ids.add(id(old))
        elif not new_names.issuperset(old.output):
            old.output[:] = [
                f"{name}/replaced" if name in new_names else name for name in old.output
            ]
            nodes.append(old)
    return _sort_stably(nodes), untouched_ids


def insert_nodes(
    graph: onnx.GraphProto,
    insertions: Mapping[int, Sequence[onnx.NodeProto]],
    initializers: Sequence[onnx.TensorProto],
    previously_used: set[str],
) -> None:
    """Insert nodes before the given positions, and remove the nodes that become dead.

    A node whose outputs are not in `previously_used` was dead already, and is preserved.
    """
    nodes, untouched_ids = _merge_nodes(graph, insertions)
    live = {value.name for value in graph.output}
    remaining = []
    removed: set[str] = set()
    for node in reversed(nodes):
        outputs = list(node.output)
        was_dead = id(node) in untouched_ids and previously_used.isdisjoint(outputs)
        if was_dead or not live.isdisjoint(outputs):
            remaining.append(node)
            live.update(list_used_names(node))
        else:
            removed.update(outputs)
    reorder_field(graph.node, remaining[::-1])
    unused = previously_used - live - {value.name for value in graph.input}
    remove_messages(graph.initializer, lambda tensor: tensor.name in unused)
    remove_messages(graph.sparse_initializer, lambda tensor: tensor.values.name in unused)
    remove_messages(graph.value_info, lambda value: value.name in removed or value.name in unused)
    graph.initializer.extend(tensor for tensor in initializers if tensor.name in live)
