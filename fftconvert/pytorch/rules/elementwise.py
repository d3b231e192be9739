"""Element-wise arithmetic and functions."""

import cmath
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..complex_tensor import (
    ComplexTensor,
    Operand,
    add,
    cast_operand,
    divide,
    get_parts,
    is_complex,
    multiply,
    to_complex,
)
from .table import Call, register_rule

_MAX_INTEGER_EXPONENT = 64
"""Integer powers up to this become products, which are exact at zero and on the negative axis."""


def compute_magnitude(z: ComplexTensor) -> Tensor:
    if z.is_paired:
        return torch.linalg.vector_norm(z.pairs, dim=-1)
    return (z.real * z.real + z.imag * z.imag).sqrt()


def _compute_atan2(y: Tensor, x: Tensor) -> Tensor:
    """PyTorch's exporter gives -pi on the negative axis, where a real signal's first bin lies."""
    phase = torch.where(y == 0, y, y / x.abs()).atan()
    return torch.where(x < 0, torch.where(y < 0, -math.pi - phase, math.pi - phase), phase)


def compute_angle(z: ComplexTensor) -> Tensor:
    if z.real_bins is None:
        return _compute_atan2(z.imag, z.real)
    # Bins 0 and n/2 are real. The sign of onnxruntime's rounding error there could flip pi.
    axis, n = z.real_bins
    doubled = torch.arange(z.shape[axis]) * 2
    is_complex_bin = ((doubled != 0) & (doubled != n)).to(z.dtype)
    return _compute_atan2(
        z.imag * is_complex_bin.reshape(-1, *[1] * (z.ndim - 1 - axis % z.ndim)), z.real
    )


def compute_polar(modulus: Tensor, phase: Tensor) -> ComplexTensor:
    return ComplexTensor(modulus * phase.cos(), modulus * phase.sin())


def compute_exp(z: ComplexTensor) -> ComplexTensor:
    return compute_polar(z.real.exp(), z.imag)


def compute_log(z: ComplexTensor) -> ComplexTensor:
    return ComplexTensor(compute_magnitude(z).log(), compute_angle(z))


def _compute_expm1(z: ComplexTensor) -> ComplexTensor:
    # 2 sinh(x/2) exp(x/2) is expm1(x), with no cancellation near zero.
    x, y = z.real, z.imag
    real_expm1 = torch.where(x.abs() < 1, 2 * (x / 2).sinh() * (x / 2).exp(), x.exp() - 1)
    return ComplexTensor(real_expm1 * y.cos() - 2 * (y / 2).sin() ** 2, x.exp() * y.sin())


def _compute_sqrt(z: ComplexTensor) -> ComplexTensor:
    """Computes the smaller part from the larger one, to avoid cancellation."""
    larger = ((compute_magnitude(z) + z.real.abs()) / 2).sqrt()
    smaller = torch.where(larger == 0, larger, z.imag.abs() / (2 * larger))
    is_left_half = z.real < 0
    imag = torch.where(is_left_half, larger, smaller)
    return ComplexTensor(
        torch.where(is_left_half, smaller, larger), torch.where(z.imag < 0, -imag, imag)
    )


def _compute_sign(z: ComplexTensor) -> ComplexTensor:
    modulus = compute_magnitude(z)
    return divide(z, torch.where(modulus == 0, 1.0, modulus))


def _compute_sinh(z: ComplexTensor) -> ComplexTensor:
    return ComplexTensor(z.real.sinh() * z.imag.cos(), z.real.cosh() * z.imag.sin())


def _compute_cosh(z: ComplexTensor) -> ComplexTensor:
    return ComplexTensor(z.real.cosh() * z.imag.cos(), z.real.sinh() * z.imag.sin())


def _compute_tanh(z: ComplexTensor) -> ComplexTensor:
    """Uses the addition formula, whose terms do not overflow."""
    t = z.real.tanh()
    c, s = z.imag.cos(), z.imag.sin()
    return ComplexTensor(t * c, s) / ComplexTensor(c, t * s)


def _compute_sigmoid(z: ComplexTensor) -> ComplexTensor:
    # Numerator and denominator are both scaled by exp(min(x, 0)), so that neither overflows.
    numerator = z.real.clamp(max=0).exp()
    return divide(numerator, compute_polar((-z.real).clamp(max=0).exp(), -z.imag) + numerator)


def _compute_asin(z: ComplexTensor) -> ComplexTensor:
    """This and the next two functions use Kahan's formulas with two square roots."""
    a, b = _compute_sqrt(1 - z), _compute_sqrt(z + 1)
    return ComplexTensor(_compute_atan2(z.real, (a * b).real), (a.conj() * b).imag.asinh())


def _compute_acos(z: ComplexTensor) -> ComplexTensor:
    a, b = _compute_sqrt(1 - z), _compute_sqrt(z + 1)
    return ComplexTensor(2 * _compute_atan2(a.real, b.real), (b.conj() * a).imag.asinh())


def _compute_acosh(z: ComplexTensor) -> ComplexTensor:
    a, b = _compute_sqrt(z - 1), _compute_sqrt(z + 1)
    return ComplexTensor((a.conj() * b).real.asinh(), 2 * _compute_atan2(a.imag, b.real))


def _compute_atanh(z: ComplexTensor) -> ComplexTensor:
    return (compute_log(z + 1) - compute_log(1 - z)) * 0.5


def _compute_integer_power(z: ComplexTensor, n: int) -> ComplexTensor:
    if n < 0:
        return _compute_integer_power(1 / z, -n)
    if n < 2:
        return z if n else ComplexTensor.from_parts(torch.ones_like(z.real), 0)
    root = _compute_integer_power(z, n // 2)
    return root * root * z if n % 2 else root * root


def _compute_power(base: Any, exponent: Any) -> ComplexTensor:
    if not isinstance(base, ComplexTensor | Tensor):
        return compute_exp(multiply(exponent, cmath.log(base)))
    base = to_complex(base)
    if isinstance(exponent, complex) and not exponent.imag:
        exponent = exponent.real
    if isinstance(exponent, int | float):
        if exponent in range(-_MAX_INTEGER_EXPONENT, _MAX_INTEGER_EXPONENT + 1):
            return _compute_integer_power(base, int(exponent))
        if exponent == 0.5:
            return _compute_sqrt(base)
    modulus = compute_magnitude(base)
    phase = compute_angle(base)
    if not is_complex(exponent):
        return compute_polar(modulus**exponent, phase * exponent)
    a, b = get_parts(exponent)
    return compute_polar(
        modulus**a * (-phase * b).exp(),
        phase * a + torch.where(modulus == 0, 1.0, modulus).log() * b,
    )


def _scale_operand(value: Operand, factor: Any) -> Any:
    if factor == 1:
        return value
    is_tensor = isinstance(value, ComplexTensor | Tensor)
    return multiply(value, factor) if is_tensor else value * factor


def _compare_equal(a: Operand, b: Operand) -> Tensor:
    (p, q), (r, s) = get_parts(a), get_parts(b)
    return (p == r) & (q == s)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "complex": ComplexTensor.from_parts,
    "polar": compute_polar,
    "abs": compute_magnitude,
    "angle": compute_angle,
    "sgn": _compute_sign,
    "_conj conj_physical _conj_physical": ComplexTensor.conj,
    "neg": ComplexTensor.__neg__,
    "mul": multiply,
    "div.Tensor div.Scalar": divide,
    "reciprocal": lambda z: 1 / z,
    "pow": _compute_power,
    "sqrt": _compute_sqrt,
    "rsqrt": lambda z: 1 / _compute_sqrt(z),
    "exp": compute_exp,
    "exp2": lambda z: compute_exp(z * math.log(2)),
    "expm1": _compute_expm1,
    "log": compute_log,
    "log2": lambda z: compute_log(z) / math.log(2),
    "log10": lambda z: compute_log(z) / math.log(10),
    "log1p": lambda z: compute_log(z + 1),
    "sigmoid": _compute_sigmoid,
    "sinh": _compute_sinh,
    "cosh": _compute_cosh,
    "tanh": _compute_tanh,
    "sin": lambda z: _compute_sinh(z * 1j) * -1j,
    "cos": lambda z: _compute_cosh(z * 1j),
    "tan": lambda z: _compute_tanh(z * 1j) * -1j,
    "asin": _compute_asin,
    "acos": _compute_acos,
    "atan": lambda z: _compute_atanh(z * 1j) * -1j,
    "asinh": lambda z: _compute_asin(z * 1j) * -1j,
    "acosh": _compute_acosh,
    "atanh": _compute_atanh,
    "lerp": lambda a, b, weight: add(a, multiply(add(b, a, -1), weight)),
}
_PREDICATES: dict[str, Callable[..., Any]] = {
    "eq": _compare_equal,
    "ne": lambda a, b: ~_compare_equal(a, b),
    "isnan": lambda z: z.real.isnan() | z.imag.isnan(),
    "isinf": lambda z: z.real.isinf() | z.imag.isinf(),
    "isfinite": lambda z: z.real.isfinite() & z.imag.isfinite(),
}


def _promote_operands(call: Call) -> list[Any]:
    return [cast_operand(value, call.dtype) for value in call.positional]


for _names, _function in _FUNCTIONS.items():
    register_rule(_names)(lambda call, function=_function: function(*_promote_operands(call)))  # type: ignore[misc]
for _names, _function in _PREDICATES.items():
    register_rule(_names)(lambda call, function=_function: function(*call.positional))  # type: ignore[misc]


@register_rule("add sub rsub")
def _lower_add(call: Call) -> ComplexTensor:
    a, b = _promote_operands(call)[:2]
    if call.name == "rsub":
        a, b = b, a
    return add(a, _scale_operand(b, call["alpha"]), 1 if call.name == "add" else -1)


@register_rule("div.Tensor_mode div.Scalar_mode")
def _lower_divide(call: Call) -> ComplexTensor:
    """PyTorch allows no rounding mode but None here."""
    return divide(*_promote_operands(call))


@register_rule("_neg_view", applies_to_real=True)
def _lower_neg_view(call: Call) -> Any:
    """Tracing records `_neg_view` for the `.imag` of a conjugate."""
    return -call.first


@register_rule("atan2", applies_to_real=True)
def _lower_atan2(call: Call) -> Tensor:
    return _compute_atan2(*_promote_operands(call))
