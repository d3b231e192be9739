"""Whole spectral blocks, as they are usually written in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fft, nn

from .signals import make_mel_bank

as_complex = torch.view_as_complex
as_real = torch.view_as_real


def make_weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(*shape) / math.sqrt(shape[0]))


class Framed(nn.Module):
    def __init__(self, n: int, hop: int, mels: int = 0, window: int | None = None) -> None:
        super().__init__()
        self.n = n
        self.hop = hop
        self.register_buffer("window", torch.hann_window(window or n))
        self.register_buffer("bank", torch.from_numpy(make_mel_bank(mels, n)) if mels else None)

    def stft(self, x: Tensor, **options: Any) -> Tensor:
        n = self.n
        window = self.window
        return torch.stft(x, n, self.hop, len(window), window, return_complex=True, **options)

    def istft(self, z: Tensor) -> Tensor:
        n = self.n
        frames = z.shape[2]

        def overlap_add(segments: Tensor) -> Tensor:
            size = (1, (frames - 1) * self.hop + n)
            return F.fold(segments, size, (1, n), stride=(1, self.hop))[:, 0, 0, n // 2 : -n // 2]

        envelope = overlap_add(self.window.square()[None, :, None].expand(1, -1, frames))
        return overlap_add(fft.irfft(z, n, dim=1) * self.window[:, None]) / envelope


class Whisper(Framed):
    def forward(self, x: Tensor) -> Tensor:
        mels = (self.bank @ self.stft(x)[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        return (torch.maximum(mels, mels.amax((1, 2), keepdim=True) - 8) + 4) / 4


class Nemo(Framed):
    def forward(self, x: Tensor) -> Tensor:
        x = torch.cat([x[:, :1], x[:, 1:] - 0.97 * x[:, :-1]], 1)
        mels = torch.log(
            self.bank @ as_real(self.stft(x, pad_mode="constant")).pow(2).sum(-1) + 2**-24
        )
        return (mels - mels.mean(2, keepdim=True)) / (mels.std(2, keepdim=True) + 1e-5)


class Kaldi(Framed):
    def forward(self, x: Tensor) -> Tensor:
        frames = x.unfold(1, len(self.window), self.hop)
        frames = frames - frames.mean(2, keepdim=True)
        frames = frames - 0.97 * torch.cat([frames[..., :1], frames[..., :-1]], 2)
        power = as_real(fft.rfft(frames * self.window.pow(0.85), self.n)).pow(2).sum(-1)
        return (power @ self.bank.T).clamp(min=1.19e-7).log()


class Compressed(Framed):
    def forward(self, x: Tensor) -> Tensor:
        z = as_real(self.stft(x))
        return (
            (z * (z.pow(2).sum(-1, keepdim=True) + 1e-9).pow(-0.35))
            .permute(0, 3, 2, 1)
            .contiguous()
        )


class Demucs(Framed):
    def forward(self, x: Tensor) -> Tensor:
        batch, channels, samples = x.shape
        z = as_real(self.stft(x.reshape(-1, samples), normalized=True))[:, :-1]
        return z.reshape(batch, channels, self.n // 2, -1, 2).permute(0, 1, 4, 2, 3).flatten(1, 2)


class VocoderHead(Framed):
    def forward(self, x: Tensor) -> Tensor:
        magnitude, phase = x.chunk(2, 1)
        magnitude = magnitude.exp().clamp(max=100)
        return self.istft(torch.complex(magnitude * phase.cos(), magnitude * phase.sin()))


class Masker(Framed):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return self.istft(as_complex(as_real(self.stft(x)) * mask.sigmoid()[..., None]))


class Fno(nn.Module):
    def __init__(self, axes: int, channels: int, modes: int) -> None:
        super().__init__()
        self.axes = axes
        self.modes = modes
        self.corners = nn.ParameterList(
            make_weight(channels, channels, *[modes] * axes, 2) for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        dims = tuple(range(2, 2 + self.axes))
        m = self.modes
        z = as_real(fft.rfftn(x, dim=dims))
        out = torch.zeros_like(z)
        equation = "bi{0},io{0}->bo{0}".format("xyz"[: self.axes])
        for first, w in zip((slice(m), slice(-m, None)), self.corners, strict=True):
            corner = (slice(None), slice(None), first, *[slice(m)] * (self.axes - 1))
            (a, b) = z[corner].unbind(-1)
            (c, d) = w.unbind(-1)
            real = torch.einsum(equation, a, c) - torch.einsum(equation, b, d)
            out[corner] = torch.stack(
                [real, torch.einsum(equation, a, d) + torch.einsum(equation, b, c)], -1
            )
        return fft.irfftn(as_complex(out), s=x.shape[2:], dim=dims)


class Lama(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(nn.Conv2d(2 * channels, 2 * channels, 1), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        z = fft.rfftn(x, dim=(-2, -1), norm="ortho")
        y = self.mix(torch.stack([z.real, z.imag], 2).flatten(1, 2)).unflatten(1, (-1, 2))
        return fft.irfftn(
            torch.complex(y[:, :, 0], y[:, :, 1]), s=x.shape[-2:], dim=(-2, -1), norm="ortho"
        )


class GlobalFilter(nn.Module):
    def __init__(self, height: int, width: int, channels: int) -> None:
        super().__init__()
        self.filter = make_weight(height, width // 2 + 1, channels, 2)

    def forward(self, x: Tensor) -> Tensor:
        z = fft.rfft2(x, dim=(1, 2), norm="ortho") * as_complex(self.filter)
        return fft.irfft2(z, s=x.shape[1:3], dim=(1, 2), norm="ortho")


class Hyena(nn.Module):
    def __init__(self, channels: int, max_length: int) -> None:
        super().__init__()
        self.kernel = make_weight(channels, max_length)
        self.skip = make_weight(channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        n = x.shape[-1]
        kernel = fft.rfft(self.kernel[:, :n], n=2 * n) / (2 * n)
        return (
            fft.irfft(fft.rfft(x, n=2 * n) * kernel, n=2 * n, norm="forward")[..., :n]
            + x * self.skip
        )


class FNet(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return fft.fft2(x, dim=(1, 2)).real.contiguous()


class MriNormal(nn.Module):
    """Coil images from one image, k-space, the sampling mask, and back."""

    def forward(self, image: Tensor, coils: Tensor, mask: Tensor) -> Tensor:
        def apply_centered(transform: Callable[..., Tensor], z: Tensor) -> Tensor:
            return fft.fftshift(
                transform(fft.ifftshift(z, dim=(-2, -1)), norm="ortho"), dim=(-2, -1)
            )

        k = as_real(apply_centered(fft.fft2, as_complex(image) * as_complex(coils))) * mask
        (a, b) = as_real(apply_centered(fft.ifft2, as_complex(k))).unbind(-1)
        (c, d) = coils.unbind(-1)
        return torch.stack([a * c + b * d, b * c - a * d], -1).sum(1)


class Propagate(nn.Module):
    """Angular-spectrum propagation of a phase pattern, to its intensity."""

    def __init__(self, n: int) -> None:
        super().__init__()
        self.transfer = make_weight(n, n, 2)

    def forward(self, x: Tensor) -> Tensor:
        field = fft.ifft2(fft.fft2(torch.complex(x.cos(), x.sin())) * as_complex(self.transfer))
        return as_real(field).pow(2).sum(-1)
