"""Reports integer weights that hold a quantized DFT basis. They are never replaced."""

import numpy as np

from ...graph.ir import Array, Node, get_op_type, get_rank, peek_constant
from ...graph.protos import get_display_name
from ..heuristics import MIN_BASIS_TAPS
from .registry import MatchRegistry

QUANTIZED_WEIGHT_INPUTS = {
    "DequantizeLinear": (0,),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (0, 1)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "com.microsoft.QGemm"), (0, 3)),
    "com.microsoft.DynamicQuantizeMatMul": (1,),
    "com.microsoft.MatMulIntegerToFloat": (0, 1),
}
"""By operator type, the inputs that may be quantized weights."""
_SAMPLED_ROW_COUNT = 12
_FIRST_BIN = 3
"""Below this bin, the main lobes of the positive and the negative frequency overlap."""
_OVERSAMPLING = 16
_MAIN_LOBE_BINS = 3
_MIN_MAIN_LOBE_ENERGY = 0.9


def _estimate_length(rows: Array, bins: Array) -> int | None:
    """Return the DFT length at which `rows` are the windowed sinusoids of `bins`, if any."""
    tap_count = rows.shape[1]
    size = _OVERSAMPLING * tap_count
    centered = rows - rows.mean(1, keepdims=True)  # This removes the zero point.
    power = np.square(np.abs(np.fft.rfft(centered, size)))
    peaks = power.argmax(1)
    distances = np.abs(np.arange(power.shape[1]) - peaks[:, None])
    main_lobes = power.sum(1, where=distances <= _MAIN_LOBE_BINS * _OVERSAMPLING)
    if not (main_lobes > _MIN_MAIN_LOBE_ENERGY * power.sum(1)).all():
        return None
    spacing, offset = np.polyfit(bins, peaks, 1)
    is_uniform = np.abs(spacing * bins + offset - peaks).max() < spacing / 6
    # The frequencies of a DCT are those of twice its length.
    return round(size / spacing) if is_uniform and size / spacing < 1.9 * tap_count else None


def _find_basis_length(weights: Array) -> int | None:
    """Try each axis as the taps, with the real and imaginary rows stacked or interleaved."""
    for axis, tap_count in enumerate(weights.shape):
        if tap_count < MIN_BASIS_TAPS:
            continue
        rows = np.moveaxis(weights, axis, -1).reshape(-1, tap_count)
        for step in (1, 2):
            # The first fifth of the rows is below Nyquist, also if both parts are two-sided.
            if (last_bin := len(rows) // 5) > _FIRST_BIN + 1:
                bins = np.unique(np.linspace(_FIRST_BIN, last_bin, _SAMPLED_ROW_COUNT).astype(int))
                indices = (step * bins[:, None] + np.arange(step)).ravel()
                if length := _estimate_length(rows[indices].astype(np.float64), indices // step):
                    return length
    return None


def report_quantized_basis(node: Node, registry: MatchRegistry) -> None:
    """Add a near miss to `registry` if a constant input of `node` is a quantized DFT basis."""
    indices = QUANTIZED_WEIGHT_INPUTS[get_op_type(node)]
    for value in (value for index, value in enumerate(node.inputs) if index in indices):
        weights = peek_constant(value) if get_rank(value) > 1 else None
        if weights is not None and (length := _find_basis_length(weights)):
            registry.near_misses.append(
                f"The {weights.dtype} weights of {node.op} '{get_display_name(node.proto)}' are a "
                f"quantized DFT of about length {length}. They stay, because an exact transform "
                "would change the results by their quantization error; to convert it, exclude "
                "that layer from quantization."
            )
