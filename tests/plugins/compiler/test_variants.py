"""The schedules that cover a profile."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fftconvert_plugins.compiler.architectures import LIMITS
from fftconvert_plugins.compiler.scheduling.schedule import CodegenOptions
from fftconvert_plugins.compiler.signature import ExtentRange, Signature
from fftconvert_plugins.compiler.variants import list_variants
from fftconvert_plugins.ir.dtypes import DType
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ops import FftOp
from fftconvert_plugins.ops.legacy_v1 import LegacyStft
from fftconvert_plugins.symbolic.node import TRUE

from .. import cases, host


def list_schedules(op, shape, length=None, limits=host.HOPPER):
    return list_variants(
        Signature(op, DType.FLOAT32, (tuple(shape),), length), CodegenOptions(limits)
    )


@given(
    st.sampled_from(FftKind),
    st.lists(st.integers(1, 200), min_size=1, max_size=3),
    st.sampled_from(list(DType)[:3]),
    st.booleans(),
    st.integers(0, 40),
)
@settings(max_examples=20)
def test_the_workspace_at_the_maximum_covers_smaller_shapes(kind, lengths, dtype, vary, growth):
    rng = np.random.default_rng(0)
    small = cases.make_fft_case(rng, kind, lengths, 0)
    large = cases.make_fft_case(rng, kind, [n + growth * vary for n in lengths], 0)
    low = (2, *small.shapes[0][1:])
    high = (2 + growth, *large.shapes[0][1:])
    length = small.length and ExtentRange(small.length, small.length, large.length)
    signature = Signature(small.op, dtype, (tuple(map(ExtentRange, low, low, high)),), length)
    for schedule in list_variants(signature, CodegenOptions(LIMITS[75])):
        assert signature.evaluate_at_opt(schedule.workspace) <= signature.evaluate_at_max(
            schedule.workspace
        )


@given(st.sampled_from(FftKind), st.integers(1, 20000), st.sampled_from(sorted(LIMITS)))
@settings(max_examples=50)
def test_any_length_gets_a_plan_within_the_devices_limits(kind, n, architecture):
    case = cases.make_fft_case(np.random.default_rng(0), kind, (n,), 1)
    limits = LIMITS[architecture]
    _, *schedules = list_schedules(
        case.op, (ExtentRange(1, 1, 9999), *case.shapes[0][1:]), case.length, limits
    )
    assert schedules and all(schedule.steps for schedule in schedules)
    for kernel in (kernel for schedule in schedules for kernel in schedule.kernels):
        assert kernel.threads <= 1024 and kernel.shared_bytes <= limits.shared_per_block


@pytest.mark.parametrize(
    ("samples", "count"),
    [
        (ExtentRange(64, 64, 80), 1),
        (ExtentRange(10**6, 10**6, 10**7), 1),
        (ExtentRange(64, 64, 10**7), 2),
        (ExtentRange(64), 3),
    ],
)
def test_only_the_variants_that_the_profile_reaches_are_compiled(samples, count):
    assert len(list_schedules(LegacyStft((1.0,) * 64, 16).lower([2]), (1, samples))) - 1 == count


def test_a_dynamic_length_has_a_kernel_for_its_optimum_and_a_ladder_for_the_rest():
    _, optimum, other = list_schedules(FftOp(0, 1), (1, ExtentRange(100, 120, 140)))
    assert len(optimum.steps) == 1
    assert len(other.kernels) == len(other.steps) > 1


def test_an_unbounded_length_runs_on_cufft_away_from_its_optimum():
    _, optimum, *_, other = list_schedules(FftOp(0, 1), (1, ExtentRange(16, 400, None)))
    assert optimum.kernels and not other.kernels and other.steps and other.guard == TRUE


def test_an_empty_batch_launches_nothing():
    (schedule,) = list_schedules(FftOp(), (0, 8, 2))
    assert not schedule.steps and schedule.guard == TRUE
