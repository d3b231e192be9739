"""Rounds a quotient of sizes in integer arithmetic.

PyTorch's exporter computes `ceil(160 * n / 441)` in fp32, which is off by one at some large `n`.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

ROUNDING_MODES = {math.ceil: "ceil", math.floor: "floor", math.trunc: "trunc", round: "round"}
_FP32_PRECISION = 24
_MAX_FLOAT_DENOMINATOR = 1 << 10
"""A float such as 1.5 multiplies exactly. One such as 0.1 has a far larger denominator."""


@dataclass(frozen=True)
class Ratio:
    """`numerator / denominator` of integers or SymInts. The denominator is positive."""

    numerator: Any
    denominator: Any = 1

    @property
    def is_exact(self) -> bool:
        """Whether a float holds the value without rounding."""
        return isinstance(self.denominator, int) and self.denominator.bit_count() == 1

    @property
    def is_integer(self) -> bool:
        return isinstance(self.denominator, int) and self.denominator == 1

    def divide(self, other: "Ratio") -> "Ratio | None":
        """Return the quotient, or None if floats would round more than once."""
        if self.is_exact and other.is_exact and other.numerator > 0:
            return Ratio(self.numerator * other.denominator, self.denominator * other.numerator)
        return None

    def round(self, mode: str) -> Any:
        """Round as the function named `mode` does. `round` takes a tie to the even integer."""
        a, b = self.numerator, self.denominator
        if mode == "round":
            return (2 * a + b - 1 + a // b % 2) // (2 * b)
        if mode == "trunc" and not statically_known_true(a >= 0):
            return torch.sym_max(a, 0) // b - torch.sym_max(-a, 0) // b
        return (a + b - 1) // b if mode == "ceil" else a // b

    def round_fp32(self, mode: str) -> Any:
        """Round to fp32 and then as `round` does, or return None. Exact from 0 to 2**24."""
        a, b = self.numerator, self.denominator
        if not isinstance(b, int) or (mode == "round" and b > 2) or not a >= 0:
            return None
        if mode == "round":
            return self.round(mode)
        # From 2**k on, fp32 rounds to an integer what is within 2**(k - 24) of it.
        margin = previous = 0
        for k in range(_FP32_PRECISION):
            width = (b << k) >> _FP32_PRECISION
            if width > previous and not statically_known_true(a < b << k):
                increment = width - previous
                if 2 * width == b:  # A tie, which goes to the even integer.
                    increment -= (a // b + int(mode != "ceil")) % 2
                margin += increment * torch.sym_min(a // (b << k), 1)
                previous = width
        return (a + b - 1 - margin) // b if mode == "ceil" else (a + margin) // b


def combine_ratios(target: Any, x: Ratio, y: Ratio) -> Ratio | None:
    """Apply the arithmetic operator `target`, unless floats would round more than once."""
    if target is operator.truediv:
        return x.divide(y)
    if target is operator.mul and x.is_exact and y.is_exact:
        return Ratio(x.numerator * y.numerator, x.denominator * y.denominator)
    if target in (operator.add, operator.sub) and (x.is_exact or y.is_exact):
        numerator = target(x.numerator * y.denominator, y.numerator * x.denominator)
        return Ratio(numerator, x.denominator * y.denominator)
    return None


def find_ratio(operand: Any, get_value: Callable[[fx.Node], Any]) -> Ratio | None:
    """Return a Ratio that rounds to the same integers as `operand`, a number or its node."""
    value = get_value(operand) if isinstance(operand, fx.Node) else operand
    if isinstance(value, int | torch.SymInt):
        return Ratio(value)
    if isinstance(value, float) and math.isfinite(value):
        ratio = Ratio(*value.as_integer_ratio())
        return ratio if ratio.denominator <= _MAX_FLOAT_DENOMINATOR else None
    if not isinstance(value, torch.SymFloat):
        return None
    ratios = [find_ratio(argument, get_value) for argument in operand.args]
    match ratios:
        case [Ratio() as x] if operand.target is torch.sym_float:
            return x
        case [Ratio() as x, Ratio() as y]:
            return combine_ratios(operand.target, x, y)
    return None
