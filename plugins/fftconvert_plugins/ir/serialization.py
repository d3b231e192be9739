"""Format 1 of a pipeline: JSON text, and the concatenated values of its tables.

The JSON holds `nodes`, each `[op, attribute, *indices of earlier nodes]`, and a `body` of nested
records, each `{tag: [fields]}`, in which an expression is `{"node": index}`.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..symbolic.integers import make_extent
from ..symbolic.node import CONSTRUCTORS, FALSE, TRUE, Expr, Op, walk_nodes
from .expr import RESULT, Table, make_buffer, make_constant, make_table
from .stages import (
    Convolution,
    FilterBank,
    MinMaxReduction,
    OverlapAdd,
    Pipeline,
    Pointwise,
    Requirement,
    Store,
    Tensor,
    Transform,
)

_RECORDS: dict[str, tuple[type, tuple[str, ...]]] = {
    "Fused": (Pipeline, ("inputs", "outputs", "domain", "stages", "requirements")),
    "Tensor": (Tensor, ("dtype", "shape")),
    "Requirement": (Requirement, ("condition", "message")),
    "Store": (Store, ("buffer", "offset", "value", "condition")),
    "Transform": (Transform, ("values", "kind", "inverse", "axes", "lengths", "stores")),
    "Convolution": (Convolution, ("values", "axis", "stores")),
    "Bank": (FilterBank, ("values", "axis", "filter_count", "weights", "stores")),
    "Extremum": (MinMaxReduction, ("values", "operation", "axes", "stores")),
    "OverlapAdd": (OverlapAdd, ("values", "frame_axis", "axis", "hop", "stores")),
    "Map": (Pointwise, ("stores", "values")),
}
"""For each stored tag, the record's class and its fields in stored order."""


def serialize_pipeline(pipeline: Pipeline) -> tuple[bytes, NDArray[np.float32]]:
    nodes: list[list[Any]] = []
    tables = [np.zeros(0, np.float32)]
    indices: dict[Expr, int] = {}

    def encode_item(item: Any) -> Any:
        if isinstance(item, Expr):
            for node in walk_nodes([item], lambda node: node not in indices):
                if node not in indices:
                    attribute = node.attribute
                    if isinstance(node, Table):
                        attribute = sum(map(len, tables)), len(node.values)
                        tables.append(node.values)
                    indices[node] = len(nodes)
                    nodes.append([node.op, attribute, *map(indices.get, node.args)])
            return {"node": indices[item]}
        for tag, (record_type, field_names) in _RECORDS.items():
            if isinstance(item, record_type):
                return {tag: [encode_item(getattr(item, name)) for name in field_names]}
        return list(map(encode_item, item)) if isinstance(item, tuple) else item

    text = json.dumps({"body": encode_item(pipeline), "nodes": nodes}, separators=(",", ":"))
    return text.encode(), np.concatenate(tables)


def _decode_node(op: Op, attribute: Any, args: list[Any], tables: NDArray[np.float32]) -> Expr:
    """Converts attributes to numbers, so that no text from a file reaches a kernel's source."""
    match op:
        case Op.CONSTANT:
            return make_constant(attribute)
        case Op.BOOLEAN:
            return TRUE if attribute else FALSE
        case Op.RESULT:
            return RESULT[int(attribute)]
        case Op.BUFFER:
            return make_buffer(int(attribute))
        case Op.TABLE:
            start, size = attribute
            return make_table(tables[start:][:size].reshape(size))
        case Op.EXTENT:
            return make_extent(*map(int, attribute))
        case Op.COORDINATE:
            attribute = int(attribute)
    return CONSTRUCTORS[op](attribute, args)


def deserialize_pipeline(text: bytes, tables: NDArray[np.float32]) -> Any:
    """The result is not verified, and damaged text can raise any exception of a bad argument."""
    document = json.loads(text)
    nodes: list[Expr] = []
    for op, attribute, *operands in document["nodes"]:
        nodes.append(_decode_node(Op(op), attribute, [nodes[index] for index in operands], tables))

    def decode_item(item: Any) -> Any:
        if not isinstance(item, dict):
            return tuple(map(decode_item, item)) if isinstance(item, list) else item
        ((tag, content),) = item.items()
        if tag == "node":
            return nodes[content]
        record_type, field_names = _RECORDS[tag]
        return record_type(**dict(zip(field_names, map(decode_item, content), strict=True)))

    return decode_item(document["body"])
