"""Arrays in GPU memory."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


class DeviceArray:
    """An array in GPU memory that `torch.as_tensor` and `cupy.asarray` accept."""

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], content: NDArray[Any] | None = None
    ) -> None:
        from fftconvert_plugins.runtime.driver import DeviceBuffer

        self.shape = shape
        self.dtype = dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.buffer = (
            DeviceBuffer(self.nbytes) if content is None else DeviceBuffer.from_array(content)
        )

    @staticmethod
    def from_numpy(array: NDArray[Any]) -> DeviceArray:
        return DeviceArray(array.shape, array.dtype, array)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self.buffer.pointer, False
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data}

    def reshape(self, shape: tuple[int, ...]) -> DeviceArray:
        """Return a view of the same memory with another `shape`."""
        view = copy.copy(self)
        view.shape = shape
        return view

    def numpy(self) -> NDArray[Any]:
        return self.buffer.copy_to_host(self.shape, self.dtype)


def copy_to_host(array: DeviceArray | NDArray[Any]) -> NDArray[Any]:
    return array.numpy() if isinstance(array, DeviceArray) else array


def get_address(array: DeviceArray | NDArray[Any]) -> int:
    return array.buffer.pointer if isinstance(array, DeviceArray) else array.ctypes.data
