"""Times one step of a streaming model.

    python -m benchmarks.streaming gpu           STFT, mask and inverse, against PyTorch
    python -m benchmarks.streaming cpu A.onnx B.onnx ...   any streaming models, in onnxruntime

Each result is one line of JSON.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from cuda.bindings import driver

import fftconvert
from fftconvert.bench.timing import time_captured_calls, time_replays
from fftconvert.engine.arrays import DeviceArray
from fftconvert.engine.partitioned_runner import PartitionedRunner
from fftconvert.engine.stream import capture_graph
from fftconvert.graph.io import load_model
from fftconvert.profiles import parse_profile
from fftconvert_plugins.runtime.driver import get_current_device, get_shared_stream, unwrap_result

LENGTH = 512
HOP = 256
STREAM_COUNTS = 1, 256
_CALL_COUNT = 16


class MaskedRoundTrip(torch.nn.Module):
    """The mask is a soft gate on each bin's power."""

    def __init__(self):
        super().__init__()
        window = torch.hann_window(LENGTH).sqrt()
        self.register_buffer("window", window)
        self.register_buffer(
            "synthesis", window / (window[:HOP] ** 2 + window[HOP:] ** 2).repeat(2)
        )
        self.register_buffer("gains", torch.linspace(0.001, 0.01, LENGTH // 2 + 1))

    def apply_mask(self, spectrum, gains):
        return spectrum * torch.sigmoid(gains * spectrum.abs())

    def forward(self, x):
        options = {"n_fft": LENGTH, "hop_length": HOP, "window": self.window}
        spectrum = torch.stft(x, **options, pad_mode="constant", return_complex=True)
        return torch.istft(self.apply_mask(spectrum, self.gains[:, None]), **options)

    def run_step(self, chunk, history, overlap):
        """The step as one writes it by hand. Returns the output and the two next states."""
        spectrum = torch.fft.rfft(torch.cat([history, chunk], 1) * self.window)
        frame = torch.fft.irfft(self.apply_mask(spectrum, self.gains)) * self.synthesis
        return frame[:, :HOP] + overlap, chunk, frame[:, HOP:]


def make_streaming_model(module):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "offline.onnx")
        axes = ({0: "batch", 1: "samples"},)
        fftconvert.export(module, (torch.randn(2, 16 * HOP),), path, dynamic_shapes=axes)
        result = fftconvert.stream(path, axis="x:1", chunk=HOP)
    return fftconvert.convert(result.model, target="fused", check=False).model, result.summary


def count_launches(enqueue, stream):
    graph = capture_graph(enqueue, stream)
    status, _, count = driver.cuGraphGetNodes(graph)
    unwrap_result((status,))
    driver.cuGraphDestroy(graph)
    return count


def time_torch_step(module, tensors, stream):
    """Returns microseconds per step. The states are copied back, as a CUDA graph requires."""
    chunk, history, overlap = tensors
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(_CALL_COUNT):
            _, next_history, next_overlap = module.run_step(chunk, history, overlap)
            history.copy_(next_history)
            overlap.copy_(next_overlap)
    return time_replays(lambda _: graph.replay(), stream, 25) / _CALL_COUNT


def measure_gpu():
    module = MaskedRoundTrip()
    model, summary = make_streaming_model(module)
    module.cuda()
    stream = get_shared_stream(get_current_device())
    torch.cuda.set_stream(torch.cuda.ExternalStream(stream))
    names = ["x", *summary.state]
    for count in STREAM_COUNTS:
        arrays = np.random.default_rng(0).standard_normal((3, count, HOP), np.float32)
        profile = parse_profile(model, {"shapes": {"x": (count, HOP)}})
        runner = PartitionedRunner(load_model(model), profile)
        arrays[2] = 0  # The two steps scale this state differently.
        binding = runner.bind(dict(zip(names, map(DeviceArray.from_numpy, arrays), strict=True)))
        tensors = [torch.from_numpy(array).cuda() for array in arrays]
        expected = module.run_step(*tensors)[0].cpu().numpy()
        error = np.abs(binding.outputs["output"].numpy() - expected).max() / np.abs(expected).max()
        ours = time_captured_calls([binding.enqueue] * _CALL_COUNT, 25)
        theirs = time_torch_step(module, tensors, stream)
        yield {
            "gpu": get_current_device().name,
            "streams": count,
            "launches": count_launches(binding.enqueue, stream),
            "fftconvert_us": round(ours, 2),
            "pytorch_us": round(theirs, 2),
            "speedup": round(theirs / ours, 2),
            "error": float(error),
        }


def measure_cpu(paths, round_count=30, step_count=50):
    """The models alternate, so that they share any load. Each gets its fastest round."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    rng = np.random.default_rng(0)
    sessions = [onnxruntime.InferenceSession(path, options) for path in paths]
    feeds = [
        {
            value.name: rng.random([n if isinstance(n, int) else 1 for n in value.shape]).astype(
                np.int64 if "int64" in value.type else np.float32
            )
            for value in session.get_inputs()
        }
        for session in sessions
    ]
    seconds = np.zeros((round_count, len(paths)))
    for round_index, index in np.ndindex(seconds.shape):
        start = time.perf_counter()
        for _ in range(step_count):
            sessions[index].run(None, feeds[index])
        seconds[round_index, index] = time.perf_counter() - start
    for path, fastest in zip(paths, seconds.min(0), strict=True):
        yield {"model": path, "step_us": round(fastest / step_count * 1e6, 1)}


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["gpu"]:
            results = measure_gpu()
        case ["cpu", *model_paths] if model_paths:
            results = measure_cpu(model_paths)
        case _:
            sys.exit(__doc__)
    for result in results:
        print(json.dumps(result), flush=True)
