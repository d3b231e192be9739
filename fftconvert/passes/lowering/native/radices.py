"""The cost model that factors a native transform into matrix products."""

import math
from functools import lru_cache

from fftconvert_plugins.compiler.factor import iterate_smooth_lengths, list_factorizations

# Picoseconds per real scalar, measured with TensorRT-RTX 1.6 on an H200; see docs/performance.md.
_DENSE_COST = 9.0
_RADIX_PASS_COST = 12.0
_COST_PER_TERM = 0.026
_BLUESTEIN_COST = 6.0
_TILE_TERM_COUNT = 32
"""A product over fewer terms still occupies a whole Tensor Core tile."""
_MAX_RADIX = 1024


def _estimate_cost(radices: tuple[int, ...], part_count: int) -> float:
    if len(radices) == 1:
        return _DENSE_COST + _COST_PER_TERM * part_count * radices[0]
    return sum(
        _RADIX_PASS_COST * max(1, _TILE_TERM_COUNT / term_count) + _COST_PER_TERM * term_count
        for term_count in (part_count * radices[0], *(2 * radix for radix in radices[1:]))
    )


@lru_cache(maxsize=1024)
def _select_factorization(length: int, part_count: int) -> tuple[float, tuple[int, ...]]:
    """Return the minimum cost over the factorizations of `length`, and that factorization."""
    if length == 1:
        return _estimate_cost((1,), part_count), (1,)
    options = (r for count in range(1, 5) for r in list_factorizations(length, count, _MAX_RADIX))
    return min(((_estimate_cost(r, part_count), r) for r in options), default=(math.inf, ()))


def select_radices(length: int, part_count: int) -> tuple[int, ...]:
    """Return the cheapest radices. A product above `length` is Bluestein's convolution length."""
    padded_length = next(iterate_smooth_lengths(2 * length - 1))
    cost, radices = _select_factorization(padded_length, 2)
    bluestein_cost = (2 * cost + _BLUESTEIN_COST) * 2 * padded_length / (part_count * length)
    return min(_select_factorization(length, part_count), (bluestein_cost, radices))[1]
