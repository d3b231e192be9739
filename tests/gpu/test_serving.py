"""The Python plugins and the runner in a server: threads, contexts, memory and old engines."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import fftconvert
from benchmarks.graphs import Graph
from fftconvert_plugins.direct import DirectPlugin, TensorRTStub
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ops import FftOp
from fftconvert_plugins.ops.base import to_pairs
from fftconvert_plugins.plugin import get_plugin_class
from fftconvert_plugins.runtime import launcher
from fftconvert_plugins.runtime.driver import (
    DeviceBuffer,
    driver,
    get_current_device,
    synchronize,
    unwrap_result,
)

from ..engine.test_partitioned_runner import assert_handles_data_dependent_branches
from ..plugins import cases
from ..plugins.stored import STORED_FIELDS, read_stored_node
from ..support import ROOT, compute_relative_error, make_noise
from .test_kernels import measure_error

pytestmark = pytest.mark.gpu


def measure_stored_error(entry):
    node, inputs, expected = read_stored_node(entry)
    plugin = get_plugin_class(TensorRTStub)(node).attach_to_context(None)
    input_descs = [SimpleNamespace(dims=x.shape, type=0) for x in inputs]
    output_descs = [SimpleNamespace(dims=expected.shape, type=0)]
    plugin.on_shape_change(input_descs, output_descs)
    buffers = list(map(DeviceBuffer.from_array, inputs))
    output = DeviceBuffer(4 * expected.size)
    plugin.enqueue(input_descs, output_descs, [b.pointer for b in buffers], [output.pointer], 0, 0)
    synchronize()
    return compute_relative_error(
        output.copy_to_host(expected.shape, np.dtype(np.float32)), expected
    )


@pytest.mark.parametrize("entry", STORED_FIELDS, ids=lambda entry: entry["plugin"])
def test_the_fields_of_an_old_engine_run_with_no_workspace(entry):
    assert measure_stored_error(entry) < 2e-6


def test_a_plugin_compiles_after_the_main_thread_has_returned():
    script = (
        "import threading; from tests.gpu.test_serving import STORED_FIELDS, measure_stored_error\n"
        "def run_late():\n"
        "    threading.main_thread().join(); print(measure_stored_error(STORED_FIELDS[4]))\n"
        "threading.Thread(target=run_late).start()"
    )
    assert float(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)) < 2e-6


def test_cufft_leaves_the_callers_context_in_place():
    get_current_device()
    context = unwrap_result(driver.cuCtxCreate(None, 0, 0))
    try:
        case = cases.make_fft_case(np.random.default_rng(0), FftKind.R2C, (4093,), 3)
        assert measure_error(case, lengths_vary=True) < 2e-6
        assert int(unwrap_result(driver.cuCtxGetCurrent())) == int(context)
    finally:
        driver.cuCtxPopCurrent()


def test_a_destroyed_plugin_frees_its_kernels():
    gc.collect()
    before = len(launcher._loaded_kernels)
    plugin = DirectPlugin(FftOp(), [(1, 8, 2)])
    assert len(launcher._loaded_kernels) > before
    plugin.plugin.destroy()
    assert len(launcher._loaded_kernels) == before


def test_an_engine_runs_on_any_thread_and_a_chosen_gpu(tmp_path):
    graph, path, x = Graph(), tmp_path / "m.engine", make_noise(2, 64)
    model = graph.model(name := graph.rfft(graph.input("x", [2, 64]), 1))
    fftconvert.convert(model, target="native", engine=path, check=False)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        engine = first.submit(fftconvert.Engine, path, device=0).result()
        result = second.submit(engine.run, {"x": x}).result()[name]
        assert not int(unwrap_result(second.submit(driver.cuCtxGetCurrent).result()))
    assert compute_relative_error(result, to_pairs(np.fft.rfft(x.astype(float)))) < 1e-5
    with pytest.raises(fftconvert.UsageError, match="no GPU 99"):
        fftconvert.Engine(path, device=99)


@pytest.mark.parametrize("target", ["plugin", "fused"])
def test_a_chain_follows_branches_and_shapes_that_data_decides(target):
    assert_handles_data_dependent_branches(target)
