"""Finds the layers that two models have in common, so that one session runs them for both.

Most of a large model is bit-identical after conversion. On identical inputs those nodes give
identical results, so running them again would show nothing.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator

import onnx

from ...graph.protos import iterate_subgraphs, list_used_names
from ..graph_diff.model_index import ModelIndex
from ..graph_diff.regions import GraphDiff
from .executor import is_session_node
from .segment import MIN_HEAVY_WEIGHT_COUNT, Segment


def _is_common(node: onnx.NodeProto, diff: GraphDiff, excluded: Collection[str]) -> bool:
    counterpart = diff.converted.producers.get(node.output[0]) if node.output else None
    return (
        counterpart is not None
        and (counterpart.input, counterpart.output) == (node.input, node.output)
        and not any(name in excluded for name in node.output)
        and not any(iterate_subgraphs(node))
        and is_session_node(node)
    )


def _group_common_nodes(
    diff: GraphDiff, excluded: Collection[str]
) -> Iterator[list[onnx.NodeProto]]:
    """Yield the sequences of common nodes that are consecutive in both models."""
    indices = diff.converted.producer_indices
    group: list[onnx.NodeProto] = []
    for node in diff.original.graphs[0].node:
        is_common = _is_common(node, diff, excluded)
        if group and not (
            is_common and indices[node.output[0]] == indices[group[-1].output[0]] + 1
        ):
            yield group
            group = []
        group += [node] if is_common else []
    yield group


def _is_heavy(nodes: list[onnx.NodeProto], index: ModelIndex) -> bool:
    """Return whether repeating `nodes` costs more than a separate session."""
    names = (name for node in nodes for name in node.input if name in index.weights)
    return sum(math.prod(index.weights[name].dims) for name in names) >= MIN_HEAVY_WEIGHT_COUNT


def find_shared_segments(
    diff: GraphDiff, watched: Collection[str], recorded: Collection[str]
) -> list[Segment]:
    """No segment computes a value in `watched`, which must include the result of each region."""
    if not diff.has_same_operator_semantics:
        return []
    groups = [x for x in _group_common_nodes(diff, watched) if _is_heavy(x, diff.original)]
    graphs = [index.graphs[0] for index in (diff.original, diff.converted) if groups]
    use_counts = [
        Counter(name for node in graph.node for name in list_used_names(node)) for graph in graphs
    ]
    outputs = {value.name for graph in graphs for value in graph.output}
    segments = []
    for group in groups:
        inner_counts = Counter(name for node in group for name in list_used_names(node))
        used_outside = {name for counts in use_counts for name in counts - inner_counts}
        segments.append(Segment(diff.original.model, group, used_outside.union(outputs, recorded)))
    return segments
