"""Follows the rows of a batch through the stages of a plugin node.

The rows are independent if no stage transforms or reduces the batch axis, and a step of one row
moves each offset into a batched tensor by one row, and changes no other integer.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from fftconvert_plugins.ir.expr import Buffer, Load
from fftconvert_plugins.ir.stages import Pipeline, collect_expressions
from fftconvert_plugins.ops.base import bind_extents
from fftconvert_plugins.symbolic.integers import Int, make_coordinate, make_variable, unwrap_int
from fftconvert_plugins.symbolic.node import Expr
from fftconvert_plugins.symbolic.substitution import Substitution

from ...graph.dims import to_static_shape
from ...graph.ir import Node, get_known_shape, get_rank
from ...graph.plugin_nodes import read_definition
from .layouts import Pair, RowLayout, RowsMixedError, find_batch_axis, require

_BATCH_INDEX = make_variable("batch_index", 0, math.inf)


def _lower_node(node: Node) -> tuple[Pipeline, Substitution]:
    """Return the pipeline of `node`, and the substitution of the extents inferred for it."""
    op, input_count = read_definition(node.proto)
    inputs = node.inputs[: op.input_count]
    has_length = input_count > op.input_count
    shapes: list[Any] = [to_static_shape(get_known_shape(v)) for v in (*inputs, node.outputs[0])]
    require(None not in shapes)
    extents = bind_extents(shapes[:-1], shapes[-1][-1] if has_length else None)
    pipeline = op.lower(list(map(get_rank, inputs)), has_length=has_length)
    return pipeline, Substitution(extents)


def _iterate_integers(pipeline: Pipeline) -> Iterator[tuple[int | None, Int]]:
    """Yield each outermost integer expression, after the buffer that it is an offset into."""
    pending: list[Expr] = []
    for stage in pipeline.stages:
        pending += stage.values
        for store in stage.stores:
            yield store.buffer, store.offset
            pending += store.value, store.condition
        pending += collect_expressions(getattr(stage, "lengths", ()))
    visited = set()
    while pending:
        if (node := pending.pop()) in visited:
            continue
        visited.add(node)
        if isinstance(node, Load):
            yield node.source.index if isinstance(node.source, Buffer) else None, node.offset
        elif isinstance(node, Int):
            yield None, node
        else:
            pending += node.args


def find_output_strides(
    nodes: Pair[Node], inputs: Sequence[RowLayout | None], batch_sizes: Pair[int]
) -> list[int]:
    """Return the row stride of each output. `inputs` has None for an input with no batch axis."""
    (pipeline, bind_small), (_, bind_large) = map(_lower_node, nodes)
    domains: Any = [
        [unwrap_int(bind(n)) for n in pipeline.domain] for bind in (bind_small, bind_large)
    ]
    if (layout := find_batch_axis(domains, batch_sizes)) is None:
        raise RowsMixedError
    for stage in pipeline.stages:
        axes = [getattr(stage, name, None) for name in ("axis", "frame_axis")]
        require(layout.axis not in (*axes, *getattr(stage, "axes", ())))

    def evaluate_at_row(integer: Int, bind: Substitution, row: int) -> Int:
        coordinate = make_coordinate(layout.axis, bind(pipeline.domain[layout.axis]))
        result: Int = Substitution({coordinate: _BATCH_INDEX + row * layout.step})(bind(integer))
        return result

    input_count = len(pipeline.inputs)
    strides = {
        index: rows.get_stride(get_known_shape(nodes[0].inputs[index]))
        for index, rows in enumerate(inputs[:input_count])
        if rows
    }
    for buffer, integer in _iterate_integers(pipeline):
        value = evaluate_at_row(integer, bind_small, 0)
        difference = (evaluate_at_row(integer, bind_small, 1) - value).static_value
        if buffer is not None and (buffer in strides or buffer >= input_count):
            require(difference and strides.setdefault(buffer, difference) == difference)
        else:
            require(difference == 0 and value == evaluate_at_row(integer, bind_large, 0))
    return [strides.get(input_count + index, 0) for index in range(len(nodes[0].outputs))]
