"""Random models in the fused target, run on the CPU by their definitions and by their kernels.

FFTCONVERT_EXHAUSTIVE=1 runs 3,000 seeds.
"""

import itertools
from enum import StrEnum
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.graph.io import load_model
from fftconvert.graph.plugin_nodes import read_definition
from fftconvert.verification.runners.executor import Executor, Hooks
from fftconvert.verification.runners.plugin_evaluator import PluginEvaluator
from fftconvert_plugins.ops import FusedSpectral

from ...plugins import host
from ...support import CPU, EXHAUSTIVE, convert_unchecked, make_noise
from .random_graphs import RandomModel
from .reference import Reference, get_distance, get_finite_magnitude

REFERENCE_SEEDS = range(3000 if EXHAUSTIVE else 60)
KERNEL_SEEDS = range(400 if EXHAUSTIVE else 8)
LADDER_SEEDS = range(400 if EXHAUSTIVE else 4)
CHECK_SEEDS = *range(3000 if EXHAUSTIVE else 12), 3053, 3129
"""The last two compare an underflowed square, and a mirrored bin, with zero."""
SPECIAL_VALUES = [np.nan, np.inf, -np.inf, 0.0]
MAX_TRIALS = 200
MAX_INCONCLUSIVE_RATE = 0.005
DEVIATION_MARGIN = 10
"""An error may be this many times the deviation that rounding causes in the reference."""


class Outcome(StrEnum):
    PASSED = "passed"
    INCONCLUSIVE = "inconclusive"
    ILL_CONDITIONED = "ill-conditioned"
    CONSTANT = "constant"
    """The outputs do not depend on the inputs, as in `x - x`, so no input can be evidence."""


def make_kernel_plugin(reference_plugin, run_all, **options):
    """Return a plugin hook that runs the kernels of each fused node by `run_all`."""

    def run_plugin(node, inputs):
        reference_results = reference_plugin(node, inputs)
        definition = read_definition(node)[0]
        if not isinstance(definition, FusedSpectral):
            return reference_results
        inputs = [
            array.astype(tensor.dtype)
            for array, tensor in zip(inputs, definition.inputs, strict=True)
        ]
        results = run_all(definition, inputs, **options)
        return [
            result.astype(expected.dtype)
            for result, expected in zip(results, reference_results, strict=True)
        ]

    return run_plugin


def convert_random_model(case):
    try:
        return convert_unchecked(case.model, "fused")
    except fftconvert.ConversionError as error:
        if "last axis of unknown size" in str(error):
            return None  # Only a run shows that a slice of a dynamic axis has 2 elements.
        raise


def assert_matches_reference(model, reference, feeds, results):
    """Assert that rounding in `reference` explains every difference from `results`."""
    values = reference.run(feeds)
    for output, result in zip(model.graph.output, results, strict=True):
        expected = values[output.name]
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        excess = get_distance(expected, result) - 1e-5 * get_finite_magnitude(expected) - 1e-30
        deviations = reference.iterate_deviations(feeds, {output.name: expected}, MAX_TRIALS)
        for deviation in itertools.chain([{output.name: 0}], deviations):
            is_wrong = excess > DEVIATION_MARGIN * deviation[output.name]
            if not is_wrong.any():
                break
        assert not is_wrong.any(), (
            f"output '{output.name}': {is_wrong.sum()} of {is_wrong.size} elements from "
            f"{np.argwhere(is_wrong)[0]} are {result[is_wrong][:4]}, not {expected[is_wrong][:4]}"
        )


def assert_converts(
    case, *, kernels, run_all=host.run_on_cpu, runs=((0, ()), (1, ()), (1, SPECIAL_VALUES))
):
    """`runs` are pairs of a shape index and the special values that each input gets."""
    if (fused_model := convert_random_model(case)) is None:
        pytest.skip("the model is refused: the last axis of a transform's input is dynamic")
    reference = Reference(case.model)
    executor = Executor(load_model(fused_model))
    plugin = PluginEvaluator(fused_model)
    if kernels:
        options = {"fixed": not case.is_dynamic, "lengths_vary": case.draw_bool(0.5)}
        plugin = make_kernel_plugin(plugin, run_all, **options)
    for shape_index, special_values in runs:
        feeds = case.make_feeds(shape_index, special_values)
        assert_matches_reference(case.model, reference, feeds, executor.run(feeds, Hooks(plugin)))


def is_ill_conditioned(reference, feeds, name, relative_error):
    """Whether rounding alone can move the value `name` by `relative_error` of its peak."""
    if (expected := reference.run(feeds).get(name)) is None:
        return False
    error = min(relative_error, 1) * get_finite_magnitude(expected).max()
    return any(
        DEVIATION_MARGIN * deviations[name].max() > error
        for deviations in reference.iterate_deviations(feeds, {name: expected}, MAX_TRIALS)
    )


def classify_inconclusive(model, feeds):
    """Return why the check of `model` found no evidence, if its reference shows a reason."""
    reference = Reference(model)
    names = [output.name for output in model.graph.output]
    other_feeds = {name: make_noise(*x.shape).astype(x.dtype) for name, x in feeds.items()}
    first, second = map(reference.run, (feeds, other_feeds))
    if not any(get_distance(first[name], second[name]).any() for name in names):
        return Outcome.CONSTANT
    if any(is_ill_conditioned(reference, feeds, name, 1) for name in names):
        return Outcome.ILL_CONDITIONED
    return Outcome.INCONCLUSIVE


def classify_check(model, fused_model, feeds):
    """Return the Outcome of the check. A failure that rounding cannot explain is an error."""
    shapes = {name: array.shape for name, array in feeds.items()}
    check = fftconvert.check(model, fused_model, shapes=shapes, **CPU)
    stage = check.stage("graph")
    if stage.status != "failed":
        return Outcome.PASSED if stage.status == "passed" else classify_inconclusive(model, feeds)
    failing_feeds = feeds
    if check.saved_inputs:
        with np.load(check.saved_inputs) as archive:
            failing_feeds = dict(archive)
        Path(check.saved_inputs).unlink()
    reference = Reference(model)
    failure = next(comparison for comparison in stage.comparisons if not comparison.passed)
    assert is_ill_conditioned(reference, failing_feeds, failure.value, failure.error), stage.detail
    # The well-conditioned elements must still be right.
    executor = Executor(load_model(fused_model))
    for inputs in (failing_feeds, feeds):
        results = executor.run(inputs, Hooks(PluginEvaluator(fused_model)))
        assert_matches_reference(model, reference, inputs, results)
    return Outcome.ILL_CONDITIONED


@cache
def classify_seed(seed):
    case = RandomModel(seed)
    if (fused_model := convert_random_model(case)) is None:
        return Outcome.INCONCLUSIVE
    return classify_check(case.model, fused_model, case.make_feeds(0))


@pytest.mark.parametrize("seed", REFERENCE_SEEDS)
def test_fused_nodes_match_the_reference(seed):
    assert_converts(RandomModel(seed), kernels=False)


@pytest.mark.parametrize("seed", KERNEL_SEEDS)
def test_kernels_match_the_reference(seed):
    assert_converts(RandomModel(seed), kernels=True, runs=((1, ()), (1, SPECIAL_VALUES)))


@pytest.mark.parametrize("seed", CHECK_SEEDS)
def test_the_check_raises_no_false_alarm(seed):
    if (outcome := classify_seed(seed)) is not Outcome.PASSED:
        pytest.skip(f"the seed is {outcome}")


def test_few_seeds_are_inconclusive():
    seeds = [seed for seed in CHECK_SEEDS if classify_seed(seed) is Outcome.INCONCLUSIVE]
    assert len(seeds) < MAX_INCONCLUSIVE_RATE * len(CHECK_SEEDS), seeds


@pytest.mark.parametrize("operator", ["Tanh", "Sign"])
def test_a_miscompile_is_not_classified_as_ill_conditioned(operator):
    """The imaginary part of bin 0 is rounding noise, so its Sign is ill-conditioned."""

    def make_model(offset):
        graph = Graph()
        spectrum = graph.rfft(graph.input("x", [2, 12]), 1)
        return graph.model(graph.Add(getattr(graph, operator)(spectrum), offset))

    with pytest.raises(AssertionError):
        classify_check(
            make_model(1.0), convert_unchecked(make_model(1.01), "fused"), {"x": make_noise(2, 12)}
        )


def has_dynamic_length(case):
    nodes = model.graph.node if case.is_dynamic and (model := convert_random_model(case)) else ()
    fused = (read_definition(node)[0] for node in nodes if node.op_type == FusedSpectral.NAME)
    return any(length.leaves for definition in fused for length in definition.lengths)


@pytest.mark.parametrize("seed", LADDER_SEEDS)
def test_kernels_of_dynamic_length_match_the_reference(seed):
    case = next(filter(has_dynamic_length, map(RandomModel, itertools.count(100 * seed))))
    assert_converts(case, kernels=True, run_all=partial(host.run_on_cpu, margin=1))
