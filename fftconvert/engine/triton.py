"""Triton's config.pbtxt for an engine."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf.text_encoding import CEscape

CONFIG_HEADER = "# Written by fftconvert package, which keeps this file once it is edited: "
_TRITON_TYPE_NAMES = {"FLOAT": "FP32", "HALF": "FP16"}

type TensorDescription = dict[str, Any]
"""An engine's input or output: `name`, `is_input`, `dtype`, `shape` and `is_shape_tensor`."""


@dataclass(frozen=True)
class TritonModel:
    """What a configuration must agree with."""

    tensors: list[TensorDescription]
    max_batch_size: int = 0
    """If it is not 0, the first axis of every tensor is the batch axis."""
    profile_count: int = 1
    scheduler: Sequence[str] = ()
    """The lines of a scheduler to use instead of `dynamic_batching`."""


def quote_name(name: str) -> str:
    return f'"{CEscape(name.encode(), as_utf8=False)}"'


def format_data_type(tensor: TensorDescription) -> str:
    return f"TYPE_{_TRITON_TYPE_NAMES.get(tensor['dtype'], tensor['dtype'])}"


def format_tensor(
    tensor: TensorDescription, *, is_batched: bool, settings: Sequence[str] = ()
) -> str:
    """Return the `input` or `output` field, which ends with the lines `settings`."""
    dims = tensor["shape"][is_batched:]
    lines = [
        f"name: {quote_name(tensor['name'])}",
        f"data_type: {format_data_type(tensor)}",
        f"dims: {dims or [1]}",
    ]
    if is_batched and not dims:  # Triton requires an axis besides the batch axis.
        lines.append("reshape { shape: [] }")
    if tensor["is_shape_tensor"]:
        lines.append("is_shape_tensor: true")
    body = "".join(f"  {line}\n" for line in (*lines, *settings))
    return f"{'input' if tensor['is_input'] else 'output'} {{\n{body}}}"


def format_profile_field(profile_count: int) -> str:
    """Return the field without which an instance uses only the first profile."""
    return f"profile: [{', '.join(quote_name(str(index)) for index in range(profile_count))}]"


def _add_header(body: str) -> str:
    return f"{CONFIG_HEADER}{hashlib.sha256(body.encode()).hexdigest()[:16]}\n{body}"


def format_triton_config(model: TritonModel) -> str:
    """Return a config with explicit shapes, or Triton would batch along a dynamic first axis."""
    is_batched = model.max_batch_size > 0
    lines = ['platform: "tensorrt_plan"', f"max_batch_size: {model.max_batch_size}"]
    lines += [format_tensor(tensor, is_batched=is_batched) for tensor in model.tensors]
    lines += model.scheduler or ["dynamic_batching { }"] * is_batched
    if model.profile_count > 1:
        lines.append(f"instance_group {{ {format_profile_field(model.profile_count)} }}")
    return _add_header("\n".join(lines) + "\n")


def is_unedited(config: str) -> bool:
    return config == _add_header(config.partition("\n")[2])
