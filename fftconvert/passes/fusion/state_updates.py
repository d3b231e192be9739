"""Makes a fused node also store a streaming model's next state, which saves its own launches."""

import math
from collections.abc import Collection, Iterator

from fftconvert_plugins.ir.stages import Domain, Store
from fftconvert_plugins.symbolic.indexing import flatten_index, make_coordinates
from fftconvert_plugins.symbolic.integers import make_and, make_min, multiply_all, to_int

from ...graph.dtypes import FLOAT_DTYPES
from ...graph.ir import Node, Value, get_dtype, get_info, get_op_type, get_producer
from ...graph.stream_state import read_stream_spec
from ..dataflow import find_reachable
from .backward import BackwardTracer
from .budget import UnfusableError
from .elementwise import ELEMENTWISE
from .fusion_graph import FusionGraph
from .operators import LAYOUTS
from .shape_map import reshape_index

_MAX_STORES_PER_POINT = 4


def find_state_updates(
    graph: FusionGraph, inputs: Collection[Value]
) -> Iterator[tuple[Value, set[Node]]]:
    """Yield each state output, and its nodes, that is a cheap function of `inputs` and state."""
    spec = None if graph.scope.parent else read_stream_spec(graph.scope.model.proto)

    def list_computed_operands(value: Value) -> list[Value]:
        operands = (x for x in value.inputs[0].inputs if get_producer(x))
        return [x for x in operands if x not in inputs and not get_info(x).is_constant]

    names = set(spec.state.values() if spec else ())
    for output in graph.scope.graph.outputs:
        if output.name not in names or get_dtype(output) not in FLOAT_DTYPES:
            continue
        if (root := get_producer(output)) is None or any(
            graph.depends_on(x, root, {}) for x in inputs
        ):
            continue
        nodes = {value.inputs[0] for value in find_reachable([output], list_computed_operands)}
        is_cheap = all(get_op_type(node) in (*ELEMENTWISE, *LAYOUTS) for node in nodes)
        if is_cheap and all(map(graph.may_trace_backward, nodes)):
            yield output, nodes


def make_state_stores(
    backward: BackwardTracer, output: Value, domain: Domain, buffer: int
) -> list[Store]:
    """Spread each row of `output` over the points of one row of `domain`."""
    shape = backward.shapes.get_shape(output)
    points = make_coordinates(domain)
    rows = [point for point, size in zip(points, domain, strict=True) if size.static_value is None]
    columns = [(x, size) for x, size in zip(points, domain, strict=True) if size.static_value]
    row_shape = shape[: len(rows)]
    size = multiply_all(shape[len(rows) :]).static_value
    point_count = math.prod(extent.constant_term for _, extent in columns)
    if len(rows) > 1 or not size or size > point_count * _MAX_STORES_PER_POINT:
        raise UnfusableError("its state does not fit the transform's rows")
    row_index = []
    is_in_rows = []
    for row, extent in zip(rows, row_shape, strict=True):
        if not backward.shapes.has_equal_names(extent, domain[points.index(row)]):
            raise UnfusableError("its state has other rows than the transform")
        row_index.append(make_min(row, extent - 1))
        is_in_rows.append(row < extent)
    first = flatten_index([x for x, _ in columns], tuple(extent for _, extent in columns))
    stores = []
    for start in range(0, size, point_count):
        flat_index = [*row_index, make_min(first + start, to_int(size - 1))]
        flat_shape = (*row_shape, to_int(size))
        value = backward.trace(output, reshape_index(flat_index, flat_shape, shape))
        condition = make_and(first + start < size, *is_in_rows)
        stores.append(Store(buffer, flatten_index(flat_index, flat_shape), value, condition))
    for row, extent in zip(rows, row_shape, strict=True):
        backward.shapes.require(extent <= domain[points.index(row)], "a state has too many rows")
    return stores
