"""The feeds of each step: generated noise, or the user's signal split into chunks."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np

from ...errors import UsageError
from ...graph.builder import remove_inputs
from ...graph.inputs import StaticShape, get_input_specs
from ...graph.io import Model
from ...graph.ir import Array
from ...graph.shape_inference.propagation import infer_shapes
from ...graph.stream_state import read_stream_spec
from ...options import AUDIO_SUFFIXES, CheckOptions, Options, parse_single_inputs
from ...stream_spec import StreamSpec
from ..inputs.generator import InputGenerator, Shapes, get_runtime_dtype
from ..inputs.pcm import infer_pcm_format
from ..inputs.user_data import read_arrays, read_user_data
from ..inputs.user_inputs import UserInputs

_MIN_STEP_COUNT = 48
_GAIN_PERIOD = 13
"""The generated signal's level rises and falls with this period, in steps."""

type Feeds = dict[str, Array]


@dataclass(frozen=True)
class StreamRequest:
    spec: StreamSpec
    signals: UserInputs


@dataclass(frozen=True)
class StreamCase:
    name: str
    steps: list[Feeds]
    """The inputs of each step, other than the state."""
    initial_state: Feeds
    shapes: Shapes
    """Those of all inputs in one step."""


def read_user_signals(model: Model, spec: StreamSpec, options: CheckOptions) -> UserInputs:
    """Read the options `input` and `inputs`, whose arrays may be any number of chunks long."""
    if options.get("inputs") is None and not options.get("input"):
        return UserInputs()
    relaxed = model.copy()
    remove_inputs(relaxed.proto.graph, set(spec.state))
    values = parse_single_inputs(options)
    for value in relaxed.proto.graph.input:
        extents = list(value.type.tensor_type.shape.dim)
        source = values.get(value.name)
        if spec.axes:
            extents = [extents[spec.axes[value.name]]] if value.name in spec.axes else []
        elif (
            isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in AUDIO_SUFFIXES
        ):
            extents = sorted(extents, key=lambda extent: extent.dim_value)[-1:]
        elif isinstance(source, int | float) or (
            isinstance(source, str) and not source.endswith(".npy")
        ):
            extents = []
        for extent in extents:
            extent.Clear()
    data = read_user_data(relaxed, cast(Options, {k: options.get(k) for k in ("input", "inputs")}))
    return data.user_inputs


def read_stream_request(model: Model, options: Options) -> tuple[StreamRequest | None, Options]:
    """Return the request for a streaming `model`, and the options for the checks of one step.

    The user's inputs are one step if they include a state or expected outputs, as a replay does.
    """
    if (spec := read_stream_spec(model.proto)) is None:
        return None, options
    names = read_arrays(options.get("inputs"), "given inputs")[1] | parse_single_inputs(options)
    if options.get("expected") is not None or not spec.state.keys().isdisjoint(names):
        return StreamRequest(spec, UserInputs()), options
    signals = read_user_signals(model, spec, options)
    return StreamRequest(spec, signals), options | {"inputs": None, "input": dict(signals.fills)}


def _split_signal(name: str, array: Array, shape: StaticShape, axis: int | None) -> list[Array]:
    """Return the chunks of `array`, the last one padded with zeros; none if it is one chunk."""
    if axis is None:
        axes = [
            i for i, pair in enumerate(zip(array.shape, shape, strict=True)) if len(set(pair)) > 1
        ]
        if len(axes) > 1:
            raise UsageError(
                f"The input '{name}' has the shape {list(array.shape)}, which differs from one "
                f"chunk, {list(shape)}, along more than one axis."
            )
        if not axes:
            return []
        (axis,) = axes
    if not array.shape[axis]:
        raise UsageError(f"The input '{name}' is empty.")
    padding = [(0, -array.shape[axis] % shape[axis] if i == axis else 0) for i in range(array.ndim)]
    padded = np.pad(array, padding)
    return list(np.split(padded, padded.shape[axis] // shape[axis], axis))


def count_delay_steps(model: Model, spec: StreamSpec) -> int:
    """Return the steps until every output has produced its first offline element."""
    outputs = (value for value in model.proto.graph.output if value.name in spec.axes)
    counts = {x.name: x.type.tensor_type.shape.dim[spec.axes[x.name]].dim_value for x in outputs}
    return max((math.ceil(spec.delay.get(x, 0) / (n or 1)) for x, n in counts.items()), default=0)


def _repeat_rows(model: Model, shapes: Shapes, user_inputs: UserInputs) -> UserInputs:
    """Repeat a single batch row, such as that of a sound file, to the batch size in `shapes`."""
    arrays = dict(user_inputs.arrays)
    for spec in get_input_specs(model.proto):
        for axis, dim in enumerate(spec.shape or () if spec.name in arrays else ()):
            if isinstance(dim, str) and arrays[spec.name].shape[axis] == 1:
                arrays[spec.name] = arrays[spec.name].repeat(shapes[spec.name][axis], axis)
    return replace(user_inputs, arrays=arrays)


def _resolve_shapes(
    model: Model, shapes: Shapes, user_inputs: UserInputs
) -> dict[str, StaticShape]:
    """Give each named dynamic axis the extent that it has in the user's arrays."""
    inputs = get_input_specs(model.proto)
    named = {
        dim: extent
        for spec in inputs
        if spec.name in user_inputs.arrays
        for dim, extent in zip(spec.shape or (), user_inputs.arrays[spec.name].shape, strict=False)
        if isinstance(dim, str)
    }
    return {
        spec.name: tuple(
            named.get(dim, extent) if isinstance(dim, str) else extent
            for dim, extent in zip(spec.shape or shapes[spec.name], shapes[spec.name], strict=False)
        )
        for spec in inputs
    }


def make_stream_case(
    model: Model, spec: StreamSpec, shapes: Shapes, user_inputs: UserInputs, seed: int
) -> StreamCase:
    """`shapes` are those of one step. Each input that the user did not give carries noise."""
    user_inputs = _repeat_rows(model, shapes, user_inputs)
    shapes = _resolve_shapes(model, shapes, user_inputs)
    inputs = [x for x in get_input_specs(model.proto) if x.name not in spec.state]
    integers = [
        x for x in inputs if x.name in spec.axes and get_runtime_dtype(x.dtype).kind in "iu"
    ]
    pcm_formats = {x.name: infer_pcm_format(infer_shapes(model), x) for x in integers}
    generator = InputGenerator(inputs, seed, pcm_formats)
    chunks = {
        name: pieces
        for name, array in user_inputs.arrays.items()
        if (name in spec.axes or not spec.axes)
        and (pieces := _split_signal(name, array, shapes[name], spec.axes.get(name)))
    }
    delay_steps = count_delay_steps(model, spec)
    # Each history must be overwritten, and each delayed output must run for some time.
    step_count = _MIN_STEP_COUNT + 3 * delay_steps + spec.history_steps
    if chunks:
        step_count = max(map(len, chunks.values())) + delay_steps
    # An input that holds the clip's length must not mask the signal.
    length = 2 * step_count * spec.chunk if spec.chunk else None
    constants = generator.generate_feeds(shapes, length=length) | user_inputs.make_feeds(shapes)
    is_streamed = {x.name: x.name in spec.axes or not spec.axes for x in inputs}
    steps = []
    for step in range(step_count):
        noise = replace(generator, seed=seed * step_count + step).generate_feeds(shapes)
        gain = 0.02 * 1.5 ** abs(step % _GAIN_PERIOD - _GAIN_PERIOD // 2)
        feeds = dict(constants)
        for name, array in noise.items():
            if name in chunks:
                pieces = chunks[name]
                feeds[name] = pieces[step] if step < len(pieces) else np.zeros_like(pieces[0])
            elif is_streamed[name] and name not in user_inputs:
                feeds[name] = array * array.dtype.type(gain) if array.dtype.kind == "f" else array
        steps.append(feeds)
    states = (x for x in get_input_specs(model.proto) if x.name in spec.state)
    initial_state = {x.name: np.zeros(shapes[x.name], get_runtime_dtype(x.dtype)) for x in states}
    name = f"{step_count} chunks of {user_inputs.description if chunks else 'noise'}"
    return StreamCase(name, steps, initial_state, shapes)


def perturb_feeds(feeds: Mapping[str, Array], amplitude: float, seed: int) -> Feeds:
    """Add noise of `amplitude` times each array's peak. Zeros stay exact."""
    rng = np.random.default_rng(seed)
    perturbed = dict(feeds)
    for name, array in feeds.items():
        if array.dtype.kind == "f":
            noise = rng.standard_normal(array.shape) * amplitude * np.abs(array).max(initial=0)
            perturbed[name] = (array + noise * (array != 0)).astype(array.dtype)
    return perturbed
