"""Freezes the inputs with a default value that a transform depends on.

TensorRT treats every default as a constant. An input that the conversion also treats as a constant
is removed, so that no runtime accepts a value for it and then ignores that value.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import onnx

from fftconvert_plugins.ir.fft_spec import FftKind

from ...graph.builder import remove_inputs
from ...graph.foreign import get_foreign_name
from ...graph.io import Model
from ...graph.ir import TRACKED_DTYPES, Node
from ...graph.protos import iterate_nodes, list_used_names
from ..analysis import ModelAnalysis, PassOptions
from ..dataflow import find_reachable
from ..matches import DftSpec, TableSpec, TransformMatch


def _find_dependencies(graph: onnx.GraphProto, nodes: Iterable[Node]) -> set[str]:
    """Return the names of all values that `nodes` depend on."""
    dependencies: dict[str, list[str]] = defaultdict(list)
    for node in iterate_nodes(graph):
        for name in node.output:
            dependencies[name] += list_used_names(node)
        for subgraph_input in (
            value for attribute in node.attribute for value in attribute.g.input
        ):
            dependencies[subgraph_input.name] += node.input
    return find_reachable((name for n in nodes for name in n.proto.input), dependencies.__getitem__)


@contextmanager
def _hide_inputs(graph: onnx.GraphProto, names: set[str]) -> Iterator[None]:
    """Temporarily remove the inputs `names`, so that their defaults are analyzed as constants."""
    saved = onnx.GraphProto(input=graph.input)
    remove_inputs(graph, names)
    yield
    del graph.input[:]
    graph.input.extend(saved.input)


def _iterate_rewritten_nodes(analysis: ModelAnalysis) -> Iterator[Node]:
    yield from (node for match in analysis.convertible for node in match.nodes)
    yield from (node for node in analysis.iterate_nodes() if get_foreign_name(node.proto))


def _is_c2r_of_constant(match: TransformMatch) -> bool:
    spec = match.transform.folded_transform if isinstance(match.transform, TableSpec) else None
    return isinstance(spec, DftSpec) and spec.kind is FftKind.C2R


def freeze_default_inputs(model: Model, options: PassOptions) -> list[str]:
    """Remove the inputs that must be constants, and return a repair message for each.

    These are integers (axes, lengths and hops) and the inputs of C2R transforms, which are folded.
    """
    graph = model.proto.graph
    inputs = {value.name for value in graph.input} if model.proto.ir_version >= 4 else set()
    types = {tensor.name: tensor.data_type for tensor in graph.initializer if tensor.name in inputs}
    integers = {name for name, elem_type in types.items() if elem_type in TRACKED_DTYPES}
    frozen: set[str] = set()
    if integers:
        with _hide_inputs(graph, integers):
            nodes = _iterate_rewritten_nodes(ModelAnalysis(model, options))
            frozen |= integers & _find_dependencies(graph, nodes)
    if len(types) > len(integers):
        with _hide_inputs(graph, set(types)):
            matches = filter(_is_c2r_of_constant, ModelAnalysis(model, options).convertible)
            frozen |= types.keys() & _find_dependencies(
                graph, (n for m in matches for n in m.nodes)
            )
    remove_inputs(graph, frozen)
    return [f"fixed the input '{name}' at its default and removed it" for name in sorted(frozen)]
