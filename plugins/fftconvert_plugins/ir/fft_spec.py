"""A transform along one axis, and the part of that axis that memory stores."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class FftKind(enum.IntEnum):
    C2C = 0
    R2C = 1
    C2R = 2


class ElementFormat(enum.Enum):
    """What one complex value of the FFT core holds."""

    COMPLEX = enum.auto()
    REAL = enum.auto()
    PACKED = enum.auto()
    """Two consecutive real samples."""


@dataclass(frozen=True)
class StoredRange:
    """Of `length` elements, memory stores the first `head` and the last `tail`."""

    length: int
    head: int
    tail: int = 0

    @property
    def count(self) -> int:
        return self.head + self.tail


@dataclass(frozen=True)
class Fft1dSpec:
    kind: FftKind
    length: int
    inverse: bool = False
    """An inverse R2C is the conjugate of the forward one."""
    is_round_trip: bool = False
    """Whether a filter and the inverse transform follow in the same pass."""

    @property
    def sign(self) -> int:
        return 1 if self.kind is FftKind.C2R or (self.kind is FftKind.C2C and self.inverse) else -1

    @property
    def is_packed(self) -> bool:
        return self.kind is not FftKind.C2C and self.length % 2 == 0

    @property
    def point_count(self) -> int:
        """The length of the complex transform that computes it."""
        return self.length // 2 if self.is_packed else self.length

    @property
    def bin_count(self) -> int:
        return self.length if self.kind is FftKind.C2C else self.length // 2 + 1

    @property
    def signal_format(self) -> ElementFormat:
        if self.kind is FftKind.C2C:
            return ElementFormat.COMPLEX
        return ElementFormat.PACKED if self.is_packed else ElementFormat.REAL

    @property
    def input_count(self) -> int:
        return self.bin_count if self.kind is FftKind.C2R else self.point_count

    @property
    def output_count(self) -> int:
        is_one_sided = self.kind is FftKind.R2C and not self.is_round_trip
        return self.bin_count if is_one_sided else self.point_count

    @property
    def chirp_extents(self) -> tuple[int, int]:
        """The numbers of inputs and outputs that Bluestein's convolution must cover."""
        return min(self.input_count, self.point_count), min(self.output_count, self.point_count)
