"""The base classes of the plugin operators."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, override

import numpy as np

from ..errors import InvalidNodeError
from ..ir.dtypes import FLOAT_TYPES
from ..ir.interpreter import Array, run_pipeline
from ..ir.stages import Domain, Pipeline, Requirement
from ..symbolic.integers import (
    Int,
    make_and,
    make_equal,
    make_extent,
    make_or,
    multiply_all,
    to_int,
    unwrap_int,
)
from ..symbolic.node import TRUE, Expr
from ..symbolic.substitution import Substitution

type Shape = tuple[int, ...]
type SymbolicShapes = Sequence[Sequence[Int | int]]
LENGTH_INPUT = make_extent(-1, 0)
"""In a pipeline, the value of the node's shape input."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidNodeError(message)


def to_complex(pairs: Array) -> Array:
    return np.ascontiguousarray(pairs, np.float64).view(np.complex128)[..., 0]


def to_pairs(values: Array) -> Array:
    return np.ascontiguousarray(values[..., None], np.complex128).view(np.float64)


def make_input_shapes(ranks: Sequence[int]) -> list[Domain]:
    return [tuple(make_extent(i, axis) for axis in range(rank)) for i, rank in enumerate(ranks)]


def bind_extents(shapes: SymbolicShapes, length: Int | int | None = None) -> dict[Expr, Int]:
    """Maps the extents in a pipeline's expressions to their values."""
    values: dict[Expr, Int] = {} if length is None else {LENGTH_INPUT: to_int(length)}
    for index, shape in enumerate(shapes):
        values |= {make_extent(index, axis): to_int(extent) for axis, extent in enumerate(shape)}
    return values


def are_all_empty(shapes: SymbolicShapes) -> Expr:
    return make_and(*(make_equal(multiply_all(map(to_int, shape)), 0) for shape in shapes))


class OpDefinition(abc.ABC):
    """A plugin node. Unless a subclass overrides them, shapes and results follow from `lower`.

    In every method, `length` is the value of the shape input, for a node that has one.
    """

    NAME: ClassVar[str]
    NAMESPACE: ClassVar[str] = "fftconvert"
    VERSION: ClassVar[str] = "1"
    FIELD_TYPES: ClassVar[dict[str, Any]]
    """The stored name and the NumPy type of each attribute."""

    @property
    def input_count(self) -> int:
        """The number of data inputs, which excludes a shape input."""
        return 1

    @classmethod
    @abc.abstractmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        """Parses ONNX attributes or TensorRT plugin fields. Unknown names are ignored."""

    @abc.abstractmethod
    def to_fields(self) -> dict[str, Array]: ...

    @abc.abstractmethod
    def lower(
        self, ranks: Sequence[int], dtype: str = "float32", *, has_length: bool = False
    ) -> Pipeline:
        """Returns the pipeline for inputs of `ranks`, the first of which has the type `dtype`."""

    def infer_output_types(self, first_input_type: str) -> list[str]:
        require(
            first_input_type in FLOAT_TYPES,
            f"{self.NAME} takes fp32, fp16 or bf16, not {first_input_type}",
        )
        return [first_input_type]

    def infer_output_shapes(
        self, shapes: SymbolicShapes, length: Int | int | None = None
    ) -> list[list[Any]]:
        """A static extent in the result is a Python integer."""
        substitute = Substitution(bind_extents(shapes, length))
        outputs = self.lower(list(map(len, shapes)), has_length=length is not None).outputs
        return [[unwrap_int(substitute(extent)) for extent in output.shape] for output in outputs]

    def iterate_preconditions(
        self, shapes: SymbolicShapes, length: Int | int | None = None
    ) -> Iterator[Requirement]:
        """Unlike a pipeline's own requirements, these do not assume that extents are positive."""
        pipeline = self.lower(list(map(len, shapes)))
        extents = bind_extents(shapes)
        substitute = Substitution(extents)
        for index, (tensor, shape) in enumerate(zip(pipeline.inputs, shapes, strict=True)):
            matches = make_and(*map(make_equal, map(substitute, tensor.shape), shape))
            yield Requirement(matches, f"the shape of input {index} does not match the node")
        is_empty = are_all_empty(self.infer_output_shapes(shapes))
        for requirement in pipeline.requirements:
            yield Requirement(
                make_or(substitute(requirement.condition), is_empty), requirement.message
            )
        sizes = [*extents.values(), *(substitute(n) for domain in pipeline.domains for n in domain)]
        has_data = make_and(*(size >= 1 for size in sizes))
        yield Requirement(make_or(has_data, is_empty), "an axis is empty or too short")

    def validate_shapes(self, shapes: Sequence[Shape], length: int | None = None) -> list[Shape]:
        """Returns the output shapes, or raises InvalidNodeError if the node cannot run."""
        output_shapes = list(map(tuple, self.infer_output_shapes(shapes, length)))
        for precondition in self.iterate_preconditions(shapes, length):
            listed = " ".join(str(list(shape)) for shape in shapes)
            require(precondition.condition == TRUE, f"{precondition.message}, at {listed}")
        return output_shapes

    def compute_outputs(
        self, inputs: Sequence[Array], output_shapes: Sequence[Shape]
    ) -> list[Array]:
        """Computes float64 outputs from data inputs that satisfy the preconditions."""
        return run_pipeline(self.lower([array.ndim for array in inputs]), inputs, output_shapes)

    def split_inputs(self, inputs: Sequence[Array]) -> tuple[Sequence[Array], int | None]:
        """Returns the data inputs, and the value of the shape input that may follow them."""
        data = inputs[: self.input_count]
        return data, int(inputs[len(data)].item()) if len(inputs) > len(data) else None

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        """Validates `inputs`, of which a shape input comes last, and computes float64 outputs."""
        data, length = self.split_inputs(inputs)
        output_shapes = self.validate_shapes([array.shape for array in data], length)
        if all(0 in shape for shape in output_shapes):
            return list(map(np.zeros, output_shapes))
        return self.compute_outputs(data, output_shapes)


@dataclasses.dataclass(frozen=True)
class AttributeOp(OpDefinition):
    """An operator with one output, whose dataclass fields are its attributes."""

    LIST_FIELDS: ClassVar[tuple[str, ...]] = ()

    @override
    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        arguments: dict[str, Any] = {}
        for name, dtype in cls.FIELD_TYPES.items():
            if name not in fields:
                require(hasattr(cls, name), f"{cls.NAME} needs the attribute '{name}'")
                continue
            array = np.asarray(fields[name]).ravel()
            is_list = name in cls.LIST_FIELDS
            has_type = array.dtype.kind in ("iuf" if dtype is np.float32 else "iu")
            expected = f"{'a list of' if is_list else 'one'} {dtype.__name__}"
            require(
                has_type and (is_list or array.size == 1),
                f"{cls.NAME}'s '{name}' must be {expected}",
            )
            arguments[name] = tuple(array.tolist()) if is_list else array.item()
        return cls(**arguments)

    @override
    def to_fields(self) -> dict[str, Array]:
        """Omits empty lists, which neither ONNX nor TensorRT stores reliably."""
        arrays = {
            name: np.array(getattr(self, name), dtype) for name, dtype in self.FIELD_TYPES.items()
        }
        return {name: array for name, array in arrays.items() if array.size}

    def require_booleans(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            require(value in (0, 1), f"{self.NAME}'s '{name}' must be 0 or 1, not {value}")
