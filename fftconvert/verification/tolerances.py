"""The default tolerances, and the margins that relate them to rounding noise."""

FLOAT32_TOLERANCE = 1e-5
TF32_TOLERANCE = 3e-3
NOISE_FRACTION = 0.1
"""The amplitude of simulated rounding noise, as a fraction of the tolerance."""
FLOAT32_NOISE = NOISE_FRACTION * FLOAT32_TOLERANCE
SPREAD_MARGIN = 5
"""A result may deviate this many times as far as that noise moves the reference."""
LONG_SUM_MARGIN = 10
"""onnxruntime sums sequentially, which rounds this many times worse than an FFT."""


def get_type_tolerance(type_name: str) -> float:
    return {"float16": 4e-3, "bfloat16": 3e-2}.get(type_name, FLOAT32_TOLERANCE)
