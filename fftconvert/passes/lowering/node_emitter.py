"""Creates nodes, constants and run-time extents in a scope, and infers each new value's shape."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fftconvert_plugins.ops import OpDefinition

from ...graph.dims import Dim, Shape, SymbolicDim, decompose_dim, to_static_shape
from ...graph.ir import (
    Node,
    Scope,
    Value,
    ValueInfo,
    get_dtype,
    get_known_shape,
    get_producer,
    get_shape,
    to_elements,
)
from ...graph.plugin_nodes import PLUGIN_DOMAIN, make_plugin_attributes
from ...graph.protos import GENERATED_PREFIX, iterate_graphs
from ...graph.shape_inference.propagation import infer_node


def generate_name_prefixes(model: onnx.ModelProto) -> Iterator[str]:
    """Yield prefixes for new names, skipping those that earlier edits of `model` have used."""
    names: set[str] = set()
    for graph in iterate_graphs(model.graph):
        names.update(tensor.name for tensor in graph.initializer)
        names.update(name for node in graph.node for name in (node.name, *node.output))
    used = {name.rpartition("_")[0] for name in names if name.startswith(GENERATED_PREFIX)}
    return (prefix for i in itertools.count() if (prefix := f"{GENERATED_PREFIX}{i}") not in used)


class NodeEmitter:
    """Collects new nodes for one graph, to be inserted before the node at index `position`.

    Positions must be visited in ascending order, so that a cached value precedes all its uses.
    """

    def __init__(self, scope: Scope, name_prefixes: Iterator[str]) -> None:
        self.scope = scope
        self.position = 0
        self._name_prefixes = name_prefixes
        self._nodes: dict[int, list[Node]] = {}
        self._constants: dict[tuple[Any, ...], Value] = {}
        self._extents: dict[Dim, Value] = {}
        self._scalars: dict[Dim, Value] = {}
        self._shape_sources: dict[Dim, tuple[Value, int]] = {}
        self._renamable: set[Value] = set()
        """New values that have not yet taken the name of an original value."""
        self._plugin_outputs: list[Value] = []

    def _create_value(self, suffix: str) -> Value:
        return Value(f"{next(self._name_prefixes)}_{suffix}")

    def _add_node(self, node: Node) -> Node:
        node.scope = self.scope
        node.position = self.position
        self._nodes.setdefault(self.position, []).append(node)
        self._renamable.update(node.outputs)
        return node

    def emit_constant(self, values: Any, elem_type: int = TensorProto.INT64) -> Value:
        array = np.asarray(values).astype(helper.tensor_dtype_to_np_dtype(elem_type))
        key = elem_type, array.shape, array.tobytes()
        if key not in self._constants:
            value = self._constants[key] = self._create_value("constant")
            self.scope.set_value_info(
                value, ValueInfo(elem_type, array.shape, is_constant=True, array=array)
            )
        return self._constants[key]

    def emit_op(
        self, op_type: str, *inputs: Any, domain: str = "", shape: Shape | None = None, **attrs: Any
    ) -> Value:
        """Emit a node and return its output.

        An input that is a list of Dims becomes an int64 vector, and any other constant takes the
        type of the first input. If `shape` is given, inference is skipped and the output has the
        type of the first input.
        """

        def convert_input(operand: Any) -> Value:
            if isinstance(operand, Value):
                return operand
            if isinstance(operand, list):
                return self.emit_vector(operand)
            typed_input = inputs[0] if isinstance(inputs[0], Value) else inputs[-1]
            return self.emit_constant(operand, get_dtype(typed_input))

        operands = list(map(convert_input, inputs))
        output = self._create_value(op_type)
        node = self._add_node(Node(op_type, output.name, attrs, operands, [output], domain))
        if shape is None:
            infer_node(node)
        else:
            self.scope.set_value_info(output, ValueInfo(get_dtype(operands[0]), shape))
        return output

    def emit_plugin(self, definition: OpDefinition, *inputs: Any) -> Value:
        attrs = make_plugin_attributes(
            definition, len(inputs), nested=self.scope.parent is not None
        )
        output = self.emit_op(definition.NAME, *inputs, domain=PLUGIN_DOMAIN, **attrs)
        self._plugin_outputs.append(output)
        return output

    def emit_multi_output_plugin(
        self, definition: OpDefinition, inputs: Sequence[Value], originals: Sequence[Value]
    ) -> list[Value]:
        """Emit a plugin node whose outputs have the types and shapes of `originals`."""
        attrs = make_plugin_attributes(
            definition, len(inputs), nested=self.scope.parent is not None
        )
        outputs = [self._create_value(definition.NAME) for _ in originals]
        self._add_node(
            Node(definition.NAME, outputs[0].name, attrs, inputs, outputs, PLUGIN_DOMAIN)
        )
        for output, original in zip(outputs, originals, strict=True):
            self.scope.set_value_info(output, ValueInfo(get_dtype(original), get_shape(original)))
        self._plugin_outputs += outputs
        return outputs

    def get_current_plugins(self) -> list[str]:
        """Return the operator types of the plugin nodes emitted at the current position."""
        return [
            node.op for node in self._nodes.get(self.position, ()) if node.domain == PLUGIN_DOMAIN
        ]

    def cast_value(self, value: Value, elem_type: int) -> Value:
        if get_dtype(value) == elem_type:
            return value
        return self.emit_op("Cast", value, to=int(elem_type))

    def emit_range(self, count: Dim) -> Value:
        return self.emit_op("Range", *map(self.emit_scalar, (0, count, 1)), shape=(count,))

    def emit_reduction(self, op_type: str, value: Value, axis: int) -> Value:
        if self.scope.opset < 18:
            return self.emit_op(op_type, value, axes=[axis], keepdims=0)
        return self.emit_op(op_type, value, [axis], keepdims=0)

    def get_new_producer(self, value: Value) -> Node | None:
        """Return the producer of `value` if it was emitted, and None if it is an original node."""
        node = get_producer(value)
        return node if node is not None and node.original is None else None

    def replace_value(self, original: Value, value: Value) -> None:
        """Give `value` the name of `original`, by which consumers and the check identify it."""
        if value not in self._renamable or value.inputs[0].position != self.position:
            value = self.emit_op("Identity", value)
        self._renamable.remove(value)
        value.name = original.name

    def register_shape_sources(self, values: Iterable[Value]) -> None:
        """Read dynamic extents from those of `values` that precede the current position."""
        for value in values:
            node = get_producer(value)
            if node is None or node.scope is not self.scope or node.position < self.position:
                self.add_shape_source(value)

    def add_shape_source(self, value: Value) -> None:
        """Read the dynamic extents of `value` from its shape, instead of recomputing them."""
        for axis, dim in enumerate(get_shape(value) or ()):
            self._shape_sources.setdefault(dim, (value, axis))

    def emit_vector(self, integers: Sequence[Dim]) -> Value:
        """Emit `integers` as an int64 vector, whose symbolic elements are computed at run time."""
        if (constants := to_static_shape(integers)) is not None:
            return self.emit_constant(np.array(constants, np.int64))
        parts = []
        for is_static, group in itertools.groupby(integers, lambda dim: isinstance(dim, int)):
            if is_static:
                parts.append(self.emit_vector(list(group)))
            else:
                parts += [self._emit_extent(dim) for dim in group if isinstance(dim, SymbolicDim)]
        return parts[0] if len(parts) == 1 else self.emit_op("Concat", *parts, axis=0)

    def emit_scalar(self, dim: Dim) -> Value:
        if isinstance(dim, int):
            return self.emit_constant(dim)
        if dim not in self._scalars:
            self._scalars[dim] = self.emit_op("Squeeze", [dim], [0])
        return self._scalars[dim]

    def _emit_extent(self, dim: SymbolicDim) -> Value:
        pending = [dim]  # An explicit stack: each strided layer nests a quotient one level deeper.
        while pending:
            if missing := self._get_missing_operands(pending[-1]):
                pending += reversed(missing)
            elif (ready := pending.pop()) not in self._extents:
                value = self._extents[ready] = self._emit_dim(ready)
                value.info.elements = to_elements([ready], (1,))
        return self._extents[dim]

    def _get_missing_operands(self, dim: SymbolicDim) -> list[SymbolicDim]:
        """Return the dynamic operands of `dim` that are yet to be emitted."""
        if dim.source or dim in self._shape_sources or dim in self._extents:
            return []
        _, operands = decompose_dim(dim)
        return [x for x in operands if isinstance(x, SymbolicDim) and x not in self._extents]

    def _emit_axis_extent(self, value: Value, axis: int) -> Value:
        if self.scope.opset >= 15:
            return self.emit_op("Shape", value, start=axis, end=axis + 1)
        return self.emit_op("Gather", self.emit_op("Shape", value), [axis])

    def _emit_dim(self, dim: SymbolicDim) -> Value:
        if dim in self._shape_sources:
            return self._emit_axis_extent(*self._shape_sources[dim])
        if (source := dim.source) is None:
            op_type, (first, second, *others) = decompose_dim(dim)
            result = self.emit_op(op_type, [first], [second])
            for operand in others:
                result = self.emit_op(op_type, result, [operand])
            return result
        if not source.is_element:
            return self._emit_axis_extent(source.value, source.index)
        flat = self.emit_op("Reshape", self.cast_value(source.value, TensorProto.INT64), [-1])
        return flat if get_shape(flat) == (1,) else self.emit_op("Gather", flat, [source.index])

    def export_protos(self) -> tuple[dict[int, list[onnx.NodeProto]], list[TensorProto]]:
        """Return the new nodes by position, and the new initializers."""
        protos = {index: [node.proto for node in nodes] for index, nodes in self._nodes.items()}
        arrays = ((np.asarray(v.info.array), v.name) for v in self._constants.values())
        return protos, [numpy_helper.from_array(array, name) for array, name in arrays]

    def export_plugin_types(self) -> list[onnx.ValueInfoProto]:
        """Return value_info for the plugin outputs, which other tools have no schema to infer."""
        return [
            helper.make_tensor_value_info(
                v.name,
                get_dtype(v),
                [dim if isinstance(dim, int) else None for dim in get_known_shape(v)],
            )
            for v in self._plugin_outputs
            if v.name not in self.scope.declarations
        ]
