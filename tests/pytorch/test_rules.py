"""Compares the rules, run in onnxruntime, with PyTorch's own complex arithmetic."""

import itertools
import random

import pytest
import torch
from torch.export import Dim

from ..support import EXHAUSTIVE
from . import expressions
from .expressions import split_expressions
from .support import assert_exported, make_complex_noise, make_noise

pytestmark = pytest.mark.filterwarnings("ignore:Casting complex", "ignore:There is a performance")

GROUPS = [name for name in vars(expressions) if name.isupper() and name != "ANY_SHAPE"]


def make_inputs(*shape):
    return {
        "z": make_complex_noise(*shape),
        "w": make_complex_noise(*shape, seed=1),
        "x": make_noise(*shape, seed=2),
        "m": make_noise(*shape, seed=3) > 0,
        "i": torch.tensor([2, 0, 1]),
    }


@pytest.mark.parametrize("group", GROUPS if EXHAUSTIVE else ["TRANSFORMS"])
def test_rule_group_matches_pytorch(group, tmp_path):
    assert_exported(
        split_expressions(getattr(expressions, group)), make_inputs(3, 4, 5), tmp_path / "a.onnx"
    )


def test_rules_hold_on_both_sides_of_the_traced_shape(tmp_path):
    selected = split_expressions(expressions.ANY_SHAPE)[:: 1 if EXHAUSTIVE else 4]
    dynamic = {name: {0: "batch", 2: "length"} for name in "zwxm"}
    other_inputs = [make_inputs(*shape).values() for shape in ((1, 4, 4), (2, 4, 13))]
    assert_exported(selected, make_inputs(3, 4, 8), tmp_path / "a.onnx", dynamic, other_inputs)


LENGTH_AXES = {name: {2: Dim("length", min=5)} for name in "zwxm"}
# These are valid at one length only, or PyTorch's own operator fixes the length.
STATIC_ONLY = split_expressions(
    "reshape(-1, 10); unbind(-1); linspace(0, 1j, 5); x[..., :3]); y.conj()[0]; kron; 'same'"
)


def assert_exported_at_any_length(selected, path):
    other_inputs = [make_inputs(3, 4, length).values() for length in (5, 13)]
    assert_exported(selected, make_inputs(3, 4, 8), path, LENGTH_AXES, other_inputs)


@pytest.mark.parametrize("group", GROUPS if EXHAUSTIVE else ["SPELLINGS", "SIZES"])
def test_rule_group_matches_pytorch_at_a_dynamic_length(group, tmp_path):
    texts = split_expressions(getattr(expressions, group))
    selected = [text for text in texts if not any(part in text for part in STATIC_ONLY)]
    for batch in itertools.batched(selected if EXHAUSTIVE else selected[::2], 16):
        assert_exported_at_any_length(batch, tmp_path / "a.onnx")


def test_phase_and_solvers_accept_a_dynamic_length(tmp_path):
    selected = split_expressions(
        """
        fft.rfft(x).angle(); fft.rfft(x).log(); fft.rfft(x) ** 0.3; fft.rfft(x).prod(1); z.mean(-1)
        linalg.solve(z[:, :2, :2], w[:, :2]); linalg.cholesky(z[:, :2] @ z[:, :2].mH)
        linalg.inv(torch.eye(3).roll(1, 0) * w[:, :3, :1])
        """
    )
    assert_exported_at_any_length(selected, tmp_path / "a.onnx")


# Each step is smooth and keeps the shape and magnitude, so any sequence is well conditioned.
STEPS = split_expressions(
    """
    {} * w; {} + x; 2j - {}; x * {}; {} / (w.abs() + 1); {} / (w.sgn() + 2); {}.conj()
    {}.square() / 4; ({} / 4).exp(); ({} / 4).sin(); {}.abs() * w; {}.real + 1j * x
    torch.polar({}.imag, x); {}.flip({axis}); {}.roll({shift}, {axis}); {}.mT.reshape(w.shape)
    {}[i]; {}.cumsum({axis}); F.pad({}, (2, 1))[..., 1:-2]; F.pad({}, (0, 2), 'reflect')[..., 2:]
    torch.where(m, {}, x); torch.cat([w, {}], -1)[..., ::2]
    torch.stack([{}, w], {axis}).mean({axis}); {}.masked_fill(m, 1j)
    assign(w, (slice(None), slice(1, 3)), {}[:, :2]); assign({}, (..., {shift}), x[..., 0])
    assign(torch.zeros_like(w), (..., slice(-3, None)), {}[..., :3]); {}.sum({axis}, True) + w
    {} @ (w[0].mH @ w[1]) / 4; torch.einsum('bij,bik,bkl->bil', {}, w[..., :4], w) / 8
    fft.fft({}, dim={axis}, norm='ortho'); fft.ifft2({}, norm='ortho'); fft.fftshift({})
    fft.irfft({}, x.shape[2], norm='ortho') * w; fft.rfft({}.real, 2 * x.shape[2] - 1, norm='ortho')
    {}.to(torch.cdouble).cfloat(); ({}.abs() + w.sgn() + 2).log(); ({}.abs() + w.sgn() + 2) ** 0.3
    """
)


def make_random_program(rng):
    text = "z"
    for step in rng.sample(STEPS, 5):
        text = step.format(f"({text})", axis=rng.randrange(-3, 3), shift=rng.randrange(-4, 5))
    return text


@pytest.mark.parametrize("seed", range(40 if EXHAUSTIVE else 1))
def test_random_complex_programs_match_pytorch(seed, tmp_path):
    rng = random.Random(seed)
    programs = [make_random_program(rng) for _ in range(16)]
    assert_exported(programs, make_inputs(3, 4, 5), tmp_path / "a.onnx")
    assert_exported_at_any_length(programs[: 8 if EXHAUSTIVE else 2], tmp_path / "a.onnx")
