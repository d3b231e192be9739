"""Streaming models on a GPU: the check's stages, and `Engine.open_stream`."""

import numpy as np
import pytest

import fftconvert

from ..streaming.support import GraphBuilder, add_istft, add_stft, make_mask_estimator, run_chunks
from ..support import make_noise

pytestmark = pytest.mark.gpu
CHUNK = 16
SHAPES = {"min_shapes": f"x:1x{CHUNK}", "opt_shapes": f"x:3x{CHUNK}", "max_shapes": f"x:4x{CHUNK}"}


@pytest.mark.parametrize("chunk", [256, 1024])
def test_fused_kernels_carry_the_state(chunk):
    graph = GraphBuilder(["batch", "samples"])
    spectrum = graph.Tanh(add_stft(graph, "x", 512, 256))
    model = graph.build_model(add_istft(graph, spectrum, 512, 256))
    streaming = fftconvert.stream(model, axis="x:1", chunk=chunk).model
    options = {"shapes": f"x:3x{chunk}", "require": ["kernels"], "skip": ["build", "engine"]}
    assert fftconvert.convert(streaming, target="fused", **options).check.passed


def test_engine_stream_equals_onnxruntime(tmp_path):
    streaming = fftconvert.stream(make_mask_estimator(), axis="x:1", chunk=CHUNK).model
    path = tmp_path / "model.engine"
    fftconvert.convert(streaming, target="native", engine=path, require=["engine"], **SHAPES)
    signal = make_noise(3, 12 * CHUNK)
    expected = np.stack([outputs["y"] for outputs in run_chunks(streaming, signal, 1)])
    chunks = np.split(signal, 12, 1)
    tolerance = 5e-3 * np.abs(expected).max()  # The LSTM runs in TF32.
    engine = fftconvert.Engine(path)
    stream = engine.open_stream(3)

    def run_steps(steps):
        return np.stack([stream.run({"x": chunk})["y"] for chunk in steps])

    np.testing.assert_allclose(run_steps(chunks[:5]), expected[:5], atol=tolerance)
    # Another stream of the engine binds other shapes in between.
    other = engine.open_stream(2).run({"x": chunks[0][:2]})["y"]
    np.testing.assert_allclose(other, expected[0, :2], atol=tolerance)
    stream.reset(1)
    restarted = [np.stack([a[0], b[1], a[2]]) for a, b in zip(chunks[5:], chunks, strict=False)]
    actual = run_steps(restarted)
    np.testing.assert_allclose(actual[:, ::2], expected[5:, ::2], atol=tolerance)
    np.testing.assert_allclose(actual[:, 1], expected[:7, 1], atol=tolerance)
    with pytest.raises(fftconvert.UsageError, match="must be contiguous float32"):
        stream.run({"x": signal})
    with pytest.raises(fftconvert.UsageError, match="no row 3"):
        stream.reset(3)
