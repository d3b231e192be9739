"""Other libraries for the same workloads. Each factory takes a sample input and returns a Stage."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

type Stage = Callable[[torch.Tensor], torch.Tensor]


def make_vkfft(x: torch.Tensor, *, real: bool) -> Stage:
    import cupy
    from pyvkfft.cuda import VkFFTApp

    shape = tuple(x.shape if real else x.shape[:-1])
    stream = cupy.cuda.Stream.from_external(torch.cuda.current_stream())
    app = VkFFTApp(
        shape,
        np.float32 if real else np.complex64,
        ndim=1,
        inplace=False,
        stream=stream,
        norm=0,
        r2c=real,
    )

    def run_transform(x: torch.Tensor) -> torch.Tensor:
        y = x.new_empty(shape[0], shape[1] // 2 + 1 if real else shape[1], dtype=torch.complex64)
        app.fft(cupy.asarray(x if real else torch.view_as_complex(x)), cupy.asarray(y))
        return y

    return run_transform


def make_flashmel(n: int, hop: int, mels: int, x: torch.Tensor) -> Stage:
    """flashmel pads by reflection as the workload does, but takes no logarithm."""
    from flashmel import MelSpectrogram

    return MelSpectrogram(n_fft=n, hop_length=hop, n_mels=mels)  # type: ignore[no-any-return]


def make_convolution(window: np.ndarray, hop: int, x: torch.Tensor) -> Stage:
    """Return the STFT as a convolution with DFT weights, in TF32."""
    basis = np.fft.rfft(np.diag(window)).T
    weights = torch.from_numpy(np.concatenate([basis.real, basis.imag])[:, None]).to(x)
    return lambda x: torch.nn.functional.conv1d(x[:, None], weights, stride=hop)
