"""Builds the report's entry for each transform: a Decision, or a fatal Refusal."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..graph.foreign import get_foreign_name, has_transform_name
from ..graph.ir import Node, get_op_type
from ..graph.protos import get_display_name
from ..graph.shape_inference.dft_lengths import find_contradicted_lengths
from ..results import Decision, Refusal
from .analysis import ModelAnalysis
from .errors import UnsupportedNodeError
from .fusion import Fusion
from .lowering.target import Target
from .matches import TransformMatch
from .patterns import MATCHERS


def _is_unknown_transform(node: Node) -> bool:
    if not has_transform_name(node.proto):
        return False
    functions = {(function.domain, function.name) for function in node.scope.model.proto.functions}
    is_known = get_op_type(node) in MATCHERS or get_foreign_name(node.proto)
    return not is_known and (node.proto.domain, node.op) not in functions


def _iterate_errors(analysis: ModelAnalysis) -> Iterator[UnsupportedNodeError]:
    yield from analysis.registry.errors
    for node in filter(_is_unknown_transform, analysis.iterate_nodes()):
        reason = "looks like a transform, but no standard defines what it computes"
        hint = "export it as DFT or STFT nodes, with opset 17 or later"
        yield UnsupportedNodeError(node, reason, hint)
    for node, evidence in find_contradicted_lengths(analysis.main):
        reason = f"has a dft_length that contradicts the declared shape: {evidence}"
        yield UnsupportedNodeError(node, reason, "correct whichever is wrong, or export again")
    yield from filter(None, map(analysis.options.target.find_limit_violation, analysis.matches))


def collect_fatal_refusals(
    analysis: ModelAnalysis, pass_errors: Sequence[UnsupportedNodeError]
) -> list[Refusal]:
    return [
        Refusal(get_display_name(error.node.proto), error.node.op, str(error), fatal=True)
        for error in (*pass_errors, *_iterate_errors(analysis))
    ]


def make_decision(match: TransformMatch, target: Target, weight_error: float | None) -> Decision:
    """Return the Decision for an unfused `match`. Its plugins are filled in after lowering."""
    reason = target.get_skip_reason(match)
    notes = [reason] if reason else target.get_notes(match)
    if weight_error and not reason:
        error = f"{weight_error:.1e} of their peak"
        notes.insert(0, f"its {match.weight_type} weights missed the true transform by {error}")
    return Decision(match.name, str(match.transform), not reason, len(set(match.nodes)), [], notes)


def _make_fused_decision(fusion: Fusion, decisions: Mapping[TransformMatch, Decision]) -> Decision:
    first = decisions[fusion.match]
    notes = [note for match in (fusion.match, *fusion.matches) for note in decisions[match].notes]
    return replace(
        first,
        transform=fusion.description or first.transform,
        replaced=len(fusion.replaced) or first.replaced,
        plugins=[node.definition.NAME for node in fusion.nodes],
        notes=list(dict.fromkeys(notes + fusion.notes)),
    )


def merge_fused_decisions(
    decisions: Mapping[TransformMatch, Decision], fusions: Sequence[Fusion]
) -> dict[TransformMatch, Decision]:
    """Return `decisions` with those of each fusion merged into that of its first match."""
    merged = {fusion.match: _make_fused_decision(fusion, decisions) for fusion in fusions}
    absorbed = {match for fusion in fusions for match in fusion.matches} - merged.keys()
    return {m: merged.get(m, decision) for m, decision in decisions.items() if m not in absorbed}
