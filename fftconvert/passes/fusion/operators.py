"""Recognizes the operators, products and filters that can be fused."""

import math

from ...graph.dims import to_static_shape
from ...graph.einsum import get_product_subscripts
from ...graph.ir import (
    Node,
    get_constant,
    get_info,
    get_known_shape,
    get_op_type,
    get_optional_input,
    get_shape,
)
from ...graph.op_traits import Trait, get_op_types
from .. import dataflow
from ..heuristics import (
    MAX_FILTER_TAPS,
    MAX_MODE_CONTRACTION_LENGTH,
    MAX_MODE_WEIGHT_USES,
    MAX_SMALL_MATRIX_WEIGHTS,
)
from .budget import UnfusableError
from .elementwise import ELEMENTWISE, REDUCTION_OPERATORS

LAYOUTS = get_op_types(Trait.LAYOUT) | {"ScatterND"}
FUSABLE_OP_TYPES = ELEMENTWISE | LAYOUTS | REDUCTION_OPERATORS | get_op_types(Trait.COMPLEX_PRODUCT)


def get_reduced_axes(node: Node) -> list[int]:
    if not (axes := dataflow.get_reduced_axes(node)):
        raise UnfusableError("its axes are unknown or empty")
    return sorted(set(axes))


def is_mode_product(node: Node) -> bool:
    """Whether `node` is an Einsum with a small matrix for each mode, as in a neural operator.

    Tensor Cores do not speed up such a product, because each weight is used only a few times.
    """
    if (
        get_op_type(node) != "Einsum"
        or len(node.inputs) != 2
        or not (axes := get_product_subscripts(node))
    ):
        return False
    weight_index = next((i for i in (1, 0) if get_info(node.inputs[i]).is_constant), None)
    if weight_index is None or get_shape(node.outputs[0]) is None:
        return False
    left, right, output_labels = map(set, axes)
    weight_shape = to_static_shape(get_known_shape(node.inputs[weight_index])) or ()
    sizes = dict(zip(axes[weight_index], weight_shape, strict=False))
    summed = (left | right) - output_labels
    output_sizes = zip(axes[2], get_known_shape(node.outputs[0]), strict=True)
    batch_sizes = (size for label, size in output_sizes if label not in sizes)
    return (
        bool(left & right & output_labels)
        and summed <= sizes.keys()
        and math.prod(sizes[axis] for axis in summed) <= MAX_MODE_CONTRACTION_LENGTH
        and math.prod(size for size in batch_sizes if isinstance(size, int)) <= MAX_MODE_WEIGHT_USES
    )


def get_short_filter_taps(node: Node) -> list[float] | None:
    """Return the taps of a short single-channel Conv, such as a pre-emphasis filter, or None."""
    if (
        get_op_type(node) != "Conv"
        or get_optional_input(node, 2)
        or get_shape(node.outputs[0]) is None
    ):
        return None
    sizes = to_static_shape(get_shape(node.inputs[1]) or ()) or ()
    if len(sizes) != 3 or sizes[:2] != (1, 1) or sizes[2] > MAX_FILTER_TAPS:
        return None
    is_plain = node.attrs.get("auto_pad", "NOTSET") == "NOTSET" and not node.is_malformed
    taps = get_constant(node.inputs[1])
    return taps.astype(float).ravel().tolist() if is_plain and taps is not None else None


def is_small_product(node: Node) -> bool:
    """Whether `node` is a MatMul with a small constant matrix, such as the DCT of an MFCC."""
    if get_op_type(node) != "MatMul":
        return False
    shapes = (
        to_static_shape(get_shape(value) or ()) or ()
        for value in node.inputs
        if get_info(value).is_constant
    )
    return any(len(sizes) == 2 and math.prod(sizes) <= MAX_SMALL_MATRIX_WEIGHTS for sizes in shapes)
