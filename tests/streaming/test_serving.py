"""Triton's configuration, and `EngineStream` on stand-ins for the driver and for an engine."""

import contextlib
import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

import fftconvert
from fftconvert.engine import stream as engine_stream
from fftconvert.engine.arrays import DeviceArray

from ..support import make_noise
from .support import make_mask_estimator, open_session, run_chunks


class HostBuffer:
    def __init__(self, nbytes):
        self.memory = np.zeros(nbytes, np.uint8)
        self.pointer = self.memory.ctypes.data

    @classmethod
    def from_array(cls, array):
        buffer = cls(array.nbytes)
        buffer.memory[:] = array.ravel().view(np.uint8)
        return buffer

    def copy_to_host(self, shape, dtype):
        return self.memory.view(dtype).reshape(shape).copy()


class HostEngine:
    """Runs in onnxruntime. As on a GPU, a captured step keeps its buffers and does not run."""

    def __init__(self, model):
        self.session = open_session(model)
        tensors = [*self.session.get_inputs(), *self.session.get_outputs()]
        self.shapes = {x.name: tuple(-1 if n == "batch" else n for n in x.shape) for x in tensors}
        self.inputs = [x.name for x in self.session.get_inputs()]
        self.outputs = [x.name for x in self.session.get_outputs()]
        self.bind_count = 0

    def get_tensor_type(self, name):
        return self.shapes[name], np.dtype(np.float32)

    def is_on_host(self, name):
        return False

    def bind(self, inputs, buffers):
        self.bind_count += 1
        outputs = {"y": DeviceArray(inputs["x"].shape, np.dtype(np.float32))} | buffers

        def run_step():
            results = self.session.run(self.outputs, {k: x.numpy() for k, x in inputs.items()})
            for name, result in zip(self.outputs, results, strict=True):
                outputs[name].buffer.memory[:] = result.ravel().view(np.uint8)

        self.run_step = run_step
        return outputs

    def enqueue(self, stream):
        self.run_step()


@pytest.fixture
def open_stream(monkeypatch):
    driver = SimpleNamespace(
        cuGraphLaunch=lambda run_step, stream: [run_step()],
        cuMemcpyAsync=lambda *arguments: [0, ctypes.memmove(*arguments[:3])],
        cuMemsetD8Async=lambda *arguments: [0, ctypes.memset(*arguments[:3])],
    )
    monkeypatch.setattr("fftconvert_plugins.runtime.driver.DeviceBuffer", HostBuffer)
    monkeypatch.setattr(engine_stream, "driver", driver)
    monkeypatch.setattr(engine_stream, "synchronize", lambda stream=None: None)
    monkeypatch.setattr(engine_stream, "get_shared_stream", lambda device: 0)
    monkeypatch.setattr(
        engine_stream,
        "_ExecutableGraph",
        lambda enqueue, stream: SimpleNamespace(handle=enqueue.__self__.run_step),
    )
    device = SimpleNamespace(make_current=contextlib.nullcontext)
    return lambda engine, batch_size: engine_stream.EngineStream(engine, device, batch_size, None)


def test_a_stream_keeps_its_state_and_restarts_one_row(open_stream):
    streaming = fftconvert.stream(make_mask_estimator(), axis="x:1", chunk=16).model
    signal = make_noise(2, 9 * 16)
    expected = np.stack([outputs["y"] for outputs in run_chunks(streaming, signal, 1)])
    chunks = np.split(signal, 9, 1)
    stream = open_stream(engine := HostEngine(streaming), 2)
    actual = [stream.run({"x": chunk})["y"] for chunk in chunks[:3]]
    open_stream(engine, 1)  # The first stream must capture its graphs again.
    stream.reset(1)
    actual += [
        stream.run({"x": [a[0], b[1]]})["y"] for a, b in zip(chunks[3:], chunks[:6], strict=True)
    ]
    np.testing.assert_allclose(np.stack(actual)[:, 0], expected[:, 0], atol=1e-6)
    np.testing.assert_allclose(np.stack(actual)[3:, 1], expected[:6, 1], atol=1e-6)
    for inputs, message in [({"x": signal}, r"float32 \[2, 16\]"), ({}, "'x' is missing")]:
        with pytest.raises(fftconvert.UsageError, match=message):
            stream.run(inputs)
    with pytest.raises(fftconvert.UsageError, match="no row 2"):
        stream.reset(2)


@pytest.mark.parametrize(
    ("batch_size", "max_batch_size", "dims"), [(8, 8, "[6]"), (1, 0, "[1, 6]")]
)
def test_a_package_has_implicit_state(tmp_path, batch_size, max_batch_size, dims):
    streaming = fftconvert.stream(make_mask_estimator(), axis="x:1", chunk=16).model
    converted = fftconvert.convert(streaming, target="native", check=False).model
    shapes = {"min_shapes": "x:1x16", "max_shapes": f"x:{batch_size}x16"}
    fftconvert.package(converted, tmp_path / "model", **shapes)
    config, scheduler = (tmp_path / "model/config.pbtxt").read_text().split("sequence_batching")
    assert f"max_batch_size: {max_batch_size}" in config and "state_" not in config
    assert scheduler.count("zero_data: true") == 5
    assert 'output_name: "state_3_cell_next"' in scheduler
    assert f"dims: {dims.replace('6]', '1, 6]')}" in scheduler
