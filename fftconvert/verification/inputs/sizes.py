"""Chooses the input shapes of the generated cases."""

import math
from collections.abc import Callable, Iterator

import onnx

from ...errors import UsageError
from ...graph.inputs import InputSpec, StaticShape, get_input_specs
from ...graph.shape_heuristics import guess_shapes, has_only_signals
from ...profiles import PROFILE_SELECTORS, Profile, find_unprofiled_inputs
from .generator import SIGNALS, Case, InputGenerator

MAX_VALUE_SIZE = 1 << 28
"""In elements. A check holds several float64 copies of each value."""
_MAX_GUESSED_SIZE = 1 << 24
_BATCH_SIZE = 2
_SIGNAL_EXTENTS = 1000, 16000, 64, 131072
_IMAGE_EXTENTS = 48, 256, 16, 1024, 4
_RESIZE_FUNCTIONS: list[Callable[[int, int], int]] = [
    lambda extent, axis: extent + extent // 4 + 1 + 2 * axis * (extent > _BATCH_SIZE),
    lambda extent, axis: extent + extent // 2,
    lambda extent, axis: 2 * extent,
    lambda extent, axis: extent + (extent == _BATCH_SIZE),
    lambda extent, axis: extent if extent == _BATCH_SIZE else 2 * extent,
]
"""The most different sizes first. Later ones suit models that tie axes or need multiples."""


def guess_profiles(model: onnx.ModelProto, profile: Profile) -> Iterator[Profile]:
    """Yield `profile` completed with one guess after another for the inputs that it omits."""
    inputs = get_input_specs(model)
    if not (missing := find_unprofiled_inputs(model, profile)):
        yield profile
        return
    named_extents: dict[tuple[object, str], int] = {
        (dim, selector): extent
        for model_input in inputs
        for selector, shape in profile.get(model_input.name, {}).items()
        for dim, extent in zip(model_input.shape or (), shape, strict=False)
        if isinstance(dim, str)
    }

    def make_range(model_input: InputSpec, guess: StaticShape) -> dict[str, StaticShape]:
        """An axis keeps the extent that `profile` gives to an axis of the same name."""
        axes = list(zip(model_input.shape or guess, guess, strict=True))
        return {
            key: tuple(named_extents.get((dim, key), x) for dim, x in axes)
            for key in PROFILE_SELECTORS
        }

    for extent in _SIGNAL_EXTENTS if has_only_signals(missing) else _IMAGE_EXTENTS:
        guesses = guess_shapes(inputs, _BATCH_SIZE, extent)
        if max(math.prod(guesses[x.name]) for x in missing) <= _MAX_GUESSED_SIZE:
            yield profile | {x.name: make_range(x, guesses[x.name]) for x in missing}


def make_profile_cases(generator: InputGenerator, profile: Profile) -> list[Case]:
    """Return every signal at every distinct shape of `profile`, noise at the optimum first."""
    for model_input in generator.inputs:
        shape = generator.get_shapes(profile, "min")[model_input.name]
        if not model_input.dtype or model_input.dtype == onnx.TensorProto.STRING:
            raise UsageError(f"The input {model_input} cannot be generated; give it with --inputs.")
        if not model_input.is_value_list(shape) and math.prod(shape) > MAX_VALUE_SIZE:
            raise UsageError(
                f"A check takes inputs of up to 2^28 elements, but '{model_input.name}' has "
                f"{math.prod(shape)}; use smaller shapes, or --no-check."
            )
    all_shapes = [generator.get_shapes(profile, selector) for selector in ("opt", "min", "max")]
    cases = (generator.make_case(shapes, signal) for shapes in all_shapes for signal in SIGNALS)
    return list({case.name: case for case in cases}.values())


def _find_prime_between(minimum: int, maximum: int) -> int:
    """Return a prime near the geometric mean, which no hop, tile or radix divides, or `minimum`."""
    candidates = range(max(minimum + 1, math.isqrt(minimum * maximum), 2), maximum)
    return next((n for n in candidates if all(n % d for d in range(2, math.isqrt(n) + 1))), minimum)


def make_prime_cases(generator: InputGenerator, profile: Profile) -> Iterator[Case]:
    """Yield noise at decreasing prime sizes inside `profile`."""
    minima = generator.get_shapes(profile, "min")
    shapes = generator.get_shapes(profile, "max")
    for _ in range(3):
        shapes = {x: tuple(map(_find_prime_between, minima[x], shapes[x])) for x in shapes}
        if shapes != minima:
            yield generator.make_case(shapes)


def make_resized_cases(
    generator: InputGenerator, profile: Profile, guessed: list[InputSpec]
) -> Iterator[Case]:
    """Yield noise at other extents of the dynamic axes that only the `guessed` inputs have."""
    optima = generator.get_shapes(profile, "opt")
    fixed_dims = {dim for x in generator.inputs if x not in guessed for dim in x.shape or () if dim}
    for resize in _RESIZE_FUNCTIONS:
        shapes = dict(optima)
        for model_input in guessed:
            shape = optima[model_input.name]
            axes = zip(model_input.shape or (None,) * len(shape), shape, strict=True)
            shapes[model_input.name] = tuple(
                extent if isinstance(dim, int) or dim in fixed_dims else resize(extent, axis)
                for axis, (dim, extent) in enumerate(axes)
            )
        if shapes != optima:
            yield generator.make_case(shapes)
