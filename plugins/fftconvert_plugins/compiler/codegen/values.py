"""Real and complex values in registers. Arithmetic on them appends lines to a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .index import Condition


def format_literal(value: float) -> str:
    if not np.isfinite(single := np.float32(value)):
        return f"__uint_as_float({single.view(np.uint32)}u)"
    return f"{float(single):.9e}f"


def _is_unit(factor: float) -> bool:
    return math.isclose(abs(factor), 1, rel_tol=1e-12)


@dataclass(frozen=True)
class Real:
    """`factor * name`. The factor is deferred to the next sum, where an FMA applies it for free.

    A factor of zero is the constant zero, which eliminates the arithmetic on padded samples.
    """

    define_variable: Callable[[str], str]
    """Assigns a float expression to a new variable, and returns its name."""
    name: str
    factor: float = 1.0

    def __str__(self) -> str:
        if not self.factor:
            return "0.0f"
        if _is_unit(self.factor):
            return self.name if self.factor > 0 else f"(-{self.name})"
        return f"({format_literal(self.factor)} * {self.name})"

    def define_real(self, source: str, factor: float = 1.0) -> Real:
        """Returns a new value in the same kernel."""
        return Real(self.define_variable, self.define_variable(source), factor)

    def __neg__(self) -> Real:
        return self * -1

    def __mul__(self, other: Real | float) -> Real:
        if not isinstance(other, Real):
            return Real(self.define_variable, self.name, self.factor * other)
        if not (self.factor and other.factor):
            return self * 0
        return self.define_real(f"{self.name} * {other.name}", self.factor * other.factor)

    def __add__(self, other: Real) -> Real:
        if not (self.factor and other.factor):
            return self if self.factor else other
        first, second = sorted(
            (self, other), key=lambda v: (not _is_unit(v.factor), -abs(v.factor))
        )
        return self.define_real(f"{first.name} + {second * (1 / first.factor)}", first.factor)

    def __sub__(self, other: Real) -> Real:
        return self + -other


@dataclass(frozen=True)
class Complex:
    re: Real
    im: Real

    @staticmethod
    def from_real(value: Real) -> Complex:
        return Complex(value, value * 0)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.re - other.re, self.im - other.im)

    def __mul__(self, other: Complex | complex) -> Complex:
        re, im = (other.re, other.im) if isinstance(other, Complex) else (other.real, other.imag)
        return Complex(self.re * re - self.im * im, self.im * re + self.re * im)

    def conjugate(self) -> Complex:
        return Complex(self.re, -self.im)


def select_real(condition: Condition, if_true: Real, if_false: Real) -> Real:
    if isinstance(condition, bool):
        return if_true if condition else if_false
    if not (factor := if_false.factor or if_true.factor):
        return if_false
    return if_false.define_real(
        f"{condition} ? {if_true * (1 / factor)} : {if_false * (1 / factor)}", factor
    )


def select_complex(condition: Condition, if_true: Complex, if_false: Complex) -> Complex:
    return Complex(
        select_real(condition, if_true.re, if_false.re),
        select_real(condition, if_true.im, if_false.im),
    )
