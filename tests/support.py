"""Helpers that many test modules share."""

import importlib.util
import json
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import fftconvert
from fftconvert.cli import app, join_shape_arguments
from fftconvert.engine.distribution import get_gpu_name
from fftconvert.graph.io import load_model
from fftconvert.graph.plugin_nodes import read_definition
from fftconvert.graph.protos import iterate_nodes
from fftconvert.verification.runners.executor import Executor, Hooks
from fftconvert.verification.runners.plugin_evaluator import PluginEvaluator

ROOT = Path(__file__).parents[1]
TARGETS = ["plugin", "fused", "native"]
CPU = {"skip": ["build", "kernels", "engine"]}
EXHAUSTIVE = bool(os.environ.get("FFTCONVERT_EXHAUSTIVE"))
CORPUS = Path(os.environ.get("FFTCONVERT_CORPUS", ROOT.parent / "shared" / "corpus"))
MANIFEST = json.loads((CORPUS / "manifest.json").read_text()) if CORPUS.is_dir() else {}
_ASR = importlib.util.find_spec("onnx_asr")
PREPROCESSORS = (
    sorted(Path(_ASR.origin).parent.glob("preprocessors/data/[gknw]*.onnx")) if _ASR else []
)
ASR_SHAPES = {
    f"{selector}_shapes": f"waveforms:{batch}x{samples},waveforms_lens:{batch}"
    for selector, (batch, samples) in {
        "min": (1, 1600),
        "opt": (2, 16001),
        "max": (3, 48000),
    }.items()
}


@cache
def has_gpu():
    try:
        return bool(get_gpu_name())
    except fftconvert.MissingRequirement:
        return False


without_gpu = pytest.mark.skipif(has_gpu(), reason="tests what happens with no GPU")


def get_corpus_profile(name):
    """Returns the manifest's range, with an optimum that differs from the exported shape."""

    def perturb_shape(tensor):
        ranges = zip(
            tensor.get("min", tensor["shape"]),
            tensor["shape"],
            tensor.get("max", tensor["shape"]),
            strict=True,
        )
        return [min(high, extent + 1 + 2 * (extent > 16)) for _, extent, high in ranges]

    inputs = MANIFEST[name]["inputs"]
    ranges = {
        f"{selector}_shapes": {
            n: tensor.get(selector, tensor["shape"]) for n, tensor in inputs.items()
        }
        for selector in ("min", "max")
    }
    return ranges | {"opt_shapes": {n: perturb_shape(tensor) for n, tensor in inputs.items()}}


def convert_unchecked(model, target="plugin", **options):
    return fftconvert.convert(model, target=target, check=False, **options).model


def inspect_without_parser(model):
    """Skips TensorRT's parser, which needs a worker process."""
    return fftconvert.convert(model, check=False).inspection


def run_model(model, **feeds):
    """Returns the outputs of `model`, with plugin nodes computed by their definitions."""
    loaded = load_model(model)
    return Executor(loaded).run(feeds, Hooks(PluginEvaluator(loaded.proto)))


def list_operators(model):
    return [node.op_type for node in iterate_nodes(model.graph) if node.op_type != "Constant"]


def list_stage_types(model):
    """Returns the stage types of each fused node."""
    nodes = (node for node in iterate_nodes(model.graph) if node.op_type == "FusedSpectral")
    return [" ".join(type(s).__name__ for s in read_definition(node)[0].stages) for node in nodes]


def compute_relative_error(result, expected):
    assert result.shape == expected.shape
    return np.linalg.norm(result.astype(float) - expected) / (np.linalg.norm(expected) or 1)


def assert_check_passes(model, target, **options):
    """Converts and checks on the CPU, and returns the converted model."""
    conversion = fftconvert.convert(
        model, target=target, skip=["build", "kernels", "engine"], **options
    )
    assert not any("alone" in note or "unchecked" in note for note in conversion.check.notes)
    return conversion.model


def make_noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def run_cli(*arguments):
    return CliRunner().invoke(
        app, join_shape_arguments(list(map(str, arguments))), catch_exceptions=False
    )
