"""Matches the values of a converted model with those of the original.

A conversion keeps the name of every value that it replaces, but other tools rename values. The
graphs are then aligned by their structure. A wrong match can fail a check but never pass one,
because matched values are compared.
"""

import difflib
import hashlib
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import cache

import onnx

from ...graph.io import Model
from ...graph.protos import GENERATED_PREFIX, iterate_subgraphs
from ..operators import GLUE_OPERATORS
from .model_index import ModelIndex, erase_symbols, find_duplicate_names, rename_values

_MIN_LARGE_WEIGHT_SIZE = 1 << 14
_INJECTIVE_OPERATORS = set("Add Sub Neg Identity Concat Transpose Squeeze Unsqueeze".split())


def _get_inputs(node: onnx.NodeProto, index: ModelIndex) -> list[str]:
    """Skip the Cast that widens PyTorch's int32 ScatterND indices, which the original lacks."""
    names = list(node.input)
    cast = index.producers.get(names[1]) if node.op_type == "ScatterND" and names[1:] else None
    if cast and cast.op_type == "Cast":
        types = index.get_info(cast.input[0]).dtype, index.get_info(names[1]).dtype
        if types == (onnx.TensorProto.INT32, onnx.TensorProto.INT64):
            names[1] = cast.input[0]
    return names


class _ValueNumbering:
    """Gives two values the same number if the same operation computes them from equal values."""

    def __init__(self, original: ModelIndex, converted: ModelIndex) -> None:
        self._table: dict[Hashable, int] = {}
        self._get_weight_numbers = cache(self._number_weights)
        # Comparing two large tensors is faster than hashing them.
        self._unchanged_weights = {
            name
            for name, tensor in original.weights.items()
            if math.prod(tensor.dims) >= _MIN_LARGE_WEIGHT_SIZE
            and tensor.data_location != onnx.TensorProto.EXTERNAL
            and tensor == converted.weights.get(name)
        }
        self.original_numbers: dict[str, int] = self.number_values(original, {})[0]

    def _intern(self, key: Hashable) -> int:
        return self._table.setdefault(key, len(self._table))

    def _number_tensor(self, tensor: onnx.TensorProto, model: Model) -> int:
        array = model.read_array(tensor)
        content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        return self._intern((tensor.data_type, array.shape, hashlib.sha256(content).digest()))

    def _number_weights(self, index: ModelIndex) -> dict[str, int]:
        numbers = {name: self._intern(name) for name in self._unchanged_weights}
        changed = (item for item in index.weights.items() if item[0] not in numbers)
        return numbers | {name: self._number_tensor(x, index.model) for name, x in changed}

    def number_operation(self, node: onnx.NodeProto, model: Model) -> int:
        attributes = frozenset(
            (
                x.name,
                self._number_tensor(x.t, model) if x.type == x.TENSOR else x.SerializeToString(),
            )
            for x in node.attribute
            if x.type != x.GRAPH
        )
        return self._intern((node.domain, node.op_type, node.overload, attributes))

    def number_values(
        self, index: ModelIndex, matches: Mapping[str, str]
    ) -> tuple[dict[str, int], list[str]]:
        """Return the numbers, and the values that take the number of their match only by force."""
        numbers = {"": -1}
        changed = []
        for name in (value.name for graph in index.graphs for value in graph.input):
            numbers[name] = self._intern(("input", matches.get(name, name)))
        numbers |= self._get_weight_numbers(index)
        for node in index.nodes:
            inputs = _get_inputs(node, index)
            inputs += (value.name for graph in iterate_subgraphs(node) for value in graph.output)
            operation = self.number_operation(node, index.model), *map(numbers.get, inputs)
            for output_index, name in enumerate(node.output):
                if name:
                    numbers[name] = self._intern((operation, output_index))
                if name in matches and numbers[name] != self.original_numbers[matches[name]]:
                    numbers[name] = self.original_numbers[matches[name]]
                    changed.append(name)
        return numbers, changed


def _get_static_extents(index: ModelIndex, name: str) -> tuple[int | None, ...]:
    return erase_symbols(index.get_info(name).shape) or ()


def _has_original_names(original: ModelIndex, converted: ModelIndex) -> bool:
    """Return whether the nodes that the converter did not emit keep their output names."""
    nodes = (node for node in converted.nodes if node.op_type != "Constant")
    if not (kept := [node for node in nodes if not node.name.startswith(GENERATED_PREFIX)]):
        return any(name.startswith(GENERATED_PREFIX) for name in converted.producers) or all(
            name in original.producers
            and _get_static_extents(original, name) == _get_static_extents(converted, name)
            for name in converted.producers
        )
    return all(
        name in original.producers and original.producers[name].op_type == node.op_type
        for node in kept
        for name in node.output
        if name and not name.endswith("/replaced")
    )


def _is_injective(node: onnx.NodeProto, index: ModelIndex) -> bool:
    if node.op_type in ("Mul", "Div"):
        factors = [index.weights[name] for name in node.input if name in index.weights]
        return len(factors) == 1 and bool(index.model.read_array(factors[0]).all())
    return node.op_type in _INJECTIVE_OPERATORS


class _StructuralMatcher:
    """Builds a one-to-one map from the names of `converted` to those of `original`."""

    def __init__(
        self, original: ModelIndex, converted: ModelIndex, numbering: _ValueNumbering
    ) -> None:
        self._original = original
        self._converted = converted
        self._numbering = numbering
        self._matches: dict[str, str] = {}
        self._matched_originals: set[str] = set()

    def _add_match(self, new: str, old: str) -> bool:
        if new in self._matches or old in self._matched_originals:
            return False
        is_same_kind = (new in self._converted.producers) == (old in self._original.producers)
        if is_valid := is_same_kind and old in self._original.graph_indices:
            self._matches[new] = old
            self._matched_originals.add(old)
        return is_valid

    def _has_same_layout(self, new: str, old: str) -> bool:
        """Return False if the conversion applies the same operator to a permuted value."""
        values = (self._converted, new), (self._original, old)
        if any(index.get_info(name).shape is None for index, name in values):
            return True
        new_shape, old_shape = (_get_static_extents(*value) for value in values)
        is_permutation = sorted(filter(None, new_shape)) == sorted(filter(None, old_shape))
        return new_shape == old_shape or not is_permutation

    def _find_anchors(self, index: ModelIndex) -> tuple[list[onnx.NodeProto], list[Hashable]]:
        """Return the nodes that a conversion keeps, and a name-independent key for each."""
        numbers = self._numbering.number_values(index, {})[0]
        nodes = [
            node
            for node in index.nodes
            if not index.data_values.isdisjoint(node.output)
            if node.op_type not in GLUE_OPERATORS
            or (node.op_type == "Div" and node.input[1] in index.data_values)
        ]
        return nodes, [
            (
                self._numbering.number_operation(node, index.model),
                index.graph_indices.get(node.output[0]),
                *(
                    None if x in index.runtime_values else numbers[x]
                    for x in _get_inputs(node, index)
                ),
            )
            for node in nodes
        ]

    def _match_interfaces(self) -> None:
        old_graphs = self._original.graphs
        new_graphs = self._converted.graphs
        for value in (*new_graphs[0].input, *new_graphs[0].output):
            self._add_match(value.name, value.name)
        if len(old_graphs) == len(new_graphs):
            for old_graph, new_graph in zip(old_graphs[1:], new_graphs[1:], strict=True):
                inputs = zip(new_graph.input, old_graph.input, strict=False)
                for new, old in (*inputs, *zip(new_graph.output, old_graph.output, strict=False)):
                    self._add_match(new.name, old.name)

    def _match_anchors(self) -> None:
        """Match the inputs and outputs of the anchors that both models have, earliest first."""
        old_nodes, old_keys = self._find_anchors(self._original)
        new_nodes, new_keys = self._find_anchors(self._converted)
        alignment = difflib.SequenceMatcher(None, old_keys, new_keys, autojunk=False)
        pairs: list[tuple[str, str]] = []
        for old_start, new_start, count in alignment.get_matching_blocks():
            for new, old in zip(new_nodes[new_start:][:count], old_nodes[old_start:], strict=False):
                pairs += zip((*new.input, *new.output), (*old.input, *old.output), strict=False)
        for pair in sorted(pairs, key=lambda x: self._converted.producer_indices.get(x[0], -1)):
            if pair[0] in self._converted.data_values and self._has_same_layout(*pair):
                self._add_match(*pair)

    def _match_input(self, name: str, numbers: Mapping[str, int]) -> bool:
        """Equal results of an injective node imply equal inputs, which are nearer the transform."""
        new = self._converted.producers[name]
        old = self._original.producers[self._matches[name]]
        new_operation = self._numbering.number_operation(new, self._converted.model)
        is_same = new_operation == self._numbering.number_operation(old, self._original.model)
        if not (
            is_same and len(new.input) == len(old.input) and _is_injective(new, self._converted)
        ):
            return False
        pairs = zip(new.input, old.input, strict=True)
        changed = [x for x in pairs if numbers[x[0]] != self._numbering.original_numbers[x[1]]]
        is_unique = len(changed) == 1 and changed[0][0] in self._converted.data_values
        return is_unique and self._add_match(*changed[0])

    def match_values(self) -> dict[str, str]:
        self._match_interfaces()
        self._match_anchors()
        while True:
            numbers, changed = self._numbering.number_values(self._converted, self._matches)
            if not sum(self._match_input(name, numbers) for name in changed):
                break
        originals = defaultdict(list)
        for name in self._original.producers:
            key = self._original.graph_indices[name], self._numbering.original_numbers[name]
            originals[key].append(name)
        for name in self._converted.producers:
            candidates = originals[self._converted.graph_indices[name], numbers[name]]
            any(self._add_match(name, candidate) for candidate in candidates)
        return self._matches


def match_models(original: Model, converted: Model) -> tuple[ModelIndex, ModelIndex, list[str]]:
    """Index both models with one name for each matched value, and list the changed values."""
    if duplicates := find_duplicate_names(original) | find_duplicate_names(converted):
        original, converted = (
            rename_values(
                model, lambda graph, x: f"{x}#{graph}" if graph and x in duplicates else x
            )
            for model in (original, converted)
        )
    old = ModelIndex(original)
    new = ModelIndex(converted)
    numbering = _ValueNumbering(old, new)
    if not _has_original_names(old, new):
        names = _StructuralMatcher(old, new, numbering).match_values()
        names.update((x.name, x.name) for x in (*new.graphs[0].input, *new.graphs[0].output))
        new = ModelIndex(rename_values(converted, lambda _, x: names.get(x, f"{x} (converted)")))
    common = {name: name for name in new.producers if name in old.producers}
    _, changed = numbering.number_values(new, common)
    return old, new, sorted(changed, key=old.producer_indices.__getitem__)
