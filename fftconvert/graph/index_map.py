"""How each layout operator maps an index of its result to an index of its source.

This is the only module that reads the attributes and optional inputs of layout operators. In an
`IndexMap`, axes count from 0, defaults are filled in, and slice bounds are clamped.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .dims import (
    Dim,
    get_dim_lower_bound,
    get_range_length,
    make_max_dim,
    make_min_dim,
    to_static_shape,
)
from .ir import (
    Node,
    Value,
    get_elements,
    get_int_argument,
    get_known_shape,
    get_op_type,
    get_optional_input,
    get_rank,
    get_static_argument,
)
from .op_traits import Trait, get_op_types

_OPEN_BOUND = 2**31 - 1
"""Exporters write a Slice bound of at least this magnitude for the end of an axis."""


@dataclass(frozen=True)
class IndexMap:
    source: Value
    """The data input. For a Concat, it is the first one."""
    result: Value


@dataclass(frozen=True)
class ReshapeMap(IndexMap):
    """Every element keeps its row-major offset."""

    unit_axes: tuple[int, ...] = ()
    """The axes that a Squeeze removes from the source or an Unsqueeze adds to the result."""


@dataclass(frozen=True)
class TransposeMap(IndexMap):
    permutation: tuple[int, ...]
    """The source axis of each result axis."""

    def permute[Item](self, source_items: Sequence[Item]) -> tuple[Item, ...]:
        """Reorder one item for each source axis, such as an index, into the result's order."""
        return tuple(source_items[axis] for axis in self.permutation)

    def unpermute[Item](self, result_items: Sequence[Item]) -> tuple[Item, ...]:
        """The inverse of `permute`."""
        axes = range(len(self.permutation))
        return tuple(result_items[self.permutation.index(axis)] for axis in axes)


@dataclass(frozen=True)
class AxisRange:
    """Index `i` of the result is index `start + i * step` of the source."""

    start: Dim
    stop: Dim
    step: int = 1

    @property
    def length(self) -> Dim:
        if bounds := to_static_shape((self.start, self.stop)):
            return len(range(bounds[0], bounds[1], self.step))
        return get_range_length(self.start, self.stop, self.step)


@dataclass(frozen=True)
class SliceMap(IndexMap):
    """A Slice, or one output of a Split."""

    ranges: dict[int, AxisRange | None]
    """For each axis that the node names. None if the sign of a bound is unknown."""


@dataclass(frozen=True)
class GatherMap(IndexMap):
    """The axes of `indices` replace `axis`."""

    axis: int
    indices: Value


@dataclass(frozen=True)
class PadMap(IndexMap):
    amounts: list[tuple[Dim, Dim]]
    """The elements added before and after each axis. A negative amount crops."""
    mode: str
    fill: Value | None
    """The constant value, which is zero by default."""


@dataclass(frozen=True)
class ConcatMap(IndexMap):
    axis: int
    sources: tuple[Value, ...]

    @property
    def offsets(self) -> list[Dim]:
        """The index on `axis` at which each source starts, followed by the result's extent."""
        extents = (get_known_shape(source)[self.axis] for source in self.sources)
        return list(itertools.accumulate(extents, initial=0))


@dataclass(frozen=True)
class ExpandMap(IndexMap):
    """The source is broadcast to the result's shape."""


@dataclass(frozen=True)
class TileMap(IndexMap):
    """Each index is reduced modulo the source's extent."""


def _normalize_axis(axis: int, axis_count: int) -> int:
    """Unlike `axis % axis_count`, this raises IndexError for an axis that is out of range."""
    return range(axis_count)[axis]


def _decode_reshape(node: Node, result: Value) -> ReshapeMap:
    source = node.inputs[0]
    if node.op not in ("Squeeze", "Unsqueeze") or source.info.shape is None:
        return ReshapeMap(source, result)
    axes = get_static_argument(node, 1, "axes") or ()
    axis_count = get_rank(source) + (len(axes) if node.op == "Unsqueeze" else 0)
    return ReshapeMap(source, result, tuple(sorted(_normalize_axis(a, axis_count) for a in axes)))


def _decode_transpose(node: Node, result: Value) -> TransposeMap:
    axes = list(range(get_rank(node.inputs[0])))
    permutation = tuple(node.attrs.get("perm", reversed(axes)))
    if sorted(permutation) != axes:
        raise ValueError(f"perm {permutation} is not a permutation of {len(axes)} axes")
    return TransposeMap(node.inputs[0], result, permutation)


def _clamp_bound(bound: Dim, extent: Dim) -> Dim | None:
    """Return a Slice bound as an index from 0 to `extent`, or None if its sign is unknown."""
    if isinstance(bound, int) and abs(bound) >= _OPEN_BOUND:
        return extent if bound > 0 else 0
    if get_dim_lower_bound(bound) >= 0:
        return make_min_dim(bound, extent)
    return make_max_dim(extent + bound, 0) if get_dim_lower_bound(-bound) > 0 else None


def _clamp_range(start: Dim, stop: Dim, step: int, extent: Dim) -> AxisRange | None:
    if isinstance(extent, int) and isinstance(start, int) and isinstance(stop, int):
        # With a negative step and `start < -extent`, ONNX takes element 0 and Python does not.
        return AxisRange(*slice(max(start, -extent), stop, step).indices(extent))
    first = _clamp_bound(start, extent)
    last = _clamp_bound(stop, extent)
    return None if first is None or last is None or step < 0 else AxisRange(first, last, step)


def _decode_slice(node: Node, result: Value) -> SliceMap | None:
    starts = get_int_argument(node, 1, "starts")
    stops = get_int_argument(node, 2, "ends")
    axes = get_static_argument(node, 3, "axes")
    steps = get_static_argument(node, 4, "steps")
    if starts is None or stops is None or axes is None or steps is None:
        return None
    extents = get_known_shape(node.inputs[0])
    bounds = zip(axes or range(len(starts)), starts, stops, steps or [1] * len(starts), strict=True)
    ranges = {
        _normalize_axis(axis, len(extents)): _clamp_range(start, stop, step, extents[axis])
        for axis, start, stop, step in bounds
    }
    return SliceMap(node.inputs[0], result, ranges)


def _decode_axis(node: Node) -> int:
    return _normalize_axis(node.attrs.get("axis", 0), get_rank(node.inputs[0]))


def _decode_split(node: Node, result: Value) -> SliceMap | None:
    """Unlike the other maps, this needs the shapes of the node's outputs."""
    if node.schema_error or any(
        get_rank(value) != get_rank(node.inputs[0]) for value in node.outputs
    ):
        return None
    axis = _decode_axis(node)
    start = sum(
        get_known_shape(value)[axis] for value in node.outputs[: node.outputs.index(result)]
    )
    return SliceMap(
        node.inputs[0], result, {axis: AxisRange(start, start + get_known_shape(result)[axis])}
    )


def _decode_gather(node: Node, result: Value) -> GatherMap:
    return GatherMap(node.inputs[0], result, _decode_axis(node), node.inputs[1])


def _decode_pad(node: Node, result: Value) -> PadMap | None:
    pads = get_int_argument(node, 1, "pads")
    axes = get_static_argument(node, 3, "axes")
    if pads is None or axes is None:
        return None
    amounts: list[tuple[Dim, Dim]] = [(0, 0)] * get_rank(node.inputs[0])
    for index, axis in enumerate(axes or range(len(amounts))):
        amounts[axis] = pads[index], pads[index + len(pads) // 2]
    mode = node.attrs.get("mode", "constant")
    return PadMap(node.inputs[0], result, amounts, mode, get_optional_input(node, 2))


def _decode_concat(node: Node, result: Value) -> ConcatMap | None:
    sources = tuple(value for value in node.inputs if value.name)
    if any(source.info.shape is None for source in sources):
        return None
    return ConcatMap(sources[0], result, _decode_axis(node), sources)


_RESHAPE_OP_TYPES = get_op_types(Trait.RESHAPE)
_DECODERS: dict[str, Callable[[Node, Value], IndexMap | None]] = {
    **dict.fromkeys(_RESHAPE_OP_TYPES, _decode_reshape),
    "Concat": _decode_concat,
    "Expand": lambda node, result: ExpandMap(node.inputs[0], result),
    "Gather": _decode_gather,
    "Pad": _decode_pad,
    "Slice": _decode_slice,
    "Split": _decode_split,
    "Tile": lambda node, result: TileMap(node.inputs[0], result),
    "Transpose": _decode_transpose,
}


def get_index_map(node: Node | None, result: Value | None = None) -> IndexMap | None:
    """Return the map to the output `result` of `node`, by default its first. It is cached.

    Returns None if `node` is no layout operator, if its parameters are unknown, or if it is no
    reshape and the rank of a source is unknown.
    """
    op_type = get_op_type(node)
    if node is None or op_type not in _DECODERS:
        return None
    result = result or node.outputs[0]
    if result not in node.index_maps:
        is_decodable = node.inputs[0].info.shape is not None or op_type in _RESHAPE_OP_TYPES
        node.index_maps[result] = _DECODERS[op_type](node, result) if is_decodable else None
    index_map: IndexMap | None = node.index_maps[result]
    return index_map


def is_view(node: Node) -> bool:
    """Whether the result of `node` holds every element of its source exactly once."""
    match get_index_map(node):
        case ReshapeMap() | TransposeMap():
            return True
        case GatherMap(source, _, axis, indices):
            return get_known_shape(source)[axis] == 1 and get_elements(indices) in ([0], [-1])
        case SliceMap(source, _, ranges) if node.op == "Slice":
            return all(
                ranges[axis] == AxisRange(0, get_known_shape(source)[axis]) for axis in ranges
            )
    return False
