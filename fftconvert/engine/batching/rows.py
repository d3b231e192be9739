"""Follows the rows of a batch through a graph, whose shapes were inferred at two batch sizes.

Each result must keep exactly one batch axis, which rules out reductions and products over it. The
rules here cover the operators that could mix rows and still keep that axis. An operator without a
rule is assumed to mix them.
"""

from collections.abc import Iterable

from ...graph.dims import Shape
from ...graph.einsum import parse_subscripts
from ...graph.index_map import ConcatMap, GatherMap, PadMap, SliceMap, get_index_map
from ...graph.ir import (
    Node,
    Scope,
    Value,
    get_constant,
    get_elements,
    get_known_shape,
    get_op_type,
    get_rank,
    get_shape,
)
from ...graph.node_parameters import get_dft_axis
from ...graph.op_traits import Trait, has_trait
from ...graph.plugin_nodes import is_plugin
from ...graph.protos import get_display_name, list_used_names
from .layouts import (
    Pair,
    RowLayout,
    RowsMixedError,
    find_batch_axis,
    make_strided_layout,
    require,
)
from .plugin_rows import find_output_strides

_SHAPE_ARGUMENTS = {
    "ConstantOfShape": {0},
    "Expand": {1},
    "Reshape": {1},
    "Resize": {3},
    "Slice": {1, 2},
    "Tile": {1},
}
"""The inputs that may hold the batch size, because they only give the result's shape."""
_FIRST_AXIS_OP_TYPES = frozenset(
    """
    AveragePool BatchNormalization Col2Im Conv ConvTranspose DepthToSpace GlobalAveragePool
    GlobalMaxPool GroupNormalization InstanceNormalization LRN LpPool MaxPool STFT SpaceToDepth
    """.split()
)
"""These process each index of their first input's first axis separately."""
_DEFAULT_AXES = {"Softmax": -1, "LogSoftmax": -1, "Hardmax": -1, "LpNormalization": -1, "TopK": -1}
"""These combine the elements along their attribute `axis`."""
_TRAILING_AXES_OP_TYPES = "LayerNormalization", "RMSNormalization"
_SHAPE_DETERMINED_OP_TYPES = (
    *("ArgMax", "ArgMin", "Expand", "Resize", "Tile", "Transpose"),
    *("DequantizeLinear", "QuantizeLinear"),
)
"""With one batched input, these keep the rows separate if they keep the batch axis's extent."""

type _Inputs = dict[int, RowLayout]
"""The layout of each input that has a batch axis, by its index."""


def _keeps_layout_rows(nodes: Pair[Node], axis: int) -> bool:
    """Whether a Slice, Split, Pad, Concat or Gather leaves the batch `axis` as it is."""
    match get_index_map(nodes[0]), get_index_map(nodes[1]):
        case SliceMap(ranges=small), SliceMap(ranges=large):
            others = (
                small[other] and small[other] == large[other] for other in small.keys() - {axis}
            )
            rows = small.get(axis)
            return all(others) and (axis not in small or bool(rows and rows.step == 1))
        case PadMap(amounts=amounts), _:
            return amounts[axis] == (0, 0)
        case ConcatMap(axis=used_axis) | GatherMap(axis=used_axis), _:
            return used_axis != axis
    return False


def _keeps_product_rows(node: Node, inputs: _Inputs, result_axis: int) -> bool:
    operands = node.inputs[:2] if node.op == "Gemm" else node.inputs
    if (subscripts := parse_subscripts(node, list(map(get_rank, operands)))) is None:
        return False
    labels = (subscripts[i][rows.axis] for i, rows in inputs.items() if i < len(operands))
    return {subscripts[-1][result_axis]} == set(labels)


def _keeps_rows(nodes: Pair[Node], inputs: _Inputs, result: Value, result_axis: int) -> bool:
    """Whether each row of `result` depends only on the same row of `inputs`."""
    node = nodes[0]
    op_type = get_op_type(node)
    axes = {index: rows.axis for index, rows in inputs.items()}
    if has_trait(op_type, Trait.ELEMENTWISE):
        offsets = (get_rank(result) - get_rank(node.inputs[index]) for index in axes)
        return {result_axis} == set(map(sum, zip(axes.values(), offsets, strict=True)))
    if has_trait(op_type, Trait.MATRIX_PRODUCT):
        return _keeps_product_rows(node, inputs, result_axis)
    if has_trait(op_type, Trait.RECURRENT):  # X and the initial states, and the sequence lengths.
        axis = 1 - node.attrs.get("layout", 0)
        return axes.items() <= {0: axis, 4: 0, 5: axis, 6: axis}.items()
    if op_type == "Concat":
        return len(axes) == len(node.inputs) and _keeps_layout_rows(nodes, result_axis)
    if op_type in ("Gather", "GatherND") and list(axes) == [1]:
        return True
    if op_type == "GridSample":
        return axes == {0: 0, 1: 0}
    if op_type in ("GatherElements", "ScatterElements"):
        is_aligned = axes == dict.fromkeys(range(len(node.inputs)), result_axis)
        return is_aligned and bool(node.attrs.get("axis", 0) % get_rank(result) != result_axis)
    if op_type == "ScatterND" and list(axes) == [0, 2]:
        return axes[0] >= get_known_shape(node.inputs[1])[-1]  # type: ignore[operator]
    if list(axes) != [0]:
        return False
    axis = axes[0]
    rank = get_rank(node.inputs[0])
    if op_type in _FIRST_AXIS_OP_TYPES:
        # The indices of a MaxPool count from the start of the batch.
        return axis == 0 and not node.attrs.get("training_mode") and result is node.outputs[0]
    if op_type in _TRAILING_AXES_OP_TYPES or (op_type in _DEFAULT_AXES and node.scope.opset < 13):
        default_axis = 1 if "max" in op_type else -1
        return bool(axis < node.attrs.get("axis", default_axis) % rank)
    if op_type in _DEFAULT_AXES:
        return bool(axis != node.attrs.get("axis", _DEFAULT_AXES[op_type]) % rank)
    if op_type == "DFT":
        return isinstance(dft_axis := get_dft_axis(node), int) and axis != dft_axis % rank
    if op_type == "CumSum":
        summed_axis = get_constant(node.inputs[1])
        return summed_axis is not None and axis != summed_axis.item() % rank
    if op_type == "GatherND":
        index_count = get_known_shape(node.inputs[1])[-1]
        return bool(axis >= node.attrs.get("batch_dims", 0) + index_count)
    if op_type == "Trilu":
        return axis < rank - 2
    if op_type in _SHAPE_DETERMINED_OP_TYPES or has_trait(op_type, Trait.REDUCTION):
        return True
    return _keeps_layout_rows(nodes, axis)


def _get_shapes(values: Iterable[Value]) -> Pair[Shape]:
    small, large = map(get_shape, values)
    if small is None or large is None:
        raise RowsMixedError
    return small, large


class RowTracker:
    """Starts from `input_names`, whose first axis is the batch axis."""

    def __init__(self, input_names: Iterable[str], batch_sizes: Pair[int]) -> None:
        self.layouts = dict.fromkeys(input_names, RowLayout(0))
        """The layout of each value that has a batch axis, by name."""
        self._batch_sizes = batch_sizes
        self._size_dependent: set[str] = set()
        """The values that have no batch axis, but may be computed from the batch size."""

    def find_mixing_node(self, scopes: Pair[Scope]) -> str | None:
        """Visit all nodes, and describe the first that may mix rows, if there is one."""
        for nodes in zip(scopes[0].graph.nodes, scopes[1].graph.nodes, strict=True):
            try:
                self._visit_node(nodes)
            except RowsMixedError:
                return f"{nodes[0].op} node '{get_display_name(nodes[0].proto)}'"
        return None

    def _visit_node(self, nodes: Pair[Node]) -> None:
        node = nodes[0]
        op_type = get_op_type(node)
        names = list_used_names(node.proto)
        if not any(name in self.layouts or name in self._size_dependent for name in names):
            return
        if op_type == "If":
            return self._visit_branches(nodes)
        require(not has_trait(op_type, Trait.CONTROL_FLOW))
        operands = list(enumerate(node.inputs[:1] if op_type == "CastLike" else node.inputs))
        is_shape_query = op_type in ("Shape", "Size")
        inputs = {i: self.layouts[v.name] for i, v in operands if v.name in self.layouts}
        size_inputs = {i for i, value in operands if value.name in self._size_dependent}
        strides = None
        if inputs and is_plugin(node.proto):
            require(not size_inputs and all(get_shape(value) is not None for _, value in operands))
            strides = find_output_strides(
                nodes, [inputs.get(i) for i, _ in operands], self._batch_sizes
            )
        for index, results in enumerate(zip(node.outputs, nodes[1].outputs, strict=True)):
            if not (result := results[0]).name:
                continue
            shapes = _get_shapes(results)
            if (layout := find_batch_axis(shapes, self._batch_sizes)) is None:
                require(is_shape_query or not inputs)
                small, large = map(get_elements, results)
                if (inputs or size_inputs) and (small is None or small != large):
                    self._size_dependent.add(result.name)
                continue
            require(size_inputs <= _SHAPE_ARGUMENTS.get(op_type, set()))
            if strides:
                layout = make_strided_layout(layout, shapes[0], strides[index])
            elif not inputs:  # Every row is a copy of one constant.
                require(op_type in ("ConstantOfShape", "Expand", "Tile"))
                require(op_type != "Tile" or get_known_shape(node.inputs[0])[layout.axis] == 1)
            elif has_trait(op_type, Trait.RESHAPE):
                require(list(inputs) == [0])
                stride = inputs[0].get_stride(get_known_shape(node.inputs[0]))
                layout = make_strided_layout(layout, shapes[0], stride)
            else:
                steps = {rows.step for rows in inputs.values()}
                extents = {get_known_shape(node.inputs[i])[x.axis] for i, x in inputs.items()}
                require(len(steps) == 1 and extents == {shapes[0][layout.axis]})
                require(_keeps_rows(nodes, inputs, result, layout.axis))
                layout = RowLayout(layout.axis, steps.pop())
            self.layouts[result.name] = layout

    def _visit_branches(self, nodes: Pair[Node]) -> None:
        node = nodes[0]
        condition = node.inputs[0].name
        require(condition not in self.layouts and condition not in self._size_dependent)
        keys = [key for key in node.scope.children if key[0] == node.position]
        branch_layouts = set()
        for key in keys:
            require(key in nodes[1].scope.children)
            branch = node.scope.children[key]
            require(not self.find_mixing_node((branch, nodes[1].scope.children[key])))
            names = [value.name for value in branch.graph.outputs]
            require(self._size_dependent.isdisjoint(names))
            branch_layouts.add(tuple(map(self.layouts.get, names)))
        require(len(branch_layouts) == 1)
        for result, layout in zip(node.outputs, branch_layouts.pop(), strict=True):
            if layout:
                require(get_shape(result) is not None)
                self.layouts[result.name] = layout
