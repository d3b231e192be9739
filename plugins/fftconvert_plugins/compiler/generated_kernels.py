"""Schedules a pipeline of static lengths as few generated kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ..errors import NoPlanError
from ..ir.expr import ZERO, make_where
from ..ir.fft_spec import ElementFormat
from ..ir.signals import locate_stored_index
from ..ir.stages import (
    MinMaxReduction,
    Pipeline,
    Stage,
    Store,
    Transform,
    bind_stores,
    map_expressions,
    replace_extent,
)
from ..symbolic.indexing import make_coordinates
from ..symbolic.integers import make_coordinate
from ..symbolic.node import Expr
from ..symbolic.substitution import Substitution
from .codegen.emitters.min_max import split_by_rows
from .codegen.emitters.pointwise import add_pointwise_kernels
from .codegen.emitters.transform import MIN_CHANNELS_PER_BLOCK, TransformEmitter
from .planning.plan import MAX_MULTI_AXIS_POINTS, AccessPattern, Workload
from .planning.search import list_radix_orders
from .rewrites.algebraic import fold_scale_into_window, fold_unpacking_gain
from .scheduling import access
from .scheduling.axis_passes import (
    AxisPass,
    expand_stored_coordinates,
    merge_round_trip,
    split_into_passes,
)
from .scheduling.builder import ScheduleBuilder


def _merge_round_trips(passes: Sequence[AxisPass]) -> list[AxisPass]:
    merged = list(passes[:1])
    for axis_pass in passes[1:]:
        round_trip = merge_round_trip(merged[-1], axis_pass)
        if round_trip and list_radix_orders(
            Workload(round_trip.spec, AccessPattern(0), AccessPattern(0))
        ):
            merged[-1] = round_trip
        else:
            merged.append(axis_pass)
    return merged


def _find_channel_axis(builder: ScheduleBuilder, passes: Sequence[AxisPass]) -> int | None:
    first, last = passes[0], passes[-1]
    return access.find_channel_axis(
        builder,
        [axis_pass.axis for axis_pass in passes],
        (access.group_loads(first.values), [first.input.coordinate, *first.other_coordinates]),
        (access.group_stores(last.stores), [last.output.coordinate, *last.other_coordinates]),
    )


def _can_share_block(passes: Sequence[AxisPass], channel_axis: int | None) -> bool:
    """Whether all `passes` fit one block, with room for several channels if axes follow theirs."""
    point_counts = {axis_pass.axis: axis_pass.spec.point_count for axis_pass in passes}
    domain = passes[0].domain
    later_axes = [
        axis
        for axis in range(min(point_counts), len(domain))
        if axis not in point_counts and domain[axis].static_value != 1
    ]
    capacity = MAX_MULTI_AXIS_POINTS // (MIN_CHANNELS_PER_BLOCK if later_axes else 1)
    return (
        all(len(axis_pass.values) == 2 for axis_pass in passes[1:])
        and all(p.output.format is ElementFormat.COMPLEX and not p.stores for p in passes[:-1])
        and channel_axis in (None, *later_axes)
        and min(later_axes, default=len(domain)) > max(point_counts)
        and math.prod(point_counts.values()) <= capacity
    )


def _load_from_temporary(
    builder: ScheduleBuilder,
    axis_pass: AxisPass,
    live_expressions: Sequence[Expr],
    channel_axis: int | None = None,
) -> tuple[AxisPass, tuple[Store, ...]]:
    """Returns `axis_pass` with its values loaded from a temporary, and the stores that fill it."""
    axis = axis_pass.axis
    stored = axis_pass.input_range
    domain = replace_extent(axis_pass.domain, axis, stored.count)
    index = make_coordinates(replace_extent(domain, axis, stored.length))
    is_stored, index[axis] = locate_stored_index(index[axis], stored)
    values = map_expressions(axis_pass.values, expand_stored_coordinates({axis: stored}))
    stores, loads = builder.allocate_operand(domain, values, live_expressions, channel_axis, index)
    return replace(
        axis_pass, values=tuple(make_where(is_stored, part, ZERO) for part in loads)
    ), stores


def _append_stores(axis_pass: AxisPass, stores: tuple[Store, ...]) -> AxisPass:
    """Along the pass's own axis, `stores` count only the elements that are stored."""
    stored = axis_pass.output_range
    if stored.count < stored.length:
        is_stored, index = locate_stored_index(axis_pass.output.coordinate, stored)
        replacements = (
            {make_coordinate(axis_pass.axis, stored.count): index} if stored.count > 1 else {}
        )
        stores = bind_stores(stores, Substitution(replacements), is_stored)
    return replace(axis_pass, stores=(*axis_pass.stores, *stores))


def _extract_contractions(builder: ScheduleBuilder, first: AxisPass) -> AxisPass:
    """Moves reductions that vary along a row into their own kernel, to compute each once."""
    if not access.has_contractions(first.values, first.other_coordinates):
        return first
    loading_pass, stores = _load_from_temporary(builder, first, ())
    add_pointwise_kernels(
        builder, replace_extent(first.domain, first.axis, first.input_range.count), stores
    )
    return loading_pass


def _add_kernels(
    builder: ScheduleBuilder, passes: list[AxisPass], epilogue: Sequence[Stage]
) -> None:
    """Each kernel takes as many of the remaining `passes` as fit a block."""
    channel_axis = _find_channel_axis(builder, passes) if len(passes) > 1 else None
    while passes:
        for count in range(len(passes), 0, -1):
            group, remaining = passes[:count], passes[count:]
            if count > 1 and (
                not _can_share_block(group, channel_axis) or (epilogue and not remaining)
            ):
                continue
            if remaining:
                remaining[0], stores = _load_from_temporary(
                    builder, remaining[0], group[0].values, channel_axis
                )
                group[-1] = _append_stores(group[-1], stores)
            try:
                builder.steps.append(
                    TransformEmitter(builder, group, () if remaining else epilogue).build_call()
                )
                break
            except NoPlanError:
                if count == 1:
                    raise
        passes = remaining


def add_generated_kernels(builder: ScheduleBuilder, pipeline: Pipeline) -> None:
    """For transforms that are followed by an overlap-add, or by filter banks and a min or max."""
    pipeline = fold_unpacking_gain(fold_scale_into_window(pipeline))
    last = pipeline.stages[-1]
    passes: list[AxisPass] = []
    for stage, domain in zip(pipeline.stages, pipeline.domains, strict=False):
        if isinstance(stage, Transform):
            passes += split_into_passes(stage, domain, is_first=not passes, is_last=stage is last)
    passes = _merge_round_trips(passes)
    passes[0] = _extract_contractions(builder, passes[0])
    epilogue = [stage for stage in pipeline.stages if not isinstance(stage, Transform)]
    if isinstance(last, MinMaxReduction):
        with split_by_rows(builder, last, pipeline.domains[-2], passes[0]) as row_stage:
            _add_kernels(builder, passes, [*epilogue[:-1], row_stage])
    else:
        _add_kernels(builder, passes, epilogue)
