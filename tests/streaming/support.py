"""Builds offline models, and runs streaming ones in plain onnxruntime, as a user does."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import fftconvert

END = 2**62


class GraphBuilder:
    """`graph.Add(x, 1.0)` adds a node. A list is int64, and any other constant is float32."""

    def __init__(self, shape, seed=0, opset=20):
        self.rng = np.random.default_rng(seed)
        self.opset = opset
        self.inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
        self.nodes = []
        self.initializers = []

    def make_weights(self, *shape):
        return self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))

    def _to_name(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.initializers.append(numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def __getattr__(self, op_type):
        def add_node(*operands, output_count=1, **attributes):
            name = f"{op_type}{len(self.nodes)}"
            outputs = [f"{name}_{index}" for index in range(output_count)]
            inputs = list(map(self._to_name, operands))
            self.nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
            return outputs[0] if output_count == 1 else outputs

        return add_node

    def get_extent(self, value, axis):
        return self.Shape(value, start=axis, end=axis + 1)

    def build_model(self, *results):
        names = ["y", *(f"y{index}" for index in range(1, len(results)))]
        nodes = [
            helper.make_node("Identity", [x], [y]) for x, y in zip(results, names, strict=True)
        ]
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        graph = helper.make_graph(self.nodes + nodes, "m", self.inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def make_window(length):
    return np.hanning(length + 1)[:-1]


def add_stft(graph, signal, length, hop, mode="reflect"):
    """Maps [batch, samples] to [batch, frames, bins, 2]."""
    if mode:
        signal = graph.Pad(signal, [0, length // 2] * 2, mode=mode)
    return graph.STFT(graph.Unsqueeze(signal, [2]), hop, make_window(length))


def add_istft(graph, spectrum, length, hop, crop=None):
    window = make_window(length)[:, None] + 0.1
    frames = graph.Squeeze(graph.DFT(spectrum, length, 2, inverse=1, onesided=1), [3])
    frames = graph.Mul(graph.Transpose(frames, perm=[0, 2, 1]), window)
    frame_count = graph.get_extent(frames, 2)
    image = graph.Concat([1], graph.Add(graph.Mul(frame_count, [hop]), [length - hop]), axis=0)
    squares = graph.Expand(window[None] ** 2, graph.Concat([1, length], frame_count, axis=0))
    crop = length // 2 if crop is None else crop
    sums = (graph.Col2Im(x, image, [1, length], strides=[1, hop]) for x in (frames, squares))
    signal, envelope = (graph.Slice(graph.Squeeze(x, [1, 2]), [crop], [END], [1]) for x in sums)
    return graph.Div(signal, envelope)


def add_recurrence(graph, op_type, sequence, size, hidden_size, *initial, **attributes):
    """Maps [steps, batch, size] to [steps, directions, batch, hidden_size]."""
    rows = {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type] * hidden_size
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    shapes = (count, rows, size), (count, rows, hidden_size), (count, 2 * rows)
    weights = (graph.rng.standard_normal(shape) / np.sqrt(shape[-1] + 2) for shape in shapes)
    add_node = getattr(graph, op_type)
    return add_node(sequence, *weights, "", *initial, hidden_size=hidden_size, **attributes)


def make_mask_estimator(length=32, hop=8, mode="reflect"):
    graph = GraphBuilder(["batch", "samples"])
    bin_count = length // 2 + 1
    spectrum = add_stft(graph, "x", length, hop, mode)
    magnitude = graph.Transpose(graph.ReduceL2(spectrum, [3], keepdims=0), perm=[1, 0, 2])
    hidden = graph.Squeeze(add_recurrence(graph, "LSTM", magnitude, bin_count, 6), [1])
    mask = graph.Sigmoid(graph.MatMul(hidden, graph.make_weights(6, bin_count) * 8))
    mask = graph.Unsqueeze(graph.Transpose(mask, perm=[1, 0, 2]), [3])
    return graph.build_model(add_istft(graph, graph.Mul(spectrum, mask), length, hop))


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def read_stream_metadata(model):
    return json.loads({x.key: x.value for x in model.metadata_props}["fftconvert.stream"])


def run_chunks(model, signal, axis):
    """Returns the outputs of each step, by name."""
    metadata = read_stream_metadata(model)
    session = open_session(model)
    state = {
        value.name: np.zeros(
            [dim if isinstance(dim, int) else len(signal) for dim in value.shape],
            np.int64 if "int64" in value.type else np.float32,
        )
        for value in session.get_inputs()
        if value.name in metadata["state"]
    }
    names = [value.name for value in session.get_outputs()]
    steps = []
    for chunk in np.split(signal, signal.shape[axis] // metadata["chunk"], axis):
        feeds = {session.get_inputs()[0].name: chunk, **state}
        steps.append(dict(zip(names, session.run(None, feeds), strict=True)))
        state = {name: steps[-1][output] for name, output in metadata["state"].items()}
    return steps


def assert_streams(model, axis, chunk, output_axis, step_count=40):
    """Compares without the product's check, and returns the result of `stream`."""
    declared = model.graph.input[0]
    result = fftconvert.stream(model, axis={declared.name: axis}, chunk=chunk)
    onnx.checker.check_model(result.model)
    shape = [dim.dim_value or 3 for dim in declared.type.tensor_type.shape.dim]
    shape[axis] = (step_count + 2 * -(-result.summary.latency // chunk)) * chunk
    signal = np.random.default_rng(1).standard_normal(shape).astype(np.float32)
    # The offline clip is longer, so that the compared part is free of its padding at the end.
    clip = np.concatenate([signal, signal[..., ::-1]], axis)
    name = model.graph.output[0].name
    (expected,) = open_session(model).run([name], {declared.name: clip})
    chunks = [outputs[name] for outputs in run_chunks(result.model, signal, axis)]
    actual = np.moveaxis(np.concatenate(chunks, output_axis), output_axis, 0)
    actual = actual[read_stream_metadata(result.model)["delay"][name] :]
    expected = np.moveaxis(expected, output_axis, 0)[: len(actual)]
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max(), strict=True)
    return result
