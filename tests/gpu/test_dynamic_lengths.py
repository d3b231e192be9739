"""One compiled program for a whole profile, on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fftconvert_plugins.compiler.linker import compile_program
from fftconvert_plugins.direct import DirectPlugin
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.runtime.driver import get_current_device
from fftconvert_plugins.runtime.program import CufftCall

from ..plugins.dynamic_cases import (
    CONVOLUTION_SIZES,
    make_convolution_family,
    make_fft_family,
    make_mode_family,
    measure_stored_error,
)

pytestmark = pytest.mark.gpu
MAX_ERROR = 2e-6
LENGTHS = [*range(1, 1025), *np.random.default_rng(0).integers(1025, 8193, 200).tolist(), 8192]


def measure_worst_error(family, all_lengths):
    with ThreadPoolExecutor() as pool:
        program = compile_program(
            family.signature, [get_current_device().architecture], ptx=False, map_function=pool.map
        )
    steps = [step for variant in program.binaries[0].variants for step in variant.steps]
    assert not any(isinstance(step, CufftCall) for step in steps)
    rng = np.random.default_rng(0)
    errors = []
    plugin = None
    for lengths in all_lengths:
        case = family.make_case(rng, lengths)
        # The previous plugin keeps the kernels loaded until this one has them.
        plugin = DirectPlugin(case.op, case.shapes, case.length, program=program)
        errors.append(measure_stored_error(*plugin.run(case.inputs), *case.compute_expected()))
    return max(errors)


@pytest.mark.parametrize("kind", FftKind)
def test_one_program_is_accurate_at_every_length(kind, record_property):
    family = make_fft_family(kind, [(1, 8192)], batch=7)
    record_property("error", error := float(measure_worst_error(family, zip(LENGTHS))))
    assert error < MAX_ERROR


@pytest.mark.parametrize(
    ("kind", "modes", "prunes_input"),
    [(FftKind.R2C, (16, 0), False), (FftKind.C2R, (24, 0), True), (FftKind.C2C, (12, 12), False)],
)
def test_a_thin_product_is_accurate_at_every_length(kind, modes, prunes_input, record_property):
    family = make_mode_family(kind, [(1, 1024)], [modes], prunes_input=prunes_input, batch=301)
    record_property("error", error := float(measure_worst_error(family, zip(range(1, 1025)))))
    assert error < MAX_ERROR


@pytest.mark.parametrize("kind", FftKind)
def test_three_dynamic_axes_are_accurate(kind, record_property):
    all_lengths = np.random.default_rng(0).integers(20, 49, (20, 3)).tolist()
    error = float(measure_worst_error(make_fft_family(kind, [(20, 48)] * 3), all_lengths))
    record_property("error", error)
    assert error < MAX_ERROR


def test_a_linear_convolution_is_accurate_up_to_a_million_samples(record_property):
    family = make_convolution_family((1, 2**20), CONVOLUTION_SIZES["causal"])
    lengths = np.exp2(np.random.default_rng(0).uniform(0, 20, 60)).astype(int).tolist()
    record_property("error", error := float(measure_worst_error(family, zip([*lengths, 2**20]))))
    assert error < MAX_ERROR
