"""Rewrites slice assignments next to a transform as the permutation and scaling that they perform.

A DCT written with an FFT interleaves two halves and scales its first element by assignments, which
export as scatters between Transposes. Slices and one Concat are cheaper, and can be fused.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...graph.ir import Array, Node, Value, get_known_shape, get_op_type, get_producer, get_shape
from ...graph.labeled_value import BIN, SAMPLE, LabeledValue
from ...graph.op_traits import Trait, get_op_types, has_trait
from ...graph.protos import get_display_name
from ..analysis import ModelAnalysis
from ..dataflow import find_reachable
from ..heuristics import MAX_ASSIGNED_SLICES, MAX_LINEAR_NODES, MAX_PROBED_ROW_SIZE
from ..lowering.edits import Edit, make_replacement, make_shape_edits
from ..lowering.emitter import Emitter
from ..patterns.linear_probe import (
    LINEAR_OP_TYPES,
    PRODUCT_OP_TYPES,
    Probe,
    evaluate_linear_node,
    list_data_inputs,
)

_TRAVERSED_TRAITS = Trait.ELEMENTWISE | Trait.LAYOUT | Trait.REDUCTION | Trait.SCATTER


@dataclass(frozen=True)
class _Permutation:
    """Along the axis SAMPLE, `result` is `source` at `indices`, times `gains`."""

    source: LabeledValue
    result: LabeledValue
    indices: Array
    gains: Array
    lanes: list[list[range]]
    """The slices of the source that are concatenated to each of the interleaved lanes."""


def _split_into_ranges(indices: list[int]) -> list[range]:
    ranges = []
    while indices:
        step = (indices[1] - indices[0] if indices[1:] else 0) or 1
        span = range(indices[0], indices[0] + step * len(indices), step)
        count = next((i for i, index in enumerate(indices) if index != span[i]), len(indices))
        ranges.append(span[:count])
        indices = indices[count:]
    return ranges


def _find_lanes(indices: Array, extent: int) -> list[list[range]] | None:
    """Return the interleaving with the fewest slices. A short lane is extended by one element."""
    options = []
    for lane_count in range(1, min(MAX_ASSIGNED_SLICES, len(indices)) + 1):
        lanes = [_split_into_ranges(indices[i::lane_count].tolist()) for i in range(lane_count)]
        for lane in lanes[len(indices) % lane_count or lane_count :]:
            last = lane[-1]
            longer = range(last.start, last[-1] + 2 * last.step, last.step)
            lane[-1:] = [longer] if 0 <= longer[-1] < extent else [last, range(1)]
        options.append(lanes)
    lanes = min(options, key=lambda lanes: sum(map(len, lanes)))
    return lanes if sum(map(len, lanes)) <= MAX_ASSIGNED_SLICES else None


def _fit_permutation(source: Value, axis: int, nodes: Sequence[Node]) -> _Permutation | None:
    """Evaluate `nodes` along `axis` of `source`. The last of them computes the result."""
    shape = get_known_shape(source)
    if not isinstance(extent := shape[axis], int) or not 1 < extent <= MAX_PROBED_ROW_SIZE:
        return None
    rows = np.stack([np.ones(extent), np.arange(extent), np.random.default_rng(0).random(extent)])
    labels = tuple(None if i == axis else i for i in range(len(shape)))
    probes = {
        source: Probe(rows.reshape(3, *(1 if i != axis else -1 for i in range(len(shape)))), labels)
    }
    for node in nodes:
        probes |= evaluate_linear_node(node, probes)
    if (probe := probes.get(value := nodes[-1].outputs[0])) is None:
        return None
    tensor = LabeledValue.from_labels(source, (SAMPLE if x is None else x for x in labels))
    result = LabeledValue.from_labels(
        value, (SAMPLE if x is None else x for x in probe.batch_labels)
    )
    if sorted(result.order) != sorted(tensor.order):
        return None
    if any(result.get_extent(x) != tensor.get_extent(x) for x in labels if x is not None):
        return None
    gains, products, samples = probe.array.reshape(3, -1)
    if not (gains.size and gains.all() and np.isfinite(probe.array).all()):
        return None
    indices = np.rint(products / gains).clip(0, extent - 1).astype(int)
    if not np.allclose(samples, gains * rows[2, indices], rtol=1e-12, atol=0):
        return None
    lanes = _find_lanes(indices, extent)
    return _Permutation(tensor, result, indices, gains, lanes) if lanes else None


def _list_cuts(scatter: Node) -> list[tuple[Value, list[Node]]]:
    """Return the values from which alone `scatter` is linearly computed, with the nodes between."""
    cuts = []
    nodes = [scatter]
    frontier = set(list_data_inputs(scatter))
    while frontier and len(nodes) < MAX_LINEAR_NODES:
        if len(frontier) == 1:
            cuts.append((next(iter(frontier)), nodes[::-1]))
        producers = (x for x in map(get_producer, frontier) if x and x.scope is scatter.scope)
        node = max(producers, key=lambda node: node.position, default=None)
        if node is None or get_op_type(node) not in LINEAR_OP_TYPES - PRODUCT_OP_TYPES:
            break
        nodes.append(node)
        frontier = frontier.difference(node.outputs).union(list_data_inputs(node))
    return cuts


def _emit_slice(emitter: Emitter, source: LabeledValue, span: range) -> LabeledValue:
    stop = span[-1] + (1 if span.step > 0 else -1)
    if (span.start, stop, span.step) == (0, extent := source.get_extent(SAMPLE), 1):
        return source
    # A stop of -1 would count from the end.
    bounds = span.start, stop if stop >= 0 else -extent - 1, source.labels.index(SAMPLE), span.step
    return source.replace_value(emitter.emit_op("Slice", source.value, *([x] for x in bounds)))


def _emit_permutation(permutation: _Permutation, emitter: Emitter) -> Value:
    source = permutation.source
    emitter.register_shape_sources([source.value])
    lanes = [
        emitter.concat_tensors([_emit_slice(emitter, source, span) for span in lane], SAMPLE)
        for lane in permutation.lanes
    ]
    result = lanes[0]
    if lanes[1:]:
        axis = source.labels.index(SAMPLE)
        order = [*source.order[: axis + 1], BIN, *source.order[axis + 1 :]]
        stacked = emitter.concat_tensors([emitter.arrange_axes(x, order) for x in lanes], BIN)
        extent = result.get_extent(SAMPLE) * len(lanes)
        shape = *source.shape[:axis], extent, *source.shape[axis + 1 :]
        result = source.replace_value(emitter.reshape_value(stacked.value, shape))
        result = emitter.slice_axis(result, SAMPLE, 0, len(permutation.indices))
    if (permutation.gains != 1).any():
        result = emitter.multiply_axis(result, SAMPLE, permutation.gains)
    return emitter.arrange_value(result, permutation.result.order)


def _find_adjacent_scatters(analysis: ModelAnalysis) -> list[Node]:
    """Return the unmatched scatters that no layer separates from a transform."""

    def is_traversed(node: Node | None) -> bool:
        return has_trait(get_op_type(node), _TRAVERSED_TRAITS)

    def list_parents(node: Node) -> list[Node]:
        return [x.inputs[0] for x in list_data_inputs(node) if is_traversed(get_producer(x))]

    def list_children(node: Node) -> list[Node]:
        return [user for value in node.outputs for user in value.outputs if is_traversed(user)]

    if not (scatters := list(analysis.iterate_unmatched_nodes(*get_op_types(Trait.SCATTER)))):
        return []
    nodes = [node for match in analysis.convertible for node in match.nodes]
    adjacent = find_reachable(nodes, list_parents) | find_reachable(nodes, list_children)
    return [node for node in scatters if node in adjacent]


def rewrite_assignments(analysis: ModelAnalysis) -> Iterator[Edit]:
    replaced: set[Node] = set()
    for scatter in reversed(_find_adjacent_scatters(analysis)):
        if scatter in replaced:
            continue
        fits = (
            (permutation, nodes)
            for source, nodes in reversed(_list_cuts(scatter))
            if analysis.registry.nodes.isdisjoint(nodes)
            for axis in reversed(range(len(get_shape(source) or ())))
            if (permutation := _fit_permutation(source, axis, nodes))
        )
        for permutation, nodes in itertools.islice(fits, 1):
            replaced.update(nodes)
            repair = f"rewrote the assignments up to '{get_display_name(scatter.proto)}' as slices"
            yield make_replacement(scatter, partial(_emit_permutation, permutation), repair)
            yield from make_shape_edits(value for node in nodes[:-1] for value in node.outputs)
