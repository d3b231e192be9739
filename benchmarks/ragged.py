"""Front ends whose second input gives each row a length, past which its frames are masked."""

from __future__ import annotations

import torch
from torch import Tensor

from . import modules

_LENGTH_STEPS = 64
"""Lengths are rounded to this many steps, so that fp32 and fp64 agree on them."""


def _draw_lengths(noise: Tensor, longest: int, min_fraction: float) -> Tensor:
    """Map normal `noise` to lengths that are uniform from `min_fraction` to 1 of `longest`."""
    uniform = (1 + torch.erf(noise * 0.5**0.5)) / 2
    steps = torch.round((min_fraction + (1 - min_fraction) * uniform) * _LENGTH_STEPS)
    return steps.long() * (longest // _LENGTH_STEPS)


class RaggedNemo(modules.Framed):
    def __init__(self, min_fraction: float) -> None:
        super().__init__(512, 160, 80, 400)
        self.min_fraction = min_fraction

    def forward(self, x: Tensor, noise: Tensor) -> Tensor:
        lengths = _draw_lengths(noise, x.shape[1], self.min_fraction)
        x = torch.cat([x[:, :1], x[:, 1:] - 0.97 * x[:, :-1]], 1)
        x = torch.where(torch.arange(x.shape[1], device=x.device) < lengths, x, 0.0)
        power = torch.view_as_real(self.stft(x, pad_mode="constant")).pow(2).sum(-1)
        mels = torch.log(self.bank @ power + 2**-24)
        counts = lengths[..., None] // self.hop
        mask = torch.arange(mels.shape[2], device=x.device) < counts
        centered = mels - torch.where(mask, mels, 0.0).sum(2, keepdim=True) / counts
        variance = torch.where(mask, centered, 0.0).pow(2).sum(2, keepdim=True) / (counts - 1)
        return torch.where(mask, centered / (variance.sqrt() + 1e-5), 0.0)


class RaggedKaldi(modules.Kaldi):
    def __init__(self, min_fraction: float) -> None:
        super().__init__(512, 160, 80, 400)
        self.min_fraction = min_fraction

    def forward(self, x: Tensor, noise: Tensor) -> Tensor:
        counts = _draw_lengths(noise, x.shape[1], self.min_fraction) // self.hop
        features = super().forward(x)
        mask = torch.arange(features.shape[1], device=x.device) < counts
        return torch.where(mask[..., None], features, 0.0)
