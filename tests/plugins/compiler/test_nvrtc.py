"""Compilation by NVRTC, and its disk cache."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fftconvert_plugins.compiler import nvrtc as compiler
from fftconvert_plugins.compiler.linker import compile_program
from fftconvert_plugins.compiler.signature import Signature
from fftconvert_plugins.ir.dtypes import DType
from fftconvert_plugins.runtime.program import deserialize_program, serialize_program

from .. import cases

ARCHITECTURES = [75, 86, 87, 90, 120]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("draw", cases.FUSED_GENERATORS)
def test_nvrtc_compiles_for_each_architecture(draw, architecture):
    dtype = list(DType)[architecture % 7 % 3]
    case = draw(np.random.default_rng(architecture), dtype.numpy_name)
    program = compile_program(Signature(case.op, dtype, tuple(case.shapes)), [architecture])
    cubin, ptx = (program.blobs[binary.kernels[0].image] for binary in program.binaries)
    assert cubin.startswith(b"\x7fELF") and f".target sm_{architecture}".encode() in ptx
    assert deserialize_program(serialize_program(program)) == program


def test_the_disk_cache_is_bounded_shared_and_replaces_damaged_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("FFTCONVERT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "MAX_CACHED_KERNELS", 3)
    get_image = compiler.get_image.__wrapped__
    source = 'extern "C" __global__ void k%d() {}'
    with ThreadPoolExecutor(4) as pool:
        (cubin,) = set(pool.map(lambda _: get_image(source % 0, 80), range(4)))
    (entry,) = (tmp_path / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert get_image(source % 0, 80) == cubin and entry.read_bytes().endswith(cubin)
    for index in range(1, 6):
        get_image(source % index, 80)
    assert len(list((tmp_path / "kernels").iterdir())) == 3
