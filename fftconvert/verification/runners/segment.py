"""Runs a sequence of standard nodes as one onnxruntime session."""

import math
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...errors import ConversionError
from ...graph.io import Model
from ...graph.protos import STANDARD_DOMAINS, get_opset, list_used_names
from ..operators import CONTRIB_OPERATORS
from .workarounds import NAME_SEPARATOR, rewrite_node, widen_bfloat16

MIN_HEAVY_WEIGHT_COUNT = 1 << 18
"""A segment with this many weight elements is slow enough to be threaded and shared."""
_MAX_SAFE_OPSET = 23
_MAX_SAFE_IR_VERSION = 11
_MIN_DFT_OPSET = 17
_MAX_THREADED_SEGMENTS = 6
_MIN_FED_WEIGHT_SIZE = 1 << 12
_MAX_SHAPE_LENGTH = 8
_RESOURCE_ERROR = re.compile(
    "MemoryError|bad_alloc|failed to allocate|out.of.memory|pthread_create|"
    "resource temporarily unavailable|too many open files",
    re.IGNORECASE,
)
_threaded_segments: "weakref.WeakKeyDictionary[Segment, int]" = weakref.WeakKeyDictionary()
"""The segments whose sessions have a thread pool, each with its count of weight elements."""


class RunError(Exception):
    """A model cannot run on some inputs. `node` names the node that failed, if that is known."""

    def __init__(self, message: str, node: str = "") -> None:
        super().__init__(message)
        self.node = node


def raise_if_out_of_resources(error: Exception) -> None:
    """Raise ConversionError if `error` is about resources, and so says nothing about results."""
    if match := _RESOURCE_ERROR.search(f"{type(error).__name__} {error}"):
        raise ConversionError(
            f"The check ran out of memory, threads or files ({match[0]}); "
            "use smaller shapes or fewer --jobs."
        ) from error


@contextmanager
def _translate_runtime_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's exceptions have no common base class.
        raise_if_out_of_resources(error)
        text = " ".join(str(error).split())
        match = re.search(r"(?:Name:|node with name )'([^']*)'|Node \(([^)]*)\)", text)
        node = (match[1] or match[2] or "").partition(NAME_SEPARATOR)[0] if match else ""
        message = text.rpartition("Status Message: ")[2]
        message = re.sub(r"/\S+\.(?:cc|h):\d+ .*?\) (?:const )?(?:\[with .*?\] )?", "", message)
        message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", message)
        raise RunError(message[:400].rstrip(". "), node) from error


@cache
def _get_max_runtime_opset() -> int:
    from onnxruntime.capi import _pybind_state

    schemas = _pybind_state.get_all_operator_schema()
    return max(int(schema.since_version) for schema in schemas if not schema.domain)


def _get_declared_shape(value: Any) -> tuple[int | None, ...]:
    """Only a possible shape vector has an extent. Without it, inference rejects a Resize."""
    if isinstance(value, list):
        return ()
    is_shape = value.dtype == np.int64 and value.ndim == 1 and value.size <= _MAX_SHAPE_LENGTH
    return tuple(value.shape) if is_shape else (None,) * value.ndim


def _make_value_info(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        dtype = helper.np_dtype_to_tensor_dtype(value[0].dtype if value else np.dtype(np.float32))
        return helper.make_tensor_sequence_value_info(name, dtype, None)
    dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, dtype, _get_declared_shape(value))


def _is_fed(weight: onnx.TensorProto) -> bool:
    """Return whether `weight` is passed as an input, which avoids serializing a large tensor."""
    return (
        weight.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
        and weight.data_location != onnx.TensorProto.EXTERNAL
        and math.prod(weight.dims) >= _MIN_FED_WEIGHT_SIZE
    )


class Segment:
    """Runs `nodes` of `model`, and returns those of their results that are in `required`."""

    def __init__(self, model: Model, nodes: Sequence[onnx.NodeProto], required: set[str]) -> None:
        self._model = model
        self.nodes = nodes
        self.computed_values = dict.fromkeys(name for node in nodes for name in node.output if name)
        used = dict.fromkeys(name for node in nodes for name in list_used_names(node))
        self.inputs = [name for name in used if name not in self.computed_values]
        self.outputs = [name for name in self.computed_values if name in required]
        self.has_transform = any(x.op_type in ("DFT", "STFT", *CONTRIB_OPERATORS) for x in nodes)
        self._sessions: dict[tuple[Any, ...], tuple[Any, dict[str, Any]]] = {}
        """By the declared types of the feeds, a session and the weights that it is fed."""

    def _build_model(
        self, feeds: Mapping[str, Any], weights: Sequence[onnx.TensorProto]
    ) -> onnx.ModelProto:
        source = self._model.proto
        version = get_opset(source)
        if self.nodes[0].op_type in CONTRIB_OPERATORS:
            version = max(version, _MIN_DFT_OPSET)
        proto = onnx.ModelProto(ir_version=min(max(source.ir_version, 8), _MAX_SAFE_IR_VERSION))
        max_version = _get_max_runtime_opset() if version > _MAX_SAFE_OPSET else version
        proto.opset_import.add(domain="", version=min(version, max_version))
        custom_opsets = (x for x in source.opset_import if x.domain not in STANDARD_DOMAINS)
        proto.opset_import.extend(custom_opsets)
        proto.functions.extend(source.functions)
        graph = proto.graph
        graph.name = "segment"
        for node in self.nodes:
            graph.node.extend(rewrite_node(node, self._model, version))
        graph.input.extend(_make_value_info(name, value) for name, value in feeds.items())
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.outputs)
        for weight in weights:
            if _is_fed(weight):
                info = helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
                graph.input.append(info)
            else:
                graph.initializer.append(widen_bfloat16(weight, self._model))
        return proto

    def _acquire_threads(self, weights: Sequence[onnx.TensorProto]) -> bool:
        """Each session has its own thread pool, so only the heaviest segments get one."""
        weight_count = sum(math.prod(weight.dims) for weight in weights)
        if weight_count < MIN_HEAVY_WEIGHT_COUNT:
            return False
        if self not in _threaded_segments and len(_threaded_segments) >= _MAX_THREADED_SEGMENTS:
            lightest, min_weight_count = min(_threaded_segments.items(), key=lambda item: item[1])
            if min_weight_count >= weight_count:
                return False
            _threaded_segments.pop(lightest, None)
            lightest._sessions = {}
        _threaded_segments[self] = weight_count
        return True

    def _create_session(self, feeds: Mapping[str, Any], weights: Sequence[onnx.TensorProto]) -> Any:
        import onnxruntime  # The import is slow, and most commands do not need it.

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        # Many sessions exist at once, and each would keep an arena and spin its threads.
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not self._acquire_threads(weights):
            options.intra_op_num_threads = 1
        # Without prepacking, external weights stay memory-mapped instead of being copied.
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path",
            str(self._model.base_directory.absolute()),
        )
        serialized = self._build_model(feeds, weights).SerializeToString()
        return onnxruntime.InferenceSession(
            serialized, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )

    def select_feeds(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the inputs of this segment except its weights, which are TensorProtos."""
        return {x: values[x] for x in self.inputs if not isinstance(values[x], onnx.TensorProto)}

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        feeds = self.select_feeds(values)
        key = tuple(
            (n, getattr(x, "dtype", None), _get_declared_shape(x)) for n, x in feeds.items()
        )
        if not (entry := self._sessions.get(key)):
            weights = [values[name] for name in self.inputs if name not in feeds]
            arrays = {
                weight.name: self._model.read_array(weight) for weight in filter(_is_fed, weights)
            }
            with _translate_runtime_errors():
                entry = self._sessions[key] = self._create_session(feeds, weights), arrays
        session, arrays = entry
        with _translate_runtime_errors():
            return dict(zip(self.outputs, session.run(None, feeds | arrays), strict=True))
