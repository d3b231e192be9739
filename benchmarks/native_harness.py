"""Writes a compiled node and its shapes for the C++ programs that include tensorrt_calls.h."""

from __future__ import annotations

import math
import subprocess
from collections.abc import Sequence
from pathlib import Path

from fftconvert.engine.library import LIBRARY_NAME, SOURCES, compile_library, find_compiler
from fftconvert_plugins.compiler.linker import compile_program
from fftconvert_plugins.compiler.signature import Signature
from fftconvert_plugins.ir.dtypes import DType
from fftconvert_plugins.ops.base import Shape
from fftconvert_plugins.runtime.program import Program, serialize_program


def write_node(
    directory: Path, node: Signature, cases: Sequence[Sequence[Shape]], architectures: Sequence[int]
) -> Program:
    """Write the program and `cases` to `directory`. A case lists input, then output shapes."""
    dtypes = [
        DType.from_name(tensor.dtype) for tensor in (*node.pipeline.inputs, *node.pipeline.outputs)
    ]

    def format_tensor(dtype: DType, shape: Shape) -> str:
        return " ".join(
            map(str, (dtype.tensorrt_code, math.prod(shape) * dtype.size, len(shape), *shape))
        )

    lines = [f"{len(node.inputs)} {len(node.output_shapes)}"]
    lines += [" ".join(map(format_tensor, dtypes, case)) for case in cases]
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "program").write_bytes(
        serialize_program(program := compile_program(node, architectures))
    )
    (directory / "cases").write_text("\n".join(lines) + "\n")
    return program


def build_harness(source: Path, headers: Path, directory: Path) -> list[Path]:
    """Compile `source` and the plugin library, and return the command that runs them."""
    includes = [Path(__file__).parent, SOURCES, SOURCES / "include"]
    flags = [
        "-std=c++17",
        "-O2",
        "-pthread",
        "-isystem",
        headers,
        *(f"-I{include}" for include in includes),
    ]
    program = directory / source.stem
    with subprocess.Popen([*find_compiler(), *flags, source, "-o", program, "-ldl"]) as compiler:
        compile_library(headers, directory / LIBRARY_NAME)
    assert compiler.returncode == 0
    return [program, directory / LIBRARY_NAME]
