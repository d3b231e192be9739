"""Matrix products, einsum and convolutions: four real products, or two if an operand is real."""

from typing import Any

import torch

from ..complex_tensor import ComplexTensor, add, apply_bilinear, cast_operand, multiply, to_complex
from .table import Call, register_rule


@register_rule("bmm dot linalg_cross matmul mm mv")
def _lower_product(call: Call) -> ComplexTensor:
    first, second, *_ = call.arguments
    factors = (cast_operand(call[name], call.dtype) for name in (first, second))
    return apply_bilinear(lambda a, b: call.invoke(**{first: a, second: b}), *factors)


@register_rule("vdot")
def _lower_vdot(call: Call) -> ComplexTensor:
    return apply_bilinear(torch.dot, call["self"].conj(), call["other"])


@register_rule("addmm addmv baddbmm")
def _lower_addmm(call: Call) -> ComplexTensor:
    term, a, b = call.positional
    product = apply_bilinear(torch.matmul, a, b) * call["alpha"]
    return product if call["beta"] == 0 else add(product, multiply(term, call["beta"]))


@register_rule("einsum")
def _lower_einsum(call: Call) -> ComplexTensor:
    """Takes one or two operands. PyTorch has already decomposed an einsum of more."""
    equation = call["equation"]
    operands = [cast_operand(x, call.dtype) for x in call["tensors"]]
    if len(operands) == 1:
        z = to_complex(operands[0])
        return ComplexTensor(torch.einsum(equation, z.real), torch.einsum(equation, z.imag))
    return apply_bilinear(lambda a, b: torch.einsum(equation, a, b), *operands)


@register_rule(
    "linear convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)
def _lower_layer(call: Call) -> Any:
    x, weight, bias = call.positional[:3]
    product = apply_bilinear(lambda a, b: call.invoke(input=a, weight=b, bias=None), x, weight)
    if bias is None:
        return product
    spatial_dims = [1] * (0 if call.name == "linear" else weight.ndim - 2)
    return product + ComplexTensor(
        bias.real.reshape(-1, *spatial_dims), bias.imag.reshape(-1, *spatial_dims)
    )
