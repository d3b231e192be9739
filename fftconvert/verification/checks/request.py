"""The validated options of a check."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ...engine.digests import is_built_from
from ...errors import UsageError
from ...graph.inputs import get_input_specs
from ...graph.io import Model
from ...options import CheckOptions, Options, Tolerances, parse_choice
from ...profiles import Profile, require_whole_frames
from ...results import Build, StageName
from ..inputs.user_data import UserData, read_user_data
from ..streaming.signals import StreamRequest, read_stream_request


@dataclass(frozen=True)
class Request:
    profiles: list[Profile]
    """At least one, which lacks the inputs whose shapes the check must guess."""
    user_data: UserData
    tolerances: Tolerances
    seed: int
    skipped_stages: list[StageName]
    required_stages: list[StageName]
    must_build: bool
    """If False, the build stage is skipped when TensorRT refuses a node of the original."""
    accepts_inexact_bases: bool
    """Whether the user asked to replace an inexact DFT even where its error is amplified."""
    stream: StreamRequest | None = None
    """Set for a streaming model."""
    engine: Path | None = None
    """An engine to check instead of building one."""
    build_record: Build | None = None
    """The record of `engine`, if the same command has built it."""
    engine_mismatch: str = ""
    """Why only a run can show that `engine` belongs to the converted model."""

    def with_engine(self, engine: Path, record: Build | None, converted: Model) -> Self:
        """The profiles in `record` provide the shapes that no flag gives."""
        if record is None:
            mismatch = f"{engine} has no record of its model"
            return replace(self, engine=engine, engine_mismatch=mismatch)
        inputs = {model_input.name for model_input in get_input_specs(converted.proto)}
        profiles = [
            {
                name: {selector: tuple(shape) for selector, shape in shapes.items()}
                for name, shapes in profile.items()
                if name in inputs
            }
            for profile in (record.profiles, *record.additional_profiles)
        ]
        mismatch = ""
        if not is_built_from(record, converted):
            mismatch = f"{engine} was built from another model (name the one with --converted)"
        if any(self.profiles):
            profiles = [profiles[0] | profile for profile in self.profiles]
        return replace(self, engine=engine, profiles=profiles, engine_mismatch=mismatch)


def read_seed(options: CheckOptions) -> int:
    seed = options.get("seed", 0)
    if not isinstance(seed, int) or seed < 0:
        raise UsageError(f"The seed must be a nonnegative integer, not {seed!r}.")
    return seed


def read_tolerances(options: CheckOptions) -> Tolerances:
    return Tolerances(options.get("tolerance"), options.get("atol"), options.get("rtol"))


def read_request(original: Model, profiles: list[Profile], options: Options) -> Request:
    required = [parse_choice(StageName, "stage", name) for name in options.get("require", ())]
    skipped = [parse_choice(StageName, "stage", name) for name in options.get("skip", ())]
    if name := next((name for name in skipped if name in (StageName.GRAPH, *required)), None):
        raise UsageError(f"The {name} stage is required, so it cannot be skipped.")
    seed = read_seed(options)
    stream, options = read_stream_request(original, options)
    tolerances = read_tolerances(options)
    user_data = read_user_data(original, options)
    if user_data.case:
        require_whole_frames(original, user_data.case.shapes)
    must_build = StageName.BUILD in required
    is_lifted = bool(options.get("lift_float32_bases"))
    return Request(
        profiles, user_data, tolerances, seed, skipped, required, must_build, is_lifted, stream
    )
