"""Exports modules of published packages as they are, with random weights, for every target.

pip install 'fftconvert[torch,rtx]' demucs vocos BS-RoFormer neuraloperator torch-harmonics
python examples/published.py build/published [NAME ...]

It prints the table of docs/export.md. Each converted model is compared with the module itself.
"""

import sys
import time
from pathlib import Path

import torch

import fftconvert

TARGETS = "plugin", "fused", "native"
TOLERANCE = 2e-5


def make_htdemucs():
    from demucs.htdemucs import HTDemucs

    return HTDemucs(["drums", "bass", "other", "vocals"], segment=1), torch.randn(1, 2, 44100), {}


def make_vocos_head(padding):
    from vocos.heads import ISTFTHead

    return ISTFTHead(512, 1024, 256, padding), torch.randn(2, 40, 512), {0: "batch", 1: "frames"}


def make_roformer(name):
    import bs_roformer

    module = getattr(bs_roformer, name)(
        32, depth=1, time_transformer_depth=1, freq_transformer_depth=1
    )
    return module, torch.randn(1, 16384), {}


def make_fno(rank):
    from neuralop.models import FNO

    module = FNO(n_modes=(8,) * rank, in_channels=2, out_channels=1, hidden_channels=16)
    return module, torch.randn(2, 2, *(24, 20, 16)[:rank]), {0: "batch"}


def make_sht(inverse):
    from torch_harmonics import InverseRealSHT, RealSHT

    if inverse:
        coefficients = torch.randn(2, 3, 16, 16, dtype=torch.complex64)
        return InverseRealSHT(32, 64, lmax=16, mmax=16), coefficients, {0: "batch"}
    return RealSHT(32, 64, lmax=16, mmax=16), torch.randn(2, 3, 32, 64), {0: "batch"}


MODULES = {
    "HTDemucs": make_htdemucs,
    "ISTFTHead-same": lambda: make_vocos_head("same"),
    "ISTFTHead-center": lambda: make_vocos_head("center"),
    "BSRoformer": lambda: make_roformer("BSRoformer"),
    "MelBandRoformer": lambda: make_roformer("MelBandRoformer"),
    "FNO-1d": lambda: make_fno(1),
    "FNO-2d": lambda: make_fno(2),
    "FNO-3d": lambda: make_fno(3),
    "RealSHT": lambda: make_sht(inverse=False),
    "InverseRealSHT": lambda: make_sht(inverse=True),
}


def measure_module(name, directory):
    torch.manual_seed(0)
    module, example, axes = MODULES[name]()
    path, started = directory / f"{name}.onnx", time.perf_counter()
    result = fftconvert.export(module, example, path, dynamic_shapes=(axes,), input_names=["x"])
    cells = [name, ", ".join(axes.values()), f"{time.perf_counter() - started:.0f} s", result.nodes]
    expected = {"x": example.numpy(), "output": module.eval()(example).detach().numpy()}
    for target in TARGETS:
        converted = fftconvert.convert(path, target=target, expected=expected, require=["build"])
        comparisons = converted.check.stage("graph").comparisons
        error = next(item.error for item in comparisons if item.value == "output (expected)")
        assert error < TOLERANCE
        cells.append(f"{error:.1e}")
    return cells


if __name__ == "__main__":
    for item in sys.argv[2:] or MODULES:
        print("|", " | ".join(map(str, measure_module(item, Path(sys.argv[1])))), "|", flush=True)
