"""Indexes the nodes and values of a model by name, subgraphs included."""

import contextlib
import itertools
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx

from fftconvert_plugins.errors import InvalidNodeError
from fftconvert_plugins.ir.stages import collect_expressions
from fftconvert_plugins.ops import FusedSpectral
from fftconvert_plugins.symbolic.node import Op, find_nodes

from ...graph.io import Model
from ...graph.ir import Node, Scope, ValueInfo
from ...graph.plugin_nodes import is_plugin, read_definition
from ...graph.protos import (
    get_predefined_names,
    iterate_graphs,
    iterate_nodes,
    iterate_subgraphs,
    list_used_names,
)
from ...graph.shape_inference.propagation import infer_shapes


def _get_local_names(graph: onnx.GraphProto) -> set[str]:
    return get_predefined_names(graph).union(*(node.output for node in graph.node)) - {""}


def find_duplicate_names(model: Model) -> set[str]:
    """Return the value names that several subgraphs define."""
    graphs = iterate_graphs(model.proto.graph)
    counts = Counter(name for graph in graphs for name in _get_local_names(graph))
    return {name for name, count in counts.items() if count > 1}


def rename_values(model: Model, get_new_name: Callable[[int, str], str]) -> Model:
    """Return a renamed copy. `get_new_name` receives a graph index, 0 for the main graph."""
    graph_indices = itertools.count()

    def rename_graph(graph: onnx.GraphProto, outer_names: ChainMap[str, str]) -> None:
        index = next(graph_indices)
        names = outer_names.new_child({x: get_new_name(index, x) for x in _get_local_names(graph)})
        sparse = [tensor.values for tensor in graph.sparse_initializer]
        for values in (graph.input, graph.output, graph.value_info, graph.initializer, sparse):
            for value in values:
                value.name = names.get(value.name, value.name)
        for node in graph.node:
            for operands in (node.input, node.output):
                operands[:] = [names.get(name, name) for name in operands]
            for subgraph in iterate_subgraphs(node):
                rename_graph(subgraph, names)

    copy = model.copy()
    rename_graph(copy.proto.graph, ChainMap())
    return copy


def _iterate_postorder(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        for subgraph in iterate_subgraphs(node):
            yield from _iterate_postorder(subgraph)
        yield node


def get_data_inputs(node: onnx.NodeProto) -> list[str]:
    """Return the values whose elements `node` reads, as opposed to only their shape or type."""
    if node.op_type in ("Shape", "Size"):
        return []
    if is_plugin(node):
        with contextlib.suppress(InvalidNodeError):  # Running the node reports the error.
            if isinstance(definition := read_definition(node)[0], FusedSpectral):
                buffers = find_nodes(Op.BUFFER, collect_expressions(definition.stages))
                loaded = {buffer.index for buffer in buffers}
                return [name for index, name in enumerate(node.input) if index in loaded]
    return list(node.input[:1]) if node.op_type == "CastLike" else list_used_names(node)


def find_ancestors(nodes: Sequence[onnx.NodeProto], names: Iterable[str]) -> set[str]:
    """Return `names` and every value whose elements `nodes` compute them from."""
    ancestors = set(names)
    for node in reversed(nodes) if ancestors else ():
        if not ancestors.isdisjoint(node.output):
            ancestors.update(get_data_inputs(node))
    return ancestors


def erase_symbols(shape: Iterable[object] | None) -> tuple[int | None, ...] | None:
    """Replace each dynamic extent by None, because two models use different symbols."""
    return None if shape is None else tuple(dim if isinstance(dim, int) else None for dim in shape)


def iterate_inferred_nodes(main_scope: Scope) -> Iterator[Node]:
    return (node for scope in main_scope.iterate_scopes() for node in scope.graph.nodes)


def collect_value_infos(main_scope: Scope) -> dict[str, ValueInfo]:
    nodes = iterate_inferred_nodes(main_scope)
    values = (value for node in nodes for value in (*node.inputs, *node.outputs))
    return {value.name: value.info for value in values if value.is_inferred}


def collect_weights(graph: onnx.GraphProto, model: Model) -> dict[str, onnx.TensorProto]:
    tensors = *graph.initializer, *map(model.densify_tensor, graph.sparse_initializer)
    return {tensor.name: tensor for tensor in tensors}


def find_random_values(model: Model) -> frozenset[str]:
    prefixes = "Random", "Bernoulli", "Multinomial"
    nodes = iterate_nodes(model.proto.graph)
    return frozenset(node.output[0] for node in nodes if node.op_type.startswith(prefixes))


class ModelIndex:
    """The value names of `model` must be unique across its graphs."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.graphs = list(iterate_graphs(model.proto.graph))
        self.nodes = list(_iterate_postorder(model.proto.graph))
        self.producer_indices = {
            name: index for index, node in enumerate(self.nodes) for name in node.output if name
        }
        self.producers = {name: self.nodes[index] for name, index in self.producer_indices.items()}
        self.graph_indices: dict[str, int] = {}
        self.weights: dict[str, onnx.TensorProto] = {}
        for index, graph in enumerate(self.graphs):
            self.graph_indices |= dict.fromkeys(_get_local_names(graph), index)
            self.weights |= collect_weights(graph, model)
        self.scope = infer_shapes(model)
        self._infos = collect_value_infos(self.scope)
        self.random_values = find_random_values(model)
        inputs = (value.name for graph in self.graphs for value in graph.input)
        self.data_values = {x for x in inputs if x not in self.weights or self.is_float(x)}
        """The values that depend on the elements of the inputs, or on random numbers."""
        self.data_values |= self.random_values
        self.runtime_values = set(self.data_values)
        """`data_values`, and the values that depend on the shapes of the inputs."""
        for node in self.nodes:
            if not self.data_values.isdisjoint(get_data_inputs(node)):
                self.data_values.update(node.output)
            if not self.runtime_values.isdisjoint(list_used_names(node)):
                self.runtime_values.update(node.output)

    def get_info(self, name: str) -> ValueInfo:
        return self._infos.get(name) or ValueInfo()

    def get_type_name(self, name: str) -> str:
        """Return the NumPy name of a value's type, assuming float32 if it is unknown."""
        dtype = self.get_info(name).dtype or onnx.TensorProto.FLOAT
        return onnx.helper.tensor_dtype_to_np_dtype(dtype).name

    def is_float(self, name: str) -> bool:
        """A value of unknown type counts as floating-point."""
        dtype = self.get_info(name).dtype
        return not dtype or onnx.helper.tensor_dtype_to_np_dtype(dtype).kind not in "iubO"
