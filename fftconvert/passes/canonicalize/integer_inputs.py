"""Widens the integer inputs whose type TensorRT lacks, such as 16-bit PCM."""

import onnx

from ...graph.inputs import WIDER_INPUT_DTYPES, get_input_specs
from ...graph.op_traits import Trait, has_trait
from ...graph.protos import iterate_graphs, iterate_nodes
from ...graph.tensorrt_support import format_dtype

_TYPE_ERASING_OP_TYPES = "Cast", "Shape", "Size"


def _find_copies(graph: onnx.GraphProto, name: str) -> set[str] | None:
    """Return `name` and its rearranged copies, or None if another type would change a result."""
    copies = {name}
    for node in iterate_nodes(graph):
        if copies.isdisjoint(node.input) or node.op_type in _TYPE_ERASING_OP_TYPES:
            continue
        if node.op_type == "CastLike" and node.input[1] not in copies:
            continue
        operands = {"Concat": node.input[:], "Pad": node.input[:3:2]}.get(node.op_type)
        is_copy = copies.issuperset(filter(None, operands or node.input[:1]))
        if not (is_copy and has_trait(node.op_type, Trait.LAYOUT)):
            return None
        copies.update(node.output)
    outputs = (value.name for inner in iterate_graphs(graph) for value in inner.output)
    return copies if copies.isdisjoint(outputs) else None


def widen_integer_inputs(model: onnx.ModelProto) -> list[str]:
    """Widen each input that is only rearranged and cast, and return a repair message for each."""
    repairs = []
    for spec in get_input_specs(model):
        dtype = WIDER_INPUT_DTYPES.get(spec.dtype)
        if dtype and (names := _find_copies(model.graph, spec.name)):
            for graph in iterate_graphs(model.graph):
                for value in (x for x in (*graph.input, *graph.value_info) if x.name in names):
                    value.type.tensor_type.elem_type = dtype
            repairs.append(
                f"widened the input '{spec.name}' from {format_dtype(spec.dtype)}, which TensorRT "
                f"lacks, to {format_dtype(dtype)}; feed it the same values"
            )
    return repairs
