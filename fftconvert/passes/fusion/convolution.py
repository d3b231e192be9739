"""Merges two forward transforms, their product and the inverse into one Convolution stage.

Only a dynamic length gains from it: with no spectrum left in the graph, the compiler is free to
round that length up.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fftconvert_plugins.ir.expr import (
    RESULT,
    Load,
    apply_op,
    make_buffer,
    make_placeholder,
    to_real,
)
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ir.signals import mirror_index
from fftconvert_plugins.ir.stages import (
    Convolution,
    Domain,
    Pipeline,
    Stage,
    Transform,
    collect_expressions,
    map_expressions,
)
from fftconvert_plugins.symbolic.indexing import bind_axis, filter_coordinates, make_coordinates
from fftconvert_plugins.symbolic.integers import make_coordinate, make_extent
from fftconvert_plugins.symbolic.node import TRUE, Expr, Op, find_nodes
from fftconvert_plugins.symbolic.substitution import Substitution

from ...graph.ir import Value, get_info
from .budget import UnfusableError
from .complex_products import match_complex_product
from .definition import make_definition, offset_store_buffers
from .fusion_graph import FusionGraph, PlannedNode
from .shape_map import SymbolicShapeMap


def _make_source(value: Value) -> Expr:
    return Expr(Op.BUFFER, attribute=value.name)


def _restate_in_graph(planned: PlannedNode, shapes: SymbolicShapeMap) -> Pipeline:
    """Return the node in terms of the graph's values and extents. Stores count its outputs."""
    replacements: dict[Expr, Expr] = {}
    for index, value in enumerate(planned.inputs):
        replacements[make_buffer(index)] = _make_source(value)
        extents = enumerate(shapes.get_shape(value))
        replacements |= {make_extent(index, axis): extent for axis, extent in extents}
    node: Pipeline = map_expressions(planned.definition, Substitution(replacements))
    shapes.requirements |= {r.condition: r.message for r in node.requirements}
    stages = (offset_store_buffers(stage, -len(planned.inputs)) for stage in node.stages)
    return replace(node, stages=tuple(stages))


def _is_forward_of(stage: Stage, inverse: Transform) -> bool:
    kind = FftKind.R2C if inverse.kind == FftKind.C2R else FftKind.C2C
    signature = kind, 0, inverse.lengths
    return isinstance(stage, Transform) and (stage.kind, stage.inverse, stage.lengths) == signature


@dataclass(frozen=True)
class _Operand:
    """One factor of the product, with all expressions in the coordinates of the inverse."""

    samples: tuple[Expr, ...]
    bins: Sequence[Expr]
    """Placeholders for the parts of its spectrum."""
    replacements: dict[Expr, Expr]
    """For each expression through which the inverse reads that spectrum, its value."""


def _iterate_axis_maps(
    source: Domain, source_axis: int, target: Domain, target_axis: int
) -> Iterator[dict[Expr, Expr]]:
    """Yield each map from the batch coordinates of `source` to equally long ones of `target`."""
    old, new = (
        [c for c in filter_coordinates(make_coordinates(domain)) if c.name != axis]
        for domain, axis in ((source, source_axis), (target, target_axis))
    )
    for chosen in itertools.permutations(new, len(old)):
        if all(a.extent == b.extent for a, b in zip(old, chosen, strict=True)):
            yield dict(zip(old, chosen, strict=True))


def _match_stored_operand(
    node: Pipeline, outputs: Sequence[Value], inverse: Transform, domain: Domain, serial: int
) -> _Operand | None:
    """Return the operand if `inverse` loads, at each bin, only what `node` stores for that bin."""
    (forward,) = node.stages
    assert isinstance(forward, Transform)
    (source_axis,), (axis,), (length,) = forward.axes, inverse.axes, inverse.lengths
    sources = list(map(_make_source, outputs))
    loads: list[Load] = [x for x in find_nodes(Op.LOAD, inverse.values) if x.source in sources]
    bins = [make_placeholder((serial, part)) for part in range(2)]
    for batch_map in _iterate_axis_maps(node.domain, source_axis, domain, axis):
        bin_map, sample_map = (
            batch_map | bind_axis(source_axis, extent, make_coordinate(axis, extent))
            for extent in (domain[axis], length)
        )
        substitute = Substitution(bin_map | dict(zip(RESULT, bins, strict=True)))
        stored = {
            (sources[store.buffer], store.offset): store.value
            for store in map_expressions(forward.stores, substitute)
            if store.condition == TRUE
        }
        if all((load.source, load.offset) in stored for load in loads):
            replacements: dict[Expr, Expr] = {x: stored[x.source, x.offset] for x in loads}
            samples = map_expressions(forward.values, Substitution(sample_map))
            return _Operand(samples, bins, replacements)
    return None


def _conjugate_spectrum(samples: Sequence[Expr], axis: int, domain: Domain) -> tuple[Expr, ...]:
    """Return the signal whose spectrum is the conjugate of that of `samples`."""
    mirrored = mirror_index(make_coordinates(domain), {axis: domain[axis]})[axis]
    re, *im = map(Substitution(bind_axis(axis, domain[axis], mirrored)), samples)
    return re, *(apply_op(Op.NEG, part) for part in im)


def _make_convolution(
    operands: Sequence[_Operand], inverse: Transform, domain: Domain
) -> Convolution | None:
    (axis,), (length,) = inverse.axes, inverse.lengths
    first, second = operands
    parts = map_expressions(inverse.values, Substitution(first.replacements | second.replacements))
    product = match_complex_product(parts, first.bins, second.bins, to_real(length))
    if not product or any(c.name == axis for c in filter_coordinates(product.scale.leaves)):
        return None
    signal_domain = inverse.get_result_domain(domain)
    signals = [
        _conjugate_spectrum(operand.samples, axis, signal_domain)
        if is_conjugated
        else operand.samples
        for operand, is_conjugated in zip(operands, product.are_conjugated, strict=True)
    ]
    # The operand that more rows share is the filter, whose spectrum is computed once.
    signal, weights = sorted(signals, key=lambda x: -len(filter_coordinates(x[0].leaves)))
    weights = tuple(apply_op(Op.MUL, part, product.scale) for part in weights)
    return Convolution((*signal, *weights), axis, inverse.stores)


def _is_private(graph: FusionGraph, producer: PlannedNode, consumer: PlannedNode) -> bool:
    others = [node for node in graph.planned_nodes if node is not consumer]
    return not any(
        graph.get_consumers(value)
        or get_info(value).is_graph_output
        or any(value in node.inputs for node in others)
        for value in producer.outputs
    )


def _plan_convolution(
    graph: FusionGraph, consumer: PlannedNode, producers: Sequence[PlannedNode]
) -> PlannedNode | None:
    shapes = SymbolicShapeMap(graph.scope, graph.min_shapes)
    node, *producer_nodes = (_restate_in_graph(x, shapes) for x in (consumer, *producers))
    *own_stages, inverse = node.stages
    forwards = [*own_stages, *(stage for producer in producer_nodes for stage in producer.stages)]
    assert isinstance(inverse, Transform)
    if len(forwards) != 2 or not all(_is_forward_of(stage, inverse) for stage in forwards):
        return None
    if any(stage.stores or stage.axes != inverse.axes for stage in own_stages):  # type: ignore[union-attr]
        return None
    domain = node.domains[-2]
    operands: list[Any] = [_Operand(stage.values, RESULT, {}) for stage in own_stages]
    operands += (
        _match_stored_operand(producer_node, producer.outputs, inverse, domain, serial)
        for serial, (producer, producer_node) in enumerate(
            zip(producers, producer_nodes, strict=True)
        )
    )
    if not all(operands) or not (stage := _make_convolution(operands, inverse, domain)):
        return None
    merged = *producers, consumer
    inputs = {_make_source(value): value for planned in merged for value in planned.inputs}
    spectra = {_make_source(value) for producer in producers for value in producer.outputs}
    if not spectra.isdisjoint(find_nodes(Op.BUFFER, collect_expressions(stage))):
        return None
    definition, values = make_definition(
        shapes, inputs, node.domains[-1], [stage], consumer.outputs
    )
    return PlannedNode(
        definition,
        values,
        consumer.outputs,
        {original for planned in merged for original in planned.replaced},
        consumer.stops,
        [match for planned in merged for match in planned.matches],
        [match for planned in merged for match in planned.table_matches],
    )


def merge_convolution(
    graph: FusionGraph, consumer: PlannedNode
) -> tuple[PlannedNode, list[PlannedNode]] | None:
    """Return `consumer` as a convolution, and the nodes whose spectra it no longer needs."""
    inverse = consumer.definition.stages[-1]
    if not isinstance(inverse, Transform) or not inverse.inverse or inverse.kind == FftKind.R2C:
        return None
    if len(inverse.axes) > 1 or not inverse.lengths[0].leaves:
        return None
    producers = [
        node
        for node in graph.planned_nodes
        if any(value in consumer.inputs for value in node.outputs)
        and [type(stage) for stage in node.definition.stages] == [Transform]
        and _is_private(graph, node, consumer)
    ]
    for count in (1, 2):
        for chosen in itertools.combinations(producers, count):
            try:
                if merged := _plan_convolution(graph, consumer, chosen):
                    return merged, list(chosen)
            except UnfusableError:
                continue
    return None
