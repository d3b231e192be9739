"""Host time of a new shape plus `enqueue`, through the C++ library and the Python plugin."""

from __future__ import annotations

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import typer

from fftconvert.engine.library import find_headers
from fftconvert_plugins import preload_cufft
from fftconvert_plugins.compiler.signature import ExtentRange, Signature
from fftconvert_plugins.direct import TensorRTStub
from fftconvert_plugins.ir.dtypes import DType
from fftconvert_plugins.ops import FftOp, OpDefinition
from fftconvert_plugins.ops.base import Shape
from fftconvert_plugins.ops.legacy_v1 import LegacyInverseStft, LegacyStft
from fftconvert_plugins.plugin import get_plugin_class
from fftconvert_plugins.runtime.driver import (
    DeviceBuffer,
    get_current_device,
    open_stream,
    synchronize,
)
from fftconvert_plugins.runtime.program import Program
from fftconvert_plugins.state import COMPILED_NAME, NAMESPACE, PluginState

from .native_harness import build_harness, write_node
from .signals import make_hann_window, make_mel_bank

_CALL_COUNT = 100


def _make_nodes() -> dict[str, tuple[OpDefinition, list[Shape]]]:
    """Return the nodes to time, each with a list of distinct input shapes."""
    window = tuple(make_hann_window(400).tolist())
    bank = tuple(make_mel_bank(80, 400).ravel().tolist())
    log_mel = LegacyStft(window, 160, 200, 200, 1, measure=2, bank=bank, floor=1e-10, log_scale=1.0)
    inverse = LegacyInverseStft(window, 100, window, 200, 200)
    return {
        "log-mel": (log_mel, [(1, 16000 + 7 * i) for i in range(2000)]),
        "inverse STFT": (inverse, [(1, 10 + i, 201, 2) for i in range(2000)]),
        "FFTPlugin": (FftOp(0, 1), [(1 + i, 512) for i in range(2000)]),
        "new length": (FftOp(0, 1), [(4, 500 + i) for i in range(2000)]),
        "cuFFT": (FftOp(0, 1), [(4, 9000 + i) for i in range(_CALL_COUNT)]),
    }


def _time_python_plugin(program: Program, cases: list[list[Shape]]) -> float:
    deserialized = get_plugin_class(TensorRTStub)(
        PluginState(COMPILED_NAME, NAMESPACE, program=program)
    )
    plugin = deserialized.attach_to_context(None)
    buffers = [DeviceBuffer(1 << 26) for _ in range(3)]
    x, y, workspace = (buffer.pointer for buffer in buffers)
    descriptors = [[[SimpleNamespace(dims=shape)] for shape in case] for case in cases]
    times = []
    with open_stream() as stream:
        for first in range(0, len(cases), _CALL_COUNT):
            start = time.perf_counter()
            for inputs, outputs in descriptors[first : first + _CALL_COUNT]:
                plugin.on_shape_change(inputs, outputs)
                plugin.enqueue(inputs, outputs, [x], [y], workspace, stream)
            times.append((time.perf_counter() - start) / _CALL_COUNT * 1e6)
            synchronize(stream)
    return statistics.median(times)


def main(
    include: Annotated[Path | None, typer.Option("--tensorrt-include")] = None,
) -> None:
    device = get_current_device()
    architectures = sorted({75, 80, 86, 90, 100, 120, device.architecture})
    preload_cufft()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        command = build_harness(
            Path(__file__).with_suffix(".cpp"), find_headers(include), directory
        )
        for name, (op, shapes) in _make_nodes().items():
            ranges = tuple(
                minimum if minimum == maximum else ExtentRange(minimum, None, maximum)
                for minimum, maximum in zip(shapes[0], shapes[-1], strict=True)
            )
            cases = [[shape, tuple(op.infer_output_shapes([shape])[0])] for shape in shapes]
            node = Signature(op, DType.FLOAT32, (ranges,))
            program = write_node(directory / name, node, cases, architectures)
            metrics = json.loads(subprocess.check_output([*command, directory / name]))
            metrics |= {
                "python_new_shape_us": _time_python_plugin(program, cases),
                "gpu": device.name,
            }
            print(json.dumps({"node": name} | metrics), flush=True)


if __name__ == "__main__":
    typer.run(main)
