"""Reads the user's inputs and expected outputs from arrays, audio files and scalars."""

import contextlib
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ...errors import UsageError
from ...files import wrap_os_errors
from ...graph.inputs import InputSpec, get_input_specs
from ...graph.io import Model
from ...graph.ir import Array, ValueInfo
from ...graph.protos import read_type
from ...graph.shape_inference.propagation import infer_shapes
from ...messages import format_count
from ...options import AUDIO_SUFFIXES, Options, parse_single_inputs, require_known_names
from ..graph_diff.model_index import collect_value_infos, erase_symbols
from .generator import Case, cast_values, get_runtime_dtype
from .pcm import infer_pcm_format
from .user_inputs import UserInputs

_ACCEPTED_KINDS = {"f": "fiuV", "i": "iub", "u": "iub"}
"""By the NumPy kind of an input, the kinds of the arrays that it accepts. "V" is bf16."""
_BOOLEANS = {"true": 1, "false": 0}


@dataclass(frozen=True)
class UserData:
    case: Case | None = None
    """Set if the user gave every input."""
    partial_inputs: UserInputs = field(default_factory=UserInputs)
    """Otherwise, the inputs to combine with generated ones."""
    expected: dict[str, Array] = field(default_factory=dict)
    expected_source: str = ""
    user_inputs: UserInputs = field(default_factory=UserInputs)
    """All that the user gave."""

    def make_feeds(self) -> dict[str, Array]:
        return self.case.make_feeds() if self.case else self.partial_inputs.make_feeds({})


@contextlib.contextmanager
def _open_file(path: Path, expected_format: str) -> Iterator[Any]:
    with wrap_os_errors("read", path), path.open("rb") as file:
        try:
            yield file
        except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(f"{path} is not {expected_format}.") from error


def read_arrays(
    source: str | os.PathLike[str] | Mapping[str, Any] | None, role: str
) -> tuple[str, dict[str, Any]]:
    """Return a description of `source` for messages, and its arrays."""
    if source is None or isinstance(source, Mapping):
        return f"the {role}", dict(source or {})
    expected_format = "an .npz of plain arrays; save it with numpy.savez(file, x=array)"
    with _open_file(Path(source), expected_format) as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("not a zip archive")
        file.seek(0)
        with np.load(file, allow_pickle=False) as archive:
            return os.fspath(source), dict(archive)


def _read_audio(path: Path, model_input: InputSpec, model: Model) -> Array:
    """Put the samples on the last axis that fits them, and the channels on an adjacent axis."""
    import soundfile

    with _open_file(path, "a sound file that soundfile can read") as file:
        # libsndfile normalizes every subtype when reading floats, but not when reading integers.
        samples, _ = soundfile.read(file, dtype="float64", always_2d=True)
    if get_runtime_dtype(model_input.dtype).kind in "iu":
        samples = infer_pcm_format(infer_shapes(model), model_input).quantize(samples)
    sample_count, channel_count = samples.shape
    dims = model_input.shape or (None, None)
    for axis in reversed(range(len(dims))):
        # The first axis is the batch, unless its extent is the channel count.
        adjacent = (other for other in (axis - 1, axis + 1) if 0 <= other < len(dims))
        channel_axes = [x for x in adjacent if dims[x] == channel_count or 0 < x < axis]
        for channel_axis in channel_axes if channel_count > 1 else [None]:
            extents = {axis: sample_count, channel_axis: channel_count}
            shape = tuple(extents.get(index, 1) for index in range(len(dims)))
            if sample_count and model_input.is_compatible_shape(shape):
                return np.reshape(samples.T if channel_axis == axis - 1 else samples, shape)
    content = f"{sample_count} samples in {format_count(channel_count, 'channel')}"
    raise UsageError(f"The shape of the input {model_input} does not fit the {content} of {path}.")


def _validate_scalar(value: Any, model_input: InputSpec) -> Any:
    dtype = get_runtime_dtype(model_input.dtype)
    if dtype.kind == "f":
        is_valid = math.isinf(value) or abs(value) <= float(np.finfo(dtype).max)
    else:
        limits = np.iinfo(dtype) if dtype.kind in "iu" else None
        is_in_range = limits.min <= value <= limits.max if limits else 0 <= value <= 1
        is_valid = dtype.kind in "iub" and is_in_range and value == int(value)
    if not is_valid:
        raise UsageError(f"The input {model_input} is {dtype}, which cannot hold {value}.")
    return value


def _read_input_value(value: Any, model_input: InputSpec, model: Model) -> Any:
    """Return a validated scalar or an unvalidated array for one value of the option `input`."""
    if isinstance(value, str):
        for parse in (int, float, lambda text: _BOOLEANS[text.lower()]):
            with contextlib.suppress(ValueError, KeyError):
                return _validate_scalar(parse(value), model_input)
    if isinstance(value, int | float):
        return _validate_scalar(value, model_input)
    if not isinstance(value, str | os.PathLike):
        return np.asarray(value)
    if (path := Path(value).expanduser()).suffix.lower() in AUDIO_SUFFIXES:
        return _read_audio(path, model_input, model)
    if path.suffix.lower() != ".npy":
        raise UsageError(
            f"The input '{model_input.name}' takes a number, an .npy or a .wav, not '{value}'."
        )
    with _open_file(path, "an .npy of a plain array; save it with numpy.save") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _validate_array(value: Any, declared: InputSpec, role: str, source: str) -> Array:
    """Cast `value` to the runtime type of `declared`. A complex array gets a last axis of 2."""
    array = np.asarray(value)
    dtype = get_runtime_dtype(declared.dtype)
    real = np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
    kinds = _ACCEPTED_KINDS.get(dtype.kind, dtype.kind + "U")
    if role == "output" and dtype.kind == "f":
        kinds = "fV"
    if not declared.is_compatible_shape(real.shape) or real.dtype.kind not in kinds:
        raise UsageError(
            f"The {role} {declared} is {dtype}, but {source} has {array.dtype} {list(array.shape)}."
        )
    return cast_values(real, declared.dtype)


def _validate_expected(
    model: Model, arrays: Mapping[str, Any], source: str, case: Case
) -> dict[str, Array]:
    """Declared output shapes can be false, so they are inferred from the shapes of `case`."""
    shapes = {x.name: case.shapes[x.name] for x in get_input_specs(model.proto)}
    infos = collect_value_infos(infer_shapes(model, shapes))
    expected = {}
    for output in model.proto.graph.output:
        if (name := output.name) not in arrays:
            raise UsageError(f"The output '{name}' is missing from {source}.")
        info = infos.get(name, ValueInfo())
        shape = erase_symbols(info.shape)
        array = np.asarray(arrays[name])
        dtype = read_type(output.type)[0] or info.dtype
        dtype = dtype or onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        expected[name] = _validate_array(array, InputSpec(name, dtype, shape), "output", source)
    return expected


def _read_user_inputs(
    model: Model, source: str, archive: Mapping[str, Any], overrides: Mapping[str, Any]
) -> UserInputs:
    """`archive` has the arrays of `source`, and `overrides` the values of the option `input`."""
    graph = model.proto.graph
    declared = {value.name: InputSpec(value.name, *read_type(value.type)) for value in graph.input}
    outputs = [value.name for value in graph.output]
    require_known_names("input", (archive.keys() - outputs) | overrides.keys(), declared)
    arrays = {
        name: _validate_array(array, declared[name], "input", source)
        for name, array in archive.items()
        if name in declared and name not in overrides
    }
    descriptions = [source] if arrays else []
    fills = {}
    for name, option in overrides.items():
        value = _read_input_value(option, declared[name], model)
        is_text = isinstance(option, str | os.PathLike | int | float)
        descriptions.append(f"{name}={option}" if is_text else f"the given '{name}'")
        if isinstance(value, np.ndarray):
            value_source = str(option) if is_text else "the given array"
            arrays[name] = _validate_array(value, declared[name], "input", value_source)
        else:
            fills[name] = value
    return UserInputs(", ".join(descriptions), arrays, fills, declared)


def read_user_data(model: Model, options: Options) -> UserData:
    """The file of either `inputs` or `expected` may hold both inputs and outputs."""
    graph = model.proto.graph
    overrides = parse_single_inputs(options)
    inputs = options.get("inputs")
    expected = options.get("expected")
    expected_source, outputs = read_arrays(expected, "expected outputs")
    source, archive = expected_source, outputs
    if inputs is not None:
        source, archive = read_arrays(inputs, "given inputs")
    unknown_names = outputs.keys() - {value.name for value in graph.input}
    require_known_names("output", unknown_names, [value.name for value in graph.output])
    user_inputs = _read_user_inputs(model, source, archive, overrides)
    missing = [x for x in get_input_specs(model.proto) if x.name not in user_inputs]
    if missing and (expected is not None or (inputs is not None and not overrides)):
        hint = "; expected outputs need every input, so give it with --inputs" * (inputs is None)
        raise UsageError(f"The input {missing[0]} is missing from {source}{hint}.")
    if missing or (expected is None and not user_inputs.description):
        return UserData(partial_inputs=user_inputs, user_inputs=user_inputs)
    case = user_inputs.make_case()
    arrays = {} if expected is None else _validate_expected(model, outputs, expected_source, case)
    return UserData(case, expected=arrays, expected_source=expected_source, user_inputs=user_inputs)
