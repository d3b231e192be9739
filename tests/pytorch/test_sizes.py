"""Sizes that a module holds in tensors, rounds, or converts to Python numbers."""

import math

import numpy as np
import onnx
import pytest
import torch

from fftconvert import ConversionError, export
from fftconvert.pytorch.rounding import Ratio

from .support import FunctionModule, assert_close, make_noise, run_onnxruntime

ROUNDING_FUNCTIONS = {"ceil": math.ceil, "floor": math.floor, "trunc": math.trunc, "round": round}


@pytest.mark.parametrize("mode", ROUNDING_FUNCTIONS)
def test_ratio_rounds_as_python_does(mode):
    for numerator in range(-30, 30):
        for denominator in (1, 2, 3, 4, 7):
            expected = ROUNDING_FUNCTIONS[mode](numerator / denominator)
            assert Ratio(numerator, denominator).round(mode) == expected


@pytest.mark.parametrize("mode", ["ceil", "floor"])
@pytest.mark.parametrize("denominator", [2, 3, 320, 441])
def test_ratio_rounds_as_an_fp32_tensor_does(mode, denominator):
    for exponent in (10, 16, 19, 22, 23):
        start = (denominator << exponent) - denominator
        for numerator in range(start, start + 3 * denominator):
            expected = ROUNDING_FUNCTIONS[mode](np.float32(numerator / denominator))
            assert Ratio(numerator, denominator).round_fp32(mode) == expected


def test_rounded_lengths_are_exact_for_long_signals(tmp_path):
    def crop_signal(x):
        length = len(x)
        resampled_length = torch.as_tensor(160 * length / 441).ceil().long()
        lengths = resampled_length, math.ceil(160 * length / 441), int(length * 0.29)
        return [x[:n] for n in lengths]

    path = tmp_path / "a.onnx"
    export(FunctionModule(crop_signal), make_noise(999), path, dynamic_shapes=((["n"],),))
    assert "len" not in globals() and globals()["math"] is __import__("math")
    # 160 * length % 441 is 1 and 440 at these lengths, where fp32 rounds to the nearest integer.
    for length in (100, 441 * 3000 + 328, 441 * 3000 + 113, 441 * 3000):
        signal = torch.ones(length)
        actual = [len(result) for result in run_onnxruntime(path, signal)]
        assert actual == [len(expected) for expected in crop_signal(signal)]


class ConfiguredFilter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("sizes", torch.tensor([16, 4]))
        self.register_buffer("is_inverted", torch.tensor(True))
        self.register_buffer("mask", torch.arange(9) % 2 == 0)
        self.gain = torch.nn.Parameter(torch.tensor(0.5))
        self.padding = torch.tensor(3, dtype=torch.int32)

    def forward(self, audio):
        n_fft, hop = self.sizes
        if audio.abs().max().item() > 100 or audio.min() < -100:
            raise ValueError("The audio is out of range.")
        audio = torch.nn.functional.pad(audio, (self.padding, self.padding + 1))
        window = torch.hann_window(n_fft)
        spectrum = torch.stft(audio, n_fft, hop_length=hop, window=window, return_complex=True)
        spectrum = -spectrum if self.is_inverted else spectrum * float(self.gain)
        signal = torch.istft(spectrum, self.sizes.tolist()[0], int(hop), window=window)
        frames = signal.unfold(-1, n_fft // 2, hop)[..., : hop + 1] * self.gain.item()
        return frames.reshape(-1, hop + 1), spectrum[:, self.mask]


def test_constant_tensors_are_read_as_constants(tmp_path):
    module = ConfiguredFilter()
    path = tmp_path / "a.onnx"
    export(module, make_noise(1, 64), path, dynamic_shapes=([None, "n"],))
    assert "NonZero" not in {node.op_type for node in onnx.load(path).graph.node}
    signal = make_noise(1, 101)
    for result, expected in zip(run_onnxruntime(path, signal), module(signal), strict=True):
        assert_close(result, expected)


class StepCounter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("step", torch.tensor(0))

    def forward(self, x):
        result = -x if self.step > 5 else x
        self.step.data += 1
        return result


def branch_on_random_value(x):
    return -x if torch.rand(()) < 1e-3 else x


def branch_on_modified_constant(x):
    values = torch.zeros(2)
    first = values[0]
    values += x.sum()
    return -x if first > 100 else x


@pytest.mark.parametrize(
    "module",
    [StepCounter(), *map(FunctionModule, (branch_on_random_value, branch_on_modified_constant))],
)
def test_tensor_that_varies_is_not_read_as_a_constant(module, tmp_path):
    with pytest.raises(ConversionError, match="data-dependent"):
        export(module, make_noise(3), tmp_path / "a.onnx")


def test_transform_under_vmap_is_one_node(tmp_path):
    path = tmp_path / "a.onnx"
    export(FunctionModule(torch.vmap(torch.fft.rfft)), make_noise(4, 8), path)
    assert [node.op_type for node in onnx.load(path).graph.node].count("DFT") == 1
