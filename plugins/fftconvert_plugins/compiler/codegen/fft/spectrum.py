"""The innermost radix pass, in which a thread's butterflies hold bins of the spectrum.

A real transform of 2m samples runs as a complex one of m points, whose bins k and m - k must then
be mixed. One thread takes both butterflies that hold them, so the mixing stays in registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...factor import compute_roots
from ..index import Condition, Index, negate_condition, select_index, to_index
from ..values import Complex, select_complex, select_real
from ..writer import KernelWriter
from .accessors import Loader, Read
from .butterfly import apply_butterfly, get_root


def _mix_bins(
    low: Complex, high: Complex, twiddle: Complex, sign: int, rotation: complex = 1
) -> tuple[Complex, Complex]:
    """Unpacks (`sign` -1) or packs bins k and m - k. `twiddle * rotation` is exp(-pi i k / m)."""
    if sign > 0:
        twiddle = twiddle.conjugate()
        rotation = rotation.conjugate()
    even = low + high.conjugate()
    odd = (low - high.conjugate()) * (sign * 1j * rotation) * twiddle
    gain = 0.5 if sign < 0 else 1.0
    return (even + odd) * gain, (even - odd).conjugate() * gain


def mix_bins_on_load(code: KernelWriter, loader: Loader, point_count: int, sign: int) -> Loader:
    """For a core in which no thread holds both bins of a pair. It loads each bin twice."""
    twiddles = code.add_table(compute_roots(np.arange(point_count + 1), 2 * point_count))

    def open_row(row: Index) -> Read:
        read = loader.open_row(row)

        def read_bin(k: Index) -> Complex:
            is_dc = k.is_equal_to(0)
            if sign < 0:
                pair = (
                    select_index(k.is_equal_to(point_count), 0, k),
                    select_index(is_dc, 0, point_count - k),
                )
                low, high = read([index.narrow_bounds(0, point_count - 1) for index in pair])
            else:
                low, high = (
                    Complex(v.re, select_real(is_dc, code.zero.re, v.im))
                    for v in read([k, point_count - k])
                )
            return _mix_bins(low, high, code.load_complex(twiddles, k), sign)[0]

        return lambda indices: list(map(read_bin, indices))

    return replace(loader, open_row=open_row)


class ComplexBins:
    """One butterfly, which holds the bins `column + stride * r`."""

    def __init__(self, code: KernelWriter, column: Index, stride: int, radix: int) -> None:
        self.butterflies: list[tuple[Index, Condition]] = [(column, True)]
        self.bins: list[tuple[Index, Condition]] = [
            (column + stride * r, True) for r in range(radix)
        ]

    def compute_bins(self, values: Sequence[Complex], sign: int) -> list[Complex]:
        return apply_butterfly(values, sign)

    compute_samples = compute_bins


class RealBins:
    """The butterflies `column` and `stride - column`. Each index comes with whether it exists.

    Butterflies 0 and stride / 2 are their own partners, so column 0 takes both. Its lower slots
    pair the bins of stride / 2, its upper slots those of 0, and only it has DC and Nyquist.
    """

    def __init__(self, code: KernelWriter, column: Index, stride: int, radix: int) -> None:
        self._code = code
        self._radix = radix
        self._lower_count = (radix + 1) // 2
        self._is_first = is_first = column.is_equal_to(0)
        point_count = stride * radix
        middle = 0 if stride % 2 else stride // 2
        has_partner = True if middle else negate_condition(is_first)
        partner = code.define_index(
            select_index(is_first, middle, stride - column).narrow_bounds(0, stride - 1)
        )
        self.butterflies = [(column, True), (partner, has_partner)]
        self._columns = code.define_index(select_index(is_first, middle, column)), column
        self._twiddles = code.add_table(compute_roots(np.arange(stride // 2 + 1), 2 * point_count))
        self.bins: list[tuple[Index, Condition]] = []
        for r in range(radix):
            index = self._columns[r >= self._lower_count] + stride * r
            exists = r >= self._lower_count or has_partner
            self.bins += [(index, exists), (point_count - index, exists)]
        self.bins += [(to_index(0), is_first), (to_index(point_count), is_first)]

    def _mix_pairs(
        self, pairs: Sequence[tuple[Complex, Complex]], sign: int
    ) -> list[tuple[Complex, Complex]]:
        twiddles = [self._code.load_complex(self._twiddles, column) for column in self._columns]
        return [
            _mix_bins(
                *pair, twiddles[r >= self._lower_count], sign, get_root(r, 2 * self._radix, -1)
            )
            for r, pair in enumerate(pairs)
        ]

    def compute_bins(self, values: Sequence[Complex], sign: int) -> list[Complex]:
        own = apply_butterfly(values[: self._radix], sign)
        partner = apply_butterfly(values[self._radix :], sign)
        pairs = [
            (select_complex(self._is_first, partner[r], own[r]), partner[-1 - r])
            if r < self._lower_count
            else (own[r], select_complex(self._is_first, own[-r], partner[-1 - r]))
            for r in range(self._radix)
        ]
        dc_and_nyquist = own[0].re + own[0].im, own[0].re - own[0].im
        mixed = [value for pair in self._mix_pairs(pairs, sign) for value in pair]
        return [*mixed, *map(Complex.from_real, dc_and_nyquist)]

    def compute_samples(self, values: Sequence[Complex], sign: int) -> list[Complex]:
        *bins, dc, nyquist = values
        pairs = self._mix_pairs(list(zip(bins[::2], bins[1::2], strict=True)), sign)
        own = [low for low, _ in pairs]
        partner = [high for _, high in reversed(pairs)]
        for r in range(self._radix - self._lower_count):
            partner[r] = select_complex(self._is_first, pairs[r][0], partner[r])
        own[0] = select_complex(
            self._is_first, Complex(dc.re + nyquist.re, dc.re - nyquist.re), own[0]
        )
        for r in range(1, self._lower_count):
            own[r] = select_complex(self._is_first, pairs[-r][1], own[r])
        return apply_butterfly(own, sign) + apply_butterfly(partner, sign)
