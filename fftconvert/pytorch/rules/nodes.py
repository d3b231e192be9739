"""Emits ONNX nodes directly, with explicit result shapes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..complex_tensor import is_same_shape

BASE_OPSET = 18
"""The opset of PyTorch's own translations. Its exporter upgrades them together with ours."""


def emit_onnx_node(
    op_type: str, inputs: Sequence[Any], shape: Sequence[Any], **attributes: Any
) -> Tensor:
    operands = [
        x if x is None or isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=torch.int64)
        for x in inputs
    ]
    return torch.onnx.ops.symbolic(
        op_type, operands, attributes, dtype=inputs[0].dtype, shape=shape, version=BASE_OPSET
    )


def annotate_shape(x: Tensor, shape: Sequence[Any]) -> Tensor:
    """Declare the `shape` of `x`. Tracing cannot prove that slice lengths sum to the extent."""
    return x if is_same_shape(x.shape, shape) else emit_onnx_node("Identity", [x], shape)
