"""Emits matrix products that keep fp32 accuracy on hardware that multiplies in TF32."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto

from ....graph.ir import Array, Value, get_known_shape
from ....graph.labeled_value import LabeledValue
from ...heuristics import TENSOR_CORE_COLUMN_ALIGNMENT as ALIGNMENT
from ..emitter import Emitter


@dataclass(frozen=True)
class MatmulEmitter:
    """With `splits_operands`, x w is computed as low(x) w + high(x) low(w) + high(x) high(w).

    A high part is rounded to bf16, so TF32 represents it exactly. The small terms come first,
    because Tensor Cores truncate their accumulator.
    """

    emitter: Emitter
    splits_operands: bool

    def _split_high_low(self, operand: Any) -> tuple[Any, Any]:
        if isinstance(operand, np.ndarray):
            high = operand.astype(ml_dtypes.bfloat16).astype(np.float64)
            return high, operand - high
        rounded = self.emitter.cast_value(operand, TensorProto.BFLOAT16)
        rounded = self.emitter.cast_value(rounded, TensorProto.FLOAT)
        return rounded, self.emitter.emit_op("Sub", operand, rounded)

    def _prepare_operands(
        self, data: Value, data_axis: int, weights: Any, weights_axis: int
    ) -> tuple[Value, Any]:
        """Concatenate the split terms of `data` and `weights` along their contracted axes."""
        if not self.splits_operands:
            return data, weights
        high, low = self._split_high_low(data)
        terms = weights, *self._split_high_low(weights)[::-1]
        data = self.emitter.emit_op("Concat", low, high, high, axis=data_axis)
        if isinstance(weights, np.ndarray):
            return data, np.concatenate(terms, weights_axis)
        return data, self.emitter.emit_op("Concat", *terms, axis=weights_axis)

    def _truncate_columns(self, value: Value, count: int) -> Value:
        return self.emitter.slice_axis(
            LabeledValue.from_axis_indices(value), len(get_known_shape(value)) - 1, 0, count
        ).value

    def multiply_right(self, data: Value, weights: Array | Value) -> Value:
        """Emit `data @ weights`."""
        if not isinstance(weights, np.ndarray):
            return self.emitter.emit_op("MatMul", *self._prepare_operands(data, -1, weights, 0))
        count = weights.shape[1]
        padding = -count % (ALIGNMENT if count > 4 * ALIGNMENT else 4)
        operands = self._prepare_operands(data, -1, np.pad(weights, ((0, 0), (0, padding))), 0)
        return self._truncate_columns(self.emitter.emit_op("MatMul", *operands), count)

    def multiply_left(self, weights: Array, data: Value) -> Value:
        """Emit `weights @ data`."""
        return self.emitter.emit_op("MatMul", *self._prepare_operands(data, -2, weights, 1)[::-1])

    def emit_conv(self, data: Value, weights: Array) -> Value:
        """Convolve [batch, channels, steps] with [outputs, channels, taps], with channels last."""
        padded = np.pad(weights, ((0, -len(weights) % ALIGNMENT), (0, 0), (0, 0)))
        product = self.emitter.emit_op("Conv", *self._prepare_operands(data, 1, padded, 1))
        product = self.emitter.emit_op("Transpose", product, perm=[0, 2, 1])
        return self._truncate_columns(product, len(weights))
