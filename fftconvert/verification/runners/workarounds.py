"""Rewrites the nodes that onnxruntime refuses or computes wrongly.

The rewrites use no inferred shapes: the emitted nodes compute every extent at run time.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ...graph.io import Model
from ...graph.protos import get_attributes, get_display_name
from ..graph_diff.model_index import collect_weights

NAME_SEPARATOR = "/workaround/"
"""Follows the name of the original node in the names of its replacements."""


class _Emitter:
    """Collects the nodes that replace `node`. A call emits one node and returns its output."""

    def __init__(self, node: onnx.NodeProto, opset: int) -> None:
        self.op_type = node.op_type
        self.opset = opset
        self.attributes: dict[str, Any] = get_attributes(node)
        self.inputs = [*node.input, "", "", ""]
        """The inputs of `node`, with empty names for the omitted ones."""
        self.nodes: list[onnx.NodeProto] = []
        self._prefix = f"{get_display_name(node)}{NAME_SEPARATOR}{node.output[0]}/"

    def __call__(self, op_type: str, *inputs: Any, **options: Any) -> str:
        names = [x if isinstance(x, str) else self.make_constant(x) for x in inputs]
        output = f"{self._prefix}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [output], output, **options))
        return output

    def make_constant(self, value: Any) -> str:
        return self("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def to_vector(self, value: str) -> str:
        return self("Reshape", self("Cast", value, to=TensorProto.INT64), [1])

    def to_scalar(self, value: str) -> str:
        return self("Reshape", self.to_vector(value), np.zeros(0, np.int64))

    def to_double(self, value: str) -> str:
        return self("Cast", value, to=TensorProto.DOUBLE)

    def get_extent(self, value: str, axis: Any) -> str:
        return self("Gather", self("Shape", value), axis)

    def count_bins(self, length: str) -> str:
        return self("Add", self("Div", length, [2]), [1])

    def resize_axis(self, value: str, axis: Any, extent: Any) -> str:
        value = self("Slice", value, [0], extent, axis)
        rank = self("Size", self("Shape", value))
        is_axis = self("Equal", self("Range", 0, rank, 1), self("Mod", axis, rank))
        pads = self("Where", is_axis, self("Sub", extent, self.get_extent(value, axis)), 0)
        return self("Pad", value, self("Concat", self("Mul", pads, 0), pads, axis=0))


def _emit_dft(
    emit: _Emitter, signal: str, axis: Any, length: str = "", *, inverse: bool, onesided: bool
) -> str:
    """Resize the spectrum of an irfft first, because onnxruntime is wrong for other bin counts."""
    axes = [axis] if isinstance(axis, int) else emit.to_vector(axis)
    is_real_inverse = inverse and onesided
    if length:
        length = emit.to_vector(length)
    else:
        length = emit.get_extent(signal, axes)
        length = emit("Mul", emit("Sub", length, [1]), [2]) if is_real_inverse else length
    bin_count = emit.count_bins(length)
    if is_real_inverse:
        signal = emit.resize_axis(emit.resize_axis(signal, axes, bin_count), [-1], [2])
    flags = {"inverse": int(inverse), "onesided": int(is_real_inverse)}
    if emit.opset < 20:
        output = emit("DFT", signal, emit.to_scalar(length), axis=axis, **flags)
    else:
        axis = axis if isinstance(axis, int) else emit.to_scalar(axis)
        output = emit("DFT", signal, emit.to_scalar(length), axis, **flags)
    return emit("Slice", output, [0], bin_count, axes) if onesided and not inverse else output


def _rewrite_dft(emit: _Emitter) -> str:
    """Compute in float64, because onnxruntime's fp32 error grows with the length."""
    signal, length, axis, *_ = emit.inputs
    axis = emit.attributes.get("axis", 1) if emit.opset < 20 else axis or -2
    flags = {name: bool(emit.attributes.get(name)) for name in ("inverse", "onesided")}
    return emit("CastLike", _emit_dft(emit, emit.to_double(signal), axis, length, **flags), signal)


def _rewrite_stft(emit: _Emitter) -> str:
    source, hop, window, length, *_ = emit.inputs
    signal = emit("Reshape", emit.to_double(source), [0, 0, -1])
    sample_count = emit.get_extent(signal, [1])
    window = window and emit("Reshape", emit.to_double(window), [-1])
    default_length = emit.get_extent(window, [0]) if window else sample_count
    length = emit.to_vector(length) if length else default_length
    # onnxruntime reads past the end of a signal shorter than a frame. This Gather raises first.
    sample_indices = emit("Range", 0, emit.to_scalar(sample_count), 1)
    one = emit("Size", emit("Gather", sample_indices, emit("Sub", length, [1])))
    length = emit("Mul", length, one)
    output = emit("STFT", signal, emit.to_scalar(hop), window, emit.to_scalar(length), onesided=0)
    if emit.attributes.get("onesided", 1):
        output = emit("Slice", output, [0], emit.count_bins(length), [2])
    return emit("CastLike", output, source)


def _rewrite_contrib_transform(emit: _Emitter) -> str:
    inverse = emit.op_type == "Irfft"
    value = emit.to_double(emit.inputs[0])
    if not inverse:
        value = _emit_dft(emit, emit("Unsqueeze", value, [-1]), -2, inverse=False, onesided=True)
    for axis in range(-emit.attributes.get("signal_ndim", 1) - 1, -2):
        value = _emit_dft(emit, value, axis, inverse=inverse, onesided=False)
    if inverse:
        value = emit("Squeeze", _emit_dft(emit, value, -2, inverse=True, onesided=True), [-1])
    return emit("CastLike", value, emit.inputs[0])


def _rewrite_complex_product(emit: _Emitter) -> str:
    """Compute (a + bi)(c + di)."""
    operands = map(emit.to_double, emit.inputs[:2])
    a, b, c, d = (emit("Gather", value, [part], axis=-1) for value in operands for part in (0, 1))
    d = emit("Neg", d) if emit.op_type == "ComplexMulConj" else d
    real = emit("Sub", emit("Mul", a, c), emit("Mul", b, d))
    imaginary = emit("Add", emit("Mul", a, d), emit("Mul", b, c))
    return emit("CastLike", emit("Concat", real, imaginary, axis=-1), emit.inputs[0])


def _rewrite_window(emit: _Emitter) -> str:
    options = emit.attributes
    dtype = options.get("output_datatype", TensorProto.FLOAT)
    has_coefficients = emit.op_type == "HammingWindow" and emit.opset >= 29
    window = emit(
        "HannWindow" if has_coefficients else emit.op_type,
        emit.to_scalar(emit.inputs[0]),
        periodic=options.get("periodic", 1),
        output_datatype=TensorProto.DOUBLE,
    )
    if has_coefficients:
        beta = options.get("beta", 0.46)
        window = emit("Add", emit("Mul", window, 2 * beta), options.get("alpha", 0.54) - beta)
    return emit("Cast", window, to=TensorProto.FLOAT if dtype == TensorProto.BFLOAT16 else dtype)


def _rewrite_scatter(emit: _Emitter) -> str:
    """Widen the int32 indices that PyTorch exports, which are invalid ONNX."""
    target, indices, updates, *_ = emit.inputs
    indices = emit("Cast", indices, to=TensorProto.INT64)
    return emit("ScatterND", target, indices, updates, **emit.attributes)


def _rewrite_cast(emit: _Emitter) -> str:
    """Store a value that is rounded to bf16 as fp32, for which onnxruntime has kernels."""
    output = emit("Cast", emit.inputs[0], **emit.attributes)
    is_bfloat16 = emit.attributes["to"] == TensorProto.BFLOAT16
    return emit("Cast", output, to=TensorProto.FLOAT) if is_bfloat16 else output


_REWRITES: dict[tuple[str, str], Callable[[_Emitter], str]] = {
    ("", "DFT"): _rewrite_dft,
    ("", "STFT"): _rewrite_stft,
    ("", "ScatterND"): _rewrite_scatter,
    ("", "Cast"): _rewrite_cast,
    **{("", f"{name}Window"): _rewrite_window for name in ("Hann", "Hamming", "Blackman")},
    ("com.microsoft", "Rfft"): _rewrite_contrib_transform,
    ("com.microsoft", "Irfft"): _rewrite_contrib_transform,
    ("com.microsoft", "ComplexMul"): _rewrite_complex_product,
    ("com.microsoft", "ComplexMulConj"): _rewrite_complex_product,
}


def widen_bfloat16(tensor: TensorProto, model: Model) -> TensorProto:
    if tensor.data_type != TensorProto.BFLOAT16:
        return tensor
    return numpy_helper.from_array(model.read_array(tensor).astype(np.float32), tensor.name)


def _rewrite_subgraph(graph: onnx.GraphProto, model: Model, opset: int) -> onnx.GraphProto:
    nodes = [new_node for node in graph.node for new_node in rewrite_node(node, model, opset)]
    weights = [widen_bfloat16(tensor, model) for tensor in collect_weights(graph, model).values()]
    body = helper.make_graph(nodes, graph.name or "body", graph.input, graph.output, weights)
    for value in (*body.input, *body.output):
        if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return body


def rewrite_node(node: onnx.NodeProto, model: Model, opset: int) -> list[onnx.NodeProto]:
    """Return nodes that onnxruntime computes correctly, and that have the outputs of `node`."""
    if rewrite := _REWRITES.get((node.domain.removeprefix("ai.onnx"), node.op_type)):
        rewrite(emit := _Emitter(node, opset))
        emit.nodes[-1].output[0] = node.output[0]
        return emit.nodes
    if not any(x.HasField("g") or x.t.data_type == TensorProto.BFLOAT16 for x in node.attribute):
        return [node]
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    for attribute in copy.attribute:
        if attribute.HasField("g"):
            attribute.g.CopyFrom(_rewrite_subgraph(attribute.g, model, opset))
        elif attribute.t.data_type == TensorProto.BFLOAT16:
            attribute.t.CopyFrom(widen_bfloat16(attribute.t, model))
    return [copy]
