"""Kokoro-82M, phonemes to speech, as two engines of dynamic length.

pip install huggingface_hub
python examples/kokoro.py build/kokoro [VOICE.bin]

The model predicts how many frames each phoneme lasts. Cut there, each half's shapes follow from its
inputs, and a profile can bound them. `repeat_columns` joins the halves on the host. Without a
voice, a seeded style vector stands in for one.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import fftconvert

NAME = "onnx-community/Kokoro-82M-v1.0-ONNX"
PHONEMES = "həlˈO wˈɜɹld."  # noqa: RUF001
MAX_TOKENS, MAX_FRAMES = 512, 1200  # A frame is 600 samples at 24 kHz.

# The values at the cut: for each name in the model, its new name and its shape.
ENCODER_OUTPUTS = {
    "/encoder/Gather_output_0": ("durations", ["tokens"]),
    "/encoder/Transpose_output_0": ("prosody", [1, 640, "tokens"]),
    "/encoder/text_encoder/Transpose_2_output_0": ("text", [1, 512, "tokens"]),
}
DECODER_INPUTS = {
    "/encoder/MatMul_output_0": ("prosody", [1, 640, "frames"]),
    "/encoder/MatMul_1_output_0": ("text", [1, 512, "frames"]),
}


def extract_submodel(
    extractor: onnx.utils.Extractor, inputs: list[str], outputs: list[str]
) -> onnx.ModelProto:
    model, cut = extractor.extract_model(inputs, outputs), ENCODER_OUTPUTS | DECODER_INPUTS
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [cut[name][0] if name in cut else name for name in names]
    for value in (*model.graph.input, *model.graph.output):
        if value.name in cut:
            (name, shape), kind = cut[value.name], value.type.tensor_type.elem_type
            value.CopyFrom(onnx.helper.make_tensor_value_info(name, kind, shape))
    del model.graph.value_info[:]
    return model


def repeat_columns(durations: np.ndarray, **features: np.ndarray) -> dict[str, np.ndarray]:
    """Repeats each token's column once for each of its frames."""
    return {name: np.repeat(item, durations, axis=-1) for name, item in features.items()}


def make_encoder_inputs(voice: Path | None) -> dict[str, np.ndarray]:
    tokenizer = json.loads(Path(hf_hub_download(NAME, "tokenizer.json")).read_text("utf-8"))
    tokens = [tokenizer["model"]["vocab"][symbol] for symbol in PHONEMES]
    if voice:  # It holds a style for each length of text.
        style = np.fromfile(voice, np.float32).reshape(-1, 1, 256)[len(tokens)]
    else:
        style = 0.15 * np.random.default_rng(0).standard_normal((1, 256), np.float32)
    return {"input_ids": np.array([[0, *tokens, 0]]), "style": style, "speed": np.float32([1])}


def convert_submodel(
    path: Path, inputs: dict[str, np.ndarray], lengths: tuple[int, int, int]
) -> None:
    """`lengths` are the minimum, the optimum and the maximum, for each input that has one."""
    leading_shapes = {
        name: item.shape[:-1] for name, item in inputs.items() if name not in ("style", "speed")
    }
    shapes = [
        {name: (*leading, length) for name, leading in leading_shapes.items()} for length in lengths
    ]
    result = fftconvert.convert(
        path,
        path.with_suffix(".trt.onnx"),
        engine=path.with_suffix(".engine"),
        inputs=inputs,
        min_shapes=shapes[0],
        opt_shapes=shapes[1],
        max_shapes=shapes[2],
    )
    assert result.check
    for stage in result.check.stages:
        print(f"{path.stem:8} {stage.name:8} {stage.status:8} {stage.detail}")


def main(directory: Path, voice: Path | None = None) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    extractor = onnx.utils.Extractor(onnx.load(hf_hub_download(NAME, "onnx/model.onnx")))
    encoder, decoder = directory / "encoder.onnx", directory / "decoder.onnx"
    onnx.save(
        extract_submodel(extractor, ["input_ids", "style", "speed"], list(ENCODER_OUTPUTS)), encoder
    )
    onnx.save(extract_submodel(extractor, [*DECODER_INPUTS, "style"], ["waveform"]), decoder)

    inputs = make_encoder_inputs(voice)
    convert_submodel(encoder, inputs, (3, 64, MAX_TOKENS))
    durations, prosody, text = onnxruntime.InferenceSession(encoder).run(None, inputs)
    frames = repeat_columns(durations, prosody=prosody, text=text)
    convert_submodel(decoder, frames | {"style": inputs["style"]}, (8, 200, MAX_FRAMES))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
