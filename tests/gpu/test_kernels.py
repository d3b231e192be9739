"""The plugins' run-time half, on a GPU."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from fftconvert.bench.timing import time_captured_calls
from fftconvert_plugins import find_tensorrt_module
from fftconvert_plugins.compiler.factor import find_prime_factors
from fftconvert_plugins.direct import DirectPlugin
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ops import FftOp
from fftconvert_plugins.ops.base import to_pairs
from fftconvert_plugins.ops.legacy_v1 import LegacyFft
from fftconvert_plugins.runtime.driver import DeviceBuffer, synchronize

from ..plugins import cases
from ..support import compute_relative_error

pytestmark = pytest.mark.gpu
LONG_LENGTHS = [
    *np.exp2(np.random.default_rng(0).uniform(9, 20, 24)).astype(int).tolist(),
    2**14,
    2**20,
]


def measure_error(case, **options):
    plugin = DirectPlugin(case.op, case.shapes, case.length, case.inputs[0].dtype.name, **options)
    return compute_relative_error(*plugin.run(case.inputs), *case.compute_expected())


@pytest.mark.parametrize("n", [*range(1, 513), *LONG_LENGTHS])
def test_every_kind_is_accurate(n, record_property):
    rng = np.random.default_rng(n)
    worst = max(
        measure_error(cases.make_fft_case(rng, kind, (n,), 3 if n > 512 else 37, n % 4 > 1))
        for kind in FftKind
    )
    record_property("error", float(worst))
    assert worst <= (2e-6 if max(find_prime_factors(n), default=1) > 13 else 1e-6)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("draw", cases.FUSED_GENERATORS)
def test_fused_nodes_match_numpy(draw, seed):
    assert measure_error(draw(np.random.default_rng(seed))) < 2e-6


@pytest.mark.parametrize("lengths_vary", [False, True])
@pytest.mark.parametrize("lengths", [(7,), (400,), (12, 134), (5, 6, 9), (160, 90)])
@pytest.mark.parametrize("kind", FftKind)
def test_kernels_and_cufft_are_accurate_in_all_dimensions(kind, lengths, lengths_vary):
    assert (
        measure_error(
            cases.make_fft_case(np.random.default_rng(0), kind, lengths, 5),
            lengths_vary=lengths_vary,
        )
        < 1e-6
    )


@pytest.mark.parametrize(("dtype", "bound"), [(np.float16, 4e-4), (ml_dtypes.bfloat16, 3e-3)])
@pytest.mark.parametrize("lengths_vary", [False, True])
@pytest.mark.parametrize("kind", FftKind)
def test_half_types_are_accurate(kind, lengths_vary, dtype, bound):
    case = cases.make_fft_case(np.random.default_rng(0), kind, (6, 30), 3)
    case = case._replace(inputs=[case.inputs[0].astype(dtype)])
    assert measure_error(case, lengths_vary=lengths_vary) < bound


def test_a_node_allocates_its_own_workspace():
    assert (
        measure_error(
            cases.make_fft_case(np.random.default_rng(0), FftKind.C2R, (160, 90), 5),
            own_workspace=True,
        )
        < 1e-6
    )


def test_the_plugin_runs_on_tensorrts_base_classes():
    trt = importlib.import_module(find_tensorrt_module() or pytest.skip("needs TensorRT"))
    if not hasattr(trt, "IPluginV3OneRuntime"):
        pytest.skip("this TensorRT has no plugin classes")
    assert (
        measure_error(
            cases.make_fft_case(np.random.default_rng(0), FftKind.C2R, (255,), 9), trt=trt
        )
        < 1e-6
    )


@pytest.mark.parametrize("lengths_vary", [False, True])
def test_a_captured_inverse_leaves_its_input_alone(lengths_vary):
    case = cases.make_fft_case(np.random.default_rng(0), FftKind.C2R, (10, 400), 9)
    (x,), (expected,) = case.inputs, case.compute_expected()
    plugin = DirectPlugin(case.op, case.shapes, case.length, lengths_vary=lengths_vary)
    source = DeviceBuffer.from_array(x)
    workspace = DeviceBuffer(plugin.workspace_bytes)
    outputs = [
        DeviceBuffer.from_array(np.full(expected.shape, np.nan, np.float32)) for _ in range(2)
    ]
    # A capture fails if it allocates or synchronizes. Only replays write the second output.
    time_captured_calls(
        [
            partial(plugin.enqueue, [source.pointer], [y.pointer], workspace.pointer)
            for y in outputs
        ],
        1,
    )
    assert compute_relative_error(outputs[1].copy_to_host(expected.shape, x.dtype), expected) < 1e-6
    assert (source.copy_to_host(x.shape, x.dtype) == x).all()


def test_threads_do_not_interfere():
    def measure_worst_error(seed):
        rng = np.random.default_rng(seed)
        return max(
            measure_error(
                cases.make_fft_case(rng, FftKind.C2R, (96,), 1 + seed), lengths_vary=seed % 2
            )
            for _ in range(10)
        )

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(measure_worst_error, range(16))) < 1e-6


def test_an_empty_batch_is_a_no_op():
    plugin = DirectPlugin(FftOp(0, 1), [(0, 400)])
    assert plugin.run([np.zeros((0, 400), np.float32)])[0].shape == (0, 201, 2)


@pytest.mark.parametrize("shape", [(2**23 + 5, 260), (2**31 + 7, 2), (2, 4, 2**29 + 3)])
def test_indices_may_exceed_32_bits(shape):
    import cupy

    if cupy.cuda.Device().mem_info[0] < 40 << 30:
        pytest.skip("needs 40 GiB of GPU memory")
    op = LegacyFft(FftKind.R2C, (1,), shape[1:2]).lower([len(shape)], "float16")
    (output,) = op.validate_shapes([shape])
    x, y = cupy.zeros(shape, np.float16), cupy.empty(output, np.float16)
    corner = (slice(-2, None), slice(None), slice(-2, None))[: len(shape)]
    values = cases.make_noise(np.random.default_rng(0), *x[corner].shape).astype(np.float16)
    x[corner] = cupy.asarray(values)
    DirectPlugin(op, [shape], dtype="float16").enqueue([x.data.ptr], [y.data.ptr], 0, 0)
    synchronize()
    result = y[corner].get()
    del x, y
    cupy.get_default_memory_pool().free_all_blocks()
    assert (
        compute_relative_error(result, to_pairs(np.fft.rfft(values.astype(float), axis=1))) < 1e-3
    )
