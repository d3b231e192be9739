"""The error metrics, and the outcomes of a check."""

import numpy as np
import onnx
import pytest

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.graph.inputs import get_input_specs
from fftconvert.options import Tolerances
from fftconvert.verification.inputs.generator import InputGenerator
from fftconvert.verification.inputs.sizes import make_profile_cases
from fftconvert.verification.metrics import Criterion, compare_arrays

from ..support import CPU, TARGETS, make_noise, without_gpu
from .test_injected_faults import convert_with_fault


def get_problem(expected, actual, **overrides):
    return compare_arrays(
        np.asarray(expected), np.asarray(actual), Criterion(overrides=Tolerances(**overrides))
    ).problem


def test_error_is_relative_to_scale():
    x = make_noise(1000)
    for scale in (1e-30, 1.0, 1e30):
        assert not get_problem(x * scale, x * scale * (1 + 2e-6))
        assert get_problem(x * scale, x * scale * (1 + 1e-4))


def test_different_type_shape_or_infinity_fails():
    x = np.array([1.0, np.nan, np.inf], np.float32)
    assert not get_problem(x, x.copy())
    assert "float64" in get_problem(x, x.astype(float)) and "[1, 3]" in get_problem(x, x[None])
    assert "at [2] it is -inf" in get_problem(x, np.float32([1, np.nan, -np.inf]))
    assert get_problem([1, 2], [1, 3]) and get_problem(np.zeros(3), np.full(3, 1e-3))


def test_tolerance_overrides_replace_default():
    x = make_noise(100)
    assert not get_problem(x, x + 1e-3, tolerance=1e-2) and get_problem(x, x + 1e-7, tolerance=0)
    assert not get_problem(x, x + 1e-3, atol=2e-3) and get_problem(x, x + 1e-3, rtol=2e-3)


def test_constant_reference_is_inconclusive(tmp_path):
    graph = Graph()
    model = graph.model(graph.rfft(graph.input("x", [2, 8]), 1))
    result = fftconvert.check(model, inputs={"x": np.zeros((2, 8))}, **CPU)
    assert not result.passed and "no evidence" in result.stage("graph").detail
    with pytest.raises(fftconvert.ResultsDiffer, match="proves nothing"):
        fftconvert.convert(model, tmp_path / "out.onnx", inputs={"x": np.zeros((2, 8))})
    assert not list(tmp_path.iterdir())


def test_profile_cases_cover_each_signal_and_shape():
    graph = Graph()
    graph.input("lens", ["batch"], np.int64)
    model = graph.model(graph.Neg(graph.input("x", ["batch", "samples"])))
    profile = {
        "x": {"min": (1, 100), "opt": (2, 400), "max": (3, 900)},
        "lens": {"min": (1,), "opt": (2,), "max": (3,)},
    }
    cases = make_profile_cases(InputGenerator(get_input_specs(model), seed=3), profile)
    assert len(cases) == 15 and {case.name.split()[0] for case in cases} == {
        "noise",
        "tone",
        "impulse",
        "constant",
        "silence",
    }
    feeds = cases[0].make_feeds()
    assert feeds["lens"].tolist() == [400, 350] and abs(feeds["x"].mean()) < 0.1
    assert (feeds["x"] == cases[0].make_feeds()["x"]).all()


def test_runnable_shape_is_found_and_reported():
    graph = Graph()
    result = fftconvert.check(
        graph.model(graph.STFT(graph.input("x", ["batch", "samples"]), 512, "", 2048)), **CPU
    )
    assert result.passed and "x:2x16000" in result.notes[0]


def build_unrunnable_model():
    graph = Graph()
    hidden = graph.Mystery(graph.input("x", ["batch", "samples"]), domain="example")
    model = graph.model(graph.Abs(spectrum := graph.STFT(hidden, 12, np.hanning(48))))
    model.graph.value_info.append(
        onnx.helper.make_tensor_value_info(hidden, 1, ["batch", "samples"])
    )
    return model, spectrum


@pytest.mark.parametrize("target", TARGETS)
def test_regions_are_isolated_if_model_cannot_run(target):
    model, spectrum = build_unrunnable_model()
    result = fftconvert.convert(model, target=target).check
    assert result.passed and "checked alone" in result.notes[0] and "--inputs" in result.notes[0]
    assert result.stage("build").status == "skipped" and "Mystery" in result.stage("build").detail
    # The fused node includes the magnitude, which conjugation does not change.
    fault = [1, 2] if target == "fused" else [1, -1]
    assert not fftconvert.check(
        model, convert_with_fault(model, target, spectrum, fault), **CPU
    ).passed


def test_random_operators_raise_no_false_alarm():
    graph = Graph()
    x = graph.input("x", [2, 16])
    assert fftconvert.check(
        graph.model(graph.rfft(graph.Add(x, graph.RandomNormalLike(x)), 1)), **CPU
    ).passed


@without_gpu
def test_unavailable_stage_is_skipped_unless_required():
    graph = Graph()
    model = graph.model(graph.rfft(graph.input("x", [2, 8]), 1))
    assert [stage.status for stage in fftconvert.check(model).stages] == [
        "passed",
        "passed",
        "skipped",
        "skipped",
    ]
    with pytest.raises(fftconvert.MissingRequirement, match=r"kernels stage is required.*GPU"):
        fftconvert.check(model, require=["kernels"])


def test_failed_check_keeps_existing_output_file(tmp_path):
    graph = Graph()
    model = graph.model(graph.rfft(graph.input("x", [2, 400]), 1))
    (tmp_path / "out.onnx").write_text("earlier")
    with pytest.raises(fftconvert.ResultsDiffer) as raised:
        fftconvert.convert(
            model, tmp_path / "out.onnx", target="native", engine=tmp_path / "out.engine", atol=0
        )
    assert raised.value.check.stage("graph").status == "failed"
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
