"""Schedules a pipeline one stage at a time, with the results between stages in temporaries."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..ir.expr import (
    RESULT,
    apply_op,
    make_load,
    make_reduction,
    reduce_coordinates,
)
from ..ir.signals import sum_overlapping_frames
from ..ir.stages import (
    Domain,
    FilterBank,
    MinMaxReduction,
    OverlapAdd,
    Pipeline,
    SpectralStage,
    Stage,
    Store,
    map_expressions,
)
from ..symbolic.indexing import filter_coordinates, make_coordinates
from ..symbolic.integers import Int, make_coordinate
from ..symbolic.node import Expr, Op
from ..symbolic.substitution import Substitution
from .codegen.emitters.pointwise import add_pointwise_kernels
from .scheduling.builder import ScheduleBuilder

_FIRST_UNUSED_COORDINATE = -100

type StageResult = tuple[tuple[Expr, ...], tuple[Store, ...]]
"""The loads of a stage's result, and those of its stores that are still to be made."""
type AddSpectralStage = Callable[
    [ScheduleBuilder, SpectralStage, Domain, Stage | None], StageResult
]
"""Takes a stage, its domain, and the next stage if there is one."""


def _lower_to_reduction(
    stage: FilterBank | OverlapAdd | MinMaxReduction, domain: Domain, value: Expr, name: int
) -> Expr:
    index = make_coordinates(domain)
    if isinstance(stage, MinMaxReduction):
        reduced = [
            coordinate for coordinate in filter_coordinates(index) if coordinate.name in stage.axes
        ]
        return reduce_coordinates(stage.operation, reduced, value, name)
    output_index = make_coordinates(stage.get_result_domain(domain))[stage.axis]
    length = domain[stage.axis]
    if isinstance(stage, FilterBank):
        bin_index = make_coordinate(name, length)
        weight = make_load(stage.weights, output_index * length + bin_index)
        term = apply_op(Op.MUL, Substitution({index[stage.axis]: bin_index})(value), weight)
        return make_reduction(Op.ADD, bin_index, term)

    def read_frame(frame: Int, sample: Int) -> Expr:
        term: Expr = Substitution({index[stage.frame_axis]: frame, index[stage.axis]: sample})(
            value
        )
        return term

    return sum_overlapping_frames(
        read_frame, output_index, domain[stage.frame_axis], length.constant_term, stage.hop, name
    )


def add_stages(
    builder: ScheduleBuilder, pipeline: Pipeline, add_spectral: AddSpectralStage
) -> None:
    """Stages other than transforms and convolutions become reductions in pointwise kernels."""
    bind_result = Substitution({})
    next_stages = (*pipeline.stages[1:], None)
    for index, (stage, domain) in enumerate(zip(pipeline.stages, pipeline.domains, strict=False)):
        values = map_expressions(stage.values, bind_result)
        stores = stage.stores
        result: tuple[Expr, ...] = ()
        if isinstance(stage, SpectralStage):
            result, stores = add_spectral(
                builder, replace(stage, values=values), domain, next_stages[index]
            )
        elif isinstance(stage, FilterBank | OverlapAdd | MinMaxReduction):
            name = _FIRST_UNUSED_COORDINATE - index
            result = (_lower_to_reduction(stage, domain, values[0], name),)
        bind_result = Substitution(dict(zip(RESULT, result, strict=False)))
        if stores:
            with builder.retain_buffers(result):
                add_pointwise_kernels(
                    builder, stage.get_result_domain(domain), map_expressions(stores, bind_result)
                )
