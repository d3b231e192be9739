"""A DFT of any small length, on any type that adds and multiplies like a complex number."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Protocol, Self

from ...factor import compute_roots, find_prime_factors


class Number(Protocol):
    def __add__(self, other: Self, /) -> Self: ...
    def __sub__(self, other: Self, /) -> Self: ...
    def __mul__(self, other: complex, /) -> Self: ...


@lru_cache(maxsize=4096)
def get_root(exponent: int, n: int, sign: int) -> complex:
    return complex(compute_roots(exponent, n, sign))


def apply_butterfly[N: Number](x: Sequence[N], sign: int) -> list[N]:
    n = len(x)
    if n <= 2:
        return list(x) if n == 1 else [x[0] + x[1], x[0] - x[1]]
    primes = find_prime_factors(n)
    if len(primes) == 1:
        return _transform_odd_prime(x, sign)
    prime_power: int = primes[0] ** primes.count(primes[0])
    if prime_power < n:
        return _transform_coprime_factors(x, prime_power, sign)
    return _decimate_in_time(x, 4 if n > 4 and n % 4 == 0 else primes[0], sign)


def _transform_odd_prime[N: Number](x: Sequence[N], sign: int) -> list[N]:
    """Pairs x[j] with x[n - j], which halves the number of products."""
    n = len(x)
    half = range(1, n // 2 + 1)
    sums = [x[j] + x[n - j] for j in half]
    differences = [x[j] - x[n - j] for j in half]
    bins = [reduce(operator.add, sums, x[0])] * n
    for k in half:
        even = reduce(
            operator.add, (sums[j - 1] * get_root(j * k, n, sign).real for j in half), x[0]
        )
        odd = reduce(
            operator.add, (differences[j - 1] * get_root(j * k, n, sign).imag for j in half)
        )
        bins[k] = even + odd * 1j
        bins[n - k] = even - odd * 1j
    return bins


def _transform_coprime_factors[N: Number](x: Sequence[N], a: int, sign: int) -> list[N]:
    """The Good-Thomas algorithm: coprime factors `a` and `b` need no twiddles between them."""
    n = len(x)
    b = n // a
    inner = [apply_butterfly([x[(i * b + j * a) % n] for j in range(b)], sign) for i in range(a)]
    outer = [apply_butterfly([row[k] for row in inner], sign) for k in range(b)]
    return [outer[k % b][k % a] for k in range(n)]


def _decimate_in_time[N: Number](x: Sequence[N], radix: int, sign: int) -> list[N]:
    n = len(x)
    b = n // radix
    inner = [apply_butterfly(x[i::radix], sign) for i in range(radix)]
    outer = [
        apply_butterfly([row[k] * get_root(i * k, n, sign) for i, row in enumerate(inner)], sign)
        for k in range(b)
    ]
    return [outer[k % b][k // b] for k in range(n)]
