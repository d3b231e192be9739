"""Propagates a stage's result through its consumers, tracking the index of each element."""

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fftconvert_plugins.ir.expr import ZERO
from fftconvert_plugins.symbolic.integers import (
    Coordinate,
    Int,
    make_coordinate,
    make_in_range,
    to_int,
)
from fftconvert_plugins.symbolic.node import Expr
from fftconvert_plugins.symbolic.substitution import Substitution

from ...graph.dims import Dim
from ...graph.dtypes import FLOAT_DTYPES
from ...graph.index_map import (
    ConcatMap,
    ExpandMap,
    GatherMap,
    PadMap,
    ReshapeMap,
    SliceMap,
    TransposeMap,
    get_index_map,
)
from ...graph.ir import Node, Value, get_dtype, get_known_shape, get_op_type
from ...graph.op_traits import Trait, has_trait
from ..heuristics import MAX_FORWARD_NODES, MAX_UNROLLED_EXTENT
from ..patterns.operands import get_uniform_value
from .backward import BackwardTracer
from .broadcasting import clamp_coordinate
from .budget import UnfusableError, require_within_budget
from .elements import (
    Elements,
    PredicatedElement,
    merge_disjoint_elements,
    reshape_elements,
    reshape_reduced_elements,
    slice_elements,
)
from .elementwise import (
    ELEMENTWISE,
    get_data_operands,
    lower_complex_product,
    lower_elementwise,
    lower_reduction,
)
from .operators import get_reduced_axes

type _Location = tuple[Expr, tuple[Int, ...]]
"""The condition and the index of a PredicatedElement."""
_BROADCAST_REASON = "it may broadcast the transform's result"
_CONCAT_REASON = "it concatenates the transform's result with other data"
_MIXING_REASON = "it combines different elements of the transform's result"


def _group_along_axes[Item](
    items: Mapping[_Location, Item], axes: Sequence[int], count: int
) -> dict[_Location, list[Item]]:
    """Group the `items` that differ only along `axes`. Each group must have `count` of them."""
    groups: dict[_Location, dict[Any, Item]] = defaultdict(dict)
    for (condition, index), item in items.items():
        outer_index = tuple(to_int(0) if axis in axes else i for axis, i in enumerate(index))
        groups[condition, outer_index][tuple(index[axis].static_value for axis in axes)] = item
    if any(len(group) != count or None in itertools.chain(*group) for group in groups.values()):
        raise UnfusableError(_MIXING_REASON)
    return {location: [group[key] for key in sorted(group)] for location, group in groups.items()}


@dataclass
class ForwardTracer:
    backward: BackwardTracer
    elements: dict[Value, Elements]
    """The elements of each value that has been reached, in topological order."""
    transformed_axes: Container[int]
    broadcast_axes: set[int]
    """Receives the axes of the domain along which a value is broadcast."""
    adds_parts: bool
    """Whether a real value may become one part of a complex value."""

    def __post_init__(self) -> None:
        self.shapes = self.backward.shapes

    def trace_node(self, node: Node, output: Value) -> Elements:
        """Return the elements of `output`, given that `node` consumes a value in `elements`."""
        if get_op_type(node) in ELEMENTWISE:
            return [
                PredicatedElement(*location, lower_elementwise(node, operands))
                for location, operands in self._trace_operands(node).items()
            ]
        if has_trait(get_op_type(node), Trait.COMPLEX_PRODUCT):
            return self._trace_complex_product(node)
        if isinstance(index_map := get_index_map(node, output), ConcatMap):
            return self._trace_concat(index_map)
        source = node.inputs[0]
        output_shape = self.shapes.get_shape(output)
        if source not in self.elements or node.op in ("ScatterND", "Tile"):
            raise UnfusableError(_CONCAT_REASON)
        if has_trait(get_op_type(node), Trait.REDUCTION):
            return self._trace_reduction(node)
        elements = self.elements[source]
        match index_map:
            case ReshapeMap():
                return reshape_elements(elements, self.shapes.get_shape(source), output_shape)
            case TransposeMap():
                return [replace(item, index=index_map.permute(item.index)) for item in elements]
            case ExpandMap():
                items = self._broadcast_operand(source, node).items()
                return [PredicatedElement(*location, value) for location, value in items]
            case GatherMap():
                return self._trace_gather(index_map)
            case PadMap():
                return self._trace_pad(index_map)
            case SliceMap():
                for axis, start, step in self.shapes.convert_slice(index_map):
                    elements = slice_elements(elements, axis, start, step, output_shape[axis])
                return elements
        raise UnfusableError("its parameters are unknown")

    def _require_unrollable(self, node: Node, axis: int) -> range:
        """Return the output positions to which a static `axis` of extent 1 is copied.

        `axis` is negative. The output extent must be short, and must be on the last axis or on one
        that another operand from the same stage has in full.
        """
        size = get_known_shape(node.outputs[0])[axis]
        operand_shapes = (get_known_shape(value) for value in node.inputs if value in self.elements)
        may_unroll = axis == -1 or any(
            shape[: axis + 1][-1:] == (size,) for shape in operand_shapes
        )
        if not isinstance(size, int) or size > (MAX_UNROLLED_EXTENT if may_unroll else 1):
            raise UnfusableError(_BROADCAST_REASON)
        return range(size)

    def _broadcast_axis(self, elements: Elements, axis: int, size: Int, target: Dim) -> Elements:
        """Return `elements` broadcast from the dynamic extent `size` of `axis` to `target`."""
        if (target_size := self.shapes.convert_dim(target)) == size:
            return elements
        row = elements[0].index[axis]
        is_row_axis = (
            isinstance(row, Coordinate)
            and row.extent == size
            and row.name not in self.transformed_axes
            and all(item.index[axis] == row for item in elements)
            and all(row not in item.condition.leaves for item in elements)
        )
        is_excluded = not is_row_axis and self.shapes.is_never_one_in_profile(size)
        if is_excluded or not self.shapes.may_broadcast(size, target_size):
            self.shapes.require_no_broadcast(size, target)
            return elements
        if not (is_row_axis and isinstance(row, Coordinate)):
            raise UnfusableError(_BROADCAST_REASON)
        message = "an operand does not broadcast with the transform's result"
        self.shapes.require_broadcastable(size, target_size, message)
        self.shapes.broadcast_sources[target_size].add(size)
        self.broadcast_axes.add(int(row.name))
        clamp = Substitution({row: clamp_coordinate(row, target_size)})
        target_row = make_coordinate(row.name, target_size)
        clamped = (replace(element, value=clamp(element.value)) for element in elements)
        return [element.replace_position(axis, target_row) for element in clamped]

    def _broadcast_operand(self, value: Value, node: Node) -> dict[_Location, Expr]:
        """Return the elements of the operand `value`, broadcast to the output shape of `node`."""
        target = get_known_shape(node.outputs[0])
        sizes = dict(enumerate(shape := self.shapes.get_shape(value), -len(shape)))
        axes = range(-len(target), 0)
        copies = {
            axis: list(map(to_int, self._require_unrollable(node, axis)))
            for axis in axes
            if axis not in sizes or sizes[axis].static_value == 1
        }
        elements = self.elements[value]
        for axis in (axis for axis in axes if axis not in copies):
            elements = self._broadcast_axis(elements, axis + len(shape), sizes[axis], target[axis])
        return {
            (element.condition, index): element.value
            for element in elements
            for index in itertools.product(*(copies.get(i) or [element.index[i]] for i in axes))
        }

    def _trace_operands(self, node: Node) -> dict[_Location, list[Any]]:
        """Return the operands of `node` at each output element. An omitted operand is None."""
        operands = get_data_operands(node)
        reached = {x: self._broadcast_operand(x, node) for x in operands if x in self.elements}
        if not reached:
            raise UnfusableError("it reads only the type of the transform's result")
        locations, *others = (values.keys() for values in reached.values())
        if any(other != locations for other in others):
            raise UnfusableError(_MIXING_REASON)
        output_shape = self.shapes.get_shape(node.outputs[0])

        def trace_operand(value: Value, location: _Location) -> Any:
            if value in reached:
                return reached[value][location]
            return self.backward.trace_broadcast(value, location[1], output_shape)

        return {key: [trace_operand(value, key) for value in operands] for key in locations}

    def _trace_reduction(self, node: Node) -> Elements:
        axes = get_reduced_axes(node)
        input_shape = self.shapes.get_shape(node.inputs[0])
        count = math.prod(
            input_shape[axis].static_value or MAX_UNROLLED_EXTENT + 1 for axis in axes
        )
        if count > MAX_UNROLLED_EXTENT:
            raise UnfusableError("it reduces a long axis")
        values = {
            (item.condition, item.index): item.value for item in self.elements[node.inputs[0]]
        }
        elements = [
            PredicatedElement(*location, lower_reduction(node, terms, to_int(count)))
            for location, terms in _group_along_axes(values, axes, count).items()
        ]
        return reshape_reduced_elements(self.shapes, node, elements)

    def _trace_complex_product(self, node: Node) -> Elements:
        part_axis = len(get_known_shape(node.outputs[0])) - 1
        groups = _group_along_axes(self._trace_operands(node), [part_axis], 2)
        return [
            PredicatedElement(*location, value).replace_position(part_axis, to_int(part))
            for location, parts in groups.items()
            for part, value in enumerate(lower_complex_product(node, *zip(*parts, strict=True)))
        ]

    def _trace_gather(self, gather: GatherMap) -> Elements:
        """Trace a Gather whose indices are a range with a constant start and step."""
        axis = gather.axis
        source_shape = self.shapes.get_shape(gather.source)
        sizes = self.shapes.get_shape(gather.indices)
        count = sizes[0] if sizes else to_int(1)
        position = make_coordinate(-1, count)
        source_position = self.backward.trace(gather.indices, [position] * len(sizes))
        step = source_position.terms.get((position,), 1 if count.static_value == 1 else 0)
        start = source_position - position * step
        if len(sizes) > 1 or not step or start.static_value is None:
            raise UnfusableError("its indices are not a range")
        start += source_shape[axis] * (start.constant_term < 0)
        for bound in (start, start + (count - 1) * step):
            is_in_range = make_in_range(bound, 0, source_shape[axis])
            self.shapes.require(is_in_range, "an index lies outside its axis")
        sliced = slice_elements(self.elements[gather.source], axis, start, step, count)
        sliced_shape = (*source_shape[:axis], count, *source_shape[axis + 1 :])
        return reshape_elements(sliced, sliced_shape, self.shapes.get_shape(gather.result))

    def _adds_complex_part(self, part: Value, result: Value, axis: int) -> bool:
        """Whether `axis` is the last, and has the extent 1 in `part` and 2 in `result`."""
        return self.adds_parts and (
            get_known_shape(part)[axis:],
            get_known_shape(result)[axis:],
        ) == ((1,), (2,))

    def _trace_concat(self, concat: ConcatMap) -> Elements:
        axis = concat.axis
        reached = [value for value in concat.sources if value in self.elements]
        is_closed = len(reached) == len(concat.sources)
        if not (is_closed or self._adds_complex_part(reached[0], concat.result, axis)):
            raise UnfusableError(_CONCAT_REASON)
        elements = []
        offsets = map(self.shapes.convert_dim, concat.offsets)
        for source, offset in zip(concat.sources, offsets, strict=False):
            for element in self.elements[source if source in self.elements else reached[0]]:
                if source not in self.elements:  # The other part has the same shape.
                    element = replace(element, value=self.backward.trace(source, element.index))
                elements.append(element.replace_position(axis, element.index[axis] + offset))
        require_within_budget(len(elements), MAX_FORWARD_NODES, "expression nodes")
        return merge_disjoint_elements(elements)

    def _trace_pad(self, pad: PadMap) -> Elements:
        """Trace a Pad that adds nothing, or only a zero imaginary part."""
        elements = self.elements[pad.source]
        axis = next((i for i, amounts in enumerate(pad.amounts) if amounts != (0, 0)), None)
        if axis is None:
            return elements
        fills_zero = pad.mode == "constant" and (
            pad.fill is None or get_uniform_value(pad.fill) == 0
        )
        appends_zero = (
            fills_zero and pad.amounts[axis] == (0, 1) and get_dtype(pad.source) in FLOAT_DTYPES
        )
        if pad.mode != "constant":
            raise UnfusableError(f"its mode '{pad.mode}' copies elements of the transform's result")
        if not (appends_zero and self._adds_complex_part(pad.source, pad.result, axis)):
            raise UnfusableError(_CONCAT_REASON)
        zeros = (replace(element, value=ZERO) for element in elements)
        return elements + [zero.replace_position(axis, to_int(1)) for zero in zeros]
