"""The input and the output of planning: workloads, device limits and plans."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...ir.fft_spec import Fft1dSpec


@dataclass(frozen=True)
class Limits:
    """The limits of an architecture, with sizes in bytes. Timing files store these field names."""

    shared_per_block: int
    shared_per_processor: int
    threads_per_processor: int
    blocks_per_processor: int


PORTABLE_LIMITS = Limits(64 << 10, 64 << 10, 1024, 16)
"""Those of compute capability 7.5, which every supported GPU meets."""
REGISTERS_PER_PROCESSOR = 65536
MAX_MULTI_AXIS_POINTS = 8704
"""A larger tile leaves too few blocks on a multiprocessor to overlap loads with arithmetic."""


def should_unroll_bank(row_count: int, weight_count: int) -> bool:
    """Whether each warp applies its own filters, as straight-line code, to all rows of a block.

    With fewer rows too many threads are idle, and more weights overflow the instruction cache.
    """
    return row_count >= 16 and weight_count <= 1200


@dataclass(frozen=True)
class AccessPattern:
    """How a pass loads its input or stores its output."""

    row_bytes: int
    """Bytes of global memory for each row; 0 for an operand in shared memory."""
    interleaved: bool = False
    """Whether adjacent addresses hold the same element of adjacent rows."""
    width: int = 8
    """Bytes that one thread moves at a time."""
    cached: bool = False
    """Whether rows overlap, so that most bytes come from the cache."""
    contiguous: bool = False
    """Whether a block's rows form one contiguous range of memory."""
    in_place: bool = False
    """Whether rows in shared memory can be transformed in place."""


@dataclass(frozen=True)
class Workload:
    spec: Fft1dSpec
    source: AccessPattern
    target: AccessPattern
    rows_per_unit: int = 1
    """A unit is the rows that must share a block, such as those of one image."""
    min_units: int = 1
    extra_shared_bytes: int = 0
    """Shared memory that the kernel needs besides the tile."""
    extra_registers: int = 0
    overlap_rows: int = 0
    """Rows that the next block computes again, which favors large blocks."""
    bank_weight_count: int = 0
    """The nonzero weights in the filter banks that follow."""
    few_rows: bool = False
    """Whether each block has a multiprocessor to itself, so that only its latency matters."""


@dataclass(frozen=True)
class Plan:
    """Timing files store these field names."""

    radices: tuple[int, ...]
    rows: int
    threads: int
    shared_budget: int
    """Bytes that the tile may use."""
    resident_blocks: int = 1
    """Blocks that should fit one multiprocessor, which limits the registers."""
    stages_input: bool = False
    """Whether rows are first copied to shared memory, so that global loads coalesce."""
    stages_output: bool = False
    """Whether the block's output is assembled in shared memory and stored in one bulk copy."""
    copies_output: bool = False
    """Whether results pass through shared memory, so that global stores coalesce."""

    @property
    def point_count(self) -> int:
        """It exceeds the transform's own point count for Bluestein's algorithm."""
        return math.prod(self.radices)
