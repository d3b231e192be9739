"""Counts what one block of a plan executes and moves: the features of the cost model."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from ...ir.fft_spec import FftKind
from ..factor import find_prime_factors
from .layout import count_bank_conflicts, count_copy_threads, count_io_threads
from .plan import AccessPattern, Plan, Workload, should_unroll_bank

_SECTOR_BYTES = 32
_CACHE_LINE_BYTES = 128


@lru_cache(maxsize=256)
def count_operations(n: int) -> float:
    """Returns the arithmetic operations per point of butterflies whose radices multiply to `n`."""
    return sum(2.3 if p == 2 else (p - 1) * (p + 3) / p for p in find_prime_factors(n))


@dataclass
class CostFeatures:
    """Totals for one block. A run is a contiguous range that one warp loads or stores."""

    instructions: float = 0
    idle_instructions: float = 0
    """Issue slots of warps that have no work item."""
    warp_items: float = 0
    exchanges: float = 0
    """Accesses to shared memory."""
    skewed_exchanges: float = 0
    """Exchanges whose half-warps straddle rows, which tends to cause bank conflicts."""
    twiddles: float = 0
    cache_lines: float = 0
    global_bytes: float = 0
    read_runs: float = 0
    write_runs: float = 0
    split_reads: float = 0
    """Runs that end inside a sector."""
    split_writes: float = 0
    narrow_writes: float = 0
    """Bytes written one scalar at a time, counted for each iteration after the first."""
    banded_weights: float = 0
    """Filter bank weights that threads load, counted for each row."""
    unrolled_weights: float = 0
    """Filter bank weights that are literals, counted for each 32 rows."""
    filtered_bins: float = 0
    """Paired bins that are filtered, weighted by how many a thread holds during the loads."""
    spilled_values: float = 0
    """Values in a pass that needs more registers than a thread may have."""
    flushes: float = 0
    flushed_chunks: float = 0
    barriers: float = 0
    iterations: float = 0
    load_iterations: float = 0
    """Iterations that each wait for global memory."""
    overlapped_iterations: float = 0
    """Further full iterations, whose loads the compiler can issue early."""
    max_live_values: int = 0
    """The most complex values that a thread holds."""

    def _add_sweep(
        self,
        plan: Plan,
        threads_per_row: int,
        values: int,
        cost_per_value: float,
        *,
        has_barrier: bool = False,
    ) -> None:
        """With `has_barrier`, the values of all iterations stay live across a barrier."""
        warps = math.ceil(plan.rows * threads_per_row / 32)
        iterations = math.ceil(plan.rows * threads_per_row / plan.threads)
        self.instructions += warps * values * cost_per_value
        self.idle_instructions += (iterations * plan.threads / 32 - warps) * values * cost_per_value
        self.warp_items += warps
        self.exchanges += warps * values
        self.skewed_exchanges += (
            warps * values * (math.gcd(threads_per_row, 16) < min(threads_per_row, 16))
        )
        self.barriers += 1 + has_barrier
        self.iterations += iterations
        self.max_live_values = max(
            self.max_live_values, values * (iterations if has_barrier else 1)
        )

    def _add_flush(self, plan: Plan, pattern: AccessPattern, threads_per_row: int) -> None:
        """Staged rows are not padded, so rows in one half-warp may have bank conflicts."""
        conflicts = (
            1
            if pattern.interleaved
            else count_bank_conflicts(max(1, pattern.row_bytes // 8), threads_per_row)
        )
        block_bytes = plan.rows * pattern.row_bytes
        self.global_bytes += block_bytes
        self.exchanges += block_bytes / 256 * (conflicts - 1)
        self.flushed_chunks += block_bytes / 256
        self.flushes += 1

    def _add_transfer(
        self, plan: Plan, pattern: AccessPattern, threads_per_row: int, *, is_write: bool
    ) -> None:
        block_bytes = plan.rows * pattern.row_bytes
        item_count = plan.rows * threads_per_row
        run_bytes = min(plan.rows if pattern.interleaved else threads_per_row, 32) * pattern.width
        covers_rows = run_bytes >= pattern.row_bytes and not pattern.interleaved
        runs = block_bytes / (32 * pattern.width if covers_rows else run_bytes)
        straddles = (
            not (pattern.interleaved or covers_rows)
            and 32 % threads_per_row
            and threads_per_row % 32
        )
        splits_per_run = (run_bytes % _SECTOR_BYTES > 0) + (0.5 if straddles else 0)
        split_runs = runs * (splits_per_run + (pattern.interleaved and run_bytes < 64))
        self.global_bytes += block_bytes / 3 if pattern.cached else block_bytes
        self.cache_lines += block_bytes / _CACHE_LINE_BYTES + runs
        if is_write:
            self.write_runs += runs
            self.split_writes += split_runs
            is_narrow = pattern.width < 8 and not pattern.interleaved
            self.narrow_writes += is_narrow * block_bytes * ((item_count - 1) // plan.threads)
        else:
            self.read_runs += runs * (4 if pattern.interleaved else 1)
            self.split_reads += split_runs
            full_iterations, remainder = divmod(item_count, plan.threads)
            self.load_iterations += (bool(full_iterations) + bool(remainder)) * bool(block_bytes)
            self.overlapped_iterations += max(0, full_iterations - 1) * bool(block_bytes)

    def _add_radix_passes(self, workload: Workload, plan: Plan) -> None:
        spec = workload.spec
        is_bluestein = plan.point_count != spec.point_count
        is_round_trip = is_bluestein or spec.is_round_trip
        transform_count = 2 if is_round_trip else 1
        # A pass whose operand is in shared memory keeps all its values live across a barrier.
        reads_tile = not workload.source.row_bytes and (
            is_bluestein or not workload.source.in_place
        )
        is_shared = (
            plan.stages_input or reads_tile,
            plan.stages_output or plan.copies_output or not workload.target.row_bytes,
        )
        shared_samples, shared_bins = is_shared[::-1] if spec.kind is FftKind.C2R else is_shared
        outer_barrier = (
            shared_samples or (is_round_trip and shared_bins) or (is_bluestein and spec.is_packed)
        )
        for index, radix in enumerate(plan.radices[:-1]):
            for _ in range(transform_count):
                cost = count_operations(radix) + 8
                self._add_sweep(
                    plan,
                    plan.point_count // radix,
                    radix,
                    cost,
                    has_barrier=outer_barrier and index == 0,
                )
            distinct_share = min(1, math.prod(plan.radices[index + 1 :]) / 32)
            self.twiddles += (
                transform_count
                * plan.rows
                * plan.point_count
                / 8
                / math.sqrt(radix)
                * distinct_share
            )
        radix = plan.radices[-1]
        is_paired = spec.is_packed and not is_bluestein
        stride = plan.point_count // radix
        cost = transform_count * (count_operations(radix) + 9 * is_paired) + (
            7 if is_round_trip else 2
        )
        threads_per_row = (stride + 1) // 2 if is_paired else stride
        bins = 2 * radix if is_paired and stride > 1 else radix
        self._add_sweep(
            plan, threads_per_row, bins, cost, has_barrier=shared_bins and not is_round_trip
        )
        if is_round_trip:
            self.load_iterations += math.ceil(plan.rows * threads_per_row / plan.threads)
        if spec.is_round_trip and is_paired:
            self.filtered_bins += math.ceil(plan.rows * threads_per_row / 32) * min(bins, 16) ** 2

    def _add_copy(self, plan: Plan, length: int) -> int:
        """Returns the threads per row of the copy."""
        threads_per_row = count_copy_threads(plan.rows, length, plan.threads)
        self._add_sweep(plan, threads_per_row, math.ceil(length / threads_per_row), 3)
        return threads_per_row

    def add_pass(self, workload: Workload, plan: Plan) -> None:
        self._add_radix_passes(workload, plan)
        load_threads, store_threads = count_io_threads(workload.spec, plan.radices)
        if plan.stages_input:
            load_threads = self._add_copy(plan, workload.spec.input_count)
        self._add_transfer(plan, workload.source, load_threads, is_write=False)
        if plan.copies_output:
            store_threads = self._add_copy(plan, workload.spec.output_count)
        if plan.stages_output:
            self._add_flush(plan, workload.target, store_threads)
        else:
            self._add_transfer(plan, workload.target, store_threads, is_write=True)
        if should_unroll_bank(plan.rows, workload.bank_weight_count):
            self.unrolled_weights += workload.bank_weight_count * math.ceil(plan.rows / 32)
        else:
            self.banded_weights += workload.bank_weight_count * plan.rows
        # Beside an overlap-add, a radix of 32 spills registers if rows straddle warps.
        threads_per_row = plan.point_count // plan.radices[0]
        if (
            workload.extra_registers
            and plan.radices[0] >= 32
            and 32 % threads_per_row
            and threads_per_row % 32
        ):
            self.spilled_values += plan.rows * plan.point_count / 32
