"""The matches found so far, and the nodes and values that they own."""

from dataclasses import dataclass, field

from ...graph.ir import Node, Value, get_producer, is_shape_consumer
from ..errors import UnsupportedNodeError
from ..matches import TransformMatch


@dataclass
class MatchRegistry:
    """A later match may neither include `nodes` nor extend forward past `sources`."""

    matches: list[TransformMatch] = field(default_factory=list)
    errors: list[UnsupportedNodeError] = field(default_factory=list)
    near_misses: list[str] = field(default_factory=list)
    """For each node that resembles a pattern, the reason why it does not match."""
    nodes: set[Node] = field(default_factory=set)
    sources: dict[Value, list[TransformMatch]] = field(default_factory=dict)
    results: dict[Value, TransformMatch] = field(default_factory=dict)

    def add_match(self, match: TransformMatch) -> None:
        if match.is_near_miss:
            self.near_misses.append(match.skip_reason)
        else:
            self.matches.append(match)
        # The nodes before the root are only read, so several matches may share them.
        first = min(match.root.position, *(r.value.inputs[0].position for r in match.results))
        scope = match.root.scope
        self.nodes.update(n for n in match.nodes if n.scope is scope and n.position >= first)
        for source in match.sources:
            self.sources.setdefault(source.value, []).append(match)
        self.results.update({result.value: match for result in match.results})

    def get_sole_consumer(self, value: Value) -> Node | None:
        """Return the only node that reads the data of `value`, if unowned and in its scope."""
        consumers = {node for node in value.outputs if not is_shape_consumer(node, value)}
        if len(consumers) != 1 or value.info.is_graph_output or value in self.sources:
            return None
        (node,) = consumers
        return node if node.scope is value.inputs[0].scope and node not in self.nodes else None

    def get_producer(self, value: Value, *op_types: str) -> Node | None:
        """Return the producer of `value` if it is unowned, and one of any given `op_types`."""
        node = get_producer(value, *op_types)
        return None if node in self.nodes else node
