import onnx
import pytest
import torch
from torch.export import Dim

import fftconvert
from fftconvert import export

from .expressions import split_expressions
from .support import (
    FunctionModule,
    assert_close,
    assert_exported,
    make_complex_noise,
    make_noise,
    run_onnxruntime,
)


class RoundTrip(torch.nn.Module):
    def forward(self, audio):
        window = torch.hann_window(4096, device=audio.device)
        spectrum = torch.stft(audio, 4096, 1024, window=window, return_complex=True)
        spectrum = spectrum * spectrum.abs().sum(1, keepdim=True).tanh()
        return torch.istft(spectrum, 4096, 1024, window=window, length=audio.shape[-1])


def list_plugins(path, target="fused"):
    decisions = fftconvert.inspect(path, target=target).decisions
    return [name for decision in decisions for name in decision.plugins]


def test_dynamic_round_trip_exports_to_few_fusable_nodes(tmp_path):
    axes = {"audio": {0: Dim("batch"), 1: Dim("samples")}}
    exported = export(RoundTrip(), (make_noise(1, 9000),), tmp_path / "a.onnx", dynamic_shapes=axes)
    model = onnx.load(exported.path)
    onnx.checker.check_model(model, full_check=True)
    assert len(model.graph.node) == exported.nodes < 60
    assert [d.dim_param for d in model.graph.output[0].type.tensor_type.shape.dim] == [
        "batch",
        "samples",
    ]
    assert exported.trials[0].shapes == {"audio": [1, 9000]} != exported.trials[1].shapes
    audio = make_noise(3, 5121)
    assert_close(run_onnxruntime(exported.path, audio)[0], RoundTrip()(audio))
    assert list_plugins(exported.path) == ["FusedSpectral"] * 2


@pytest.mark.filterwarnings("ignore")
def test_stft_and_istft_options_match_pytorch(tmp_path):
    options = """
    x.stft(16, return_complex=True); x[0].stft(16, 3, 9, h[:9], False, return_complex=False)
    x.stft(15, 4, window=h[1:], pad_mode='constant', normalized=True, return_complex=True)
    x.stft(16, 5, 10, onesided=False, return_complex=True); x.stft(16, window=h * (1 + 2j))
    x.stft(16, window=torch.hamming_window(16), return_complex=True); z.istft(16)
    torch.istft(z[0], 17, 3, 12, h[:12], normalized=True); z.istft(16, 4, 16, h, False)
    z.istft(16, 4, window=h, length=23); z.istft(16, 4, window=h, length=40); z.istft(16, None, 8)
    z.istft(9, 2, window=h[:9], onesided=False, return_complex=True); z.istft(9, 2, onesided=False)
    """
    inputs = {
        "x": make_noise(2, 40),
        "z": make_complex_noise(2, 9, 6),
        "h": make_noise(16).abs() + 0.5,
    }
    assert_exported(split_expressions(options), inputs, tmp_path / "a.onnx")


def test_stft_of_complex_signal_matches_pytorch(tmp_path):
    """Separate from the other options, since onnxruntime before 1.31 gets this STFT wrong."""
    inputs = {"z": make_complex_noise(2, 40), "h": make_noise(16).abs() + 0.5}
    options = "z.stft(16, window=h); (z.real * 1j).stft(16, window=h)"
    assert_exported(split_expressions(options), inputs, tmp_path / "a.onnx")


def test_filter_between_transforms_fuses_as_a_convolution(tmp_path):
    def filter_signal(x, response):
        return torch.fft.irfft(torch.fft.rfft(x, 128) * response, 128)[..., :64]

    module = FunctionModule(filter_signal, response=torch.nn.Parameter(make_complex_noise(4, 65)))
    assert list_plugins(export(module, make_noise(2, 4, 64), tmp_path / "a.onnx").path) == [
        "FusedSpectral"
    ]
