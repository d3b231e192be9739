"""The element types of the tensors that kernels read and write. Arithmetic is always fp32."""

from __future__ import annotations

import enum

from ..errors import InvalidNodeError

FLOAT_TYPES = ("float32", "float16", "bfloat16")


class DType(enum.Enum):
    """Kernels may load INT32, as a real. INT64 tensors are used only for their shapes."""

    FLOAT32 = "float", 4, 0
    FLOAT16 = "half_t", 2, 1
    BFLOAT16 = "bfloat_t", 2, 7
    BOOL = "bool", 1, 4
    INT32 = "int", 4, 3
    INT64 = "long long", 8, 8

    def __init__(self, cuda_name: str, size: int, tensorrt_code: int) -> None:
        self.cuda_name = cuda_name
        self.size = size
        self.tensorrt_code = tensorrt_code

    @property
    def numpy_name(self) -> str:
        return self.name.lower()

    @staticmethod
    def from_name(name: str) -> DType:
        """Takes NumPy's name. TensorRT holds float64 as float32."""
        if (dtype := DType.__members__.get(name.upper().replace("FLOAT64", "FLOAT32"))) is None:
            raise InvalidNodeError(f"plugins do not support the type {name}")
        return dtype

    @staticmethod
    def from_code(code: int) -> DType:
        names = (dtype.name for dtype in DType if dtype.tensorrt_code == code)
        return DType.from_name(next(names, f"DataType({code})"))
