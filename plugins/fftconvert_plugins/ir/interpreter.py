"""Computes a pipeline's outputs in float64, with NumPy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..symbolic.evaluation import evaluate
from ..symbolic.indexing import make_coordinates
from ..symbolic.integers import Coordinate, make_extent, make_or, to_int
from ..symbolic.node import Expr, Op, find_nodes
from ..symbolic.substitution import Substitution
from .expr import RESULT, make_buffer
from .fft_spec import FftKind
from .stages import (
    Convolution,
    Domain,
    FilterBank,
    MinMaxReduction,
    OverlapAdd,
    Pipeline,
    Pointwise,
    Transform,
)
from .support import infer_support, tabulate_satisfiable

type Array = NDArray[Any]
type StageHook = Callable[[int, Array], Array]
"""Takes a stage's index and its result, and returns the result that later expressions read."""


def compute_fft(
    values: Array, kind: int, inverse: int, axes: Sequence[int], lengths: Sequence[int]
) -> Array:
    """Unscaled in both directions."""
    if kind == FftKind.C2R:
        return np.fft.irfftn(values, lengths, axes, norm="forward")
    if kind == FftKind.R2C:
        spectrum = np.fft.rfftn(values, axes=axes)
        return spectrum.conj() if inverse else spectrum
    return (
        np.fft.ifftn(values, axes=axes, norm="forward")
        if inverse
        else np.fft.fftn(values, axes=axes)
    )


def _compute_overlap_add(stage: OverlapAdd, values: Array) -> Array:
    frames = np.moveaxis(values, (stage.frame_axis, stage.axis), (-2, -1))
    frame_count, frame_length = frames.shape[-2:]
    signal = np.zeros((*frames.shape[:-2], 1, (frame_count - 1) * stage.hop + frame_length))
    for sample in range(frame_length):
        signal[..., 0, sample :: stage.hop][..., :frame_count] += frames[..., sample]
    return np.moveaxis(signal, (-2, -1), (stage.frame_axis, stage.axis))


def _compute_stage(
    stage: Transform | FilterBank | MinMaxReduction | OverlapAdd,
    values: Array,
    leaves: Mapping[Expr, Any],
) -> Array:
    match stage:
        case Transform():
            lengths = list(map(int, evaluate(stage.lengths, leaves)))
            return compute_fft(values, stage.kind, stage.inverse, stage.axes, lengths)
        case FilterBank(axis=axis):
            product: Array = np.moveaxis(values, axis, -1) @ stage.matrix.T
            return np.moveaxis(product, -1, axis)
        case MinMaxReduction():
            function = np.max if stage.operation == Op.MAX else np.min
            return np.asarray(function(values, stage.axes, keepdims=True))
        case OverlapAdd():
            return _compute_overlap_add(stage, values)


def _bind_coordinates(domain: Domain, indices: Sequence[Array]) -> dict[Expr, Any]:
    pairs = zip(make_coordinates(domain), np.ix_(*indices), strict=True)
    return {coordinate: index for coordinate, index in pairs if coordinate.leaves}


def _list_indices(domain: Domain, leaves: Mapping[Expr, Any]) -> list[Array]:
    return [np.arange(int(extent)) for extent in evaluate(domain, leaves)]


def _evaluate_values(parts: Sequence[Expr], domain: Domain, leaves: Mapping[Expr, Any]) -> Array:
    indices = _list_indices(domain, leaves)
    values = np.zeros(list(map(len, indices)), complex if len(parts) > 1 else float)
    if find_nodes(Op.REDUCE, parts) and all(part.leaves.isdisjoint(RESULT) for part in parts):
        # Contractions are slow in NumPy, and usually fill only a few modes of a zero spectrum.
        extents = {leaf: to_int(value) for leaf, value in leaves.items() if leaf.op == Op.EXTENT}
        specialize = Substitution(extents)
        parts = list(map(specialize, parts))
        domain = tuple(map(specialize, domain))
        support = make_or(*map(infer_support, parts))
        for axis, coordinate in enumerate(make_coordinates(domain)):
            if isinstance(coordinate, Coordinate):
                indices[axis] = indices[axis][tabulate_satisfiable(support, coordinate)]
    selection = ... if tuple(map(len, indices)) == values.shape else np.ix_(*indices)
    results = evaluate(parts, {**leaves, **_bind_coordinates(domain, indices)})
    for target, result in zip((values.real, values.imag), results, strict=False):
        target[selection] = result
    return values


def _compute_convolution(stage: Convolution, domain: Domain, leaves: Mapping[Expr, Any]) -> Array:
    operands = (
        _evaluate_values(stage.signal, domain, leaves),
        _evaluate_values(stage.filter, stage.get_filter_domain(domain), leaves),
    )
    signal_spectrum, filter_spectrum = (np.fft.fft(x, axis=stage.axis) for x in operands)
    result = np.fft.ifft(signal_spectrum * filter_spectrum, axis=stage.axis)
    return result.real if len(stage.signal) == 1 else result


def run_pipeline(
    pipeline: Pipeline,
    inputs: Sequence[Array],
    output_shapes: Sequence[Sequence[int]],
    hook: StageHook | None = None,
) -> list[Array]:
    """`inputs` must satisfy the pipeline's requirements. An element that is not stored is NaN."""
    leaves: dict[Expr, Any] = {}
    for index, array in enumerate(inputs):
        leaves[make_buffer(index)] = array.ravel()
        leaves |= {make_extent(index, axis): extent for axis, extent in enumerate(array.shape)}
    outputs = [np.full(shape, np.nan) for shape in output_shapes]
    domains = pipeline.domains
    for index, stage in enumerate(pipeline.stages):
        if not isinstance(stage, Pointwise):
            with np.errstate(all="ignore"):
                if isinstance(stage, Convolution):
                    result = _compute_convolution(stage, domains[index], leaves)
                else:
                    values = _evaluate_values(stage.values, domains[index], leaves)
                    result = _compute_stage(stage, values, leaves)
            result = hook(index, result) if hook else result
            leaves |= dict(zip(RESULT, (result.real, result.imag), strict=True))
        domain = domains[index + 1]
        store_leaves = leaves | _bind_coordinates(domain, _list_indices(domain, leaves))
        for store in stage.stores:
            operands = evaluate([store.offset, store.value, store.condition], store_leaves)
            offsets, values, mask = np.broadcast_arrays(*operands)
            outputs[store.buffer - len(inputs)].ravel()[offsets[mask]] = values[mask]
    return outputs
