"""Blocks held out from tuning, written from the descriptions of published architectures."""

from __future__ import annotations

import torch
from torch import Tensor, fft, nn

from .modules import Framed, as_complex, as_real, make_weight


class Panns(Framed):
    """The log-mel in decibels that PANNs and HTS-AT begin with, frames first."""

    def forward(self, x: Tensor) -> Tensor:
        power = as_real(self.stft(x)).pow(2).sum(-1).transpose(1, 2)
        return 10 * (power[:, None] @ self.bank.T).clamp(min=1e-10).log10()


class MpSenet(Framed):
    """MP-SENet's synthesis, from a compressed magnitude and a phase."""

    def forward(self, magnitude: Tensor, phase: Tensor) -> Tensor:
        magnitude = magnitude.abs().pow(1 / 0.3)
        return self.istft(torch.complex(magnitude * phase.cos(), magnitude * phase.sin()))


class GccPhat(nn.Module):
    """The cross-correlation of two microphones' frames, whitened, at the lags near zero."""

    def __init__(self, lags: int) -> None:
        super().__init__()
        self.lags = lags

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        (a, b) = as_real(fft.rfft(x)).unbind(-1)
        (c, d) = as_real(fft.rfft(y)).unbind(-1)
        cross = torch.stack([a * c + b * d, b * c - a * d], -1)
        whitened = cross / (cross.pow(2).sum(-1, keepdim=True).sqrt() + 1e-3)
        correlation = fft.irfft(as_complex(whitened), x.shape[-1])
        return torch.cat([correlation[..., -self.lags :], correlation[..., : self.lags]], -1)


class FedFormer(nn.Module):
    """FEDformer's frequency-enhanced block, on the lowest modes of each head."""

    def __init__(self, heads: int, width: int, modes: int) -> None:
        super().__init__()
        self.real, self.imaginary = (make_weight(heads, width, width, modes) for _ in range(2))

    def forward(self, q: Tensor) -> Tensor:
        def mix_channels(x: Tensor, w: Tensor) -> Tensor:
            return torch.einsum("bhix,hiox->bhox", x, w)

        a, b = as_real(fft.rfft(q.permute(0, 2, 3, 1)))[..., : self.real.shape[-1], :].unbind(-1)
        real = mix_channels(a, self.real) - mix_channels(b, self.imaginary)
        z = torch.stack([real, mix_channels(a, self.imaginary) + mix_channels(b, self.real)], -1)
        missing = q.shape[1] // 2 + 1 - z.shape[-2]
        return fft.irfft(as_complex(nn.functional.pad(z, [0, 0, 0, missing])), q.shape[1])


class FftFormer(nn.Module):
    """FFTformer's feed-forward filter, which weights the spectrum of each 8x8 patch."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gains = make_weight(channels, 1, 1, 8, 5, 1)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        patches = x.reshape(batch, channels, height // 8, 8, width // 8, 8).transpose(3, 4)
        filtered = fft.irfft2(as_complex(as_real(fft.rfft2(patches)) * self.gains), s=(8, 8))
        return filtered.transpose(3, 4).reshape(x.shape)


class FilterMlp(nn.Module):
    """FMLP-Rec's learned filter along a sequence, with its residual."""

    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.filter = make_weight(1, length // 2 + 1, width, 2)

    def forward(self, x: Tensor) -> Tensor:
        z = fft.rfft(x, dim=1, norm="ortho") * as_complex(self.filter)
        return fft.irfft(z, x.shape[1], dim=1, norm="ortho") + x
