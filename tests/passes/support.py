"""DFT weights and output comparisons for the tests of the passes."""

import numpy as np

from ..support import compute_relative_error, run_model


def make_basis(length, bin_count=None, tap_count=None, first_bin=0, angle_type=np.float64):
    """Return Hann-windowed DFT weights as [2, bins, taps], with angles in `angle_type`."""
    bins = np.arange(first_bin, first_bin + (bin_count or length // 2 + 1), dtype=angle_type)[
        :, None
    ]
    angles = (
        angle_type(2 * np.pi)
        * bins
        * np.arange(tap_count or length, dtype=angle_type)
        / angle_type(length)
    )
    return np.stack([np.cos(angles), -np.sin(angles)]) * np.hanning((tap_count or length) + 2)[1:-1]


def merge_parts(weights, layout):
    return (weights.swapaxes(0, 1) if layout == "interleaved" else weights).reshape(
        -1, weights.shape[-1]
    )


def assert_outputs_match(model, result, feeds, tolerance=2e-6):
    for actual, expected in zip(run_model(result, **feeds), run_model(model, **feeds), strict=True):
        assert compute_relative_error(actual, expected) < tolerance


def assert_equivalent(model, result, tolerance=1e-5, **feeds):
    assert_outputs_match(model, result, feeds, tolerance)
