"""The real models that the tests of the check run on.

FFTCONVERT_MODELS names a directory with more models, which are checked at default shapes.
"""

import json
import os
from pathlib import Path

import onnx

import fftconvert

from ..support import CORPUS, ROOT

MODEL_DIRECTORY = Path(os.environ.get("FFTCONVERT_MODELS", ROOT / "models"))
REFUSED_MODELS = {"bare_fft_node", "rfft_length_2"}
INPUT_SHAPES = dict.fromkeys(sorted(MODEL_DIRECTORY.glob("*.onnx")), {}) | {  # noqa: RUF024
    path.with_name(f"{name}.onnx"): entry["inputs"]
    for path in sorted(CORPUS.rglob("manifest.json"))
    for name, entry in json.loads(path.read_text()).items()
    if name not in REFUSED_MODELS
}
"""By model path, the manifest's "shape", "min" and "max" of each input."""
UNCONVERTED = {
    *(("col2im_2d", target) for target in ("plugin", "fused", "native")),
    ("conv_stft_fp32_angles", "native"),
    ("tf_logmel", "native"),
    ("tf_rfft", "native"),
    ("tf_rfft2d", "native"),
    ("tf_rfft2d", "plugin"),
}
"""The models and targets with no transform to convert: a dense DFT is already native."""


def get_shape_options(path):
    if not (inputs := INPUT_SHAPES[path]):
        return {}
    return {
        "shapes": {name: entry["shape"] for name, entry in inputs.items()},
        "min_shapes": {name: entry.get("min", entry["shape"]) for name, entry in inputs.items()},
    }


def convert_model(path, target):
    """Return the original and its conversion. A matcher that stops matching fails here."""
    conversion = fftconvert.convert(path, target=target, check=False)
    is_converted = any(decision.converted for decision in conversion.inspection.decisions)
    assert is_converted == ((path.stem, target) not in UNCONVERTED)
    return onnx.load(path), conversion.model
