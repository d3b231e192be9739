"""Estimates a block's time from its features and from the occupancy that it allows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from .features import CostFeatures
from .plan import REGISTERS_PER_PROCESSOR, Limits, Workload


@dataclass(frozen=True)
class Weights:
    """Fitted to timings by `python -m benchmarks.tune`; see docs/performance.md."""

    instruction: float = 0.0212
    idle_instruction: float = 0.011
    warp_item: float = 5.33
    exchange: float = 2.38
    skewed_exchange: float = 0.08
    twiddle: float = 0.0214
    cache_line: float = 0.265
    write_run: float = 40.3
    read_run: float = 0.496
    split_write: float = 18.8
    split_read: float = 2.47
    flush: float = 37.8
    flushed_chunk: float = 1.88
    few_blocks: float = 2.44
    few_warps: float = 17.8
    barrier: float = 2.91
    iteration: float = 10.9
    load_iteration: float = 1460.0
    overlapped_iteration: float = 266.0
    launch: float = 12.4
    bytes_in_flight: float = 1660.0
    low_occupancy: float = 1.12
    unhidden_compute: float = 0.0149
    large_block: float = 0.00311
    narrow_write: float = 0.0787
    banded_weight: float = 0.1
    unrolled_weight: float = 0.706
    filtered_bin: float = 0.512
    spilled_value: float = 4.0


@dataclass(frozen=True)
class LatencyWeights:
    launch: float = 1910.0
    serial_instruction: float = 1.52
    instruction: float = 0.107
    exchange: float = 1.61
    skewed_exchange: float = 1.44
    cache_line: float = 0.211
    flush: float = 438.0
    load_iteration: float = 155.0
    barrier: float = 223.0
    iteration: float = 51.1
    thread: float = 2.33


def estimate_resident_blocks(
    workload: Workload, live_values: int, threads: int, shared_bytes: int, limits: Limits
) -> int:
    """Rounds down, since a spill costs more than a missing block. Returns 0 if one block spills."""
    registers = 8 * math.ceil((2.75 * live_values + 26 + workload.extra_registers) / 8)
    registers = min(registers, 128) if live_values <= 32 else registers

    def count_blocks(registers: int) -> int:
        # Each of a multiprocessor's four schedulers has its own quarter of the registers.
        return 4 * (REGISTERS_PER_PROCESSOR // 4 // (32 * registers)) * 32 // threads

    return min(
        count_blocks(registers) or min(1, count_blocks(registers - 16)),
        max(1, limits.shared_per_processor // (shared_bytes + 1024)),
        limits.threads_per_processor // threads,
        limits.blocks_per_processor,
    )


def estimate_cycles(f: CostFeatures, threads: Any, resident_blocks: Any, w: Weights) -> Any:
    """Returns multiprocessor cycles for one block. The fit passes arrays for all but `w`."""
    issue = w.instruction * f.instructions + w.idle_instruction * f.idle_instructions
    issue += w.warp_item * f.warp_items
    cache = w.exchange * f.exchanges + w.skewed_exchange * f.skewed_exchanges
    cache = cache + w.twiddle * f.twiddles + w.cache_line * f.cache_lines
    cache = cache + w.flushed_chunk * f.flushed_chunks + w.filtered_bin * f.filtered_bins
    cache = cache + w.banded_weight * f.banded_weights + w.unrolled_weight * f.unrolled_weights
    cache += w.spilled_value * f.spilled_values
    runs = w.read_run * f.read_runs + w.write_run * f.write_runs + w.narrow_write * f.narrow_writes
    memory = (
        f.global_bytes + runs + w.split_read * f.split_reads + w.split_write * f.split_writes
    ) / 17
    exposed = (w.few_blocks + w.few_warps * 32 / threads) * (issue + cache) / 2
    stalls = w.barrier * f.barriers + w.iteration * f.iterations
    stalls = stalls + w.load_iteration * f.load_iterations + w.launch
    stalls = stalls + w.flush * f.flushes + w.overlapped_iteration * f.overlapped_iterations
    # The memory system is idle if too few bytes are in flight, or too few warps are resident.
    idle_share = w.bytes_in_flight * f.load_iterations / (resident_blocks * (f.global_bytes + 1))
    memory *= 1 + idle_share + w.low_occupancy * 32 / (resident_blocks * threads)
    compute = issue + cache + (exposed + stalls) / resident_blocks
    total = (compute**4 + memory**4) ** 0.25 + w.unhidden_compute * compute
    return total * (1 + w.large_block * threads / 256)


def estimate_latency(f: CostFeatures, threads: Any, resident_blocks: Any, w: LatencyWeights) -> Any:
    """Returns cycles for one block that has a multiprocessor to itself."""
    serial = w.serial_instruction * (f.instructions + f.idle_instructions) * 32 / threads
    issue = w.instruction * f.instructions + w.exchange * f.exchanges
    issue += w.skewed_exchange * f.skewed_exchanges
    memory = w.cache_line * f.cache_lines + w.flush * f.flushes
    memory += w.load_iteration * (f.load_iterations + f.overlapped_iterations)
    total = w.launch + serial + issue + memory + w.barrier * f.barriers
    return total + w.iteration * f.iterations + w.thread * threads
