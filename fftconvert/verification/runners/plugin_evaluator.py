"""Evaluates plugin nodes by their definitions, under the restrictions of NVIDIA's FFTPlugin."""

from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from fftconvert_plugins.errors import InvalidNodeError
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ir.interpreter import Array
from fftconvert_plugins.ops import FftOp, FusedSpectral
from fftconvert_plugins.ops.base import require, to_complex

from ...graph.plugin_nodes import read_definition
from ...graph.protos import iterate_graphs, iterate_nodes


@np.errstate(invalid="ignore")
def _require_hermitian(definition: FftOp, spectrum: Array, length: int) -> None:
    edges = to_complex(spectrum[..., [0] if length % 2 else [0, length // 2], :])
    axes = tuple(range(-definition.ndims, -1))
    mirrored = np.roll(np.flip(edges, axes), 1, axes) if axes else edges
    asymmetry = np.abs(edges - mirrored.conj()).max(initial=0)
    is_violated = asymmetry > 1e-6 * np.abs(edges).max(initial=0)
    require(not is_violated, "its spectrum is not Hermitian, for which cuFFT's result is undefined")


def _get_storage_type(type_name: str) -> str:
    """The CPU runners store bf16 as fp32."""
    return "float32" if type_name == "bfloat16" else type_name


def _evaluate_fused(definition: FusedSpectral, inputs: list[Array]) -> list[Array]:
    actual = [array.dtype.name for array in inputs]
    expected = [_get_storage_type(tensor.dtype) for tensor in definition.inputs]
    require(actual == expected, f"it takes inputs of the types {expected}, not {actual}")
    try:
        outputs = zip(definition.evaluate(inputs), definition.outputs, strict=True)
    except LookupError as error:
        raise InvalidNodeError(f"its stages index outside their tensors ({error!r})") from error
    return [array.astype(_get_storage_type(tensor.dtype)) for array, tensor in outputs]


class PluginEvaluator:
    """Evaluates the plugin nodes of `model`. Raises ContractError for an invalid node."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = model.graph

    @cached_property
    def _private_values(self) -> set[str]:
        """The computed values that have a single consumer."""
        nodes = list(iterate_nodes(self._graph))
        use_counts = Counter(name for node in nodes for name in node.input)
        use_counts.update(
            value.name for graph in iterate_graphs(self._graph) for value in graph.output
        )
        computed = (name for node in nodes if node.op_type != "Constant" for name in node.output)
        return {name for name in computed if use_counts[name] == 1}

    @np.errstate(over="ignore")
    def __call__(self, node: onnx.NodeProto, inputs: list[Any]) -> list[Array]:
        definition, used_input_count = read_definition(node)
        count = definition.input_count
        require(len(inputs) >= count, f"it needs {count} inputs, not {len(inputs)}")
        if isinstance(definition, FusedSpectral):
            count = len(definition.outputs)
            require(len(node.output) == count, f"it has {count} outputs, not {len(node.output)}")
            return _evaluate_fused(definition, inputs)
        for length in inputs[count:]:
            problem = f"its length is {length.dtype} {list(length.shape)}, not int64 [1]"
            require(length.dtype == np.int64 and length.shape == (1,), problem)
        dtype = inputs[0].dtype
        require(dtype in (np.float32, np.float16), f"its input is {dtype}, not float32 or float16")
        (output,) = definition.evaluate(inputs[:used_input_count])
        if isinstance(definition, FftOp):
            lengths = definition.get_lengths(inputs[0].shape, output.shape)
            is_supported = dtype == np.float32 or not any(n & (n - 1) for n in lengths)
            require(is_supported, f"fp16 needs lengths that are powers of two, not {lengths}")
            if definition.kind is FftKind.C2R:
                problem = f"cuFFT would overwrite the input '{node.input[0]}', which is not its own"
                require(node.input[0] in self._private_values, problem)
                _require_hermitian(definition, inputs[0], lengths[-1])
        return [output.astype(dtype)]
