"""Every mutant of a scalar constant or a comparison in a rewritten region is caught or equivalent.

FFTCONVERT_EXHAUSTIVE=1 takes the whole corpus, and `pytest -s` prints the counts.
"""

import hashlib
import re
from collections import Counter
from functools import cache, partial

import numpy as np
import pytest

import fftconvert
from fftconvert.graph.inputs import get_input_specs
from fftconvert.graph.io import load_model
from fftconvert.graph.shape_heuristics import guess_shapes
from fftconvert.verification.inputs.generator import InputGenerator
from fftconvert.verification.runners.executor import Executor, Hooks
from fftconvert.verification.runners.plugin_evaluator import PluginEvaluator
from fftconvert.verification.runners.segment import RunError, Segment

from ..support import CPU, EXHAUSTIVE, TARGETS
from .corpus import INPUT_SHAPES, MODEL_DIRECTORY, convert_model, get_shape_options
from .mutants import generate_mutants

SHAPE_COUNT = 6
SAMPLE_STEP = 1 if EXHAUSTIVE else 4
EQUIVALENCE_PROOFS = {
    r"afno.* Max argument 1: 0 ": "soft shrinkage maps every value below 0.01 to zero",
    r"afno.* Greater -> GreaterOrEqual": "soft shrinkage is continuous at its threshold",
    r"(lama|norm_ortho).* fused .*(inf -> |Equal -> LessOrEqual)": (
        "the operand is a transform length, so it never equals minus infinity"
    ),
    r"kokoro_phase fused .* Less -> LessOrEqual": (
        "the guarded real part is zero only in a silent frame, where both branches are NaN"
    ),
    r"vocos_imdct fused .* where argument 2: 0 ": "an enclosing select never takes the fill",
    r"fno2d_assign.* native fftconvert/335_Mul": "only 12 modes are nonzero, all in chunk 0",
    r"griffinlim fused view_259: stage 0: Mul argument 1: 0.0039": "it scales an imaginary zero",
    r"hf_fnet native .* Mul input 1: -6.28": "the model has 128 positions, so one chunk of angle 0",
    r"istft_nonzero_envelope .* Greater input 1: 1e-30": (
        "the operand is a constant window envelope with no element between the two thresholds"
    ),
}
"""By a pattern for "MODEL TARGET OUTPUT: MUTATION", why no input tells the mutant apart."""
ZERO_GUARD_MUTATIONS = r"(kokoro|griffinlim).*(5.96046e-08 ->|Equal \w+ 1: 0 ->|reduce Max -> Min)"
"""These change only a bin that cancels to exactly zero, by less than its rounding error."""


@pytest.fixture(autouse=True)
def cache_reference_transforms(monkeypatch):
    """The original's DFT and STFT nodes are slow, and get the same inputs for every mutant."""
    results = {}
    run_segment = Segment.run

    def run_cached(segment, values):
        if not segment.has_transform:
            return run_segment(segment, values)
        feeds = segment.select_feeds(values).values()
        digests = ((x.shape, hashlib.sha1(x.tobytes()).digest()) for x in feeds)
        key = (*segment.computed_values, *segment.outputs, *digests)
        if key not in results:
            results[key] = run_segment(segment, values)
        return results[key]

    monkeypatch.setattr(Segment, "run", run_cached)


def get_shape_ranges(path, model):
    """Return the minimum and maximum of each input's axes, wider than those of the manifest.

    The native target splits a dynamic transform into chunks only above 256 samples.
    """
    ranges = {}
    for model_input in get_input_specs(model):
        guess = guess_shapes([model_input], 2, 1000)[model_input.name]
        entry = INPUT_SHAPES[path].get(model_input.name, {"shape": guess})
        axes = enumerate(
            zip(model_input.shape, entry.get("min", entry["shape"]), entry["shape"], strict=True)
        )
        ranges[model_input.name] = [
            (dim, dim) if isinstance(dim, int) else (minimum, max(optimum + 37, 300) if axis else 3)
            for axis, (dim, minimum, optimum) in axes
        ]
    return ranges


def generate_shapes(ranges):
    """Yield the minimum, the maximum and random shapes. Axes with equal ranges stay equal."""
    rng = np.random.default_rng(0)
    bounds = sorted({bound for axes in ranges.values() for bound in axes})
    choices = [[bound[end] for bound in bounds] for end in (0, 1)]
    choices += [[int(rng.integers(*x, endpoint=True)) for x in bounds] for _ in range(SHAPE_COUNT)]
    for sizes in dict.fromkeys(map(tuple, choices)):
        yield {name: tuple(sizes[bounds.index(x)] for x in axes) for name, axes in ranges.items()}


def run_model(model, feeds, names):
    """Return the values in `names`, or None if `model` cannot run."""
    values = {}
    hooks = Hooks(PluginEvaluator(model), record_value=values.__setitem__)
    try:
        Executor(load_model(model), recorded=frozenset(names)).run(feeds, hooks)
    except RunError:
        return None
    return values


def run_unmutated(original, converted, ranges):
    """Return random inputs of many shapes, each with the values that keep their original names."""
    names = {name for node in original.graph.node for name in node.output}
    generator = InputGenerator(get_input_specs(converted), seed=0)
    runs = []
    for shapes in generate_shapes(ranges):
        feeds = generator.generate_feeds(shapes, "noise")
        values = run_model(converted, feeds, names)
        if values and any(np.isnan(value).any() for value in values.values()):
            # The model takes the square root of its input.
            feeds = {name: np.abs(value) for name, value in feeds.items()}
            values = run_model(converted, feeds, names)
        runs += [(feeds, values)] if values else []
    assert runs
    return runs


def has_identical_results(mutant, unmutated_runs):
    """A change of index arithmetic selects the same elements whatever their values are.

    So if it changes nothing on random data, it changes nothing on any data of that shape.
    """
    for feeds, expected in unmutated_runs:
        actual = run_model(mutant.model, feeds, expected)
        if actual is None or not all(is_identical(expected[x], actual[x]) for x in expected):
            return False
    return True


def is_identical(expected, actual):
    if expected.shape != actual.shape or expected.dtype.kind != "f":
        return np.array_equal(expected, actual)
    peak = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return np.allclose(actual, expected, rtol=0, atol=1e-6 * peak, equal_nan=True)


def is_caught(original, mutant, **shape_options):
    try:
        check = fftconvert.check(original, mutant.model, **shape_options, **CPU)
    except fftconvert.ConversionError:  # Shape inference refuses the mutant.
        return True
    return check.stage("graph").status == "failed"


def classify_mutant(path, target, original, mutant, ranges, get_unmutated_runs):
    shape_options = get_shape_options(path)
    if is_caught(original, mutant, **shape_options):
        return "caught"
    name = f"{path.stem} {target} {mutant.output}: {mutant.description}"
    if any(re.search(pattern, name) for pattern in EQUIVALENCE_PROOFS):
        return "proven equivalent"
    if re.search(ZERO_GUARD_MUTATIONS, name):
        return "within rounding"
    if mutant.is_indexing and has_identical_results(mutant, get_unmutated_runs()):
        return "identical indexing"
    # An inverse real transform needs twice the length to have more than 256 bins.
    for factor in (1, 2):
        max_shapes = {
            name: [high * factor if low < high else high for low, high in axes]
            for name, axes in ranges.items()
        }
        if is_caught(original, mutant, **shape_options, max_shapes=max_shapes):
            return "caught in a wider profile"
    return f"SURVIVED {name}"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "path",
    [path for path in INPUT_SHAPES if EXHAUSTIVE or path.parent == MODEL_DIRECTORY],
    ids=lambda path: path.stem,
)
def test_mutants_are_caught_or_equivalent(path, target):
    original, converted = convert_model(path, target)
    mutants = list(generate_mutants(original, converted))[::SAMPLE_STEP]
    ranges = get_shape_ranges(path, converted)
    get_runs = cache(partial(run_unmutated, original, converted, ranges))
    outcomes = Counter(
        classify_mutant(path, target, original, x, ranges, get_runs) for x in mutants
    )
    print(f"\n{path.stem} {target} {dict(outcomes)}")
    assert not [outcome for outcome in outcomes if outcome.startswith("SURVIVED")]
