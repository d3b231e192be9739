"""The inputs that a model declares."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from .dtypes import INDEX_DTYPES
from .protos import DeclaredShape, format_shape, read_type

type StaticShape = tuple[int, ...]

WIDER_INPUT_DTYPES: dict[int, int] = {
    TensorProto.INT16: TensorProto.INT32,
    TensorProto.UINT16: TensorProto.INT32,
    TensorProto.UINT32: TensorProto.INT64,
}
"""For each integer type that TensorRT lacks, the type that a converted model takes instead."""


@dataclass(frozen=True)
class InputSpec:
    """The declaration of a graph input that has no default value."""

    name: str
    dtype: int
    shape: DeclaredShape | None

    @property
    def is_static(self) -> bool:
        return self.shape is not None and all(isinstance(dim, int) for dim in self.shape)

    @property
    def extents(self) -> StaticShape:
        """The static extents, which for a static input are its whole shape."""
        return tuple(dim for dim in self.shape or () if isinstance(dim, int))

    def is_compatible_shape(self, extents: StaticShape) -> bool:
        """Whether the declared shape permits the shape `extents`."""
        if self.shape is None:
            return True
        pairs = zip(self.shape, extents, strict=False)
        is_equal = all(dim == extent for dim, extent in pairs if isinstance(dim, int))
        return is_equal and len(self.shape) == len(extents)

    def is_value_list(self, entries: StaticShape) -> bool:
        """Whether the flag `entries` are the values of a small integer input, as in trtexec."""
        is_small = self.dtype in INDEX_DTYPES and self.is_static and len(self.shape or ()) < 2
        return (
            is_small
            and not self.is_compatible_shape(entries)
            and math.prod(self.extents) == len(entries)
        )

    def __str__(self) -> str:
        return f"'{self.name}' {format_shape(self.shape or ())}"


def get_input_specs(model: onnx.ModelProto) -> list[InputSpec]:
    defaults = {tensor.name for tensor in model.graph.initializer}
    return [
        InputSpec(v.name, *read_type(v.type)) for v in model.graph.input if v.name not in defaults
    ]


def filter_input_shapes(
    model: onnx.ModelProto, entries: Mapping[str, StaticShape]
) -> dict[str, StaticShape]:
    """Return the `entries` that are the shape of a required input, as opposed to its values."""
    specs = (spec for spec in get_input_specs(model) if spec.name in entries)
    return {
        spec.name: entries[spec.name]
        for spec in specs
        if spec.is_compatible_shape(entries[spec.name])
    }


def widen_feeds(model: onnx.ModelProto, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Return `feeds`, with a cast for each array that `model` declares with its wider type."""
    widened = dict(feeds)
    for value in (*model.graph.input, *model.graph.value_info):
        if isinstance(array := feeds.get(value.name), np.ndarray) and array.dtype.kind in "iu":
            dtype = value.type.tensor_type.elem_type
            if WIDER_INPUT_DTYPES.get(helper.np_dtype_to_tensor_dtype(array.dtype)) == dtype:
                widened[value.name] = array.astype(helper.tensor_dtype_to_np_dtype(dtype))
    return widened
