"""Rewrites the transforms of other operator domains as DFT and STFT nodes.

PyTorch's and TensorFlow's nodes exchange complex tensors, which get a last axis of 2 parts.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import TensorProto

from ...graph.dims import Dim, multiply_dims, to_static_shape
from ...graph.dtypes import FLOAT_DTYPES, has_index_dtype
from ...graph.foreign import get_foreign_name
from ...graph.ir import (
    Node,
    Scope,
    Value,
    ValueInfo,
    get_constant,
    get_dtype,
    get_elements,
    get_known_shape,
    get_op_type,
    get_optional_input,
    get_producer,
    get_shape,
)
from ...graph.labeled_value import PART, LabeledValue
from ...graph.node_parameters import get_scalar_input
from ...graph.scale import ONE, Scale, get_scalar_constant
from ...graph.shape_inference.propagation import infer_node
from ..analysis import ModelAnalysis
from ..errors import UnsupportedNodeError
from ..lowering.edits import Edit, emit_known_elements
from ..lowering.emitter import Emitter, get_batch_labels
from ..patterns.dft import require_shape, require_size
from . import complex_parts
from .complex_parts import PARTWISE_OP_TYPES, emit_part
from .standard_ops import broadcast_parts, copy_node_name, emit_dft_node

_FFT_NAME = re.compile(r"(?P<inverse>i?)(?P<kind>[rh]?)fft(?P<rank>[23n]?)d?")
_COMPLEX_SAFE_OPS = ("Identity", "Abs", "Mul", "Add", "Sub", "Div", "Exp")
"""The standard operators that are defined for complex tensors, besides layout operators."""
_BINARY_NAMES = ("complex", "mul", "add", "sub", "div")
_NORM_EXPONENTS = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}
"""By `norm`, the power of the length by which the forward transform divides."""


def _label_complex(value: Value) -> LabeledValue:
    return LabeledValue.from_labels(value, [*range(len(get_known_shape(value)) - 1), PART])


def _get_argument(node: Node, index: int) -> Value | None:
    """Return the input `index`, or None if it is omitted or an empty Optional (PyTorch's None)."""
    value = get_optional_input(node, index)
    return None if value is None or get_producer(value, "Optional") else value


def _require_integers(node: Node, index: int) -> list[Dim]:
    if (value := _get_argument(node, index)) is None:
        return []
    if (integers := get_elements(value)) is None:
        reason = f"reads '{value.name}' for its sizes or axes"
        raise UnsupportedNodeError(node, reason, "give it integers")
    return integers


def _require_axes(node: Node, index: int, default: range, rank: int) -> list[int]:
    """Return the input `index`, or else `default`, as distinct non-negative axes."""
    axes = to_static_shape(_require_integers(node, index) or default)
    is_in_range = axes and all(-rank <= axis < rank for axis in axes)
    if not axes or not is_in_range or len({axis % rank for axis in axes}) < len(axes):
        reason = f"has no valid constant axes for an input of rank {rank}"
        raise UnsupportedNodeError(node, reason, "export it with constant axes")
    return [axis % rank for axis in axes]


def _require_norm_exponent(node: Node) -> float:
    if (value := _get_argument(node, 3)) is None:
        return 0.0
    norm_node = get_producer(value)
    norm = norm_node.attrs.get("value_string") if norm_node else None
    if (array := None if norm else get_constant(value)) is not None and array.size == 1:
        norm = array.item()
    if norm not in _NORM_EXPONENTS:
        hint = f"it must be one of {', '.join(_NORM_EXPONENTS)}"
        raise UnsupportedNodeError(node, f"has an unknown norm {norm!r}", hint)
    return _NORM_EXPONENTS[norm]


def _require_lengths(
    node: Node, data: LabeledValue, suffix: str, *, is_c2r: bool
) -> dict[int, Dim]:
    """Return the length of each transformed axis, from torch.fft's or tf.signal's arguments.

    `suffix` follows "fft" in the operator's name: "", "2", "3" or "n".
    """
    rank = len(get_batch_labels(data))
    lengths = _require_integers(node, 1)
    axis_count = (len(lengths) or rank) if suffix == "n" else int(suffix or 1)
    axes = _require_axes(node, 2, range(-axis_count, 0), rank)
    if len(lengths) not in (0, len(axes)):
        reason = f"has {len(lengths)} lengths for {len(axes)} axes"
        raise UnsupportedNodeError(node, reason, "give one length for each axis")
    defaults = [data.get_extent(axis) for axis in axes]
    if is_c2r:
        defaults[-1] = (defaults[-1] - 1) * 2
    return {
        axis: require_size(node, "length", default if length == -1 else length)
        for axis, length, default in zip(axes, lengths or defaults, defaults, strict=True)
    }


def _emit_fft(
    emitter: Emitter, node: Node, data: LabeledValue, name: re.Match[str]
) -> LabeledValue:
    is_real = bool(name["kind"])
    is_hermitian = name["kind"] == "h"
    # hfft is an inverse real transform of the conjugate; ihfft is the conjugate of a forward one.
    is_inverse = bool(name["inverse"]) != is_hermitian
    lengths = _require_lengths(node, data, name["rank"], is_c2r=is_real and is_inverse)
    exponent = 1 - _require_norm_exponent(node) if name["inverse"] else _require_norm_exponent(node)
    if is_real and not is_inverse and PART in data.labels:
        reason = f"reads a complex tensor '{node.inputs[0].name}'"
        raise UnsupportedNodeError(node, reason, "it requires a real one")
    order = [*range(len(get_batch_labels(data))), PART]
    data = emitter.scale_tensor(data, conjugate=is_hermitian and PART in data.labels)
    value = emitter.arrange_value(data, order)
    axes = list(lengths)
    for index, axis in enumerate(axes if is_inverse else axes[::-1]):
        flags = {"inverse": is_inverse, "onesided": is_real and axis == axes[-1]}
        value = emit_dft_node(emitter, value, axis, lengths[axis], **flags)
        if index == 0:
            copy_node_name(value, node)
    power = is_inverse - exponent  # An inverse DFT node already divides by the length.
    scale = Scale.from_extent(multiply_dims(lengths.values())) ** power if power else ONE
    is_conjugated = is_hermitian and not is_inverse
    result = emitter.scale_tensor(_label_complex(value), scale, conjugate=is_conjugated)
    return emit_part(emitter, result, 0) if is_real and is_inverse else result


def _emit_fftshift(
    emitter: Emitter, node: Node, data: LabeledValue, *, is_inverse: bool
) -> LabeledValue:
    rank = len(get_batch_labels(data))
    for axis in _require_axes(node, 1, range(rank), rank):
        extent = data.get_extent(axis)
        middle = extent // 2 if is_inverse else extent - extent // 2
        halves = [emitter.slice_axis(data, axis, *span) for span in ((middle, extent), (0, middle))]
        data = emitter.concat_tensors(halves, axis)
    return data


def _emit_arithmetic(
    emitter: Emitter, node: Node, op_type: str, *operands: LabeledValue
) -> LabeledValue:
    if _get_argument(node, 2) is not None and (alpha := get_scalar_constant(node.inputs[2])) != 1:
        reason = f"has an alpha other than 1: {alpha}"
        raise UnsupportedNodeError(node, reason, "multiply the operand by it beforehand")
    are_complex = [PART in tensor.labels for tensor in operands]
    if not any(are_complex):
        return LabeledValue.from_axis_indices(
            emitter.emit_op(op_type, *(tensor.value for tensor in operands))
        )
    if op_type != "Mul":
        operands = tuple(emitter.join_parts([tensor]) for tensor in operands)
    values = [emitter.arrange_value(t, [*get_batch_labels(t), PART]) for t in operands]
    if op_type == "Mul" and all(are_complex):
        value = emitter.emit_op("ComplexMul", *values, domain="com.microsoft")
        return _label_complex(copy_node_name(value, node))
    return _label_complex(emitter.emit_op(op_type, *values))


def _emit_experimental(emitter: Emitter, node: Node, data: Value) -> Value:
    """Rewrite onnxruntime's pre-opset-17 nodes, whose real signal may lack the part axis."""
    rank = len(get_known_shape(data))
    onesided = int(node.attrs.get("onesided", node.op == "STFT"))
    if rank < 2 or node.attrs.get("signal_ndim", 1) != 1 or (rank > 3 and node.attrs.get("axis")):
        reason = f"has axes whose meaning changed between releases (input rank {rank})"
        raise UnsupportedNodeError(node, reason, "export with opset 17")
    data = emitter.emit_op("Unsqueeze", data, [-1]) if rank == 2 else data
    if node.op != "STFT":
        flags = {"inverse": node.op == "IDFT", "onesided": bool(onesided) and node.op != "IDFT"}
        return copy_node_name(
            emit_dft_node(emitter, data, 1, get_known_shape(data)[1], **flags), node
        )
    # The step is the last input in early releases, and the second input in later ones.
    is_step_second = (second_input := get_optional_input(node, 1)) is not None and has_index_dtype(
        second_input
    )
    step_index, window_index, length_index = (1, 2, 3) if is_step_second else (3, 1, 2)
    hop = emitter.emit_scalar(require_size(node, "step", get_scalar_input(node, step_index)))
    length = get_scalar_input(node, length_index)
    if (window := get_optional_input(node, window_index)) and not length:
        length = multiply_dims(require_shape(node, window))
    frame_length = emitter.emit_scalar(require_size(node, "frame length", length or None))
    value = emitter.emit_op("STFT", data, hop, window or Value(""), frame_length, onesided=onesided)
    return copy_node_name(value, node)


def _emit_stft_norm(emitter: Emitter, node: Node, data: LabeledValue) -> Value:
    """Rewrite onnxruntime-extensions' StftNorm: a power spectrogram with reflect padding."""
    length = require_size(node, "length", get_scalar_input(node, 1))
    hop = require_size(node, "step", get_scalar_input(node, 2))
    window = get_optional_input(node, 3)
    has_full_window = (
        window and get_shape(window) == (length,) and get_scalar_input(node, 4) == length
    )
    if not has_full_window or len(data.labels) != 2:
        hint = "give it [batch, samples], and a window and a frame of the transform's length"
        raise UnsupportedNodeError(node, "has inputs that its own kernel rejects", hint)
    padded = emitter.pad_axis(data, 1, length // 2, length // 2, "reflect")
    inputs = emitter.arrange_value(padded, [0, 1, PART]), emitter.emit_scalar(hop), window
    spectrum = emitter.emit_op("STFT", *inputs, onesided=node.attrs.get("onesided", 1))
    power = emitter.emit_reduction("ReduceSumSquare", copy_node_name(spectrum, node), -1)
    return emitter.emit_op("Transpose", power, perm=[0, 2, 1])


def _rewrite_node(
    emitter: Emitter, node: Node, data: LabeledValue, other: LabeledValue | None = None
) -> LabeledValue:
    family, _, name = (get_foreign_name(node.proto) or f"::{node.op}").lower().partition("::")
    name = name.removeprefix("fft_")
    is_complex = PART in data.labels
    if family == "experimental":
        return LabeledValue.from_axis_indices(_emit_experimental(emitter, node, data.value))
    if family == "contrib":
        return LabeledValue.from_axis_indices(_emit_stft_norm(emitter, node, data))
    if fft_name := _FFT_NAME.fullmatch(name):
        if family == "tf" and not (fft_name["kind"] or is_complex):
            reason = "looks like a transform, but its input is not computed as TensorFlow's must be"
            hint = "build its complex input from real tensors, or export it as a DFT node"
            raise UnsupportedNodeError(node, reason, hint)
        return _emit_fft(emitter, node, data, fft_name)
    match name:
        case "fftshift" | "ifftshift":
            return _emit_fftshift(emitter, node, data, is_inverse=name == "ifftshift")
        case "view_as_real" if is_complex:
            return LabeledValue.from_axis_indices(data.value)
        case "view_as_complex" if not is_complex and data.shape[-1:] == (2,):
            return _label_complex(data.value)
        case "complex" if other and not is_complex and PART not in other.labels:
            if not other.shape and get_scalar_constant(other.value) == 0:
                return emitter.join_parts([data])
            return emitter.join_parts(broadcast_parts(emitter, [data, other]))
        case "angle":
            return complex_parts.emit_angle(emitter, data)
        case "exp":
            return complex_parts.emit_exponential(emitter, data)
        case "div" if other:
            return complex_parts.emit_quotient(emitter, data, other)
        case "real" | "imag" if is_complex or family == "aten":
            return emit_part(emitter, data, int(name == "imag"))
        case "conj" | "_conj" | "resolve_conj" | "identity":
            return emitter.scale_tensor(data, conjugate=is_complex and name in ("conj", "_conj"))
        case "abs" | "complexabs" if is_complex:
            return LabeledValue.from_axis_indices(
                emitter.emit_reduction("ReduceL2", data.value, -1)
            )
        case "abs":
            return data.replace_value(emitter.emit_op("Abs", data.value))
        case "complexabs" if data.shape[:1] == (2,):  # tf2onnx's own DFT has the part axis first.
            return LabeledValue.from_axis_indices(emitter.emit_reduction("ReduceL2", data.value, 0))
        case "mul" | "add" | "sub" if other:
            return _emit_arithmetic(emitter, node, name.title(), data, other)
    reason = f"has inputs {[value.name for value in node.inputs]} that do not fit it"
    raise UnsupportedNodeError(node, reason, "check their shapes and types")


def _emit_results(
    emitter: Emitter, node: Node, get_operand: Callable[[Value], LabeledValue]
) -> list[LabeledValue]:
    """Emit each output of `node`, which is foreign or reads a complex tensor."""
    name = get_foreign_name(node.proto)
    op_type = "" if name else node.op
    if op_type in PARTWISE_OP_TYPES:
        return [complex_parts.emit_partwise(emitter, node, get_operand)]
    if op_type in ("Shape", "Size", "Split"):
        infer_node(node)
        if op_type != "Split":
            return [LabeledValue.from_axis_indices(emit_known_elements(node.outputs[0], emitter))]
        data = get_operand(node.inputs[0])
        return [complex_parts.emit_split_output(emitter, node, data, y) for y in node.outputs]
    if not name and get_op_type(node) not in _COMPLEX_SAFE_OPS:
        raise UnsupportedNodeError(node, "reads a complex tensor", "take its real view first")
    is_binary = (name or op_type).lower().rpartition(":")[2] in _BINARY_NAMES
    return [_rewrite_node(emitter, node, *map(get_operand, node.inputs[: 2 if is_binary else 1]))]


def _rewrite_graph(scope: Scope, emitter: Emitter) -> None:
    """Rewrite the rest of `scope` at once: a complex value has no shape until it is rewritten."""
    complex_tensors: dict[Value, LabeledValue] = {}

    def get_operand(node: Node, value: Value) -> LabeledValue:
        if value in complex_tensors:
            return complex_tensors[value]
        if get_dtype(value) in FLOAT_DTYPES or (array := get_constant(value)) is None:
            require_shape(node, value)
            return LabeledValue.from_axis_indices(value)
        if not np.iscomplexobj(array):
            return LabeledValue.from_axis_indices(emitter.emit_constant(array, TensorProto.FLOAT))
        elem_type = TensorProto.DOUBLE if array.dtype == np.complex128 else TensorProto.FLOAT
        return _label_complex(
            emitter.emit_constant(np.stack([array.real, array.imag], -1), elem_type)
        )

    for node in scope.graph.nodes[emitter.position :]:
        emitter.position = node.position
        if not get_foreign_name(node.proto) and complex_tensors.keys().isdisjoint(node.inputs):
            infer_node(node)  # The shapes of its inputs may have become known.
            continue
        results = _emit_results(emitter, node, partial(get_operand, node))
        for output, result in zip(node.outputs, results, strict=True):
            is_graph_output = output in scope.graph.outputs
            if PART not in result.labels:
                info = result.value.info
                output.info = replace(info, is_graph_output=is_graph_output, is_constant=False)
                emitter.replace_value(output, result.value)
            elif is_graph_output or any(user.scope is not scope for user in output.outputs):
                reason = f"passes the complex tensor '{output.name}' out of its graph"
                raise UnsupportedNodeError(node, reason, "return its real view")
            else:
                complex_tensors[output] = result
                shape = tuple(map(result.get_extent, get_batch_labels(result)))
                output.info = ValueInfo(get_dtype(result.value), shape)  # That of one part.


def rewrite_foreign_operators(analysis: ModelAnalysis) -> Iterator[Edit]:
    for scope in analysis.main.iterate_scopes():
        if nodes := [node for node in scope.graph.nodes if get_foreign_name(node.proto)]:
            names = ", ".join(dict.fromkeys(get_foreign_name(node.proto) for node in nodes))
            repair = f"rewrote {names} as standard operators"
            yield Edit(nodes[0], partial(_rewrite_graph, scope), repair)
