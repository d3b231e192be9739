"""The IPluginV3 classes on TensorRT's real bases."""

import importlib.util
import os
import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from fftconvert.engine.distribution import find_distribution
from fftconvert_plugins import register
from fftconvert_plugins.errors import InvalidNodeError
from fftconvert_plugins.ir.fft_spec import FftKind
from fftconvert_plugins.ops import FftOp
from fftconvert_plugins.plugin import get_creator, get_plugin_class, take_error
from fftconvert_plugins.state import PluginState

from ..support import ROOT
from . import cases

NAMES = ["FFTPlugin", "FusedSpectral", "FusedFFT", "FusedSTFT", "FusedISTFT", "FusedFFTConv"]


@pytest.fixture
def trt():
    return importlib.import_module(find_distribution().module)


def test_registering_twice_is_harmless(trt):
    assert register(trt) == register(trt) and set(NAMES[1:]) <= set(register(trt))


def test_every_method_of_the_runtime_interface_is_implemented(trt):
    """The bindings have no default for these, and only a running engine would show one missing."""
    methods = {name for name in vars(trt.IPluginV3OneRuntime) if not name.startswith("_")}
    assert "set_tactic" in methods and methods <= vars(get_plugin_class(trt)).keys()


def test_registration_with_the_lean_runtime_leaves_another_fftplugin_alone():
    """Each case runs in its own process, which can load only one TensorRT library."""
    directory = os.environ.get("FFTCONVERT_LEAN") or pytest.skip(
        "FFTCONVERT_LEAN names no install of tensorrt-lean"
    )
    start = "import tensorrt_lean as trt, fftconvert_plugins as p, sys\n"
    other_creator = (
        "class OtherCreator(trt.IPluginCreatorV3One):\n"
        "    def __init__(s):\n"
        "        super().__init__()\n"
        "        s.name, s.plugin_version, s.plugin_namespace = 'FFTPlugin', '1', ''\n"
        "trt.get_plugin_registry().register_creator(other_creator := OtherCreator(), '')\n"
    )
    end = "print(trt.__version__[:2], *p.register())\n"
    end += "assert not {'onnx', 'fftconvert'} & set(sys.modules)"
    environment = os.environ | {"PYTHONPATH": f"{directory}{os.pathsep}{ROOT / 'plugins'}"}
    for setup, expected in (("", NAMES), (other_creator, NAMES[1:])):
        output = subprocess.check_output(
            [sys.executable, "-c", start + setup + end], env=environment, text=True
        )
        assert output.split() == ["11", *expected]


def configure_plugin(trt, op, shapes, output_shape):
    """Configures a plugin as TensorRT's builder does, with a dynamic first axis."""
    plugin = get_plugin_class(trt)(PluginState(op.NAME, op.NAMESPACE, op))

    def describe_tensor(shape):
        desc = SimpleNamespace(dims=(-1, *shape[1:]), type=trt.float32)
        return SimpleNamespace(desc=desc, min=shape, opt=shape, max=shape)

    plugin.configure_plugin(list(map(describe_tensor, shapes)), [describe_tensor(output_shape)])
    return plugin


@pytest.mark.parametrize(
    "draw_case",
    [*cases.FUSED_GENERATORS, lambda rng: cases.make_fft_case(rng, FftKind.C2R, (4, 9), 1)],
)
def test_the_operator_and_its_program_survive_serialization(trt, draw_case):
    case = draw_case(np.random.default_rng(1))
    op = type(case.op).from_fields(case.op.to_fields())
    plugin = configure_plugin(
        trt, op, case.shapes, *op.validate_shapes(case.shapes, case.length)
    ).clone()
    loaded = get_creator(trt, op.NAME, op.NAMESPACE, type(op)).create_plugin(
        "n", plugin.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME
    )
    assert loaded.state == plugin.state and loaded.state.op == op
    assert {80, 86, 120} <= {binary.architecture for binary in loaded.state.program.binaries}


def test_a_destroyed_plugin_releases_its_program(trt):
    plugin = configure_plugin(trt, FftOp(), [(2, 8, 2)], (2, 8, 2))
    program = weakref.ref(plugin.state.program)
    plugin.destroy()
    assert program() is None


def test_a_plugins_error_is_kept_for_its_caller(trt):
    with pytest.raises(InvalidNodeError):
        configure_plugin(trt, FftOp(), [(2, 8, 2)], (2, 8, 2)).enqueue([], [], [256], [512], 0, 0)
    assert "change of shape first" in take_error() and take_error() is None
