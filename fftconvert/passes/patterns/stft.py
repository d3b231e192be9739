"""Matches STFT nodes."""

import numpy as np

from ...graph.dims import Dim, multiply_dims
from ...graph.ir import Node, get_constant, get_optional_input
from ...graph.labeled_value import BIN, FRAME, PART, SAMPLE, LabeledValue
from ...graph.node_parameters import get_frame_length, get_scalar_input
from ..errors import UnsupportedNodeError
from ..matches import StftSpec, TransformMatch
from .cursor import Cursor
from .dft import require_part_count, require_shape, require_size
from .registry import MatchRegistry


def _require_length_and_hop(node: Node, sample_count: Dim) -> tuple[Dim, Dim]:
    window = get_optional_input(node, 2)
    window_size = None if window is None else multiply_dims(require_shape(node, window))
    hop = require_size(node, "step", get_scalar_input(node, 1))
    length = require_size(node, "frame length", get_frame_length(node))
    if isinstance(length, int) and isinstance(window_size, int) and window_size != length:
        reason = f"has a window of {window_size} for frames of {length}"
        raise UnsupportedNodeError(node, reason, "pad the window to the frame length")
    if isinstance(length, int) and isinstance(sample_count, int) and sample_count < length:
        reason = f"has a signal of {sample_count} samples, shorter than a frame of {length}"
        raise UnsupportedNodeError(node, reason, "pad the signal")
    return length, hop


def match_stft(node: Node, registry: MatchRegistry) -> TransformMatch:
    signal = node.inputs[0]
    extents = require_shape(node, signal)
    if len(extents) not in (2, 3):
        reason = f"has a signal of rank {len(extents)}"
        raise UnsupportedNodeError(node, reason, "it must be [batch, samples, 1 or 2]")
    length, hop = _require_length_and_hop(node, extents[1])
    source = LabeledValue(signal, (0, SAMPLE), extents)
    if len(extents) == 3:
        part_count = require_part_count(node)
        labels = 0, SAMPLE, PART if part_count == 2 else None
        source = LabeledValue(signal, labels, (*extents[:2], part_count))
    before = Cursor(registry, source).extend_backward()
    result = LabeledValue.from_labels(node.outputs[0], (0, FRAME, BIN, PART))
    after = Cursor(registry, result, (node,)).extend_forward()
    sources = [before.tensor]
    if (weights := get_constant(window := get_optional_input(node, 2))) is not None:
        weights = weights.astype(np.float64).ravel()
    elif window is not None:
        sources.append(LabeledValue(window, (BIN,), (length,)))
    is_onesided = bool(node.attrs.get("onesided", 1))
    spec = StftSpec(length, hop, weights, is_onesided, scale=before.scale * after.scale)
    return TransformMatch(
        spec, node, tuple(sources), (after.tensor,), (*before.nodes, *after.nodes)
    )
