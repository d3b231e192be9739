"""Decodes a scatter that indexes one axis of its data, with the same indices in every row."""

from dataclasses import dataclass, replace

from ...graph.dims import Dim
from ...graph.ir import (
    Node,
    Value,
    get_constant,
    get_known_shape,
    get_op_type,
    get_producer,
    get_shape,
)
from .strided_views import (
    Progression,
    StridedView,
    fit_index_table,
    get_shared_indices,
    is_broadcast,
    merge_levels,
    trace_indices,
)


@dataclass(frozen=True)
class Scatter:
    axis: int
    indices: StridedView
    """The indices along `axis`. It has one axis for each None in `update_axes`."""
    update_axes: tuple[int | None, ...]
    """For each axis of the updates, the corresponding axis of the data."""


def _trace_columns(indices: Value) -> list[StridedView | None]:
    """Return, for each axis of the data, its column of the ScatterND `indices`."""
    *batch_shape, count = get_known_shape(indices)
    if count == 1:
        columns = [indices]
    elif (node := get_producer(indices, "Concat")) and len(node.inputs) == count:
        columns = [column for column in node.inputs if get_shape(column) == (*batch_shape, 1)]
    elif (table := get_constant(indices)) is not None:
        return [fit_index_table(table[..., i]) for i in range(table.shape[-1])]
    else:
        return []
    views = map(trace_indices, columns if len(columns) == count else ())
    return [view and replace(view, axes=view.axes[:-1]) for view in views]


def _find_iota_axes(column: StridedView, extent: Dim) -> list[int] | None:
    """Return the axis along which `column` counts from 0 to `extent`; no axis if `extent` is 1."""
    axes = [axis for axis, levels in enumerate(column.axes) if not is_broadcast(levels)]
    expected = [] if extent == 1 else [Progression(extent, 1)]
    is_iota = [merge_levels(column.axes[axis]) for axis in axes] == expected
    return axes if is_iota and column.base is None and column.starts == (0,) else None


def _decode_scatter_elements(node: Node) -> Scatter | None:
    data_shape, _, update_shape = map(get_known_shape, node.inputs)
    axis = node.attrs.get("axis", 0) % len(data_shape)
    view = trace_indices(node.inputs[1])
    indices = view and get_shared_indices(view, data_shape, axis)
    axes = tuple(None if i == axis else i for i in range(len(data_shape)))
    return Scatter(axis, indices, axes) if indices and len(update_shape) == len(axes) else None


def _decode_scatter_nd(node: Node) -> Scatter | None:
    """Succeeds if all index columns except one only count along their own axis."""
    data_shape, index_shape, update_shape = map(get_known_shape, node.inputs)
    columns = [column for column in _trace_columns(node.inputs[1]) if column]
    if len(columns) != index_shape[-1] or not 0 < len(columns) <= len(data_shape):
        return None
    iota_axes = list(map(_find_iota_axes, columns, data_shape))
    if iota_axes.count(None) > 1:
        return None
    axis = iota_axes.index(None) if None in iota_axes else len(columns) - 1
    pairs = [(j, i) for i, axes in enumerate(iota_axes) if i != axis for j in axes or ()]
    data_axes = dict(pairs)  # By axis of the indices.
    indices = columns[axis]
    if len(data_axes) < len(pairs) or not all(is_broadcast(indices.axes[j]) for j in data_axes):
        return None
    axes = *map(data_axes.get, range(len(index_shape) - 1)), *range(len(columns), len(data_shape))
    indices = replace(
        indices, axes=tuple(a for j, a in enumerate(indices.axes) if j not in data_axes)
    )
    return Scatter(axis, indices, axes) if len(axes) == len(update_shape) else None


def decode_scatter(node: Node) -> Scatter | None:
    if not all(map(get_shape, node.inputs[:2])) or get_shape(node.inputs[2]) is None:
        return None
    is_elementwise = get_op_type(node) == "ScatterElements"
    return _decode_scatter_elements(node) if is_elementwise else _decode_scatter_nd(node)
