"""The shapes of an offline model's inputs, in terms of the time axis and the batch axis."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...errors import UsageError
from ...graph.dims import Dim, Shape
from ...graph.inputs import InputSpec
from .layout import ROWS, STEPS


@dataclass(frozen=True)
class Signature:
    axes: dict[str, int]
    """The time axis of each streamed input."""
    shapes: dict[str, Shape]
    """The shape of each input, with STEPS for the time axis and ROWS for the batch axis."""
    batch: int | str
    """The batch size as the streaming model declares it."""

    @property
    def has_rows(self) -> bool:
        return any(ROWS in self.shapes[name] for name in self.axes)

    def get_shapes(self, length: Dim) -> dict[str, Shape]:
        return {
            name: tuple(length if dim == STEPS else dim for dim in extents)
            for name, extents in self.shapes.items()
        }

    def declare_shape(self, extents: Shape) -> list[int | str | None]:
        return [d if isinstance(d, int) else self.batch if d == ROWS else None for d in extents]

    def list_candidates(self) -> list[Signature]:
        """A static batch whose rows are not independent, such as stereo, is a single stream."""
        if isinstance(self.batch, str) or not self.has_rows:
            return [self]
        shapes = {
            name: tuple(self.batch if dim == ROWS else dim for dim in extents)
            for name, extents in self.shapes.items()
        }
        return [self, replace(self, shapes=shapes)]


def make_signature(
    inputs: list[InputSpec], axes: Mapping[str, int], shapes: Mapping[str, tuple[int, ...]]
) -> Signature:
    """`shapes` fix the dynamic extents of the inputs that they name, other than time.

    The batch axis is an input's first dynamic axis other than time, or else its axis 0.
    """
    result: dict[str, Shape] = {}
    batch: int | str | None = None
    for spec in sorted(inputs, key=lambda spec: spec.name not in axes):
        extents = list(shapes.get(spec.name) or spec.shape or ())
        time_axis = axes.get(spec.name)
        dynamic = [
            i for i, dim in enumerate(extents) if i != time_axis and not isinstance(dim, int)
        ]
        if len(dynamic) > 1 or (spec.shape is None and spec.name not in shapes):
            raise UsageError(
                f"The input {spec} has dynamic axes other than time and batch; if one is time, "
                "name it with --axis, and otherwise fix them with --shapes."
            )
        row_axis = dynamic[0] if dynamic else None
        size = (extents[row_axis] or "batch") if row_axis is not None else None
        if row_axis is None and time_axis != 0 and extents and extents[0] != 1:
            is_first = batch is None and time_axis is not None
            row_axis = 0 if is_first or extents[0] == batch else None
            size = extents[0] if is_first else batch
        batch = batch or size or 1
        if dynamic and not isinstance(batch, str):
            raise UsageError(
                f"The input {spec} is dynamic, so the streamed inputs' batch must be too."
            )
        if time_axis is not None and row_axis is None and batch != 1:
            raise UsageError(f"The input {spec} lacks the batch axis of the other streamed inputs.")
        result[spec.name] = tuple(
            STEPS if i == time_axis else ROWS if i == row_axis else int(dim or 0)
            for i, dim in enumerate(extents)
        )
    return Signature(dict(axes), result, batch or 1)
