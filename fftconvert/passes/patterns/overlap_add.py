"""Matches overlap-add: a Col2Im, a scatter that adds, or a ConvTranspose with a diagonal kernel."""

from dataclasses import dataclass, replace

import numpy as np

from ...graph.convolution import get_col2im_axes
from ...graph.dims import Dim, multiply_dims, to_static_shape
from ...graph.dtypes import FLOAT_DTYPES
from ...graph.ir import (
    Array,
    Node,
    get_constant,
    get_dtype,
    get_elements,
    get_known_shape,
    get_producer,
    get_rank,
    get_shape,
)
from ...graph.labeled_value import BIN, FRAME, SAMPLE, Label, LabeledValue
from ..errors import NearMatchError
from ..matches import OverlapAddSpec, TransformCorrection, TransformMatch
from .cursor import Cursor
from .dft import MAX_LENGTH
from .linear import iterate_linear_forms
from .operands import VectorElement, get_broadcast_source, get_uniform_value
from .registry import MatchRegistry
from .scatters import decode_scatter
from .strided_views import Levels, Progression, merge_levels, trace_indices


def match_col2im(node: Node, registry: MatchRegistry) -> TransformMatch | None:
    """Match a Col2Im whose image is a single row or column."""
    columns = node.inputs[0]
    image = get_elements(node.inputs[1])
    block = to_static_shape(get_elements(node.inputs[2]) or ())
    if not image or not block or get_dtype(columns) not in FLOAT_DTYPES:
        return None
    ranks = get_rank(columns), len(block), get_rank(node.outputs[0])
    if ranks != (3, len(image), len(image) + 2) or not (axes := get_col2im_axes(node, len(image))):
        return None
    active = [i for i, axis in enumerate(axes) if (image[i], block[i], axis.pads) != (1, 1, (0, 0))]
    if len(active) != 1 or axes[axis := active[0]].dilation != 1 or axes[axis].stride > MAX_LENGTH:
        return None
    batch_size, _, frame_count = get_known_shape(columns)
    if (channel_count := get_known_shape(node.outputs[0])[1]) == 1:
        source = LabeledValue.from_labels(columns, (0, BIN, FRAME))
    else:
        extents = batch_size, channel_count, block[axis], frame_count
        source = LabeledValue(columns, (0, 1, BIN, FRAME), extents)
    spatial_labels = [SAMPLE if i == axis else None for i in range(len(image))]
    result = LabeledValue.from_labels(
        node.outputs[0], [0, None if channel_count == 1 else 1, *spatial_labels]
    )
    after = Cursor(registry, result, (node,)).extend_forward(over_scales=False)
    spec = OverlapAddSpec(axes[axis].stride, axes[axis].pads[0], image[axis])
    return TransformMatch(spec, node, (source,), (after.tensor,), after.nodes)


def _split_samples(updates: Cursor, extents: dict[int, Dim]) -> Cursor:
    """Split SAMPLE into the labels of `extents`, and move before the Reshape that merged them."""
    split = updates.tensor.split_axis(SAMPLE, extents)
    node = updates.get_producer("Reshape", "Flatten")
    if node and (source := split.follow_view(node, forward=False)):
        return updates.move_to(source, [node])
    return updates.move_to(split)


def _label_levels(levels: Levels, updates: Cursor) -> dict[int, Progression] | None:
    """Return the FRAME level and the BIN level of a scatter's indices, outermost first."""
    if len(levels) == 2:
        has_inner_taps = levels[1].step == 1 and isinstance(levels[1].extent, int)
        return dict(zip((FRAME, BIN) if has_inner_taps else (BIN, FRAME), levels, strict=True))
    if len(levels) != 1 or not isinstance(total := levels[0].extent, int):
        return None
    # For one frame or adjacent frames, only the Reshape that merged them reveals their length.
    node = updates.get_producer("Reshape", "Flatten")
    last = ((node and get_shape(node.inputs[0])) or (total,))[-1]
    length = last if isinstance(last, int) and last > 1 and total % last == 0 else total
    return {FRAME: Progression(total // length, length), BIN: Progression(length, levels[0].step)}


def _get_tiled_frame(updates: LabeledValue, length: int) -> Array | None:
    """Return the constant frame of `length` samples, if `updates` is a Tile of one."""
    source = get_broadcast_source(updates)
    node = get_producer(source.value, "Tile")
    frame = get_constant(node.inputs[0]) if node else None
    if frame is None or frame.shape[-1:] != (frame.size,) or frame.size != length:
        return None
    is_row = source.labels[-1:] == (SAMPLE,) and all(extent == 1 for extent in source.shape[:-1])
    return frame.ravel().astype(np.float64) if is_row else None


def _match_frame_scatter(node: Node, registry: MatchRegistry) -> TransformMatch | None:
    """Match one scatter that adds all frames. Raise NearMatchError for irregular indices."""
    scatter = decode_scatter(node)
    if scatter is None or scatter.indices.base is not None:
        return None  # Data-dependent indices are no attempt at an overlap-add.
    if scatter.indices.starts != (0,):
        reason = f"its indices start at {scatter.indices.starts[0]} instead of 0"
        raise NearMatchError(node, "an overlap-add", reason)
    # The indices have one axis for all samples, or one for frames and one for taps.
    is_flat = sum(map(bool, scatter.indices.axes)) == 1
    names = iter([SAMPLE] if is_flat else [FRAME, BIN])
    index_labels = iter([next(names, None) if levels else None for levels in scatter.indices.axes])
    labels: list[Label] = [next(index_labels) if a is None else a for a in scatter.update_axes]
    updates = Cursor(registry, LabeledValue.from_labels(node.inputs[2], labels)).extend_backward(
        over_scales=False
    )
    levels = _label_levels(scatter.indices.levels, updates)
    if levels is None or (is_flat and SAMPLE not in updates.tensor.labels):
        raise NearMatchError(node, "an overlap-add", "its indices are no grid of frames and taps")
    frames, taps = map(levels.__getitem__, (FRAME, BIN))
    if taps.step != 1 or not isinstance(taps.extent, int) or not 0 < frames.step <= MAX_LENGTH:
        reason = f"its indices have a step of {taps.step} within a frame and a hop of {frames.step}"
        raise NearMatchError(node, "an overlap-add", reason)
    if is_flat:
        before = _split_samples(updates, {label: level.extent for label, level in levels.items()})
    else:
        new_labels = dict(zip((FRAME, BIN), levels, strict=True))
        before = updates.move_to(updates.tensor.relabel_axes(new_labels))
    result = LabeledValue.from_axis_indices(node.outputs[0]).relabel_axes({scatter.axis: SAMPLE})
    after = Cursor(registry, result, (*before.nodes, node)).extend_forward(over_scales=False)
    spec = OverlapAddSpec(frames.step, 0, get_known_shape(node.inputs[0])[scatter.axis])
    frame = _get_tiled_frame(updates.tensor, taps.extent) if list(levels) == [FRAME, BIN] else None
    if frame is not None:
        spec = replace(spec, repeat_count=frames.extent, frame=frame)
    return TransformMatch(
        spec, node, (before.tensor,) if frame is None else (), (after.tensor,), after.nodes
    )


@dataclass(frozen=True)
class _TapScatter:
    """A ScatterND that adds `weight` at the offset `index` of every frame."""

    frame_count: Dim
    hop: int
    index: int
    weight: float | VectorElement


def _decode_tap_scatter(node: Node) -> _TapScatter | None:
    data, indices, updates = node.inputs
    adds_rows = (
        get_rank(indices) == 2
        and get_known_shape(indices)[1] == 1
        and get_rank(data) == get_rank(updates) > 0
    )
    if (
        node.attrs.get("reduction") != "add"
        or not adds_rows
        or (weight := get_uniform_value(updates)) is None
    ):
        return None
    view = trace_indices(indices)
    if view is None or view.base is not None or (level := merge_levels(view.axes[0])) is None:
        return None
    frame_count = get_known_shape(indices)[0]
    hop = 1 if frame_count == 1 else level.step
    is_in_range = 0 <= view.starts[0] < MAX_LENGTH and 0 < hop <= MAX_LENGTH
    return _TapScatter(frame_count, hop, view.starts[0], weight) if is_in_range else None


def _match_envelope(node: Node, registry: MatchRegistry) -> TransformMatch | None:
    """Match a window envelope as PyTorch exports it: a chain of scatters, one per tap."""
    if not (first := _decode_tap_scatter(node)):
        return None
    taps = [first]
    result = LabeledValue.from_labels(
        node.outputs[0], (SAMPLE, *range(get_rank(node.outputs[0]) - 1))
    )
    after = Cursor(registry, result, (node,)).extend_forward(over_scales=False)
    while (consumer := after.get_consumer("ScatterND")) and consumer.inputs[0] is after.value:
        tap = _decode_tap_scatter(consumer) if after.tensor.labels[0] == SAMPLE else None
        if not tap or (tap.frame_count, tap.hop) != (first.frame_count, first.hop):
            break
        taps.append(tap)
        after = after.move_to_output(consumer).extend_forward(over_scales=False)
    spec = OverlapAddSpec(first.hop, 0, get_known_shape(node.inputs[0])[0], first.frame_count)
    weights = [tap.weight for tap in taps if isinstance(tap.weight, float)]
    if len(weights) == len(taps):
        frame = np.bincount([tap.index for tap in taps], weights)
        return TransformMatch(replace(spec, frame=frame), node, (), (after.tensor,), after.nodes)
    # The window is not constant, so tap i must read element i of it.
    if not isinstance(first.weight, tuple) or multiply_dims(
        get_known_shape(window := first.weight[0])
    ) != len(taps):
        return None
    if {tap.index: tap.weight for tap in taps} != {i: (window, i) for i in range(len(taps))}:
        return None
    return TransformMatch(
        spec, node, (LabeledValue(window, (BIN,), (len(taps),)),), (after.tensor,), after.nodes
    )


def match_scatter(node: Node, registry: MatchRegistry) -> TransformMatch | None:
    """Match a scatter that adds into zeros."""
    is_sum = node.attrs.get("reduction") == "add" and get_dtype(node.inputs[0]) in FLOAT_DTYPES
    if not is_sum or get_uniform_value(node.inputs[0]) != 0:
        return None
    envelope = _match_envelope(node, registry) if node.op == "ScatterND" else None
    return envelope or _match_frame_scatter(node, registry)


def match_diagonal_conv(node: Node, registry: MatchRegistry) -> TransformMatch | None:
    """Match a ConvTranspose with a diagonal kernel, or one that computes a window envelope."""
    form = next(iterate_linear_forms(node), None)
    if form is None or not form.hop or form.tap_count < 2 or node.outputs[0].info.is_constant:
        return None
    ((axis, channel_count),) = form.channels.items()
    source = form.label_spectrum({axis: {BIN: channel_count}})
    signal = form.label_signal()
    spec = OverlapAddSpec(form.hop, form.pads[0], signal.get_extent(SAMPLE))
    after = Cursor(registry, signal, (node,)).extend_forward(over_scales=False)
    match = TransformMatch(spec, node, (source,), (after.tensor,), after.nodes, is_optional=True)
    if (window := form.get_diagonal()) is not None:
        correction = None if (window == 1).all() else TransformCorrection(gains=window)
        return replace(match, correction=correction)
    if channel_count != 1 or not isinstance(fill := get_uniform_value(form.data), float):
        return None
    if (kernel := get_constant(form.weights)) is None:
        return None
    frame = kernel.ravel().astype(np.float64) * fill
    spec = replace(spec, repeat_count=source.get_extent(FRAME), frame=frame)
    return replace(match, transform=spec, sources=())
