"""Finds the integer inputs that hold samples, and the range that the model expects of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from ...graph.inputs import InputSpec, get_input_specs
from ...graph.ir import Array, Node, Scope, Value, get_constant
from ...graph.shape_heuristics import guess_shapes
from ..graph_diff.model_index import iterate_inferred_nodes

_GAIN_PRESERVING_OPERATORS = set(
    """Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Gather Pad Expand Tile
    Concat Cast CastLike Add Sub Neg Clip Where ReduceMean""".split()
)
_VARIADIC_OPERATORS = {"Concat", "Add", "Sub", "Where"}
"""Those of `_GAIN_PRESERVING_OPERATORS` that take samples at any input index."""
_MAX_NORMALIZING_GAIN = 0.01
"""A higher gain is an ordinary factor, not a normalization of integer samples."""


@dataclass(frozen=True)
class PcmFormat:
    dtype: np.dtype[np.integer]
    full_scale: float
    """The distance from the zero level that represents an amplitude of 1."""

    def quantize(self, signal: Array) -> Array:
        """Map `signal` from [-1, 1] to integers. Unsigned types use offset binary."""
        limit = min(self.full_scale, 2.0**52)  # Larger integers are not exact in float64.
        samples = np.clip(np.rint(np.asarray(signal, np.float64) * limit), -limit, limit - 1)
        return np.asarray(samples + limit * (self.dtype.kind == "u")).astype(self.dtype)


def _get_scalar(value: Value) -> float | None:
    array = get_constant(value) if value.info.shape is not None else None
    return abs(float(array.flat[0])) if array is not None and array.size == 1 else None


def _get_node_gain(node: Node, value: Value) -> float | None:
    """Return the factor that `node` applies to `value`, or None if it does more than scale it."""
    is_first = node.inputs[0] is value
    if node.op in _GAIN_PRESERVING_OPERATORS:
        return 1 if is_first or node.op in _VARIADIC_OPERATORS else None
    if node.op == "Mul" or (node.op == "DequantizeLinear" and is_first):
        return _get_scalar(node.inputs[1 if is_first else 0])
    divisor = _get_scalar(node.inputs[1]) if node.op == "Div" and is_first else None
    return 1 / divisor if divisor else None


def _measure_input_gain(scope: Scope, name: str) -> float | None:
    """Return the largest gain with which input `name` reaches a floating-point computation.

    Return None if it reaches none, as for token IDs, which are only used as indices.
    """
    gains = {name: 1.0}
    final_gains = []
    for node in iterate_inferred_nodes(scope):
        for value in node.inputs:
            if value.name not in gains or node.op in ("Shape", "Size"):
                continue
            if (node_gain := _get_node_gain(node, value)) is not None:
                for output in node.outputs:
                    gain = gains[value.name] * node_gain
                    gains[output.name] = max(gains.get(output.name, 0), gain)
            elif not value.info.dtype or _get_dtype(value.info.dtype).kind not in "iub":
                final_gains.append(gains[value.name])
    return max(final_gains, default=None)


def _get_dtype(element_type: int) -> np.dtype[np.integer]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))


def _has_integer_type(model_input: InputSpec) -> bool:
    return bool(model_input.dtype) and _get_dtype(model_input.dtype).kind in "iu"


def _make_format(model_input: InputSpec, gain: float | None) -> PcmFormat:
    dtype = _get_dtype(model_input.dtype)
    # No audio format has more than 32 bits.
    bit_count = min(8 * dtype.itemsize, 32)
    if gain and gain <= _MAX_NORMALIZING_GAIN:
        # Rounding makes the divisors 32767 and 32768 equivalent.
        bit_count = min(8 * dtype.itemsize, round(-math.log2(gain)) + 1)
    return PcmFormat(dtype, 2.0 ** (bit_count - 1))


def infer_pcm_format(scope: Scope, model_input: InputSpec) -> PcmFormat:
    """Use the range that the model's own scale implies, or else the range of the input's type."""
    return _make_format(model_input, _measure_input_gain(scope, model_input.name))


def find_pcm_inputs(scope: Scope) -> Mapping[str, PcmFormat]:
    """Return the format of each integer input that holds samples, not lengths, IDs or a mask.

    Such an input is converted to floating point, and is normalized, int16 or the largest input.
    """
    inputs = get_input_specs(scope.model.proto)
    sizes = {name: math.prod(shape) for name, shape in guess_shapes(inputs, 2, 4096).items()}
    # A mask has the size of its signal, so a tie goes to the floating-point input.
    largest = max(inputs, key=lambda x: (sizes[x.name], not _has_integer_type(x)), default=None)
    formats = {}
    for model_input in filter(_has_integer_type, inputs):
        gain = _measure_input_gain(scope, model_input.name)
        # A scalar, or one value for each batch item, is a length or a rate.
        is_vector = len(model_input.shape or ()) <= 1 and model_input is not largest
        has_sample_axis = sizes[model_input.name] > 2 and not is_vector
        is_int16 = _get_dtype(model_input.dtype) == np.int16
        is_normalized = 0 < (gain or 1) <= _MAX_NORMALIZING_GAIN
        is_signal = is_normalized or is_int16 or model_input is largest
        if gain is not None and has_sample_axis and is_signal:
            formats[model_input.name] = _make_format(model_input, gain)
    return formats
