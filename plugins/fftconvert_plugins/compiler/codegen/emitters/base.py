"""The interface through which the stages of one kernel are chained."""

from __future__ import annotations

import abc
from collections.abc import Sequence

from ....ir.stages import Store
from ....symbolic.indexing import count_points
from ....symbolic.integers import ceil_divide
from ...planning.plan import AccessPattern, Plan, Workload
from ...planning.search import Plans
from ...scheduling.access import get_contiguous_store_size
from ...scheduling.axis_passes import FftOperand
from ...scheduling.schedule import KernelCall
from ..fft.accessors import Storer
from ..operands import make_storer, open_staged_storer
from ..rows import BlockRows


class StageEmitter(abc.ABC):
    """Emits one stage, after it has asked the previous stage's emitter to emit its input."""

    innermost_batch_axis: int | None = None
    """An axis along which the stage needs a block's rows to be consecutive."""
    has_small_output = False

    def __init__(self, output: FftOperand, stores: Sequence[Store]) -> None:
        self.output = output
        """The rows that `emit_rows` writes to its storer."""
        self.stores = stores
        """The stores of those rows to global memory."""

    def adjust_workload(self, workload: Workload) -> Workload:
        """Returns the workload of the preceding transform, with this stage's costs included."""
        return workload

    @abc.abstractmethod
    def emit_rows(self, rows: BlockRows, plan: Plan, storer: Storer) -> None:
        """Computes `output` for `rows`. If `storer` is shared, a barrier follows its writes."""

    def finish_kernel(self, rows: BlockRows, plans: Plans, target: AccessPattern) -> KernelCall:
        """Emits the rest of a kernel whose last stage this is."""
        plan = plans[-1]
        if plan.stages_output:
            unit_size = get_contiguous_store_size(rows.code.builder, self.stores, rows.batch) or 0
            with open_staged_storer(
                rows, self.stores, self.output, target.interleaved, unit_size
            ) as storer:
                self.emit_rows(rows, plan, storer)
        else:
            self.emit_rows(
                rows, plan, make_storer(rows, self.stores, self.output, target.interleaved)
            )
        return rows.code.build_call(ceil_divide(count_points(rows.batch), rows.unit_count), plans)
