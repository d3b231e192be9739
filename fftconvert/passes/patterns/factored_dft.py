"""Finds a DFT that is factored into constant matrix products, as in Cooley and Tukey's algorithm.

The stages are not matched one by one. The linear subgraph is evaluated on random rows, and each of
its values is compared with their spectrum in every layout that the factors allow.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from ...graph.dims import to_static_shape
from ...graph.index_map import is_view
from ...graph.ir import (
    Array,
    Node,
    Scope,
    Value,
    get_dtype,
    get_known_shape,
    get_op_type,
    get_other_input,
    get_producer,
    get_shape,
    is_shape_consumer,
    peek_constant,
)
from ...graph.labeled_value import PART
from ...graph.protos import GENERATED_PREFIX
from ..dataflow import NodeQueue, find_reachable
from ..heuristics import (
    MAX_BASIS_ERROR,
    MAX_DFT_FACTOR,
    MAX_DFT_FACTOR_COUNT,
    MAX_LINEAR_NODES,
    MAX_PROBED_ROW_SIZE,
)
from .linear_probe import (
    LINEAR_OP_TYPES,
    PRODUCT_OP_TYPES,
    Probe,
    evaluate_linear_node,
    list_data_inputs,
)

_ROW_COUNT = 4
_MIN_CORRELATION = 1 - 1e-4
type Axes = list[tuple[int, int]]
"""The label and the extent of each axis, in storage order."""


@dataclass(frozen=True)
class SpectrumLayout:
    """How `value` holds the first bins of a spectrum."""

    value: Value
    axes: Axes
    """PART, and the digits of the bin index, labeled from 0 for the most significant."""
    parts: range
    gains: Array
    """The factor on each of `parts`."""
    error: float
    """The largest error of a bin, relative to the RMS of the spectrum."""


@dataclass(frozen=True)
class FactoredDft:
    sources: Sequence[Value]
    """A real signal, or the two parts of a complex one."""
    batch_rank: int
    digits: Sequence[int]
    """The significance of each axis after the batch in the sample index, with 0 the highest."""
    is_inverse: bool
    results: Sequence[SpectrumLayout]
    nodes: set[Node]


def _get_stage_input(node: Node) -> Value | None:
    """Return the data that `node` multiplies by a matrix with as few magnitudes as a DFT's has."""
    if get_op_type(node) not in PRODUCT_OP_TYPES or node.name.startswith(GENERATED_PREFIX):
        return None
    if len(node.inputs) < 2 or len(data := list_data_inputs(node)) != 1:
        return None
    weights = get_other_input(node, data[0])
    shape = to_static_shape(get_shape(weights) or ())
    if not shape or not 0 < math.prod(shape) <= 4 * MAX_DFT_FACTOR**2:
        return None
    if get_dtype(weights) != TensorProto.FLOAT or (array := peek_constant(weights)) is None:
        return None
    magnitudes = np.sort(np.abs(array), None)
    step_count = np.count_nonzero(np.diff(magnitudes) > 1e-4 * magnitudes[-1])
    has_large_median = magnitudes[magnitudes.size * 7 // 8] > 0.7 * magnitudes[-1]
    return data[0] if step_count <= max(shape) + 1 and has_large_median else None


def _iterate_view_chain(value: Value) -> Iterator[Value]:
    yield value
    while (node := get_producer(value)) and is_view(node):
        yield (value := node.inputs[0])


def _iterate_source_sets(stage: Node, data: Value) -> Iterator[list[Value]]:
    """Yield the signals that may feed `stage`, with that of a product added to it as a part."""
    yield from ([value] for value in _iterate_view_chain(data))
    for join in stage.outputs[0].outputs:
        if get_op_type(join) in ("Add", "Sub"):
            sibling = get_producer(get_other_input(join, stage.outputs[0]))
            if sibling and (other := _get_stage_input(sibling)) and other is not data:
                chains = zip(*map(_iterate_view_chain, (data, other)), strict=False)
                yield from ([x, y] for x, y in chains if get_shape(x) == get_shape(y))


def _iterate_layouts(extents: Sequence[int]) -> Iterator[tuple[Axes, range]]:
    """Yield each assignment of `extents` to digits, where one axis may also hold both parts."""
    options: list[tuple[list[int], int | None]] = [(list(extents), None)]
    for axis, extent in enumerate(extents):
        if extent % 2 == 0:
            for offset, pair in enumerate(([2, extent // 2], [extent // 2, 2])):
                options.append(([*extents[:axis], *pair, *extents[axis + 1 :]], axis + offset))
    for split, part_axis in options:
        for order in itertools.permutations(range(len(extents))):
            labels = list(order)
            if part_axis is not None:
                labels.insert(part_axis, PART)
            axes = list(zip(labels, split, strict=True))
            for parts in (range(1), range(1, 2)) if part_axis is None else (range(2),):
                yield axes, parts


@np.errstate(all="ignore")
def _contains_bin(probe: Probe, bin_values: Array) -> bool:
    """Whether any element is proportional to a part of `bin_values` in all rows of `probe`."""
    elements = probe.array.reshape(_ROW_COUNT, -1)
    parts = np.stack([bin_values.real, bin_values.imag])
    norms = np.outer(np.linalg.norm(parts, axis=1), np.linalg.norm(elements, axis=0))
    return bool((np.abs(parts @ elements) > _MIN_CORRELATION * norms).any())


def _fit_layout(value: Value, probe: Probe, spectrum: Array) -> SpectrumLayout | None:
    """Return the layout in which `probe` equals the complex rows `spectrum`, up to real gains."""
    extents = [extent for extent in probe.array.shape[1:] if extent != 1]
    if probe.batch_rank is None or len(extents) > MAX_DFT_FACTOR_COUNT + 1:
        return None
    if not _contains_bin(probe, spectrum[:, 1]):  # This is much faster than trying each layout.
        return None
    pairs = np.stack([spectrum.real, spectrum.imag])
    for axes, parts in _iterate_layouts(extents):
        if (bin_count := math.prod(extents) // len(parts)) > spectrum.shape[1]:
            continue
        actual = probe.array.reshape(_ROW_COUNT, *(extent for _, extent in axes))
        # PART is below every digit, so it sorts first.
        actual = actual.transpose(0, *(np.argsort([label for label, _ in axes]) + 1))
        actual = actual.reshape(_ROW_COUNT, len(parts), bin_count).swapaxes(0, 1)
        expected = pairs[parts.start : parts.stop, :, :bin_count]
        with np.errstate(all="ignore"):
            gains = (actual * expected).sum((1, 2)) / np.square(expected).sum((1, 2))
            error = np.abs(actual / gains[:, None, None] - expected).max()
        if (error := error / spectrum.std()) < MAX_BASIS_ERROR:
            is_unit = np.abs(np.abs(gains) - 1) < max(error / 8, 1e-7)
            return SpectrumLayout(
                value, axes, parts, np.where(is_unit, np.sign(gains), gains), error
            )
    return None


def _propagate_probes(probes: dict[Value, Probe]) -> list[Value]:
    """Extend `probes` forward, and return the values that follow at least two products."""
    scope = next(iter(probes)).outputs[0].scope
    depths = dict.fromkeys(probes, 0)
    queue = NodeQueue()
    queue.add_nodes(node for value in probes for node in value.outputs)
    for node in itertools.islice(queue, MAX_LINEAR_NODES):
        depth = max(depths.get(x, 0) for x in node.inputs) + (node.op in PRODUCT_OP_TYPES)
        if node.scope is scope and depth <= MAX_DFT_FACTOR_COUNT:
            probes |= (results := evaluate_linear_node(node, probes))
            depths |= dict.fromkeys(results, depth)
            queue.add_nodes(consumer for value in results for consumer in value.outputs)
    return [value for value, depth in depths.items() if depth > 1]


def _find_private_nodes(sources: Sequence[Value], results: Sequence[Value]) -> set[Node]:
    """Return the nodes between `sources` and `results`, or none if a product has other uses."""

    def list_parents(node: Node) -> list[Node]:
        return [x.inputs[0] for x in list_data_inputs(node) if x not in sources]

    nodes = find_reachable((value.inputs[0] for value in results), list_parents)
    products = (node.outputs[0] for node in nodes if node.op in PRODUCT_OP_TYPES)
    computed = find_reachable(
        products, lambda x: (y for node in nodes.intersection(x.outputs) for y in node.outputs)
    )
    is_private = all(
        not value.info.is_graph_output
        and all(node in nodes or is_shape_consumer(node, value) for node in value.outputs)
        for value in computed.difference(results)
    )
    return nodes if is_private else set()


def _match_rows(
    sources: Sequence[Value], batch_rank: int, extents: Sequence[int]
) -> FactoredDft | None:
    shape = _ROW_COUNT, *[1] * batch_rank, *extents
    parts = np.random.default_rng(0).standard_normal((len(sources), *shape))
    labels = *range(batch_rank), *[None] * len(extents)
    probes = {value: Probe(part, labels) for value, part in zip(sources, parts, strict=True)}
    candidates = _propagate_probes(probes)
    signal = np.tensordot([1, 1j][: len(sources)], parts, 1).reshape(_ROW_COUNT, *extents)
    # The inverse transform of a real signal is its forward one, with the gain -1 on one part.
    directions = (False, True)[: len(sources)] if candidates else ()
    for digits, is_inverse in itertools.product(
        itertools.permutations(range(len(extents))), directions
    ):
        rows = signal.transpose(0, *(np.argsort(digits) + 1)).reshape(_ROW_COUNT, -1)
        spectrum = np.fft.ifft(rows, norm="forward") if is_inverse else np.fft.fft(rows)
        results: list[SpectrumLayout] = []
        covered: set[Value] = set()
        for value in candidates:
            if not covered.isdisjoint(value.inputs[0].inputs):
                covered.add(value)
            elif layout := _fit_layout(value, probes[value], spectrum):
                results.append(layout)
                covered.add(value)
        if nodes := _find_private_nodes(sources, [result.value for result in results]):
            return FactoredDft(sources, batch_rank, digits, is_inverse, results, nodes)
    return None


def _match_stage(stage: Node, data: Value) -> FactoredDft | None:
    for sources in _iterate_source_sets(stage, data):
        rank = len(get_shape(sources[0]) or ())
        for batch_rank in reversed(range(max(0, rank - MAX_DFT_FACTOR_COUNT), rank)):
            extents = to_static_shape(get_known_shape(sources[0])[batch_rank:])
            is_small = extents and 1 < math.prod(extents) <= MAX_PROBED_ROW_SIZE
            if is_small and (found := _match_rows(sources, batch_rank, extents or ())):
                return found
    return None


def _has_later_stage(stage: Node) -> bool:
    def list_consumers(node: Node) -> list[Node]:
        is_traversed = node is stage or node.op not in PRODUCT_OP_TYPES
        users = (user for value in node.outputs for user in value.outputs if is_traversed)
        return [user for user in users if get_op_type(user) in LINEAR_OP_TYPES]

    return any(x.op in PRODUCT_OP_TYPES for x in find_reachable([stage], list_consumers) - {stage})


def find_factored_dfts(main: Scope) -> Iterator[FactoredDft]:
    """Yield the factored transforms of `main` and its subgraphs. They share no node."""
    owned: set[Node] = set()
    for node in main.iterate_nodes():
        if node in owned or not (data := _get_stage_input(node)) or not _has_later_stage(node):
            continue
        if (found := _match_stage(node, data)) and owned.isdisjoint(found.nodes):
            owned |= found.nodes
            yield found
