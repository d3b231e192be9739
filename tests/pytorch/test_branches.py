"""Conditions on sizes are kept in the graph, implied by the declared range, or rejected."""

import re

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from fftconvert import ResultsDiffer, export
from fftconvert.pytorch.branches import verify_branches
from fftconvert.pytorch.capture import use_tracing_settings
from fftconvert.pytorch.source import trace_module

from .support import FunctionModule, assert_close, make_noise, run_onnxruntime

LIMIT = 48000


def verify_function(function, example_length=100, length="n", batch="batch"):
    """Return the sizes that are left to the numerical comparison."""
    with use_tracing_settings():
        source = trace_module(
            FunctionModule(function), make_noise(2, example_length), None, (([batch, length],),)
        )
        return [list(sizes.values()) for sizes in verify_branches(source)]


def trim_signal(x):
    return x[:, :LIMIT] if x.shape[1] > LIMIT else x.clone()


def pad_to_multiple(x):
    pad_count = -x.shape[1] % 16
    return functional.pad(x, (0, pad_count)) if pad_count > 0 else x


def pad_or_trim(x):
    length = x.shape[1]
    return functional.pad(x, (0, LIMIT - length)) if length < LIMIT else x[:, :LIMIT]


def require_short_input(x):
    assert x.shape[1] < 2**35
    return x * 2


def scale_after_assertion(x):
    if x.shape[1] <= LIMIT:
        return x + 1
    assert x.shape[1] % 1000 == 7
    return x * 2


def scale_in_place(x):
    y = x + 1
    if x.shape[1] > LIMIT:
        y[:, 0] *= 2
    return y


def clamp_in_autocast(x):
    with torch.autocast("cpu", enabled=False):
        return (x.clamp(max=100) if x.shape[1] > LIMIT else x) + 1


def pad_in_autocast(x):
    with torch.autocast("cpu", enabled=False):
        return pad_to_multiple(x) + 1


def branch_on_data(x):
    return -x if x.shape[1] > LIMIT and x.sum() > 0 else x + 1


MAX_LIMIT = f'Dim("n", max={LIMIT})'
LOST_BRANCHES = {
    "trim": (trim_signal, MAX_LIMIT),
    "seconds": (lambda x: x * (2 if x.shape[1] / 16000 > 3 else 3), MAX_LIMIT),
    "beyond memory": (lambda x: x * (2 if x.shape[1] > 10**11 else 3), f"max={10**11})"),
    "equality": (lambda x: x * (2 if x.shape[1] // 160 == 300 else 3), f"max={LIMIT - 1})"),
    "remainder": (lambda x: x * (2 if x.shape[1] % 100000 == 77777 else 3), "max=77776)"),
    "minimum": (lambda x: x * (2 if x.shape[1] < 50 else 3), 'Dim("n", min=50)'),
    "two axes": (lambda x: x * (2 if x.shape[0] > 99 and x.shape[1] > LIMIT else 3), "max=99)"),
    "constant": (lambda x: x * torch.tensor(2.0 if x.shape[1] > LIMIT else 3.0), MAX_LIMIT),
    "identity at the boundary": (lambda x: x[:, :900] if x.shape[1] > 200 else x, "max=200)"),
    "invisible in the data": (lambda x: x.clamp(max=99) if x.shape[1] > 200 else x, "max=200)"),
    "chunk count": (lambda x: torch.cat([c.softmax(1) for c in x.split(LIMIT, 1)], 1), MAX_LIMIT),
    "after an assertion": (scale_after_assertion, MAX_LIMIT),
    "in place": (scale_in_place, MAX_LIMIT),
    "autocast": (clamp_in_autocast, MAX_LIMIT),
    "untraceable": (branch_on_data, MAX_LIMIT),
}
KEPT_BRANCHES = {
    "pad of zero": pad_to_multiple,
    "negative pad": pad_or_trim,
    "assertion": require_short_input,
    "autocast": pad_in_autocast,
    "same graph": lambda x: x * (2 if x.shape[1] > LIMIT else 1 + 1),
    "table too short": lambda x: x + torch.ones(5000)[: x.shape[1]],
}


@pytest.mark.parametrize("name", LOST_BRANCHES)
def test_lost_branch_is_rejected_with_the_dim_to_declare(name):
    function, suggestion = LOST_BRANCHES[name]
    with pytest.raises(ResultsDiffer, match=f"test_branches.py.*declare .*{re.escape(suggestion)}"):
        verify_function(function)


@pytest.mark.parametrize("name", KEPT_BRANCHES)
def test_branch_that_the_graph_covers_is_accepted(name):
    assert verify_function(KEPT_BRANCHES[name]) == []


def test_branch_outside_the_declared_range_is_accepted():
    assert verify_function(trim_signal, length=Dim("n", max=LIMIT)) == []
    assert verify_function(pad_to_multiple, 96, length=16 * Dim("steps")) == []
    with pytest.raises(ResultsDiffer, match=re.escape('16 * Dim("n_steps") in')):
        verify_function(pad_to_multiple, 96)


def test_limit_on_a_product_is_found_at_the_corner_of_the_ranges():
    ranges = {"batch": Dim("batch", max=8), "length": Dim("n", max=10000)}
    with pytest.raises(ResultsDiffer, match=r'Dim\("batch", max=\d\) and Dim\("n", max=\d+\)'):
        verify_function(lambda x: x * (2 if x.numel() > LIMIT else 3), **ranges)


def test_branch_for_one_size_is_left_to_the_numerical_comparison():
    assert verify_function(lambda x: x + x if x.shape[0] == 1 else x * 2) == [[1, 100]]


def test_export_rejects_a_distant_branch_and_keeps_it_from_the_other_side(tmp_path):
    path = tmp_path / "a.onnx"
    dynamic_shapes = (([None, "n"],),)
    with pytest.raises(ResultsDiffer, match=re.escape(MAX_LIMIT)):
        export(FunctionModule(trim_signal), make_noise(1, 100), path, dynamic_shapes=dynamic_shapes)
    assert not path.exists()
    export(
        FunctionModule(trim_signal), make_noise(1, LIMIT + 9), path, dynamic_shapes=dynamic_shapes
    )
    for signal in (make_noise(1, 100), make_noise(1, LIMIT + 1)):
        assert_close(run_onnxruntime(path, signal)[0], trim_signal(signal))
