"""The GPU architectures that programs are compiled for, numbered as in sm_86."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from ..runtime.driver import get_current_device
from .planning.plan import PORTABLE_LIMITS, Limits

_CONSUMER_LIMITS = Limits(99 << 10, 100 << 10, 1536, 16)
_DATA_CENTER_LIMITS = Limits(227 << 10, 228 << 10, 2048, 32)
LIMITS = {
    75: PORTABLE_LIMITS,
    80: Limits(163 << 10, 164 << 10, 2048, 32),
    87: Limits(163 << 10, 164 << 10, 1536, 16),
    110: Limits(227 << 10, 228 << 10, 1536, 16),
    **dict.fromkeys((86, 89, 120, 121), _CONSUMER_LIMITS),
    **dict.fromkeys((90, 100, 103), _DATA_CENTER_LIMITS),
}
_JETSON_ARCHITECTURES = (87, 110)
"""These run only their own cubins, and their cubins run on no other architecture."""
RTX_ARCHITECTURES = (80, 86, 120)
"""Their cubins cover every GPU that an engine of TensorRT-RTX is portable to."""


def get_limits(architecture: int, *, ptx: bool) -> Limits:
    """PTX must run on every later architecture, and so gets the smallest of their limits."""
    smallest = PORTABLE_LIMITS if architecture < 80 else _CONSUMER_LIMITS
    return smallest if ptx else LIMITS.get(architecture, smallest)


def list_compatible_architectures(architecture: int, shared_bytes: int) -> tuple[int, ...]:
    """A cubin also runs on later minor versions that have `shared_bytes` of shared memory."""
    later = (
        other
        for other, limits in sorted(LIMITS.items())
        if architecture < other < architecture // 10 * 10 + 10
        and shared_bytes <= limits.shared_per_block
        and {architecture, other}.isdisjoint(_JETSON_ARCHITECTURES)
    )
    return (architecture, *later)


def select_architectures(
    requested: Sequence[int], *, include_current: bool = True
) -> tuple[int, ...]:
    architectures = set(requested)
    if include_current:
        with contextlib.suppress(RuntimeError, OSError):  # TensorRT-RTX builds without a GPU.
            architectures.add(get_current_device().architecture)
    return tuple(sorted(architectures))
