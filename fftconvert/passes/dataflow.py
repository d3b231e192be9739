"""Graph traversals for analyses that follow values into and out of subgraphs."""

import heapq
from collections.abc import Callable, Iterable, Iterator

from ..graph.ir import Node, Scope, Value, get_rank, get_static_argument
from ..graph.protos import iterate_nodes, iterate_subgraphs


def find_reachable[T](start: Iterable[T], get_neighbors: Callable[[T], Iterable[T]]) -> set[T]:
    """Return `start` and every item that repeated calls of `get_neighbors` reach from it."""
    reachable = set(start)
    pending = list(reachable)
    while pending:
        neighbors = set(get_neighbors(pending.pop())) - reachable
        reachable |= neighbors
        pending += neighbors
    return reachable


def _get_child_scopes(node: Node) -> list[Scope]:
    children = node.scope.children
    return [children[key] for name in node.attrs if (key := (node.position, name)) in children]


def iterate_topologically(scope: Scope) -> Iterator[Node]:
    """Yield every node after its producers. A subgraph's nodes precede the node that owns it."""
    for node in scope.graph.nodes:
        for child in _get_child_scopes(node):
            yield from iterate_topologically(child)
        yield node


def get_subgraph_outputs(node: Node) -> list[Value]:
    return [value for child in _get_child_scopes(node) for value in child.graph.outputs]


def get_nested_op_types(node: Node) -> set[str]:
    """Return the operator types in `node`'s subgraphs and in the local functions that it calls."""
    functions = {(f.domain, f.name): f for f in node.scope.model.proto.functions}

    def get_callees(key: tuple[str, str]) -> Iterator[tuple[str, str]]:
        if key in functions:
            yield from ((callee.domain, callee.op_type) for callee in iterate_nodes(functions[key]))

    keys = {
        (n.domain, n.op_type)
        for graph in iterate_subgraphs(node.proto)
        for n in iterate_nodes(graph)
    }
    keys.update(get_callees((node.proto.domain, node.op)))
    return {op_type for _, op_type in find_reachable(keys, get_callees)}


def get_reduced_axes(node: Node) -> list[int] | None:
    """Return the non-negative axes of a Reduce node, or None if they are unknown."""
    axes = get_static_argument(node, 1, "axes")
    input_rank = get_rank(node.inputs[0])
    if axes is None or not input_rank:
        return None
    if not axes and not node.attrs.get("noop_with_empty_axes"):
        return list(range(input_rank))
    return [axis % input_rank for axis in axes]


class NodeQueue:
    """Yields each added node once, in topological order or its reverse."""

    def __init__(self, *, reverse: bool = False) -> None:
        self._sign = -1 if reverse else 1
        self._heap: list[tuple[int, int, Node]] = []
        self.seen: set[Node] = set()

    def add_nodes(self, nodes: Iterable[Node]) -> None:
        for node in (node for node in nodes if node not in self.seen):
            self.seen.add(node)
            heapq.heappush(self._heap, (self._sign * node.position, id(node), node))

    def __iter__(self) -> Iterator[Node]:
        while self._heap:
            yield heapq.heappop(self._heap)[-1]
