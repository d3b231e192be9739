"""Interval arithmetic on inclusive bounds, either of which may be infinite."""

from __future__ import annotations

import math

type Bounds = tuple[float, float]


def multiply_bounds(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def divide_bounds(dividend: Bounds, divisor: Bounds) -> Bounds:
    """Returns the bounds of floor division, in which division by zero gives zero."""
    if divisor[0] < 0:
        return -math.inf, math.inf
    corners = [
        x if math.isinf(x) else x // y
        for x in dividend
        for y in (max(divisor[0], 1), divisor[1])
        if y
    ]
    corners += [0] * (divisor[0] == 0)
    return min(corners), max(corners)


def clamp_to_nonnegative(bounds: Bounds) -> Bounds:
    return max(bounds[0], 0), max(bounds[1], 0)
