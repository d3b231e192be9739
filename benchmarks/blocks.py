"""The modules at production sizes, as workloads.

python -m benchmarks.blocks writes the stored graphs again, which needs PyTorch 2.13.
"""

from __future__ import annotations

import dataclasses
import logging
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from fftconvert.graph.inputs import StaticShape

from . import modules, more_modules, networks, ragged, untuned
from .workloads import Stage, Workload

_STORED = {
    f"block-{name}": Path(__file__).with_name("stored") / f"{name}.onnx"
    for name in ("fno2d-dynamic", "hyena-dynamic")
}
"""PyTorch 2.11 cannot export these blocks. Each is stored with its weights as inputs."""
_SWEEP_SHAPE_COUNT = 20
_SWEEP_SEED = int(os.environ.get("SWEEP_SEED", "24"))
"""The default is held out from tuning."""


@dataclass(frozen=True)
class Block:
    factory: Callable[[], torch.nn.Module]
    shapes: tuple[StaticShape, ...]
    """The shape of each input."""
    dynamic: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The dynamic axes of the first input, with their ranges."""
    swept_extents: tuple[StaticShape, ...] = ()
    """Values of those axes that the sweep includes, besides its random ones."""

    def create_module(self) -> torch.nn.Module:
        torch.manual_seed(0)
        return self.factory().eval().requires_grad_(False)

    def export_model(self) -> onnx.ModelProto:
        examples = tuple(map(torch.empty, self.shapes))
        dynamic = [dict.fromkeys(self.dynamic, torch.export.Dim.DYNAMIC)] if self.dynamic else None
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                self.create_module(),
                examples,
                dynamic_shapes=dynamic,
                opset_version=20,
                verbose=False,
            )
        ClearMetadataAndDocStringPass()(program.model)
        return program.model_proto

    def list_swept_shapes(self) -> list[StaticShape]:
        """Return shapes of the first input. The random ones are log-uniform in the profile."""
        limits = np.log(list(self.dynamic.values())).T
        size = _SWEEP_SHAPE_COUNT, len(self.dynamic)
        drawn = np.exp(np.random.default_rng(_SWEEP_SEED).uniform(*limits, size)).round()
        return [
            tuple(
                dict(zip(self.dynamic, extents, strict=True)).get(i, n)
                for i, n in enumerate(self.shapes[0])
            )
            for extents in sorted({*self.swept_extents, *map(tuple, drawn.astype(int).tolist())})
        ]

    def get_ranges(self) -> dict[str, StaticShape]:
        axis_ranges = (self.dynamic.get(axis, (n, n)) for axis, n in enumerate(self.shapes[0]))
        min_shape, max_shape = zip(*axis_ranges, strict=True)
        return {"min": min_shape, "opt": self.shapes[0], "max": max_shape}


_SPEECH = ((32, 480000),)
_GRID = ((16, 32, 256, 256),)
_BLOCKS = {
    "whisper": Block(partial(modules.Whisper, 400, 160, 80), _SPEECH),
    "nemo": Block(partial(modules.Nemo, 512, 160, 80, 400), _SPEECH),
    "kaldi": Block(partial(modules.Kaldi, 512, 160, 80, 400), _SPEECH),
    "compressed-stft": Block(partial(modules.Compressed, 400, 100), ((32, 160000),)),
    "demucs": Block(partial(modules.Demucs, 4096, 1024), ((8, 2, 343980),)),
    "vocos-head": Block(partial(modules.VocoderHead, 1024, 256), ((32, 1026, 862),)),
    "istftnet-head": Block(partial(modules.VocoderHead, 16, 4), ((32, 18, 60000),)),
    "masker": Block(partial(modules.Masker, 512, 128), ((32, 160000), (32, 257, 1251))),
    "fno2d": Block(partial(modules.Fno, 2, 32, 16), _GRID),
    "fno2d-dynamic": Block(
        partial(modules.Fno, 2, 32, 16),
        _GRID,
        {2: (64, 512), 3: (64, 512)},
        ((85, 85), (211, 174), (421, 421), (512, 512)),
    ),
    "fno3d": Block(partial(modules.Fno, 3, 20, 8), ((4, 20, 64, 64, 40),)),
    "lama": Block(partial(modules.Lama, 192), ((8, 192, 64, 64),)),
    "lama-dynamic": Block(
        partial(modules.Lama, 192),
        ((2, 192, 135, 240),),
        {2: (32, 256), 3: (32, 256)},
        ((64, 64), (90, 160), (97, 150), (173, 229), (256, 256)),
    ),
    "gfnet": Block(partial(modules.GlobalFilter, 14, 14, 384), ((128, 14, 14, 384),)),
    "hyena": Block(partial(modules.Hyena, 768, 1024), ((8, 768, 1024),)),
    "hyena-dynamic": Block(
        partial(modules.Hyena, 768, 2048),
        ((8, 768, 1000),),
        {2: (16, 2047)},
        ((333,), (1237,), (2047,)),
    ),
    "hyena-32k": Block(partial(modules.Hyena, 128, 32768), ((4, 128, 32768),)),
    "fnet": Block(modules.FNet, ((32, 512, 768),)),
    "mri": Block(modules.MriNormal, ((2, 1, 640, 368, 2), (2, 15, 640, 368, 2), (1, 1, 1, 368, 1))),
    "propagate": Block(partial(modules.Propagate, 1024), ((8, 1024, 1024),)),
}
_MORE = {
    "afno": Block(partial(more_modules.Afno, 768, 8), ((1, 90, 180, 768),)),
    "bigvgan-mel": Block(partial(more_modules.BigVganMel, 1024, 256, 100), ((16, 240000),)),
    "griffin-lim": Block(
        partial(more_modules.GriffinLim, 1024, 256), ((16, 513, 800, 2), (16, 513, 800, 1))
    ),
    "h3": Block(partial(more_modules.H3, 768, 2048), ((4, 768, 2048),) * 3),
    "mfcc": Block(partial(more_modules.Mfcc, 400, 200, 64, 40), ((64, 160000),)),
    "usrnet": Block(
        partial(more_modules.UsrNetData, 480, 640), ((8, 3, 480, 640), (8, 3, 480, 321, 2))
    ),
}
_UNTUNED = {
    "panns": Block(partial(untuned.Panns, 1024, 320, 64), ((32, 320000),)),
    "mp-senet": Block(partial(untuned.MpSenet, 400, 100), ((32, 201, 1601),) * 2),
    "gcc-phat": Block(partial(untuned.GccPhat, 32), ((16, 500, 1024),) * 2),
    "fedformer": Block(partial(untuned.FedFormer, 8, 64, 64), ((32, 720, 8, 64),)),
    "fftformer": Block(partial(untuned.FftFormer, 288), ((1, 288, 256, 256),)),
    "fmlp": Block(partial(untuned.FilterMlp, 200, 64), ((1024, 200, 64),)),
}
"""Held out from tuning, and written from published architectures."""
_RAGGED = {
    f"{name}-{kind}": Block(partial(module, min_fraction), (*_SPEECH, (32, 1)))
    for name, module in (("nemo", ragged.RaggedNemo), ("kaldi", ragged.RaggedKaldi))
    for kind, min_fraction in (("uniform", 0.1), ("full", 1.0))
}
_NETWORKS = {
    "fno2d": Block(partial(networks.FnoNetwork, 2, 32, 16), ((16, 3, 256, 256),)),
    "fno3d": Block(partial(networks.FnoNetwork, 3, 20, 8), ((4, 3, 64, 64, 40),)),
    "lama-spectral-transform": Block(partial(networks.SpectralTransform, 384), ((8, 384, 64, 64),)),
    "hyena-mixer": Block(partial(networks.HyenaMixer, 768, 2048), ((4, 2304, 2048),)),
    "gfnet-mixer": Block(partial(networks.GfnetMixer, 14, 384), ((128, 14, 14, 384),)),
    "vocos-decoder": Block(partial(networks.VocosDecoder, 512, 1024, 256), ((32, 862, 512),)),
}
_GROUPS = {"block": _BLOCKS | _MORE | _UNTUNED, "ragged": _RAGGED, "network": _NETWORKS}
_ALL_BLOCKS = {
    f"{group}-{name}": block for group, blocks in _GROUPS.items() for name, block in blocks.items()
}


def _store_model(name: str) -> None:
    model = _ALL_BLOCKS[name].export_model()
    weights = _ALL_BLOCKS[name].create_module().state_dict()
    for tensor in [weight for weight in model.graph.initializer if weight.name in weights]:
        input_info = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        model.graph.input.append(input_info)
        model.graph.initializer.remove(tensor)
    onnx.save(model, _STORED[name])


def _load_model(name: str) -> onnx.ModelProto:
    block = _ALL_BLOCKS[name]
    if name not in _STORED:
        return block.export_model()
    model = onnx.load(_STORED[name])
    del model.graph.input[len(block.shapes) :]
    weights = block.create_module().state_dict().items()
    model.graph.initializer.extend(
        numpy_helper.from_array(weight.numpy(), key) for key, weight in weights
    )
    return model


@cache
def _make_workload(name: str) -> Workload:
    block = _ALL_BLOCKS[name]

    def create_eager_module() -> Stage:
        return block.create_module().cuda()

    def run_reference(*inputs: torch.Tensor) -> torch.Tensor:
        """Run on the CPU, because cuFFT's inverse of a non-Hermitian spectrum is undefined."""
        return block.create_module().double()(*(x.cpu() for x in inputs))

    return Workload(
        ("fused", "plugin"),
        partial(_load_model, name),
        block.shapes,
        {
            "eager": create_eager_module,
            "compiled": lambda: torch.compile(create_eager_module(), dynamic=False),
        },
        run_reference,
        ranges=block.get_ranges() if block.dynamic else None,
        allows_tf32=name.startswith("network-"),
    )


def _format_sweep_name(name: str, shape: StaticShape) -> str:
    extents = "x".join(str(shape[axis]) for axis in _ALL_BLOCKS[name].dynamic)
    return f"sweep-{name.removeprefix('block-')}@{extents}"


def _make_sweep_workload(name: str, shape: StaticShape) -> Workload:
    return dataclasses.replace(_make_workload(name), shapes=(shape,))


BLOCKS: dict[str, Callable[[], Workload]] = {
    name: partial(_make_workload, name) for name in _ALL_BLOCKS
}
SWEEPS: dict[str, Callable[[], Workload]] = {
    _format_sweep_name(name, shape): partial(_make_sweep_workload, name, shape)
    for name, block in _ALL_BLOCKS.items()
    if block.dynamic
    for shape in block.list_swept_shapes()
}
"""One profile for each dynamic block, timed away from its optimum."""

if __name__ == "__main__":
    for block_name in _STORED:
        _store_model(block_name)
