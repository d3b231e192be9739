"""Generated kernels at lengths that are known only at run time, with one program for a profile."""

import itertools

import numpy as np
import pytest

from fftconvert_plugins.compiler.planning.plan import PORTABLE_LIMITS
from fftconvert_plugins.compiler.rewrites.convolution import PaddedConvolution
from fftconvert_plugins.compiler.rewrites.ladder import list_ladder_lengths
from fftconvert_plugins.compiler.scheduling.schedule import CodegenOptions, CufftCall
from fftconvert_plugins.compiler.variants import list_variants
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ir.support import find_head_and_tail
from fftconvert_plugins.symbolic.evaluation import evaluate, evaluate_integer
from fftconvert_plugins.symbolic.integers import (
    make_and,
    make_coordinate,
    make_extent,
    make_max,
    make_min,
    make_not,
    make_or,
    to_int,
)

from ..dynamic_cases import (
    CONVOLUTION_SIZES,
    make_convolution_family,
    make_fft_family,
    make_mode_family,
    measure_stored_error,
)
from ..host import HOPPER, make_evaluator, run_in_profile

MAX_ERROR = 2e-6


def run_family(family, lengths, limits=HOPPER):
    """Asserts that the result is accurate, and returns the steps that ran."""
    case = family.make_case(np.random.default_rng(lengths), lengths)
    schedule, (output,) = run_in_profile(family.signature, case.inputs, case.length, limits)
    assert measure_stored_error(output, *case.compute_expected()) < MAX_ERROR, lengths
    evaluate_value = make_evaluator(case.shapes, case.length)
    return [s for s in schedule.steps if isinstance(s, CufftCall) or evaluate_value(s.blocks)]


def count_kernels(family, lengths, limits=HOPPER):
    steps = run_family(family, lengths, limits)
    assert not any(isinstance(step, CufftCall) for step in steps)
    return len(steps)


@pytest.mark.parametrize("kind", FftKind)
def test_every_short_length_runs_as_one_kernel(kind):
    family = make_fft_family(kind, [(1, 33)])
    assert {count_kernels(family, (n,)) for n in range(1, 34)} == {1}


@pytest.mark.parametrize(("kind", "start"), [*zip(FftKind, (8100, 2900, 500), strict=True)])
def test_long_lengths_compute_their_own_constants(kind, start):
    family = make_fft_family(kind, [(start, start + 40)], batch=2, inverse=True)
    for n in np.random.default_rng(start).integers(start, start + 41, 3).tolist():
        assert count_kernels(family, (n,)) == 2 - (n == 512)


def test_a_convolution_beyond_shared_memory_is_split():
    family = make_fft_family(FftKind.C2C, [(8150, 8191)], batch=1)
    assert count_kernels(family, (8191,), PORTABLE_LIMITS) > 2


def test_cufft_takes_only_the_lengths_beyond_the_limit():
    family = make_fft_family(FftKind.R2C, [(8192, 8200)], batch=1)
    assert count_kernels(family, (8192,)) == 1
    assert any(isinstance(step, CufftCall) for step in run_family(family, (8193,)))


def test_a_covered_profile_needs_no_cufft():
    variants = list_variants(
        make_fft_family(FftKind.R2C, [(1, 33)]).signature, CodegenOptions(HOPPER)
    )
    assert not any(isinstance(step, CufftCall) for variant in variants for step in variant.steps)


@pytest.mark.parametrize("kind", FftKind)
def test_three_axes_mix_static_and_dynamic_lengths(kind):
    family = make_fft_family(kind, [(1, 7), (6, 6), (2, 13)], batch=2)
    for lengths in (1, 6, 2), (7, 6, 13), (4, 6, 10):
        assert count_kernels(family, lengths) == 3


@pytest.mark.parametrize(
    ("kind", "modes", "prunes_input", "inverse"),
    [
        (FftKind.R2C, (5, 0), False, False),
        (FftKind.R2C, (1, 0), False, True),
        (FftKind.C2R, (18, 0), True, False),
        (FftKind.C2C, (4, 7), False, False),
        (FftKind.C2C, (0, 3), False, True),
        (FftKind.C2C, (16, 16), True, True),
    ],
)
def test_few_modes_are_one_kernel_for_all_lengths(kind, modes, prunes_input, inverse):
    family = make_mode_family(
        kind, [(1, 150)], [modes], prunes_input=prunes_input, inverse=inverse, batch=37
    )
    (_, schedule) = list_variants(family.signature, CodegenOptions(HOPPER))
    assert len(schedule.steps) == 1
    for n in (1, 2, 3, 8, 9, 10, 11, 31, 32, 33, 35, 62, 63, 64, 65, 127, 150):
        if n > 1 or modes[0]:
            run_family(family, (n,))


@pytest.mark.parametrize(
    ("kind", "modes", "prunes_input"),
    [
        (FftKind.R2C, (3, 0), True),
        (FftKind.C2R, (4, 5), False),
        (FftKind.C2C, (36, 35), False),
        (FftKind.C2C, (2, 40), True),
    ],
)
def test_other_pruned_sides_shorten_the_convolution(kind, modes, prunes_input):
    longest = max(2 * sum(modes), 32)
    family = make_mode_family(kind, [(longest - 25, longest)], [modes], prunes_input=prunes_input)
    for n in range(longest - 25, longest + 1, 5):
        assert count_kernels(family, (n,)) == 1


@pytest.mark.parametrize(("kind", "prunes_input"), [(FftKind.R2C, False), (FftKind.C2R, True)])
def test_corners_of_a_grid_may_overlap(kind, prunes_input):
    family = make_mode_family(kind, [(1, 40), (1, 40)], [(3, 4), (5, 0)], prunes_input=prunes_input)
    for lengths in itertools.product((1, 2, 5, 7, 8, 37), (1, 7, 8, 40)):
        assert count_kernels(family, lengths) == 2


@pytest.mark.parametrize("name", CONVOLUTION_SIZES)
@pytest.mark.parametrize("part_count", [1, 2])
def test_a_convolution_runs_at_a_compiled_length(name, part_count):
    family = make_convolution_family((1, 20), CONVOLUTION_SIZES[name], part_count)
    for n in range(1, 21):
        assert count_kernels(family, (n,)) == 2
        case = family.make_case(np.random.default_rng(n), (n,))
        np.testing.assert_allclose(
            *case.op.evaluate(case.inputs), *case.compute_expected(), atol=1e-9
        )


def test_a_long_convolution_takes_four_steps():
    family = make_convolution_family((19000, 20000), CONVOLUTION_SIZES["causal"], channel_count=1)
    assert count_kernels(family, (19997,)) == 5


@pytest.mark.parametrize("part_count", [1, 2])
def test_a_convolution_with_no_profile_runs_on_cufft(part_count):
    family = make_convolution_family((1, 20), CONVOLUTION_SIZES["aliased"], part_count)
    inputs = tuple(
        tuple(n if isinstance(n, int) else n._replace(max=None) for n in shape)
        for shape in family.signature.inputs
    )
    signature = type(family.signature)(family.signature.op, family.signature.dtype, inputs)
    steps = run_family(family._replace(signature=signature), (11,))
    assert sum(isinstance(step, CufftCall) for step in steps) == 3


@pytest.mark.parametrize(
    ("name", "expected"), [("causal", 199), ("full", 108), ("circular", 199), ("aliased", 200)]
)
def test_the_shortest_valid_length_is_proved(name, expected):
    op = make_convolution_family((1, 20), CONVOLUTION_SIZES[name]).signature.op

    def evaluate_value(value):
        return evaluate_integer(value, {make_extent(2, 0): 100})

    padded = PaddedConvolution.from_stage(op.stages[0], op.domain, evaluate_value)
    assert evaluate_value(padded.min_length) == expected


@pytest.mark.parametrize("seed", range(50))
def test_a_head_and_a_tail_cover_their_condition(seed):
    rng = np.random.default_rng(seed)
    extent = make_extent(0, 0)
    index = make_coordinate(0, extent)

    def draw_condition(depth):
        if depth:
            join = (make_and, make_or)[rng.integers(2)]
            return join(draw_condition(depth - 1), draw_condition(depth - 1))
        k = to_int(rng.integers(9))
        bounds = k, extent - k, make_min(extent, k), make_max(to_int(0), extent - k), extent // 2
        condition = index * int(rng.choice([1, 1, 1, 2])) < bounds[rng.integers(len(bounds))]
        return make_not(condition) if rng.integers(2) else condition

    condition = draw_condition(rng.integers(4))
    bounds = find_head_and_tail(condition, index, lambda n: evaluate_integer(n, {extent: 50}))
    for n in range(1, 30):
        indices = np.arange(n)
        holds, head, tail = evaluate([condition, *bounds], {extent: n, index: indices})
        assert not (holds & (indices >= head) & (indices < n - tail)).any()


@pytest.mark.parametrize("seed", range(20))
def test_a_ladder_covers_its_range(seed):
    smallest, largest = sorted((2 ** np.random.default_rng(seed).uniform(0, 21, 2)).astype(int))
    lengths = list_ladder_lengths(int(smallest), int(largest))
    assert smallest <= lengths[0] < max(2 * smallest, 33)
    assert lengths[-1] >= largest > max(lengths[:-1], default=0)
    assert all(a < b <= 2 * a for a, b in itertools.pairwise(lengths))
