"""Audio in, Whisper's encoder states out, as one half-precision engine with no plugin.

pip install 'fftconvert[torch,rtx]' transformers
python examples/whisper_encoder.py build/whisper [SPEECH.wav]

The sound file must be mono at 16 kHz. With one, the engine is checked on it, normalized to full
scale, and on silence; without, on generated signals.
"""

import sys
from pathlib import Path

import torch
from transformers import WhisperFeatureExtractor, WhisperModel

import fftconvert

THIRTY_SECONDS = 480000


class AudioEncoder(torch.nn.Module):
    def __init__(self, whisper: WhisperModel) -> None:
        super().__init__()
        bank = WhisperFeatureExtractor(whisper.config.num_mel_bins).mel_filters.T
        self.register_buffer("bank", torch.tensor(bank, dtype=torch.float32))
        self.register_buffer("window", torch.hann_window(400))
        self.encoder = whisper.encoder

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(audio, 400, 160, window=self.window, return_complex=True)
        mels = (self.bank @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        features = (torch.maximum(mels, mels.max() - 8) + 4) / 4
        return self.encoder(features).last_hidden_state


def print_stages(check: fftconvert.Check) -> None:
    for stage in check.stages:
        print(f"{stage.name:8} {stage.status:8} {stage.detail}")


def main(directory: Path, speech: str | None = None) -> None:
    module = AudioEncoder(WhisperModel.from_pretrained("openai/whisper-tiny")).eval()
    original, converted, engine = (
        directory / name for name in ("fp32.onnx", "fp16.onnx", "fp16.engine")
    )
    silence = torch.zeros(1, THIRTY_SECONDS)
    fftconvert.export(module, (silence,), original, output_names=["states"])
    clips = [None]
    if speech:
        import soundfile

        samples = torch.from_numpy(soundfile.read(speech, THIRTY_SECONDS, dtype="float32")[0])
        padded = torch.nn.functional.pad(samples, (0, THIRTY_SECONDS - len(samples)))
        clips = [padded[None] / padded.abs().max(), silence]
    for audio in clips:
        expected = {}
        if audio is not None:
            expected = {
                "expected": {"audio": audio.numpy(), "states": module(audio).detach().numpy()}
            }
        result = fftconvert.convert(
            original, converted, engine=engine, target="native", fp16=True, **expected
        )
        print_stages(result.check)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
