"""Restores the complex operators that tf2onnx mistranslates, and makes its complex Casts foreign.

tf2onnx has no complex arithmetic. It assumes that the first axis holds the two parts, and it casts
to float wherever an operator lacks the type. Read literally, neither computes what TensorFlow does.
"""

import re
from collections.abc import Iterator

import onnx
from onnx import TensorProto, helper

from .builder import collect_used_names, insert_nodes
from .foreign import COMPLEX_DTYPES, find_complex_values, get_foreign_name
from .io import Model
from .protos import GENERATED_PREFIX, get_attributes, get_display_name, iterate_graphs

_CAST_BACK_NAME = re.compile(r"__\d+_castback$")
"""The name of the second Cast that tf2onnx wraps around an operator."""


class _OperatorRestorer:
    def __init__(self, model: Model, graph: onnx.GraphProto) -> None:
        self._model = model
        self._producers = {name: node for node in graph.node for name in node.output}
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        constants = (node for node in graph.node if node.op_type == "Constant")
        self._constants |= {x.output[0]: x.attribute[0].t for x in constants if x.attribute}
        self._complex_values = find_complex_values(graph)

    def _get_producer(self, name: str, op_type: str, input_count: int) -> onnx.NodeProto | None:
        node = self._producers.get(name)
        return node if node and (node.op_type, len(node.input)) == (op_type, input_count) else None

    def _is_vector_of(self, name: str, number: int) -> bool:
        tensor = self._constants.get(name)
        if tensor is None or list(tensor.dims) != [1]:
            return False
        return bool(self._model.read_array(tensor)[0] == number)

    def _get_squared_source(self, name: str, index: int) -> str | None:
        """Return `z` if the value `name` is `Pow(Gather(z, [index]), [2])` for a complex `z`."""
        power = self._get_producer(name, "Pow", 2)
        if not (power and self._is_vector_of(power.input[1], 2)):
            return None
        gather = self._get_producer(power.input[0], "Gather", 2)
        if not gather or get_attributes(gather).get("axis", 0):
            return None
        is_part = gather.input[0] in self._complex_values and self._is_vector_of(
            gather.input[1], index
        )
        return gather.input[0] if is_part else None

    def _restore_abs(self, root: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        squeeze = self._producers.get(root.input[0])
        if not (squeeze and squeeze.op_type == "Squeeze"):
            return
        if total := self._get_producer(squeeze.input[0], "Add", 2):
            real, imaginary = map(self._get_squared_source, total.input, (0, 1))
            if real and real == imaginary:
                yield helper.make_node("ComplexAbs", [real], root.output, root.name)

    def _restore_wrapped(self, cast: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        """Yield the operator before `cast` with its complex inputs, if tf2onnx wrapped it."""
        wrapped = self._producers.get(cast.input[0])
        if not (wrapped and len(wrapped.output) == 1 and _CAST_BACK_NAME.search(cast.name)):
            return
        casts = (self._get_producer(name, "Cast", 1) for name in wrapped.input)
        inputs = [
            inner.input[0] if inner and inner.input[0] in self._complex_values else name
            for inner, name in zip(casts, wrapped.input, strict=True)
        ]
        if inputs != wrapped.input:
            node = helper.make_node(wrapped.op_type, inputs, cast.output, wrapped.name)
            node.attribute.extend(wrapped.attribute)
            yield node

    def _restore_complex(self, cast: onnx.NodeProto, to: int) -> Iterator[onnx.NodeProto]:
        """Yield a Complex node with a zero imaginary part, for the Cast of a real tensor."""
        part_type = TensorProto.FLOAT if to == TensorProto.COMPLEX64 else TensorProto.DOUBLE
        real, zero = (f"{GENERATED_PREFIX}{cast.output[0]}/{x}" for x in ("real", "zero"))
        value = helper.make_tensor(zero, part_type, [], [0])
        yield helper.make_node("Cast", cast.input, [real], real, to=part_type)
        yield helper.make_node("Constant", [], [zero], zero, value=value)
        yield helper.make_node("Complex", [real, zero], cast.output, cast.name)

    def restore_node(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """Return the nodes that replace `node`, if any."""
        if node.op_type == "Sqrt":
            return list(self._restore_abs(node))
        to = get_attributes(node).get("to") if node.op_type == "Cast" else None
        if to not in COMPLEX_DTYPES or node.input[0] in self._complex_values:
            return []
        return list(self._restore_wrapped(node)) or list(self._restore_complex(node, to))


def restore_tensorflow_operators(model: Model) -> list[str]:
    """Rewrite each graph of `model` that has TensorFlow's operators, and return the repairs."""
    repairs = []
    for graph in iterate_graphs(model.proto.graph):
        if not any(get_foreign_name(node).startswith("tf::") for node in graph.node):
            continue
        while True:  # A magnitude is real, which changes the types of the values after it.
            restorer = _OperatorRestorer(model, graph)
            replacements = enumerate(map(restorer.restore_node, graph.node))
            if not (insertion := next((item for item in replacements if item[1]), None)):
                break
            root = insertion[1][-1]
            repairs.append(f"read '{get_display_name(root)}' as TensorFlow's {root.op_type}")
            insert_nodes(graph, dict([insertion]), [], collect_used_names(graph))
    return repairs
