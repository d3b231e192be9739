"""Times one implementation of a workload: a converted model, a baseline or another library.

Each `prepare_` function compiles, and returns a function that measures with exclusive GPU access.
"""

from __future__ import annotations

import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

import fftconvert
from fftconvert.bench.timing import count_buffer_sets, time_captured_calls, time_replays
from fftconvert.engine.arrays import DeviceArray
from fftconvert.engine.partitioned_runner import Binding, PartitionedRunner
from fftconvert.graph.inputs import get_input_specs
from fftconvert.graph.io import load_model
from fftconvert_plugins.runtime.driver import get_current_device, get_shared_stream

from .blocks import BLOCKS, SWEEPS
from .pool import Metrics
from .workloads import GOALS, UNTUNED, Stage, Workload

WORKLOADS = BLOCKS | SWEEPS | GOALS | UNTUNED
type Tensors = list[torch.Tensor]
_MIN_CALL_COUNT = 8
_CHECKED_SEED = 0
_MATRIX_OPERATORS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}


@cache
def _get_stream() -> int:
    """Make PyTorch use the stream that the runners and timers share, and return it."""
    torch.set_num_threads(2)
    torch._dynamo.config.recompile_limit = 64
    torch.cuda.set_stream(torch.cuda.ExternalStream(get_shared_stream(get_current_device())))
    return torch.cuda.current_stream().cuda_stream


def release_gpu() -> None:
    """Wait for the GPU, and free its memory for the next worker."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def _repeat_calls(calls: list[Any]) -> list[Any]:
    return calls * -(-_MIN_CALL_COUNT // len(calls))


def _make_random_inputs(workload: Workload, seed: int) -> Tensors:
    torch.manual_seed(seed)
    dtype = getattr(torch, workload.dtype)
    return [torch.randn(shape, device="cuda", dtype=dtype) for shape in workload.shapes]


def _as_tensor(array: DeviceArray) -> torch.Tensor:
    return torch.as_tensor(array, device="cuda")


def time_torch_stage(stage: Stage, input_sets: list[Tensors]) -> float:
    """Return the microseconds per call of `stage`. Outputs rotate with the `input_sets`."""
    stage(*input_sets[0])
    graph = torch.cuda.CUDAGraph()
    outputs = {}
    calls = _repeat_calls(list(enumerate(input_sets)))
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for set_index, inputs in calls:
            outputs[set_index] = stage(*inputs)
    return time_replays(lambda stream: graph.replay(), _get_stream(), 9) / len(calls)


@cache
def _measure_bandwidth() -> float:
    """Return the bytes that an element-wise kernel reads and writes per microsecond."""
    x = torch.randn(2**27, device="cuda")
    return 2 * x.nbytes / time_torch_stage(torch.neg, [[x]])


def prepare_baseline(name: str, implementation: str) -> Callable[[], Metrics]:
    """`implementation` names one of the workload's baselines or peers."""
    _get_stream()
    workload = WORKLOADS[name]()
    torch.backends.cuda.matmul.allow_tf32 = workload.allows_tf32
    sample_inputs = _make_random_inputs(workload, 0)
    stage = (
        workload.baselines[implementation]()
        if implementation in workload.baselines
        else workload.peers[implementation](sample_inputs[0])
    )
    count = count_buffer_sets(sum(x.nbytes for x in (*sample_inputs, stage(*sample_inputs))))

    def measure_baseline() -> Metrics:
        torch.backends.cuda.matmul.allow_tf32 = workload.allows_tf32
        input_sets = [_make_random_inputs(workload, seed) for seed in range(count)]
        return {"us": time_torch_stage(stage, input_sets)}

    return measure_baseline


@cache
def _compile_model(
    make_model: Callable[[], onnx.ModelProto], target: str | None, ranges: tuple[Any, ...]
) -> PartitionedRunner:
    """The shapes of a sweep share one result. With no `target`, the model is not converted."""
    model = make_model()
    model = fftconvert.convert(model, target=target, check=False).model if target else model
    return PartitionedRunner(
        load_model(model), {get_input_specs(model)[0].name: dict(ranges)} if ranges else {}
    )


class _WorkloadRunner:
    def __init__(self, workload: Workload, target: str | None) -> None:
        self.workload = workload
        self.runner = _compile_model(workload.model, target, tuple((workload.ranges or {}).items()))
        self.names = self.runner.inputs
        self.bind(0)  # This builds its engines.

    def fill_inputs(self, inputs: Sequence[DeviceArray], seed: int) -> None:
        for array, values in zip(inputs, _make_random_inputs(self.workload, seed), strict=True):
            _as_tensor(array).copy_(values)
        torch.cuda.synchronize()

    def bind(self, seed: int) -> tuple[list[DeviceArray], Binding]:
        dtype = np.dtype(self.workload.dtype)
        self.fill_inputs(
            inputs := [DeviceArray(shape, dtype) for shape in self.workload.shapes], seed
        )
        return inputs, self.runner.bind(dict(zip(self.names, inputs, strict=True)))


def prepare_unconverted(name: str) -> Callable[[], Metrics]:
    """Prepare the unconverted model in TensorRT, where one call can take seconds."""
    stream = _get_stream()
    workload = WORKLOADS[name]()
    runner = _WorkloadRunner(workload, None)
    return lambda: {"us": time_replays(runner.bind(0)[1].enqueue, stream, 1)}


def _measure_engine_size(model: onnx.ModelProto) -> int:
    with tempfile.TemporaryDirectory() as directory:
        return fftconvert.build(model, Path(directory, "model.engine")).engine_bytes


def _time_host_enqueue(binding: Binding) -> float:
    start = time.perf_counter()
    for _ in range(20):
        binding.enqueue(_get_stream())
    return (time.perf_counter() - start) * 1e6 / 20


def _profile_steps(bindings: list[Binding]) -> list[Metrics]:
    """Time each step in its own CUDA graph, and each kernel within a complete run."""
    torch.cuda.synchronize()
    by_step = zip(*(binding.steps for binding in bindings), strict=True)
    rows = [
        {"name": f"step {i}", "us": time_captured_calls(_repeat_calls(list(steps)))}
        for i, steps in enumerate(by_step)
    ]
    runs = _repeat_calls(bindings)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for binding in runs:
            binding.enqueue(_get_stream())
        torch.cuda.synchronize()
    kernels = [
        event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    kernels.sort(key=lambda event: event.time_range.start)
    count = round(len(kernels) / len(runs))
    for index in range(-count, 0):  # Index from the end: a profiler may miss the first events.
        durations = [event.time_range.elapsed_us() for event in kernels[index::-count]]
        rows.append({"name": kernels[index].name, "us": statistics.median(durations)})
    return rows


def prepare_converted(name: str, target: str, profile: bool) -> Callable[[], Metrics]:
    _get_stream()
    workload = WORKLOADS[name]()
    runner = _WorkloadRunner(workload, target)
    model = runner.runner.model.proto
    sample_inputs = _make_random_inputs(workload, _CHECKED_SEED)
    expected = workload.reference(*(x.double() for x in sample_inputs)).cpu()
    nbytes = sum(x.nbytes for x in sample_inputs) + expected.numel() * sample_inputs[0].itemsize
    description = {
        "multiplies": any(node.op_type in _MATRIX_OPERATORS for node in model.graph.node)
    }
    description |= {"engine_bytes": _measure_engine_size(model)} if target == "native" else {}

    def measure_model() -> Metrics:
        inputs, bindings = zip(
            *(runner.bind(1 + i) for i in range(count_buffer_sets(nbytes))), strict=True
        )
        # Binding already ran the model. Reset the last set, so that only a replay can pass.
        (output,) = (_as_tensor(y).fill_(torch.nan) for y in bindings[-1].outputs.values())
        runner.fill_inputs(inputs[-1], _CHECKED_SEED)
        us = time_captured_calls(_repeat_calls([binding.enqueue for binding in bindings]))
        exact = expected.to(output.device)
        assert output.shape == exact.shape, f"the output is {output.shape}, not {exact.shape}"
        metrics = {
            "us": us,
            "floor_us": nbytes / _measure_bandwidth(),
            "rel_l2": ((output - exact).norm() / exact.norm()).item(),
            "gpu": torch.cuda.get_device_name(),
            "host_us": _time_host_enqueue(bindings[0]),
        }
        return (
            metrics | description | ({"profile": _profile_steps(list(bindings))} if profile else {})
        )

    return measure_model
