"""Fits a windowed DFT to a weight matrix, and tests the fit against every weight."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fftconvert_plugins.compiler.factor import compute_roots

from ...graph.ir import Array
from ..heuristics import MAX_BASIS_ERROR, MAX_NEAR_MISS_RESIDUAL

_SAMPLED_BIN_COUNT = 8
"""The window is estimated from this many low bins, whose small angles are the most accurate."""
_BLOCK_SIZE = 1 << 20
"""The number of weights that are compared at once, which bounds memory use."""
_ERROR_PER_RADIAN = 2.5e-7
"""Common ways to compute a float32 angle have a relative error of up to 1.7e-7."""
_PINV_ERROR = 5e-6
_PINV_ERROR_PER_SAMPLE = 1e-8
"""A float32 pinv has an error of 4e-6 of the peak at length 512, and 2e-5 at length 2048."""


@dataclass(frozen=True)
class Basis:
    """Row b is gains[b] * window * exp(-2 pi i (first_bin + b) t / length), or its conjugate."""

    length: int
    first_bin: int
    is_conjugate: bool
    window: Array
    gains: Array
    error: float = 0.0
    """The largest error of a weight, relative to the peak of its row."""
    is_within_rounding: bool = False
    dc_nyquist_terms: Array | None = None
    """For each row, the multiples of the DC and Nyquist rows that it also contains."""

    def compute_exponents(self, rows: range) -> Array:
        """Return the angles of `rows`, in units of 2 pi / length."""
        return np.outer(np.array(rows) + self.first_bin, np.arange(len(self.window)))

    def compute_sinusoids(self, rows: range) -> Array:
        """Return `rows` without the window and the gains."""
        table: Array = compute_roots(
            np.arange(self.length), self.length, 1 if self.is_conjugate else -1
        )
        sinusoids: Array = np.take(table, self.compute_exponents(rows) % self.length)
        if self.dc_nyquist_terms is not None:
            sinusoids += self.dc_nyquist_terms[rows] @ self.compute_dc_nyquist_rows()
        return sinusoids

    def compute_dc_nyquist_rows(self) -> Array:
        return np.power.outer([1.0, -1.0][: 2 - self.length % 2], np.arange(len(self.window)))

    def compute_standard_gains(self, *, is_synthesis: bool) -> Array:
        """Return the gains of a plain transform. A one-sided inverse doubles its inner bins."""
        bins = self.first_bin + np.arange(len(self.gains))
        is_onesided_inverse = is_synthesis and bins[-1] <= self.length // 2
        return np.where(is_onesided_inverse & (2 * bins % self.length > 0), 2.0, 1.0)


def get_candidate_lengths(bin_count: int, tap_count: int) -> list[int]:
    """Return the likely lengths of a DFT whose matrix, possibly truncated, has this size."""
    onesided = range(2 * bin_count - 2, 2 * bin_count + 1)
    lengths = dict.fromkeys((tap_count, *onesided, bin_count, 1 << (tap_count - 1).bit_length()))
    return [
        n for n in lengths if max(tap_count, bin_count) <= n <= min(4 * tap_count, 8 * bin_count)
    ]


def has_common_window(real: Array, imaginary: Array) -> bool:
    """Whether bins 2 and 3 have proportional magnitudes. Most learned weights fail this test."""
    a, b = (np.hypot(real[row].astype(float), imaginary[row].astype(float)) for row in (2, 3))
    return bool(a @ b > (1 - MAX_NEAR_MISS_RESIDUAL / 2) * np.sqrt((a @ a) * (b @ b)))


def _iterate_candidates(low_bins: Array, bin_count: int) -> Iterator[tuple[float, Basis]]:
    """Yield the candidate bases, each with its relative residual on the rows `low_bins`."""
    tap_count = low_bins.shape[1]
    for length in get_candidate_lengths(bin_count, tap_count):
        first_bins = (0, 1) if bin_count < length else (0,)  # Some models drop the DC bin.
        for first_bin, is_conjugate in itertools.product(first_bins, (False, True)):
            basis = Basis(length, first_bin, is_conjugate, np.ones(tap_count), np.ones(bin_count))
            sinusoids = basis.compute_sinusoids(range(len(low_bins)))
            # A demodulated basis has rank one: it is the outer product of gains and window.
            demodulated = (low_bins * sinusoids.conj()).real
            gains = demodulated @ demodulated[np.argmax(np.abs(demodulated).sum(1))]
            if gains.any():
                window = gains @ demodulated / (gains @ gains)
                residual = np.linalg.norm(low_bins - np.outer(gains, window) * sinusoids)
                yield float(residual / np.linalg.norm(low_bins)), replace(basis, window=window)


def _iterate_row_blocks(matrix: Array) -> Iterator[range]:
    step = max(1, _BLOCK_SIZE // matrix.shape[1])
    return (range(start, min(start + step, len(matrix))) for start in range(0, len(matrix), step))


def _measure_error(basis: Basis, matrix: Array, tolerance: float, *, is_synthesis: bool) -> Basis:
    """Return `basis` with `error` and `is_within_rounding` measured on every weight of `matrix`."""
    if is_synthesis:
        tolerance = max(tolerance, _PINV_ERROR + _PINV_ERROR_PER_SAMPLE * basis.length)
    peak = np.abs(basis.window).max()
    # A row whose gain is zero is measured against a small fraction of the largest row.
    row_peaks = np.where(basis.gains, np.abs(basis.gains), 1e-6 * np.abs(basis.gains).max()) * peak
    max_error = 0.0
    is_within_rounding = True
    for rows in _iterate_row_blocks(matrix):
        expected = basis.gains[rows, None] * basis.window * basis.compute_sinusoids(rows)
        errors = np.abs(matrix[rows] - expected) / row_peaks[rows, None]
        radians = basis.compute_exponents(rows) * (2 * np.pi / basis.length)
        allowed = tolerance + _ERROR_PER_RADIAN * radians * np.abs(basis.window) / peak
        is_within_rounding &= bool((errors <= np.minimum(allowed, MAX_BASIS_ERROR)).all())
        max_error = max(max_error, float(errors.max()))
    return replace(basis, error=max_error, is_within_rounding=is_within_rounding)


def _fit_windowed_dft(matrix: Array, tolerance: float, *, is_synthesis: bool) -> Basis | None:
    candidates = _iterate_candidates(matrix[:_SAMPLED_BIN_COUNT], len(matrix))
    residual, basis = min(candidates, key=lambda candidate: candidate[0], default=(1.0, None))
    if basis is None or residual > MAX_NEAR_MISS_RESIDUAL:
        return None
    projections = [
        (matrix[rows] * basis.compute_sinusoids(rows).conj()).real @ basis.window
        for rows in _iterate_row_blocks(matrix)
    ]
    gains = np.concatenate(projections) / (basis.window @ basis.window)
    standard_gains = basis.compute_standard_gains(is_synthesis=is_synthesis)
    # The median gain moves into the window, so that a plain transform has the standard gains.
    low_gains = (gains / standard_gains)[1:_SAMPLED_BIN_COUNT]
    median = low_gains[np.argsort(np.abs(low_gains))[len(low_gains) // 2]] or np.abs(gains).max()
    window = basis.window * median
    if np.ptp(window) < tolerance * abs(window[0]) / 4:  # The window is rectangular.
        window = np.full_like(window, np.float32(window.mean()))
    for row_gains in (standard_gains, gains / median):
        basis = replace(basis, window=window, gains=row_gains)
        basis = _measure_error(basis, matrix, tolerance, is_synthesis=is_synthesis)
        if basis.is_within_rounding:
            break
    return basis if basis.error < 5 * MAX_NEAR_MISS_RESIDUAL else None


def _make_pseudoinverse(length: int, tap_count: int, *, is_conjugate: bool) -> Basis:
    """Return the pseudoinverse of a one-sided DFT with fewer than `length` taps.

    Its normal matrix is a multiple of the identity plus one term each for DC and Nyquist, so
    Woodbury's identity inverts it.
    """
    basis = Basis(length, 0, is_conjugate, np.ones(tap_count), np.full(length // 2 + 1, 2.0))
    rows = basis.compute_dc_nyquist_rows()
    spectra = np.fft.rfft(rows, length).conj() if is_conjugate else np.fft.rfft(rows, length)
    terms = -np.linalg.solve(length * np.eye(len(rows)) + rows @ rows.T, spectra).T
    return replace(basis, dc_nyquist_terms=terms)


def _fit_pseudoinverse(matrix: Array, tolerance: float) -> Basis | None:
    bin_count, tap_count = matrix.shape
    candidates = get_candidate_lengths(bin_count, tap_count)
    lengths = [n for n in candidates if n > tap_count and bin_count == n // 2 + 1]
    low_bins = matrix[:_SAMPLED_BIN_COUNT]
    for length, is_conjugate in itertools.product(lengths, (False, True)):
        basis = _make_pseudoinverse(length, tap_count, is_conjugate=is_conjugate)
        sinusoids = basis.compute_sinusoids(range(len(low_bins)))
        window = (low_bins * sinusoids.conj()).real.sum(0) / np.square(abs(sinusoids)).sum(0)
        residual = np.linalg.norm(low_bins - window * sinusoids)
        if residual < MAX_BASIS_ERROR * np.linalg.norm(low_bins):
            basis = replace(basis, window=window / 2)
            basis = _measure_error(basis, matrix, tolerance, is_synthesis=True)
            if basis.is_within_rounding:
                return basis
    return None


def fit_basis(matrix: Array, tolerance: float, *, is_synthesis: bool) -> Basis | None:
    """Return the basis that the complex [bins, taps] `matrix` equals or approximates.

    `tolerance` is the relative rounding error of the weights' type.
    """
    if not np.isfinite(matrix).all():
        return None
    basis = _fit_windowed_dft(matrix, tolerance, is_synthesis=is_synthesis)
    if is_synthesis and not (basis and basis.is_within_rounding):
        return _fit_pseudoinverse(matrix, tolerance) or basis
    return basis
