"""Plans fused nodes: each holds a transform and the adjacent operators that fit in its kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fftconvert_plugins.ir.stages import Convolution, FilterBank, MinMaxReduction, Pointwise

from ...graph.dims import Shape
from ...graph.ir import Node, Scope
from ...graph.protos import get_display_name
from ..matches import DftSpec, IstftSpec, StftSpec, TransformMatch
from ..patterns.registry import MatchRegistry
from .budget import UnfusableError
from .convolution import merge_convolution
from .epilogue import plan_epilogue_node
from .fusion_graph import FusionGraph, PlannedNode
from .growth import grow_fused_node

_STAGE_NAMES = {
    Convolution: "convolution",
    FilterBank: "filter bank",
    MinMaxReduction: "extremum",
    Pointwise: "epilogue",
}


@dataclass(frozen=True)
class Fusion:
    """The fused nodes that start at one match, which may include later matches and an epilogue."""

    match: TransformMatch
    nodes: list[PlannedNode]
    notes: list[str]

    @property
    def matches(self) -> list[TransformMatch]:
        return [match for node in self.nodes for match in (*node.matches, *node.table_matches)]

    @property
    def replaced(self) -> set[Node]:
        return {original for node in self.nodes for original in node.replaced}

    @property
    def description(self) -> str:
        names = [str(match.transform) for node in self.nodes for match in node.matches]
        stages = (stage for node in self.nodes for stage in node.definition.stages)
        names += filter(None, (_STAGE_NAMES.get(type(stage)) for stage in stages))
        return ", ".join(names)


def _plan_fusion(graph: FusionGraph, match: TransformMatch) -> Fusion:
    try:
        nodes = [grow_fused_node(graph, match)]
    except UnfusableError as error:
        return Fusion(match, [], [f"not fused: {error}"])
    graph.add_fused_node(nodes[0])
    for output in nodes[0].outputs:
        if epilogue := plan_epilogue_node(graph, output, nodes[0]):
            nodes.append(epilogue)
            graph.add_fused_node(epilogue)
    return Fusion(match, nodes, [])


def _merge_convolutions(graph: FusionGraph, fusions: list[Fusion]) -> list[Fusion]:
    """A fusion whose only node is merged into a later one is dropped."""
    absorbed: set[PlannedNode] = set()
    for fusion in fusions:
        if fusion.nodes and (merged := merge_convolution(graph, fusion.nodes[0])):
            fusion.nodes[0], producers = merged
            graph.planned_nodes.append(fusion.nodes[0])
            absorbed.update(producers)
    return [fusion for fusion in fusions if absorbed.isdisjoint(fusion.nodes)]


def _plan_graph_fusions(graph: FusionGraph) -> list[Fusion]:
    fusions: list[Fusion] = []
    fused_matches: set[TransformMatch] = set()
    for match in graph.matches:
        is_transform = isinstance(match.transform, DftSpec | StftSpec | IstftSpec)
        if is_transform and match not in fused_matches:
            fusions.append(_plan_fusion(graph, match))
            fused_matches.update(fusions[-1].matches)
    fusions = _merge_convolutions(graph, fusions)
    # Stops are reported last, because a later fused node may contain the operator.
    for fusion in fusions:
        fusion.notes.extend(
            f"stopped at {node.op} '{get_display_name(node.proto)}': {reason}"
            for planned in fusion.nodes
            for node, reason in planned.stops.items()
            if node not in graph.fused_nodes
        )
    return fusions


def plan_fusions(
    main: Scope,
    matches: Sequence[TransformMatch],
    registry: MatchRegistry,
    min_shapes: Mapping[str, Shape],
) -> list[Fusion]:
    """Return the fusions of all graphs. `min_shapes` are the profile's minimum input shapes."""
    return [
        fusion
        for scope in main.iterate_scopes()
        if (scope_matches := [match for match in matches if match.root.scope is scope])
        for fusion in _plan_graph_fusions(FusionGraph(scope, scope_matches, registry, min_shapes))
    ]
