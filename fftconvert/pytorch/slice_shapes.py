"""The shape of a slice of a dynamic axis, for the versions of PyTorch that make it an unknown."""

import sys
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import fake_impls
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true


def _clamp_index(index: Any, extent: Any) -> Any:
    if index < 0:
        index += extent
        return index if statically_known_true(index >= 0) else torch.sym_max(index, 0)
    if statically_known_true(index >= extent) or statically_known_true(index >= sys.maxsize):
        return extent
    return index if statically_known_true(index <= extent) else torch.sym_min(index, extent)


def _infer_slice(
    mode: Any,
    operator: Any,
    x: Tensor,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Tensor:
    if free_unbacked_symbols([n for n in (start, end) if isinstance(n, torch.SymInt)]):
        return fake_impls.slice_forward(mode, operator, x, dim, start, end, step)
    shape, strides = list(x.shape), list(x.stride())
    start = 0 if start is None else _clamp_index(start, shape[dim])
    count = (shape[dim] if end is None else _clamp_index(end, shape[dim])) - start
    count = count if statically_known_true(count >= 0) else torch.sym_max(count, 0)
    offset = x.storage_offset() + start * strides[dim]
    shape[dim] = (count + step - 1) // step
    strides[dim] *= step
    return x.as_strided(shape, strides, offset)


def override_slice_shapes() -> AbstractContextManager[Any]:
    """Give `x[:4]` the extent `min(n, 4)`, as PyTorch does from version 2.13."""
    overrides = {torch.ops.aten.slice.Tensor: _infer_slice} if torch.__version__ < "2.13" else {}
    return mock.patch.dict(fake_impls.op_implementations_dict, overrides)
