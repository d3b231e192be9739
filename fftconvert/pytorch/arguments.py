"""Binds the arguments of torch functions as PyTorch's own parser does."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

_ALIASES = {"axis": "dim", "keepdims": "keepdim", "x2": "other"}
_ALIASES |= dict.fromkeys(["a", "self", "x", "x1"], "input")
"""PyTorch accepts NumPy's names for these parameters. ATen's schemas say `self` for `input`."""
_SIZE_TYPES = {"int", "List[int]", "Optional[int]", "Optional[List[int]]"}
_MAX_RANK = 16
"""A last parameter that is a list of sizes may be passed as this many arguments."""


def resolve_aliases(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return `kwargs` under the names that PyTorch documents."""
    return {_ALIASES.get(name, name): value for name, value in kwargs.items()}


@functools.cache
def find_size_parameters(function: Any) -> tuple[set[int], set[str]]:
    """Return the positions and names at which `function` takes integers, and never a tensor."""
    name = getattr(function, "__name__", "").split(".")[0]
    packet = getattr(torch.ops.aten, name, None) if name[:1].isalpha() else None
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return set(), set()
    sizes: set[Any] = set()
    tensors: set[Any] = set()
    for overload in packet.overloads():
        parameters = getattr(packet, overload)._schema.arguments
        positional = [parameter for parameter in parameters if not parameter.kwarg_only]
        if overload.endswith("out") or not torch._C._dispatch_has_kernel(
            getattr(packet, overload).name()
        ):
            continue
        for index, parameter in enumerate(parameters):
            keys = {parameter.name} if parameter.kwarg_only else {parameter.name, index}
            if "Tensor" in str(parameter.type):
                tensors |= keys
            elif str(parameter.type) in _SIZE_TYPES or (name == "arange" and index in keys):
                sizes |= keys
                if index == len(positional) - 1 and "List" in str(parameter.type):
                    sizes |= set(range(index, index + _MAX_RANK))
    sizes -= tensors
    names = {key for key in sizes if isinstance(key, str)}
    return sizes - names, names | {alias for alias, key in _ALIASES.items() if key in names}
