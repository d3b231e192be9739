"""FFTCONVERT_DUMP_DIR receives each compiled node's stages, plans and CUDA source."""

import re

import fftconvert
from fftconvert_plugins.compiler.nvrtc import compile_source

from ...support import ROOT


def test_a_build_dumps_stages_plans_and_indented_source(tmp_path, monkeypatch):
    monkeypatch.setenv("FFTCONVERT_DUMP_DIR", str(tmp_path / "dump"))
    model = ROOT / "models/log_mel.onnx"
    fftconvert.convert(
        model, engine=tmp_path / "e", target="fused", check=False, shapes="audio:1x16000"
    )
    (directory,) = (tmp_path / "dump").iterdir()
    stages = (directory / "stages.txt").read_text()
    assert re.findall(r"(?m)^([A-Z]\w+)\(", stages) == ["Transform", "FilterBank"]
    assert "lengths=(400)" in stages and " = log(" in stages
    plan = (directory / "sm_86.plan.txt").read_text()
    source = (directory / re.search(r"sm_86\S+\.cu", plan)[0]).read_text()
    assert "Plan(radices=" in plan and re.search(r"\n  if \(.*\{\n    \S", source)
    assert compile_source(source, 86).startswith(b"\x7fELF")
