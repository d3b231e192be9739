"""Chooses signal lengths at which a frame count or a length comparison changes its result."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...graph.inputs import InputSpec, filter_input_shapes
from ...graph.ir import Node, Value, get_constant
from ...graph.shape_inference.propagation import infer_shapes
from ...profiles import Profile
from ..graph_diff.model_index import iterate_inferred_nodes
from ..graph_diff.regions import GraphDiff
from ..operators import COMPARISON_OPERATORS
from .generator import Case, InputGenerator, Shapes

_MAX_BOUNDARIES = 4
_THRESHOLD_OPERATORS = {*COMPARISON_OPERATORS, "Min", "Max"}


@dataclass(frozen=True)
class _Boundary:
    length: int
    """A signal length that gives another result than `length - 1` or `length + 1`."""
    period: int
    """The distance to the next such length, or 0 for a single threshold."""

    def get_first_from(self, minimum: int) -> int:
        return minimum + (self.length - minimum) % self.period if self.period else self.length


def _get_integer(value: Value) -> int | None:
    """Return the content of a one-element integer-valued tensor, if inference knows it."""
    array = get_constant(value) if value.info.elements is None else value.info.elements
    if array is None or array.size != 1 or not isinstance(item := array.item(), int | float):
        return None
    return int(item) if float(item).is_integer() else None


def _get_extent(value: Value, axis: int) -> int | None:
    shape = value.info.shape or ()
    extent = shape[axis] if -len(shape) <= axis < len(shape) else None
    return extent if isinstance(extent, int) else None


def _find_node_boundaries(node: Node, length: int, is_varying: list[bool]) -> Iterator[_Boundary]:
    """Assume that the operand of `node` is the signal `length` plus a constant."""
    operand = offset = period = None
    if node.op == "STFT":
        period = _get_integer(node.inputs[1])
        operand = _get_extent(node.inputs[0], 1)
        offset = _get_integer(node.inputs[3]) if node.inputs[3:] else None
        offset = offset or _get_extent(node.inputs[-1], 0)
    elif node.op == "Conv":
        period = node.attrs.get("strides", [1])[-1]
        operand = _get_extent(node.inputs[0], -1)
        offset = (_get_extent(node.inputs[1], -1) or 0) - sum(node.attrs.get("pads", ()))
    elif node.op in ("Div", "Mod") and is_varying == [True, False]:
        period = _get_integer(node.inputs[1])
        operand = _get_integer(node.inputs[0])
    elif node.op == "Range":
        period = _get_integer(node.inputs[2])
        operand = _get_integer(node.inputs[1])
    elif node.op in _THRESHOLD_OPERATORS and sorted(is_varying) == [False, True]:
        operand, threshold = (_get_integer(node.inputs[is_varying.index(x)]) for x in (True, False))
        if operand is not None and threshold is not None:
            yield _Boundary(length + threshold - operand, 0)
    if period and period > 1:
        yield _Boundary(0, period)
        if operand is not None:
            yield _Boundary((length + (offset or 0) - operand) % period, period)


def _find_boundaries(diff: GraphDiff, shapes: Shapes, length: int) -> list[_Boundary]:
    """Only the original is searched: a shifted boundary also differs at the original one."""
    index = diff.original
    rewritten = {node.output[0] for region in diff.regions for node in region.original_nodes}
    scope = infer_shapes(index.model, filter_input_shapes(index.model.proto, shapes))
    boundaries: list[_Boundary] = []
    for node in iterate_inferred_nodes(scope):
        name = node.outputs[0].name if node.outputs else ""
        is_sample_scale = node.op == "Div" and name in index.data_values and index.is_float(name)
        if name in rewritten and not is_sample_scale:
            is_varying = [value.name in index.runtime_values for value in node.inputs]
            boundaries += _find_node_boundaries(node, length, is_varying)
    return boundaries


def _select_lengths(boundaries: list[_Boundary], minimum: int, maximum: int) -> list[int]:
    """Return the shortest lengths in [`minimum`, `maximum`] at and next to each boundary."""
    centers = dict.fromkeys(boundary.get_first_from(minimum + 1) for boundary in boundaries)
    reachable = [center for center in centers if minimum - 1 <= center <= maximum + 1]
    lengths = {center + step for center in reachable[:_MAX_BOUNDARIES] for step in (-1, 0, 1)}
    return sorted(length for length in lengths if minimum <= length <= maximum)


def make_boundary_cases(
    diff: GraphDiff, generator: InputGenerator, profile: Profile, guessed: list[InputSpec]
) -> Iterator[Case]:
    """Yield noise with its sample axis, or else its length inputs, at each boundary length.

    The shapes of the `guessed` inputs are not limited by `profile`.
    """
    shapes = generator.get_shapes(profile, "min")
    max_shapes = generator.get_shapes(profile, "max")
    if not shapes.get(main_name := generator.get_main_input(max_shapes)):
        return
    maximum = max(max_shapes[main_name])
    axis = max_shapes[main_name].index(maximum)
    minimum = shapes[main_name][axis]
    is_guessed = any(
        x.name == main_name and not (x.shape and isinstance(x.shape[axis], int)) for x in guessed
    )
    if is_guessed or minimum < maximum:
        boundaries = _find_boundaries(diff, shapes, minimum)
        for length in _select_lengths(boundaries, minimum, 4 * maximum if is_guessed else maximum):
            # An axis with the same range as the sample axis, such as that of a mask, follows it.
            resized = {}
            for name, shape in shapes.items():
                bounds = zip(shape, max_shapes[name], strict=True)
                resized[name] = tuple(length if x == (minimum, maximum) else x[0] for x in bounds)
            yield generator.make_case(resized)
    elif generator.has_length_input(shapes):
        boundaries = _find_boundaries(diff, shapes, minimum)
        for length in _select_lengths(boundaries, maximum // 2, maximum):
            yield generator.make_case(shapes, length=length)
