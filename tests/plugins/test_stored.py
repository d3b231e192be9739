"""What fftconvert 0.1.0 stored still opens."""

import shutil
from types import SimpleNamespace

import pytest

import fftconvert
from fftconvert.engine.record import read_record
from fftconvert_plugins.runtime.evaluator import FormulaEvaluator

from ..support import compute_relative_error
from . import host
from .stored import FIXTURES_0_1, STORED_FIELDS, read_stored_node


@pytest.mark.parametrize("entry", STORED_FIELDS, ids=lambda entry: entry["plugin"])
def test_plugin_fields_compile_on_loading_and_take_no_workspace(entry, monkeypatch):
    device = SimpleNamespace(architecture=86)
    monkeypatch.setattr("fftconvert_plugins.runtime.driver.get_current_device", lambda: device)
    node, inputs, output = read_stored_node(entry)
    shapes = [x.shape for x in inputs]
    evaluator = FormulaEvaluator(
        node.compile_for_current_device(0, shapes, output.shape[-1]).program
    )
    assert evaluator.get_output_shapes(shapes, output.shape[-1]) == [output.shape]
    assert evaluator.get_workspace_bytes(shapes, [output.shape]) == 0
    assert (
        compute_relative_error(host.run_on_cpu(node.op, inputs, output.shape[-1])[0], output) < 2e-6
    )


def test_an_engine_record_is_read_and_its_engine_is_rebuilt(tmp_path):
    shutil.copytree(FIXTURES_0_1, tmp_path, dirs_exist_ok=True)
    record = read_record(engine := tmp_path / "stft.engine")
    assert (record.plugins, record.profiles["x"]["max"], record.lean) == (
        ["FusedSTFT"],
        [2, 99, 1],
        False,
    )
    shapes = {"min_shapes": "x:1x16x1", "max_shapes": "x:2x99x1"}
    assert not fftconvert.build(tmp_path / "stft.onnx", engine, **shapes).reused
