"""The table of streaming rules, and the traversal that applies it to a graph."""

from collections.abc import Callable, Sequence

from ...graph.dims import get_dim_symbols
from ...graph.ir import (
    Node,
    Scope,
    Value,
    get_constant,
    get_dtype,
    get_elements,
    get_known_shape,
    get_op_type,
    get_shape,
)
from ...graph.op_traits import Trait, get_op_types, has_trait
from ...graph.shape_inference.control_flow_rules import get_taken_branch
from ..matches import TransformMatch
from . import layout_rules, recurrence_rules, window_rules
from .axis_maps import POOLING_OP_TYPES
from .builder import StepBuilder
from .framewise import rewrite_expand, rewrite_framewise
from .layout import ROWS, depends_on_time, find_time_axes
from .positional import rewrite_constant_of_shape, rewrite_range
from .values import NotStreamableError, Rewritten, Static

type Results = Sequence[Rewritten | NotStreamableError]

RULES: dict[str, Callable[[StepBuilder, Node], Results]] = {
    **dict.fromkeys(get_op_types(Trait.RESHAPE), layout_rules.rewrite_reshape),
    **dict.fromkeys(get_op_types(Trait.GATHER), layout_rules.rewrite_gather),
    **dict.fromkeys(("Slice", "Split"), layout_rules.rewrite_slice),
    "Concat": layout_rules.rewrite_concat,
    "Pad": layout_rules.rewrite_pad,
    "Expand": rewrite_expand,
    "ConstantOfShape": rewrite_constant_of_shape,
    "Range": rewrite_range,
    "STFT": window_rules.rewrite_stft,
    **dict.fromkeys(("Conv", *POOLING_OP_TYPES), window_rules.rewrite_convolution),
    "ConvTranspose": window_rules.rewrite_transposed_convolution,
    "Resize": window_rules.rewrite_resize,
    **dict.fromkeys(get_op_types(Trait.RECURRENT), recurrence_rules.rewrite_recurrence),
    "CumSum": recurrence_rules.rewrite_cumulative_sum,
}
"""The operators that may act along time. Any other must be in the table of `axis_maps`."""


def _rewrite_integers(builder: StepBuilder, node: Node) -> Results | None:
    """Rewrite shape arithmetic from its symbolic result, which may not need the clip's length."""
    value = node.outputs[0]
    content = get_elements(value) if len(node.outputs) == 1 else None
    if content is None:
        return None
    if any(map(depends_on_time, content)):
        raise NotStreamableError(node, "computes the length of the clip, which a stream lacks")
    if not set().union(*map(get_dim_symbols, content)) <= {ROWS}:
        return None
    if (array := get_constant(value)) is not None:
        return [Static(builder.emit_constant(array, get_dtype(value)))]
    vector = builder.reshape_value(builder.emit_vector(content), get_known_shape(value))
    return [Static(builder.cast_value(vector, get_dtype(value)))]


def _rewrite_control_flow(
    builder: StepBuilder, node: Node, matches: dict[Value, TransformMatch]
) -> Results:
    branch = get_taken_branch(node) if node.op == "If" else None
    if branch is None:
        reason = "has a subgraph, and is not an If whose condition follows from the shapes"
        raise NotStreamableError(node, reason, "export the model without control flow")
    scope = node.scope.add_child(node, branch)
    used = [*(value for child in scope.graph.nodes for value in child.inputs), *scope.graph.outputs]
    for value in used:
        if value.name in scope.initializers:
            builder.values[value] = Static(
                builder.emit_constant(get_constant(value), get_dtype(value))
            )
    rewrite_graph(builder, scope, matches)
    return list(map(builder.get_rewritten, scope.graph.outputs))


def _rewrite_node(
    builder: StepBuilder, node: Node, matches: dict[Value, TransformMatch]
) -> Results:
    op_type = get_op_type(node)
    if (match := matches.get(node.outputs[0])) is not None:
        return [recurrence_rules.rewrite_overlap_add(builder, match)]
    if (results := _rewrite_integers(builder, node)) is not None:
        return results
    if has_trait(op_type, Trait.CONTROL_FLOW):
        return _rewrite_control_flow(builder, node, matches)
    if has_trait(op_type, Trait.RANDOM) and op_type != "Dropout":
        raise NotStreamableError(node, "draws random numbers", "pass them as a streamed input")
    if op_type == "CastLike":  # Only the type of the second input matters.
        inputs = [
            builder.get_rewritten(node.inputs[0]),
            Static(builder.emit_constant(0, get_dtype(node.inputs[1]))),
        ]
        if isinstance(inputs[0], Static):
            return _rewrite_static(builder, node, inputs)
        return rewrite_framewise(builder, node, inputs)
    values = [value for value in (*node.inputs, *node.outputs) if value.name]
    if not any(find_time_axes(get_shape(value) or ()) for value in values):
        return _rewrite_static(builder, node, list(map(builder.get_rewritten, node.inputs)))
    if op_type not in ("ConstantOfShape", "Range", "Concat"):
        builder.get_rewritten(node.inputs[0])  # An earlier error is the cause of any later one.
    if any(get_shape(value) is None for value in values):
        for value in node.inputs:
            builder.get_rewritten(value)
        raise NotStreamableError(
            node,
            "has no streaming rule, or shapes that are unknown",
            "express it with other operators",
        )
    return RULES.get(op_type, rewrite_framewise)(builder, node)


def _rewrite_static(builder: StepBuilder, node: Node, operands: Sequence[Rewritten]) -> Results:
    inputs = [operand for operand in operands if isinstance(operand, Static)]
    if len(inputs) < len(operands):
        raise NotStreamableError(node, "reads a signal whose length is unknown")
    outputs = builder.copy_node(node, [x.value for x in inputs], list(map(get_shape, node.outputs)))
    ready_step = max((operand.ready_step for operand in inputs), default=0)
    return [Static(value, ready_step) for value in outputs]


def rewrite_graph(builder: StepBuilder, scope: Scope, matches: dict[Value, TransformMatch]) -> None:
    """Rewrite each node. An error is raised only when an output of the model depends on it.

    `matches` holds the overlap-adds by their result.
    """
    for node in scope.graph.nodes:
        try:
            results = _rewrite_node(builder, node, matches)
        except NotStreamableError as error:
            results = [error.with_traceback(None)] * len(node.outputs)
        builder.values.update(zip(node.outputs, results, strict=False))
