"""Classes of element types, and the casts between them that preserve values."""

from onnx import TensorProto

from .ir import Node, Value, get_dtype, get_op_type
from .op_traits import Trait, has_trait

FLOAT_DTYPES = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE
INDEX_DTYPES = TensorProto.INT32, TensorProto.INT64


def has_index_dtype(value: Value) -> bool:
    """Whether index arithmetic in the dtype of `value` neither rounds nor overflows."""
    return get_dtype(value) in INDEX_DTYPES


def is_wide_float(value: Value) -> bool:
    """Whether the dtype of `value` is a float of at least fp32's precision and range."""
    return get_dtype(value) in (TensorProto.FLOAT, TensorProto.DOUBLE)


def is_lossless_cast(node: Node) -> bool:
    """Whether `node` is a cast that preserves indices, and other values up to fp32 rounding."""
    if not has_trait(get_op_type(node), Trait.CAST):
        return False
    source = node.inputs[0]
    result = node.outputs[0]
    if is_wide_float(result):
        return has_index_dtype(source) or get_dtype(source) in FLOAT_DTYPES
    return get_dtype(source) == get_dtype(result) != 0 or (
        has_index_dtype(source) and has_index_dtype(result)
    )
