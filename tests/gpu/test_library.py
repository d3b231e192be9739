"""The C++ library on a GPU, called as TensorRT calls it. FFTCONVERT_WRAP may name a sanitizer."""

import contextlib
import math
import os
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from benchmarks.native_harness import build_harness, write_node
from fftconvert_plugins.compiler.signature import ExtentRange, Signature
from fftconvert_plugins.errors import InvalidNodeError
from fftconvert_plugins.ir.dtypes import DType
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ops import FftOp
from fftconvert_plugins.ops.legacy_v1 import LegacyStft
from fftconvert_plugins.runtime import cufft
from fftconvert_plugins.runtime.driver import get_current_device

from ..native.headers import find_tensorrt_headers
from ..passes.fusion.random_graphs import RandomModel
from ..passes.fusion.test_fusion_properties import SPECIAL_VALUES, assert_converts
from ..plugins import cases
from ..support import compute_relative_error
from .front_ends import FRONT_ENDS, measure_front_end_error

pytestmark = pytest.mark.gpu
TYPES = {
    DType.FLOAT32: (np.float32, 2e-6),
    DType.FLOAT16: (np.float16, 1e-3),
    DType.BFLOAT16: (ml_dtypes.bfloat16, 6e-3),
}


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    source, directory = Path(__file__).with_name("serve.cpp"), tmp_path_factory.mktemp("serve")
    command = [
        *os.environ.get("FFTCONVERT_WRAP", "").split(),
        *build_harness(source, find_tensorrt_headers(), directory),
    ]
    paths = [str(Path(cufft.load_cufft()._name).parent), os.environ.get("LD_LIBRARY_PATH", "")]
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths))}

    def run(*arguments):
        process = subprocess.run(
            [*command, *arguments], env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
        return process.stdout

    return run


def draw_valid_shapes(rng, case):
    """Returns the shapes of `case` and other valid ones: more than the plan cache holds."""
    valid = {(tuple(case.shapes), case.length): None}
    for _ in range(200):
        first = list(case.shapes[0])
        limit = cases.choose_item(rng, [9, 60, 3000 if len(first) < 4 else 99])
        first[rng.integers(len(first))] = int(rng.integers(1, limit))
        shapes = (tuple(first), *case.shapes[1:])
        length = case.length and 2 * first[-2] - int(rng.integers(1, 3))
        with contextlib.suppress(InvalidNodeError):
            (output,) = case.op.validate_shapes(shapes, length)
            if max(np.prod(first), np.prod(output)) < 1 << 19 and np.prod(output):
                valid[shapes, length] = None
    return list(valid)[:20]


def iterate_cases():
    for seed in range(3):
        dtype = list(DType)[seed == 2]
        for draw_case in cases.FUSED_GENERATORS:
            yield draw_case(np.random.default_rng(seed), dtype.numpy_name), dtype, False
    for index, kind in enumerate(FftKind):
        rng = np.random.default_rng(index)
        yield cases.make_fft_case(rng, kind, (400,), 3), DType.FLOAT32, False
        yield cases.make_fft_case(rng, kind, (160, 90), 2), list(DType)[index], index != 1


def test_every_kind_of_node_follows_changing_shapes(serve, tmp_path, record_property):
    expected = {}
    for seed, (case, dtype, own_workspace) in enumerate(iterate_cases()):
        rng = np.random.default_rng(seed)
        directory = tmp_path / str(seed)
        maximum = None if own_workspace else 3000  # Without one, the workspace has to grow.
        ranges = tuple(tuple(ExtentRange(1, n, maximum) for n in shape) for shape in case.shapes)
        signature = Signature(
            case.op, dtype, ranges, case.length and ExtentRange(1, case.length), own_workspace
        )
        runs = draw_valid_shapes(rng, case)
        if isinstance(case.op, FftOp) and case.op.ndims > 1:  # Limits the profile's workspace.
            runs = [(shapes, length) for shapes, length in runs if max(shapes[0]) < 300]
        all_shapes = [
            [*shapes, *case.op.validate_shapes(shapes, length)] for shapes, length in runs
        ]
        write_node(directory, signature, all_shapes, [get_current_device().architecture])
        for run, (shapes, length) in enumerate(runs):
            arrays = [cases.make_noise(rng, *shape).astype(TYPES[dtype][0]) for shape in shapes]
            for index, array in enumerate(arrays):
                (directory / f"{run}.{index}").write_bytes(array.tobytes())
            (result,) = case._replace(inputs=arrays, length=length).compute_expected()
            expected[directory / f"{run}.out"] = result, *TYPES[dtype]
    serve("check", *dict.fromkeys(path.parent for path in expected))
    for path, (result, dtype, bound) in expected.items():
        assert (
            compute_relative_error(np.fromfile(path, dtype).reshape(result.shape), result) < bound
        ), path
    record_property("cases", len(expected))


@pytest.fixture
def run_all(serve, tmp_path_factory):
    def run(op, inputs, *, fixed, lengths_vary):
        shapes, directory = [x.shape for x in inputs], tmp_path_factory.mktemp("node")
        outputs = op.validate_shapes(shapes)
        ranges = tuple(
            tuple(n if fixed else ExtentRange(1, None if lengths_vary else n, n) for n in shape)
            for shape in shapes
        )
        signature = Signature(op, DType.from_name(inputs[0].dtype.name), ranges)
        write_node(directory, signature, [shapes + outputs], [get_current_device().architecture])
        for index, array in enumerate(inputs):
            (directory / f"0.{index}").write_bytes(array.tobytes())
        serve("check", directory)
        dtypes = [np.dtype(getattr(ml_dtypes, t.dtype, t.dtype)) for t in op.outputs]
        with (directory / "0.out").open("rb") as file:
            layouts = zip(dtypes, outputs, strict=True)
            return [
                np.fromfile(file, kind, math.prod(shape)).reshape(shape) for kind, shape in layouts
            ]

    return run


@pytest.mark.parametrize("seed", range(40))
def test_random_models_match_the_reference(seed, run_all):
    assert_converts(RandomModel(seed), kernels=True, run_all=run_all, runs=((1, SPECIAL_VALUES),))


@pytest.mark.parametrize("add_nodes", FRONT_ENDS)
def test_front_ends_with_many_rows_are_accurate(add_nodes, run_all):
    assert measure_front_end_error(add_nodes, run_all) < 2e-6


@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the GPU to itself")
@pytest.mark.parametrize(
    "op", [LegacyStft((1.0,) * 400, 160).lower([2]), FftOp(0, 1)], ids=["kernel", "cufft"]
)
def test_gpu_memory_stays_flat_over_2000_lengths(op, serve, tmp_path, record_property):
    shapes = [(4, int(n)) for n in np.random.default_rng(0).permutation(np.arange(400, 2400))]
    signature = Signature(op, DType.FLOAT32, ((4, ExtentRange(400, None, 2400)),))
    all_shapes = [[shape, *op.validate_shapes([shape])] for shape in shapes]
    write_node(tmp_path, signature, all_shapes, [get_current_device().architecture])
    free = list(map(int, serve("sweep", tmp_path).split()))
    record_property("used_mib", [(free[0] - size) >> 20 for size in free])
    # cuFFT loads each of its own kernels on first use, and keeps it.
    assert len(free) == 20 and free[9] - min(free[9:]) <= isinstance(op, FftOp) * (16 << 20)
