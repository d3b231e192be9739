"""Emits FusedSpectral nodes. A transform that cannot be fused is lowered as in `plugin`."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import ClassVar

from ...graph.ir import Value, get_constant, get_dtype, get_op_type, get_producer
from ..fusion.fusion_graph import PlannedNode
from .edits import Edit, make_shape_edits
from .emitter import Emitter
from .plugin import PluginTarget


class FusedTarget(PluginTarget):
    fuses = True
    min_fft_lengths: ClassVar = {}


def _fold_constant(emit: Emitter, value: Value) -> Value:
    """Return `value`, as a constant if it is computed from constants alone."""
    array = None if get_op_type(get_producer(value)) in ("", "Constant") else get_constant(value)
    return value if array is None else emit.emit_constant(array, get_dtype(value))


def _emit_fused_node(node: PlannedNode, emit: Emitter) -> None:
    inputs = [_fold_constant(emit, value) for value in node.inputs]
    outputs = emit.emit_multi_output_plugin(node.definition, inputs, node.outputs)
    for original, value in zip(node.outputs, outputs, strict=True):
        emit.replace_value(original, value)


def make_fused_edits(nodes: Iterable[PlannedNode]) -> Iterator[Edit]:
    for node in nodes:
        yield Edit(node.first_output_node, partial(_emit_fused_node, node))
        yield from make_shape_edits(
            value for original in node.replaced for value in original.outputs
        )
