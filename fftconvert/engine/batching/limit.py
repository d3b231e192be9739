"""The largest batch that a server may assemble from separate requests."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...graph.inputs import StaticShape, get_input_specs
from ...graph.io import Model
from ...graph.shape_inference.propagation import infer_shapes
from ...profiles import Profile
from .layouts import RowLayout
from .rows import RowTracker


@dataclass(frozen=True)
class BatchLimit:
    max_batch_size: int
    """As in Triton's configuration, 0 means that requests must not be combined."""
    reason: str = ""
    """Why it is less than the largest first extent in the profiles."""


def make_batch_shapes(profile: Profile, batch_size: int) -> dict[str, StaticShape]:
    """Return the optimum shapes of `profile`, with `batch_size` as every first extent."""
    return {name: (batch_size, *shapes["opt"][1:]) for name, shapes in profile.items()}


def _get_batch_range(profile: Profile) -> tuple[int, int]:
    return (
        max(shapes["min"][0] for shapes in profile.values()),
        min(shapes["max"][0] for shapes in profile.values()),
    )


def _covers_row_shapes(outer: Profile, inner: Profile) -> bool:
    return all(
        outer[name]["min"][axis] <= shapes["min"][axis] <= shapes["max"][axis] <= maximum
        for name, shapes in inner.items()
        for axis, maximum in enumerate(outer[name]["max"])
        if axis
    )


def _find_servable_batch_size(profile: Profile, profiles: Sequence[Profile]) -> int:
    """Return the size up to which every batch of the rows of `profile` fits one of `profiles`."""
    limit = _get_batch_range(profile)[1]
    covering = (other for other in profiles if _covers_row_shapes(other, profile))
    for minimum, maximum in sorted(map(_get_batch_range, covering)):
        limit = max(limit, maximum) if minimum <= limit + 1 else limit
    return limit


def _find_dependence(model: Model, profile: Profile, max_batch_size: int) -> str:
    """Return why the rows may depend on each other, or "" if they are independent."""
    batch_sizes = 2, max(3, max_batch_size)
    small, large = (infer_shapes(model, make_batch_shapes(profile, size)) for size in batch_sizes)
    tracker = RowTracker(profile, batch_sizes)
    if node := tracker.find_mixing_node((small, large)):
        return f"{node} may make one request's result depend on the others in its batch"
    for output in small.graph.outputs:
        layout = tracker.layouts.get(output.name)
        if layout != RowLayout(0) or (output.info.shape or [0])[0] != batch_sizes[0]:
            return f"the first axis of the output '{output.name}' is not the batch axis"
    return ""


def find_batch_limit(model: Model, profiles: Sequence[Profile]) -> BatchLimit:
    """`profiles` must give the range of every dynamic input of `model`."""
    inputs = get_input_specs(model.proto)
    for spec in inputs:
        if (
            spec.is_static
            or not profiles[0][spec.name]["min"]
            or isinstance((spec.shape or [None])[0], int)
        ):
            return BatchLimit(0, f"the input {spec} has no dynamic first axis")
    if not inputs:
        return BatchLimit(0, "the model has no input")
    for profile in profiles:
        if len({(shapes["min"][0], shapes["max"][0]) for shapes in profile.values()}) > 1:
            return BatchLimit(0, "the inputs' first axes have different ranges")
    ranges = list(map(_get_batch_range, profiles))
    largest = max(maximum for _, maximum in ranges)
    if min(minimum for minimum, _ in ranges) == largest:
        return BatchLimit(0, f"the profile fixes the first axis at {largest}")
    limits = [_find_servable_batch_size(profile, profiles) for profile in profiles]
    limit = min(limits)
    reason = f"the shapes of profile {limits.index(limit)} allow no batch above {limit}"
    # Triton would reject every request for a profile whose smallest batch is above the limit.
    if limit < max(2, *(minimum for minimum, _ in ranges)):
        return BatchLimit(0, reason)
    for profile in profiles:
        if dependence := _find_dependence(model, profile, limit):
            return BatchLimit(0, dependence)
    return BatchLimit(limit, reason if limit < largest else "")
