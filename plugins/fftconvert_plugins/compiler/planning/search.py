"""Enumerates the plans for a kernel's workloads, and selects those of the lowest cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from ...errors import NoPlanError
from ..factor import find_prime_factors, iterate_smooth_lengths, list_factorizations
from .cost import (
    LatencyWeights,
    Weights,
    estimate_cycles,
    estimate_latency,
    estimate_resident_blocks,
)
from .features import CostFeatures, count_operations
from .layout import count_io_threads
from .plan import Limits, Plan, Workload

MAX_RADIX = 32
MAX_PRIME_RADIX = 47
"""A larger butterfly is slow to compile, and gains little over Bluestein's algorithm."""
MAX_TILE_POINTS = 16384
_MAX_KERNEL_INSTRUCTIONS = 3750
"""A kernel of this length compiles in about half a second."""
_BLUESTEIN_CODE_FACTOR = 1.33
"""Accounts for the loads of Bluestein's tables, which the features omit."""
_TILE_PADDING_FACTOR = 1.15

type Radices = tuple[int, ...]
type Plans = tuple[Plan, ...]
type Planner = Callable[[tuple[Workload, ...], Limits], Plans]
"""Takes the passes that one kernel runs in sequence, and returns a plan for each."""


@dataclass(frozen=True)
class Candidate:
    workloads: tuple[Workload, ...]
    plans: Plans
    features: CostFeatures

    @property
    def unit_count(self) -> float:
        """The units that a block completes, discounted for the rows that overlap."""
        workload = self.workloads[0]
        rows = self.plans[0].rows
        return rows / workload.rows_per_unit / (1 + workload.overlap_rows / rows / 2)

    @property
    def cost(self) -> float:
        plan = self.plans[0]
        if self.workloads[0].few_rows:
            return float(estimate_latency(self.features, plan.threads, 1, LatencyWeights()))
        code_length = (
            (self.features.instructions + self.features.idle_instructions) * 32 / plan.threads
        )
        if any(
            p.point_count != w.spec.point_count
            for p, w in zip(self.plans, self.workloads, strict=True)
        ):
            code_length *= _BLUESTEIN_CODE_FACTOR
        cycles = float(
            estimate_cycles(self.features, plan.threads, plan.resident_blocks, Weights())
        )
        return cycles / self.unit_count * max(1, code_length / _MAX_KERNEL_INSTRUCTIONS) ** 4


def make_candidate(workloads: tuple[Workload, ...], plans: Plans) -> Candidate:
    resident_blocks = min(plan.resident_blocks for plan in plans)
    features = CostFeatures()
    for workload, plan in zip(workloads, plans, strict=True):
        features.add_pass(workload, plan)
    return Candidate(
        workloads, tuple(replace(p, resident_blocks=resident_blocks) for p in plans), features
    )


def _factorize_points(
    point_count: int, *, is_paired: bool, limit: int, depths: int
) -> list[Radices]:
    """Returns up to `limit` balanced orders for each of the `depths` smallest numbers of passes."""
    if point_count == 1:
        return [(1,)]
    max_radix = max(MAX_RADIX, find_prime_factors(point_count)[-1])
    by_pass_count = (
        [
            order
            for order in list_factorizations(point_count, count, max_radix)
            if all(radix <= MAX_RADIX or len(find_prime_factors(radix)) == 1 for radix in order)
            and (count == 1 or not is_paired or order[-1] <= MAX_RADIX // 2)
        ]
        for count in range(1, 6)
    )
    feasible = itertools.islice(filter(None, by_pass_count), depths)
    return [
        order
        for extra_passes, orders in enumerate(feasible)
        for order in sorted(orders, key=sum)[: limit // (1 + extra_passes)]
    ]


def list_radix_orders(workload: Workload) -> list[Radices]:
    spec = workload.spec
    if spec.point_count > MAX_TILE_POINTS:
        return []
    depths = 3 if workload.few_rows else 2
    max_prime = max(find_prime_factors(spec.point_count), default=1)
    orders = []
    if max_prime <= MAX_PRIME_RADIX:
        orders += _factorize_points(
            spec.point_count, is_paired=spec.is_packed, limit=12, depths=depths
        )
    if (max_prime > 13 or not orders) and not spec.is_round_trip:
        min_length = max(sum(spec.chirp_extents) - 1, spec.point_count + 1)
        max_length = min(MAX_TILE_POINTS, 1 << (min_length - 1).bit_length())
        lengths = itertools.takewhile(lambda n: n <= max_length, iterate_smooth_lengths(min_length))
        for length in sorted(lengths, key=lambda n: n * (count_operations(n) + 16))[:4]:
            orders += _factorize_points(length, is_paired=False, limit=4, depths=depths)
    return orders


def _count_tile_bytes(workload: Workload, radices: Radices, row_count: int, is_staged: bool) -> int:
    """Returns the shared memory that the tile needs before padding."""
    spec = workload.spec
    point_count = math.prod(radices)
    unpacks_bluestein = point_count != spec.point_count and spec.is_packed
    natural_length = 0  # Of the longest row that is stored in natural order, padded to be odd.
    if is_staged or not workload.source.row_bytes or unpacks_bluestein:
        natural_length = max(spec.input_count, spec.output_count) | 1
    elif not workload.target.row_bytes:
        natural_length = (
            spec.output_count if spec.output_count <= point_count else point_count // 2 + 1
        ) | 1
    return 8 * row_count * max(point_count if len(radices) > 1 else 0, natural_length)


def _iterate_stagings(workload: Workload, radices: Radices) -> Iterator[tuple[bool, ...]]:
    """Yields the useful values of a plan's `stages_input`, `stages_output` and `copies_output`."""
    source, target = workload.source, workload.target
    load_threads, store_threads = count_io_threads(workload.spec, radices)
    has_short_writes = (
        target.row_bytes and not target.interleaved and store_threads * target.width < 128
    )
    are_useful = (
        source.row_bytes and not source.interleaved and load_threads < 32,
        target.contiguous,
        has_short_writes and not target.contiguous and source.row_bytes,
    )
    return itertools.product(
        *((False, True) if is_useful else (False,) for is_useful in are_useful)
    )


def _find_block_shapes(
    workload: Workload, radices: Radices, *, is_multi_pass: bool
) -> set[tuple[int, int]]:
    """Returns the units and threads per block with which some radix pass has no idle thread."""
    point_count = math.prod(radices)
    row_threads = {point_count // radix for radix in radices} | set(
        count_io_threads(workload.spec, radices)
    )
    unit_counts = {1 << power for power in range(9) if 1 << power >= workload.min_units}
    if not (workload.source.interleaved or workload.target.interleaved):
        unit_counts |= {
            max(1, size // (n * workload.rows_per_unit)) for n in row_threads for size in (128, 256)
        }
    min_threads = 32 if workload.few_rows else 64
    shapes = set()
    for unit_count, threads_per_row, iterations in itertools.product(
        {1} if workload.few_rows else unit_counts,
        row_threads,
        (1, 2, 4) if is_multi_pass else (1, 2),
    ):
        row_count = unit_count * workload.rows_per_unit
        threads = 32 * math.ceil(row_count * threads_per_row / iterations / 32)
        fits = row_count * point_count <= min(MAX_TILE_POINTS, 42 * threads)
        if fits and min_threads <= threads <= (1024 if unit_count == 1 else 512):
            shapes.add((unit_count, threads))
    return shapes


def _iterate_pass_candidates(
    workload: Workload, radices: Radices, unit_count: int, threads: int, limits: Limits
) -> Iterator[Candidate]:
    row_count = unit_count * workload.rows_per_unit
    budget = limits.shared_per_block - workload.extra_shared_bytes
    for stages_input, stages_output, copies_output in _iterate_stagings(workload, radices):
        tile_bytes = _count_tile_bytes(workload, radices, row_count, stages_input or copies_output)
        tile_bytes = max(tile_bytes, (row_count * workload.target.row_bytes + 16) * stages_output)
        if tile_bytes > budget:
            continue
        plan = Plan(
            radices, row_count, threads, budget, 1, stages_input, stages_output, copies_output
        )
        features = CostFeatures()
        features.add_pass(workload, plan)
        shared_bytes = (
            min(budget, int(tile_bytes * _TILE_PADDING_FACTOR)) + workload.extra_shared_bytes
        )
        if blocks := estimate_resident_blocks(
            workload, features.max_live_values, threads, shared_bytes, limits
        ):
            plan = replace(plan, resident_blocks=1 if workload.few_rows else blocks)
            yield Candidate((workload,), (plan,), features)


def iterate_candidates(workloads: tuple[Workload, ...], limits: Limits) -> Iterator[Candidate]:
    orders = [(workload, list_radix_orders(workload)) for workload in workloads]
    if len(workloads) == 1:
        for radices in orders[0][1]:
            for shape in sorted(_find_block_shapes(workloads[0], radices, is_multi_pass=False)):
                yield from _iterate_pass_candidates(workloads[0], radices, *shape, limits)
        return
    shapes = (
        _find_block_shapes(w, radices, is_multi_pass=True)
        for w, choices in orders
        for radices in choices
    )
    for shape in sorted(set[tuple[int, int]]().union(*shapes)):
        shortlists = []
        for workload, choices in orders:
            candidates = (
                c
                for radices in choices
                for c in _iterate_pass_candidates(workload, radices, *shape, limits)
            )
            shortlists.append(sorted(candidates, key=lambda candidate: candidate.cost)[:2])
        for combination in itertools.product(*shortlists):
            yield make_candidate(workloads, tuple(candidate.plans[0] for candidate in combination))


@lru_cache(maxsize=256)
def _find_best_candidate(workloads: tuple[Workload, ...], limits: Limits) -> Candidate | None:
    return min(
        iterate_candidates(workloads, limits), key=lambda candidate: candidate.cost, default=None
    )


def select_plans(workloads: tuple[Workload, ...], limits: Limits) -> Plans:
    if (best := _find_best_candidate(workloads, limits)) is None:
        lengths = " x ".join(str(workload.spec.length) for workload in workloads)
        capacity = f"{limits.shared_per_block >> 10} KiB of shared memory"
        raise NoPlanError(f"a transform of length {lengths} does not fit {capacity}")
    return best.plans
