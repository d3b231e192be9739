"""The registry of rules, and the argument that a rule receives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch


class UnsupportedCallError(Exception):
    """A rule does not support the arguments of a call."""


@dataclass(frozen=True)
class Call:
    """One call of an operator, with a `ComplexTensor` for each complex tensor."""

    operator: Any
    arguments: dict[str, Any]
    """Every argument, defaults included, by its name in the operator's schema."""
    result: Any
    """The fake tensors that the first trace returned, which give the dtype and the rank."""

    @classmethod
    def from_arguments(
        cls, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
    ) -> Call:
        arguments = {
            argument.name: args[i]
            if i < len(args)
            else kwargs.get(argument.name, argument.default_value)
            for i, argument in enumerate(operator._schema.arguments)
        }
        return cls(operator, arguments, result)

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def name(self) -> str:
        return str(self.operator.overloadpacket.__name__)

    @property
    def positional(self) -> list[Any]:
        return [
            self[argument.name]
            for argument in self.operator._schema.arguments
            if not argument.kwarg_only
        ]

    @property
    def first(self) -> Any:
        return self.positional[0]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the result or of its parts, after PyTorch's type promotion."""
        first = self.result[0] if isinstance(self.result, list | tuple) else self.result
        return first.dtype.to_real()

    def invoke(self, /, **changes: Any) -> Any:
        """Call the operator with `changes` to its arguments, and with any `dtype` made real."""
        arguments = self.arguments | changes
        if arguments.get("dtype") is not None:
            arguments["dtype"] = arguments["dtype"].to_real()
        schema = self.operator._schema.arguments
        return self.operator(
            *(arguments[argument.name] for argument in schema if not argument.kwarg_only),
            **{
                argument.name: arguments[argument.name]
                for argument in schema
                if argument.kwarg_only and arguments[argument.name] is not None
            },
        )


@dataclass(frozen=True)
class Rule:
    lower: Callable[[Call], Any]
    applies_to_real: bool
    """Whether it replaces the operator on real tensors too."""


RULES: dict[str, Rule] = {}
"""Keyed by the name of an operator, or of one overload such as `view.dtype`."""


def register_rule(
    names: str, *, applies_to_real: bool = False
) -> Callable[[Callable[[Call], Any]], Callable[[Call], Any]]:
    """Return a decorator that adds a function to RULES for the space-separated `names`."""

    def register(lower: Callable[[Call], Any]) -> Callable[[Call], Any]:
        RULES.update(dict.fromkeys(names.split(), Rule(lower, applies_to_real)))
        return lower

    return register


def find_rule(operator: Any) -> Rule | None:
    if getattr(operator, "namespace", "") not in ("aten", "fftconvert"):
        return None
    return RULES.get(operator.__name__) or RULES.get(operator.overloadpacket.__name__)
