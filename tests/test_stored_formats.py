"""What users of 0.2.0 stored still opens whole. That release wrote the files in fixtures/0.2.0."""

import dataclasses
import json
import shutil

import ml_dtypes
import numpy as np
import onnx
import pytest

import fftconvert
from fftconvert.engine.digests import is_built_from
from fftconvert.engine.record import read_record, write_record
from fftconvert.engine.triton import is_unedited
from fftconvert.graph.io import load_model
from fftconvert.graph.plugin_nodes import is_plugin, read_definition
from fftconvert.report.json_report import render_json

from .plugins import host
from .plugins.stored import FIXTURES_0_2, read_stored_arrays
from .report.examples import make_full_report
from .support import run_cli, run_model
from .test_compatibility import iterate_json_fields

CONVERTED_MODELS = ["log_mel", "overlap_add", "round_trip"]
PROFILE_FLAGS = "--min-shapes x:1x2x6x2 --opt-shapes x:2x5x6x2 --max-shapes x:3x9x6x2"


@pytest.fixture(autouse=True)
def _copy_fixtures(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES_0_2, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def read_plugin_nodes(name):
    return list(filter(is_plugin, onnx.load(f"{name}.onnx").graph.node))


def collect_tags(graph_attribute):
    """Returns the record tags and the operation names in a FusedSpectral's `graph`."""
    tags = set()
    document = json.loads(graph_attribute, object_hook=lambda item: tags.update(item) or item)
    return tags | {op for op, *_ in document["nodes"]}


@pytest.mark.parametrize("name", [*CONVERTED_MODELS, "operations"])
def test_a_fused_node_computes_the_stored_result(name):
    inputs, expected_outputs = read_stored_arrays(name)
    for actual, expected in zip(run_model(f"{name}.onnx", **inputs), expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-7, strict=True)


@pytest.mark.parametrize("name", [*CONVERTED_MODELS, "operations"])
def test_a_fused_node_is_written_with_the_stored_tags(name):
    for node in read_plugin_nodes(name):
        stored = onnx.numpy_helper.to_array(onnx.helper.get_node_attr_value(node, "graph"))
        fused = read_definition(node)[0]
        written = fused.to_fields()
        assert collect_tags(written["graph"].tobytes()) == collect_tags(stored.tobytes())
        assert fused.from_fields(written) == fused


def test_the_kernel_of_every_stored_operation_computes_the_stored_result():
    inputs, expected_outputs = read_stored_arrays("operations")
    (node,) = read_plugin_nodes("operations")
    x = inputs["x"]
    arrays = [x, x.astype(np.float16), x.astype(ml_dtypes.bfloat16), inputs["mask"], inputs["ids"]]
    outputs = host.run_on_cpu(read_definition(node)[0], arrays)
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", CONVERTED_MODELS)
def test_a_converted_model_passes_the_check_and_builds(name):
    shapes = {key: array.shape for key, array in read_stored_arrays(name)[0].items()}
    original, converted = f"{name}_original.onnx", f"{name}.onnx"
    assert fftconvert.check(original, converted, shapes=shapes, require=["build"]).passed


def test_an_engine_record_is_read_and_written_unchanged(tmp_path):
    stored = json.loads((tmp_path / "round_trip.engine.json").read_text())
    record = read_record(tmp_path / "round_trip.engine")
    assert stored.items() <= ({"format": 1} | dataclasses.asdict(record)).items()
    assert is_built_from(record, load_model("round_trip.onnx"))
    write_record(tmp_path / "copy.engine", record)
    assert json.loads((tmp_path / "copy.engine.json").read_text()) == stored


def test_a_triton_configuration_is_recognized_as_unedited(tmp_path):
    assert is_unedited((tmp_path / "package/config.pbtxt").read_text())


def select_stored_keys(written, stored):
    """Returns `written` without the keys that were added after `stored` was written."""
    if isinstance(stored, dict):
        return {key: select_stored_keys(written[key], value) for key, value in stored.items()}
    if isinstance(stored, list):
        return [select_stored_keys(*pair) for pair in zip(written, stored, strict=True)]
    return written


def test_every_kind_of_record_keeps_its_json_fields(tmp_path):
    stored = json.loads((tmp_path / "full_report.json").read_text())
    written = json.loads(render_json([make_full_report()], "check"))
    assert select_stored_keys(written, stored) | {"fftconvert": "0.2.0"} == stored


def test_a_conversion_report_has_the_stored_fields(tmp_path):
    command = "convert round_trip_original.onnx -o out.onnx --target fused --engine out.engine"
    written = json.loads(run_cli(*f"{command} {PROFILE_FLAGS} --json -".split()).stdout)
    stored = json.loads((tmp_path / "report.json").read_text())
    assert {path for path, _ in iterate_json_fields(stored)} <= {
        path for path, _ in iterate_json_fields(written)
    }
