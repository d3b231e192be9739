"""`Tensor.stride` and `as_strided` as operators that do not depend on the memory layout."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .complex_tensor import is_same_shape


def get_stride(input: Tensor, dim: int | None = None) -> Any:
    return input.stride() if dim is None else input.stride()[dim]


def _view_frames(input: Tensor, axis: int, size: Any, stride: Any) -> Tensor | None:
    """Return `input.as_strided(size, stride)` by `unfold`, if it is the frames of `axis`."""
    layout = list(zip(size, stride, strict=True))
    unmatched = list(range(len(layout)))
    order = []
    for index, entry in enumerate(zip(input.shape, input.stride(), strict=True)):
        matches = (
            i
            for i in unmatched
            if is_same_shape(layout[i], entry) or is_same_shape([size[i], entry[0]], [1, 1])
        )
        if index != axis:
            if (match := next(matches, None)) is None:
                return None
            unmatched.remove(match)
            order.append(match)
    step = input.stride()[axis]
    for frames, samples in (unmatched, unmatched[::-1]):
        if not isinstance(size[samples], int) and isinstance(size[frames], int):
            continue
        hop = stride[frames] // step if step > 0 else 0
        if not (is_same_shape([stride[samples], stride[frames]], [step, hop * step]) and hop > 0):
            continue
        if (size[frames] - 1) * hop + size[samples] > input.shape[axis]:
            return None  # The view reaches beyond `input`, into the rest of its storage.
        view = input.unfold(axis, size[samples], hop)
        if not is_same_shape([view.shape[axis]], [size[frames]]):
            view = view.narrow(axis, 0, size[frames])
        order = [*order[:axis], frames, *order[axis:], samples]
        return view if order == sorted(order) else view.permute(np.argsort(order).tolist())
    return None


def _gather_elements(input: Tensor, size: Any, stride: Any, offset: Any) -> Tensor:
    """Return a copy of what `as_strided` views."""
    base = input if input._base is None or input._base.dtype != input.dtype else input._base
    strides = [n if isinstance(n, int) else n.node.hint for n in base.stride()]
    storage = base.permute(sorted(range(base.ndim), key=lambda axis: -strides[axis])).flatten()
    indices = torch.zeros((), dtype=torch.int64, device=input.device) + offset
    for extent, step in zip(size, stride, strict=True):
        indices = indices[..., None] + torch.arange(extent, device=input.device) * step
    return storage[indices]


def view_strided(input: Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Tensor:
    """ONNX has no strides, so `as_strided` holds only for the memory layout of the trace."""
    if len(size) == input.ndim + 1 and is_same_shape(
        [storage_offset or 0], [0 if storage_offset is None else input.storage_offset()]
    ):
        for axis in reversed(range(input.ndim)):
            if (view := _view_frames(input, axis, size, stride)) is not None:
                return view
    is_static = all(isinstance(n, int) for n in (*input.shape, *size, *stride))
    if is_static and not input.is_complex() and input._base is None and input.is_contiguous():
        return input.as_strided(size, stride, storage_offset)
    offset = input.storage_offset() if storage_offset is None else storage_offset
    return _gather_elements(input, size, stride, offset)
