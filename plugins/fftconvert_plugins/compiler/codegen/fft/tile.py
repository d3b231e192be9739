"""The layout of a block's data in shared memory, between the passes along two axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ....ir.fft_spec import ElementFormat, FftKind, StoredRange
from ...planning.layout import count_io_threads, select_row_pitch
from ...planning.plan import Plan
from ...scheduling.axis_passes import AxisPass
from ..index import Index, to_index
from ..writer import KernelWriter
from .accessors import Loader, SharedRows, Storer, TileRows


def can_run_in_place(axis_pass: AxisPass, innermost_axis: int) -> bool:
    """Whether `axis_pass` can transform the previous pass's result without moving it."""
    is_plain = axis_pass.spec.kind is FftKind.C2C and not axis_pass.spec.is_round_trip
    is_whole = axis_pass.input_range.count == axis_pass.input_range.length
    return is_plain and is_whole and axis_pass.axis != innermost_axis


def _locate_rows(extents: Mapping[int, int], axis: int, element_size: int, pitch: int) -> TileRows:
    """Locates the rows along `axis` in consecutive tensors, whose last axis takes `pitch`."""
    *outer_axes, last_axis = extents
    strides = {last_axis: element_size}
    tensor_size = pitch
    for other in reversed(outer_axes):
        strides[other] = tensor_size
        tensor_size *= extents[other]

    def get_start(row: Index) -> Index:
        offset = to_index(0)
        for other in reversed(list(extents)):
            if other != axis:
                offset += row % extents[other] * strides[other]
                row //= extents[other]
        return offset + row * tensor_size

    return TileRows(get_start, strides[axis])


def connect_passes(
    code: KernelWriter,
    passes: Sequence[AxisPass],
    plans: Sequence[Plan],
    extents: Mapping[int, int],
) -> tuple[Storer, Loader]:
    """Returns the storer of the first of two `passes`, and the loader of the second."""
    producer, consumer = passes
    last_axis = max(extents)
    pitch = 2 * extents[last_axis]
    for axis_pass, plan, side in zip(passes, plans, (1, 0), strict=True):
        if axis_pass.axis == last_axis:
            pitch = select_row_pitch(
                extents[last_axis], count_io_threads(axis_pass.spec, plan.radices)[side]
            )
    code.reserve_shared(plans[1].rows * consumer.input_range.count // extents[last_axis] * pitch)

    def make_rows(axis: int, stored: StoredRange) -> SharedRows:
        get_start, stride = _locate_rows(extents, axis, 2, pitch)
        return SharedRows(
            code,
            lambda row: f"tile + {get_start(row)}",
            ElementFormat.COMPLEX,
            stored,
            stride,
            axis != last_axis,
        )

    loader = make_rows(consumer.axis, consumer.input_range).make_loader()
    if can_run_in_place(consumer, last_axis):
        loader = replace(loader, in_place=_locate_rows(extents, consumer.axis, 1, pitch // 2))
    return make_rows(producer.axis, producer.output_range).make_storer(), loader
