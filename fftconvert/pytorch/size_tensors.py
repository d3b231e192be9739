"""Symbolic values of tensors made from sizes, as in `torch.tensor(n / 3).ceil().long()`."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree as pytree

from .python_overrides import compute_log
from .rounding import Ratio, combine_ratios, find_ratio

_LOG2_RESOLUTION = int(2**20 / math.log(2))
"""In fp32, log2 rounds to an integer within one part in this many of a power of two."""
_SCALAR_FACTORIES = torch.tensor, torch.as_tensor, torch.scalar_tensor, torch.asarray, torch.stack
_CASTS = {"clone", "cpu", "detach", "double", "float", "int", "long", "squeeze", "to", "type"}
_INTEGER_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul floordiv mod".split()},
    **{name: getattr(operator, name) for name in "eq ne lt le gt ge".split()},
    **dict.fromkeys(["max", "maximum", "clamp_min"], torch.sym_max),
    **dict.fromkeys(["min", "minimum", "clamp_max"], torch.sym_min),
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "rsub": lambda a, b: b - a,
}


@dataclass(frozen=True)
class _Log2:
    """The fp32 logarithm of a size."""

    argument: Any

    def round(self, mode: str) -> Any:
        margin = self.argument // _LOG2_RESOLUTION
        if mode == "ceil":
            return math.ceil(compute_log(self.argument - margin, 2))
        return None if mode == "round" else math.floor(compute_log(self.argument + margin, 2))


def _to_ratio(value: Any) -> Ratio | None:
    if isinstance(value, torch.SymFloat):
        tracer = proxy_tensor.get_proxy_mode().tracer
        value = proxy_tensor.get_proxy_slot(value, tracer).force().node
    return value if isinstance(value, Ratio) else find_ratio(value, lambda node: node.meta["val"])


def convert_size(value: Any, source: torch.dtype, target: torch.dtype, mode: str = "trunc") -> Any:
    """Return `value` as a scalar of the dtype `target` holds it, if that is known."""
    if target in (torch.float32, torch.float64):
        return _to_ratio(value) if source != torch.float32 or target == source else None
    if isinstance(value, _Log2) and target == torch.int64:
        return value.round(mode)
    if target not in (torch.int32, torch.int64) or (ratio := _to_ratio(value)) is None:
        return None
    if ratio.is_integer:
        return ratio.numerator
    return ratio.round_fp32(mode) if source == torch.float32 else ratio.round(mode)


def _compute_power(base: Any, exponent: Any, target: torch.dtype) -> Any:
    ratio = _to_ratio(exponent)
    is_binary = isinstance(base, int | float) and base == 2
    if is_binary and ratio and ratio.is_integer and ratio.numerator >= 0:
        return convert_size(2**ratio.numerator, torch.int64, target)
    return None


def compute_size(function: Any, args: Any, kwargs: Any, source: Any, target: torch.dtype) -> Any:
    """Apply `function` to sizes. `source` and `target` are the dtypes of its input and output."""
    name = function.__name__.strip("_")
    if function is torch.arange:
        is_simple = len(args) <= 2 and target == torch.int64 and not {"end", "step"} & set(kwargs)
        return slice(*[0, *args][-2:]) if is_simple else None
    if isinstance(args[0], slice):
        if name != "getitem" or not isinstance(args[1], int):
            return None
        return args[1] + (args[0].stop if args[1] < 0 else args[0].start)
    if function in _SCALAR_FACTORIES and isinstance(args[0], list | tuple) and len(args[0]) > 1:
        return tuple(args[0]) if target == torch.int64 else None
    if isinstance(args[0], tuple) and function not in _SCALAR_FACTORIES:
        return args[0][args[1]] if name == "getitem" and isinstance(args[1], int) else None
    if name == "getitem":
        return args[0]
    if function in _SCALAR_FACTORIES or name in _CASTS:
        return convert_size(pytree.tree_leaves(args[0])[0], source, target)
    if name == "log2" and target == torch.float32:
        ratio = _to_ratio(args[0])
        return _Log2(ratio.numerator) if ratio and ratio.is_integer else None
    if name in ("pow", "rpow") and len(args) == 2:
        base, exponent = args[::-1] if name == "rpow" else args
        return _compute_power(base, exponent, target)
    if name in ("ceil", "floor", "round", "trunc") and not kwargs:
        return _to_ratio(convert_size(args[0], source, torch.int64, name))
    if name == "clamp" and len(args) == len(kwargs) == 1:
        name, args, kwargs = f"clamp_{next(iter(kwargs))}", (*args, *kwargs.values()), {}
    if len(args) != 2:
        return None
    if name in ("div", "truediv", "true_divide"):
        x, y = map(_to_ratio, args)
        ratio = x.divide(y) if x and y else None
        mode = kwargs.get("rounding_mode")
        return convert_size(ratio.round(mode), torch.int64, target) if ratio and mode else ratio
    if name in _INTEGER_OPERATIONS and not kwargs:
        x, y = map(_to_ratio, args)
        if x and y and x.is_integer and y.is_integer:
            result = _INTEGER_OPERATIONS[name](x.numerator, y.numerator)
            return result if target == torch.bool else convert_size(result, torch.int64, target)
        if x and y and x.is_exact and y.is_exact:
            return combine_ratios(_INTEGER_OPERATIONS[name], x, y)
    return None
