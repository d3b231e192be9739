"""A fault in each transform of real models is caught, and a correct conversion passes.

FFTCONVERT_EXHAUSTIVE=1 takes every model, transform and seed, and not a sample.
"""

import onnx
import pytest

import fftconvert

from ..support import CPU, EXHAUSTIVE, TARGETS
from .corpus import INPUT_SHAPES, convert_model, get_shape_options
from .fault_injection import find_transform_outputs, inject_gain, shuffle_names

CASES = [
    pytest.param(path, target, id=f"{path.stem}-{target}")
    for index, path in enumerate(INPUT_SHAPES)
    for target_index, target in enumerate(TARGETS)
    if EXHAUSTIVE or (index + 8 * target_index) % 13 == 0
]


def list_name_variants(model, seed=0):
    """A complex constant is invalid ONNX, and only value names can delimit a transform near it."""
    is_valid = all(t.data_type != onnx.TensorProto.COMPLEX64 for t in model.graph.initializer)
    return [model, shuffle_names(model, seed)] if is_valid else [model]


@pytest.mark.parametrize(("path", "target"), CASES)
def test_fault_in_any_transform_is_caught(path, target):
    original, model = convert_model(path, target)
    for value in list(find_transform_outputs(model))[: None if EXHAUSTIVE else 1]:
        for candidate in list_name_variants(inject_gain(model, value)):
            graph = fftconvert.check(original, candidate, **get_shape_options(path), **CPU).stage(
                "graph"
            )
            assert graph.status == "failed" and "errs by" in graph.detail, (value, graph.detail)


@pytest.mark.parametrize("seed", [2, 9])
@pytest.mark.parametrize("path", [path for path in INPUT_SHAPES if path.stem == "htdemucs"])
def test_spectrum_mean_raises_no_false_alarm(path, seed):
    original, model = convert_model(path, "fused")
    for candidate in list_name_variants(model, seed):
        assert fftconvert.check(
            original, candidate, **get_shape_options(path), seed=seed, **CPU
        ).passed


@pytest.mark.parametrize(("path", "target"), CASES)
def test_correct_conversion_raises_no_false_alarm(path, target):
    original, model = convert_model(path, target)
    for seed in range(10 if EXHAUSTIVE else 1):
        for candidate in list_name_variants(model, seed):
            result = fftconvert.check(
                original, candidate, **get_shape_options(path), seed=seed, **CPU
            )
            assert result.passed, (seed, candidate is model, result.stage("graph").detail)
