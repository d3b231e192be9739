"""Wall time and peak memory of what users call, on the CPU, as a Markdown table.

pip install huggingface_hub polygraphy
python -m benchmarks.commands

It needs PyTorch and TensorRT, and TensorRT's headers where `package` looks for them.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from polygraphy.json import save_json

from . import chains
from .graphs import Graph

SMALL = Path(__file__).parents[1] / "models" / "log_mel.onnx"
LARGE = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
TOKEN_COUNT = 50
SHAPES = "--min-shapes audio:1x1600 --opt-shapes audio:1x16000 --max-shapes audio:4x160000"
ENGINE_FLAGS = "--engine out/m.engine"
CHAINS = [
    ("slice updates", chains.make_slice_updates, 5, ENGINE_FLAGS),
    ("two-tap averages", chains.make_two_tap_averages, 14, ENGINE_FLAGS),
    ("steps of `p += sqrt(p)`", chains.make_root_sums, 24, ENGINE_FLAGS),
    # TensorRT's own build time is exponential in nested dynamic slices, in every target.
    ("two-tap averages of dynamic length", chains.make_dynamic_averages, 14, "--no-check"),
]
MAX_CHAIN_RATIO = 20
# A process inherits its parent's peak memory, so each command gets a small parent.
TIMER_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(code, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
EXPORT_SCRIPT = """
import torch

class Gate(torch.nn.Module):
    def forward(self, x):
        window = torch.hann_window(512)
        z = torch.stft(x, 512, 128, window=window, return_complex=True)
        return torch.istft(z * torch.sigmoid(z.abs()), 512, 128, window=window)

torch.export.save(torch.export.export(Gate(), (torch.randn(1, 16000),)), "gate.pt2")
"""


def make_long_model(node_count: int) -> onnx.ModelProto:
    """Return a model with one transform per 100 nodes, among operators of several kinds."""
    graph = Graph()
    x = graph.input("x", ["batch", 8, 64])
    weights = graph.input("w", [64, 64])
    while len(graph.nodes) < node_count:
        x = graph.irfft(graph.Relu(graph.rfft(x, 2)), 2)
        for _ in range(39):
            x = graph.Add(graph.Softplus(graph.MatMul(x, weights)), graph.Sin(graph.Mul(x, 0.5)))
    return graph.model(x)


def run_command(command: str) -> tuple[float, float]:
    """Return the seconds that `command` takes, and the peak megabytes of its largest process."""
    program, *arguments = shlex.split(command)
    path = Path(sys.executable).with_name(program)
    output = subprocess.check_output([sys.executable, "-c", TIMER_SCRIPT, path, *arguments])
    code, seconds, kilobytes = map(float, output.split())
    # Polygraphy compares element by element, and exits 1 on these correct conversions.
    assert code == 0 or (code == 1 and "--load-outputs" in arguments), command
    return seconds, kilobytes / 1024


def report_commands(title: str, *commands: str, repeats: int = 2) -> float:
    """Print and return the best time of running `commands` in order, without earlier output."""
    runs = []
    for _ in range(repeats):
        shutil.rmtree("out", ignore_errors=True)
        seconds, megabytes = zip(*map(run_command, commands), strict=True)
        runs.append((sum(seconds), max(megabytes)))
    print(f"| {title} | {min(runs)[0]:.2f} | {min(runs)[1]:,.0f} |", flush=True)
    return min(runs)[0]


def compare_with_polygraphy(size: str, inputs: dict[str, np.ndarray]) -> None:
    """Compare on the native target, the only one that onnxruntime can run."""
    np.savez("in.npz", **inputs)
    save_json([inputs], "in.json")
    run_command(f"fftconvert convert {size}.onnx -o native.onnx --target native --no-check")
    report_commands(
        f"`check --converted --inputs --skip build`, {size}",
        f"fftconvert check {size}.onnx --converted native.onnx --inputs in.npz --skip build",
    )
    flags = "--onnxrt --load-inputs in.json"
    report_commands(
        f"`polygraphy run --onnxrt` on the same two files, {size}",
        f"polygraphy run {size}.onnx {flags} --save-outputs out.json",
        f"polygraphy run native.onnx {flags} --load-outputs out.json",
    )


def report_small_model(rng: np.random.Generator) -> None:
    os.symlink(SMALL, "small.onnx")
    report_commands("`--help`", "fftconvert --help")
    report_commands("`inspect`, small", "fftconvert inspect small.onnx")
    report_commands(
        "`convert --no-check`, small", "fftconvert convert small.onnx -o out/m.onnx --no-check"
    )
    report_commands(
        "`convert --engine`, small, with its check",
        f"fftconvert convert small.onnx -o out/m.onnx --engine out/m.engine {SHAPES}",
    )
    run_command("fftconvert convert small.onnx -o fused.onnx --target fused --no-check")
    report_commands(
        "`build`, small, fused", f"fftconvert build fused.onnx -o out/m.engine {SHAPES}"
    )
    report_commands(
        "`package`, small, fused", f"fftconvert package fused.onnx -o out/m {SHAPES}", repeats=1
    )
    compare_with_polygraphy("small", {"audio": rng.standard_normal((2, 160000), np.float32)})
    subprocess.run([sys.executable, "-c", EXPORT_SCRIPT], check=True)
    report_commands(
        "`export`, an STFT and its inverse", "fftconvert export gate.pt2 -o m.onnx", repeats=1
    )


def report_chains() -> None:
    """Time each chain at a step count and at ten times that count."""
    for title, make_model, step_count, flags in CHAINS:
        seconds = []
        for count in (step_count, 10 * step_count):
            onnx.save(make_model(count), "chain.onnx")
            row_title = f"`convert --target fused {flags.split()[0]}`, {count} {title}"
            command = f"fftconvert convert chain.onnx -o out/m.onnx --target fused {flags}"
            seconds.append(report_commands(row_title, command))
        ratio = seconds[1] / seconds[0]
        assert ratio <= MAX_CHAIN_RATIO, f"ten times the {title} take {ratio:.1f} times as long"


def report_large_models(rng: np.random.Generator) -> None:
    onnx.save(make_long_model(20_000), "long.onnx")
    for target in ("plugin", "fused"):
        report_commands(
            f"`convert --no-check --target {target}`, 20,000 nodes with 200 transforms",
            f"fftconvert convert long.onnx -o out/m.onnx --no-check --target {target}",
            repeats=1,
        )
    os.symlink(hf_hub_download(*LARGE), "large.onnx")
    copy = "import onnx; onnx.save(onnx.load('large.onnx'), 'copy.onnx')"
    report_commands("`onnx.load` and `onnx.save` alone, large", f"python -c {shlex.quote(copy)}")
    report_commands(
        "`convert --no-check`, large", "fftconvert convert large.onnx -o out/m.onnx --no-check"
    )
    report_commands("`inspect`, large", "fftconvert inspect large.onnx", repeats=1)
    inputs = {
        "input_ids": np.array([[0, *rng.integers(43, 130, TOKEN_COUNT), 0]]),
        "style": 0.15 * rng.standard_normal((1, 256), np.float32),
        "speed": np.float32([1]),
    }
    compare_with_polygraphy("large", inputs)


if __name__ == "__main__":
    print("| Command | Seconds | MB |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        report_small_model(np.random.default_rng(0))
        report_chains()
        report_large_models(np.random.default_rng(0))
