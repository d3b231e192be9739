"""The description of a streaming model, which its metadata and its engine's record store."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .errors import UsageError

type StatePairs = Mapping[str, str] | Sequence[str] | str
"""The state outputs by state input, or text of the form INPUT:OUTPUT."""

NEXT_STATE_SUFFIX = "_next"
"""`stream` names each state output after its input, with this suffix."""
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class StreamSpec:
    """A hand-written streaming model has only `state`."""

    state: dict[str, str]
    """For each state input, the output that holds its value for the next chunk."""
    chunk: int | None = None
    delay: dict[str, int] = field(default_factory=dict)
    """For each streamed output, the number of elements that precede the offline output."""
    axes: dict[str, int] = field(default_factory=dict)
    """The time axis of each streamed input and output."""
    history_steps: int = 0
    """The most steps for which a state keeps an element. A check must run for longer."""

    def to_metadata(self) -> dict[str, str]:
        """Return the metadata entries, without the prefix of their keys."""
        fields = {"chunk": self.chunk, "delay": self.delay, "state": self.state}
        return {
            "stream": json.dumps({"format": _FORMAT_VERSION, **fields}),
            "stream_axes": json.dumps(self.axes),
            "stream_history": str(self.history_steps),
        }


def parse_stream_metadata(metadata: Mapping[str, str], model_name: str) -> StreamSpec | None:
    """The inverse of `StreamSpec.to_metadata`. Returns None for an offline model."""
    if "stream" not in metadata:
        return None
    try:
        fields = json.loads(metadata["stream"])
        if fields["format"] != _FORMAT_VERSION:
            raise ValueError(f"format {fields['format']} is not {_FORMAT_VERSION}")
        axes = json.loads(metadata.get("stream_axes", "{}"))
        return StreamSpec(
            {name: str(output) for name, output in fields["state"].items()},
            None if fields["chunk"] is None else int(fields["chunk"]),
            {name: int(delay) for name, delay in fields["delay"].items()},
            {name: int(axis) for name, axis in axes.items()},
            int(metadata.get("stream_history", 0)),
        )
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UsageError(
            f"The metadata 'fftconvert.stream' of {model_name} is invalid: {error!r}."
        ) from error


def split_flag_values(values: Sequence[str] | str) -> list[str]:
    """Return the entries of a repeatable flag, each of whose values may be a list with commas."""
    texts = [values] if isinstance(values, str) else values
    return [entry.strip() for text in texts for entry in str(text).split(",")]


def parse_state_pairs(
    pairs: StatePairs, input_names: Sequence[str], output_names: Sequence[str]
) -> dict[str, str]:
    """Return the option `state` as a validated mapping. A tensor's name may contain colons."""
    if isinstance(pairs, Mapping):
        texts = [f"{name}:{output}" for name, output in pairs.items()]
    else:
        texts = split_flag_values(pairs)
    candidates = {f"{a}:{b}": (a, b) for a in input_names for b in output_names}
    state: dict[str, str] = {}
    for text in texts:
        if text not in candidates:
            raise UsageError(
                f"The state '{text}' is not INPUT:OUTPUT; the model's inputs are "
                f"{', '.join(input_names)}, and its outputs are {', '.join(output_names)}."
            )
        name, output = candidates[text]
        if name in state or output in state.values():
            raise UsageError(f"The state '{text}' repeats a tensor of another state.")
        state[name] = output
    return state
