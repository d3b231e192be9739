"""Nodes whose lengths vary within a profile, for the CPU and the GPU alike."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fftconvert_plugins.compiler.signature import ExtentRange, Signature
from fftconvert_plugins.ir.dtypes import DType
from fftconvert_plugins.ir.expr import RESULT, ZERO, make_where
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ir.stages import (
    Convolution,
    Tensor,
    Transform,
    make_dense_loads,
    make_dense_stores,
)
from fftconvert_plugins.ops.base import to_complex, to_pairs
from fftconvert_plugins.ops.fused import FusedSpectral
from fftconvert_plugins.symbolic.indexing import make_coordinates
from fftconvert_plugins.symbolic.integers import make_and, make_extent, make_or, to_int

from .cases import Case, make_fft_case, make_noise


class Family(NamedTuple):
    """One node with its profile, and a function from a generator and lengths to its `Case`."""

    signature: Signature
    make_case: Callable


def make_family(make_case, ranges):
    """The profile lies between the cases at the two ends of `ranges`, and has no optimum."""
    rng = np.random.default_rng(0)
    smallest, largest = (make_case(rng, lengths) for lengths in zip(*ranges, strict=True))

    def make_dimension(low, high):
        return low if low == high else ExtentRange(low, None, high)

    inputs = tuple(
        tuple(map(make_dimension, *shapes))
        for shapes in zip(smallest.shapes, largest.shapes, strict=True)
    )
    length = smallest.length and make_dimension(smallest.length, largest.length)
    return Family(Signature(smallest.op, DType.FLOAT32, inputs, length), make_case)


def make_fft_family(kind, ranges, batch=3, inverse=False):
    return make_family(lambda rng, n: make_fft_case(rng, kind, n, batch, inverse), ranges)


def make_mode_family(kind, ranges, modes, *, prunes_input, batch=5, inverse=False):
    """A transform whose input, or else output, is zero but for a (head, tail) on each axis."""
    lengths = tuple(make_extent(1, axis) for axis in range(len(ranges)))
    axes = tuple(range(1, len(ranges) + 1))
    signal = (to_int(batch), *lengths)
    spectrum = (*signal[:-1], lengths[-1] // 2 + 1)
    domain = spectrum if kind is FftKind.C2R else signal
    result_domain = spectrum if kind is FftKind.R2C else signal
    input_parts, output_parts = 2 - (kind is FftKind.R2C), 2 - (kind is FftKind.C2R)
    is_inverse = kind is FftKind.C2R or inverse

    def is_kept(shape):
        pairs = zip(make_coordinates(shape)[1:], shape[1:], modes, strict=True)
        return make_and(*(make_or(i < head, i >= n - tail) for i, n, (head, tail) in pairs))

    values = make_dense_loads(0, make_coordinates(domain), domain, input_parts)
    index = make_coordinates(result_domain)
    if prunes_input:
        values = tuple(make_where(is_kept(domain), value, ZERO) for value in values)
        stores = make_dense_stores(2, index, result_domain, RESULT[:output_parts])
    else:
        stores = make_dense_stores(
            2, index, result_domain, RESULT[:output_parts], is_kept(result_domain)
        )
    op = FusedSpectral(
        (Tensor("float32", (*domain, to_int(input_parts))), Tensor("float32", lengths)),
        (Tensor("float32", (*result_domain, to_int(output_parts))),),
        domain,
        (Transform(values, kind, int(is_inverse), axes, lengths, stores),),
    )

    def make_mask(shape):
        masks = (
            (np.arange(n) < head) | (np.arange(n) >= n - tail)
            for n, (head, tail) in zip(shape[1:], modes, strict=True)
        )
        return np.all(np.meshgrid(*masks, indexing="ij"), axis=0)

    def compute_expected(x, lengths_input):
        x = to_complex(x) if input_parts == 2 else x[..., 0].astype(float)
        x = x * make_mask(x.shape) if prunes_input else x
        if kind is FftKind.C2R:
            y = np.fft.irfftn(x, lengths_input.shape, axes, norm="forward")
        elif kind is FftKind.R2C:
            y = np.fft.rfftn(x, axes=axes).conj() if inverse else np.fft.rfftn(x, axes=axes)
        else:
            y = np.fft.ifftn(x, axes=axes, norm="forward") if inverse else np.fft.fftn(x, axes=axes)
        y = y if prunes_input else np.where(make_mask(y.shape), y, complex(np.nan, np.nan))
        return to_pairs(y) if output_parts == 2 else y.real[..., None]

    def make_case(rng, n):
        extents = (*n[:-1], n[-1] // 2 + 1) if kind is FftKind.C2R else n
        inputs = [make_noise(rng, batch, *extents, input_parts), np.zeros(n, np.float32)]
        return Case(op, inputs, None, compute_expected)

    return make_family(make_case, ranges)


def make_convolution_family(extent_range, sizes, part_count=1, channel_count=3):
    """`sizes` maps an extent to the lengths of the signal, filter, output and convolution."""
    extent = make_extent(2, 0)
    signal_count, filter_count, output_count, length = map(to_int, sizes(extent))
    domain = (to_int(2), to_int(channel_count), length)
    index = make_coordinates(domain)
    shapes = [(*domain[:2], signal_count), (domain[1], filter_count), (*domain[:2], output_count)]
    values = tuple(
        make_where(index[-1] < shape[-1], part, ZERO)
        for buffer, shape in enumerate(shapes[:2])
        for part in make_dense_loads(buffer, index[-len(shape) :], shape, part_count)
    )
    stores = make_dense_stores(3, index, shapes[2], RESULT[:part_count], index[-1] < output_count)
    *inputs, output = (Tensor("float32", (*shape, to_int(part_count))) for shape in shapes)
    op = FusedSpectral(
        (*inputs, Tensor("float32", (extent,))),
        (output,),
        domain,
        (Convolution(values, 2, stores),),
    )

    def compute_expected(x, h, extent_input):
        *_, count, n = sizes(len(extent_input))
        spectra = (np.fft.fft(z.astype(float) @ [1, 1j][:part_count], n) for z in (x, h))
        return to_pairs(np.fft.ifft(np.multiply(*spectra))[..., :count])[..., :part_count]

    def make_case(rng, n):
        counts = sizes(n[0])
        inputs = [
            make_noise(rng, 2, channel_count, counts[0], part_count),
            make_noise(rng, channel_count, counts[1], part_count),
            np.zeros(n, np.float32),
        ]
        return Case(op, inputs, None, compute_expected)

    return make_family(make_case, [extent_range])


CONVOLUTION_SIZES = {
    "causal": lambda n: (n, n, n, 2 * n),
    "full": lambda n: (n, 9, n + 8, n + 8),
    "circular": lambda n: (n, n, n, n),
    "aliased": lambda n: (n, n, n + 1, n + 3),
}


def measure_stored_error(actual, expected):
    """Returns the relative L2 error. NaN in `expected` marks an element that is not stored."""
    is_stored = ~np.isnan(expected)
    assert (np.isnan(actual) != is_stored).all()
    return np.linalg.norm((actual - expected)[is_stored]) / np.linalg.norm(expected[is_stored])
