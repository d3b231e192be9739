"""Schedules transforms and convolutions of dynamic length as generated kernels.

Each has a kernel for every rung of a ladder of static lengths, and a launch runs those of one rung.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from ..errors import NoPlanError
from ..ir.expr import RESULT, make_buffer
from ..ir.fft_spec import FftKind
from ..ir.stages import (
    Convolution,
    Domain,
    Pipeline,
    SpectralStage,
    Stage,
    Transform,
    bind_stores,
    count_result_parts,
    replace_extent,
)
from ..ir.support import infer_support
from ..symbolic.indexing import count_points
from ..symbolic.integers import (
    Int,
    get_conjuncts,
    make_and,
    make_coordinate,
    make_equal,
    make_in_range,
    make_indicator,
    make_not,
    make_or,
    multiply_all,
    to_int,
)
from ..symbolic.node import FALSE, Expr, Op
from ..symbolic.substitution import Substitution
from .codegen.emitters.thin_product import ThinProductEmitter, is_thin
from .generated_kernels import add_generated_kernels
from .rewrites.algebraic import fold_skip_connection, specialize_extents
from .rewrites.bluestein import BluesteinRung, list_bluestein_rungs
from .rewrites.convolution import PaddedConvolution
from .rewrites.four_step import split_long_transforms
from .rewrites.ladder import list_ladder_lengths
from .scheduling.builder import ScheduleBuilder
from .scheduling.dynamic_passes import DynamicPass, iterate_dynamic_passes
from .signature import Signature
from .stagewise import StageResult

MAX_TRANSFORM_LENGTH = 8192
MAX_CONVOLUTION_LENGTH = 1 << 21
_MIN_EXACT_LENGTH = 16
_MAX_TABULATED_LENGTH = 256
"""Up to this length, Bluestein's constants take under 1 MB for a pass, and save a launch."""
_MAX_FEW_ROWS = 264
_MAX_THIN_LENGTH_PER_ROW = 4
"""A thin product does not split a row among blocks, so long rows must be many."""


def _add_static_stages(builder: ScheduleBuilder, pipeline: Pipeline) -> None:
    """For transforms along one axis."""
    first = pipeline.stages[0]
    assert isinstance(first, Transform)
    row_count = multiply_all(replace_extent(pipeline.domain, first.axes[0], 1))
    try:
        with builder.override_options(few_rows=builder.estimate_value(row_count) <= _MAX_FEW_ROWS):
            add_generated_kernels(builder, pipeline)
    except NoPlanError:
        add_generated_kernels(builder, split_long_transforms(pipeline))


def _add_exact_kernel(builder: ScheduleBuilder, axis_pass: DynamicPass, length: int) -> None:
    """Runs `axis_pass` where its length is `length`."""
    axis = axis_pass.axis
    input_extent = length // 2 + 1 if axis_pass.kind is FftKind.C2R else length
    output_extent = length // 2 + 1 if axis_pass.kind is FftKind.R2C else length
    (is_read, source), (is_written, target) = (
        replace(kept, extent=to_int(extent)).locate_position(make_coordinate(axis, extent))
        for kept, extent in ((axis_pass.input, input_extent), (axis_pass.output, output_extent))
    )
    values = axis_pass.read_values(source, is_read)
    stores = axis_pass.write_result(target, is_written)
    stage = Transform(values, axis_pass.kind, axis_pass.inverse, (axis,), (to_int(length),), stores)
    pipeline = builder.make_pipeline(replace_extent(axis_pass.domain, axis, input_extent), stage)
    if axis_pass.length.op == Op.EXTENT:  # Static strides prove that pairs are aligned.
        pipeline = specialize_extents(pipeline, {axis_pass.length: to_int(length)})
    _add_static_stages(builder, pipeline)


def _add_bluestein_kernels(builder: ScheduleBuilder, rung: BluesteinRung) -> None:
    if rung.lengths[-1] <= _MAX_TABULATED_LENGTH:
        source, offset = rung.tabulate_rows()
    else:
        buffer = builder.allocate_temporary(to_int(rung.row_size), ())
        source, offset = make_buffer(buffer), to_int(0)
        row_stage = rung.make_row_stage(buffer)
        with builder.retain_buffers([source]):
            _add_static_stages(builder, builder.make_pipeline(row_stage.lengths, row_stage))
    domain = replace_extent(rung.axis_pass.domain, rung.axis_pass.axis, rung.point_count)
    with builder.retain_buffers([source]):
        _add_static_stages(
            builder, builder.make_pipeline(domain, *rung.make_stages(source, offset))
        )


def _get_covered_range(signature: Signature, length: Int, limit: int) -> range:
    """Returns the values of `length` in the profile, up to `limit` if it is dynamic."""
    low, high = signature.get_bounds(length)
    if length.static_value is not None:
        return range(int(low), int(low) + 1)
    return range(int(max(low, 1)), int(min(high, limit)) + 1) if high < math.inf else range(0)


def _add_pass(builder: ScheduleBuilder, axis_pass: DynamicPass) -> None:
    length = axis_pass.length
    lengths = _get_covered_range(builder.signature, length, MAX_TRANSFORM_LENGTH)
    row_count = builder.estimate_value(count_points(axis_pass.batch))
    if len(lengths) == 1:
        _add_exact_kernel(builder, axis_pass, lengths[0])
    elif is_thin(axis_pass) and lengths[-1] <= max(row_count * _MAX_THIN_LENGTH_PER_ROW, 512):
        builder.steps.append(ThinProductEmitter(builder, axis_pass).build_call())
    else:
        exact = {
            n: make_equal(length, n)
            for n in lengths
            if n >= _MIN_EXACT_LENGTH and n.bit_count() == 1
        }
        guards: dict[int | BluesteinRung, Expr] = dict(exact.items())
        for rung in list_bluestein_rungs(axis_pass, lengths):
            if any(n not in exact for n in rung.lengths):
                guards[rung] = make_and(
                    make_in_range(length, rung.lengths.start, rung.lengths.stop),
                    *(make_not(guard) for n, guard in exact.items() if n in rung.lengths),
                )
        for choice in builder.iterate_alternatives(guards):
            if isinstance(choice, int):
                _add_exact_kernel(builder, axis_pass, choice)
            else:
                _add_bluestein_kernels(builder, choice)


def _add_convolution(builder: ScheduleBuilder, stage: Convolution, domain: Domain) -> None:
    padded = PaddedConvolution.from_stage(stage, domain, builder.estimate_value)
    covered = _get_covered_range(builder.signature, padded.min_length, MAX_CONVOLUTION_LENGTH)
    ladder = list_ladder_lengths(covered[0], covered[-1])
    rungs = [range(shorter + 1, n + 1) for shorter, n in itertools.pairwise([0, *ladder])]
    # The workspace must be monotonic in the extents, and so is sized by thresholds.
    length = sum(
        (make_indicator(padded.min_length >= rung.start) * len(rung) for rung in rungs[1:]),
        to_int(ladder[0]),
    )
    spectrum_size = 2 * multiply_all(padded.get_spectrum_domain(length))
    buffer = builder.allocate_temporary(spectrum_size, stage.values)
    guards = {rung: make_in_range(padded.min_length, rung.start, rung.stop) for rung in rungs}
    with builder.retain_buffers([*stage.values, make_buffer(buffer)]):
        for rung in builder.iterate_alternatives(guards):
            rung_domain = replace_extent(domain, stage.axis, rung[-1])
            filter_domain = replace_extent(stage.get_filter_domain(domain), stage.axis, rung[-1])
            filter_stage = padded.make_filter_stage(rung, buffer)
            _add_static_stages(builder, builder.make_pipeline(filter_domain, filter_stage))
            round_trip = builder.make_pipeline(rung_domain, *padded.make_stages(rung, buffer))
            _add_static_stages(builder, fold_skip_connection(round_trip))


def _find_read_condition(next_stage: Stage) -> Expr:
    """Returns a condition on the coordinates outside which `next_stage` ignores its input."""
    support = make_or(*map(infer_support, next_stage.values))
    on_indices = (
        part
        for part in get_conjuncts(support)
        if all(isinstance(leaf, Int) for leaf in part.leaves)
    )
    return make_and(*on_indices)


def add_dynamic_stage(
    builder: ScheduleBuilder,
    stage: SpectralStage,
    domain: Domain,
    next_stage: Stage | None,
) -> StageResult:
    """The kernels are valid under `make_coverage_guard`. Raises NoPlanError if none fit."""
    result: tuple[Expr, ...] = ()
    if next_stage:
        stores, result = builder.allocate_operand(
            stage.get_result_domain(domain), RESULT[: count_result_parts(stage)], stage.values
        )
        stores = bind_stores(stores, Substitution({}), _find_read_condition(next_stage))
        stage = replace(stage, stores=(*stage.stores, *stores))
    with builder.retain_buffers(result):
        if isinstance(stage, Convolution):
            _add_convolution(builder, stage, domain)
        else:
            for axis_pass in iterate_dynamic_passes(builder, stage, domain):
                _add_pass(builder, axis_pass)
    return result, ()


def make_coverage_guard(builder: ScheduleBuilder, pipeline: Pipeline) -> Expr:
    """Returns the condition that each length is one that `add_dynamic_stage` compiles."""
    limits: list[tuple[Int, int]] = []
    for stage, domain in zip(pipeline.stages, pipeline.domains, strict=False):
        if isinstance(stage, Transform):
            limits += [(length, MAX_TRANSFORM_LENGTH) for length in stage.lengths]
        elif isinstance(stage, Convolution):
            padded = PaddedConvolution.from_stage(stage, domain, builder.estimate_value)
            limits.append((padded.min_length, MAX_CONVOLUTION_LENGTH))
    guards = []
    for length, limit in limits:
        covered = _get_covered_range(builder.signature, length, limit)
        is_empty = not covered or covered.start < 1
        guards.append(FALSE if is_empty else make_in_range(length, covered.start, covered.stop))
    return make_and(*guards)
