"""Finds each value that two models compute differently, with the nodes that compute it."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, replace

import onnx

from ...graph.io import Model
from ...graph.plugin_nodes import is_plugin
from ...graph.protos import get_display_name, iterate_nodes, iterate_subgraphs, list_used_names
from ..operators import CONTRIB_OPERATORS, DENSE_OPERATORS, is_fourier_transform
from ..tolerances import FLOAT32_TOLERANCE, get_type_tolerance
from .basis_error import measure_basis_errors
from .matching import match_models
from .model_index import ModelIndex, find_ancestors, get_data_inputs

_BASIS_ERROR_MARGIN = 2


def _is_transform(node: onnx.NodeProto) -> bool:
    """Return whether `node` may implement a Fourier transform or its overlap-add."""
    op_types = "Col2Im", *DENSE_OPERATORS, *CONTRIB_OPERATORS
    return node.op_type in op_types or is_fourier_transform(node)


@dataclass(frozen=True)
class Region:
    result: str
    sources: list[str]
    """The values that both models compute `result` from."""
    original_nodes: list[onnx.NodeProto]
    converted_nodes: list[onnx.NodeProto]
    transforms: list[str]
    """The outputs of the transforms in `original_nodes`. A constant or a repair has none."""
    tolerance: float
    node_name: str
    """The node that a report names for a failure."""
    value_tolerances: dict[str, float]
    """For each data value in `original_nodes`, the tolerance of the coarsest type up to it."""

    def get_tolerance(self, name: str) -> float:
        """Return the tolerance of value `name`, which a later cast to fp16 does not raise."""
        if name not in self.value_tolerances:
            return self.tolerance
        return self.value_tolerances[name] + (self.tolerance - self.value_tolerances[self.result])

    def extract_model(self, nodes: list[onnx.NodeProto], index: ModelIndex) -> Model:
        """Return `nodes` as a model with no declared inputs. Its runner feeds `sources`."""
        names = {name for node in nodes for name in list_used_names(node)}
        weights = [index.weights[name] for name in names if name in index.weights]
        output = onnx.ValueInfoProto(name=self.result)
        source = index.model.proto
        proto = onnx.ModelProto(
            ir_version=source.ir_version,
            opset_import=source.opset_import,
            functions=source.functions,
            graph=onnx.helper.make_graph(nodes, "region", [], [output], weights),
        )
        for name in self.sources:  # The runner casts a source that the conversion has widened.
            dtype = index.get_info(name).dtype
            proto.graph.value_info.append(onnx.helper.make_tensor_value_info(name, dtype, None))
        return Model(proto, index.model.base_directory, index.model.name)


class _Subgraph:
    """The nodes of one model in a region, which grows backward from its result."""

    def __init__(self, index: ModelIndex, common_values: set[str]) -> None:
        self._index = index
        self._common_values = common_values
        self._node_indices: set[int] = set()
        self.data_inputs: set[str] = set()

    def add_producers(self, name: str) -> list[str]:
        """Add the nodes that compute `name` from common values, and return those values."""
        pending = [name]
        boundary: list[str] = []
        while pending:
            node_index = self._index.producer_indices.get(pending.pop())
            if node_index is not None and node_index not in self._node_indices:
                self._node_indices.add(node_index)
                node = self._index.nodes[node_index]
                self.data_inputs.update(get_data_inputs(node))
                for operand in list_used_names(node):
                    (boundary if operand in self._common_values else pending).append(operand)
        return boundary

    def has_producer(self, name: str) -> bool:
        return self._index.producer_indices.get(name) in self._node_indices

    @property
    def nodes(self) -> list[onnx.NodeProto]:
        return [self._index.nodes[index] for index in sorted(self._node_indices)]

    @property
    def sources(self) -> set[str]:
        nodes = self.nodes
        inputs = {x for node in nodes for x in list_used_names(node)}.difference(
            *(x.output for x in nodes)
        )
        return {x for x in inputs if x in self._common_values or x not in self._index.weights}


class GraphDiff:
    """Outside of `regions`, the two models have the same nodes and bit-identical weights."""

    def __init__(self, original: Model, converted: Model) -> None:
        self.original, self.converted, changed = match_models(original, converted)
        index = self.original
        self._common_values = {
            name
            for name in index.runtime_values & self.converted.runtime_values
            if name in index.data_values or index.get_info(name).elements is not None
        }
        regions = list(map(self._build_region, changed))
        nodes = (node for region in regions for node in region.original_nodes)
        replaced = (node for node in nodes if node != self.converted.producers.get(node.output[0]))
        self.basis_errors = measure_basis_errors(index.scope, replaced)
        """The error of each replaced constant-weight DFT that is inexact, by output name."""
        self.float32_basis_errors = {
            name: error
            for name, error in self.basis_errors.items()
            if self._get_tolerance([name]) == FLOAT32_TOLERANCE
        }
        """Without the DFTs in half types, whose tolerance covers their error already."""
        self.regions = list(map(self._add_basis_tolerance, regions))
        self._node_names = {region.result: region.node_name for region in regions}
        self._value_tolerances = self._propagate_tolerances(index.nodes)

    @property
    def has_same_operator_semantics(self) -> bool:
        """False if the models differ in an opset version or a local function."""
        old = self.original.model.proto
        new = self.converted.model.proto
        versions = {entry.domain: entry.version for entry in new.opset_import}
        has_same_opsets = all(versions.get(x.domain) == x.version for x in old.opset_import)
        return has_same_opsets and old.functions == new.functions

    def get_responsible_node(self, name: str) -> str:
        """Return the name of the node that a report blames for value `name`."""
        producer = self.original.producers.get(name)
        return self._node_names.get(name) or (get_display_name(producer) if producer else name)

    def get_output_tolerance(self, name: str) -> float:
        return self._value_tolerances.get(name, FLOAT32_TOLERANCE)

    def get_upstream_basis_error(self, name: str) -> float:
        """Return the largest of the `basis_errors` that value `name` may depend on."""
        index = self.original
        ancestors = find_ancestors(index.nodes, [name]) if self.basis_errors else set()
        # `find_ancestors` does not enter subgraphs.
        names = (x for x in self.basis_errors if x in ancestors or index.graph_indices[x])
        return max(map(self.basis_errors.__getitem__, names), default=0)

    def _get_tolerance(self, names: Iterable[str]) -> float:
        type_names = {self.original.get_type_name(name) for name in names}
        return max(map(get_type_tolerance, type_names), default=FLOAT32_TOLERANCE)

    def _add_basis_tolerance(self, region: Region) -> Region:
        error = max((self.float32_basis_errors.get(x, 0) for x in region.transforms), default=0)
        return replace(region, tolerance=region.tolerance + _BASIS_ERROR_MARGIN * error)

    def _find_dependent_sources(self, old: _Subgraph, new: _Subgraph) -> list[str]:
        """Return the sources that the original computes from one that only the conversion reads.

        A zero guard reads both a spectrum and its signal, so the two cannot be varied separately.
        """
        index = self.original
        if not (extra := (new.sources & new.data_inputs & index.data_values) - old.data_inputs):
            return []
        sources = old.sources & old.data_inputs & index.data_values & index.producers.keys()
        return [x for x in sources if not extra.isdisjoint(find_ancestors(index.nodes, [x]))]

    def _grow_subgraphs(self, result: str) -> tuple[_Subgraph, _Subgraph]:
        """Grow both subgraphs until they read the same sources, which can then take any values."""
        index = self.original
        old = _Subgraph(index, self._common_values)
        new = _Subgraph(self.converted, self._common_values)
        latest_first: list[tuple[int, str]] = []
        visited: set[str] = set()
        boundary = old.add_producers(result) + new.add_producers(result)
        while True:
            # A plugin node computes all its outputs, so each of its regions has all it replaces.
            outputs = (node.output for node in new.nodes if is_plugin(node) and node.output[1:])
            boundary += [x for names in outputs for name in names for x in old.add_producers(name)]
            for name in (set(boundary) - visited) & index.data_values & index.producers.keys():
                heapq.heappush(latest_first, (-index.producer_indices[name], name))
            visited.update(boundary)
            if latest_first:
                _, name = heapq.heappop(latest_first)
                is_asymmetric = old.has_producer(name) != new.has_producer(name) or any(
                    (output in old.data_inputs) != (output in new.data_inputs)
                    for output in index.producers[name].output
                )
                growing = (x for x in (old, new) if is_asymmetric and name in x.data_inputs)
                boundary = [source for x in growing for source in x.add_producers(name)]
            elif names := self._find_dependent_sources(old, new):
                boundary = [x for n in names for x in old.add_producers(n) + new.add_producers(n)]
                visited.clear()
            else:
                return old, new

    def _select_data_nodes(self, result: str, nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
        """Return the `nodes` that carry data to `result`, as opposed to a shape or a constant."""
        required = {result}
        selected = []
        for node in reversed(nodes):
            if self.original.data_values.intersection(node.output) & required:
                selected.append(node)
                required.update(get_data_inputs(node))
                # The conversion may have removed a branch whose condition is constant.
                if not all(self.original.get_info(name).is_constant for name in node.input):
                    selected += (
                        inner for graph in iterate_subgraphs(node) for inner in iterate_nodes(graph)
                    )
        return selected[::-1]

    def _propagate_tolerances(self, nodes: list[onnx.NodeProto]) -> dict[str, float]:
        """Return for each output of `nodes` the tolerance of the coarsest type up to it."""
        tolerances: dict[str, float] = {}
        for node in nodes:
            inherited = [tolerances.get(name, 0) for name in get_data_inputs(node)]
            tolerance = self._get_tolerance(self.original.data_values.intersection(node.output))
            tolerances |= dict.fromkeys(node.output, max([tolerance, *inherited]))
        return tolerances

    def _build_region(self, result: str) -> Region:
        old, new = self._grow_subgraphs(result)
        producers = self.original.producers
        nodes = self._select_data_nodes(result, old.nodes)
        values = [x for node in nodes for x in node.output if x in self.original.data_values]
        transforms = [name for name in values if _is_transform(producers[name])]
        # An overlap-add can be hundreds of ScatterND nodes, which count as one transform.
        has_scatter = any(node.op_type.startswith("Scatter") for node in nodes)
        if values and not transforms and (has_scatter or any(map(is_plugin, new.nodes))):
            transforms = [result]
        return Region(
            result,
            sorted(old.sources | new.sources),
            old.nodes,
            new.nodes,
            transforms,
            self._get_tolerance([result, *values]),
            get_display_name(producers[(transforms or [result])[0]]),
            self._propagate_tolerances(nodes),
        )
