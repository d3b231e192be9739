"""Emits the minimum or maximum of a filter bank's outputs, while they are still in registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import override

from ....errors import NoPlanError
from ....ir.expr import RESULT, reduce_coordinates
from ....ir.fft_spec import ElementFormat
from ....ir.operations import OPERATIONS
from ....ir.stages import (
    Domain,
    MinMaxReduction,
    make_dense_loads,
    make_dense_stores,
    map_expressions,
    replace_extent,
)
from ....symbolic.indexing import filter_coordinates, make_coordinates
from ....symbolic.integers import multiply_all
from ....symbolic.substitution import Substitution
from ...planning.plan import Plan
from ...scheduling.axis_passes import AxisPass, FftOperand
from ...scheduling.builder import ScheduleBuilder
from ..fft.accessors import Storer
from ..index import Index, to_index
from ..operands import make_storer, map_element
from ..rows import BlockRows
from ..values import Complex
from .base import StageEmitter
from .filter_bank import FilterBankEmitter
from .pointwise import add_pointwise_kernels


@contextmanager
def split_by_rows(
    builder: ScheduleBuilder, stage: MinMaxReduction, domain: Domain, axis_pass: AxisPass
) -> Iterator[MinMaxReduction]:
    """Yields `stage` for the axis of `axis_pass` alone. On exit, a kernel reduces the rest."""
    row_domain = replace_extent(domain, axis_pass.axis, 1)
    index = make_coordinates(row_domain)
    if not (remaining := [c for c in filter_coordinates(index) if c.name in stage.axes]):
        yield stage
        return
    buffer = builder.allocate_temporary(multiply_all(row_domain), axis_pass.values)
    yield replace(
        stage,
        axes=(axis_pass.axis,),
        stores=make_dense_stores(buffer, index, row_domain, RESULT[:1]),
    )
    result = reduce_coordinates(
        stage.operation, remaining, make_dense_loads(buffer, index, row_domain, 1)[0], "row"
    )
    stores = map_expressions(stage.stores, Substitution({RESULT[0]: result}))
    add_pointwise_kernels(builder, stage.get_result_domain(domain), stores)


class MinMaxEmitter(StageEmitter):
    """Passes the bank's rows on to the storer, and makes the reduction's stores itself."""

    has_small_output = True

    def __init__(self, stage: MinMaxReduction, producer: StageEmitter) -> None:
        if not isinstance(producer, FilterBankEmitter):
            raise NoPlanError("a generated kernel reduces only the outputs of a filter bank")
        super().__init__(producer.output, producer.stores)
        self._stage = stage
        self._producer = producer

    @override
    def emit_rows(self, rows: BlockRows, plan: Plan, storer: Storer) -> None:
        """Each thread reduces its own outputs, and then one thread combines those of a row."""
        code = rows.code
        bank = self._producer.emit_input(rows, plan)
        code.reserve_shared(bank.end + plan.rows * bank.threads_per_row)

        def get_partial(row: Index, column: Index | int) -> str:
            return f"tile[{row + column * plan.rows + bank.end}]"

        def combine_values(values: Sequence[str]) -> str:
            template = OPERATIONS[self._stage.operation].cuda
            return reduce(
                lambda a, b: code.define_variable(template.format(a, b)),
                map(code.define_variable, values),
            )

        for row, column, outputs in bank.iterate_outputs(storer):
            opened = rows.open_row(row)
            write = storer.open_row(row)
            terms = []
            for index, value in outputs:
                write(index, value)
                terms.append(
                    str(map_element(opened, self._stage.values, self.output, index, value).re)
                )
            code.add_line(f"{get_partial(row, column)} = {combine_values(terms)};")
        code.add_barrier()
        result = make_storer(
            rows, self._stage.stores, FftOperand(self.output.axis, 1, ElementFormat.REAL), True
        )
        with (
            code.open_loop(code.thread, plan.rows, code.threads, unroll=1) as row,
            code.open_if(result.has_row(row)),
        ):
            total = combine_values(
                [get_partial(row, column) for column in range(bank.threads_per_row)]
            )
            result.open_row(row)(to_index(0), Complex.from_real(code.wrap_real(total)))
