"""The values of tensors that tracing need not treat as data: constants, and scalars of sizes.

PyTorch makes a new unknown of every number that is read from a tensor, even from a constant buffer
or from `torch.tensor(length)`.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from .arguments import find_size_parameters
from .complex_tensor import is_same_shape
from .rounding import Ratio
from .size_tensors import compute_size, convert_size

SYMBOLIC_TYPES = torch.SymInt, torch.SymFloat, torch.SymBool
_SCALAR_READERS = {
    Tensor.item: lambda value: value,
    Tensor.tolist: lambda value: value,
    Tensor.__bool__: bool,
    Tensor.__int__: int,
    Tensor.__index__: operator.index,
    Tensor.__float__: float,
}
_READERS = {*_SCALAR_READERS, Tensor.numpy, Tensor.__array__, Tensor.__format__}
_READERS |= {Tensor.equal, Tensor.allclose, torch.equal, torch.allclose}
_FOLDED_FUNCTIONS = {
    *(
        getattr(torch.linalg, name)
        for name in "cholesky eig eigh inv matrix_exp pinv qr solve svd".split()
    ),
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("i0", "inverse", "pinverse")),
    torch.special.i0,
}
"""ONNX lacks these, so on constants they are computed during the trace."""


@dataclass(frozen=True)
class _Entry:
    tensor: Tensor
    """Keeps the tensor alive, so that its `id` is not reused."""
    version: int
    compute: Callable[[], Any]
    """Returns the real tensor, or for a size its symbolic value; None if it is unknown.

    That is a SymInt, SymBool, Ratio or logarithm, the `slice` of an `arange`, or a tuple of sizes.
    """
    is_size: bool


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, SYMBOLIC_TYPES)


def _is_scalar(tensor: Tensor) -> bool:
    return is_same_shape(tensor.shape, [1] * tensor.ndim)


class KnownValues:
    """Records how each such tensor is computed, and computes it only if its value is read."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}

    def add_constant(self, tensor: Tensor, value: Tensor) -> None:
        """Declare that the traced `tensor` equals the real `value`, until it is modified."""
        self._add_entry(tensor, lambda: value, is_size=False)

    def _add_entry(self, tensor: Tensor, compute: Callable[[], Any], *, is_size: bool) -> None:
        entry = _Entry(tensor, tensor._version, functools.cache(compute), is_size)
        self._entries[id(tensor)] = entry

    def _find_entry(self, tensor: Tensor) -> _Entry | None:
        is_traced = is_fake(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        if not is_traced and id(tensor) not in self._entries:
            self.add_constant(tensor, tensor)
        entry = self._entries.get(id(tensor))
        return entry if entry and entry.version == tensor._version else None

    def find_operands(self, args: Any, kwargs: Any) -> dict[int, _Entry] | None:
        """Return the entry of each tensor among the arguments by `id`, or None if one has none."""
        tensors = (x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        entries = {id(tensor): self._find_entry(tensor) for tensor in tensors}
        known = {key: entry for key, entry in entries.items() if entry}
        return known if len(known) == len(entries) else None

    def record_call(
        self, function: Any, args: Any, kwargs: Any, operands: Mapping[int, _Entry], result: Any
    ) -> None:
        """Record the `result` of a call whose `operands` were all known before it."""
        is_mutating = any(entry.version != entry.tensor._version for entry in operands.values())
        if is_mutating or "empty" in getattr(function, "__name__", "empty"):
            return
        has_size = any(entry.is_size for entry in operands.values())
        if has_size or any(map(_is_symbolic, pytree.tree_leaves((args, kwargs)))):
            if isinstance(result, Tensor) and args and (_is_scalar(result) or result.ndim == 1):
                self._record_size(function, args, kwargs, operands, result)
            return
        call = functools.cache(lambda: _call_on_constants(function, args, kwargs, operands))
        for index, tensor in enumerate(pytree.tree_leaves(result)):
            if isinstance(tensor, Tensor) and id(tensor) not in operands:
                self._add_entry(tensor, functools.partial(_get_leaf, call, index), is_size=False)

    def _record_size(
        self, function: Any, args: Any, kwargs: Any, operands: Mapping[int, _Entry], result: Tensor
    ) -> None:
        def compute_value() -> Any:
            values = {key: _compute_scalar(entry) for key, entry in operands.items()}
            if any(value is None for value in values.values()):
                return None
            scalars, options = pytree.tree_map_only(Tensor, lambda x: values[id(x)], (args, kwargs))
            source = getattr(args[0], "dtype", torch.float64)
            return compute_size(function, scalars, options, source, result.dtype)

        if id(result) not in operands:
            self._add_entry(result, compute_value, is_size=True)

    def read_tensor(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Return the result of a `function` that reads known values, or else None."""
        is_reader = function in _READERS or function in _FOLDED_FUNCTIONS
        if not is_reader or (operands := self.find_operands(args, kwargs)) is None:
            return None
        if not any(entry.is_size for entry in operands.values()):
            return _call_on_constants(function, args, kwargs, operands)
        if function not in _SCALAR_READERS or (function is Tensor.tolist and args[0].ndim):
            return None
        value = operands[id(args[0])].compute()
        if function is Tensor.__int__ and args[0].is_floating_point():
            value = convert_size(value, args[0].dtype, torch.int64)
        elif isinstance(value, Ratio):
            value = torch.sym_float(value.numerator) if value.is_integer else None
        is_number = isinstance(value, (int, float, *SYMBOLIC_TYPES))
        return _SCALAR_READERS[function](value) if is_number else None

    def substitute_sizes(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Return the arguments with an integer for each known tensor that stands for one."""
        if function in (Tensor.__getitem__, Tensor.__setitem__):
            items = args[1] if isinstance(args[1], tuple) else [args[1]]
            groups = list(map(self._substitute_index, items))
            is_changed = any(
                group[0] is not item for group, item in zip(groups, items, strict=True)
            )
            index = tuple(itertools.chain(*groups)) if is_changed else args[1]
            return (args[0], index, *args[2:]), kwargs
        positions, names = find_size_parameters(function)
        if not positions and not names:
            return args, kwargs
        substitute = functools.partial(pytree.tree_map, self._get_integer)
        return (
            tuple(substitute(x) if index in positions else x for index, x in enumerate(args)),
            {name: substitute(x) if name in names else x for name, x in kwargs.items()},
        )

    def _substitute_index(self, index: Any) -> Sequence[Any]:
        """A constant mask becomes one index tensor for each axis, whose length is static."""
        if isinstance(index, slice):
            return [slice(*map(self._get_integer, (index.start, index.stop, index.step)))]
        if not isinstance(index, Tensor) or (index.dtype == torch.bool) != bool(index.ndim):
            return [index]
        if not index.ndim:
            return [self._get_integer(index)]
        operands = self.find_operands([index], {})
        if not operands or operands[id(index)].is_size:
            return [index]
        return _call_on_constants(torch.where, [index], {}, operands) or [index]

    def _get_integer(self, value: Any) -> Any:
        """Return the int or SymInt that `value` holds if it is such a tensor, or else `value`."""
        if not isinstance(value, Tensor) or value.dtype.is_floating_point or value.is_complex():
            return value
        entry = self._find_entry(value) if _is_scalar(value) else None
        scalar = entry and _compute_scalar(entry)
        return scalar if isinstance(scalar, int | torch.SymInt) else value


def _get_leaf(call: Callable[[], Any], index: int) -> Any:
    return None if (result := call()) is None else pytree.tree_leaves(result)[index]


def _compute_scalar(entry: _Entry) -> Any:
    value = entry.compute()
    if not isinstance(value, Tensor):
        return value
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return value.item() if value.numel() == 1 else None


def _call_on_constants(
    function: Any, args: Any, kwargs: Any, operands: Mapping[int, _Entry]
) -> Any:
    """Call `function` outside the trace. Returns None if its result is unknown or random."""
    values = {key: entry.compute() for key, entry in operands.items()}
    if any(value is None for value in values.values()) or kwargs.get("generator"):
        return None
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: values[id(x)], (args, kwargs))
        state = torch.get_rng_state()
        # torch.export fails on constants that are views of one tensor.
        result = pytree.tree_map_only(Tensor, Tensor.clone, function(*args, **kwargs))
        return result if state.equal(torch.get_rng_state()) else None
