import runpy

import pytest
import torch

import fftconvert
from fftconvert import export

from ..support import ROOT
from .support import make_noise
from .test_stft import RoundTrip

pytestmark = pytest.mark.gpu


def test_whisper_with_seeded_weights_runs_in_half_precision(tmp_path):
    transformers = pytest.importorskip("transformers")
    example = runpy.run_path(str(ROOT / "examples/whisper_encoder.py"))
    torch.manual_seed(0)
    whisper = transformers.WhisperModel(transformers.WhisperConfig(decoder_layers=1))
    export(example["AudioEncoder"](whisper), make_noise(1, 480000), tmp_path / "a.onnx")
    conversion = fftconvert.convert(
        tmp_path / "a.onnx", target="native", fp16=True, require=["engine"]
    )
    example["show"](conversion.check)
    assert (
        conversion.check.stage("engine").comparisons[0].error > 1e-4
    )  # Only fp16 gives this much error.


def test_module_on_the_gpu_is_exported(tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")

    axes = (["batch", "samples"],)
    exported = export(
        RoundTrip(), make_noise(2, 9000).cuda(), tmp_path / "a.onnx", dynamic_shapes=axes
    )
    assert len(exported.trials) > 1
