"""The pass manager invalidates the analysis after each change, and bounds the number of steps."""

import numpy as np
import pytest

from benchmarks.graphs import Graph
from fftconvert import ConversionError
from fftconvert.graph.io import load_model
from fftconvert.passes.analysis import PassOptions
from fftconvert.passes.lowering.plugin import PluginTarget
from fftconvert.passes.manager import PassContext, PassManager

from ..support import inspect_without_parser


@pytest.fixture
def manager():
    graph = Graph()
    model = load_model(graph.model(graph.rfft(graph.input("x", [2, 8]), 1)))
    return PassManager(PassContext(model, PassOptions(PluginTarget(), False, {})))


def report_change(context):
    return True


def raise_error(context):
    raise ConversionError("failed after a partial edit")


def test_analysis_is_reused_until_a_pass_changes_the_graph(manager):
    analysis = manager.context.analysis
    assert not manager.run_pass(lambda context: False)
    assert manager.context.analysis is analysis
    assert manager.run_pass(report_change)
    assert manager.context.analysis is not analysis


def test_analysis_is_invalidated_when_a_pass_raises(manager):
    analysis = manager.context.analysis
    with pytest.raises(ConversionError, match="partial edit"):
        manager.run_pass(raise_error)
    assert manager.context.analysis is not analysis


def test_fixed_point_restarts_from_the_first_pass(manager):
    calls = []

    def run_first(context):
        calls.append("first")
        return False

    def run_second(context):
        calls.append("second")
        return calls.count("second") == 1

    manager.run_to_fixed_point([run_first, run_second])
    assert calls == ["first", "second"] * 2


def test_a_pass_that_never_converges_hits_the_step_limit(manager):
    with pytest.raises(ConversionError, match="report_change still changes the graph after 1002"):
        manager.run_to_fixed_point([report_change])


@pytest.mark.parametrize(
    ("indices", "reason"),
    [
        (np.arange(4)[:, None] * 3 + np.arange(8) + 1, "start at 1 instead of 0"),
        (np.arange(4)[:, None] * 5 + np.arange(8) * 2, "step of 5 within a frame and a hop of 2"),
    ],
)
def test_a_near_match_of_overlap_add_reports_its_reason(indices, reason):
    graph = Graph()
    updates = graph.input("x", [32])
    scatter = graph.ScatterElements(np.zeros(40), indices.ravel(), updates, reduction="add")
    (note,) = inspect_without_parser(graph.model(scatter)).notes
    assert "is not an overlap-add" in note and reason in note
