"""Rules that compute an operator on operands whose axes are stored in a permuted order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...graph.dims import Dim, make_max_dim, multiply_dims
from ...graph.dtypes import FLOAT_DTYPES, is_lossless_cast
from ...graph.index_map import (
    ConcatMap,
    GatherMap,
    ReshapeMap,
    SliceMap,
    TransposeMap,
    get_index_map,
)
from ...graph.ir import (
    Node,
    Value,
    get_constant,
    get_dtype,
    get_known_shape,
    get_op_type,
    get_producer,
    get_rank,
    get_shape,
    get_static_argument,
    peek_constant,
)
from ...graph.labeled_value import LabeledValue
from ...graph.op_traits import Trait, get_op_types
from ..heuristics import MATMUL_ROW_ALIGNMENT
from ..lowering.emitter import Emitter
from ..patterns.operands import get_uniform_value
from ..patterns.strided_views import merge_levels, trace_indices

type Order = tuple[int, ...]
"""For each stored axis, the logical axis of the value that it holds."""


@dataclass(frozen=True)
class PermutedOp:
    """A node's computation on `operands`, which are all stored in the order it was planned for."""

    result_order: Order
    operands: Sequence[Value]
    emit_result: Callable[[Emitter, list[Value]], Value]


def _copy_node(node: Node, emitter: Emitter, operands: list[Value], **attrs: int) -> Value:
    """Emit `node` with its leading inputs replaced by `operands`, and with `attrs` overridden."""
    inputs = *operands, *node.inputs[len(operands) :]
    return emitter.emit_op(node.op, *inputs, **{**node.attrs, **attrs})


def _remove_axes(order: Order, removed: set[int]) -> Order:
    """Return `order` without the axes `removed`, and with the others renumbered."""
    kept = [axis for axis in order if axis not in removed]
    return tuple(map(sorted(kept).index, kept))


def _permute_elementwise(node: Node, order: Order) -> PermutedOp | None:
    if len(order) != len(get_known_shape(node.outputs[0])):
        return None
    operands = node.inputs[:1] if node.op in ("Clip", "CastLike") else list(node.inputs)
    return PermutedOp(order, operands, partial(_copy_node, node))


def _permute_layout_op(node: Node, order: Order) -> PermutedOp | None:
    match get_index_map(node):
        case TransposeMap(source, permutation=permutation):
            result_order = tuple(map(permutation.index, order))
            return PermutedOp(result_order, [source], lambda _, operands: operands[0])
        case ConcatMap(axis=axis, sources=sources):
            return PermutedOp(order, sources, partial(_copy_node, node, axis=order.index(axis)))
        case GatherMap(source, axis=axis, indices=indices) if get_shape(indices) == ():
            emit_gather = partial(_copy_node, node, axis=order.index(axis))
            return PermutedOp(_remove_axes(order, {axis}), [source], emit_gather)
        case SliceMap(source, ranges=ranges) if ranges:
            return PermutedOp(
                order, [source], partial(_emit_slice, node, [*map(order.index, ranges)])
            )
        case ReshapeMap(source, result):
            return _permute_reshape(source, result, order)
    return None


def _emit_slice(node: Node, axes: list[int], emitter: Emitter, operands: list[Value]) -> Value:
    axes_input = emitter.emit_constant(axes, get_dtype(node.inputs[1]))
    return _copy_node(node, emitter, [*operands, *node.inputs[1:3], axes_input])


def _permute_reshape(source: Value, result: Value, order: Order) -> PermutedOp | None:
    """Succeeds for a reshape that only splits axes, or adds and removes axes of extent 1."""
    extents = get_known_shape(result)
    groups = []
    stop = 0
    for extent in get_known_shape(source):
        start = stop
        while multiply_dims(extents[start:stop]) != extent:
            if (stop := stop + 1) > len(extents):
                return None
        groups.append(range(start, stop))
    if any(extent != 1 for extent in extents[stop:]):
        return None
    result_order = *(new for axis in order for new in groups[axis]), *range(stop, len(extents))
    stored = tuple(extents[axis] for axis in result_order)
    return PermutedOp(
        result_order, [source], lambda emitter, x: emitter.reshape_value(x[0], stored)
    )


def _permute_reduction(node: Node, order: Order) -> PermutedOp | None:
    """Succeeds for trailing axes that are also stored last, so that reads stay contiguous."""
    axes = {axis % len(order) for axis in get_static_argument(node, 1, "axes") or ()}
    if not axes or any(order[axis] != axis for axis in range(min(axes), len(order))):
        return None
    result_order = order if node.attrs.get("keepdims", 1) else _remove_axes(order, axes)
    return PermutedOp(result_order, node.inputs[:1], partial(_copy_node, node))


def _permute_matmul(node: Node, order: Order) -> PermutedOp | None:
    """Compute W @ X.T, for a constant W, as (X @ W.T).T."""
    left, right = node.inputs
    last = len(order) - 1
    if (
        order[-2:] != (last, last - 1)
        or len(get_known_shape(left)) != 2
        or get_dtype(left) not in FLOAT_DTYPES
    ):
        return None
    if peek_constant(left) is None or (weights := get_constant(left)) is None:
        return None
    padding = -weights.shape[1] % MATMUL_ROW_ALIGNMENT

    def emit_matmul(emitter: Emitter, operands: list[Value]) -> Value:
        rows = emitter.pad_axis(
            LabeledValue.from_labels(operands[0], order), last - 1, 0, padding
        ).value
        return emitter.emit_op("MatMul", rows, np.pad(weights.T, ((0, padding), (0, 0))))

    return PermutedOp(order, [right], emit_matmul)


def _get_first_index(indices: Value) -> Dim | None:
    """Return the first of `indices` if they are consecutive and non-negative."""
    offset: Dim = 0
    while not ((view := trace_indices(indices)) and view.base is None and view.starts[0] >= 0):
        mapping = get_index_map(node := get_producer(indices))
        if isinstance(mapping, SliceMap) and get_rank(indices) == 1:
            if not (bounds := mapping.ranges.get(0)) or bounds.step != 1:
                return None
            offset += bounds.start
        elif not isinstance(mapping, ReshapeMap) and not (node and is_lossless_cast(node)):
            return None
        indices = indices.inputs[0].inputs[0]
    level = merge_levels(view.levels)
    return view.starts[0] + offset if level and (level.step == 1 or level.extent == 1) else None


def _permute_slice_assignment(node: Node, order: Order) -> PermutedOp | None:
    """Compute `data[start:stop] = updates` without the ScatterND, which TensorRT cannot fuse."""
    data, indices, updates = node.inputs
    if node.attrs.get("reduction", "none") != "none" or get_known_shape(indices)[1:] != (1,):
        return None
    if (
        get_dtype(data) not in FLOAT_DTYPES
        or 0 in get_known_shape(updates)
        or (start := _get_first_index(indices)) is None
    ):
        return None
    count = get_known_shape(indices)[0]
    extent = get_known_shape(data)[0]
    stop = extent if count == make_max_dim(extent - start, 0) else start + count

    def emit_pad(emitter: Emitter, operands: list[Value]) -> Value:
        return emitter.pad_axis(
            LabeledValue.from_labels(operands[0], order), 0, start, extent - stop
        ).value

    def emit_concat(emitter: Emitter, operands: list[Value]) -> Value:
        old, new = (LabeledValue.from_labels(value, order) for value in operands)
        head, tail = (emitter.slice_axis(old, 0, *span) for span in ((0, start), (stop, extent)))
        return emitter.concat_tensors([head, new, tail], 0).value

    if get_uniform_value(data) == 0:
        return PermutedOp(order, [updates], emit_pad)
    return PermutedOp(order, [data, updates], emit_concat)


_RULES: dict[str, Callable[[Node, Order], PermutedOp | None]] = {
    **dict.fromkeys(get_op_types(Trait.ELEMENTWISE), _permute_elementwise),
    **dict.fromkeys(get_op_types(Trait.REDUCTION), _permute_reduction),
    **dict.fromkeys(get_op_types(Trait.RESHAPE), _permute_layout_op),
    **dict.fromkeys(("Concat", "Gather", "Slice", "Transpose"), _permute_layout_op),
    "MatMul": _permute_matmul,
    "ScatterND": _permute_slice_assignment,
}


def has_permutation_rule(node: Node) -> bool:
    values = (value for value in (*node.inputs, *node.outputs) if value.name)
    return get_op_type(node) in _RULES and all(get_shape(value) is not None for value in values)


def permute_node(node: Node, order: Order) -> PermutedOp | None:
    return _RULES[node.op](node, order) if has_permutation_rule(node) else None
