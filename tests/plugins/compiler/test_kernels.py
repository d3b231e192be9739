"""Generated kernels, run on the CPU against NumPy."""

import ml_dtypes
import numpy as np
import pytest

from fftconvert_plugins.compiler.planning.plan import PORTABLE_LIMITS
from fftconvert_plugins.compiler.planning.search import iterate_candidates, select_plans
from fftconvert_plugins.ir.fft_spec import FftKind

from .. import cases, host


def make_random_planner(rng):
    """The selected plan depends on the device, so every candidate has to be correct."""

    def select_random_plans(workloads, limits):
        candidates = list(iterate_candidates(workloads, limits))
        return (
            cases.choose_item(rng, candidates).plans
            if candidates
            else select_plans(workloads, limits)
        )

    return select_random_plans


@pytest.mark.parametrize("kind", FftKind)
@pytest.mark.parametrize("n", [1, 2, 5, 46, 134, 255, 400, 997])
def test_each_kind_and_length_matches_numpy(kind, n):
    case = cases.make_fft_case(np.random.default_rng(n), kind, (n,), 37, n % 2)
    assert host.measure_error(case) < 5e-7


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("draw_case", cases.FUSED_GENERATORS)
def test_fused_nodes_match_numpy_under_any_plan(draw_case, seed):
    rng = np.random.default_rng(seed)
    case = draw_case(rng)
    limits = cases.choose_item(rng, [host.HOPPER, PORTABLE_LIMITS])
    options = dict(fixed=seed % 2, few_rows=seed % 3 == 0, wide_indices=seed % 5 == 4)
    assert (
        host.measure_error(case, limits=limits, planner=make_random_planner(rng), **options) < 1e-6
    )


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("draw_case", cases.FUSED_GENERATORS)
def test_the_interpreter_matches_numpy(draw_case, seed):
    case = draw_case(np.random.default_rng(seed))
    (actual,), (expected,) = case.op.evaluate(case.inputs), case.compute_expected()
    assert np.linalg.norm(actual - expected) <= 1e-7 * np.linalg.norm(expected)


@pytest.mark.parametrize(("dtype", "bound"), [(np.float16, 4e-4), (ml_dtypes.bfloat16, 3e-3)])
@pytest.mark.parametrize("lengths_vary", [False, True])
@pytest.mark.parametrize("kind", FftKind)
def test_half_types_support_any_length(kind, lengths_vary, dtype, bound):
    case = cases.make_fft_case(np.random.default_rng(0), kind, (6, 30), 3)
    case = case._replace(inputs=[case.inputs[0].astype(dtype)])
    assert host.measure_error(case, lengths_vary=lengths_vary) < bound


@pytest.mark.parametrize("lengths", [(8,), (9,), (5, 8), (4, 3, 7)])
def test_cufft_gets_a_private_hermitian_spectrum(lengths):
    case = cases.make_fft_case(np.random.default_rng(0), FftKind.C2R, lengths, 3)
    assert host.measure_error(case, lengths_vary=True) < 2e-7
