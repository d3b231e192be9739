"""More blocks, written from the descriptions of published architectures."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, fft, nn

from .modules import Framed, as_complex, as_real, make_weight


class Afno(nn.Module):
    """FourCastNet's token mixer: a block-diagonal complex MLP on every mode."""

    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        size = channels // groups
        self.groups = groups
        self.weights = nn.Parameter(torch.randn(2, 2, groups, size, size) / math.sqrt(size))
        self.biases = nn.Parameter(0.02 * torch.randn(2, 2, groups, size))

    def apply_layer(self, layer_index: int, re: Tensor, im: Tensor) -> tuple[Tensor, Tensor]:
        def mix_channels(x: Tensor, part: int) -> Tensor:
            return torch.einsum("nhwgi,gio->nhwgo", x, self.weights[layer_index, part])

        bias = self.biases[layer_index]
        return mix_channels(re, 0) - mix_channels(im, 1) + bias[0], mix_channels(
            im, 0
        ) + mix_channels(re, 1) + bias[1]

    def forward(self, x: Tensor) -> Tensor:
        z = as_real(fft.rfft2(x, dim=(1, 2), norm="ortho")).unflatten(3, (self.groups, -1))
        hidden = map(F.relu, self.apply_layer(0, z[..., 0], z[..., 1]))
        z = F.softshrink(torch.stack(self.apply_layer(1, *hidden), -1), 0.01).flatten(3, 4)
        return fft.irfft2(as_complex(z), s=x.shape[1:3], dim=(1, 2), norm="ortho") + x


class BigVganMel(Framed):
    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x[:, None], [(self.n - self.hop) // 2] * 2, mode="reflect")[:, 0]
        magnitude = (as_real(self.stft(x, center=False)).pow(2).sum(-1) + 1e-9).sqrt()
        return (self.bank @ magnitude).clamp(min=1e-5).log()


class GriffinLim(Framed):
    """One iteration."""

    def forward(self, angles: Tensor, magnitude: Tensor) -> Tensor:
        rebuilt = as_real(self.stft(self.istft(as_complex(angles * magnitude))))
        return rebuilt / (rebuilt.pow(2).sum(-1, keepdim=True).sqrt() + 1e-3)


class H3(nn.Module):
    """The gated long convolution of Hungry Hungry Hippos."""

    def __init__(self, channels: int, length: int) -> None:
        super().__init__()
        self.kernel = make_weight(channels, length)
        self.skip = make_weight(channels, 1)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        n = q.shape[-1]
        kv = k * v
        y = fft.irfft(fft.rfft(kv, 2 * n) * fft.rfft(self.kernel, 2 * n), 2 * n)[..., :n]
        return q * (y + kv * self.skip)


class Mfcc(Framed):
    """With the mel energies in decibels, clamped to 80 dB below each clip's maximum."""

    def __init__(self, n: int, hop: int, mels: int, coefficient_count: int) -> None:
        super().__init__(n, hop, mels)
        angles = (
            math.pi / mels * (torch.arange(mels)[:, None] + 0.5) * torch.arange(coefficient_count)
        )
        self.register_buffer("dct", angles.cos() * math.sqrt(2 / mels))

    def forward(self, x: Tensor) -> Tensor:
        mels = (self.stft(x).abs().pow(2).transpose(1, 2) @ self.bank.T).transpose(1, 2)
        decibels = 10 * mels.clamp(min=1e-10).log10()
        decibels = torch.maximum(decibels, decibels.amax((1, 2), keepdim=True) - 80)
        return (decibels.transpose(1, 2) @ self.dct).transpose(1, 2).contiguous()


class UsrNetData(nn.Module):
    """USRNet's closed-form data step, for deblurring."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.register_buffer("blur_power", torch.rand(height, width // 2 + 1, 1))

    def forward(self, x: Tensor, observed: Tensor) -> Tensor:
        z = (observed + as_real(fft.rfft2(0.1 * x))) / (self.blur_power + 0.1)
        return fft.irfft2(as_complex(z), s=x.shape[-2:])
