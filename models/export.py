"""Exports the example models beside this file. Needs torch and onnxscript."""

from pathlib import Path

import onnx
import torch
from torch.export import Dim


class LogMel(torch.nn.Module):
    """Whisper's front end in outline: 400/160 frames, 80 mel bands, a base-10 logarithm."""

    def __init__(self) -> None:
        super().__init__()
        top = 2595 * torch.log10(torch.tensor(1 + 8000 / 700))
        edges = 700 * (10 ** (torch.linspace(0, top, 82) / 2595) - 1)
        offsets, widths = torch.linspace(0, 8000, 201) - edges[:, None], edges.diff()[:, None]
        bank = torch.minimum(offsets[:-2] / widths[:-1], -offsets[2:] / widths[1:]).clamp(min=0)
        self.register_buffer("bank", bank)
        self.register_buffer("window", torch.hann_window(400))

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(audio, 400, 160, window=self.window, return_complex=True)
        return (self.bank @ spectrum.abs() ** 2).clamp(min=1e-10).log10()


class OddInverse(torch.nn.Module):
    """A length that cannot be told from the number of bins."""

    def forward(self, spectrum: torch.Tensor) -> torch.Tensor:
        return torch.fft.irfft(torch.view_as_complex(spectrum), n=255)


class SpectralBlock(torch.nn.Module):
    """A learned filter on a 2-D spectrum, which is therefore not Hermitian."""

    def __init__(self) -> None:
        super().__init__()
        self.filter = torch.nn.Parameter(torch.randn(4, 32, 25, 2))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        spectrum = torch.view_as_real(torch.fft.rfft2(image, norm="ortho")) * self.filter
        return image + torch.fft.irfft2(torch.view_as_complex(spectrum), s=(32, 48), norm="ortho")


def export_module(
    name: str, module: torch.nn.Module, argument: str, shape: tuple[int, ...], axes: dict[int, str]
) -> None:
    program = torch.onnx.export(
        module.eval(),
        (torch.randn(shape),),
        input_names=[argument],
        output_names=["result"],
        dynamic_shapes=({axis: Dim(label) for axis, label in axes.items()},),
        opset_version=20,
    )
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of the exporting machine.
    onnx.save(model, Path(__file__).with_name(f"{name}.onnx"))


if __name__ == "__main__":
    torch.manual_seed(0)
    export_module("log_mel", LogMel(), "audio", (2, 16000), {0: "batch", 1: "samples"})
    export_module("odd_inverse", OddInverse(), "spectrum", (2, 128, 2), {0: "batch"})
    export_module("spectral_block", SpectralBlock(), "image", (2, 4, 32, 48), {0: "batch"})
