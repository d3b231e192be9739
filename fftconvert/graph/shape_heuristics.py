"""Guesses the extents of dynamic axes from an input's name, dtype and other axes."""

import enum
import re
from collections.abc import Mapping

import onnx

from .dtypes import FLOAT_DTYPES, INDEX_DTYPES
from .inputs import InputSpec, StaticShape
from .protos import DeclaredShape

_MAX_CHANNEL_COUNT = 8
_STATE = re.compile(r"state|hidden|cell|(^|[^a-z])[hc](n|in)?($|[^a-z])", re.IGNORECASE)
_NOT_AUDIO = re.compile(rf"{_STATE.pattern}|cache|past|mask|token|duration|f0|pitch", re.IGNORECASE)


class _AxisKind(enum.Enum):
    """What a dynamic axis probably counts. The value is a likely minimum, optimum and maximum."""

    BATCH = 1, 1, 8
    SAMPLES = 4000, 16000, 160000
    TOKENS = 8, 64, 512
    OTHER = 32, 64, 256


def _get_assumed_shape(spec: InputSpec) -> DeclaredShape:
    """An input of unknown rank is assumed to have two dynamic axes."""
    return (None, None) if spec.shape is None else spec.shape


def _is_audio(spec: InputSpec, axis: int) -> bool:
    """Whether `axis` holds float or int16 samples, beside at most a batch axis and channel axes."""
    other_dims = (dim for i, dim in enumerate(spec.shape or ()) if i not in (0, axis))
    return (
        (spec.dtype in FLOAT_DTYPES or spec.dtype == onnx.TensorProto.INT16)
        and not _NOT_AUDIO.search(spec.name)
        and all(isinstance(dim, int) and dim <= _MAX_CHANNEL_COUNT for dim in other_dims)
    )


def _classify_axis(spec: InputSpec, axis: int, inputs: list[InputSpec]) -> _AxisKind:
    shape = _get_assumed_shape(spec)
    dim = shape[axis]
    batch_dims = {other.shape[0] for other in inputs if other.shape and len(other.shape) > 1}
    # An integer vector holds one length for each row of a batched input, if there is one.
    is_leading = axis == 0 and (len(shape) > 1 or (spec.dtype in INDEX_DTYPES and bool(batch_dims)))
    # A recurrent state has the shape [layers, batch, features].
    is_state = len(shape) == 3 and isinstance(shape[0], int) and _STATE.search(spec.name)
    if is_leading or (is_state and axis == 1) or dim in batch_dims - {None}:
        return _AxisKind.BATCH
    # Axes with the same name get the same kind, so that a mask matches its audio or its tokens.
    linked_axes = [(spec, axis)]
    if isinstance(dim, str):
        linked_axes = [
            (o, i) for o in inputs for i, name in enumerate(o.shape or ()) if name == dim
        ]
    if any(_is_audio(*pair) for pair in linked_axes):
        return _AxisKind.SAMPLES
    has_tokens = any(other.dtype in INDEX_DTYPES for other, _ in linked_axes)
    return _AxisKind.TOKENS if has_tokens else _AxisKind.OTHER


def has_only_signals(inputs: list[InputSpec]) -> bool:
    """Whether no input holds tokens or has more than one dynamic axis after its first."""
    for spec in inputs:
        axes = [i for i, dim in enumerate(spec.shape or ()) if i and not isinstance(dim, int)]
        if len(axes) > 1 or any(_classify_axis(spec, i, inputs) is _AxisKind.TOKENS for i in axes):
            return False
    return True


def _fill_shapes(
    inputs: list[InputSpec], extents: Mapping[_AxisKind, int]
) -> dict[str, StaticShape]:
    return {
        spec.name: tuple(
            dim if isinstance(dim, int) else extents[_classify_axis(spec, axis, inputs)]
            for axis, dim in enumerate(_get_assumed_shape(spec))
        )
        for spec in inputs
    }


def guess_shapes(inputs: list[InputSpec], batch: int, size: int) -> dict[str, StaticShape]:
    """Return shapes with the extent `batch` on batch axes, and `size` on other dynamic axes."""
    return _fill_shapes(inputs, dict.fromkeys(_AxisKind, size) | {_AxisKind.BATCH: batch})


def guess_shape_range(inputs: list[InputSpec]) -> list[dict[str, StaticShape]]:
    """Return likely minimum, optimum and maximum shapes."""
    return [_fill_shapes(inputs, {kind: kind.value[i] for kind in _AxisKind}) for i in range(3)]
