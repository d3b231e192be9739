"""The `metadata_props` entries that record how a model was converted."""

import json
from collections.abc import Sequence

import onnx

from ..errors import UsageError

FP16_SUFFIX = "/fp16"
"""The name suffix of a value's fp16 counterpart, on the other side of a Cast."""
_FORMAT_VERSION = "1"
_KEY_PREFIX = "fftconvert."


def read_metadata(model: onnx.ModelProto) -> dict[str, str]:
    """Return the converter's entries, without the prefix of their keys."""
    entries = (entry for entry in model.metadata_props if str(entry.key).startswith(_KEY_PREFIX))
    return {entry.key.removeprefix(_KEY_PREFIX): str(entry.value) for entry in entries}


def set_metadata_entries(model: onnx.ModelProto, **values: str) -> None:
    entries = {entry.key: entry for entry in model.metadata_props}
    for name, value in values.items():
        key = _KEY_PREFIX + name
        (entries.get(key) or model.metadata_props.add(key=key)).value = str(value)


def write_metadata(model: onnx.ModelProto, target: str, precision: str) -> None:
    set_metadata_entries(model, format=_FORMAT_VERSION, target=target, precision=precision)


def is_fp16(model: onnx.ModelProto) -> bool:
    return "fp16" in read_metadata(model)


def mark_as_fp16(model: onnx.ModelProto, fp32_nodes: Sequence[str] = ()) -> None:
    """`fp32_nodes` names the nodes that stay in fp32 although the default rules convert them."""
    set_metadata_entries(model, fp16="1")
    if fp32_nodes:
        set_metadata_entries(model, keep_fp32=json.dumps(fp32_nodes))


def read_fp32_nodes(model: onnx.ModelProto) -> list[str]:
    """Return the names that `mark_as_fp16` stored. Raises UsageError if the entry is damaged."""
    try:
        return list(map(str, json.loads(read_metadata(model).get("keep_fp32", "[]"))))
    except (ValueError, TypeError):
        raise UsageError(f"The metadata '{_KEY_PREFIX}keep_fp32' is not a JSON list.") from None


def remove_metadata_entry(model: onnx.ModelProto, name: str) -> None:
    for index in reversed(range(len(model.metadata_props))):
        if model.metadata_props[index].key == _KEY_PREFIX + name:
            del model.metadata_props[index]
