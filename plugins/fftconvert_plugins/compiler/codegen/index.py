"""Integers and conditions as C source. Their bounds let range checks fold during generation."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...symbolic.bounds import Bounds, clamp_to_nonnegative, divide_bounds, multiply_bounds

type Condition = bool | str
"""A constant, or C source that is evaluated at run time."""


def join_and(*conditions: Condition) -> Condition:
    if False in conditions:
        return False
    return (
        " && ".join(f"({condition})" for condition in conditions if condition is not True) or True
    )


def negate_condition(condition: Condition) -> Condition:
    return not condition if isinstance(condition, bool) else f"!({condition})"


def join_or(*conditions: Condition) -> Condition:
    return negate_condition(join_and(*map(negate_condition, conditions)))


@dataclass(frozen=True)
class Index:
    """The source `base + offset`, within [low, high]. `offset` becomes an immediate operand."""

    base: str
    offset: int = 0
    low: float = -math.inf
    high: float = math.inf

    @property
    def bounds(self) -> Bounds:
        return self.low, self.high

    def __str__(self) -> str:
        if not self.base:
            return str(self.offset)
        return f"({self.base} + {self.offset})" if self.offset else self.base

    def __add__(self, other: Index | int) -> Index:
        other = to_index(other)
        base = (
            f"({self.base} + {other.base})" if self.base and other.base else self.base or other.base
        )
        return Index(base, self.offset + other.offset, self.low + other.low, self.high + other.high)

    def __mul__(self, other: Index | int) -> Index:
        other = to_index(other)
        if self.base and other.base:
            return Index(
                f"({self} * {other})", 0, 0 if min(self.low, other.low) >= 0 else -math.inf
            )
        if other.base:
            return other * self
        factor = other.offset
        if factor == 0 or not self.base:
            return to_index(self.offset * factor)
        base = self.base if factor == 1 else f"({self.base} * {factor})"
        return Index(base, self.offset * factor, *multiply_bounds(self.bounds, other.bounds))

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __floordiv__(self, divisor: Index | int) -> Index:
        source = f"quotient({self}, {divisor})"
        if isinstance(divisor, Index):
            return Index(source, 0, 0, self.high)
        if divisor == 1:
            return self
        return _make_index(
            source, 0, *divide_bounds(clamp_to_nonnegative(self.bounds), (divisor, divisor))
        )

    def __mod__(self, divisor: Index | int) -> Index:
        source = f"modulo({self}, {divisor})"
        if isinstance(divisor, Index):
            return Index(source, 0, 0, divisor.high - 1)
        quotient = self // divisor
        return (
            _make_index(source, 0, 0, divisor - 1)
            if quotient.base
            else self - quotient.offset * divisor
        )

    def __lt__(self, other: Index | int) -> Condition:
        other = to_index(other)
        if self.high < other.low:
            return True
        return False if self.low >= other.high else f"{self} < {other}"

    def __ge__(self, other: Index | int) -> Condition:
        return negate_condition(self < other)

    def is_equal_to(self, value: int) -> Condition:
        if not self.low <= value <= self.high:
            return False
        return f"{self} == {value}" if self.base else True

    def narrow_bounds(self, low: float, high: float) -> Index:
        """Returns the same value with bounds that the caller's guard establishes."""
        low = max(self.low, low)
        high = min(self.high, high)
        return _make_index(self.base, self.offset, low, high) if low <= high else self

    def clamp_to(self, maximum: Index | int) -> Index:
        maximum = to_index(maximum)
        return select_index(self < maximum + 1, self, maximum).narrow_bounds(
            -math.inf, maximum.high
        )

    def to_64_bits(self) -> Index:
        return Index(f"(long long){self}", 0, self.low, self.high)


def to_index(value: Index | int) -> Index:
    return value if isinstance(value, Index) else Index("", value, value, value)


def _make_index(base: str, offset: int, low: float, high: float) -> Index:
    return to_index(int(low)) if low == high else Index(base, offset, low, high)


def select_index(condition: Condition, if_true: Index | int, if_false: Index | int) -> Index:
    a = to_index(if_true)
    b = to_index(if_false)
    if isinstance(condition, bool):
        return a if condition else b
    return _make_index(f"({condition} ? {a} : {b})", 0, min(a.low, b.low), max(a.high, b.high))
