"""Upgrades a model's opset to the version that the generated nodes need."""

import onnx

from ..errors import ConversionError
from .builder import remove_inputs
from .io import Model
from .protos import STANDARD_DOMAINS, get_attributes, get_opset, iterate_nodes
from .sparse import hide_sparse_tensors

MIN_OPSET = 13
_ALLOWZERO_OPSET = 14


def _set_opset(model: onnx.ModelProto, version: int) -> str:
    old_version = get_opset(model)
    for body in (model, *model.functions):
        for imported in body.opset_import:
            if imported.domain in STANDARD_DOMAINS and (body is model or old_version >= MIN_OPSET):
                imported.version = version
    if model.ir_version < 4:  # Initializers were listed as inputs, and would become overridable.
        remove_inputs(model.graph, {tensor.name for tensor in model.graph.initializer})
    model.ir_version = max(model.ir_version, 7)
    return f"upgraded opset {old_version} to {version}"


def upgrade_to_min_opset(model: Model) -> str:
    try:
        with hide_sparse_tensors(model):
            upgraded = onnx.version_converter.convert_version(model.proto, MIN_OPSET)
            model.proto.graph.CopyFrom(upgraded.graph)
    except Exception as error:
        raise ConversionError(
            f"{model.name} cannot be upgraded from opset {get_opset(model.proto)}; "
            "export it with opset 17."
        ) from error
    return _set_opset(model.proto, MIN_OPSET)


def upgrade_opset_for_allowzero(model: onnx.ModelProto) -> list[str]:
    """Upgrade to opset 14 if a generated Reshape needs `allowzero`. Other nodes are unaffected."""
    is_needed = get_opset(model) < _ALLOWZERO_OPSET and any(
        node.op_type == "Reshape" and "allowzero" in get_attributes(node)
        for node in iterate_nodes(model.graph)
    )
    return [_set_opset(model, _ALLOWZERO_OPSET)] if is_needed else []
