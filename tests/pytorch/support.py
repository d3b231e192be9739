import math

import numpy as np
import onnxruntime
import torch

from fftconvert import export


class FunctionModule(torch.nn.Module):
    def __init__(self, function, **weights):
        super().__init__()
        self.function = function
        self.weights = torch.nn.ParameterDict(weights)

    def forward(self, *inputs):
        return self.function(*inputs, **self.weights)


def make_noise(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def make_complex_noise(*shape, seed=0):
    return make_noise(*shape, dtype=torch.complex64, seed=seed)


def to_array(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).numpy()


def run_onnxruntime(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    feeds = {spec.name: to_array(x) for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    return session.run(None, feeds)


def assert_close(result, expected, description="", tolerance=2e-5):
    expected = to_array(expected)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), description
    peak = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * peak, err_msg=description)


def make_namespace():
    modules = {"torch": torch, "F": torch.nn.functional, "fft": torch.fft, "linalg": torch.linalg}
    return modules | {"math": math, "np": np, "assign": assign_copy}


def assert_exported(expressions, inputs, path, dynamic=None, other_inputs=()):
    """Export all `expressions` as one module, which is much faster than one export for each."""
    names = make_namespace()
    functions = [eval(f"lambda {', '.join(inputs)}: {text}", names) for text in expressions]

    def evaluate_expressions(*tensors):
        return [function(*tensors) for function in functions]

    shapes = dynamic and (tuple(dynamic.get(name) for name in inputs),)
    export(
        FunctionModule(evaluate_expressions), tuple(inputs.values()), path, dynamic_shapes=shapes
    )
    for tensors in (inputs.values(), *other_inputs):
        outcomes = zip(
            expressions,
            run_onnxruntime(path, *tensors),
            evaluate_expressions(*tensors),
            strict=True,
        )
        for text, result, expected in outcomes:
            assert_close(result, expected, text)


def assign_copy(target, index, value):
    target = target.clone()
    target[index] = value
    return target
