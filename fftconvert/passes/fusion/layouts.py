"""Traces an element of a layout operator's output back to the input element that it copies."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Protocol, cast

from onnx import TensorProto

from fftconvert_plugins.ir.expr import ZERO, make_where
from fftconvert_plugins.ir.signals import read_padded
from fftconvert_plugins.ir.stages import Domain
from fftconvert_plugins.symbolic.integers import (
    Int,
    is_uniform,
    make_coordinate,
    make_in_range,
    make_select,
    to_int,
)
from fftconvert_plugins.symbolic.node import FALSE, TRUE, Expr

from ...graph.dtypes import has_index_dtype
from ...graph.index_map import (
    ConcatMap,
    ExpandMap,
    GatherMap,
    PadMap,
    ReshapeMap,
    SliceMap,
    TileMap,
    TransposeMap,
    get_index_map,
)
from ...graph.ir import Node, Value, get_dtype, get_known_shape
from .budget import UnfusableError
from .elementwise import lower_select
from .shape_map import SymbolicShapeMap, reshape_index


class Tracer(Protocol):
    shapes: SymbolicShapeMap

    def trace(self, value: Value, index: Sequence[Int]) -> Any: ...
    def trace_broadcast(self, value: Value, index: Sequence[Int], shape: Domain) -> Any: ...


def trace_layout_op(tracer: Tracer, node: Node, output: Value, index: list[Int]) -> Any:
    """Return the element at `index` of `output`, which `node` produces."""
    source = node.inputs[0]
    get_shape = tracer.shapes.get_shape
    match index_map := get_index_map(node, output):
        case ReshapeMap():
            return tracer.trace(source, reshape_index(index, get_shape(output), get_shape(source)))
        case TransposeMap():
            return tracer.trace(source, index_map.unpermute(index))
        case SliceMap():
            for axis, start, step in tracer.shapes.convert_slice(index_map):
                index[axis] = start + index[axis] * step
            return tracer.trace(source, index)
        case ExpandMap():
            return tracer.trace_broadcast(source, index, get_shape(output))
        case TileMap():
            return tracer.trace(source, list(map(Int.__mod__, index, get_shape(source))))
        case GatherMap():
            return _trace_gather(tracer, index_map, index)
        case ConcatMap():
            return _trace_concat(tracer, index_map, index)
        case PadMap() if get_dtype(source) != TensorProto.BOOL and not has_index_dtype(source):
            return _trace_pad(tracer, index_map, index)
        case None if node.op == "ScatterND":
            return _trace_scatter(tracer, node, index)
    raise UnfusableError("it is not a supported operator, or its parameters are unknown")


def _get_corner_indices(tracer: Tracer, index_tensor: Value) -> list[Int]:
    """Return the values at the corners of an affine `index_tensor`, which bound all others."""
    sizes = tracer.shapes.get_shape(index_tensor)
    points = [make_coordinate(-1 - axis, size) for axis, size in enumerate(sizes)]
    atoms = {atom for term in tracer.trace(index_tensor, points).terms for atom in term}
    if not all(atom in points or is_uniform(atom) for atom in atoms):
        raise UnfusableError("its indices are not affine")
    bounds = ((to_int(0), size - 1) for size in sizes)
    return [tracer.trace(index_tensor, corner) for corner in itertools.product(*bounds)]


def _trace_gather(tracer: Tracer, gather: GatherMap, index: list[Int]) -> Any:
    """The fused node requires the indices to be in range, as a runtime does."""
    source_shape = tracer.shapes.get_shape(gather.source)
    length = source_shape[gather.axis]
    stop = gather.axis + len(index) - len(source_shape) + 1
    position = tracer.trace(gather.indices, index[gather.axis : stop])
    corners = _get_corner_indices(tracer, gather.indices)
    for corner in corners:
        tracer.shapes.require(
            make_in_range(corner, 0 - length, length), "an index lies outside its axis"
        )
    unbounded = [corner for corner in corners if corner.bounds[1] == math.inf]
    if all((corner >= 0) == TRUE for corner in corners if corner not in unbounded):
        # An index that grows with the input size is assumed not to count from the end.
        for corner in unbounded:
            tracer.shapes.require(corner >= 0, "an index is negative")
    else:
        position = make_select(position < 0, position + length, position)
    return tracer.trace(gather.source, [*index[: gather.axis], position, *index[stop:]])


def _trace_concat(tracer: Tracer, concat: ConcatMap, index: list[Int]) -> Any:
    axis = concat.axis
    position = index[axis]
    bounds = itertools.pairwise(map(tracer.shapes.convert_dim, concat.offsets))
    spans = [
        (x, *pair)
        for x, pair in zip(concat.sources, bounds, strict=True)
        if get_known_shape(x)[axis]
    ]
    reachable = [span for span in spans if make_in_range(position, *span[1:]) != FALSE] or spans[:1]
    result = None
    for source, start, stop in reversed(reachable):
        element = tracer.trace(source, [*index[:axis], position - start, *index[axis + 1 :]])
        result = (
            lower_select(position < stop, element, result, get_dtype(source)) if result else element
        )
    return result


def _trace_pad(tracer: Tracer, pad: PadMap, index: list[Int]) -> Expr:
    shapes = tracer.shapes
    fill = (
        tracer.trace(pad.fill, [to_int(0)] * len(shapes.get_shape(pad.fill))) if pad.fill else ZERO
    )
    conditions = []
    for axis, size in enumerate(shapes.get_shape(pad.source)):
        if pad.amounts[axis] == (0, 0):
            continue
        amounts = list(map(shapes.convert_dim, pad.amounts[axis]))
        index[axis] -= amounts[0]
        if pad.mode == "constant":
            conditions.append(make_in_range(index[axis], 0, size))
            continue
        for amount in amounts:
            limit = {"reflect": size, "wrap": size + 1, "edge": amount + 1}[pad.mode]
            shapes.require(
                make_in_range(amount, 0, limit), f"the signal is too short to {pad.mode}"
            )
        index[axis] = cast(Int, read_padded(lambda position: position, index[axis], size, pad.mode))
    element: Expr = tracer.trace(pad.source, index)
    for is_inside in reversed(conditions):
        element = make_where(is_inside, element, fill)
    return element


def _trace_scatter(tracer: Tracer, node: Node, index: list[Int]) -> Expr:
    """Trace a ScatterND that replaces consecutive rows, as an exported slice assignment does."""
    data, rows, updates = node.inputs
    rows_shape = tracer.shapes.get_shape(rows)
    if node.attrs.get("reduction", "none") != "none" or rows_shape[1:] != (to_int(1),):
        raise UnfusableError("it is not an assignment to a slice")
    row = make_coordinate(-1, rows_shape[0])
    if not is_uniform(first := tracer.trace(rows, [row, to_int(0)]) - row):
        raise UnfusableError("its rows are not consecutive")
    tracer.shapes.require(first >= 0, "an index is negative")
    updated = tracer.trace(updates, [index[0] - first, *index[1:]])
    original = tracer.trace(data, index)
    return lower_select(
        make_in_range(index[0] - first, 0, rows_shape[0]), updated, original, get_dtype(data)
    )
