"""Python floats keep their precision in float64 modules."""

import numpy as np
import torch

from fftconvert import export

from .expressions import split_expressions
from .support import FunctionModule, run_onnxruntime

EXPRESSIONS = split_expressions(
    """
    x + 1e-50; (x + 1) * 1e60; 0.1 / (x + 1); x.clamp(1e-60, 1e-50); x < 1e-50
    torch.full_like(x, 1e-50); torch.where(x > 0, x, 1e-50); (x + 1e-50j).imag; (x + 2).log10()
    x + 1e-50 * x.shape[0]; (x + 1) * x.shape[0] ** -0.3; F.leaky_relu(x - 1, 0.1)
    F.batch_norm(x[:, None] + 1, x[:1], x[:1], eps=1e-50)
    x + torch.full([], 0.1, dtype=torch.float32); x + x.shape[0] / 0.3
    x[0] + torch.arange(0.1, 1, 0.25, dtype=x.dtype)
    (x.abs() + 1e-50).log(); -(x.abs() - 1e-50)
    (x + 1) * (1 + 1e-10) - 1; (x + 1) / (1 + 1e-10) - 1
    """
)


def evaluate_expressions(x):
    names = {"torch": torch, "F": torch.nn.functional, "x": x}
    return [eval(expression, names) for expression in EXPRESSIONS]


def test_python_floats_are_not_rounded_to_fp32(tmp_path):
    path = tmp_path / "a.onnx"
    silence = torch.zeros(4, dtype=torch.float64)
    export(FunctionModule(evaluate_expressions), silence, path, dynamic_shapes=((["n"],),))
    expected_outputs = evaluate_expressions(silence)
    cases = zip(EXPRESSIONS, run_onnxruntime(path, silence), expected_outputs, strict=True)
    for expression, actual, expected in cases:
        np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-13, err_msg=expression)
