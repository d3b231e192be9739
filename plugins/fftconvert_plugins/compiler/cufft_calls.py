"""Schedules transforms of any lengths on cuFFT, with pointwise kernels around each call."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.dtypes import DType
from ..ir.expr import (
    RESULT,
    ZERO,
    apply_op,
    make_buffer,
    make_where,
    multiply_complex,
    to_real,
)
from ..ir.fft_spec import FftKind
from ..ir.signals import mirror_index
from ..ir.stages import (
    Convolution,
    Domain,
    SpectralStage,
    Stage,
    Transform,
    count_result_parts,
    make_dense_loads,
    make_dense_stores,
)
from ..symbolic.indexing import make_coordinates
from ..symbolic.integers import Int, make_equal, make_or, multiply_all
from ..symbolic.node import Expr, Op
from ..symbolic.substitution import Substitution
from .codegen.emitters.pointwise import add_pointwise_kernels
from .scheduling.builder import ScheduleBuilder
from .scheduling.schedule import BufferRef, CufftCall
from .stagewise import StageResult


def _make_hermitian(stage: Transform, domain: Domain, values: Sequence[Expr]) -> tuple[Expr, ...]:
    """Averages the DC and Nyquist bins with their conjugates, or cuFFT's result is undefined."""
    index = make_coordinates(domain)
    *other_axes, real_axis = stage.axes
    mirrored = mirror_index(index, {axis: domain[axis] for axis in other_axes})
    re, im = map(
        Substitution({a: b for a, b in zip(index, mirrored, strict=True) if a != b}), values
    )
    means = (
        apply_op(Op.MUL, apply_op(Op.ADD, values[0], re), 0.5),
        apply_op(Op.MUL, apply_op(Op.SUB, values[1], im), 0.5),
    )
    is_edge = make_or(index[real_axis] < 1, make_equal(2 * index[real_axis], stage.lengths[-1]))
    pairs = zip(means if other_axes else (re, ZERO), values, strict=True)
    return tuple(make_where(is_edge, mean, value) for mean, value in pairs)


def _add_transform(
    builder: ScheduleBuilder, stage: Transform, domain: Domain, *, is_last: bool = False
) -> StageResult:
    """With `is_last`, cuFFT may write an output itself."""
    values = stage.values
    kind = FftKind(stage.kind)
    batch_axes = [axis for axis in range(len(domain)) if axis not in stage.axes]

    def permute_layout(shape: Domain) -> tuple[list[Int], Domain]:
        order = *batch_axes, *stage.axes
        return [make_coordinates(shape)[axis] for axis in order], tuple(
            shape[axis] for axis in order
        )

    input_layout = permute_layout(domain)
    output_layout = permute_layout(stage.get_result_domain(domain))
    part_count = count_result_parts(stage)
    is_conjugated = kind is FftKind.R2C and stage.inverse
    fp32_buffers = [index for index, dtype in enumerate(builder.dtypes) if dtype is DType.FLOAT32]
    source = next(
        (
            i
            for i in fp32_buffers
            if tuple(values) == make_dense_loads(i, *input_layout, len(values))
        ),
        None,
    )
    if source is None or kind is FftKind.C2R:  # cuFFT's C2R overwrites its source.
        source = builder.allocate_temporary(multiply_all(domain) * len(values), values)
        values = _make_hermitian(stage, domain, values) if kind is FftKind.C2R else values
        add_pointwise_kernels(builder, domain, make_dense_stores(source, *input_layout, values))
    dense_outputs = (
        i
        for i in fp32_buffers
        if stage.stores == make_dense_stores(i, *output_layout, RESULT[:part_count])
    )
    target = next(dense_outputs, None) if is_last and not is_conjugated else None
    stores = stage.stores if target is None else ()
    if target is None:
        target = builder.allocate_temporary(
            multiply_all(output_layout[1]) * part_count, [make_buffer(source)]
        )
    batch = multiply_all(domain[axis] for axis in batch_axes)
    is_inverse = bool(stage.inverse) and not is_conjugated
    builder.steps.append(
        CufftCall(kind, is_inverse, stage.lengths, batch, (BufferRef(source), BufferRef(target)))
    )
    result = make_dense_loads(target, *output_layout, part_count)
    return (result[0], apply_op(Op.NEG, result[1])) if is_conjugated else result, stores


def _add_convolution(builder: ScheduleBuilder, stage: Convolution, domain: Domain) -> StageResult:
    length = domain[stage.axis]
    filter_transform, signal_transform = (
        stage.make_transform(parts, length, inverse=0) for parts in (stage.filter, stage.signal)
    )
    with builder.retain_buffers(stage.signal):
        filter_bins, _ = _add_transform(builder, filter_transform, stage.get_filter_domain(domain))
    with builder.retain_buffers(filter_bins):
        signal_bins, _ = _add_transform(builder, signal_transform, domain)
    products = multiply_complex(signal_bins, filter_bins)
    scaled = [apply_op(Op.DIV, part, to_real(length)) for part in products]
    inverse = stage.make_transform(scaled, length, inverse=1, stores=stage.stores)
    return _add_transform(builder, inverse, signal_transform.get_result_domain(domain))


def add_cufft_stage(
    builder: ScheduleBuilder,
    stage: SpectralStage,
    domain: Domain,
    next_stage: Stage | None,
) -> StageResult:
    if isinstance(stage, Convolution):
        return _add_convolution(builder, stage, domain)
    return _add_transform(builder, stage, domain, is_last=next_stage is None)
