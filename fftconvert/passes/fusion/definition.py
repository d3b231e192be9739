"""Expresses traced stages in terms of a fused node's own inputs and outputs."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fftconvert_plugins.ir.expr import make_buffer, make_constant
from fftconvert_plugins.ir.stages import (
    Domain,
    MinMaxReduction,
    OverlapAdd,
    Requirement,
    SpectralStage,
    Stage,
    Tensor,
    collect_expressions,
    map_expressions,
    replace_extent,
)
from fftconvert_plugins.ir.verifier import verify_pipeline
from fftconvert_plugins.ops import FusedSpectral
from fftconvert_plugins.symbolic.evaluation import REDUCTION_IDENTITIES
from fftconvert_plugins.symbolic.indexing import make_coordinates
from fftconvert_plugins.symbolic.integers import (
    get_conjuncts,
    is_uniform,
    make_and,
    make_coordinate,
    make_or,
)
from fftconvert_plugins.symbolic.node import TRUE, Expr, Op, find_nodes
from fftconvert_plugins.symbolic.substitution import Substitution

from ...graph.dtypes import FLOAT_DTYPES
from ...graph.ir import Value, get_dtype
from ...graph.plugin_nodes import DTYPE_NAMES
from .budget import UnfusableError
from .shape_map import SymbolicShapeMap


def get_transformed_axes(stages: Sequence[Stage]) -> set[int]:
    """Return the axes along which the transforms and overlap-adds of `stages` combine elements."""
    frame_axes = {stage.frame_axis for stage in stages if isinstance(stage, OverlapAdd)}
    return frame_axes.union(*(stage.axes for stage in stages if isinstance(stage, SpectralStage)))


def _get_reduced_condition(stage: MinMaxReduction) -> Expr:
    """Return a condition that holds at every point that affects the stores of `stage`."""
    value = stage.values[0]
    identity = make_constant(REDUCTION_IDENTITIES[stage.operation])
    is_included = value.args[0] if value.op == Op.WHERE and value.args[2] == identity else TRUE
    return make_and(is_included, make_or(*(store.condition for store in stage.stores)))


def _drop_unused_rows(
    domain: Domain, stages: tuple[Stage, ...]
) -> tuple[Domain, tuple[Stage, ...]]:
    """Drop the trailing rows that no store uses, such as Whisper's last frame."""
    conditions = []
    for stage in stages:
        if isinstance(stage, MinMaxReduction):
            conditions.append(_get_reduced_condition(stage))
        else:
            conditions += [store.condition for store in stage.stores]
    bounds = sorted(set.intersection(*map(get_conjuncts, conditions)), key=lambda bound: bound.key)
    differences = [bound.args[0] for bound in bounds if bound.op == Op.LESS_THAN_ZERO]
    transformed_axes = get_transformed_axes(stages)
    for axis, row in enumerate(make_coordinates(domain)):
        limits = (row - difference for difference in differences if row.leaves)
        if axis not in transformed_axes and (limit := next(filter(is_uniform, limits), None)):
            domain = replace_extent(domain, axis, limit)
            stages = map_expressions(stages, Substitution({row: make_coordinate(axis, limit)}))
    return domain, stages


def _normalize_coordinates(node: FusedSpectral) -> FusedSpectral:
    """Give each coordinate its domain's extent, since equal extents may differ in form."""

    def normalize_item(item: Any, domain: Domain) -> Any:
        points = dict(enumerate(make_coordinates(domain)))
        used = find_nodes(Op.COORDINATE, collect_expressions(item))
        changes = {i: points[i.name] for i in used if points.get(i.name, i) != i}
        return map_expressions(item, Substitution(changes))

    stages = []
    for stage, domains in zip(node.stages, itertools.pairwise(node.domains), strict=True):
        values, stores = map(normalize_item, (stage.values, stage.stores), domains)
        stages.append(replace(stage, values=values, stores=stores))
    return replace(node, stages=tuple(stages))


def offset_store_buffers(stage: Stage, offset: int) -> Stage:
    stores = (replace(store, buffer=store.buffer + offset) for store in stage.stores)
    return replace(stage, stores=tuple(stores))


def make_definition(
    shapes: SymbolicShapeMap,
    source_values: Mapping[Expr, Value],
    domain: Domain,
    stages: Sequence[Stage],
    outputs: Sequence[Value],
) -> tuple[FusedSpectral, list[Value]]:
    """Return the node's definition and inputs. A store's buffer in `stages` is an output index."""
    domain, stages = _drop_unused_rows(domain, tuple(stages))
    sources = find_nodes(Op.BUFFER, collect_expressions(stages))
    inputs = [source_values[leaf] for leaf in sources]
    output_types = tuple(
        Tensor(DTYPE_NAMES[get_dtype(y)], shapes.get_output_shape(y)) for y in outputs
    )
    requirements = tuple(itertools.starmap(Requirement, shapes.requirements.items()))
    while True:
        if any(get_dtype(value) not in DTYPE_NAMES for value in inputs):
            raise UnfusableError("an extent comes from a tensor whose type kernels do not support")
        input_types = tuple(Tensor(DTYPE_NAMES[get_dtype(x)], shapes.get_shape(x)) for x in inputs)
        node = FusedSpectral(input_types, output_types, domain, stages, requirements)
        node = map_expressions(node, shapes.make_input_substitution(inputs))
        leaves = find_nodes(Op.EXTENT, collect_expressions(node))
        missing = [leaf for leaf in leaves if leaf in shapes.origins]
        if not missing:
            break
        # If no input has an extent, the tensor that has it becomes an input for its shape alone.
        inputs.append(shapes.origins[missing[0]][0])
    if not sources and not (inputs and get_dtype(inputs[0]) in FLOAT_DTYPES):
        raise UnfusableError("it reads no data")
    number_buffers = Substitution({leaf: make_buffer(index) for index, leaf in enumerate(sources)})
    stages = map_expressions(node.stages, number_buffers)
    stages = tuple(offset_store_buffers(stage, len(inputs)) for stage in stages)
    verify_pipeline(node := _normalize_coordinates(replace(node, stages=stages)))
    return node, inputs
