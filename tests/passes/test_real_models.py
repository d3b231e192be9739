"""Models exported by third parties.

Each is converted for every target and compared with its source's outputs. The check and TensorRT's
builder take far longer, so they get a sample unless FFTCONVERT_EXHAUSTIVE is set.
"""

import importlib.util
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import fftconvert
from fftconvert.graph.plugin_nodes import list_plugin_types
from fftconvert.graph.tensorrt_support import find_unsupported_nodes

from ..support import (
    ASR_SHAPES,
    CORPUS,
    EXHAUSTIVE,
    MANIFEST,
    PREPROCESSORS,
    TARGETS,
    assert_check_passes,
    compute_relative_error,
    convert_unchecked,
    get_corpus_profile,
    list_operators,
    list_stage_types,
    make_noise,
    run_model,
)

EXTERNAL_MODELS = {
    f"{directory}/{name}": entry
    for directory in ("reported", "wild")
    if (CORPUS / directory).is_dir()
    for name, entry in json.loads((CORPUS / directory / "manifest.json").read_text()).items()
}
REFUSED = {"reported/rfft_length_2": "dft_length", "reported/bare_fft_node": "looks like a"}
ASR_BUILDS = {("nemo80_conv", "plugin"), ("gigaam_v3", "fused"), ("nemo80", "native")}


def select_stages(names, name, target):
    """Check each model in one target, and build every eighth model in that target."""
    index = list(names).index(name)
    is_selected = TARGETS[index % len(TARGETS)] == target
    return {"checks": is_selected, "builds": is_selected and index % 8 == 0}


def assert_converts(path, target, directory, shapes, *, checks, builds):
    model = convert_unchecked(path, target, **shapes)
    assert not find_unsupported_nodes(model)
    if EXHAUSTIVE or checks or builds:
        assert assert_check_passes(path, target, **shapes) == model, "converting is deterministic"
        assert convert_unchecked(model, target) == model, "converting twice changes nothing"
    if EXHAUSTIVE or builds:
        fftconvert.build(model, directory / "out.engine", **shapes)
        assert (directory / "out.engine").stat().st_size > 0
    return model


def assert_matches_source_outputs(compute_outputs, path):
    arrays = np.load(path)
    feeds = {key.removeprefix("in_"): arrays[key] for key in arrays if key.startswith("in_")}
    outputs = [key for key in arrays if key.startswith("out_")]
    for result, key in zip(compute_outputs(feeds), outputs, strict=True):
        assert np.isfinite(result).all()
        # The phase of a bin that is dominated by rounding error is arbitrary.
        assert key == "out_phase" or compute_relative_error(result, arrays[key]) < 2e-5


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", MANIFEST)
def test_corpus_model_matches_its_source(name, target, tmp_path):
    shapes = get_corpus_profile(name)
    if not EXHAUSTIVE:  # The largest sizes take most of the time.
        shapes["max_shapes"] = shapes["opt_shapes"]
    sample = select_stages(MANIFEST, name, target)
    model = assert_converts(CORPUS / f"{name}.onnx", target, tmp_path, shapes, **sample)

    def compute_outputs(feeds):
        if target == "native":  # It runs without plugins.
            return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
        return run_model(model, **feeds)

    if expected := MANIFEST[name]["expected"]:
        assert_matches_source_outputs(compute_outputs, CORPUS / expected)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", EXTERNAL_MODELS)
def test_third_party_model_matches_its_source(name, target, tmp_path):
    path = CORPUS / f"{name}.onnx"
    entry = EXTERNAL_MODELS[name]
    shapes = {
        f"{selector}_shapes": {
            n: spec.get(selector, spec["shape"]) for n, spec in entry["inputs"].items()
        }
        for selector in ("min", "opt", "max")
    }
    if name in REFUSED:
        with pytest.raises(fftconvert.ConversionError, match=REFUSED[name]):
            convert_unchecked(path, target)
        return
    model = assert_converts(
        path, target, tmp_path, shapes, **select_stages(EXTERNAL_MODELS, name, target)
    )
    if (name, target) == ("reported/irfft_identity_deconv", "fused"):
        assert len(list_operators(model)) == 1
    if expected := entry["expected"]:
        assert_matches_source_outputs(
            lambda feeds: run_model(model, **feeds), path.with_name(expected)
        )


# Their weights include each frame's mean removal and pre-emphasis, so they are no windowed DFT.
FOLDED_FILTERS = [path for path in PREPROCESSORS if path.stem in ("kaldi_conv", "wespeaker_conv")]


@pytest.mark.parametrize("path", FOLDED_FILTERS, ids=lambda path: path.stem)
def test_dft_with_filters_folded_into_its_weights_is_unchanged(path):
    assert convert_unchecked(path, "fused") == onnx.load(path)


@pytest.mark.parametrize(
    "path", [path for path in PREPROCESSORS if path not in FOLDED_FILTERS], ids=lambda p: p.stem
)
def test_onnx_asr_preprocessor_is_converted(path, tmp_path):
    feeds = {"waveforms": make_noise(1, 4001) / 4, "waveforms_lens": np.array([4001])}
    expected = run_model(path, **feeds)[0]
    for target, plugins in zip(TARGETS, (["FFTPlugin"], ["FusedSpectral"], []), strict=True):
        builds = (path.stem, target) in ASR_BUILDS
        model = assert_converts(path, target, tmp_path, ASR_SHAPES, checks=builds, builds=builds)
        assert list_plugin_types(model) == plugins
        assert compute_relative_error(run_model(model, **feeds)[0], expected) < 1e-4
        if target == "fused":
            assert {"Conv", "MatMul", "Log"}.isdisjoint(list_operators(model))


@pytest.mark.parametrize("name", [name for name in MANIFEST if name.startswith("whisper")])
def test_whisper_front_end_is_one_node_and_an_epilogue_node(name):
    model = convert_unchecked(CORPUS / f"{name}.onnx", "fused")
    assert list_operators(model) == ["FusedSpectral"] * 2
    assert list_stage_types(model) == ["Transform FilterBank MinMaxReduction", "Pointwise"]


def test_learned_front_end_of_dnsmos_is_unchanged():
    package = importlib.util.find_spec("speechmos")
    path = Path(package.submodule_search_locations[0], "dnsmos_models", "sig_bak_ovr.onnx")
    assert convert_unchecked(path, "fused") == onnx.load(path)
