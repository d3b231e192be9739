"""Traceable overrides of torch functions that would specialize a dynamic size."""

import inspect
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .arguments import resolve_aliases
from .complex_tensor import is_same_shape
from .fourier import TRANSFORMS
from .strided_views import get_stride, view_strided


@torch.library.custom_op("fftconvert::istft", mutates_args=())
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """Used at static sizes too, since PyTorch's tracing fails for an odd `n_fft`."""
    framing = n_fft, hop_length, win_length, window, center
    return torch.istft(input, *framing, normalized, onesided, length, return_complex)


@istft.register_fake
def _infer_istft_shape(*args: Any, **kwargs: Any) -> Tensor:
    bound = inspect.signature(istft._init_fn).bind(*args, **kwargs)
    bound.apply_defaults()
    spectrum, n, hop, _, _, center, _, _, length, return_complex = bound.args
    if length is None:
        length = (spectrum.shape[-1] - 1) * (hop or n // 4) + (n % 2 if center else n)
    dtype = spectrum.dtype if return_complex else spectrum.dtype.to_real()
    return spectrum.new_empty([*spectrum.shape[:-2], length], dtype=dtype)


@torch.library.custom_op("fftconvert::batched_stft", mutates_args=())
def _batched_stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """Carries a batching rule. PyTorch's own specializes the batch size."""
    framing = n_fft, hop_length, win_length, window, center, pad_mode
    return torch.stft(input, *framing, normalized, onesided, return_complex, align_to_window)


def _compute_stft(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    function = _batched_stft if torch._C._functorch.is_batchedtensor(input) else torch.stft
    return function(input, *args, **kwargs)


def _apply_to_rows(
    function: Callable[..., Tensor], rank: int, info: Any, axes: Any, x: Tensor, *args: Any
) -> tuple[Tensor, int]:
    """The batching rule of a `function` that takes one batch axis before `rank` others."""
    if any(axis is not None for axis in axes[1:]):
        raise NotImplementedError("under vmap, the window must be the same for every row")
    x = x.movedim(axes[0], 0)
    if x.ndim == rank + 1:
        return function(x, *args), 0
    result = function(x.flatten(0, 1), *args)
    return result.reshape(*x.shape[:2], *result.shape[1:]), 0


_batched_stft.register_vmap(partial(_apply_to_rows, _compute_stft, 1))
istft.register_vmap(partial(_apply_to_rows, istft, 2))


def _split_evenly(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """PyTorch's `tensor_split` specializes the remainder of the extent."""
    arguments = dict(zip(("sections", "dim"), args, strict=False)) | kwargs
    count, axis = arguments.get("sections"), arguments.get("dim", 0)
    if not isinstance(count, int):
        return tuple(input.tensor_split(*args, **kwargs))
    extent = input.shape[axis]
    starts = [k * (extent // count) + torch.sym_min(k, extent % count) for k in range(count)]
    bounds = itertools.pairwise([*starts, extent])
    return tuple(torch.ops.aten.slice(input, axis, start, end) for start, end in bounds)


def _make_linspace(start: Any, end: Any, steps: Any, **options: Any) -> Tensor:
    dtype = options.pop("dtype", None) or torch.get_default_dtype()
    indices = torch.arange(steps, dtype=torch.promote_types(dtype, torch.float32), **options)
    return (start + indices / indices[-1].clamp(min=1) * (end - start)).to(dtype)


def _make_fftfreq(n: Any, d: Any = 1.0, *, dtype: Any = None, **options: Any) -> Tensor:
    bins = torch.arange(n, **options)
    bins = torch.where(2 * bins < n, bins, bins - n)
    return bins.to(dtype or torch.get_default_dtype()) / n / d


def _make_rfftfreq(n: Any, d: Any = 1.0, *, dtype: Any = None, **options: Any) -> Tensor:
    return torch.arange(n // 2 + 1, **options).to(dtype or torch.get_default_dtype()) / n / d


def _make_cosine_window(
    coefficients: tuple[float, ...],
    window_length: Any,
    periodic: bool = True,
    *,
    dtype: Any = None,
    **options: Any,
) -> Tensor:
    indices = torch.arange(window_length, dtype=dtype or torch.get_default_dtype(), **options)
    angles = indices / (indices[-1] + periodic) * (2 * math.pi)
    window = sum(coefficient * (k * angles).cos() for k, coefficient in enumerate(coefficients))
    return torch.where(indices[-1] > 0, window, 1.0)


def _make_bartlett_window(
    window_length: Any, periodic: bool = True, *, dtype: Any = None, **options: Any
) -> Tensor:
    indices = torch.arange(window_length, dtype=dtype or torch.get_default_dtype(), **options)
    window = 1 - (2 * indices / (indices[-1] + periodic) - 1).abs()
    return torch.where(indices[-1] > 0, window, 1.0)


def _make_hamming_window(
    window_length: Any,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    **options: Any,
) -> Tensor:
    return _make_cosine_window((alpha, -beta), window_length, periodic, **options)


def _make_tensor(data: Any, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
    if isinstance(data, Tensor):
        return torch.asarray(data, dtype=dtype, device=device, **options)
    return torch._refs.tensor(data, dtype=dtype, device=device)


def _compute_mean(
    input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    x = input.to(dtype) if dtype else input
    if not x.is_complex() or dim is None:
        return x.mean() if dim is None and not keepdim else x.mean(dim, keepdim)
    axes = [axis % x.ndim for axis in ([dim] if isinstance(dim, int) else dim or range(x.ndim))]
    return torch.view_as_complex(torch.view_as_real(x.resolve_conj()).mean(axes, keepdim))


def _reduce_with_mean(name: str, input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Compute `var_mean` or `std_mean`, by the function `name` and a mean."""
    arguments = dict(zip(("dim", "unbiased", "keepdim"), args, strict=False)) | kwargs
    dim = None if isinstance(arguments.get("dim"), bool) else arguments.get("dim")
    mean = _compute_mean(input, dim, arguments.get("keepdim", False))
    return getattr(torch, name)(input, *args, **kwargs), mean


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return input.flatten()[indices.flatten()]
    axis = dim % input.ndim
    shapes = [[*x.shape[:axis], 1, *x.shape[axis + 1 :]] for x in (input, indices)]
    shape = [-1 if i == axis else n for i, n in enumerate(torch.broadcast_shapes(*shapes))]
    return input.expand(shape).gather(axis, indices.expand(shape))


OVERRIDES: dict[Any, Callable[..., Any]] = {
    **{getattr(torch.fft, name): function for name, function in TRANSFORMS.items()},
    **dict.fromkeys([torch.stft, Tensor.stft], _compute_stft),
    **dict.fromkeys([torch.istft, Tensor.istft], istft),
    **dict.fromkeys([torch.as_strided, Tensor.as_strided], view_strided),
}
"""Each has the parameter names of the function that it replaces."""
DYNAMIC_OVERRIDES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([torch.tensor_split, Tensor.tensor_split], _split_evenly),
    **dict.fromkeys([torch.take_along_dim, Tensor.take_along_dim], _take_along_dim),
    **dict.fromkeys([torch.mean, Tensor.mean], _compute_mean),
    Tensor.stride: get_stride,
    torch.std_mean: partial(_reduce_with_mean, "std"),
    torch.var_mean: partial(_reduce_with_mean, "var"),
    torch.as_tensor: _make_tensor,
    torch.asarray: _make_tensor,
    torch.hann_window: partial(_make_cosine_window, (0.5, -0.5)),
    torch.bartlett_window: _make_bartlett_window,
    torch.hamming_window: _make_hamming_window,
    torch.blackman_window: partial(_make_cosine_window, (0.42, -0.5, 0.08)),
    torch.linspace: _make_linspace,
    torch.fft.fftfreq: _make_fftfreq,
    torch.fft.rfftfreq: _make_rfftfreq,
}
"""These apply only to a call with a dynamic size."""


def call_override(function: Any, args: Any, kwargs: Any) -> Any:
    """Call the override of `function` with arguments that PyTorch accepts for `function`."""
    args, kwargs = pytree.tree_map_only(
        np.generic, np.generic.item, (args, resolve_aliases(kwargs))
    )
    output = kwargs.pop("out", None)
    result = (OVERRIDES.get(function) or DYNAMIC_OVERRIDES[function])(*args, **kwargs)
    if output is None:
        return result
    if is_same_shape(output.shape, result.shape):
        return output.copy_(result)
    return function(*args, **kwargs, out=output)  # Only PyTorch can resize `output`.
