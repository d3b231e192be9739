"""Converts complex constants to the pairs of reals that the rest of the graph expects.

PyTorch's exporter writes `ones`, `zeros` and `full` of a complex type as true complex tensors, in a
graph where every other complex value has a last axis of 2. No runtime loads the result.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from .builder import collect_used_names, insert_nodes, remove_messages
from .foreign import COMPLEX_DTYPES, get_foreign_name
from .io import Model
from .protos import GENERATED_PREFIX, iterate_graphs, iterate_nodes, list_used_names, read_type
from .tensorflow import restore_tensorflow_operators


def _find_complex_tensors(graph: onnx.GraphProto) -> dict[str, TensorProto]:
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    constants = (node for node in graph.node if node.op_type == "Constant")
    tensors |= {node.output[0]: attribute.t for node in constants for attribute in node.attribute}
    return {name: tensor for name, tensor in tensors.items() if tensor.data_type in COMPLEX_DTYPES}


def _to_pairs(array: NDArray[Any]) -> NDArray[Any]:
    return np.stack([array.real, array.imag], -1)


class _FillRewriter:
    """Rewrites the consumers of a complex fill value, whose shape has no axis of parts."""

    def __init__(self, graph: onnx.GraphProto, arrays: dict[str, NDArray[Any]]) -> None:
        self._graph = graph
        self._arrays = arrays
        self._producers = {name: node for node in graph.node for name in node.output}
        self._new_nodes: list[onnx.NodeProto] = []

    def _add_node(self, op_type: str, *inputs: Any, output: str, **attributes: Any) -> str:
        """Each of `inputs` is a value name, or an array that becomes a constant."""
        names = []
        for index, operand in enumerate(inputs):
            names.append(
                operand if isinstance(operand, str) else f"{GENERATED_PREFIX}{output}/{index}"
            )
            if not isinstance(operand, str):
                value = numpy_helper.from_array(np.asarray(operand))
                self._new_nodes.append(helper.make_node("Constant", [], names[-1:], value=value))
        self._new_nodes.append(helper.make_node(op_type, names, [output], **attributes))
        return output

    def _rewrite_expand(self, node: onnx.NodeProto) -> None:
        """The fill value is one complex number, or its two parts with a complex dtype."""
        fill = self._arrays[node.input[0]]
        output = node.output[0]
        if fill.size == 1 or (fill.shape == (2,) and not fill.imag.any()):
            pair = _to_pairs(fill.ravel()[0]) if fill.size == 1 else fill.real
            shape = self._add_node(
                "Concat", node.input[1], [2], output=GENERATED_PREFIX + output, axis=0
            )
            self._add_node("Expand", pair, shape, output=output)

    def _iterate_terms(self, name: str, op_type: str) -> Iterator[tuple[str, Any]]:
        """For an Add or Sub of products with a fill, yield each other factor and the fill value."""
        node = self._producers.get(name)
        if node is None or node.op_type != op_type:
            return
        for term in map(self._producers.get, node.input):
            if term is None or term.op_type != "Mul":
                continue
            for data, fill in (term.input, term.input[::-1]):
                array = self._arrays.get(fill, np.zeros(0))
                if array.shape[-1:] == (1,) and len(values := np.unique(array)) == 1:
                    yield data, values[0]

    def _rewrite_product(self, node: onnx.NodeProto) -> None:
        """Rewrite Concat(x*a - y*b, x*b + y*a), where the exporter folded `a` and `b` from a fill.

        It sliced them from the last axis of the fill, so both are the whole complex number.
        """
        real = list(self._iterate_terms(node.input[0], "Sub"))
        imaginary = list(self._iterate_terms(node.input[1], "Add"))
        if len(real) != 2 or set(real) != set(imaginary) or real[0][1] != real[1][1]:
            return
        (x, fill), (y, _) = real
        output = node.output[0]
        terms = [
            self._add_node(
                "Mul", part, _to_pairs(factor), output=f"{GENERATED_PREFIX}{output}/part{i}"
            )
            for i, (part, factor) in enumerate(((x, fill), (y, fill * np.complex64(1j))))
        ]
        self._add_node("Add", *terms, output=output)

    def rewrite_consumers(self) -> None:
        insertions = {}
        for position, node in enumerate(self._graph.node):
            insertions[position] = self._new_nodes = []
            if node.op_type == "Expand" and node.input[0] in self._arrays:
                self._rewrite_expand(node)
            elif node.op_type == "Concat" and len(node.input) == 2:
                self._rewrite_product(node)
        insert_nodes(self._graph, insertions, [], collect_used_names(self._graph))


def _is_used_as_pairs(graph: onnx.GraphProto, name: str, shape: tuple[int, ...]) -> bool:
    """Whether `graph` reads the complex constant `name` as a real tensor of shape `[*shape, 2]`.

    Its stored shape decides. Without one, a last axis of 1 may be one part sliced from the pairs.
    """
    declarations = (read_type(value.type) for value in graph.value_info if value.name == name)
    stored_dtype, stored_shape = next(declarations, (0, None))
    if stored_shape is not None and stored_dtype not in COMPLEX_DTYPES:
        return stored_shape == (*shape, 2)
    consumers = [node.op_type for node in graph.node if name in list_used_names(node)]
    return not consumers or (shape[-1:] != (1,) and {"Expand", "Cast"}.isdisjoint(consumers))


def _convert_graph(model: Model, graph: onnx.GraphProto) -> list[str]:
    """Convert the complex constants of `graph`, and return the names of those that are gone."""
    arrays = {
        name: model.read_array(tensor) for name, tensor in _find_complex_tensors(graph).items()
    }
    _FillRewriter(graph, arrays).rewrite_consumers()
    interface = {value.name for value in (*graph.input, *graph.output)}
    converted = set()
    for name, tensor in _find_complex_tensors(graph).items():
        if name not in interface and _is_used_as_pairs(graph, name, arrays[name].shape):
            tensor.CopyFrom(numpy_helper.from_array(_to_pairs(arrays[name]), tensor.name))
            converted.add(name)
    remove_messages(graph.value_info, lambda value: value.name in converted)
    return sorted(arrays.keys() - _find_complex_tensors(graph).keys())


def convert_complex_constants(model: Model) -> list[str]:
    """Return the repairs. Foreign operators take complex tensors, so their constants stay."""
    if any(map(get_foreign_name, iterate_nodes(model.proto.graph))):
        return restore_tensorflow_operators(model)
    graphs = list(filter(_find_complex_tensors, iterate_graphs(model.proto.graph)))
    names = [name for graph in graphs for name in _convert_graph(model, graph)]
    return [f"read the complex constant '{name}' as pairs of reals" for name in names]
