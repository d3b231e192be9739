"""Propagates value infos through a model, node by node.

Stored shapes can be false, or true only at the size of the export. So they are trusted only for the
model's inputs. Where inference fails, they supply a dtype and a rank but no extent.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial

import numpy as np
import onnx
from onnx_graphsurgeon.logger.logger import G_LOGGER

from ...errors import UsageError
from ..dims import Shape, to_static_shape
from ..importer import import_graph
from ..io import Model
from ..ir import Node, Scope, Value, ValueInfo, get_constant, get_op_type
from ..op_traits import Trait, get_op_types
from ..protos import get_opset
from . import compute_rules, control_flow_rules, layout_rules
from .schema_rules import infer_by_schema

_RULES = layout_rules.RULES | compute_rules.RULES
_MALFORMED_NODE_ERRORS = (ArithmeticError, LookupError, ValueError)
"""Any other exception is a bug in the rule."""
_IMPURE_OP_TYPES = get_op_types(Trait.RANDOM | Trait.CONTROL_FLOW)
_SPECTRAL_OP_TYPES = get_op_types(Trait.SPECTRAL)
_get_signature = cache(inspect.signature)


def _make_tensor_info(
    model: Model, tensor: onnx.TensorProto | onnx.SparseTensorProto, *, is_constant: bool = True
) -> ValueInfo:
    """Return the info of a stored tensor, whose content is read on first use."""
    dims = tuple(tensor.dims)
    if isinstance(tensor, onnx.TensorProto):
        return ValueInfo(
            tensor.data_type, dims, None, is_constant, partial(model.read_array, tensor)
        )
    dtype = tensor.values.data_type
    return ValueInfo(
        dtype, dims, None, is_constant, lambda: model.read_array(model.densify_tensor(tensor))
    )


def _infer_constant(node: Node) -> ValueInfo:
    attribute = node.proto.attribute[0]
    content = onnx.helper.get_attribute_value(attribute)
    if attribute.name in ("value", "sparse_value"):
        return _make_tensor_info(node.scope.model, content)
    array = np.asarray(content)
    array = array.astype({"f": np.float32, "i": np.int64}[array.dtype.kind])
    return ValueInfo(
        onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, None, True, array
    )


def _infer_subgraph(node: Node, name: str, inputs: Sequence[ValueInfo]) -> list[ValueInfo]:
    return _infer_graph(node.scope.add_child(node, name), inputs)


def _apply_rule(node: Node, op_type: str, inputs: list[ValueInfo]) -> list[ValueInfo] | None:
    """Return the output infos of `node`, or None to defer to ONNX's inference."""
    if op_type in control_flow_rules.RULES:
        return control_flow_rules.RULES[op_type](node, partial(_infer_subgraph, node))
    if (rule := _RULES.get(op_type)) is None:
        return None
    # Validation counts the inputs only of nodes that have a schema.
    if "." in op_type or not onnx.defs.has(node.op, node.scope.opset):
        try:
            _get_signature(rule).bind(node, *inputs)
        except TypeError as error:
            raise ValueError(f"{op_type} does not take {len(inputs)} inputs") from error
    result = rule(node, *inputs)
    return [result] if isinstance(result, ValueInfo) else result


def _pad_with_unknown(infos: Sequence[ValueInfo]) -> Iterator[ValueInfo]:
    return itertools.chain(infos, iter(ValueInfo, None))


def infer_node(node: Node) -> None:
    """Set the infos of the outputs of `node` from those of its inputs."""
    scope = node.scope
    op_type = get_op_type(node)
    inputs = [value.info for value in node.inputs if value.name]
    node.index_maps.clear()  # A Loop body is inferred repeatedly, with other shapes.
    try:
        if op_type == "Constant":
            return scope.set_value_info(node.outputs[0], _infer_constant(node))
        outputs = _apply_rule(node, op_type, inputs)
    except _MALFORMED_NODE_ERRORS:
        outputs = [] if op_type == "Constant" or op_type in control_flow_rules.RULES else None
        # A transform's matcher reports its error. No pattern may match any other such node.
        node.is_malformed = op_type not in _SPECTRAL_OP_TYPES
    if outputs is None:
        outputs = infer_by_schema(node)
    is_pure = op_type in _SPECTRAL_OP_TYPES or not ("." in op_type or op_type in _IMPURE_OP_TYPES)
    is_constant = is_pure and bool(inputs) and all(info.is_constant for info in inputs)
    for value, info in zip(node.outputs, _pad_with_unknown(outputs), strict=False):
        info.is_constant = is_constant
        if scope.info_hook:
            scope.info_hook(node, info)
        scope.set_value_info(value, info)
        # Some shapes follow only from the content, as for a Range of floats or a NonZero.
        is_dynamic = info.is_constant and (
            info.shape is None or to_static_shape(info.shape) is None
        )
        if is_dynamic and (array := get_constant(value)) is not None:
            scope.set_value_info(
                value, ValueInfo(info.dtype, array.shape, is_constant=True, array=array)
            )


def _infer_initializers(scope: Scope, values: Sequence[Value]) -> None:
    """Set the info of each of `values` that has none yet, and so must be an initializer."""
    for value in values:
        if value.name and not value.is_inferred:
            owner = scope
            while value.name not in owner.initializers and owner.parent:
                owner = owner.parent
            info = ValueInfo()
            if (tensor := owner.initializers.get(value.name)) is not None:
                # A caller may override a default input. Before IR 4, every initializer was one.
                is_constant = (
                    value.name not in owner.input_names or scope.model.proto.ir_version < 4
                )
                info = _make_tensor_info(scope.model, tensor, is_constant=is_constant)
            scope.set_value_info(value, info)


def _infer_graph(scope: Scope, inputs: Sequence[ValueInfo]) -> list[ValueInfo]:
    """Infer every value of `scope`, and return the infos of its outputs."""
    graph = scope.graph
    for value, info in zip(graph.inputs, _pad_with_unknown(inputs), strict=False):
        scope.set_value_info(value, ValueInfo(info.dtype, info.shape))
    for node in graph.nodes:
        _infer_initializers(scope, node.inputs)
        infer_node(node)
    _infer_initializers(scope, graph.outputs)
    for value in graph.outputs:
        value.info.is_graph_output = True
    return [value.info for value in graph.outputs]


def infer_shapes(
    model: Model,
    shapes: Mapping[str, Shape] | None = None,
    info_hook: Callable[[Node, ValueInfo], None] | None = None,
) -> Scope:
    """Import `model`, infer every value, and return the scope of the main graph.

    `shapes` override the declared shapes of the inputs that they name.
    """
    try:
        # graphsurgeon warns about bfloat16 on standard output, which is reserved for reports.
        with G_LOGGER.suppress():  # type: ignore[no-untyped-call]
            graph = import_graph(model.proto.graph)
    except Exception as error:
        raise UsageError(f"{model.name} is not a valid model: {error}") from error
    scope = Scope(model, model.proto.graph, graph, get_opset(model.proto), info_hook=info_hook)
    _infer_graph(scope, [ValueInfo(shape=(shapes or {}).get(value.name)) for value in graph.inputs])
    return scope
