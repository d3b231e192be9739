"""Integer PCM inputs, generated or read from audio files."""

import numpy as np
import pytest
import soundfile
from onnx import TensorProto

import fftconvert
from benchmarks.graphs import Graph
from fftconvert.graph.inputs import get_input_specs
from fftconvert.graph.io import load_model
from fftconvert.graph.shape_inference.propagation import infer_shapes
from fftconvert.verification.inputs.generator import InputGenerator
from fftconvert.verification.inputs.pcm import find_pcm_inputs
from fftconvert.verification.inputs.user_data import read_user_data

from ..support import CPU, make_noise

SAMPLE_COUNT = 4096


def read_samples(graph, dtype, divisor=None):
    samples = graph.Cast(graph.input("x", [1, SAMPLE_COUNT], dtype), to=TensorProto.FLOAT)
    return graph.Div(samples, float(divisor)) if divisor else samples


def generate_feeds(model, signal="tone"):
    inputs = get_input_specs(model)
    generator = InputGenerator(inputs, 0, find_pcm_inputs(infer_shapes(load_model(model))))
    return generator.generate_feeds({x.name: x.extents for x in inputs}, signal)


@pytest.mark.parametrize(
    ("dtype", "divisor", "minimum", "maximum"),
    [
        (np.int16, None, -(2**15), 2**15),
        (np.int16, 2, -(2**15), 2**15),
        (np.int16, 2048, -(2**11), 2**11),
        (np.int32, None, -(2**31), 2**31),
        (np.int32, 32767, -(2**15), 2**15),
        (np.int64, 2**23, -(2**23), 2**23),
        (np.int8, None, -128, 128),
        (np.uint8, 255, 0, 256),
    ],
)
def test_generated_samples_span_the_implied_range(dtype, divisor, minimum, maximum):
    graph = Graph()
    samples = generate_feeds(graph.model(graph.rfft(read_samples(graph, dtype, divisor), 1)))["x"]
    assert samples.dtype == dtype
    assert [int(samples.min()), int(samples.max())] == pytest.approx(
        [minimum, maximum], abs=maximum / 100
    )


def test_masks_and_token_ids_are_not_samples():
    graph = Graph()
    mask = graph.Cast(graph.input("valid", [1, 64], np.int64), to=TensorProto.FLOAT)
    embeddings = graph.Gather(make_noise(2, 8), graph.input("ids", [1, 128], np.int32))
    spectrum = graph.rfft(graph.Mul(graph.input("x", [1, 64]), mask), 1)
    feeds = generate_feeds(graph.model(spectrum, graph.Tanh(embeddings)))
    assert set(feeds["valid"].flat) == set(feeds["ids"].flat) == {0, 1}


def test_fp16_overflow_behind_integer_samples_is_caught():
    graph = Graph()
    spectrum = graph.STFT(read_samples(graph, np.int32, 32768), 512, "", 1024)
    power = graph.ReduceSumSquare(spectrum, [-1], keepdims=0)
    hidden = graph.Relu(graph.MatMul(power, make_noise(513, 32) / 20))
    model = graph.model(graph.MatMul(hidden, make_noise(32, 32) / 5))
    with pytest.raises(fftconvert.ResultsDiffer, match="overflows"):
        fftconvert.convert(model, target="fused", fp16=True, **CPU)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
@pytest.mark.parametrize(
    ("dtype", "divisor", "expected"),
    [
        (np.int16, None, [-(2**15), 2**13]),
        (np.int32, None, [-(2**31), 2**29]),
        (np.int32, 2**15, [-(2**15), 2**13]),
        (np.int64, 2**15, [-(2**15), 2**13]),
        (np.uint8, None, [0, 160]),
        (np.float16, None, [-1, 0.25]),
    ],
)
def test_wav_samples_are_scaled_to_the_input(subtype, dtype, divisor, expected, tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.resize([-1, 0.25], SAMPLE_COUNT), 16000, subtype)
    graph = Graph()
    model = load_model(graph.model(graph.rfft(read_samples(graph, dtype, divisor), 1)))
    samples = read_user_data(model, {"input": {"x": path}}).make_feeds()["x"]
    np.testing.assert_array_equal(samples[0, :2], np.array(expected, dtype), strict=True)
