"""The manual's snippets run. Blocks marked `bash` need a network or another product."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys

import pytest

from fftconvert.cli.config import read_config

from .support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ON_CPU = {"sh", "python"} | ({"python torch"} if importlib.util.find_spec("torch") else set())
ON_GPU = ON_CPU | {"python gpu"}


def find_code_blocks(page, kinds):
    matches = re.findall(r"^```([^\n]+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(kind, text) for kind, text in matches if kind in kinds]


@pytest.mark.parametrize(
    ("page", "kinds"),
    [pytest.param(page, ON_CPU, id=page.name) for page in PAGES if find_code_blocks(page, ON_CPU)]
    + [
        pytest.param(page, ON_GPU, id=f"{page.name}-gpu", marks=pytest.mark.gpu)
        for page in PAGES
        if find_code_blocks(page, ON_GPU - ON_CPU)
    ],
)
def test_snippets_run(page, kinds, tmp_path):
    shutil.copytree(ROOT / "models", tmp_path / "models")
    prelude = 'fftconvert() { "$PYTHON" -m fftconvert "$@"; }\n'
    paths = [ROOT, ROOT / "plugins", *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    for kind, text in find_code_blocks(page, kinds):
        command = ["sh", "-ec", prelude + text] if kind == "sh" else [sys.executable, "-c", text]
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, text + result.stdout + result.stderr


def test_the_config_example_parses(tmp_path):
    ((_, text),) = find_code_blocks(ROOT / "docs/checking.md", {"toml"})
    (path := tmp_path / "fftconvert.toml").write_text(text)
    options = read_config(path).get_options(tmp_path / "speech/a.onnx")
    assert (options["target"], options["tolerance"]) == ("fused", 2e-5)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\(([^#):]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]
