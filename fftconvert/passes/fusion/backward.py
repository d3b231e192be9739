"""Builds the expression for one element of a value, by tracing back through its producers."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import starmap
from typing import Any

import numpy as np
from onnx import TensorProto

from fftconvert_plugins.ir.expr import (
    ZERO,
    apply_op,
    make_constant,
    make_load,
    make_reduction,
    make_table,
    make_where,
)
from fftconvert_plugins.ir.signals import broadcast_index, make_envelope
from fftconvert_plugins.ir.stages import Domain
from fftconvert_plugins.symbolic.indexing import filter_coordinates, flatten_index, unflatten_offset
from fftconvert_plugins.symbolic.integers import (
    Int,
    make_coordinate,
    make_in_range,
    make_max,
    make_min,
    multiply_all,
    to_int,
)
from fftconvert_plugins.symbolic.node import FALSE, TRUE, Expr, Op

from ...graph.convolution import get_sliding_axes
from ...graph.dims import to_static_shape
from ...graph.dtypes import FLOAT_DTYPES, has_index_dtype
from ...graph.einsum import get_product_subscripts
from ...graph.ir import Node, Value, get_constant, get_dtype, get_info, get_op_type, get_producer
from ...graph.labeled_value import BIN, FRAME, SAMPLE, LabeledValue
from ...graph.op_traits import Trait, has_trait
from ..heuristics import (
    MAX_BACKWARD_NODES,
    MAX_TABLE_ELEMENTS,
    MAX_TRACE_DEPTH,
    MAX_TRACE_STEPS,
    MAX_UNROLLED_EXTENT,
)
from ..matches import OverlapAddSpec, TransformMatch
from ..patterns.operands import get_axis_values, get_uniform_value
from .budget import BudgetExceededError, UnfusableError, require_node_count, require_within_budget
from .elementwise import (
    ELEMENTWISE,
    REDUCTION_OPERATORS,
    VALUE_TYPES,
    get_data_operands,
    lower_complex_product,
    lower_elementwise,
    lower_reduction,
    lower_select,
    make_nonzero_test,
)
from .fusion_graph import FusionGraph
from .layouts import trace_layout_op
from .operators import LAYOUTS, get_reduced_axes, get_short_filter_taps
from .shape_map import SymbolicShapeMap, reshape_index

_logger = logging.getLogger(__name__)

type Indices = Sequence[Int]
_ASSOCIATIVE_REDUCTIONS = "ReduceMax", "ReduceMin", "ReduceSum", "ReduceMean"


def get_port_index(port: LabeledValue, positions: Mapping[int, Int]) -> tuple[Int, ...]:
    """Return the index into `port.shape` for the `positions` of its axis labels."""
    axes = zip(port.labels, port.shape, strict=True)
    return tuple(to_int(0) if n == 1 or label is None else positions[label] for label, n in axes)


def _get_unused_coordinate_name(index: Indices) -> int:
    """Return a name for a reduction coordinate that no coordinate in `index` has."""
    names = (int(leaf.name) for i in index for leaf in filter_coordinates(i.leaves))
    return min([0, *names]) - 1


def _clamp_position(position: Int, size: Int) -> Int:
    """Keep a load in bounds: a reduction may be hoisted out of the conditions that guard it."""
    return make_min(make_max(position, to_int(0)), size - 1)


def _fit_affine_index(array: Any, index: Indices) -> Int:
    """Return the element of `array` at `index`, as an affine function of `index`."""
    start = int(array.flat[0])
    steps = [int(np.diff(array, axis=i).flat[0]) if n > 1 else 0 for i, n in enumerate(array.shape)]
    offsets = sum(map(np.multiply, np.indices(array.shape, sparse=True), steps))
    if not (array == start + offsets).all():
        raise UnfusableError("its indices are not affine")
    return sum(map(Int.__mul__, index, steps), to_int(start))


@dataclass
class _Attempt:
    """One attempt to trace an element within the budget."""

    min_position: int = 0
    """Nodes before this position in the graph are not traced through."""
    reason: str = ""
    """The limit that the previous attempt exceeded."""
    step_count: int = 0
    positions: set[int] = field(default_factory=set)
    """The positions of the nodes that were entered and whose outputs could be inputs instead."""


class BackwardTracer:
    """Traces through the nodes for which `may_fuse` holds. Other values become node inputs."""

    def __init__(self, graph: FusionGraph, may_fuse: Callable[[Node], bool]) -> None:
        self.graph = graph
        self.shapes = SymbolicShapeMap(graph.scope, graph.min_shapes)
        self._may_fuse = may_fuse
        self.inputs: dict[Expr, Value] = {}
        self.nodes: dict[Node, None] = {}
        """The nodes that have been traced through, as an ordered set."""
        self.stops: dict[Node, str] = {}
        """The nodes that the budget excluded, each with the limit that was exceeded."""
        self.failures: dict[Node, str] = {}
        """The other nodes that were worth fusing and whose outputs became inputs, with reasons."""
        self._elements: dict[tuple[Value, tuple[Int, ...]], Expr] = {}
        self._attempt = _Attempt()
        self._depth = 0

    def trace(self, value: Value, index: Indices) -> Any:
        """Return the element of `value` at `index`: a real, an integer or a condition."""
        if not self._depth:
            return self._trace_within_budget(value, index)
        return self._trace_memoized(value, index)

    @contextmanager
    def undo_on_failure(self) -> Iterator[None]:
        """Forget what the block has traced and required, if it raises UnfusableError."""
        tables: list[dict[Any, Any]] = [self._elements, self.nodes, self.stops, self.failures]
        sizes = list(map(len, tables))
        try:
            with self.shapes.undo_on_failure():
                yield
        except UnfusableError:
            for entries, size in zip(tables, sizes, strict=True):
                while len(entries) > size:
                    entries.popitem()
            raise

    def _trace_within_budget(self, value: Value, index: Indices) -> Expr:
        """Trace an element. On exceeding the budget, retry with the later half of the nodes."""
        root = get_producer(value)
        self._attempt = _Attempt()
        while True:
            try:
                with self.undo_on_failure():
                    element = self._trace_memoized(value, index)
                    require_node_count([element], MAX_BACKWARD_NODES)
                return element
            except BudgetExceededError as error:
                if root is None or not self._attempt.positions:
                    raise
                _logger.debug("Retracing '%s' through fewer nodes: %s", value.name, error)
                midpoint = (min(self._attempt.positions) + root.position) // 2
                self._attempt = _Attempt(midpoint + 1, str(error))

    def _trace_memoized(self, value: Value, index: Indices) -> Expr:
        if (key := (value, tuple(index))) not in self._elements:
            require_within_budget(self._depth, MAX_TRACE_DEPTH, "chained operators")
            self._depth += 1
            try:
                self._count_steps(index)
                element = self._trace_element(value, index)
                self._count_steps([element])
            finally:
                self._depth -= 1
            self._elements[key] = element
        return self._elements[key]

    def _count_steps(self, expressions: Sequence[Expr]) -> None:
        self._attempt.step_count += 1 + self.shapes.meter.measure(expressions)
        require_within_budget(self._attempt.step_count, MAX_TRACE_STEPS, "tracing steps")

    def trace_broadcast(self, value: Value, index: Indices, shape: Domain) -> Any:
        """Return the element of `value` at `index`, when it is broadcast to `shape`."""
        if not value.name:  # An omitted optional input.
            return None
        value_shape = self.shapes.get_shape(value)
        value_index = list(index[len(index) - len(value_shape) :])
        for axis, size in enumerate(value_shape, -len(value_shape)):
            if size != shape[axis] and (size.static_value or 1) == 1:
                value_index[axis] = broadcast_index(index[axis], size)
                self.shapes.broadcast_sources[shape[axis]].add(size)
        return self.trace(value, value_index)

    def trace_port(self, port: LabeledValue, positions: Mapping[int, Int]) -> Any:
        index = get_port_index(port, positions)
        shapes = self.shapes.convert_shape(port.shape), self.shapes.get_shape(port.value)
        return self.trace(port.value, reshape_index(index, *shapes))

    def _may_trace_through(self, node: Node, value: Value) -> bool:
        """Index tensors are always traced, and large constants only through layout operators."""
        is_fusable = (
            node.op in LAYOUTS
            if get_info(value).is_constant
            else has_index_dtype(value) or self._may_fuse(node)
        )
        if not (is_fusable and self.graph.may_trace_backward(node)) or node in self.stops:
            return False
        if has_index_dtype(value):
            return True
        if node.position < self._attempt.min_position:
            self.stops[node] = self._attempt.reason
            return False
        self._attempt.positions.add(node.position)
        return True

    def _trace_element(self, value: Value, index: Indices) -> Expr:
        shape = self.shapes.get_shape(value)
        node = get_producer(value)
        value_info = get_info(value)
        if get_dtype(value) not in VALUE_TYPES and not has_index_dtype(value):
            raise UnfusableError(f"kernels do not support the type of '{value.name}'")
        if element := self._trace_envelope(self.graph.registry.results.get(value), index, shape):
            return element
        if (
            value_info.elements is not None
            and has_index_dtype(value)
            and not value_info.is_constant
        ):
            offset = flatten_index(index, shape).static_value
            if offset is not None and 0 <= offset < value_info.elements.size:
                return self.shapes.convert_dim(value_info.elements.flat[offset])
        elif element := self._load_constant(value, index, shape):
            return element
        if node and self._may_trace_through(node, value):
            try:
                result: Expr = self._trace_node(node, value, list(index), shape)
            except UnfusableError as error:
                # Any value but an index can become an input.
                if has_index_dtype(value) or isinstance(error, BudgetExceededError):
                    raise
                if not value_info.is_constant:
                    self.failures[node] = str(error)
            else:
                self.nodes[node] = None
                return result
        elif node and node.op == "Pad" and self.graph.may_trace_backward(node):
            self.failures[node] = "other nodes read its output, so it is computed once for all"
        if has_index_dtype(value):
            raise UnfusableError(f"the index tensor '{value.name}' depends on the data")
        return self._load_input(value, flatten_index(index, shape))

    def _load_input(self, value: Value, offset: Int) -> Expr:
        self.inputs[source := Expr(Op.BUFFER, attribute=value.name)] = value
        loaded = make_load(source, offset)
        return make_nonzero_test(loaded) if get_dtype(value) == TensorProto.BOOL else loaded

    def _load_integer_samples(self, cast: Node, offset: Int) -> Expr | None:
        """Load the operand of `cast` as a real, if it is an int32 model input such as PCM audio."""
        value = cast.inputs[0]
        reshapes = []
        while (node := get_producer(value)) and has_trait(get_op_type(node), Trait.RESHAPE):
            reshapes.append(node)
            value = node.inputs[0]
        if (
            get_dtype(cast.outputs[0]) not in FLOAT_DTYPES
            or get_dtype(value) != TensorProto.INT32
            or value.name not in self.graph.scope.input_names
            or get_info(value).elements is not None
            or not all(map(self.graph.may_trace_backward, reshapes))
        ):
            return None
        self.nodes.update(dict.fromkeys(reversed(reshapes)))
        return self._load_input(value, offset)

    def _load_constant(self, value: Value, index: Indices, shape: Domain) -> Expr | None:
        is_boolean = get_dtype(value) == TensorProto.BOOL
        if isinstance(fill := get_uniform_value(value), float) and not has_index_dtype(value):
            return (TRUE if fill else FALSE) if is_boolean else make_constant(fill)
        is_small = (
            math.prod(to_static_shape(get_info(value).shape or ()) or ()) <= MAX_TABLE_ELEMENTS
        )
        if not (is_small or has_index_dtype(value)) or (array := get_constant(value)) is None:
            return None
        offset = flatten_index(index, shape)
        if has_index_dtype(value) and offset.static_value is not None:
            return to_int(array.take(offset.static_value, mode="clip"))
        if has_index_dtype(value):
            return _fit_affine_index(array, index)
        loaded = make_load(make_table(array), offset)
        return make_nonzero_test(loaded) if is_boolean else loaded

    def _trace_envelope(
        self, match: TransformMatch | None, index: Indices, shape: Domain
    ) -> Expr | None:
        """Return an element of the overlap-add of a constant window, computed in closed form."""
        if match is None or not isinstance(spec := match.transform, OverlapAddSpec):
            return None
        port = match.results[0]
        frame = spec.frame
        repeats = spec.repeat_count
        for source in match.sources[:1]:
            if isinstance(frame_length := source.get_extent(BIN), int):
                frame = get_axis_values(source, BIN, frame_length)
            repeats = source.get_extent(FRAME) if repeats is None else repeats
        if frame is None or repeats is None or SAMPLE not in port.labels or len(frame) < spec.hop:
            return None
        port_index = reshape_index(index, shape, self.shapes.convert_shape(port.shape))
        sample = port_index[port.labels.index(SAMPLE)] + spec.begin
        self.nodes.update(dict.fromkeys(match.nodes))
        name = _get_unused_coordinate_name(index)
        return make_envelope(
            frame.tolist(), spec.hop, sample, self.shapes.convert_dim(repeats), name
        )

    def _trace_node(self, node: Node, value: Value, index: list[Int], shape: Domain) -> Any:
        name = get_op_type(node)
        if has_trait(name, Trait.CAST) and (
            sample := self._load_integer_samples(node, flatten_index(index, shape))
        ):
            return lower_elementwise(node, [sample])
        if name in ELEMENTWISE:
            operands = [self.trace_broadcast(x, index, shape) for x in get_data_operands(node)]
            return lower_elementwise(node, operands)
        if has_trait(name, Trait.COMPLEX_PRODUCT):
            parts = [[*index[:-1], to_int(part)] for part in range(2)]
            a, b = ([self.trace_broadcast(x, part, shape) for part in parts] for x in node.inputs)
            return lower_select(index[-1] < 1, *lower_complex_product(node, a, b), get_dtype(value))
        if name == "Range":
            start, _, step = (self.trace(operand, ()) for operand in node.inputs)
            if not isinstance(start, Int):
                raise UnfusableError("its range is floating-point")
            return start + index[0] * step
        if name in REDUCTION_OPERATORS:
            return self._trace_reduction(node, index, shape)
        if name in ("Einsum", "MatMul"):
            return self._trace_contraction(node, index, shape)
        if taps := get_short_filter_taps(node):
            return self._trace_convolution(node, taps, index)
        return trace_layout_op(self, node, value, index)

    def _trace_convolution(self, node: Node, taps: list[float], index: list[Int]) -> Expr:
        data = node.inputs[0]
        (axis,) = get_sliding_axes(node, 1)
        start = index[2] * axis.stride - axis.pads[0]
        samples = self.shapes.get_shape(data)[2]

        def trace_tap(tap_index: int, tap: float) -> Expr:
            position = start + tap_index * axis.dilation
            sample = self.trace(data, [*index[:2], position])
            is_inside = make_in_range(position, 0, samples) if any(axis.pads) else TRUE
            return apply_op(Op.MUL, make_where(is_inside, sample, ZERO), tap)

        return reduce(partial(apply_op, "Add"), starmap(trace_tap, enumerate(taps)))

    def _get_nested_reduction(self, node: Node, data: Value) -> Node | None:
        """Return the producer of `data` if it is the same reduction, so that both can merge."""
        inner = get_producer(data)
        if not (inner and inner.op == node.op and node.op in _ASSOCIATIVE_REDUCTIONS):
            return None
        is_fused = self.graph.may_trace_backward(inner) and self._may_fuse(inner)
        return inner if is_fused and inner.attrs.get("keepdims", 1) else None

    def _trace_reduction(self, node: Node, index: list[Int], shape: Domain) -> Expr:
        data = node.inputs[0]
        axes = get_reduced_axes(node)
        if has_index_dtype(data) or get_dtype(data) == TensorProto.BOOL:
            raise UnfusableError("its input is not floating-point")
        # With keepdims, `index` has the rank of `data`.
        rank = len(self.shapes.get_shape(data))
        index_axes = [axis for axis in range(rank) if len(index) == rank or axis not in axes]
        while inner := self._get_nested_reduction(node, data):
            self.nodes[inner] = None
            data = inner.inputs[0]
            axes = sorted({*axes, *get_reduced_axes(inner)})
        data_shape = self.shapes.get_shape(data)
        count = multiply_all(sizes := [data_shape[axis] for axis in axes])
        is_short = (count.static_value or math.inf) <= MAX_UNROLLED_EXTENT
        loop = to_int(0)
        if not is_short:
            loop = make_coordinate(_get_unused_coordinate_name(index), count)
            index = list(map(_clamp_position, index, shape))
        positions = dict(zip(index_axes, index, strict=True))
        terms = []
        for offset in range(count.constant_term if is_short else 1):
            positions.update(zip(axes, unflatten_offset(loop + offset, sizes), strict=True))
            terms.append(self.trace(data, [positions[axis] for axis in range(rank)]))
        return lower_reduction(node, terms, count, loop)

    def _trace_contraction(self, node: Node, index: list[Int], shape: Domain) -> Expr:
        if (axes := get_product_subscripts(node)) is None:
            raise UnfusableError("it is not a product of two tensors")
        *operand_labels, output_labels = axes
        operand_sizes = [
            dict(zip(labels, self.shapes.get_shape(value), strict=True))
            for labels, value in zip(operand_labels, node.inputs, strict=True)
        ]
        # A summed axis prefers a static extent above 1, then a dynamic extent, then 1.
        sizes = dict(zip(output_labels, shape, strict=True))
        items = (item for labeled_sizes in operand_sizes for item in labeled_sizes.items())
        for label, size in sorted(items, key=lambda item: -(item[1].static_value or 1.5)):
            sizes.setdefault(label, size)
        summed_sizes = list(sizes.values())[len(index) :]
        loop = make_coordinate(_get_unused_coordinate_name(index), multiply_all(summed_sizes))
        positions = dict(zip(sizes, [*index, *unflatten_offset(loop, summed_sizes)], strict=True))
        factors = []
        for value, labeled_sizes in zip(node.inputs, operand_sizes, strict=True):
            operand_index = []
            for label, size in labeled_sizes.items():
                self.shapes.require_broadcastable(
                    size, sizes[label], "the modes do not match their weights"
                )
                operand_index.append(_clamp_position(positions[label], size))
            factors.append(self.trace(value, operand_index))
        return make_reduction(Op.ADD, loop, apply_op(Op.MUL, *factors))
