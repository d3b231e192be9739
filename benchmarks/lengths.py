"""Times FFTPlugin and cuFFT on random lengths, for each kind, at batch 1 and a large batch."""

from __future__ import annotations

import json
import multiprocessing
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import cupy
import numpy as np
import typer

from fftconvert.bench.timing import time_captured_calls
from fftconvert_plugins.compiler.linker import CUFFT_TYPES, compile_program
from fftconvert_plugins.compiler.signature import Signature
from fftconvert_plugins.direct import DirectPlugin
from fftconvert_plugins.ir.dtypes import DType
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ops import FftOp
from fftconvert_plugins.ops.base import Shape
from fftconvert_plugins.runtime.cufft import CufftPlan
from fftconvert_plugins.runtime.driver import get_current_device
from fftconvert_plugins.runtime.program import CufftCall

_SCALAR_COUNT = 1 << 25
type Case = tuple[FftKind, int, int]


def _make_node(kind: FftKind, n: int, batch: int) -> tuple[FftOp, list[Shape], int | None]:
    """Return the operator, its input shapes, and the value of its length input if it has one."""
    op = FftOp(int(kind is FftKind.C2R), int(kind is not FftKind.C2C))
    row_shape = {FftKind.C2C: (n, 2), FftKind.R2C: (n,), FftKind.C2R: (n // 2 + 1, 2)}[kind]
    return op, [(batch, *row_shape)], n if op.inverse else None


def _time_compilation(architecture: int, case: Case) -> tuple[float, str]:
    """Return the seconds to plan, generate and compile `case`, and which backend runs it."""
    op, shapes, length = _make_node(*case)
    start = time.perf_counter()
    with ThreadPoolExecutor() as pool:
        node = Signature(op, DType.FLOAT32, tuple(shapes), length)
        program = compile_program(node, [architecture], ptx=False, map_function=pool.map)
    steps = (step for variant in program.binaries[0].variants for step in variant.steps)
    backend = "cuFFT" if any(isinstance(step, CufftCall) for step in steps) else "generated"
    return time.perf_counter() - start, backend


def _time_case(case: Case, buffers: list[list[int]]) -> dict[str, float]:
    kind, n, batch = case
    plugin = DirectPlugin(*_make_node(*case))
    library = CufftPlan(CUFFT_TYPES[kind], batch, (n,))
    buffer_sets = buffers * (1 if batch > 1 else 10)
    direction = 1 if kind is FftKind.C2R else -1
    return {
        "us": time_captured_calls(
            [partial(plugin.enqueue, [x], [y], workspace) for x, y, workspace in buffer_sets], 5
        ),
        "cufft_us": time_captured_calls(
            [partial(library.execute, x, y, direction) for x, y, _ in buffer_sets], 5
        ),
    }


def main(
    path: Annotated[Path | None, typer.Option("--json")] = None,
    seed: int = 0,
    count: int = 30,
    lengths: Annotated[
        str, typer.Option(help="Comma-separated lengths, instead of random ones.")
    ] = "",
) -> None:
    random_lengths = (
        np.random.default_rng(seed).choice(np.arange(2, 8193), count, replace=False).tolist()
    )
    selected_lengths = [int(n) for n in lengths.split(",")] if lengths else sorted(random_lengths)
    cases = [(kind, n, batch) for batch in (0, 1) for n in selected_lengths for kind in FftKind]
    cases = [
        (kind, n, batch or _SCALAR_COUNT // (n * (2 if kind is FftKind.C2C else 1)))
        for kind, n, batch in cases
    ]
    device = get_current_device()
    with multiprocessing.get_context("spawn").Pool(
        max(1, multiprocessing.cpu_count() // 4)
    ) as pool:
        compiled = pool.map(
            partial(_time_compilation, device.architecture), cases, chunksize=1
        )  # Few processes, so that they do not slow each other's compilation.
    arrays = [[cupy.empty(2 * _SCALAR_COUNT, np.float32) for _ in range(3)] for _ in range(3)]
    noise = cupy.asarray(np.random.default_rng(0).standard_normal(2 * _SCALAR_COUNT, np.float32))
    records: list[dict[str, Any]] = []
    for case, (seconds, backend) in zip(cases, compiled, strict=True):
        for x, _, _ in arrays:  # cuFFT's complex-to-real transform overwrites them.
            x[...] = noise
        cupy.cuda.Device().synchronize()
        metrics = _time_case(
            case, [[array.data.ptr for array in array_set] for array_set in arrays]
        )
        description = {
            "kind": case[0].name.lower(),
            "length": case[1],
            "batch": case[2],
            "route": backend,
        }
        records.append(description | metrics | {"compile_s": seconds, "gpu": device.name})
    for title, group in {
        "batch 1": [record for record in records if record["batch"] == 1],
        "large batch": [record for record in records if record["batch"] > 1],
    }.items():
        ratios = [record["cufft_us"] / record["us"] for record in group]
        mean = statistics.geometric_mean(ratios)
        print(f"{title}: geometric mean {mean:.2f}x cuFFT, minimum {min(ratios):.2f}x")
    print(f"longest first compile: {max(record['compile_s'] for record in records):.2f} s")
    if path:
        path.write_text(json.dumps(records, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
