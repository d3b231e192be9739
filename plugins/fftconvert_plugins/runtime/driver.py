"""The few CUDA driver calls that the plugins and the checks need."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from ..errors import CudaError


def unwrap_result(result: tuple[Any, ...]) -> Any:
    """Returns the value in a cuda-bindings `result`, or raises CudaError for its status."""
    if result[0]:
        raise CudaError(f"CUDA failed with {result[0].name}")
    return result[1] if len(result) > 1 else None


@dataclass(frozen=True)
class Device:
    ordinal: int
    context: int
    name: str
    architecture: int
    processor_count: int
    driver_version: int

    @contextmanager
    def make_current(self) -> Iterator[None]:
        """Pushes this device's context for the duration of the block."""
        unwrap_result(driver.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()


def _describe_device(device: Any, context: Any) -> Device:
    def get_attribute(name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(unwrap_result(driver.cuDeviceGetAttribute(attribute, device)))

    return Device(
        int(device),
        int(context),
        unwrap_result(driver.cuDeviceGetName(256, device)).split(b"\0")[0].decode(),
        10 * get_attribute("COMPUTE_CAPABILITY_MAJOR") + get_attribute("COMPUTE_CAPABILITY_MINOR"),
        get_attribute("MULTIPROCESSOR_COUNT"),
        unwrap_result(driver.cuDriverGetVersion()),
    )


def count_devices() -> int:
    unwrap_result(driver.cuInit(0))
    return int(unwrap_result(driver.cuDeviceGetCount()))


@cache
def get_device(ordinal: int) -> Device:
    """Uses the primary context, as the CUDA runtime, PyTorch and CuPy do."""
    unwrap_result(driver.cuInit(0))
    device = unwrap_result(driver.cuDeviceGet(ordinal))
    return _describe_device(device, unwrap_result(driver.cuDevicePrimaryCtxRetain(device)))


def get_current_device() -> Device:
    """As in the CUDA runtime, a thread that has no current context gets device 0."""
    unwrap_result(driver.cuInit(0))
    if int(context := unwrap_result(driver.cuCtxGetCurrent())):
        return _describe_device(unwrap_result(driver.cuCtxGetDevice()), context)
    device = get_device(0)
    unwrap_result(driver.cuCtxSetCurrent(device.context))
    return device


@contextmanager
def relax_capture_mode() -> Iterator[None]:
    """Lets this thread allocate and free memory without invalidating any graph capture."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = unwrap_result(driver.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(previous)


def release_with_owner(owner: object, release: Callable[[Any], object], handle: Any) -> None:
    """Calls `release(handle)` in the current context when `owner` is collected, on any thread."""
    context = unwrap_result(driver.cuCtxGetCurrent())

    def free_handle() -> None:
        if not driver.cuCtxPushCurrent(context)[0]:
            with relax_capture_mode():
                release(handle)
            driver.cuCtxPopCurrent()

    weakref.finalize(owner, free_handle).atexit = False


class DeviceBuffer:
    """Memory on the device that is current when the buffer is created."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._device = get_current_device()
        with relax_capture_mode():
            self.pointer = int(unwrap_result(driver.cuMemAlloc(max(nbytes, 1))))
        release_with_owner(self, driver.cuMemFree, self.pointer)

    @classmethod
    def from_array(cls, array: NDArray[Any]) -> DeviceBuffer:
        array = np.ascontiguousarray(array)
        buffer = cls(array.nbytes)
        with relax_capture_mode(), open_stream() as stream:
            unwrap_result(
                driver.cuMemcpyHtoDAsync(buffer.pointer, array.ctypes.data, array.nbytes, stream)
            )
            synchronize(stream)
        return buffer

    def copy_to_host(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        array = np.empty(shape, dtype)
        with self._device.make_current():
            unwrap_result(driver.cuMemcpyDtoH(array.ctypes.data, self.pointer, array.nbytes))
        return array


def get_pointer_device(pointer: int) -> int:
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(unwrap_result(driver.cuPointerGetAttribute(attribute, pointer)))


def _create_stream() -> int:
    return int(unwrap_result(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))


@contextmanager
def open_stream() -> Iterator[int]:
    stream = _create_stream()
    try:
        yield stream
    finally:
        driver.cuStreamDestroy(stream)


@cache
def get_shared_stream(device: Device) -> int:
    """For timed work, since graphs run slower once a process has launched on many streams."""
    with device.make_current():
        return _create_stream()


def is_capturing(stream: int) -> bool:
    return bool(unwrap_result(driver.cuStreamIsCapturing(stream)))


def synchronize(stream: int | None = None) -> None:
    """Waits for `stream`, or for the whole context if it is None."""
    unwrap_result(
        driver.cuCtxSynchronize() if stream is None else driver.cuStreamSynchronize(stream)
    )
