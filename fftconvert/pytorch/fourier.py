"""All of torch.fft as one custom operator, whose tracing adds no guard on the sizes.

PyTorch's operators compare each length with `n`, and specialize it for `norm="ortho"`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .complex_tensor import is_same_shape

_NORM_EXPONENTS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}
"""For each `norm`, the exponent of the length by which the forward transform divides."""


@torch.library.custom_op("fftconvert::dft", mutates_args=())
def _compute_dft(
    x: Tensor, axes: list[int], lengths: list[int], power: float, inverse: bool, onesided: bool
) -> Tensor:
    """Divide the result by `prod(lengths) ** power`. `onesided` applies to the last of `axes`."""
    name = ("i" if inverse else "") + ("rfftn" if onesided else "fftn")
    transform = getattr(torch.fft, name)
    return (transform(x, lengths, axes) * math.prod(lengths) ** (inverse - power)).contiguous()


@_compute_dft.register_fake
def _infer_dft_shape(
    x: Tensor, axes: list[int], lengths: list[Any], power: float, inverse: bool, onesided: bool
) -> Tensor:
    extents = dict(zip(axes, lengths, strict=True))
    dtype = x.dtype.to_real()
    if onesided and not inverse:
        extents[axes[-1]] = lengths[-1] // 2 + 1
    shape = [extents.get(axis, n) for axis, n in enumerate(x.shape)]
    return x.new_empty(shape, dtype=dtype if inverse and onesided else dtype.to_complex())


@_compute_dft.register_vmap
def _batch_dft(
    info: Any, batch_axes: Any, x: Tensor, axes: list[int], *args: Any
) -> tuple[Tensor, int]:
    return _compute_dft(x.movedim(batch_axes[0], 0), [axis + 1 for axis in axes], *args), 0


def _transform_nd(
    kind: str, input: Tensor, s: Any = None, dim: Any = None, norm: str | None = None
) -> Tensor:
    x = input if input.is_floating_point() or input.is_complex() else input.float()
    if dim is None:
        dim = range(-(x.ndim if s is None else len(s)), 0)
    axes = [axis % x.ndim for axis in (dim if isinstance(dim, Sequence) else [dim])]
    to_real = kind in ("irfft", "hfft")
    lengths = [x.shape[axis] for axis in axes]
    if to_real:
        lengths[-1] = 2 * (lengths[-1] - 1)
    if s is not None:
        sizes = s if isinstance(s, Sequence) else [s]
        sizes = [n.item() if isinstance(n, Tensor) else n for n in sizes]
        lengths = [
            n if is_same_shape([m], [-1]) else m for m, n in zip(sizes, lengths, strict=True)
        ]
    power = 1 - _NORM_EXPONENTS[norm] if kind.startswith("i") else _NORM_EXPONENTS[norm]
    # The Hermitian transforms are irfft and rfft with the complex side conjugated.
    x = x.conj_physical() if kind == "hfft" and x.is_complex() else x
    inverse = to_real or kind == "ifft"
    onesided = kind not in ("fft", "ifft")
    result = _compute_dft(x, axes, lengths, power, inverse, onesided)
    return result.conj_physical() if kind == "ihfft" else result


def _transform_2d(
    kind: str, input: Tensor, s: Any = None, dim: Any = (-2, -1), norm: Any = None
) -> Tensor:
    return _transform_nd(kind, input, s, dim, norm)


def _transform_1d(
    kind: str, input: Tensor, n: Any = None, dim: int = -1, norm: Any = None
) -> Tensor:
    return _transform_nd(kind, input, n, dim, norm)


TRANSFORMS: dict[str, Callable[..., Tensor]] = {
    kind + rank: partial(function, kind)
    for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
    for rank, function in (("", _transform_1d), ("2", _transform_2d), ("n", _transform_nd))
}
"""The overrides by their names in torch.fft, whose signatures they have."""
