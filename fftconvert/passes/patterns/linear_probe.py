"""Evaluates a subgraph that is linear in its sources on test rows, whatever its operators.

The batch axes are never materialized. An operator that could treat two rows differently ends the
evaluation, so the result holds for every batch shape.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...graph.dims import to_static_shape
from ...graph.dtypes import FLOAT_DTYPES
from ...graph.einsum import get_product_subscripts
from ...graph.index_map import (
    ConcatMap,
    ExpandMap,
    GatherMap,
    ReshapeMap,
    SliceMap,
    TransposeMap,
    get_index_map,
)
from ...graph.ir import (
    Array,
    Node,
    Value,
    get_constant,
    get_dtype,
    get_known_shape,
    get_op_type,
    get_optional_input,
    get_producer,
    get_shape,
)
from ...graph.op_traits import Trait, get_op_types
from .operands import get_uniform_value

PRODUCT_OP_TYPES = get_op_types(Trait.MATRIX_PRODUCT)
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
LINEAR_OP_TYPES = (
    get_op_types(Trait.LAYOUT | Trait.SCATTER) | PRODUCT_OP_TYPES | {*_ARITHMETIC, "Neg"}
)


@dataclass(frozen=True)
class Probe:
    """The content of a value for each test row."""

    array: Array
    """A first axis of test rows, then the value's axes with the extents that one row has."""
    batch_labels: tuple[int | None, ...]
    """For each batch axis of the value, its rank among the batch axes of the source. Else None."""

    @property
    def batch_rank(self) -> int | None:
        """The count of the batch axes, if they come first and are in their original order."""
        labels = [label for label in self.batch_labels if label is not None]
        return len(labels) if list(self.batch_labels[: len(labels)]) == sorted(labels) else None


class _UnsupportedError(Exception):
    """A node is not linear, or may not treat all rows alike."""


def _require[T](value: T | None) -> T:
    if value is None or value is False:
        raise _UnsupportedError
    return value


def is_zero(value: Value) -> bool:
    while node := get_producer(value, "Slice", "Transpose"):
        value = node.inputs[0]
    return get_uniform_value(value) == 0


def list_data_inputs(node: Node) -> list[Value]:
    """Return the floating-point inputs of `node` that are neither constant nor zero."""
    inputs = (x for x in node.inputs if x.name and get_dtype(x) in FLOAT_DTYPES)
    return [value for value in inputs if not (value.info.is_constant or is_zero(value))]


def _reshape_probe(probe: Probe, reshape: ReshapeMap) -> Probe:
    shape = get_known_shape(reshape.result)
    axes = reshape.unit_axes
    if axes and len(shape) > len(probe.batch_labels):
        old_labels = iter(probe.batch_labels)
        labels = tuple(None if axis in axes else next(old_labels) for axis in range(len(shape)))
        return Probe(np.expand_dims(probe.array, [axis + 1 for axis in axes]), labels)
    if axes and all(probe.batch_labels[axis] is None for axis in axes):
        labels = tuple(x for axis, x in enumerate(probe.batch_labels) if axis not in axes)
        return Probe(probe.array.squeeze(tuple(axis + 1 for axis in axes)), labels)
    _require(probe.batch_rank)
    size = probe.array[0].size
    extents: list[int] = []
    for dim in reversed(shape):
        if not isinstance(dim, int) or size == 1 or dim < 1 or size % dim:
            break
        extents.insert(0, dim)
        size //= dim
    # The rest of a row is merged with the batch, as in the input of a Gemm.
    batch_rank = len(shape) - len(extents)
    _require(batch_rank > 0 or size == 1)
    batch_extents = [*[1] * batch_rank, size][1:]
    array = probe.array.reshape(-1, *batch_extents, *extents)
    return Probe(array, (*range(batch_rank), *[None] * len(extents)))


def _take_indices(probe: Probe, axis: int, indices: Array) -> Probe:
    labels = probe.batch_labels
    _require(labels[axis] is None)
    labels = (*labels[:axis], *[None] * indices.ndim, *labels[axis + 1 :])
    return Probe(probe.array.take(indices, axis + 1), labels)


def _evaluate_layout(node: Node, output: Value, probes: Mapping[Value, Probe]) -> Probe:
    index_map = _require(get_index_map(node, output))
    probe = _require(probes.get(index_map.source))
    match index_map:
        case ReshapeMap():
            return _reshape_probe(probe, index_map)
        case TransposeMap(permutation=permutation):
            array = probe.array.transpose(0, *(axis + 1 for axis in permutation))
            return Probe(array, index_map.permute(probe.batch_labels))
        case GatherMap(axis=axis, indices=indices):
            return _take_indices(probe, axis, _require(get_constant(indices)))
        case SliceMap(ranges=ranges):
            for axis, span in ranges.items():
                span = _require(span)
                if (span.start, span.stop, span.step) != (
                    0,
                    get_known_shape(node.inputs[0])[axis],
                    1,
                ):
                    bounds = _require(to_static_shape((span.start, span.stop, span.step)))
                    probe = _take_indices(probe, axis, np.array(range(*bounds), int))
            return probe
        case ConcatMap(axis=axis, sources=sources):
            parts = [_require(probes.get(source)) for source in sources]
            _require(probe.batch_labels[axis] is None)
            _require(all(part.batch_labels == probe.batch_labels for part in parts))
            return replace(probe, array=np.concatenate([part.array for part in parts], axis + 1))
        case ExpandMap() if get_shape(output) == get_shape(index_map.source):
            return probe
    raise _UnsupportedError


def _get_scattered_indices(node: Node) -> tuple[int, Array]:
    """Return the one axis that `node` indexes, and its constant indices."""
    data, indices, updates = node.inputs
    if node.op == "ScatterND":
        rows = _require(get_constant(indices))
        _require(rows.shape[1:] == (1,))
        return 0, rows[:, 0]
    # An assignment to one index exports as a ScatterElements with that index in every row.
    shape = list(get_known_shape(data))
    shape[axis := range(len(shape))[node.attrs.get("axis", 0)]] = 1
    index = get_uniform_value(indices)
    if not isinstance(index, float) or get_shape(updates) != tuple(shape):
        raise _UnsupportedError
    return axis, np.array([int(index)])


def _evaluate_scatter(node: Node, probes: Mapping[Value, Probe]) -> Probe:
    data, _, updates = node.inputs
    probe = _require(probes.get(updates))
    axis, indices = _get_scattered_indices(node)
    reduction = node.attrs.get("reduction", "none")
    _require(probe.batch_labels[axis] is None and reduction in ("none", "add"))
    if is_zero(data):
        shape = list(probe.array.shape)
        (shape[axis + 1],) = _require(to_static_shape([get_known_shape(data)[axis]]))
        array = np.zeros(shape)
    else:
        _require(_require(probes.get(data)).batch_labels == probe.batch_labels)
        array = probes[data].array.copy()
    selection: tuple[slice | Array, ...] = (*[slice(None)] * (axis + 1), indices)
    if reduction == "none":
        array[selection] = 0
    np.add.at(array, selection, probe.array)
    return replace(probe, array=array)


def _evaluate_arithmetic(node: Node, probes: Mapping[Value, Probe]) -> Probe:
    reached = [value for value in node.inputs if value in probes]
    labels = probes[reached[0]].batch_labels
    is_sum = node.op in ("Add", "Sub")
    _require(is_sum or (len(reached) == 1 and (node.op == "Mul" or reached[0] is node.inputs[0])))
    _require(all(probes[value].batch_labels == labels for value in reached))
    _require(all(get_shape(value) == get_shape(node.outputs[0]) for value in reached))

    def read_operand(value: Value) -> Array:
        if value in probes:
            return probes[value].array
        if is_sum:
            return np.zeros(()) * _require(is_zero(value))
        array = _require(get_constant(value))
        axes = zip(array.shape[::-1], labels[::-1], strict=False)
        _require(all(extent == 1 or label is None for extent, label in axes))
        return array

    return Probe(_ARITHMETIC[node.op](*map(read_operand, node.inputs)), labels)


def _evaluate_product(node: Node, probes: Mapping[Value, Probe]) -> Probe:
    *operand_axes, result_axes = _require(get_product_subscripts(node))
    index = int(node.inputs[1] in probes)
    probe = _require(probes.get(node.inputs[index]))
    weights = _require(get_constant(node.inputs[1 - index]))
    _require((bias := get_optional_input(node, 2)) is None or is_zero(bias))
    labels = dict(zip(operand_axes[index], probe.batch_labels, strict=True))
    extents = dict(zip(operand_axes[1 - index], weights.shape, strict=True))
    batch_axes = [axis for axis, label in labels.items() if label is not None]
    _require(all(axis in result_axes and extents.get(axis, 1) == 1 for axis in batch_axes))
    numbers = {axis: number for number, axis in enumerate(labels | extents, 1)}
    data_axes, weight_axes, axes = (
        [numbers[axis] for axis in subscripts] for subscripts in (labels, extents, result_axes)
    )
    array = np.einsum(probe.array, [0, *data_axes], weights, weight_axes, [0, *axes], optimize=True)
    return Probe(array * node.attrs.get("alpha", 1), tuple(map(labels.get, result_axes)))


@np.errstate(all="ignore")
def evaluate_linear_node(node: Node, probes: Mapping[Value, Probe]) -> dict[Value, Probe]:
    """Return the probes of the outputs of `node`, or none if it is not linear in `probes`."""
    op_type = get_op_type(node)
    if op_type not in LINEAR_OP_TYPES or not any(value in probes for value in node.inputs):
        return {}
    if any(get_shape(value) is None for value in (*node.inputs, *node.outputs) if value.name):
        return {}
    try:
        if op_type == "Neg":
            result = replace(probe := probes[node.inputs[0]], array=-probe.array)
        elif op_type in get_op_types(Trait.SCATTER):
            result = _evaluate_scatter(node, probes)
        elif op_type in _ARITHMETIC:
            result = _evaluate_arithmetic(node, probes)
        elif op_type in PRODUCT_OP_TYPES:
            result = _evaluate_product(node, probes)
        else:
            return {output: _evaluate_layout(node, output, probes) for output in node.outputs}
    except (_UnsupportedError, IndexError):  # An index out of range is the runtime's to report.
        return {}
    return {node.outputs[0]: result}
