"""Applies standard operators to complex tensors, by emitting them on the two real parts."""

import math
from collections.abc import Callable, Sequence

from ...graph.index_map import SliceMap, get_index_map
from ...graph.ir import Node, Value, get_op_type
from ...graph.labeled_value import PART, LabeledValue
from ...graph.op_traits import Trait, get_op_types
from ..errors import UnsupportedNodeError
from ..lowering.emitter import Emitter, get_batch_labels

PARTWISE_OP_TYPES = get_op_types(Trait.LAYOUT | Trait.GATHER) - {"Identity", "Split"} | {
    *"CumSum Neg ReduceMean ReduceSum Where".split()
}
"""The operators that treat the real and the imaginary parts alike and independently."""
_DATA_INPUTS = {"Concat": slice(None), "Pad": slice(0, 3, 2), "Where": slice(1, 3)}


def emit_part(emitter: Emitter, data: LabeledValue, part: int) -> LabeledValue:
    """Emit the real (0) or the imaginary (1) `part` of `data`, which may be real."""
    data = emitter.slice_axis(emitter.join_parts([data]) if part else data, PART, part, part + 1)
    return LabeledValue.from_axis_indices(emitter.arrange_value(data, get_batch_labels(data)))


def _emit_parts(emitter: Emitter, data: LabeledValue) -> list[Value]:
    return [emit_part(emitter, data, part).value for part in range(2)]


def _join_values(emitter: Emitter, parts: Sequence[Value]) -> LabeledValue:
    return emitter.join_parts(list(map(LabeledValue.from_axis_indices, parts)))


def emit_partwise(
    emitter: Emitter, node: Node, get_operand: Callable[[Value], LabeledValue]
) -> LabeledValue:
    """Emit `node`, which has one of PARTWISE_OP_TYPES, once for each part of its data inputs."""
    data_inputs = filter(lambda x: x.name, node.inputs[_DATA_INPUTS.get(node.op, slice(1))])
    parts = {value: _emit_parts(emitter, get_operand(value)) for value in data_inputs}
    results = []
    for part in range(2):
        inputs = (parts[value][part] if value in parts else value for value in node.inputs)
        results.append(emitter.emit_op(get_op_type(node), *inputs, **node.attrs))
    if results[0].info.shape is None:
        raise UnsupportedNodeError(node, "has a complex result of unknown rank", "fix its rank")
    # Inference gives an extent that it cannot derive a new symbol in each part.
    real = LabeledValue.from_axis_indices(results[0])
    results[1].info.shape = real.shape
    return _join_values(emitter, results)


def emit_split_output(
    emitter: Emitter, node: Node, data: LabeledValue, output: Value
) -> LabeledValue:
    """Emit one `output` of a Split, whose values have been inferred as if they were real."""
    if not isinstance(split := get_index_map(node, output), SliceMap):
        raise UnsupportedNodeError(node, "splits a complex tensor at unknown indices", "fix them")
    for axis, span in split.ranges.items():
        assert span is not None
        data = emitter.slice_axis(data, axis, span.start, span.stop)
    return data


def emit_quotient(emitter: Emitter, dividend: LabeledValue, divisor: LabeledValue) -> LabeledValue:
    """The divisor is normalized first, so that its square neither overflows nor underflows."""
    emit = emitter.emit_op
    a, b = _emit_parts(emitter, dividend)
    c, d = _emit_parts(emitter, divisor)
    scale = emit("Max", emit("Abs", c), emit("Abs", d))
    c, d = (emit("Div", part, scale) for part in (c, d))
    norm = emit("Mul", emit("Add", emit("Mul", c, c), emit("Mul", d, d)), scale)
    real = emit("Add", emit("Mul", a, c), emit("Mul", b, d))
    imaginary = emit("Sub", emit("Mul", b, c), emit("Mul", a, d))
    return _join_values(emitter, [emit("Div", part, norm) for part in (real, imaginary)])


def emit_exponential(emitter: Emitter, data: LabeledValue) -> LabeledValue:
    real, imaginary = _emit_parts(emitter, data)
    magnitude = emitter.emit_op("Exp", real)
    phasor = (emitter.emit_op(op_type, imaginary) for op_type in ("Cos", "Sin"))
    return _join_values(emitter, [emitter.emit_op("Mul", magnitude, part) for part in phasor])


def emit_angle(emitter: Emitter, data: LabeledValue) -> LabeledValue:
    """The angle of zero is 0, and that of a negative real number is pi."""
    emit = emitter.emit_op
    real, imaginary = _emit_parts(emitter, data)
    ratio = emit("Div", imaginary, emit("Abs", real))
    angle = emit("Where", emit("Equal", imaginary, 0.0), imaginary, emit("Atan", ratio))
    upper = emit("Sub", math.pi, angle)
    mirrored = emit("Where", emit("Less", imaginary, 0.0), emit("Sub", -math.pi, angle), upper)
    return LabeledValue.from_axis_indices(emit("Where", emit("Less", real, 0.0), mirrored, angle))
