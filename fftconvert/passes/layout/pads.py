"""Merges a zero Pad that lowering emitted with the model's own Pad before it."""

from collections.abc import Iterator
from functools import partial

from ...graph.index_map import PadMap, get_index_map
from ...graph.ir import Node, Scope, Value, get_producer, get_shape
from ...graph.labeled_value import LabeledValue
from ...graph.protos import GENERATED_PREFIX
from ..lowering.edits import Edit, make_replacement, make_shape_edits
from ..lowering.emitter import Emitter
from ..patterns.operands import get_zero_padding


def _decode_zero_pad(node: Node | None) -> PadMap | None:
    if (
        not node
        or not isinstance(pad := get_index_map(node), PadMap)
        or get_shape(pad.result) is None
    ):
        return None
    return (
        None if get_zero_padding(node, LabeledValue.from_axis_indices(pad.result)) is None else pad
    )


def _emit_merged_pad(first: PadMap, second: PadMap, emitter: Emitter) -> Value:
    pairs = list(zip(first.amounts, second.amounts, strict=True))
    pads = [a[side] + b[side] for side in (0, 1) for a, b in pairs]
    return emitter.emit_op("Pad", first.source, pads)


def merge_pads(main: Scope) -> Iterator[Edit]:
    for node in main.iterate_nodes():
        second = _decode_zero_pad(node) if node.name.startswith(GENERATED_PREFIX) else None
        if second and (first := _decode_zero_pad(get_producer(second.source))):
            yield make_replacement(node, partial(_emit_merged_pad, first, second))
            yield from make_shape_edits([first.result])
