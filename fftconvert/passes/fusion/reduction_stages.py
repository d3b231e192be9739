"""Stages that follow a transform: a filter bank, and a maximum or minimum of its result."""

import math

import numpy as np

from fftconvert_plugins.compiler.codegen.emitters.filter_bank import find_bands
from fftconvert_plugins.ir.expr import RESULT, ZERO, make_constant, make_table, make_where
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ir.stages import FilterBank, MinMaxReduction, Transform
from fftconvert_plugins.symbolic.evaluation import REDUCTION_IDENTITIES
from fftconvert_plugins.symbolic.indexing import filter_coordinates, make_coordinates
from fftconvert_plugins.symbolic.integers import get_conjuncts, make_and, to_int
from fftconvert_plugins.symbolic.node import Op

from ...graph.ir import Array, Node, get_constant, get_info, get_shape
from ..heuristics import MAX_BANK_WEIGHTS_PER_BIN, MAX_SMALL_MATRIX_WEIGHTS
from .budget import UnfusableError
from .elements import PredicatedElement, StageGroup, StageInput, reshape_reduced_elements
from .operators import get_reduced_axes


def _get_filter_matrix(node: Node, data_index: int) -> Array | None:
    """Return the constant that multiplies input `data_index`, with one row for each filter."""
    weights = get_constant(node.inputs[1 - data_index])
    rank = len(get_shape(node.inputs[data_index]) or ())
    if weights is None or not 2 <= weights.ndim <= rank or math.prod(weights.shape[:-2]) != 1:
        return None
    matrix = weights.reshape(weights.shape[-2:]).astype(np.float32)
    return matrix if data_index else matrix.T


def make_filter_bank_stage(node: Node, source: StageInput) -> StageGroup | None:
    """Return the stage for a MatMul of a constant and a function of one transform's bins."""
    data_index = int(get_info(node.inputs[0]).is_constant)
    transform, *later_stages = source.stages
    element, *other_elements = source.elements
    assert isinstance(transform, Transform)
    is_spectrum = transform.kind != FftKind.C2R and len(transform.axes) == 1
    if (
        other_elements
        or not is_spectrum
        or not all(isinstance(s, FilterBank) for s in later_stages)
    ):
        return None
    axis = transform.axes[0]
    position = make_coordinates(source.domain)[axis]
    bin_count = source.domain[axis].static_value
    # The product must run over one range of bins, which is the same in every row.
    row_index = list(element.index)
    summed_axis = len(row_index) - 1 - data_index
    if (filters := _get_filter_matrix(node, data_index)) is None:
        return None
    first_bin = (position - row_index.pop(summed_axis)).static_value
    conditions = get_conjuncts(element.condition)
    bin_conditions = {condition for condition in conditions if position in condition.leaves}
    mixes_axes = any(position in component.leaves for component in row_index)
    mixes_axes |= any(len(condition.leaves) > 1 for condition in bin_conditions)
    if first_bin is None or mixes_axes:
        if position not in element.index[summed_axis].leaves:
            return None
        raise UnfusableError("it does not sum over one range of bins in their order")
    if bin_count is None:
        raise UnfusableError("the count of bins is known only at run time")
    matrix = np.pad(filters, ((0, 0), (first_bin, bin_count - first_bin - filters.shape[1])))
    max_weights = MAX_BANK_WEIGHTS_PER_BIN * bin_count + 4 * len(matrix)
    if 2 * find_bands(matrix)[1].sum() > max(max_weights, MAX_SMALL_MATRIX_WEIGHTS):
        raise UnfusableError("its matrix is dense, and faster on Tensor Cores")
    value = make_where(make_and(*bin_conditions), element.value, ZERO)
    stage = FilterBank((value,), axis, len(matrix), make_table(matrix))
    result = PredicatedElement(make_and(*conditions - bin_conditions), element.index, RESULT[0])
    filter_index = make_coordinates(stage.get_result_domain(source.domain))[axis]
    return StageGroup(
        [stage], {node.outputs[0]: [result.replace_position(summed_axis, filter_index)]}
    )


def make_extremum_stage(node: Node, source: StageInput) -> StageGroup | None:
    """Return the stage for a ReduceMax or ReduceMin over all filters, and optionally rows."""
    element, *other_elements = source.elements
    axes = get_reduced_axes(node)
    if other_elements or not isinstance(bank := source.stages[-1], FilterBank):
        return None
    points = make_coordinates(source.domain)
    reduced = {point for point in points for axis in axes if point in element.index[axis].leaves}
    index = tuple(to_int(0) if axis in axes else i for axis, i in enumerate(element.index))
    conditions = get_conjuncts(element.condition)
    inner_conditions = {condition for condition in conditions if condition.leaves & reduced}
    mixes_axes = any(component.leaves & reduced for component in index)
    mixes_axes |= any(condition.leaves & (set(points) - reduced) for condition in inner_conditions)
    if points[bank.axis] not in reduced or mixes_axes:
        return None
    operation = Op(node.op.removeprefix("Reduce"))
    value = make_where(
        make_and(*inner_conditions), element.value, make_constant(REDUCTION_IDENTITIES[operation])
    )
    stage = MinMaxReduction(
        (value,),
        operation,
        tuple(sorted(int(point.name) for point in filter_coordinates([*reduced]))),
    )
    result = PredicatedElement(make_and(*conditions - inner_conditions), index, RESULT[0])
    elements = reshape_reduced_elements(source.shapes, node, [result])
    return StageGroup([stage], {node.outputs[0]: elements})
