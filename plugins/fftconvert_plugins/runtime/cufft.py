"""cuFFT plans. The library is opened only by nodes that need it."""

from __future__ import annotations

import ctypes
from collections import OrderedDict
from functools import cache

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from ..errors import CudaError
from .driver import is_capturing, relax_capture_mode, release_with_owner

MAX_CACHED_PLANS = 16
_INT64 = ctypes.c_longlong
_POINTER = ctypes.c_void_p


@cache
def load_cufft() -> ctypes.CDLL:
    """Once this has run, code that opens cuFFT by its bare name finds pip's copy too."""
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("cufft").abs_path)
    except DynamicLibNotFoundError as error:
        raise CudaError("cuFFT is not installed; install fftconvert[plugins]") from error


def _call_cufft(name: str, *arguments: object) -> None:
    if status := getattr(load_cufft(), name)(*arguments):
        raise CudaError(f"{name} failed with status {status}")


class CufftPlan:
    """Owns its work area, whose size is known only on a GPU and is not monotonic in the length."""

    def __init__(self, cufft_type: int, batch: int, lengths: tuple[int, ...]) -> None:
        self._handle = ctypes.c_int()
        rank = len(lengths)
        dense = None, _INT64(1), _INT64(0)
        size = ctypes.byref(ctypes.c_size_t())
        with relax_capture_mode():
            _call_cufft("cufftCreate", ctypes.byref(self._handle))
            release_with_owner(self, load_cufft().cufftDestroy, self._handle)
            shape = rank, (_INT64 * rank)(*lengths), *dense, *dense
            _call_cufft(
                "cufftMakePlanMany64", self._handle, *shape, cufft_type, _INT64(batch), size
            )

    def execute(self, source: int, target: int, direction: int, stream: int) -> None:
        _call_cufft("cufftSetStream", self._handle, _POINTER(stream))
        _call_cufft("cufftXtExec", self._handle, _POINTER(source), _POINTER(target), direction)


type PlanKey = tuple[int, int, tuple[int, ...]]
"""The arguments of CufftPlan."""


class CufftPlanCache:
    """An execution context's most recently used plans, and all that a captured graph uses."""

    def __init__(self) -> None:
        self._recent: OrderedDict[PlanKey, CufftPlan] = OrderedDict()
        self._captured: dict[PlanKey, CufftPlan] = {}

    def get_plan(self, key: PlanKey) -> CufftPlan:
        self._recent[key] = self._recent.get(key) or self._captured.get(key) or CufftPlan(*key)
        self._recent.move_to_end(key)
        if len(self._recent) > MAX_CACHED_PLANS:
            self._recent.popitem(last=False)
        return self._recent[key]

    def get_plan_for_stream(self, key: PlanKey, stream: int) -> CufftPlan:
        plan = self.get_plan(key)
        if is_capturing(stream):
            self._captured[key] = plan
        return plan
