"""Emits a kernel: passes along axes that share a block, and then the stages of its epilogue."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, override

from ....errors import NoPlanError
from ....ir.expr import RESULT
from ....ir.stages import FilterBank, MinMaxReduction, OverlapAdd, Stage, collect_expressions
from ....symbolic.indexing import count_points
from ....symbolic.integers import Coordinate
from ....symbolic.node import Op, find_nodes
from ...planning.plan import AccessPattern, Plan, Workload
from ...scheduling import access
from ...scheduling.axis_passes import AxisPass
from ...scheduling.builder import ScheduleBuilder
from ...scheduling.schedule import KernelCall
from ..fft.accessors import Loader, Storer
from ..fft.core import emit_fft
from ..fft.tile import can_run_in_place, connect_passes
from ..masked_rows import emit_early_exit, find_row_mask
from ..operands import make_filter, make_loader, make_storer, map_results
from ..rows import BlockRows
from ..writer import KernelWriter
from .base import StageEmitter
from .filter_bank import FilterBankEmitter
from .min_max import MinMaxEmitter
from .overlap_add import OverlapAddEmitter

_EPILOGUE_EMITTERS: dict[type, Callable[[Any, StageEmitter], StageEmitter]] = {
    FilterBank: FilterBankEmitter,
    MinMaxReduction: MinMaxEmitter,
    OverlapAdd: OverlapAddEmitter,
}
MIN_CHANNELS_PER_BLOCK = 16
"""With channels last, a block needs this many to load whole sectors."""
_MIN_STREAMED_ROW_BYTES = 128
_MAX_STREAMED_OUTPUT_SHARE = 0.25
_SHARED_BYTES_PER_ROW_REDUCTION = 2048


class TransformEmitter(StageEmitter):
    """A kernel with an `epilogue` has only one pass."""

    def __init__(
        self, builder: ScheduleBuilder, passes: Sequence[AxisPass], epilogue: Sequence[Stage] = ()
    ) -> None:
        first, last = passes[0], passes[-1]
        super().__init__(last.output, last.stores)
        self._builder = builder
        self._passes = passes
        self._chain: list[StageEmitter] = [self]
        for stage in epilogue:
            self._chain.append(_EPILOGUE_EMITTERS[type(stage)](stage, self._chain[-1]))
        self._axes = sorted({axis_pass.axis for axis_pass in passes})
        self._loads = access.group_loads(
            access.specialize_interior_rows(builder, first.values, first.input)[1]
        )
        self._stores = access.group_stores(self._chain[-1].stores)
        self._batch = self._order_batch()
        # With channels last, a block takes a few adjacent channels of a small image.
        self._is_unit_innermost = len(passes) > 1 and any(
            c.name > self._axes[-1] for c in self._batch
        )
        self._innermost_axis = len(first.domain) if self._is_unit_innermost else self._axes[-1]
        later_values = (
            collect_expressions((first.filter, first.stores, *epilogue)) if len(passes) == 1 else []
        )
        reductions = (r for r in find_nodes(Op.REDUCE, later_values) if r.leaves.isdisjoint(RESULT))
        self._row_reductions = access.find_row_reductions(
            [*first.values, *reductions], first.other_coordinates
        )
        self._row_mask = find_row_mask(builder, first, epilogue) if len(passes) == 1 else None
        self._workloads = tuple(map(self._make_workload, passes))
        self._loader: Loader | None = None
        """Reads the previous pass's result, once one has been emitted."""

    def _order_batch(self) -> list[Coordinate]:
        """Returns the coordinates that no pass transforms, from outermost to innermost."""
        first, last = self._passes[0], self._passes[-1]
        batch = [c for c in first.other_coordinates if c.name not in self._axes]
        coordinates = [first.input.coordinate, self._chain[-1].output.coordinate]
        coordinates += [*first.other_coordinates, *last.other_coordinates]
        coordinates += [p.spectrum.coordinate for p in self._passes if p.filter]
        in_block = [coordinate for coordinate in coordinates if coordinate not in batch]
        filter_loads = access.group_loads([value for p in self._passes for value in p.filter])
        order = access.order_batch(
            self._builder, batch, in_block, self._loads, self._stores, filter_loads
        )
        return sorted(order, key=lambda c: c.name == self._chain[-1].innermost_batch_axis)

    def _list_inner_coordinates(self, axis_pass: AxisPass) -> list[Coordinate]:
        return [c for c in axis_pass.other_coordinates if c.name in self._axes]

    def _get_row_coordinate(self, axis_pass: AxisPass) -> list[Coordinate]:
        """Returns the coordinate in which consecutive rows of a block differ, if there is one."""
        inner = self._list_inner_coordinates(axis_pass)
        return self._batch[-1:] if self._is_unit_innermost or not inner else inner[-1:]

    def _describe_output(self, rows_per_unit: int) -> AccessPattern:
        last = self._passes[-1]
        output = self._chain[-1].output
        stored_count = min(last.output_range.count, output.length)
        pattern = access.describe_accesses(
            self._builder, self._stores, output, stored_count, self._get_row_coordinate(last)
        )
        unit_size = access.get_contiguous_store_size(self._builder, self.stores, self._batch)
        if unit_size and not self._is_unit_innermost:
            unit_bytes = unit_size * self._builder.dtypes[self.stores[0].buffer].size
            pattern = replace(
                pattern, row_bytes=math.ceil(unit_bytes / rows_per_unit), contiguous=True
            )
        return replace(pattern, cached=False)

    def _make_workload(self, axis_pass: AxisPass) -> Workload:
        rows_per_unit = count_points(self._list_inner_coordinates(axis_pass)).constant_term
        in_tile = AccessPattern(0, interleaved=axis_pass.axis != self._innermost_axis)
        source = replace(in_tile, in_place=can_run_in_place(axis_pass, self._innermost_axis))
        if axis_pass is self._passes[0]:
            rows = self._get_row_coordinate(axis_pass)
            source = access.describe_accesses(
                self._builder, self._loads, axis_pass.input, axis_pass.input_range.count, rows
            )
        workload = Workload(
            axis_pass.spec,
            source,
            self._describe_output(rows_per_unit) if axis_pass is self._passes[-1] else in_tile,
            rows_per_unit,
            min_units=MIN_CHANNELS_PER_BLOCK if self._is_unit_innermost else 1,
            extra_shared_bytes=_SHARED_BYTES_PER_ROW_REDUCTION * len(self._row_reductions),
            few_rows=self._builder.options.few_rows,
        )
        for emitter in self._chain:
            workload = emitter.adjust_workload(workload)
        return workload

    def _emit_pass(self, axis_pass: AxisPass, rows: BlockRows, plan: Plan, storer: Storer) -> None:
        if (loader := self._loader) is None:
            rows.emit_row_reductions(self._row_reductions)
            loader = make_loader(
                rows, axis_pass.values, axis_pass.input, self._workloads[0].source.interleaved
            )
        bin_filter = None
        if axis_pass.filter:
            interleaved = loader.interleaved
            if len(self._passes) == 1 and (loads := access.group_loads(axis_pass.filter)):
                interleaved = access.is_interleaved(
                    self._builder, loads, axis_pass.spectrum, self._batch[-1:]
                )
            bin_filter = make_filter(
                rows, axis_pass.filter, axis_pass.spectrum, axis_pass.spec.length, interleaved
            )
        emit_fft(rows.code, axis_pass.spec, plan, loader, storer, bin_filter)

    @override
    def emit_rows(self, rows: BlockRows, plan: Plan, storer: Storer) -> None:
        self._emit_pass(self._passes[-1], rows, plan, storer)

    def _find_streamed_buffers(self) -> set[int]:
        """A large input should not evict a small result that the next kernel reads from L2."""
        source = self._workloads[0].source
        output_share = math.prod(p.output_range.count / p.output_range.length for p in self._passes)
        is_pruned = output_share <= _MAX_STREAMED_OUTPUT_SHARE and not any(
            p.filter for p in self._passes
        )
        is_read_once = not (source.interleaved or self._row_reductions)
        if (
            (is_pruned or self._chain[-1].has_small_output)
            and is_read_once
            and source.row_bytes >= _MIN_STREAMED_ROW_BYTES
        ):
            return {load.buffer for load in self._loads}
        return set()

    def build_call(self) -> KernelCall:
        """Raises NoPlanError if the stages do not fit shared memory."""
        options = self._builder.options
        plans = options.planner(self._workloads, options.limits)
        code = KernelWriter(self._builder, plans[0].threads)
        code.streamed_buffers = self._find_streamed_buffers()
        unit_count = plans[0].rows // self._workloads[0].rows_per_unit
        rows = [
            BlockRows(
                code,
                self._batch,
                unit_count,
                self._list_inner_coordinates(p),
                self._is_unit_innermost,
            )
            for p in self._passes
        ]
        if self._row_mask:
            last = self._chain[-1]
            interleaved = self._workloads[-1].target.interleaved
            storer = make_storer(rows[0], last.stores, last.output, interleaved)
            emit_early_exit(rows[0], self._row_mask, last.output, storer)
        for index, (producer, consumer) in enumerate(itertools.pairwise(self._passes)):
            extents = {axis: producer.domain[axis].constant_term for axis in self._axes}
            extents[producer.axis] = producer.output_range.count
            extents |= {self._innermost_axis: unit_count} if self._is_unit_innermost else {}
            storer, loader = connect_passes(
                code, (producer, consumer), plans[index : index + 2], extents
            )
            storer = map_results(rows[index], storer, consumer.values, producer.output)
            self._emit_pass(producer, rows[index], plans[index], storer)
            self._loader = loader
        call = self._chain[-1].finish_kernel(rows[-1], plans, self._workloads[-1].target)
        shared_bytes = call.kernel.shared_bytes + code.static_shared_bytes
        if shared_bytes > options.limits.shared_per_block:
            raise NoPlanError(f"the stages need {shared_bytes} bytes of shared memory")
        return call
