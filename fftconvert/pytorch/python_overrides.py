"""Versions of `len`, `int`, `float` and some math functions that keep a size symbolic.

Python requires `len(x)` and `int(n)` to be real integers, so they fix a dynamic axis. A source file
that is seen to convert a size gets these versions as globals, and is traced again.
"""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import uninteresting_files

from .assertions import get_passing_value
from .failures import LIBRARY_DIRECTORIES

type Namespaces = dict[int, dict[str, Any]]
"""The globals of source files, by `id`."""

_SYMBOLIC_NUMBERS = torch.SymInt, torch.SymFloat
_CONVERSIONS = {torch.SymInt: ("__int__", "__index__"), torch.SymFloat: ("__float__", "__int__")}

uninteresting_files().add(__file__)  # PyTorch then attributes a guard made here to the caller.


def find_user_frame() -> FrameType:
    """Return the innermost stack frame outside PyTorch and this package."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARY_DIRECTORIES):
        frame = frame.f_back
    return frame


def _get_length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)


def _make_number_type(base: type, convert: Callable[[Any], Any], symbolic_type: type) -> type:
    """Return a replacement for `int` or `float` that also serves in `isinstance` and `==`."""

    class NumberType(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            value = args[0] if len(args) == 1 else None
            if isinstance(value, Tensor) and is_fake(value):
                value = (value.long() if base is int else value).item()
            if isinstance(value, _SYMBOLIC_NUMBERS):
                return convert(value)
            return base(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, (base, symbolic_type))

        def __eq__(cls, other: object) -> bool:
            return other is base or other is cls

        def __hash__(cls) -> int:
            return hash(base)

    return NumberType(base.__name__, (base,), {"dtype": np.dtype(base)})


def compute_log(x: Any, base: Any = math.e) -> Any:
    if not x >= 1:
        return math.log(x, base)
    logarithm = torch._sym_log2(torch.sym_float(x))
    return logarithm if base == 2 else logarithm / math.log2(base)


def _count_bits(n: Any) -> Any:
    return math.ceil(compute_log((n if n >= 0 else -n) + 1, 2))


def _make_math_function(original: Any, symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def call_function(*args: Any, **kwargs: Any) -> Any:
        if args and not kwargs and isinstance(args[0], _SYMBOLIC_NUMBERS):
            return symbolic(*args)
        return original(*args, **kwargs)

    return call_function


_BUILTINS = {
    "len": _get_length,
    "int": _make_number_type(int, torch.sym_int, torch.SymInt),
    "float": _make_number_type(float, torch.sym_float, torch.SymFloat),
}
_MATH_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "log": compute_log,
    "log2": lambda x: compute_log(x, 2),
    "log10": lambda x: compute_log(x, 10),
    "sqrt": lambda x: torch.sym_sqrt(torch.sym_float(x)),
}
_METHODS = _MATH_FUNCTIONS | {
    "__divmod__": lambda a, b: (a // b, a % b),
    "__rlshift__": lambda count, x: x * 2**count,
    "astype": lambda x, dtype: (torch.sym_float if np.dtype(dtype).kind == "f" else torch.sym_int)(
        x
    ),
    "bit_length": _count_bits,
    "item": lambda x: x,
    "rint": lambda x: round(x),
}
"""NumPy's functions call the method of their name on an object, and return no NumPy scalar."""
_MATH_MODULE = ModuleType("math")
vars(_MATH_MODULE).update(
    vars(math),
    pow=operator.pow,
    **{name: _make_math_function(vars(math)[name], f) for name, f in _MATH_FUNCTIONS.items()},
)
_GLOBALS = {id(vars(math)[name]): vars(_MATH_MODULE)[name] for name in _MATH_FUNCTIONS}
_GLOBALS[id(math)] = _MATH_MODULE


@contextmanager
def override_globals(namespaces: Namespaces) -> Iterator[None]:
    """Put the symbolic versions in `namespaces` for the duration of the block."""
    originals = []
    for namespace in namespaces.values():
        overrides = {name: value for name, value in _BUILTINS.items() if name not in namespace}
        overrides |= {k: _GLOBALS[id(v)] for k, v in namespace.items() if id(v) in _GLOBALS}
        originals.append((namespace, overrides, namespace.copy()))
        namespace.update(overrides)
    try:
        yield
    finally:
        for namespace, overrides, original in originals:
            for name in overrides:
                del namespace[name]
            namespace.update({name: original[name] for name in overrides if name in original})


def _evaluate_condition(condition: torch.SymBool) -> bool:
    """ONNX cannot raise, so an assertion on a number read from a tensor is assumed to pass."""
    is_data = condition.node.hint is None and sys._getframe(1) is find_user_frame()
    if is_data and (value := get_passing_value(sys._getframe(1))) is not None:
        return value
    return bool(condition.node.bool_())


@contextmanager
def override_number_methods(namespaces: Namespaces) -> Iterator[None]:
    """Extend the symbolic numbers, and add to `namespaces` each file that converts one."""

    def wrap_method(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def convert_number(number: Any) -> Any:
            frame = find_user_frame()
            caller = sys._getframe(1)
            is_direct = caller is frame or caller.f_globals.get("__package__") == __package__
            if is_direct and number.node.expr.free_symbols:
                namespaces[id(frame.f_globals)] = frame.f_globals
            return method(number)

        return convert_number

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.SymBool, "__bool__", _evaluate_condition))
        for owner, names in _CONVERSIONS.items():
            methods: dict[str, Any] = _METHODS | {
                name: wrap_method(vars(owner)[name]) for name in names
            }
            stack.enter_context(mock.patch.multiple(owner, create=True, **methods))
        yield
