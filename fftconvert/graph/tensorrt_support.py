"""Predicts which nodes TensorRT's parser rejects, without loading TensorRT."""

import onnx

from ..results import Refusal
from .foreign import COMPLEX_DTYPES
from .inputs import WIDER_INPUT_DTYPES, get_input_specs
from .plugin_nodes import is_plugin
from .protos import (
    STANDARD_DOMAINS,
    get_attributes,
    get_display_name,
    iterate_graphs,
    iterate_model_nodes,
)

# The operators that TensorRT-RTX 1.7's parser cannot import. A test checks this list against it.
UNSUPPORTED_OP_TYPES = frozenset(
    """
    AffineGrid Bernoulli BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad
    Col2Im Compress ConcatFromSequence ConvInteger CumProd DFT DeformConv DequantizePacked Det
    DynamicQuantizeLinear Expm1 GeGLU GroupedMatMul ImageDecoder Log1p LogCumSumExp MatMulInteger
    MaxRoiPool MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional
    OptionalGetElement OptionalHasElement Pack QLinearConv QLinearMatMul RegexFullMatch SequenceAt
    SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap
    SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit SwiGLU
    TfIdfVectorizer Unique Unpack
    """.split()
)


def get_unsupported_reason(node: onnx.NodeProto) -> str | None:
    """Return why TensorRT rejects `node`, which must be neither a plugin nor a function call."""
    if node.domain not in STANDARD_DOMAINS:
        return f"an operator of the domain '{node.domain}' needs a TensorRT plugin of its name"
    if node.op_type == "DFT":
        return "TensorRT-RTX has no such operator, and TensorRT takes only some, from 11.2 on"
    if node.op_type in ("DeformConv", "NonZero"):
        return f"TensorRT-RTX has no {node.op_type}, though TensorRT does"
    if node.op_type in UNSUPPORTED_OP_TYPES:
        return "TensorRT has no such operator"
    if (
        node.op_type.startswith("Scatter")
        and get_attributes(node).get("reduction", b"none") != b"none"
    ):
        if node.op_type == "ScatterElements":
            return "TensorRT-RTX's ScatterElements takes no reduction, though TensorRT's does"
        return f"TensorRT's {node.op_type} takes no reduction"
    return None


def find_unsupported_initializers(graph: onnx.GraphProto) -> list[tuple[str, str]]:
    """Return the name of each initializer that TensorRT rejects, with the reason."""
    complex_tensors = [t for t in graph.initializer if t.data_type in COMPLEX_DTYPES]
    return [
        *((tensor.name, "TensorRT has no complex types") for tensor in complex_tensors),
        *((t.values.name, "TensorRT reads no sparse weights") for t in graph.sparse_initializer),
    ]


def format_dtype(dtype: int) -> str:
    return str(onnx.TensorProto.DataType.Name(dtype)).lower()


def find_unsupported_inputs(model: onnx.ModelProto) -> list[Refusal]:
    return [
        Refusal(
            f"the input '{spec.name}'",
            "",
            f"TensorRT has no {format_dtype(spec.dtype)}; convert widens such an input only if "
            "the model casts it before any arithmetic",
        )
        for spec in get_input_specs(model)
        if spec.dtype in WIDER_INPUT_DTYPES
    ]


def find_unsupported_nodes(model: onnx.ModelProto) -> list[Refusal]:
    functions = {(function.domain, function.name) for function in model.functions}
    weights = (
        pair
        for graph in iterate_graphs(model.graph)
        for pair in find_unsupported_initializers(graph)
    )
    refusals = [Refusal(name, "Constant", reason) for name, reason in weights]
    return (
        find_unsupported_inputs(model)
        + refusals
        + [
            Refusal(get_display_name(node), node.op_type, reason)
            for node in iterate_model_nodes(model)
            if not (is_plugin(node) or (node.domain, node.op_type) in functions)
            and (reason := get_unsupported_reason(node))
        ]
    )
