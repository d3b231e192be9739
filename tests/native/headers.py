"""TensorRT's headers, which CI does not have."""

import pytest

from fftconvert import MissingRequirement
from fftconvert.engine.library import find_headers


def find_tensorrt_headers():
    try:
        return find_headers(None)
    except MissingRequirement:
        pytest.skip("needs TensorRT's headers; name the SDK in TENSORRT_ROOT")
