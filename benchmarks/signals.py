"""Windows and filter banks for the benchmarks' models."""

import numpy as np
from numpy.typing import NDArray


def make_hann_window(n: int) -> NDArray[np.float32]:
    return np.hanning(n + 1)[:-1].astype(np.float32)


def make_mel_bank(mels: int, n_fft: int, rate: int = 16000) -> NDArray[np.float32]:
    """Return triangular filters on the HTK mel scale, with the shape [mels, bins]."""
    max_mel = 2595 * np.log10(1 + rate / 2 / 700)
    edges = 700 * (10 ** (np.linspace(0, max_mel, mels + 2) / 2595) - 1)
    offsets = np.fft.rfftfreq(n_fft, 1 / rate) - edges[:, None]
    widths = np.diff(edges)[:, None]
    rising = offsets[:-2] / widths[:-1]
    falling = -offsets[2:] / widths[1:]
    return np.maximum(0, np.minimum(rising, falling)).astype(np.float32)
