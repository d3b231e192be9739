"""Reads and declares the state tensors of a streaming model."""

from collections.abc import Mapping

import onnx

from ..errors import UsageError
from ..stream_spec import StatePairs, StreamSpec, parse_state_pairs, parse_stream_metadata
from .inputs import StaticShape, get_input_specs
from .metadata import read_metadata, set_metadata_entries
from .protos import read_type


def _validate_state(model: onnx.ModelProto, pairs: StatePairs) -> dict[str, str]:
    inputs = {spec.name: spec for spec in get_input_specs(model)}
    outputs = {value.name: read_type(value.type) for value in model.graph.output}
    state = parse_state_pairs(pairs, list(inputs), list(outputs))
    for name, output in state.items():
        elem_type, extents = outputs[output]
        declared = inputs[name].shape
        is_compatible = (
            declared is None
            or extents is None
            or (
                len(declared) == len(extents)
                and all(
                    a == b
                    for a, b in zip(declared, extents, strict=True)
                    if type(a) is type(b) is int
                )
            )
        )
        if elem_type != inputs[name].dtype or not is_compatible:
            raise UsageError(
                f"The state input {inputs[name]} and the output '{output}' differ in type or shape."
            )
    if len(state) in (len(inputs), len(outputs)):
        raise UsageError("A streaming model needs an input and an output that are not state.")
    return state


def read_stream_spec(model: onnx.ModelProto) -> StreamSpec | None:
    """Return the description in the metadata of `model`, or None if it is an offline model."""
    spec = parse_stream_metadata(read_metadata(model), model.graph.name or "the model")
    if spec:
        _validate_state(model, spec.state)
    return spec


def declare_state(model: onnx.ModelProto, pairs: StatePairs | None) -> None:
    """Store the option `state` in the metadata, where every later step reads it."""
    if not pairs:
        return
    state = _validate_state(model, pairs)
    if (spec := read_stream_spec(model)) is None or spec.state != state:
        set_metadata_entries(model, **StreamSpec(state).to_metadata())


def add_state_shapes(
    model: onnx.ModelProto, shapes: Mapping[str, StaticShape]
) -> dict[str, StaticShape]:
    """Return `shapes`, and those of the states whose dynamic axes share a name with one in it."""
    spec = read_stream_spec(model)
    inputs = get_input_specs(model)
    named = {
        dim: extent
        for given in inputs
        for dim, extent in zip(given.shape or (), shapes.get(given.name, ()), strict=False)
        if isinstance(dim, str)
    }
    derived = {
        state.name: tuple(named[dim] if isinstance(dim, str) else dim or 0 for dim in state.shape)
        for state in inputs
        if spec and state.name in spec.state and state.shape and not state.is_static
        if all(isinstance(dim, int) or dim in named for dim in state.shape)
    }
    return derived | dict(shapes)
