"""The passes of a conversion, in order: canonicalize, decide, fuse, lower, optimize layouts."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps

from ..graph.complex_constants import convert_complex_constants
from ..graph.dims import Shape
from ..graph.functions import inline_spectral_functions
from ..graph.io import Model
from ..graph.metadata import write_metadata
from ..graph.opsets import MIN_OPSET, upgrade_opset_for_allowzero, upgrade_to_min_opset
from ..graph.plugin_nodes import PLUGIN_DOMAIN, list_plugin_types
from ..graph.protos import import_domain, iterate_nodes
from ..graph.shape_inference.contradictions import find_contradiction
from ..graph.shape_inference.propagation import infer_shapes
from ..graph.shape_inference.stored_shapes import (
    clear_unconfirmed_extents,
    describe_spec_violations,
    repair_stored_shapes,
)
from ..graph.tensorrt_support import find_unsupported_nodes
from ..options import Precision, TargetName
from ..results import Inspection
from .analysis import ModelAnalysis, PassOptions
from .canonicalize import REWRITES
from .canonicalize.default_inputs import freeze_default_inputs
from .canonicalize.integer_inputs import widen_integer_inputs
from .canonicalize.legalize import cast_scatter_indices
from .decisions import collect_fatal_refusals, make_decision, merge_fused_decisions
from .errors import UnsupportedNodeError
from .fusion import plan_fusions
from .layout.pads import merge_pads
from .layout.transposes import sink_transposes
from .lowering import create_target
from .lowering.edits import Edit, apply_edits, make_match_edits
from .lowering.emitter import Emitter
from .lowering.fused import make_fused_edits
from .manager import Pass, PassContext, PassManager
from .matches import TransformMatch


def _prepare_model(context: PassContext) -> bool:
    """Rewrite the protobuf constructs that would hide a transform from the matchers."""
    inlined = inline_spectral_functions(context.model)
    context.repairs += [f"inlined the function '{name}'" for name in inlined]
    context.repairs += convert_complex_constants(context.model)
    context.repairs += widen_integer_inputs(context.model.proto)
    context.repairs += freeze_default_inputs(context.model, context.options)
    return bool(context.repairs)


def _record_weight_errors(context: PassContext) -> bool:
    matches = context.analysis.convertible
    context.weight_errors |= {m.name: m.weight_error for m in matches if m.weight_error}
    return False


def _upgrade_opset(context: PassContext, *, has_edits: bool = False) -> bool:
    """Upgrade an opset that is too old for the emitted nodes, if any will be emitted."""
    analysis = context.analysis
    if is_required := analysis.main.opset < MIN_OPSET and bool(has_edits or analysis.convertible):
        context.repairs.append(upgrade_to_min_opset(context.model))
    return is_required


def _make_rewrite_pass(plan_edits: Callable[[ModelAnalysis], Iterable[Edit]]) -> Pass:
    @wraps(plan_edits)
    def run_rewrite(context: PassContext) -> bool:
        edits = list(plan_edits(context.analysis))
        if edits and not _upgrade_opset(context, has_edits=True):
            apply_edits(context.analysis.main, edits)
            context.repairs += dict.fromkeys(edit.repair for edit in edits if edit.repair)
        return bool(edits)

    return run_rewrite


def _get_accepted_matches(context: PassContext) -> list[TransformMatch]:
    """Return the matches that are not refused, and that a refusal did not leave uncanonicalized."""
    refused = {refusal.node for refusal in context.refusals}
    pending = {match for match in context.analysis.convertible if match.correction}
    return [m for m in context.analysis.matches if m.name not in refused and m not in pending]


def _get_matches_to_lower(context: PassContext) -> list[TransformMatch]:
    convertible = set(context.analysis.convertible)
    return [match for match in _get_accepted_matches(context) if match in convertible]


def _make_decisions(context: PassContext) -> bool:
    context.refusals = collect_fatal_refusals(context.analysis, context.errors)
    context.near_misses = context.analysis.registry.near_misses
    context.decisions = {
        match: make_decision(match, context.options.target, context.weight_errors.get(match.name))
        for match in _get_accepted_matches(context)
    }
    return False


def _repair_stored_shapes(context: PassContext) -> bool:
    """Correct the shape annotations. The analysis does not trust them, so it stays valid."""
    for scope in context.analysis.main.iterate_scopes():
        context.repairs += repair_stored_shapes(scope)
        context.repairs += clear_unconfirmed_extents(scope)
        context.repairs += describe_spec_violations(scope)
    return False


def _fuse_matches(context: PassContext) -> bool:
    if not context.options.target.fuses:
        return False
    analysis = context.analysis
    matches = _get_matches_to_lower(context)
    fusions = plan_fusions(analysis.main, matches, analysis.registry, context.options.min_shapes)
    context.decisions = merge_fused_decisions(context.decisions, fusions)
    if fused_nodes := [node for fusion in fusions for node in fusion.nodes]:
        pending = [match.root for match in matches]
        pending += [edit.node for edit in cast_scatter_indices(analysis)]
        apply_edits(analysis.main, make_fused_edits(fused_nodes))
        nodes = iterate_nodes(context.model.proto.graph)
        remaining = {(node.op_type, name) for node in nodes for name in node.output}
        context.is_fully_fused = remaining.isdisjoint((n.op, n.outputs[0].name) for n in pending)
    return bool(fused_nodes)


def _lower_matches(context: PassContext) -> bool:
    def lower_match(emitter: Emitter, match: TransformMatch) -> None:
        context.options.target.lower_match(emitter, match)
        context.plugins[match.name] = emitter.get_current_plugins()

    if context.is_fully_fused:
        return False
    edits = list(cast_scatter_indices(context.analysis))
    for match in _get_matches_to_lower(context):
        edits += make_match_edits(match, lower_match)
    apply_edits(context.analysis.main, edits)
    return bool(edits)


def _declare_opsets(context: PassContext) -> bool:
    context.repairs += (repairs := upgrade_opset_for_allowzero(context.model.proto))
    if list_plugin_types(context.model.proto):
        import_domain(context.model.proto, PLUGIN_DOMAIN)
    return bool(repairs)


def _optimize_layouts(context: PassContext) -> bool:
    """Merge and sink the Transposes and Pads that lowering leaves around unfused plugins."""
    op_types = (node.op_type for node in iterate_nodes(context.model.proto.graph))
    if not any(context.plugins.values()) or {"Transpose", "Pad"}.isdisjoint(op_types):
        return False
    main = infer_shapes(context.model)  # Shapes only: no transform is left to match.
    if edits := [*sink_transposes(main), *merge_pads(main)]:
        apply_edits(main, edits)
    return bool(edits)


_CANONICALIZATION_PASSES = _record_weight_errors, _upgrade_opset, *map(_make_rewrite_pass, REWRITES)
_BACK_END_PASSES = (
    _repair_stored_shapes,
    _fuse_matches,
    _lower_matches,
    _declare_opsets,
    _optimize_layouts,
)


def _check_shapes(context: PassContext) -> bool:
    """Return whether the model's shapes are consistent, and record an error if they are not."""
    if error := find_contradiction(context.analysis.main):
        context.errors.insert(0, UnsupportedNodeError(error.node, error.reason, error.hint))
    return error is None


def _canonicalize_model(manager: PassManager) -> bool:
    """Canonicalize until a pass rejects a node. Return whether the shapes are consistent."""
    manager.run_pass(_prepare_model)
    if not _check_shapes(manager.context):
        return False
    step_count = manager.step_count
    try:
        manager.run_to_fixed_point(_CANONICALIZATION_PASSES)
    except UnsupportedNodeError as error:
        manager.context.errors.append(error)
    # Foreign operators have shapes only after they are rewritten.
    return manager.step_count == step_count or _check_shapes(manager.context)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """A graph consists of live reference cycles; rescanning them takes superlinear time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _make_inspection(context: PassContext, target: TargetName) -> Inspection:
    decisions = [
        replace(decision, plugins=decision.plugins or context.plugins.get(decision.node, []))
        for decision in context.decisions.values()
    ]
    refused = {refusal.node for refusal in context.refusals}
    unbuildable = [r for r in find_unsupported_nodes(context.model.proto) if r.node not in refused]
    refusals = context.refusals + unbuildable
    return Inspection(target, decisions, context.repairs, refusals, context.near_misses)


def run_pipeline(
    model: Model,
    target: TargetName,
    precision: Precision,
    *,
    lift_float32_bases: bool,
    min_shapes: Mapping[str, Shape],
) -> Inspection:
    """Convert `model` in place. Unsupported transforms are listed in the result's refusals."""
    options = PassOptions(create_target(target, precision), lift_float32_bases, min_shapes)
    context = PassContext(model, options)
    manager = PassManager(context)
    with _pause_garbage_collection():
        is_consistent = _canonicalize_model(manager)
        manager.run_pass(_make_decisions)
        # A model with nothing to convert stays byte-identical.
        if is_consistent and (_get_matches_to_lower(context) or context.repairs):
            for graph_pass in _BACK_END_PASSES:
                manager.run_pass(graph_pass)
            write_metadata(model.proto, target, precision)
            if lift_float32_bases and context.weight_errors:
                model.proto.metadata_props.add(key="fftconvert.lift_float32_bases", value="1")
    return _make_inspection(context, target)
