"""One way to compute a node: kernels and cuFFT calls, sized by expressions of its extents."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from ...ir.fft_spec import FftKind
from ...symbolic.integers import Int, make_max, to_int
from ...symbolic.node import TRUE, Expr
from ..planning.plan import Limits
from ..planning.search import Planner, Plans, select_plans

WORKSPACE = -1
_MAX_32_BIT_ELEMENTS = 2**30
"""Leaves room for a reflected index, and for the rows past the end of a partial last block."""
_ZERO = to_int(0)


class BufferRef(NamedTuple):
    """A byte offset into one of a node's inputs or outputs, or into WORKSPACE."""

    buffer: int
    offset: Int = _ZERO


@dataclass(frozen=True)
class CodegenOptions:
    limits: Limits
    few_rows: bool = False
    """Whether the grid is too small to fill the GPU, so that plans are chosen for latency."""
    wide_indices: bool = False
    """Whether scalars and row indices take 64 bits."""
    planner: Planner = select_plans


@dataclass(frozen=True)
class KernelSource:
    """A generated kernel. Its parameters are the buffers, the table, and then the scalars."""

    source: str
    threads: int
    shared_bytes: int
    table: bytes
    scalars: tuple[str, ...]
    plans: Plans = field(compare=False)


@dataclass(frozen=True)
class KernelCall:
    kernel: KernelSource
    blocks: Int
    buffers: tuple[BufferRef, ...]
    scalars: Mapping[str, Int]


@dataclass(frozen=True)
class CufftCall:
    """A dense fp32 transform from the first of `buffers` to the second."""

    kind: FftKind
    inverse: bool
    lengths: tuple[Int, ...]
    batch: Int
    buffers: tuple[BufferRef, ...]


@dataclass(frozen=True)
class Schedule:
    steps: tuple[KernelCall | CufftCall, ...]
    workspace: Int = _ZERO
    """In bytes. It is monotonic in the extents, so a profile's maximum covers all its shapes."""
    guard: Expr = TRUE
    max_element_count: Int = _ZERO
    """Of any tensor, temporary or domain."""

    @property
    def kernels(self) -> list[KernelSource]:
        return [step.kernel for step in self.steps if isinstance(step, KernelCall)]

    @property
    def max_grid_size(self) -> Int:
        """The most blocks, or cuFFT transforms, in one step."""
        return reduce(
            make_max, (s.blocks if isinstance(s, KernelCall) else s.batch for s in self.steps)
        )

    @property
    def fits_32_bits(self) -> Expr:
        return self.max_element_count < _MAX_32_BIT_ELEMENTS if self.kernels else TRUE
