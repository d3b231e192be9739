"""stream: from an offline model to a stateful one that takes a chunk at a time."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack, cast

from onnx import helper

from .errors import ConversionError, UsageError
from .files import stage_output
from .graph.inputs import get_input_specs
from .graph.io import Model, ModelSource, load_model
from .graph.plugin_nodes import list_plugin_types
from .graph.protos import read_type
from .graph.stream_state import read_stream_spec
from .options import (
    Options,
    StreamOptions,
    list_data_files,
    make_unknown_name_error,
    require_known_options,
)
from .outputs import list_model_files, require_safe_model_outputs
from .passes.streaming.rewrite import rewrite_for_streaming
from .passes.streaming.signature import make_signature
from .profiles import parse_profile, select_shapes
from .progress import Progress, ignore_progress
from .results import Streaming, StreamSummary
from .stream_spec import StreamSpec, split_flag_values
from .verification.checks.outcome import raise_unless_passed
from .verification.streaming.offline import check_against_offline

_MAX_CHUNK = 1 << 20


def _parse_axes(model: Model, axis: Mapping[str, int] | Sequence[str] | str) -> dict[str, int]:
    """Return the time axis of each streamed input. It may be given by index or by name."""
    is_mapping = isinstance(axis, Mapping)
    texts = [f"{x}:{index}" for x, index in axis.items()] if isinstance(axis, Mapping) else axis
    inputs = {spec.name: spec for spec in get_input_specs(model.proto)}
    axes = {}
    for text in texts if is_mapping else split_flag_values(texts):
        name, _, label = text.rpartition(":")
        if not name:
            raise UsageError(f"Write the time axis as INPUT:AXIS, as in audio:1, not '{text}'.")
        if name not in inputs:
            raise make_unknown_name_error("input", name, inputs)
        extents = inputs[name].shape or ()
        index = int(label) if re.fullmatch(r"-?\d{1,3}", label) else len(extents)
        index = extents.index(label) if label in extents else index
        if not -len(extents) <= index < len(extents):
            raise UsageError(f"The input {inputs[name]} has no axis '{label}'.")
        if name in axes:
            raise UsageError(f"The input '{name}' is given two time axes.")
        axes[name] = index % len(extents)
    return axes


def _summarize_stream(model: Model, spec: StreamSpec, chunk: int) -> StreamSummary:
    graph = model.proto.graph
    types = {value.name: read_type(value.type) for value in (*graph.input, *graph.output)}
    counts = {name: int((types[name][1] or ())[spec.axes[name]] or 1) for name in spec.delay}
    state_bytes = sum(
        helper.tensor_dtype_to_np_dtype(types[name][0]).itemsize
        * math.prod(dim for dim in (types[name][1] or ())[1:] if isinstance(dim, int))
        for name in spec.state
    )
    input_delay = max(math.ceil(spec.delay[name] * chunk / counts[name]) for name in counts)
    return StreamSummary(chunk, chunk + input_delay, spec.delay, spec.state, state_bytes)


def stream(
    model: ModelSource,
    output: str | os.PathLike[str] | None = None,
    *,
    progress: Progress = ignore_progress,
    **options: Unpack[StreamOptions],
) -> Streaming:
    """Rewrites an offline model into a streaming one, and checks it. A failure writes nothing.

    Args:
        model: A path, an `onnx.ModelProto` or a graphsurgeon graph. It must not be converted.
        output: The path for the streaming model. If None, the model is only returned.
        progress: Called with an activity, its completed steps and its total steps.
        **options: `axis`, the time axis of each streamed input, as `"x:1"` or `{"x": 1}`; `chunk`,
            the elements along it in one step; `shapes`, which fixes other dynamic axes; and the
            check's `input`, `inputs`, `tolerance`, `atol`, `rtol` and `seed`.

    Returns:
        The streaming model, its latency and state, and the comparison with the offline model.

    Raises:
        UsageError: An option or a file is invalid, or `chunk` does not fit the model's strides.
        ConversionError: An operator cannot be streamed.
        ResultsDiffer: The check failed, or was inconclusive (`CheckInconclusive`).
    """
    require_known_options(options, StreamOptions)
    if not (axis := options.get("axis")) or (chunk := options.get("chunk")) is None:
        raise UsageError("Give the time axis and the chunk size, as in --axis audio:1 --chunk 256.")
    if isinstance(chunk, bool) or not hasattr(chunk, "__index__") or not 0 < chunk <= _MAX_CHUNK:
        raise UsageError(f"The chunk must be an integer from 1 to {_MAX_CHUNK}, not {chunk!r}.")
    chunk = int(chunk)
    offline = load_model(model)
    if read_stream_spec(offline.proto):
        raise UsageError(f"{offline.name} is a streaming model already; give the offline one.")
    if list_plugin_types(offline.proto):
        raise UsageError(f"{offline.name} has plugin nodes; stream the original, then convert it.")
    path = None if output is None else Path(output)
    input_files = list_model_files(model, offline) + list_data_files(options)
    require_safe_model_outputs(offline, input_files, output=path)
    profile = parse_profile(offline.proto, {"shapes": options.get("shapes")})
    shapes = select_shapes("opt", offline.proto, profile)
    signature = make_signature(get_input_specs(offline.proto), _parse_axes(offline, axis), shapes)

    progress("Rewriting", 0, 2)
    streaming = offline.copy()
    try:
        spec = rewrite_for_streaming(streaming, signature, chunk)
    except ConversionError as error:
        shapes_by_name = {x.name: x.shape or () for x in get_input_specs(offline.proto)}
        if not any(isinstance(shapes_by_name[x][i], int) for x, i in signature.axes.items()):
            raise
        raise ConversionError(
            f"{error} The model was exported at a fixed length, which its operators may store; "
            "a dynamic time axis avoids that."
        ) from error
    progress("Checking", 1, 2)
    checked = check_against_offline(offline, streaming, cast(Options, options))
    raise_unless_passed(checked)
    if path:
        with stage_output(path) as staged_path:
            streaming = replace(streaming.save(staged_path), base_directory=path.parent)
    summary = _summarize_stream(streaming, spec, chunk)
    return Streaming(
        summary, streaming.register_external_data(), str(path) if path else None, checked
    )
