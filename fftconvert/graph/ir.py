"""The working graph: nodes, values and scopes, with what inference knows of each value."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter
from onnx_graphsurgeon.ir.graph import Graph as GraphsurgeonGraph
from onnx_graphsurgeon.ir.node import Node as GraphsurgeonNode
from onnx_graphsurgeon.ir.tensor import Variable

from .dims import MAX_EXTENT, Dim, DimSource, Shape, make_dim_symbol, to_static_shape
from .io import Model
from .protos import DeclaredShape, index_initializers, qualify_op_type, read_type

type Array = NDArray[Any]

TRACKED_DTYPES = (onnx.TensorProto.INT64, onnx.TensorProto.INT32, onnx.TensorProto.BOOL)
"""The dtypes whose elements inference tracks, since they may become a shape or a condition."""
MAX_TRACKED_ELEMENTS = 64
_MAX_FOLDED_ELEMENTS = 1 << 26
_MAX_RANK = 64
"""NumPy's limit. Without one, a chain of Gather nodes could double the rank at each node."""


@dataclass(slots=True)
class ValueInfo:
    """What inference knows of one value. An unknown dtype is 0, and an unknown rank is None."""

    dtype: int = 0
    shape: Shape | None = None
    elements: Array | None = None
    """The Dim of each element of a small integer tensor."""
    is_constant: bool = False
    """Whether the value is the same in every run."""
    array: Array | Callable[[], Array] | None = None
    """A constant's content, or a function that reads it. Use `get_constant`."""
    is_graph_output: bool = False
    """Whether the value is an output of its graph."""


class Value(Variable):
    """A tensor of a graph. Unlike graphsurgeon's, it is hashable and equals only itself."""

    inputs: list[Node]  # type: ignore[assignment]
    """The producer, if any."""
    outputs: list[Node]  # type: ignore[assignment]
    """The consumers."""
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.info = ValueInfo()
        self.is_inferred = False
        self.cache: dict[type, Any] = {}
        """The results of analyses of this value, keyed by their type."""


class Node(GraphsurgeonNode):
    """A node of a graph. Unlike graphsurgeon's, it is hashable and equals only itself."""

    attrs: dict[str, Any]
    inputs: list[Value]  # type: ignore[assignment]
    outputs: list[Value]  # type: ignore[assignment]
    scope: Scope
    position: int
    """The index in its graph. A new node has the index of the node that it is inserted before."""
    is_malformed = False
    schema_error: str | None = None
    """The shape error that ONNX's inference reported for this node."""
    loop_state: list[ValueInfo] | None = None
    """For a Loop, the infos of the loop-carried values at the end of the last inference."""
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self,
        op: str,
        name: str,
        attrs: dict[str, Any],
        inputs: Iterable[Value],
        outputs: Iterable[Value],
        domain: str,
        original: onnx.NodeProto | None = None,
    ) -> None:
        # graphsurgeon's exporter serializes an empty domain, but omits None.
        super().__init__(op, name, attrs, [*inputs], [*outputs], domain or None)  # type: ignore[arg-type]
        self.original = original
        """The message in the model's protobuf. A new node has none."""
        self.index_maps: dict[Value, Any] = {}
        """The cache of `get_index_map`."""

    @property
    def proto(self) -> onnx.NodeProto:
        return self.original or OnnxExporter.export_node(self)


class Graph(GraphsurgeonGraph):
    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]


@dataclass(eq=False)
class Scope:
    """The main graph or a subgraph, with the protobuf that it was imported from."""

    model: Model
    proto: onnx.GraphProto
    graph: Graph
    opset: int
    symbol_ids: Iterator[int] = field(default_factory=itertools.count)
    """Numbers the symbols. All scopes of a model share it."""
    info_hook: Callable[[Node, ValueInfo], None] | None = None
    """Modifies the inferred info of each node output, to analyze what depends on it."""
    parent: Scope | None = None

    def __post_init__(self) -> None:
        declarations = (*self.proto.value_info, *self.proto.output, *self.proto.input)
        self.declarations = {value.name: value for value in declarations}
        self.initializers = index_initializers(self.proto)
        self.input_names = {value.name for value in self.proto.input}
        self.children: dict[tuple[int, str], Scope] = {}
        """The subgraphs that were inferred, keyed by node position and attribute name."""
        for position, node in enumerate(self.graph.nodes):
            node.scope = self
            node.position = position

    def add_child(self, node: Node, name: str) -> Scope:
        """Return the scope of the subgraph in the attribute `name`, and create it on first use."""
        key = node.position, name
        if key not in self.children:
            proto = {attribute.name: attribute.g for attribute in node.proto.attribute}[name]
            self.children[key] = replace(self, proto=proto, graph=node.attrs[name], parent=self)
        return self.children[key]

    def iterate_scopes(self) -> Iterator[Scope]:
        """Yield this scope, and then the scopes of its subgraphs."""
        yield self
        for child in self.children.values():
            yield from child.iterate_scopes()

    def iterate_nodes(self) -> Iterator[Node]:
        """Yield the nodes in order, those of each graph before those of its subgraphs."""
        return (node for scope in self.iterate_scopes() for node in scope.graph.nodes)

    def get_stored_shape(self, value: Value) -> DeclaredShape | None:
        declaration = self.declarations.get(value.name)
        return read_type(declaration.type)[1] if declaration else None

    def get_stored_info(self, value: Value) -> ValueInfo:
        """Return what the model declares of `value`, with None for each dynamic extent."""
        declaration = self.declarations.get(value.name)
        dtype, dims = read_type(declaration.type) if declaration else (0, None)
        return make_info(dtype, dims and (dim if isinstance(dim, int) else None for dim in dims))

    def set_value_info(self, value: Value, info: ValueInfo) -> None:
        """Assign `info` to `value`, with a new symbol for each unknown extent or element."""
        if info.shape is None or not info.dtype:
            self._complete_from_stored(value, info)
        dims = info.shape or ()
        if len(dims) > _MAX_RANK or any(
            isinstance(dim, int) and not 0 <= dim <= MAX_EXTENT for dim in dims
        ):
            info.shape = None
        elif None in dims:
            symbol_id = next(self.symbol_ids)
            info.shape = tuple(
                make_dim_symbol(DimSource(f"{symbol_id}.{axis}", value, axis))
                if dim is None
                else dim
                for axis, dim in enumerate(dims)
            )
        value.info = info
        value.is_inferred = True
        self._track_elements(value)

    def _complete_from_stored(self, value: Value, info: ValueInfo) -> None:
        """Stored extents can be false, so only those of the model's inputs are used."""
        stored = self.get_stored_info(value)
        info.dtype = info.dtype or stored.dtype
        if info.shape is None and stored.shape is not None:
            is_model_input = self.parent is None and value.name in self.input_names
            rank_only = make_info(0, [None] * len(stored.shape))
            info.shape = stored.shape if is_model_input else rank_only.shape

    def _track_elements(self, value: Value) -> None:
        """Give a small integer tensor a Dim for each element."""
        info = value.info
        extents = (
            to_static_shape(info.shape)
            if info.dtype in TRACKED_DTYPES and info.shape is not None
            else None
        )
        if extents is None or math.prod(extents) > MAX_TRACKED_ELEMENTS:
            info.elements = None
            return
        if info.elements is not None and all(_fits(dim, info.dtype) for dim in info.elements.flat):
            info.is_constant = to_static_shape(info.elements.flat) is not None
            return
        info.elements = None  # Those of the rule would overflow, so `get_constant` must fold.
        if (array := get_constant(value)) is not None:
            info.elements = to_elements(map(int, array.flat), array.shape)
        else:
            symbol_id = next(self.symbol_ids)
            indices = range(math.prod(extents))
            sources = (DimSource(f"{symbol_id}:{i}", value, i, is_element=True) for i in indices)
            symbols = (make_dim_symbol(source, -math.inf) for source in sources)
            info.elements = to_elements(symbols, extents)


def _fits(dim: Dim, dtype: int) -> bool:
    """Whether `dtype` can represent `dim`. A dynamic extent fits int32, as TensorRT requires."""
    if dtype == onnx.TensorProto.BOOL or not isinstance(dim, int):
        return True
    limit = 1 << (31 if dtype == onnx.TensorProto.INT32 else 63)
    return -limit <= dim < limit


def make_info(dtype: int, dims: Iterable[Any] | None) -> ValueInfo:
    """Return an info whose `dims` may be None, until `Scope.set_value_info` assigns symbols."""
    return ValueInfo(dtype, None if dims is None else tuple(dims))


def get_info(value: Value) -> ValueInfo:
    return value.info


def get_shape(value: Value) -> Shape | None:
    """Return the shape of `value`, or None if its rank is unknown."""
    return value.info.shape


def get_known_shape(value: Value) -> Shape:
    """Return the shape of `value`, whose rank the caller has verified to be known."""
    assert value.info.shape is not None, f"the rank of '{value.name}' is unknown"
    return value.info.shape


def get_rank(value: Value) -> int:
    """Return the rank of `value`, or 0 if it is unknown."""
    return len(value.info.shape or ())


def get_dtype(value: Value) -> int:
    """Return the ONNX element type of `value`, or 0 if it is unknown."""
    return value.info.dtype


def get_op_type(node: Node | None) -> str:
    """Return the qualified operator type. It is empty for None and for a malformed node."""
    return "" if node is None or node.is_malformed else qualify_op_type(node.domain, node.op)


def get_producer(value: Value, *op_types: str) -> Node | None:
    """Return the node that computes `value`, if it has one of `op_types` or none are given."""
    node = value.inputs[0] if value.inputs else None
    return node if not op_types or get_op_type(node) in op_types else None


def get_optional_input(node: Node, index: int) -> Value | None:
    """Return the optional input `index`, or None if `node` omits it."""
    return node.inputs[index] if index < len(node.inputs) and node.inputs[index].name else None


def get_other_input(node: Node, value: Value) -> Value:
    return node.inputs[1] if node.inputs[0] is value else node.inputs[0]


def is_shape_consumer(node: Node, value: Value) -> bool:
    """Whether `node` is a Shape or a Size in the graph that computes `value`."""
    parent = get_producer(value)
    return (
        get_op_type(node) in ("Shape", "Size") and parent is not None and node.scope is parent.scope
    )


def get_elements(value: Value) -> list[Dim] | None:
    """Return the flattened elements of a small integer tensor."""
    return None if value.info.elements is None else list(value.info.elements.flat)


def get_int_argument(node: Node, index: int, name: str) -> list[Dim] | None:
    """Return the attribute `name` of older opsets, or else input `index`. [] if both are absent."""
    if name in node.attrs:
        return list(node.attrs[name])
    value = get_optional_input(node, index)
    return [] if value is None else get_elements(value)


def get_static_argument(node: Node, index: int, name: str) -> tuple[int, ...] | None:
    """As `get_int_argument`, but None unless every element is static."""
    values = get_int_argument(node, index, name)
    return None if values is None else to_static_shape(values)


def to_elements(values: Iterable[Dim], extents: tuple[int, ...]) -> Array:
    return np.fromiter(values, object).reshape(extents)


def evaluate_node(node: onnx.NodeProto, feeds: dict[str, Any], opset: int) -> list[Any]:
    """Return the outputs of the standard `node`, by ONNX's reference implementation."""
    from onnx.reference import ReferenceEvaluator

    if node.op_type == "CumSum":  # Runtimes accept an axis of shape [1], and tf2onnx writes one.
        feeds = feeds | {node.input[1]: np.asarray(feeds[node.input[1]]).reshape(())}
    inputs = [onnx.ValueInfoProto(name=name) for name in feeds]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
    # For a node outside a graph, the evaluator ignores the opset and uses the newest.
    graph = onnx.helper.make_graph([node], "fold", inputs, outputs)
    graph.node[0].domain = ""
    evaluator = ReferenceEvaluator(graph, opsets={"": opset})
    with warnings.catch_warnings(action="ignore"):
        return list(evaluator.run(None, feeds))


def _fold_node(node: Node) -> None:
    """Compute the outputs of `node` from its constant inputs."""
    feeds = {value.name: value.info.array for value in node.inputs if value.name}
    arrays = evaluate_node(node.proto, feeds, node.scope.opset)
    for value, array in zip(node.outputs, arrays, strict=False):
        value.info.array = np.asarray(array, onnx.helper.tensor_dtype_to_np_dtype(get_dtype(value)))


def peek_constant(value: Value) -> Array | None:
    """Return a constant without caching it. Casts are skipped, so the dtype may differ."""
    transposes = []
    while value.info.is_constant and value.info.array is None:
        if (node := get_producer(value, "Identity", "Cast", "Transpose")) is None:
            break
        transposes += [node] if node.op == "Transpose" else []
        value = node.inputs[0]
    if not value.info.is_constant or get_producer(value, "DequantizeLinear"):
        return None
    array = value.info.array() if callable(value.info.array) else get_constant(value)
    for node in reversed(transposes):
        array = None if array is None else array.transpose(node.attrs.get("perm"))
    return array


def get_constant(value: Value | None) -> Array | None:
    """Return the content of `value` if it is constant. It is folded on first use, and cached."""
    if value is None or not value.info.is_constant:
        return None
    stack = [value]  # A chain of constant nodes may exceed the recursion limit.
    while stack:
        info = stack[-1].info
        if callable(info.array):
            info.array = info.array()
        elif info.array is None and info.elements is not None:
            info.array = info.elements.astype(onnx.helper.tensor_dtype_to_np_dtype(info.dtype))
        if info.array is not None:
            stack.pop()
            continue
        if (
            not info.is_constant
            or math.prod(to_static_shape(info.shape or ()) or ()) > _MAX_FOLDED_ELEMENTS
        ):
            return None
        node = stack[-1].inputs[0]
        unfolded = [v for v in node.inputs if v.name and not isinstance(v.info.array, np.ndarray)]
        stack += unfolded
        if not unfolded:
            try:
                _fold_node(node)
            except Exception:  # The evaluator's errors have no common base class.
                info.is_constant = False
                return None
    assert isinstance(value.info.array, np.ndarray)
    return value.info.array
