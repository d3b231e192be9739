"""What a value of the offline model becomes in the streaming model."""

from collections.abc import Callable
from dataclasses import dataclass

from ...graph.ir import Node, Value
from ..errors import UnsupportedNodeError
from .layout import Layout


class NotStreamableError(UnsupportedNodeError):
    def __init__(
        self, node: Node, reason: str, hint: str = "make it causal, or move it out of the model"
    ) -> None:
        super().__init__(node, f"cannot be streamed: it {reason}", hint)


class ChunkSizeError(Exception):
    """A stride does not divide the elements of one step. A chunk `factor` times longer fits."""

    def __init__(self, node: Node, factor: int) -> None:
        self.node = node
        self.factor = factor


@dataclass(frozen=True)
class Static:
    """A value with no time axis: a constant, another input, or a function of the clip's start."""

    value: Value
    ready_step: int = 0
    """The first step in which `value` is valid."""


@dataclass(frozen=True)
class Stream:
    """A value that grows by `count` elements along time in each step."""

    layout: Layout
    count: int
    delay: int
    """Step k can compute the elements before index `(k + 1) * count - delay`. Padding at the start
    makes it negative."""
    read: Callable[[int, int], Value]
    """`read(start, length)` emits, for step k, the elements from index `k * count + start`. Those
    at negative indices are unspecified."""
    get_ready_step: Callable[[int], int] = lambda index: 0
    """The first step in which the elements from an index on are valid. It can exceed 0 because
    reflected padding depends on later elements."""
    is_zero_padded: bool = False
    """Whether the elements at negative indices are zero."""
    depth: int = 0
    """The number of nested calls that `read` makes."""


@dataclass(frozen=True)
class Positional:
    """A function of the time index alone, such as a window envelope or a Range."""

    axis: int
    evaluate: Callable[[Value], Value]
    """Emits the elements at an int64 vector of time indices. The result has the offline rank, but
    may have extent 1 on any axis along which it is constant."""
    period: int | None = 1
    """None if it is not periodic."""
    transient: int = 0
    """The index from which it is periodic."""
    combine: Callable[[Callable[["Positional"], Value]], Value] | None = None
    """If it is an element-wise result, emits it from a function that emits its operands."""

    @property
    def is_constant(self) -> bool:
        return (self.period, self.transient) == (1, 0)


type Rewritten = Static | Stream | Positional
