"""Accumulates the steps and temporaries of one schedule."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

from ...ir.dtypes import DType
from ...ir.expr import make_buffer
from ...ir.stages import Domain, Pipeline, Stage, Store, make_dense_loads, make_dense_stores
from ...ir.verifier import verify_pipeline
from ...symbolic.evaluation import evaluate_integer
from ...symbolic.indexing import filter_coordinates, make_coordinates
from ...symbolic.integers import Int, ceil_divide, make_indicator, make_max, multiply_all, to_int
from ...symbolic.node import Expr, Op
from ..signature import Signature
from .schedule import WORKSPACE, BufferRef, CodegenOptions, CufftCall, KernelCall, Schedule

_DEFAULT_EXTENT_HINT = 4096
_WORKSPACE_ALIGNMENT = 256


class ScheduleBuilder:
    def __init__(self, pipeline: Pipeline, signature: Signature, options: CodegenOptions) -> None:
        tensors = (*pipeline.inputs, *pipeline.outputs)
        self.options = options
        self.signature = signature
        self.dtypes = [DType.from_name(tensor.dtype) for tensor in tensors]
        self.steps: list[KernelCall | CufftCall] = []
        self._pipeline = pipeline
        self._tensor_sizes = [multiply_all(tensor.shape) for tensor in tensors]
        self._temporary_sizes: dict[int, list[Int]] = {}
        self._retained: list[Expr] = []
        self._alternative_count = 0

    @property
    def launch_count(self) -> int:
        """The steps so far, with each group of alternatives counted as its last member."""
        return len(self.steps) - self._alternative_count

    def estimate_value(self, value: Expr, overrides: Mapping[Expr, int] | None = None) -> int:
        """Evaluates at the profile's optimum, with each coordinate at a third of its extent."""
        extents = (leaf for leaf in value.leaves if leaf.op == Op.EXTENT)
        hints = {
            leaf: self.signature.evaluate_at_opt(leaf)
            or self.signature.evaluate_at_max(leaf)
            or _DEFAULT_EXTENT_HINT
            for leaf in extents
        }
        hints |= {
            c: evaluate_integer(c.extent, hints) // 3 for c in filter_coordinates(value.leaves)
        }
        return evaluate_integer(value, hints | dict(overrides or {}))

    def allocate_temporary(self, element_count: Int, live_expressions: Iterable[Expr]) -> int:
        """Returns the first fp32 workspace buffer that no live or retained expression reads."""
        live = [*live_expressions, *self._retained]
        buffer = next(
            index
            for index in itertools.count(len(self._tensor_sizes))
            if not any(make_buffer(index) in value.leaves for value in live)
        )
        if buffer == len(self.dtypes):
            self.dtypes.append(DType.FLOAT32)
        self._temporary_sizes.setdefault(buffer, []).append(element_count)
        return buffer

    def allocate_operand(
        self,
        domain: Domain,
        parts: Sequence[Expr],
        live_expressions: Iterable[Expr],
        innermost_axis: int | None = None,
        load_index: Sequence[Int] | None = None,
    ) -> tuple[tuple[Store, ...], tuple[Expr, ...]]:
        """Returns the stores of `parts` over `domain` to a temporary, and the loads from it."""
        order = sorted(range(len(domain)), key=lambda axis: axis == innermost_axis)
        index = make_coordinates(domain)
        stored, loaded, shape = (
            tuple(items[axis] for axis in order) for items in (index, load_index or index, domain)
        )
        buffer = self.allocate_temporary(multiply_all(domain) * len(parts), live_expressions)
        return (
            make_dense_stores(buffer, stored, shape, parts),
            make_dense_loads(buffer, loaded, shape, len(parts)),
        )

    @contextmanager
    def retain_buffers(self, expressions: Iterable[Expr]) -> Iterator[None]:
        """Within the context, no temporary that `expressions` read is allocated again."""
        previous = self._retained
        self._retained = [*previous, *expressions]
        try:
            yield
        finally:
            self._retained = previous

    @contextmanager
    def override_options(self, *, few_rows: bool) -> Iterator[None]:
        previous = self.options
        self.options = replace(previous, few_rows=few_rows)
        try:
            yield
        finally:
            self.options = previous

    def iterate_alternatives[T](self, alternatives: Mapping[T, Expr]) -> Iterator[T]:
        """Yields each key. The kernels that the caller then adds run only under the key's guard."""
        launch_count = self.launch_count
        for key, guard in alternatives.items():
            first = len(self.steps)
            self._alternative_count = first - launch_count
            yield key
            self.steps[first:] = [
                replace(step, blocks=step.blocks * make_indicator(guard))
                for step in self.steps[first:]
                if isinstance(step, KernelCall)
            ]

    def make_pipeline(self, domain: Domain, *stages: Stage) -> Pipeline:
        """Returns a part of the schedule's pipeline, which may load and store the temporaries."""
        inputs, outputs = self._pipeline.inputs, self._pipeline.outputs
        return verify_pipeline(
            Pipeline(inputs, outputs, domain, stages, temporary_count=len(self._temporary_sizes))
        )

    def get_element_count(self, buffer: int) -> Int:
        """For a temporary, returns the size of its latest allocation."""
        sizes = self._temporary_sizes.get(buffer)
        return sizes[-1] if sizes else self._tensor_sizes[buffer]

    def build_schedule(self) -> Schedule:
        locations = {}
        workspace = to_int(0)
        for buffer, sizes in self._temporary_sizes.items():
            locations[buffer] = BufferRef(WORKSPACE, workspace)
            byte_count = 4 * reduce(make_max, dict.fromkeys(sizes), to_int(0))
            workspace += ceil_divide(byte_count, _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT
        steps = tuple(
            replace(step, buffers=tuple(locations.get(ref.buffer, ref) for ref in step.buffers))
            for step in self.steps
        )
        sizes = [*self._tensor_sizes, *map(multiply_all, self._pipeline.domains)]
        sizes += itertools.chain.from_iterable(self._temporary_sizes.values())
        return Schedule(steps, workspace, max_element_count=reduce(make_max, dict.fromkeys(sizes)))
