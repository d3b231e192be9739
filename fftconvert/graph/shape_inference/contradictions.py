"""Finds shapes that contradict each other, so that the model cannot run as it is declared."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from ...errors import ConversionError
from ..complex_constants import convert_complex_constants
from ..functions import inline_spectral_functions
from ..io import Model
from ..ir import Node, Scope, Value, get_known_shape, get_op_type, get_producer, get_rank, get_shape
from ..protos import format_shape, get_display_name
from .constraints import find_violated_constraint
from .control_flow_rules import get_taken_branch
from .dft_lengths import match_constant_length
from .propagation import infer_shapes
from .stored_shapes import has_false_shape

_MIN_OPSET = 9
"""Older opsets define Scan and broadcasting in ways that shape inference does not model."""


@dataclass(frozen=True)
class Contradiction:
    """`reason` completes a sentence whose subject is `node`. `hint` names the likely cause."""

    node: Node
    reason: str
    hint: str


def _format_node(node: Node) -> str:
    return f"{node.op} node '{get_display_name(node.proto)}'"


def _iterate_reachable_nodes(scope: Scope) -> Iterator[Node]:
    """Yield nodes in execution order, without the branch that a constant If condition skips."""
    for node in scope.graph.nodes:
        branch = get_taken_branch(node) if get_op_type(node) == "If" else None
        for name in [branch] if branch else node.attrs:
            if child := scope.children.get((node.position, name)):
                yield from _iterate_reachable_nodes(child)
        yield node


def _iterate_ancestors(node: Node) -> Iterator[Node]:
    """Yield `node` and the nodes that it depends on, nearest first."""
    visited = {node}
    pending = deque([node])
    while pending:
        yield (ancestor := pending.popleft())
        for parent in filter(None, map(get_producer, ancestor.inputs)):
            if parent not in visited:
                visited.add(parent)
                pending.append(parent)


def _explain_dft_length(node: Node) -> str | None:
    """Describe a forward DFT whose constant length truncates its input, as faulty exports do."""
    if (dft := match_constant_length(node)) is None or node.attrs.get("inverse"):
        return None
    extent = get_known_shape(node.inputs[0])[dft.axis]
    if not isinstance(extent, int) or dft.length >= extent:
        return None
    return f"{_format_node(node)} has a dft_length of {dft.length} for an axis of {extent} samples"


def _explain_stored_shape(node: Node) -> str | None:
    """Describe the first node of a path whose output differs from the shape that is stored."""
    parents = ((get_producer(value), value) for value in node.inputs)
    if any(parent and has_false_shape(parent, value) for parent, value in parents):
        return None
    for value in node.outputs:
        if has_false_shape(node, value):
            stored = format_shape(node.scope.get_stored_shape(value) or ())
            inferred = format_shape(get_known_shape(value))
            return f"{_format_node(node)} computes {inferred}, not {stored}"
    return None


def _explain_complex_axis(value: Value, expected_rank: int) -> str | None:
    """Describe a spectrum that keeps its axis of parts where `expected_rank` has none."""
    node = get_producer(value)
    if node is None or get_rank(value) != expected_rank + 1 or get_known_shape(value)[-1] != 2:
        return None
    for ancestor in _iterate_ancestors(node):
        if ancestor.op in ("DFT", "STFT", "Rfft"):
            return (
                f"the exporter treated the real and imaginary parts from {_format_node(ancestor)} "
                "as separate real numbers, as jax2onnx does in abs"
            )
    return None


def _make_hint(node: Node, cause: str | None = None) -> str:
    ancestors = list(_iterate_ancestors(node))
    cause = (
        cause
        or next(filter(None, map(_explain_dft_length, ancestors)), None)
        or next(filter(None, map(_explain_stored_shape, ancestors[1:])), None)
        or "a weight, an attribute or a declared shape was exported or edited incorrectly"
    )
    return f"the likely cause is that {cause}; correct the model or export it again"


def _find_input_contradiction(node: Node) -> Contradiction | None:
    if (violation := find_violated_constraint(node)) is None:
        return None
    inputs = [value for value in node.inputs if value.name]
    operands = ", ".join(
        f"'{value.name}' {format_shape(get_known_shape(value))}" for value in inputs
    )
    causes = (_explain_complex_axis(value, get_rank(other)) for value in inputs for other in inputs)
    reason = f"cannot run on the shapes of {operands}: {violation}"
    return Contradiction(node, reason, _make_hint(node, next(filter(None, causes), None)))


def _find_output_contradiction(main: Scope, output: Value) -> Contradiction | None:
    node = get_producer(output)
    declared = main.get_stored_shape(output)
    if (
        node is None
        or declared is None
        or get_shape(output) is None
        or len(declared) == get_rank(output)
    ):
        return None
    reason = (
        f"computes the output '{output.name}' as {format_shape(get_known_shape(output))}, "
        f"but the model declares {format_shape(declared)}, which has another rank"
    )
    cause = _explain_complex_axis(output, len(declared))
    return Contradiction(node, reason, _make_hint(node, cause))


def find_contradiction(main: Scope) -> Contradiction | None:
    """Return the first node that cannot run, or else the first output with a false rank.

    Later contradictions are omitted, since they often follow from the first.
    """
    if main.opset < _MIN_OPSET:
        return None
    for node in _iterate_reachable_nodes(main):
        if contradiction := _find_input_contradiction(node):
            return contradiction
    contradictions = (_find_output_contradiction(main, value) for value in main.graph.outputs)
    return next(filter(None, contradictions), None)


def require_consistent_shapes(model: Model) -> None:
    """Raise ConversionError if the unconverted `model` has a contradiction."""
    prepared = model.copy()
    inline_spectral_functions(prepared)
    convert_complex_constants(prepared)
    if contradiction := find_contradiction(infer_shapes(prepared)):
        subject = _format_node(contradiction.node)
        raise ConversionError(f"{subject} {contradiction.reason}; {contradiction.hint}.")
