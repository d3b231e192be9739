"""Triton's config.pbtxt for a streaming model: `sequence_batching` with implicit state."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..profiles import Profile
from .triton import TritonModel, format_data_type, quote_name

_MAX_IDLE_MICROSECONDS = 10_000_000
"""Triton's default of 1 s would drop the state of a client that pauses."""


def _format_state(tensor: dict[str, Any], output: str, initial_shape: list[int]) -> Iterator[str]:
    data_type = format_data_type(tensor)
    yield "  state {"
    yield f"    input_name: {quote_name(tensor['name'])}"
    yield f"    output_name: {quote_name(output)}"
    yield f"    data_type: {data_type}"
    yield f"    dims: {tensor['shape']}"
    fields = f"data_type: {data_type} dims: {initial_shape} zero_data: true"
    yield f'    initial_state {{ name: "zeros" {fields} }}'
    yield "  }"


def add_sequence_batching(
    model: TritonModel, state: Mapping[str, str], profile: Profile
) -> TritonModel:
    """Return a model whose clients send and receive no state. Each sequence starts from zeros."""
    hidden = {*state, *state.values()}
    # Unlike an input, a state cannot be reshaped, so it needs an axis besides the batch axis.
    can_batch = all(len(x["shape"]) > 1 for x in model.tensors if x["name"] in hidden) and all(
        shapes["min"][0] == 1 for shapes in profile.values() if model.max_batch_size
    )
    max_batch_size = model.max_batch_size if can_batch else 0
    first_axis = 1 if max_batch_size else 0
    tensors = [tensor | {"shape": tensor["shape"][first_axis:]} for tensor in model.tensors]
    lines = [
        "sequence_batching {",
        f"  max_sequence_idle_microseconds: {_MAX_IDLE_MICROSECONDS}",
        # Unlike the direct strategy, this one runs no idle row, and holds more streams than rows.
        f"  oldest {{ max_candidate_sequences: {4 * max(max_batch_size, 16)} }}",
    ]
    for tensor in tensors:
        if (name := tensor["name"]) in state:
            initial_shape = (
                profile[name]["min"][first_axis:] if name in profile else tensor["shape"]
            )
            lines += _format_state(tensor, state[name], list(initial_shape))
    visible = [tensor for tensor in model.tensors if tensor["name"] not in hidden]
    return replace(model, tensors=visible, max_batch_size=max_batch_size, scheduler=[*lines, "}"])
