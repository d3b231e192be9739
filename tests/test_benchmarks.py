"""The parts of the benchmarks that run without a GPU."""

import importlib.util
import os
from functools import partial

import pytest

from benchmarks.pool import run_tasks

from .support import compute_relative_error, make_noise, run_model


def assert_context_is_usable():
    assert "CORRUPTED" not in os.environ


def perform_action(action):
    if action == "exit":
        os._exit(1)
    if action == "corrupt":
        os.environ["CORRUPTED"] = "1"
    return {"us": float(os.environ[action])}


def prepare_task(prepare_action, measure_action):
    perform_action(prepare_action)
    return partial(perform_action, measure_action)


def test_a_failure_affects_only_its_own_task():
    failing_actions = {
        1: ("US", "exit"),
        2: ("missing", "US"),
        4: ("US", "corrupt"),
        7: ("exit", "US"),
    }
    tasks = [partial(prepare_task, *failing_actions.get(index, ("US", "US"))) for index in range(9)]
    metrics = dict(run_tasks(tasks, assert_context_is_usable, {"US": "2"}))
    assert {index for index, result in metrics.items() if "error" in result} == set(failing_actions)
    assert [result["us"] for result in metrics.values() if "us" in result] == [2] * 5


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@pytest.mark.parametrize(
    ("name", "shape"), [("fno2d-dynamic", (16, 32, 32, 32)), ("hyena-dynamic", (8, 768, 16))]
)
def test_stored_graphs_compute_what_their_modules_do(name, shape):
    import torch

    from benchmarks.blocks import BLOCKS

    workload = BLOCKS[f"block-{name}"]()
    x = make_noise(*shape)
    expected = workload.reference(torch.from_numpy(x).double()).numpy()
    assert compute_relative_error(run_model(workload.model(), x=x)[0], expected) < 1e-5
