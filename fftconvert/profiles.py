"""Parses the shape flags into optimization profiles, and stores those in a model."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence

import onnx

from .errors import UsageError
from .graph.inputs import InputSpec, StaticShape, filter_input_shapes, get_input_specs
from .graph.io import Model
from .graph.ir import get_op_type, get_shape
from .graph.metadata import read_metadata, set_metadata_entries
from .graph.node_parameters import get_frame_length
from .graph.protos import get_display_name
from .graph.shape_heuristics import guess_shape_range
from .graph.shape_inference.propagation import infer_shapes
from .graph.stream_state import add_state_shapes, read_stream_spec
from .options import (
    ProfileOptions,
    ShapeOptions,
    Shapes,
    make_unknown_name_error,
    require_known_options,
)

PROFILE_SELECTORS = ("min", "opt", "max")
PROFILES_KEY = "profiles"
"""The metadata entry with a JSON list of profiles, each of them as the options that give it."""

type Profile = dict[str, dict[str, StaticShape]]
"""For each input name and each of PROFILE_SELECTORS, the shape, as `ENGINE.json` stores it.

For a small integer input that determines shapes, the entries are its values.
"""

_ENTRY = re.compile(
    r"""\s*(?P<name>'[^']+'|"[^"]+"|.+?)\s*:\s*
    (?:[\[(](?P<list>[\d\s,]*)[\])]|(?P<product>\d+(?:\s*[x\N{MULTIPLICATION SIGN}]\s*\d+)*)|scalar)
    (?:\s*$|\s*,(?!\s*\d+\s*(?:,|$))|\s+(?=[^,\s]))""",
    re.VERBOSE | re.IGNORECASE,
)
_MAX_FLAG_LENGTH = 1 << 14
_MAX_FLAG_EXTENT = 2**31 - 1


def format_shapes(shapes: Mapping[str, StaticShape]) -> str:
    """Return `shapes` in the syntax of a shape flag."""
    entries = (f"{name}:{'x'.join(map(str, dims)) or 'scalar'}" for name, dims in shapes.items())
    return ",".join(entries)


def parse_shapes(value: Shapes, flag: str) -> dict[str, StaticShape]:
    """Parse the text or the mapping `value`. Errors name `flag`."""
    if not isinstance(value, str):
        try:
            text = format_shapes({f"'{name}'": tuple(dims) for name, dims in value.items()})
        except (AttributeError, TypeError):
            raise UsageError(f"{flag} must be text such as x:1x16000, or shapes by name.") from None
        return parse_shapes(text, flag) if text else {}
    shapes: dict[str, StaticShape] = {}
    text = value.strip()
    offset = 0
    while offset < len(text) or not shapes:
        match = _ENTRY.match(text, offset) if len(text) < _MAX_FLAG_LENGTH else None
        if match is None:
            excerpt = text[offset : offset + 80]
            raise UsageError(f"{flag} cannot read {excerpt!r}; write x:1x16000,n:1 or x:[1,16000].")
        name = match["name"].strip("'\"")
        offset = match.end()
        extents = re.findall(r"\d+", match["list"] or match["product"] or "")
        if any(len(digits) > 10 or int(digits) > _MAX_FLAG_EXTENT for digits in extents):
            raise UsageError(f"{flag} gives '{name}' an extent above {_MAX_FLAG_EXTENT}.")
        if name in shapes:
            raise UsageError(f"{flag} names '{name}' twice.")
        shapes[name] = tuple(map(int, extents))
    return shapes


def _complete_range(name: str, shapes: Mapping[str, StaticShape]) -> dict[str, StaticShape]:
    """A missing min or max defaults to opt, and opt defaults to max and then to min."""
    optimum = shapes.get("opt", shapes.get("max", shapes.get("min", ())))
    shape_range = {selector: shapes.get(selector, optimum) for selector in PROFILE_SELECTORS}
    for lower, upper in (("min", "max"), ("min", "opt"), ("opt", "max")):
        low = list(shape_range[lower])
        high = list(shape_range[upper])
        if len(low) != len(high) or any(a > b for a, b in zip(low, high, strict=True)):
            raise UsageError(f"The {lower} shape of '{name}', {low}, exceeds its {upper}, {high}.")
    return shape_range


def parse_profile(model: onnx.ModelProto, options: ProfileOptions) -> Profile:
    """Return the profile that the shape flags in `options` define for the inputs of `model`."""
    optimum = options.get("opt_shapes")
    if options.get("shapes") and optimum:
        raise UsageError("--shapes and --opt-shapes mean the same; give one.")
    inputs = {spec.name: spec for spec in get_input_specs(model)}
    flags = {
        "min": ("--min-shapes", options.get("min_shapes")),
        "opt": ("--opt-shapes", optimum) if optimum else ("--shapes", options.get("shapes")),
        "max": ("--max-shapes", options.get("max_shapes")),
    }
    profile: Profile = {}
    for selector, (flag, value) in flags.items():
        shapes = {} if value is None else add_state_shapes(model, parse_shapes(value, flag))
        for name, extents in shapes.items():
            if name not in inputs:
                raise make_unknown_name_error("input", name, inputs)
            if not (
                inputs[name].is_compatible_shape(extents) or inputs[name].is_value_list(extents)
            ):
                raise UsageError(
                    f"{flag}: the shape {list(extents)} does not match the shape that is declared "
                    f"for the input {inputs[name]}."
                )
            profile.setdefault(name, {})[selector] = extents
    return {name: _complete_range(name, shapes) for name, shapes in profile.items()}


def read_profile(model: Model, options: ProfileOptions) -> Profile:
    """As `parse_profile`, but also reject minimum shapes at which `model` cannot run."""
    profile = parse_profile(model.proto, options)
    require_whole_frames(model, select_shapes("min", model.proto, profile))
    return profile


def _read_profile_list(model: Model, entries: object) -> list[Profile]:
    if not (
        isinstance(entries, list | tuple) and entries and all(isinstance(x, dict) for x in entries)
    ):
        raise UsageError("'profiles' must be a list with the shape options of each profile.")
    profiles: list[Profile] = []
    for index, entry in enumerate(entries):
        try:
            require_known_options(entry, ProfileOptions)
            profiles.append(read_profile(model, entry))
        except UsageError as error:
            raise UsageError(f"In profile {index}: {error}") from None
    ranks = [{name: len(shapes["opt"]) for name, shapes in x.items()} for x in profiles]
    if index := next((index for index, other in enumerate(ranks) if other != ranks[0]), 0):
        raise UsageError(
            f"Every profile must give the same inputs, but profile 0 has the ranks {ranks[0]} "
            f"and profile {index} has {ranks[index]}."
        )
    return profiles


def read_profiles(
    model: Model, options: ShapeOptions, stored_in: Sequence[Model] | None = None
) -> list[Profile]:
    """Return at least one profile, which is empty if nothing gives shapes.

    Without shape options, these are the profiles of the first model in `stored_in` that stores
    any. By default, that is `model` itself.
    """
    has_shapes = any(options.get(key) is not None for key in ProfileOptions.__annotations__)
    if (entries := options.get("profiles")) is not None:
        if has_shapes:
            raise UsageError("Give the shapes either in 'profiles' or beside it, not both.")
        return _read_profile_list(model, entries)
    stored_in = [model] if stored_in is None else stored_in
    for source in () if has_shapes else stored_in:
        if text := read_metadata(source.proto).get(PROFILES_KEY):
            try:
                return _read_profile_list(model, json.loads(text))
            except (UsageError, ValueError) as error:
                raise UsageError(
                    f"The profiles stored in {source.name} do not fit {model.name}, so give the "
                    f"shape flags. {error}"
                ) from None
    return [read_profile(model, options)]


def store_profiles(model: onnx.ModelProto, profiles: Sequence[Profile]) -> None:
    """Write `profiles` to the metadata of `model`, unless they are empty."""
    entries = [
        {f"{key}_shapes": {name: x[name][key] for name in x} for key in PROFILE_SELECTORS}
        for x in profiles
    ]
    if any(profiles):
        set_metadata_entries(model, **{PROFILES_KEY: json.dumps(entries)})


def merge_profiles(profiles: Sequence[Profile]) -> Profile:
    """Return the smallest profile that contains all `profiles`, with the optimum of the first."""
    return {
        name: {
            "min": tuple(map(min, zip(*(x[name]["min"] for x in profiles), strict=True))),
            "opt": shapes["opt"],
            "max": tuple(map(max, zip(*(x[name]["max"] for x in profiles), strict=True))),
        }
        for name, shapes in profiles[0].items()
    }


def make_static_profile(shapes: Mapping[str, StaticShape]) -> Profile:
    return {name: dict.fromkeys(PROFILE_SELECTORS, extents) for name, extents in shapes.items()}


def complete_profile(
    model: onnx.ModelProto, profile: Profile, shapes: Mapping[str, StaticShape]
) -> Profile:
    """Return `profile`, with each dynamic input that it lacks fixed at its entry in `shapes`."""
    missing = find_unprofiled_inputs(model, profile)
    return profile | make_static_profile({spec.name: shapes[spec.name] for spec in missing})


def contains_shapes(profile: Profile, shapes: Mapping[str, StaticShape]) -> bool:
    return all(
        low <= extent <= high
        for name, shape_range in profile.items()
        for low, extent, high in zip(
            shape_range["min"], shapes[name], shape_range["max"], strict=False
        )
    )


def has_shape_range(profile: Profile) -> bool:
    return any(shape_range["min"] != shape_range["max"] for shape_range in profile.values())


def select_shapes(
    selector: str, model: onnx.ModelProto, profile: Profile
) -> dict[str, StaticShape]:
    return filter_input_shapes(model, {name: profile[name][selector] for name in profile})


def find_unprofiled_inputs(model: onnx.ModelProto, profile: Profile) -> list[InputSpec]:
    """Return the dynamic inputs that `profile` lacks."""
    return [
        spec for spec in get_input_specs(model) if not spec.is_static and spec.name not in profile
    ]


def require_profile(model: onnx.ModelProto, profile: Profile) -> None:
    """Raise UsageError, with suggested flags, if `profile` lacks a dynamic input."""
    if not (missing := find_unprofiled_inputs(model, profile)):
        return
    stream = read_stream_spec(model)  # The states of `stream` follow from the other shapes.
    inputs = [
        x
        for x in get_input_specs(model)
        if not (stream and stream.chunk and x.name in stream.state)
    ]
    flags = []
    for selector, guesses in zip(PROFILE_SELECTORS, guess_shape_range(inputs), strict=True):
        shapes = {spec.name: guesses[spec.name] for spec in inputs if not spec.is_static}
        shapes |= {name: profile[name][selector] for name in profile}
        flags.append(f"--{selector}-shapes {shlex.quote(format_shapes(shapes))}")
    raise UsageError(
        f"An engine needs the range of each dynamic input, and {missing[0]} has none; add these "
        f"flags, with your own sizes: {' '.join(flags)}"
    )


def require_whole_frames(model: Model, shapes: Mapping[str, StaticShape]) -> None:
    """Reject `shapes` that give an STFT less than one frame, which runtimes report poorly."""
    if not shapes or all(node.op_type != "STFT" for node in model.proto.graph.node):
        return
    input_shapes = filter_input_shapes(model.proto, shapes)
    for node in infer_shapes(model, input_shapes).graph.nodes:
        if get_op_type(node) == "STFT" and len(signal_shape := get_shape(node.inputs[0]) or ()) > 1:
            sample_count = signal_shape[1]
            length = get_frame_length(node)
            if isinstance(sample_count, int) and isinstance(length, int) and sample_count < length:
                raise UsageError(
                    f"At {format_shapes(input_shapes)}, STFT node '{get_display_name(node.proto)}' "
                    f"gets {sample_count} samples, a signal shorter than a frame of {length}."
                )
