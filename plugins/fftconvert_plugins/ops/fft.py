"""NVIDIA's FFTPlugin, version 1."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, override

import numpy as np

from ..ir.expr import RESULT
from ..ir.fft_spec import FftKind
from ..ir.interpreter import Array, compute_fft
from ..ir.stages import (
    Pipeline,
    Requirement,
    Tensor,
    Transform,
    make_dense_loads,
    make_dense_stores,
)
from ..symbolic.indexing import make_coordinates
from ..symbolic.integers import Int, make_and, make_equal, to_int
from .base import (
    LENGTH_INPUT,
    AttributeOp,
    Shape,
    SymbolicShapes,
    make_input_shapes,
    require,
    to_complex,
    to_pairs,
)

MAX_RANK = 8


@dataclass(frozen=True)
class FftOp(AttributeOp):
    """An unscaled transform of the last `ndims` axes."""

    NAME: ClassVar[str] = "FFTPlugin"
    NAMESPACE: ClassVar[str] = ""
    FIELD_TYPES: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("inverse", "onesided", "ndims"), np.int32
    )

    inverse: int = 0
    onesided: int = 0
    ndims: int = 1

    def __post_init__(self) -> None:
        self.require_booleans("inverse", "onesided")
        require(self.ndims in (1, 2, 3), f"FFTPlugin's 'ndims' must be 1, 2 or 3, not {self.ndims}")

    @property
    def kind(self) -> FftKind:
        return FftKind.C2C if not self.onesided else FftKind.C2R if self.inverse else FftKind.R2C

    def get_lengths(
        self, input_shape: Sequence[Any], output_shape: Sequence[Any]
    ) -> tuple[Any, ...]:
        signal_shapes = {
            FftKind.C2C: input_shape[:-1],
            FftKind.R2C: input_shape,
            FftKind.C2R: output_shape,
        }
        return tuple(signal_shapes[self.kind][-self.ndims :])

    @override
    def infer_output_shapes(
        self, shapes: SymbolicShapes, length: Int | int | None = None
    ) -> list[list[Any]]:
        shape = list(shapes[0])
        min_rank = self.ndims + (self.kind is not FftKind.R2C)
        max_rank = MAX_RANK - self.onesided
        require(
            min_rank <= len(shape) <= max_rank,
            f"this FFTPlugin takes an input of rank {min_rank} to {max_rank}, not {len(shape)}",
        )
        if self.kind is FftKind.R2C:
            return [[*shape[:-1], shape[-1] // 2 + 1, 2]]
        if self.kind is FftKind.C2R:
            return [[*shape[:-2], (shape[-2] - 1) * 2 if length is None else length]]
        return [shape]

    @override
    def iterate_preconditions(
        self, shapes: SymbolicShapes, length: Int | int | None = None
    ) -> Iterator[Requirement]:
        shape = list(map(to_int, shapes[0]))
        if self.kind is not FftKind.R2C:
            yield Requirement(make_equal(shape[-1], 2), "a complex input must end in an axis of 2")
        lengths = list(
            map(to_int, self.get_lengths(shape, *self.infer_output_shapes(shapes, length)))
        )
        yield Requirement(
            make_and(*(n >= 1 for n in lengths)), "FFTPlugin cannot transform an empty axis"
        )
        if self.kind is FftKind.C2R:
            n = lengths[-1].static_value
            message = (
                "length n needs n / 2 + 1 bins"
                if n is None
                else f"length {n} needs {n // 2 + 1} bins"
            )
            yield Requirement(make_equal(shape[-2], lengths[-1] // 2 + 1), message)

    @override
    def lower(
        self, ranks: Sequence[int], dtype: str = "float32", *, has_length: bool = False
    ) -> Pipeline:
        (input_shape,) = make_input_shapes(ranks)
        (extents,) = self.infer_output_shapes([input_shape], LENGTH_INPUT if has_length else None)
        output_shape = tuple(map(to_int, extents))
        domain = input_shape if self.kind is FftKind.R2C else input_shape[:-1]
        result_domain = output_shape[: len(domain)]
        results = RESULT[:1] if self.kind is FftKind.C2R else RESULT
        stage = Transform(
            make_dense_loads(
                0, make_coordinates(domain), domain, 1 if self.kind is FftKind.R2C else 2
            ),
            int(self.kind),
            self.inverse,
            tuple(range(len(domain) - self.ndims, len(domain))),
            self.get_lengths(input_shape, output_shape),
            make_dense_stores(1, make_coordinates(result_domain), result_domain, results),
        )
        return Pipeline(
            (Tensor(dtype, input_shape),), (Tensor(dtype, output_shape),), domain, (stage,)
        )

    @override
    def compute_outputs(
        self, inputs: Sequence[Array], output_shapes: Sequence[Shape]
    ) -> list[Array]:
        values = inputs[0].astype(np.float64) if self.kind is FftKind.R2C else to_complex(inputs[0])
        lengths = self.get_lengths(inputs[0].shape, output_shapes[0])
        result = compute_fft(values, self.kind, self.inverse, range(-self.ndims, 0), lengths)
        return [result if self.kind is FftKind.C2R else to_pairs(result)]
