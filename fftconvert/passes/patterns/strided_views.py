"""Describes a tensor by the strides at which its elements lie in a base tensor.

A framed signal is a strided view of the signal, and an index table is a strided view of the
integers. Each axis of a view consists of nested levels, which are arithmetic progressions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...graph import index_map
from ...graph.dims import (
    Dim,
    Shape,
    divide_dim_exactly,
    evaluate_dim,
    multiply_dims,
    to_static_shape,
)
from ...graph.dtypes import has_index_dtype, is_lossless_cast
from ...graph.ir import (
    Array,
    Node,
    Value,
    get_constant,
    get_elements,
    get_known_shape,
    get_op_type,
    get_producer,
    get_shape,
)
from ...graph.op_traits import Trait, has_trait
from ..heuristics import MAX_INDEX_DEPTH


@dataclass(frozen=True)
class Progression:
    """`extent` elements that are `step` apart along the axis `axis` of the base."""

    extent: Dim
    step: int
    axis: int = 0


type Levels = tuple[Progression, ...]
"""One axis of a view, outermost level first. An axis of extent 1 has no levels."""
type GetView = Callable[[Value], StridedView | None]


def _make_levels(extent: Dim, step: int, axis: int = 0) -> Levels:
    return () if extent == 1 else (Progression(extent, step, axis),)


def _get_extent(levels: Levels) -> Dim:
    return multiply_dims(level.extent for level in levels)


def merge_levels(levels: Levels) -> Progression | None:
    """Return the single progression that equals `levels`, or None if there is none."""
    *outer_levels, merged = levels or (Progression(1, 0),)
    for level in reversed(outer_levels):
        if (level.axis, level.step) != (merged.axis, merged.step * merged.extent):
            return None
        merged = replace(merged, extent=merged.extent * level.extent)
    return merged


def is_broadcast(levels: Levels) -> bool:
    return not any(level.step for level in levels)


@dataclass(frozen=True)
class StridedView:
    axes: tuple[Levels, ...]
    starts: tuple[int, ...] = (0,)
    """The index of the first element on each axis of the base."""
    base: Value | None = None
    """None represents the integers, so that an element's index is its value."""

    @staticmethod
    def from_base(base: Value) -> StridedView:
        axes = tuple(
            _make_levels(extent, 1, axis) for axis, extent in enumerate(get_known_shape(base))
        )
        return StridedView(axes, (0,) * len(axes), base)

    @property
    def levels(self) -> Levels:
        """The levels of all axes, outermost first."""
        return tuple(level for levels in self.axes for level in levels)

    def scale_steps(self, factor: int, base_axis: int = 0) -> tuple[Levels, ...]:
        """Return the axes with every step multiplied by `factor`, and along `base_axis`."""
        return tuple(
            tuple(Progression(level.extent, level.step * factor, base_axis) for level in levels)
            for levels in self.axes
        )

    def reshape_to(self, extents: Shape) -> StridedView | None:
        """Regroup the levels from the innermost outward, and split a level where necessary."""
        pending = list(self.levels)
        axes: list[Levels] = []
        for remaining in reversed(extents):
            levels: Levels = ()
            while remaining != 1:
                if not pending:
                    return None
                level = pending.pop()
                if (quotient := divide_dim_exactly(remaining, level.extent)) is None:
                    outer_extent = divide_dim_exactly(level.extent, remaining)
                    if not isinstance(remaining, int) or not outer_extent:
                        return None
                    pending.append(Progression(outer_extent, level.step * remaining, level.axis))
                    level = replace(level, extent=remaining)
                levels = level, *levels
                remaining = 1 if quotient is None else quotient
            axes.insert(0, levels)
        return None if pending else replace(self, axes=tuple(axes))

    def broadcast_to(self, extents: Shape) -> StridedView:
        axes = zip(((),) * (len(extents) - len(self.axes)) + self.axes, extents, strict=True)
        return replace(self, axes=tuple(levels or _make_levels(dim, 0) for levels, dim in axes))

    def gather_axis(self, axis: int, indices: StridedView | None) -> StridedView | None:
        """Return the result of a Gather of the non-negative, ascending `indices` along `axis`."""
        level = merge_levels(self.axes[axis])
        if level is None or indices is None or indices.base is not None:
            return None
        if indices.starts[0] < 0 or any(index_level.step < 0 for index_level in indices.levels):
            return None
        starts = list(self.starts)
        starts[level.axis] += indices.starts[0] * level.step
        axes = (
            self.axes[:axis] + indices.scale_steps(level.step, level.axis) + self.axes[axis + 1 :]
        )
        return StridedView(axes, tuple(starts), self.base)


def validate_view(view: StridedView | None, value: Value) -> StridedView | None:
    """Return `view` if it has the shape of `value`. A dynamic broadcast can prevent that."""
    return view if view and tuple(map(_get_extent, view.axes)) == get_shape(value) else None


def _slice_view(view: StridedView | None, mapping: index_map.SliceMap) -> StridedView | None:
    for axis, bounds in mapping.ranges.items():
        if view is None or bounds is None or not isinstance(bounds.start, int):
            return None
        extent = get_known_shape(mapping.result)[axis]
        if (bounds.start, bounds.step, extent) != (0, 1, _get_extent(view.axes[axis])):
            indices = StridedView((_make_levels(extent, bounds.step),), (bounds.start,))
            view = view.gather_axis(axis, indices)
    return view


def _concat_views(views: Sequence[StridedView | None], axis: int) -> StridedView | None:
    """Succeeds if `views` differ only in their starts, by a constant step along one base axis."""
    first = views[0]
    if not first or any(not v or v.axes != first.axes or v.base is not first.base for v in views):
        return None
    if len(views) == 1:
        return first
    steps = np.diff([view.starts for view in views if view], axis=0)
    if (steps != steps[0]).any() or np.count_nonzero(steps[0]) != 1:
        return None
    base_axis = int(np.flatnonzero(steps[0])[0])
    axes = list(first.axes)
    axes[axis] = (Progression(len(views), int(steps[0, base_axis]), base_axis), *axes[axis])
    return replace(first, axes=tuple(axes))


def get_shared_indices(indices: StridedView, data_shape: Shape, axis: int) -> StridedView | None:
    """Return element-wise `indices` along `axis` as one vector, if it is the same for all rows."""
    if len(indices.axes) != len(data_shape):
        return None
    rows = ((levels, data_shape[i]) for i, levels in enumerate(indices.axes) if i != axis)
    is_shared = all(is_broadcast(levels) and _get_extent(levels) == dim for levels, dim in rows)
    return replace(indices, axes=(indices.axes[axis],)) if is_shared else None


def get_gather_indices(node: Node) -> tuple[int, StridedView] | None:
    """Return the single axis along which any kind of gather indexes, and its indices."""
    if not has_trait(get_op_type(node), Trait.GATHER) or not (
        data_shape := get_shape(node.inputs[0])
    ):
        return None
    if (indices := trace_indices(node.inputs[1])) is None:
        return None
    axis = node.attrs.get("axis", 0) % len(data_shape)
    if node.op == "GatherND":
        is_column = get_known_shape(node.inputs[1])[-1:] == (1,) and not node.attrs.get(
            "batch_dims"
        )
        return (0, replace(indices, axes=indices.axes[:-1])) if is_column else None
    shared = get_shared_indices(indices, data_shape, axis) if node.op != "Gather" else indices
    return (axis, shared) if shared else None


def trace_layout_op(value: Value, get_view: GetView) -> StridedView | None:
    """Return the view of the layout operator output `value`. `get_view` traces its inputs."""
    node = get_producer(value)
    if node is None or get_shape(value) is None or not node.inputs or not node.inputs[0].name:
        return None
    if has_trait(get_op_type(node), Trait.GATHER):
        view = get_view(node.inputs[0])
        gathered = get_gather_indices(node) if view else None
        return view.gather_axis(*gathered) if view and gathered else None
    mapping = index_map.get_index_map(node, value)
    if isinstance(mapping, index_map.ConcatMap):
        return _concat_views(list(map(get_view, mapping.sources)), mapping.axis)
    if mapping is None or (view := get_view(mapping.source)) is None:
        return None
    match mapping:
        case index_map.ReshapeMap():
            return view.reshape_to(get_known_shape(value))
        case index_map.TransposeMap():
            return replace(view, axes=mapping.permute(view.axes))
        case index_map.ExpandMap():
            return view.broadcast_to(get_known_shape(value))
        case index_map.SliceMap():
            return _slice_view(view, mapping)
        case index_map.PadMap() if all(amounts == (0, 0) for amounts in mapping.amounts):
            return view
    return None


def fit_index_table(table: Array) -> StridedView | None:
    """Return the constant integers `table` as a view with at most two levels per axis."""
    if not table.size:
        return None
    table = table.astype(np.int64)
    start = int(table.flat[0])
    axes: list[Levels] = []
    for axis, extent in enumerate(table.shape):
        offsets = np.moveaxis(table, axis, -1)[(0,) * (table.ndim - 1)] - start
        step = int(offsets[1]) if extent > 1 else 0
        # The inner level ends at the first offset that is not a multiple of the first step.
        inner_extent = int(np.argmax(offsets != step * np.arange(extent))) or extent
        if extent % inner_extent:
            return None
        outer_levels = _make_levels(extent // inner_extent, int(offsets[inner_extent % extent]))
        axes.append(outer_levels + _make_levels(inner_extent, step))
    view = StridedView(tuple(axes), (start,))
    terms = (np.arange(evaluate_dim(level.extent, 0)) * level.step for level in view.levels)
    expected = sum(np.ix_(*terms), np.array(start))
    return view if np.array_equal(np.ravel(expected), table.ravel()) else None


def _add_views(first: StridedView, second: StridedView) -> StridedView | None:
    """Return the sum of two views of the integers that have the same shape."""
    axes = []
    for left, right in zip(first.axes, second.axes, strict=True):
        if is_broadcast(left) or is_broadcast(right):
            axes.append(right if is_broadcast(left) else left)
        elif [level.extent for level in left] == [level.extent for level in right]:
            pairs = zip(left, right, strict=True)
            axes.append(tuple(Progression(a.extent, a.step + b.step) for a, b in pairs))
        else:
            return None
    return StridedView(tuple(axes), (first.starts[0] + second.starts[0],))


def _trace_integer_op(value: Value, get_view: GetView) -> StridedView | None:
    if (node := get_producer(value)) is None:
        return None
    if (op_type := get_op_type(node)) == "NonZero":
        return StridedView.from_base(value)
    if is_lossless_cast(node):
        return get_view(node.inputs[0])
    if op_type == "Range":
        start, step = (to_static_shape(get_elements(node.inputs[i]) or ()) for i in (0, 2))
        return (
            StridedView((_make_levels(get_known_shape(value)[0], step[0]),), start)
            if start and step
            else None
        )
    if op_type not in ("Add", "Mul"):
        return trace_layout_op(value, get_view)
    views = [
        v.broadcast_to(get_known_shape(value))
        for v in map(get_view, node.inputs)
        if v and v.base is None
    ]
    if len(views) < 2:
        return None
    if op_type == "Add":
        return _add_views(*views)
    # A product is a strided view only if one factor is a scalar.
    view, scalar = sorted(views, key=lambda view: is_broadcast(view.levels))
    if not is_broadcast(scalar.levels):
        return None
    return StridedView(view.scale_steps(scalar.starts[0]), (view.starts[0] * scalar.starts[0],))


def trace_indices(value: Value, max_depth: int = MAX_INDEX_DEPTH) -> StridedView | None:
    """Return the integer `value` as a view of the integers, or of the output of a NonZero."""
    if not max_depth or not has_index_dtype(value) or get_shape(value) is None:
        return None
    if StridedView not in value.cache:
        view = _trace_integer_op(value, partial(trace_indices, max_depth=max_depth - 1))
        if (view := validate_view(view, value)) is None and (
            table := get_constant(value)
        ) is not None:
            view = fit_index_table(table)
        value.cache[StridedView] = view
    cached_view: StridedView | None = value.cache[StridedView]
    return cached_view
