"""The traits of operators, by their qualified type as `get_op_type` returns it."""

import enum
from functools import cache


class Trait(enum.Flag):
    ELEMENTWISE = enum.auto()
    """Each output element depends only on the broadcast inputs at its own index."""
    PREDICATE = enum.auto()
    """An element-wise operator with a Boolean result."""
    CAST = enum.auto()
    LAYOUT = enum.auto()
    """Copies elements by their index, as its `IndexMap` describes."""
    RESHAPE = enum.auto()
    """A layout operator that keeps the row-major order of the elements."""
    GATHER = enum.auto()
    SCATTER = enum.auto()
    REDUCTION = enum.auto()
    MATRIX_PRODUCT = enum.auto()
    CONVOLUTION = enum.auto()
    COMPLEX_PRODUCT = enum.auto()
    WINDOW = enum.auto()
    SPECTRAL = enum.auto()
    """A transform or a part of one, which a pattern matcher must see and validate."""
    RANDOM = enum.auto()
    CONTROL_FLOW = enum.auto()
    RECURRENT = enum.auto()
    ZERO_PRESERVING = enum.auto()
    """An element-wise function of one tensor that maps 0 to 0."""


_TABLE = {
    Trait.ELEMENTWISE: """
        Acos Acosh Add Clip Cos Cosh Div Exp HardSigmoid Log Max Mean Min Mod Mul Pow Reciprocal
        Sigmoid Softplus Sub Sum Where
        """,
    Trait.ELEMENTWISE | Trait.ZERO_PRESERVING: """
        Abs Asin Asinh Atan Atanh Ceil Celu Elu Erf Floor Gelu HardSwish LeakyRelu Mish Neg PRelu
        Relu Round Selu Sign Sin Sinh Softsign Sqrt Tan Tanh
        """,
    Trait.ELEMENTWISE | Trait.PREDICATE: """
        And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Xor
        """,
    Trait.ELEMENTWISE | Trait.CAST | Trait.ZERO_PRESERVING: "Cast CastLike",
    Trait.LAYOUT: "Concat Expand Pad Slice Split Tile Transpose",
    Trait.LAYOUT | Trait.RESHAPE: "Flatten Identity Reshape Squeeze Unsqueeze",
    Trait.LAYOUT | Trait.GATHER: "Gather",
    Trait.GATHER: "GatherElements GatherND",
    Trait.SCATTER: "ScatterElements ScatterND",
    Trait.REDUCTION: """
        ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
        ReduceSum ReduceSumSquare
        """,
    Trait.MATRIX_PRODUCT: "Einsum Gemm MatMul",
    Trait.CONVOLUTION: "Conv ConvTranspose",
    Trait.SPECTRAL: "Col2Im DFT MelWeightMatrix STFT com.microsoft.Irfft com.microsoft.Rfft",
    Trait.SPECTRAL | Trait.COMPLEX_PRODUCT: "com.microsoft.ComplexMul com.microsoft.ComplexMulConj",
    Trait.SPECTRAL | Trait.WINDOW: "BlackmanWindow HammingWindow HannWindow",
    Trait.RANDOM: """
        Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike
        """,
    Trait.CONTROL_FLOW: "If Loop Scan",
    Trait.RECURRENT: "GRU LSTM RNN",
}


@cache
def get_op_types(traits: Trait) -> frozenset[str]:
    """Return the operator types that have any of `traits`."""
    return frozenset(
        name for key, names in _TABLE.items() if key & traits for name in names.split()
    )


def has_trait(op_type: str, traits: Trait) -> bool:
    """Whether `op_type` has any of `traits`."""
    return op_type in get_op_types(traits)
