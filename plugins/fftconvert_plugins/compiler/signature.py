"""What is known about a node's inputs when it is compiled."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..ir.dtypes import DType
from ..ir.stages import Pipeline, Requirement
from ..ops.base import OpDefinition, bind_extents, require
from ..runtime.program import Opcode
from ..symbolic.bounds import Bounds
from ..symbolic.evaluation import evaluate_integer
from ..symbolic.integers import Int, get_lower_bound, make_and, make_in_range, make_symbol
from ..symbolic.node import FALSE, TRUE, Expr
from ..symbolic.substitution import Substitution

PROCESSOR_COUNT = make_symbol((Opcode.PROCESSOR_COUNT, 0, 0), 1)
"""Like every symbol that is read at run time, it is named by its instruction in a program."""
_PROCESSOR_COUNT_RANGE = 4, 256
_UNBOUNDED_EXTENT = 1 << 32


class ExtentRange(NamedTuple):
    """A dynamic extent, with its values in the profile where they are known."""

    min: int = 1
    opt: int | None = None
    max: int | None = None


type Dimension = int | ExtentRange


def _make_dimension_symbol(
    dimension: Dimension, opcode: Opcode, tensor: int, axis: int
) -> Int | int:
    return dimension if isinstance(dimension, int) else make_symbol((opcode, tensor, axis), 0)


@dataclass(frozen=True)
class Signature:
    op: OpDefinition
    dtype: DType
    """The type of the first input, which determines the others."""
    inputs: tuple[tuple[Dimension, ...], ...]
    length: Dimension | None = None
    """The value of the shape input, for a node that has one. It is the output's last extent."""
    own_workspace: bool = False

    def __post_init__(self) -> None:
        self.op.infer_output_types(self.dtype.numpy_name)
        for precondition in self.preconditions:
            require(precondition.condition != FALSE, precondition.message)

    @cached_property
    def input_shapes(self) -> list[list[Any]]:
        return [
            [
                _make_dimension_symbol(n, Opcode.INPUT_EXTENT, index, axis)
                for axis, n in enumerate(shape)
            ]
            for index, shape in enumerate(self.inputs)
        ]

    @cached_property
    def _length_value(self) -> Int | int | None:
        if self.length is None:
            return None
        last_axis = len(self.op.infer_output_shapes(self.input_shapes)[0]) - 1
        return _make_dimension_symbol(self.length, Opcode.OUTPUT_EXTENT, 0, last_axis)

    @cached_property
    def output_shapes(self) -> list[list[Any]]:
        return self.op.infer_output_shapes(self.input_shapes, self._length_value)

    @cached_property
    def preconditions(self) -> list[Requirement]:
        """Those that do not hold for all extents."""
        preconditions = self.op.iterate_preconditions(self.input_shapes, self._length_value)
        return [precondition for precondition in preconditions if precondition.condition != TRUE]

    @cached_property
    def pipeline(self) -> Pipeline:
        ranks = list(map(len, self.inputs))
        return self.op.lower(ranks, self.dtype.numpy_name, has_length=self.length is not None)

    @cached_property
    def extents(self) -> dict[Expr, Int]:
        """The constant or run-time symbol that each extent in `pipeline` stands for."""
        return bind_extents(self.input_shapes, self._length_value)

    def _get_range(self, leaf: Expr) -> Any:
        symbol: Any = self.extents.get(leaf, leaf)
        if (value := symbol.static_value) is not None:
            return ExtentRange(value, value, value)
        opcode, index, axis = symbol.name
        return self.inputs[index][axis] if opcode is Opcode.INPUT_EXTENT else self.length

    def _evaluate_at(self, value: Expr, selector: str) -> int | None:
        extents = {leaf: getattr(self._get_range(leaf), selector) for leaf in value.leaves}
        return None if None in extents.values() else evaluate_integer(value, extents)

    def evaluate_at_opt(self, value: Expr) -> int | None:
        return self._evaluate_at(value, "opt")

    def evaluate_at_max(self, value: Expr) -> int | None:
        return self._evaluate_at(value, "max")

    def _restrict_to_profile(self, value: Expr) -> Any:
        ranges = {leaf: self._get_range(leaf) for leaf in value.leaves}
        symbols = {
            leaf: make_symbol(leaf.key, max(n.min, 1), math.inf if n.max is None else n.max)
            for leaf, n in ranges.items()
        }
        return Substitution(symbols)(value)

    def get_bounds(self, value: Int) -> Bounds:
        """Returns bounds of `value` within the profile, for extents of at least 1."""
        restricted = self._restrict_to_profile(value)
        return get_lower_bound(restricted), -get_lower_bound(-restricted)

    def make_range_guard(self) -> Expr:
        """Returns the condition that every dynamic extent is within the profile."""
        ranges = {leaf: self._get_range(leaf) for leaf, n in self.extents.items() if n.leaves}
        bounded: list[Any] = [(leaf, n.min, n.max + 1) for leaf, n in ranges.items() if n.max]
        return make_and(*itertools.starmap(make_in_range, bounded))

    def always_holds(self, condition: Expr) -> bool:
        """Whether `condition` provably holds within the profile."""
        return bool(self._restrict_to_profile(condition) == TRUE)

    def may_hold(self, condition: Expr) -> bool:
        """For a `condition` that is monotonic in the extents, so that the profile's ends decide."""
        ranges = {leaf: self._get_range(leaf) for leaf in condition.leaves - {PROCESSOR_COUNT}}
        smallest = {leaf: extent.min for leaf, extent in ranges.items()}
        largest = {
            leaf: _UNBOUNDED_EXTENT if n.max is None else n.max for leaf, n in ranges.items()
        }
        return any(
            evaluate_integer(condition, extents | {PROCESSOR_COUNT: count})
            for extents, count in itertools.product((smallest, largest), _PROCESSOR_COUNT_RANGE)
        )
