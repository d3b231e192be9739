"""Matches explicit framing before a transform, so that both become an STFT with no index table."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fftconvert_plugins.ir.fft_spec import FftKind

from ...graph.dims import Dim, DimSource, evaluate_dim, get_dim_symbols, make_dim_symbol
from ...graph.ir import Array, Node, Value, get_known_shape, get_op_type, get_producer, get_shape
from ...graph.labeled_value import BIN, FRAME, SAMPLE, Label, LabeledValue
from ...graph.op_traits import Trait, get_op_types
from ..heuristics import MAX_FRAMING_DEPTH
from ..matches import DftSpec, StftSpec, TransformCorrection, TransformMatch
from .cursor import Cursor
from .linear import LinearForm, iterate_linear_forms
from .operands import get_axis_values, get_zero_padding, label_operand
from .registry import MatchRegistry
from .strided_views import Progression, StridedView, merge_levels, trace_layout_op, validate_view

_FRAMING_OPS = {"Concat", "Conv", *get_op_types(Trait.GATHER)}


class _Framing(NamedTuple):
    signal: LabeledValue
    frame_label: int
    """The label of the axis that counts frames, in the framed tensor."""
    hop: int
    start: int


def _match_window(cursor: Cursor, label: int, extent: int) -> tuple[Cursor, Array]:
    """Return the cursor before a constant window along `label`, and the window or else ones."""
    if node := cursor.get_producer("Mul"):
        for data, factor in (node.inputs, node.inputs[::-1]):
            window = get_axis_values(label_operand(factor, cursor.tensor), label, extent)
            if window is not None and get_shape(data) == cursor.tensor.shape:
                return cursor.move_to(
                    cursor.tensor.replace_value(data), [node]
                ).extend_backward(), window
    return cursor, np.ones(extent)


def _match_zero_padding(cursor: Cursor, label: int) -> tuple[Cursor, int]:
    """Return the cursor before zero padding along `label`, and the number of leading zeros."""
    node = cursor.get_producer("Pad")
    if node is None or set(padding := get_zero_padding(node, cursor.tensor) or {}) != {label}:
        return cursor, 0
    cursor = cursor.move_to(cursor.tensor.replace_value(node.inputs[0]), [node])
    return cursor.extend_backward(), padding[label][0]


def _find_identity_conv(node: Node) -> LinearForm | None:
    """Return the form of `node` if it is a Conv that only copies tap i of a frame to channel i."""
    for form in iterate_linear_forms(node) if get_op_type(node) == "Conv" else ():
        diagonal = form.get_diagonal() if form.pads == (0, 0) else None
        if diagonal is not None and (diagonal == 1).all():
            return form
    return None


def _trace_identity_conv(view: StridedView, form: LinearForm) -> StridedView | None:
    assert form.hop
    axis = form.data_axes.index(SAMPLE)
    frames = Progression(get_known_shape(form.node.outputs[0])[axis], form.hop)
    indices = StridedView(((Progression(form.tap_count, 1),), (frames,)))
    if (framed := view.gather_axis(axis, indices)) is None:
        return None
    axes = list(framed.axes)
    axes[1] = axes.pop(axis)
    return replace(framed, axes=tuple(axes))


def _trace_frames(frames: Value, signal: Value) -> tuple[StridedView | None, list[Node]]:
    """Return `frames` as a strided view of `signal`, and the nodes between them."""
    nodes: list[Node] = []
    views: dict[Value, StridedView | None] = {}

    def get_view(value: Value, max_depth: int) -> StridedView | None:
        if value not in views:
            views[value] = validate_view(compute_view(value, max_depth), value)
        return views[value]

    def compute_view(value: Value, max_depth: int) -> StridedView | None:
        if value is signal:
            return StridedView.from_base(signal)
        if not max_depth or (node := get_producer(value)) is None:
            return None
        nodes.append(node)
        if form := _find_identity_conv(node):
            view = get_view(node.inputs[0], max_depth - 1)
            return view and _trace_identity_conv(view, form)
        return trace_layout_op(value, partial(get_view, max_depth=max_depth - 1))

    return get_view(frames, MAX_FRAMING_DEPTH), nodes


def _interpret_view(frames: LabeledValue, label: int, view: StridedView) -> _Framing | None:
    """Succeeds if `label` and one other axis step along one base axis, and the rest are whole."""
    assert view.base is not None
    extents = get_known_shape(view.base)
    axes = zip(frames.labels, view.axes, strict=True)
    levels = {axis_label: merge_levels(nested) for axis_label, nested in axes if nested}
    if (taps := levels.pop(label, None)) is None or taps.step != 1:
        return None
    labels: list[Label] = [None] * len(extents)
    frame_axis = None
    for axis_label, level in levels.items():
        if level is None or axis_label is None or level.step < 1 or labels[level.axis] is not None:
            return None
        start = view.starts[level.axis]
        if level.axis == taps.axis:
            labels[level.axis] = SAMPLE
            frame_axis = axis_label, level.step, start
        elif (level.extent, level.step, start) == (extents[level.axis], 1, 0):
            labels[level.axis] = axis_label
        else:
            return None
    drops_axis = any(name is None and dim != 1 for name, dim in zip(labels, extents, strict=True))
    if frame_axis is None or drops_axis:
        return None
    return _Framing(LabeledValue.from_labels(view.base, labels), *frame_axis)


def _find_framing(cursor: Cursor, label: int) -> tuple[_Framing, list[Node]] | None:
    """Try each ancestor of the frames at `cursor` as the signal, nearest first."""
    signal = cursor.value
    for _ in range(MAX_FRAMING_DEPTH):
        node = cursor.registry.get_producer(signal)
        if node is None or not node.inputs or get_shape(signal := node.inputs[0]) is None:
            return None
        view, nodes = _trace_frames(cursor.value, signal)
        has_framing_op = not _FRAMING_OPS.isdisjoint(map(get_op_type, nodes))
        if view and has_framing_op and (framing := _interpret_view(cursor.tensor, label, view)):
            return framing, nodes
    return None


def _covers_all_frames(sample_count: Dim, length: int, hop: int, frame_count: Dim) -> bool:
    """Whether `frame_count` is the maximum, for every signal that has at least one frame."""
    symbols = get_dim_symbols(sample_count)
    excess = make_dim_symbol(DimSource("excess"), 0)
    if len(symbols) == 1 and get_dim_symbols(frame_count) == symbols:
        offset = evaluate_dim(sample_count, 0)
        if evaluate_dim(sample_count, lambda _: excess) == excess + offset:
            # For a signal of `length + excess` samples, the clamps in `frame_count` simplify away.
            actual = evaluate_dim(frame_count, lambda _: excess + length - offset)
            return bool(actual == excess // hop + 1)
    return (sample_count - length) // hop + 1 == frame_count


def match_framing(
    match: TransformMatch, label: int, registry: MatchRegistry
) -> TransformMatch | None:
    """Extend `match`, which transforms single frames along `label`, over the framing nodes."""
    spec = match.transform
    assert isinstance(spec, StftSpec) and isinstance(spec.length, int)
    if not isinstance(extent := match.sources[0].get_extent(label), int) or extent > spec.length:
        return None
    # A short frame may be windowed before or after it is padded to the transform's length.
    cursor, outer_window = _match_window(Cursor(registry, match.sources[0]), label, extent)
    cursor, leading_zeros = _match_zero_padding(cursor, label)
    if (
        not isinstance(tap_count := cursor.tensor.get_extent(label), int)
        or not cursor.tensor.has_value_shape
    ):
        return None
    cursor, inner_window = _match_window(cursor, label, tap_count)
    padding = leading_zeros, spec.length - leading_zeros - tap_count
    window = np.pad(inner_window * outer_window[leading_zeros:][:tap_count], padding)
    if (framing := _find_framing(cursor, label)) is None:
        return None
    (signal, frame_label, hop, start), nodes = framing
    frame_count = cursor.tensor.get_extent(frame_label)
    correction = match.correction
    if start or not _covers_all_frames(signal.get_extent(SAMPLE), tap_count, hop, frame_count):
        sample_range = start, start + (frame_count - 1) * hop + tap_count
        correction = replace(correction or TransformCorrection(), sample_range=sample_range)
    cursor = cursor.move_to(signal, nodes).extend_backward()
    window = window if spec.window is None else window * spec.window
    scale = spec.scale * cursor.scale
    return replace(
        match,
        transform=replace(spec, hop=hop, window=window, padding=padding, scale=scale),
        sources=(cursor.tensor,),
        results=tuple(result.relabel_axes({frame_label: FRAME}) for result in match.results),
        nodes=(*cursor.nodes, *match.nodes),
        correction=correction,
    )


def extend_dft_to_stft(match: TransformMatch, registry: MatchRegistry) -> TransformMatch:
    """Return `match` as an STFT if it transforms frames of a real signal, and else unchanged."""
    match spec := match.transform:
        case DftSpec(kind=FftKind.R2C, axes=(axis,), lengths=(int(length),), inverse=False):
            stft_spec = StftSpec(length, length, None, not spec.is_twosided, scale=spec.scale)
            results = (match.results[0].relabel_axes({axis: BIN}),)
            single_frame = replace(match, transform=stft_spec, results=results)
            return match_framing(single_frame, axis, registry) or match
    return match
