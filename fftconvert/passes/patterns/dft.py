"""Matches DFT nodes, and merges consecutive ones that transform different axes of one tensor."""

from dataclasses import replace

from fftconvert_plugins.ir.fft_spec import FftKind

from ...graph.dims import Dim, Shape, multiply_dims
from ...graph.dtypes import FLOAT_DTYPES
from ...graph.ir import Node, Value, get_dtype, get_known_shape, get_shape
from ...graph.labeled_value import PART, LabeledValue
from ...graph.node_parameters import get_dft_axis, get_dft_length
from ...graph.scale import ONE, Scale
from ..errors import UnsupportedNodeError
from ..matches import DftSpec, TransformMatch
from .cursor import Cursor
from .operands import get_uniform_value, get_zero_padding
from .registry import MatchRegistry

MAX_LENGTH = 1 << 24
_MAX_AXES = 3


def require_shape(node: Node, value: Value) -> Shape:
    """Return the shape of the input `value`, or reject `node` if it is unknown or not a float."""
    if (extents := get_shape(value)) is None:
        reason = f"reads '{value.name}', whose rank is unknown"
        raise UnsupportedNodeError(node, reason, "declare its shape in the model")
    if get_dtype(value) not in FLOAT_DTYPES:
        reason = f"reads '{value.name}', which is not floating point"
        raise UnsupportedNodeError(node, reason, "cast it first")
    return extents


def require_size(node: Node, parameter: str, size: Dim | None) -> Dim:
    """Return `size`, or reject `node` if that `parameter` is missing or out of range."""
    if size is None or (isinstance(size, int) and size < 1):
        reason = f"has a {parameter} {'that is not one integer' if size is None else f'of {size}'}"
        raise UnsupportedNodeError(node, reason, "it must be at least 1")
    if isinstance(size, int) and size > MAX_LENGTH:
        hint = f"it may be no longer than {MAX_LENGTH}"
        raise UnsupportedNodeError(node, f"has a {parameter} of {size}", hint)
    return size


def require_part_count(node: Node) -> int:
    """Return 1 for a real signal and 2 for a complex one, or reject `node`."""
    last_extent = get_known_shape(node.inputs[0])[-1]
    stored_shape = node.scope.get_stored_info(node.inputs[0]).shape or [None]
    part_count = last_extent if isinstance(last_extent, int) else stored_shape[-1]
    if part_count not in (1, 2):
        hint = "give the signal a fixed last axis of 1 (real) or 2 (complex)"
        raise UnsupportedNodeError(node, f"has a last axis of {part_count or 'unknown size'}", hint)
    return 1 if part_count == 1 else 2


def _require_axis_and_length(node: Node) -> tuple[int, Dim]:
    extents = require_shape(node, node.inputs[0])
    if not isinstance(axis := get_dft_axis(node), int):
        reason = "has an axis known only at run time"
        raise UnsupportedNodeError(node, reason, "export it with a constant axis")
    if not -len(extents) <= axis < len(extents) - 1 or axis == -1:
        reason = f"has axis {axis} on an input of rank {len(extents)}"
        raise UnsupportedNodeError(node, reason, "the last axis holds the complex parts")
    if extents[axis] == 0:
        reason = f"transforms an empty axis ({axis})"
        raise UnsupportedNodeError(node, reason, "give it at least one sample")
    return axis % len(extents), require_size(node, "length", get_dft_length(node, extents[axis]))


def _get_inverse_and_onesided(node: Node) -> tuple[bool, bool]:
    return bool(node.attrs.get("inverse")), bool(node.attrs.get("onesided"))


def _get_normalization(is_inverse: bool, length: Dim) -> Scale:
    return Scale.from_extent(length) ** -1 if is_inverse else ONE


def _match_real_input(cursor: Cursor) -> Cursor | None:
    """Return a cursor at the real signal, if `cursor` is at that signal with a zero part added."""
    node = cursor.get_producer("Concat", "Pad")
    if node is None or not cursor.tensor.has_value_shape or get_shape(node.inputs[0]) is None:
        return None
    real = cursor.tensor.replace_value(node.inputs[0])
    if node.op == "Pad":
        is_real = get_zero_padding(node, cursor.tensor) == {PART: (0, 1)}
    else:
        is_real = (
            len(node.inputs) == 2
            and real.get_extent(PART) == 1
            and get_uniform_value(node.inputs[1]) == 0
        )
    cursor = cursor.move_to(real.relabel_axes({PART: None}), [node])
    return cursor.extend_backward() if is_real else None


def _merge_next_dft(spec: DftSpec, cursor: Cursor) -> tuple[DftSpec, Cursor] | None:
    """Return `spec` with the axis of the DFT node after `cursor`, and the cursor after it."""
    node = cursor.get_consumer("DFT")
    labels = cursor.tensor.labels
    if not node or node.inputs[0] is not cursor.value or labels[-1] != PART or cursor.tensor.crop:
        return None
    axis, length = _require_axis_and_length(node)
    is_inverse, is_onesided = _get_inverse_and_onesided(node)
    if (label := labels[axis]) is None or label in spec.axes or is_inverse != spec.inverse:
        return None
    may_become_c2r = is_inverse and spec.kind is FftKind.C2C
    if len(spec.axes) == _MAX_AXES or (is_onesided and not may_become_c2r):
        return None
    cursor = cursor.move_to_output(node, _get_normalization(is_inverse, length))
    if not is_onesided:
        return replace(spec, axes=(label, *spec.axes), lengths=(length, *spec.lengths)), cursor
    spec = replace(
        spec, kind=FftKind.C2R, axes=(*spec.axes, label), lengths=(*spec.lengths, length)
    )
    return spec, cursor.move_to(cursor.tensor.relabel_axes({PART: None}))


def _sort_axes(spec: DftSpec, source: LabeledValue) -> DftSpec:
    """Sort the axes into the order of `source`, which saves a Transpose. A real axis stays last."""
    pairs = list(zip(spec.axes, spec.lengths, strict=True))
    complex_count = len(pairs) if spec.kind is FftKind.C2C else len(pairs) - 1
    order = [*source.order, *spec.axes]
    pairs[:complex_count] = sorted(pairs[:complex_count], key=lambda pair: order.index(pair[0]))
    axes, lengths = zip(*pairs, strict=True)
    return replace(spec, axes=axes, lengths=lengths)


def _complete_match(node: Node, spec: DftSpec, before: Cursor, after: Cursor) -> TransformMatch:
    after = after.extend_forward()
    while merged := _merge_next_dft(spec, after):
        spec = merged[0]
        after = merged[1].extend_forward()
    spec = replace(_sort_axes(spec, before.tensor), scale=before.scale * after.scale)
    return TransformMatch(
        spec, node, (before.tensor,), (after.tensor,), (*before.nodes, *after.nodes)
    )


def match_dft(node: Node, registry: MatchRegistry) -> TransformMatch:
    axis, length = _require_axis_and_length(node)
    is_inverse, is_onesided = _get_inverse_and_onesided(node)
    part_count = require_part_count(node)
    extents = get_known_shape(node.inputs[0])[:-1]
    labels = range(len(extents))
    source = LabeledValue(
        node.inputs[0], (*labels, PART if part_count == 2 else None), (*extents, part_count)
    )
    before = Cursor(registry, source).extend_backward()
    if is_inverse and is_onesided:
        kind = FftKind.C2R
    elif real_input := (before if part_count == 1 else _match_real_input(before)):
        kind = FftKind.R2C
        before = real_input
    else:
        kind = FftKind.C2C
    result = LabeledValue.from_labels(
        node.outputs[0], (*labels, None if kind is FftKind.C2R else PART)
    )
    if kind is FftKind.C2C and is_onesided:
        result = replace(result, crop={axis: (0, length // 2 + 1)})
    spec = DftSpec(
        kind, (axis,), (length,), is_inverse, is_twosided=kind is FftKind.R2C and not is_onesided
    )
    after = Cursor(registry, result, (node,), _get_normalization(is_inverse, length))
    return _complete_match(node, spec, before, after)


def match_contrib_dft(node: Node, registry: MatchRegistry) -> TransformMatch:
    """Match com.microsoft's Rfft or Irfft, whose real tensor has no last axis of 1."""
    is_inverse = node.op == "Irfft"
    axis_count = node.attrs.get("signal_ndim", 1)
    real = range(len(require_shape(node, node.inputs[0])) - is_inverse)
    is_default = node.attrs.get("onesided", 1) and not node.attrs.get("normalized")
    if not is_default or axis_count not in range(1, min(len(real), _MAX_AXES) + 1):
        reason = f"has attributes outside its schema: {dict(node.attrs)}"
        raise UnsupportedNodeError(node, reason, "use signal_ndim 1 to 3, onesided=1, normalized=0")
    source = LabeledValue.from_labels(node.inputs[0], (*real, PART) if is_inverse else real)
    result = LabeledValue.from_labels(node.outputs[0], real if is_inverse else (*real, PART))
    real_shape = (result if is_inverse else source).shape
    lengths = tuple(require_size(node, "length", extent) for extent in real_shape[-axis_count:])
    kind = FftKind.C2R if is_inverse else FftKind.R2C
    spec = DftSpec(kind, tuple(real[-axis_count:]), lengths, is_inverse)
    after = Cursor(
        registry, result, (node,), _get_normalization(is_inverse, multiply_dims(lengths))
    )
    return _complete_match(node, spec, Cursor(registry, source).extend_backward(), after)
