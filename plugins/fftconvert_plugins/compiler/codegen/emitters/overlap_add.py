"""Emits the overlap-add after an inverse transform, without atomics, so that it is deterministic.

A block processes a run of frames, one tile at a time, and carries the unfinished overlap to the
next tile. It starts a few frames early, so each sample is summed by one thread in one order.
"""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, replace
from functools import reduce
from typing import override

from ....errors import NoPlanError
from ....ir.expr import RESULT
from ....ir.fft_spec import ElementFormat, Fft1dSpec
from ....ir.stages import OverlapAdd, map_expressions
from ....symbolic.indexing import count_points, delinearize_offset
from ....symbolic.integers import Coordinate, Int, ceil_divide, make_coordinate, make_min, to_int
from ....symbolic.node import Expr
from ....symbolic.substitution import Substitution
from ...planning.layout import count_io_threads
from ...planning.plan import AccessPattern, Plan, Workload
from ...planning.search import Plans
from ...scheduling.schedule import KernelCall
from ...signature import PROCESSOR_COUNT
from ..fft.accessors import Storer, Write, allocate_shared_rows, select_shared_pitch
from ..index import Condition, Index, join_and, negate_condition, select_index
from ..operands import map_results
from ..renderer import Renderer
from ..rows import BlockRows
from ..values import select_complex
from .base import StageEmitter

_MAX_RUN_PER_OVERLAP = 12
"""The longest run of frames, relative to the frames that two blocks both transform."""
_MAX_RUN_CANDIDATES = 10


@dataclass
class _FrameRows(BlockRows):
    """The rows of a tile are consecutive frames. A frame outside the clip loads frame 0."""

    _: KW_ONLY
    clip: dict[Expr, Int]
    frame: Int
    frame_count: Int
    first_frame: Index

    def is_outside_clip(self, row: Index) -> Condition:
        frame = self.first_frame + row
        return negate_condition(
            join_and(frame >= 0, frame < self.code.get_uniform(self.frame_count))
        )

    @override
    def locate_row(self, row: Index) -> dict[Expr, Int]:
        frame = select_index(self.is_outside_clip(row), 0, self.first_frame + row).narrow_bounds(
            0, math.inf
        )
        return self.clip | ({self.frame: self.code.to_symbolic(frame)} if self.frame.leaves else {})


def _select_tile_count(clip_count: Int, hop_count: Int, overlap: int, plan: Plan) -> Int:
    """Returns the tiles per block. Long runs repeat fewer frames, and short ones fill the GPU."""

    def estimate_cost(tile_count: int) -> Int:
        block_count = clip_count * ceil_divide(hop_count, tile_count * plan.rows - overlap)
        return tile_count * (2 * block_count + PROCESSOR_COUNT * plan.resident_blocks)

    start = overlap // plan.rows + 1
    stop = start + _MAX_RUN_PER_OVERLAP * overlap // plan.rows + 1
    candidates = range(start, stop, math.ceil((stop - start) / _MAX_RUN_CANDIDATES))
    # There is no argmin: encode cost * stop + count, take the minimum, and decode it by a modulo.
    return reduce(make_min, (estimate_cost(count) * stop + count for count in candidates)) % stop


class OverlapAddEmitter(StageEmitter):
    _spec: Fft1dSpec

    def __init__(self, stage: OverlapAdd, producer: StageEmitter) -> None:
        if producer.stores:
            raise NoPlanError("a generated kernel cannot store the frames of an overlap-add")
        super().__init__(producer.output, ())
        self.innermost_batch_axis = stage.frame_axis
        self._stage = stage
        self._producer = producer
        self._overlap = (self.output.length - 1) // stage.hop
        """The number of earlier frames that reach into a frame's first hop."""

    @override
    def adjust_workload(self, workload: Workload) -> Workload:
        self._spec = workload.spec
        carry_bytes = 4 * self._overlap * self._stage.hop
        return replace(
            workload,
            target=AccessPattern(0),
            extra_shared_bytes=workload.extra_shared_bytes + 2 * carry_bytes,
            extra_registers=16,
            overlap_rows=self._overlap,
            few_rows=False,  # A block always needs many frames.
        )

    @override
    def emit_rows(self, rows: BlockRows, plan: Plan, storer: Storer) -> None:
        """Writes the windowed frames."""
        self._producer.emit_rows(
            rows, plan, map_results(rows, storer, self._stage.values, self.output)
        )

    def _emit_sums(self, rows: _FrameRows, pitch: int, tile: Index) -> None:
        code = rows.code
        hop = self._stage.hop
        length = self.output.length
        carry_size = self._overlap * hop
        carry_start = code.shared_floats
        code.reserve_shared(carry_start + 2 * carry_size)
        old_carry, new_carry = (
            code.define_variable(f"tile + {(tile + i) % 2 * carry_size + carry_start}")
            for i in range(2)
        )
        sample_count = (rows.frame_count - 1) * hop + length
        sample = make_coordinate(self._stage.axis, sample_count)

        def sum_frames(offset: Index) -> tuple[str, Index]:
            row = code.define_index(offset // hop)
            column = code.define_index(offset % hop)
            carried = code.load_real(
                f"{old_carry} + {offset}", join_and(tile >= 1, offset < carry_size)
            )
            total = code.define_variable(str(carried), "float")
            with code.open_loop(0, self._overlap + 1, unroll=8) as lag:
                in_tile = join_and(
                    row - lag >= 0, row - lag < rows.unit_count, column + lag * hop < length
                )
                term = code.load_real(
                    f"tile + {row * pitch + column + lag * (hop - pitch)}", in_tile
                )
                code.add_line(f"{total} += {term};")
            return total, row

        with code.open_loop(code.thread, rows.unit_count * hop, code.threads, unroll=4) as offset:
            total, row = sum_frames(offset)
            position = code.define_index(rows.first_frame * hop + offset)
            is_complete = tile * rows.unit_count + row >= self._overlap
            with code.open_if(join_and(is_complete, position < code.get_uniform(sample_count))):
                # An envelope needs `sample // hop`, which is known here without a division.
                hop_index = code.to_symbolic((rows.first_frame + row).narrow_bounds(0, math.inf))
                bindings = {
                    sample: code.to_symbolic(position.narrow_bounds(0, math.inf)),
                    sample // hop: hop_index,
                }
                stores = map_expressions(self._stage.stores, Substitution(rows.clip | bindings))
                Renderer(code, {RESULT[0]: code.wrap_real(total)}).render_stores(stores)
        with code.open_if(tile + 1 < code.add_scalar("tiles")):
            with code.open_loop(code.thread, carry_size, code.threads, unroll=1) as offset:
                code.add_line(
                    f"{new_carry}[{offset}] = {sum_frames(offset + rows.unit_count * hop)[0]};"
                )
            code.add_barrier()

    @override
    def finish_kernel(self, rows: BlockRows, plans: Plans, target: AccessPattern) -> KernelCall:
        code = rows.code
        (plan,) = plans
        overlap = self._overlap
        clips = [c for c in rows.batch if c.name != self._stage.frame_axis]
        frame = next((c for c in rows.batch if c not in clips), to_int(0))
        frame_count = frame.extent if isinstance(frame, Coordinate) else to_int(1)
        tiles = code.add_scalar("tiles")
        runs = code.add_scalar("runs")
        clip = delinearize_offset(code.to_symbolic(code.block // runs), clips)
        run = code.define_index(code.block % runs)
        # The frames are real even if they derive from a complex result, as in an inverse MDCT.
        frame_format = ElementFormat.PACKED if self._spec.is_packed else ElementFormat.REAL
        frame_layout = (
            self.output.length,
            frame_format,
            count_io_threads(self._spec, plan.radices)[1],
        )
        with code.open_loop(0, tiles, unroll=1) as tile:
            code.invalidate_tables()
            first_frame = code.define_index(
                run * (tiles * plan.rows - overlap) + tile * plan.rows - overlap
            )
            frames = _FrameRows(
                code,
                rows.batch,
                plan.rows,
                clip=clip,
                frame=frame,
                frame_count=frame_count,
                first_frame=replace(first_frame, low=-overlap),
            )
            shared = allocate_shared_rows(code, plan, *frame_layout).make_storer()

            def open_frame(row: Index) -> Write:
                write = shared.open_row(row)
                is_outside = frames.is_outside_clip(row)
                if not isinstance(is_outside, bool):
                    is_outside = code.define_variable(is_outside)
                return lambda index, value: write(
                    index, select_complex(is_outside, code.zero, value)
                )

            self.emit_rows(frames, plan, Storer(open_frame, is_shared=True))
            self._emit_sums(frames, select_shared_pitch(plan, *frame_layout), tile)
        tile_count = _select_tile_count(count_points(clips), frame_count + overlap, overlap, plan)
        run_count = ceil_divide(frame_count + overlap, tile_count * plan.rows - overlap)
        return code.build_call(
            count_points(clips) * run_count, plans, tiles=tile_count, runs=run_count
        )
