"""Matches windows, mel filter banks and complex products, which TensorRT also rejects."""

from ...graph.ir import Node, Value, get_constant, get_known_shape
from ...graph.labeled_value import BIN, PART, LabeledValue
from ...graph.node_parameters import get_scalar_input
from ..errors import UnsupportedNodeError
from ..matches import ComplexProductSpec, CosineWindowSpec, TableSpec, TransformMatch
from .dft import require_shape, require_size
from .registry import MatchRegistry


def _match_constant(node: Node) -> TransformMatch | None:
    if (values := get_constant(node.outputs[0])) is None:
        return None
    result = LabeledValue(node.outputs[0], tuple(range(values.ndim)), values.shape)
    return TransformMatch(TableSpec(values), node, (), (result,), (node,))


def match_window(node: Node, registry: MatchRegistry) -> TransformMatch:
    size = require_size(node, "size", get_scalar_input(node, 0))
    alpha, beta = (25 / 46, 21 / 46) if node.scope.opset < 29 else (0.54, 0.46)
    coefficients = {
        "HannWindow": (0.5, -0.5),
        "HammingWindow": (node.attrs.get("alpha", alpha), -node.attrs.get("beta", beta)),
        "BlackmanWindow": (0.42, -0.5, 0.08),
    }[node.op]
    spec = CosineWindowSpec(coefficients, size, size if node.attrs.get("periodic", 1) else size - 1)
    return _match_constant(node) or TransformMatch(
        spec, node, (), (LabeledValue.from_labels(node.outputs[0], [BIN]),), (node,)
    )


def match_mel_bank(node: Node, registry: MatchRegistry) -> TransformMatch:
    if match := _match_constant(node):
        return match
    reason = f"has inputs {[value.name for value in node.inputs]} that are not valid constants"
    raise UnsupportedNodeError(node, reason, "export it with constant inputs")


def match_complex_product(node: Node, registry: MatchRegistry) -> TransformMatch:
    rank = max(len(require_shape(node, value)) for value in node.inputs)

    def label_axes(value: Value) -> LabeledValue:
        if get_known_shape(value)[-1:] != (2,):
            reason = f"reads '{value.name}', which is not complex"
            raise UnsupportedNodeError(node, reason, "give it a last axis of 2")
        return LabeledValue.from_labels(
            value, (*range(rank - len(get_known_shape(value)), rank - 1), PART)
        )

    spec = ComplexProductSpec(conjugate=node.op == "ComplexMulConj")
    sources = tuple(map(label_axes, node.inputs))
    return TransformMatch(spec, node, sources, (label_axes(node.outputs[0]),), (node,))
