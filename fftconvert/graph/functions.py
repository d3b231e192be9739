"""Inlines the local functions that contain transforms, and keeps the others."""

import onnx

from ..errors import UsageError
from .foreign import get_foreign_name
from .io import Model
from .op_traits import Trait, get_op_types
from .protos import iterate_nodes
from .sparse import hide_sparse_tensors

SPECTRAL_OP_TYPES = frozenset(name.rpartition(".")[2] for name in get_op_types(Trait.SPECTRAL))
"""The operator types of `Trait.SPECTRAL`, without their domains."""

type _FunctionId = tuple[str, str, str]


def _has_transform(function: onnx.FunctionProto, spectral_ids: set[_FunctionId]) -> bool:
    return any(
        node.op_type in SPECTRAL_OP_TYPES
        or get_foreign_name(node)
        or (node.domain, node.op_type, node.overload) in spectral_ids
        or (node.op_type.startswith("Scatter") and any(a.s == b"add" for a in node.attribute))
        for node in iterate_nodes(function)
    )


def inline_spectral_functions(model: Model) -> list[str]:
    """Inline every function that contains or calls a transform, and return their names."""
    remaining = {(f.domain, f.name, f.overload): f for f in model.proto.functions}
    spectral_ids: set[_FunctionId] = set()
    while new_ids := {key for key, f in remaining.items() if _has_transform(f, spectral_ids)}:
        spectral_ids |= new_ids
        remaining = {key: f for key, f in remaining.items() if key not in new_ids}
    called_ids = ((n.domain, n.op_type, n.overload) for n in iterate_nodes(model.proto.graph))
    if not spectral_ids or spectral_ids.isdisjoint(called_ids):
        return []
    inline_functions(model, spectral_ids)
    return sorted({name for _, name, _ in spectral_ids})


def inline_functions(model: Model, function_ids: set[_FunctionId] | None = None) -> None:
    """Inline the local functions in `function_ids`, or by default all of them."""
    if not model.proto.functions:
        return
    # onnx.inliner ignores a function's default attributes, so onnx_ir's inliner is used.
    import onnx_ir
    from onnx_ir.passes.common import InlinePass

    try:
        with hide_sparse_tensors(model):
            ir_model = onnx_ir.from_proto(model.proto)
            InlinePass(lambda f: function_ids is None or f.identifier() in function_ids)(ir_model)
            model.proto = onnx_ir.to_proto(ir_model)
    except (onnx_ir.passes.PassError, ValueError, RuntimeError) as error:
        raise UsageError(f"{model.name} has a local function that is not valid: {error}") from error
