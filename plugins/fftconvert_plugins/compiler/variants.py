"""The guarded schedules that together cover a node's profile."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from ..errors import NoPlanError
from ..ir.stages import Convolution, Pipeline, Transform
from ..ops.base import are_all_empty
from ..symbolic.integers import Int, make_and, make_equal, make_not, to_int
from ..symbolic.node import FALSE, TRUE, Expr
from .cufft_calls import add_cufft_stage
from .dynamic_lengths import add_dynamic_stage, make_coverage_guard
from .factor import find_prime_factors
from .generated_kernels import add_generated_kernels
from .planning.plan import PORTABLE_LIMITS
from .planning.search import MAX_PRIME_RADIX
from .rewrites.algebraic import fold_skip_connection, specialize_extents
from .rewrites.four_step import split_long_transforms
from .scheduling.builder import ScheduleBuilder
from .scheduling.schedule import CodegenOptions, Schedule
from .signature import PROCESSOR_COUNT, Signature
from .stagewise import add_stages

type Scheduler = Callable[[CodegenOptions], Schedule]


def _schedule_on_cufft(
    pipeline: Pipeline, signature: Signature, options: CodegenOptions
) -> Schedule:
    builder = ScheduleBuilder(pipeline, signature, options)
    add_stages(builder, pipeline, add_cufft_stage)
    return builder.build_schedule()


@lru_cache(maxsize=4)
def _schedule_ladders(
    pipeline: Pipeline, signature: Signature, options: CodegenOptions
) -> Schedule:
    builder = ScheduleBuilder(pipeline, signature, options)
    try:
        add_stages(builder, pipeline, add_dynamic_stage)
    except NoPlanError:
        return _schedule_on_cufft(pipeline, signature, options)
    return builder.build_schedule()


def _schedule_dynamic_lengths(
    pipeline: Pipeline, signature: Signature, options: CodegenOptions
) -> Schedule:
    """Each kernel is planned for the rows at the optimum, since a ladder is too long to repeat."""
    return _schedule_ladders(pipeline, signature, replace(options, few_rows=False))


def _prefers_cufft(length: int) -> bool:
    """cuFFT handles primes up to 127 in one kernel, which beats Bluestein on a few long rows."""
    return length > 2048 and MAX_PRIME_RADIX < find_prime_factors(length)[-1] <= 127


def _schedule_static_lengths(
    pipeline: Pipeline, signature: Signature, options: CodegenOptions
) -> Schedule:
    """Uses generated kernels, unless none fit or a single cuFFT call is faster."""
    first_length, *other_lengths = pipeline.lengths
    use_cufft = partial(_schedule_on_cufft, pipeline, signature, options)

    def use_generated_kernels(rewritten: Pipeline) -> Schedule:
        builder = ScheduleBuilder(pipeline, signature, options)
        add_generated_kernels(builder, rewritten)
        return builder.build_schedule()

    is_candidate = (
        options.few_rows and not other_lengths and _prefers_cufft(first_length.constant_term)
    )
    if is_candidate and len((schedule := use_cufft()).steps) == 1:
        return schedule
    with contextlib.suppress(NoPlanError):
        return use_generated_kernels(pipeline)
    if len((schedule := use_cufft()).steps) > 1:
        with contextlib.suppress(NoPlanError):
            return use_generated_kernels(split_long_transforms(pipeline))
    return schedule


def _find_length_extents(pipeline: Pipeline) -> list[Int]:
    """Returns the extents that a transformed axis depends on. Exact kernels need them fixed."""
    sizes = pipeline.lengths
    for stage, domain in zip(pipeline.stages, pipeline.domains, strict=False):
        sizes += [domain[axis] for axis in stage.axes] if isinstance(stage, Transform) else []
    return sorted({leaf for size in sizes for leaf in size.leaves}, key=lambda leaf: leaf.attribute)


def _iterate_ladder_schedulers(
    pipeline: Pipeline, signature: Signature, guard: Expr = TRUE
) -> Iterator[tuple[Expr, Scheduler]]:
    builder = ScheduleBuilder(pipeline, signature, CodegenOptions(PORTABLE_LIMITS))
    if (guard := make_and(guard, make_coverage_guard(builder, pipeline))) != FALSE:
        yield guard, partial(_schedule_dynamic_lengths, pipeline, signature)


def _specialize_pipeline(signature: Signature) -> tuple[Pipeline, dict[Int, int]]:
    """Returns the pipeline at its static extents, and the optimum of each extent of a length."""
    static_extents = {leaf: value for leaf, value in signature.extents.items() if not value.leaves}
    pipeline = fold_skip_connection(specialize_extents(signature.pipeline, static_extents))
    leaves = _find_length_extents(pipeline)
    return pipeline, {leaf: signature.evaluate_at_opt(leaf) or 0 for leaf in leaves}


def iterate_schedulers(signature: Signature) -> Iterator[tuple[Expr, Scheduler]]:
    """Yields each way to schedule the node, best first, after the guard under which it is valid."""
    pipeline, optimum = _specialize_pipeline(signature)
    if pipeline.lengths and all(optimum.values()):
        specialized = specialize_extents(pipeline, {leaf: to_int(n) for leaf, n in optimum.items()})
        guard = make_and(*(make_equal(leaf, n) for leaf, n in optimum.items()))
        if any(isinstance(stage, Convolution) for stage in pipeline.stages):
            yield from _iterate_ladder_schedulers(specialized, signature, guard)
        elif min(length.constant_term for length in specialized.lengths) > 0:
            yield guard, partial(_schedule_static_lengths, specialized, signature)
    if optimum:
        yield from _iterate_ladder_schedulers(pipeline, signature)
    yield TRUE, partial(_schedule_on_cufft, pipeline, signature)


def _iterate_size_variants(
    signature: Signature, scheduler: Scheduler, options: CodegenOptions
) -> Iterator[Schedule]:
    """A grid too small to fill the GPU is planned for latency. Huge tensors get 64-bit indices."""
    small = scheduler(replace(options, few_rows=True))
    has_few_rows = 2 * PROCESSOR_COUNT >= small.max_grid_size
    large = scheduler(options) if signature.may_hold(make_not(has_few_rows)) else small
    if small.kernels != large.kernels and signature.may_hold(has_few_rows):
        yield replace(small, guard=make_and(has_few_rows, small.fits_32_bits))
    if signature.may_hold(large.fits_32_bits):
        yield replace(large, guard=large.fits_32_bits)
    if signature.may_hold(make_not(large.fits_32_bits)):
        yield scheduler(replace(options, wide_indices=True))


@lru_cache(maxsize=32)
def list_variants(signature: Signature, options: CodegenOptions) -> list[Schedule]:
    """At run time, a node uses the first schedule whose guard holds."""
    variants = [Schedule((), guard=are_all_empty(signature.output_shapes))]
    if variants[0].guard == TRUE:
        return variants
    for guard, scheduler in iterate_schedulers(signature):
        for schedule in _iterate_size_variants(signature, scheduler, options):
            variants.append(replace(schedule, guard=make_and(guard, schedule.guard)))
        if signature.always_holds(guard):
            break
    return variants


def combine_variants(signatures: Sequence[Signature], options: CodegenOptions) -> list[Schedule]:
    """Returns the variants for several profiles, whose `signatures` differ only in their ranges.

    A plugin is not told which profile is active. So the shapes select a profile that has their
    lengths as its optimum, or else one that contains them, or else any variant that is valid.
    """
    if len(signatures := list(dict.fromkeys(signatures))) == 1:
        return list_variants(signatures[0], options)
    in_range = [signature.make_range_guard() for signature in signatures]
    at_optimum = [
        make_and(guard, *(make_equal(*item) for item in _specialize_pipeline(signature)[1].items()))
        for signature, guard in zip(signatures, in_range, strict=True)
    ]
    combined: dict[Expr, Schedule] = {}
    for guards in (at_optimum, in_range, [TRUE] * len(signatures)):
        for signature, guard in zip(signatures, guards, strict=True):
            for variant in list_variants(signature, options):
                # Only the variant for empty outputs has no steps, and it must come first.
                condition = make_and(guard, variant.guard) if variant.steps else variant.guard
                combined.setdefault(condition, replace(variant, guard=condition))
    return [variant for condition, variant in combined.items() if condition != FALSE]
