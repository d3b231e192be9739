"""One of each kind of kernel, for `compute-sanitizer python -m tests.gpu.sanitize`."""

import numpy as np

from fftconvert_plugins.direct import run_on_gpu
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ops.legacy_v1 import LegacyFft

from ..passes.fusion.random_graphs import RandomModel
from ..passes.fusion.test_fusion_properties import assert_converts
from ..plugins import cases, oracles
from ..plugins.dynamic_cases import (
    CONVOLUTION_SIZES,
    make_convolution_family,
    make_fft_family,
    make_mode_family,
)
from .front_ends import FRONT_ENDS, measure_front_end_error
from .test_dynamic_lengths import measure_worst_error
from .test_kernels import measure_error


def run_all(op, inputs, *, fixed, lengths_vary):
    return run_on_gpu(op, inputs, lengths_vary=lengths_vary and not fixed)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    # Odd batches leave the last block partial.
    shapes = [(16,), (255,), (400,), (134,), (4096,), (12, 20), (160, 90)]
    errors = [
        measure_error(cases.make_fft_case(rng, kind, lengths, 3))
        for kind in FftKind
        for lengths in shapes
    ]
    errors.append(
        measure_error(cases.make_fft_case(rng, FftKind.C2R, (6, 30), 3), lengths_vary=True)
    )
    errors += [
        measure_error(draw(np.random.default_rng(seed)))
        for draw in cases.FUSED_GENERATORS
        for seed in range(8)
    ]
    errors += [measure_front_end_error(add_nodes, run_all) for add_nodes in FRONT_ENDS]
    for seed in range(40):
        assert_converts(RandomModel(seed), kernels=True, run_all=run_all, runs=((1, ()),))
    for kind in FftKind:  # Too long for one block, so these use the four-step algorithm.
        parameters = LegacyFft(kind, (0,), (1 << 15,), int(kind is FftKind.C2R), scale=0.5)
        (x,) = cases.make_fft_case(rng, kind, (1 << 15,), 3).inputs
        errors.append(
            measure_error(
                cases.make_fused_case(parameters, oracles.compute_fft, np.moveaxis(x, 0, 1).copy())
            )
        )
    for family, lengths in (
        (make_fft_family(FftKind.R2C, [(33, 40), (290, 300)]), (37, 293)),
        (make_fft_family(FftKind.C2R, [(60, 70), (50, 60)]), (64, 51)),
        (
            make_mode_family(FftKind.R2C, [(1, 99)] * 2, [(4, 4), (9, 0)], prunes_input=False),
            (7, 91),
        ),
        (
            make_mode_family(FftKind.C2R, [(1, 99)] * 2, [(4, 4), (9, 0)], prunes_input=True),
            (70, 5),
        ),
        (make_convolution_family((200, 250), CONVOLUTION_SIZES["circular"]), (233,)),
        (make_convolution_family((19000, 20000), CONVOLUTION_SIZES["causal"]), (19997,)),
    ):
        errors.append(measure_worst_error(family, [lengths]))
    assert max(errors) < 2e-6
    print(f"{len(errors)} nodes and 40 random models, worst error {max(errors):.1e}")
