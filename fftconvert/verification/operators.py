"""Classifies ONNX operators by how they round. The passes have their own table."""

from collections.abc import Sequence

import numpy as np
import onnx

from ..graph.foreign import get_foreign_name
from ..graph.ir import Array

DENSE_OPERATORS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum")
CONTRIB_OPERATORS = ("Rfft", "Irfft", "ComplexMul", "ComplexMulConj")
"""The com.microsoft operators that have no CPU kernel in onnxruntime."""
LONG_SUM_OPERATORS = {"ReduceSum", "ReduceMean", "CumSum"}
COMPARISON_OPERATORS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"}
EXACT_OPERATORS = set(
    """Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Concat Gather GatherND
    ScatterND Pad Expand Tile Where Cast CastLike ToHalf ToBfloat Neg Abs Sign Max Min Clip Relu
    Floor Ceil Round ReduceMax ReduceMin""".split()
)
"""The operators whose result is bit-identical in every implementation."""
APPROXIMATED_OPERATORS = set(
    "Sigmoid Softplus Gelu Mish Elu Selu HardSigmoid HardSwish Sin Cos Log".split()
)
"""The operators whose absolute error does not shrink with their result."""
GLUE_OPERATORS = set(
    """Add Sub Neg Identity Concat Transpose Squeeze Unsqueeze Mul Div Reshape Flatten Slice Split
    Gather Pad Expand ReduceSum""".split()
)
"""The layout and scaling operators that a conversion both removes and adds."""


def is_fourier_transform(node: onnx.NodeProto) -> bool:
    name = (get_foreign_name(node) or node.op_type).lower()
    is_known = bool(get_foreign_name(node)) or name in ("dft", "stft", "rfft", "irfft")
    return is_known and "shift" not in name and any(x in name for x in ("fft", "dft", "stft"))


def has_finite_result(op_type: str, operands: Sequence[Array]) -> bool:
    """Return whether the exact result is finite, so that an infinity in it is an overflow."""
    has_pole = op_type in ("Div", "Log", "Pow", "Reciprocal")
    return all(np.isfinite(x).all() and (not has_pole or x.all()) for x in operands)
