"""Past its budget, fusion stops at a node, reports it, and still computes the model's result."""

import pytest

import fftconvert
from benchmarks import chains
from benchmarks.graphs import Graph

from ...support import compute_relative_error, list_operators, make_noise, run_model


def convert_past_budget(model):
    """Return the operators of the converted `model`, whose result and report are asserted."""
    conversion = fftconvert.convert(model, target="fused", check=False)
    dims = model.graph.input[0].type.tensor_type.shape.dim
    signal = make_noise(*(dim.dim_value or chains.SAMPLE_COUNT for dim in dims))
    for result, expected in zip(
        run_model(conversion.model, x=signal), run_model(model, x=signal), strict=True
    ):
        assert compute_relative_error(result, expected) < 1e-5
    (decision,) = conversion.inspection.decisions
    assert any("stopped at" in note and "fusion budget of" in note for note in decision.notes)
    assert "FusedSpectral" in decision.plugins
    return list_operators(conversion.model)


@pytest.mark.parametrize(
    ("make_model", "step_count", "operator"),
    [
        (chains.make_two_tap_averages, 14, "Add"),
        (chains.make_dynamic_averages, 14, "Add"),
        (chains.make_slice_updates, 50, "Concat"),
        (chains.make_root_sums, 240, "Sqrt"),
    ],
)
def test_the_steps_next_to_the_transform_are_fused(make_model, step_count, operator):
    remaining_operators = convert_past_budget(make_model(step_count))
    assert 0 < remaining_operators.count(operator) < step_count
    assert "ReduceSumSquare" not in remaining_operators


def test_a_deeply_nested_length_is_read_from_the_input_of_the_transform():
    assert "ReduceSumSquare" not in convert_past_budget(chains.make_dynamic_averages(140))


STEPS = {
    "Gelu": lambda graph, x: graph.Gelu(x, approximate="tanh"),
    "Identity": lambda graph, x: graph.Identity(graph.Neg(x)),
    "Pad": lambda graph, x: graph.Pad(x, [0, 0, 1, 0, 0, 0, 0, 0], mode="edge"),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_long_chain_does_not_overflow_the_stack(step):
    graph = Graph()
    signal = graph.input("x", [1, 2, 8, 2])
    for _ in range(600 if step == "Identity" else 150):
        signal = STEPS[step](graph, signal)
    convert_past_budget(graph.model(graph.DFT(signal, "", 2)))


def test_a_transform_with_too_many_outputs_is_fused_alone():
    graph = Graph()
    spectrum = graph.rfft(graph.input("x", [2, 32]), 1)
    bins = [graph.Gather(spectrum, index, axis=1) for index in range(9)]
    assert convert_past_budget(graph.model(*bins)).count("Gather") == 9
