"""Runs a model without TensorRT's plugin support, partitioned into engines and programs."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from fftconvert_plugins.errors import PLUGIN_ERRORS
from fftconvert_plugins.runtime.driver import DeviceBuffer, get_shared_stream, synchronize
from fftconvert_plugins.runtime.evaluator import FormulaEvaluator
from fftconvert_plugins.runtime.launcher import Launcher
from fftconvert_plugins.runtime.program import Program

from ..errors import ConversionError
from ..graph.dims import to_static_shape
from ..graph.inputs import get_input_specs, widen_feeds
from ..graph.io import Model
from ..graph.ir import Node, Scope, Value, get_constant, get_dtype, get_info, get_shape
from ..graph.op_traits import Trait, has_trait
from ..graph.plugin_nodes import DTYPES_BY_NAME, PLUGIN_DOMAIN, is_plugin, read_definition
from ..graph.protos import get_display_name, iterate_nodes, iterate_subgraphs, list_used_names
from ..graph.shape_inference.propagation import infer_shapes
from ..profiles import PROFILE_SELECTORS, Profile
from ..progress import ignore_progress
from .arrays import DeviceArray, get_address
from .builder import build_engine
from .compiled import compile_plugin_nodes
from .distribution import get_gpu
from .runner import Engine

type Enqueue = Callable[[int], None]
"""Enqueues work on a stream."""
_MAX_SHAPE_TENSOR_SIZE = 8


def _has_nested_plugin(node: onnx.NodeProto) -> bool:
    return any(
        is_plugin(inner) for graph in iterate_subgraphs(node) for inner in iterate_nodes(graph)
    )


def find_partitioning_error(model: Model) -> str | None:
    """Return the reason why `model` cannot be partitioned, or None."""
    for node in iterate_nodes(model.proto.graph):
        if node.op_type != "If" and _has_nested_plugin(node):
            return f"plugin nodes cannot run inside {node.op_type} node '{get_display_name(node)}'"
    return None


def _upload_array(array: DeviceArray | NDArray[Any]) -> DeviceArray:
    """Return `array` in GPU memory. fp64 becomes fp32, as it does in TensorRT."""
    if isinstance(array, DeviceArray):
        return array
    array = np.asarray(array)
    return DeviceArray.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array)


@dataclass
class Binding:
    """The launches and buffers for one set of inputs. Creating it runs the model once."""

    outputs: dict[str, DeviceArray] = field(default_factory=dict)
    steps: list[Enqueue] = field(default_factory=list)
    buffers: list[object] = field(default_factory=list)

    def enqueue(self, stream: int) -> None:
        for step in self.steps:
            step(stream)


class PartitionedRunner:
    """Compiles programs once for `profiles`, and builds engines for each new input shape."""

    def __init__(self, model: Model, *profiles: Profile) -> None:
        if reason := find_partitioning_error(model):
            raise ConversionError(f"{model.name} cannot run here: {reason}.")
        self.model = model
        self.inputs = [model_input.name for model_input in get_input_specs(model.proto)]
        nodes = compile_plugin_nodes(model, profiles, [get_gpu().architecture], ptx=False)
        self.programs = {node.SerializeToString(): program for node, program in nodes}
        self._engines: dict[tuple[bytes, str], Engine] = {}
        self.weights: dict[str, DeviceArray] = {}
        """The uploaded initializers of the main graph, shared by all bindings."""

    def get_engine(self, partition: onnx.ModelProto, profile: Profile) -> Engine:
        if (key := (partition.SerializeToString(), repr(profile))) not in self._engines:
            with tempfile.TemporaryDirectory(prefix="fftconvert-") as directory:
                path = Path(directory, "part.engine")
                build_engine(replace(self.model, proto=partition), [profile], path, ignore_progress)
                self._engines[key] = Engine(path)
        return self._engines[key]

    def bind(self, inputs: Mapping[str, DeviceArray | NDArray[Any]]) -> Binding:
        inputs = widen_feeds(self.model.proto, inputs)
        arrays = {name: _upload_array(array) for name, array in inputs.items()}
        scope = infer_shapes(self.model, {name: array.shape for name, array in arrays.items()})
        binder = _Binder(self, arrays)
        names = [value.name for value in scope.graph.outputs]
        binder.binding.outputs.update(zip(names, binder.run_graph(scope), strict=True))
        return binder.binding

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: array.numpy() for name, array in self.bind(inputs).outputs.items()}


class _Binder:
    """Runs each partition on creation, because later shapes and branches may need its values."""

    def __init__(self, runner: PartitionedRunner, arrays: dict[str, DeviceArray]) -> None:
        self.runner = runner
        self.arrays = arrays
        self.binding = Binding(buffers=[arrays])
        self.values: dict[str, Value] = {}
        self.weights: dict[str, onnx.TensorProto] = {}
        self.pending: list[Node] = []
        """Standard nodes whose execution is deferred until a plugin or an output needs them."""
        self.live_names: set[str] = set()
        """The outputs of the enclosing graphs, and the inputs of the nodes that have yet to run."""

    def _run_step(self, step: Enqueue) -> None:
        self.binding.steps.append(step)
        # Another stream may still be writing the inputs of `step`.
        synchronize()
        step(stream := get_shared_stream(get_gpu()))
        synchronize(stream)

    def run_graph(self, scope: Scope, outer_live_names: Iterable[str] = ()) -> list[DeviceArray]:
        nodes = scope.graph.nodes
        outputs = [value.name for value in scope.graph.outputs]
        values = [value for node in nodes for value in (*node.inputs, *node.outputs)]
        self.values |= {value.name: value for value in (*values, *scope.graph.outputs)}
        self.weights |= scope.initializers
        for position, node in enumerate(nodes):
            if not (is_plugin(node.proto) or _has_nested_plugin(node.proto)):
                self.pending.append(node)
                continue
            later_inputs = (list_used_names(later_node.proto) for later_node in nodes[position:])
            self.live_names = set(outputs).union(outer_live_names, *later_inputs)
            results = self._run_plugin(node) if is_plugin(node.proto) else self._run_branch(node)
            self.arrays.update(zip(node.proto.output, results, strict=True))
        self.live_names = set(outer_live_names)
        return self._compute_values(outputs)

    def _run_branch(self, node: Node) -> list[DeviceArray]:
        name = "then_branch" if self._read_scalar(node.inputs[0]) else "else_branch"
        return self.run_graph(node.scope.children[node.position, name], self.live_names)

    def _read_scalar(self, value: Value) -> int:
        if (array := get_constant(value)) is None:
            array = self._compute_values([value.name])[0].numpy()
        return int(array.item())

    def _run_plugin(self, node: Node) -> list[DeviceArray]:
        program: Program = self.runner.programs[node.proto.SerializeToString()]
        inputs = self._compute_values(node.proto.input[: len(program.inputs)])
        shapes = [array.shape for array in inputs]
        lengths = map(self._read_scalar, node.inputs[len(inputs) :])
        output_shapes = FormulaEvaluator(program).get_output_shapes(shapes, *lengths)
        try:
            (launcher := Launcher(program)).set_shapes(shapes, output_shapes)
        except PLUGIN_ERRORS as error:
            raise ConversionError(
                f"Node '{get_display_name(node.proto)}' cannot run: {error}."
            ) from error
        type_names = read_definition(node.proto)[0].infer_output_types(inputs[0].dtype.name)
        dtypes = (helper.tensor_dtype_to_np_dtype(DTYPES_BY_NAME[name]) for name in type_names)
        outputs = list(map(DeviceArray, output_shapes, dtypes))
        self.binding.buffers.append(workspace := DeviceBuffer(launcher.workspace_bytes))
        addresses = list(map(get_address, inputs + outputs))
        self._run_step(partial(launcher.enqueue, addresses, workspace.pointer))
        return outputs

    def _resolve_reshapes(self) -> None:
        """Resolve pending reshapes as views, which need no engine."""
        for node in self.pending:
            is_reshape = has_trait(node.op, Trait.RESHAPE)
            if is_reshape and (source := self.arrays.get(node.inputs[0].name)):
                output_shape = get_shape(node.outputs[0])
                if (
                    output_shape is not None
                    and (extents := to_static_shape(output_shape)) is not None
                ):
                    self.arrays.setdefault(node.outputs[0].name, source.reshape(extents))

    def _is_constant_shape(self, name: str) -> bool:
        """Whether `name` is a small integer tensor that the input shapes determine."""
        value_info = get_info(self.values[name])
        return value_info.is_constant and value_info.elements is not None

    def _compute_values(self, names: Iterable[str]) -> list[DeviceArray]:
        names = list(names)
        self._resolve_reshapes()
        for name in (name for name in names if name not in self.arrays):
            if name in self.runner.weights:
                self.arrays[name] = self.runner.weights[name]
            elif (array := get_constant(self.values[name])) is not None:
                self.arrays[name] = _upload_array(array)
                if any(name == weight.name for weight in self.runner.model.proto.graph.initializer):
                    self.runner.weights[name] = self.arrays[name]
        if missing := [name for name in names if name not in self.arrays]:
            self._run_engine(missing)
        return [self.arrays[name] for name in names]

    def _run_engine(self, results: list[str]) -> None:
        required_names = dict.fromkeys(results)
        nodes: list[Node] = []
        remaining_nodes: list[Node] = []
        for node in reversed(self.pending):
            names = required_names.keys() & set(node.proto.output) - self.arrays.keys()
            is_included = not all(map(self._is_constant_shape, names))
            if is_included:
                nodes.insert(0, node)
                required_names |= dict.fromkeys(list_used_names(node.proto))
            # Every engine that reads a constant recomputes it.
            if not is_included or all(
                get_info(value).is_constant for value in node.outputs if value.name
            ):
                remaining_nodes.insert(0, node)
        self.pending = remaining_nodes
        live_names = self.live_names.union(
            *(list_used_names(node.proto) for node in remaining_nodes)
        )
        values = {value.name: value for node in nodes for value in node.outputs if value.name}
        outputs = [
            value
            for name, value in values.items()
            if name in results or (name in live_names and not get_info(value).is_constant)
        ]
        sources = [name for name in required_names if name not in values]
        feeds = {name: self.arrays[name] for name in sources if name in self.arrays}
        # Only TensorRT knows which inputs are shape tensors, so the profile has the values of all.
        profile = {
            name: dict.fromkeys(PROFILE_SELECTORS, tuple(array.numpy().ravel().tolist()))
            for name, array in feeds.items()
            if array.dtype.kind == "i" and array.nbytes <= 8 * _MAX_SHAPE_TENSOR_SIZE
        }
        engine = self.runner.get_engine(self._make_partition(nodes, sources, outputs), profile)
        host_feeds = {
            name: feeds[name].numpy() for name in engine.inputs if engine.is_on_host(name)
        }
        engine_outputs = engine.bind({name: feeds[name] for name in engine.inputs} | host_feeds)
        self._run_step(engine.make_enqueue_step())
        self.arrays |= {name: _upload_array(array) for name, array in engine_outputs.items()}

    def _make_partition(
        self, nodes: list[Node], sources: list[str], outputs: list[Value]
    ) -> onnx.ModelProto:
        model = self.runner.model.proto
        partition = onnx.ModelProto(ir_version=model.ir_version, functions=model.functions)
        partition.opset_import.extend(
            opset for opset in model.opset_import if opset.domain != PLUGIN_DOMAIN
        )
        partition.graph.name = "part"
        partition.graph.node.extend(node.proto for node in nodes)
        for name in sources:
            if array := self.arrays.get(name):
                element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
                partition.graph.input.append(
                    helper.make_tensor_value_info(name, element_type, array.shape)
                )
            elif name in self.weights:
                partition.graph.initializer.append(self.weights[name])
            else:
                content = np.asarray(get_constant(self.values[name]))
                partition.graph.initializer.append(numpy_helper.from_array(content, name))
        partition.graph.output.extend(
            helper.make_tensor_value_info(value.name, get_dtype(value), None) for value in outputs
        )
        return partition
