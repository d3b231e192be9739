"""Every override accepts the keywords of the torch function that it replaces."""

import pytest
import torch

from fftconvert.pytorch.fourier import TRANSFORMS
from fftconvert.pytorch.trace_overrides import call_override

from .support import make_complex_noise, make_noise


def get_parameter_names(name, overload="default"):
    schema = getattr(getattr(torch.ops.aten, name), overload)._schema
    return [parameter.name for parameter in schema.arguments]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform_accepts_every_alias(name):
    function = getattr(torch.fft, name)
    signal = make_noise(4, 6) if name.startswith(("rfft", "ihfft")) else make_complex_noise(4, 6)
    _, size_name, _, _ = get_parameter_names(f"fft_{name}")
    size, axis = (5, 0) if size_name == "n" else ((3, 8), (1, 0))
    for input_name in ("input", "x", "a", "x1"):
        for axis_name in ("dim", "axis"):
            kwargs = {input_name: signal, size_name: size, axis_name: axis, "norm": "ortho"}
            expected = function(**kwargs).resolve_conj()
            torch.testing.assert_close(call_override(function, (), kwargs), expected)


@pytest.mark.parametrize(
    ("function", "overload", "values"),
    [
        (torch.hann_window, "periodic", (6, False)),
        (torch.bartlett_window, "periodic", (6, False)),
        (torch.mean, "dim", (make_complex_noise(2, 7), (-1,), True)),
        (torch.blackman_window, "periodic", (6, False)),
        (torch.hamming_window, "periodic_alpha_beta", (6, False, 0.6, 0.3)),
        (torch.linspace, "default", (1, 2, 5)),
        (torch.fft.fftfreq, "default", (5, 0.5)),
        (torch.fft.rfftfreq, "default", (5, 0.5)),
        (torch.istft, "default", (make_complex_noise(5, 7), 8, 2, 6, torch.ones(6), True, True)),
        (torch.as_strided, "default", (make_noise(9), (3, 4), (2, 1), 0)),
        (torch.tensor_split, "sections", (make_noise(2, 7), 3, 1)),
        (torch.take_along_dim, "default", (make_noise(2, 7), torch.tensor([[3, 1]]), 1)),
        (torch.std_mean, "dim", (make_noise(2, 7), 1, False, True)),
        (torch.var_mean, "dim", (make_noise(2, 7), 1, False, True)),
    ],
)
def test_override_accepts_the_keywords_of_the_schema(function, overload, values):
    names = get_parameter_names(function.__name__, overload)
    names = [{"self": "x", "dim": "axis", "keepdim": "keepdims"}.get(name, name) for name in names]
    kwargs = dict(zip(names, values, strict=False))
    torch.testing.assert_close(call_override(function, (), kwargs), function(**kwargs))
