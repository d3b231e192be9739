"""A pipeline and its stages. A stage evaluates `values` over a domain, and computes a result.

The result has the same axes, some with other extents. The stage's stores and the next stage's
values read it at their own coordinates, as `RESULT`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..symbolic.indexing import flatten_index, make_coordinates
from ..symbolic.integers import Int, make_and, to_int
from ..symbolic.node import TRUE, Expr
from .expr import RESULT, Table, make_buffer, make_load
from .fft_spec import FftKind

type Domain = tuple[Int, ...]
"""The extents of a loop nest."""


def replace_extent(domain: Domain, axis: int, extent: Int | int) -> Domain:
    return (*domain[:axis], to_int(extent), *domain[axis + 1 :])


@dataclass(frozen=True)
class Store:
    """Together, a pipeline's stores write each element of each output exactly once."""

    buffer: int
    offset: Int
    value: Expr
    condition: Expr = TRUE


def make_dense_loads(
    buffer: int, index: Sequence[Int], shape: Domain, part_count: int
) -> tuple[Expr, ...]:
    offset = flatten_index(index, shape) * part_count
    return tuple(make_load(make_buffer(buffer), offset + part) for part in range(part_count))


def make_dense_stores(
    buffer: int, index: Sequence[Int], shape: Domain, parts: Sequence[Expr], condition: Expr = TRUE
) -> tuple[Store, ...]:
    offset = flatten_index(index, shape) * len(parts)
    return tuple(Store(buffer, offset + i, part, condition) for i, part in enumerate(parts))


@dataclass(frozen=True)
class Transform:
    """An unscaled FFT. Two `values` are a complex number. The last of `axes` is the real one."""

    values: tuple[Expr, ...]
    kind: int
    inverse: int
    axes: tuple[int, ...]
    lengths: tuple[Int, ...]
    stores: tuple[Store, ...] = ()

    def get_result_domain(self, domain: Domain) -> Domain:
        length = self.lengths[-1]
        extent = length // 2 + 1 if self.kind == FftKind.R2C else length
        return replace_extent(domain, self.axes[-1], extent)


@dataclass(frozen=True)
class Convolution:
    """A circular convolution along `axis`. `values` are the signal's parts, then the filter's.

    Both are real or both are complex. Unlike a pair of transforms, it can run at another length.
    """

    values: tuple[Expr, ...]
    axis: int
    stores: tuple[Store, ...] = ()

    @property
    def axes(self) -> tuple[int, ...]:
        return (self.axis,)

    @property
    def signal(self) -> tuple[Expr, ...]:
        return self.values[: len(self.values) // 2]

    @property
    def filter(self) -> tuple[Expr, ...]:
        return self.values[len(self.values) // 2 :]

    def get_result_domain(self, domain: Domain) -> Domain:
        return domain

    def get_filter_domain(self, domain: Domain) -> Domain:
        """Has the extent 1 on each other axis that the filter is constant along."""
        leaves = frozenset[Expr]().union(*(part.leaves for part in self.filter))
        return tuple(
            domain[axis] if axis == self.axis or coordinate in leaves else to_int(1)
            for axis, coordinate in enumerate(make_coordinates(domain))
        )

    def make_transform(
        self, values: Sequence[Expr], length: Int, *, inverse: int, stores: tuple[Store, ...] = ()
    ) -> Transform:
        """Returns one of the three transforms that compute the convolution at `length`."""
        real_kind = FftKind.C2R if inverse else FftKind.R2C
        kind = real_kind if len(self.signal) == 1 else FftKind.C2C
        return Transform(tuple(values), kind, inverse, (self.axis,), (length,), stores)


@dataclass(frozen=True)
class FilterBank:
    """The product of `axis` with a matrix of `filter_count` rows. Zero weights are skipped."""

    values: tuple[Expr, ...]
    axis: int
    filter_count: int
    weights: Table
    stores: tuple[Store, ...] = ()

    @property
    def matrix(self) -> NDArray[np.float32]:
        return self.weights.values.reshape(self.filter_count, -1)

    def get_result_domain(self, domain: Domain) -> Domain:
        return replace_extent(domain, self.axis, self.filter_count)


@dataclass(frozen=True)
class MinMaxReduction:
    """Reduces `axes` to extent 1 by `operation`, which is "Max" or "Min"."""

    values: tuple[Expr, ...]
    operation: str
    axes: tuple[int, ...]
    stores: tuple[Store, ...] = ()

    def get_result_domain(self, domain: Domain) -> Domain:
        return tuple(to_int(1) if axis in self.axes else n for axis, n in enumerate(domain))


@dataclass(frozen=True)
class OverlapAdd:
    """Sums frames that lie `hop` apart into one signal on `axis`. `frame_axis` becomes 1."""

    values: tuple[Expr, ...]
    frame_axis: int
    axis: int
    hop: int
    stores: tuple[Store, ...] = ()

    def get_result_domain(self, domain: Domain) -> Domain:
        sample_count = (domain[self.frame_axis] - 1) * self.hop + domain[self.axis]
        return replace_extent(replace_extent(domain, self.axis, sample_count), self.frame_axis, 1)


@dataclass(frozen=True)
class Pointwise:
    """A stage that only stores, such as one that normalizes the output of another node."""

    stores: tuple[Store, ...]
    values: tuple[Expr, ...] = ()

    def get_result_domain(self, domain: Domain) -> Domain:
        return domain


SpectralStage = Transform | Convolution
type Stage = SpectralStage | FilterBank | MinMaxReduction | OverlapAdd | Pointwise


def count_result_parts(stage: Stage) -> int:
    """Returns 2 for a complex result, 1 for a real one, and 0 for none."""
    if isinstance(stage, Transform):
        return 1 if stage.kind == FftKind.C2R else 2
    if isinstance(stage, Convolution):
        return len(stage.signal)
    return 0 if isinstance(stage, Pointwise) else 1


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: Domain


@dataclass(frozen=True)
class Requirement:
    """A condition on shapes, and the error message for shapes that violate it."""

    condition: Expr
    message: str


@dataclass(frozen=True)
class Pipeline:
    """All extents are expressions of the inputs' extents. Buffers count inputs, then outputs."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    domain: Domain
    """The domain of the first stage's values."""
    stages: tuple[Stage, ...]
    requirements: tuple[Requirement, ...] = ()
    temporary_count: int = 0
    """Buffers after the outputs, which stages both load and store. No stored node has any."""

    @property
    def domains(self) -> list[Domain]:
        """The domain of each stage's values, followed by that of the last stage's result."""
        domains = [self.domain]
        for stage in self.stages:
            domains.append(stage.get_result_domain(domains[-1]))
        return domains

    @property
    def lengths(self) -> list[Int]:
        """The length of each transformed axis of each stage."""
        return [
            length
            for stage, domain in zip(self.stages, self.domains, strict=False)
            if isinstance(stage, SpectralStage)
            for length in (stage.lengths if isinstance(stage, Transform) else [domain[stage.axis]])
        ]

    def truncate_after(self, stage_index: int) -> Self:
        """Returns the pipeline whose only output is that stage's result, dense and in fp32."""
        last = self.stages[stage_index]
        domain = self.domains[stage_index + 1]
        parts = RESULT[: max(count_result_parts(last), 1)]
        stores = make_dense_stores(len(self.inputs), make_coordinates(domain), domain, parts)
        earlier = (replace(stage, stores=()) for stage in self.stages[:stage_index])
        output = Tensor("float32", (*domain, to_int(2)) if len(parts) == 2 else domain)
        return replace(self, outputs=(output,), stages=(*earlier, replace(last, stores=stores)))


def map_expressions(item: Any, function: Callable[[Expr], Any]) -> Any:
    """Returns nested dataclasses and tuples like `item`, with `function` applied to each Expr."""
    if isinstance(item, Expr):
        return function(item)
    if isinstance(item, tuple):
        return tuple(map_expressions(element, function) for element in item)
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        fields = dataclasses.fields(item)
        return type(item)(*(map_expressions(getattr(item, f.name), function) for f in fields))
    return item


def bind_stores(
    stores: Sequence[Store], substitute: Callable[[Expr], Any], condition: Expr
) -> tuple[Store, ...]:
    """Returns `stores` after `substitute`, restricted to where `condition` holds."""
    return tuple(
        replace(store, condition=make_and(store.condition, condition))
        for store in map_expressions(tuple(stores), substitute)
    )


def collect_expressions(item: Any) -> list[Expr]:
    expressions: list[Expr] = []
    map_expressions(item, expressions.append)
    return expressions
