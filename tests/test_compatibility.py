"""What users of 0.1.0 stored still opens whole. That release wrote the files in fixtures/v1.

The fields of plugins in its engines are tested with the plugins.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import onnx
import pytest

import fftconvert
from fftconvert.cli.config import read_config
from fftconvert.engine.digests import is_built_from, read_verified_record
from fftconvert.graph.io import load_model
from fftconvert.graph.metadata import read_metadata

from .support import ROOT, list_operators, run_cli


@pytest.fixture(autouse=True)
def _copy_fixtures(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("target", "nodes"),
    [
        ("plugin", {"FFTPlugin"}),  # With its weights in a file of their own.
        ("fused", {"FusedFFT", "FusedSTFT", "FusedISTFT", "FusedFFTConv"}),
        ("native", {"MatMul"}),
    ],
)
def test_a_converted_model_passes_the_check_and_builds(target, nodes):
    model = onnx.load(path := f"{target}.onnx")
    assert nodes <= set(list_operators(model)) and read_metadata(model)["target"] == target
    result = fftconvert.check("original.onnx", path, shapes="x:2x64", require=["build"])
    assert result.passed, result.stage("graph").detail


def test_an_engine_record_keeps_every_field_and_identifies_its_model():
    stored = json.loads(Path("stft.engine.json").read_text())
    record = read_verified_record(Path("stft.engine"))
    assert stored.items() <= ({"format": 1} | dataclasses.asdict(record)).items()
    assert is_built_from(record, load_model("stft.onnx")) and not is_built_from(
        record, load_model("fused.onnx")
    )


def test_every_key_of_a_config_keeps_its_meaning():
    config = read_config(Path("fftconvert.toml"))
    common = {"seed": 3, "skip": ["kernels", "engine"]}
    assert config.get_options(Path("other.onnx")) == common | {
        "target": "fused",
        "shapes": "x:2x64",
        "atol": 1e-3,
        "rtol": 1e-3,
    }
    assert config.get_options(Path("original.onnx")) == common | {
        "target": "native",
        "precision": "fast",
        "min_shapes": {"x": [1, 64]},
        "opt_shapes": "x:[2,64]",
        "max_shapes": "x:4x64",
        "inputs": Path("inputs.npz"),
        "require": ["graph"],
        "tolerance": 2e-5,
    }


def iterate_json_fields(value, path=""):
    """Yields the path and the type of every value in a JSON document."""
    yield path, type(value)
    if isinstance(value, dict):
        for key, item in value.items():
            yield from iterate_json_fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from iterate_json_fields(item, f"{path}[]")


def test_a_report_keeps_every_stored_field():
    command = "convert original.onnx -o out.onnx --engine out.engine --inputs inputs.npz --json -"
    old, new = (
        json.loads(Path("report.json").read_text()),
        json.loads(run_cli(*command.split()).stdout),
    )
    assert (
        set(iterate_json_fields(old)) <= set(iterate_json_fields(new))
        and old["format"] == new["format"]
    )
    outcomes = (
        [(stage["name"], stage["status"]) for stage in report["models"][0]["check"]["stages"]]
        for report in (old, new)
    )
    assert next(outcomes) == next(outcomes)
