"""Partitioning, with onnxruntime in place of engines and NumPy in place of compiled programs."""

from types import SimpleNamespace

import numpy as np
import pytest

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.engine import partitioned_runner
from fftconvert.graph.io import load_model
from fftconvert_plugins.compiler.linker import compile_program

from ..support import (
    compute_relative_error,
    convert_unchecked,
    list_operators,
    make_noise,
    run_model,
)


class HostArray:
    def __init__(self, shape, dtype, content=None):
        self.data = np.full(shape, -1, dtype) if content is None else content
        self.shape = shape
        self.dtype = dtype
        self.nbytes = self.data.nbytes

    @staticmethod
    def from_numpy(array):
        return HostArray(array.shape, array.dtype, array)

    def reshape(self, shape):
        return self.from_numpy(self.data.reshape(shape))

    def numpy(self):
        return self.data


def make_host_engine(partition):
    def bind(feeds):
        results = run_model(partition, **{name: array.data for name, array in feeds.items()})
        return {
            value.name: HostArray.from_numpy(y)
            for value, y in zip(partition.graph.output, results, strict=True)
        }

    inputs = [value.name for value in partition.graph.input]
    return SimpleNamespace(
        inputs=inputs, is_on_host=lambda _: False, bind=bind, make_enqueue_step=lambda: id
    )


@pytest.fixture
def partitions(monkeypatch):
    """The models that the runner has built engines from."""
    built_models = []
    ops = {}

    def compile_without_kernels(node, architectures, **options):
        ops[id(program := compile_program(node, ()))] = node.op
        return program

    def make_launcher(program):
        def enqueue(arrays, workspace, stream):
            op = ops[id(program)]
            data = [array.data for array in arrays]
            inputs = data[: op.input_count]
            outputs = data[op.input_count :]
            results = op.compute_outputs(inputs, [output.shape for output in outputs])
            for output, result in zip(outputs, results, strict=True):
                output[...] = result

        return SimpleNamespace(set_shapes=lambda *_: None, workspace_bytes=0, enqueue=enqueue)

    monkeypatch.setattr(
        "fftconvert_plugins.compiler.linker.compile_program", compile_without_kernels
    )
    monkeypatch.setattr(
        partitioned_runner.PartitionedRunner,
        "get_engine",
        lambda _, partition, __: built_models.append(partition) or make_host_engine(partition),
    )
    for name, replacement in {
        "DeviceArray": HostArray,
        "DeviceBuffer": lambda _: SimpleNamespace(pointer=0),
        "Launcher": make_launcher,
        "get_address": lambda array: array,
        "get_gpu": lambda: SimpleNamespace(architecture=90),
        "synchronize": lambda *stream: None,
        "get_shared_stream": lambda device: 0,
    }.items():
        monkeypatch.setattr(partitioned_runner, name, replacement)
    return built_models


def make_branching_model():
    """Return a model with a transform in each branch, a skip connection and a shape input."""
    graph = Graph()
    then_graph = Graph(prefix="then")
    else_graph = Graph(prefix="else")
    x = graph.input("x", ["batch", 48])
    length = graph.input("length", [1], np.int64)
    sine = graph.Sin(x)
    branches = {
        "then_branch": then_graph.body(then_graph.rfft(sine, 1)),
        "else_branch": else_graph.body(else_graph.rfft(else_graph.Neg(x), 1)),
    }
    spectrum = graph.If(graph.Greater(graph.ReduceSum(x, keepdims=0), 0.0), **branches)
    signal = graph.Add(graph.irfft(spectrum, 1), sine)
    return graph.model(graph.Slice(signal, [0], length, [1]), spectrum)


def assert_handles_data_dependent_branches(target):
    runner = partitioned_runner.PartitionedRunner(
        model := load_model(convert_unchecked(make_branching_model(), target)), {}
    )
    for sign, batch, count in ((1, 3, 5), (-1, 9, 40)):
        feeds = {"x": sign * np.abs(make_noise(batch, 48)), "length": np.array([count])}
        for result, expected in zip(
            runner.run(feeds).values(), run_model(model.proto, **feeds), strict=True
        ):
            assert compute_relative_error(result, expected) < 1e-5


@pytest.mark.parametrize(("target", "sine_count"), [("plugin", 2), ("fused", 1)])
def test_data_dependent_branches_and_shapes(target, sine_count, partitions):
    """Each of the two runs computes Sin once, and a fused node recomputes it internally."""
    assert_handles_data_dependent_branches(target)
    assert sum(list_operators(partition).count("Sin") for partition in partitions) == sine_count


def test_reshapes_need_no_engine(partitions):
    graph = Graph()
    x = graph.Reshape(graph.input("x", ["batch", 64]), [-1, 32])
    model = load_model(convert_unchecked(graph.model(graph.Unsqueeze(graph.rfft(x, 1), [0]))))
    (result,) = (
        partitioned_runner.PartitionedRunner(model, {}).run({"x": make_noise(3, 64)}).values()
    )
    assert (
        not partitions
        and compute_relative_error(result, run_model(model.proto, x=make_noise(3, 64))[0]) < 1e-6
    )


def test_a_transform_in_a_loop_is_refused(partitions):
    graph = Graph()
    body = Graph(prefix="body")
    x = graph.input("x", [2, 8, 2])
    body.input("iteration", [], np.int64)
    condition = body.input("condition", [], bool)
    loop_body = body.body(
        (body.Identity(condition), bool), body.DFT(body.input("carried", [2, 8, 2]))
    )
    with pytest.raises(fftconvert.ConversionError, match="inside Loop node"):
        partitioned_runner.PartitionedRunner(
            load_model(convert_unchecked(graph.model(graph.Loop(3, "", x, body=loop_body)))), {}
        )
