"""Reductions that mix the two parts, and medians. Sums and means are in `linear`."""

from typing import Any

import torch
from torch import Tensor

from ..complex_tensor import ComplexTensor, add, cast_operand, to_complex
from .elementwise import compute_angle, compute_exp, compute_log, compute_magnitude, compute_polar
from .table import Call, register_rule


@register_rule("linalg_vector_norm norm")
def _lower_norm(call: Call) -> Tensor:
    return call.invoke(self=compute_magnitude(cast_operand(call.first, call.dtype)))


@register_rule("dist")
def _lower_dist(call: Call) -> Tensor:
    return torch.linalg.vector_norm(
        compute_magnitude(add(call["self"], call["other"], -1)), call["p"]
    )


@register_rule("std std_mean var var_mean")
def _lower_variance(call: Call) -> Any:
    z = call.first
    arguments = call.arguments
    correction = arguments.get("correction", int(arguments.get("unbiased", True)))
    options = {"dim": arguments.get("dim"), "keepdim": arguments.get("keepdim", False)}
    variance = z.real.var(correction=correction, **options) + z.imag.var(
        correction=correction, **options
    )
    variance = variance.sqrt() if call.name.startswith("std") else variance
    if not call.name.endswith("mean"):
        return variance
    return variance, ComplexTensor(z.real.mean(**options), z.imag.mean(**options))


@register_rule("prod")
def _lower_prod(call: Call) -> ComplexTensor:
    z = to_complex(cast_operand(call.first, call.dtype))
    arguments = call.arguments
    phase = compute_angle(z).sum(arguments.get("dim"), keepdim=arguments.get("keepdim", False))
    return compute_polar(call.invoke(self=compute_magnitude(z)), phase)


@register_rule("cumprod")
def _lower_cumprod(call: Call) -> ComplexTensor:
    logarithm = compute_log(to_complex(cast_operand(call.first, call.dtype)))
    return compute_exp(logarithm.map(lambda part: part.cumsum(call["dim"])))


@register_rule("trace")
def _lower_trace(call: Call) -> ComplexTensor:
    return ComplexTensor(call.first.real.diagonal().sum(), call.first.imag.diagonal().sum())


@register_rule("all any count_nonzero logical_and logical_not logical_or logical_xor nonzero")
def _lower_logical(call: Call) -> Tensor:
    arguments = ((name, z) for name, z in call.arguments.items() if isinstance(z, ComplexTensor))
    return call.invoke(**{name: (z.real != 0) | (z.imag != 0) for name, z in arguments})


@register_rule("kthvalue.default median.default median.dim", applies_to_real=True)
def _lower_order_statistic(call: Call) -> Any:
    """PyTorch's exporter has no translation. Of equal elements, another may be indexed."""
    x, axis = (call.first, call["dim"]) if "dim" in call.arguments else (call.first.flatten(), 0)
    rank = call.arguments.get("k", (x.shape[axis] + 1) // 2)
    results = [part.narrow(axis, rank - 1, 1) for part in x.topk(rank, axis, largest=False)]
    if not call.arguments.get("keepdim"):
        results = [part.squeeze(axis) for part in results]
    return results if "dim" in call.arguments else results[0]
