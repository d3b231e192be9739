"""ONNX's own inference, one node at a time, for operators that have no rule here."""

import contextlib
from functools import lru_cache

import onnx
from onnx import helper

from ..dims import Dim
from ..ir import Node, ValueInfo, make_info
from ..protos import STANDARD_DOMAINS, DeclaredShape, read_type

type _InputKey = tuple[int, DeclaredShape | None, tuple[int, ...] | None] | None
"""The dtype, shape and constant elements of an input, or None for an omitted one."""


def _make_input_protos(
    node: onnx.NodeProto, inputs: tuple[_InputKey, ...]
) -> tuple[dict[str, onnx.TypeProto], dict[str, onnx.TensorProto]]:
    types = {}
    tensors = {}
    for name, key in zip(node.input, inputs, strict=True):
        if key:
            dtype, dims, content = key
            types[name] = helper.make_tensor_type_proto(dtype, dims)
            if content is not None:
                shape = [dim for dim in dims or () if isinstance(dim, int)]
                tensors[name] = helper.make_tensor(name, dtype, shape, content)
    return types, tensors


@lru_cache(maxsize=4096)
def _infer_operator(
    serialized_node: bytes, inputs: tuple[_InputKey, ...], opset: int
) -> dict[str, onnx.TypeProto]:
    """Models repeat their layers, so this is cached by a node whose names are canonical."""
    node = onnx.NodeProto.FromString(serialized_node)
    schema = onnx.defs.get_schema(node.op_type, opset)
    return onnx.shape_inference.infer_node_outputs(schema, node, *_make_input_protos(node, inputs))


def _infer_function_call(
    node: onnx.NodeProto, inputs: tuple[_InputKey, ...], owner: onnx.ModelProto, *, strict: bool
) -> dict[str, onnx.TypeProto]:
    """Infer a call of one of the local functions of `owner`."""
    types, tensors = _make_input_protos(node, inputs)
    variables = [helper.make_value_info(name, types[name]) for name in types if name not in tensors]
    graph = helper.make_graph([node], "call", variables, [], list(tensors.values()))
    model = helper.make_model(graph, opset_imports=owner.opset_import, functions=owner.functions)
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=strict)
    return {value.name: value.type for value in inferred.graph.value_info}


def _run_onnx_inference(node: Node, *, strict: bool) -> list[ValueInfo]:
    """Return the output infos of `node`, or raise whatever ONNX's inference raises."""
    dim_names: dict[Dim, str] = {}

    def encode_dim(dim: Dim) -> int | str:
        return dim if isinstance(dim, int) else dim_names.setdefault(dim, f"d{len(dim_names)}")

    def encode_info(info: ValueInfo) -> _InputKey:
        dims = None if info.shape is None else tuple(map(encode_dim, info.shape))
        content = (
            tuple(info.elements.flat) if info.is_constant and info.elements is not None else None
        )
        return info.dtype, dims, content

    inputs = tuple(encode_info(value.info) if value.name else None for value in node.inputs)
    proto = onnx.NodeProto(op_type=node.op, domain=node.domain, attribute=node.proto.attribute)
    proto.input.extend(f"in{index}" if key else "" for index, key in enumerate(inputs))
    proto.output.extend(f"out{index}" for index in range(len(node.outputs)))
    types = {}
    if proto.domain in STANDARD_DOMAINS:
        types = _infer_operator(proto.SerializeToString(), inputs, node.scope.opset)
    elif node.scope.model.proto.functions:
        proto.overload = node.proto.overload
        types = _infer_function_call(proto, inputs, node.scope.model.proto, strict=strict)
    named_dims: dict[str | None, Dim] = {name: dim for dim, name in dim_names.items()}
    return [
        make_info(dtype, dims and (d if isinstance(d, int) else named_dims.get(d) for d in dims))
        for dtype, dims in (read_type(types.get(name, onnx.TypeProto())) for name in proto.output)
    ]


def infer_by_schema(node: Node) -> list[ValueInfo]:
    """Return the output infos that ONNX infers. A shape error goes to `node.schema_error`."""
    node.schema_error = None
    try:
        return _run_onnx_inference(node, strict=True)
    except Exception as error:  # ONNX also raises for a type error or a missing schema.
        _, marker, message = str(error).rpartition("[ShapeInferenceError]")
        if marker and "[TypeInferenceError]" not in message:
            node.schema_error = " ".join(message.split()).rstrip(".")
    # A local function may hold a node that only runtimes accept, and still have known outputs.
    if node.domain:
        with contextlib.suppress(Exception):
            return _run_onnx_inference(node, strict=False)
    return []
