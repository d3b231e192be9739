"""Times the original and each target: as one engine if that runs, or else partitioned."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fftconvert_plugins.errors import PLUGIN_ERRORS

from ..conversion import convert_in_place, is_converted
from ..engine.builder import build_engine
from ..engine.distribution import find_distribution, get_gpu_name
from ..engine.package import restore_packaged_model
from ..engine.runner import Engine
from ..errors import ConversionError, FFTConvertError, MissingRequirement
from ..graph.inputs import get_input_specs
from ..graph.io import Model, ModelSource, load_model
from ..graph.metadata import read_metadata
from ..graph.plugin_nodes import list_plugin_types
from ..options import Options, TargetName
from ..profiles import Profile, complete_profile, contains_shapes, read_profiles, require_profile
from ..progress import Progress, ignore_progress
from ..results import Timing
from ..verification.inputs.generator import InputGenerator
from ..verification.inputs.sizes import make_profile_cases
from ..verification.inputs.user_data import read_user_data
from .cpu import time_on_cpu

ORIGINAL = "original"
"""Stands for a target's name in the timing of the unconverted model."""

type Bind = Callable[[], tuple[Callable[[int], None], Mapping[str, Any]]]
"""Allocates a set of buffers, and returns the call that uses them and its outputs."""


def _time_rotating_buffers(bind_buffers: Bind, feeds: Mapping[str, Any]) -> float:
    from .timing import count_buffer_sets, time_captured_calls

    first, outputs = bind_buffers()
    count = count_buffer_sets(sum(array.nbytes for array in (*feeds.values(), *outputs.values())))
    return time_captured_calls([first, *(bind_buffers()[0] for _ in range(count - 1))])


def time_engine(model: Model, profile: Profile, feeds: Mapping[str, Any]) -> float:
    with tempfile.TemporaryDirectory(prefix="fftconvert-") as directory:
        build_engine(model, [profile], path := Path(directory, "model.engine"), ignore_progress)
        engine = Engine(path)

    def bind_buffers() -> Any:
        outputs = engine.bind({name: feeds[name] for name in engine.inputs})
        return engine.make_enqueue_step(), outputs

    return _time_rotating_buffers(bind_buffers, feeds)


def time_partitions(model: Model, profile: Profile, feeds: Mapping[str, Any]) -> float:
    from ..engine.partitioned_runner import PartitionedRunner

    chain = PartitionedRunner(model, profile)

    def bind_buffers() -> Any:
        bound = chain.bind(feeds)
        return bound.enqueue, bound.outputs

    return _time_rotating_buffers(bind_buffers, feeds)


def _time_model(name: str, model: Model, profile: Profile, feeds: Mapping[str, Any]) -> Timing:
    try:
        try:
            return Timing(name, time_engine(model, profile, feeds), "one engine")
        except MissingRequirement:
            if not list_plugin_types(model.proto):
                raise
        description = "a chain of engines and our programs, as this TensorRT runs no plugin"
        return Timing(name, time_partitions(model, profile, feeds), description)
    except (FFTConvertError, *PLUGIN_ERRORS) as error:
        return Timing(name, None, str(error).rstrip("."))


def _make_workloads(
    model: Model, options: Options
) -> Iterator[tuple[int, Profile, dict[str, Any]]]:
    """Yields each profile with noise at its optimum, or those that contain the user's inputs."""
    profiles = read_profiles(model, options)
    if case := read_user_data(model, {"inputs": options.get("inputs")}).case:
        indices = [i for i, profile in enumerate(profiles) if contains_shapes(profile, case.shapes)]
        for index in indices or [0]:
            yield (
                index,
                complete_profile(model.proto, profiles[index], case.shapes),
                case.make_feeds(),
            )
        return
    require_profile(model.proto, profiles[0])
    generator = InputGenerator(get_input_specs(model.proto), seed=0)
    for index, profile in enumerate(profiles):
        yield index, profile, make_profile_cases(generator, profile)[0].make_feeds()


def _has_gpu(model: Model) -> bool:
    """Raises MissingRequirement if TensorRT is missing, or if only a GPU can run `model`."""
    try:
        get_gpu_name()
    except MissingRequirement:
        if list_plugin_types(model.proto):
            raise
        return False
    find_distribution()
    return True


def time_targets(source: ModelSource, options: Options, progress: Progress) -> list[Timing]:
    """For each profile, times each target and then the original, or only a converted model."""
    model = load_model(source)
    restore_packaged_model(model)
    workloads = list(_make_workloads(model, options))
    has_gpu = _has_gpu(model)
    targets = (
        [] if is_converted(model.proto) else list(TargetName) if has_gpu else [TargetName.NATIVE]
    )
    names = [*targets, read_metadata(model.proto).get("target", ORIGINAL)]
    timings: list[Timing] = []
    for (index, profile, feeds), name in itertools.product(workloads, names):
        progress(f"Timing {name}", len(timings), len(workloads) * len(names))
        timed = model.copy()
        if name in targets:
            target_options: Options = {**options, "target": name}
            convert_in_place(timed, target_options, profile)
        timing = (
            _time_model(name, timed, profile, feeds) if has_gpu else time_on_cpu(name, timed, feeds)
        )
        timings.append(replace(timing, profile=index))
    converted = [timing for timing in timings if timing.target != ORIGINAL] or timings
    if all(timing.microseconds is None for timing in converted):
        raise ConversionError(f"No target could be timed: {converted[-1].measured}.")
    return timings
