"""Streams GTCRN, a published speech enhancer, from its offline module and its trained weights.

pip install 'fftconvert[torch,rtx]' einops
git clone https://github.com/Xiaobin-Rong/gtcrn
python examples/gtcrn.py gtcrn build/gtcrn

It writes the streaming model, the enhanced speech, and an engine for each target.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
import torch

import fftconvert

LENGTH = 512
HOP = 256
TOLERANCE = 1e-4
SHAPES = {"min_shapes": f"audio:1x{HOP}", "max_shapes": f"audio:32x{HOP}"}


class Enhancer(torch.nn.Module):
    """The unchanged network, between the STFT and the inverse that it was trained with."""

    def __init__(self, network):
        super().__init__()
        self.network = network
        self.register_buffer("window", torch.hann_window(LENGTH).sqrt())

    def forward(self, audio):
        spectrum = torch.stft(audio, LENGTH, HOP, window=self.window, return_complex=True)
        enhanced = torch.view_as_complex(self.network(torch.view_as_real(spectrum)).contiguous())
        return torch.istft(enhanced, LENGTH, HOP, window=self.window)


def load_enhancer(repository):
    sys.path.insert(0, str(repository))
    from gtcrn import GTCRN

    network = GTCRN()
    checkpoint = repository / "checkpoints/model_trained_on_dns3.tar"
    network.load_state_dict(torch.load(checkpoint, map_location="cpu")["model"])
    return Enhancer(network).eval()


def enhance_chunks(path, summary, audio):
    """Runs the streaming model in plain onnxruntime."""
    session = onnxruntime.InferenceSession(path)
    state = {
        value.name: np.zeros([1, *value.shape[1:]], np.float32)
        for value in session.get_inputs()
        if value.name in summary.state
    }
    chunks = []
    for chunk in np.split(audio, audio.shape[1] // HOP, 1):
        output, *values = session.run(
            ["output", *summary.state.values()], {"audio": chunk, **state}
        )
        state = dict(zip(summary.state, values, strict=True))
        chunks.append(output)
    return np.concatenate(chunks, 1)[:, summary.delay["output"] :]


def main(repository, output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    offline = output_directory / "offline.onnx"
    streaming = output_directory / "streaming.onnx"
    speech = repository / "test_wavs/mix.wav"
    module = load_enhancer(repository)
    axes = ({0: "batch", 1: "samples"},)
    fftconvert.export(module, (torch.randn(2, 8000),), offline, dynamic_shapes=axes)
    options = {"input": {"audio": speech}}
    summary = fftconvert.stream(offline, streaming, axis="audio:1", chunk=HOP, **options).summary
    print(f"latency {summary.latency} samples, state {summary.state_bytes} bytes")

    samples, sample_rate = soundfile.read(speech, dtype="float32")
    audio = np.pad(samples, (0, -len(samples) % HOP + summary.latency))[None]
    actual = enhance_chunks(streaming, summary, audio)[0, : len(samples)]
    with torch.no_grad():
        expected = module(torch.from_numpy(audio)).numpy()[0, : len(samples)]
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    print(f"differs from the offline module by {error:.1e} of the peak")
    if not error <= TOLERANCE:
        sys.exit(f"That exceeds {TOLERANCE}.")
    soundfile.write(output_directory / "enhanced.wav", actual, sample_rate)

    for target in ("plugin", "fused", "native"):
        path = output_directory / f"{target}.onnx"
        engine = path.with_suffix(".engine")
        result = fftconvert.convert(
            streaming, path, target=target, engine=engine, **SHAPES, **options
        )
        for stage in result.check.stages:
            print(f"{target:7} {stage.name:8} {stage.status:8} {stage.detail}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
