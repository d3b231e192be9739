"""Shapes into and out of If, Loop and Scan. An extent that stays unknown is None."""

from collections.abc import Callable, Sequence

from onnx import TensorProto

from ..dims import Dim, get_dim_symbols
from ..ir import Node, Scope, ValueInfo, get_elements, get_producer, make_info

type InferSubgraph = Callable[[str, Sequence[ValueInfo]], list[ValueInfo]]
"""Infers the subgraph in the named attribute from its input infos, and returns its output infos."""


def _merge_infos(a: ValueInfo, b: ValueInfo) -> ValueInfo:
    """Return what `a` and `b` have in common."""
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return ValueInfo(a.dtype or b.dtype)
    return make_info(
        a.dtype, [x if x == y else None for x, y in zip(a.shape, b.shape, strict=True)]
    )


def _stack_info(step_info: ValueInfo, axis: int, step_count: Dim | None) -> ValueInfo:
    """Return the info of a scan output, which stacks the result of each step along a new `axis`.

    The symbols of a subgraph have no meaning outside it, so only static extents are kept.
    """
    if step_info.shape is None:
        return ValueInfo(step_info.dtype)
    dims: list[Dim | None] = [dim if isinstance(dim, int) else None for dim in step_info.shape]
    dims.insert(axis % (len(dims) + 1), step_count)
    return make_info(step_info.dtype, dims)


def _drop_local_dim(dim: Dim, scopes: set[Scope]) -> Dim | None:
    """Return `dim`, or None if it depends on a value that is computed in one of `scopes`."""
    for symbol in get_dim_symbols(dim):
        node = symbol.source and symbol.source.value and get_producer(symbol.source.value)
        if node and node.scope in scopes:
            return None
    return dim


def get_taken_branch(node: Node) -> str | None:
    """Return the attribute name of the branch that an If with a constant condition takes."""
    condition = get_elements(node.inputs[0])
    return "then_branch" if condition == [1] else "else_branch" if condition == [0] else None


def _infer_if(node: Node, infer_subgraph: InferSubgraph) -> list[ValueInfo]:
    outputs = {name: infer_subgraph(name, ()) for name in ("then_branch", "else_branch")}
    if (name := get_taken_branch(node)) is None:
        return list(map(_merge_infos, *outputs.values()))
    # Traced modules test static extents, and the shapes in the other branch may be invalid.
    scopes = set(node.scope.add_child(node, name).iterate_scopes())
    return [
        make_info(info.dtype, info.shape and [_drop_local_dim(dim, scopes) for dim in info.shape])
        for info in outputs[name]
    ]


def _drop_varying_dims(info: ValueInfo, previous: ValueInfo) -> ValueInfo:
    """Return `info` without the extents that the `previous` inference of a Loop found to vary."""
    if info.shape is None or previous.shape is None or len(info.shape) != len(previous.shape):
        return ValueInfo(info.dtype)
    pairs = zip(info.shape, previous.shape, strict=True)
    return make_info(info.dtype, [None if old is None else dim for dim, old in pairs])


def _infer_loop(node: Node, infer_subgraph: InferSubgraph) -> list[ValueInfo]:
    """Iterate to a fixed point, dropping each loop-carried extent that the body changes.

    A nested Loop is inferred again in each iteration for the outer one. It starts from its
    previous result, since otherwise the iteration count would double with each nesting level.
    """
    counters = [ValueInfo(TensorProto.INT64), ValueInfo(TensorProto.BOOL)]
    state = [ValueInfo(value.info.dtype, value.info.shape) for value in node.inputs[2:]]
    if node.loop_state:
        state = list(map(_drop_varying_dims, state, node.loop_state))
    while True:
        outputs = infer_subgraph("body", [*counters, *state])[1:]
        merged = list(map(_merge_infos, state, outputs))
        if [info.shape for info in merged] == [info.shape for info in state]:
            node.loop_state = state
            return merged + [_stack_info(info, 0, None) for info in outputs[len(merged) :]]
        state = merged


def _infer_scan(node: Node, infer_subgraph: InferSubgraph) -> list[ValueInfo]:
    scan_count = node.attrs["num_scan_inputs"]
    inputs = [make_info(value.info.dtype, value.info.shape) for value in node.inputs]
    state = inputs[:-scan_count]
    step_count = None
    input_axes = node.attrs.get("scan_input_axes", [0] * scan_count)
    for info, axis in zip(inputs[-scan_count:], input_axes, strict=True):
        if info.shape:
            dims = list(info.shape)
            step_count = dims.pop(axis)
            info.shape = tuple(dims)
    outputs = infer_subgraph("body", inputs)[len(state) :]
    pairs = zip(outputs, node.attrs.get("scan_output_axes", [0] * len(outputs)), strict=True)
    return state + [_stack_info(info, axis, step_count) for info, axis in pairs]


RULES = {"If": _infer_if, "Loop": _infer_loop, "Scan": _infer_scan}
