"""The C++ programs that only a GPU can run still compile."""

import subprocess

import pytest

from ..support import ROOT
from .headers import find_tensorrt_headers


@pytest.mark.parametrize("source", ["benchmarks/launch.cpp", "tests/gpu/serve.cpp"])
def test_a_harness_compiles(source):
    includes = find_tensorrt_headers(), "benchmarks", "plugins/native", "plugins/native/include"
    command = ["g++", "-std=c++17", "-fsyntax-only", *(f"-I{path}" for path in includes), source]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
