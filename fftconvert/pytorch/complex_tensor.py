"""A complex tensor that is represented by real tensors, and its arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

type Part = "Tensor | float"
"""A real or imaginary part. The literal 0 marks an absent part, which emits no operator."""
type Operand = "ComplexTensor | Tensor | complex"


def is_same_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether the shapes are equal for all inputs. Unlike `==`, this adds no guard."""
    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


class ComplexTensor:
    """Stored as `[..., 2]` pairs or as two parts. The other form is computed on first use.

    Transforms and layout operators use pairs and arithmetic uses parts, so a chain of either
    kind needs no conversion.
    """

    def __init__(
        self, *components: Tensor, is_zero: bool = False, real_bins: tuple[int, int] | None = None
    ) -> None:
        self.components = components
        """One tensor of pairs, or the real part and the imaginary part."""
        self.is_zero = is_zero
        self.is_paired = len(components) == 1
        self.real_bins = real_bins
        """For the spectrum of a real signal, its axis and the transform's length."""

    @classmethod
    def from_parts(cls, real: Part, imag: Part) -> ComplexTensor:
        """Broadcast `real` and `imag`, of which one may be a Python number."""
        if not isinstance(real, Tensor):
            real = torch.full_like(imag, real)
        if not isinstance(imag, Tensor):
            imag = torch.full_like(real, imag)
        if not is_same_shape(real.shape, imag.shape):
            real, imag = torch.broadcast_tensors(real, imag)
        return cls(real, imag)

    @cached_property
    def pairs(self) -> Tensor:
        return self.components[0] if self.is_paired else torch.stack(self.components, -1)

    @cached_property
    def real(self) -> Tensor:
        return self.pairs.select(-1, 0) if self.is_paired else self.components[0]

    @cached_property
    def imag(self) -> Tensor:
        return self.pairs.select(-1, 1) if self.is_paired else self.components[1]

    @property
    def shape(self) -> Any:
        return self.components[0].shape[:-1] if self.is_paired else self.components[0].shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        """The real dtype of the parts."""
        return self.components[0].dtype

    def map(self, function: Callable[[Tensor], Tensor]) -> ComplexTensor:
        """Apply to both parts a `function` that also accepts the extra last axis of the pairs."""
        return ComplexTensor(*map(function, self.components))

    def to(self, dtype: torch.dtype) -> ComplexTensor:
        return self if dtype == self.dtype else self.map(lambda x: x.to(dtype))

    def conj(self) -> ComplexTensor:
        return ComplexTensor(self.real, -self.imag)

    def __neg__(self) -> ComplexTensor:
        return self.map(torch.neg)

    def __add__(self, other: Operand) -> ComplexTensor:
        return add(self, other)

    def __sub__(self, other: Operand) -> ComplexTensor:
        return add(self, other, -1)

    def __rsub__(self, other: Operand) -> ComplexTensor:
        return add(other, self, -1)

    def __mul__(self, other: Operand) -> ComplexTensor:
        return multiply(self, other)

    def __truediv__(self, other: Operand) -> ComplexTensor:
        return divide(self, other)

    def __rtruediv__(self, other: Operand) -> ComplexTensor:
        return divide(other, self)


def is_complex(value: Any) -> bool:
    return isinstance(value, ComplexTensor | complex)


def get_parts(value: Any) -> tuple[Part, Part]:
    return (value.real, value.imag) if is_complex(value) else (value, 0)


def to_complex(value: ComplexTensor | Tensor) -> ComplexTensor:
    return value if isinstance(value, ComplexTensor) else ComplexTensor.from_parts(value, 0)


def map_components(value: ComplexTensor | Tensor, function: Callable[[Tensor], Tensor]) -> Any:
    """Apply `function` to a real tensor, or as `ComplexTensor.map` does to a complex one."""
    return value.map(function) if isinstance(value, ComplexTensor) else function(value)


def cast_operand(value: Any, dtype: torch.dtype) -> Any:
    """Cast a tensor, or both parts of one, to the real `dtype`. Python numbers are unchanged."""
    return (
        value.to(dtype)
        if isinstance(value, ComplexTensor | Tensor) and value.dtype != dtype
        else value
    )


def _is_literal(part: Part, literal: int) -> bool:
    return isinstance(part, int | float) and part == literal


def _add_parts(a: Part, b: Part, sign: int = 1) -> Part:
    if _is_literal(b, 0):
        return a
    if _is_literal(a, 0):
        return b if sign > 0 else -b
    return a + b if sign > 0 else a - b


def _multiply_parts(a: Part, b: Part) -> Part:
    if _is_literal(a, 1):
        return b
    return a if _is_literal(b, 1) else a * b


def add(a: Operand, b: Operand, sign: int = 1) -> ComplexTensor:
    if len(pairs := [z.pairs for z in (a, b) if isinstance(z, ComplexTensor) and z.is_paired]) == 2:
        return ComplexTensor(_add_parts(pairs[0], pairs[1], sign))
    return ComplexTensor.from_parts(
        *(_add_parts(x, y, sign) for x, y in zip(get_parts(a), get_parts(b), strict=True))
    )


def apply_bilinear(product: Callable[[Any, Any], Any], a: Operand, b: Operand) -> ComplexTensor:
    """Compute (p + iq)(r + is) for any `product` that is linear in both operands."""

    def compute_term(x: Part, y: Part) -> Part:
        return 0 if _is_literal(x, 0) or _is_literal(y, 0) else product(x, y)

    (p, q), (r, s) = get_parts(a), get_parts(b)
    return ComplexTensor.from_parts(
        _add_parts(compute_term(p, r), compute_term(q, s), -1),
        _add_parts(compute_term(p, s), compute_term(q, r)),
    )


def _apply_real_operand(
    operation: Callable[[Any, Any], Any], z: ComplexTensor, factor: Any
) -> ComplexTensor:
    if z.is_paired and isinstance(factor, Tensor) and factor.ndim:
        factor = factor.unsqueeze(-1)
    return z.map(lambda x: operation(x, factor))


def multiply(a: Operand, b: Operand) -> ComplexTensor:
    for z, other in ((a, b), (b, a)):
        if isinstance(other, complex) and not other.imag:
            other = other.real
        if isinstance(z, ComplexTensor) and not is_complex(other):
            return _apply_real_operand(_multiply_parts, z, other)
        if isinstance(z, Tensor) and not is_complex(other):
            return ComplexTensor.from_parts(z * other, 0)
    return apply_bilinear(_multiply_parts, a, b)


def divide(a: Operand, b: Operand) -> ComplexTensor:
    if isinstance(b, complex):
        return multiply(a, 1 / b)
    if isinstance(b, ComplexTensor):
        # The divisor is scaled first, so that its squares neither overflow nor underflow.
        scale = torch.maximum(b.real.abs(), b.imag.abs())
        c = b.real / scale
        d = b.imag / scale
        return divide(multiply(a, ComplexTensor(c, -d)), c * b.real + d * b.imag)
    if isinstance(a, ComplexTensor):
        return _apply_real_operand(torch.div, a, b)
    return ComplexTensor.from_parts(*(part / b for part in get_parts(a)))
