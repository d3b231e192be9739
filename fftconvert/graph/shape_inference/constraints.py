"""The constraints that operators place on their input shapes.

A check takes a node and the shapes of its inputs, and yields a description of each violated
constraint. It reports only violations that hold for all input shapes of the model.
"""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from ..convolution import get_sliding_axes
from ..dims import (
    Dim,
    Shape,
    get_dim_lower_bound,
    is_always_unequal,
    multiply_dims,
    to_static_shape,
)
from ..einsum import parse_subscripts
from ..index_map import PadMap, get_index_map
from ..ir import (
    Node,
    get_elements,
    get_int_argument,
    get_op_type,
    get_producer,
    get_static_argument,
    peek_constant,
)
from ..op_traits import Trait, get_op_types
from ..protos import format_shape, iterate_subgraphs, qualify_op_type
from .layout_rules import get_reshape_target

_SCHEMA_EXEMPT = get_op_types(Trait.SPECTRAL) | {"Dropout", "OneHot", "Range"}
"""Operators whose `schema_error` is ignored: the pattern matchers validate transforms, and runtimes
accept the shape `[1]` where the schemas of the others require a scalar."""


def _check_equal(subject: str, a: Dim, b: Dim) -> Iterator[str]:
    if is_always_unequal(a, b):
        values = f"are {a} and {b}" if to_static_shape((a, b)) else "differ for every input shape"
        yield f"{subject} must be equal, but {values}"


def _check_shape(subject: str, dims: Shape, expected: Shape) -> Iterator[str]:
    if len(dims) != len(expected) or any(map(is_always_unequal, dims, expected)):
        yield f"{subject} must have the shape {format_shape(expected)}"


def _check_broadcast_dims(subject: str, dims: Sequence[Dim]) -> Iterator[str]:
    non_unit_dims = [dim for dim in dict.fromkeys(dims) if is_always_unequal(dim, 1)]
    for a, b in itertools.combinations(non_unit_dims, 2):
        yield from _check_equal(subject, a, b)


def _check_broadcast(node: Node, *shapes: Shape) -> Iterator[str]:
    if len(set(shapes)) > 1:
        columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
        for offset, column in enumerate(columns, 1):
            yield from _check_broadcast_dims(f"the broadcast extents of axis {-offset}", column)


def _check_unidirectional_broadcast(node: Node, target: Shape, *shapes: Shape) -> Iterator[str]:
    for dims in shapes:
        pairs = zip(reversed(dims), reversed(target), strict=False)
        if len(dims) > len(target) or any(
            is_always_unequal(dim, 1) and is_always_unequal(dim, extent) for dim, extent in pairs
        ):
            yield f"{format_shape(dims)} does not broadcast to {format_shape(target)}"


def _check_expand(node: Node, data: Shape, *_: Shape) -> Iterator[str]:
    return _check_broadcast(node, data, tuple(get_elements(node.inputs[1]) or ()))


def _check_product(node: Node, *shapes: Shape) -> Iterator[str]:
    """Check a MatMul, a Gemm or an Einsum. Only Einsum broadcasts a summed axis."""
    ranks = [len(dims) for dims in (shapes if node.op == "Einsum" else shapes[:2])]
    if (subscripts := parse_subscripts(node, ranks)) is None:
        if node.op == "Einsum":  # The ranks that Gemm accepts depend on the opset.
            yield f"the equation '{node.attrs['equation']}' does not fit the ranks {ranks}"
        return
    extents: dict[int, list[Dim]] = defaultdict(list)
    for labels, dims in zip(subscripts[:-1], shapes, strict=False):
        for label, dim in zip(labels, dims, strict=True):
            extents[label].append(dim)
    for label, column in extents.items():
        subject = f"the extents of a {'batch' if label in subscripts[-1] else 'summed'} axis"
        if label in subscripts[-1] or node.op == "Einsum":
            yield from _check_broadcast_dims(subject, column)
        else:
            yield from _check_equal(subject, column[0], column[-1])
    if node.op == "Gemm" and (result := node.outputs[0].info.shape) is not None:
        yield from _check_unidirectional_broadcast(node, result, *shapes[2:])


def _check_convolution(node: Node, data: Shape, weights: Shape, *bias: Shape) -> Iterator[str]:
    if len(data) != len(weights) or len(data) < 3:
        yield "the input and the weights must have the same rank, of at least 3"
    input_channels, output_channels = weights[0], weights[1] * node.attrs.get("group", 1)
    if node.op == "Conv":
        input_channels, output_channels = output_channels, input_channels
    if node.op == "Conv" and "SAME" not in node.attrs.get("auto_pad", ""):
        axes = get_sliding_axes(node, len(data) - 2)
        for extent, kernel_size, axis in zip(data[2:], weights[2:], axes, strict=True):
            if get_dim_lower_bound(axis.get_min_extent(kernel_size) - extent) > 0:
                yield "the kernel is larger than the padded input"
    if bias:
        yield from _check_shape("the bias", bias[0], (output_channels,))
    yield from _check_equal("the channel counts of input and weights", data[1], input_channels)


def _check_channel_parameters(node: Node, data: Shape, *parameters: Shape) -> Iterator[str]:
    for dims in parameters:
        yield from _check_equal("the channel counts of input and parameters", data[1], dims[0])


def _check_recurrent(node: Node, data: Shape, weights: Shape, *_: Shape) -> Iterator[str]:
    return _check_equal("the input sizes of the sequence and the weights", data[-1], weights[-1])


def _check_concat(node: Node, first: Shape, *others: Shape) -> Iterator[str]:
    for dims in others:
        for axis, (a, b) in enumerate(zip(first, dims, strict=True)):
            if axis != range(len(first))[node.attrs["axis"]]:
                yield from _check_equal(f"the extents of axis {axis}", a, b)


def _check_reshape(node: Node, data: Shape, *_: Shape) -> Iterator[str]:
    if (target := get_reshape_target(node)) is None:
        return
    # A symbolic extent on both sides cancels, so the rest can be compared as integers.
    shared = Counter(target) & Counter(dim for dim in data if not isinstance(dim, int))
    input_count, output_count = (
        multiply_dims((Counter(dims) - shared - Counter([-1])).elements())
        for dims in (data, target)
    )
    if -1 in target:
        counts = to_static_shape([input_count, output_count])
        is_violated = counts is not None and counts[1] > 0 and counts[0] % counts[1] != 0
    else:
        # A dynamic extent of the target can be 0 or -1, which Reshape treats specially.
        is_literal = all(
            isinstance(dim, int) or get_dim_lower_bound(dim) > 0 or dim in data for dim in target
        )
        is_violated = is_literal and is_always_unequal(input_count, output_count)
    if is_violated:
        yield f"the element count does not fit {format_shape(target)}"


def _check_squeeze(node: Node, data: Shape, *_: Shape) -> Iterator[str]:
    for axis in get_static_argument(node, 1, "axes") or ():
        if is_always_unequal(data[axis], 1):
            yield f"axis {axis} must have extent 1"


def _check_split(node: Node, data: Shape, *_: Shape) -> Iterator[str]:
    if sizes := get_static_argument(node, 1, "split"):
        subject = "the extent of the split axis and the sum of the sizes"
        yield from _check_equal(subject, data[node.attrs.get("axis", 0)], sum(sizes))


def _check_gather(node: Node, data: Shape, *_: Shape) -> Iterator[str]:
    extent = data[node.attrs.get("axis", 0)]
    indices = get_elements(node.inputs[1]) or []
    # Only a stored table is read: computing one would slow down every conversion.
    is_stored = get_op_type(get_producer(node.inputs[1])) in ("", "Constant")
    if not indices and is_stored and (table := peek_constant(node.inputs[1])) is not None:
        indices = [int(table.min()), int(table.max())]
    for index in indices:
        if isinstance(index, int) and isinstance(extent, int) and not -extent <= index < extent:
            yield f"index {index} is out of range for an axis of extent {extent}"


def _check_scatter_nd(node: Node, data: Shape, indices: Shape, updates: Shape) -> Iterator[str]:
    if isinstance(index_length := indices[-1], int):
        yield from _check_shape("the updates", updates, (*indices[:-1], *data[index_length:]))


def _check_elements(node: Node, data: Shape, indices: Shape, *updates: Shape) -> Iterator[str]:
    if len(data) != len(indices):
        yield "the data and the indices must have the same rank"
    if updates:
        yield from _check_shape("the updates", updates[0], indices)


def _check_axis(node: Node, data: Shape) -> Iterator[str]:
    max_axis = len(data) if node.op == "Flatten" else len(data) - 1
    if not -len(data) <= (axis := node.attrs.get("axis", 0)) <= max_axis:
        yield f"axis {axis} is out of range"


def _check_transpose(node: Node, data: Shape) -> Iterator[str]:
    if node.is_malformed:
        yield f"perm is not a permutation of {len(data)} axes"


def _check_pad(node: Node, data: Shape, *_: Shape) -> Iterator[str]:
    axes = get_int_argument(node, 3, "axes")
    amounts = get_int_argument(node, 1, "pads")
    if axes is not None and amounts is not None and len(amounts) != 2 * len(axes or data):
        yield f"pads must have {2 * len(axes or data)} elements"
    index_map = get_index_map(node)
    for axis, pads in enumerate(index_map.amounts if isinstance(index_map, PadMap) else ()):
        if get_dim_lower_bound(-(data[axis] + sum(pads))) > 0:
            yield f"the negative pads exceed the extent of axis {axis}"


_CHECKS: dict[str, Callable[..., Iterator[str]]] = {
    **dict.fromkeys(get_op_types(Trait.ELEMENTWISE | Trait.COMPLEX_PRODUCT), _check_broadcast),
    **dict.fromkeys(
        ("LayerNormalization", "RMSNormalization", "PRelu"), _check_unidirectional_broadcast
    ),
    **dict.fromkeys(get_op_types(Trait.MATRIX_PRODUCT), _check_product),
    **dict.fromkeys(get_op_types(Trait.CONVOLUTION), _check_convolution),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _check_channel_parameters),
    **dict.fromkeys(get_op_types(Trait.RECURRENT), _check_recurrent),
    **dict.fromkeys(("GatherElements", "ScatterElements"), _check_elements),
    "Concat": _check_concat,
    "Expand": _check_expand,
    "Gather": _check_gather,
    "Reshape": _check_reshape,
    "ScatterND": _check_scatter_nd,
    **dict.fromkeys(("Flatten", "Softmax"), _check_axis),
    "Pad": _check_pad,
    "Split": _check_split,
    "Squeeze": _check_squeeze,
    "Transpose": _check_transpose,
}


def find_violated_constraint(node: Node) -> str | None:
    """Return a constraint of `node` that its input shapes always violate, if there is one."""
    infos = [value.info for value in node.inputs if value.name]
    shapes = [info.shape for info in infos if info.shape is not None]
    if len(shapes) < len(infos) or any(iterate_subgraphs(node.proto)):
        return None
    op_type = qualify_op_type(node.domain, node.op)  # A malformed node is checked too.
    if check := _CHECKS.get(op_type):
        # `schema_error` reports an invalid rank or axis.
        with contextlib.suppress(ArithmeticError, LookupError, ValueError):
            if error := next(check(node, *shapes), None):
                return error
    is_exempt = op_type in _SCHEMA_EXEMPT or not all(info.dtype for info in infos)
    return None if is_exempt else node.schema_error
