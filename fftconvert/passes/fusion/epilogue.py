"""Plans a second fused node, without a transform, that normalizes or reduces the first's output."""

from collections.abc import Sequence

from fftconvert_plugins.ir.expr import Reduction
from fftconvert_plugins.ir.stages import Domain, MinMaxReduction, Pointwise, Store
from fftconvert_plugins.symbolic.evaluation import evaluate
from fftconvert_plugins.symbolic.indexing import flatten_index, make_coordinates
from fftconvert_plugins.symbolic.integers import Int, make_and, multiply_all
from fftconvert_plugins.symbolic.node import Expr, Op, find_nodes

from ...graph.dims import TYPICAL_EXTENT
from ...graph.dtypes import FLOAT_DTYPES
from ...graph.ir import Node, Value, get_dtype, get_op_type, get_producer
from ..dataflow import NodeQueue, find_reachable
from ..heuristics import MAX_EPILOGUE_OPERATORS, MAX_EPILOGUE_TERMS
from .backward import BackwardTracer
from .budget import BudgetExceededError, UnfusableError
from .definition import make_definition
from .elementwise import REDUCTION_OPERATORS
from .fusion_graph import FusionGraph, PlannedNode
from .operators import FUSABLE_OP_TYPES, is_small_product


def _list_descendants(graph: FusionGraph, value: Value) -> list[Node]:
    """Return the first fusable nodes that depend on `value`, in topological order."""
    descendants: list[Node] = []
    queue = NodeQueue()
    queue.add_nodes(graph.get_consumers(value))
    for node in queue:
        if graph.may_trace_forward(node) and (
            get_op_type(node) in FUSABLE_OP_TYPES or is_small_product(node)
        ):
            descendants.append(node)
            queue.add_nodes(user for output in node.outputs for user in graph.get_consumers(output))
        if len(descendants) == MAX_EPILOGUE_OPERATORS:
            break
    return descendants


def _reduces_contiguous_rows(loops: Sequence[Reduction], fastest: Int) -> bool:
    """Whether each of `loops` reduces contiguous rows along the output's `fastest` axis."""
    offsets = [
        (loop.coordinate, load.offset) for loop in loops for load in find_nodes(Op.LOAD, [loop])
    ]
    return all(fastest not in loop.leaves for loop in loops) and all(
        offset.terms.get((position,)) == 1
        for position, offset in offsets
        if position in offset.leaves and len(offset.leaves) > 1
    )


def _estimate_size(size: Int) -> int:
    return int(evaluate([size], dict.fromkeys(size.leaves, TYPICAL_EXTENT))[0])


def _is_memory_efficient(value: Expr, domain: Domain, offsets: list[Int], input_size: Int) -> bool:
    """Whether the loads at `offsets` are coalesced, and read each input element about once."""
    fastest = make_coordinates(domain)[-1]
    loops = find_nodes(Op.REDUCE, [value])
    if not any(offset.terms.get((fastest,)) == 1 for offset in offsets):
        return False
    growth = _estimate_size(multiply_all(domain)) / max(_estimate_size(input_size), 1)
    if loops and _reduces_contiguous_rows(loops, fastest) and growth >= 1:
        return True
    terms = max([len(offsets), *(_estimate_size(loop.coordinate.extent) for loop in loops)])
    return terms <= MAX_EPILOGUE_TERMS and growth * terms <= 2


def _is_coalesced_product(value: Expr, domain: Domain, offsets: Sequence[Int]) -> bool:
    """Whether `value` has one loop, in which adjacent threads load equal or adjacent elements."""
    fastest = make_coordinates(domain)[-1]
    return len(find_nodes(Op.REDUCE, [value])) == 1 and all(
        fastest not in offset.leaves or offset.terms.get((fastest,)) == 1 for offset in offsets
    )


def _make_statistic_store(
    backward: BackwardTracer, value: Value, domain: Domain, buffer: int
) -> Store:
    """Return the store of a row statistic with other consumers, at the first point of each row."""
    shape = backward.shapes.get_shape(value)
    is_statistic = (
        len(shape) == len(domain)
        and shape[-1].static_value == 1
        and get_dtype(value) in FLOAT_DTYPES
    )
    if not is_statistic or any(
        n.static_value != 1 and n != domain[axis] for axis, n in enumerate(shape)
    ):
        raise UnfusableError(f"'{value.name}' has another consumer, and is not a row statistic")
    points = zip(make_coordinates(domain), shape, strict=True)
    is_first = make_and(*(point < 1 for point, size in points if size.static_value == 1))
    index = make_coordinates(shape)
    return Store(buffer, flatten_index(index, shape), backward.trace(value, index), is_first)


def _plan_epilogue(graph: FusionGraph, source: Value, path: set[Node], last: Node) -> PlannedNode:
    """Return the node for the operators of `path`, which lead from `source` to `last`."""
    members = path | graph.find_private_producers(
        path, lambda node: get_op_type(node) in FUSABLE_OP_TYPES
    )
    output, *other_outputs = last.outputs
    if (
        graph.is_used_outside(source, members)
        or other_outputs
        or get_dtype(output) not in FLOAT_DTYPES
    ):
        raise UnfusableError(f"'{source.name}' has another consumer, or the output is unsupported")
    backward = BackwardTracer(
        graph, lambda node: node in members or graph.is_cheap_to_recompute(node)
    )
    domain = backward.shapes.get_shape(output)
    value = backward.trace(output, index := make_coordinates(domain))
    if excluded := path.intersection(backward.stops):
        raise BudgetExceededError(backward.stops[excluded.pop()])
    loads = find_nodes(Op.LOAD, [value])
    offsets = [load.offset for load in loads if backward.inputs.get(load.source) is source]
    if not (domain and offsets):
        raise UnfusableError(f"its output is a scalar, or does not depend on '{source.name}'")
    if any(map(is_small_product, path)):
        is_profitable = _is_coalesced_product(value, domain, offsets)
    else:
        input_size = multiply_all(backward.shapes.get_shape(source))
        is_profitable = _is_memory_efficient(value, domain, offsets, input_size)
    if not is_profitable:
        raise UnfusableError("it is not a row normalization, a short sum or a small product")
    outputs = [output]
    stores = [Store(0, flatten_index(index, domain), value)]
    for node in sorted(path - {last}, key=lambda node: node.position):
        for statistic in (y for y in node.outputs if graph.is_used_outside(y, members)):
            stores.append(_make_statistic_store(backward, statistic, domain, len(outputs)))
            outputs.append(statistic)
    definition, inputs = make_definition(
        backward.shapes, backward.inputs, domain, [Pointwise(tuple(stores))], outputs
    )
    if any(graph.depends_on(x, y.inputs[0], {}) for y in outputs[1:] for x in inputs):
        raise UnfusableError("an input depends on one of its own outputs")
    replaced = members.intersection(backward.nodes)
    if not (replaced | path).isdisjoint(map(get_producer, inputs)):
        raise UnfusableError("an extent is known only from an intermediate value")
    return PlannedNode(definition, inputs, outputs, replaced, backward.stops)


def plan_epilogue_node(graph: FusionGraph, source: Value, fused: PlannedNode) -> PlannedNode | None:
    """Return the largest epilogue that reduces `source`, or applies the extremum of `fused`."""
    operators = _list_descendants(graph, source)
    has_extremum = isinstance(fused.definition.stages[-1], MinMaxReduction)
    extrema = [output for output in fused.outputs if output is not source and has_extremum]
    anchors = {node for value in extrema for node in _list_descendants(graph, value)}
    anchors.update(node for node in operators if node.op in REDUCTION_OPERATORS)
    max_path_length = len(operators)
    for last in reversed(operators):
        path = find_reachable(
            [last], lambda node: set(operators) & {*map(get_producer, node.inputs)}
        )
        if len(path) <= max_path_length and not anchors.isdisjoint(path):
            try:
                return _plan_epilogue(graph, source, path, last)
            except BudgetExceededError:
                max_path_length = len(path) // 2
            except UnfusableError:
                continue
    return None
