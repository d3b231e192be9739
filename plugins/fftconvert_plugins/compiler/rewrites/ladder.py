"""The few static lengths that are compiled to cover a range of dynamic ones."""

from __future__ import annotations

from ...symbolic.integers import Int, make_and, make_max, make_min, to_int
from ...symbolic.node import Expr

_MIN_LENGTH = 32
_MAX_RUNG_COUNT = 16
_SUBDIVISIONS = ((4, 5, 6), (4, 6), (4,))
"""The lengths in one octave, in quarters of its start, from the finest ladder to the coarsest."""


def list_ladder_lengths(smallest: int, largest: int) -> list[int]:
    """Returns ascending smooth lengths, so that each size in the range has one just above it."""
    for quarters in _SUBDIVISIONS:
        octaves = range(_MIN_LENGTH.bit_length() - 1, max(largest, _MIN_LENGTH).bit_length() + 1)
        candidates = [(count << octave) // 4 for octave in octaves for count in quarters]
        last = next(length for length in candidates if length >= largest)
        lengths = [length for length in candidates if smallest <= length <= last]
        if len(lengths) <= _MAX_RUNG_COUNT:
            break
    return lengths


def make_bounded_less(index: Int, count: Int, fewest: int, most: int) -> Expr:
    """Returns `index < count` for a count in a known range, which then folds for most indices."""
    return make_and(index < most, index < make_min(make_max(count, to_int(fewest)), to_int(most)))
