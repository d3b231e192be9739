"""Where the rows of a batch lie in a tensor, found by comparing its shapes at two batch sizes."""

import math
from dataclasses import dataclass

from ...graph.dims import Shape, to_static_shape

type Pair[Item] = tuple[Item, Item]
"""One item for each of the two batch sizes."""


class RowsMixedError(Exception):
    """A row's result may depend on another row, on its index in the batch, or on the batch size."""


@dataclass(frozen=True)
class RowLayout:
    """Index `i` on `axis` belongs to the row `i // step % batch_size`."""

    axis: int
    step: int = 1

    def get_stride(self, shape: Shape) -> int:
        """Return the number of elements from one row to the next."""
        return self.step * _count_inner_elements(shape, self.axis)


def require(condition: object) -> None:
    if not condition:
        raise RowsMixedError


def _count_inner_elements(shape: Shape, axis: int) -> int:
    if (extents := to_static_shape(shape[axis + 1 :])) is None:
        raise RowsMixedError
    return math.prod(extents)


def find_batch_axis(shapes: Pair[Shape], batch_sizes: Pair[int]) -> RowLayout | None:
    """Return the axis that is proportional to the batch size, or None if no extent changes.

    The result's `step` assumes that each row is one contiguous block on that axis.
    """
    require(len(shapes[0]) == len(shapes[1]))
    changed = [
        (axis, small, large)
        for axis, (small, large) in enumerate(zip(*shapes, strict=True))
        if isinstance(small, int) and isinstance(large, int) and small != large
    ]
    if not changed:
        return None
    axis, small, large = changed[0]
    step = small // batch_sizes[0]
    require(len(changed) == 1 and (small, large) == (step * batch_sizes[0], step * batch_sizes[1]))
    return RowLayout(axis, step)


def make_strided_layout(block_layout: RowLayout, shape: Shape, stride: int) -> RowLayout:
    """Return the layout on the axis of `block_layout` whose rows lie `stride` elements apart."""
    step, remainder = divmod(stride, max(1, _count_inner_elements(shape, block_layout.axis)))
    require(step > 0 and not remainder and block_layout.step % step == 0)
    return RowLayout(block_layout.axis, step)
