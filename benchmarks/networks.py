"""Whole networks around Fourier transforms, with random weights."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn import functional

from .modules import Fno, GlobalFilter, Hyena, Lama, VocoderHead


class FnoNetwork(nn.Module):
    """Lifting, four spectral layers with 1x1 skips, and projection."""

    def __init__(self, axis_count: int, channels: int, modes: int) -> None:
        super().__init__()
        convolution = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axis_count - 1]
        self.lift, self.project = convolution(3, channels, 1), convolution(channels, 1, 1)
        self.spectral = nn.ModuleList(Fno(axis_count, channels, modes) for _ in range(4))
        self.skips = nn.ModuleList(convolution(channels, channels, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        x = self.lift(x)
        for spectral, skip in zip(self.spectral, self.skips, strict=True):
            x = functional.gelu(spectral(x) + skip(x))
        return self.project(x)


class SpectralTransform(nn.Module):
    """LaMa's global branch: 1x1 convolution, Fourier unit, residual, 1x1 convolution."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.reduce = nn.Sequential(
            nn.Conv2d(channels, half, 1, bias=False), nn.BatchNorm2d(half), nn.ReLU()
        )
        self.unit, self.expand = Lama(half), nn.Conv2d(half, channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.reduce(x)
        return self.expand(x + self.unit(x))


class HyenaMixer(nn.Module):
    """Hyena between its projections: short depthwise filter, gate, long convolution, gate."""

    def __init__(self, channels: int, max_length: int) -> None:
        super().__init__()
        self.short = nn.Conv1d(3 * channels, 3 * channels, 3, padding=2, groups=3 * channels)
        self.long = Hyena(channels, max_length)

    def forward(self, x: Tensor) -> Tensor:
        output_gate, input_gate, value = self.short(x)[..., : x.shape[-1]].chunk(3, 1)
        return self.long(value * input_gate) * output_gate


class GfnetMixer(nn.Module):
    """GFNet's block up to its MLP: layer norm, global filter, layer norm."""

    def __init__(self, size: int, channels: int) -> None:
        super().__init__()
        self.before, self.after = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.filter = GlobalFilter(size, size, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.after(self.filter(self.before(x)))


class VocosDecoder(nn.Module):
    """Vocos from its last layer norm: the projection to magnitude and phase, and the inverse."""

    def __init__(self, channels: int, n_fft: int, hop: int) -> None:
        super().__init__()
        self.norm, self.projection = nn.LayerNorm(channels), nn.Linear(channels, n_fft + 2)
        self.head = VocoderHead(n_fft, hop)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.projection(self.norm(x)).transpose(1, 2))
