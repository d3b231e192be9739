"""Factorization and roots of unity, shared by the kernels and the native target."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def find_prime_factors(n: int) -> list[int]:
    factors = []
    prime = 2
    while prime * prime <= n:
        while n % prime == 0:
            factors.append(prime)
            n //= prime
        prime += 1
    return [*factors, n] if n > 1 else factors


@lru_cache(maxsize=4096)
def list_factorizations(n: int, factor_count: int, max_factor: int) -> tuple[tuple[int, ...], ...]:
    """Returns every ordered way to write `n` as `factor_count` factors from 2 to `max_factor`."""
    if factor_count == 1:
        return ((n,),) if 2 <= n <= max_factor else ()
    return tuple(
        (first, *rest)
        for first in range(2, min(max_factor, n // 2) + 1)
        if n % first == 0
        for rest in list_factorizations(n // first, factor_count - 1, max_factor)
    )


def iterate_smooth_lengths(start: int, max_prime: int = 5) -> Iterator[int]:
    """Yields the lengths from `start` up that have no prime factor above `max_prime`."""
    for length in itertools.count(max(start, 2)):
        cofactor = length
        for divisor in range(2, max_prime + 1):
            while cofactor % divisor == 0:
                cofactor //= divisor
        if cofactor == 1:
            yield length


def compute_roots(exponents: ArrayLike, n: int, sign: int = -1) -> NDArray[Any]:
    """Returns exp(sign 2 pi i exponents / n) in float64, exact on the real and imaginary axes.

    Each exponent is first reduced modulo `n` as an integer, which keeps long transforms accurate.
    """
    reduced = np.asarray(exponents, np.int64) % n
    values = np.exp(sign * 2j * np.pi * reduced / n)
    return np.asarray(np.where(4 * reduced % n == 0, np.round(values), values))


def make_bluestein_tables(
    n: int, input_count: int, output_count: int, convolution_length: int, sign: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the chirp c and the spectrum h for which DFT(x) = c * IDFT(h * DFT(c * x)), unscaled.

    `convolution_length` must be at least `input_count + output_count - 1`.
    """
    chirp = compute_roots(np.arange(n, dtype=np.int64) ** 2, 2 * n, sign)
    lags = np.arange(1 - input_count, output_count)
    kernel = np.zeros(convolution_length, np.complex128)
    kernel[lags] = chirp[np.abs(lags)].conj()
    return chirp, np.fft.fft(kernel) / convolution_length
