"""Graph edits, which are planned on one analysis and then applied together."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from ...graph.builder import collect_used_names, insert_nodes
from ...graph.ir import Node, Scope, Value, get_elements, get_known_shape, is_shape_consumer
from ..matches import TransformMatch
from .emitter import Emitter
from .node_emitter import generate_name_prefixes


@dataclass(frozen=True)
class Edit:
    """`emit_nodes` inserts its nodes before `node`. `repair` describes the edit in the report."""

    node: Node
    emit_nodes: Callable[[Emitter], None]
    repair: str = ""


def make_replacement(node: Node, emit_value: Callable[[Emitter], Value], repair: str = "") -> Edit:
    """Return an Edit that replaces the first output of `node` by the result of `emit_value`."""
    return Edit(
        node, lambda emitter: emitter.replace_value(node.outputs[0], emit_value(emitter)), repair
    )


def emit_known_elements(value: Value, emitter: Emitter) -> Value:
    return emitter.reshape_value(
        emitter.emit_vector(get_elements(value) or []), get_known_shape(value)
    )


def make_shape_edits(values: Iterable[Value]) -> Iterator[Edit]:
    """Yield Edits that replace the Shape and Size nodes that would keep `values` alive."""
    for value in values:
        for node in value.outputs:
            if is_shape_consumer(node, value) and node.outputs[0].info.elements is not None:
                yield make_replacement(node, partial(emit_known_elements, node.outputs[0]))


def make_match_edits(
    match: TransformMatch, lower_match: Callable[[Emitter, TransformMatch], None]
) -> Iterator[Edit]:
    """Yield the Edits that replace `match` by the nodes that `lower_match` emits."""
    results = [result.value for result in match.results]
    first = min((value.inputs[0] for value in results), key=lambda node: node.position)
    yield Edit(first, lambda emitter: lower_match(emitter, match))
    yield from make_shape_edits(v for node in match.nodes for v in node.outputs if v not in results)


def apply_edits(main: Scope, edits: Iterable[Edit]) -> None:
    """Apply `edits`, which invalidates `main`. Of several edits at one node, the last applies."""
    name_prefixes = generate_name_prefixes(main.model.proto)
    scopes = list(main.iterate_scopes())
    used = {scope: collect_used_names(scope.proto) for scope in scopes}
    planned: dict[Scope, dict[int, Edit]] = {scope: {} for scope in scopes}
    for edit in edits:
        planned[edit.node.scope][edit.node.position] = edit
    # Subgraphs come first, since the outer values that they read must stay alive.
    for scope in reversed(scopes):
        emitter = Emitter(scope, name_prefixes)
        for position, edit in sorted(planned[scope].items()):
            emitter.position = position
            edit.emit_nodes(emitter)
        scope.proto.value_info.extend(emitter.export_plugin_types())
        insert_nodes(scope.proto, *emitter.export_protos(), used[scope])
