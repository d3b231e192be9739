"""Every format reports a failure, and keeps the model's names as text."""

import json
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from benchmarks.graphs import Graph

from ..support import convert_unchecked, run_cli
from ..verification.test_injected_faults import scale_value

MARKUP = "<script>alert(1)</script>|\x1b[31m"


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """The reports of one failed check, by format."""
    directory, graph = tmp_path_factory.mktemp("reports"), Graph(prefix=MARKUP)
    model = graph.model(spectrum := graph.rfft(graph.input("x", ["batch", 16]), 1))
    onnx.save(model, original := directory / "original.onnx")
    onnx.save(
        scale_value(convert_unchecked(model), spectrum, [1, np.nan]),
        faulty := directory / "faulty.onnx",
    )
    formats = "junit", "markdown", "html", "json"
    flags = (f"--{name}={directory / name}" for name in formats)
    result = run_cli("check", original, "--converted", faulty, "--skip", "build", *flags)
    assert result.exit_code == 1
    return {"text": result.output} | {name: (directory / name).read_text() for name in formats}


def test_text_escapes_control_characters(reports):
    assert "\x1b" not in reports["text"] and "Replay it with --inputs" in reports["text"]


def test_junit_counts_tests_and_failures(reports):
    suites = ElementTree.fromstring(reports["junit"])
    assert (suites.get("tests"), suites.get("failures")) == ("4", "1")


def test_markdown_escapes_markup(reports):
    assert "0 of 1 model passed" in reports["markdown"]
    assert "<script" not in reports["markdown"].replace("\\<", "")


def test_html_escapes_markup_and_plots_values(reports):
    page = reports["html"]
    assert "<script" not in page and "http" not in page
    assert all(f'<path class="{name}"' in page for name in ("reference", "result", "difference"))


def test_json_keeps_names_unchanged(reports):
    (report,) = json.loads(reports["json"])["models"]
    assert MARKUP in report["check"]["stages"][0]["comparisons"][0]["node"]
